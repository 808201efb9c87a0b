"""Between two kernels, a map goes to the side where it moves fewer bytes."""

import re

import pytest
from support import check, completed, problem_of

from nautilus.schedule.holes import Chooser
from nautilus.schedule.rules import fusion, fusion_legality
from nautilus.schedule.rules.place_stages import place

SIZES = {"M": 4096, "N": 512, "K": 512}
SMALL = {"M": 20, "N": 264, "K": 24}

RESIDUAL = """def f(X: bf16[M, K], W: bf16[N, K], R: f32[M, N], U: f32[M, N]) -> (Rows: f32[M], Columns: f32[N]) {
  Product[i, j] = sum(X[i, k] * W[j, k] for k)
  Sum[i, j] = Product[i, j] + R[i, j] + U[i, j]
  Rows[i] = max(Sum[i, j] for j)
  Columns[j] = max(Sum[i, j] for i)
}
"""

SCALED = """def f(X: bf16[M, N]) -> (Rows: f32[M], Columns: f32[N]) {
  Wide[i, j] = 2 * f32(X[i, j])
  Rows[i] = max(Wide[i, j] for j)
  Columns[j] = max(Wide[i, j] for i)
}
"""

TABLE = """def f(X: f32[K, M, N], A: f32[N]) -> (Y: f32[K, M, N], Z: f32[M]) {
  Turn[j] = cos(A[j])
  Y[b, i, j] = X[b, i, j] * Turn[j]
  Z[i] = max(Turn[j] * X[0, i, j] for j)
}
"""

SHARED = """def f(A: f32[M, N], B: f32[M, N], C: f32[M, N], D: f32[M, N]) -> (Y: f32[M, N], Columns: f32[N]) {
  Sum[i, j] = A[i, j] + B[i, j] + C[i, j] + D[i, j]
  Y[i, j] = Sum[i, j] / max(abs(Sum[i, k]) + 1 for k)
  Columns[j] = max(Sum[i, j] for i)
}
"""


def directives(schedule, stage):
    """The text of a stage's directives, or of those that it shares with other stages."""
    return " ".join(re.findall(rf"^  (?:\w+, )*{stage}\b[\w, ]*:(.*(?:\n   .*)*)", schedule, re.MULTILINE))


def test_a_map_of_many_sources_is_the_epilogue_of_its_matmul(device):
    schedule = completed(RESIDUAL, **SIZES)
    assert "compute_root()" in directives(schedule, "Sum")
    assert "compute_at(Sum." in directives(schedule, "Product")
    check(RESIDUAL, None, device, **SMALL)


def test_a_map_that_widens_is_computed_by_each_kernel():
    assert "inline()" in directives(completed(SCALED, M=4096, N=512), "Wide")


def test_a_costly_map_is_stored_where_millions_of_elements_would_compute_it():
    assert "inline()" not in directives(completed(TABLE, K=64, M=1024, N=512), "Turn")
    assert "inline()" in directives(completed(TABLE, K=8, M=64, N=64), "Turn")


def test_with_many_rows_the_sum_down_the_columns_needs_no_stored_map():
    schedule = completed(SHARED, fusion="held", M=4096, N=200)
    assert "inline()" in directives(schedule, "Sum")
    assert "compute_with(Y.step" in schedule


@pytest.mark.parametrize("rows", [5, 1000])
def test_the_first_kernel_that_reads_a_map_stores_it_for_the_next(rows, device):
    schedule = completed(SHARED, fusion="held", M=rows, N=200)
    assert "store_root()" in directives(schedule, "Sum")
    assert "compute_at(Y." in directives(schedule, "Sum")
    check(SHARED + schedule, None, device, M=5, N=200)


def test_a_long_chain_of_norms_is_checked_a_kernel_at_a_time(monkeypatch):
    lines = (
        f"M{k}[i] = mean(X{k}[i, j] for j)\n V{k}[i] = mean((X{k}[i, j] - M{k}[i]) ** 2 for j)\n"
        f"X{k + 1}[i, j] = (X{k}[i, j] - M{k}[i]) * rsqrt(V{k}[i] + 1e-5)\n"
        for k in range(100)
    )
    problem, _ = problem_of(f"def f(X0: f32[512, 1024]) -> X100: f32[512, 1024] {{\n{''.join(lines)}}}\n")
    sizes, are_legal = [], fusion_legality.are_legal
    monkeypatch.setattr(
        fusion_legality, "are_legal", lambda *given: sizes.append(len(given[0].stages)) or are_legal(*given)
    )
    _, partition, _ = place([], problem, "", frozenset(), Chooser())
    assert len({assignment.root for assignment in partition.assigned.values()}) < 100
    assert 0 < max(sizes) <= 2 * fusion.MOST_STAGES
