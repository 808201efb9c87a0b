"""The kernels that copy a repacked tensor to or from its workspace, and the pieces into which f32 values are split."""

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes

from nautilus.codegen.ir.tile import Axis, Map, Tile, TileKernel
from nautilus.instructions import BANK_BYTES
from nautilus.lang.arith.simplify import Ranges, ceil_div, simplify
from nautilus.lang.ir.dtypes import BF16, F32
from nautilus.lang.ir.expr import ONE, ZERO, Const, Expr, Op, Read, Var, as_int, maximum, minimum, select
from nautilus.lang.sema.guards import within
from nautilus.schedule.plan.copies import contiguous_axis
from nautilus.schedule.plan.plan import Buffer, LaunchConfig, MemorySpace, Plan
from nautilus.schedule.plan.repack import memory_order
from nautilus.schedule.problem import View
from nautilus.schedule.rewrite.computation import size_ranges

_THREADS, _POINTS = 256, 4096  # of a block
_SQUARE = 64  # the side of a tile that is transposed
_LONGEST_ROW = _POINTS // 8  # of a tile that is not transposed
_LARGEST = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)


def pieces_of(value: Expr, count: int) -> list[Expr]:
    """Splits an f32 value into bf16 ones that add up to it, largest first. The first never rounds to infinity."""
    if count == 1:
        return [value]
    pieces: list[Expr] = [Op("cast", (minimum(maximum(value, Const(-_LARGEST, F32)), Const(_LARGEST, F32)),), BF16)]
    while len(pieces) < count:
        value = Op("sub", (value, Op("promote", (pieces[-1],), F32)), F32)
        pieces.append(Op("cast", (value,), BF16))
    return pieces


def piece_name(tile: str, piece: int) -> str:
    return f"{tile}.{piece}"


@dataclass(frozen=True)
class _MergedAxis:
    """One or more axes that follow each other both in the user's array and in the workspace."""

    extent: Expr
    padded: Expr
    theirs: Expr  # its stride in the user's array
    ours: Expr  # and in the workspace


def _merged_axes(buffer: Buffer, original: Buffer) -> list[_MergedAxis]:
    """The axes of the copy, slowest first in the user's array. The workspace's contiguous axis comes last."""
    fast = contiguous_axis(buffer)
    assert fast is not None
    axes = [
        _MergedAxis(*x)
        for x in zip(buffer.shape, buffer.padded_shape, original.view.strides, buffer.view.strides, strict=True)
    ]
    runs = [_MergedAxis(ONE, ONE, ZERO, ZERO)]
    for axis in (axes[at] for at in memory_order(original) if at != fast and axes[at].extent is not ONE):
        last = runs[-1]
        if (last.theirs, last.ours) == (simplify(axis.theirs * axis.extent), simplify(axis.ours * axis.extent)):
            extent = simplify(runs.pop().extent * axis.extent)
            axis = _MergedAxis(extent, extent, axis.theirs, axis.ours)
        runs.append(axis)
    return [*runs, axes[fast]]


def repack_kernels(plan: Plan, outputs: bool) -> Iterator[TileKernel]:
    """The kernels that copy repacked inputs to their workspaces, or repacked outputs from theirs."""
    for name, buffer in plan.buffers.items():
        if buffer.of and (name in plan.members) == outputs and ZERO not in buffer.shape:
            yield _kernel(buffer, buffer.of, outputs, plan)


def _tile_axes(name: str, rows: _MergedAxis, columns: _MergedAxis, transposes: bool) -> tuple[Axis, Axis]:
    def fitted(run: _MergedAxis, most: int) -> int:
        return min(most, 1 << ((as_int(run.padded) or most) - 1).bit_length())

    width = fitted(columns, _POINTS // fitted(rows, _SQUARE) if transposes else _LONGEST_ROW)
    return Axis(f"{name}.row", fitted(rows, _POINTS // width)), Axis(f"{name}.column", width)


def _kernel(buffer: Buffer, original: Buffer, is_output: bool, plan: Plan) -> TileKernel:
    """Copies a tile of the last two axes in each block, through shared memory if it transposes them."""
    runs, name = _merged_axes(buffer, original), f"{original.name}.repack"
    transposes = runs[-2].theirs is ONE and runs[-1].theirs is not ONE
    axes = _tile_axes(name, runs[-2], runs[-1], transposes)
    steps = [*[1] * (len(runs) - 2), *(axis.extent for axis in axes)]
    grid = tuple((f"{name}.{at}", ceil_div(run.padded, n)) for at, (run, n) in enumerate(zip(runs, steps, strict=True)))
    sizes, inner = size_ranges(plan.problem.algorithm), tuple(Var(axis.name) for axis in axes)
    known = Ranges(sizes) | {axis.name: (0, axis.extent - 1) for axis in axes}
    known |= {loop: (0, known.bounds(extent)[1] - 1) for loop, extent in grid}
    starts = [Var(loop) * step for (loop, _), step in zip(grid, steps, strict=True)]
    place = tuple(map(known.simplify, [*starts[:-2], *map(Expr.__add__, starts[-2:], inner)]))

    view = View(tuple(run.theirs for run in runs), original.view.alignment)
    theirs = Tile(original.name, original.dtype, tuple(run.extent for run in runs), MemorySpace.GLOBAL, view)
    names = [piece_name(buffer.name, n) for n in range(buffer.pieces)] if buffer.pieces > 1 else [buffer.name]
    shape, view = tuple(run.padded for run in runs), View(tuple(run.ours for run in runs))
    ours = [Tile(own, buffer.dtype, shape, MemorySpace.GLOBAL, view) for own in names]
    source, targets = (ours[0], [theirs]) if is_output else (theirs, ours)
    tiles, body = [theirs, *ours], []
    value = select(
        known.simplify(within(place, source.shape)), Read(source.name, place, source.dtype), Const(0, source.dtype)
    )
    if transposes:  # an odd number of words in a row lets threads go down a column without meeting in a bank
        shape, pad = tuple(Const(axis.extent) for axis in axes), max(BANK_BYTES // source.dtype.bytes, 1)
        tiles.append(Tile(f"{name}.turned", source.dtype, shape, MemorySpace.SHARED, pad=pad, tensor=original.name))
        body.append(Map(Read(tiles[-1].name, inner, source.dtype), value, axes))
        value = body[-1].target
    for target, piece in zip(targets, pieces_of(value, buffer.pieces), strict=True):
        body.append(
            Map(Read(target.name, place, target.dtype), piece, axes, known.simplify(within(place, target.shape)))
        )
    return TileKernel(name, grid, {tile.name: tile for tile in tiles}, tuple(body), LaunchConfig(_THREADS), sizes)
