"""The chain rule inside one expression: how much of a gradient reaches each of its reads, and on what conditions."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from nautilus.lang.ir.expr import Expr, Op, Read, nodes
from nautilus.lang.sema.templates import fill

# For each operand, in the gradient `g`, the operands `a` and `b`, and the result `y`.
_SLOPES = {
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
}

Conditions = tuple[Expr, ...]  # each is evaluated only if those before it hold


@dataclass(frozen=True)
class Flow:
    read: Read
    guard: str | None  # pad or edge
    conditions: Conditions
    gradient: Expr


def flows(root: Expr, gradient: Expr, varying: Collection[str]) -> list[Flow]:
    """To the reads of the `varying` tensors. A branch that is not taken gets nothing, even if its slope is NaN."""

    def varies(node: Expr) -> bool:
        return node.dtype.is_float and not node.tensors.isdisjoint(varying)

    found: list[Flow] = []
    arrived: dict[Expr, dict[Conditions, Expr]] = defaultdict(dict, {root: {(): gradient}})
    for node in reversed(list(nodes(root, enter=varies))):
        for conditions, g in arrived.pop(node, {}).items():
            if isinstance(node, Read):
                found.append(Flow(node, None, conditions, g))
                continue
            assert isinstance(node, Op)
            if node.name in ("pad", "edge") and (read := _guarded(node)) and varies(read):
                found.append(Flow(read, node.name, conditions, g))
            for operand, more, share in _shares(node, g):
                earlier = arrived[operand].get(key := conditions + more)
                arrived[operand][key] = share if earlier is None else fill("a + b", a=earlier, b=share)
    return found


def _guarded(node: Op) -> Read:
    assert isinstance(node.args[0], Read)
    return node.args[0]


def _shares(node: Op, g: Expr) -> Iterator[tuple[Expr, Conditions, Expr]]:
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
            for operand, formula in zip(node.args, _SLOPES[name], strict=False):
                yield operand, (), fill(formula, g=g, a=a, b=b, y=node)
