"""The partitioner: which stages share a kernel, and where in it each is computed.

Stages join the kernel of their consumers, starting from the outputs. Each index of a fused producer maps to an index of
the kernel's root, or of a reduction in the kernel. A producer that lacks one of the root's indices would be computed
again for each tile along it, so it joins only if a block can take that index whole.

Every test looks only at the kernels next to a stage, so the time grows about linearly with the number of stages.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache

import networkx as nx

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm, Stage, Tensor
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, reads, replace_reads
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.placement import Placement
from nautilus.schedule.plan.dependences import Dependences, Use, uses_in
from nautilus.schedule.plan.tensorize import has_matmul
from nautilus.schedule.recurrences.forms import carry_of
from nautilus.schedule.recurrences.places import places
from nautilus.schedule.rewrite.computation import Computation, extent_of, shapes_of
from nautilus.schedule.rewrite.mask_bounds import data_bounds
from nautilus.schedule.rewrite.order import are_legal, before_rolling
from nautilus.schedule.schedule import make, option, site_of

#: A row is `held` on the chip between its reductions, or `streamed` through online ones, or they have kernels `apart`.
HELD, STREAMED, APART = FUSIONS = ("held", "streamed", "apart")
MOST_STAGES = 48  # in one kernel: the time of several passes grows as the square of this
_MOST_IN_A_BLOCK = 1 << 15  # f32 elements that a block keeps in registers: half of a multiprocessor's
_MOST_IN_A_CLUSTER = 8 * _MOST_IN_A_BLOCK  # and the largest cluster that is portable
_MOST_WRITTEN = 1 << 20  # elements that one block may have to write; more take longer than a pass over memory by all
_LEAST_SHARED_TERMS = 1 << 13  # of a result; fewer do not pay for a kernel that merges their parts
_LONGEST_SORTED = 1 << 13  # elements of a tile beside a sort, which needs registers and shared memory for its own
_MOST_HALO = 16  # elements by which a tile grows along one index; beyond that, neighbours repeat much of its work

Index = tuple[str, str]  # a stage, and one of its indices
IndexMap = Mapping[str, Index | None]  # for each index of a stage, the one that it follows; None if a block needs all


class Attachment(StrEnum):
    """Where in its kernel a stage is computed."""

    ROOT = "root"  # the kernel has its loops
    BLOCK = "block"  # once for each block's tile
    TERMS = "terms"  # for each K tile of its consumer's reduction
    ROLLED = "rolled"  # as an online reduction, in its consumer's loop
    BESIDE = "beside"  # after the root, as a sibling
    ELSEWHERE = "elsewhere"  # at a loop that the user chose


@dataclass(frozen=True)
class Assignment:
    """The kernel that computes a stage, and where in it."""

    root: str
    kind: Attachment
    index_map: IndexMap
    host: str = ""  # the reduction in whose loop it stands, if any
    halo: int = 0
    is_stored: bool = False  # for consumers in other kernels
    is_repeated: bool = False  # each block computes all of it


@dataclass
class Partition:
    """The kernel of each stage that is not inlined, and what those choices ask of the tiles."""

    assigned: dict[str, Assignment] = field(default_factory=dict)
    whole: set[Index] = field(default_factory=set)  # a block's tile covers all of such an index
    runs: dict[Index, int] = field(default_factory=dict)  # a tile along such an index takes a multiple of this
    fusions: dict[str, str] = field(default_factory=dict)  # one of FUSIONS, for each kernel that had the choice

    def fused(self, root: str) -> dict[str, Assignment]:
        """The other stages of a root's kernel."""
        return {
            name: assignment for name, assignment in self.assigned.items() if assignment.root == root and name != root
        }


@dataclass(frozen=True)
class FusionLimits:
    """What is settled before the partitioner runs."""

    given: tuple[tuple[str, Directive], ...] = ()  # the stages that a directive places, each with that directive
    rooted: frozenset[str] = frozenset()  # these are roots of kernels
    closed: frozenset[str] = frozenset()  # nothing is fused into these
    fusion: str = ""  # one of FUSIONS for all kernels; if empty, each kernel chooses


