"""Boxes of index values, cut into blocks that fit in memory."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nautilus.lang.ir.evaluate import Array
from nautilus.lang.ir.expr import Expr

BLOCK = 2**20  # elements of the largest temporary array

Grid = Mapping[str, range]  # the values of each index, in the order of the arrays' axes
Evaluator = Callable[[Expr, Mapping[str, Any]], Array]  # an expression, for these values of its indices


def shape_of(grid: Grid) -> tuple[int, ...]:
    return tuple(len(values) for values in grid.values())


def volume(grid: Grid, names: Collection[str] | None = None) -> int:
    return math.prod(len(values) for name, values in grid.items() if names is None or name in names)


def coordinates(grid: Grid) -> dict[str, Array]:
    """Each index as an array along its own axis."""
    return dict(zip(grid, np.ix_(*(np.arange(values.start, values.stop) for values in grid.values())), strict=True))


def window(part: Grid, whole: Grid) -> tuple[Any, ...]:
    """Where a part lies in an array over the whole. Indices that the whole lacks are ignored."""
    return (*(slice(part[name].start - all_.start, part[name].stop - all_.start) for name, all_ in whole.items()), ...)


def halves(grid: Grid, name: str) -> tuple[Grid, Grid]:
    middle = len(grid[name]) // 2
    return {**grid, name: grid[name][:middle]}, {**grid, name: grid[name][middle:]}


def blocks(
    grid: Grid, arrays: Sequence[Collection[str]] = (), uncut: Collection[str] = (), most: int = BLOCK
) -> Iterator[Grid]:
    """Parts of the grid, in order, over which each array is small. An array is given by its indices."""
    stack = [grid] if volume(grid) else []
    while stack:
        part = stack.pop()
        largest = max(arrays or [grid], key=lambda names: volume(part, names))
        choices = [name for name in part if name in largest and name not in uncut and len(part[name]) > 1]
        if volume(part, largest) <= most or not choices:
            yield part
        else:
            stack.extend(reversed(halves(part, max(choices, key=lambda name: len(part[name])))))
