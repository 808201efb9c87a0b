"""Measuring candidates on one or more cards of one kind, while others are being built."""

import math
import queue
import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Generic, TypeVar

from nautilus.codegen.module import Module
from nautilus.errors import CompilerBug, DeviceError
from nautilus.runtime.nvrtc import Binary
from nautilus.tuners.measure.bench import Bench, Setup
from nautilus.tuners.measure.check import Verdict
from nautilus.tuners.measure.compile_pool import Build, BuildPool, lost
from nautilus.tuners.measure.workers import Launcher, LocalProcess, MachineLost, RemoteError, Worker, WorkerLost
from nautilus.tuners.protocol import Outcome
from nautilus.tuners.search.loop import Report
from nautilus.tuners.space import Candidate

Plan = TypeVar("Plan")
Value = TypeVar("Value")

_LOOKAHEAD = 4  # candidates for each card beyond one a builder, so that none waits for the tuner
_HANG = 3.0  # seconds that any run may take: longer than a guarded wait needs to trap
_SLOW = 50  # and beyond those, this many times the best time
_DEAR = 0.1  # seconds: runs of a hopeless sketch that take longer would use up the search's time
_HOST_TIMEOUT = 120.0  # for loading and checking, which cannot hang on a candidate's account
_LOST = (WorkerLost, RemoteError, DeviceError)


class CardsLost(DeviceError):
    """The last of a cluster's cards has gone."""


@dataclass(frozen=True)
class Final:
    candidate: Candidate
    seconds: float
    spread: float | None


@dataclass(frozen=True)
class _Lane:
    """One card."""

    bench: Worker[Bench]
    vouched: set[str] = field(default_factory=set)  # the code that agreed with the result that the bench now keeps


