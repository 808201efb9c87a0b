"""Runs a program on coarse random values, whose sums and products are exact, and holds it to the reference."""

import math
import re
from pathlib import Path

import numpy as np

import nautilus
from nautilus.lang.sema.bind import bind
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Chooser
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.select import select
from nautilus.targets import TARGETS
from nautilus.tuners.measure.inputs import random_inputs
from nautilus.tuners.space import LOCAL_SEARCH_TRIALS, SearchSpace

EXAMPLES = Path(__file__).parents[1] / "examples"
MATMUL = (EXAMPLES / "matmul.nau").read_text()
_TOLERANCE = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2e-5, "float64": 1e-11}


def example(file):
    return (EXAMPLES / f"{file}.nau").read_text()


def scheduled(text, directives, kernel="matmul"):
    return f"{text}\nschedule {kernel} {{\n{directives}\n}}\n"


def problem_of(text, kernel=None, target="sm_90a", dynamic=(), math="ieee", **given):
    """The problem for dense arrays, and what the text says of its schedule."""
    program = parse(text)
    definition = program.definition(kernel)
    algorithm = specialize(program, definition, bind(program, definition, {}, given), dynamic)
    problem = Problem.dense(algorithm, TARGETS[target], math)
    return problem, select([block for block in program.schedules if block.kernel.text == definition.name], problem)


def space_of(text, kernel=None, local_trials=LOCAL_SEARCH_TRIALS, typical=None, **options):
    problem, partial = problem_of(text, kernel, **options)
    return problem, SearchSpace(problem, partial, typical, local_trials=local_trials, breadth=math.inf)


def completed(text, kernel=None, sketch=None, values=None, fusion=None, **options):
    """A completed schedule, as text. With a `fusion`, it is the first guess that fuses that way."""
    problem, space = space_of(text, kernel, **options)
    if fusion:
        return print_schedule(complete(*problem_of(text, kernel, **options), f"plain+{fusion}", Chooser())[0], problem)
    return print_schedule(space.schedule(space.candidate(sketch, values or {}) if sketch else space.default), problem)


def inputs_of(text, kernel=None, seed=0, **given):
    arrays = random_inputs(problem_of(text, kernel, **given)[0].algorithm, seed)
    coarse = (np.round(a.astype(np.float32) * 4) / 4 if a.dtype.kind not in "biu" else a for a in arrays.values())
    return [np.asarray(new).astype(old.dtype) for new, old in zip(coarse, arrays.values(), strict=True)]


def assert_close(found, expected, loosen=1):
    for got, want in zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True):
        assert got.shape == want.shape
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
            continue
        want, tolerance = want.astype(np.float64), _TOLERANCE[got.dtype.name] * loosen
        typical = np.abs(want[np.isfinite(want)]).mean() if np.isfinite(want).any() else 0
        np.testing.assert_allclose(got.astype(np.float64), want, rtol=tolerance, atol=tolerance * (typical + 1e-3))


def kernels_in(source):
    """Those that do the work, without the ones that clear the flag of the fallback and wait for it.

    A batch counts as the kernels in it.
    """
    names = re.findall(r"(?:__global__ .*|// \d+ x) (\w+)\(?\n", source)
    return sum(not re.search(r"_(reset|fallback\d*|and_\d+_more\d*)$", name) for name in names)


def check(text, kernel=None, device="cpu", target="sm_90a", dynamic=(), math="ieee", **given):
    """Returns the CUDA that ran."""
    run = nautilus.parse(text, kernel, device=device, target=target, dynamic=dynamic, math=math).given(**given)
    arrays = inputs_of(text, kernel, **given)
    expected = run.reference(*arrays)  # first, for a call may update its inputs
    assert_close(run(*arrays), expected)
    return run.source(*arrays)
