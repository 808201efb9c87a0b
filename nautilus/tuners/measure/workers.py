"""Workers: objects that live in another process, which may crash or hang and is then started again.

The process is a new interpreter. A fork would inherit the user's CUDA context, which does not survive one, and
multiprocessing's spawn would run the user's script again.
"""

import json
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast

from nautilus.errors import CompilerBug, NautilusError
from nautilus.targets import Target

ObjectT = TypeVar("ObjectT")
ResultT = TypeVar("ResultT")
Params = ParamSpec("Params")

_START_TIMEOUT = 300.0


class WorkerLost(Exception):
    """The process died, or was ended."""


class WorkerTimeout(WorkerLost):
    """A call took too long, and the process was ended."""


class RemoteError(Exception):
    """An unforeseen exception in the process, as its traceback."""


class MachineLost(Exception):
    """Another machine, which held the process, is out of reach. The work that it had is not to blame."""


class Process(Protocol):
    """A worker's process, on this machine or on another."""

    def exchange(self, message: bytes, timeout: float) -> bytes:
        """Sends a message and returns the reply, or raises WorkerLost or MachineLost."""

    def end(self) -> None: ...


Launcher = Callable[[], Process]


@dataclass(frozen=True)
class WorkerPool:
    """The launchers of a search's processes. Where it has none, the processes run on this machine."""

    compiling: Sequence[Launcher] = ()
    measuring: Sequence[Launcher] = ()  # each has a GPU of its own
    target: Target | None = None  # of those GPUs
    notes: tuple[str, ...] = ()


class Worker(Generic[ObjectT]):
    """Makes an object in another process, and calls its methods there.

    Calls come from one thread; `close` may come from any. NautilusError and CompilerBug cross over as they are.
    """

    def __init__(self, make: Callable[[], ObjectT], launch: Launcher | None = None) -> None:
        self._make, self._launch = make, launch or LocalProcess
        self._process: Process | None = None
        self._closed = False
        self._lock = threading.Lock()

    def start(self, timeout: float = _START_TIMEOUT) -> None:
        """Makes the process and its object, unless they are there."""
        with self._lock:
            if self._closed:
                raise WorkerLost("the search has ended")
            if self._process:
                return
            self._process = process = self._launch()
        try:
            _ask(process, self._make, timeout)
        except BaseException:
            self.discard()
            raise

    def call(
        self,
        timeout: float,
        method: Callable[Concatenate[ObjectT, Params], ResultT],
        *args: Params.args,
        **keywords: Params.kwargs,
    ) -> ResultT:
        self.start()
        process = self._process
        if process is None:
            raise WorkerLost("the search has ended")
        try:
            return cast(ResultT, _ask(process, (method.__name__, args, keywords), timeout))
        except WorkerLost:
            self.discard()
            raise

    def discard(self) -> None:
        """Ends the process. The next call starts another."""
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.end()

    def close(self) -> None:
        """Ends the process for good."""
        with self._lock:
            self._closed = True
        self.discard()


def _ask(process: Process, request: object, timeout: float) -> object:
    value, error = pickle.loads(process.exchange(pickle.dumps(request), timeout))
    if error:
        raise error
    return value


def child_command(main: Callable[..., None], *args: str) -> list[str]:
    """Returns the command that calls a function in a new interpreter, with this one's path for modules."""
    start = f"from {main.__module__} import {main.__name__} as main; main(*sys.argv[2:])"
    boot = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); {start}"
    return [sys.executable, "-P", "-c", boot, json.dumps([str(entry) for entry in sys.path]), *args]


class LocalProcess:
    """A worker's process on this machine. Messages go through its standard input and output."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        self._child = subprocess.Popen(
            child_command(serve),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # or each worker starts a thread for every core
            start_new_session=True,  # Ctrl-C is for the parent
        )
        self._in_use = threading.Lock()

    def exchange(self, message: bytes, timeout: float) -> bytes:
        assert self._child.stdin and self._child.stdout
        late = threading.Event()

        def expire() -> None:
            late.set()
            self._child.kill()

        timer = threading.Timer(timeout, expire)
        timer.daemon = True
        with self._in_use:
            timer.start()
            try:
                _send(self._child.stdin, message)
                reply = pickle.load(self._child.stdout)
            except (OSError, ValueError, EOFError, pickle.UnpicklingError):
                reply = None
            finally:
                timer.cancel()
            if late.is_set():
                raise WorkerTimeout(f"no answer after {timeout:.1f} s")
            if reply is None:
                raise WorkerLost(self._cause_of_exit())
        return cast(bytes, reply)

    def end(self) -> None:
        """Kills the process without waiting: the driver can take seconds to release one whose kernel hangs."""
        self._child.kill()
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self) -> None:
        self._child.wait()
        with self._in_use:
            for stream in (self._child.stdin, self._child.stdout, self._log):
                with suppress(OSError):
                    cast(IO[bytes], stream).close()

    def _cause_of_exit(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        lines: list[str] = []
        if not self._log.closed:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"the worker process ended with status {self._child.returncode}", *lines[-1:]])


def _send(stream: IO[bytes], message: bytes) -> None:
    pickle.dump(message, stream)
    stream.flush()


def serve() -> None:
    """The main function of a worker's process. The first request makes the object, and the others call its methods."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not reach the parent as a reply
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    served: Any = None
    while True:
        message = requests.get()
        value: object = None
        error: Exception | None = None
        try:
            if served is None:
                served = pickle.loads(message)()
            else:
                name, args, keywords = pickle.loads(message)
                value = getattr(served, name)(*args, **keywords)
        except (NautilusError, CompilerBug) as known:
            error = known
            if isinstance(known, CompilerBug):
                known.add_note(traceback.format_exc())
        except Exception:
            error = RemoteError(traceback.format_exc().strip())
        _send(replies, pickle.dumps((value, error)))


def _listen(stream: IO[bytes], requests: "queue.SimpleQueue[bytes]") -> None:
    """Reads requests, and exits when the parent does.

    It has a thread of its own, so that this works even while a kernel hangs.
    """
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(0)
