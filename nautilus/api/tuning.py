"""Sets up a search from a call's arguments, and runs it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path

import numpy as np

from nautilus.api.arguments import Arguments
from nautilus.api.variants import Variants, forget_schedules
from nautilus.codegen.lower import lower
from nautilus.errors import ArgumentError
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse_schedules
from nautilus.runtime.files import write_atomically
from nautilus.runtime.transfer import host_values
from nautilus.schedule.problem import Problem
from nautilus.schedule.select import schedule_in
from nautilus.targets import Target
from nautilus.tuners import driver
from nautilus.tuners.budget import Budget
from nautilus.tuners.explain.html_report import report_page
from nautilus.tuners.explain.page import check_report_path
from nautilus.tuners.measure.device import CudaDevice
from nautilus.tuners.measure.harness import Setup
from nautilus.tuners.measure.ray_cluster import check_address, ray_pool
from nautilus.tuners.measure.reduced_problem import Resize
from nautilus.tuners.measure.workers import WorkerPool
from nautilus.tuners.protocol import DEFAULT_COST_MODEL
from nautilus.tuners.records.near_tuned import problem_to_time
from nautilus.tuners.results import Progress, TuneResult


def tune(
    variants: Variants,
    arguments: Arguments,
    tuner: str,
    budget: Budget,
    seed: object,
    progress: Callable[[Progress], None] | None,
    *,
    cost_model: str = DEFAULT_COST_MODEL,
    workers: object = None,
    report: object = None,
) -> TuneResult:
    """Checks the options of a search, runs it, and makes every kernel of this process look at the records again."""
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise ArgumentError(f"seed must be an integer, 0 or more, not {seed!r}")
    for option, name in (("tuner", tuner), ("cost_model", cost_model)):
        if not isinstance(name, str):
            message = f"{option} must be the name of a {option.replace('_', ' ')}, not {name!r}"
            raise ArgumentError(message, hint="`nautilus tuners` lists them")
    page = None if report is None else check_report_path(report)
    setup, resize = setup_of(variants, arguments, int(seed))
    target = None if variants.options.device == "cpu" else setup.problem.target
    with _worker_pool(workers, target, budget) as worker_pool:
        device = 0 if worker_pool.target else variants.options.gpu_to_tune(arguments.place)
        setup = replace(setup, problem=replace(setup.problem, target=worker_pool.target or setup.problem.target))
        make_device = None if device is None else partial(CudaDevice, device)
        written = variants.written(setup.problem, setup.sizes)
        try:
            result = driver.tune(setup, written, resize, make_device, tuner, budget, progress, cost_model, worker_pool)
        finally:
            forget_schedules()
    if page is None:
        return result
    return _reported(result, page, problem_to_time(setup.problem, written, setup.sizes), tuner, cost_model)


def setup_of(variants: Variants, arguments: Arguments, seed: int) -> tuple[Setup, Resize]:
    """Gives what a search needs to know of a call, and a function that makes its algorithm at other sizes."""
    bound = variants.bind_call(arguments)
    problem, bindings = bound.problem, bound.bindings
    static, scalars = variants.static(bindings), variants.scalars(arguments, bindings)
    # Integers and bools may decide how much work there is. Floats are drawn at random: zeros would hide wrong code.
    inputs = {
        name: np.array(host_values(argument.array, argument.library))
        for name, argument in arguments.inputs.items()
        if not argument.array.dtype.is_float
    }

    def resize(sizes: Mapping[str, int]) -> Algorithm:
        return specialize(variants.program, variants.definition, {**bindings, **sizes})

    return Setup(problem, static, bound.sizes, scalars, inputs, seed), resize


def _worker_pool(workers: object, target: Target | None, budget: Budget) -> AbstractContextManager[WorkerPool]:
    return nullcontext(WorkerPool()) if workers is None else ray_pool(check_address(workers), target, budget.trials)


def _reported(result: TuneResult, path: Path, problem: Problem, tuner: str, cost_model: str) -> TuneResult:
    """Writes the HTML report. If that fails, the result gets a note and is still returned."""
    source = lower(problem, schedule_in(parse_schedules(result.schedule)[0], problem)).source
    try:
        text = report_page(result, problem, source, tuner, cost_model)
        write_atomically(path, text.encode(errors="replace"), is_users=True)
    except OSError as error:
        return replace(result, notes=(*result.notes, f"cannot write the report to {path}: {error.strerror or error}"))
    return replace(result, report=path)
