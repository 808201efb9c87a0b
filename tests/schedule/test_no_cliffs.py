"""Programs that one detail once made slow: each keeps the instructions, accesses or kernels that make it fast."""

import re

import ml_dtypes
import numpy as np
import pytest
from support import MATMUL, check, completed, example, scheduled, space_of

import nautilus
from nautilus.errors import ScheduleError
from nautilus.lang.ir.random import uniform
from nautilus.runtime.cache import cached_binary
from nautilus.targets import TARGETS


def source_of(text, math="ieee", **given):
    return nautilus.parse(text, "f", device="cpu", target="sm_90a", math=math).given(**given).source()


def kernels_of(text, **given):
    """The CUDA without its prelude."""
    return source_of(text, **given).split('extern "C"', 1)[1]


@pytest.mark.parametrize("image", ["{}, {}, {}, {}", "{0}, {3}, {1}, {2}"])
def test_the_gradient_of_a_filter_loads_both_operands_by_tma(image):
    text = f"""def f(X: bf16[{image.format(*"NHWC")}], G: bf16[{image.format(*"NHWK")}]) -> Y: bf16[K, C, 3, 3] {{
      Y[k, c, r, s] = sum(G[{image.format(*"nyxk")}] * pad(X[{image.format("n", "y + r - 1", "x + s - 1", "c")}], 0)
                          for n, y, x) }}"""
    schedule = completed(text, N=64, H=56, W=56, C=64, K=64)
    assert "tensorize(wgmma)" in schedule
    assert len(re.findall(r"cache\(shared, .*via=tma", schedule)) == 2


def test_a_transposed_convolution_and_its_epilogue_are_one_kernel():
    text = """def f(X: bf16[N, H, W, C], F: bf16[4, 4, K, C], B: bf16[K]) -> Y: bf16[N, 2 * H, 2 * W, K] {
      T[n, y, x, k] = sum(pad(X[n, (y + 1 - r) // 2, (x + 1 - s) // 2, c], 0) * F[r, s, k, c]
                          for r, s, c if (y + 1 - r) % 2 == 0 and (x + 1 - s) % 2 == 0)
      Y[n, y, x, k] = tanh(T[n, y, x, k] + B[k]) }"""
    source = source_of(text, N=32, H=32, W=32, C=64, K=64)
    assert source.count("__global__") == 1
    assert "nau::wgmma" in source


def test_f64_products_use_tensor_cores(device):
    assert "tensorize(mma)" in completed(MATMUL, T="f64", M=2048, N=2048, K=2048)
    assert "nau::mma" in check(scheduled(MATMUL, "C: tensorize(mma)"), None, device, T="f64", M=70, N=33, K=41)


def test_an_f64_tile_may_have_fewer_rows_than_the_instruction(device):
    text = scheduled(MATMUL, "C: split(i, 3) -> io, ii; bind(io, to=block); reverse(k); tensorize(mma)")
    assert "nau::mma" in check(text, None, device, "sm_80", T="f64", M=33, N=8, K=3)


def test_a_bias_at_a_ragged_edge_spills_nothing():
    text = """def f(A: bf16[M, K], W: bf16[N, K], B: bf16[N]) -> Y: bf16[M, N] {
      T[i, j] = sum(A[i, k] * W[j, k] for k) + B[j]; Y[i, j] = T[i, j] * sigmoid(T[i, j]) }"""
    binary = cached_binary(source_of(text, M=8000, N=8000, K=16), TARGETS["sm_90a"])
    assert [usage.spill_bytes for usage in binary.functions.values()] == [0]


def test_a_bias_that_heads_share_comes_by_tma_whatever_its_rows():
    text = """def f(Q: bf16[H, S, D], K: bf16[H, S, D], V: bf16[H, S, D], B: bf16[1, S, S]) -> O: bf16[H, S, D] {
      A[h, i, j] = sum(Q[h, i, d] * K[h, j, d] for d) + B[0, i, j]
      P[h, i, j] = exp(A[h, i, j] - max(A[h, i, n] for n))
      O[h, i, d] = sum(bf16(P[h, i, j]) * V[h, j, d] for j) / sum(P[h, i, j] for j) }"""
    schedule = completed(text, H=64, S=826, D=64)
    assert "B: repack(2)" in schedule
    assert re.search(r"B: cache\(shared, .*via=tma", schedule)


