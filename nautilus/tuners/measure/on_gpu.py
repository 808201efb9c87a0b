"""Measures candidates on one or more GPUs of one kind, while other candidates are being compiled."""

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
from nautilus.tuners.measure.compile_pool import Build, BuildPool, lost
from nautilus.tuners.measure.harness import Harness, Setup
from nautilus.tuners.measure.output_check import CheckResult
from nautilus.tuners.measure.workers import Launcher, LocalProcess, MachineLost, RemoteError, Worker, WorkerLost
from nautilus.tuners.protocol import Candidate, Outcome
from nautilus.tuners.search.loop import Evaluation

PlanT = TypeVar("PlanT")
ResultT = TypeVar("ResultT")

_LOOKAHEAD = 4  # candidates for each GPU, beyond one for each compiler, so that none waits for the tuner
_HANG = 3.0  # seconds that any run may take: longer than a guarded wait needs to trap
_SLOW = 50  # a run may also take this many times the best time
_LONG_RUN = 0.1  # seconds: runs of a hopeless sketch that take longer would use up the search's time
HOST_TIMEOUT = 120.0  # for loading and checking, which cannot hang on a candidate's account
_TIMING_RUNS = 4  # timing may take this many times as long as one run may
_WORST_ESTIMATE = 4  # before anything is timed, this many times a candidate's estimate stands for the best time
_LOST = (WorkerLost, RemoteError, DeviceError)


class DevicesLost(DeviceError):
    """The last of a cluster's GPUs has gone."""


@dataclass(frozen=True)
class Finalist:
    """A candidate with its median time in the finals, and the interquartile range of its timings over that median."""

    candidate: Candidate
    seconds: float
    spread: float | None


@dataclass(frozen=True)
class DeviceSlot:
    """The harness on one GPU, and the code that it has verified."""

    harness: Worker[Harness]
    verified: set[str] = field(default_factory=set)  # the code that agreed with the result that the harness now keeps


