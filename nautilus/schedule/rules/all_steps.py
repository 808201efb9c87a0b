"""The rules for readers that would need every step of a recurrence in memory: running totals, latches, checkpoints."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import networkx as nx

from nautilus.lang.arith.dependences import cycles
from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.expr import reads
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.holes import Chooser
from nautilus.schedule.recurrences.editing import storage_of
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.recurrences.groups import group_of, indices_along
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.ways import leader_of
from nautilus.schedule.rewrite.computation import extent_of, reduced_ranges
from nautilus.schedule.rules.companions import Companions
from nautilus.schedule.rules.sizes import next_power_of_two, powers_of_two
from nautilus.schedule.schedule import make

_MOST_STORED = 4  # times the bytes of the inputs and outputs, for the states of a recurrence
_SEGMENTS = powers_of_two(8, 1 << 10)  # steps
_FEWEST_SEGMENTS = 4


class AllSteps:
    """Each rule gives its directives for one cycle, or none."""

    def __init__(self, cycle: Companions, chooser: Chooser) -> None:
        self.cycle, self.chooser, self.problem = cycle, chooser, cycle.problem
        self.line = timeline_of(cycle.algorithm, cycle.names)

    def along_with_steps(self) -> list[Directive]:
        """A `running` or a `latch`, by which a reader takes what it needs during the steps."""
        order = {"order": "down"} if self.line.is_backward else {}
        found = (make(*parts, results=(), **order) for parts in (*self._totals(), *self._latches()))
        return next(([directive] for directive in found if self.cycle.after(directive)), [])

    def _totals(self) -> Iterator[tuple[str, ...]]:
        """A running total for each reduction over the steps, with one total for each element of the state."""
        cycle, leader = self.cycle, self.cycle.leader
        axes = sorted((axis.name for axis in leader.axes), key=lambda name: name != self.line.axes.get(leader.name))
        for stage in cycle.reductions_after():
            terms, kept = [index.name for index in reduced_ranges(stage)], dict[str, str]()
            with suppress(Obstacle):
                group = group_of(cycle.algorithm, [*cycle.names, stage.name])
                for axis in axes:
                    with suppress(Obstacle):
                        kept[axis] = indices_along(group, leader.name, axis)[stage.name]
                others = stage.tensors & cycle.by_name.keys() - {x.name for x in group}
                is_stored_anyway = any(cycle.size(cycle.by_name[name]) >= cycle.size(leader) for name in others)
                own = [x for x in stage.indices if x.name in kept.values() or x in stage.axes]
                is_small = self.problem.likely_size(map(extent_of, own)) <= cycle.size(leader)
                time = kept.get(self.line.axes.get(leader.name, ""))
                takes_the_steps = any(x.name == time and self._is_as_long(x) for x in reduced_ranges(stage))
                if takes_the_steps and is_small and not is_stored_anyway:
                    yield stage.name, "running", *dict.fromkeys(name for name in kept.values() if name in terms)

    def _is_as_long(self, terms: Range) -> bool:
        """Whether a reduction has a term for most steps. One over the ends of a skewed table's lanes has not."""
        return 2 * self.problem.likely(extent_of(terms)) >= self.problem.likely(self.line.count)

    def _latches(self) -> Iterator[tuple[str, ...]]:
        """A latch for each state that is read at a step that comes from data."""
        outputs = {output.name for output in self.cycle.algorithm.outputs}
        others = (x for name, x in self.cycle.by_name.items() if name not in self.cycle.names)
        from_data = {
            read.tensor for x in others for read in reads(*x.expressions) if any(at.tensors for at in read.args)
        }
        for name in (x for x in self.cycle.names if x in from_data - outputs and x in self.line.axes):
            yield name, "latch", self.line.axes[name]

    def checkpoint_for_both_ways(self) -> list[Directive]:
        """A `checkpoint`, if large states are needed both forwards and backwards, as in a gradient."""
        group = self._large_group()
        return self._checkpoint(group) if len(set(map(self.cycle.is_backward, cycles(group)))) > 1 else []

    def checkpoint_for_readers(self) -> list[Directive]:
        """A `checkpoint`, if the readers of large states can join neither a carrying kernel nor a loop of launches."""
        cycle, group = self.cycle, self._large_group()
        if group and (alone := cycle.sizes(cycle.names)):
            joined = cycle.sizes(cycle.carried_with(alone)) or alone
            stored: float = sum(self._bytes(joined.stages[name]) for name in joined.carry.stored)
        else:
            stored = cycle.kept_bytes(cycle.stepped_with()) if group else 0
        return self._checkpoint(group) if self._is_too_large(stored) else []

    def _checkpoint(self, group: Sequence[Stage]) -> list[Directive]:
        """Makes the directive. Segments take least memory at a length of the square root of the number of steps."""
        steps, leaders = self.problem.likely(self.line.count), list(map(leader_of, cycles(group)))
        ends = [x for x in group if not any(x.name in other.tensors for other in group) or x in leaders[:-1]]
        last, others = leaders[-1].name, [stage.name for stage in ends]
        choices = [length for length in _SEGMENTS if _FEWEST_SEGMENTS * length <= steps]
        if not choices or not self.cycle.after(make(last, "checkpoint", choices[0], *others)):
            return []
        length = self.chooser.pick(f"{last}.segment", choices, next_power_of_two(math.isqrt(steps)))
        return [make(last, "checkpoint", length, *others)]

    def _large_group(self) -> list[Stage]:
        """The stages too large to store that are connected to the cycle by reads, and their readers."""
        stages, leader = self.cycle.by_name, self.cycle.leader.name
        large = {name for name, x in stages.items() if self._is_too_large(self._bytes(x))} - self.cycle.closed
        graph = nx.Graph((name, source) for name, x in stages.items() for source in x.tensors & large)
        near = nx.node_connected_component(graph, leader) if leader in large and leader in graph else set()
        states = [stage for name, stage in stages.items() if name in near & large]
        return [x for name, x in stages.items() if name in near and (name in large or self._may_join(x, states))]

    def _may_join(self, reader: Stage, states: Sequence[Stage]) -> bool:
        """Whether a reader of large stages is open, and does not read one of their steps alone."""
        owners = {stage.name: cycle for cycle in cycles(states) for stage in cycle}
        indices = {index.name for index in reader.indices}
        for read in (read for read in reads(*reader.expressions) if read.tensor in owners):
            axis = timeline_of(self.cycle.algorithm, [x.name for x in owners[read.tensor]]).axes.get(read.tensor)
            pairs = zip(self.cycle.by_name[read.tensor].axes, read.args, strict=True)
            if any(own.name == axis and at.free.isdisjoint(indices) for own, at in pairs):
                return False
        return reader.name not in self.cycle.closed

    def _is_too_large(self, size: float) -> bool:
        """Whether so many bytes of states are worth computing twice."""
        own = self.problem.algorithm
        given = sum(x.dtype.bytes * self.problem.likely_size(x.shape) for x in (*own.inputs, *own.outputs))
        return size > max(_MOST_STORED * given, self.problem.target.l2_bytes)

    def _bytes(self, stage: Stage) -> int:
        return self.cycle.size(stage) * storage_of(stage).bytes