@lru_cache(maxsize=64)  # every candidate of a search asks again, so no caller may change the result
def partition(algorithm: Algorithm, placement: Placement, limits: FusionLimits) -> tuple[Partition, Placement]:
    """Assigns a kernel to each stage that `placement` does not inline. Gives the placement with those choices too."""
    partitioner = Partitioner(algorithm, placement, limits)
    partitioner.run()
    return partitioner.result, partitioner.placement


def _run(subscript: Expr) -> int:
    """How many neighbouring values of an index give one value of the subscript: 128 for `j // 128`."""
    match subscript:
        case Op("floordiv", (Var(), divisor)):
            return max(as_int(divisor) or 1, 1)
    return 1


def _own_indices(stage: Computation) -> dict[str, Index | None]:
    return {index.name: (stage.name, index.name) for index in stage.indices}


def long_axes(stage: Computation) -> list[str]:
    """The axes that have more than one element. Any subscript of the others is the same."""
    return [axis.name for axis in stage.axes if as_int(extent_of(axis)) != 1]


def subscripts_of(stage: Computation, uses: Iterable[Use]) -> list[Expr]:
    """Those at which a stage is read along its long axes."""
    long = long_axes(stage)
    return [at for use in uses for axis, at in zip(stage.axes, use.read.args, strict=True) if axis.name in long]


def _runs_in(stage: Computation, index_map: IndexMap, uses: Iterable[Use]) -> set[tuple[Index, int]]:
    """The kernel's indices along which a stage is read in runs, each with the length of a run."""
    pairs = (pair for use in uses for pair in zip(stage.axes, use.read.args, strict=True))
    return {(index, _run(at)) for axis, at in pairs if (index := index_map[axis.name]) and _run(at) > 1}


