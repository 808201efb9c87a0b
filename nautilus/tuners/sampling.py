"""Compares as much of a sample with the reference as a limit on time allows.

One element may take the reference a microsecond or an hour, for it may depend on one term or on all the work. Sizes do
not say which: scans, scatters and ragged rows take far less than their formulas. So the reference is timed.
"""

import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from nautilus.lang.algorithm import Algorithm
from nautilus.lang.compare import Comparison, compare
from nautilus.runtime.launch import Number
from nautilus.tuners.data import Array

_FEWEST = 8  # points: a tolerance follows the size of the sample's values, which fewer would not show
_GROWTH = 32  # the most by which a sample grows in one step, for a step that runs out of time is lost
_SAFE_SHARE = 0.8  # of the time that is left, which a step is planned to take
_REPEAT = 0.1  # seconds between alarms, since Python drops an exception that is raised in a finalizer


@dataclass(frozen=True)
class Oracle:
    """The reference, on one call's inputs. It may take `seconds` for each question."""

    algorithm: Algorithm
    inputs: Mapping[str, Array]
    scalars: Mapping[str, Number]
    math: str
    seconds: float

    def compare(self, output: str, points: Array, values: Array) -> Comparison | None:
        """At as many of the points as there is time for. None if there is no time even for a few.

        Points from the start and from the middle go first, so a sample may begin with those of special interest.
        """
        order = np.argsort(np.arange(len(points)) % -(-len(points) // 2), kind="stable")
        deadline, count, found = time.monotonic() + self.seconds, min(_FEWEST, len(points)), None
        with suppress(_OutOfTime), _time_limit(self.seconds):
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


class _OutOfTime(BaseException):
    """Not an Exception, so that the code that it interrupts does not take it for an error of its own."""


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
