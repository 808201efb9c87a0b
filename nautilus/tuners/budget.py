"""How many trials and how much wall-clock time a search may take."""

import math
import time
from dataclasses import dataclass, field, replace
from numbers import Integral, Real

from nautilus.errors import ArgumentError


@dataclass(frozen=True)
class Budget:
    """Limits on a search's trials and seconds, with the time at which it started."""

    trials: float = math.inf
    seconds: float = math.inf
    start: float = field(default_factory=time.monotonic)

    @staticmethod
    def checked(trials: object, seconds: object) -> "Budget":
        """Makes a budget from a user's limits, each of which may be None. The time runs from now."""
        if trials is not None and not (isinstance(trials, Integral) and int(trials) > 0):
            raise ArgumentError(f"trials must be a positive integer, not {trials!r}")
        if seconds is not None and not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
            raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
        return Budget(math.inf if trials is None else int(trials), math.inf if seconds is None else float(seconds))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.seconds - self.elapsed)

    def spent(self, trials: int) -> float:
        """Returns the share of the budget that is gone: that of the trials or that of the time, whichever is larger."""
        return min(1.0, max(trials / self.trials, self.elapsed / self.seconds))

    def less(self, share: float, at_most: float) -> "Budget":
        """Returns a budget that ends earlier: by `share` of its time or by `at_most` seconds, whichever is less."""
        return replace(self, seconds=self.seconds - min(share * self.seconds, at_most))
