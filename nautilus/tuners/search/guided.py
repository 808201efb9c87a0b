"""The `guided` tuner: the cost model ranks many candidates, and only the best few are measured.

Computing a candidate's features takes tens of milliseconds. So candidates are screened first, by their holes alone: in
the same time, a regression on those already ranked guesses the cost model's answer for thousands of others.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from nautilus.tuners.cost.features import HOLE
from nautilus.tuners.cost.forest import Numbers
from nautilus.tuners.cost.models import TICK
from nautilus.tuners.protocol import Candidate, Outcome, Sketch, Space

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

# Screening.
Places = NDArray[np.int64]  # a row for each candidate: where each of its values stands among its hole's choices

_DRAWS = 2000  # candidates that are screened at once
_PARENTS = 12  # the fastest, from which they are drawn
_UNIFORM = 0.15  # of the draws; the others are mutations
_KNOWN = 300  # candidates in the regression, at most
_WORST = math.log(2)  # slower candidates, and infeasible ones, all count as this much slower than the best
_LENGTH_SCALE = 4.0  # the distance over which the regression forgets
_EXPLORATION, _JITTER = 0.25, 0.25  # the bonus for uncertainty, in standard deviations: its mean and its own deviation
_MOST_CHANGED = 4  # a mutation changes from one to so many holes, on average
_MUTATION_ODDS = (0.5, 0.3, 0.2)  # that a hole which changes takes a step, jumps anywhere, or follows another parent
_NOISE = 0.02  # the variance that the regression allows each known time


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


class Lattice:
    """Measures distances between a sketch's candidates.

    Along one hole, another word is at a distance of 1, and a number n steps away at (n + 1) / 2.
    """

    def __init__(self, sketch: Sketch) -> None:
        self.sketch = sketch
        self._counts = np.array([len(hole.choices) for hole in sketch.holes], np.int64)
        self._places = [{choice: at for at, choice in enumerate(hole.choices)} for hole in sketch.holes]

    def places(self, candidates: Sequence[Candidate]) -> Places:
        """Encodes each candidate as a row of the positions of its values among their holes' choices."""
        rows = [[own[value] for own, (_, value) in zip(self._places, c.values, strict=True)] for c in candidates]
        return np.array(rows, np.int64).reshape(len(candidates), len(self._counts))

    def values(self, row: Places) -> dict[str, int | str]:
        """Decodes one such row."""
        return {hole.name: hole.choices[at] for hole, at in zip(self.sketch.holes, row, strict=True)}

    def distances(self, ours: Places, theirs: Places) -> Numbers:
        a, b = self._bits(ours), self._bits(theirs)
        return np.asarray(a.sum(1)[:, None] + b.sum(1) - 2 * a @ b.T, np.float64) / 4

    def _bits(self, places: Places) -> NDArray[np.float32]:
        """Encodes candidates as bits, four of which differ for a distance of 1, so that distances are a matmul."""
        columns = [np.zeros((len(places), 0), bool)]
        for hole, place in zip(self.sketch.holes, places.T[:, :, None], strict=True):
            steps = np.arange(len(hole.choices))
            further = place == steps if isinstance(hole.choices[0], str) else np.tile(place > steps, 2)
            columns += [place == steps, further]
        return np.hstack(columns).astype(np.float32)

    def mutations(self, parents: Places, count: int, rng: np.random.Generator) -> Places:
        """Draws variations of the parents, more of them from the earlier ones.

        A hole that changes takes a step, jumps anywhere, or follows another parent.
        """
        shape = count, len(self._counts)
        first, second = (parents[(len(parents) * rng.random(count) ** 2).astype(np.int64)] for _ in range(2))
        anywhere = rng.integers(0, self._counts, shape)
        stepped = np.clip(first + rng.choice((-1, 1), shape), 0, self._counts - 1)
        is_uniform = rng.random((count, 1)) < _UNIFORM
        rate = np.where(is_uniform, 1, rng.uniform(1, _MOST_CHANGED, (count, 1)) / max(shape[1], 1))
        changed = np.choose(rng.choice(3, shape, p=_MUTATION_ODDS), (stepped, anywhere, second))
        return np.where(rng.random(shape) < rate, np.where(rate == 1, anywhere, changed), first)


def screened(
    lattice: Lattice, known: Mapping[Candidate, float], rng: np.random.Generator
) -> Iterator[dict[str, int | str]]:
    """Yields the values of candidates that are not known, the most promising first.

    `known` holds logarithms of times.
    """
    ranked = sorted(known, key=known.__getitem__)
    if not lattice.sketch.holes or not ranked:
        return
    everyone = lattice.places(ranked)
    taken = {row.tobytes() for row in everyone}
    drawn = {row.tobytes(): row for row in lattice.mutations(everyone[:_PARENTS], _DRAWS, rng)}
    draws = np.array([row for key, row in drawn.items() if key not in taken], np.int64).reshape(-1, everyone.shape[1])
    rest = rng.permutation(np.arange(_KNOWN // 2, max(len(ranked), _KNOWN // 2)))[: _KNOWN // 2]
    kept = np.concatenate([np.arange(min(len(ranked), _KNOWN // 2)), rest])
    least = known[ranked[0]] if known[ranked[0]] < math.inf else 0
    places, scores = everyone[kept], np.minimum([known[ranked[at]] - least for at in kept], _WORST)
    # A Gaussian process. Its uncertainty is taken from the nearest known point alone, which costs far less.
    near = np.exp(-lattice.distances(draws, places) / _LENGTH_SCALE)
    among = np.exp(-lattice.distances(places, places) / _LENGTH_SCALE) + _NOISE * np.eye(len(places))
    guesses = near @ np.linalg.solve(among, scores - scores.mean())
    uncertainties = np.sqrt(1 - near.max(axis=1, initial=0) ** 2) * scores.std()
    for row in draws[np.argsort(guesses - uncertainties * (_EXPLORATION + rng.normal(0, _JITTER, len(draws))))]:
        yield lattice.values(row)
