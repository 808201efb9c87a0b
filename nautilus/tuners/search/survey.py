"""The space as a search sees it: with all the features, and judged in many processes at once."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from nautilus.errors import ScheduleError
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Chooser
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.cost.features import hole_features, traits
from nautilus.tuners.protocol import Candidate, Violation
from nautilus.tuners.space import SearchSpace, excess_of, works_of


@dataclass(frozen=True)
class Judgement:
    """All that is known of a candidate before it is compiled."""

    schedule: Schedule | None = None
    features: Mapping[str, float] = field(default_factory=dict)
    violation: Violation | None = None


@dataclass(frozen=True)
class Judge:
    problem: Problem
    partial: Schedule
    sizes: Mapping[str, int]

    def __call__(self, candidate: Candidate) -> Judgement:
        problem, chooser = self.problem.at(self.sizes), Chooser(dict(candidate.values))
        typical = problem.values(self.sizes)
        try:
            schedule, plan = complete(problem, self.partial, candidate.sketch, chooser)
            features = traits(works_of(problem, plan, typical), problem.target, typical)
        except ScheduleError as error:
            return Judgement(violation=Violation(error.message, excess_of(error)))
        # The answers leave out the holes that these values make moot, so equal schedules get equal features.
        return Judgement(schedule, features | hole_features({"sketch": candidate.sketch, **chooser.answers}))


class Survey(SearchSpace):
    """`delegate` has a candidate judged in another process. Its future gives None if that process was lost."""

    def __init__(self, judge: Judge, delegate: Callable[[Candidate], Future[Judgement | None]] | None = None) -> None:
        super().__init__(judge.problem, judge.partial, judge.sizes)
        self._judge_here, self._delegate = judge, delegate
        self._judgements: dict[Candidate, Judgement] = {}

    def prepare(self, candidates: Iterable[Candidate], is_late: Callable[[], bool] = lambda: False) -> bool:
        """Judges these side by side. Says whether it got to the end before it was too late.

        This process works from the other end of the list, so it gets on even while all the others start or compile.
        """
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._judgements]
        futures = {candidate: self._delegate(candidate) for candidate in new[:-1]} if self._delegate else {}
        try:
            for candidate in reversed(new):
                future = futures.get(candidate)
                while future and not future.cancel() and not future.done() and not is_late():
                    wait([future], timeout=0.05)
                if is_late():
                    return False
                if future and not future.cancelled() and (judgement := future.result()):
                    self._judgements[candidate] = judgement
                self._judged(candidate)
        finally:
            for future in futures.values():
                future.cancel()
        return True

    def _judged(self, candidate: Candidate) -> Judgement:
        if candidate not in self._judgements:
            self._judgements[candidate] = self._judge_here(candidate)
        return self._judgements[candidate]

    def violations(self, candidate: Candidate) -> list[Violation]:
        violation = self._judged(candidate).violation
        return [violation] if violation else []

    def features(self, candidate: Candidate) -> dict[str, float]:
        return dict(self._judged(candidate).features)

    def estimate(self, candidate: Candidate) -> float:
        return self._judged(candidate).features.get("seconds", math.inf)

    def schedule(self, candidate: Candidate) -> Schedule:
        return self._judged(candidate).schedule or super().schedule(candidate)  # which raises the located error
