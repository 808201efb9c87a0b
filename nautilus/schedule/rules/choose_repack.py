"""The rule for repack: where a copy of an operand costs less than reading it as it lies."""

import math
from collections.abc import Iterator

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.expr import Read, reads
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.caches import contiguous_axis, row_alignment, tma_obstacle
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.plan.repack import only_as_operand
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.pick_mma import Contraction, contractions_in
from nautilus.schedule.schedule import make

_REUSED = {"fma": 1024, "mma": 256, "wgmma": 256}  # products with each element, from which on a copy of it pays
_LARGE = 1 << 27  # multiplications, from which on one more launch does


def repacks(context: Context) -> Iterator[Directive]:
    planner = context.planner
    for root in [
        name
        for name, assignment in context.partition.assigned.items()
        if assignment.kind == "root" and name in planner.buffers
    ]:
        for name, found in list(contractions_in(root, context)):
            work = math.prod(context.extent((name, index.name)) for index in planner.stages[name].indices)
            for side, own in zip(found.sides, (found.rows, found.columns), strict=False):
                read = plain_read(side)
                if read and (directive := _for_operand(read, own, name, found, work, context)):
                    yield directive
            buffer = planner.buffers[root]
            is_free = root in planner.problem.views and not planner.directives[root]
            is_last = not any(root in stage.tensors for stage in planner.stages.values())
            is_ragged = buffer.axes and tma_obstacle(buffer, writes=True) and contiguous_axis(buffer) is not None
            if found.instruction == "wgmma" and is_free and is_last and is_ragged and _is_wanted(work, context):
                fast = contiguous_axis(buffer) or 0
                yield from [make(root, "repack", fast)] * context.chooser.decide(f"{root}.repack", False)


def _is_wanted(work: int, context: Context) -> bool:
    return context.chooser.fork(("direct", "repacked"), work >= _LARGE, work >= _LARGE // 8)


def _for_operand(
    read: Read, own: tuple[str, ...], name: str, found: Contraction, work: int, context: Context
) -> Directive | None:
    planner, tensor = context.planner, read.tensor
    stage, buffer = planner.stages[name], planner.buffers.get(tensor)
    if buffer is None or tensor in planner.stages or planner.directives[tensor] or any(x.tensors for x in read.args):
        return None

    def axis_of(index: str) -> int | None:
        return next((at for at, subscript in enumerate(read.args) if index in subscript.free), None)

    fast, terms, across = contiguous_axis(buffer), axis_of(found.terms), axis_of(own[0])
    is_windowed = fast is not None and not read.args[fast].free.isdisjoint(found.taps)
    if found.format is None:  # threads take runs of results
        wanted = fast if fast in (terms, across) else across
    else:
        wanted = fast if fast == across and found.format.can_transpose and not is_windowed else terms
    pieces = found.format.pieces if found.format else 1
    is_alone = not any(tensor in other.tensors for other in planner.stages.values() if other is not stage)
    pieces = pieces if is_alone and only_as_operand(tensor, stage, found.sides) else 1
    is_aligned = row_alignment(buffer) % VECTOR_BYTES == 0 or (is_windowed and found.format is None)
    size = math.prod(context.size(extent) for extent in buffer.shape)
    is_reused = work >= _REUSED[found.instruction] * size or work < _LARGE // 8  # then only a sketch's name asks for it
    if wanted is None or (wanted == fast and is_aligned and pieces == 1) or not is_reused:
        return None
    if len([other for other in reads(stage.value) if other.tensor == tensor]) > 1 and pieces == 1 and is_aligned:
        return None
    directive = make(tensor, "repack", wanted, pieces=pieces) if pieces > 1 else make(tensor, "repack", wanted)
    return directive if _is_wanted(work, context) else None
