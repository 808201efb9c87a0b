"""Chooses the layout of a step that nothing else constrains: neighbouring threads touch neighbouring vectors."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from nautilus.codegen.ir.layout import completed, room
from nautilus.codegen.ir.tile import Axis, Digit, Layout, Reduce, Scan, Step, Tile, sources
from nautilus.instructions import LINE_BYTES, VECTOR_BYTES, WARP, Via
from nautilus.lang.arith.simplify import divisor_of, linear
from nautilus.lang.ir.expr import ONE, ZERO, Read, Var, as_int, substitute
from nautilus.schedule.plan.loop_nest import Mark
from nautilus.schedule.plan.plan import MemorySpace

_FAR = 1 << 40  # stands for a distance that is not known
_LEAST_INTERIOR = 4  # with so many tiles along an axis, a ragged last one does not narrow the others' vectors
_LEAST_ALONG = LINE_BYTES // VECTOR_BYTES  # threads along an axis; with a vector each, they fill a line
_WORTH_MERGING = 2 * WARP  # with so many terms for each result, a merge across warps costs little
_VECTORS_OF_LONG_ROW = 4  # vectors, from which on threads share a row of terms, or a warp would touch many lines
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
    along = [x for x, step in zip(access.args, tile.view.strides, strict=True) if step is ONE and axis.name in x.free]
    starts = [divisor_of(substitute(subscript, {axis.name: ZERO})) * size for subscript in along]
    return math.gcd(max(math.gcd(tile.view.alignment, *rows, *ends[-1:], *starts) // size, 1), axis.extent)


def coalesced(step: Step, tiles: Mapping[str, Tile], threads: int, vectors: bool = True) -> Layout:
    """The layout that suits the step's largest access, in global memory if it has one there."""
    axes, spare = step.axes, room(step.axes, threads)
    free = [at for at, axis in enumerate(axes) if not axis.lane and not axis.mark and axis.extent > 1]
    if spare == 1 or not free:
        return completed((), axes)
    access = max((step.target, *sources(step)), key=lambda access: _importance(access, tiles[access.tensor], axes))
    tile = tiles[access.tensor]
    strides = _strides(access, tile, axes)
    order = _axes_for_threads(step, free, strides, spare, VECTOR_BYTES // tile.dtype.bytes if vectors else 1)
    if vectors and (short := _short_rows(step, access, tile, order, strides, spare)):
        return short
    is_marked = any(axis.mark == Mark.VECTORIZE for axis in axes)
    is_contiguous = strides[order[0]] == 1 and not is_marked
    vector = _vector_for_all(step, access, tile, order, spare) if vectors and is_contiguous else 1
    if not step.via:  # a thread's neighbours that cannot move at once would leave gaps in each access of its warp
        vector = min(vector, _widest_for_others(step, access, tiles, order[0]))
    in_line = min(LINE_BYTES // (vector * tile.dtype.bytes), WARP) if tile.view and is_contiguous else 0
    layout = _spread(axes, order, vector, spare, max(in_line, _LEAST_ALONG))
    if isinstance(step, Scan) and order[0] not in step.along:
        layout = _in_runs(layout, step.along)
    # Terms that are neighbours in memory, and that one thread walks, go last so that it can load them at once.
    walked = [at for at in free if strides[at] == 1 and at not in order and not is_contiguous]
    return layout if is_marked else tuple(sorted(layout, key=lambda digit: digit.axis in walked))


def walked_alone(step: Step, tiles: Mapping[str, Tile]) -> Layout:
    """The layout of a step that no threads share. A copy from global memory walks the contiguous axis innermost."""
    layout, loads = completed((), step.axes), [read for read in sources(step) if tiles[read.tensor].view]
    if not step.via or len(loads) != 1 or any(axis.mark for axis in step.axes):
        return layout
    strides = _strides(loads[0], tiles[loads[0].tensor], step.axes)
    return tuple(sorted(layout, key=lambda digit: not digit.lane and strides[digit.axis] == 1))


def scattered_rows(step: Step, threads: int) -> Layout | None:
    """The layout of an atomic scatter of whole rows, such as `Y[Index[n], d] += ...`; None for any other step.

    Neighbouring threads update neighbours, which lie in other banks of shared memory, or in one sector.
    """
    if not isinstance(step, Reduce) or not step.is_atomic or not any(at.tensors for at in step.target.args):
        return None
    axes, last = step.axes, step.target.args[-1]
    along = [at for at, axis in enumerate(axes) if axis.name in last.free and axis.extent > 1]
    if last.tensors or not along or any(axis.lane or axis.mark for axis in axes):
        return None
    others = [at for at in reversed(range(len(axes))) if at != along[-1] and axes[at].extent > 1]
    return _spread(axes, [along[-1], *others], 1, threads, WARP)


def _importance(access: Read, tile: Tile, axes: Sequence[Axis]) -> tuple[bool, int]:
    """Ranks a step's accesses: those to global memory first, and then by their number of elements."""
    points = math.prod(axis.extent for axis in axes if axis.name in access.free)
    return tile.space == MemorySpace.GLOBAL and points > 1, points


def _axes_for_threads(step: Step, free: list[int], strides: list[int], threads: int, vector: int) -> list[int]:
    """The axes that threads share, nearest in memory first.

    Threads share a result only if the results are too few for them, or a long reduction runs along memory. Where the
    terms are many enough to pay for a merge, too few means less than a vector of results for each thread.
    """
    axes = step.axes
    reducing = {at for at in free if isinstance(step, Reduce) and axes[at].name not in step.target.free}
    taps = _taps(step, reducing)
    order = sorted(free, key=lambda at: (at in taps, strides[at] or 2 * _FAR, at in reducing, -at))
    terms = math.prod(axes[at].extent for at in reducing)
    results_each = vector if terms >= _WORTH_MERGING and strides[order[0]] == 1 else 1
    if math.prod(axes[at].extent for at in free if at not in reducing | taps) < threads * results_each:
        return order
    long_row = min(WARP, _VECTORS_OF_LONG_ROW * vector) if vector > 1 and strides[order[0]] == 1 else WARP
    return [at for at in order if at not in reducing or (at == order[0] and axes[at].extent >= long_row)]


def _taps(step: Step, reducing: Collection[int]) -> set[int]:
    """Finds the short axes of results that index a window, as `r` in `dW[r] = sum(X[p + r] * dY[p] for p)`.

    They should stay in one thread, which can then reuse what it has loaded.
    """
    operands = sources(step)

    def is_tap(axis: Axis, term: Axis) -> bool:
        shifts = any({axis.name, term.name} <= subscript.free for read in operands for subscript in read.args)
        shares_an_operand = any(term.name in read.free and axis.name not in read.free for read in operands)
        return axis.extent < min(term.extent, _LEAST_ALONG) and shifts and shares_an_operand

    results = (at for at in range(len(step.axes)) if at not in reducing)
    return {at for at in results if any(is_tap(step.axes[at], step.axes[term]) for term in reducing)}


def _vector_for_all(step: Step, access: Read, tile: Tile, order: list[int], threads: int) -> int:
    """The longest vector that leaves no thread idle. A cp.async keeps the longest of all."""
    vector = _vector(access, tile, step.axes[order[0]], has_interior=not step.via)
    elements = math.prod(step.axes[at].extent for at in order)
    while step.via != Via.ASYNC and vector > 1 and elements // vector < threads:
        vector //= 2
    return vector


def _widest_for_others(step: Step, access: Read, tiles: Mapping[str, Tile], along: int) -> int:
    """The longest vector that suits the step's misaligned accesses that are as large as this one."""
    axis, importance, widest = step.axes[along], _importance(access, tiles[access.tensor], step.axes), VECTOR_BYTES
    for other in sources(step):
        tile = tiles[other.tensor]
        is_like = _importance(other, tile, step.axes) == importance and _strides(other, tile, step.axes)[along] == 1
        vector = _vector(other, tile, axis, has_interior=True)
        if is_like and tile.view and other.tensor != access.tensor and vector * tile.dtype.bytes < VECTOR_BYTES:
            widest = min(widest, vector)
    return widest


def _spread(axes: Sequence[Axis], order: list[int], vector: int, threads: int, in_line: int) -> Layout:
    """Deals the threads out to the axes in this order, `in_line` or more to the first. Each walks what they leave."""
    spread, walked, lane = [], {}, 1
    for position, at in enumerate(order):
        scale = vector if position == 0 else 1
        count, later = axes[at].extent // scale, math.prod(axes[other].extent for other in order[position + 1 :])
        share = _share(count, later, threads // lane, in_line if position == 0 else _LEAST_ALONG)
        spread.append(Digit(at, scale, share, lane))
        walked[at] = Digit(at, scale * share, -(-count // share))
        lane *= share
    return completed([*spread, *(walked[at] for at in sorted(walked)), Digit(order[0], 1, vector)], axes)


def _in_runs(layout: Layout, along: Collection[int]) -> Layout:
    """Gives each thread a run of neighbouring elements along these axes, so that a scan exchanges one total a run."""
    shared = {digit.axis for digit in layout if digit.lane and digit.axis in along}
    runs = {digit.axis: digit.extent for digit in layout if not digit.lane and digit.axis in shared}
    return tuple(replace(x, scale=runs[x.axis] if x.lane else 1) if x.axis in runs else x for x in layout)


def _short_rows(
    step: Step, access: Read, tile: Tile, order: list[int], strides: list[int], threads: int
) -> Layout | None:
    """Gives each thread a few whole rows, if no vector divides a row and the rows follow each other in memory."""
    if len(order) != 2 or tile.view is None or step.via == Via.ASYNC or any(x.mark for x in step.axes):
        return None
    (along, across), width = order, max(tile.view.alignment // tile.dtype.bytes, 1)
    length, count = step.axes[along].extent, step.axes[across].extent
    rows = width // math.gcd(width, length)
    is_dense = (strides[along], strides[across]) == (1, length)
    if rows == 1 or rows * length > _MOST_SHORT or not is_dense or count % (rows * threads):
        return None
    digits = [Digit(across, rows, threads, 1), Digit(across, rows * threads, count // (rows * threads))]
    return completed([*digits, Digit(across, 1, rows), Digit(along, 1, length)], step.axes)


def _share(count: int, later: int, threads: int, least: int) -> int:
    """How many of the threads go along an axis.

    Of the counts that leave the fewest passes over the tile, it is the nearest to a warp, which merges with no barrier.
    """
    shares = [n for n in range(1, threads + 1) if threads % n == 0]
    shares = [n for n in shares if n >= min(count, threads, least)]
    enough = next((n for n in shares if n >= count), threads)
    return min(
        (n for n in shares if n <= enough),
        key=lambda n: (-(-count // n) * -(-later * n // threads), n < WARP, abs(n - WARP)),
    )
