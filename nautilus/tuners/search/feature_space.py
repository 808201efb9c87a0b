"""The space as a search sees it: with all the features of each candidate, which many processes work out at once."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from nautilus.errors import ScheduleError
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Chooser
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.attempts import excess_of
from nautilus.tuners.cost.features import features_of, hole_features
from nautilus.tuners.cost.work import Work
from nautilus.tuners.protocol import Candidate, Violation
from nautilus.tuners.space import SearchSpace, works_of

_POLL_SECONDS = 0.05  # between looks at the clock, while another process works


@dataclass(frozen=True)
class Analysis:
    """All that is known of a candidate before it is compiled."""

    schedule: Schedule | None = None
    features: Mapping[str, float] = field(default_factory=dict)
    violation: Violation | None = None


@dataclass(frozen=True)
class Analyzer:
    """Completes a candidate, and computes its features. It can be sent to another process."""

    problem: Problem
    partial: Schedule
    sizes: Mapping[str, int]

    def __call__(self, candidate: Candidate, counted: Mapping[Schedule, list[Work]] | None = None) -> Analysis:
        """Analyzes a candidate. `counted` has the work of any schedules that need not be lowered again."""
        problem, chooser = self.problem.at(self.sizes), Chooser(dict(candidate.values))
        typical = problem.values(self.sizes)
        try:
            schedule, plan = complete(problem, self.partial, candidate.sketch, chooser)
            works = (counted or {}).get(schedule) or works_of(problem, plan, typical)
        except ScheduleError as error:
            return Analysis(violation=Violation(error.message, excess_of(error)))
        return self.analysis_of(candidate.sketch, chooser, schedule, works)

    def analysis_of(self, sketch: str, chooser: Chooser, schedule: Schedule, works: list[Work]) -> Analysis:
        """Computes the features of a candidate that has been completed."""
        features = features_of(works, self.problem.target, self.problem.values(self.sizes))
        # The answers leave out the holes that these values make moot, so equal schedules get equal features.
        return Analysis(schedule, features | hole_features({"sketch": sketch, **chooser.answers}))


class FeatureSpace(SearchSpace):
    """A search space that keeps the analysis of each candidate.

    `delegate` has a candidate analyzed in another process. Its future gives None if that process was lost.
    """

    def __init__(
        self, analyzer: Analyzer, delegate: Callable[[Candidate], Future[Analysis | None]] | None = None
    ) -> None:
        super().__init__(analyzer.problem, analyzer.partial, analyzer.sizes)
        self._analyzer, self._delegate = analyzer, delegate
        self._analyses: dict[Candidate, Analysis] = {}

    def prepare(self, candidates: Iterable[Candidate], is_late: Callable[[], bool] = lambda: False) -> bool:
        """Analyzes candidates in parallel. Returns False if `is_late` became true before all were done.

        This process works from the other end of the list, so it gets on even while all the others start or compile.
        """
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._analyses]
        futures = {candidate: self._delegate(candidate) for candidate in new[:-1]} if self._delegate else {}
        try:
            for candidate in reversed(new):
                future = futures.get(candidate)
                while future and not future.cancel() and not future.done() and not is_late():
                    wait([future], timeout=_POLL_SECONDS)
                if is_late():
                    return False
                if future and not future.cancelled() and (analysis := future.result()):
                    self._analyses[candidate] = analysis
                self._analysis_of(candidate)
        finally:
            for future in futures.values():
                future.cancel()
        return True

    def _analysis_of(self, candidate: Candidate) -> Analysis:
        if candidate not in self._analyses:
            if (known := self._known(candidate)) and known.schedule:  # as a sketch's default is
                works = self._works[known.schedule]
                analysis = self._analyzer.analysis_of(candidate.sketch, known.chooser, known.schedule, works)
            else:
                analysis = self._analyzer(candidate, self._works)
            self._analyses[candidate] = analysis
        return self._analyses[candidate]

    def violations(self, candidate: Candidate) -> list[Violation]:
        violation = self._analysis_of(candidate).violation
        return [violation] if violation else []

    def features(self, candidate: Candidate) -> dict[str, float]:
        return dict(self._analysis_of(candidate).features)

    def estimate(self, candidate: Candidate) -> float:
        return self._analysis_of(candidate).features.get("seconds", math.inf)

    def schedule(self, candidate: Candidate) -> Schedule:
        return self._analysis_of(candidate).schedule or super().schedule(candidate)  # which raises the located error