class Measurer(Generic[PlanT]):
    """An Evaluator that compiles, checks and times.

    A thread for each GPU takes tasks from one queue. If its GPU is lost, it puts its task back for the others.
    """

    def __init__(
        self,
        pool: BuildPool[PlanT],
        make_harness: Callable[[], Harness],
        plan_of: Callable[[Candidate], PlanT],
        estimate_of: Callable[[Candidate], float],
        hang: float = _HANG,
        launchers: Sequence[Launcher] = (LocalProcess,),
        reduced: Callable[[PlanT], tuple[Setup, Module] | None] = lambda _: None,
    ) -> None:
        """Starts a harness with each launcher.

        `reduced` gives a smaller call with a plan's code for it, to check where the reference is too slow.
        """
        self._pool, self._slots = pool, [DeviceSlot(Worker(make_harness, launch)) for launch in launchers]
        self._plan_of, self._estimate_of, self._hang = plan_of, estimate_of, hang
        self._reduced = reduced
        self.caveat: str | None = None  # how the checks fell short, if they did
        self.width = pool.size + _LOOKAHEAD * len(launchers)
        self.losses: list[str] = []  # why each GPU that has gone did so
        self._tasks: queue.PriorityQueue[tuple[int, int, Callable[[DeviceSlot], None] | None]] = queue.PriorityQueue()
        self._numbers = count()
        self._evaluations: queue.SimpleQueue[Evaluation | Exception] = queue.SimpleQueue()
        self._lock = threading.Lock()  # for the next three
        self._builds: dict[Candidate, Build] = {}  # of the first candidate that gave each code
        self._by_code: dict[str, list[Candidate]] = {}  # all that gave it, by the code's key
        self._outcomes: dict[str, Outcome] = {}
        self._sketch_times: dict[str, float] = {}  # the best time of each sketch of which a candidate has run
        self._guards_all = False  # a candidate has hung, so every later one runs guarded first
        self._best: float | None = None
        self._searching = True
        for slot in self._slots:
            threading.Thread(target=self._serve, args=(slot,), daemon=True).start()

    def submit(self, candidate: Candidate) -> None:
        may_hang = self._guards_all or candidate.sketch not in self._sketch_times
        future = self._pool.submit(self._plan_of(candidate), guard=may_hang)
        task = partial(self._evaluate, candidate, self._estimate_of(candidate), future)
        rank = next(self._numbers)  # the first to be submitted, such as the default, may be the last to compile
        future.add_done_callback(lambda _: self._put(task, rank))

    def collect(self, timeout: float) -> list[Evaluation]:
        """Returns the evaluations that are ready. An error is raised only once those before it have been returned."""
        evaluations: list[Evaluation] = []
        while True:
            try:
                evaluation = self._evaluations.get(timeout=0 if evaluations else timeout)
            except queue.Empty:
                return evaluations
            if isinstance(evaluation, Evaluation):
                evaluations.append(evaluation)
            elif evaluations:
                self._evaluations.put(evaluation)
                return evaluations
            else:
                raise evaluation

    def finals(self, candidates: Sequence[Candidate], seconds: float, timeout: float) -> list[Finalist]:
        """Ends the search, checks these candidates again, and times them in turns on one GPU.

        Returns them fastest first, or none if that fails.
        """
        return self._run_last(partial(self._finals, candidates, seconds), timeout) or []

    def close(self) -> None:
        self._searching = False
        self._pool.close()
        for slot in self._slots:
            slot.harness.close()
            self._put(None)

    def _put(self, task: Callable[[DeviceSlot], None] | None, rank: int = -1) -> None:
        self._tasks.put((rank, next(self._numbers), task))

    def _run_last(self, work: Callable[[DeviceSlot], ResultT], timeout: float) -> ResultT | None:
        """Ends the search and runs one last task on any GPU. Returns None if it fails or takes too long."""
        self._searching = False
        self._pool.close()
        answer: queue.SimpleQueue[ResultT | None] = queue.SimpleQueue()

        def task(slot: DeviceSlot) -> None:
            try:
                answer.put(work(slot))
            except Exception as error:
                is_last_gpu = len(self.losses) + 1 == len(self._slots)
                will_be_retried = isinstance(error, MachineLost | _NoHarness) and not is_last_gpu
                if not will_be_retried:
                    answer.put(None)
                if not isinstance(error, _LOST):
                    raise

        self._put(task)
        try:
            return answer.get(timeout=timeout if len(self.losses) < len(self._slots) else 0)
        except queue.Empty:
            return None

    def _serve(self, slot: DeviceSlot) -> None:
        """Starts one GPU's harness and runs tasks on it, until the search ends or the GPU is lost."""
        task: Callable[[DeviceSlot], None] | None = self._start
        while task:
            try:
                task(slot)
            except (MachineLost, _NoHarness) as error:
                self._put(task)
                return self._retire(error)
            except Exception as error:
                self._evaluations.put(error)
            task = self._tasks.get()[2]
        return None

    def _retire(self, error: Exception) -> None:
        """Notes that a GPU has left the search, and ends the search if it was the last."""
        with self._lock:
            self.losses.append(str(error))
            if len(self.losses) == len(self._slots) and self._searching:
                self._evaluations.put(error.error if isinstance(error, _NoHarness) else DevicesLost(str(error)))

    def _start(self, slot: DeviceSlot) -> None:
        try:
            slot.harness.start()
        except (WorkerLost, RemoteError) as error:
            if self._searching:
                raise _NoHarness(DeviceError(f"the process that measures did not start: {error}")) from error
        except DeviceError as error:
            raise _NoHarness(error) from error

    def _evaluate(
        self, candidate: Candidate, estimate: float, future: Future[Build | Outcome], slot: DeviceSlot
    ) -> None:
        """Measures a candidate whose build is done, unless its code has been measured or its sketch is hopeless."""
        if not self._searching:
            return
        try:
            build = future.result()
        except CompilerBug as bug:
            bug.add_note(f"while building {candidate}")
            raise
        if isinstance(build, Outcome):
            return self._evaluations.put(Evaluation(candidate, build))
        if self._is_hopeless(candidate.sketch):
            pruned = Outcome(None, "pruned", "its sketch has proved far too slow")
            return self._evaluations.put(Evaluation(candidate, pruned))
        with self._lock:
            same_code = self._by_code.setdefault(build.key, [candidate])
            if same_code[0] != candidate:  # if another GPU is still at it, that one reports both
                same_code.append(candidate)
                outcome = self._outcomes.get(build.key)
                return self._evaluations.put(Evaluation(candidate, outcome, repeat=True)) if outcome else None
            self._builds[candidate] = build
        outcome = build.failure or self._measure(slot, build, estimate)
        if outcome.seconds is not None:
            self._sketch_times[candidate.sketch] = min(
                self._sketch_times.get(candidate.sketch, math.inf), outcome.seconds
            )
        return self._publish(build.key, outcome)

    def _is_hopeless(self, sketch: str) -> bool:
        """Whether even the sketch's fastest run was long, and far slower than the best of all."""
        return self._sketch_times.get(sketch, 0) > max(_SLOW * (self._best or math.inf), _LONG_RUN)

    def _publish(self, key: str, outcome: Outcome) -> None:
        """Reports an outcome for every candidate that gave this code. It overrules any earlier one."""
        with self._lock:
            self._outcomes[key] = outcome
            self._best = min((o.seconds for o in self._outcomes.values() if o.seconds is not None), default=None)
            for at, candidate in enumerate(self._by_code[key]):
                self._evaluations.put(Evaluation(candidate, outcome, repeat=at > 0))

    def _measure(self, slot: DeviceSlot, build: Build, estimate: float) -> Outcome:
        """Checks a candidate's result, and times it if that is right."""
        timeout = self._hang + _SLOW * (self._best or _WORST_ESTIMATE * estimate)
        if failure := self._check(slot, build, timeout):
            return failure
        try:
            return Outcome(slot.harness.call(_TIMING_RUNS * timeout, Harness.time, build.key, self._best))
        except _LOST as error:
            return self._lose(slot, error, "timing")

    def _check(self, slot: DeviceSlot, build: Build, timeout: float) -> Outcome | None:
        """Runs the code once and checks its result. Returns the failure, if there is one."""
        self._start(slot)
        try:
            for binary in filter(None, (build.guarded, build.binary)):
                slot.harness.call(HOST_TIMEOUT, Harness.load, build.key, build.module, binary)
                slot.harness.call(timeout, Harness.run, build.key)
            result = slot.harness.call(HOST_TIMEOUT, Harness.check)
            if result.is_unverified:
                result = replace(result, fault=self._verify_at_reduced_sizes(slot, build).fault)
        except _LOST as error:
            return self._lose(slot, error, "running")
        if result.earlier_fault:
            for key in slot.verified:
                self._publish(key, Outcome(None, "wrong", result.earlier_fault))
            slot.verified.clear()
        if result.fault:
            return Outcome(None, "wrong", result.fault)
        slot.verified.add(build.key)
        return None

    def _verify_at_reduced_sizes(self, slot: DeviceSlot, build: Build) -> CheckResult:
        """Checks a candidate at reduced sizes. Unless that finds a fault, its result at the real ones is kept."""
        reduced = self._reduced(self._plan_of(self._by_code[build.key][0]))
        result = (
            slot.harness.call(HOST_TIMEOUT, Harness.check_other, *reduced)
            if reduced
            else CheckResult(is_unverified=True)
        )
        if result.fault:
            return CheckResult(f"at reduced sizes, {result.fault}")
        slot.harness.call(HOST_TIMEOUT, Harness.keep)
        checked = "could not be checked at smaller ones" if result.is_unverified else "matched it at smaller ones"
        self.caveat = f"the reference is too slow at these sizes: results were compared with a candidate that {checked}"
        return result

    def _lose(self, slot: DeviceSlot, error: Exception, doing: str) -> Outcome:
        """Drops a harness that crashed or hung, and returns the outcome of the candidate that it was running."""
        slot.harness.discard()  # after a fault on the GPU, every call in that process fails
        slot.verified.clear()
        outcome = lost(error, doing)
        self._guards_all |= outcome.failure == "timeout"
        return outcome

    def _finals(self, candidates: Sequence[Candidate], seconds: float, slot: DeviceSlot) -> list[Finalist]:
        """Checks the candidates again, and times those that pass. Returns them fastest first."""
        timeout = self._hang + _SLOW * (self._best or 0)
        for build in (self._builds[candidate] for candidate in candidates):
            if failure := self._check(slot, build, timeout):  # a second look, which a race in the kernel may not pass
                self._publish(build.key, failure)
        entrants = {key: c for c in candidates if (key := self._builds[c].key) in slot.verified}
        if not entrants:
            return []
        timings = slot.harness.call(seconds + _TIMING_RUNS * timeout, Harness.finals, list(entrants), seconds)
        finals = [Finalist(entrants[key], statistics.median(times), _spread(times)) for key, times in timings.items()]
        return sorted(finals, key=lambda final: final.seconds)


class _NoHarness(Exception):
    """A harness cannot start, which is no candidate's fault. Its GPU leaves the search."""

    def __init__(self, error: DeviceError) -> None:
        super().__init__(error.message)
        self.error = error


def _spread(times: list[float]) -> float | None:
    """Returns the interquartile range over the median, or None for a single timing."""
    if len(times) < 2:
        return None
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return (high - low) / median
