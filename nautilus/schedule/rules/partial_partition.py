"""A partition that is still being made: the kernels so far, and how the indices of their stages map to each other."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

import networkx as nx

from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, reads
from nautilus.schedule.placement import Placement
from nautilus.schedule.plan.dependences import Dependences, Use, uses_in
from nautilus.schedule.plan.tensorize import has_matmul
from nautilus.schedule.recurrences.places import places
from nautilus.schedule.rewrite.computation import Computation, extent_of, shapes_of
from nautilus.schedule.rewrite.order import before_rolling
from nautilus.schedule.rules.fusion import MOST_STAGES, Assignment, Attachment, FusionLimits, Index, IndexMap, Partition

MOST_HALO = 16  # elements by which a tile grows along one index; beyond that, neighbours repeat much of its work


def run_length(subscript: Expr) -> int:
    """How many neighbouring values of an index give one value of the subscript: 128 for `j // 128`."""
    match subscript:
        case Op("floordiv", (Var(), divisor)):
            return max(as_int(divisor) or 1, 1)
    return 1


def own_indices(stage: Computation) -> dict[str, Index | None]:
    """The index map of a stage that follows no other."""
    return {index.name: (stage.name, index.name) for index in stage.indices}


class PartialPartition:
    """The stages that have been assigned so far, consumers first. A kernel goes by the name of its root."""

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
        self.kernels_reading: dict[str, set[str]] = defaultdict(set)  # each tensor
        self.shapes, self._places = shapes_of(algorithm), places(algorithm)
        self.after_matmul = set(self.matmuls)  # and all that depends on one
        for name in self.stages:
            if any(use.read.tensor in self.after_matmul for use in self.graph.uses_by(name)):
                self.after_matmul.add(name)

    def start_kernel(self, root: Computation) -> None:
        self.members[root.name] = []
        self.kernel_graph.add_node(root.name, number=len(self.members))
        self.record(root, Assignment(root.name, Attachment.ROOT, own_indices(root)))
        if root.whole_index:
            self.result.whole.add((root.name, root.whole_index))

    def record(self, stage: Computation, assignment: Assignment) -> None:
        root = assignment.root
        self.assigned[stage.name] = assignment
        self.members[root].append(stage.name)
        consumers = self.kernels_of(self.uses_of(stage.name))
        self.kernel_graph.add_edges_from((root, other) for other in consumers if other != root)
        for read in self.reads_of(stage):
            self.kernels_reading[read.tensor].add(root)

    # The graph as the rules see it. A partitioner that also inlines overrides these.

    def dependences(self) -> Dependences:
        return Dependences({name: uses_in(name, *stage.inner) for name, stage in self.stages.items()})

    def uses_of(self, name: str) -> list[Use]:
        return self.graph.uses_of(name)

    def reads_of(self, stage: Computation) -> list[Read]:
        """The reads in a stage's value, or in each term of its reduction."""
        return reads(stage.value)

    def source_of(self, read: Read) -> object:
        """A key that is equal for two reads if they can share their loads."""
        return read.tensor

    def producers_of(self, stage: Computation) -> frozenset[str]:
        """All tensors that a stage reads, also in its bounds."""
        return stage.tensors

    def with_inlined(self, names: Collection[str]) -> tuple[set[str], frozenset[str]]:
        """These stages and all the inlined ones that they read, and then the inlined ones alone."""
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

    def extent(self, index: Index) -> float:
        """The length of an index; infinite if it is dynamic."""
        found = as_int(extent_of(next(x for x in self.stages[index[0]].indices if x.name == index[1])))
        return math.inf if found is None else found

    def size(self, indices: Iterable[Index]) -> float:
        """The number of points along some indices."""
        return math.prod(map(self.extent, indices))

    def reduces(self, index: Index | None) -> bool:
        """Whether an index is that of a reduction's terms."""
        return index is not None and index[1] in self.stages[index[0]].reducing

    def lacked(self, assignment: Assignment) -> set[Index]:
        """The root's indices that no index of a stage follows, unless blocks repeat the stage."""
        if assignment.is_repeated:
            return set()
        indices = ((assignment.root, axis.name) for axis in self.stages[assignment.root].axes)
        return {index for index in indices if index not in assignment.index_map.values() and self.extent(index) > 1}

    def whole_in(self, root: str) -> set[Index]:
        """The root's indices that a block must take whole, for the stages that have joined so far."""
        return {(root, axis.name) for axis in self.stages[root].axes} & self.result.whole

    # Index maps.

    def _followed(self, subscript: Expr, reader: str) -> tuple[Index | None, int]:
        """The kernel's index that a subscript follows, and the halo that its offsets and taps need."""
        is_run = run_length(subscript) > 1
        form, index_map = linear(subscript.args[0] if is_run else subscript), self.assigned[reader].index_map
        steps = {atom.name: step for atom, step in form.terms.items() if isinstance(atom, Var) and abs(step) == 1}
        if not steps or len(steps) < len(form.terms) or not steps.keys() <= index_map.keys():
            return None, 0
        leader, *taps = sorted(steps, key=lambda name: (self.reduces(index_map[name]), name))
        distance = abs(form.constant) + sum(self.extent((reader, name)) - 1 for name in taps)
        return (index_map[leader], int(distance)) if steps[leader] > 0 and distance <= MOST_HALO else (None, 0)

    def index_map_of(self, stage: Computation, uses: list[Use]) -> tuple[IndexMap, int]:
        """A stage's index map and its halo, from its uses inside one kernel."""
        index_map, halo = own_indices(stage), 0
        for at, axis in enumerate(stage.axes):
            followed = set()
            for use in uses:
                index, distance = self._followed(use.read.args[at], use.reader)
                followed.add(index)
                halo = max(halo, distance + self.assigned[use.reader].halo)
            index_map[axis.name] = followed.pop() if len(followed) == 1 and axis.name != stage.whole_index else None
        return index_map, halo

    def index_map_in(self, root: str, stage: Computation, uses: list[Use]) -> tuple[IndexMap, int]:
        """A stage's index map and halo. Without uses, it follows the root's indices of the same name and range."""
        if uses:
            return self.index_map_of(stage, uses)
        shared = {axis.name: (root, axis.name) if axis in self.stages[root].axes else None for axis in stage.axes}
        return own_indices(stage) | shared, 0
