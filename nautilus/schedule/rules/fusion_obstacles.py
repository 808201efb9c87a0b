"""Asks the partitioner why it leaves a stage out of the kernels that read it, and puts the answer into words."""

import math
from collections.abc import Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.placement import Placement, placements
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.rules.fusion import MOST_STAGES, Assignment, FusionLimits, Index
from nautilus.schedule.rules.partitioner import Partitioner


@dataclass(frozen=True)
class Obstacle:
    """What keeps a stage from being fused."""

    rule: str  # a name that is the same for all stages that this rule stops
    reason: str  # a clause, in which "it" is the stage
    remedy: str = ""  # a sentence


def fusion_obstacles(
    algorithm: Algorithm, completed: Sequence[Directive], roots: Collection[str]
) -> dict[str, Obstacle | None]:
    """Finds why each root that other kernels read was not fused into them; None where the partitioner could."""
    placed = placements(completed, algorithm)
    placement = replace(Placement.of(placed, completed), on_chip=frozenset(), rolled=frozenset(), siblings=frozenset())
    witness = _Witness(algorithm, placement, roots, placed)
    witness.run()
    return witness.obstacles


class _Witness(Partitioner):
    """Makes the kernels that a schedule has. Before it starts each one, it tries the root in those of its readers."""

    def __init__(
        self, algorithm: Algorithm, placement: Placement, roots: Collection[str], placed: dict[str, Directive]
    ) -> None:
        super().__init__(algorithm, placement, FusionLimits(rooted=frozenset(roots)))
        self.obstacles: dict[str, Obstacle | None] = {}
        self._placed = placed
        self._refusal: Obstacle | None = None  # by the last rule that said no

    def assign(self, stage: Computation) -> None:
        if stage.name not in self.limits.rooted:
            directive = self._placed.get(stage.name)
            if assignment := self._join(stage) or (directive and self._as_given(stage, directive)):
                self.record(stage, assignment)
                return
        elif uses := [use for use in self.uses_of(stage.name) if use.reader in self.assigned]:
            placement, result = self.placement, self.result
            self.result = replace(deepcopy(replace(result, assigned={})), assigned=result.assigned)
            self.obstacles[stage.name] = self._obstacle(stage, uses)
            self.placement, self.result = placement, result
        self.start_kernel(stage)

    def _obstacle(self, stage: Computation, uses: list[Use]) -> Obstacle | None:
        if stage.linear_form:
            kind = "scan" if stage.scan else "scatter"
            return Obstacle(kind, f"it is a {kind}, which is finished only when its own kernel ends")
        if stage.interleaving:
            return Obstacle("interleave", "it is interleaved, so its loops are not those of its readers")
        root, *others = kernels = self.kernels_of(uses)
        if (joined := self._join(stage)) and joined.root in kernels:
            return None
        if others:
            reason = f"it is read by {len(kernels)} kernels, and none of them has tiles from which it could be stored"
            return Obstacle("readers", reason)
        if not self.may_take(root, stage):
            return Obstacle("full", f"the kernel of {root} has {MOST_STAGES} stages already, which is the most")
        self._refusal = None
        if not self.attachment(stage, root, uses):
            reason = f"{_reads(uses)}, where its axes do not each follow a loop of their own in one reduction"
            return self._refusal or Obstacle("axes", reason)
        if not self.stages[root].axes:
            return Obstacle("scalar", f"{root} is a single value, so its kernel has no tiles to compute it for")
        reason = f"the online reductions in the kernel of {root} would not be legal with it on the chip"
        return Obstacle("online", reason)

    def fits_a_block(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        fits = super().fits_a_block(stage, assignment, uses)
        if uses and not fits:
            self._refusal = self._misfit(stage, assignment, uses)
        return fits

    def _misfit(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> Obstacle:
        """Says which of the demands on a block is too much."""
        root, multiplies = assignment.root, self.multiplies(assignment.root, stage.name)
        held = [(stage.name, axis.name) for axis in stage.axes if assignment.index_map[axis.name] is None]
        lacked, whole = self.lacked(assignment), self.lacked(assignment) | self.whole_in(root)
        if assignment.halo:
            around = f"{_reads(uses)}, so a tile would need a halo of {assignment.halo}"
            if multiplies or whole or self.size(held) > 1:
                return Obstacle("halo", f"{around}, which a kernel with a matmul or with whole rows cannot have")
            return Obstacle("wide halo", f"{around}, and neighbouring blocks would repeat too much of its work")
        most = f", and beside a matmul the most is {WIDEST_MATMUL}" if multiplies else ""
        if self.size(held) > self.size(whole):
            reason = f"{_reads(uses)}, so each block would have to hold {self._all_of(held)}{most}"
            return Obstacle("held", reason, "Plain indices as its subscripts would let its tiles follow the reader's.")
        if not lacked:
            return Obstacle("whole", f"each block of {root} already takes {self._all_of(whole)}{most}")
        reason = (
            f"it does not vary with {_names(lacked)} of {root}, so either each tile would compute it again, "
            f"or one block would take {self._all_of(whole)}{most}"
        )
        change = "fixed and short" if math.isinf(self.size(whole)) else "shorter"
        return Obstacle("lacked", reason, f"It could be fused if {_names(whole)} were {change}.")

    def _all_of(self, indices: Collection[Index]) -> str:
        size = self.size(indices)
        return f"all of the dynamic {_names(indices)}" if math.isinf(size) else f"all {size:,} of {_names(indices)}"

    def stores_all_of_an_output(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        reason = f"it is an output, and {_reads(uses)}, so the reader's tiles would not write each element once"
        return self._noted(super().stores_all_of_an_output(stage, assignment, uses), "output", reason)

    def takes_whole_runs(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        reason = f"{_reads(uses)}, in runs that the reader's tiles cannot take whole"
        return self._noted(super().takes_whole_runs(stage, assignment, uses), "runs", reason)

    def is_computed_once(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        reason = f"{_reads(uses)}, so several chunks of that reduction would each compute the same elements"
        return self._noted(super().is_computed_once(stage, assignment, uses), "repeated", reason)

    def _noted(self, holds: bool, rule: str, reason: str) -> bool:
        if not holds:
            self._refusal = Obstacle(rule, reason)
        return holds


def _names(indices: Iterable[Index]) -> str:
    return " and ".join(sorted(name for _, name in indices))


def _reads(uses: Sequence[Use]) -> str:
    """Quotes the first of some reads, as in "Y reads X[i + 1] and 2 more"."""
    more = f" and {len(uses) - 1} more" if len(uses) > 1 else ""
    return f"{uses[0].reader} reads {print_expr(uses[0].read)}{more}"
