"""`mirror` and `wrap`, against NumPy's padding."""

import numpy as np
import pytest
from lang.programs import build

import nautilus
from nautilus.errors import ProgramError
from nautilus.lang.ir.printer import print_expr

MODES = {"mirror": "reflect", "wrap": "wrap"}
each_guard = pytest.mark.parametrize("guard", MODES)


@each_guard
@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_any_distance_from_any_length(guard, dynamic):
    text = f"def f(X: f32[N]) -> Y: f32[N + 40] {{ S[i] = X[i] * 2; Y[i] = {guard}(S[i - 20]) }}"
    kernel = nautilus.parse(text, device="cpu", dynamic=dynamic)
    for length in (1, 2, 5):
        x = np.arange(1, length + 1, dtype=np.float32)
        expected = np.pad(2 * x, 20, MODES[guard])
        np.testing.assert_array_equal(kernel.reference(x), expected)
        if dynamic or length == 5:
            np.testing.assert_array_equal(kernel(x), expected)


@each_guard
def test_an_empty_tensor_is_treated_as_by_edge(guard):
    text = f"def f(X: f32[N]) -> Y: f32[3] {{ Y[i] = {guard}(X[i]) }}"
    with pytest.raises(ProgramError, match="X is empty, so it has no edge"):
        build(text, N=0)
    assert print_expr(build(text, dynamic=["N"]).stages[0].body).endswith(" if 0 < N else 0.0")


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_subscripts_from_data(dtype):
    text = """def f(X: f32[N], At: T[M]) -> (A: f32[M], B: f32[M]) { A[i] = mirror(X[At[i]]); B[i] = wrap(X[At[i]]) }"""
    limits, x = np.iinfo(dtype), np.arange(7, dtype=np.float32)
    places = [limits.min, limits.min + 1, 0, 6, 7, 12, 13, limits.max - 1, limits.max]
    expected = [[0, 1, 2, 3, 4, 5, 6, 5, 4, 3, 2, 1][at % 12] for at in places], [at % 7 for at in places]
    kernel = nautilus.parse(text, device="cpu")
    np.testing.assert_array_equal(kernel.reference(x, np.array(places, dtype)), expected)
    np.testing.assert_array_equal(kernel(x, np.array(places, dtype)), expected)


@each_guard
def test_a_stencil_and_its_gradient(guard):
    text = f"""def f(I: f32[H, W]) -> O: f32[H, W] {{
      O[y, x] = sum({guard}(I[y + r, x + s]) * (3 * r + s + 5) for r in -1..2, s in -1..2)
    }}"""
    kernel, (image, seed) = nautilus.parse(text, device="cpu"), np.arange(70, dtype=np.float32).reshape(2, 5, 7) % 11
    places = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(35).reshape(5, 7), 1, MODES[guard]), (3, 3))
    weights = np.arange(1, 10).reshape(3, 3)
    np.testing.assert_array_equal(kernel(image), (image.ravel()[places] * weights).sum((2, 3)))
    gradient = np.bincount(places.ravel(), (seed[:, :, None, None] * weights).ravel()).reshape(5, 7)
    np.testing.assert_array_equal(kernel.gradient("I")(image, seed), gradient)


@each_guard
@pytest.mark.parametrize("dynamic", [(), ("M", "N")])
def test_an_axis_that_is_never_left_is_not_folded(guard, dynamic):
    text = f"def f(X: f32[M, N]) -> Y: f32[M, N] {{ Y[t, x] = {guard}(X[t - 1, x + 1]) if t > 0 else 0 }}"
    assert "X[t - 1, x + 1 if " in print_expr(build(text, dynamic=dynamic, M=4, N=5).stages[0].body)


@each_guard
def test_it_gives_an_extent_and_yields_to_a_name(guard):
    x = np.arange(4, dtype=np.float32)
    assert nautilus.parse(f"def f(X: f32[N]) -> Y: f32[] {{ Y = sum({guard}(X[k]) for k) }}").reference(x) == 6
    hidden = f"def {guard}(x) = x + 1\ndef f(X: f32[N]) -> Y: f32[N] {{ Y[i] = {guard}(X[i]) }}"
    np.testing.assert_array_equal(nautilus.parse(hidden).reference(x), x + 1)
    with pytest.raises(ProgramError, match=f"{guard} guards one read of a tensor"):
        nautilus.parse(f"def f(X: f32[N]) -> Y: f32[N] {{ Y[i] = {guard}(X[i] + 1) }}")
