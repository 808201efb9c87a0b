"""A made-up space that needs no compiler, for checking tuners. Its numbers say nothing of any GPU."""

import math
import random
from collections.abc import Mapping, Sequence

from nautilus.tuners.cost.features import hole_features
from nautilus.tuners.space import Candidate, Hole, Sketch, Violation

_SIDES = (16, 32, 48, 64, 96, 128, 192, 256)
_SHARED = 800
HOLES = (Hole("rows", _SIDES), Hole("columns", _SIDES), Hole("depth", (1, 2, 3, 4, 5, 6)), Hole("via", ("load", "tma")))


class PracticeSpace:
    """Large tiles that are also deep are infeasible, and a tile of 96 by 128 has the best estimate."""

    def __init__(self, sketches: Sequence[Sketch] = (Sketch("fast", HOLES), Sketch("slow", HOLES))) -> None:
        self.sketches = tuple(sketches)
        self._holes = {sketch.name: sketch.holes for sketch in sketches}
        self.default = self.candidate(self.sketches[0].name, {})

    def candidate(self, sketch: str, values: Mapping[str, int | str]) -> Candidate:
        holes = self._holes[sketch]
        pairs = ((h.name, values[h.name] if values.get(h.name) in h.choices else h.choices[0]) for h in holes)
        return Candidate(sketch, tuple(pairs))

    def sample(self, rng: random.Random) -> Candidate:
        for _ in range(1000):
            sketch = rng.choice(self.sketches)
            candidate = self.candidate(sketch.name, {hole.name: rng.choice(hole.choices) for hole in sketch.holes})
            if not self.violations(candidate):
                return candidate
        return self.default

    def violations(self, candidate: Candidate) -> list[Violation]:
        values = {name: value for name, value in candidate.values if isinstance(value, int)}
        needed = (values.get("rows", 0) + values.get("columns", 0)) * values.get("depth", 1)
        return [Violation(f"{needed} of shared memory", needed / _SHARED - 1)] if needed > _SHARED else []

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        values = dict(candidate.values)
        return [
            self.candidate(candidate.sketch, {**values, hole.name: hole.choices[place]})
            for hole in self._holes[candidate.sketch]
            for place in (hole.choices.index(values[hole.name]) + step for step in (-1, 1))
            if 0 <= place < len(hole.choices)
        ]

    def features(self, candidate: Candidate) -> dict[str, float]:
        if self.violations(candidate):
            return {}
        return {"seconds": self.estimate(candidate), **hole_features(dict(candidate.values, sketch=candidate.sketch))}

    def estimate(self, candidate: Candidate) -> float:
        if self.violations(candidate):
            return math.inf
        values = {name: value for name, value in candidate.values if isinstance(value, int)}
        rows, columns = values.get("rows", 96) / 96, values.get("columns", 128) / 128
        return 1e-4 * (1 + 0.3 * (math.log2(rows) ** 2 + math.log2(columns) ** 2))
