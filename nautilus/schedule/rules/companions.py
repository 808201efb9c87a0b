"""Which other stages run along with a recurrence: those that read it step by step, and those that share its inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import networkx as nx

from nautilus.errors import ScheduleError
from nautilus.lang.arith.dependences import cycles
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import Var, as_int, reads
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING, WAYS
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.editing import storage_of
from nautilus.schedule.recurrences.forms import Obstacle, carried_stages, carries, step_loops
from nautilus.schedule.recurrences.places import loops_around
from nautilus.schedule.recurrences.timeline import group_of, timeline_of
from nautilus.schedule.recurrences.ways import leader_of, with_ways
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.tables import Check, is_map
from nautilus.schedule.rules.carried_sizes import CarriedSizes
from nautilus.schedule.schedule import make, site_of, subject

_MOST_TRIED = 24  # stages, for one recurrence
_MOST_STORED = 4  # times the bytes of the inputs and outputs, for the states of a recurrence


class Companions:
    """One cycle of an algorithm, and what comes of letting other stages join it."""

    def __init__(
        self, problem: Problem, algorithm: Algorithm, cycle: Sequence[Stage], written: Sequence[Directive]
    ) -> None:
        self.problem, self.algorithm, self.stages = problem, algorithm, cycle
        self.leader, self.names = leader_of(cycle), [stage.name for stage in cycle]
        self._by_name = {stage.name: stage for stage in algorithm.stages}
        shaping = [directive for directive in written if directive.name not in WAYS]
        #: the stages whose loops or places the user has spoken of
        self.shaped = {*map(subject, shaping), *(site_of(x).stage for x in shaping if x.name in ATTACHING)}
        around = loops_around(algorithm)
        elsewhere = (
            x.name for x in algorithm.stages if around[x.name] != around[self.leader.name] or isinstance(x, Check)
        )
        self._closed = {*self.shaped, *carried_stages(algorithm), *elsewhere}

    def after(self, *directives: Directive) -> Algorithm | None:
        """The algorithm after some directives; None if it cannot take them."""
        with suppress(ScheduleError):
            return with_ways(self.algorithm, directives)
        return None

    def others(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self.names]

    def reductions_after(self) -> Iterator[Stage]:
        """The open reductions that read the cycle, directly or through maps."""
        graph = {name: stage.tensors for name, stage in self._by_name.items() if is_map(stage)}
        for name, stage in self._by_name.items():
            is_open = name not in (*self.names, *self._closed) and stage.host not in self.shaped
            if stage.reduction and is_open and not reachable(graph, stage.tensors).isdisjoint(self.names):
                yield stage

    def joined(self, accepts: Callable[[list[str]], bool], follows_steps: bool = True) -> list[str]:
        """The cycle's stages, and the others that `accepts` lets join those so far, one after another."""
        names, tried = list(self.names), set(self._closed)
        for _ in range(_MOST_TRIED):
            name = next((x for x in self._candidates(names) if x not in tried and x not in names), None)
            if name is None:
                break
            with suppress(Obstacle):
                more = [stage.name for stage in group_of(self.algorithm, [*names, name])]
                is_open = tried.isdisjoint({*more} - {*names}) and self._largest(more) <= self._largest(names)
                if is_open and (not follows_steps or self._follows_steps(names, more)) and accepts(more):
                    names = more
            tried.add(name)
        return names

    def _candidates(self, names: Sequence[str]) -> Iterator[str]:
        yield from (name for name, stage in self._by_name.items() if not stage.tensors.isdisjoint(names))
        sources = self.leader.tensors - {*self.names}
        others = (leader_of(cycle) for cycle in cycles(self.algorithm.stages))
        yield from (x.name for x in others if x.axes == self.leader.axes and not x.tensors.isdisjoint(sources))

    def _follows_steps(self, names: Sequence[str], more: Sequence[str]) -> bool:
        """Whether more stages have their own axis along the steps, or one that lacks only the first."""
        before, after = timeline_of(self.algorithm, names), timeline_of(self.algorithm, more)
        for stage in (self._by_name[name] for name in more if name not in names):
            axis = after.axes.get(after.renamed.get(stage.name, stage.name))
            lengths = [extent_of(own) for own in stage.axes if own.name == axis]
            if not lengths or as_int(simplify(before.count - lengths[0])) not in (0, 1):
                return False
        directions = {self.is_backward(cycle) for cycle in cycles([self._by_name[name] for name in more])}
        return after.count is before.count and len(directions) == 1

    def is_backward(self, cycle: Sequence[Stage]) -> bool:
        return timeline_of(self.algorithm, [stage.name for stage in cycle]).is_backward

    def _is_too_large(self, size: float) -> bool:
        """Whether so many bytes of states are worth computing twice."""
        own = self.problem.algorithm
        given = sum(x.dtype.bytes * self.problem.likely_size(x.shape) for x in (*own.inputs, *own.outputs))
        return size > max(_MOST_STORED * given, self.problem.target.l2_bytes)

    def large_group(self) -> list[Stage]:
        """The stages that are too large to store and that reads connect with the cycle, and their readers."""
        large = {name for name, x in self._by_name.items() if self._is_too_large(self._bytes(x))} - self._closed
        graph = nx.Graph((name, source) for name, x in self._by_name.items() for source in x.tensors & large)
        if self.leader.name not in large or self.leader.name not in graph:
            return []
        near = nx.node_connected_component(graph, self.leader.name)
        return [stage for name, stage in self._by_name.items() if name in near]

    def must_store_too_much(self) -> bool:
        """Whether neither a carrying kernel nor a loop around launches can take in the readers of a large state."""
        if alone := self.sizes(self.names):
            after = self.after(self.carry(self.carried_with(alone)))
            assert after is not None
            return self._is_too_large(sum(self._bytes(x) for x in after.stages if x.name in carries(after)[-1].stored))
        return self._is_too_large(self.kept_bytes(self.stepped_with()))

    def carried_with(self, alone: CarriedSizes) -> list[str]:
        """The cycle, and the readers that leave its kernel enough blocks."""

        def accepts(names: Sequence[str]) -> bool:
            sizes = self.sizes(names)
            return sizes is not None and sizes.is_about_as_parallel_as(alone)

        return self.joined(accepts)

    def stepped_with(self) -> list[str]:
        """The cycle, and its readers if they spare a loop around launches keeping all the steps."""
        return min(self.names, self.joined(lambda more: self.kept_bytes(more) < math.inf, False), key=self.kept_bytes)

    def _bytes(self, stage: Stage) -> int:
        return self._size(stage) * storage_of(stage).bytes

    def _size(self, stage: Stage) -> int:
        return self.problem.likely_size(map(extent_of, stage.axes))

    def _largest(self, names: Sequence[str]) -> int:
        return max(self._size(self._by_name[name]) for name in names)

    def running(self) -> list[Directive]:
        """Makes a running total of a reduction over all the steps, which could otherwise not join them."""
        line = timeline_of(self.algorithm, self.names)
        for stage in self.reductions_after():
            sources = (self._by_name[x] for x in stage.tensors & self._by_name.keys() - {*self.names})
            if any(self._size(source) >= self._size(self.leader) for source in sources):
                continue  # that would be stored all the same
            terms = {Var(index.name) for index in stage.indices[len(stage.axes) :]}
            for read in (x for x in reads(stage.body) if x.tensor in self.names and x.tensor in line.axes):
                source = self._by_name[read.tensor]
                along = [at for at, axis in enumerate(source.axes) if axis.name == line.axes[source.name]]
                for position in (at for at in along if read.args[at] in terms):
                    kept = dict.fromkeys(min(at.free) for at in (read.args[position], *read.args) if at in terms)
                    order = {"order": "down"} if line.is_backward else {}
                    directive = make(stage.name, "running", *kept, results=(), **order)
                    if self.after(directive):
                        return [directive]
        return []

    def carry(self, names: Sequence[str]) -> Directive:
        """The root is the largest of the stages that none of the others reads, or else the leader of the last cycle."""
        stages = [self._by_name[name] for name in names]
        leaders = list(map(leader_of, cycles(stages)))
        ends = [stage for stage in stages if not any(stage.name in other.tensors for other in stages)]
        root = max(reversed(ends), key=self._size) if ends else leaders[-1]
        return make(root.name, "carry", *(stage.name for stage in (*leaders, *ends) if stage is not root))

    def sizes(self, names: Sequence[str]) -> CarriedSizes | None:
        """The sizes of a kernel that carries these stages; None if there can be none."""
        after = self.after(self.carry(names))
        sizes = after and CarriedSizes(self.problem, after, carries(after)[-1])
        return sizes if sizes and sizes.fits else None

    def kept_bytes(self, names: Sequence[str]) -> float:
        """The workspace that the states take, in a loop around launches with these stages."""
        after = self.after(make(self.leader.name, "step", 1, *self.others(names)))
        if after is None:
            return math.inf
        kept = (x.memory for x in step_loops(after)[-1].buffers if x.memory.name not in self.problem.views)
        return sum(x.dtype.bytes * self.problem.likely_size(x.shape) for x in kept)
