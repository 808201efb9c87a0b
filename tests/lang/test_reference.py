"""The reference against NumPy written directly."""

import time
import tracemalloc

import numpy as np
import pytest
from lang.programs import example, f32, i32, normal, prepare, refusal, run
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from nautilus.lang.reference import reference, reference_at


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dynamic", [(), ("M", "N", "K")])
@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 3), (0, 4, 3), (3, 0, 2), (1, 1, 1), (1, 6, 1)])
def test_matmul(m, k, n, dynamic):
    a, b = normal(m, k), normal(k, n, seed=1)
    got = run(example("matmul"), a, b, dynamic=dynamic)
    assert got.dtype == np.float64
    assert_allclose(got, np.matmul(*wide(a, b)), rtol=1e-12, strict=True)


@pytest.mark.parametrize("causal", [0, 1])
def test_grouped_attention(causal):
    q, k, v = (normal(2, h, s, 8, dtype=bfloat16, seed=seed) for seed, (h, s) in enumerate([(4, 5), (2, 9), (2, 9)]))
    got = run(example("attention"), q, k, v, kernel="attention", causal=causal)
    q, k, v = wide(q, k.repeat(2, 1), v.repeat(2, 1))
    scores = q @ k.swapaxes(2, 3) / np.float32(np.sqrt(8))
    assert_allclose(got, softmax(np.where(np.tri(5, 9, 4 if causal else 9), scores, -np.inf)) @ v, atol=1e-12)


def test_window_attention():
    q, k, v = (normal(1, 2, 12, 4, dtype=bfloat16, seed=seed) for seed in range(3))
    got = run(example("attention"), q, k, v, kernel="window_attention", window=3, cap=2)
    q, k, v = wide(q, k, v)
    scores = 2 * np.tanh(q @ k.swapaxes(2, 3) / 4)
    assert_allclose(got, softmax(np.where(np.tri(12) - np.tri(12, k=-3), scores, -np.inf)) @ v, atol=1e-12)


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution(stride):
    x, f = normal(2, 7, 6, 3), normal(4, 3, 3, 3)
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))[:, ::stride, ::stride]
    expected = np.einsum("nyxcrs,krsc->nyxk", *wide(windows, f))
    assert_allclose(run(example("conv"), x, f, kernel="conv_nhwc", stride=stride), expected, atol=1e-12)


def test_rows():
    x, w, b = normal(4, 9), normal(9), normal(9, seed=1)
    text, (x64, w64, b64) = example("rows"), wide(x, w, b)
    assert_allclose(run(text, x, kernel="softmax"), softmax(x64))
    scaled = (x64 - x64.mean(1, keepdims=True)) / np.sqrt(x64.var(1, keepdims=True) + 0.5)
    assert_allclose(run(text, x, w, b, kernel="layernorm", eps=0.5), scaled * w64 + b64)
    assert_allclose(run(text, x, kernel="cumsum"), x64.cumsum(1))
    assert_allclose(run(text, x, kernel="sum_all"), x64.sum())
    assert_array_equal(run(text, x, kernel="transpose"), x.T)


def test_cross_entropy_of_a_label_out_of_range_is_nan():
    x = normal(3, 5, dtype=bfloat16)
    logs = np.log(softmax(x.astype(np.float64)))
    got = run(example("rows"), x, np.array([4, -1, 0]), kernel="cross_entropy")
    assert_allclose(got, [-logs[0, 4], np.nan, -logs[2, 0]])


def test_packed_weights():
    x, scale = normal(2, 256, dtype=bfloat16), normal(3, 2, dtype=bfloat16)
    packed = np.random.default_rng(0).integers(0, 256, (3, 128), np.uint8)
    weights = (np.stack([packed & 15, packed >> 4], -1).reshape(3, 256) - 8.0) * scale.astype(float).repeat(128, 1)
    assert_allclose(run(example("linear"), x, packed, scale, kernel="linear_int4"), x.astype(float) @ weights.T)


