"""Loops around launches: `bind(io, to=launch)`, and the stages that are computed at such a loop.

Each of those stages is a kernel of its own in the loop, and its workspace holds only what one iteration reads. One
that nothing reads there is kept whole, and each iteration writes its part.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.expr import as_int
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.dependences import uses_in
from nautilus.schedule.plan.footprints import access_range
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Accumulated, Member
from nautilus.schedule.plan.sites import Access
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.schedule import site_of


def check_launch_loop(member: Member, plan: PartialPlan) -> None:
    """Refuses a loop that is bound to `launch` if it is inside another such loop, or if a scan runs along it."""
    loop, scan = member.nest.launch_loop, member.stage.scan
    assert loop is not None
    if outer := plan.launch_loops.get(member.name):
        message = f"cannot bind {loop.name} to launch: {member.name} is already computed in {outer.id}"
        raise ScheduleError(message, loop.span, "a launch has one loop around it")
    if scan and scan.index in loop.indices:
        message = f"the scan along {scan.index} cannot run through {loop.name}, which is bound to launch"
        raise ScheduleError(message, loop.span, "bind it to block")


def enter_launch_loop(name: str, directive: Directive, plan: PartialPlan) -> None:
    """Puts a stage's kernel into the loop that its compute_at names, with only the part that one iteration needs."""
    stage, site = plan.stages[name], site_of(directive)

    def refuse(reason: str) -> ScheduleError:
        message = f"{name} cannot be computed at {site}: {reason}"
        return ScheduleError(message, site.span, "use compute_root()")

    loop = plan.launch_loops.get(site.stage)
    if loop is None:
        raise refuse(f"{site.stage} does not read it")
    readers = [other for other in plan.stages.values() if name in other.tensors]
    is_read_in_loop = any(_is_in_loop(reader.name, loop, plan) for reader in readers)
    if not is_read_in_loop and (part := _part_written(stage, loop, plan)):
        plan.stages[name], plan.launch_loops[name] = part, loop
        return
    if name in plan.problem.views:
        raise refuse(
            "it is an output, so nothing in that loop may read it, and the loop must walk forwards along one of its "
            "axes, which has the same name and the same fixed range"
        )
    accesses = []
    for reader in readers:
        if reason := _why_outside(plan.members[reader.name], name, loop, plan):
            raise refuse(reason)
        accesses += [plan.access(x) for x in uses_in(reader.name, *reader.inner, *reader.late) if x.read.tensor == name]
    if not (stage.linear_form or stage.interleaving):  # the axes of those are not the axes of their results
        stage = replace(stage, axes=tuple(_needed(at, x, accesses, loop, plan) for at, x in enumerate(stage.axes)))
    plan.stages[name], plan.launch_loops[name] = stage, loop
    plan.buffers[name] = replace(plan.workspace(name), dtype=plan.buffers[name].dtype)


def _is_in_loop(stage: str, loop: Loop, plan: PartialPlan) -> bool:
    return stage not in plan.members or plan.launch_loops.get(plan.root_of(stage)) == loop


def _part_written(stage: Computation, loop: Loop, plan: PartialPlan) -> Computation | None:
    """The part of a stage that one iteration writes, along its axis with the name and the range of the loop's index."""
    owner = plan.members[loop.stage]
    index = next((x for x in owner.stage.indices if (x.name,) == loop.indices and x in stage.axes), None)
    if index is None or stage.linear_form or stage.interleaving or owner.stage.name in stage.tensors:
        return None
    if loop.size == 1:
        return stage
    step = linear(owner.indices[index.name]).terms.get(loop.var, 0)
    start = plan.ranges.simplify(index.lo + loop.var * step)
    part = Range(index.name, start, plan.ranges.simplify(start + step))
    is_outermost = step > 0 and step * (loop.size or 0) >= (as_int(extent_of(index)) or math.inf)
    return replace(stage, axes=tuple(part if axis == index else axis for axis in stage.axes)) if is_outermost else None


def _why_outside(reader: Member, tensor: str, loop: Loop, plan: PartialPlan) -> str | None:
    """Why a reader would need the tensor outside the loop, if it would."""
    root = plan.root_of(reader.name)
    if plan.launch_loops.get(root) != loop:
        return f"{reader.name} also reads it, outside that loop"
    is_finished_later = isinstance(reader.write, Accumulated) and root == loop.stage
    if is_finished_later and any(tensor in expr.tensors for expr in reader.stage.late):
        return f"{reader.name} reads it after that loop, when its parts are merged"
    return None


def _needed(position: int, axis: Range, accesses: Sequence[Access], loop: Loop, plan: PartialPlan) -> Range:
    """The stretch of an axis that one iteration reads, if that moves with the loop and has a fixed length; else all."""
    reads = [access_range(access.subscripts[position], plan.parameters, plan.ranges) for access in accesses]
    bounded = [read for read, access in zip(reads, accesses, strict=True) if read and not access.clamped]
    bases = {read.base for read in bounded}
    if len(bounded) < len(reads) or len(bases) != 1 or loop.id not in (base := bases.pop()).free:
        return axis
    start, end = min(read.offset for read in bounded), max(read.offset + read.width for read in bounded)
    if (length := as_int(extent_of(axis))) is not None and length <= end - start:
        return axis
    return Range(axis.name, plan.ranges.simplify(base + start), plan.ranges.simplify(base + end))
