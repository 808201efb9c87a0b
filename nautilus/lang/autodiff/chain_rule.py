"""The chain rule inside one expression: the gradient that reaches each read, and the conditions under which it does.

An element of a reduction that a condition leaves out gets no gradient, even if its derivative is NaN. A stage that only
such elements read must get none either, rather than 0 times its derivative. So each gradient of a stage comes with the
condition that it is there.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import networkx as nx
import numpy as np

from nautilus.lang.ir.algorithm import Range, Reduction
from nautilus.lang.ir.builtins import BITCASTS
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import TRUE, Expr, Op, Read, all_of, as_int, conjuncts, nodes
from nautilus.lang.sema.operators import logic
from nautilus.lang.sema.templates import fill

# For each operand, in the gradient `g`, the operands `a` and `b`, and the result `y`.
_DERIVATIVES = {
    "add": ("g", "g"),
    "sub": ("g", "-g"),
    "neg": ("-g",),
    "mul": ("g * b", "a * g"),
    "div": ("g / b", "-g * y / b"),
    "mod": ("g", "-g * floor(a / b)"),
    "pow": ("0 if b == 0 else g * b * a ** (b - 1)", "0 if a == 0 and b >= 0 else g * y * log(a)"),
    "abs": ("g if a > 0 else -g if a < 0 else 0",),
    "exp": ("g * y",),
    "exp2": (f"g * y * {math.log(2)}",),
    "expm1": ("g * (y + 1)",),
    "log": ("g / a",),
    "log2": (f"g / (a * {math.log(2)})",),
    "log10": (f"g / (a * {math.log(10)})",),
    "log1p": ("g / (1 + a)",),
    "sqrt": ("g / (2 * y)",),
    "rsqrt": ("-0.5 * g * y * y * y",),
    "sin": ("g * cos(a)",),
    "cos": ("-g * sin(a)",),
    "tan": ("g * (1 + y * y)",),
    "asin": ("g * rsqrt((1 - a) * (1 + a))",),
    "acos": ("-g * rsqrt((1 - a) * (1 + a))",),
    "atan": ("g / (1 + a * a)",),
    "atan2": ("g * b / (a * a + b * b)", "-g * a / (a * a + b * b)"),
    "sinh": ("g * cosh(a)",),
    "cosh": ("g * sinh(a)",),
    "tanh": ("g * (1 - y * y)",),
    "asinh": ("g / cosh(y)",),
    "acosh": ("g * rsqrt(a - 1) * rsqrt(a + 1)",),
    "atanh": ("g / ((1 - a) * (1 + a))",),
    "erf": (f"g * {2 / math.sqrt(math.pi)} * exp(-a * a)",),
    "erfc": (f"g * {-2 / math.sqrt(math.pi)} * exp(-a * a)",),
    "sigmoid": ("g * y * (1 - y)",),
    "floor": (),
    "ceil": (),
    "round": (),
    "uniform": (),
    "normal": (),
    "lookup": (),
    **dict.fromkeys(BITCASTS, ()),
}

Conditions = tuple[Expr, ...]  # each is evaluated only if those before it hold
_MOST_TRIED = 2**22  # points, to see whether a condition on indices always holds somewhere


@dataclass(frozen=True)
class Adjoint:
    """The gradient that reaches one read, where the conditions hold."""

    read: Read
    guard: str | None  # pad or edge
    conditions: Conditions
    gradient: Expr


def adjoints(root: Expr, gradient: Expr, varying: Collection[str], value: Expr) -> list[Adjoint]:
    """Propagates the gradient of `root` back to its reads of the `varying` tensors.

    A branch that is not taken gets nothing, even if its derivative is NaN. `value` stands for the root's own result.
    """

    def varies(node: Expr) -> bool:
        return node.dtype.is_float and not node.tensors.isdisjoint(varying)

    found: list[Adjoint] = []
    arrived: dict[Expr, dict[Conditions, Expr]] = defaultdict(dict, {root: {(): gradient}})
    for node in reversed(list(nodes(root, enter=varies))):
        for conditions, g in arrived.pop(node, {}).items():
            if isinstance(node, Read):
                found.append(Adjoint(node, None, conditions, g))
                continue
            assert isinstance(node, Op)
            if node.name in ("pad", "edge") and (read := _guarded(node)) and varies(read):
                found.append(Adjoint(read, node.name, conditions, g))
            for operand, more, share in _operand_gradients(node, g, value if node is root else node):
                earlier = arrived[operand].get(key := conditions + more)
                arrived[operand][key] = share if earlier is None else fill("a + b", a=earlier, b=share)
    return found


def _guarded(node: Op) -> Read:
    assert isinstance(node.args[0], Read)
    return node.args[0]


def _operand_gradients(node: Op, g: Expr, y: Expr) -> Iterator[tuple[Expr, Conditions, Expr]]:
    """Yields each operand that gets some of the gradient `g`, the conditions for that, and what it gets."""
    a, b = node.args[0], node.args[-1]
    match node.name:
        case "select":
            yield node.args[1], (a,), g
            yield b, (fill("not c", c=a),), g
        case "cast" | "promote":  # rounding passes a gradient on, in the wider type
            yield a, (), Op("cast", (g,), a.dtype) if a.dtype.bytes > max(node.dtype.bytes, 2) else g
        case "min" | "max":
            for own, other in ((a, b), (b, a)):
                tie = "g / 2 if a == b else 0" if other.tensors else "0"  # as torch.maximum has it, and as relu does
                formula = f"g if a {'>' if node.name == 'max' else '<'} b else {tie}"
                yield own, (), fill(formula, g=g, a=own, b=other)
        case "pad":  # the fill gets what the read does not
            inside = Op("pad", (a, fill("nan")), a.dtype)
            yield b, (fill("isnan(x) and not isnan(y)", x=inside, y=node),), g
        case "edge":
            return
        case name:
            for operand, formula in zip(node.args, _DERIVATIVES[name], strict=False):
                yield operand, (), fill(formula, g=g, a=a, b=b, y=y)


def somewhere(
    where: Expr, loops: Sequence[Range], axes: Sequence[Range], stage: Callable[[Sequence[Range], Reduction], Expr]
) -> Conditions:
    """Returns conditions on the axes, under which `where` holds at some point of the loops.

    `stage` adds a stage that computes an `any`, and returns a read of it.
    """
    names = {loop.name for loop in loops}
    tests = conjuncts(where)
    ties = nx.Graph()
    for test in tests:
        nx.add_path(ties, sorted(test.free & names))
    found = [test for test in tests if test.free.isdisjoint(names)]
    outer = tuple(found)
    for group in nx.connected_components(ties):
        own = [test for test in tests if not test.free.isdisjoint(group)]
        if any(test.tensors for test in own):  # its reads may rely on the other conditions
            return (*outer, _any(where, loops, axes, stage))
        inner = [loop for loop in loops if loop.name in group]
        if not _always_somewhere(all_of(own), inner, axes):
            found.append(_any(all_of(own), inner, axes, stage))
    return tuple(found)


def _any(
    where: Expr, loops: Sequence[Range], axes: Sequence[Range], stage: Callable[[Sequence[Range], Reduction], Expr]
) -> Expr:
    used = tuple(loop for loop in loops if loop.name in where.free)
    return stage([axis for axis in axes if axis.name in where.free], Reduction("any", used, where))


def _always_somewhere(where: Expr, loops: Sequence[Range], axes: Sequence[Range]) -> bool:
    """Whether, at each point of the axes, `where` holds at some point of the loops.

    It tries them all, if they are few.
    """
    indices = [*(axis for axis in axes if axis.name in where.free), *loops]
    ends = [(as_int(index.lo), as_int(index.hi)) for index in indices]
    spans = [range(lo, hi) for lo, hi in ends if lo is not None and hi is not None]
    is_known = len(spans) == len(indices) and where.free <= {index.name for index in indices}
    if not is_known or math.prod(map(len, spans)) > _MOST_TRIED:
        return False
    grid = np.ix_(*(np.arange(span.start, span.stop) for span in spans))
    holds = evaluate(where, {index.name: values for index, values in zip(indices, grid, strict=True)})
    return bool(np.broadcast_to(holds, tuple(map(len, spans))).any(tuple(range(-len(loops), 0))).all())


def either(ways: Sequence[Conditions]) -> Conditions:
    """Returns conditions that hold wherever all the conditions of at least one of the ways do."""
    needed: list[Conditions] = []
    for way in sorted(ways, key=len):
        if not any(set(other) <= set(way) for other in needed):
            needed.append(way)
    if len(needed) == 1:
        return needed[0]
    found = reduce(lambda a, b: logic("or", a, b), map(all_of, needed))
    return () if found is TRUE else (found,)
