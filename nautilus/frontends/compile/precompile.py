"""Schedules, compiles and tunes the kernels of a plan ahead of its first run."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from nautilus.api.variants import Variant
from nautilus.errors import CompilerBug, NautilusError, ProgramError, ScheduleError, TuningError
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.run import Runner
from nautilus.runtime.cache import cached_binary
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.tuners.budget import Budget
from nautilus.tuners.cost.roofline import estimate
from nautilus.tuners.space import works_of

_LEAST_SECONDS = 4.0  # a shorter search hardly gets past starting its workers


@dataclass(frozen=True)
class KernelReport:
    """A def, for one layout of its arrays."""

    name: str
    calls: int  # in a run
    functions: tuple[str, ...]  # that a call launches, as a profiler names them
    seconds: float  # of one call
    measured: bool  # by tuning on a GPU; otherwise the time is an estimate


class Refused(Exception):
    """The compiler cannot make some pieces."""

    def __init__(self, errors: Mapping[str, NautilusError | CompilerBug]) -> None:
        super().__init__(errors)
        self.errors = errors  # by the name of the def


def prepare(runner: Runner, sizes: Mapping[str, int], binaries: bool, seconds: float = 0) -> list[KernelReport]:
    """Makes `binaries` unless the emulator will run the code, and tunes for about `seconds` in all.

    Samples are made one at a time, so that they take little memory.
    """
    errors: dict[str, NautilusError | CompilerBug] = {}
    found, pending = [], list[tuple[str, Future[Any]]]()
    with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL, so it works while the next is scheduled
        for piece, kernel, inputs, outputs, calls in runner.samples(sizes):
            try:
                instance, variant = kernel._scheduled(*inputs, out=outputs)
            except (ProgramError, ScheduleError, CompilerBug) as error:
                errors[piece.name] = error
                continue
            functions = tuple(launch.function for launch in variant.module.launches)
            found.append(KernelReport(piece.name, calls, functions, *_time(variant, instance.sizes)))
            if binaries:
                pending.append((piece.name, pool.submit(cached_binary, variant.module.source, variant.module.target)))
    for name, future in pending:
        try:
            future.result()
        except CompilerBug as error:
            errors[name] = error
    if errors:
        raise Refused(errors)
    return _tuned(runner, sizes, found, seconds) if seconds else found


def _time(variant: Variant, sizes: Mapping[str, int]) -> tuple[float, bool]:
    problem, choice, record = variant.problem, variant.choice, variant.choice.record
    if record and record.measured and not choice.borrowed:
        return record.seconds, True
    works = works_of(problem, apply_schedule(problem, choice.schedule), sizes)
    return sum(estimate(work, problem.target).seconds for work in works if work.tasks), False


def shares(weights: Sequence[float], seconds: float) -> list[float]:
    """The time for each search, by its weight. The lightest get none, rather than too little to be of use."""
    chosen = sorted((at for at, weight in enumerate(weights) if weight > 0), key=lambda at: -weights[at])
    chosen = chosen[: max(1, int(seconds / (2 * _LEAST_SECONDS)))]
    base = min(_LEAST_SECONDS, seconds)
    spare, total = seconds - base * len(chosen), sum(weights[at] for at in chosen)
    return [base + spare * weight / total if at in chosen else 0 for at, weight in enumerate(weights)]


def fill_for_tuning(piece: Piece, inputs: Sequence[Any]) -> None:
    """A search draws its own floats. With these, masks keep everything and indices are valid."""
    for array, place in zip(inputs, piece.inputs, strict=True):
        if not place.root.dtype.is_float:
            array[...] = place.root.dtype.kind == "bool"


def _tuned(runner: Runner, sizes: Mapping[str, int], found: list[KernelReport], seconds: float) -> list[KernelReport]:
    """What a GPU has measured before is not tuned again, so each new budget goes to the kernels that are left."""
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
