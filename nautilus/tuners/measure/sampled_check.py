"""Compares as much of a sample with the reference as a limit on time allows.

One element may take the reference a microsecond or an hour, for it may depend on one term or on all the work. Sizes do
not say which: scans, scatters and ragged rows take far less than their formulas. So the reference is timed.
"""

import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from nautilus.lang.arith.dependences import cycles
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.compare import Comparison, compare
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import reads
from nautilus.lang.reference.recurrences import Cycle
from nautilus.runtime.launch import ScalarValue
from nautilus.tuners.measure.inputs import Array

_FEWEST = 8  # points: a tolerance follows the size of the sample's values, which fewer would not show
_GROUP = 16  # points of a sample that share one run of a recurrence
_CHEAP = 1 << 16  # elements of all stages, which the reference computes whole
_GROWTH = 32  # the most by which a sample grows in one step, for a step that runs out of time is lost
_SAFE_SHARE = 0.8  # of the time that is left, which a step is planned to take
_MOST_HELD = 1 << 28  # elements of stages for one point: 2 GB, whose allocation no alarm could interrupt
_REPEAT = 0.1  # seconds between alarms, since Python drops an exception that is raised in a finalizer


@dataclass(frozen=True)
class Oracle:
    """Answers whether values are right, by the reference on one call's inputs.

    It may take `seconds` for each question.
    """

    algorithm: Algorithm
    inputs: Mapping[str, Array]
    scalars: Mapping[str, ScalarValue]
    math: str
    seconds: float

    def compare(self, output: str, points: Array, values: Array) -> Comparison | None:
        """Compares values with the reference, at as many of their points as there is time for.

        It returns None if there is no time or memory even for a few. Points from the start and from the middle go
        first, so a sample may begin with those of special interest.
        """
        if _elements_for_a_point(self.algorithm, output) > _MOST_HELD:
            return None
        order = _halves_interleaved(len(points))
        deadline, count, found = time.monotonic() + self.seconds, min(_FEWEST, len(points)), None
        with suppress(_OutOfTime, MemoryError), _time_limit(self.seconds):
            while True:
                began = time.monotonic()
                got, where = {output: values[order[:count]]}, {output: points[order[:count]]}
                (found,) = compare(self.algorithm, self.inputs, got, self.scalars, self.math, where)
                now = time.monotonic()
                affordable = int(_SAFE_SHARE * count * (deadline - now) / (now - began))
                if (more := min(affordable, _GROWTH * count, len(points))) <= count:
                    break
                count = more
        return found


def _halves_interleaved(count: int) -> Array:
    """Returns the order 0, half, 1, half + 1, and so on."""
    half = (count + 1) // 2
    return np.argsort(np.arange(count) % half, kind="stable")


def sharing_recurrences(algorithm: Algorithm, output: str, points: Array) -> Array:
    """Moves the points of a sample so that groups of them need the same run of a recurrence.

    The reference runs all the steps for one point, and then has many others for nothing: those of the same batch.
    """
    recurrent = [stage.name for cycle in cycles(algorithm.stages) for stage in cycle]

    def elements(counts: list[int]) -> int:
        needed = _needed(algorithm, output, counts)
        return sum(math.prod(needed[name]) for name in recurrent if name in needed)

    single = [1] * points.shape[1]
    if not len(points) or not (least := elements(single)):
        return points
    costly = [axis for axis in range(len(single)) if elements([*single[:axis], 2, *single[axis + 1 :]]) >= 2 * least]
    if len(costly) == len(single) or _elements_of_all(algorithm) <= _CHEAP:
        return points
    leaders = np.arange(len(points)) // _GROUP * _GROUP
    moved = points.copy()
    moved[:, costly] = points[leaders][:, costly]
    return moved


def _elements_of_all(algorithm: Algorithm) -> int:
    return sum(math.prod(map(_length, stage.axes)) for stage in algorithm.stages)


def _elements_for_a_point(algorithm: Algorithm, output: str) -> int:
    """Estimates how many elements of the stages one element of the output depends on."""
    rank = next(len(stage.axes) for stage in algorithm.stages if stage.name == output)
    return sum(map(math.prod, _needed(algorithm, output, [1] * rank).values()))


def _needed(algorithm: Algorithm, output: str, wanted: list[int]) -> dict[str, list[int]]:
    """Estimates how many values of each axis of each stage are needed, for so many of each axis of an output."""
    extents = {stage.name: [_length(axis) for axis in stage.axes] for stage in algorithm.stages}
    needed, ends = {output: list(wanted)}, {cycle[-1].name: cycle for cycle in cycles(algorithm.stages)}
    done: set[str] = set()
    for stage in reversed(algorithm.stages):
        if cycle := ends.get(stage.name):
            needed |= _needed_of_cycle(algorithm, cycle, needed)
            done.update(member.name for member in cycle)
        if stage.name not in needed:
            continue
        counts = {axis.name: n for axis, n in zip(stage.axes, needed[stage.name], strict=True)}
        if stage.reduction:
            counts |= {span.name: _length(span) for span in stage.reduction.hull}
        for read in reads(*stage.expressions):
            if read.tensor in extents and read.tensor not in done:
                shape = needed.setdefault(read.tensor, [1] * len(read.args))
                for axis, subscript in enumerate(read.args):
                    values = math.prod(counts.get(name, 1) for name in subscript.free)
                    shape[axis] = max(shape[axis], min(values, extents[read.tensor][axis]))
    return needed


def _needed_of_cycle(
    algorithm: Algorithm, cycle: Sequence[Stage], needed: Mapping[str, list[int]]
) -> dict[str, list[int]]:
    """Estimates the shapes that the reference computes of a recurrence's stages, for what is needed of them.

    The cost depends on where the needed elements lie, so it takes the worst of three places.
    """
    regions = {x.name: {axis.name: range(_length(axis)) for axis in x.axes} for x in cycle}
    names = tuple(regions)
    recurrence, shapes = Cycle.of(names, algorithm), dict[str, list[int]]()
    if needed.keys().isdisjoint(names):
        return shapes
    for share in (0, 0.5, 1):  # at the start, in the middle and at the end of each axis
        boxes = {
            name: {
                axis: span[int(share * max(0, len(span) - n)) :][:n]
                for (axis, span), n in zip(regions[name].items(), needed[name], strict=True)
            }
            for name in names
            if name in needed
        }
        for name, box in recurrence.boxes(boxes, regions, {}).items():
            shapes[name] = [
                max(pair) for pair in zip(map(len, box.values()), shapes.get(name, [0] * len(box)), strict=True)
            ]
    return shapes


def _length(span: Range) -> int:
    return max(0, evaluate(span.hi - span.lo, {}))


class _OutOfTime(BaseException):
    """Interrupts the reference.

    It is no Exception, so that the code that it interrupts does not take it for an error of its own.
    """


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupts the block when the time is up. Only the main thread gets signals, so others have no limit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        if is_running:
            raise _OutOfTime

    is_running = True
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT)
    try:
        yield
    finally:
        is_running = False  # an alarm from here on must not keep the timer from being stopped
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
