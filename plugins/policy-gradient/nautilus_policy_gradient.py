"""A reinforcement-learning tuner. It uses only the public protocol.

An episode picks a sketch, and then a value for each of its holes. Its reward is the candidate's speed. The policy is a
softmax for each of those decisions, and learns by REINFORCE with a baseline. Measurements are scarce, so as in Dyna it
also learns, more gently, from episodes that the cost model scores.
"""

import math
import random
import statistics
from collections.abc import Sequence

from nautilus.tuners import Candidate, Outcome, Space

_MEASURED_RATE, _IMAGINED_RATE = 0.5, 0.12
_IMAGINED = 6  # episodes for each candidate that is proposed
_HEAD_START = 1.0  # of the logit of each default
_EXPLORATION = 0.08  # the share of decisions that are uniform, so that no choice dies out
_SPILL = 0.3  # of an update goes to the choices on either side, for neighbours are alike
_MEMORY = 24  # rewards in the baseline
_LEAST_DEVIATION = 0.02  # of the rewards, so that noise among equal ones is not taken for an advantage
_PATIENCE = 200  # random draws, before the space counts as exhausted


class Decision:
    """A softmax policy over the choices of one hole, or over the sketches."""

    def __init__(self, choices: Sequence[int | str], default: int | str) -> None:
        self.choices = list(choices)
        self.logits = [_HEAD_START if choice == default else 0.0 for choice in choices]

    def chances(self) -> list[float]:
        top = max(self.logits)
        weights = [math.exp(logit - top) for logit in self.logits]
        return [weight / sum(weights) for weight in weights]

    def draw(self, rng: random.Random) -> int | str:
        return rng.choices(self.choices, None if rng.random() < _EXPLORATION else self.chances())[0]

    def reinforce(self, choice: int | str, step: float) -> None:
        """Takes a step along the gradient of the logarithm of that choice's chance."""
        is_ordered = isinstance(choice, int) and len(self.choices) > 2
        own, spill = self.choices.index(choice), _SPILL if is_ordered else 0.0
        credit = [{0: 1, 1: spill}.get(abs(at - own), 0) for at in range(len(self.choices))]
        for at, chance in enumerate(self.chances()):
            self.logits[at] += step * (credit[at] / sum(credit) - chance)


class PolicyGradient:
    """Learns a policy over sketches and holes by REINFORCE, from measurements and from the cost model."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.rng = space, random.Random(seed)
        self.sketch = Decision([sketch.name for sketch in space.sketches], space.default.sketch)
        self.holes: dict[str, dict[str, Decision]] = {}
        for sketch in space.sketches:
            defaults = dict(space.candidate(sketch.name, {}).values)
            self.holes[sketch.name] = {hole.name: Decision(hole.choices, defaults[hole.name]) for hole in sketch.holes}
        self.seen: set[Candidate] = set()
        self.times: list[float] = []

    def ask(self, count: int) -> list[Candidate]:
        episodes = [self.episode() for _ in range(_IMAGINED * count)]
        times = self.space.predict(episodes)
        for candidate, advantage in zip(episodes, _advantages(times), strict=True):
            self.learn(candidate, _IMAGINED_RATE * advantage)
        ranked = sorted(zip(episodes, times, strict=True), key=lambda pair: pair[1])
        found = list(dict.fromkeys(c for c, time in ranked if time < math.inf and c not in self.seen))[:count]
        self.seen.update(found)
        if found:
            return found
        for _ in range(_PATIENCE):  # the policy only repeats itself
            if (candidate := self.space.sample(self.rng)) not in self.seen:
                self.seen.add(candidate)
                return [candidate]
        return []

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        self.seen.add(candidate)
        self.times = [*self.times[1 - _MEMORY :], math.inf if outcome.seconds is None else outcome.seconds]
        self.learn(candidate, _MEASURED_RATE * _advantages(self.times)[-1])

    observe = tell

    def episode(self) -> Candidate:
        sketch = str(self.sketch.draw(self.rng))
        return self.space.candidate(sketch, {name: hole.draw(self.rng) for name, hole in self.holes[sketch].items()})

    def learn(self, candidate: Candidate, step: float) -> None:
        self.sketch.reinforce(candidate.sketch, step)
        for name, value in candidate.values:
            self.holes[candidate.sketch][name].reinforce(value, step)


def _advantages(times: Sequence[float]) -> list[float]:
    """Returns each reward less the mean, in standard deviations.

    A reward is the speed as a share of the best, squared; 0 for a failure.
    """
    best = min(times, default=0)
    rewards = [0.0 if time == math.inf else (best / time) ** 2 if time else 1.0 for time in times]
    mean, deviation = statistics.fmean(rewards or [0]), statistics.pstdev(rewards or [0])
    return [(reward - mean) / max(deviation, _LEAST_DEVIATION) for reward in rewards]
