"""The bytes that the cost model counts, against figures worked out by hand."""

import pytest

import nautilus
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.tuners.cost.roofline import estimate
from nautilus.tuners.space import works_of

N = 1 << 24
BY_ELEMENT = "schedule f { Y: split(i, 1024) -> io, ii; bind(io, to=block); threads(256); as_written() }"
BY_ROW = "schedule f { Y: bind(i, to=block); split(j, 1024) -> jo, ji; threads(256); as_written() }"


def memory_bytes(text):
    """Between L2 and global memory, in the last kernel."""
    variant = nautilus.parse(text, target="sm_80")._scheduled(out=None)[1]
    works = works_of(variant.problem, apply_schedule(variant.problem, variant.choice.schedule), {})
    return estimate(works[-1], variant.problem.target).memory_bytes


@pytest.mark.parametrize(
    ("inputs", "value", "read"),
    [
        (f"X: f32[3, {N}]", "X[0, i] + X[1, i] + X[2, i]", 12),
        (f"X: f32[8, {N}]", "X[0, i] + X[7, i]", 8),
        (f"X: f32[{N}, 3]", "X[i, 0] + X[i, 1] + X[i, 2]", 12),
        (f"X: f32[{N}, 64]", "X[i, 0] + X[i, 1] + X[i, 32]", 2 * 32),  # two sectors of each row
        (f"X: f32[{2 * N}]", f"X[i] * X[i + {N}]", 8),
        (f"X: f32[{2 * N}]", "X[2 * i] * X[2 * i + 1]", 8),
        (f"X: f32[{N + 2}]", "X[i] + X[i + 1] + X[i + 2]", 4),
        (f"X: f32[{64 * N}], At: i32[{N}]", "pad(X[At[i]], 0)", 4 + 32),  # a sector for each element
        (f"X: f32[256], At: i32[{N}]", "pad(X[At[i]], 0)", 4),  # the table stays in the caches
    ],
)
def test_the_bytes_that_a_map_reads_for_each_result(inputs, value, read):
    text = f"def f({inputs}) -> Y: f32[{N}] {{ Y[i] = {value} }} {BY_ELEMENT}"
    assert memory_bytes(text) == pytest.approx((read + 4) * N, rel=0.01)


@pytest.mark.parametrize(
    ("terms", "each_row"),
    [
        ("X[i, j] for j < End[i]", 65536),
        ("X[i, j] for j in Start[i]..65536", 65536),
        ("X[i, j] for j in Start[i]..End[i]", 65536),
        ("X[i, j] for j in End[i] - 16384..End[i]", 16384),
        ("Flat[j] for j in Start[i]..End[i]", 2**25 // 1024),  # the rows share one array
    ],
)
def test_a_length_from_data_is_as_long_as_it_may_be(terms, each_row):
    inputs = f"X: f32[1024, 65536], Flat: f32[{2**25}], Start: i32[1024], End: i32[1024]"
    text = f"def f({inputs}) -> Y: f32[1024] {{ Y[i] = sum({terms}) }} {BY_ROW}"
    assert memory_bytes(text) == pytest.approx(4 * 1024 * each_row, rel=0.04)


def test_attention_reads_all_its_pages_once():
    text = """
    def f(Q: bf16[64, 8, 128], K: bf16[16384, 16, 8, 128], V: bf16[16384, 16, 8, 128],
          Table: i32[64, 256], Len: i32[64]) -> O: bf16[64, 8, 128] {
      A[b, h, j < 4096] = sum(Q[b, h, d] * pad(K[Table[b, j // 16], j % 16, h, d], 0) for d)
      O[b, h, d] = sum(A[b, h, j] * pad(V[Table[b, j // 16], j % 16, h, d], 0) for j < min(Len[b], 4096))
    }
    schedule f {
      O: bind(b, h, to=block); split(j, 16) -> jo, ji; reorder(jo, ji, d); threads(128)
      A: compute_at(O.jo)
      as_written()
    }"""
    assert memory_bytes(text) == pytest.approx(2**30, rel=0.01)


def test_a_scatter_of_rows_moves_whole_rows():
    text = f"def f(X: f32[{N}, 32], At: i32[{N}]) -> Y: f32[{N}, 32] {{ Y[s, d] = sum(X[n, d] for n if At[n] == s) }}"
    assert memory_bytes(text) == pytest.approx((128 + 4 + 128) * N, rel=0.01)


def test_two_steps_of_one_iteration_load_a_tile_once():
    text = """
    def f(X: f32[1024, 65536]) -> Y: f32[1024] { Top[i] = max(X[i, j] for j); Y[i] = sum(exp(X[i, j] - Top[i]) for j) }
    schedule f { Y: bind(i, to=block); split(j, 1024) -> jo, ji; threads(256); Top: roll(Y.jo); as_written() }"""
    assert memory_bytes(text) == pytest.approx(4 * 1024 * 65536, rel=0.01)
