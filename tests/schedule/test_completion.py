"""The four promises of completion, holes, the choice between blocks, and the search space."""

import math
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from support import EXAMPLES, MATMUL, assert_close, check, completed, example, problem_of, scheduled, space_of

import nautilus
from nautilus.errors import ArgumentError, ScheduleError
from nautilus.schedule.printer import print_schedule
from nautilus.tuners.space import SearchSpace

F32, BF16 = ({"T": dtype, "M": 1024, "N": 1024, "K": 512} for dtype in ("f32", "bf16"))
HEADS = {"B": 1, "H": 4, "G": 2, "S": 4096, "L": 4096, "D": 64, "causal": 1}
#: A file, a kernel, large sizes, and small ones that no tile divides.
PROGRAMS = {
    "fma": ("matmul", "matmul", F32, {"M": 37, "N": 70, "K": 19}),
    "wgmma": ("matmul", "matmul", BF16, {"M": 37, "N": 72, "K": 24}),
    "softmax": ("rows", "softmax", {"T": "bf16", "M": 4096, "N": 1024}, {"M": 3, "N": 1500}),
    "column_sum": ("rows", "column_sum", {"T": "f32", "M": 32768, "N": 512}, {"M": 301, "N": 7}),
    "blur": ("stencils", "blur", {"H": 2048, "W": 2048}, {"H": 1, "W": 301}),
    "swiglu": ("linear", "swiglu", {"M": 2048, "N": 2048, "K": 512}, {"M": 5, "N": 136, "K": 40}),
    "attention": ("attention", "attention", HEADS, {"S": 33, "L": 150}),
}


def kernel_of(text, kernel=None, **given):
    return nautilus.parse(text, kernel, device="cpu", target="sm_90a").given(**given)


def lines_of(schedule):
    """Each directive of a printed schedule with its stage, and whether it is marked as added."""
    found, label = [], ""
    for line in schedule.splitlines()[1:-2]:
        own, directive, mark = re.fullmatch(r" *(\w+: )?(.*?)( +# added)?", line).groups()
        label = own or label
        found.append((label + directive, bool(mark)))
    return found


def directives_of(schedule):
    return [directive for directive, _ in lines_of(schedule)]


def first_guess(text, kernel=None, **given):
    problem, space = space_of(text, kernel, local_trials=0, **given)
    return print_schedule(space.schedule(space.default), problem)


# 1. What the user wrote is kept.


@pytest.mark.parametrize(
    ("name", "written", "loops"),
    [
        ("fma", ["C: split(k, 7) -> ko, ki"], []),
        ("fma", ["C: tile(i, j, 24, 40) -> io, jo, ii, ji", "C: bind(jo, io, to=block)"], ["block C.jo < 26"]),
        ("fma", ["C: split(j, 48) -> jo, jt", "C: bind(jt, to=thread)"], ["thread C.jt < 48"]),
        ("fma", ["C: threads(96)"], ["96 threads"]),
        ("wgmma", ["C: tensorize(mma)"], ["# mma"]),
        ("wgmma", ["C: split(k, 32) -> ko, ki", "A: cache(shared, at=C.ko, depth=5, via=async)"], ["5, via async"]),
        ("softmax", ["Weight: compute_root()"], ["kernel Weight"]),
        ("blur", ["Out: split(y, 5) -> yo, yi", "Rows: compute_at(Out.yo)"], ["compute Rows: 7 x"]),
        ("attention", ["O: split(j, 96) -> jo, ji", "Top: roll(O.jo)", "O: lag(0)"], ["for O.ji < 96", "roll Top"]),
    ],
)
def test_what_the_user_wrote_is_kept_and_the_rest_is_marked(name, written, loops):
    file, kernel, large, _ = PROGRAMS[name]
    run = kernel_of(scheduled(example(file), "\n".join(written), kernel), kernel, **large)
    lines = lines_of(run.schedule())
    assert lines[: len(written)] == [(line, False) for line in written]
    assert {is_added for _, is_added in lines[len(written) :]} == {True}
    assert [part for part in loops if part not in run.emit("loops")] == []


def test_every_candidate_keeps_it():
    written = ["C: split(k, 16) -> ko, ki", "B: cache(shared, at=C.ko, depth=3, via=async)"]
    problem, space = space_of(scheduled(MATMUL, "\n".join(written)), **BF16)
    rng = random.Random(0)
    schedules = {print_schedule(space.schedule(space.sample(rng)), problem) for _ in range(12)}
    assert len(schedules) > 6
    assert {tuple(directives_of(schedule)[:2]) for schedule in schedules} == {tuple(written)}