def test_a_small_window_over_channels_last_is_held_in_registers():
    text = """def f(X: bf16[N, H, W, C], F: bf16[C, 3, 3]) -> Y: bf16[N, H, W, C] {
      Y[n, y, x, c] = sum(pad(X[n, y + r - 1, x + s - 1, c], 0) * F[c, r, s] for r, s) }"""
    schedule = completed(text, N=64, H=28, W=28, C=192)
    assert schedule.count("cache(register") == 2


def test_a_long_misaligned_row_has_many_loads_in_flight(device):
    text = "def f(X: bf16[M, N]) -> Y: f32[M] { Y[i] = sum(X[i, j] for j) }"
    source = check(scheduled(text, "Y: bind(i, to=block); threads(64); as_written()", "f"), None, device, M=3, N=4099)
    assert re.search(r"#pragma unroll 16\n.*\n(?! *if)", source.split('extern "C"')[1])


def test_the_search_stores_the_middle_of_a_chain_that_would_spill():
    steps = "; ".join(f"U{n + 1} = step(U{n})" for n in range(8))
    text = f"""def step(U: f64[H, W]) -> V: f64[H - 2, W - 2] {{
      V[y, x] = 0.25 * (U[y + 2, x + 1] + U[y, x + 1] + U[y + 1, x + 2] + U[y + 1, x]) }}
    def f(U0: f64[H, W]) -> U8: f64[H - 16, W - 16] {{ {steps} }}"""
    assert "+stored-U" in space_of(text, "f", H=6144, W=6144)[1].default.sketch


def test_a_written_tile_is_completed_around_a_written_instruction(device):
    text = scheduled(MATMUL, "C: tile(i, j, 48, 40) -> io, jo, ii, ji; tensorize(wgmma)")
    assert "nau::wgmma" in check(text, None, device, T="bf16", M=100, N=90, K=64)


@pytest.mark.parametrize(
    ("output", "value", "is_exact"),
    [
        ("bf16", "Q[i] if Q[i] > 0 else Q[i] * 0.2", False),
        ("bf16", "Q[i] if Q[i] > 2 else 0", True),
        ("bf16", "floor(Q[i])", True),
        ("f32", "Q[i]", True),
        ("f32", "exp(X[i]) / Z[i]", False),
        ("f32", "1 if exp(X[i]) / Z[i] > 0.5 else 0", True),
    ],
)
def test_a_quotient_is_exact_wherever_its_last_bits_could_show(output, value, is_exact):
    text = f"def f(X: f32[N], Z: f32[N]) -> Y: {output}[N] {{ Q[i] = X[i] / Z[i]; Y[i] = {value} }}"
    assert ("fast_divide" not in kernels_of(text, N=4096)) == is_exact


@pytest.mark.parametrize("function", ["expm1", "log1p"])
def test_a_cheap_function_keeps_its_relative_accuracy_near_zero(function, device):
    x = np.concatenate([sign * np.geomspace(1e-30, 0.9, 512) for sign in (1, -1)]).astype(ml_dtypes.bfloat16)
    found = nautilus.parse(f"def f(X: bf16[N]) -> Y: bf16[N] {{ Y[i] = {function}(X[i]) }}", device=device)(x)
    np.testing.assert_allclose(found.astype(np.float64), getattr(np, function)(x.astype(np.float64)), rtol=2**-8 * 1.01)


