"""Tests whether a stage fits the tile of a kernel that reads it, and finds where it would be computed there."""

import math
from collections.abc import Iterable

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.ir.expr import Var, reads
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.rewrite.computation import Computation, extent_of, reduced_ranges
from nautilus.schedule.rewrite.mask_bounds import data_bounds
from nautilus.schedule.rules.fusion import (
    Assignment,
    Attachment,
    Index,
    IndexMap,
    long_axes,
    subscripts_of,
)
from nautilus.schedule.rules.partial_partition import MOST_HALO, PartialPartition, run_length

MOST_IN_A_BLOCK = 1 << 15  # f32 elements that a block keeps in registers: half of a multiprocessor's
LONGEST_SORTED = 1 << 13  # elements of a tile beside a sort, which needs registers and shared memory for its own
_MOST_WRITTEN = 1 << 20  # elements that one block may have to write; more take longer than a pass over memory by all


def runs_in(stage: Computation, index_map: IndexMap, uses: Iterable[Use]) -> set[tuple[Index, int]]:
    """The kernel's indices along which a stage is read in runs, each with the length of a run."""
    pairs = (pair for use in uses for pair in zip(stage.axes, use.read.args, strict=True))
    return {(index, run_length(at)) for axis, at in pairs if (index := index_map[axis.name]) and run_length(at) > 1}


class FitTests(PartialPartition):
    """Asks whether a stage could join a kernel. No method changes the partition."""

    def attachment(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        """Where a stage would be computed in the kernel that has these uses of it; None if it does not fit."""
        index_map, halo = self.index_map_of(stage, uses)
        followed = [index for axis in stage.axes if (index := index_map[axis.name])]
        reductions = {index[0] for index in followed if self.reduces(index)}
        if len(reductions) > 1 or len(set(followed)) < len(followed) or (stage.sorted_along and (reductions or halo)):
            return None
        kind = Attachment.TERMS if reductions else Attachment.BLOCK
        is_repeated = self._is_cheap_to_repeat(stage, root, uses)
        assignment = Assignment(root, kind, index_map, min(reductions, default=""), halo, is_repeated=is_repeated)
        rules = (self.fits_a_block, self.stores_all_of_an_output, self.takes_whole_runs, self.is_computed_once)
        return assignment if all(rule(stage, assignment, uses) for rule in rules) else None

    def _is_cheap_to_repeat(self, stage: Computation, root: str, uses: list[Use]) -> bool:
        """Whether a reduction to one number is read only by others with many results, and as many terms for each.

        So the norm of one row can stand in front of its product with a matrix, in every block.
        """

        def terms(x: Computation) -> float:
            return self.size((x.name, index) for index in x.reducing)

        if not stage.reduction or long_axes(stage) or stage.name in self.outputs or self.multiplies(root):
            return False
        readers = [self.stages[use.reader] for use in uses]
        are_wide = all(x.reduction and long_axes(x) and terms(stage) <= terms(x) for x in readers)
        return bool(readers) and are_wide and terms(stage) <= MOST_IN_A_BLOCK

    def fits_a_block(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether a block can take whole all the indices that a stage needs whole."""
        root = assignment.root
        held = self.size((stage.name, axis.name) for axis in stage.axes if assignment.index_map[axis.name] is None)
        whole = self.lacked(assignment) | self.whole_in(root)
        written, multiplies = self.size(whole), self.multiplies(root, stage.name)
        if stage.whole_index or any(self.stages[name].sorted_along for name in self.members[root]):
            return not (multiplies or assignment.halo) and max(written, held) <= LONGEST_SORTED
        if assignment.halo:
            return not (multiplies or whole) and held <= 1 and assignment.halo <= MOST_HALO
        if multiplies:
            return held <= WIDEST_MATMUL and written <= WIDEST_MATMUL * (2 if self._weighs_terms(stage, root) else 1)
        is_one_dynamic_axis = written == math.inf and len(whole) == 1
        return held <= MOST_IN_A_BLOCK and (written <= _MOST_WRITTEN or is_one_dynamic_axis)

    def _weighs_terms(self, stage: Computation, root: str) -> bool:
        """Whether a stage would join a matmul whose terms are weighted by the results of another, as in attention.

        Storing those weights costs so much that two warpgroups had better share a row too wide for one.
        """
        if self.size(self.whole_in(root)) > WIDEST_MATMUL:
            return True
        lengths = [extent_of(index) for index in reduced_ranges(stage)]
        hosts = (self.stages[name] for name in self.members[root] if name in self.matmuls)
        is_beside = any([extent_of(index) for index in reduced_ranges(x)] == lengths for x in hosts)
        return is_beside and stage.name in self.after_matmul - self.matmuls

    def stores_all_of_an_output(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether the tiles of an output would cover it with no overlap. True for any other stage."""
        if stage.name not in self.outputs:
            return True
        is_tiled = all(isinstance(at, Var) or run_length(at) > 1 for at in subscripts_of(stage, uses))
        return is_tiled and not assignment.halo

    def takes_whole_runs(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether reads such as `Scale[i, j // 128]` are worth a tile of whole runs, and allow one. True for none."""
        if not runs_in(stage, assignment.index_map, uses):
            return True
        is_worth_it = stage.reduction is not None or stage.name in self.outputs
        return is_worth_it and assignment.kind is Attachment.BLOCK and not self.multiplies(assignment.root, stage.name)

    def is_computed_once(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether no two K tiles of the consumer need the same element. True for a stage outside its loop."""
        if assignment.kind is not Attachment.TERMS:
            return True
        consumer, followed = self.stages[assignment.host], assignment.index_map.values()
        terms = [(consumer.name, index) for index in consumer.reducing]
        is_ragged = self.lacked(assignment) and self._has_ragged_rows(consumer)
        follows_all_terms = all(index in followed or self.extent(index) == 1 for index in terms)
        return follows_all_terms and not assignment.halo and not is_ragged

    def _has_ragged_rows(self, stage: Computation) -> bool:
        """Whether data gives each row terms of its own, so that a tile of rows has no K tile in common.

        The heads that share a sequence's keys do have one, whatever its bounds are.
        """
        bounded = {name for end in data_bounds(stage.reduction) for name in end.free}
        sides = [{x.name for x in read.args if isinstance(x, Var)} for read in reads(stage.value)]
        free = {axis.name for axis in stage.axes if self.extent((stage.name, axis.name)) > 1} - bounded
        has_two_sides = any((a - b) & free and (b - a) & free for a in sides for b in sides)
        return bool(bounded) and not has_two_sides