def test_a_slow_order_is_not_repaired():
    text = scheduled(MATMUL, "C: split(k, 2, 2) -> ko, km, ki; reorder(ki, km)")
    assert re.findall(r"C\.(k[mi]) <", kernel_of(text, **F32).emit("loops")) == ["ki", "km"]


def test_omitted_options_are_filled_in_and_given_ones_stay():
    text = scheduled(MATMUL, "C: split(k, 64) -> ko, ki; tensorize(wgmma)\nA: cache(shared, at=C.ko, depth=3)")
    assert lines_of(kernel_of(text, **BF16).schedule())[2] == ("A: cache(shared, at=C.ko, depth=3, via=tma)", False)


def test_as_written_fills_holes_and_adds_nothing():
    text = scheduled(MATMUL, "C: split(j, ?{32}) -> jo, ji; bind(i, jo, to=block); bind(ji, to=thread)\nas_written()")
    expected = ["C: split(j, 32) -> jo, ji", "C: bind(i, jo, to=block)", "C: bind(ji, to=thread)"]
    assert lines_of(kernel_of(text, **F32).schedule()) == [(line, False) for line in expected]


# 2. The completed schedule is text.


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_printed_schedule_gives_the_same_cuda(name):
    file, kernel, large, _ = PROGRAMS[name]
    run = kernel_of(example(file), kernel, **large)
    assert run.schedule().endswith("\n  as_written()\n}\n")
    pasted = kernel_of(example(file) + run.schedule(), kernel, **large)
    assert pasted.source() == run.source()
    assert lines_of(pasted.schedule()) == [(line, False) for line in directives_of(run.schedule())]


@pytest.mark.parametrize("kernel", ["hinted", "with_holes", "register_tiled", "tiled_blur"])
def test_it_takes_the_place_of_a_partial_schedule_in_the_same_file(kernel):
    sizes = {"H": 300, "W": 500} if kernel == "tiled_blur" else {"M": 512, "N": 512, "K": 256}
    run = kernel_of(example("scheduled"), kernel, **sizes)
    assert kernel_of(example("scheduled") + run.schedule(), kernel, **sizes).source() == run.source()


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_a_trailing_run_deleted_it_completes_again(name):
    """Every run of the short schedules, and some of the long ones."""
    file, kernel, large, _ = PROGRAMS[name]
    whole = directives_of(first_guess(example(file), kernel, **large))
    for count in range(len(whole), 0, -5 if name in ("swiglu", "attention") else -1):
        again = first_guess(scheduled(example(file), "\n".join(whole[:count]), kernel), kernel, **large)
        # A cache may gain options.
        assert all(new.startswith(old[:-1]) for old, new in zip(whole[:count], directives_of(again), strict=False))
        assert sum(not is_added for _, is_added in lines_of(again)) == count


@pytest.mark.parametrize("name", ["wgmma", "softmax", "blur"])
def test_with_another_directive_deleted_it_completes_or_gets_a_located_error(name):
    file, kernel, large, _ = PROGRAMS[name]
    whole, outcomes = directives_of(first_guess(example(file), kernel, **large)), set()
    for at in range(len(whole)):
        text = scheduled(example(file), "\n".join(whole[:at] + whole[at + 1 :]), kernel)
        try:
            outcomes.add(first_guess(text, kernel, **large).splitlines()[-2].strip())
        except ScheduleError as error:
            assert error.span.line_text in whole, error
    assert outcomes == {"as_written()"}


# 3. A schedule is valid for all sizes.


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_schedule_for_large_sizes_serves_small_ones(name, device):
    file, kernel, large, small = PROGRAMS[name]
    check(example(file) + first_guess(example(file), kernel, **large), kernel, device, **large | small)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (0, 5, 3), (4, 5, 0), (300, 131, 70)])
def test_a_schedule_for_small_sizes_serves_others(m, n, k, device):
    check(MATMUL + first_guess(MATMUL, T="f32", M=16, N=16, K=16), None, device, T="f32", M=m, N=n, K=k)


def test_where_the_tuner_chose_tma_a_call_falls_back_and_where_the_user_did_it_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path))
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16) for shape in [(256, 264), (256, 256)])
    aligned, shifted, kernel = a[:, :256], a[:, 1:257], kernel_of(MATMUL)
    winner = kernel.tune(aligned, b, trials=2).schedule
    assert re.search(r"A: cache\(.*via=tma", winner)
    assert not re.search(r"A: cache\(.*via=tma", kernel.schedule(shifted, b))
    assert_close(kernel(shifted, b), kernel.reference(shifted, b))
    with pytest.raises(ScheduleError, match=r"A cannot be copied via=tma: .* TMA needs 16"):
        kernel_of(MATMUL + re.sub(r"when\(.*\)", "", winner))(shifted, b)


