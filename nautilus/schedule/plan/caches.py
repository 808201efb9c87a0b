"""Caches: which reads each serves, over what region, and whether the hardware can copy it that way."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.errors import ScheduleError
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import Ranges, divisor_of, evaluate, simplify
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.expr import ONE, ZERO, Expr, Var, as_int
from nautilus.lang.ir.limits import LONGEST_AXIS_IN_32_BITS
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import FORMS, check_number
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint, cover, reach
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.plan import Buffer, Cache, Member
from nautilus.schedule.plan.sites import Access
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.schedule import integer, option, site_of, subject, word
from nautilus.targets import Target

TMA_RANK, TMA_BOX, TMA_STEP = 5, 256, 8  # cuTensorMapEncodeTiled's limits: axes, elements along one, and their step
TMA_STRIDE = 2**40  # and bytes between two of them
_LONGEST = 1 << 20  # along a dynamic axis, a longer region is one that follows its size
ASYNC_BYTES = 4  # the narrowest cp.async


@dataclass(frozen=True)
class Scope:
    """What stands still at a site, and so decides the regions there."""

    site: Site
    fixed: Collection[str]
    ranges: Ranges

    def bases(self, access: Access) -> tuple[Expr | None, ...]:
        reaches = (reach(subscript, self.fixed, self.ranges) for subscript in access.subscripts)
        return tuple(found.base if found else None for found in reaches)

    def region(
        self, tensor: str, accesses: Sequence[Access], axes: Sequence[Range], shape: Sequence[Expr]
    ) -> tuple[Footprint, ...]:
        covers, clamped = [], any(access.clamped for access in accesses)
        for position, axis in enumerate(axes):
            reaches = [reach(access.subscripts[position], self.fixed, self.ranges) for access in accesses]
            found = cover(reaches, axis, shape[position] if clamped else None)
            if found is None or (found.extent > _LONGEST and as_int(extent_of(axis)) is None):
                message = f"the part of {tensor} needed at {self.site.stage}.{self.site.loop} has no fixed size"
                hint = "split the loop whose extent is known only at run time, and use its outer part or a loop inside"
                raise ScheduleError(message, self.site.span, hint)
            covers.append(found)
        return tuple(covers)


def new_copy(
    directive: Directive,
    served: Sequence[Access],
    region: tuple[Footprint, ...],
    private: tuple[Loop, ...],
    taken: Collection[str],
    constants: Mapping[str, int],
) -> Cache:
    def number(name: str) -> int | None:
        value = option(directive, name)
        return check_number(FORMS["cache"].options[name], integer(value, constants), value) if value else None

    tensor, space, via = subject(directive), word(directive.args[0]), option(directive, "via")
    name, multicast = fresh(f"{tensor}.{space}", taken), option(directive, "multicast")
    digits: dict[str, int] = {}
    counts = []
    for position, axis in enumerate(region):
        by = served[0].by
        label = min(by.read.args[position].free, default="a") if isinstance(by, Use) else "ijklmn"[position % 6]
        count: Expr = ZERO
        for _, extent in axis.digits:
            variable = fresh(f"{name}.{label}", digits)
            digits[variable], count = extent, count * extent + Var(variable)
        counts.append(simplify(count))
    return Cache(
        *(name, tensor, tensor, space, site_of(directive), region, private, tuple(digits.items()), tuple(counts)),
        *(number("depth") or 1, word(via) if via else "load", number("pad"), number("swizzle"), number("width")),
        directive.span,
        is_multicast=bool(multicast and word(multicast) == "true"),
    )


def points(copy: Cache) -> tuple[Expr, ...]:
    """The tensor's subscripts for each element of the copy, before any clamping."""
    return tuple(replace(axis, edge=None).point(count) for axis, count in zip(copy.region, copy.counts, strict=True))


def contiguous_axis(buffer: Buffer) -> int | None:
    return max((axis for axis, stride in enumerate(buffer.view.strides) if stride is ONE), default=None)


def row_alignment(buffer: Buffer) -> int:
    """What divides the address of every row, in bytes; an element's size, if there are no rows."""
    axis, size = contiguous_axis(buffer), buffer.dtype.bytes
    if axis is None:
        return size
    steps = [divisor_of(stride) * size for other, stride in enumerate(buffer.view.strides) if other != axis]
    return math.gcd(buffer.view.alignment, *steps)


