"""The protocol for plugins: tuners, cost models, and the space that they are given."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

DEFAULT_TUNER, DEFAULT_COST_MODEL = "guided", "boosted"

Failure = Literal["infeasible", "pruned", "serialized", "wrong", "crashed", "timeout"]


@dataclass(frozen=True)
class Hole:
    """A tunable value of a sketch, such as a tile size, with its choices."""

    name: str
    choices: tuple[int | str, ...]  # in order: neighbours are alike


@dataclass(frozen=True)
class Sketch:
    """One structure for a schedule, as in Ansor, with the tunable values that it leaves open."""

    name: str
    holes: tuple[Hole, ...]


@dataclass(frozen=True)
class Candidate:
    """A sketch with a value for each of its holes."""

    sketch: str
    values: tuple[tuple[str, int | str], ...]


@dataclass(frozen=True)
class Violation:
    """Why a candidate is infeasible."""

    message: str
    excess: float  # how far over the limit, as a share of it; 1 if that has no measure


@dataclass(frozen=True)
class Outcome:
    """The result of trying a candidate: its time, or None and the cause."""

    seconds: float | None
    failure: Failure | None = None
    detail: str = ""  # the failure in words


class BareSpace(Protocol):
    """The completions of one schedule. A candidate is a sketch with a value for each of its holes."""

    @property
    def sketches(self) -> Sequence[Sketch]: ...

    @property
    def default(self) -> Candidate:
        """The candidate that a call uses without tuning."""

    def sample(self, rng: random.Random, /) -> Candidate:
        """Draws a random candidate: a feasible one, if it finds one."""

    def candidate(self, sketch: str, values: Mapping[str, int | str], /) -> Candidate:
        """Returns the candidate with these values.

        A hole whose value is missing, or is not a choice, gets its default.
        """

    def violations(self, candidate: Candidate, /) -> Sequence[Violation]:
        """Lists the limits that a candidate breaks; none if it is feasible."""

    def neighbours(self, candidate: Candidate, /) -> Sequence[Candidate]:
        """Lists the candidates one step away, feasible or not."""

    def features(self, candidate: Candidate, /) -> Mapping[str, float]:
        """Returns numbers that describe a candidate, for a model to learn from."""

    def estimate(self, candidate: Candidate, /) -> float:
        """Returns a candidate's time by the roofline model, in seconds; inf if it is infeasible."""


class Space(BareSpace, Protocol):
    """What a tuner searches: the completions, and the search's cost model."""

    def predict(self, candidates: Sequence[Candidate], /) -> Sequence[float]:
        """Returns the candidates' times by the cost model, which learns as the search goes on; inf for the infeasible.

        Ask for many at once: they are analyzed in parallel, and the other methods then answer at once for them.
        """


class CostModel(Protocol):
    """Predicts times from features, of which `seconds` is the roofline's estimate. One serves one search."""

    def __init__(self, target: str, seed: int, /) -> None: ...

    def predict(self, features: Sequence[Mapping[str, float]], /) -> Sequence[float]:
        """Returns the seconds of each of these feasible candidates. It is called before `learn` too."""

    def learn(self, features: Sequence[Mapping[str, float]], seconds: Sequence[float], /) -> None:
        """Learns from all the measurements so far, which replace those of earlier calls.

        They are of one kind of GPU.
        """


class Tuner(Protocol):
    """A search strategy. The driver calls it from one thread.

    It may also have `observe(candidate, outcome)`, to hear of the candidates that the driver tries by itself. With
    `steers = True` it gets full control: apart from the default and earlier winners, the driver then adds no candidates
    of its own, and prunes none.
    """

    def __init__(self, space: Space, seed: int, /) -> None: ...

    def ask(self, count: int, /) -> Sequence[Candidate]:
        """Proposes at most `count` candidates.

        Returning none ends the search, unless an outcome is still to be told.
        """

    def tell(self, candidate: Candidate, outcome: Outcome, /) -> None:
        """Takes an outcome.

        It is called once for each candidate that `ask` returned, in any order, until the budget ends.
        """
