"""Stages share kernels: rows, epilogues, siblings, several outputs and overlapped tiles."""

import numpy as np
import pytest
from support import MATMUL, assert_close, check, completed, example, scheduled

import nautilus

ROWS = example("rows")


def kernels(source):
    return source.count("__global__")


@pytest.mark.parametrize("length", [3, 100, 768, 4100, 40000])
@pytest.mark.parametrize("kernel", ["softmax", "layernorm", "rmsnorm"])
def test_a_row_is_read_once(kernel, length, device):
    schedule = completed(ROWS, kernel, M=1 << 16, N=length, T="bf16")
    assert "cache(register" in schedule
    assert kernels(check(ROWS + schedule, kernel, device, M=5, N=length, T="bf16")) == 1


@pytest.mark.parametrize("kernel", ["softmax", "layernorm"])
@pytest.mark.parametrize("fusion", ["held", "streamed", "apart"])
def test_each_way_to_fuse_a_row(kernel, fusion, device):
    sizes = {"M": 3, "N": 70001, "T": "f32"}
    check(ROWS + completed(ROWS, kernel, fusion=fusion, **sizes), kernel, device, **sizes)


@pytest.mark.parametrize(("length", "dtype", "width"), [(3, "f32", 4), (6, "bf16", 8), (10, "f32", 4)])
@pytest.mark.parametrize("count", [4096, 4099])
def test_short_rows_are_read_16_bytes_at_a_time(length, dtype, width, count, device):
    schedule = completed(ROWS, "softmax", M=1 << 24, N=length, T=dtype)
    assert f"load_vector<{width}>(" in check(ROWS + schedule, "softmax", device, M=count, N=length, T=dtype)


def test_a_long_row_lives_in_a_cluster():
    text = completed(ROWS, "softmax", M=1024, N=131072, T="f32")
    assert text.count("to=cluster") == 3
    assert "cache(register" in text


def test_a_row_of_millions_takes_two_passes():
    text = completed(ROWS, "softmax", M=2, N=1 << 23, T="f32")
    assert "roll(Total." in text
    assert "store_root()" in text


def test_a_row_of_dynamic_length(device):
    assert kernels(check(ROWS, "softmax", device, dynamic=["N"], M=600, N=5000, T="f32")) == 2  # one for each version


@pytest.mark.parametrize("fusion", ["held", "streamed", "apart"])
def test_rows_of_infinities_follow_the_formula(fusion, device):
    x = np.random.default_rng(0).normal(size=(5, 40000)).astype(np.float32)
    x[0], x[1, :30000], x[2], x[3, 39000] = -np.inf, -np.inf, -3e38, np.inf
    kernel = nautilus.parse(
        ROWS + completed(ROWS, "softmax", fusion=fusion, M=5, N=40000, T="f32"), "softmax", device=device
    )
    assert list(np.isnan(kernel(x)).any(axis=1)) == [True, False, False, True, False]
    assert_close(kernel(x), kernel.reference(x))


