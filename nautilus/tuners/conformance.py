"""The conformance suite for plugins: what the driver asks of a tuner and of a cost model. It needs no GPU.

    from nautilus.tuners.conformance import check_tuner

    def test_conformance():
        check_tuner(MyTuner)

It says whether a plugin works, and not whether it searches well. Replays of measured spaces say that.
"""

import io
import math
import random
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import islice
from pathlib import Path

from nautilus.lang.ir.dtypes import F32
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.targets import DEFAULT_TARGET
from nautilus.tuners.cost.features import hole_features
from nautilus.tuners.protocol import BareSpace, Candidate, CostModel, Hole, Outcome, Sketch, Tuner, Violation
from nautilus.tuners.search.feature_space import Analyzer, FeatureSpace
from nautilus.tuners.search.modelled_space import ModelledSpace
from nautilus.tuners.space import is_candidate_of

__all__ = ["check_cost_model", "check_tuner"]

_SIDES = (16, 32, 48, 64, 96, 128, 192, 256)
_SHARED = 800  # the practice space's limit on (rows + columns) * depth
_MOST_DRAWS = 1000  # in search of a feasible sample
HOLES = (Hole("rows", _SIDES), Hole("columns", _SIDES), Hole("depth", (1, 2, 3, 4, 5, 6)), Hole("via", ("load", "tma")))
_FAILURES = [Outcome(None, cause, "on purpose") for cause in ("pruned", "serialized", "wrong", "crashed", "timeout")]


class PracticeSpace:
    """A made-up space that needs no compiler. Its numbers say nothing of any GPU.

    Large tiles that are also deep are infeasible, and a tile of 96 by 128 has the best estimate.
    """

    def __init__(self, sketches: Sequence[Sketch] = (Sketch("fast", HOLES), Sketch("slow", HOLES))) -> None:
        self.sketches = tuple(sketches)
        self._holes = {sketch.name: sketch.holes for sketch in sketches}
        self.default = self.candidate(self.sketches[0].name, {})

    def candidate(self, sketch: str, values: Mapping[str, int | str]) -> Candidate:
        holes = self._holes[sketch]
        pairs = ((h.name, values[h.name] if values.get(h.name) in h.choices else h.choices[0]) for h in holes)
        return Candidate(sketch, tuple(pairs))

    def sample(self, rng: random.Random) -> Candidate:
        for _ in range(_MOST_DRAWS):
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


class _Fault(Exception):
    """A plugin broke the protocol without raising."""


def check_tuner(tuner: type[Tuner]) -> None:
    """Runs the suite on a tuner, and raises an AssertionError that lists each check that fails."""
    _require(tuner_faults(tuner))


def check_cost_model(model: type[CostModel]) -> None:
    """Runs the suite on a cost model, and raises an AssertionError that lists each check that fails."""
    _require(cost_model_faults(model))


def tuner_faults(tuner: type[Tuner]) -> dict[str, str | None]:
    """Runs the suite on a tuner. Returns, for each check, what went wrong, or None."""
    drive, practice = partial(_drive, tuner), PracticeSpace()
    tiny = (), (Hole("via", ("tma",)),), (Hole("depth", (1, 2)),)

    def repeatable() -> None:
        if drive(practice, seed=3) != drive(practice, seed=3):
            raise _Fault("two searches with one seed differ; draw only from a generator made from the seed")

    return _faults(
        {
            "proposes candidates of the space, at most as many as asked": lambda: drive(practice),
            "gives the same candidates for the same seed": repeatable,
            "takes any seed": lambda: drive(practice, seed=2**64 + 1, rounds=2),
            "is asked again before it is told, and told out of order": lambda: drive(practice, lag=9),
            "goes on when every candidate fails": lambda: drive(practice, answer=random.Random(0).choice),
            "takes times that are equal, or 0": lambda: drive(practice, answer=lambda _: Outcome(0.0)),
            "hears of candidates that it did not propose": lambda: drive(practice, observed=6),
            "takes sketches with no holes, or no choice": lambda: [
                drive(PracticeSpace((Sketch("only", holes),))) for holes in tiny
            ],
            "takes sketches with different holes": lambda: drive(
                PracticeSpace((Sketch("one", HOLES[:2]), Sketch("none", ()), Sketch("other", HOLES[1:])))
            ),
            "searches a real kernel's space": lambda: drive(_real_space(), rounds=3),
        }
    )


