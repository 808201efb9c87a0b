"""Searching a measured space again, with no GPU: the real search loop, with recorded times for measurements."""

import math
import random
from collections import deque
from collections.abc import Callable, Mapping

import numpy as np

from measured_spaces.files import Recording
from nautilus.tuners.budget import Budget
from nautilus.tuners.protocol import Candidate, CostModel, Tuner, Violation
from nautilus.tuners.search.loop import Evaluation, Search
from nautilus.tuners.search.modelled_space import ModelledSpace
from nautilus.tuners.search.screening import Lattice

_NEIGHBOURS = 12  # about as many feasible ones as a real candidate has


class RecordedSpace:
    """Only what was measured exists here, so values that were not lead to the nearest candidate that was.

    `sample` draws from the part that was drawn at random, so a random search fares as it would in the whole space.
    """

    def __init__(self, recording: Recording) -> None:
        self._entries = {entry.candidate: entry for entry in recording.entries}
        self._random = [entry.candidate for entry in recording.entries if entry.origin in ("random", "default")]
        self._members = {s.name: [c for c in self._entries if c.sketch == s.name] for s in recording.sketches}
        self.sketches = tuple(sketch for sketch in recording.sketches if self._members[sketch.name])
        self._lattices = {sketch.name: Lattice(sketch) for sketch in self.sketches}
        self._places = {name: lattice.places(self._members[name]) for name, lattice in self._lattices.items()}
        self._starts = {name: min(self._members[name], key=self.estimate) for name in self._lattices}
        self.default = recording.default if recording.default in self._entries else next(iter(self._entries))
        self._starts[self.default.sketch] = self.default
        self._orders: dict[Candidate, list[Candidate]] = {}

    def _nearest(self, candidate: Candidate) -> list[Candidate]:
        if candidate not in self._orders:
            name, lattice = candidate.sketch, self._lattices[candidate.sketch]
            steps = np.abs(self._places[name] - lattice.places([candidate]))
            order = np.argsort((steps + (steps > 0)).sum(axis=1), kind="stable")[: _NEIGHBOURS + 1]
            self._orders[candidate] = [self._members[name][at] for at in order]
        return self._orders[candidate]

    def candidate(self, sketch: str, values: Mapping[str, int | str]) -> Candidate:
        pairs = zip(self._lattices[sketch].sketch.holes, self._starts[sketch].values, strict=True)
        chosen = ((name, values[name] if values.get(name) in hole.choices else own) for hole, (name, own) in pairs)
        return self._nearest(Candidate(sketch, tuple(chosen)))[0]

    def sample(self, rng: random.Random) -> Candidate:
        return rng.choice(self._random or [self.default])

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        return self._nearest(candidate)[1:]

    def violations(self, candidate: Candidate) -> list[Violation]:
        return []

    def features(self, candidate: Candidate) -> dict[str, float]:
        return dict(self._entries[candidate].features)

    def estimate(self, candidate: Candidate) -> float:
        return self._entries[candidate].features["seconds"]


class _Playback:
    """An Evaluator. As on a GPU, several candidates are under way at once, and the tuner hears of one at a time."""

    width = 8

    def __init__(self, recording: Recording) -> None:
        self._outcomes = {entry.candidate: entry.outcome for entry in recording.entries}
        self._waiting = deque[Candidate]()

    def submit(self, candidate: Candidate) -> None:
        self._waiting.append(candidate)

    def collect(self, timeout: float) -> list[Evaluation]:
        if not (timeout and self._waiting):
            return []
        candidate = self._waiting.popleft()
        return [Evaluation(candidate, self._outcomes[candidate])]


def replay(
    recording: Recording, tuner: type[Tuner], make_model: Callable[[], CostModel] | None, trials: int, seed: int
) -> float:
    """How much slower than the recording's best the winner of such a search is: 0.03 for 3%.

    The search picks its winner by single timings, and is judged by the best knowledge of that candidate's time.
    """
    space = ModelledSpace(RecordedSpace(recording), "replayed", make_model)
    search = Search(space, _Playback(recording), Budget(trials), prune=True)
    search.begin([space.default])
    search.run(tuner.__name__, tuner, seed, lambda: None)
    if notes := [*search.notes, *space.notes]:
        raise RuntimeError(notes[0])  # the figure would be of something else
    return distance(recording, search.ranking[0].candidate) if search.ranking else math.inf


def distance(recording: Recording, candidate: Candidate) -> float:
    return recording.times.get(candidate, math.inf) / min(recording.times.values()) - 1
