"""What a search gives back, while it runs and at its end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nautilus.lang.ir.builtins import count
from nautilus.tuners.protocol import Candidate, Failure, Outcome

SearchPhase = Literal["searching", "finals"]


@dataclass(frozen=True)
class Trial:
    """A candidate that the search tried, with what was expected of it and what came of it."""

    candidate: Candidate
    estimate: float  # seconds, by the roofline model
    outcome: Outcome
    elapsed: float  # seconds from the start of the search to this outcome
    predicted: float | None = None  # seconds, by the cost model, before it knew this outcome
    features: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)

    @property
    def seconds(self) -> float:
        """The outcome's time; inf for a failure, so that trials sort."""
        return math.inf if self.outcome.seconds is None else self.outcome.seconds


@dataclass(frozen=True)
class Progress:
    """How far a search has got, for a progress bar."""

    phase: SearchPhase
    fraction: float  # of the budget
    trials: int
    best: float | None  # seconds
    measured: bool


@dataclass(frozen=True)
class TuneResult:
    """The winner of a search, and how it was found."""

    seconds: float  # of the winner
    measured: bool  # False if every time is an estimate
    schedule: str  # the winner, as .nau text
    trials: int  # distinct candidates measured, or with no GPU, estimated
    spread: float | None = None  # the interquartile range of the winner's last timings, over their median
    failures: Mapping[Failure, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what a user should know: a check that was skipped, a wrong candidate, a failed plugin
    interrupted: bool = False  # by Ctrl-C
    history: tuple[Trial, ...] = field(default=(), repr=False)  # in order, with the infeasible and the pruned
    winner: Candidate | None = field(default=None, repr=False)
    card: str = ""  # the GPU that measured, or whose rates the estimates use
    report: Path | None = None  # the page, if one was written

    def __str__(self) -> str:
        kind = "measured" if self.measured else "estimated"
        spread = "" if self.spread is None else f", spread {self.spread:.1%}"
        return f"{format_seconds(self.seconds)} ({kind}{spread}), the best of {count(self.trials, 'trial')}"


def format_candidate(candidate: Candidate) -> str:
    return f"{candidate.sketch}({', '.join(f'{name}={value}' for name, value in candidate.values)})"


def format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.4g} us"
    return f"{seconds * 1e3:.4g} ms" if seconds < 1 else f"{seconds:.4g} s"