def test_readers_of_a_called_output_see_it_rounded():
    x, w, v = (normal(3, 8, dtype=bfloat16, seed=seed) for seed in range(3))
    gate, up = wide(*((x.astype(float) @ m.astype(float).T).astype(bfloat16) for m in (w, v)))
    assert_allclose(run(example("linear"), x, w, v, kernel="swiglu"), gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize("dynamic", [(), ("H", "W")])
def test_stencils(dynamic):
    u = normal(11, 12)
    expected = u.astype(float)
    blurred = sliding_window_view(np.pad(expected, 1, "edge"), (3, 3)).mean((2, 3))
    assert_allclose(run(example("stencils"), u, kernel="blur", dynamic=dynamic), blurred)
    for _ in range(4):
        expected = (expected[2:, 1:-1] + expected[:-2, 1:-1] + expected[1:-1, 2:] + expected[1:-1, :-2]) / 4
    assert_allclose(run(example("stencils"), u, kernel="jacobi_x4", dynamic=dynamic), expected)


def test_two_outputs():
    x, centres = normal(20, 3), normal(4, 3)
    distances = np.linalg.norm(x.astype(float)[:, None] - centres, axis=2)
    nearest, distance = run(example("irregular"), x, centres, kernel="kmeans_assign")
    assert_array_equal(nearest, distances.argmin(1), strict=True)
    assert_allclose(distance, distances.min(1))


def test_scans_scatters_and_ragged_rows_take_linear_work():
    n, rng, text = 200_000, np.random.default_rng(0), example("irregular")
    x, bins, start = normal(n), rng.integers(-5, n + 5, n, np.int32), time.process_time()
    assert_allclose(run(example("rows"), x[None], kernel="cumsum")[0], x.astype(float).cumsum(), atol=1e-9)
    inside = (bins >= 0) & (bins < n)
    assert_allclose(run(text, bins, x, kernel="histogram", bins=n), np.bincount(bins[inside], x[inside], n))
    got = run(text, np.arange(0, n + 1, 4, np.int32), bins, x, x, kernel="spmv")
    assert_allclose(got, np.where(inside, x.astype(float) * x[bins % n], 0).reshape(-1, 4).sum(1), atol=1e-12)
    assert time.process_time() - start < 10


REDUCERS = {
    "sum": sum,
    "prod": np.prod,
    "min": lambda terms: min(terms, default=np.inf),
    "max": lambda terms: max(terms, default=-np.inf),
    "mean": lambda terms: np.mean(terms) if terms else np.nan,
}
FORMS = {
    "for k": lambda i, k, s: True,
    "for k < i": lambda i, k, s: k < i,
    "for k in i + 1..N": lambda i, k, s: k > i,
    "for k in i..min(i + 2, N)": lambda i, k, s: i <= k < i + 2,
    "for k in i // 2..i": lambda i, k, s: i // 2 <= k < i,
    "for k < S[i]": lambda i, k, s: k < s[i],
    "for k in S[i]..S[i] + 2 if k != 7": lambda i, k, s: s[i] <= k < s[i] + 2 and k != 7,
    "for k if S[k] == i": lambda i, k, s: s[k] == i,
    "for k < i if k % 3 == 1": lambda i, k, s: k < i and k % 3 == 1,
    "for k if k > 99": lambda i, k, s: False,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [*REDUCERS, "argmin", "argmax"])
def test_each_reduction_in_each_form(kind, form):
    n, rng = 50, np.random.default_rng(0)
    x, s = rng.integers(1, 9, n).astype(np.float32) / 4, rng.integers(-3, n + 3, n, np.int32)
    expected = []
    for i in range(n):
        kept = [k for k in range(n) if FORMS[form](i, k, s)]
        terms = [float(x[k]) for k in kept]
        expected.append(REDUCERS[kind](terms) if kind in REDUCERS else kept[getattr(np, kind)(terms)] if kept else -1)
    text = f"def f(X: f32[N], S: i32[N]) -> Y: f32[N] {{ Y[i] = {kind}(X[k] {form}) }}"
    assert_allclose(run(text, x, s), expected)
    assert_allclose(run(text, x, s, dynamic=["N"]), expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("sum(A[i, k] * A[k, l] * A[l, j] for k, l)", lambda a: a @ a @ a),
        ("sum(A[i, k] * A[l, j] for k, l)", lambda a: np.outer(a.sum(1), a.sum(0))),
        ("sum(A[i, j] for k < 3)", lambda a: 3 * a),
        ("sum(A[i, k] / A[k, j] for k if k <= i)", lambda a: np.tril(a) @ (1 / a)),
        ("sum(A[k, l] for k < i + 1, l < j + 1)", lambda a: a.cumsum(0).cumsum(1)),
        ("sum(A[k, l] for k, l < k)", lambda a: np.full(a.shape, np.tril(a, -1).sum())),
        ("sum(A[i, k] * max(A[k, l] + A[l, j] for l) for k)", lambda a: a @ (a[:, :, None] + a).max(1)),
        ("sum(A[k, l] for k, l if i == l and k == j)", lambda a: a.T),
    ],
)
def test_products_and_nests(value, expected):
    a = normal(6, 6, dtype=np.float64)
    assert_allclose(run(f"def f(A: f64[N, N]) -> Y: f64[N, N] {{ Y[i, j] = {value} }}", a), expected(a), atol=1e-12)


