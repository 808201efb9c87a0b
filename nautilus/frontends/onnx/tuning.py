"""Tunes the kernels of a model, with the most time for those that take the most."""

import warnings
from collections.abc import Callable, Sequence

from nautilus.errors import ArgumentError, TuningError, suggest
from nautilus.frontends.compile.precompile import fill_for_tuning, shares
from nautilus.frontends.onnx.compiler import ModelCompiler, prepared
from nautilus.frontends.onnx.devices import ArrayDevice
from nautilus.frontends.onnx.instances import GivenInput
from nautilus.lang.ir.builtins import count
from nautilus.tuners.budget import Budget
from nautilus.tuners.results import TuneResult

_SECONDS = 60.0  # for a whole model, if no budget is given


def tune(
    compiler: ModelCompiler,
    given: Sequence[GivenInput],
    tuner: str,
    budget: Budget,
    seed: int,
    only: str | None = None,
    report: Callable[[str], None] = lambda text: None,
) -> list[tuple[str, TuneResult]]:
    """Tunes a model's kernels.

    The trials are for each kernel, and the seconds for all. Ctrl-C ends it with the results so far.
    """
    if budget.trials == budget.seconds == float("inf"):
        budget = Budget(seconds=_SECONDS, start=budget.start)
    instance = compiler.instance(given)
    runner, sizes = compiler.runner(instance, ArrayDevice()), instance.sizes(given)
    found = prepared(runner, sizes, binaries=False)
    check_kernel_name(only, [kernel.name for kernel in found])
    # What a GPU has measured is not tuned again unless it is named, so each new budget goes to what is left.
    weights = [k.seconds * k.calls if (k.name == only if only else not k.measured) else 0 for k in found]
    is_timed = budget.seconds < float("inf")
    planned = shares(weights, max(budget.seconds_left, 1.0)) if is_timed else weights
    report(f"tuning {count(len(planned) - planned.count(0), 'kernel')} of {len(found)}")
    results: list[tuple[str, TuneResult]] = []
    failures: dict[str, TuningError] = {}
    for at, (piece, kernel, inputs, outputs, _) in enumerate(runner.samples(sizes)):
        if not planned[at] or (results and not budget.seconds_left):
            continue
        fill_for_tuning(piece, inputs)
        seconds = max(budget.seconds_left * planned[at] / sum(planned[at:]), 1.0) if is_timed else None
        trials = None if budget.trials == float("inf") else int(budget.trials)
        try:
            result = kernel.tune(*inputs, out=outputs, tuner=tuner, trials=trials, seconds=seconds, seed=seed)
        except TuningError as error:
            failures[piece.name] = error
            continue
        results.append((piece.name, result))
        report(f"{piece.name}: {result}")
        if result.interrupted:
            break
    for name, failure in failures.items():
        if not results:  # then the cause is hardly in one kernel
            raise failure
        warnings.warn(f"{name} is not tuned: {failure.message}", RuntimeWarning, stacklevel=1)
    return results


def check_kernel_name(name: str | None, known: Sequence[str]) -> None:
    if name is not None and name not in known:
        raise ArgumentError(f"at these sizes the model has no kernel {name}", hint=suggest(name, known))
