"""Pages, experts, packed sequences and block scales: good tables are fast, and bad ones give what the formula says."""

import re

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, check, completed, example, kernels_in, scheduled

import nautilus
from nautilus.errors import ScheduleError

SERVING = example("serving")
RNG = np.random.default_rng(0)


def coarse(*shape):
    return (RNG.integers(-4, 5, shape) / 4).astype(ml_dtypes.bfloat16)


def runner(kernel, directives, device, text=SERVING):
    """Gives a function that holds a call to the reference, and returns its CUDA."""
    run = nautilus.parse(scheduled(text, directives, kernel), kernel, device=device, target="sm_90a")

    def call(*arrays, loosen=1):
        assert_close(run(*arrays), run.reference(*arrays), loosen)
        return run.source(*arrays)

    return call


@pytest.mark.parametrize(("unit", "page", "copy"), [("wgmma", 16, "tma_load"), ("mma", 3, "copy_async")])
def test_pages_feed_tensor_cores_whatever_the_table_says(device, unit, page, copy):
    count = 96 // page
    keys, values = coarse(3 * count, page, 2, 32), coarse(3 * count, page, 2, 32)
    table, lengths = RNG.permutation(3 * count).reshape(3, count).astype(np.int32), np.array([200, 0, 41], np.int32)
    keys[table[1]] = values[table[1]] = np.nan
    values[table[2, 41 // page], 41 % page :] = np.nan
    table[0, 1], table[0, 2], table[2, -1] = -1, 10**9, -1
    directives = f"O_sum: split(j, 32); tensorize({unit})\nScore: tensorize({unit})\nTop, O_sum2: roll(O_sum.jo)"
    source = runner("paged_attention", directives, device)(coarse(3, 8, 32), keys, values, table, lengths)
    assert source.count(f"nau::{copy}") > 2


@pytest.mark.parametrize("via", ["tma", "load"])
def test_groups_between_offsets(device, via):
    x, w = coarse(150, 32), coarse(4, 64, 32)
    written = f"Y: segment(64, t); interleave(t); bind(t_tile, to=block); cache(shared, at=Y.t_tile, via={via})"
    call = runner("grouped_linear", f"{written}\nY_tiles: tensorize(wgmma)", device)
    for offsets in ([0, 70, 70, 75, 150], [9, 9, 20, 90, 140], [-5, 3, 3, 3, 900], [0, 100, 30, 120, 110], [0] * 5):
        call(x, w, np.array(offsets, np.int32))
    x[:9], x[140:], w[0] = np.nan, np.inf, np.nan  # none of these is in any term
    call(x, w, np.array([9, 9, 20, 90, 140], np.int32))


def experts(tokens):
    picked = RNG.integers(0, 4, (tokens, 2))
    picked[picked == 1], picked[0], picked[-1] = 2, (-1, 5), (2**40, 0)
    shares = RNG.integers(1, 4, (tokens, 2)).astype(np.float32)
    return coarse(tokens, 32), picked, shares, coarse(5, 16, 32), coarse(5, 16, 32), coarse(5, 32, 16)


@pytest.mark.parametrize(("tokens", "size"), [(150, 64), (7, 8)])
def test_rows_in_no_order_are_grouped_by_their_experts(device, tokens, size):
    assert "mma" in runner("experts", f"A: segment({size}, t, r); tensorize(mma)", device)(*experts(tokens), loosen=2)


def test_the_gradients_of_experts_take_the_same_tiles(device):
    arrays = experts(40)
    forward = nautilus.parse(SERVING, "experts", device="cpu").given(T=40, D=32, R=2, E=5, F=16)
    text = forward.gradient("X", "Down").text
    runner("experts_backward", "A: segment(16, t, r)", device, text)(*arrays, coarse(40, 32), loosen=4)


@pytest.mark.parametrize("product", ["X[t, k] * Own[t, k, n] for k", "X[t, k] * W[e, k, n] for e, k if Id[t] == e"])
def test_an_adapter_for_each_row_is_added_in_the_epilogue(device, product):
    text = f"""def f(X: bf16[T, K], W: bf16[E, K, N], Id: i32[T], B: bf16[T, N]) -> Y: bf16[T, N] {{
      Own[t, k, n] = pad(W[Id[t], k, n], 0)
      Y[t, n] = B[t, n] + sum({product}) }}"""
    picked = RNG.integers(-1, 4, 50).astype(np.int32)
    runner("f", "Y: segment(16, t)", device, text)(coarse(50, 16), coarse(3, 16, 24), picked, coarse(50, 24))
    schedule = completed(text, T=8192, K=1024, E=16, N=1024)
    assert "interleave(t)" in schedule
    assert "tensorize(wgmma)" in schedule


def test_packed_sequences_skip_each_other(device):
    q, k, v = (coarse(200, 1, 16) for _ in range(3))
    directives = "O_sum: skip(64, i, j); split(j, 64); tensorize(wgmma)\nO: split(i, 64); bind(io, h, to=block)"
    call = runner("packed_attention", directives, device)
    for starts in ([0, 70, 70, 200], [30, 150, 10, 900]):
        assert re.search(r"O_sum_jo_count = .*O_sum_before", call(q, k, v, np.array(starts, np.int32)))
    v[69] = np.nan
    call(q, k, v, np.array([0, 70, 70, 200], np.int32))


@pytest.mark.parametrize("mask", ["Keep[i // 16, j // 32] > 0", "Keep[0, i // 24] == Keep[1, j // 24] and j <= i"])
def test_tiles_that_any_mask_from_data_empties_are_skipped(device, mask):
    text = f"""def f(A: bf16[N, N], V: bf16[N, D], Keep: i32[8, 8]) -> O: bf16[N, D] {{
      O[i, d] = sum(A[i, j] * V[j, d] for j if {mask}) }}"""
    call = runner(
        "f", "O: skip(32, i, j); split(i, 32); split(j, 32); bind(io, to=block); tensorize(mma)", device, text
    )
    for keep in (RNG.integers(-1, 2, (8, 8)), np.zeros((8, 8))):
        call(coarse(128, 128), coarse(128, 16), keep.astype(np.int32))


def test_a_mask_of_infinities_skips_tiles_too(device):
    text = """def f(Q: bf16[N, D], K: bf16[N, D], V: bf16[N, D], Doc: i64[N]) -> O: bf16[N, D] {
      S[i, j] = sum(Q[i, d] * K[j, d] for d) if Doc[i] == Doc[j] else -inf
      P[i, j] = exp(S[i, j] - max(S[i, n] for n))
      O[i, d] = sum(P[i, j] * V[j, d] for j) / sum(P[i, j] for j) }"""
    call = runner("f", "O_sum: skip(64, i, j); tensorize(mma)", device, text)
    for documents in (np.arange(200) // 70, RNG.integers(0, 9, 200)):
        source = call(*(coarse(200, 16) for _ in range(3)), documents)
        assert re.search(r"O_sum_jo_count = .*O_sum_before", source)


def test_two_warpgroups_share_a_row_of_512_values(device):
    text = scheduled(SERVING, "O_sum, Score: tensorize(wgmma)", "latent_attention")
    source = check(text, "latent_attention", device, B=1, H=20, L=70, D=576)
    assert kernels_in(source) == 1
    assert "to=warpgroup" in source


def test_block_scales_multiply_each_chunk_of_a_matmul(device):
    text = scheduled(SERVING, "Y_sum: tensorize(wgmma)", "linear_fp8_blocks")
    assert "nau::wgmma" in check(text, "linear_fp8_blocks", device, M=70, N=128, K=256)


@pytest.mark.parametrize(
    ("kernel", "sizes", "wanted"),
    [
        ("paged_attention", {"B": 64, "H": 32, "D": 128, "P": 4096, "W": 16, "G": 8, "N": 64}, "V: cache(shared"),
        ("grouped_linear", {"T": 32768, "K": 2048, "E": 64, "N": 2816}, "segment(128, t)"),
        ("packed_attention", {"T": 32768, "H": 32, "D": 128, "B": 16}, "skip(128, i, j)"),
    ],
)
def test_completion_finds_these_by_itself(kernel, sizes, wanted):
    schedule = completed(SERVING, kernel, **sizes)
    assert wanted in schedule
    assert "compute_at" in schedule
    assert "mma)" in schedule


def test_a_directive_for_data_says_what_it_takes():
    sizes = {"T": 64, "K": 16, "E": 4, "N": 16}
    with pytest.raises(ScheduleError, match="Y has no segments along n") as refusal:
        completed(scheduled(SERVING, "Y: segment(16, n)", "grouped_linear"), "grouped_linear", **sizes)
    assert "selects an operand by t" in str(refusal.value)
    with pytest.raises(ScheduleError, match="Y has no tiles to skip along t and k"):
        completed(scheduled(SERVING, "Y: skip(16, t, k)", "grouped_linear"), "grouped_linear", **sizes)


def test_an_adapter_beside_a_base_matmul_takes_tiles_of_its_own():
    text = """def f(X: bf16[T, K], W: bf16[N, K], A: bf16[L, 16, K], B: bf16[L, N, 16], Id: i32[T]) -> Y: bf16[T, N] {
      Low[t, r] = sum(X[t, k] * pad(A[Id[t], r, k], 0) for k)
      Y[t, n] = sum(X[t, k] * W[n, k] for k) + sum(Low[t, r] * pad(B[Id[t], n, r], 0) for r) }"""
    kernel = nautilus.parse(text, target="sm_90a", device="cpu").given(T=4096, K=4096, N=4096, L=16)
    assert kernel.schedule().count("tensorize(") == 3


def floats(*shape):
    return coarse(*shape).astype(np.float32)


@pytest.mark.parametrize(
    "term",
    [
        "X[t, k] * (pad(A[Id[t], n, k], 0) + pad(A[Id[t] - 2, n, k], 0)) for k",
        "X[t, k] * edge(A[Id[t], n, k]) * edge(Far[Id[t]]) for k",
        "X[t, k] * pad(A[Id[t], n, k], 0) * Far[Id[t]] for k if 0 <= Id[t] < 6",
        "X[t, k] * edge(A[Id[t], n, k]) for k if Id[t] != -1",
    ],
)
def test_a_key_beyond_the_groups_keeps_its_value_in_other_uses(device, term):
    text = f"""def f(X: f32[6, 8], A: f32[2, 8, 8], Far: f32[6], Id: i64[6]) -> Y: f32[6, 8] {{
      Y[t, n] = sum({term}) }}"""
    keys = np.array([-(10**6), 1, 3, 5, -1, 0])
    runner("f", "Y: segment(8, t)", device, text)(floats(6, 8), floats(2, 8, 8), floats(6), keys)


@pytest.mark.parametrize(
    ("term", "directives"),
    [
        ("X[P[i], k] * pad(A[Q[i], n, k], 0) for k if 0 <= P[i] < 16", "Y: segment(8, i)\nX_rows: compute_root()"),
        ("X[i, k] * pad(A[Q[P[i]], n, k], 0) for k if 0 <= P[i] < 16", "Y: segment(8, i)"),
        ("X[i, k] * A[0, n, k] for k if 0 <= P[k] < 16 and Q[i] == Q[P[k]]", "Y: skip(8, i, k)"),
    ],
)
def test_tables_read_nothing_that_a_condition_kept_the_formula_from(device, term, directives):
    text = f"""def f(X: f32[16, 16], A: f32[2, 8, 16], P: i32[16], Q: i32[16]) -> Y: f32[16, 8] {{
      Y[i, n] = sum({term}) }}"""
    places, keys = np.array([0, -1, 900_000, 9] * 4, np.int32), np.arange(16, dtype=np.int32) // 8
    runner("f", directives, device, text)(floats(16, 16), floats(2, 8, 16), places, keys)


def test_a_table_has_a_kernel_of_its_own():
    with pytest.raises(ScheduleError, match="Y_cut is a table that steers other kernels"):
        completed(
            scheduled(SERVING, "Y: segment(64, t)\nY_cut: inline()", "grouped_linear"),
            "grouped_linear",
            **dict.fromkeys("TKEN", 64),
        )


def test_a_window_over_pages_stores_no_scores(device):
    text = """def f(Q: bf16[B, H, D], K: bf16[P, 16, G, D], V: bf16[P, 16, G, D], Table: i32[B, N], Len: i32[B],
        window: const = 40) -> O: bf16[B, H, D] {
      S[b, h, j < N * 16] = sum(Q[b, h, d] * pad(K[Table[b, j // 16], j % 16, h // (H // G), d], 0) for d) / D
      Top[b, h] = max(S[b, h, j] for j in Len[b] - window..Len[b])
      E[b, h, j] = exp(S[b, h, j] - Top[b, h])
      Total[b, h] = sum(E[b, h, j] for j in Len[b] - window..Len[b])
      Value[b, h, j < N * 16, d] = pad(V[Table[b, j // 16], j % 16, h // (H // G), d], 0)
      O[b, h, d] = sum(E[b, h, j] * Value[b, h, j, d] for j in Len[b] - window..Len[b]) / Total[b, h] }"""
    large = nautilus.parse(text, target="sm_90a", device="cpu").given(B=64, H=32, G=8, D=128, P=16384, N=256)
    assert "compute_root" not in large.schedule()
    keys, values, table = coarse(24, 16, 2, 32), coarse(24, 16, 2, 32), np.arange(24, dtype=np.int32).reshape(3, 8)
    keys[:4] = values[:4] = values[4, :6] = np.nan  # before the first window
    directives = "O_sum: split(j, 32); tensorize(mma)\nS_sum: tensorize(mma)\nTop, Total: roll(O_sum.jo)"
    runner("f", directives, device, text)(coarse(3, 8, 32), keys, values, table, np.array([110, 7, 140], np.int32))


def test_a_winner_is_checked_at_sizes_that_need_fewer_tables():
    text = """def f(X: bf16[T, K], W: bf16[E, N, K], Id: i32[T]) -> Y: bf16[T, N] {
      Y[t, n] = sum(X[t, k] * pad(W[Id[t], n, k], 0) for k) }"""
    kernel = nautilus.parse(text, target="sm_90a", device="cpu").given(T=16384, K=4096, N=4096, E=32)
    assert "its result matches the reference" in kernel.tune(trials=1).notes[-1]
    assert "Y_before" in kernel.schedule()
    assert kernel.explain().seconds < 2 * kernel.explain().floor_seconds
