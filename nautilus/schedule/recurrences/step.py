"""`step`: runs a recurrence as a loop around launches. Any recurrence can.

Each stage keeps its axes, with one value left along time, and is scheduled as usual. Steps that are read later go to a
state buffer, which is folded to the slices that are still needed. Several steps may be written out in one iteration,
where they fuse like any chain of stages. First steps that read what the others do not, such as a start, are peeled.
"""

from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, SizeLimit, Stage, Tensor, updated_by
from nautilus.lang.ir.expr import ONE, ZERO, Const, Expr, Op, Read, Var, as_int, equal, select
from nautilus.lang.sema.guards import clamped
from nautilus.lang.sema.operators import labelled
from nautilus.schedule.recurrences.editing import (
    Namer,
    copy_of,
    redirected,
    settled,
    storage_of,
    with_axis,
    with_indices,
    with_item,
    with_new_stages,
)
from nautilus.schedule.recurrences.forms import Barrier, CutAlgorithm, Obstacle, StateBuffer, StepLoop, state_tensors
from nautilus.schedule.recurrences.places import loops_around
from nautilus.schedule.recurrences.timeline import Timeline
from nautilus.schedule.rewrite.computation import extent_of, shapes_of, size_ranges

_MOST_PEELED = 4  # steps
_NOW = Var(".now")  # stands for the one value that a step has along time


def stepped(line: Timeline, together: int = 1, barrier: Barrier = Barrier.LAUNCH) -> CutAlgorithm:
    """Puts the stages of a timeline into a loop around launches, with so many steps in each iteration."""
    if not line.stages:  # at these sizes nothing reads them
        return CutAlgorithm.of(line.algorithm)
    return _Stepper(_with_own_buffers(line), together).algorithm(barrier)


def most_together(line: Timeline) -> int:
    """How many steps an iteration could have. Several need fixed distances, and states of which only the last count."""
    count, kept = as_int(line.count), _kept_slices(line)
    is_uniform = all(least == most for least, most in line.distances().values())
    return max(count - _distinct_steps(line), 1) if count and is_uniform and None not in kept.values() else 1


def least_together(line: Timeline) -> int:
    """The fewest steps that an iteration has, if it has several: as many as are kept."""
    return max(filter(None, _kept_slices(line).values()), default=1)


def _with_own_buffers(line: Timeline) -> Timeline:
    """Makes a copy of each output whose memory is spoken for: an update, or a slice of an outer loop's state."""
    algorithm, namer = line.algorithm, Namer(line.algorithm)
    outputs = {output.name for output in algorithm.outputs}
    taken = [x for x in line.stages if x.name in outputs and (updated_by(x.name) or x.name in state_tensors(algorithm))]
    names = {stage.name: namer(f"{stage.name}_steps") for stage in taken}

    def renamed(read: Read, subscripts: tuple[Expr, ...], is_edge: bool) -> Expr:
        new = Read(names[read.tensor], subscripts, read.dtype)
        return Op("edge", (new,), new.dtype) if is_edge else new

    stages = [replace(redirected(x, names, algorithm, renamed), name=names.get(x.name, x.name)) for x in line.stages]
    stages += [copy_of(replace(stage, name=names[stage.name]), stage) for stage in taken]
    return line.renaming(names, with_new_stages(algorithm, stages)) if taken else line


def _kept_slices(line: Timeline) -> dict[str, int | None]:
    """For each stage that needs a buffer, how many of its latest steps must be kept; None for all."""
    kept = line.depths()
    for stage in line.stages:
        if needed := line.needed_outside(stage):
            last = as_int(needed[1] if line.is_backward else simplify(line.count - needed[0]))
            known = kept.get(stage.name, 1)
            kept[stage.name] = None if last is None or known is None else max(last, known)
    count = as_int(line.count)
    return {name: None if n is None or (count is not None and 2 * n > count) else n for name, n in kept.items()}


def _distinct_steps(line: Timeline) -> int:
    """How many first steps read tensors that no later step does."""
    if any(least != most for least, most in line.distances().values()):
        return 0

    def tensors_from(step: int) -> set[str]:
        lo, hi = (ZERO, simplify(line.count - step)) if line.is_backward else (Const(step), line.count)
        later = (with_axis(stage, Range(line.axes[stage.name], lo, hi)) for stage in line.stages)
        return {name for stage in later for name in settled(stage, line.algorithm).tensors}

    fewest = Ranges(size_ranges(line.algorithm)).bounds(line.count)[0]
    spare = fewest if as_int(line.count) is None else fewest - 1  # a loop of a known length keeps a step
    return min(range(int(min(_MOST_PEELED, spare)) + 1), key=lambda step: len(tensors_from(step)), default=0)


