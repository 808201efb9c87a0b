"""The fuzzer of recurrences. NAUTILUS_FUZZ=500 draws that many cases, in place of the usual few."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from fuzz.families import Gambler
from fuzz.memoised import NeedsItself, evaluate
from fuzz.recurrences import FAMILIES, Recurrence, Statement, draw_recurrence
from fuzz.seeds import seeds
from fuzz.ways import draw_loops, draw_way
from support import assert_close, inputs_of, problem_of, space_of

import nautilus
from nautilus.api.gradient import as_tuple
from nautilus.codegen.lower import lower
from nautilus.errors import LimitError, ProgramError, ScheduleError
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.schedule.completion import complete
from nautilus.schedule.printer import print_schedule

DRAWS = 6  # of directives for one program, until some are accepted


def _drawn(seed):
    """A recurrence, its case and its arrays. If it has no order, the error is checked and the test is skipped."""
    recurrence = draw_recurrence(random.Random(seed), FAMILIES[seed % len(FAMILIES)])
    case = recurrence.case()
    print(case)
    try:
        problem_of(case.algorithm, dynamic=case.dynamic, **case.given)
        return recurrence, case, inputs_of(case.algorithm, seed=seed, **case.given)
    except ProgramError as error:
        assert error.span is not None and not recurrence.has_order, error
        pytest.skip("it has no order")


def _in_python(recurrence, arrays):
    inputs = dict(zip(recurrence.inputs, arrays, strict=True))
    dtype = next(array.dtype for name, array in inputs.items() if name != "Shift")
    return evaluate(recurrence.statements, inputs, recurrence.sizes, recurrence.outputs, dtype)


def _options(case):
    return {"target": case.target, "dynamic": case.dynamic}


def _any_schedule(case, rng):
    """The text of any sketch, with random forks and holes. Only a limit of the hardware may refuse one."""
    typical = {name: rng.choice([1, 24, 200, 5000, max(case.given[name], 1)]) for name in case.dynamic}
    problem, space = space_of(case.algorithm, local_trials=0, typical=typical, **_options(case), **case.given)
    if not space.estimate(space.default):  # at a size of 0 there is nothing to choose
        return print_schedule(space.schedule(space.default), problem)
    sketch, (_, partial) = rng.choice(space.sketches).name, problem_of(case.algorithm, **_options(case), **case.given)
    for _ in range(4 if rng.random() < 0.5 else 0):
        with suppress(LimitError):
            schedule, _ = complete(problem.at(typical), partial, sketch, Gambler(rng=rng))
            lower(problem, schedule)
            return print_schedule(schedule, problem)
    return print_schedule(space.schedule(space.sample(rng)), problem)


def test_python_finds_an_element_that_needs_itself():
    recurrence = Recurrence(None, "f32", {"L": 3}, {"X": ("t",)}, outputs=["S"])
    recurrence.statements = [Statement("S", ("t",), ("L",), "X[t] + sum(S[k] for k < t)")]
    np.testing.assert_array_equal(_in_python(recurrence, [np.ones(3)]), [[1, 2, 4]])
    recurrence.statements = [Statement("S", ("t",), ("L",), "pad(S[t - 1], 0) + pad(S[t + 1], 0)")]
    with pytest.raises(NeedsItself):
        _in_python(recurrence, [np.ones(3)])


@pytest.mark.parametrize("seed", seeds(56))
def test_the_reference_gives_what_python_does(seed):
    recurrence, case, arrays = _drawn(seed)
    found, expected = as_tuple(nautilus.parse(case.algorithm).reference(*arrays)), _in_python(recurrence, arrays)
    if recurrence.is_float:  # it gives them in f64
        found = tuple(x.astype(arrays[0].dtype) for x in found)
    assert_close(found, expected)


@pytest.mark.parametrize("seed", seeds(7))
def test_the_default_schedule_gives_what_python_does(seed, device):
    recurrence, case, arrays = _drawn(seed)
    kernel = nautilus.parse(case.algorithm, device=device, **_options(case))
    assert_close(as_tuple(kernel(*arrays)), _in_python(recurrence, arrays), loosen=4)


@pytest.mark.parametrize("seed", seeds(7))
def test_any_sketch_gives_what_python_does(seed, device):
    recurrence, case, arrays = _drawn(seed + 700)
    print(schedule := _any_schedule(case, random.Random(seed)))
    kernel = nautilus.parse(f"{case.algorithm}\n{schedule}", device=device, **_options(case))
    assert_close(as_tuple(kernel(*arrays)), _in_python(recurrence, arrays), loosen=4)


@pytest.mark.parametrize("seed", seeds(7))
def test_directives_are_refused_or_give_what_python_does(seed, device):
    (recurrence, case, arrays), rng = _drawn(seed + 1400), random.Random(seed)
    for _ in range(DRAWS):
        lines = [draw_way(rng, recurrence)] if rng.random() < 0.8 else []
        lines += [draw_loops(rng, recurrence) for _ in range(rng.choice((0, 0, 1, 2) if lines else (1, 2)))]
        print(lines)
        try:
            kernel = nautilus.parse(replace(case, directives=tuple(lines)).text, device=device, **_options(case))
            found = as_tuple(kernel(*arrays))
        except ScheduleError as error:
            assert error.span is not None, error
        else:
            assert_close(found, _in_python(recurrence, arrays), loosen=4)
            return
    pytest.skip("each schedule was refused")


@pytest.mark.parametrize("seed", seeds(3))
def test_a_gradient_runs_as_its_reference_does(seed, device):
    recurrence, case, arrays = _drawn(seed + 2100)
    if not recurrence.is_float:
        pytest.skip("it has no gradient")
    rng, dtype = np.random.default_rng(seed), "f64" if case.given["T"] == "f64" else "f32"
    kernel = nautilus.parse(case.algorithm, device=device, **_options(case)).given(**case.given | {"T": dtype})
    number = DTYPES[dtype].long_name
    # Coarse values would lie on the kink of a `min` or an `abs`, where a rounding decides the slope.
    arrays = [np.asarray(x + rng.uniform(-0.1, 0.1, x.shape), number) if x.dtype.kind != "i" else x for x in arrays]
    arrays += [np.asarray(rng.standard_normal(y.shape), number) for y in as_tuple(kernel.reference(*arrays))]
    backward = kernel.gradient()
    assert_close(backward(*arrays), backward.reference(*arrays), loosen=50)
