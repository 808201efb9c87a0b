"""Steps that are affine in the state: their part that is proportional to it, and their part that is not."""

from collections.abc import Callable, Collection

from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, nodes, select
from nautilus.lang.ir.printer import print_expr
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.rewrite.computation import convert

Part = Expr | None  # None is 0


def linear_part(step: Expr, states: Collection[str], dtype: DType, state: Callable[[Read], Expr]) -> Part:
    """The terms of a step that have a factor from the states, in `dtype`, with other values for their reads."""
    return _part(step, states, dtype, state, lambda _: None)


def constant_part(step: Expr, states: Collection[str]) -> Part:
    """What a step gives for states of 0, without the terms that are then 0."""
    return _part(step, states, None, lambda _: None, lambda node: None if node is Const(0, node.dtype) else node)


def _part(
    step: Expr,
    states: Collection[str],
    dtype: DType | None,
    of_state: Callable[[Read], Part],
    of_other: Callable[[Expr], Part],
) -> Part:
    done: dict[Expr, Part] = {}

    def varies(node: Expr) -> bool:
        return not node.tensors.isdisjoint(states)

    def part(node: Expr) -> Part:
        return done[node] if varies(node) else of_other(node)

    for node in nodes(step, enter=varies):
        if isinstance(node, Read) and node.tensor in states and not any(map(varies, node.args)):
            done[node] = of_state(node)
        else:
            done[node] = _of_operation(node, dtype or node.dtype, part, varies)
    return part(step)


def _of_operation(node: Expr, dtype: DType, part: Callable[[Expr], Part], varies: Callable[[Expr], bool]) -> Part:
    match node:
        case Op("add" | "sub" as name, (a, b)):
            first, second = part(a), part(b)
            if first is not None and second is not None:
                return Op(name, (first, second), dtype)
            return Op("neg", (second,), dtype) if second is not None and name == "sub" else first or second
        case Op("mul", (a, b)) if varies(a) != varies(b):
            moving, factor = (a, b) if varies(a) else (b, a)
            return (own := part(moving)) and Op("mul", (own, convert(factor, dtype)), dtype)
        case Op("div", (a, b)) if not varies(b):
            return (own := part(a)) and Op("div", (own, convert(b, dtype)), dtype)
        case Op("neg", (a,)):
            return (own := part(a)) and Op("neg", (own,), dtype)
        case Op("select", (test, a, b)) if not varies(test):
            first, second = part(a), part(b)
            return (first or second) and select(test, first or Const(0, dtype), second or Const(0, dtype))
        case Op("promote" | "cast" as name, (a,)) if _is_exact(name, a.dtype, node.dtype):
            return (own := part(a)) and convert(own, dtype)
    raise Obstacle(f"its step is not affine in the state, because of {print_expr(node)}")


def _is_exact(conversion: str, old: DType, new: DType) -> bool:
    """Whether a conversion changes no value."""
    is_widened = old.is_float and new.is_float and new.carrier.bytes >= old.carrier.bytes
    return (is_widened or old.carrier == new.carrier) and (conversion == "promote" or new == new.carrier)
