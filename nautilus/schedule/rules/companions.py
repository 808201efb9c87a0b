"""Which other stages run along with a recurrence: those that read it step by step, and those that share its inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from nautilus.errors import ScheduleError
from nautilus.lang.arith.dependences import cycles
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import as_int
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING, WAYS
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.editing import length_of
from nautilus.schedule.recurrences.forms import Obstacle, carried_stages, carries, step_loops
from nautilus.schedule.recurrences.groups import group_of
from nautilus.schedule.recurrences.places import loops_around
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.ways import leader_of, with_ways
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.tables import Check, is_map
from nautilus.schedule.rules.carried_sizes import CarriedSizes
from nautilus.schedule.schedule import make, site_of, subject

_MOST_TRIED = 24  # stages, for one recurrence


class Companions:
    """One cycle of an algorithm, and what comes of letting other stages join it."""

    def __init__(
        self, problem: Problem, algorithm: Algorithm, cycle: Sequence[Stage], written: Sequence[Directive]
    ) -> None:
        self.problem, self.algorithm, self.stages = problem, algorithm, cycle
        self.leader, self.names = leader_of(cycle), [stage.name for stage in cycle]
        self.by_name = {stage.name: stage for stage in algorithm.stages}
        shaping = [directive for directive in written if directive.name not in WAYS]
        #: the stages whose loops or places the user has spoken of
        self.shaped = {*map(subject, shaping), *(site_of(x).stage for x in shaping if x.name in ATTACHING)}
        around = loops_around(algorithm)
        elsewhere = (
            x.name for x in algorithm.stages if around[x.name] != around[self.leader.name] or isinstance(x, Check)
        )
        #: those, and all others that can join no recurrence
        self.closed = {*self.shaped, *carried_stages(algorithm), *elsewhere}

    def after(self, *directives: Directive) -> Algorithm | None:
        """The algorithm after some directives; None if it cannot take them."""
        with suppress(ScheduleError):
            return with_ways(self.algorithm, directives)
        return None

    def others(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self.names]

    def reductions_after(self) -> Iterator[Stage]:
        """The open reductions that read the cycle, directly or through maps."""
        graph = {name: stage.tensors for name, stage in self.by_name.items() if is_map(stage)}
        for name, stage in self.by_name.items():
            is_open = name not in (*self.names, *self.closed) and stage.host not in self.shaped
            if stage.reduction and is_open and not reachable(graph, stage.tensors).isdisjoint(self.names):
                yield stage

    def joined(self, accepts: Callable[[list[str]], bool], follows_steps: bool = True) -> list[str]:
        """The cycle's stages, and the others that `accepts` lets join those so far, one after another."""
        names, tried = list(self.names), set(self.closed)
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
        yield from (name for name, stage in self.by_name.items() if not stage.tensors.isdisjoint(names))
        sources = self.leader.tensors - {*self.names}
        others = (leader_of(cycle) for cycle in cycles(self.algorithm.stages))
        yield from (x.name for x in others if x.axes == self.leader.axes and not x.tensors.isdisjoint(sources))

    def _follows_steps(self, names: Sequence[str], more: Sequence[str]) -> bool:
        """Whether each added stage has an axis along the steps, which lacks at most one, and runs the same way."""
        before, after = timeline_of(self.algorithm, names), timeline_of(self.algorithm, more)
        for stage in (self.by_name[name] for name in more if name not in names):
            axis = after.axes.get(after.renamed.get(stage.name, stage.name))
            lengths = [length_of(own) for own in stage.axes if own.name == axis]
            if not lengths or as_int(simplify(before.count - lengths[0])) not in (0, 1):
                return False
        directions = {self.is_backward(cycle) for cycle in cycles([self.by_name[name] for name in more])}
        return after.count is before.count and len(directions) == 1

    def is_backward(self, cycle: Sequence[Stage]) -> bool:
        return timeline_of(self.algorithm, [stage.name for stage in cycle]).is_backward

    def carried_with(self, alone: CarriedSizes) -> list[str]:
        """The cycle, and the readers that leave its kernel enough blocks."""

        def accepts(names: Sequence[str]) -> bool:
            sizes = self.sizes(names)
            return bool(sizes and sizes.is_about_as_parallel_as(alone) and sizes.carry.restart == alone.carry.restart)

        return self.joined(accepts)

    def stepped_with(self) -> list[str]:
        """The stages for a loop around launches: the cycle, and its readers too if then fewer steps are kept."""
        return min(self.names, self.joined(lambda more: self.kept_bytes(more) < math.inf, False), key=self.kept_bytes)

    def size(self, stage: Stage) -> int:
        return self.problem.likely_size(map(extent_of, stage.axes))

    def _largest(self, names: Sequence[str]) -> int:
        return max(self.size(self.by_name[name]) for name in names)

    def carry(self, names: Sequence[str]) -> Directive:
        """The `carry` for these stages. Its root is the largest that no other reads, or else the last leader."""
        stages = [self.by_name[name] for name in names]
        leaders = list(map(leader_of, cycles(stages)))
        ends = [stage for stage in stages if not any(stage.name in other.tensors for other in stages)]
        root = max(reversed(ends), key=self.size) if ends else leaders[-1]
        return make(root.name, "carry", *(stage.name for stage in (*leaders, *ends) if stage is not root))

    def sizes(self, names: Sequence[str]) -> CarriedSizes | None:
        """The sizes of a kernel that carries these stages; None if there can be none."""
        after = self.after(self.carry(names))
        sizes = after and CarriedSizes(self.problem, after, carries(after)[-1])
        return sizes if sizes and sizes.fits else None

    def kept_bytes(self, names: Sequence[str]) -> float:
        """The bytes of workspace that the states take, in a loop around launches with these stages."""
        after = self.after(make(self.leader.name, "step", 1, *self.others(names)))
        if after is None:
            return math.inf
        kept = (x.memory for x in step_loops(after)[-1].buffers if x.memory.name not in self.problem.views)
        return sum(x.dtype.bytes * self.problem.likely_size(x.shape) for x in kept)
