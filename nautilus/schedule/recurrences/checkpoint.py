"""`checkpoint`: runs recurrences and their readers a segment of steps at a time, in a loop around launches.

Each stage gets an axis of segments and one within them, and only the steps at the seams outlive an iteration. A
recurrence that runs against the loop, as the forward one of a gradient does, is run once beforehand for its states at
the seams. Each segment then computes its own steps again from those.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import Const, Expr, Read, Var, all_of, as_int, at_most, equal, less, reads, select
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.guards import bounds_of
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.editing import (
    Namer,
    givens_of,
    moved,
    only_where,
    own_read,
    position_of,
    settled,
    with_indices,
    with_item,
    with_new_stages,
)
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.recurrences.groups import cycle_of, indices_along, plain_group_of
from nautilus.schedule.recurrences.reductions import ASSOCIATIVE
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.step import stepped
from nautilus.schedule.recurrences.timeline import Timeline
from nautilus.schedule.rewrite.tables import over, span_of


def checkpointed(algorithm: Algorithm, name: str, length: int, others: Collection[str]) -> Algorithm:
    """Walks segments of `length` steps in the direction of a stage's recurrence, with these other stages."""
    line = timeline_of(algorithm, [stage.name for stage in cycle_of(algorithm, name)])
    algorithm, name = line.algorithm, line.renamed.get(name, name)
    group = plain_group_of(algorithm, [name, *others])
    return stepped(_Segments(line, group, name, length).timeline())


