"""What the hardware can copy between global and shared memory: the demands of cp.async and of TMA."""

import math
from collections.abc import Sequence

from nautilus.instructions import ASYNC_BYTES, SWIZZLES, VECTOR_BYTES, Via
from nautilus.lang.arith.simplify import divisor_of, evaluate, simplify
from nautilus.lang.ir.expr import ONE, Expr, as_int
from nautilus.lang.ir.limits import LONGEST_AXIS_IN_32_BITS
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.plan import Buffer, Cache, MemorySpace
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.targets import Target

TMA_RANK, TMA_BOX, TMA_STEP = 5, 256, 8  # cuTensorMapEncodeTiled's limits: axes, elements along one, and their step
TMA_STRIDE = 2**40  # and bytes between two of them
_LEAST_RUN = 8  # rows of a box among several in one tile, so that each starts at an address that TMA can write


def contiguous_axis(buffer: Buffer) -> int | None:
    """The axis with a stride of 1, if there is one."""
    return max((axis for axis, stride in enumerate(buffer.view.strides) if stride is ONE), default=None)


def row_alignment(buffer: Buffer) -> int:
    """The bytes that divide the address of every row; an element's size if no axis is contiguous."""
    axis, size = contiguous_axis(buffer), buffer.dtype.bytes
    if axis is None:
        return size
    steps = [divisor_of(stride) * size for other, stride in enumerate(buffer.view.strides) if other != axis]
    return math.gcd(buffer.view.alignment, *steps)


def has_odd_rows(buffer: Buffer) -> bool:
    """Whether some row starts where two neighbouring elements cannot move in one access."""
    return row_alignment(buffer) < 2 * buffer.dtype.bytes


def widest_access(buffer: Buffer, region: Sequence[Footprint]) -> int:
    """The most bytes that one access of a copy can take: each is aligned, and wholly inside the tensor or outside."""
    axis, size = contiguous_axis(buffer), buffer.dtype.bytes
    if axis is None:
        return size
    has_neighbours = bool(region[axis].digits) and region[axis].digits[-1][0] == 1
    if not has_neighbours or region[axis].edge is not None:
        return size
    *outer, (_, run) = region[axis].digits
    start = simplify(region[axis].base - buffer.axes[axis].lo)
    if any(part.gather and part.gather.tied[axis] for part in region):
        return size
    counts = [run, divisor_of(start), divisor_of(buffer.padded_shape[axis]), *(stride for stride, _ in outer)]
    return max(size, math.gcd(row_alignment(buffer), *(count * size for count in counts)))


def copy_obstacle(cache: Cache, buffer: Buffer | None, writes: bool, target: Target) -> str | None:
    """Why a cache cannot be copied the way that it asks. `buffer` is the other end, if that is in global memory."""
    if cache.via == Via.LOAD:
        return None
    if cache.via not in target.instructions:
        return f"{target.name} does not have it"
    if buffer is None or cache.space != MemorySpace.SHARED:
        return "that copies only between global and shared memory"
    if cache.via == Via.TMA:
        return tma_obstacle(buffer, cache.region, writes)
    if writes:
        return "that cannot write to global memory"
    if (widest := widest_access(buffer, cache.region)) < ASYNC_BYTES:
        return f"its rows can be copied only {widest} bytes at a time, and the least is {ASYNC_BYTES}"
    return None


def tma_obstacle(buffer: Buffer, region: Sequence[Footprint] = (), writes: bool = False) -> str | None:
    """Why TMA cannot copy this tensor, or this region of it."""
    axis = contiguous_axis(buffer)
    if axis is None:
        return "none of its axes is contiguous in memory"
    if len(buffer.axes) > TMA_RANK:
        return f"it has {len(buffer.axes)} axes, and the limit is {TMA_RANK}"
    if row_alignment(buffer) % VECTOR_BYTES:
        return f"its rows are aligned to {row_alignment(buffer)} bytes, and TMA needs {VECTOR_BYTES}"
    if not all(_suits_tma(stride, buffer.dtype.bytes) for stride in buffer.view.strides):
        return "it has a stride that is 0, negative or too large"
    if (longest := max(as_int(extent) or 0 for extent in buffer.padded_shape)) > LONGEST_AXIS_IN_32_BITS:
        return f"it has an axis of {longest} elements, and coordinates have 32 bits"
    if writes and divisor_of(buffer.padded_shape[axis]) * buffer.dtype.bytes % VECTOR_BYTES:
        return f"its rows are not a multiple of {VECTOR_BYTES} bytes long, and a store would run past their ends"
    return _box_obstacle(buffer, region, axis, writes) if region else None


def _suits_tma(stride: Expr, size: int) -> bool:
    """Whether a stride is positive and below TMA's limit. A dynamic one has the same sign at all large sizes."""
    is_positive = evaluate(stride, dict.fromkeys(stride.free, UNKNOWN_EXTENT)) > 0
    return is_positive and (as_int(stride) or 0) * size < TMA_STRIDE


def _box_obstacle(buffer: Buffer, region: Sequence[Footprint], row_axis: int, writes: bool) -> str | None:
    steps = [part.digits[0][0] if part.digits else 1 for part in region]
    is_regular = all(part.edge is None and len(part.digits) <= 1 for part in region)
    if not is_regular or any(step > (1 if writes or at == row_axis else TMA_STEP) for at, step in enumerate(steps)):
        return "the region is not a plain box"
    for part in region:
        if part.gather and (part.gather.tied[row_axis] or (part.run % _LEAST_RUN and part.extent > 1)):
            return f"its rows are gathered, and not in runs of a multiple of {_LEAST_RUN}"
    start = divisor_of(simplify(region[row_axis].base - buffer.axes[row_axis].lo))
    if math.gcd(start, region[row_axis].extent) * buffer.dtype.bytes % VECTOR_BYTES:
        return f"the region's rows do not start and end at multiples of {VECTOR_BYTES} bytes"
    lengths = [(part.run or part.extent) * step for part, step in zip(region, steps, strict=True)]
    if lengths[row_axis] * buffer.dtype.bytes % SWIZZLES[0] == 0:  # a longer row is swizzled, and so is several boxes
        lengths[row_axis] = min(lengths[row_axis], TMA_BOX)
    if (longest := max(lengths)) > TMA_BOX:
        return f"the region is {longest} elements long, and the limit is {TMA_BOX}"
    return None
