"""Processes that benchmark on one machine compile side by side, and take turns on the card."""

import fcntl
import importlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_SHORT_TIMING = {"warmup": 2, "rep": 10}  # milliseconds for each of an autotuner's configurations


class _Turns:
    def __init__(self) -> None:
        self.waited = 0.0  # seconds, in all
        self._is_mine = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._is_mine:
            yield
            return
        with Path(tempfile.gettempdir(), f"nautilus-benchmark-{os.getuid()}.lock").open("a") as file:
            start = time.perf_counter()
            fcntl.flock(file, fcntl.LOCK_EX)
            self.waited += time.perf_counter() - start
            self._is_mine = True
            try:
                yield
            finally:
                self._is_mine = False


turn = _Turns()


@cache
def enlist_inductor() -> None:
    """It times kernels to choose among them, and on a busy card it would choose badly."""
    from torch._inductor.runtime.benchmarking import benchmarker

    timed = benchmarker.benchmark_gpu

    def in_turn(function: Callable[[], Any], *args: Any, **options: Any) -> Any:
        function()  # which may still have to compile
        with turn():
            return timed(function, *args, **options)

    vars(benchmarker)["benchmark_gpu"] = in_turn


@cache
def enlist_triton() -> None:
    """Makes Triton's autotuner compile outside a turn and time inside one, briefly, since others wait for the card."""
    testing = importlib.import_module("triton.testing")
    timed = testing.do_bench

    def in_turn(function: Callable[[], Any], *args: Any, **options: Any) -> Any:
        function()
        with turn():
            return timed(function, *args, **options if args else _SHORT_TIMING | options)

    vars(testing)["do_bench"] = in_turn
