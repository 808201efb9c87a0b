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
from nautilus.tuners.practice import HOLES, PracticeSpace
from nautilus.tuners.protocol import BareSpace, CostModel, Outcome, Tuner
from nautilus.tuners.search.modelled_space import ModelledSpace
from nautilus.tuners.search.survey import Judge, Survey
from nautilus.tuners.space import Candidate, Hole, Sketch, is_candidate_of

__all__ = ["check_cost_model", "check_tuner"]

_FAILURES = [Outcome(None, cause, "on purpose") for cause in ("pruned", "serialized", "wrong", "crashed", "timeout")]


class _Fault(Exception):
    """A plugin broke the protocol without raising."""


def check_tuner(tuner: type[Tuner]) -> None:
    """Raises an AssertionError that lists each check that fails."""
    _require(tuner_faults(tuner))


def check_cost_model(model: type[CostModel]) -> None:
    """Likewise."""
    _require(cost_model_faults(model))


def tuner_faults(tuner: type[Tuner]) -> dict[str, str | None]:
    """For each check, what went wrong, or None."""
    session, practice = partial(_session, tuner), PracticeSpace()
    tiny = (), (Hole("via", ("tma",)),), (Hole("depth", (1, 2)),)

    def repeatable() -> None:
        if session(practice, seed=3) != session(practice, seed=3):
            raise _Fault("two searches with one seed differ; draw only from a generator made from the seed")

    return _faults(
        {
            "proposes candidates of the space, at most as many as asked": lambda: session(practice),
            "gives the same candidates for the same seed": repeatable,
            "takes any seed": lambda: session(practice, seed=2**64 + 1, rounds=2),
            "is asked again before it is told, and told out of order": lambda: session(practice, lag=9),
            "goes on when every candidate fails": lambda: session(practice, answer=random.Random(0).choice),
            "takes times that are equal, or 0": lambda: session(practice, answer=lambda _: Outcome(0.0)),
            "hears of candidates that it did not propose": lambda: session(practice, observed=6),
            "takes sketches with no holes, or no choice": lambda: [
                session(PracticeSpace((Sketch("only", holes),))) for holes in tiny
            ],
            "takes sketches with different holes": lambda: session(
                PracticeSpace((Sketch("one", HOLES[:2]), Sketch("none", ()), Sketch("other", HOLES[1:])))
            ),
            "searches a real kernel's space": lambda: session(_real_space(), rounds=3),
        }
    )


def _session(
    make: type[Tuner],
    space: BareSpace,
    *,
    seed: int = 0,
    rounds: int = 12,
    lag: int = 0,
    observed: int = 0,
    answer: Callable[[Sequence[Outcome]], Outcome] | None = None,
) -> list[Candidate]:
    """`lag` outcomes are held back. `answer` is given the failures to choose from; without it, all are timed."""
    tuner, rng = make(ModelledSpace(space), seed), random.Random(0)
    asked, waiting = list[Candidate](), list[Candidate]()

    def outcome(candidate: Candidate) -> Outcome:
        if violations := space.violations(candidate):
            return Outcome(None, "infeasible", violations[0].message)
        return answer(_FAILURES) if answer else Outcome(space.estimate(candidate) * rng.uniform(1, 1.5))

    for candidate in dict.fromkeys(space.sample(rng) for _ in range(observed)):
        getattr(tuner, "observe", lambda *_: None)(candidate, outcome(candidate))
    for turn in range(rounds):
        count = (4, 1, 3)[turn % 3]
        batch = list(islice(tuner.ask(count), count + 1))
        if len(batch) > count:
            raise _Fault(f"ask({count}) returned more than {count}")
        for candidate in batch:
            if not is_candidate_of(candidate, space):
                raise _Fault(f"ask returned {candidate!r}; make candidates with space.candidate")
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


def cost_model_faults(model: type[CostModel]) -> dict[str, str | None]:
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
def _real_space() -> Survey:
    program = parse("def total(X: T[M, N]) -> Y: T[M] { Y[i] = sum(X[i, j] for j) }")
    algorithm = specialize(program, program.definition(None), {"M": 512, "N": 2048, "T": F32})
    return Survey(Judge(Problem.dense(algorithm, DEFAULT_TARGET), Schedule(algorithm.name), {}))


def _faults(checks: Mapping[str, Callable[[], object]]) -> dict[str, str | None]:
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