def _drive(
    make: type[Tuner],
    space: BareSpace,
    *,
    seed: int = 0,
    rounds: int = 12,
    lag: int = 0,
    observed: int = 0,
    answer: Callable[[Sequence[Outcome]], Outcome] | None = None,
) -> list[Candidate]:
    """Drives a tuner through a short search, and returns the candidates that it proposed.

    `lag` outcomes are held back. The tuner is first told of `observed` candidates that it did not propose. `answer` is
    given the failures to choose from; without it, all candidates are timed.
    """
    tuner, rng = make(ModelledSpace(space), seed), random.Random(0)
    asked, waiting = list[Candidate](), list[Candidate]()

    def outcome(candidate: Candidate) -> Outcome:
        if violations := space.violations(candidate):
            return Outcome(None, "infeasible", violations[0].message)
        return answer(_FAILURES) if answer else Outcome(space.estimate(candidate) * rng.uniform(1, 1.5))

    for candidate in dict.fromkeys(space.sample(rng) for _ in range(observed)):
        getattr(tuner, "observe", lambda *_: None)(candidate, outcome(candidate))
    for turn in range(rounds):
        batch = _checked_ask(tuner, (4, 1, 3)[turn % 3], space)
        if not batch and not waiting:
            break
        asked += batch
        waiting += batch
        while len(waiting) > (lag if batch else 0):
            candidate = waiting.pop(rng.randrange(len(waiting)) if lag else 0)
            tuner.tell(candidate, outcome(candidate))
    if not asked and not observed:
        raise _Fault("it proposed nothing")
    return asked


def _checked_ask(tuner: Tuner, count: int, space: BareSpace) -> list[Candidate]:
    batch = list(islice(tuner.ask(count), count + 1))
    if len(batch) > count:
        raise _Fault(f"ask({count}) returned more than {count}")
    for candidate in batch:
        if not is_candidate_of(candidate, space):
            raise _Fault(f"ask returned {candidate!r}; make candidates with space.candidate")
    return batch


def cost_model_faults(model: type[CostModel]) -> dict[str, str | None]:
    """Runs the suite on a cost model. Returns, for each check, what went wrong, or None."""

    def rows(space: BareSpace, count: int) -> list[Mapping[str, float]]:
        rng = random.Random(0)
        return [space.features(space.sample(rng)) for _ in range(count)]

    real, odd = rows(_real_space(), 12), rows(PracticeSpace(), 12)
    times = [row["seconds"] * (1 + at % 3) for at, row in enumerate(real)]

    def predicted(*lessons: tuple[Sequence[Mapping[str, float]], Sequence[float]], target: str = "sm_90a") -> object:
        made = model(target, 0)
        for features, seconds in lessons:
            made.learn([dict(row) for row in features], list(seconds))
        found = [float(time) for time in made.predict([dict(row) for row in real])]
        if len(found) != len(real) or not all(0 <= time < math.inf for time in found):
            raise _Fault("predict must give a finite time, 0 or more, for each candidate")
        return found

    def repeatable() -> None:
        if predicted((real, times)) != predicted((real, times)):
            raise _Fault("two models with one seed and the same measurements differ")

    return _faults(
        {
            "predicts before it has learnt": predicted,
            "takes a target that it does not know": lambda: predicted(target="sm_999"),
            "learns from one measurement, and then from more": lambda: predicted((real[:1], times[:1]), (real, times)),
            "gives the same predictions for the same seed": repeatable,
            "takes equal candidates, and times of 0": lambda: predicted((real[:1] * 8, [0.0] * 8)),
            "takes candidates with different features": lambda: predicted(([*real[:6], *odd[:6]], times)),
        }
    )


@cache
def _real_space() -> FeatureSpace:
    program = parse("def total(X: T[M, N]) -> Y: T[M] { Y[i] = sum(X[i, j] for j) }")
    algorithm = specialize(program, program.definition(None), {"M": 512, "N": 2048, "T": F32})
    return FeatureSpace(Analyzer(Problem.dense(algorithm, DEFAULT_TARGET), Schedule(algorithm.name), {}))


def _faults(checks: Mapping[str, Callable[[], object]]) -> dict[str, str | None]:
    """Runs each check and notes how it fails. It adds one more: that none of them printed."""
    faults, printed = dict[str, str | None](), io.StringIO()
    for name, check in checks.items():
        try:
            with redirect_stdout(printed):
                check()
            faults[name] = None
        except _Fault as fault:
            faults[name] = str(fault)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            faults[name] = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"
    noise = "it printed, which would spoil --json; use standard error" if printed.getvalue() else None
    return faults | {"leaves standard output alone": noise}


def _require(faults: Mapping[str, str | None]) -> None:
    if failed := [f"{name}: {fault}" for name, fault in faults.items() if fault]:
        raise AssertionError("\n".join(failed))
