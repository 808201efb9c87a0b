"""The fuzzer's programs and schedules again, with their outputs written over inputs that they read in many ways."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from fuzz.drawing import draw_case
from fuzz.seeds import seeds
from fuzz.test_schedules import MOST_POINTS, _completion, _size
from support import assert_close, inputs_of

import nautilus
from nautilus.codegen.ir.verify import verify_function, verify_kernel
from nautilus.codegen.lower import thread_program, tile_program
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.printer import print_schedule

_PLACES = {  # the row that each i is written to, in the program and in NumPy
    "i": lambda i, rows: i,
    "Rows[i]": lambda i, rows: rows,
    "i + 2": lambda i, rows: i + 2,
    "Rows[I - 1 - i] - Top": lambda i, rows: rows[::-1] - 1,
}


def in_place(case, rng):
    """The case with Y written over X, or over another input; with where its rows go, and the input's name."""
    place, old = rng.choice(["i", "i", *_PLACES]), rng.choice("XXXC")
    over = {"Y": old, "G": "W" if "G: T[J, J]" in case.algorithm else "V"}

    def renamed(text):
        text = re.sub(r"\b([YG]): T\[[IJ, ]+\]", r"\1", text)
        return re.sub(r"\b[YG](?=\b|_)", lambda found: f"{over[found[0]]}'", text)

    text = case.algorithm.replace(") -> (", ", C: T[I, J], Rows: i64[I]) -> (")
    text = text.replace("{\n", "{\n  Top = min(1 for k < 3)\n", 1)
    # Only a read gives an extent to an index that does not stand alone.
    text = text.replace("\n  Y[i, j] =", f"\n  Y[{place}{' + 0 * Rows[i]' * (place not in ('i', 'Rows[i]'))}, j] =")
    return replace(case, algorithm=renamed(text), directives=tuple(map(renamed, case.directives))), place, old


def check_update(rng, device):
    """Whether the case ran."""
    plain = draw_case(rng)
    case, place, old = in_place(plain, rng)
    found = _completion(case.text, case, rng if rng.random() < 0.5 else None)
    if found is None:
        return False
    problem, schedule = found
    try:
        plan = apply_schedule(problem, schedule)
        for kernel in tile_program(plan):
            verify_kernel(kernel, ())
        for function in thread_program(plan):
            verify_function(function)
    except nautilus.errors.LimitError as error:
        assert error.span is not None, error
        return False
    if _size(problem, schedule, {name: case.given[name] for name in case.dynamic})[1] > MOST_POINTS:
        return False

    *arrays, other, _ = inputs_of(case.algorithm, seed=rng.randrange(100), **case.given)
    count = case.given["I"]
    rows = np.array(rng.sample(range(-2, count + 2), count), np.int64)
    values, *others = _as_tuple(nautilus.parse(plain.algorithm).reference(*arrays))
    expected = (arrays[0] if old == "X" else other).astype(values.dtype)
    targets = _PLACES[place](np.arange(count), rows)
    is_inside = (targets >= 0) & (targets < count)
    expected[targets[is_inside]] = values[is_inside]

    options = {"device": device, "target": case.target, "dynamic": case.dynamic}
    kernel = nautilus.parse(f"{case.algorithm}\n{print_schedule(schedule, problem)}", **options)
    np.testing.assert_array_equal(_as_tuple(kernel.reference(*arrays, other, rows))[0], expected)
    results = _as_tuple(kernel(*arrays, other, rows))
    assert results[0] is (arrays[0] if old == "X" else other)
    assert_close(results, (expected, *others), loosen=8)
    return True


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("seed", seeds(40))
def test_an_update_gives_what_a_new_output_would(seed, device):
    check_update(random.Random(seed), device)


def test_most_updates_run():
    assert np.mean([check_update(random.Random(seed), "cpu") for seed in range(1000, 1008)]) > 0.6
