"""`carry`: runs recurrences in a serial loop of one kernel, with their states on the chip.

The stages become members of the kernel of a root, whose loops along time are that serial loop. An axis that no read
crosses follows an axis of the root, so that blocks can share it out. A block has all of any other axis.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from nautilus.lang.arith.dependences import cycles, dependences
from nautilus.lang.arith.prover import Givens, Prover
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import RANKED, Algorithm, Range, Stage
from nautilus.lang.ir.expr import ZERO, Const, Expr, Op, Read, Var, as_int, equal, less, nodes, rewrite, select
from nautilus.lang.ir.recurrence import Dependence
from nautilus.schedule.recurrences.editing import (
    Namer,
    copy_of,
    length_of,
    moved,
    redirected,
    stage_named,
    with_axis,
    with_item,
    with_new_stages,
)
from nautilus.schedule.recurrences.first_step import starts, without_first_step
from nautilus.schedule.recurrences.forms import Carry, CutAlgorithm, History, Obstacle, Sample
from nautilus.schedule.recurrences.groups import group_of
from nautilus.schedule.recurrences.parted_axes import followed_axes
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.samples import Samples
from nautilus.schedule.recurrences.timeline import Timeline, shown
from nautilus.schedule.rewrite.tables import StageMaker

_LONGEST_SHIFTED = 65  # steps of a history; a longer one could not stay in registers, where moving it is free


def carried(algorithm: Algorithm, root: str, names: Collection[str]) -> CutAlgorithm:
    """Makes the recurrences of some stages, and the stages between them and a root, members of that root's kernel."""
    line = timeline_for(algorithm, root, names)
    return carried_along(line, line.renamed.get(root, root))


def carried_along(line: Timeline, root: str) -> CutAlgorithm:
    """Makes the stages of a timeline members of the kernel of one of them."""
    if all(stage.name != root for stage in line.stages):
        raise Obstacle(f"at these sizes nothing reads {root}")
    for stage in (stage for stage in line.stages if stage.reduction and stage.reduction.kind in RANKED):
        raise Obstacle(f"{stage.name} is a sort, which needs a kernel of its own")
    return _Carrier(line, root).algorithm(line)


def timeline_for(algorithm: Algorithm, reader: str, names: Collection[str]) -> Timeline:
    """The timeline of some stages and a reader. A first step that the reader has no part for is peeled."""
    line, found = timeline_of(algorithm, [reader, *names]), cycles(group_of(algorithm, [reader, *names]))
    own = stage_named(reader, algorithm.stages)
    lengths = [length_of(axis) for axis in own.axes if axis.name == line.axes[line.renamed.get(reader, reader)]]
    if lengths != [simplify(line.count - 1)] or any(own in cycle for cycle in found):
        return line
    peeled = without_first_step(timeline_of(algorithm, [stage.name for cycle in found for stage in cycle]))
    left = {stage.name for stage in peeled.algorithm.stages}
    return timeline_of(peeled.algorithm, left & {reader, *peeled.axes, *(peeled.renamed.get(x, x) for x in names)})


def _with_root_as_copy(line: Timeline, root: str, name: str) -> Timeline:
    """Gives the root's values to a new member of that name, for the root's own are not kept on the chip."""
    algorithm = line.algorithm
    stages = [moved(x, [root], algorithm, lambda read: Read(name, read.args, read.dtype)) for x in line.stages]
    old = stage_named(root, stages)
    stages += [replace(old, name=name), copy_of(replace(old, name=name), old)]
    kept = replace(algorithm, stages=tuple({x.name: x for x in (*algorithm.stages, *stages)}.values()))
    return replace(line.renaming({root: name}, kept), axes={**line.axes, name: line.axes[root]})