@pytest.mark.parametrize(("name", "dtype", "most"), [("i8", np.int8, 127), ("i32", np.int32, 2**31 - 1)])
def test_integer_products_wrap_and_their_sum_is_wide(name, dtype, most):
    a = np.random.default_rng(0).integers(-most, most, (9, 9), dtype)
    text = f"def f(A: {name}[N, N]) -> Y: i64[N, N] {{ Y[i, j] = sum(A[i, k] * A[k, j] for k) }}"
    terms = a.astype(np.int32)[:, :, None] * a.astype(np.int32)
    assert_array_equal(run(text, a), terms.sum(1, dtype=np.int64), strict=True)


def test_a_term_that_is_left_out_has_no_effect():
    text = (
        "def f(W: f32[B, L], V: f32[L], Length: i32[B]) -> Y: f32[B] { Y[b] = sum(W[b, j] * V[j] for j < Length[b]) }"
    )
    assert_array_equal(run(text, np.ones((3, 3), np.float32), f32(1, 2, np.nan), i32(2, 0, 9)), [3, 0, np.nan])


def test_masked_softmax():
    x = np.full((2, 300), -np.inf, np.float32)
    x[0, 256:] = 0
    got = run(example("rows"), x, kernel="softmax")
    assert_allclose(got[0], [0] * 256 + [1 / 44] * 44)
    assert np.isnan(got[1]).all()


def test_a_large_product_is_quick():
    a, start = normal(1500, 1500), time.process_time()
    got = run(example("matmul"), a, a)
    assert time.process_time() - start < 8
    assert_allclose(got[::499], a[::499].astype(float) @ a.astype(float), atol=1e-10)


def test_large_stages_are_never_held_whole(monkeypatch):
    monkeypatch.setattr("nautilus.lang.reference.interpreter._MOST_IN_MEMORY", 2**17)
    q, k, v = (normal(1, 4, 512, 8, dtype=bfloat16, seed=seed) for seed in range(3))
    arguments = prepare(example("attention"), q, k, v, kernel="attention")
    tracemalloc.start()
    got = reference(*arguments)["O"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 512 * 512 * 8  # the size of one of its four stages of scores
    q, k, v = wide(q, k, v)
    assert_allclose(got, softmax(q @ k.swapaxes(2, 3) / np.float32(np.sqrt(8))) @ v, atol=1e-12)


@pytest.mark.parametrize(
    ("file", "kernel"), [("rows", "softmax"), ("rows", "cumsum"), ("stencils", "blur"), ("stencils", "harris")]
)
def test_chosen_points_agree_with_the_whole(file, kernel):
    algorithm, inputs, _ = prepare(example(file), normal(40, 50), kernel=kernel)
    ((name, whole),) = reference(algorithm, inputs).items()
    last = [n - 1 for n in whole.shape]
    for points in ([last, [0, 0], [7, 9], [7, 3], [0, last[1]]], np.argwhere(whole > 0)):
        assert_allclose(reference_at(algorithm, inputs, {name: points})[name], whole[tuple(np.transpose(points))])


def test_chosen_points_of_a_huge_problem():
    a = np.broadcast_to(normal(1, 1000), (10**6, 1000))
    algorithm, inputs, _ = prepare(example("matmul"), a, a.T)
    got = reference_at(algorithm, inputs, {"C": [[999_999, 5], [0, 0]]})["C"]
    assert_allclose(got, [np.square(a[0].astype(float)).sum()] * 2)


def test_wrong_arguments():
    algorithm, inputs, _ = prepare(example("rows"), normal(2, 3), normal(3), kernel="rmsnorm")
    assert "needs a value for eps" in refusal(reference, algorithm, inputs).message
    assert "needs an array for W" in refusal(reference, algorithm, {"X": inputs["X"]}).message
    assert "W must have the shape [3], not [4]" in str(
        refusal(reference, algorithm, inputs | {"W": normal(4)}, {"eps": 1})
    )
    assert "inside [2, 3]" in refusal(reference_at, algorithm, inputs, {"Y": [[2, 0]]}, {"eps": 1}).message
