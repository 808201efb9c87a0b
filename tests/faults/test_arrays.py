"""Arrays as they really come: bools with any byte, strides and lengths that TMA cannot take, and images to count."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support import MATMUL, check, scheduled

import nautilus


@pytest.mark.parametrize("length", [5, 4096])
def test_any_byte_but_zero_is_true(length, device):
    raw = np.resize(np.uint8([0, 255, 2, 1, 128]), length)
    text = """def f(B: bool[N]) -> (Count: i32[], Not: bool[N], Copy: bool[N], Same: bool[N]) {
      Count = sum(B[i] for i); Not[i] = not B[i]; Copy[i] = B[i]; Same[i] = B[i] == B[3]
    }"""
    kernel = nautilus.parse(text, device=device)
    for count, inverse, copy, same in (kernel(raw.view(bool)), kernel.reference(raw.view(bool))):
        assert count == np.count_nonzero(raw)
        assert [x.view(np.uint8).tolist() for x in (~inverse, copy, same)] == [(raw != 0).tolist()] * 3


def test_an_axis_beyond_32_bits_is_not_copied_by_tma():
    kernel = nautilus.parse(MATMUL, "matmul", target="sm_90a").given(N=64, K=64, T="bf16")
    assert "A_map" in kernel.given(M=2**30).source()
    assert "A_map" not in kernel.given(M=2**31 + 256).source()


@pytest.mark.parametrize("dynamic", [(), ("K",), ("M", "N", "K")])
def test_rows_may_run_backwards(dynamic, device):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 128, 128)).astype(np.float16)
    kernel = nautilus.parse(MATMUL, "matmul", target="sm_90a", device=device, dynamic=dynamic)
    np.testing.assert_array_equal(kernel(a[::-1], b[::-1]), a[::-1] @ b[::-1])


@pytest.mark.parametrize("shift", [3, 2**32, 2**32 + 3, -(2**32), 2**63 - 1])
def test_a_box_beyond_32_bits_holds_zeros(shift, device):
    text = "def f(X: bf16[64, 64], s: i64) -> Y: bf16[64, 64] { Y[i, j] = pad(X[i + s, j], 0) }"
    text = scheduled(text, "Y: split(i, 32) -> io, ii\n bind(io, to=block)\nX: cache(shared, at=Y.io, via=tma)", "f")
    found = nautilus.parse(text, target="sm_90a", device=device)(np.ones((64, 64), bfloat16), s=shift)
    assert found.astype(np.float32).sum() == 64 * max(64 - abs(shift), 0)


def test_a_scatter_over_an_image_can_be_reduced(device):
    text = """def f(X: i32[M, N]) -> (Y: i32[], Top: i64[]) {
      C[b < 16] = sum(1 for y, x if X[y, x] == b); Y = sum(C[b] for b); Top = argmax(C[b] for b)
    }"""
    assert "atomic_add" in check(text, device=device, M=40, N=50)


def test_a_bilateral_grid(device):
    text = """def f(X: f32[H, W]) -> Y: f32[H, W] {
      Level[y, x] = clamp(i32(X[y, x] * 4 + 8), 0, 15)
      Sum[v < H // 8, u < W // 8, z < 16] = sum(X[y, x] for y, x if y // 8 == v and x // 8 == u and Level[y, x] == z)
      Count[v < H // 8, u < W // 8, z < 16] = sum(1.0 for y < H, x < W
        if y // 8 == v and x // 8 == u and Level[y, x] == z)
      Total[v, u, z] = sum(pad(Sum[v + a, u + b, z + c], 0) for a in -1..2, b in -1..2, c in -1..2)
      Weight[v, u, z] = sum(pad(Count[v + a, u + b, z + c], 0) for a in -1..2, b in -1..2, c in -1..2)
      Y[y, x] = Total[y // 8, x // 8, Level[y, x]] / Weight[y // 8, x // 8, Level[y, x]]
    }"""
    assert "atomic_add" in check(text, device=device, H=32, W=48)


@pytest.fixture
def determinism():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


SCATTER = "def f(X: T[N], Bin: i32[N]) -> Y: T[64] { Y[b] = sum(X[n] for n if Bin[n] == b) }"


def test_floats_take_no_atomics_once_pytorch_asks_for_determinism(determinism, device):
    kernel, place = nautilus.parse(SCATTER, device=device), "cuda" if device == "gpu" else "cpu"
    x, bins = torch.randn(3000, device=place), torch.randint(0, 64, (3000,), dtype=torch.int32, device=place)
    wanted = kernel(x, bins)
    assert "atomic_add" in kernel.source(x, bins)
    determinism(True)
    assert "atomic_add" not in kernel.source(x, bins)
    assert "atomic_add" in kernel.source(bins, bins)
    first = kernel(x, bins)
    torch.testing.assert_close(first, wanted)
    assert all(torch.equal(first, kernel(x, bins)) for _ in range(3))


def test_a_written_scatter_of_floats_is_then_an_error(determinism):
    determinism(True)
    with pytest.raises(nautilus.ScheduleError, match="PyTorch asks for deterministic algorithms"):
        nautilus.parse(scheduled(SCATTER, "Y: scatter(b)", "f")).given(N=99, T="f32").source()


def test_or_with_warn_only_a_warning(determinism):
    determinism(True, warn_only=True)
    with pytest.warns(UserWarning, match="is not deterministic"):
        assert "atomic_add" in nautilus.parse(scheduled(SCATTER, "Y: scatter(b)", "f")).given(N=99, T="f32").source()
