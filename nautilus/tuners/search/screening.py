"""Screens a sketch's candidates by their holes alone, which is far cheaper than asking the cost model.

It mutates the fastest known candidates, and ranks the mutations by a Gaussian process on the known times.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nautilus.tuners.cost.forest import Numbers
from nautilus.tuners.protocol import Candidate, Sketch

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