# 4. Completion is deterministic.

DIGESTS = """
import hashlib, nautilus
for file, kernel, sizes in {cases!r}:
    run = nautilus.load(f"examples/{{file}}.nau", kernel, device="cpu", target="sm_90a").given(**sizes)
    print(kernel, hashlib.sha256((run.schedule() + run.source()).encode()).hexdigest())
"""


def test_processes_with_other_hash_seeds_give_the_same_schedule_and_cuda(empty_cache):
    cases = [PROGRAMS[name][:3] for name in ("wgmma", "softmax", "attention")]
    cases += [("stencils", "harris", {"H": 512, "W": 512})]

    def digests(seed):
        command, environment = [sys.executable, "-c", DIGESTS.format(cases=cases)], {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, cwd=EXAMPLES.parent, env=os.environ | environment, text=True)

    first = digests("1").splitlines()
    assert len(first) == len(cases)
    assert digests("2").splitlines() == first


def test_the_default_does_not_depend_on_earlier_questions():
    (_, fresh), (_, used) = space_of(MATMUL, **BF16), space_of(MATMUL, **BF16)
    for seed in range(4):
        used.estimate(used.sample(random.Random(seed)))
    assert used.schedule(used.default) == fresh.schedule(fresh.default)


# Holes


def user_holes(space):
    return {hole.name: hole.choices for hole in space.sketches[0].holes if hole.name.startswith("?")}


@pytest.mark.parametrize(
    ("directives", "choices"),
    [
        ("C: split(k, ?)", [(1, 2, 4, 8, 16, 32, 64, 128, 256)]),
        ("C: split(k, ?{48, 3, K // 4})", [(3, 48, 128)]),
        ("C: split(i, ?{2, 4}); split(j, ?{2, 4})", [(2, 4), (2, 4)]),
        ("C: split(i, ?n{2, 4, 8}); split(j, ?n{4, 8, 16})", [(4, 8)]),
        ("C: split(i, ?n); split(j, ?n{3, 5})", [(3, 5)]),
        ("C: split(k, 32) -> ko, ki\nA, B: cache(shared, at=C.ko, via=?how{load, async})", [("load", "async")]),
        ("C: split(k, 4, 8) -> ko, km, ki\nA: cache(shared, at=?{C.ko, C.km})", [("C.ko", "C.km")]),
        ("C: tensorize(?)", [("fma", "mma", "wgmma")]),
    ],
)
def test_the_choices_of_a_hole(directives, choices):
    assert list(user_holes(space_of(scheduled(MATMUL, directives), local_trials=0, **BF16)[1]).values()) == choices


def test_holes_of_one_name_get_one_value():
    problem, space = space_of(scheduled(MATMUL, "C: tile(i, j, ?n{16, 32, 64}, ?n)"), **F32)
    for value in (16, 32, 64):
        schedule = space.schedule(space.candidate(space.default.sketch, {"?n": value}))
        assert f"tile(i, j, {value}, {value})" in print_schedule(schedule, problem)


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("C: split(j, ?{512, 2048, 4096}) -> jo, jt; bind(jt, to=thread)", "C: split(j, 512) -> jo, jt"),
        ("C: tensorize(?{wgmma, mma, fma})", "C: tensorize(fma)"),
    ],
)
def test_choices_that_are_illegal_are_passed_over(directives, expected):
    assert directives_of(first_guess(scheduled(MATMUL, directives), **F32))[0] == expected


# Which block serves a call

BLOCKS = """
schedule matmul { C: split(k, 2) }
schedule matmul { when(T=f16) C: split(k, 3) }
schedule matmul { when(T=f16, aligned=16) C: split(k, 4) }
schedule matmul { when(T=f16, K=40) C: split(k, 5) as_written() }
schedule matmul on sm_80 { C: split(k, 6) }
"""


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"T": "f32", "K": 40}, 2),
        ({"T": "f16", "K": 12}, 3),
        ({"T": "f16", "K": 40, "dynamic": ["K"]}, 3),
        ({"T": "f16", "K": 32}, 4),
        ({"T": "f16", "K": 40}, 5),
        ({"T": "f16", "K": 40, "target": "sm_80"}, 6),
    ],
)
def test_the_block_that_says_most_wins(settings, factor):
    problem, partial = problem_of(MATMUL + BLOCKS, M=8, N=8, **settings)
    assert re.findall(r"split\(k, (\d)\)", print_schedule(partial, problem)) == [str(factor)]


