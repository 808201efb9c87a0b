"""The fuzzer. NAUTILUS_FUZZ=5000 draws that many cases, in place of the usual few."""

import itertools
import math
import os
import random
import re
from contextlib import suppress

import numpy as np
import pytest
from fuzz.awkward import draw_awkward
from fuzz.drawing import draw_case
from fuzz.families import Gambler, draw_family
from fuzz.interpreter import interpret
from fuzz.recurrences import FAMILIES, draw_recurrence
from fuzz.seeds import seeds
from fuzz.selected import draw_selected
from fuzz.ways import draw_stencil, draw_way
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_close, inputs_of, problem_of, space_of

import nautilus
from nautilus.codegen.ir.layout import registers
from nautilus.codegen.ir.tile import Map, Reduce, SerialLoop, Sync, SyncKind, walk
from nautilus.codegen.ir.verify import verify_function, verify_kernel
from nautilus.codegen.lower import THREAD_PASSES, TILE_PASSES, lower, lower_versions, tile_program
from nautilus.codegen.passes.feasibility import checked_resources
from nautilus.codegen.passes.warp_specialize import specialize_warps
from nautilus.codegen.to_threads.distribute import distribute
from nautilus.codegen.to_tiles.kernels import build_tiles
from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.evaluate import cast_array
from nautilus.lang.ir.expr import TRUE
from nautilus.schedule.alignment import aligned_version
from nautilus.schedule.completion import complete
from nautilus.schedule.directives import FORMS
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.printer import print_schedule

LONG = int(os.environ.get("NAUTILUS_FUZZ", "0"))
# A legal schedule may pad and recompute without end. Past these it is lowered, but not run.
MOST_POINTS, MOST_STEPS, MOST_BYTES = 3e7, 3e3, 1 << 27
FEW_REPAIRS = math.inf if LONG else 3


def _typical(case):
    """A schedule must serve sizes other than those that it was made for."""
    rng = random.Random(case.text)
    return {name: rng.choice([1, 24, 64, 200, case.given[name]]) for name in case.dynamic if rng.random() < 0.7}


def _completion(text, case, rng=None, repairs=math.inf):
    """A first guess, or with `rng` any candidate. None, after checking the error, if the schedule is refused.

    A sketch that breaks a limit gets so many `repairs`.
    """
    try:
        options = {"target": case.target, "dynamic": case.dynamic, "math": case.math, "typical": _typical(case)}
        problem, space = space_of(text, local_trials=0, **options, **case.given)
        repaired = space._repaired
        space._repaired = lambda name, start, trials: repaired(name, start, min(trials, repairs))
        return problem, space.schedule(space.sample(rng) if rng else space.default)
    except ScheduleError as error:
        assert error.span is not None, error
        return None


def _size(problem, schedule, sizes):
    """How many steps the blocks take, and how many points their threads visit."""

    def count(body, threads):
        found = np.zeros(2)
        for node in body:
            if isinstance(node, SerialLoop):
                found += count(node.body, threads) * largest(node.extent)
            elif isinstance(node, Map | Reduce):
                found += 1, threads * (registers(node.layout) + 20)
        return found

    total = np.zeros(2)
    for kernel in tile_program(apply_schedule(problem, schedule)):
        ranges = kernel.ranges() | {name: (size, size) for name, size in sizes.items()}
        largest = lambda extent, ranges=ranges: max(ranges.bounds(extent)[1], 0)  # noqa: E731
        total += count(kernel.body, kernel.config.threads) * math.prod(largest(x) for _, x in kernel.grid)
    return total


def _check_passes(problem, schedule, case, arrays, expected, is_short):
    """Each form is verified after each pass, and tile programs are run for as long as they have one role."""
    algorithm, kernels = problem.algorithm, list(build_tiles(apply_schedule(problem, schedule)))
    has_clusters = any(
        isinstance(x, Sync) and x.kind == SyncKind.CLUSTER_BARRIER for kernel in kernels for x in walk(kernel.body)
    )
    for run in TILE_PASSES:
        if run is specialize_warps and is_short and "arg" not in case.algorithm and not has_clusters:
            inputs = dict(zip((tensor.name for tensor in algorithm.inputs), arrays, strict=True))
            memory = interpret(kernels, inputs, case.given)
            found = tuple(cast_array(memory[tensor.name], tensor.dtype) for tensor in algorithm.outputs)
            wanted = expected if isinstance(expected, tuple) else (expected,)
            assert_close(tuple(x.reshape(y.shape) for x, y in zip(found, wanted, strict=True)), wanted, loosen=8)
        kernels = [run(kernel) for kernel in kernels]
        for kernel in kernels:
            verify_kernel(kernel, ())
    for kernel in kernels:
        function = distribute(kernel, checked_resources(kernel, problem.target), problem)
        for run in THREAD_PASSES:
            function = run(function)
            verify_function(function)


def check_case(case, rng, device="cpu"):
    """Whether the case ran."""
    found = _completion(case.text, case, rng if rng.random() < 0.5 else None)
    return found is not None and _check_schedule(*found, case, rng, device)


