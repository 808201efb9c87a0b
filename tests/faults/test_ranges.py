"""A result is finite wherever its formula is, and a term that is left out has no effect, on tensor cores too."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import example, kernels_in, scheduled

import nautilus

RANDOM = np.random.default_rng(0)


def product(term, dtype, device, target="sm_90a", tensor_cores=True):
    text = f"def f(A: {dtype}[M, K], B: {dtype}[K, N], s: f32 = 1) -> C: f32[M, N] {{ C[i, j] = sum({term}) }}"
    directive = f"C: tensorize({'wgmma' if target == 'sm_90a' else 'mma'})" * tensor_cores
    return nautilus.parse(scheduled(text, directive, "f"), device=device, target=target)


@pytest.mark.parametrize("rows", [4, 64])
@pytest.mark.parametrize(
    ("term", "value", "scale", "wanted"),
    [
        ("(A[i, k] * s) * (B[k, j] * s)", 2.0**66, 2.0**-66, 64),
        ("(A[i, k] * s) * (B[k, j] * s)", 2.0**-83, 2.0**83, 64),
        ("A[i, k] * B[k, j] * s", 2.0**63, 2.0**-126, 64),
        ("A[i, k] * B[k, j] / K", 2.0**63, 1, 2.0**126),
    ],
)
@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("bf16", bfloat16)])
def test_a_scale_keeps_a_sum_in_range(term, value, scale, wanted, rows, name, dtype, device):
    a, b = np.full((rows, 64), value, dtype), np.full((64, rows), value, dtype)
    assert (
        product(f"{term} for k", name, device, tensor_cores=name == "bf16" and rows > 4)(a, b, s=scale) == wanted
    ).all()


@pytest.mark.parametrize("value", [2.0**100, 2.0**-100])
def test_a_rolled_scale_keeps_a_sum_in_range(value, device):
    text = """def f(X: f32[M, N]) -> Y: f32[M] {
      Top[i] = max(X[i, j] for j); Y[i] = sum((X[i, j] / Top[i]) ** 2 for j)
    }
    schedule f { Y: split(j, 32) -> jo, ji\n Top: roll(Y.jo) }"""
    assert nautilus.parse(text, device=device)(np.full((3, 64), value, np.float32)).tolist() == [64] * 3


@pytest.mark.parametrize("dynamic", [(), ("L",)])
@pytest.mark.parametrize("value", [2.0**126, 2.0**-120])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_weighted_mean_has_the_range_of_its_values(dtype, value, dynamic, device):
    text = """def f(S: T[M, L], V: T[L, D]) -> O: T[M, D] {
      Top[i] = max(S[i, j] for j); W[i, j] = exp(S[i, j] - Top[i]); Total[i] = sum(W[i, j] for j)
      O[i, d] = sum(W[i, j] / Total[i] * V[j, d] for j)
    }"""
    kernel = nautilus.parse(text, device=device, dynamic=dynamic)
    assert (kernel(np.zeros((64, 256), dtype), np.full((256, 64), value, dtype)) == value).all()


def test_weights_that_are_rounded_to_f16_keep_their_small_values(device):
    text = """def f(S: f32[M, L], V: f16[L, D]) -> O: f32[M, D] {
      Top[i] = max(S[i, j] for j); W[i, j] = exp(S[i, j] - Top[i]); Total[i] = sum(W[i, j] for j)
      O[i, d] = sum(f16(W[i, j] / Total[i]) * V[j, d] for j)
    }
    schedule f { O: tensorize(mma) }"""
    scores, values = np.full((16, 4096), -9, np.float32), np.ones((4096, 16), np.float16)
    scores[:, 0] = 0
    np.testing.assert_allclose(nautilus.parse(text, device=device)(scores, values), 1, rtol=1e-3)


@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_a_subnormal_temperature_leaves_the_largest_term(dynamic, device):
    text = "def f(X: f32[N], s: f32) -> Y: f32[] { Top = max(X[j] for j); Y = sum(exp((X[j] - Top) / s) for j) }"
    assert nautilus.parse(text, device=device, dynamic=dynamic)(np.arange(300, dtype=np.float32), s=1e-39) == 1


def test_two_moved_factors_overflow_only_as_written(device):
    kernel = product("f32(A[i, k]) * f32(B[k, j]) * s / s for k", "f16", device, tensor_cores=False)
    a = np.full((64, 64), 128, np.float16)
    assert (kernel(a, a, s=2.0**110) == 2**20).all()


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(("value", "wanted"), [(300, 300**2 * 64), (2**-14, 2**-22)])
def test_a_computed_f16_operand_has_the_range_of_f32(target, value, wanted, device):
    kernel = product("A[i, k] ** 2 * B[k, j] for k", "f16", device, target=target)
    a, b = np.full((64, 64), value, np.float16), np.ones((64, 64), np.float16)
    np.testing.assert_allclose(kernel(a, b), wanted, rtol=2**-10)
    assert ".tf32.tf32" in kernel.source(a, b)


@pytest.mark.parametrize("operand", ["f16(A[i, k] ** 2)", "max(A[i, k], 0)", "(A[i, k] if k % 2 == 0 else -A[i, k])"])
def test_an_operand_that_is_cast_or_only_chosen_stays_f16(operand):
    source = product(f"{operand} * B[k, j] for k", "f16", "cpu", target="sm_90a").given(M=256, N=256, K=256).source()
    assert ".f32.f16.f16" in source
    assert "tf32" not in source


def test_a_stage_of_bytes_may_exceed_them(device):
    text = """def f(A: i8[M, K], B: i8[K, N]) -> C: i32[M, N] {
      Twice[i, k] = A[i, k] * 2; C[i, j] = sum(Twice[i, k] * B[k, j] for k)
    }
    schedule f { Twice: compute_root() }"""
    a = np.full((64, 64), 100, np.int8)
    assert (nautilus.parse(text, device=device)(a, a) == 200 * 100 * 64).all()


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("over", ["for k if k <= i", "for k < i + 1", "for k if k >= j", "for k if i % 2 == 0"])
def test_a_masked_nan_has_no_effect_on_tensor_cores(over, target, device):
    kernel = product(f"A[i, k] * B[k, j] {over}", "bf16", device, target=target)
    a, b = RANDOM.integers(1, 4, (2, 128, 128)).astype(bfloat16)
    np.testing.assert_array_equal(kernel(a, b), kernel.reference(a, b))
    a[70, 20], b[40, 3], b[50, 7] = np.nan, np.nan, np.inf
    wanted = kernel.reference(a, b)
    assert np.isfinite(wanted[:, 3]).any() or np.isfinite(wanted[70]).any()
    np.testing.assert_array_equal(kernel(a, b), wanted)


def test_a_nan_value_reaches_only_the_queries_whose_window_holds_it(device):
    kernel = nautilus.parse(example("attention"), "window_attention", device=device).given(window=20)
    q, k, v = RANDOM.standard_normal((3, 1, 1, 128, 64)).astype(bfloat16)
    v[0, 0, 70, 5] = np.nan
    assert np.argwhere(np.isnan(kernel(q, k, v)[0, 0])).tolist() == [[row, 5] for row in range(70, 90)]
    assert kernels_in(kernel.source(q, k, v)) == 1


def test_a_plain_product_has_no_fallback():
    source = product("A[i, k] * B[k, j] for k", "bf16", "cpu").given(M=250, N=256, K=200).source()
    assert source.count("__global__") == 1


def test_the_largest_scaled_term_of_a_softmax_is_exactly_its_maximum(device):
    text = """def f(X: f32[M, N], s: f32) -> Y: f32[M, N] {
      Top[i] = max(X[i, j] * s for j); W[i, j] = exp(X[i, j] * s - Top[i]); Y[i, j] = W[i, j] / sum(W[i, k] for k)
    }"""
    kernel, x = nautilus.parse(text, device=device), RANDOM.uniform(1e12, 2e12, (8, 64)).astype(np.float32)
    np.testing.assert_array_equal(kernel(x, s=0.3), x == x.max(1, keepdims=True))
    assert "nau::rounded_mul(" in kernel.source(x)  # the emulator fuses nothing, so only this shows it there


@pytest.mark.parametrize(
    ("value", "x", "scale", "wanted"),
    [
        ("X[i] / s", 2.0**-60, 2.0**-140, 2.0**80),
        ("X[i] / 7.174648137343064e-43", 2.0**-60, 1, 2.0**80),
        ("X[i] * s * s", 2.0**120, 2.0**-100, 2.0**-80),
        ("tanh(X[i] / s)", 0, 2.0**-140, 0),
        ("log(sigmoid(X[i]))", -96, 1, -96),
    ],
)
def test_a_narrow_result_hides_no_overflow(value, x, scale, wanted, device):
    kernel = nautilus.parse(f"def f(X: bf16[N], s: f32) -> Y: bf16[N] {{ Y[i] = {value} }}", device=device)
    assert kernel(np.full(4, x, bfloat16), s=scale).tolist() == [wanted] * 4


@pytest.mark.parametrize("name", ["log10", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "isinf"])
def test_a_function_is_accurate_over_its_whole_range(name, device):
    sizes = np.float32([0, 1e-30, 1e-4, 0.3, 0.999, 1, 1.001, 10, 89, 1000, 1e30, np.inf, np.nan])
    x = np.concatenate([sizes, -sizes])
    kernel = nautilus.parse(f"def f(X: f32[N]) -> Y: f32[N] {{ Y[i] = {name}(X[i]) }}", device=device)
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(kernel(x), wanted, rtol=5e-7)


def test_erfc_keeps_its_tail(device):
    kernel = nautilus.parse("def f(X: f32[N]) -> Y: f32[N] { Y[i] = erfc(X[i]) }", device=device)
    np.testing.assert_allclose(kernel(np.float32([-9, 0, 9])), [2, 1, 4.13703174651381e-37], rtol=1e-6)