def test_tf32_operands_that_come_by_tma_are_rounded(device):
    a, identity = np.full((64, 64), 1 + 0.75 * 2**-10, np.float32), np.eye(64, dtype=np.float32)
    text = "def f(A: f32[M, K], B: f32[N, K]) -> C: f32[M, N] { C[i, j] = sum(A[i, k] * B[j, k] for k) }"
    kernel = nautilus.parse(scheduled(text, "C: tensorize(wgmma)", "f"), device=device, target="sm_90a", math="tf32")
    np.testing.assert_array_equal(kernel(a, identity), 1 + 2**-10)


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ("Mean: moments(2, y)", "Mean is no variance"),
        ("V: moments(2, x)", "cannot go in parts along x"),
        ("V: moments(2, y, y)", "cannot go in parts along y"),
        ("V: interleave(x)", "interleave"),
        ("V: phases(x)", "no phases along x"),
    ],
)
def test_a_rewrite_that_does_not_apply_is_refused_where_it_stands(directives, message):
    text = """def f(X: f32[H, W]) -> V: f32[W] {
      Mean[x] = mean(X[y, x] for y); V[x] = mean((X[y, x] - Mean[x]) ** 2 for y) }"""
    with pytest.raises(ScheduleError, match=message) as caught:
        source_of(scheduled(text, directives, "f"), H=64, W=8)
    assert caught.value.span.line_text.strip() == directives


@pytest.mark.parametrize(
    "total",
    [
        "sum(A[i, k] * B[k, j] if k <= i else 0 for k)",
        "sum(0 if A[i, k] > 0 else 0.5 * (A[i, k] * B[k, j]) for k)",
        "sum((-(A[i, k] * B[k, j]) if k >= j else 0) if k <= i else 0 for k)",
        "mean(-(A[i, k] * B[k, j]) if k < 40 else 0 for k)",
        "sum(A[i, k] * B[k, j] if A[i, j] > 0 else 0 for k)",
        "sum(A[i, k] * B[k, j] for k if j <= i)",
    ],
)
def test_a_product_under_a_choice_or_a_sign_takes_tensor_cores(total, device):
    text = f"def f(A: bf16[N, N], B: bf16[N, N]) -> C: f32[N, N] {{ C[i, j] = {total} }}"
    assert "tensorize(wgmma)" in completed(text, N=2048)
    check(scheduled(text, "C: tensorize(mma)", "f"), device=device, N=72)
    check(scheduled(text, "C: split(k, 16) -> ko, ki; bind(ko, to=block)", "f"), device=device, N=72)


def test_a_mask_of_results_hides_a_nan_and_still_guards_its_reads(device):
    text = """def f(A: bf16[N, N], B: bf16[N, N], M: bool[N, N]) -> (C: f32[N, N], D: f32[N, N]) {
      C[i, j] = sum(A[i, k] * B[k, j] if M[i, j] else 0 for k)
      D[i, j] = sum(A[i, k] * B[k, j + 5] if j + 5 < N and M[i, j] else 0 for k) }"""
    a, mask = np.ones((32, 32), ml_dtypes.bfloat16), np.tri(32, k=-1, dtype=bool)
    poisoned = a.copy()
    poisoned[0] = np.nan  # in a row that the mask leaves out
    c, d = nautilus.parse(scheduled(text, "C: tensorize(mma)", "f"), device=device)(poisoned, a, mask)
    np.testing.assert_array_equal(c, 32 * mask)
    np.testing.assert_array_equal(d, 32 * (mask & (np.arange(32) < 27)))


@pytest.mark.parametrize(("test", "directive"), [("k <= i", "scan("), ("Bin[k] == i", "scatter(")])
def test_a_scan_or_a_scatter_may_be_spelt_as_a_choice(test, directive, device):
    text = f"def f(X: f32[N], Bin: i32[N]) -> Y: f32[N] {{ Y[i] = sum(X[k] if {test} else 0 for k) }}"
    assert directive in check(text, device=device, N=3000)