def check_family(rng, device="cpu", draw=draw_family):
    """Whether the case ran. Only a limit of the hardware may refuse what the rules propose."""
    case, sketch = draw(rng)
    problem, partial = problem_of(case.text, None, case.target, case.dynamic, case.math, **case.given)
    for _ in range(8):
        with suppress(nautilus.errors.LimitError):
            schedule, _ = complete(problem.at(_typical(case)), partial, sketch, Gambler(rng=rng))
            lower(problem, schedule)
            return _check_schedule(problem, schedule, case, rng, device)
    return False


def _arrays(case, algorithm, rng):
    drawn = inputs_of(case.algorithm, seed=rng.randrange(100), **case.given)
    arrays = dict(zip((tensor.name for tensor in algorithm.inputs), drawn, strict=True)) | case.tables
    if case.poisoned:
        arrays[case.poisoned].flat[rng.randrange(arrays[case.poisoned].size)] = np.nan
    return list(arrays.values())


def _check_schedule(problem, schedule, case, rng, device):
    text = print_schedule(schedule, problem)
    try:
        module = lower(problem, schedule)
    except nautilus.errors.LimitError as error:
        assert error.span is not None, error
        return False
    options = {"device": device, "target": case.target, "dynamic": case.dynamic, "math": case.math}
    kernel = nautilus.parse(f"{case.algorithm}\n{text}", **options)
    arrays = _arrays(case, problem.algorithm, rng)
    instance, _ = kernel._scheduled(*arrays, out=None)
    general = instance.general  # the call's own source may also hold a version for aligned rows
    assert lower(general, kernel._variants.written(general)).source == module.source, text
    assert aligned_version(problem) or kernel.source(*arrays) == lower_versions([(problem, schedule, TRUE)]).source, (
        text
    )
    sizes = {name: case.given[name] for name in case.dynamic}
    steps, points = _size(problem, schedule, sizes)
    if points > MOST_POINTS or sum(evaluate(space.bytes, sizes) for space in module.workspaces) > MOST_BYTES:
        return False
    expected = kernel.reference(*arrays)
    is_short = steps < MOST_STEPS and points < MOST_POINTS / 10 and not case.tables  # bad ones may need the fallback
    # At a size of 0 other kernels may run than those of the plan.
    _check_passes(problem, schedule, case, arrays, expected, is_short and all(sizes.values()))
    assert_close(kernel(*arrays), expected, loosen=8)

    head, *lines, _, foot = text.splitlines()
    lines = [
        f"{d.subjects[0].text}: {re.sub(r'^ *([^ (]+:)?', '', x)}"
        for d, x in zip(schedule.directives, lines, strict=True)
    ]
    kept = rng.randint(len(lines) - schedule.added, len(lines))
    shorter = "\n".join([case.algorithm, head, *lines[:kept], foot])
    assert _completion(shorter, case, repairs=FEW_REPAIRS) or _completion(shorter, case), shorter
    holed = "\n".join([case.algorithm, head, *(line for line in lines if rng.random() < 0.8), foot])
    _completion(holed, case, repairs=FEW_REPAIRS)
    return True


@settings(
    max_examples=LONG or 60,
    derandomize=not LONG,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(rng=st.randoms(use_true_random=True))
def test_a_case_gives_the_reference_or_a_located_error(rng, device):
    check_case(draw_case(rng), rng, device)


@pytest.mark.parametrize("seed", seeds(24))
def test_a_family_gives_the_reference_under_any_forks(seed, device):
    check_family(random.Random(seed), device)


@pytest.mark.parametrize("seed", seeds(20))
def test_an_awkward_program_gives_the_reference_under_any_forks(seed, device):
    check_family(random.Random(seed), device, draw_awkward)


# In 92014, each thread has a bound of its own. In 130169, a directive asks for a tile of 2 ** 31 gathered rows.
# In 130190, a loop's bound is cached in registers, which only some sketches allow.
@pytest.mark.parametrize("seed", [*seeds(8), 92014, 130169, 130190])
def test_tiles_that_data_selects_give_the_reference_with_any_tables(seed, device):
    rng = random.Random(seed)
    check_case(draw_selected(rng), rng, device)


def test_a_schedule_that_has_fused_two_taps_is_completed():
    assert check_family(random.Random(7663))


def test_most_families_run():
    assert np.mean([check_family(random.Random(seed)) for seed in range(100, 106)]) > 0.6


def test_most_cases_are_legal():
    cases = [draw_case(random.Random(seed)) for seed in range(30)]
    assert np.mean([_completion(case.text, case) is not None for case in cases]) > 0.7


def test_cases_use_every_directive():
    awkward = (draw_awkward(random.Random(seed))[0] for seed in range(60))
    selected = (draw_selected(random.Random(seed)) for seed in range(12))
    unused = FORMS.keys() - {"when"}
    rng = random.Random(0)
    ways = [draw_way(rng, draw_recurrence(rng, family)) for family in FAMILIES * 40]
    unused -= set(re.findall(r"(\w+)\(", "\n".join([*ways, draw_stencil(rng)[0]])))
    rare_first = dict.fromkeys((0, 4, 6, 12, 84, *range(300)))  # the order only saves time
    for case in itertools.chain(awkward, selected, (draw_case(random.Random(seed)) for seed in rare_first)):
        unused -= set(re.findall(r"(\w+)\(", "\n".join(case.directives)))
        if not unused:
            break
    assert not unused