class Partitioner:
    """Assigns the stages to kernels, consumers first. A kernel goes by the name of its root."""

    def __init__(self, algorithm: Algorithm, placement: Placement, limits: FusionLimits) -> None:
        self.algorithm, self.placement, self.limits = algorithm, placement, limits
        self.given = dict(limits.given)
        self.stages = before_rolling(algorithm, placement)
        self.graph = self.dependences()
        self.outputs = {tensor.name for tensor in algorithm.outputs}
        self.matmuls = {name for name, stage in self.stages.items() if has_matmul(stage)}
        self.position = {stage.name: at for at, stage in enumerate(algorithm.stages)}
        self.result = Partition()
        self.assigned = self.result.assigned
        self.members: dict[str, list[str]] = {}  # of each kernel
        self.kernel_graph = nx.DiGraph()  # with an edge to each kernel that reads what another stores
        self._kernels_reading: dict[str, set[str]] = defaultdict(set)  # each tensor
        self._shapes, self._places = shapes_of(algorithm), places(algorithm)
        self._after_matmul = set(self.matmuls)  # and all that depends on one
        for name in self.stages:
            if any(use.read.tensor in self._after_matmul for use in self.graph.uses_by(name)):
                self._after_matmul.add(name)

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
        """The order in which ready stages are placed, lowest first. Those with most axes so become the roots."""
        return {name: (-len(stage.axes), -self.position[name]) for name, stage in self.stages.items()}

    def assign(self, stage: Computation) -> None:
        """Puts a stage where the user has, or into a kernel that can take it, or else into one of its own."""
        assignment = None
        if stage.name in self.given:
            assignment = self._as_given(stage, self.given[stage.name])
        elif stage.name not in self.limits.rooted:
            assignment = self._join(stage)
        if assignment:
            self._record(stage, assignment)
        else:
            self.start_kernel(stage)

    def start_kernel(self, root: Computation) -> None:
        self.members[root.name] = []
        self.kernel_graph.add_node(root.name, number=len(self.members))
        self._record(root, Assignment(root.name, Attachment.ROOT, _own_indices(root)))
        if root.whole_index:
            self.result.whole.add((root.name, root.whole_index))

    def _record(self, stage: Computation, assignment: Assignment) -> None:
        root = assignment.root
        self.assigned[stage.name] = assignment
        self.members[root].append(stage.name)
        consumers = self.kernels_of(self.uses_of(stage.name))
        self.kernel_graph.add_edges_from((root, other) for other in consumers if other != root)
        for read in self.reads_of(stage):
            self._kernels_reading[read.tensor].add(root)

    # The graph as the rules see it. A partitioner that also inlines overrides these.

    def dependences(self) -> Dependences:
        return Dependences({name: uses_in(name, *stage.inner) for name, stage in self.stages.items()})

    def uses_of(self, name: str) -> list[Use]:
        return self.graph.uses_of(name)

    def reads_of(self, stage: Computation) -> list[Read]:
        """The reads in a stage's value, or in each term of its reduction."""
        return reads(stage.value)

    def source_of(self, read: Read) -> object:
        """What two reads have in common if they share their loads."""
        return read.tensor

    def producers_of(self, stage: Computation) -> frozenset[str]:
        """All tensors that a stage reads, also in its bounds."""
        return stage.tensors

    def with_inlined(self, names: Collection[str]) -> tuple[set[str], frozenset[str]]:
        """The stages that it takes to write these out, and which of those are inlined."""
        found, waiting = set(names), list(names)
        while waiting:
            stage = self.algorithm.stages[self.position[waiting.pop()]]
            more = {name for expr in stage.expressions for name in expr.tensors} & self.placement.inlined - found
            found |= more
            waiting += more
        return found, self.placement.inlined & found

    def may_take(self, root: str, stage: Computation) -> bool:
        """Whether a kernel is open to one more stage."""
        is_there = self._places.get(stage.name) == self._places.get(root)
        return is_there and root not in self.limits.closed and len(self.members[root]) < MOST_STAGES

    # Facts about kernels and indices.

    def kernels_of(self, uses: Iterable[Use]) -> list[str]:
        return list(dict.fromkeys(self.assigned[use.reader].root for use in uses if use.reader in self.assigned))

    def uses_inside(self, root: str, uses: Iterable[Use]) -> list[Use]:
        return [use for use in uses if use.reader in self.assigned and self.assigned[use.reader].root == root]

    def multiplies(self, root: str, *more: str) -> bool:
        """Whether a kernel has a matmul, or would have with `more` stages."""
        return not self.matmuls.isdisjoint((*more, *self.members[root]))

    def _extent(self, index: Index) -> float:
        """Infinite if it is dynamic."""
        found = as_int(extent_of(next(x for x in self.stages[index[0]].indices if x.name == index[1])))
        return math.inf if found is None else found

    def _size(self, indices: Iterable[Index]) -> float:
        return math.prod(map(self._extent, indices))

    def _reduces(self, index: Index | None) -> bool:
        """Whether an index is that of a reduction's terms."""
        return index is not None and index[1] in self.stages[index[0]].reducing

    def lacked(self, assignment: Assignment) -> set[Index]:
        """The root's indices that no index of a stage follows, unless blocks repeat the stage."""
        if assignment.is_repeated:
            return set()
        indices = ((assignment.root, axis.name) for axis in self.stages[assignment.root].axes)
        return {index for index in indices if index not in assignment.index_map.values() and self._extent(index) > 1}

    def whole_in(self, root: str) -> set[Index]:
        """The root's indices that a block must take whole, for the stages that have joined so far."""
        return {(root, axis.name) for axis in self.stages[root].axes} & self.result.whole

    def _reductions_with_loops(self, root: str) -> list[str]:
        """The reductions of a kernel into whose loops others could be rolled."""

        def has_loops(name: str) -> bool:
            kind = self.assigned[name].kind
            if (
                kind is Attachment.ELSEWHERE
            ):  # the user's tensorize may be legal only with the weights that rolling makes
                is_computed_at = name in self.given and self.given[name].name == "compute_at"
                return is_computed_at and name in self.placement.tensorized
            return kind in (Attachment.ROOT, Attachment.BLOCK)

        return [name for name in self.members[root] if self.stages[name].reduction and has_loops(name)]

    def _fusion(self, stage: Computation, root: str) -> str:
        """Which of FUSIONS a kernel takes. The first stage that needs to know decides."""
        if root not in self.result.fusions:
            is_long = self._size((stage.name, index) for index in stage.reducing) > _MOST_IN_A_CLUSTER
            streams = is_long or stage.name in self._after_matmul or self.multiplies(root)
            usual = APART if self._is_deep_product(stage, root) else STREAMED if streams else HELD
            self.result.fusions[root] = self.limits.fusion or usual
        return self.result.fusions[root]

    # Index maps.

    def _followed(self, subscript: Expr, reader: str) -> tuple[Index | None, int]:
        """The kernel's index that a subscript follows, and how far it strays from that."""
        is_run = _run(subscript) > 1
        form, index_map = linear(subscript.args[0] if is_run else subscript), self.assigned[reader].index_map
        steps = {atom.name: step for atom, step in form.terms.items() if isinstance(atom, Var) and abs(step) == 1}
        if not steps or len(steps) < len(form.terms) or not steps.keys() <= index_map.keys():
            return None, 0
        leader, *taps = sorted(steps, key=lambda name: (self._reduces(index_map[name]), name))
        distance = abs(form.constant) + sum(self._extent((reader, name)) - 1 for name in taps)
        return (index_map[leader], int(distance)) if steps[leader] > 0 and distance <= _MOST_HALO else (None, 0)

    def _index_map(self, stage: Computation, uses: list[Use]) -> tuple[IndexMap, int]:
        """A stage's index map and its halo, from its uses inside one kernel."""
        index_map, halo = _own_indices(stage), 0
        for at, axis in enumerate(stage.axes):
            followed = set()
            for use in uses:
                index, distance = self._followed(use.read.args[at], use.reader)
                followed.add(index)
                halo = max(halo, distance + self.assigned[use.reader].halo)
            index_map[axis.name] = followed.pop() if len(followed) == 1 and axis.name != stage.whole_index else None
        return index_map, halo

    def _index_map_in(self, root: str, stage: Computation, uses: list[Use]) -> tuple[IndexMap, int]:
        """A stage's index map and halo. Without uses, it follows the root's indices of the same name and range."""
        if uses:
            return self._index_map(stage, uses)
        shared = {axis.name: (root, axis.name) if axis in self.stages[root].axes else None for axis in stage.axes}
        return _own_indices(stage) | shared, 0

    def _carried_index_map(self, stage: Computation, root: str) -> IndexMap:
        carry = carry_of(root, self.algorithm)
        assert carry is not None
        pairs = zip(stage.axes, carry.members[stage.name], strict=True)
        return _own_indices(stage) | {axis.name: (root, followed) if followed else None for axis, followed in pairs}

    def _namesakes(self, stage: Computation, host: str) -> IndexMap:
        """The index map of an accumulated sibling, whose axes and terms follow those of `host` with the same name."""
        followed, indices = self.assigned[host].index_map, self.stages[host].indices
        shared = {index.name: followed[index.name] for index in stage.indices if index in indices}
        return _own_indices(stage) | dict.fromkeys(axis.name for axis in stage.axes) | shared

    def _rolled(self, stage: Computation, assignment: Assignment, consumer: str) -> Assignment:
        """The assignment of a reduction that advances in the loop of another."""
        pairs = zip(stage.reducing, self.stages[consumer].reducing, strict=False)
        index_map = {**assignment.index_map, **{own: (consumer, its) for own, its in pairs}}
        return replace(assignment, kind=Attachment.ROLLED, index_map=index_map, host=consumer)

    # The rules.

    def _as_given(self, stage: Computation, directive: Directive) -> Assignment | None:
        """What a directive comes to; None if it leaves the stage a kernel of its own."""
        consumer = site_of(directive).stage if directive.args else ""
        if consumer not in self.assigned:
            return None
        root, uses = self.assigned[consumer].root, self.uses_of(stage.name)
        inside = self.uses_inside(root, uses)
        if directive.name == "carry":
            return Assignment(root, Attachment.ELSEWHERE, self._carried_index_map(stage, root))
        index_map, halo = self._index_map_in(root, stage, inside)
        if directive.name == "compute_with" and option(directive, "merge"):
            index_map = self._namesakes(stage, consumer)
        assignment = Assignment(root, Attachment.ELSEWHERE, index_map, halo=halo)
        if directive.name == "roll":
            assignment = replace(self._rolled(stage, assignment, consumer), is_stored=len(inside) < len(uses))
        elif any((consumer, index) in index_map.values() for index in self.stages[consumer].reducing):
            assignment = replace(assignment, kind=Attachment.TERMS, host=consumer)
        is_of_rows = stage.reduction and directive.name == "compute_at" and not self.multiplies(root, stage.name)
        most = WIDEST_MATMUL if assignment.host else _MOST_IN_A_BLOCK if is_of_rows else 0
        if self._size(lacked := self.lacked(assignment)) <= most:
            self.result.whole |= lacked
        return assignment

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
        for root in () if stage.whole_index else self._sibling_kernels(stage):
            if root not in consumers and self.may_take(root, stage) and self._can_run_before(root, consumers):
                yield self._join_siblings(stage, root, is_stored=bool(uses))

    def _may_scan_inside(self, scan: Computation, uses: list[Use]) -> bool:
        """Whether a scan has short rows, and only a kernel of one map reads them, element for element."""
        if len(uses) != 1 or scan.name in self.outputs or scan.whole_index != scan.axes[-1].name:
            return False
        reader = self.stages[uses[0].reader]
        is_alone = self.members.get(reader.name) == [reader.name] and not (reader.reducer or reader.interleaving)
        is_in_place = uses[0].read.args == tuple(Var(x.name) for x in reader.axes) and not uses[0].clamped
        is_short = self._extent((scan.name, scan.whole_index)) <= _LONGEST_SORTED
        return is_alone and is_in_place and is_short and reader.axes[-1].hi is scan.axes[-1].hi

    def _can_run_before(self, root: str, others: Iterable[str]) -> bool:
        return not any(other != root and nx.has_path(self.kernel_graph, other, root) for other in others)

    def attachment(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        """Where a stage would stand in the kernel that has these uses of it, if it fits there. It changes nothing."""
        index_map, halo = self._index_map(stage, uses)
        followed = [index for axis in stage.axes if (index := index_map[axis.name])]
        reductions = {index[0] for index in followed if self._reduces(index)}
        if len(reductions) > 1 or len(set(followed)) < len(followed) or (stage.sorted_along and (reductions or halo)):
            return None
        kind = Attachment.TERMS if reductions else Attachment.BLOCK
        is_repeated = self._is_cheap_to_repeat(stage, root, uses)
        assignment = Assignment(root, kind, index_map, min(reductions, default=""), halo, is_repeated=is_repeated)
        rules = (self._fits_a_block, self._stores_all_of_an_output, self._takes_whole_runs, self._is_computed_once)
        return assignment if all(rule(stage, assignment, uses) for rule in rules) else None

    def _is_cheap_to_repeat(self, stage: Computation, root: str, uses: list[Use]) -> bool:
        """Whether a reduction to one number is read only by others with many results, and as many terms for each.

        So the norm of one row can stand in front of its product with a matrix, in every block.
        """

        def terms(x: Computation) -> float:
            return self._size((x.name, index) for index in x.reducing)

        if not stage.reduction or long_axes(stage) or stage.name in self.outputs or self.multiplies(root):
            return False
        readers = [self.stages[use.reader] for use in uses]
        are_wide = all(x.reduction and long_axes(x) and terms(stage) <= terms(x) for x in readers)
        return bool(readers) and are_wide and terms(stage) <= _MOST_IN_A_BLOCK

    def _fits_a_block(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether a block can take whole all the indices that a stage needs whole."""
        root = assignment.root
        held = self._size((stage.name, axis.name) for axis in stage.axes if assignment.index_map[axis.name] is None)
        whole = self.lacked(assignment) | self.whole_in(root)
        written, multiplies = self._size(whole), self.multiplies(root, stage.name)
        if stage.whole_index or any(self.stages[name].sorted_along for name in self.members[root]):
            return not (multiplies or assignment.halo) and max(written, held) <= _LONGEST_SORTED
        if assignment.halo:
            return not (multiplies or whole) and held <= 1 and assignment.halo <= _MOST_HALO
        if multiplies:
            return held <= WIDEST_MATMUL and written <= WIDEST_MATMUL * (2 if self._weighs_terms(stage, root) else 1)
        is_one_dynamic_axis = written == math.inf and len(whole) == 1
        return held <= _MOST_IN_A_BLOCK and (written <= _MOST_WRITTEN or is_one_dynamic_axis)

    def _weighs_terms(self, stage: Computation, root: str) -> bool:
        """Whether a stage would join a matmul whose terms have weights from another, as attention's have.

        To store those costs so much that two warpgroups should rather share a row that is too wide for one.
        """
        if self._size(self.whole_in(root)) > WIDEST_MATMUL:
            return True
        lengths = [extent_of(index) for index in stage.indices[len(stage.axes) :]]
        hosts = (self.stages[name] for name in self.members[root] if name in self.matmuls)
        is_beside = any([extent_of(index) for index in x.indices[len(x.axes) :]] == lengths for x in hosts)
        return is_beside and stage.name in self._after_matmul - self.matmuls

    def _stores_all_of_an_output(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether the tiles of an output would cover it with no overlap. True for any other stage."""
        if stage.name not in self.outputs:
            return True
        is_tiled = all(isinstance(at, Var) or _run(at) > 1 for at in subscripts_of(stage, uses))
        return is_tiled and not assignment.halo

    def _takes_whole_runs(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether reads such as `Scale[i, j // 128]` are worth a tile of whole runs, and allow one. True for none."""
        if not _runs_in(stage, assignment.index_map, uses):
            return True
        is_worth_it = stage.reduction is not None or stage.name in self.outputs
        return is_worth_it and assignment.kind is Attachment.BLOCK and not self.multiplies(assignment.root, stage.name)

    def _is_computed_once(self, stage: Computation, assignment: Assignment, uses: list[Use]) -> bool:
        """Whether no two K tiles of the consumer need the same element. True for a stage outside its loop."""
        if assignment.kind is not Attachment.TERMS:
            return True
        consumer, followed = self.stages[assignment.host], assignment.index_map.values()
        terms = [(consumer.name, index) for index in consumer.reducing]
        is_ragged = self.lacked(assignment) and self._has_ragged_rows(consumer)
        return all(index in followed or self._extent(index) == 1 for index in terms) and not (
            assignment.halo or is_ragged
        )

    def _has_ragged_rows(self, stage: Computation) -> bool:
        """Whether data gives each row terms of its own, so that a tile of rows has no K tile in common.

        The heads that share a sequence's keys do have one, whatever its bounds are.
        """
        bounded = {name for end in data_bounds(stage.reduction) for name in end.free}
        sides = [{x.name for x in read.args if isinstance(x, Var)} for read in reads(stage.value)]
        free = {axis.name for axis in stage.axes if self._extent((stage.name, axis.name)) > 1} - bounded
        has_two_sides = any((a - b) & free and (b - a) & free for a in sides for b in sides)
        return bool(bounded) and not has_two_sides

    def _join_consumers(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        """Fuses a stage into the kernel that has these uses of it, if it fits there."""
        assignment = self.attachment(stage, root, uses)
        if assignment is None:
            return None
        if assignment.kind is Attachment.TERMS:
            return None if self._fusion(stage, root) == APART else self._admit(stage, assignment)
        if runs := _runs_in(stage, assignment.index_map, uses):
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
        """Whether a product of inputs would join only its epilogue, and so lose blocks that could share its terms."""
        is_first = stage.name in self.matmuls and self._after_matmul.isdisjoint(self.producers_of(stage))
        return (
            is_first
            and self._may_need_parts(stage)
            and self.members[root] == [root]
            and not self.stages[root].reduction
        )

    def _may_need_parts(self, stage: Computation) -> bool:
        """Whether a reduction has more terms than results, and so many that blocks may have to share them (split-K)."""
        terms = self._size((stage.name, index) for index in stage.reducing)
        results = self._size((stage.name, axis.name) for axis in stage.axes)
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
        index_map, halo = self._index_map(stage, uses)
        if halo or (stage.reduction and not all(index_map[axis] for axis in long_axes(stage))):
            return None
        assignment = Assignment(root, Attachment.BESIDE, index_map, is_stored=True)
        if rolled := self._roll_into_any(stage, assignment, self._streaming_loops(stage, assignment)):
            return rolled
        is_in_a_loop = any(self._reduces(index_map[axis.name]) for axis in stage.axes)
        is_plain = all(isinstance(at, Var) for at in subscripts_of(stage, uses))
        if is_in_a_loop or not is_plain or not self._can_store_from(root, stage, index_map):
            return None
        joined = self._join_consumers(stage, root, uses)
        return joined and replace(joined, is_stored=True)

    def _can_store_from(self, root: str, stage: Computation, index_map: IndexMap) -> bool:
        """Whether the tiles of a kernel of maps and rows cover all of a stage that it reads."""
        pairs = (((stage.name, axis), index_map[axis]) for axis in long_axes(stage))
        is_covered = all(self._extent(own) <= self._extent(its) for own, its in pairs if its)
        return is_covered and not self.stages[root].reduction and not self.multiplies(root)

    def _sibling_kernels(self, stage: Computation) -> list[str]:
        """The kernels that read a tensor that the stage, or a producer that only it has, reads too; oldest first."""
        tensors = {read.tensor for part in self._with_own_producers(stage) for read in self.reads_of(part)}
        found = {root for tensor in tensors for root in self._kernels_reading[tensor]}
        return sorted(found, key=lambda root: self.kernel_graph.nodes[root]["number"])

    def _with_own_producers(self, stage: Computation) -> list[Computation]:
        producers = (name for name in sorted(stage.tensors) if name in self.stages)
        return [stage, *(self.stages[name] for name in producers if self.graph.consumers(name) == [stage.name])]

    def _join_siblings(self, stage: Computation, root: str, is_stored: bool) -> Assignment | None:
        """Fuses a stage into a kernel that does not read it, so that they load a common source once."""
        index_map, _ = self._index_map_in(root, stage, [])
        assignment = Assignment(root, Attachment.BESIDE, index_map, is_stored=is_stored)
        # A matmul that other kernels wait for gains little by shared loads, and would lose its own best tile.
        if None in index_map.values() or (is_stored and stage.reduction and self.multiplies(root, stage.name)):
            return None
        if stage.name in self.matmuls and 2 * self._size(self.whole_in(root)) > WIDEST_MATMUL:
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

    def _streaming_loops(self, stage: Computation, assignment: Assignment) -> list[str]:
        """The reductions of a kernel that walk their terms in K tiles, so that a stored one could go along."""
        if not stage.reduction or not self._fits_a_block(stage, assignment, []):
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
        """Whether a reduction follows another's indices, and that or one in its loop reads it or shares its loads."""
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
        rolled, siblings = (
            frozenset(pair for pair in pairs if not names.isdisjoint(pair))
            for pairs in (placement.rolled, placement.siblings)
        )
        if not (rolled or siblings):
            return True
        names, inlined = self.with_inlined(names.union(*rolled, *siblings))
        linear_forms = frozenset(form for form in placement.linear_forms if form[0] in names)
        stages = [self.algorithm.stages[at] for at in sorted(self.position[name] for name in names)]
        local = Placement(inlined, placement.on_chip & names, rolled, siblings, linear_forms)
        return are_legal(*_excerpt(self.algorithm, stages, self._shapes, local))


def _excerpt(
    algorithm: Algorithm, stages: Sequence[Stage], shapes: Mapping[str, tuple[Expr, ...]], placement: Placement
) -> tuple[Algorithm, Placement]:
    """An algorithm of some stages, and their placement. Tensors are numbered, so equal layers are checked once."""
    types = {read.tensor: read.dtype for stage in stages for read in reads(*stage.expressions)}
    new = {name: f"T{at}" for at, name in enumerate(dict.fromkeys([*(stage.name for stage in stages), *types]))}

    def renamed(expr: Expr) -> Expr:
        return replace_reads(expr, lambda read: Read(new[read.tensor], read.args, read.dtype))

    inputs = tuple(Tensor(new[name], dtype, shapes[name]) for name, dtype in types.items() if name in shapes)
    own = tuple(replace(stage.mapped(renamed), name=new[stage.name], host=None) for stage in stages)
    return replace(algorithm, inputs=inputs, outputs=(), stages=own), _renamed(placement, new)


def _renamed(placement: Placement, new: Mapping[str, str]) -> Placement:
    return Placement(
        frozenset(new[name] for name in placement.inlined),
        frozenset(new[name] for name in placement.on_chip),
        frozenset((new[name], new[consumer]) for name, consumer in placement.rolled),
        frozenset((new[name], new[root]) for name, root in placement.siblings),
        frozenset((new[name], kind, indices) for name, kind, indices in placement.linear_forms),
    )