MASKED = """def f(Q: bf16[H, S, 64], K: bf16[H, S, 64], V: bf16[H, S, 64], Seed: u64[]) -> O: bf16[H, S, 64] {{
  Mask[i, j] = {mask}
  Score[h, i, j] = sum(Q[h, i, d] * K[h, j, d] for d) / 8 if Mask[i, j] else -inf
  Top[h, i] = max(Score[h, i, j] for j)
  W[h, i, j] = exp(Score[h, i, j] - Top[h, i])
  Total[h, i] = sum(W[h, i, j] for j)
  {weights}
  O[h, i, d] = sum(P[h, i, j] * V[h, j, d] for j)
}}"""
DROPOUTS = [
    "Keep[h, i, j] = uniform(Seed, h, i, j) >= 0.5; P[h, i, j] = 2 * W[h, i, j] / Total[h, i] if Keep[h, i, j] else 0",
    "Keep[h, i, j] = f32(2 if uniform(Seed, h, i, j) >= 0.5 else 0)\n"
    "P[h, i, j] = bf16(W[h, i, j] * Keep[h, i, j] / Total[h, i])",
    "R[h, i, j] = uniform(Seed, h, i, j); Gone[h, i, j] = R[h, i, j] < 0.5\n"
    "P[h, i, j] = 0 if Gone[h, i, j] else 2 * W[h, i, j] / Total[h, i]",
]


@pytest.mark.parametrize(("mask", "has_lists"), [("j <= i", False), ("(i // 256 + j // 256) % 4 == 0", True)])
def test_a_named_mask_of_indices_is_listed_only_where_bounds_cannot_skip_it(mask, has_lists):
    text = MASKED.format(mask=mask, weights="P[h, i, j] = W[h, i, j] / Total[h, i]")
    assert ("skip(" in completed(text, H=64, S=4096)) == has_lists


@pytest.mark.parametrize("weights", DROPOUTS)
def test_attention_with_a_named_mask_of_dropout_is_one_kernel_that_draws_it_once(weights, device):
    text = MASKED.format(mask="j <= i", weights=weights)
    schedule = completed(text, H=96, S=1024)
    assert "compute_root" not in schedule and schedule.count("tensorize(wgmma)") == 2
    source = check(f"{text}\n{schedule}", device=device, H=2, S=128)
    assert source.count("nau::uniform_at(") <= 2  # a pipeline has a first iteration of its own


@pytest.mark.parametrize("weights", DROPOUTS)
def test_the_gradient_of_attention_with_dropout_needs_no_pass_for_the_total(weights, device):
    forward = nautilus.parse(MASKED.format(mask="j <= i", weights=weights), device=device).given(H=1, S=64)
    backward = forward.gradient("Q", "K", "V")
    assert re.search(r"dTotal\[h, i\] = sum\(.* for d < 64\)", backward.text)
    assert "f32(dO" not in backward.text

    rng, seed = np.random.default_rng(0), np.array(5, np.uint64)
    q, k, v, g = rng.standard_normal((4, 64, 64)).astype(ml_dtypes.bfloat16).astype(np.float64)
    kept = 2 * (uniform(seed, 0, *np.ogrid[:64, :64]) >= 0.5)
    p = np.tril(np.exp(q @ k.T / 8))
    p /= p.sum(1, keepdims=True)
    of_weights = g @ v.T * kept
    of_scores = p * (of_weights - (of_weights * p).sum(1, keepdims=True)) / 8
    operands = [x[None].astype(ml_dtypes.bfloat16) for x in (q, k, v, g)]
    found = backward(*operands[:3], seed, operands[3])
    for got, expected in zip(found, (of_scores @ k, of_scores.T @ q, (p * kept).T @ g), strict=True):
        np.testing.assert_allclose(got[0].astype(np.float64), expected, atol=0.02 * abs(expected).max())


def test_the_taps_of_a_depthwise_filters_gradient_stay_in_one_thread(device):
    text = """def f(X: bf16[N, H, H, C], G: bf16[N, H, H, C]) -> Y: f32[C, 3, 3] {
      Y[c, r, s] = sum(G[n, y, x, c] * pad(X[n, y + r - 1, x + s - 1, c], 0) for n, y, x) }"""
    tiled = "Y: split(c, 64) -> co, ci; bind(co, n, to=block); threads(256)\nas_written()"
    source = check(scheduled(text, tiled, "f"), device=device, N=2, H=32, C=64)
    assert re.search(r"float Y_total\[(\d+)\]", source)[1] == "72"


