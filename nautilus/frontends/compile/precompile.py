"""Schedules, compiles and tunes the kernels of a plan ahead of its first run."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nautilus.api.compile_server import compile_ahead
from nautilus.api.variants import Variant
from nautilus.errors import CompilerBug, NautilusError, ProgramError, ScheduleError, TuningError
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.compile.summary import KernelSummary
from nautilus.runtime.cache import cached_binary
from nautilus.tuners.budget import Budget

_LEAST_SECONDS = 4.0  # a shorter search hardly gets past starting its workers


class Refused(Exception):
    """The compiler cannot make some pieces."""

    def __init__(self, errors: Mapping[str, NautilusError | CompilerBug]) -> None:
        super().__init__(errors)
        self.errors = errors  # by the name of the def


def prepare(runner: Runner, sizes: Mapping[str, int], binaries: bool, seconds: float = 0) -> list[KernelSummary]:
    """Schedules each distinct call of a run, makes its machine code if `binaries`, and tunes for about `seconds`."""
    errors: dict[str, NautilusError | CompilerBug] = {}
    calls = []
    for piece, kernel, inputs, outputs, count in runner.samples(sizes):  # one at a time, so they take little memory
        with _noting(errors, piece.name):
            calls.append((piece.name, kernel._variants, kernel._bound(*inputs, out=outputs), count))
    compile_ahead([(variants, call) for _, variants, call, _ in calls], binaries)
    found, pending = [], list[tuple[str, Future[Any]]]()
    with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL, so it works while the next is scheduled
        for name, variants, call, count in calls:
            with _noting(errors, name):
                variant = variants.variant(call)
                functions = tuple(launch.function for launch in variant.module.launches)
                found.append(KernelSummary(name, count, functions, *_time(variant, call.sizes)))
                if binaries:
                    pending.append((name, pool.submit(cached_binary, variant.module.source, variant.module.target)))
    for name, future in pending:
        with _noting(errors, name):
            future.result()
    if errors:
        raise Refused(errors)
    return _tuned(runner, sizes, found, seconds) if seconds else found


@contextmanager
def _noting(errors: dict[str, NautilusError | CompilerBug], name: str) -> Iterator[None]:
    """Notes why a def does not compile, so that the others can still be tried."""
    try:
        yield
    except (ProgramError, ScheduleError, CompilerBug) as error:
        errors[name] = error


def _time(variant: Variant, sizes: Mapping[str, int]) -> tuple[float, bool]:
    """The seconds of one call, and whether they were measured."""
    record = variant.choice.record
    if record and record.measured and not variant.choice.borrowed:
        return record.seconds, True
    return variant.estimated_seconds(sizes), False


def shares(weights: Sequence[float], seconds: float) -> list[float]:
    """Divides the seconds among searches by their weights.

    The lightest get none, rather than too little to be of use.
    """
    chosen = sorted((at for at, weight in enumerate(weights) if weight > 0), key=lambda at: -weights[at])
    chosen = chosen[: max(1, int(seconds / (2 * _LEAST_SECONDS)))]
    base = min(_LEAST_SECONDS, seconds)
    spare, total = seconds - base * len(chosen), sum(weights[at] for at in chosen)
    return [base + spare * weight / total if at in chosen else 0 for at, weight in enumerate(weights)]


def fill_for_tuning(piece: Piece, inputs: Sequence[Any]) -> None:
    """Sets the bools and integers of a sample so that masks keep all and indices are valid.

    A search draws its own floats.
    """
    for array, place in zip(inputs, piece.inputs, strict=True):
        if not place.root.dtype.is_float:
            array[...] = place.root.dtype.kind == "bool"


def _tuned(runner: Runner, sizes: Mapping[str, int], found: list[KernelSummary], seconds: float) -> list[KernelSummary]:
    """Tunes the heaviest kernels. Those that a GPU has measured are left out, so a new budget goes to the next ones."""
    budget = Budget(seconds=seconds)
    planned = shares([0 if kernel.measured else kernel.seconds * kernel.calls for kernel in found], seconds)
    for at, (piece, kernel, inputs, outputs, _) in enumerate(runner.samples(sizes)):
        if planned[at] and (share := budget.seconds_left * planned[at] / sum(planned[at:])) > 0:
            fill_for_tuning(piece, inputs)
            try:
                result = kernel.tune(*inputs, out=outputs, seconds=share)
            except TuningError as error:
                warnings.warn(f"{piece.name} is not tuned: {error.message}", RuntimeWarning, stacklevel=1)
                continue
            if result.interrupted:
                raise KeyboardInterrupt
            found[at] = replace(found[at], seconds=result.seconds, measured=result.measured)
    return found
