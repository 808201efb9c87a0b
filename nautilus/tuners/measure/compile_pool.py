"""Lowers and compiles candidates in parallel processes. Lowering is pure Python, so threads would take turns."""

import hashlib
import os
import queue
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

from nautilus.codegen.lower import lower
from nautilus.codegen.module import Module
from nautilus.errors import CompilerBug, ScheduleError
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.nvrtc import Binary
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.measure.workers import (
    Launcher,
    LocalProcess,
    MachineLost,
    RemoteError,
    Worker,
    WorkerLost,
    WorkerTimeout,
)
from nautilus.tuners.protocol import Candidate, Outcome
from nautilus.tuners.search.feature_space import Analysis, Analyzer, FeatureSpace

PlanT = TypeVar("PlanT", contravariant=True)
ResultT = TypeVar("ResultT")
Job = Callable[[Worker[Any]], None]

_TIMEOUT = 60.0  # a candidate that compiles for longer is of no use to a call
_END, _SHORT_CALL, _BUILD = range(3)  # the order in which jobs are taken
_COMMENT = re.compile(r"^[ \t]*//.*\n", re.MULTILINE)


class Compiler(Protocol[PlanT]):
    """What each process of a BuildPool holds."""

    def lower(self, plan: PlanT, /) -> Module: ...

    def compile(self, module: Module, guard: bool, /) -> Binary: ...


@dataclass(frozen=True)
class Build:
    """A candidate's code, compiled. Candidates that give the same code get the same Build."""

    key: str
    module: Module
    binary: Binary | None  # None, with a failure
    guarded: Binary | None = None  # the same with waits that trap, if that was asked for and it has any
    failure: Outcome | None = None


def cores() -> int:
    """Counts the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class BuildPool(Generic[PlanT]):
    """A pool of processes that lower and compile candidates. The job of one that is lost goes to another."""

    def __init__(self, make: Callable[[], Compiler[PlanT]], size: int, launchers: Sequence[Launcher] = ()) -> None:
        """Starts a process with each launcher, if there are any, and else `size` processes on this machine."""
        self._workers = [Worker(make, launch) for launch in launchers or [LocalProcess] * size]
        self.size = len(self._workers)
        self.losses: list[str] = []  # why each process of another machine has gone
        self._reserve = Worker(make)  # a local process, which starts only if all the others are lost
        self._lock = threading.Lock()
        self._jobs: queue.PriorityQueue[tuple[int, int, Job | None]] = queue.PriorityQueue()
        self._numbers = count()
        self._by_code: dict[str, Future[Build | Outcome]] = {}
        for worker in self._workers:
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def submit(self, plan: PlanT, guard: bool = False) -> Future[Build | Outcome]:
        """Queues a build.

        Its future gives a Build, or the Outcome of a candidate that did not lower, or raises a CompilerBug. With
        `guard`, code that has waits is also compiled with waits that trap.
        """
        future: Future[Build | Outcome] = Future()
        self._put(_BUILD, partial(self._try_build, plan, guard, future))
        return future

    def call_soon(self, method: Callable[..., ResultT], *args: object) -> Future[ResultT | None]:
        """Queues a short call of a Compiler's method, ahead of all builds.

        Its future can be cancelled, and gives None if the call fails.
        """
        future: Future[ResultT | None] = Future()

        def run(worker: Worker[Any]) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(worker.call(_TIMEOUT, method, *args))
                except Exception:  # the caller then does it itself, and meets the error where it can report it
                    future.set_result(None)

        self._put(_SHORT_CALL, run)
        return future

    def close(self) -> None:
        """Ends the processes, in the middle of their work if need be."""
        for worker in (*self._workers, self._reserve):
            worker.close()
            self._put(_END, None)

    def _put(self, rank: int, job: Job | None) -> None:
        self._jobs.put((rank, next(self._numbers), job))

    def _serve(self, worker: Worker[Compiler[PlanT]]) -> None:
        """Runs jobs on one worker. If its machine is lost, the job goes back into the queue for the others."""
        with suppress(Exception):  # the first job starts it again, and reports why it cannot
            worker.start()
        while job := self._jobs.get()[2]:
            try:
                job(worker)
            except MachineLost as error:
                self._put(_SHORT_CALL, job)  # it has waited its turn
                with self._lock:
                    self.losses.append(str(error))
                    if len(self.losses) < self.size:
                        return
                worker = self._reserve

    def _try_build(self, plan: PlanT, guard: bool, future: Future[Build | Outcome], worker: Worker[Any]) -> None:
        try:
            self._build(worker, plan, guard, future)
        except MachineLost:
            raise
        except RemoteError as error:
            future.set_exception(CompilerBug(str(error)))
        except Exception as error:
            future.set_exception(error)

    def _build(
        self, worker: Worker[Compiler[PlanT]], plan: PlanT, guard: bool, future: Future[Build | Outcome]
    ) -> None:
        """Lowers and compiles one candidate. If another gave the same code, it shares that one's Build."""
        try:
            module: Module = worker.call(_TIMEOUT, Compiler.lower, plan)
        except ScheduleError as error:
            return future.set_result(Outcome(None, "infeasible", error.message))
        except WorkerLost as error:
            return future.set_result(lost(error, "lowering"))
        key = _code_key(module)
        first = self._by_code.setdefault(key, future)
        if first is not future:
            return first.add_done_callback(lambda done: _forward(done, future))
        try:
            binary: Binary = worker.call(_TIMEOUT, Compiler.compile, module, False)
            if binary.wgmma_serialized:
                build = Build(key, module, None, failure=Outcome(None, "serialized", "ptxas serialized its wgmma"))
            elif guard and "NAUTILUS_GUARD" in module.source:
                build = Build(key, module, binary, worker.call(_TIMEOUT, Compiler.compile, module, True))
            else:
                build = Build(key, module, binary)
        except WorkerLost as error:
            build = Build(key, module, None, failure=lost(error, "compiling"))
        return future.set_result(build)


def lost(error: Exception, doing: str) -> Outcome:
    """Returns the outcome of a candidate that made a worker crash or time out."""
    cause = getattr(error, "message", None) or str(error).splitlines()[-1]
    return Outcome(None, "timeout" if isinstance(error, WorkerTimeout) else "crashed", f"{doing}: {cause}")


def _code_key(module: Module) -> str:
    """Hashes a module's code.

    Comments are left out: they quote the schedule, and different schedules can give the same code.
    """
    text = f"{_COMMENT.sub('', module.source)}{module.launches}{module.workspaces}"
    return hashlib.sha256(text.encode()).hexdigest()


def _forward(done: Future[Build | Outcome], future: Future[Build | Outcome]) -> None:
    if error := done.exception():
        future.set_exception(error)
    else:
        future.set_result(done.result())


class ScheduleCompiler:
    """The Compiler of real schedules. Binaries go through the cache, so the winner's is ready for the next call."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._analyzer = analyzer

    def analyze(self, candidate: Candidate) -> Analysis:
        """Completes a candidate's schedule and counts its features."""
        return self._analyzer(candidate)

    def lower(self, schedule: Schedule) -> Module:
        return lower(self._analyzer.problem, schedule)

    def compile(self, module: Module, guard: bool) -> Binary:
        return cached_binary(module.source, module.target, guard=guard)


def pooled_space(analyzer: Analyzer, pool: BuildPool[Schedule]) -> FeatureSpace:
    """Returns a space whose candidates the pool analyzes when asked for many.

    Its processes must hold ScheduleCompilers.
    """
    return FeatureSpace(analyzer, lambda candidate: pool.call_soon(ScheduleCompiler.analyze, candidate))
