"""Chooses the layout of a step that nothing else constrains: neighbouring threads touch neighbouring vectors."""

import math
from collections.abc import Mapping, Sequence

from nautilus.codegen.ir.layout import completed, room
from nautilus.codegen.ir.tile import Axis, Digit, Layout, Reduce, Step, Tile, sources
from nautilus.instructions import VECTOR_BYTES, WARP, Via
from nautilus.lang.arith.simplify import divisor_of, linear
from nautilus.lang.ir.expr import ONE, Read, Var, as_int
from nautilus.schedule.plan.loop_nest import Mark
from nautilus.schedule.plan.plan import MemorySpace

_FAR = 1 << 40  # stands for a distance that is not known
_LEAST_INTERIOR = 4  # tiles along an axis, from which on the last one need not hold back the others
_LEAST_ALONG = WARP // 4  # threads along an axis; with a vector each, they fill a line of the cache
_MOST_SHORT = 64  # elements in the short rows of one thread


def _strides(access: Read, tile: Tile, axes: Sequence[Axis]) -> list[int]:
    """Roughly how far apart in memory the neighbours along each axis are; 0 where the access does not vary."""
    if tile.view:
        steps = [_FAR if step is None else abs(step) for step in map(as_int, tile.view.strides)]
    else:
        steps = [math.prod(tile.extents[at + 1 :]) for at in range(len(tile.shape))]
    return [
        sum(
            step * (abs(linear(subscript).terms.get(Var(axis.name), 1)) if not subscript.tensors else _FAR)
            for subscript, step in zip(access.args, steps, strict=False)
            if axis.name in subscript.free
        )
        for axis in axes
    ]


def _vector(access: Read, tile: Tile, axis: Axis, has_interior: bool) -> int:
    """How many elements along an axis of stride 1 one access could take, at least in interior tiles."""
    size = tile.dtype.bytes
    if tile.view is None:
        return math.gcd(VECTOR_BYTES // size, axis.extent)
    rows = [divisor_of(step) * size for step in tile.view.strides if step is not ONE]
    lengths = [extent for extent, step in zip(tile.shape, tile.view.strides, strict=True) if step is ONE]
    ends = [
        divisor_of(n) * size
        for n in lengths
        if not has_interior or (as_int(n) or math.inf) < _LEAST_INTERIOR * axis.extent
    ]
    return math.gcd(max(math.gcd(tile.view.alignment, *rows, *ends[-1:]) // size, 1), axis.extent)


def coalesced(step: Step, tiles: Mapping[str, Tile], threads: int, vectors: bool = True) -> Layout:
    """The layout that suits the step's largest access, in global memory if it has one there."""
    axes, spare = step.axes, room(step.axes, threads)
    free = [at for at, axis in enumerate(axes) if not axis.lane and not axis.mark and axis.extent > 1]
    if spare == 1 or not free:
        return completed((), axes)
    access = max((step.target, *sources(step)), key=lambda access: _weight(access, tiles[access.tensor], axes))
    tile = tiles[access.tensor]
    strides = _strides(access, tile, axes)
    order = _axes_for_threads(step, free, strides, spare)
    if vectors and (short := _short_rows(step, access, tile, order, strides, spare)):
        return short
    is_contiguous = strides[order[0]] == 1 and not any(axis.mark == Mark.VECTORIZE for axis in axes)
    vector = _vector_for_all(step, access, tile, order, spare) if vectors and is_contiguous else 1
    return _spread(axes, order, vector, spare)


def _weight(access: Read, tile: Tile, axes: Sequence[Axis]) -> tuple[bool, int]:
    points = math.prod(axis.extent for axis in axes if axis.name in access.free)
    return tile.space == MemorySpace.GLOBAL and points > 1, points


def _axes_for_threads(step: Step, free: list[int], strides: list[int], threads: int) -> list[int]:
    """The axes that threads share, nearest in memory first.

    Threads share a result only if the results are too few for them, or a long reduction runs along memory.
    """
    axes = step.axes
    reducing = {at for at in free if isinstance(step, Reduce) and axes[at].name not in step.target.free}
    order = sorted(free, key=lambda at: (strides[at] or 2 * _FAR, at in reducing, -at))
    if math.prod(axes[at].extent for at in free if at not in reducing) < threads:
        return order
    return [at for at in order if at not in reducing or (at == order[0] and axes[at].extent >= WARP)]


def _vector_for_all(step: Step, access: Read, tile: Tile, order: list[int], threads: int) -> int:
    """The longest vector that leaves no thread idle. A cp.async keeps the longest of all."""
    vector = _vector(access, tile, step.axes[order[0]], has_interior=not step.via)
    elements = math.prod(step.axes[at].extent for at in order)
    while step.via != Via.ASYNC and vector > 1 and elements // vector < threads:
        vector //= 2
    return vector


def _spread(axes: Sequence[Axis], order: list[int], vector: int, threads: int) -> Layout:
    """Deals the threads out to the axes in this order. Each thread walks what they leave."""
    spread, walked, lane = [], {}, 1
    for position, at in enumerate(order):
        scale = vector if position == 0 else 1
        count, later = axes[at].extent // scale, math.prod(axes[other].extent for other in order[position + 1 :])
        share = _share(count, later, threads // lane)
        spread.append(Digit(at, scale, share, lane))
        walked[at] = Digit(at, scale * share, -(-count // share))
        lane *= share
    return completed([*spread, *(walked[at] for at in sorted(walked)), Digit(order[0], 1, vector)], axes)


def _short_rows(
    step: Step, access: Read, tile: Tile, order: list[int], strides: list[int], threads: int
) -> Layout | None:
    """Gives each thread a few whole rows, if no vector divides a row and the rows follow each other in memory."""
    if len(order) != 2 or tile.view is None or step.via == Via.ASYNC or any(x.mark for x in step.axes):
        return None
    (along, across), width = order, max(tile.view.alignment // tile.dtype.bytes, 1)
    length, count = step.axes[along].extent, step.axes[across].extent
    rows = width // math.gcd(width, length)
    if (
        rows == 1
        or rows * length > _MOST_SHORT
        or (strides[along], strides[across]) != (1, length)
        or count % (rows * threads)
    ):
        return None
    digits = [Digit(across, rows, threads, 1), Digit(across, rows * threads, count // (rows * threads))]
    return completed([*digits, Digit(across, 1, rows), Digit(along, 1, length)], step.axes)


def _share(count: int, later: int, threads: int) -> int:
    """How many of the threads go along an axis.

    Of the counts that leave the fewest passes over the tile, it is the nearest to a warp, which merges with no barrier.
    """
    shares = [n for n in range(1, threads + 1) if threads % n == 0]
    shares = [n for n in shares if n >= min(count, threads, _LEAST_ALONG)]
    enough = next((n for n in shares if n >= count), threads)
    return min(
        (n for n in shares if n <= enough),
        key=lambda n: (-(-count // n) * -(-later * n // threads), n < WARP, abs(n - WARP)),
    )