class _Segments:
    def __init__(self, line: Timeline, group: Sequence[Stage], name: str, length: int) -> None:
        self.old, self.length, self.is_backward = line.algorithm, length, line.is_backward
        self.stages, self.namer = {stage.name: stage for stage in group}, Namer(line.algorithm)
        along = indices_along(group, name, line.axes[name])
        self.times = {x.name: next(index for index in x.indices if index.name == along[x.name]) for x in group}
        self.names = {name: self.namer(f"{name}_segment") for name in self.stages}
        self.seams: dict[tuple[str, int], Stage] = {}  # by their source, and its step within the segment
        own = ((x, read) for x in group for read in reads(*x.expressions) if read.tensor in self.stages)
        against = {read.tensor for stage, read in own if self._back(stage, read) < 0}
        #: the stages that also run as they are, before the loop
        self.early = reachable({x.name: x.tensors for x in self.old.stages}, against)
        if name in self.early:
            raise Obstacle(f"later steps of {min(against)} are read, which need it")
        for stage in (x for x in group if x.reduction and self.times[x.name] not in x.axes):
            assert stage.reduction is not None
            if stage.reduction.kind not in ASSOCIATIVE or self.times[stage.name] not in stage.reduction.hull:
                raise Obstacle(f"{stage.name} cannot be put together from a part for each segment")
        givens = givens_of(self.old)
        for owner, time in self.times.items():
            if time in self.stages[owner].axes and givens.ranges.bounds(time.lo)[0] < 0:
                raise Obstacle(f"{owner} is read before step 0, where no segment is")
        steps = givens.greatest(time.hi for time in self.times.values())
        taken = [*self.old.dynamic, *(x.name for x in self.old.scalars), *(x.name for y in group for x in y.indices)]
        self.segment = span_of(fresh("segment", taken), simplify(ceil_div(steps, length)))

    def _position(self, name: str) -> int:
        if self.times[name] not in self.stages[name].axes:
            raise Obstacle(f"{name} needs all the steps before it is read")
        return position_of(self.times[name].name, self.stages[name])

    def _back(self, reader: Stage, read: Read) -> int:
        """By how many steps of the loop a read goes back."""
        offset = as_int(simplify(read.args[self._position(read.tensor)] - Var(self.times[reader.name].name)))
        if offset is None or abs(offset) > self.length:
            raise Obstacle(f"{reader.name} reads {print_expr(read)}, which is at no fixed distance within a segment")
        return offset if self.is_backward else -offset

    def _in_segment(self, read: Read, segment: Expr, within: Expr) -> Read:
        subscripts = with_item(read.args, self._position(read.tensor), simplify(within))
        return Read(self.names[read.tensor], (simplify(segment), *subscripts), read.dtype)

    def _beyond(self, read: Read, within: int) -> Read:
        """An element of the next or the previous segment, whose step is counted from the start of this one."""
        position, segment = self._position(read.tensor), Var(self.segment.name)
        if read.tensor in self.early:
            return read.with_args(with_item(read.args, position, simplify(segment * self.length + within)))
        later, step = divmod(within, self.length)
        return self._at_seam(read, segment + later, step)

    def _at_seam(self, read: Read, segment: Expr, step: int) -> Read:
        """The element of a read at one step of a segment, from a stage that has only that step of each."""
        source, position = self.stages[read.tensor], self._position(read.tensor)
        if (source.name, step) not in self.seams:
            axes = (self.segment, *source.axes[:position], *source.axes[position + 1 :])
            body = self._in_segment(own_read(source), Var(self.segment.name), Const(step))
            name = self.namer(f"{source.name}_seam")
            self.seams[source.name, step] = Stage(
                name, axes, source.dtype, body, None, source.rounded, span=source.span
            )
        others = (*read.args[:position], *read.args[position + 1 :])
        return Read(self.seams[source.name, step].name, (simplify(segment), *others), read.dtype)

    def _from_outside(self, read: Read) -> Expr:
        """A read by a stage that does not join the loop. Only what it needs of each segment is then kept."""
        time = read.args[self._position(read.tensor)]
        if (step := as_int(simplify(time % self.length))) is not None:
            return self._at_seam(read, time // self.length, step)
        return self._in_segment(read, time // self.length, time % self.length)

    def _segmented(self, stage: Stage) -> Stage:
        time, segment, within = self.times[stage.name], Var(self.segment.name), Var(".within")

        def nearby(read: Read) -> Expr:
            offset = self._back(stage, read) * (1 if self.is_backward else -1)
            outside = range(offset, 0) if offset < 0 else range(self.length, self.length + offset)
            found: Expr = self._in_segment(read, segment, within + offset)
            if not outside:
                return found
            other: Expr = self._beyond(read, outside[0])
            for step in outside[1:]:
                other = select(equal(within + offset, step), self._beyond(read, step), other)
            is_inside = at_most(0, within + offset) if offset < 0 else less(within + offset, self.length)
            return select(simplify(is_inside), found, other)

        new = only_where(moved(stage, self.stages, self.old, nearby), all_of(bounds_of(time)))
        new = with_indices(new, {time.name: segment * self.length + Var(time.name), within.name: Var(time.name)})

        def shortened(indices: tuple[Range, ...]) -> tuple[Range, ...]:
            return tuple(span_of(time.name, self.length) if x.name == time.name else x for x in indices)

        own = new.reduction
        new = replace(new, name=self.names[stage.name], axes=(self.segment, *shortened(stage.axes)), shape=None)
        new = replace(new, reduction=own and replace(own, ranges=shortened(own.ranges), hull=shortened(own.hull)))
        is_part = time not in stage.axes
        new = replace(new, dtype=stage.dtype.carrier, rounded=False) if is_part else new
        return settled(replace(new, host=self.names.get(stage.host or "")), self.old)

    def _whole(self, stage: Stage) -> Stage:
        """A stage as it is put together from its segments."""
        time = self.times[stage.name]
        if time in stage.axes:
            step = Var(time.name)
            body = self._in_segment(own_read(stage), step // self.length, step % self.length)
            return replace(stage, body=body, reduction=None)
        assert stage.reduction is not None
        part = Read(self.names[stage.name], (Var(self.segment.name), *own_read(stage).args), stage.dtype.carrier)
        return replace(stage, body=part, reduction=over(stage.reduction.kind, self.segment))

    def timeline(self) -> Timeline:
        inside = list(map(self._segmented, self.stages.values()))
        late = {name: stage for name, stage in self.stages.items() if name not in self.early}
        stepwise = [name for name, stage in late.items() if self.times[name] in stage.axes]
        others = (x for x in self.old.stages if x.name not in self.stages and not x.tensors.isdisjoint(stepwise))
        readers = [moved(stage, stepwise, self.old, self._from_outside) for stage in others]
        inside += self.seams.values()
        algorithm = with_new_stages(self.old, [*inside, *map(self._whole, late.values()), *readers])
        axes = dict.fromkeys((stage.name for stage in inside), self.segment.name)
        return Timeline(algorithm, axes, self.segment.hi, self.is_backward, {})
