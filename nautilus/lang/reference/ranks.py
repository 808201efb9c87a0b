"""Computes `sort` and `argsort` over a box of their stage. Each row of terms is sorted once, for all its ranks."""

import numpy as np

from nautilus.lang.ir.algorithm import Reduction
from nautilus.lang.ir.evaluate import Array
from nautilus.lang.ir.expr import Expr, all_of
from nautilus.lang.reference.grids import BLOCK, EvaluateAt, Grid, blocks, coordinates, shape_of, volume, window
from nautilus.lang.sema.guards import bounds_of


def ranked(at: EvaluateAt, term: Expr, reduction: Reduction, box: Grid, empty: Array) -> Array:
    """Returns the term of the reduction's rank, or its index, at each point. A rank with no term gives `empty`."""
    found = np.full(shape_of(box), empty)
    mask = all_of([*(test for loop in reduction.ranges for test in bounds_of(loop)), reduction.where])
    rows = box.keys() & (term.free | mask.free)  # along any other axis, only the rank changes
    stack = [box] if volume(box) else []
    while stack:
        part = stack.pop()
        loops = _loops(at, reduction, part)
        if not volume(loops):
            continue
        if volume(part, rows) > 1 and volume(part, rows) * volume(loops) > BLOCK:
            stack += blocks(part, [rows], most=volume(part, rows) // 2)  # ragged rows get shorter loops by this
            continue
        row_grid = {name: span if name in rows else span[:1] for name, span in part.items()}
        terms, order, count = _sorted_rows(at, term, mask, row_grid, loops)
        ranks = np.broadcast_to(at(reduction.rank, coordinates(part)), shape_of(part))
        places = np.take_along_axis(order, np.clip(ranks, 0, volume(loops) - 1)[..., None], -1)
        if reduction.kind == "argsort":
            picked = places + loops[reduction.ranges[0].name].start
        else:
            picked = np.take_along_axis(terms, places, -1)
        found[window(part, box)] = np.where((ranks >= 0) & (ranks < count), picked[..., 0], empty)
    return found


def _loops(at: EvaluateAt, reduction: Reduction, box: Grid) -> Grid:
    """Returns all the values that each index of the reduction takes anywhere in the box."""
    loops: dict[str, range] = {}
    for loop in reduction.ranges:
        free, grid = loop.lo.free | loop.hi.free, {**box, **loops}
        values = coordinates({name: x if name in free else x[:1] for name, x in grid.items()})
        loops[loop.name] = range(int(at(loop.lo, values).min()), int(at(loop.hi, values).max()))
        if not loops[loop.name]:
            break
    return loops


def _sorted_rows(at: EvaluateAt, term: Expr, mask: Expr, rows: Grid, loops: Grid) -> tuple[Array, Array, Array]:
    """Returns the terms of each row, their order with those that the mask keeps first, and the number of those."""
    grid = {**rows, **loops}
    values, flat = coordinates(grid), (*shape_of(rows), volume(loops))
    terms, keep = (np.broadcast_to(at(expr, values), shape_of(grid)).reshape(flat) for expr in (term, mask))
    # NumPy's stable sorts put NaN last, and take -0.0 as equal to 0.0.
    order = np.argsort(terms, kind="stable") if keep.all() else np.lexsort((terms, ~keep))
    return terms, order, keep.sum(-1)