class _Carrier:
    def __init__(self, line: Timeline, root: str) -> None:
        self.root, self.namer = root, Namer(line.algorithm)
        own = stage_named(root, line.stages)
        is_read = (
            any(root in stage.tensors for stage in line.stages) or Samples(own, root, line, Namer(line.algorithm)).found
        )
        self.root_value = self.namer(f"{root}_now") if is_read else root
        line = _with_root_as_copy(line, root, self.root_value) if is_read else line
        self.line = line.with_plain_reads()
        self.stages = {stage.name: stage for stage in self.line.stages}
        self.distances, self.depths = self.line.distances(), self.line.depths()
        self.histories = {name: self._history(self.stages[name]) for name in self.depths}
        self.first_values: dict[str, Expr] = {}  # of the histories, by source

    def algorithm(self, written: Timeline) -> CutAlgorithm:
        """`written` has the stages with the names that errors show."""
        line, old = self.line, CutAlgorithm.of(self.line.algorithm)
        members = {name: self._reading_histories(stage) for name, stage in self.stages.items()}
        members |= {x.name: self._history_stage(x) for x in self.histories.values()}
        if inner := cycles(members.values()):
            raise Obstacle(f"one step has a recurrence of its own: {shown(dependences(inner[0])[0], old)}")
        sampled = {name: Samples(x, self._source_of(x), line, self.namer) for name, x in self.stages.items()}
        samples = [pair for x in sampled.values() for pair in x.found.values()]
        stored = {name for name, x in sampled.items() if x.is_needed and not x.found} | {x.name for x, _ in samples}
        members |= {stage.name: stage for _, stage in samples}
        added: list[History | Sample] = [*self.histories.values(), *(sample for sample, _ in samples)]
        times = {**line.axes, **{x.name: members[x.name].axes[x.time].name for x in added}}
        follows = followed_axes(members, times, self.root, list(self.histories.values()))
        crossed = {axis.name for axis in members[self.root].axes} - {*follows.pop(self.root)} | {times[self.root]}
        carry = Carry(
            self.root,
            times[self.root],
            line.is_backward,
            tuple(follows.items()),
            tuple(self.histories.values()),
            tuple(sample for sample, _ in samples),
            frozenset(stored),
            tuple((axis, _crossing(axis, times[self.root], written)) for axis in sorted(crossed)),
            _restart(line),
        )
        replaced = {name for name, x in sampled.items() if x.found}
        readers = (moved(x, replaced, old, lambda read: sampled[read.tensor].read(read)) for x in line.others)
        return with_new_stages(replace(old, carries=(*old.carries, carry)), [*readers, *members.values()])

    def _source_of(self, stage: Stage) -> str:
        """The member that has a stage's values on the chip."""
        return self.root_value if stage.name == self.root else stage.name

    # Histories.

    def _history(self, source: Stage) -> History:
        depth = self.depths[source.name]
        own = (distance for (_, read, _), distance in self.distances.items() if read.tensor == source.name)
        is_ring = depth is None or depth > _LONGEST_SHIFTED or any(least != most for least, most in own)
        return History(self.namer(f"{source.name}_before"), source.name, self.line.position(source), is_ring)

    def _length(self, source: str) -> int:
        """How many steps a history holds."""
        depth, count = self.depths[source], as_int(self.line.count)
        if depth is None:
            if count is None:
                raise Obstacle(f"all earlier steps of {source} are read, and their number is known only at run time")
            return max(count, 1)
        if self.histories[source].is_ring and count is not None and count < 2 * depth:
            return max(count, 1)  # a ring that is nearly that long would spare too little for its modulo
        return max(depth, 1)

    def _place_in_ring(self, source: str, time: Expr) -> Expr:
        length = self._length(source)
        return time if length == as_int(self.line.count) else simplify(time % length)

    def _history_stage(self, history: History) -> Stage:
        source = self.stages[history.source]
        axes = with_axis(source, Range(self.line.axes[source.name], ZERO, Const(self._length(source.name)))).axes
        value = self.first_values.get(source.name, Const(0, source.dtype))
        value = StageMaker(self.line.algorithm, source.name, source.span).with_safe_reads(value, axes)
        is_narrow = source.rounded and value is Const(0, source.dtype)
        return Stage(history.name, axes, source.dtype, value, rounded=is_narrow, span=source.span)

    def _reading_histories(self, stage: Stage) -> Stage:
        line, now = self.line, Var(self.line.axes[stage.name])

        def without_test(node: Expr) -> Expr:
            """Lets the history start with what a guard would give, so that no step needs to test for the first."""
            for start in starts(node, stage, line):
                if self.first_values.setdefault(start.read.tensor, start.value) is start.value:
                    return start.without_test_of_time
            return node

        def from_history(read: Read, subscripts: tuple[Expr, ...], _: bool) -> Expr:
            (least, most), position = self.distances[stage.name, read, False], line.position(self.stages[read.tensor])
            time, own = subscripts[position], read.with_args(with_item(subscripts, position, now))
            if most == 0:
                return own
            history = self.histories[read.tensor]
            place = self._place_in_ring(read.tensor, time) if history.is_ring else Const((least or 0) - 1)
            earlier = Read(history.name, with_item(subscripts, position, place), read.dtype)
            return earlier if least else select(equal(time, now), own, earlier)

        shifted = {name for name, history in self.histories.items() if not history.is_ring}

        def change(expr: Expr) -> Expr:
            return rewrite(
                expr,
                lambda node: without_test(node) if _chooses(node, shifted) else node,
                lambda node: not (isinstance(node, Read) and node.tensor in self.stages),
            )

        stage = stage.mapped(change)
        return redirected(stage, self.stages, line.algorithm, from_history)


def _chooses(node: Expr, tensors: Collection[str]) -> bool:
    """Whether a node is a choice of which one branch is a read of one of the tensors."""
    is_choice = isinstance(node, Op) and node.name == "select"
    return is_choice and any(isinstance(branch, Read) and branch.tensor in tensors for branch in node.args[1:])


def _crossing(axis: str, time: str, line: Timeline) -> str:
    """A read that crosses an axis, as errors show it."""
    if axis == time:
        return line.dependence
    found = (x for x in dependences(line.stages) if dict(x.element).get(axis, Var(axis)) is not Var(axis))
    return next((shown(dependence, line.algorithm) for dependence in found), "one step reads across it")


def _restart(line: Timeline) -> int:
    """The number of steps after which the recurrences always start afresh, as by `t % 64 == 0`; or 0."""
    stages, found = {stage.name: stage for stage in line.stages}, dependences(line.stages)
    parts = (node for dependence in found for node in nodes(*dependence.conditions))
    periods = {as_int(x.args[1]) or 0 for x in parts if isinstance(x, Op) and x.name == "mod"}

    def may_cross(dependence: Dependence, period: int) -> bool:
        now, then = Var(line.axes[dependence.reader]), dependence.read.args[line.position(stages[dependence.source])]
        prover = Prover(Givens(frozenset(), (), ()), dependence.conditions)
        return now is not then and any(
            prover.allows(less(a // period, b // period)) for a, b in ((now, then), (then, now))
        )

    possible = (n for n in sorted(periods) if 1 < n < (as_int(line.count) or math.inf))
    return next((n for n in possible if not any(may_cross(x, n) for x in found)), 0)
