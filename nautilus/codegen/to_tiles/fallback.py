"""The flag that a checked sum or a broken table sets (see checked_sums.py), and the kernels that run only then."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nautilus.codegen.ir import thread
from nautilus.codegen.ir.tile import Axis, Map, Node, Reduce, Sync, SyncKind, Tile, TileKernel
from nautilus.codegen.module import Pointer
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.instructions import WARP
from nautilus.lang.arith.simplify import ceil_div
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Op, Read, Var, all_of, less, substitute
from nautilus.lang.sema.operators import logic
from nautilus.schedule.plan.checked_sums import checked_tables
from nautilus.schedule.plan.plan import LaunchConfig, MemorySpace, Plan
from nautilus.schedule.problem import View
from nautilus.schedule.rewrite.computation import Accumulation, scaled_by, size_ranges
from nautilus.schedule.rewrite.mask_bounds import negation

FLAG = "$fallback"  # its workspace
_FLAG_TILE = Tile(FLAG, BOOL, (ONE,), MemorySpace.GLOBAL, View((ONE,)))
_FLAG = Read(_FLAG_TILE.name, (ZERO,), BOOL)
_MAGNIFYING = 2.0**10  # what underflow has lost shows only next to the least numbers, unless it is scaled by this


def reset_kernel(plan: Plan) -> TileKernel:
    """The kernel that clears the flag, before all others."""
    tiles, sizes = {_FLAG_TILE.name: _FLAG_TILE}, size_ranges(plan.problem.algorithm)
    return TileKernel("reset", (), tiles, (Map(_FLAG, FALSE, ()),), LaunchConfig(WARP), sizes)


def table_checks(plan: Plan) -> Iterator[TileKernel]:
    """For each table that data can break, a kernel that sets the flag if it is."""
    for table in checked_tables(plan):
        (index,), tiles, name = table.axes, TileTable(plan), f"{table.name}.check"
        point = Var(name) * WARP + Var(f"{name}.lane")
        is_broken = tiles.looked_up(substitute(table.is_broken, {index.name: point}))
        step = set_flag(is_broken, [Axis(f"{name}.lane", WARP)], less(point, index.hi), tiles)
        grid, sizes = ((name, ceil_div(index.hi, WARP)),), size_ranges(plan.problem.algorithm)
        yield TileKernel(name, grid, tiles.tiles, (step,), LaunchConfig(WARP), sizes)


def is_suspect(total: Expr, reduction: Accumulation, resolve: Callable[[Expr], Expr]) -> Expr:
    """Whether a total is not finite with its moved factors, or may have underflowed before one of them scaled it up."""
    factors = [(name, resolve(factor)) for name, factor in reduction.moved_factors]
    found = _reaches(scaled_by(total, factors), math.inf)
    tiny, one = float(np.finfo(total.dtype.carrier.numpy).tiny) * _MAGNIFYING, Const(1, total.dtype)
    first = 0 if reduction.may_underflow else 1  # before any factor, the total is otherwise known to be in range
    for at in range(first, len(factors)):
        is_tiny = negation(_reaches(scaled_by(total, factors[:at]), tiny))
        found = logic("or", found, all_of([is_tiny, _reaches(scaled_by(one, factors[at:]), _MAGNIFYING)]))
    return logic("or", found, _reaches(total, math.inf)) if factors else found


def is_not_finite(value: Expr) -> Expr:
    return _reaches(value, math.inf)


def _reaches(value: Expr, size: float) -> Expr:
    """Whether abs(value) >= size, or the value is NaN."""
    return negation(less(Op("abs", (value,), value.dtype), Const(size, value.dtype)))


def set_flag(condition: Expr, axes: Sequence[Axis], mask: Expr, tiles: TileTable) -> Reduce:
    """The step that sets the flag if the condition holds at any point under the mask."""
    return Reduce(tiles.at(_FLAG_TILE, [ZERO]), "or", condition, tuple(axes), mask, is_atomic=True)


def set_flag_by_rows(name: str, condition: Expr, axes: tuple[Axis, ...], mask: Expr, tiles: TileTable) -> list[Node]:
    """Like `set_flag`, but with one store for each row of a tile rather than for each element."""
    rows = tuple(axis for axis in axes if axis.lane or axis is not axes[-1])
    found = tiles.local(name, "suspect", BOOL, rows)
    search = Reduce(found, "or", condition, axes, mask)
    return [
        Map(found, FALSE, rows),
        search,
        Sync(SyncKind.MERGE, "or", places=(found,)),
        set_flag(found, rows, TRUE, tiles),
    ]


def only_if_flagged(function: thread.Function) -> thread.Function:
    """Makes a kernel do nothing unless the flag is set."""
    return replace(
        function,
        name=f"{function.name}.fallback",
        parameters=(*function.parameters, (_FLAG_TILE.name, Pointer(_FLAG_TILE.name))),
        arrays={**function.arrays, _FLAG_TILE.name: thread.Array(_FLAG_TILE.name, BOOL, "global")},
        body=(thread.If(_FLAG, function.body),),
    )
