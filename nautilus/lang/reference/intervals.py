"""The values that a subscript can take over a box, by interval arithmetic of the reference's own."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Const, Expr, Op, Var, nodes

Interval = tuple[int, int]  # both ends included


def interval(expr: Expr, variables: Mapping[str, Interval]) -> Interval:
    """Holds every value of an integer expression. What may wrap, or is not understood, may be anything of its type."""
    found: dict[Expr, Interval] = {}
    for node in nodes(expr, enter=lambda node: node.dtype.is_integer):
        least, most = anything = _range_of(node.dtype.carrier)
        match node:
            case Const(value):
                lo, hi = int(value), int(value)
            case Var(name):
                lo, hi = variables.get(name, anything)
            case Op(name, args):
                lo, hi = _of_operation(name, [found[arg] for arg in args if arg in found]) or anything
            case _:
                lo, hi = anything
        found[node] = (lo, hi) if least <= lo and hi <= most else anything
    return found[expr]


def _range_of(dtype: DType) -> Interval:
    limits = np.iinfo(dtype.numpy)
    return int(limits.min), int(limits.max)


def _of_operation(name: str, operands: Sequence[Interval]) -> Interval | None:
    match name, operands:
        case "promote", [same]:
            return same
        case "neg", [(a, b)]:
            return -b, -a
        case "abs", [(a, b)]:
            return max(0, a, -b), max(-a, b)
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "mul", [first, second]:
            return _around([x * y for x, y in product(first, second)])
        case "floordiv", [first, second] if second[0] > 0:
            return _around([x // y for x, y in product(first, second)])
        case "mod", [(a, b), (c, d)] if c > 0:
            return (a % c, b % c) if c == d and a // c == b // c else (0, d - 1)
        case "min", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "max", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "select", [first, second]:
            return _around([*first, *second])
    return None


def _around(values: Sequence[int]) -> Interval:
    return min(values), max(values)
