"""The partitioner: which stages share a kernel, and where in it each is computed.

Stages join the kernel of their consumers, starting from the outputs. Each index of a fused producer maps to an index of
the kernel's root, or of a reduction in the kernel. A producer that lacks one of the root's indices would be computed
again for each tile along it, so it joins only if a block can take that index whole.

Every test looks only at the kernels next to a stage, so the time grows about linearly with the number of stages.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import networkx as nx

from nautilus.instructions import SECTOR_BYTES, WIDEST_MATMUL
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Read, Var
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.placement import Placement
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.recurrences.forms import carry_of
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.rewrite.mask_bounds import data_bounds
from nautilus.schedule.rules.fusion import (
    APART,
    HELD,
    STREAMED,
    Assignment,
    Attachment,
    FusionLimits,
    Index,
    IndexMap,
    Partition,
    long_axes,
    subscripts_of,
)
from nautilus.schedule.rules.fusion_fit import LONGEST_SORTED, MOST_IN_A_BLOCK, FitTests, runs_in
from nautilus.schedule.rules.fusion_legality import is_legal_among
from nautilus.schedule.rules.partial_partition import own_indices
from nautilus.schedule.schedule import make, option, site_of

_MOST_IN_A_CLUSTER = 8 * MOST_IN_A_BLOCK  # f32 elements in the registers of the largest portable cluster
_LEAST_SHARED_TERMS = 1 << 13  # of a result; fewer do not pay for a kernel that merges their parts


@lru_cache(maxsize=64)  # every candidate of a search asks again, so no caller may change the result
def partition(algorithm: Algorithm, placement: Placement, limits: FusionLimits) -> tuple[Partition, Placement]:
    """Assigns a kernel to each stage that `placement` does not inline. Gives the placement with those choices too."""
    partitioner = Partitioner(algorithm, placement, limits)
    partitioner.run()
    return partitioner.result, partitioner.placement


class Partitioner(FitTests):
    """Assigns the stages to kernels, consumers first."""

    def run(self) -> None:
        for name in self._consumers_first():
            self.assign(self.stages[name])

    def _consumers_first(self) -> Iterable[str]:
        graph = nx.DiGraph()
        graph.add_nodes_from(self.stages)
        graph.add_edges_from((reader, name) for name in self.stages for reader in self.graph.consumers(name))
        attached = (*self.placement.rolled, *self.placement.siblings, *self.placement.carried)
        graph.add_edges_from((consumer, name) for name, consumer in attached if consumer in graph)
        rank = self.ranks()
        try:
            return list(nx.lexicographical_topological_sort(graph, rank.get))
        except nx.NetworkXUnfeasible:  # the user's directives contradict each other, which the planner will report
            return reversed(rank)

    def ranks(self) -> dict[str, tuple[int, ...]]:
        """The order in which ready stages are placed, lowest first. So those with the most axes become roots."""
        ranks: dict[str, tuple[int, ...]] = {}
        for name, stage in self.stages.items():
            linked = self._linked_by(stage)
            ranks[name] = -len(stage.axes), -max(self.position[x] for x in (name, *linked)), -len(linked)
        return ranks

    def _linked_by(self, stage: Computation) -> list[str]:
        """The sums of one consumer that share loads only through this one, as those of x * x and y * y through x * y.

        It is placed before them, so that both can join it.
        """
        consumers = self.graph.consumers(stage.name)
        if not stage.reduction or stage.name in self.matmuls or len(consumers) != 1:
            return []
        others = [self.stages[x] for x in sorted(self.stages[consumers[0]].tensors) if x in self.stages]
        siblings = [x for x in others if x.reduction and x.indices == stage.indices and x.tensors < stage.tensors]
        return [x.name for x in siblings if any(x.tensors.isdisjoint(other.tensors) for other in siblings)]

    def assign(self, stage: Computation) -> None:
        """Puts a stage where the user has, or into a kernel that can take it, or else into one of its own."""
        assignment = None
        if stage.name in self.given:
            assignment = self._as_given(stage, self.given[stage.name])
        elif stage.name not in self.limits.rooted:
            assignment = self._join(stage)
        if assignment:
            self.record(stage, assignment)
        else:
            self.start_kernel(stage)

    # Stages that the user has placed.

    def _carried_index_map(self, stage: Computation, root: str) -> IndexMap:
        carry = carry_of(root, self.algorithm)
        assert carry is not None
        pairs = zip(stage.axes, carry.members[stage.name], strict=True)
        return own_indices(stage) | {axis.name: (root, followed) if followed else None for axis, followed in pairs}

    def _namesakes(self, stage: Computation, host: str) -> IndexMap:
        """The index map of an accumulated sibling, whose axes and terms follow those of `host` with the same name."""
        followed, indices = self.assigned[host].index_map, self.stages[host].indices
        shared = {index.name: followed[index.name] for index in stage.indices if index in indices}
        return own_indices(stage) | dict.fromkeys(axis.name for axis in stage.axes) | shared

    def _as_given(self, stage: Computation, directive: Directive) -> Assignment | None:
        """The assignment that a directive makes; None if it leaves the stage a kernel of its own."""
        consumer = site_of(directive).stage if directive.args else ""
        if consumer not in self.assigned:
            return None
        root, uses = self.assigned[consumer].root, self.uses_of(stage.name)
        inside = self.uses_inside(root, uses)
        if directive.name == "carry":
            return Assignment(root, Attachment.ELSEWHERE, self._carried_index_map(stage, root))
        index_map, halo = self.index_map_in(root, stage, inside)
        if directive.name == "compute_with" and option(directive, "merge"):
            index_map = self._namesakes(stage, consumer)
        assignment = Assignment(root, Attachment.ELSEWHERE, index_map, halo=halo)
        if directive.name == "roll":
            assignment = replace(self._rolled(stage, assignment, consumer), is_stored=len(inside) < len(uses))
        elif any((consumer, index) in index_map.values() for index in self.stages[consumer].reducing):
            assignment = replace(assignment, kind=Attachment.TERMS, host=consumer)
        if self.size(lacked := self.lacked(assignment)) <= self._most_taken_whole(stage, assignment, directive):
            self.result.whole |= lacked
        return assignment

    def _most_taken_whole(self, stage: Computation, assignment: Assignment, directive: Directive) -> int:
        """The most points that a block should take whole, so that a stage the user has placed is computed once."""
        if assignment.host:
            return WIDEST_MATMUL
        is_of_rows = stage.reduction and directive.name == "compute_at"
        return MOST_IN_A_BLOCK if is_of_rows and not self.multiplies(assignment.root, stage.name) else 0

    # Joining consumers.

    def _fusion(self, stage: Computation, root: str) -> str:
        """Which of FUSIONS a kernel takes. The first stage that needs to know decides."""
        if root not in self.result.fusions:
            is_long = self.size((stage.name, index) for index in stage.reducing) > _MOST_IN_A_CLUSTER
            streams = is_long or stage.name in self.after_matmul or self.multiplies(root)
            usual = APART if self._is_deep_product(stage, root) else STREAMED if streams else HELD
            self.result.fusions[root] = self.limits.fusion or usual
        return self.result.fusions[root]

    def _join(self, stage: Computation) -> Assignment | None:
        """Fuses a stage into the one kernel that reads it; or else into the first that can also store it."""
        if consumer := dict(self.placement.rolled).get(stage.name):  # promised to a total that reads it
            return self._as_given(stage, make(stage.name, "roll", Site(consumer, "")))
        uses = self.uses_of(stage.name)
        if any(use.reader not in self.assigned for use in uses):
            return None
        return next(filter(None, self._attempts(stage, uses)), None)

    def _attempts(self, stage: Computation, uses: list[Use]) -> Iterator[Assignment | None]:
        """Tries each kernel in turn: those of its consumers, and then those that load what it loads."""
        consumers = self.kernels_of(uses)
        if stage.scan and not self._may_scan_inside(stage, uses):
            return
        closed = self.kernels_of(use for use in uses if use.reader in self.limits.closed)
        for root in consumers:
            if root in closed or not self.may_take(root, stage):
                continue
            if len(consumers) == 1:
                yield self._join_consumers(stage, root, uses)
            elif self._can_run_before(root, consumers):
                yield self._join_and_store(stage, root, self.uses_inside(root, uses))
        if stage.whole_index:  # a scan or a sort cannot take the tile of a sibling
            return
        for root in self._sibling_kernels(stage):
            if root not in consumers and self.may_take(root, stage) and self._can_run_before(root, consumers):
                yield self._join_siblings(stage, root, is_stored=bool(uses))

    def _may_scan_inside(self, scan: Computation, uses: list[Use]) -> bool:
        """Whether a scan is short, and only a kernel of one map reads it, element for element."""
        if len(uses) != 1 or scan.name in self.outputs:
            return False
        reader, along = self.stages[uses[0].reader], [axis.name for axis in scan.axes].index(scan.whole_index)
        is_alone = self.members.get(reader.name) == [reader.name] and not (reader.reducer or reader.interleaving)
        is_in_place = uses[0].read.args == tuple(Var(x.name) for x in reader.axes) and not uses[0].clamped
        # Down columns, a tile must be a sector wide too.
        columns = 1 if along == len(scan.axes) - 1 else SECTOR_BYTES // reader.storage.bytes
        is_short = self.extent((scan.name, scan.whole_index)) * columns <= LONGEST_SORTED
        return is_alone and is_in_place and is_short and reader.axes[along].hi is scan.axes[along].hi

    def _can_run_before(self, root: str, others: Iterable[str]) -> bool:
        """Whether a kernel needs no result of any of the others."""
        return not any(other != root and nx.has_path(self.kernel_graph, other, root) for other in others)

    def _join_consumers(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        """Fuses a stage into the kernel that has these uses of it, if it fits there."""
        assignment = self.attachment(stage, root, uses)
        if assignment is None:
            return None
        if assignment.kind is Attachment.TERMS:
            return None if self._fusion(stage, root) == APART else self._admit(stage, assignment)
        if runs := runs_in(stage, assignment.index_map, uses):
            return self._join_in_runs(stage, assignment, runs)
        return self._join_the_tile(stage, assignment, self._is_pointwise(stage, assignment, uses))

    def _join_the_tile(self, stage: Computation, assignment: Assignment, is_pointwise: bool) -> Assignment | None:
        """Rolls a stage into a loop of a streamed kernel if it can, and else computes it once for each tile."""
        root = assignment.root
        loops = self._reductions_with_loops(root)
        is_tied = is_pointwise and not self._may_need_parts(stage)
        has_a_choice = not is_tied or (loops and not data_bounds(stage.reduction))
        fusion = self._fusion(stage, root) if has_a_choice else None
        if fusion == STREAMED and (rolled := self._roll_into_any(stage, assignment, loops)):
            return rolled
        stays_apart = fusion == APART and not is_tied
        return self._admit(stage, assignment) if self.stages[root].axes and not stays_apart else None

    def _is_deep_product(self, stage: Computation, root: str) -> bool:
        """Whether a matmul of inputs needs split-K, which it would lose by joining a kernel of just its epilogue."""
        is_first = stage.name in self.matmuls and self.after_matmul.isdisjoint(self.producers_of(stage))
        has_only_a_map = self.members[root] == [root] and not self.stages[root].reduction
        return is_first and has_only_a_map and self._may_need_parts(stage)

    def _may_need_parts(self, stage: Computation) -> bool:
        """Whether a reduction has more terms than results, and so many that blocks may have to share them (split-K)."""
        terms = self.size((stage.name, index) for index in stage.reducing)
        results = self.size((stage.name, axis.name) for axis in stage.axes)
        return max(results, _LEAST_SHARED_TERMS) <= terms < math.inf

    def _join_in_runs(
        self, stage: Computation, assignment: Assignment, runs: Iterable[tuple[Index, int]]
    ) -> Assignment | None:
        """Computes a stage once for each tile, which must then hold whole runs."""
        if self._fusion(stage, assignment.root) == APART:
            return None
        for index, run in runs:
            self.result.runs[index] = math.lcm(run, self.result.runs.get(index, 1))
        return self._admit(stage, assignment)

    def _is_pointwise(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether a single map reads the stage, one element for each of its own, and so is its epilogue."""
        is_read_by_a_map = len(uses) == 1 and not self.stages[uses[0].reader].reduction
        has_the_roots_tile = None not in assignment.index_map.values() and not self.lacked(assignment)
        return is_read_by_a_map and has_the_roots_tile and not assignment.halo

    def _join_and_store(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        """Fuses a stage into the first of the kernels that read it, which stores it for the others."""
        index_map, halo = self.index_map_of(stage, uses)
        if halo or (stage.reduction and not all(index_map[axis] for axis in long_axes(stage))):
            return None
        assignment = Assignment(root, Attachment.BESIDE, index_map, is_stored=True)
        if rolled := self._roll_into_any(stage, assignment, self._streaming_loops(stage, assignment)):
            return rolled
        is_in_a_loop = any(self.reduces(index_map[axis.name]) for axis in stage.axes)
        is_plain = all(isinstance(at, Var) for at in subscripts_of(stage, uses))
        if is_in_a_loop or not is_plain or not self._can_store_from(root, stage, index_map):
            return None
        joined = self._join_consumers(stage, root, uses)
        return joined and replace(joined, is_stored=True)

    def _can_store_from(self, root: str, stage: Computation, index_map: IndexMap) -> bool:
        """Whether the tiles of a kernel of maps and rows cover all of a stage that it reads."""
        pairs = (((stage.name, axis), index_map[axis]) for axis in long_axes(stage))
        is_covered = all(self.extent(own) <= self.extent(its) for own, its in pairs if its)
        return is_covered and not self.stages[root].reduction and not self.multiplies(root)

    # Joining siblings.

    def _sibling_kernels(self, stage: Computation) -> list[str]:
        """The kernels that read a tensor that the stage, or a producer that only it has, reads too; oldest first."""
        tensors = {read.tensor for part in self._with_own_producers(stage) for read in self.reads_of(part)}
        found = {root for tensor in tensors for root in self.kernels_reading[tensor]}
        return sorted(found, key=lambda root: self.kernel_graph.nodes[root]["number"])

    def _with_own_producers(self, stage: Computation) -> list[Computation]:
        producers = (name for name in sorted(stage.tensors) if name in self.stages)
        return [stage, *(self.stages[name] for name in producers if self.graph.consumers(name) == [stage.name])]

    def _join_siblings(self, stage: Computation, root: str, is_stored: bool) -> Assignment | None:
        """Fuses a stage into a kernel that does not read it, so that they load a common source once."""
        index_map, _ = self.index_map_in(root, stage, [])
        assignment = Assignment(root, Attachment.BESIDE, index_map, is_stored=is_stored)
        # A matmul that other kernels wait for gains little by shared loads, and would lose its own best tile.
        if None in index_map.values() or (is_stored and stage.reduction and self.multiplies(root, stage.name)):
            return None
        if stage.name in self.matmuls and 2 * self.size(self.whole_in(root)) > WIDEST_MATMUL:
            return None  # registers would not hold a second set of whole rows
        loops = [x for x in self._streaming_loops(stage, assignment) if {*stage.axes} <= {*self.stages[x].axes}]
        if rolled := self._roll_into_any(stage, assignment, loops):
            return rolled
        stays_apart = stage.reduction is not None and self.limits.fusion == APART
        return self._admit(stage, assignment) if self._gains_beside(stage, assignment) and not stays_apart else None

    def _gains_beside(self, stage: Computation, assignment: Assignment) -> bool:
        """Whether a stage can take the tile of a kernel's root, and shares loads with some stage of that kernel."""
        needs_its_own_tile = stage.reduction and (stage.name in self.matmuls or self.lacked(assignment))
        if needs_its_own_tile or not self.stages[assignment.root].axes:
            return False
        parts = self._with_own_producers(stage)
        return any(self._have_common_source(part, name) for part in parts for name in self.members[assignment.root])

    def _have_common_source(self, stage: Computation, other: str) -> bool:
        """Whether two stages read one tensor: along their terms, if the first is a reduction.

        Two matmuls must walk the same axes of it: one along its rows and one along its columns share no tile.
        """
        are_matmuls = self.matmuls.issuperset((stage.name, other))

        def sources(reader: Computation) -> set[object]:
            def walked(read: Read) -> tuple[bool, ...]:
                return tuple(not at.free.isdisjoint(reader.reducing) for at in read.args)

            found = (x for x in self.reads_of(reader) if not stage.reduction or any(walked(x)))
            return {(self.source_of(x), are_matmuls and walked(x)) for x in found}

        return not sources(stage).isdisjoint(sources(self.stages[other]))

    # Online reductions, and legality.

    def _reductions_with_loops(self, root: str) -> list[str]:
        """The reductions of a kernel into whose loops others could be rolled."""

        def has_loops(name: str) -> bool:
            kind = self.assigned[name].kind
            if kind is Attachment.ELSEWHERE:  # its tensorize may be legal only with the weights that rolling makes
                is_computed_at = name in self.given and self.given[name].name == "compute_at"
                return is_computed_at and name in self.placement.tensorized
            return kind in (Attachment.ROOT, Attachment.BLOCK)

        return [name for name in self.members[root] if self.stages[name].reduction and has_loops(name)]

    def _rolled(self, stage: Computation, assignment: Assignment, consumer: str) -> Assignment:
        """The assignment of a reduction that advances in the loop of another."""
        pairs = zip(stage.reducing, self.stages[consumer].reducing, strict=False)
        index_map = {**assignment.index_map, **{own: (consumer, its) for own, its in pairs}}
        return replace(assignment, kind=Attachment.ROLLED, index_map=index_map, host=consumer)

    def _streaming_loops(self, stage: Computation, assignment: Assignment) -> list[str]:
        """The reductions of a kernel that walk their terms in K tiles, so that a stored one could go along."""
        if not stage.reduction or not self.fits_a_block(stage, assignment, []):
            return []
        root = assignment.root
        return [x for x in self._reductions_with_loops(root) if x == root or self._fusion(stage, root) == STREAMED]

    def _roll_into_any(self, stage: Computation, assignment: Assignment, loops: Iterable[str]) -> Assignment | None:
        """Makes a reduction advance in the loop of the first of these others where that is of use, and legal."""
        if not stage.reduction or self.limits.fusion == HELD or self._has_rolled(stage.name):
            return None
        for consumer in (name for name in loops if self._can_share_loop(stage, assignment, name)):
            rolled = self._rolled(stage, assignment, consumer)
            # A total may be read where only its running maximum, which has not been placed yet, allows a rescale.
            extremes = tuple(filter(self._is_free_extreme, sorted(self.producers_of(stage))))
            for promised in dict.fromkeys([(), extremes]):
                if self._admit(stage, rolled, promised):
                    return rolled
        return None

    def _can_share_loop(self, stage: Computation, assignment: Assignment, consumer: str) -> bool:
        """Whether a reduction could be rolled into another with some gain.

        Its axes must follow the other's indices. And the other, or one rolled there, must read it or share its loads.
        """
        members = self.members[assignment.root]
        rolled = [x for x in members if (self.assigned[x].kind, self.assigned[x].host) == (Attachment.ROLLED, consumer)]
        is_related = any(
            stage.name in self.producers_of(self.stages[name]) or self._have_common_source(stage, name)
            for name in (consumer, *rolled)
        )
        its = {index for index in self.assigned[consumer].index_map.values() if index}
        follows = all(assignment.index_map[axis.name] in its for axis in stage.axes)
        return is_related and follows and consumer not in self.limits.closed

    def _has_rolled(self, consumer: str) -> bool:
        return any(other == consumer for _, other in self.placement.rolled)

    def _has_rolled_stages(self, root: str) -> bool:
        return any(self.assigned[name].kind is Attachment.ROLLED for name in self.members[root])

    def _is_free_extreme(self, name: str) -> bool:
        """Whether a tensor is a maximum or a minimum whose place is still open."""
        reduction = self.stages[name].reduction if name in self.stages else None
        is_placed = name in self.assigned or name in self.given or name in self.limits.rooted
        return bool(reduction and reduction.combine in ("min", "max")) and not (is_placed or self._has_rolled(name))

    def _admit(self, stage: Computation, assignment: Assignment, promised: Collection[str] = ()) -> Assignment | None:
        """Takes an assignment if it is legal. The `promised` extremes will be rolled with the stage."""
        placement = replace(self.placement, on_chip=self.placement.on_chip | {stage.name, *promised})
        if assignment.kind is Attachment.ROLLED:
            rolled = {(name, assignment.host) for name in (stage.name, *promised)}
            placement = replace(placement, rolled=placement.rolled | rolled)
        elif assignment.kind is Attachment.BESIDE:
            placement = replace(placement, siblings=placement.siblings | {(stage.name, assignment.root)})
        if not self._is_legal_around(stage, assignment.root, placement):
            return None
        self.placement = placement
        if assignment.kind is not Attachment.BESIDE:
            self.result.whole |= self.lacked(assignment)
        return assignment

    def _is_legal_around(self, stage: Computation, root: str, placement: Placement) -> bool:
        """Checks a placement in a stage's kernel and in those of its consumers, whose epilogues may need it stored."""
        kernels = {root, *filter(self._has_rolled_stages, self.kernels_of(self.uses_of(stage.name)))}
        names = {stage.name, *(name for kernel in kernels for name in self.members[kernel])}
        return is_legal_among(names, placement, self)
