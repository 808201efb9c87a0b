"""Runs each job in a process of its own, so that one that is slow, outdated or fatal costs the server nothing."""

import asyncio
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NamedTuple

from nautilus.errors import PLEASE_REPORT
from nautilus.lsp.reports import Report


class Job(NamedTuple):
    """A function that returns a Report. It is given by name, so that the server need not import the compiler."""

    module: str
    function: str
    seconds: int  # after which it is given up
    niceness: int


CHECK = Job("nautilus.lsp.checks", "check_unit", 60, 0)
PLACE = Job("nautilus.lsp.placements", "place_unit", 300, 10)


class Workers:
    """Runs jobs in workers that are forked from a server process, which has the compiler loaded.

    That process also loads the modules in `preload`. They are those that the main script imports, which each worker
    would otherwise import again.
    """

    def __init__(self, preload: Sequence[str] = ()) -> None:
        # That process starts in the user's folder, where a file such as random.py must not stand in for a module.
        os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([*preload, "nautilus.lsp.preload"])
        self._loading: asyncio.Future[None] | None = None

    async def run(self, job: Job, *arguments: object) -> Report:
        """Runs a job. Cancelling this kills its process."""
        if self._loading is None:  # the first start blocks until all is loaded
            self._loading = asyncio.get_running_loop().run_in_executor(None, self._context.Process().start)
        await asyncio.wait([self._loading])
        receiver, sender = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_work, args=(sender, job, arguments), daemon=True)
        with receiver:
            try:
                with sender:
                    process.start()
            except (OSError, EOFError) as error:
                return Report(failure=f"no process could be started for the compiler: {error}")
            try:
                await _readable(receiver.fileno())
                report: Report = receiver.recv()
                return report
            except (OSError, EOFError):
                await _readable(process.sentinel)
                if process.exitcode == -signal.SIGALRM:
                    return Report(failure=f"the compiler was stopped after {job.seconds} seconds")
                return Report(failure=f"the compiler's process ended with status {process.exitcode}")
            finally:
                if process.is_alive():
                    process.kill()


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def _work(sender: Connection, job: Job, arguments: Sequence[object]) -> None:
    """Runs a job and sends its report. It is the main function of a worker."""
    signal.alarm(job.seconds)  # it also ends a worker whose server was killed
    os.nice(job.niceness)
    try:
        sender.send(getattr(import_module(job.module), job.function)(*arguments))
    except Exception as error:
        traceback.print_exc()
        sender.send(Report(failure=f"{type(error).__name__}: {error}\n{PLEASE_REPORT}"))
