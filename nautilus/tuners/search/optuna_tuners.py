"""The `tpe` and `cmaes` tuners, which keep one Optuna study for each sketch."""

import math
import random
from abc import ABC, abstractmethod

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler, CmaEsSampler, TPESampler
from optuna.trial import Trial, TrialState

from nautilus.tuners.cost.models import TICK
from nautilus.tuners.protocol import Candidate, Outcome, Sketch, Space
from nautilus.tuners.search.random_search import unseen_sample

# A score is a logarithm of seconds, plus one of these. Optuna learns nothing from a failed trial, so a failure is a
# completed one with a penalty. Both samplers use only ranks, so that grading the penalty acts as a constraint.
_PRUNED, _FAILED = 100.0, 200.0
_STARTUP_TRIALS = 6  # random ones, before TPE fits its estimator
_HALVING_FAILURES = 8  # so many failures halve the share of a sketch that has no time yet
_WALK = 4  # random steps from a repeat, in search of a new candidate
_LEAST_SHARE = 0.03  # of the draws, relative to the best sketch's


class _Study:
    """The study of one sketch.

    Holes are positions among their ordered choices, since CMA-ES would draw categories at random.
    """

    def __init__(self, sketch: Sketch, sampler: BaseSampler) -> None:
        self.sketch = sketch
        self.axes: dict[str, BaseDistribution] = {
            hole.name: IntDistribution(0, len(hole.choices) - 1) for hole in sketch.holes
        }
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each new study
        try:
            self.optuna = optuna.create_study(sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)
        self.best = math.inf
        self.timed = self.failed = 0

    def share(self, best: float) -> float:
        """Returns this sketch's weight in the draws.

        It falls as the evidence grows that the sketch is behind: a gradual form of successive halving.
        """
        share = (best / self.best) ** (self.timed / 2) if self.timed else 0.5 ** (self.failed / _HALVING_FAILURES)
        return max(float(share), _LEAST_SHARE)


class _OptunaTuner(ABC):
    _learns_from_repeats: bool

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._rng = space, random.Random(seed)
        self._studies = {s.name: _Study(s, self._sampler(self._rng.randrange(2**31))) for s in space.sketches}
        self._seen: set[Candidate] = set()
        self._scores: dict[Candidate, float] = {}
        self._trials: dict[Candidate, Trial] = {}  # those that wait for an outcome

    @abstractmethod
    def _sampler(self, seed: int) -> BaseSampler: ...

    def ask(self, count: int) -> list[Candidate]:
        found: list[Candidate] = []
        while len(found) < count and (candidate := self._draw()):
            self._seen.add(candidate)
            found.append(candidate)
        return found

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        if candidate in self._scores:
            return
        self._seen.add(candidate)
        study = self._studies[candidate.sketch]
        self._scores[candidate] = score = self._score(candidate, outcome)
        if outcome.seconds is None:
            study.failed += 1
        else:
            study.best, study.timed = min(study.best, outcome.seconds + TICK), study.timed + 1
        if trial := self._trials.pop(candidate, None):
            study.optuna.tell(trial, score)
        else:
            positions = _positions(study.sketch, candidate)
            study.optuna.add_trial(optuna.create_trial(params=positions, distributions=study.axes, value=score))

    observe = tell

    def _draw(self) -> Candidate | None:
        """Picks a sketch by its share, and asks its study for a candidate that has not been seen."""
        studies = list(self._studies.values())
        best = min(study.best for study in studies)
        (study,) = self._rng.choices(studies, [study.share(best) for study in studies])
        trial = study.optuna.ask(study.axes)
        values = {hole.name: hole.choices[trial.params[hole.name]] for hole in study.sketch.holes}
        candidate = self._space.candidate(study.sketch.name, values)
        if candidate not in self._seen:
            self._trials[candidate] = trial
            return candidate
        # Both samplers repeat themselves as they converge. A repeat says where to look: try a new point near it.
        if self._learns_from_repeats and candidate in self._scores:
            study.optuna.tell(trial, self._scores[candidate])
        else:
            study.optuna.tell(trial, state=TrialState.FAIL)
        return self._unseen_near(candidate) or unseen_sample(self._space, self._rng, self._seen)

    def _unseen_near(self, candidate: Candidate) -> Candidate | None:
        for _ in range(_WALK):
            near = list(self._space.neighbours(candidate))
            if unseen := [other for other in near if other not in self._seen]:
                return self._rng.choice(unseen)
            candidate = self._rng.choice(near or [candidate])
        return None

    def _score(self, candidate: Candidate, outcome: Outcome) -> float:
        if outcome.seconds is not None:
            return math.log(outcome.seconds + TICK)
        if outcome.failure == "pruned":
            return _PRUNED + math.log(self._space.estimate(candidate) + TICK)
        return _FAILED + sum(violation.excess for violation in self._space.violations(candidate))


class Tpe(_OptunaTuner):
    """Optuna's tree-structured Parzen estimator, which favours values seen in the fastest candidates."""

    _learns_from_repeats = False  # a repeat would count twice, and so be drawn yet more often

    def _sampler(self, seed: int) -> BaseSampler:
        # The liar keeps a draw away from the candidates that are still being compiled.
        return TPESampler(seed=seed, n_startup_trials=_STARTUP_TRIALS, multivariate=True, constant_liar=True)


class CmaEs(_OptunaTuner):
    """Optuna's CMA-ES, which moves and reshapes a Gaussian over the holes."""

    _learns_from_repeats = True  # a generation ends only when all of its draws have scores

    def _sampler(self, seed: int) -> BaseSampler:
        return CmaEsSampler(seed=seed, warn_independent_sampling=False)


def _positions(sketch: Sketch, candidate: Candidate) -> dict[str, int]:
    values = dict(candidate.values)
    return {hole.name: hole.choices.index(values[hole.name]) for hole in sketch.holes}
