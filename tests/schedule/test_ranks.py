"""`sort` and `argsort` in kernels: networks, sorts on the chip, selection by chunks, and merges."""

import numpy as np
import pytest
from support import assert_close, completed, example, scheduled

import nautilus
from nautilus.errors import ScheduleError

RANKS = example("ranks")
ROWS = """def f(X: T[B, N]) -> (Y: T[B, N], I: i64[B, N]) {
  Y[b, r] = sort(X[b, n] for n)[r]
  I[b, r] = argsort(X[b, n] for n)[r] }"""


def with_ties(shape, dtype=np.float32, seed=0):
    """Few distinct values, among them both zeros, the infinities and NaN; or an integer type's limits."""
    rng, is_float = np.random.default_rng(seed), np.issubdtype(dtype, np.floating)
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] if is_float else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    usual = rng.integers(0 if np.issubdtype(dtype, np.unsignedinteger) else -40, 40, shape).astype(dtype)
    return np.where(rng.random(shape) < 0.1, rng.choice(np.array(odd, dtype), shape), usual)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (np.float32, (3, 700)),
        (np.float32, (70, 5)),
        (np.float64, (2, 100)),
        (np.uint32, (5, 33)),
        (np.int8, (1, 1)),
        (np.float32, (1, 17000)),
    ],
)
def test_whole_rows_are_sorted_as_numpy_does(device, dtype, shape):
    x = with_ties(shape, dtype)
    values, indices = nautilus.parse(ROWS, device=device)(x)
    np.testing.assert_array_equal(values, np.sort(x))
    np.testing.assert_array_equal(indices, np.argsort(x, kind="stable"))


@pytest.mark.parametrize(("length", "k"), [(5003, 7), (40, 3)])
def test_the_first_ranks_are_selected_with_ties_in_order(device, length, k):
    x = with_ties((3, length))
    x[1], x[2, 2:] = 1, np.nan
    values, indices = nautilus.parse(RANKS, "top_k", device=device).given(k=k)(x)
    np.testing.assert_array_equal(indices, np.argsort(-x, kind="stable")[:, :k])
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, 1))


def test_terms_that_are_left_out_come_after_nan(device):
    text = """def f(X: f32[B, N], L: i32[B]) -> (Y: f32[B, 4], I: i64[B, 4]) {
      Y[b, r] = sort(X[b, n] for n if n >= L[b])[r]
      I[b, r] = argsort(X[b, n] for n if n >= L[b])[r] }"""
    x, first = with_ties((3, 900)), np.array([0, 898, 2000], np.int32)
    x[1, -1] = np.nan
    run = nautilus.parse(text, device=device)
    assert_close(run(x, first), run.reference(x, first))
    assert run(x, first)[1][1:].tolist() == [[898, 899, -1, -1], [-1] * 4]


def test_a_median_filter_is_one_kernel_with_no_sort(device):
    image, run = with_ties((9, 37)), nautilus.parse(RANKS, "median5", device=device)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2, "edge"), (5, 5)).reshape(9, 37, 25)
    np.testing.assert_array_equal(run(image), np.sort(windows)[..., 12])
    assert "shuffle" not in run.source(image)


@pytest.mark.parametrize("width", [3, 12])
def test_neighbours_are_found_without_storing_the_distances(device, width):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-9, 9, (n, width)).astype(np.float32) for n in (5, 1100))
    found = nautilus.parse(RANKS, "neighbours", device=device).given(k=4)(x, y)
    np.testing.assert_array_equal(found, np.argsort(((x[:, None] - y) ** 2).sum(-1), kind="stable")[:, :4])
    large = nautilus.parse(RANKS, "neighbours", device="cpu").given(N=4096, M=65536, D=width, k=16)
    assert large.explain().workspace_bytes < 4096 * 65536 // 4


@pytest.mark.parametrize("directive", ["split(rank, 8)", "reverse(rank)"])
def test_a_schedule_cannot_part_or_turn_a_sorted_row(directive):
    with pytest.raises(ScheduleError, match="Y_sorted is sorted along rank"):
        completed(
            scheduled(RANKS, f"Y_sorted: {directive}; compute_root()", "sort_rows"), "sort_rows", T="f32", B=4, N=64
        )


@pytest.mark.parametrize(
    ("directives", "reason"),
    [
        ("reverse(rank)", "which a block takes whole"),
        ("split(rank, 64)", "which a block takes whole"),
        ("split(b, 4) -> bo, bi; vectorize(bi)", "so a thread's neighbours"),
    ],
)
def test_a_sort_keeps_its_own_order_and_layout(directives, reason):
    with pytest.raises(ScheduleError, match=f"Y_sorted is sorted along rank, {reason}"):
        completed(scheduled(RANKS, f"Y_sorted: {directives}", "sort_rows"), "sort_rows", B=4, N=16, T="f32")


def test_one_row_of_a_dynamic_length(device):
    text = "def f(X: i64[N]) -> I: i64[N] { I[r] = argsort(X[n] for n)[r] }"
    run = nautilus.parse(text, device=device, dynamic=["N"])
    for x in (with_ties(40, np.int64), with_ties(19, np.int64)):
        np.testing.assert_array_equal(run(x), np.argsort(x, kind="stable"))


def test_a_clamped_rank_from_data_needs_only_the_first_ranks(device):
    text = "def f(X: f32[B, V], K: i32[B]) -> Y: f32[B] { Y[b] = sort(X[b, v] for v)[clamp(K[b], 1, 8) - 1] }"
    assert "Y_least" in completed(text, B=2, V=2048)
    x = with_ties((2, 2048), np.float32)
    found = nautilus.parse(text, device=device)(x, np.array([3, 99], np.int32))
    np.testing.assert_array_equal(found, np.sort(x)[[0, 1], [2, 7]])


def test_no_rank_is_wanted(device):
    text = "def f(X: f32[B, V], k: const = 0) -> Y: f32[B, k] { Y[b, r] = sort(X[b, v] for v)[r] }"
    assert nautilus.parse(text, device=device)(np.zeros((2, 1024), np.float32)).shape == (2, 0)
