"""A steady-state genetic algorithm. It uses only the public protocol."""

import math
import random

from nautilus.tuners import Candidate, Outcome, Space

_POPULATION = 12  # the fastest survive
_FOUNDERS = 4  # timed candidates, before any are bred
_BROOD = 6  # children for each that is proposed: the cost model picks among them
_TOURNAMENT = 3  # candidates that are drawn, of which the fastest becomes a parent
_MUTATIONS = 1.5  # holes of a child that change, on average
_IMMIGRANTS = 0.1  # the share of random children, which keeps other sketches alive
_PATIENCE = 200  # random draws, before the space counts as exhausted


class Evolution:
    """Breeds the fastest candidates by crossover and mutation, and measures the likeliest of each brood."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.rng = space, random.Random(seed)
        self.holes = {sketch.name: sketch.holes for sketch in space.sketches}
        self.seen: set[Candidate] = set()
        self.population: dict[Candidate, float] = {}

    def ask(self, count: int) -> list[Candidate]:
        broods = [[self.child() for _ in range(_BROOD)] for _ in range(count)]
        everyone = [child for brood in broods for child in brood]
        predicted = dict(zip(everyone, self.space.predict(everyone), strict=True))
        found = []
        for brood in broods:
            viable = [child for child in brood if child not in self.seen and predicted[child] < math.inf]
            if chosen := min(viable, key=predicted.__getitem__, default=None) or self.unseen_sample():
                self.seen.add(chosen)
                found.append(chosen)
        return found

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        self.seen.add(candidate)
        if outcome.seconds is not None:
            self.population[candidate] = outcome.seconds
            self.population = dict(sorted(self.population.items(), key=lambda item: item[1])[:_POPULATION])

    observe = tell

    def child(self) -> Candidate:
        """Breeds a candidate from two parents of one sketch, or makes a random one."""
        if len(self.population) < _FOUNDERS or self.rng.random() < _IMMIGRANTS:
            sketch = self.rng.choice(list(self.holes))
            return self.mutated(self.space.candidate(sketch, {}), rate=0.5)
        mother = self.parent(list(self.population))
        father = self.parent([other for other in self.population if other.sketch == mother.sketch])
        genes = (self.rng.choice(pair) for pair in zip(mother.values, father.values, strict=True))
        return self.mutated(Candidate(mother.sketch, tuple(genes)), rate=_MUTATIONS / max(len(mother.values), 1))

    def parent(self, among: list[Candidate]) -> Candidate:
        return min(self.rng.choices(among, k=_TOURNAMENT), key=self.population.__getitem__)

    def mutated(self, candidate: Candidate, rate: float) -> Candidate:
        """Changes each hole with the chance `rate`. Near choices are likelier than far ones."""
        values = dict(candidate.values)
        for hole in self.holes[candidate.sketch]:
            if len(hole.choices) > 1 and self.rng.random() < rate:
                own = hole.choices.index(values[hole.name])
                weights = [0 if at == own else 1 / (at - own) ** 2 for at in range(len(hole.choices))]
                (values[hole.name],) = self.rng.choices(hole.choices, weights)
        return self.space.candidate(candidate.sketch, values)

    def unseen_sample(self) -> Candidate | None:
        draws = (self.space.sample(self.rng) for _ in range(_PATIENCE))
        return next((candidate for candidate in draws if candidate not in self.seen), None)
