"""Tuning with no GPU: a search on estimates, whose best few are compiled, and whose winner is emulated."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from nautilus.runtime.nvrtc import Binary
from nautilus.tuners.budget import Budget
from nautilus.tuners.measure.compile_pool import Build, BuildPool
from nautilus.tuners.protocol import Candidate, Outcome
from nautilus.tuners.search.loop import Evaluation, Search
from nautilus.tuners.search.modelled_space import ModelledSpace

PlanT = TypeVar("PlanT")

_SHORTLIST = 12  # distinct candidates that are compiled, at most
_LOWERED = 48  # and that are lowered, counting repeats
_LONGEST_WAIT = 3600.0  # seconds for one build, if the budget has no limit


class Estimator:
    """An Evaluator that answers with the cost model."""

    width = 1

    def __init__(self, space: ModelledSpace) -> None:
        self._space = space
        self._evaluations: list[Evaluation] = []

    def submit(self, candidate: Candidate) -> None:
        self._evaluations.append(Evaluation(candidate, Outcome(self._space.predict_here([candidate])[0])))

    def collect(self, timeout: float) -> list[Evaluation]:
        evaluations, self._evaluations = self._evaluations, []
        return evaluations


def shortlist(
    search: Search, pool: BuildPool[PlanT], plan_of: Callable[[Candidate], PlanT], budget: Budget
) -> Iterator[tuple[Candidate, Binary]]:
    """Yields the best-estimated candidates that compile, in order, except that those that spill registers come last.

    It compiles only as far ahead as keeps the pool busy, and stops early when the time is up.
    """
    waiting = [trial.candidate for trial in search.ranking[:_LOWERED]]
    started: list[tuple[Candidate, Future[Build | Outcome]]] = []
    spilling: list[tuple[Candidate, Binary]] = []
    seen: set[str] = set()
    while (waiting or started) and len(seen) < _SHORTLIST:
        while waiting and len(started) < pool.size:
            started.append((waiting[0], pool.submit(plan_of(waiting.pop(0)))))
        candidate, future = started.pop(0)
        try:
            build = future.result(min(budget.seconds_left, _LONGEST_WAIT))
        except TimeoutError:
            break
        if isinstance(build, Outcome):
            search.settle(Evaluation(candidate, build))
        elif build.binary is None:
            search.settle(Evaluation(candidate, build.failure or Outcome(None, "crashed")))
            seen.add(build.key)
        elif build.key not in seen:
            seen.add(build.key)
            if spilled_bytes(build.binary):
                spilling.append((candidate, build.binary))
            else:
                yield candidate, build.binary
    yield from sorted(spilling, key=lambda entry: spilled_bytes(entry[1]))


def spilled_bytes(binary: Binary) -> int:
    return sum(usage.spill_bytes for usage in binary.functions.values())


def most_registers(binary: Binary) -> int:
    return max((usage.registers for usage in binary.functions.values()), default=0)
