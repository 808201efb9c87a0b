"""Runs jobs in other processes, so that one that fails or hangs loses only its own result."""

import faulthandler
import math
import multiprocessing
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

Result = dict[str, Any]
Job = Callable[[str], Result]

_STDERR = 2
_SECONDS_TO_LEAVE = 3
_limits: list[float] = []  # of the `time_limit` blocks that this process is in, the innermost last


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """In a worker, ends the process if the block takes longer, and prints where it was.

    That works even if it is stuck in native code. After the block, the clock of an outer limit starts again.
    """
    if not _limits:
        yield
        return
    _limits.append(seconds)
    _restart_clock()
    try:
        yield
    finally:
        _limits.pop()
        _restart_clock()


def _restart_clock() -> None:
    faulthandler.cancel_dump_traceback_later()
    if _limits[-1] < math.inf:
        faulthandler.dump_traceback_later(_limits[-1], exit=True, file=_STDERR)


def _serve(connection: Connection, core: int | None) -> None:
    """Runs jobs until the parent goes. With a `core` it keeps to that, so no compiler starts processes of its own."""
    if core is not None:
        os.sched_setaffinity(0, {core})
    _limits.append(math.inf)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            job, name, seconds = connection.recv()
            try:
                with time_limit(seconds):
                    result = job(name)
            except Exception:
                result = {"failure": traceback.format_exc()}
            connection.send(result)


class _Worker:
    def __init__(self, core: int | None) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, core))
        self._process.start()
        theirs.close()

    def result(self) -> Result:
        try:
            return dict(self.connection.recv())
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            return {"failure": "it ran out of time" if code == 1 else f"its process ended with status {code}"}

    def end(self, patience: float = 0) -> None:
        """Lets an idle process leave by itself for so many seconds, and then kills it."""
        self.connection.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join()


class Workers:
    """Processes that start when they are needed, and stay for the next job unless each job needs a fresh one.

    Several keep to a core each, unless they are told otherwise. That suits many small jobs.
    """

    def __init__(self, count: int, keeps_to_a_core: bool = True, is_fresh: bool = False) -> None:
        self._count, self._workers = count, dict[int, _Worker]()
        self._keeps_to_a_core, self._is_fresh = keeps_to_a_core and count > 1, is_fresh

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        end = time.monotonic() + _SECONDS_TO_LEAVE
        for worker in self._workers.values():
            worker.connection.close()
        while self._workers:
            self._workers.popitem()[1].end(max(end - time.monotonic(), 0))

    def run(
        self, job: Job, names: Iterable[str], seconds: float, deadline: float = math.inf
    ) -> Iterator[tuple[str, Result]]:
        """Yields the result for each name as it comes, until `time.monotonic()` reaches the deadline.

        A job that raises, dies or takes longer than `seconds` gives a `failure`. Its process is replaced, for CUDA
        does not recover from an error.
        """
        waiting, busy = deque(names), dict[int, str]()
        while (waiting or busy) and (left := deadline - time.monotonic()) > 0:
            for slot in range(self._count):
                if waiting and slot not in busy:
                    busy[slot] = waiting.popleft()
                    with suppress(BrokenPipeError):  # the wait below finds that it has ended
                        self._worker(slot).connection.send((job, busy[slot], seconds))
            ready = wait([self._workers[slot].connection for slot in busy], None if left == math.inf else left)
            for slot in [slot for slot in busy if self._workers[slot].connection in ready]:
                result = self._workers[slot].result()
                if self._is_fresh or "failure" in result:
                    self._workers.pop(slot).end(_SECONDS_TO_LEAVE)
                yield busy.pop(slot), result
        for slot in busy:
            self._workers.pop(slot).end()

    def _worker(self, slot: int) -> _Worker:
        if slot not in self._workers:
            cores = sorted(os.sched_getaffinity(0))
            self._workers[slot] = _Worker(cores[slot % len(cores)] if self._keeps_to_a_core else None)
        return self._workers[slot]
