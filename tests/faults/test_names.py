"""Giving a value a name changes nothing: not its type, its wrapping, its known bounds or its gradient."""

import numpy as np
import pytest
import torch

import nautilus

X = np.random.default_rng(0).standard_normal(96)
WAVE = "cos(2 * pi * k * n / N)"


@pytest.mark.parametrize(
    "stages",
    [
        f"W[k, n] = {WAVE}; Y[k] = sum(X[n] * W[k, n] for n)",
        "A[k, n] = 2 * pi * k * n / N; W[k, n] = cos(A[k, n]); Y[k] = sum(X[n] * W[k, n] for n)",
        f"W[k < N, n < N] = {WAVE}; Y[k] = sum(X[n] * pad(W[k, n], 0.1) for n)",
        f"W[k < N, n < N] = {WAVE}; Y[k] = sum(X[n] * edge(W[k, n]) for n)",
        f"Third = sum(1 / 3 for m < 3); Y[k] = sum(X[n] * {WAVE} for n) * Third",
    ],
)
def test_a_stage_of_indices_is_f64_for_a_reader_in_f64(stages, device):
    kernel = nautilus.parse(f"def f(X: f64[N]) -> Y: f64[N] {{ {stages} }}", device=device)
    np.testing.assert_allclose(kernel(X), np.fft.fft(X).real, atol=1e-11, rtol=0)


def test_a_weak_stage_serves_readers_of_both_types(device):
    text = """def f(X: f64[N], Z: f32[N]) -> (Y: f64[N], V: f32[N]) {
      W[i] = sqrt(i + 0.1); Y[i] = X[i] * W[i]; V[i] = Z[i] * W[i]
    }
    schedule f { W, W_f64: compute_root() }"""
    wide, narrow = nautilus.parse(text, device=device)(X, X.astype(np.float32))
    np.testing.assert_allclose(wide, X * np.sqrt(np.arange(96) + 0.1), rtol=1e-14)
    np.testing.assert_allclose(narrow, wide, rtol=1e-6)


def test_a_stage_of_indices_takes_the_type_of_a_narrow_tensor(device):
    kernel = nautilus.parse(
        "def f(X: i32[N]) -> Y: i64[N] { H[i] = i * 2654435761; Y[i] = X[i] + H[i] }", device=device
    )
    assert kernel(np.zeros(9, np.int32)).tolist() == (np.arange(9) * 2654435761).astype(np.int32).tolist()


@pytest.mark.parametrize(
    "stages",
    [
        "K[i] = clamp(i32(X[i]), 0, 7); V[i] = T[K[i]]",
        "L[i] = max(i32(X[i]), 0); K[i] = min(L[i], 7); V[i] = T[K[i]]",
        "K[i] = clamp(i64(X[i]), 0, 7); Same[j] = T[j] + 0; V[i] = Same[K[i]]",
        "K[i] = i32(X[i]); Inside[i] = 0 <= K[i] < 8; V[i] = T[K[i]] if Inside[i] else 7 * (X[i] > 0)",
    ],
)
@pytest.mark.parametrize("placed", ["", "K: compute_root()"])
def test_a_named_subscript_keeps_its_bounds(stages, placed, device):
    text = f"def f(X: f32[N], T: f32[8]) -> V: f32[N] {{ {stages} }}\nschedule f {{ {placed} }}"
    found = nautilus.parse(text, device=device)(np.float32([-5, 3, 99]), np.arange(8, dtype=np.float32))
    assert found.tolist() == [0, 3, 7]


def test_a_named_subscript_that_may_stray_is_still_refused():
    with pytest.raises(nautilus.ProgramError, match="may be outside T"):
        nautilus.parse("def f(X: f32[4], T: f32[8]) -> V: f32[4] { K[i] = clamp(i32(X[i]), 0, 8); V[i] = T[K[i]] }")


@pytest.mark.parametrize(
    ("stages", "wanted"),
    [
        ("L[i] = log(X[i]); Y[i] = L[i] if X[i] > 0 else 0", [0, 0.5, 0, 0.25]),
        ("L[i] = log(X[i]); M[i] = 2 * L[i]; Y[i] = M[i] / 2 if X[i] > 0 else 0", [0, 0.5, 0, 0.25]),
        ("L[i] = log(X[i]); Y[i] = L[i // 2 * 2 + 1]", [0, 1, 0, 0.5]),
        ("L[i] = log(X[i]); Y[i] = sum(L[k] for k if k % 2 == 1 and k <= i)", [0, 1.5, 0, 0.25]),
        ("L[i < N] = log(X[i]); Y[i] = pad(L[i32(X[i]) - 1], 0)", [0, 0.5, 0, 0.25]),
    ],
)
def test_no_gradient_passes_where_no_kept_term_reads_a_stage(stages, wanted):
    x = torch.tensor([0.0, 2, 0, 4], requires_grad=True)
    nautilus.parse(f"def f(X: f32[N]) -> Y: f32[N] {{ {stages} }}").torch_op()(x).sum().backward()
    assert x.grad.tolist() == wanted
