"""Members whose results are accumulated from the parts that many blocks or iterations have: compute_with(merge=)."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, check, example, kernels_in, problem_of, scheduled, space_of

import nautilus
from nautilus.codegen.lower import lower
from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import evaluate
from nautilus.schedule.plan.plan import Accumulated
from nautilus.schedule.plan.planner import apply_schedule

GRADIENTS = example("accumulated")
ROW_NORM = """def f(X: f32[M, N], dY: f32[M, N], Gain: f32[N]) -> (dX: f32[M, N], dGain: f32[N]) {
  Dot[i] = mean(dY[i, k] * Gain[k] * X[i, k] for k)
  dX[i, j] = dY[i, j] * Gain[j] - X[i, j] * Dot[i]
  dGain[j] = sum(dY[i, j] * X[i, j] for i)
}"""
BY_ROWS = "dX: split(i, 8) -> io, ii; bind(io, to=block)\nDot: compute_at(dX.io)\n"


def _lowered(text, kernel=None, **options):
    problem, space = space_of(text, kernel, local_trials=0, **options)
    schedule = space.schedule(space.default)
    return apply_schedule(problem, schedule), lower(problem, schedule)


@pytest.mark.parametrize("merge", ["atomic", "parts"])
@pytest.mark.parametrize(("target", "queries", "keys"), [("sm_90a", 128, 192), ("sm_80", 100, 70)])
def test_the_three_gradients_of_attention_share_one_loop(merge, target, queries, keys, device):
    unit = "wgmma" if target == "sm_90a" else "mma"
    text = GRADIENTS.replace("merge=atomic)", f"merge={merge}); tensorize({unit})")
    source = check(text, "attention_gradients", device, target, B=2, S=queries, L=keys, D=64)
    assert ("wgmma.mma_async" if target == "sm_90a" else "mma.sync") in source


def test_those_gradients_store_no_scores():
    sizes = {"B": 8, "S": 4096, "L": 4096, "D": 64}
    plan, module = _lowered(GRADIENTS, "attention_gradients", **sizes)
    (kernel,) = plan.kernels.values()
    assert {member.name for member in kernel.members if member.matmul} == {"Score", "dP", "dV", "dK", "dQ"}
    assert [member.name for member in kernel.members if isinstance(member.write, Accumulated)] == ["dQ"]
    assert [evaluate(space.bytes, {}) for space in module.workspaces] == [8 * 4096 * 64 * 4]  # dQ in f32


@pytest.mark.parametrize("merge", ["atomic", "parts"])
@pytest.mark.parametrize("dynamic", [(), ("M",)])
def test_a_row_kernel_also_gives_the_gradient_of_its_weights(merge, dynamic, device):
    text = scheduled(ROW_NORM, f"{BY_ROWS}dGain: compute_with(dX.io, merge={merge})", "f")
    source = check(text, device=device, dynamic=dynamic, M=45, N=200)
    assert len(re.findall(r"const float \*\w* ?\w*dY", source)) <= 1, "only one kernel reads dY"
    assert ("atomic" in source.split("__global__", 1)[1].lower()) == (merge == "atomic")


@pytest.mark.parametrize("merge", ["atomic", "parts"])
def test_an_accumulated_member_is_zero_where_there_are_no_rows(merge, device):
    text = scheduled(ROW_NORM, f"{BY_ROWS}dGain: compute_with(dX.io, merge={merge})", "f")
    empty = np.zeros((0, 40), np.float32)
    for dynamic in (), ("M",):
        _, weights = nautilus.parse(text, device=device, dynamic=dynamic)(empty, empty, np.ones(40, np.float32))
        assert_close(weights, np.zeros(40, np.float32))


def test_without_a_merge_a_sibling_outside_any_reduction_takes_all_its_terms():
    text = scheduled(ROW_NORM, "dX: split(j, 32) -> jo, ji; bind(jo, to=block)\ndGain: compute_with(dX.jo)", "f")
    plan, _ = _lowered(text, M=45, N=200)
    assert not isinstance(plan.members["dGain"].write, Accumulated)
    assert kernels_in(check(text, M=45, N=200)) == len(plan.kernels)


def test_deterministic_algorithms_refuse_atomics_on_floats():
    text = scheduled(ROW_NORM, f"{BY_ROWS}dGain: compute_with(dX.io, merge=atomic)", "f")
    problem, schedule = problem_of(text, M=45, N=200)
    with pytest.raises(ScheduleError, match="dGain adds floats with atomics") as refusal:
        apply_schedule(replace(problem, deterministic=True), schedule)
    assert refusal.value.hint == "use merge=parts"


@pytest.mark.parametrize(
    ("text", "directives", "message"),
    [
        (
            ROW_NORM.replace("= sum(dY", "= argmax(dY").replace("dGain: f32", "dGain: i64"),
            "dGain: compute_with(dX.io, merge=atomic)",
            "has no atomic",
        ),
        (
            ROW_NORM.replace("sum(dY[i, j] * X[i, j] for i)", "Gain[j]"),
            "dGain: compute_with(dX.io, merge=parts)",
            "dGain is no reduction, so it has nothing to merge",
        ),
    ],
)
def test_a_merge_that_cannot_be_is_refused(text, directives, message):
    with pytest.raises(ScheduleError, match=message) as refusal:
        _lowered(scheduled(text, BY_ROWS + directives, "f"), M=45, N=200)
    assert refusal.value.span is not None


PAIR = "def f(X: T[M, N]) -> (Y: T[M, N], G: U[N]) {{ Y[i, j] = {}; G[j] = {} }}"


def test_the_pass_in_which_a_scan_finds_its_totals_adds_nothing(device):
    directives = "Y: scan(j); split(j, 32) -> jo, ji; bind(i, jo, to=block)\nG: compute_with(Y.jo, merge=atomic)"
    text = PAIR.format("sum(X[i, k] for k < j + 1)", "sum(X[i, j] for i)")
    check(scheduled(text, directives, "f"), device=device, T="f32", U="f32", M=3, N=45)


@pytest.mark.parametrize(
    ("value", "types"), [("sum(X[i, j] for i)", ("i32", "i64")), ("sqrt(sum(X[i, j] ** 2 for i))", ("f32", "f32"))]
)
def test_a_merge_is_for_the_reduction_inside_a_statement(value, types, device):
    directives = "Y: split(i, 8) -> io, ii; bind(io, to=block)\nG: compute_with(Y.io, merge=atomic)"
    text = scheduled(PAIR.format("2 * X[i, j]", value), directives, "f")
    check(text, device=device, T=types[0], U=types[1], M=20, N=5)


def test_a_sibling_that_reads_its_host_is_told_what_to_do():
    directives = "Y: split(i, 8) -> io, ii; bind(io, to=block)\nG: compute_with(Y.io, merge=atomic)"
    with pytest.raises(ScheduleError, match="G reads Y, so it cannot be computed with it"):
        _lowered(
            scheduled(PAIR.format("2 * X[i, j]", "sum(Y[i, j] for i)"), directives, "f"), T="f32", U="f32", M=9, N=5
        )


def test_the_error_that_stops_every_sketch_is_the_one_reported():
    text = """def f(X: bf16[M, K], W: bf16[N, K], dY: bf16[M, N]) -> (dX: f32[M, K], dW: f32[N, K]) {
      dX[i, k] = sum(dY[i, n] * W[n, k] for n)
      dW[n, k] = sum(dY[i, n] * X[i, k] for i)
    }"""
    directives = """dX: tile(i, k, 64, 64) -> io, ko, ii, ki; split(n, 64) -> no, ni; bind(io, ko, to=block)
      tensorize(wgmma); lag(1)
    dW: compute_with(dX.no, merge=atomic); tensorize(wgmma)"""
    with pytest.raises(ScheduleError, match="dX cannot lag"):
        _lowered(scheduled(text, directives, "f"), M=130, N=136, K=72)