class Measurer(Generic[Plan]):
    """An Evaluator. A thread for each card takes tasks from one queue, and gives back that of a card that is lost."""

    def __init__(
        self,
        pool: BuildPool[Plan],
        make_bench: Callable[[], Bench],
        plan_of: Callable[[Candidate], Plan],
        estimate_of: Callable[[Candidate], float],
        hang: float = _HANG,
        launchers: Sequence[Launcher] = (LocalProcess,),
        reduced: Callable[[Plan], tuple[Setup, Module] | None] = lambda _: None,
    ) -> None:
        """`reduced` gives a smaller call with a plan's code for it, to check where the reference is too slow."""
        self._pool, self._lanes = pool, [_Lane(Worker(make_bench, launch)) for launch in launchers]
        self._plan_of, self._estimate_of, self._hang = plan_of, estimate_of, hang
        self._reduced = reduced
        self.caveat: str | None = None  # how the checks fell short, if they did
        self.width = pool.size + _LOOKAHEAD * len(launchers)
        self.losses: list[str] = []  # why each card that has gone did so
        self._tasks: queue.PriorityQueue[tuple[int, int, Callable[[_Lane], None] | None]] = queue.PriorityQueue()
        self._numbers = count()
        self._reports: queue.SimpleQueue[Report | Exception] = queue.SimpleQueue()
        self._lock = threading.Lock()  # for the next three
        self._builds: dict[Candidate, Build] = {}  # of the first candidate that gave each code
        self._takers: dict[str, list[Candidate]] = {}  # all that gave it, by the code's key
        self._outcomes: dict[str, Outcome] = {}
        self._proven: dict[str, float] = {}  # the best time of each sketch of which a candidate has run
        self._wary = False  # a candidate has hung, so every later one runs guarded first
        self._best: float | None = None
        self._searching = True
        for lane in self._lanes:
            threading.Thread(target=self._serve, args=(lane,), daemon=True).start()

    def submit(self, candidate: Candidate) -> None:
        future = self._pool.submit(self._plan_of(candidate), self._wary or candidate.sketch not in self._proven)
        task = partial(self._judge, candidate, self._estimate_of(candidate), future)
        rank = next(self._numbers)  # the first to be submitted, such as the default, may be the last to compile
        future.add_done_callback(lambda _: self._put(task, rank))

    def collect(self, timeout: float) -> list[Report]:
        """An error waits until the reports before it have been given."""
        reports: list[Report] = []
        while True:
            try:
                report = self._reports.get(timeout=0 if reports else timeout)
            except queue.Empty:
                return reports
            if isinstance(report, Report):
                reports.append(report)
            elif reports:
                self._reports.put(report)
                return reports
            else:
                raise report

    def finals(self, candidates: Sequence[Candidate], seconds: float, timeout: float) -> list[Final]:
        """Ends the search, checks these again, and times them in turns on one card. Fastest first; none on failure."""
        return self._last(partial(self._race, candidates, seconds), timeout) or []

    def time_again(self, candidates: Sequence[Candidate], seconds: float) -> dict[Candidate, float]:
        """Ends the search, and gives the medians of timings in turns on one card; none on failure."""

        def run(lane: _Lane) -> dict[Candidate, float]:
            firsts = {taker: self._builds[takers[0]] for takers in self._takers.values() for taker in takers}
            builds = {firsts[candidate].key: firsts[candidate] for candidate in candidates}
            for build in builds.values():  # a bench that was lost has forgotten them
                assert build.binary
                lane.bench.call(_HOST_TIMEOUT, Bench.load, build.key, build.module, build.binary)
            timings = lane.bench.call(_HOST_TIMEOUT, Bench.take_turns, list(builds), seconds)
            return {candidate: statistics.median(timings[firsts[candidate].key]) for candidate in candidates}

        return (self._last(run, _HOST_TIMEOUT) if candidates else None) or {}

    def binary(self, candidate: Candidate) -> Binary | None:
        """None unless the candidate compiled, and was the first to give its code."""
        build = self._builds.get(candidate)
        return build.binary if build else None

    def close(self) -> None:
        self._searching = False
        self._pool.close()
        for lane in self._lanes:
            lane.bench.close()
            self._put(None)

    def _put(self, task: Callable[[_Lane], None] | None, rank: int = -1) -> None:
        self._tasks.put((rank, next(self._numbers), task))

    def _last(self, work: Callable[[_Lane], Value], timeout: float) -> Value | None:
        self._searching = False
        self._pool.close()
        answer: queue.SimpleQueue[Value | None] = queue.SimpleQueue()

        def task(lane: _Lane) -> None:
            try:
                answer.put(work(lane))
            except Exception as error:
                if not isinstance(error, MachineLost | _NoBench) or len(self.losses) + 1 == len(self._lanes):
                    answer.put(None)
                if not isinstance(error, _LOST):
                    raise

        self._put(task)
        try:
            return answer.get(timeout=timeout if len(self.losses) < len(self._lanes) else 0)
        except queue.Empty:
            return None

    def _serve(self, lane: _Lane) -> None:
        task: Callable[[_Lane], None] | None = self._start
        while task:
            try:
                task(lane)
            except (MachineLost, _NoBench) as error:
                self._put(task)
                return self._retire(error)
            except Exception as error:
                self._reports.put(error)
            task = self._tasks.get()[2]
        return None

    def _retire(self, error: Exception) -> None:
        with self._lock:
            self.losses.append(str(error))
            if len(self.losses) == len(self._lanes) and self._searching:
                self._reports.put(error.error if isinstance(error, _NoBench) else CardsLost(str(error)))

    def _start(self, lane: _Lane) -> None:
        try:
            lane.bench.start()
        except (WorkerLost, RemoteError) as error:
            if self._searching:
                raise _NoBench(DeviceError(f"the process that measures did not start: {error}")) from error
        except DeviceError as error:
            raise _NoBench(error) from error

    def _judge(self, candidate: Candidate, estimate: float, future: Future[Build | Outcome], lane: _Lane) -> None:
        if not self._searching:
            return
        try:
            build = future.result()
        except CompilerBug as bug:
            bug.add_note(f"while building {candidate}")
            raise
        if isinstance(build, Outcome):
            return self._reports.put(Report(candidate, build))
        if self._proven.get(candidate.sketch, 0) > max(_SLOW * (self._best or math.inf), _DEAR):
            return self._reports.put(Report(candidate, Outcome(None, "pruned", "its sketch has proved far too slow")))
        with self._lock:
            takers = self._takers.setdefault(build.key, [candidate])
            if takers[0] != candidate:  # if another card is still at it, that one reports both
                takers.append(candidate)
                outcome = self._outcomes.get(build.key)
                return self._reports.put(Report(candidate, outcome, repeat=True)) if outcome else None
            self._builds[candidate] = build
        outcome = build.failure or self._measure(lane, build, estimate)
        if outcome.seconds is not None:
            self._proven[candidate.sketch] = min(self._proven.get(candidate.sketch, math.inf), outcome.seconds)
        return self._announce(build.key, outcome)

    def _announce(self, key: str, outcome: Outcome) -> None:
        """A later word on the same code overrules an earlier one."""
        with self._lock:
            self._outcomes[key] = outcome
            self._best = min((o.seconds for o in self._outcomes.values() if o.seconds is not None), default=None)
            for at, candidate in enumerate(self._takers[key]):
                self._reports.put(Report(candidate, outcome, repeat=at > 0))

    def _measure(self, lane: _Lane, build: Build, estimate: float) -> Outcome:
        timeout = self._hang + _SLOW * (self._best or 4 * estimate)
        if failure := self._check(lane, build, timeout):
            return failure
        try:
            return Outcome(lane.bench.call(4 * timeout, Bench.time, build.key, self._best))
        except _LOST as error:
            return self._lose(lane, error, "timing")

    def _check(self, lane: _Lane, build: Build, timeout: float) -> Outcome | None:
        """Runs the code once. Gives the failure, if there is one."""
        self._start(lane)
        try:
            for binary in filter(None, (build.guarded, build.binary)):
                lane.bench.call(_HOST_TIMEOUT, Bench.load, build.key, build.module, binary)
                lane.bench.call(timeout, Bench.run, build.key)
            verdict = lane.bench.call(_HOST_TIMEOUT, Bench.check)
            if verdict.is_unvouched:
                verdict = replace(verdict, fault=self._vouch(lane, build).fault)
        except _LOST as error:
            return self._lose(lane, error, "running")
        if verdict.earlier_fault:
            for key in lane.vouched:
                self._announce(key, Outcome(None, "wrong", verdict.earlier_fault))
            lane.vouched.clear()
        if verdict.fault:
            return Outcome(None, "wrong", verdict.fault)
        lane.vouched.add(build.key)
        return None

    def _vouch(self, lane: _Lane, build: Build) -> Verdict:
        """Checks a candidate at reduced sizes. Unless that finds a fault, its result at the real ones is kept."""
        reduced = self._reduced(self._plan_of(self._takers[build.key][0]))
        verdict = lane.bench.call(_HOST_TIMEOUT, Bench.check_other, *reduced) if reduced else Verdict(is_unvouched=True)
        if verdict.fault:
            return Verdict(f"at reduced sizes, {verdict.fault}")
        lane.bench.call(_HOST_TIMEOUT, Bench.keep)
        checked = "could not be checked at smaller ones" if verdict.is_unvouched else "matched it at smaller ones"
        self.caveat = f"the reference is too slow at these sizes: results were compared with a candidate that {checked}"
        return verdict

    def _lose(self, lane: _Lane, error: Exception, doing: str) -> Outcome:
        lane.bench.discard()  # after a fault on the card, every call in that process fails
        lane.vouched.clear()
        outcome = lost(error, doing)
        self._wary |= outcome.failure == "timeout"
        return outcome

    def _race(self, candidates: Sequence[Candidate], seconds: float, lane: _Lane) -> list[Final]:
        timeout = self._hang + _SLOW * (self._best or 0)
        for build in (self._builds[candidate] for candidate in candidates):
            if failure := self._check(lane, build, timeout):  # a second look, which a race in the kernel may not pass
                self._announce(build.key, failure)
        entrants = {key: c for c in candidates if (key := self._builds[c].key) in lane.vouched}
        if not entrants:
            return []
        timings = lane.bench.call(seconds + 4 * timeout, Bench.race, list(entrants), seconds)
        finals = [Final(entrants[key], statistics.median(times), _spread(times)) for key, times in timings.items()]
        return sorted(finals, key=lambda final: final.seconds)


class _NoBench(Exception):
    """A bench that cannot start is no candidate's fault. Its card leaves the search, which ends with the last."""

    def __init__(self, error: DeviceError) -> None:
        super().__init__(error.message)
        self.error = error


def _spread(times: list[float]) -> float | None:
    if len(times) < 2:
        return None
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return (high - low) / median