def run_bytes(buffer: Buffer, region: Sequence[Footprint]) -> int:
    """The widest access that can copy a region: each is aligned, and wholly inside the tensor or wholly outside."""
    axis, size = contiguous_axis(buffer), buffer.dtype.bytes
    if axis is None or region[axis].edge is not None or not region[axis].digits or region[axis].digits[-1][0] != 1:
        return size
    *outer, (_, run) = region[axis].digits
    start = simplify(region[axis].base - buffer.axes[axis].lo)
    counts = [run, divisor_of(start), divisor_of(buffer.stored[axis]), *(stride for stride, _ in outer)]
    return max(size, math.gcd(row_alignment(buffer), *(count * size for count in counts)))


def _suits_tma(stride: Expr, size: int) -> bool:
    """Whether a stride is positive and below TMA's limit. A dynamic one has the same sign at all large sizes."""
    is_positive = evaluate(stride, dict.fromkeys(stride.free, UNKNOWN_EXTENT)) > 0
    return is_positive and (as_int(stride) or 0) * size < TMA_STRIDE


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
    if (longest := max(as_int(extent) or 0 for extent in buffer.stored)) > LONGEST_AXIS_IN_32_BITS:
        return f"it has an axis of {longest} elements, and coordinates have 32 bits"
    if writes and divisor_of(buffer.stored[axis]) * buffer.dtype.bytes % VECTOR_BYTES:
        return f"its rows are not a multiple of {VECTOR_BYTES} bytes long, and a store would run past their ends"
    steps = [part.digits[0][0] if part.digits else 1 for part in region]
    is_regular = all(part.edge is None and len(part.digits) <= 1 for part in region)
    if not is_regular or any(step > (1 if writes or at == axis else TMA_STEP) for at, step in enumerate(steps)):
        return "the region is not a plain box"
    if region:
        start = divisor_of(simplify(region[axis].base - buffer.axes[axis].lo))
        if math.gcd(start, region[axis].extent) * buffer.dtype.bytes % VECTOR_BYTES:
            return f"the region's rows do not start and end at multiples of {VECTOR_BYTES} bytes"
        if (longest := max(part.extent * step for part, step in zip(region, steps, strict=True))) > TMA_BOX:
            return f"the region is {longest} elements long, and the limit is {TMA_BOX}"
    return None


def check_copy(copy: Cache, buffer: Buffer | None, writes: bool, target: Target) -> None:
    """`buffer` is the other end of the copy, if that is in global memory."""

    def refuse(reason: str) -> ScheduleError:
        message = f"{copy.tensor} cannot be copied via={copy.via}: {reason}"
        return ScheduleError(message, copy.span, "via=load serves any array")

    if copy.space == "register" and (copy.pad is not None or copy.swizzle or copy.width):
        raise ScheduleError("pad, swizzle and width are options of a cache in shared memory", copy.span)
    if copy.width and not writes:
        raise ScheduleError(
            "width is an option of a staged write", copy.span, "cache an output at one of its own loops"
        )
    if copy.swizzle not in (None, 32, 64, 128) or (copy.pad and (copy.swizzle or copy.via == "tma")):
        raise ScheduleError("swizzle is 32, 64 or 128, and neither it nor via=tma goes with pad", copy.span)
    if copy.is_multicast and (writes or copy.via != "tma"):
        raise ScheduleError("only a cache that is filled via=tma can be multicast", copy.span, "remove multicast")
    if copy.via == "load":
        return
    if copy.via not in target.instructions:
        raise refuse(f"{target.name} does not have it")
    if buffer is None or copy.space != "shared":
        raise refuse("that copies only between global and shared memory")
    if copy.via == "tma" and (obstacle := tma_obstacle(buffer, copy.region, writes)):
        raise refuse(obstacle)
    if copy.via == "async" and writes:
        raise refuse("that cannot write to global memory")
    if copy.via == "async" and (run := run_bytes(buffer, copy.region)) < ASYNC_BYTES:
        raise refuse(f"its rows can be copied only {run} bytes at a time, and the least is {ASYNC_BYTES}")


def check_multicast(copy: Cache, members: Sequence[Member], rank: str) -> None:
    """`members` are the stages of its kernel."""
    loops = [loop for placed in members for loop in placed.nest.bound_to("cluster")]
    if any(rank in cover.base.free for cover in copy.region):
        reason = "the blocks of a cluster need different parts of it"
    elif size_of(loops) == 1 or any(loop.reduces for loop in loops):
        reason = "that needs a cluster whose blocks have results of their own"
    else:
        return
    hint = "bind a loop along which it does not vary to cluster, or remove multicast"
    raise ScheduleError(f"{copy.tensor} cannot be multicast: {reason}", copy.span, hint)
