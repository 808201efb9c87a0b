"""The `random` tuner."""

import random

from nautilus.tuners.protocol import Candidate, Outcome, Space

_PATIENCE = 200  # repeats in a row, after which the space counts as exhausted


class RandomSearch:
    """Random feasible candidates: the baseline for other tuners."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._rng = space, random.Random(seed)
        self._seen: set[Candidate] = set()

    def ask(self, count: int) -> list[Candidate]:
        found: list[Candidate] = []
        while len(found) < count and (candidate := unseen_sample(self._space, self._rng, self._seen)):
            self._seen.add(candidate)
            found.append(candidate)
        return found

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        self._seen.add(candidate)

    observe = tell


def unseen_sample(space: Space, rng: random.Random, seen: set[Candidate]) -> Candidate | None:
    """Draws a random candidate that has not been seen, or None if the space seems exhausted."""
    draws = (space.sample(rng) for _ in range(_PATIENCE))
    return next((candidate for candidate in draws if candidate not in seen), None)
