"""A small space with a known optimum, and an evaluator for it, so that searches are tested with no compiler."""

import itertools
from functools import partial

from nautilus.tuners import Candidate, Outcome
from nautilus.tuners.budget import Budget
from nautilus.tuners.conformance import HOLES, PracticeSpace
from nautilus.tuners.cost.models import Boosted
from nautilus.tuners.search.loop import Evaluation, Search
from nautilus.tuners.search.modelled_space import ModelledSpace

__all__ = ["BEST", "HOLES", "ToyEvaluator", "ToySpace", "alone", "modelled", "searched"]


class ToySpace(PracticeSpace):
    """The estimate knows the tile but not the depth or the copy, and thinks as well of `slow` as of `fast`."""

    def everything(self):
        return [
            Candidate(sketch.name, tuple(zip([hole.name for hole in sketch.holes], values, strict=True)))
            for sketch in self.sketches
            for values in itertools.product(*(hole.choices for hole in sketch.holes))
        ]

    def truth(self, candidate):
        v = dict(candidate.values)
        hidden = (1 + 0.05 * (v.get("depth", 3) - 3) ** 2) * (1.1 if v.get("via") == "load" else 1)
        return self.estimate(candidate) * hidden * (2 if candidate.sketch == "slow" else 1)


BEST = ToySpace().candidate("fast", {"rows": 96, "columns": 128, "depth": 3, "via": "tma"})


class ToyEvaluator:
    """Answers one candidate at each call, and the latest first, as parallel compilation may."""

    width = 4

    def __init__(self, space):
        self.space, self.submitted, self.waiting = space, [], []

    def submit(self, candidate):
        self.submitted.append(candidate)
        self.waiting.append(candidate)

    def collect(self, timeout):
        if not timeout or not self.waiting:
            return []
        candidate = self.waiting.pop(len(self.submitted) % 2 - 1)
        return [Evaluation(candidate, Outcome(self.space.truth(candidate)))]


def modelled(space, model=Boosted):
    return ModelledSpace(space, "toy", model and partial(model, "no card", 0))


def searched(tuner, trials, *, space=None, seed=0, prune=True, model=None):
    space = space or ToySpace()
    evaluator = ToyEvaluator(space)
    search = Search(modelled(space, model), evaluator, Budget(trials), prune=prune)
    search.begin([space.default])
    search.run("toy", tuner, seed, lambda: None)
    search.notes += search._space.notes
    return search, evaluator


def alone(tuner, space, trials, seed=0):
    """What a tuner proposes with no help from the driver, until that many were feasible."""
    tuner, asked = tuner(modelled(space, None), seed), []
    while sum(not space.violations(c) for c in asked) < trials and (batch := tuner.ask(2)):
        assert len(batch) <= 2
        asked += batch
        for candidate in reversed(batch):
            infeasible = space.violations(candidate)
            tuner.tell(candidate, Outcome(None, "infeasible") if infeasible else Outcome(space.truth(candidate)))
    return asked
