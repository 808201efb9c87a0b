"""Compares as much of a sample with the reference as a limit on time allows.

One element may take the reference a microsecond or an hour, for it may depend on one term or on all the work. Sizes do
not say which: scans, scatters and ragged rows take far less than their formulas. So the reference is timed.
"""

import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.compare import Comparison, compare
from nautilus.lang.ir.algorithm import Algorithm, Range
from nautilus.lang.ir.expr import reads
from nautilus.runtime.launch import ScalarValue
from nautilus.tuners.measure.inputs import Array

_FEWEST = 8  # points: a tolerance follows the size of the sample's values, which fewer would not show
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
        """Compares values with the reference, at as many of their points as there is time for. Returns None if there is
        no time or memory even for a few.

        Points from the start and from the middle go first, so a sample may begin with those of special interest.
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


def _elements_for_a_point(algorithm: Algorithm, output: str) -> int:
    """Estimates how many elements of the stages one element of the output depends on."""
    extents = {stage.name: [_length(axis) for axis in stage.axes] for stage in algorithm.stages}
    needed = {output: [1] * len(extents[output])}  # for each stage, how many values of each axis
    for stage in reversed(algorithm.stages):
        if stage.name not in needed:
            continue
        counts = {axis.name: n for axis, n in zip(stage.axes, needed[stage.name], strict=True)}
        if stage.reduction:
            counts |= {span.name: _length(span) for span in stage.reduction.hull}
        for read in reads(*stage.expressions):
            if read.tensor in extents:
                shape = needed.setdefault(read.tensor, [1] * len(read.args))
                for axis, subscript in enumerate(read.args):
                    values = math.prod(counts.get(name, 1) for name in subscript.free)
                    shape[axis] = max(shape[axis], min(values, extents[read.tensor][axis]))
    return sum(map(math.prod, needed.values()))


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
