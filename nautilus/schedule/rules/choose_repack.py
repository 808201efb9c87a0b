"""The rule for repack: where a copy of an operand costs less than reading it as it lies."""

from collections.abc import Iterator

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.expr import Read, reads
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.copies import contiguous_axis, row_alignment, tma_obstacle
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.plan.repack import only_as_operand
from nautilus.schedule.recurrences.forms import carry_of
from nautilus.schedule.rules.context import Context, is_gather
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.pick_mma import Contraction, contractions_in
from nautilus.schedule.rules.sizes import SIZES
from nautilus.schedule.schedule import make

_WORTH_A_LAUNCH = 1 << 27  # multiplications, from which on a matmul takes several times as long as one more launch
_WORTH_TRYING = _WORTH_A_LAUNCH // 8  # multiplications, from which on the search is told of the choice
_WORTH_A_COPY = 4  # reads of each element of a bias, beside which one more read and a write count for little


def repacks(context: Context) -> Iterator[Directive]:
    """The repacks for all matmuls. Each must be applied before the next is asked for."""
    roots = [
        name for name in context.partition.assigned if context.root_of(name) == name and name in context.planner.buffers
    ]
    for root in (root for root in roots if not carry_of(root, context.planner.problem.algorithm)):
        for name, found in list(contractions_in(root, context)):
            rule = _Repacking(name, found, context)
            for side, own in zip(found.sides, (found.rows, found.columns), strict=False):
                if read := plain_read(side):
                    yield from rule.for_operand(read, own[0])
            yield from rule.for_biases(root)
            yield from rule.for_result(root)


class _Repacking:
    def __init__(self, name: str, found: Contraction, context: Context) -> None:
        self.found, self.context, self.planner = found, context, context.planner
        self.stage = context.planner.stages[name]
        self.work = context.points(name, (index.name for index in self.stage.indices))

    def _is_chosen(self) -> bool:
        return self.context.chooser.fork(
            ("direct", "repacked"), self.work >= _WORTH_A_LAUNCH, self.work >= _WORTH_TRYING
        )

    def _is_open(self, tensor: str) -> bool:
        """Whether a tensor is one of the user's arrays, and has no directive."""
        return self.planner.is_callers(tensor) and not self.planner.directives[tensor]

    def for_operand(self, read: Read, across: str) -> Iterator[Directive]:
        """Copies an input whose rows run the wrong way or are not aligned, or that is needed in pieces."""
        tensor = read.tensor
        if tensor in self.planner.stages or not self._is_open(tensor) or is_gather(read):
            return
        axis, pieces = self._wanted_axis(read, across), self._pieces(tensor)
        if axis is None or not (pieces > 1 or self._needs_copy(read, axis)):
            return
        if self._is_reused(tensor, self._is_unusable(read, across)) and self._is_chosen():
            yield make(tensor, "repack", axis, pieces=pieces) if pieces > 1 else make(tensor, "repack", axis)

    def _has_window_along_rows(self, read: Read) -> bool:
        fast = contiguous_axis(self.planner.buffers[read.tensor])
        return fast is not None and not read.args[fast].free.isdisjoint(self.found.taps)

    def _wanted_axis(self, read: Read, across: str) -> int | None:
        """The axis that should be contiguous. The present one stays if the instruction can read it so."""
        form, fast = self.found.format, contiguous_axis(self.planner.buffers[read.tensor])
        of_terms, of_results = (
            next((at for at, subscript in enumerate(read.args) if index in subscript.free), None)
            for index in (self.found.terms, across)
        )
        if form is None:  # threads take runs of results
            return fast if fast in (of_terms, of_results) else of_results
        if self.found.shifts and form.instruction.can_transpose and of_results is not None:
            return of_results  # the terms are then whole rows, and a window may start at any of them
        may_stay = fast == of_results and form.instruction.can_transpose and not self._has_window_along_rows(read)
        return fast if may_stay else of_terms

    def _needs_copy(self, read: Read, axis: int) -> bool:
        """Whether rows are misaligned, or must be turned. One layout cannot suit two different reads."""
        buffer = self.planner.buffers[read.tensor]
        is_scalar_anyway = self.found.format is None and self._has_window_along_rows(read)
        if row_alignment(buffer) % VECTOR_BYTES and not is_scalar_anyway:
            return True
        return axis != contiguous_axis(buffer) and [x.tensor for x in reads(self.stage.value)].count(read.tensor) <= 1

    def _pieces(self, tensor: str) -> int:
        """The number of bf16 pieces to repack a tensor in: 1 if anything needs it whole."""
        is_alone = all(other is self.stage for other in self.planner.stages.values() if tensor in other.tensors)
        form = self.found.format
        if form is None or form.is_right_whole:
            return 1
        return form.pieces if is_alone and only_as_operand(tensor, self.stage, self.found.sides) else 1

    def _is_unusable(self, read: Read, across: str) -> bool:
        """Whether an operand's neighbours in memory are neither terms nor results of one instruction."""
        return self.found.format is not None and self.context.runs_along(read).isdisjoint((self.found.terms, across))

    def _is_reused(self, tensor: str, is_unusable: bool) -> bool:
        """Whether each element goes into enough products. Small matmuls are repacked only at a sketch's wish."""
        size = self.planner.problem.likely_size(self.planner.buffers[tensor].shape)
        return is_unusable or self.work >= SIZES[self.found.unit].repack_from * size or self.work < _WORTH_TRYING

    def for_biases(self, root: str) -> Iterator[Directive]:
        """Copies what is added to attention's scores, if TMA cannot load its rows and several heads share them."""
        context, own = self.context, self.context.assignment(self.stage.name)
        if own.kind != Attachment.TERMS or not self.found.unit.is_async:
            return
        scores = {own.index_map[index] for index in (self.found.row, self.found.column)}
        points = context.points(self.stage.name, (axis.name for axis in self.stage.axes))
        for reader, read in list(context.global_reads(root)):
            if not context.spans(reader, read, scores) or read.tensor in self.planner.stages:
                continue
            buffer = self.planner.buffers[read.tensor]
            fast, size = contiguous_axis(buffer), self.planner.problem.likely_size(buffer.shape)
            pays = row_alignment(buffer) % VECTOR_BYTES and points >= _WORTH_A_COPY * size
            if fast is not None and pays and self._is_open(read.tensor) and self._is_chosen():
                yield make(read.tensor, "repack", fast)

    def for_result(self, root: str) -> Iterator[Directive]:
        """Offers a copy of an output whose rows keep TMA from writing it."""
        buffer = self.planner.buffers[root]
        fast = contiguous_axis(buffer)
        if not self.found.unit.reads_shared or fast is None or not self._is_open(root):
            return
        if not tma_obstacle(buffer, writes=True):
            return
        is_read = any(root in stage.tensors for stage in self.planner.stages.values())
        if not is_read and self._is_chosen() and self.context.chooser.decide(f"{root}.repack", False):
            yield make(root, "repack", fast)
