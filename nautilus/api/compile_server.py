"""Compiles many kernels side by side in other processes, which leave what they make in the cache folder.

The server is a new interpreter, so it is safe after CUDA has started and in a script with no main guard. It imports the
compiler once, and forks a process for each core whenever there is work. It only fills the cache: whatever it fails to
make, the caller then makes itself, and so meets the error or the warning at first hand.
"""

import gc
import os
import pickle
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from nautilus.api.loading import checked_program, program_entry
from nautilus.api.options import Options
from nautilus.api.variants import BoundCall, Variants
from nautilus.lang.syntax.ast import Program
from nautilus.runtime.cache import cache_dir, cached_binary, records_dir

_FEWEST_JOBS = 3  # fewer are done in about the time that the server takes to start
_MOST_PROCESSES = 32  # each takes some 200 MB while NVRTC runs
_SECONDS_FOR_A_JOB = 300.0  # far beyond any kernel: it only ends a server that hangs


def start_server() -> None:
    """Starts the server in the background, if there are cores for it, so that it is ready when the work comes."""
    if _cores() > 1:
        _client(os.getpid())


def parse_ahead(texts: Mapping[str, str], options: Options) -> None:
    """Puts in the cache the checked program of each file's text, and its algorithm for all sizes dynamic."""
    missing = {file: text for file, text in texts.items() if not program_entry(text, file).exists()}
    _run([partial(_parse, text, file, options) for file, text in missing.items()])


def compile_ahead(calls: Sequence[tuple[Variants, BoundCall]], binaries: bool) -> None:
    """Puts in the cache the code and the estimate of each call, and with `binaries` its machine code too."""
    missing = [(variants, call) for variants, call in calls if not variants.has_code_for(call)]
    missing.sort(key=lambda pair: _likely_effort(pair[1]), reverse=True)  # so that no long one is left for the end
    _run([partial(_compile, x.program, x.definition.name, x.options, call, binaries) for x, call in missing])


def _parse(text: str, file: str, options: Options) -> None:
    program = checked_program(text, file)
    definition = program.definition()
    Variants(program, definition, replace(options, dynamic=definition.sizes)).algorithm({})


def _compile(program: Program, kernel: str, options: Options, call: BoundCall, needs_binary: bool) -> None:
    variant = Variants(program, program.definition(kernel), options).variant(call)
    variant.estimated_seconds(call.sizes)
    if needs_binary:
        cached_binary(variant.module.source, variant.module.target)


def _likely_effort(call: BoundCall) -> tuple[int, int]:
    """Orders calls by their reductions' loops, which give the rules most to decide, and then by their stages."""
    stages = call.general.algorithm.stages
    return sum(len(stage.reduction.ranges) for stage in stages if stage.reduction), len(stages)


def _run(jobs: Sequence[Callable[[], None]]) -> None:
    """Has the server run the jobs, unless it would gain nothing."""
    if len(jobs) < _FEWEST_JOBS or _cores() == 1:
        return
    pickles = []
    for job in jobs:
        with suppress(RecursionError):  # too deep for pickle
            pickles.append(pickle.dumps(job))
    _client(os.getpid()).run(pickles)


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)


class _Client:
    """This process's end of its server. Requests take turns."""

    def __init__(self) -> None:
        from nautilus.tuners.measure.workers import Worker

        self._worker: Worker[_Server] = Worker(_Server)
        self._turn = threading.Lock()
        self._turn.acquire()
        threading.Thread(target=self._start, name="nautilus-compile-server", daemon=True).start()

    def _start(self) -> None:
        try:
            with suppress(Exception):  # the first request starts it again
                self._worker.start()
        finally:
            self._turn.release()

    def run(self, jobs: list[bytes]) -> None:
        from nautilus.tuners.measure.workers import RemoteError, WorkerLost

        folders = {"NAUTILUS_CACHE": str(cache_dir()), "NAUTILUS_RECORDS": str(records_dir())}
        with self._turn:
            try:
                self._worker.call(_SECONDS_FOR_A_JOB * len(jobs), _Server.run, jobs, _cores(), folders)
            except (WorkerLost, RemoteError, OSError) as error:
                cause = str(error).splitlines()[-1]
                warnings.warn(f"kernels are compiled one at a time: {cause}", RuntimeWarning, stacklevel=1)
            except BaseException:  # as after Ctrl-C; its late reply would answer the next request
                self._worker.discard()
                raise


@cache
def _client(process: int) -> _Client:
    """Starts the server of a process. A forked child must not use its parent's pipes, and so gets its own."""
    return _Client()


class _Server:
    """Runs jobs in forks of the server's process, which is safe since that never starts CUDA."""

    def __init__(self) -> None:
        import nautilus.api.compiling  # noqa: F401  (once, for all that are forked)
        from nautilus.lang.syntax.parser import parse

        parse("")  # which builds the parser's tables
        gc.freeze()  # or each child's collections would copy every page

    def run(self, jobs: list[bytes], cores: int, folders: dict[str, str]) -> None:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        os.environ.update(folders)
        with ProcessPoolExecutor(min(cores, len(jobs)), multiprocessing.get_context("fork"), _end_with_server) as pool:
            list(pool.map(_run_job, jobs))


def _end_with_server() -> None:
    """Makes a forked process end as soon as the server does, which in turn ends with the user's process."""
    import multiprocessing

    def watch() -> None:
        if server := multiprocessing.parent_process():
            server.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _run_job(job: bytes) -> None:
    with warnings.catch_warnings(), suppress(Exception):  # the caller meets either again
        warnings.simplefilter("error", RuntimeWarning)
        pickle.loads(job)()