FUSIONS = {
    "softmax down columns": (
        "X: T[N, M]) -> Y: T[N, M]",
        "Top[j] = max(X[i, j] for i); W[i, j] = exp(X[i, j] - Top[j]); Y[i, j] = W[i, j] / sum(W[k, j] for k)",
    ),
    "residual and norm": (
        "X: T[M, N], R: T[M, N]) -> (Sum: T[M, N], Y: T[M, N])",
        "Sum[i, j] = X[i, j] + R[i, j]; Y[i, j] = Sum[i, j] * rsqrt(mean(Sum[i, k] ** 2 for k) + 1e-6)",
    ),
    "norm with statistics": (
        "X: T[M, N]) -> (Y: T[M, N], Mean: f32[M], Scale: f32[M])",
        "Mean[i] = mean(X[i, j] for j); Scale[i] = rsqrt(mean((X[i, j] - Mean[i]) ** 2 for j) + 1e-5); "
        "Y[i, j] = (X[i, j] - Mean[i]) * Scale[i]",
    ),
    "two reductions": (
        "X: T[M, N]) -> (Low: T[M], Where: i64[M])",
        "Low[i] = min(X[i, j] for j); Where[i] = argmax(X[i, j] for j)",
    ),
    "nearest and its distance": (
        "X: T[M, 64], C: T[N, 64]) -> (Nearest: i64[M], Gap: f32[M])",
        "D[i, j] = sum(X[i, k] * C[j, k] for k); Nearest[i] = argmin(D[i, j] for j); Gap[i] = 2 * min(D[i, j] for j)",
    ),
    "a scale for each group": (
        "X: T[M, N]) -> (Q: T[M, N], Scale: f32[M, N // 40])",
        "Scale[i, g] = max(abs(X[i, 40 * g + k]) for k < 40) + 1; Q[i, j] = X[i, j] / Scale[i, j // 40]",
    ),
    "two maps": ("X: T[M, N]) -> (P: T[M, N], Q: T[M, N])", "P[i, j] = X[i, j] + 1; Q[i, j] = X[i, j] * 2"),
    "entropy, which has no repair": (
        "X: T[M, N]) -> H: f32[M]",
        "Top[i] = max(X[i, j] for j); Z[i, j] = X[i, j] - Top[i]; Total[i] = sum(exp(Z[i, j]) for j); "
        "H[i] = log(Total[i]) - sum(exp(Z[i, j]) * Z[i, j] for j) / Total[i]",
    ),
    "product and row norm": (
        "X: T[M, 64], W: T[N, 64]) -> Y: T[M, N]",
        "P[i, j] = sum(X[i, k] * W[j, k] for k); Y[i, j] = P[i, j] * rsqrt(mean(P[i, k] ** 2 for k) + 1e-6)",
    ),
    "loss without logits": (
        "X: T[M, 64], W: T[N, 64]) -> Y: f32[M]",
        "P[i, j] = sum(X[i, k] * W[j, k] for k); Top[i] = max(P[i, j] for j); "
        "Y[i] = Top[i] + log(sum(exp(P[i, j] - Top[i]) for j))",
    ),
    "two projections": (
        "X: T[M, 256], U: T[N, 256], W: T[N, 256]) -> (P: T[M, N], Q: T[M, N])",
        "P[i, j] = sum(X[i, k] * U[j, k] for k); Q[i, j] = sum(X[i, k] * W[j, k] for k)",
    ),
    "two layers": (
        "X: T[M, 64], U: T[N, 64], W: T[64, N]) -> Y: T[M, 64]",
        "H[i, j] = max(sum(X[i, k] * U[j, k] for k), 0); Y[i, e] = sum(H[i, j] * W[e, j] for j)",
    ),
}


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("name", FUSIONS)
def test_one_kernel(name, dtype, device):
    signature, body = FUSIONS[name]
    text = f"def f({signature} {{\n{body.replace('; ', chr(10))}\n}}\n"
    # On ordinary cores two layers are faster apart, so there the search moves on from the sketch that fuses them.
    sketch = "fma" if (name, dtype) == ("two layers", "f32") else None
    schedule = completed(text, sketch=sketch, M=1 << 17, N=200, T=dtype)
    assert kernels(check(text + schedule, None, device, M=136, N=200, T=dtype)) == 1


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("fusion", ["held", "streamed", "apart"])
def test_a_norm_keeps_the_scale_that_guards_its_range(scale, fusion, device):
    text = """def f(X: f32[M, N]) -> Y: f32[M] {
      A[i] = max(abs(X[i, j]) for j)
      Y[i] = A[i] * sqrt(sum((X[i, j] / A[i]) ** 2 for j))
    }\n"""
    x = np.random.default_rng(0).normal(size=(2, 300)) * scale
    kernel = nautilus.parse(text + completed(text, fusion=fusion, M=2, N=300), device=device)
    np.testing.assert_allclose(kernel(x.astype(np.float32)), np.linalg.norm(x, axis=1), rtol=1e-5)


@pytest.mark.parametrize("term", ["f32(bf16(X[i, j] / Top[i]))", "exp(X[i, j] - 0.5 * Top[i])"])
def test_streaming_keeps_casts_and_undefined_exponents(term, device):
    text = f"def f(X: f32[M, N]) -> Y: f32[M] {{\n Top[i] = max(X[i, j] for j)\n Y[i] = sum({term} for j)\n}}\n"
    x = np.random.default_rng(0).normal(size=(3, 300)).astype(np.float32)
    x[2] = -np.inf
    kernel = nautilus.parse(text + completed(text, fusion="streamed", M=3, N=300), device=device)
    assert_close(kernel(x), kernel.reference(x))


def test_products_that_share_an_operand_load_it_once(device):
    schedule = completed(example("linear"), "swiglu", M=4096, N=14336, K=4096)
    assert "roll(" in schedule
    assert schedule.count("via=tma") == 4
    assert kernels(check(example("linear") + schedule, "swiglu", device, M=150, N=136, K=200)) == 1


def test_a_transpose_goes_through_shared_memory(device):
    schedule = completed(ROWS, "transpose", M=8192, N=8192, T="f32")
    assert "X: cache(shared" in schedule
    check(ROWS + schedule, "transpose", device, M=100, N=132, T="f32")


@pytest.mark.parametrize("kernel", ["jacobi_x4", "harris", "blur"])
def test_stencil_stages_overlap_their_tiles(kernel, device):
    schedule = completed(example("stencils"), kernel, H=8192, W=8192)
    assert kernels(check(example("stencils") + schedule, kernel, device, H=100, W=400)) == 1


@pytest.mark.parametrize(
    ("dtype", "directives"),
    [
        ("f32", "C: split(k, 20) -> kc, ki; bind(kc, to=cluster)"),
        ("f32", "C: split(j, 32) -> jc, ji; bind(jc, to=cluster); persistent()"),
        ("bf16", "C: split(k, 32) -> kc, ki; bind(kc, to=cluster); tensorize(wgmma)"),
        ("i32", "C: split(k, 2, 4) -> kb, kc, kt; bind(kb, to=block); bind(kc, to=cluster); bind(kt, to=thread)"),
    ],
)
def test_loops_bound_to_a_cluster(dtype, directives, device):
    assert "__cluster_dims__" in check(scheduled(MATMUL, directives), None, device, T=dtype, M=70, N=72, K=88)