def test_several_kernels_that_each_break_a_limit_are_all_repaired():
    text = example("recurrences")
    backward = nautilus.parse(text, "decayed_attention").given(B=8, L=4096, H=32, D=128, E=128).gradient("Q", "K", "V")
    assert "tensorize(mma)" in completed(backward.text, target="sm_86", local_trials=0)


def test_staged_results_of_warps_take_no_more_shared_memory_than_their_operands():
    kernel = nautilus.parse(MATMUL, target="sm_86", device="cpu").given(M=4096, N=4096, K=4096, T="bf16")
    variant = kernel._scheduled(out=None)[1]
    assert "C: cache(shared" in kernel.schedule()
    assert variant.module.launches[0].shared_bytes <= 48 << 10


def test_the_three_sums_of_a_cosine_take_one_pass(device):
    text = """def f(X: f32[N, C, P], Z: f32[N, C, P]) -> Y: f32[C] {
      Dot[c] = sum(X[n, c, p] * Z[n, c, p] for n, p)
      Y[c] = Dot[c] * rsqrt(sum(X[n, c, p] ** 2 for n, p) * sum(Z[n, c, p] ** 2 for n, p)) }"""
    schedule = completed(text, N=256, C=60, P=1504)
    assert schedule.count("roll(Dot.") == 2
    check(f"{text}\n{schedule}", device=device, N=16, C=3, P=1504)


def test_an_exact_convolution_of_few_waves_has_as_many_warps_for_each_scheduler():
    kernel = nautilus.parse(example("conv"), "conv_nchw", target="sm_90a", device="cpu")
    kernel = kernel.given(T="f32", N=32, C=128, H=28, W=28, K=128, R=3, S=3)
    assert kernel._scheduled(out=None)[1].module.launches[-1].threads % 128 == 0


def test_threads_of_ragged_rows_fill_the_multiprocessor():
    sizes = {"M": 1 << 20, "Z": 1 << 25, "N": 1 << 20}
    assert "occupancy(16)" in completed(example("irregular"), "spmv", **sizes)
    assert "occupancy(12)" in completed(example("irregular"), "spmv", target="sm_86", **sizes)


def test_long_loops_in_an_unrolled_one_are_unrolled_only_in_part():
    text = """def f(S: f32[64, 16384]) -> Y: f32[64] { Y[i] = max(S[i, j] for j) }
    schedule f { Y: split(i, 16) -> io, ii; split(j, 128) -> jo, ji; bind(io, to=block); bind(ji, to=thread)
                    reorder(ii, jo); unroll(ii) }"""
    assert re.search(r"#pragma unroll \d+\n *for \(int Y_jo", kernels_of(text))


def test_an_instruction_that_loses_narrowly_still_gets_its_forks():
    text = """def f(X: bf16[512, 24, 29, 48], W: bf16[384, 48], B: bf16[384], S: bf16[384]
    ) -> Y: bf16[512, 12, 15, 384] {
      Y[n, y, x, k] = (sum(X[n, 2 * y, 2 * x, c] * W[k, c] for c) + B[k]) * S[k] }"""
    assert "tensorize(wgmma)" in completed(text)


def test_a_mask_of_bools_does_not_spread_out_the_floats_of_a_held_row(device):
    text = """def f(X: f32[M, 6144], Keep: bool[6144]) -> Y: f32[M, 6144] {
      S[i, j] = X[i, j] if Keep[j] else -1e4
      Top[i] = max(S[i, j] for j)
      Y[i, j] = exp(S[i, j] - Top[i]) / sum(exp(S[i, k] - Top[i]) for k) }
    schedule f { Y: bind(i, to=block); threads(256)
      Top: compute_at(Y.i)
      Keep, X: cache(register, at=Y.i) }"""
    assert re.search(r"store_vector<4>\(Y \+ .* t1x256 \* 4\)", check(text, device=device, M=3))


