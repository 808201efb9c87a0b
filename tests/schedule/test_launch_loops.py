"""Loops around launches: bind(loop, to=launch), and the stages that are computed at such a loop."""

import pytest
from support import MATMUL, check, example, scheduled, space_of

from nautilus.codegen.lower import lower
from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import evaluate

CHUNKED = example("accumulated").replace("1024", "48")
SMOOTH = """def f(X: f32[M, N]) -> Y: f32[M - 2, N] {
  Twice[i, j] = 2 * X[i, j]
  Y[i, j] = Twice[i, j] + Twice[i + 2, j]
}"""
BY_CHUNKS = "Y: split(i, 16) -> chunk, ii; bind(chunk, to=launch)\nTwice: compute_at(Y.chunk)"


def _module(text, kernel=None, **options):
    problem, space = space_of(text, kernel, local_trials=0, **options)
    return lower(problem, space.schedule(space.default))


def _workspace(module):
    return sum(evaluate(space.bytes, {}) for space in module.workspaces)


def test_a_stage_in_the_loop_is_stored_for_one_iteration():
    module = _module(example("accumulated"), "log_partition", M=65536, V=32768, D=512)
    (loop,) = module.loops
    assert evaluate(loop.count, {}) == 64
    assert 1024 * 32768 * 4 <= _workspace(module) < 1.1 * 1024 * 32768 * 4


def test_its_workspace_holds_the_overlap_of_a_stencil():
    assert _workspace(_module(scheduled(SMOOTH, BY_CHUNKS, "f"), M=1000, N=64)) == (16 + 2) * 64 * 4


@pytest.mark.parametrize(("rows", "dynamic"), [(96, ()), (101, ()), (101, ("M",)), (0, ("M",))])
def test_chunks_of_rows(rows, dynamic, device):
    check(CHUNKED, "log_partition", device, dynamic=dynamic, M=rows, V=200, D=64)


@pytest.mark.parametrize("dynamic", [(), ("M", "N")])
def test_chunks_of_a_stencil(dynamic, device):
    check(scheduled(SMOOTH, BY_CHUNKS, "f"), device=device, dynamic=dynamic, M=45, N=70)


@pytest.mark.parametrize(("depth", "dynamic"), [(200, ()), (200, ("K",)), (0, ("K",))])
def test_launches_share_a_reduction(depth, dynamic, device):
    text = scheduled(MATMUL, "C: split(k, 64) -> ko, ki; bind(ko, to=launch)")
    check(text, "matmul", device, dynamic=dynamic, T="bf16", M=70, N=64, K=depth)


@pytest.mark.parametrize(
    ("text", "directives", "message"),
    [
        (SMOOTH.replace("-> Y: f32[M - 2, N]", "-> (Y: f32[M - 2, N], Twice: f32[M, N])"), "", "it is an output"),
        (SMOOTH, "; split(j, 8) -> jo, ji; bind(jo, to=launch)", "Twice is already computed in Y.chunk"),
        (
            SMOOTH.replace("-> Y: f32[M - 2, N] {", "-> (Y: f32[M - 2, N], Z: f32[N]) {").replace(
                "}", "Z[j] = Twice[0, j] }"
            ),
            "\nZ: compute_root()",
            "Z also reads it, outside that loop",
        ),
    ],
)
def test_what_cannot_be_in_the_loop_is_refused(text, directives, message):
    with pytest.raises(ScheduleError, match=message) as refusal:
        _module(scheduled(text, BY_CHUNKS + directives, "f"), M=45, N=70)
    assert refusal.value.span is not None


def test_a_stage_that_is_no_output_may_have_the_loop(device):
    text = """def f(X: f32[6, 48]) -> Y: f32[48] {
      A[i, j] = X[i, j] * X[i, j]; B[j] = sum(A[i, j] for i); C[j] = sum(B[k] for k < j + 1); Y[j] = C[j] / C[47] }
    schedule f { B: split(j, 24) -> chunk, within; bind(chunk, to=launch)
      A: compute_at(B.chunk) }"""
    assert "A: compute_at(B.chunk)" in check(text, None, device)
