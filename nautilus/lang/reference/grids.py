"""Boxes of index values: cutting them into blocks that fit in memory, and bounding a subscript over one.

The interval arithmetic here is the reference's own, so that a mistake in the compiler's cannot hide itself.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from nautilus.lang.ir.evaluate import Array
from nautilus.lang.ir.expr import Const, Expr, Op, Var, nodes

BLOCK = 2**20  # elements of the largest temporary array

Grid = Mapping[str, range]  # the values of each index, in the order of the arrays' axes
EvaluateAt = Callable[[Expr, Mapping[str, Any]], Array]  # an expression, for these values of its indices
Interval = tuple[int, int]  # both ends included


def shape_of(grid: Grid) -> tuple[int, ...]:
    return tuple(len(values) for values in grid.values())


def volume(grid: Grid, names: Collection[str] | None = None) -> int:
    """Counts the points of the grid, or of its projection on the named indices."""
    return math.prod(len(values) for name, values in grid.items() if names is None or name in names)


def coordinates(grid: Grid) -> dict[str, Array]:
    """Returns the values of each index as an array along its own axis, so that they broadcast over the grid."""
    return dict(zip(grid, np.ix_(*(np.arange(values.start, values.stop) for values in grid.values())), strict=True))


def window(part: Grid, whole: Grid) -> tuple[Any, ...]:
    """Returns the slices that select a part from an array over the whole. Indices that the whole lacks are ignored."""
    return (*(slice(part[name].start - all_.start, part[name].stop - all_.start) for name, all_ in whole.items()), ...)


def overlap(first: Grid, second: Grid) -> dict[str, range]:
    """Returns the points that two grids over the same indices share."""
    return {name: range(max(x.start, second[name].start), min(x.stop, second[name].stop)) for name, x in first.items()}


def halves(grid: Grid, name: str) -> tuple[Grid, Grid]:
    """Cuts the grid in two along one index."""
    middle = len(grid[name]) // 2
    return {**grid, name: grid[name][:middle]}, {**grid, name: grid[name][middle:]}


def blocks(
    grid: Grid, arrays: Sequence[Collection[str]] = (), uncut: Collection[str] = (), most: int = BLOCK
) -> Iterator[Grid]:
    """Cuts the grid into parts, in order, over which no array has more than `most` elements.

    Each of `arrays` is given by the names of its indices. The indices in `uncut` stay whole.
    """
    stack = [grid] if volume(grid) else []
    while stack:
        part = stack.pop()
        largest = max(arrays or [grid], key=lambda names: volume(part, names))
        choices = [name for name in part if name in largest and name not in uncut and len(part[name]) > 1]
        if volume(part, largest) <= most or not choices:
            yield part
        else:
            stack.extend(reversed(halves(part, max(choices, key=lambda name: len(part[name])))))


def interval(expr: Expr, variables: Mapping[str, Interval]) -> Interval:
    """Bounds an integer expression. What may wrap, or is not understood, may be anything of its type."""
    found: dict[Expr, Interval] = {}
    for node in nodes(expr, enter=lambda node: node.dtype.is_integer):
        least, most = anything = node.dtype.carrier.limits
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
        case "min", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "max", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "select", [first, second]:
            return _around([*first, *second])
    return _of_product_or_quotient(name, operands)


def _of_product_or_quotient(name: str, operands: Sequence[Interval]) -> Interval | None:
    match name, operands:
        case "mul", [first, second]:
            return _around([x * y for x, y in product(first, second)])
        case "floordiv", [first, second] if second[0] > 0:
            return _around([x // y for x, y in product(first, second)])
        case "mod", [(a, b), (c, d)] if c > 0:
            return (a % c, b % c) if c == d and a // c == b // c else (0, d - 1)
    return None


def _around(values: Sequence[int]) -> Interval:
    return min(values), max(values)