@dataclass(frozen=True)
class _Step:
    """One step as it is written out: before the loop, or in its body."""

    number: Expr
    names: dict[str, str]  # of its stages
    before: tuple["_Step", ...]  # those that are written out ahead of it in the same place, the latest first
    left: int  # and how many follow it there


class _Stepper:
    def __init__(self, line: Timeline, together: int) -> None:
        self.line, self.together, self.namer = line, together, Namer(line.algorithm)
        self.stages, self.shapes = {stage.name: stage for stage in line.stages}, shapes_of(line.algorithm)
        self.distances, self.kept, self.depths = line.distances(), _kept_slices(line), line.depths()
        if together > most_together(line) or 1 < together < least_together(line):
            raise Obstacle(self._why_not_together())
        self.peeled = _distinct_steps(line)
        self.peeled += ((as_int(line.count) or 0) - self.peeled) % together
        leader = max(line.stages, key=lambda stage: (stage.name in self.depths, not stage.host))
        self.counter = Var(self.namer(f"{leader.name}_step"))
        self.count = simplify((line.count - self.peeled) // together)
        self.inputs = {name: (self.namer(f"{name}_earlier"), self.namer(f"{name}_steps")) for name in self.kept}

    def _why_not_together(self) -> str:
        if 1 < self.together < least_together(self.line):
            return f"an iteration has 1 step, or at least the {least_together(self.line)} that are kept"
        if (most := most_together(self.line)) > 1:
            return f"it has only {most} steps to repeat"
        return "several steps in an iteration need a known number of steps, fixed distances, and only the last kept"

    def algorithm(self, barrier: Barrier) -> CutAlgorithm:
        line, old = self.line, CutAlgorithm.of(self.line.algorithm)
        most = Ranges(size_ranges(old)).bounds(self.count)[1]
        limit = SizeLimit((self.counter.name,), int(max(most - 1, 0)))
        new = replace(old, dynamic=(*old.dynamic, self.counter.name), limits=(*old.limits, limit))
        first = self._steps(ZERO, self.peeled, "first")
        body = self._steps(self.counter * self.together + self.peeled, self.together, "")
        buffers = tuple(self._buffer(self.stages[name], [*first, *body]) for name in self.kept)
        stages = [self._in_step(stage, step, new) for step in (*first, *body) for stage in self.stages.values()]
        stages += [redirected(stage, self.kept, old, self._read_after) for stage in line.others]
        around = loops_around(old)
        loop = StepLoop(
            self.counter.name,
            self.count,
            max((around[name] for name in self.stages), key=len),
            buffers,
            frozenset(name for step in first for name in step.names.values()),
            barrier,
        )
        inputs = [replace(x.memory, name=name) for x in buffers for name in (x.inside, x.after)]
        writers = (replace(x.memory, name=name) for x in buffers for name, _ in x.writers)
        outputs = {tensor.name: tensor for tensor in (*writers, *old.outputs)}
        new = replace(new, inputs=(*old.inputs, *inputs), outputs=tuple(outputs.values()), loops=(*old.loops, loop))
        return with_new_stages(new, stages)

    def _steps(self, start: Expr, count: int, role: str) -> list[_Step]:
        """Some steps in a row. The stages of the loop's last keep their names."""
        steps: list[_Step] = []
        for at in range(count):
            suffix = f"_{role}{at + 1 if count > 1 else ''}" if role or at < count - 1 else ""
            names = {name: self.namer(name + suffix) if suffix else name for name in self.stages}
            steps.append(_Step(simplify(start + at), names, tuple(reversed(steps)), count - 1 - at))
        return steps

    # State buffers.

    def _slices(self, name: str) -> Expr:
        """How many slices a stage's buffer has room for."""
        kept, depth = self.kept[name], self.depths.get(name) or 0
        if kept is None:
            return self.line.count
        return Const(2 * kept if self.together > 1 else max(kept, depth + 1))

    def _slice(self, name: str, index: Expr) -> Expr:
        """Where the step with this subscript along time is kept."""
        kept, together = self.kept[name], self.together
        if kept is None:
            return index
        if together == 1:
            return index % self._slices(name)
        step = self.line.index(index) + -self.peeled % together
        half = step // together % 2  # iterations take turns at the halves, and each keeps its last steps
        return half * kept + (step % together - (together - kept))

    def _buffer(self, stage: Stage, steps: list[_Step]) -> StateBuffer:
        name, kept, position = stage.name, self.kept[stage.name], self.line.position(stage)
        axes = with_item(stage.axes, position, Range(self.line.axes[name], ZERO, self._slices(name)))
        output = next((output for output in self.line.algorithm.outputs if output.name == name), None)
        memory = output or Tensor(f"{name}.steps", storage_of(stage), tuple(map(extent_of, axes)))
        stored = (step for step in steps if kept is None or step.left < kept)
        writers = tuple((x.names[name], simplify(self._slice(name, self.line.index(x.number)))) for x in stored)
        return StateBuffer(memory, axes, position, writers, *self.inputs[name])

    def _from_buffer(self, tensor: str, read: Read, subscripts: tuple[Expr, ...], is_edge: bool) -> Expr:
        """A read of a state buffer, through one of its two inputs. Its subscript along time is in bounds."""
        stage = self.stages[read.tensor]
        position = self.line.position(stage)
        others = (pair for at, pair in enumerate(zip(stage.axes, stage.shape or (), strict=False)) if at != position)
        if is_edge and any(axis.lo is not ZERO or axis.hi is not length for axis, length in others):
            subscripts, is_edge = clamped(subscripts, self.shapes[stage.name]), False
        places = [at - axis.lo for at, axis in zip(subscripts, stage.axes, strict=True)]
        places[position] = self._slice(stage.name, subscripts[position])
        found: Expr = Read(tensor, tuple(map(simplify, places)), storage_of(stage))
        return labelled(Op("edge", (found,), found.dtype) if is_edge else found, read.dtype)

    def _time_of(self, read: Read, subscripts: tuple[Expr, ...], is_edge: bool) -> tuple[int, Expr]:
        """The position of a read's subscript along time, and its value."""
        position = self.line.position(self.stages[read.tensor])
        return position, (clamped(subscripts, self.shapes[read.tensor]) if is_edge else subscripts)[position]

    def _read_after(self, read: Read, subscripts: tuple[Expr, ...], is_edge: bool) -> Expr:
        subscripts = with_item(subscripts, *self._time_of(read, subscripts, is_edge))
        return self._from_buffer(self.inputs[read.tensor][1], read, subscripts, is_edge)

    # The stages of a step.

    def _in_step(self, stage: Stage, step: _Step, algorithm: Algorithm) -> Stage:
        line, axis = self.line, self.line.axes[stage.name]
        now = Var(axis)

        def on_chip(read: Read, subscripts: tuple[Expr, ...], is_edge: bool, names: dict[str, str]) -> Expr:
            position = line.position(self.stages[read.tensor])
            found: Expr = Read(names[read.tensor], with_item(subscripts, position, _NOW), read.dtype)
            return Op("edge", (found,), found.dtype) if is_edge else found

        def rule(read: Read, subscripts: tuple[Expr, ...], is_edge: bool) -> Expr:
            least, most = self.distances[stage.name, read, is_edge]
            position, time = self._time_of(read, subscripts, is_edge)
            if least == most and least is not None:
                if least <= len(step.before):
                    return on_chip(read, subscripts, is_edge, (step, *step.before)[least].names)
                if not step.number.free:  # it is before the first step, so a guard keeps it from being reached
                    return Const(0, read.dtype)
                time = line.index(line.index(now) - least)
            stored = self._from_buffer(
                self.inputs[read.tensor][0], read, with_item(subscripts, position, time), is_edge
            )
            if least:
                return stored
            return select(equal(time, now), on_chip(read, subscripts, is_edge, step.names), stored)

        new = settled(redirected(stage, self.stages, line.algorithm, rule), line.algorithm)
        new = with_indices(new, {axis: line.index(step.number), _NOW.name: now})
        new = with_axis(new.mapped(Ranges(size_ranges(algorithm)).simplify), Range(axis, ZERO, ONE))
        shape = stage.shape and with_item(stage.shape, line.position(stage), ONE)
        return replace(new, name=step.names[stage.name], shape=shape, host=step.names.get(stage.host or "", stage.host))
