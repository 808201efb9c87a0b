"""Calls with arrays as users have them. Each is repeated, for on a card the second takes a shortcut."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import nautilus
from nautilus.api import compiling

ADD = "def add(A: T[M, N], B: T[M, N]) -> C: T[M, N] { C[i, j] = A[i, j] + 2 * B[i, j] }"
SCALE = "def scale(X: f32[N], by: f32 = 2, plus: const = 0) -> Y: f32[N] { Y[i] = X[i] * by + plus }"
MATMUL = "def matmul(A: T[M, K], B: T[K, N]) -> C: T[M, N] { C[i, j] = sum(A[i, k] * B[k, j] for k) }"


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


@pytest.fixture
def compiled(monkeypatch):
    """The problems for which code was made."""
    problems, choose = [], compiling.choose
    monkeypatch.setattr(compiling, "choose", lambda problem, *rest: problems.append(problem) or choose(problem, *rest))
    return problems


def test_the_result_is_of_the_arguments_kind_and_out_is_returned(place):
    add, a, b = place.parse(ADD), numbers(8, 8), numbers(8, 8).T.copy()
    x, y, out = place.put(a), place.put(b), place.put(0 * a)
    for _ in range(2):
        place.check(add(x, y), a + 2 * b)
        place.check(add(B=x, A=y), b + 2 * a)
        place.check(add(x, x), 3 * a)
        assert add(x, y, out=out) is out
        place.check(out, a + 2 * b)


def test_several_outputs_are_a_tuple(place):
    kernel = place.parse("def f(X: f32[N]) -> (At: i64[], Y: f32[N]) { At[] = argmax(X[i] for i); Y[i] = -X[i] }")
    x = np.float32([2, 7, 7, 1])
    for out in (None, None, *[[place.put(np.array(9)), place.put(x)]] * 2):
        at, y = kernel(place.put(x), out=out)
        place.check(at, np.array(1))
        place.check(y, -x)


def test_any_strides(place):
    add, big = place.parse(ADD), numbers(16, 8)
    views = [lambda a: a[:8], lambda a: a[:8].T, lambda a: a[::2]]
    if place.library == "torch":
        views += [lambda a: a[:1].expand(8, 8) if hasattr(a, "expand") else np.broadcast_to(a[:1], (8, 8))]
    else:
        views += [lambda a: a[::-2, ::-1], lambda a: np.broadcast_to(a[:1], (8, 8))]
    there = place.put(big)
    for view in views * 2:
        place.check(add(view(there), there[8:]), view(big) + 2 * big[8:])


def test_a_strided_out_keeps_its_gaps(place):
    add, a = place.parse(ADD), numbers(8, 8)
    expected = np.full((8, 16), 99, np.float32)
    expected[:, 1::2] = 3 * a.T
    for _ in range(2):
        whole = place.put(np.full((8, 16), 99, np.float32))
        add(place.put(a), place.put(a), out=whole[:, 1::2].T)
        place.check(whole, expected)


def test_an_unaligned_array_under_vectorize(place):
    kernel = place.parse(SCALE + "schedule scale { Y: split(i, 4) -> io, ii; vectorize(ii) }")
    x = numbers(70)
    there = place.put(x)
    for start in (0, 0, 1, 1, 4, 0):
        place.check(kernel(there[start : start + 64]), 2 * x[start : start + 64])


def test_bf16_rows_of_777_elements(device):
    a, b = numbers(17, 777, dtype=ml_dtypes.bfloat16), numbers(777, 24, dtype=ml_dtypes.bfloat16)
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(nautilus.parse(MATMUL, device=device)(a, b), expected)


def test_out_may_overlap_an_input(place):
    add, a = place.parse(ADD), numbers(8, 8)
    x, other = place.put(a), place.put(a)
    add(x, other, out=place.put(a))
    for times in (3, 5):
        place.check(add(x, other, out=x), times * a)

    flip, b = place.parse("def flip(X: f32[N, N]) -> Y: f32[N, N] { Y[j, i] = X[i, j] }"), numbers(100, 96)
    whole = place.put(b)
    flip(whole[:96], out=place.put(b[:96]))
    place.check(flip(whole[:96], out=whole[:96]), b[:96].T)
    whole = place.put(b)
    place.check(flip(whole[:96], out=whole[4:]), b[:96].T)


def test_a_scalar_changes_without_a_recompile_and_a_const_with_one(place, compiled):
    scale, x = place.parse(SCALE), numbers(5)
    there = place.put(x)
    for by in (0.5, 3, np.float64(-1), np.int8(4), np.array(1.5), 0.25, True):
        place.check(scale(there, by=by), x * np.float32(by))
    place.check(scale(there), 2 * x)
    place.check(scale.given(by=8)(there), 8 * x)
    place.check(scale.given(by=8)(there, by=16), 16 * x)
    assert len(compiled) == 1
    for plus in (1, 1, 0, 1):
        place.check(scale(there, plus=plus), 2 * x + plus)
    assert len(compiled) == 2
    with pytest.raises(nautilus.ArgumentError, match="scalar by must be a number, but it is '3'"):
        scale(there, by="3")


def test_one_binary_serves_a_dynamic_size(place, compiled):
    scale = place.parse(SCALE, dynamic=["N"])
    for size in (300, 1, 0, 300, 2, 3, 4, 5, 300):
        place.check(scale(place.put(numbers(size))), 2 * numbers(size))
    assert len(compiled) == 1


def test_names_that_are_also_options():
    kernel = nautilus.parse("def f(self: f32[N], seed: f32, form: const) -> Y: f32[N] { Y[i] = self[i] * seed + form }")
    assert kernel.given(seed=3).reference(self=np.float32([1, 2]), form=1).tolist() == [4, 7]
    assert "__global__" in kernel.given(N=2).emit("cuda", form=1)


def test_the_reference_is_in_float64():
    a = np.float32([[1, 2**-30]])
    result = nautilus.parse(MATMUL).reference(a, np.ones((2, 1), np.float32))
    assert (result.dtype, result.item()) == (np.float64, 1 + 2**-30)


def test_a_kernel_can_be_pickled_and_copied(device):
    kernel, x = nautilus.parse(SCALE, device=device).given(plus=1), numbers(5)
    kernel(x)
    for other in (pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        np.testing.assert_array_equal(other(x), 2 * x + 1)


def test_autograd_notices_a_write(place):
    if place.library != "torch":
        pytest.skip("only PyTorch keeps versions")
    scale, x, saved = place.parse(SCALE), place.put(numbers(5)).requires_grad_(), place.put(numbers(5))
    for _ in range(2):
        loss = (x * saved).sum()
        scale(x, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_given_sizes_show_what_arrays_would():
    kernel, a = nautilus.parse(ADD), numbers(8, 8)
    fixed = kernel.given(M=8, N=8, T=np.float32)
    assert fixed.source() == kernel.source(a, a) != kernel.source(a.T, a)
    assert nautilus.parse(ADD + fixed.schedule()).source(a, a) == fixed.source()


def test_without_gpp_only_the_emulator_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    kernel, x = nautilus.parse(SCALE, device="cpu"), numbers(5)
    with pytest.raises(nautilus.DeviceError, match=r"the emulator needs g\+\+"):
        kernel(x)
    assert ".entry" in kernel.emit("ptx", x)
    assert kernel.explain(x).kernels[0].registers > 0
    assert "the winner's result was not checked: the emulator needs g++" in kernel.tune(x, trials=2).notes
