"""The `guided` tuner: the cost model ranks many candidates, and only the best few are measured.

Computing a candidate's features takes tens of milliseconds. So candidates are screened first, by their holes alone: in
the same time, a regression on those already ranked guesses the cost model's answer for thousands of others.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

import numpy as np

from nautilus.tuners.cost.features import HOLE
from nautilus.tuners.cost.models import TICK
from nautilus.tuners.protocol import Candidate, Outcome, Space
from nautilus.tuners.search.screening import Lattice, screened

_RANKED = 6  # candidates that are ranked for each one that is proposed
_AROUND = 32  # neighbours that are ranked at once: a long pipeline has hundreds, and each takes long
_STRUCTURAL = 3  # a candidate's structure is its sketch, and the values of so many of the holes that matter most
_COARSE = 10  # the first so many proposals each try another structure
_COARSE_WITHIN = math.log(1.35)  # if one is predicted to be within this ratio of the best
_NOVELTY, _FAR = 0.02, 3.0  # the bonus for each unit of distance from all that were tried, and where it stops growing
_UNTRIED_BONUS = 0.1  # the bonus of a sketch that has not been tried; each trial halves it
_GAIN = 0.995  # a time counts as a gain below this share of the last one that did
_PATIENCE = 48  # the search ends after so many outcomes without a gain, or as many as came before it if that is more
_FOCUS, _LEAST_SHARE = 8, 0.02  # a sketch's share of the ranking is (best time / its best) ** _FOCUS + _LEAST_SHARE
_LONGEST_LOG = 100  # stands for the logarithm of an infinite time
_SCREENED = 20  # draws that are looked at for each new candidate that is wanted


class Guided:
    """Measures the candidates that the cost model ranks best: first different structures, and then their sizes."""

    steers = True

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._rng = space, np.random.default_rng(seed)
        self._lattices = {sketch.name: Lattice(sketch) for sketch in space.sketches}
        self._predicted: dict[Candidate, float] = {}  # the log of the time of each candidate that has been ranked
        self._identities: dict[Candidate, Hashable] = {}
        self._tried: dict[Candidate, Outcome | None] = {}
        self._structural: dict[str, list[int]] = {}
        self._asked = self._told = self._last_gain = 0
        self._to_beat = math.inf

    def ask(self, count: int) -> list[Candidate]:
        if self._told - self._last_gain >= max(_PATIENCE, self._last_gain):
            return []
        if not self._structural:
            self._find_structural_holes()
        self._widen(_RANKED * count, self._around(min(self._predicted, key=self._log_time)))
        found: list[Candidate] = []
        while len(found) < count:
            if candidate := self._pick():
                self._tried[candidate] = None
                self._asked += 1
                found.append(candidate)
            elif not self._widen(_AROUND):
                break
        return found

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        self._tried[candidate] = outcome
        self._told += 1
        if outcome.seconds is not None and outcome.seconds < self._to_beat:
            self._to_beat, self._last_gain = _GAIN * outcome.seconds, self._told

    observe = tell

    def _log_time(self, candidate: Candidate) -> float:
        """Returns the logarithm of a candidate's time: measured if it has been, and else predicted."""
        if outcome := self._tried.get(candidate):
            return math.inf if outcome.seconds is None else math.log(outcome.seconds + TICK)
        return self._predicted[candidate]

    def _around(self, candidate: Candidate) -> list[Candidate]:
        """Returns a candidate's neighbours, or a random part of them if they are many."""
        others = self._space.neighbours(candidate)
        return [others[at] for at in sorted(self._rng.permutation(len(others))[:_AROUND])]

    def _rank(self, new: Iterable[Candidate]) -> None:
        """Predicts the times of the new candidates, and of the earlier ones again, since the model may have learnt."""
        everyone = list(dict.fromkeys([*self._predicted, *self._tried, *new]))
        times = self._space.predict(everyone)
        self._predicted = {candidate: math.log(time + TICK) for candidate, time in zip(everyone, times, strict=True)}

    def _find_structural_holes(self) -> None:
        """Finds, for each sketch, the holes along which one step changes the prediction most."""
        starts = [self._space.candidate(name, {}) for name in self._lattices]
        around = {start: self._around(start) for start in starts}
        self._rank([self._space.default, *starts, *(other for others in around.values() for other in others)])
        for start, others in around.items():
            effects = np.zeros(len(start.values))
            for other in others:
                if other.sketch == start.sketch and max(self._predicted[other], self._predicted[start]) < math.inf:
                    moved = np.array([a != b for a, b in zip(start.values, other.values, strict=True)])
                    change = abs(self._predicted[other] - self._predicted[start])
                    effects = np.maximum(effects, np.where(moved, change / max(int(np.count_nonzero(moved)), 1), 0))
            self._structural[start.sketch] = np.argsort(-effects, kind="stable")[:_STRUCTURAL].tolist()

    def _widen(self, count: int, also: Sequence[Candidate] = ()) -> bool:
        """Ranks about `count` more candidates, mostly of the sketches that look best. Returns whether any were new."""
        before, new = len(self._predicted), dict.fromkeys(also)
        known: dict[str, dict[Candidate, float]] = {name: {} for name in self._lattices}
        for candidate in self._predicted:
            known.get(candidate.sketch, {})[candidate] = self._log_time(candidate)
        bests = np.minimum([min(own.values(), default=math.inf) for own in known.values()], _LONGEST_LOG)
        shares = np.exp(-_FOCUS * (bests - bests.min())) + _LEAST_SHARE
        for (name, own), share in zip(known.items(), shares / shares.sum(), strict=True):
            if wanted := int(count * share + self._rng.random()) or (0 if also else 1):
                draws = islice(screened(self._lattices[name], own, self._rng), _SCREENED * wanted)
                unranked = (c for values in draws if (c := self._space.candidate(name, values)) not in self._predicted)
                new |= dict.fromkeys(islice(unranked, wanted))
        self._rank(new)
        return len(self._predicted) > before

    def _identity(self, candidate: Candidate) -> Hashable:
        """Returns a key that is equal for candidates that differ only in holes that their other values make moot.

        Such candidates have the same features.
        """
        if candidate not in self._identities:
            features = self._space.features(candidate)
            has_holes = any(name.startswith(HOLE) for name in features)
            self._identities[candidate] = frozenset(features.items()) if has_holes else candidate
        return self._identities[candidate]

    def _structure(self, candidate: Candidate) -> Hashable:
        return candidate.sketch, *(candidate.values[at] for at in self._structural.get(candidate.sketch, ()))

    def _pick(self) -> Candidate | None:
        """Picks the untried candidate with the best prediction, after a bonus for being unlike those tried."""
        done = {self._identity(candidate) for candidate in self._tried}
        untried = [c for c, log in self._predicted.items() if log < math.inf and self._identity(c) not in done]
        trials, scores = Counter(candidate.sketch for candidate in self._tried), dict[Candidate, float]()
        for name, lattice in self._lattices.items():
            own, tried = ([c for c in group if c.sketch == name] for group in (untried, self._tried))
            apart = lattice.distances(lattice.places(own), lattice.places(tried)).min(axis=1, initial=_FAR)
            bonuses = _NOVELTY * apart + _UNTRIED_BONUS * 0.5 ** trials[name]
            scores |= {c: self._predicted[c] - bonus for c, bonus in zip(own, bonuses, strict=True)}
        is_turn_to_explore = self._asked % 2 and self._asked > 2  # every other proposal, after the first few
        if is_turn_to_explore:  # an untried sketch may gain by what no feature shows, such as skewed data
            scores = {candidate: x for candidate, x in scores.items() if not trials[candidate.sketch]} or scores
        if self._asked < _COARSE and scores:
            structures, limit = {self._structure(c) for c in self._tried}, min(scores.values()) + _COARSE_WITHIN
            scores = {c: x for c, x in scores.items() if x < limit and self._structure(c) not in structures} or scores
        return min(scores, key=scores.__getitem__, default=None)