def test_with_no_matching_block_the_schedule_is_empty():
    assert problem_of(MATMUL + "schedule matmul on sm_80 { C: split(k, 6) }", **F32)[1].directives == ()


# The search space


@pytest.fixture(scope="module")
def space():
    return space_of(MATMUL, **BF16)[1]


def test_sketches_come_best_first_and_their_first_guesses_are_feasible(space):
    seconds = [space.estimate(space.candidate(sketch.name, {})) for sketch in space.sketches]
    assert [sketch.name for sketch in space.sketches] == ["wgmma", "mma", "fma", "plain"]
    assert 0 < seconds[0] == space.estimate(space.default)
    assert seconds == sorted(seconds) and seconds[-1] < math.inf


def test_hopeless_sketches_and_missing_instructions_are_left_out():
    assert "plain" not in [sketch.name for sketch in SearchSpace(*problem_of(MATMUL, **BF16)).sketches]
    assert "wgmma" not in [sketch.name for sketch in space_of(MATMUL, target="sm_80", **BF16)[1].sketches]


def test_numeric_choices_are_distinct_and_in_order(space):
    for hole in (hole for sketch in space.sketches for hole in sketch.holes):
        numbers = [choice for choice in hole.choices if isinstance(choice, int)]
        assert len(set(hole.choices)) == len(hole.choices) > 1
        assert numbers == sorted(numbers)


def test_a_candidate_takes_the_given_values_and_defaults_for_the_rest(space):
    default = dict(space.default.values)
    assert dict(space.candidate("wgmma", {"C.depth": 2}).values) == default | {"C.depth": 2}
    assert space.candidate("wgmma", {"C.depth": 1000, "unknown": 1}) == space.default
    with pytest.raises(ArgumentError, match="there is no sketch 'wgma'"):
        space.candidate("wgma", {})


def test_samples_are_feasible_and_follow_the_seed(space):
    first, second = ([space.sample(rng) for _ in range(8)] for rng in (random.Random(3), random.Random(3)))
    assert first == second
    assert len(set(first)) == 8
    assert [space.violations(candidate) for candidate in first] == [[]] * 8
    assert len({frozenset(space.features(candidate)) for candidate in first}) == 1
    assert all(math.isfinite(value) for candidate in first for value in space.features(candidate).values())


def test_neighbours_differ_in_one_hole(space):
    moves = [set(other.values) - set(space.default.values) for other in space.neighbours(space.default)]
    assert {len(move) for move in moves} == {1}
    assert {name for move in moves for name, _ in move} == set(dict(space.default.values))


def test_an_infeasible_candidate_says_how_far_over_the_limit_it_is(space):
    tile = {"C.rows": 128, "C.columns": 256, "C.chunk": 64}
    deep, deeper = (space.candidate("wgmma", tile | {"C.depth": depth}) for depth in (6, 8))
    (violation,), (worse,) = space.violations(deep), space.violations(deeper)
    assert "bytes of shared memory" in violation.message
    assert 0 < violation.excess < worse.excess
    assert (space.estimate(deep), space.features(deep)) == (math.inf, {})
    with pytest.raises(ScheduleError, match="bytes of shared memory"):
        space.schedule(deep)


@pytest.mark.parametrize("directive", ["compute_root()", "occupancy(2)", "persistent()"])
def test_a_directive_that_leaves_the_loops_open_keeps_the_tile_of_a_stencil(directive):
    def splits(directives):
        text = scheduled(example("stencils"), directives, "jacobi")
        return re.findall(r"split\(.*?\)", completed(text, "jacobi", "plain", local_trials=0, H=2050, W=2050))

    assert splits(f"V: {directive}") == splits("")


def test_a_softmax_is_rolled_into_a_tensorized_sum_that_the_user_has_placed():
    text = """def f(Q: bf16[S, D], K: bf16[L, D], V: bf16[L, D], Bias: f32[L]) -> O: bf16[S, D] {
      A[i, j] = sum(Q[i, d] * K[j, d] for d) + Bias[j]
      T[i, j] = exp(A[i, j] - max(A[i, n] for n))
      O[i, d] = sum(T[i, j] * V[j, d] for j) / sum(T[i, j] for j)
    }"""  # the terms of O_sum are f32, which tensor cores take only as the weights of an online softmax
    lines = "O: split(i, 64) -> io, ii; bind(io, to=block)\nO_sum: compute_at(O.io); tensorize(wgmma)"
    text, sizes = scheduled(text, lines, "f"), {"S": 20, "L": 100, "D": 32}
    assert "T_max: roll(O_sum.jo)" in directives_of(first_guess(text, **sizes))
    check(text, **sizes)