def test_rows_are_held_though_several_passes_compute_the_same_function_of_them():
    text = """def f(X: f32[24576, 1024], G: f32[1024], B: f32[1024]) -> Y: f32[24576, 1024] {
      Mean[i] = mean(X[i, j] for j)
      Norm[i, j] = (X[i, j] - Mean[i]) * rsqrt(mean((X[i, k] - Mean[i]) ** 2 for k) + 1e-5) * G[j] + B[j]
      S[i, j] = Norm[i, j] * sigmoid(Norm[i, j])
      Top[i] = max(S[i, j] for j)
      Y[i, j] = exp(S[i, j] - Top[i]) / sum(exp(S[i, k] - Top[i]) for k) }"""
    assert "X: cache(register" in completed(text)


@pytest.mark.parametrize("rows", [50, 192])
@pytest.mark.parametrize("earlier", ["k <= i", "k >= i"])
def test_a_short_scan_down_columns_takes_its_map_along(device, earlier, rows):
    text = f"""def f(X: f32[M, N]) -> Y: f32[M, N] {{
      Total[i, j] = sum(X[k, j] for k if {earlier})
      Y[i, j] = Total[i, j] - X[i, j] }}"""
    schedule = completed(text, M=rows, N=19680)
    assert check(f"{text}\n{schedule}", device=device, M=rows, N=72).count("__global__") == 1


def test_threads_take_runs_of_rows_in_a_scan_down_columns(device):
    text = """def f(X: f32[256, 32]) -> Y: f32[256, 32] { Y[i, j] = sum(X[k, j] for k if k <= i) }
    schedule f { Y: scan(i); split(j, 32) -> jo, ji; bind(jo, to=block); threads(256) }"""
    assert "t8x32 * 256" in check(text, device=device)  # eight rows of 32


def test_a_gather_within_short_rows_gives_each_thread_whole_vectors():
    text = "def f(X: bf16[M, 128], At: i64[M, 128]) -> Y: bf16[M, 128] { Y[i, j] = pad(X[i, At[i, j]], 0) }"
    assert "store_vector<8>(Y" in kernels_of(text, M=40000)


def test_attention_of_one_query_on_ordinary_cores_takes_many_keys_at_a_time():
    text = """def f(Q: bf16[128, 128], K: bf16[128, 961, 128], V: bf16[128, 961, 128]) -> O: bf16[128, 128] {
      S[h, j] = sum(Q[h, d] * K[h, j, d] for d)
      Top[h] = max(S[h, j] for j)
      Total[h] = sum(exp(S[h, j] - Top[h]) for j)
      O[h, e] = sum(exp(S[h, j] - Top[h]) / Total[h] * V[h, j, e] for j) }"""
    assert "S: compute_at(O." in completed(text)


def test_the_taps_of_a_depthwise_gradient_do_not_shorten_its_chunks():
    text = """def f(X: bf16[24, 192, 192, 64], G: bf16[24, 192, 192, 64]) -> (W: bf16[64, 3, 3], B: bf16[64]) {
      W[c, r, s] = sum(G[n, y, x, c] * pad(X[n, y + r - 1, x + s - 1, c], 0) for n, y, x)
      B[c] = sum(G[n, y, x, c] for n, y, x) }"""
    assert dict(space_of(text)[1].default.values)["W.chunk"] >= 64


def test_an_exact_product_unrolls_no_more_than_the_instruction_cache_holds(device):
    values = {"C.rows": 128, "C.columns": 128, "C.chunk": 32, "C.thread_rows": 8, "C.thread_columns": 16}
    schedule = completed(MATMUL, sketch="fma", values=values, T="f32", M=1536, N=3072, K=1536)
    assert "split(ki, 16) -> kh, ku" in schedule
    assert "unroll(ku)" in schedule
    check(f"{MATMUL}\n{schedule}", device=device, T="f32", M=130, N=70, K=75)
