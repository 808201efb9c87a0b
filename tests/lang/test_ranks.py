"""`sort` and `argsort`: their values, the check of their ranks, the bounds of found indices, and their gradient."""

import numpy as np
import pytest
from lang.programs import build, f32, i32, marked, normal, prepare, refusal, run, stage

import nautilus
from nautilus.lang.fingerprint import fingerprint
from nautilus.lang.ir.printer import print_algorithm
from nautilus.lang.reference import ranks, reference_at

TOP_K = """def top_k(X: T[B, V], k: const) -> (Value: T[B, k], Index: i64[B, k]) {
  Index[b, r] = argsort(-X[b, v] for v)[r]
  Value[b, r] = X[b, Index[b, r]]
}"""
BOTH = """def f(X: T[N]) -> (Y: T[N], I: i64[N]) {{ Y[r] = sort(X[k] for {0})[r]; I[r] = argsort(X[k] for {0})[r] }}"""


def row(body, output="f32[N]"):
    return f"def f(X: f32[N], P: i32[N]) -> Y: {output} {{ {body} }}"


def test_the_order_is_stable_with_nan_last_and_equal_zeros():
    x = f32(np.nan, 0.0, 2, -0.0, np.inf, -np.nan, 0.0, -np.inf, 2)
    values, indices = run(BOTH.format("k"), x)
    assert indices.tolist() == [7, 1, 3, 6, 2, 8, 4, 0, 5]
    assert np.array_equal(values, x[indices], equal_nan=True)
    assert np.signbit(values[1:4]).tolist() == [False, True, False]


def test_a_rank_beyond_the_kept_terms_is_an_empty_min():
    values, indices = run(BOTH.format("k if k != 1 and k != 3"), f32(np.nan, 1, np.inf, 0, 5))
    assert np.array_equal(values, [5, np.inf, np.nan, np.inf, np.inf], equal_nan=True)
    assert indices.tolist() == [4, 2, 0, -1, -1]
    values, indices = run(BOTH.format("k if X[k] > 0"), np.array([3, 0, 255, 1], np.uint8))
    assert (values.tolist(), indices.tolist()) == ([1, 3, 255, 255], [3, 0, 2, -1])


def test_integers_keep_all_their_bits_and_bools_count_as_numbers():
    x = np.array([2**63 + 1, 2**63, 5], np.uint64)
    assert run(BOTH.format("k"), x)[0].tolist() == [5, 2**63, 2**63 + 1]
    assert [x.tolist() for x in run(BOTH.format("k"), np.array([True, False, True]))] == [[0, 1, 1], [1, 0, 2]]


@pytest.mark.parametrize("dynamic", [(), ("B", "V")])
def test_top_k(dynamic):
    x = normal(3, 20)
    values, indices = run(TOP_K, x, k=4, dynamic=dynamic)
    assert np.array_equal(indices, np.argsort(-x)[:, :4])
    assert np.array_equal(values, np.sort(x)[:, :-5:-1])


@pytest.mark.parametrize(("rank", "least"), [("N // 2", 1), ("N - 1 - r", 3), ("r + 11", 14), ("r % max(N, 1)", 1)])
def test_a_rank_needs_enough_terms(rank, least):
    text = f"def f(X: f32[N]) -> Y: f32[3] {{ Y[r] = sort(X[k] for k)[{rank}] }}"
    assert [limit.least for limit in build(text, dynamic=["N"]).limits] == [least]
    assert np.array_equal(run(text, normal(least), dynamic=["N"]), run(text, normal(least)))


def test_a_rank_that_no_size_makes_safe_is_refused():
    assert "the rank is N, but" in refusal(build, row("Y[i] = sort(X[k] for k)[N]"), dynamic=["N"]).message


def test_constant_ranks_limit_a_dynamic_size():
    (limit,) = build(TOP_K, dynamic=["V"], B=2, k=4, T="f32").limits
    assert (limit.holds({"V": 3}), limit.holds({"V": 4})) == (False, True)
    with pytest.raises(nautilus.ProgramError, match="the rank r runs from 0 to 3, but the sort has 3 terms"):
        nautilus.parse(TOP_K, dynamic=["V"]).given(k=4).reference(normal(2, 3))
    guarded = "def f(X: f32[N]) -> Y: f32[4] { Y[r] = sort(X[k] for k)[r] if r < N else 0 }"
    assert not build(guarded, dynamic=["N"]).limits
    assert run(guarded, f32(2, 1), dynamic=["N"]).tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize("dynamic", [(), ("H", "W")])
def test_several_indices(dynamic):
    x = normal(4, 5)
    median = (
        "def f(I: f32[H, W]) -> O: f32[H, W] { O[y, x] = sort(edge(I[y + r, x + s]) for r in -1..2, s in -1..2)[4] }"
    )
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, "edge"), (3, 3))
    assert np.array_equal(run(median, x, dynamic=dynamic), np.median(windows, (2, 3)))
    flat = "def f(X: f32[H, W]) -> Y: f32[H * W] { Y[r] = sort(X[i, j] for i, j)[r] }"
    assert np.array_equal(run(flat, x, dynamic=dynamic), np.sort(x, None))


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Y[i] = sort(X[k] for k < i + 1)[i // 2]", [5, 1, 4, 2, 3]),
        ("Y[i] = sort(X[k] for k in P[i]..P[i] + 3)[1]", [4, 3, np.inf, 5, 2]),
        ("Y[i] = argsort(pad(X[k], 0) for k in P[i]..P[i] + 3)[0]", [1, 5, 9, -1, 1]),
        ("Y[i] = sort(X[k] for k)[P[i] % N]", [1, 4, 5, 5, 2]),
        ("Y[i] = sort(X[k] for k)[P[i]] if 0 <= P[i] < N else 0", [1, 4, 0, 0, 2]),
        ("S[r] = sort(X[k] for k)[r]; Y[i] = pad(S[P[i]], -1)", [1, 4, -1, -1, 2]),
        ("S[r] = sort(X[k] for k)[r]; Y[i] = sum(S[r] for r < P[i])", [0, 6, 15, 0, 1]),
        ("S[r] = sort(X[k] for k)[r]; Y[i] = sum(S[r] * r for r)", [40] * 5),
        ("Y[i] = sort(X[k] for k if k != i)[clamp(sum(1 for k < N if k != i) // 2, 0, N - 1)]", [3, 4, 3, 4, 4]),
        ("Y[i] = sort(X[k] for k)[argmax(X[k] * k for k)]", [5] * 5),
        ("Y[i] = sort(cos(k * pi) * k for k < N)[i]", [-3, -1, 0, 2, 4]),
    ],
)
def test_bounds_and_ranks_that_vary(body, expected, dynamic):
    assert run(row(body), f32(5, 1, 4, 2, 3), i32(0, 3, 9, -1, 1), dynamic=dynamic) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("body", "message", "place"),
    [
        ("Y[i] = sort(X[k] for k)[i + 1]", "the rank i + 1 runs from 1 to 5, but the sort has 5 terms", "i + 1"),
        ("Y[i] = sort(X[k] for k if P[k] > 0)[N]", "the rank is 5, but the sort has 5 terms", "N"),
        ("Y[i] = sort(edge(X[k]) for k in i..i + 3)[3]", "the rank is 3, but the sort has 3 terms", "3"),
        ("S[r] = sort(X[k] for k)[r]; Y[i] = S[i - 1]", "the rank r runs from -1 to 3", "r"),
        ("Y[i] = sort(X[k] for k)[P[i]]", "the rank P[i] comes from data, so it may be outside the 5 terms", "P[i]"),
        ("Y[i] = sort(X[k] for k)[pad(P[i], 0) + P[i + 1]]", "P is read out of bounds", "P[i + 1]"),
        ("Y[i] = sort(X[k] for k)[-1]", "a rank cannot be a negative number", "-1"),
        ("Y[i] = sort(X[k] for k)[N / 2]", "a rank must be an integer, but this is f32", "N / 2"),
        ("Y[i] = sort(X[k] for k)[k]", "the rank cannot use k, over which sort runs", "k"),
        ("Y[i] = sort(X[k] for k)", "sort needs a rank", "sort(X[k] for k)"),
        ("Y[i] = max(X[k] for k)[i]", "max gives one value, and takes no rank", "i"),
        ("Y[i] = argsort(X[k] + X[j] for k, j)[i]", "argsort takes one index", "j"),
        ("Y[i] = sort(X)", "sort needs an index to run over", "sort"),
    ],
)
def test_a_wrong_rank_is_a_located_error(body, message, place):
    error = refusal(build, row(body), N=5)
    assert message in error.message
    assert marked(error) == place


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Y[i] = X[argmax(X[k] for k)]", [5] * 4),
        ("Y[i] = X[argmin(X[k] for k < i + 1)]", [4, 1, 1, 1]),
        ("Y[i] = X[argsort(X[k] for k < i + 1)[i]]", [4, 4, 5, 5]),
        ("Y[i] = X[N - 1 - i32(argsort(X[k] for k)[i])]", [5, 4, 2, 1]),
        ("Twice[k] = 2 * X[k]; Y[i] = Twice[argsort(P[k] for k)[i]]", [2, 4, 8, 10]),
        ("Run[j < N] = sum(X[k] for k < j + 1); Y[i] = Run[argsort(P[k] for k)[i]]", [5, 12, 4, 10]),
        ("I[r] = argsort(X[k] for k if P[k] > 0)[r]; Y[i] = X[I[i]] if I[i] >= 0 else 0", [4, 5, 0, 0]),
    ],
)
def test_a_found_index_needs_no_guard(body, expected, dynamic):
    assert run(row(body), f32(4, 1, 5, 2), i32(1, 0, 1, 0), dynamic=dynamic).tolist() == expected


@pytest.mark.parametrize(
    "index",
    [
        "argmax(X[k] for k if P[k] > 0)",
        "argmax(X[k] for k < i)",
        "argmax(X[k] for k < P[i])",
        "argmax(X[k] for k < 0)",
        "argsort(X[k] for k < i + 1)[1]",
        "argmax(X[k] for k) + 1",
        "argmax(pad(X[k], 0) for k < N + 1)",
    ],
)
def test_a_found_index_that_may_be_outside_needs_one(index):
    assert "comes from data" in refusal(build, row(f"Y[i] = X[{index}]"), N=5).message


def test_an_index_among_no_terms_reads_nothing():
    algorithm = build(row("Y[] = X[argmax(X[k] for k)]", "f32[]"), dynamic=["N"])
    assert "pad(X[Y_argmax[]], 0.0)" in print_algorithm(algorithm)


def test_the_rank_is_part_of_the_meaning():
    algorithm = build(row("Y[i] = sort(X[k] for k)[1] + sort(X[k] for k)[2] + sort(X[j] for j)[1]"), N=5)
    assert algorithm.shared == (("Y_sort3", "Y_sort"),)
    assert "Y_sort2[] = sort(X[k] for k < 5)[2]  # f32" in print_algorithm(algorithm)
    assert stage(algorithm, "Y_sort").reduction.rank.value == 1
    assert len({fingerprint(build(row(f"Y[i] = sort(X[k] for k)[{rank}]"), N=5)) for rank in ("0", "1", "i")}) == 3


def test_the_reference_sorts_each_row_once_and_in_parts(monkeypatch):
    sorted_terms, original = [], np.argsort
    x, expected = normal(6, 50), np.argsort(-normal(6, 50))[:, :40]
    monkeypatch.setattr(ranks, "BLOCK", 100)
    monkeypatch.setattr(np, "argsort", lambda a, **options: sorted_terms.append(a.size) or original(a, **options))
    algorithm, inputs, _ = prepare(TOP_K, x, k=40)
    assert np.array_equal(
        reference_at(algorithm, inputs, {"Index": [[2, 7], [5, 0], [0, 39], [1, 1]]})["Index"][0], expected[2, 7]
    )
    assert sum(sorted_terms) == x.size
    assert max(sorted_terms) <= 100


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize(
    "value",
    [
        "sort(X[k] for k)[i]",
        "sort(exp(X[k]) * W[i] for k)[N - 1 - i]",
        "X[argsort(-X[k] for k)[i]] * W[i]",
        "sort(X[k] * W[k] for k < i + 1)[i // 2]",
        "sort(edge(X[i + r]) * pad(W[i + s], 2) for r in -1..2, s in -1..1)[3]",
        "sort(X[k] - W[j] for k, j)[i]",
        "min(sort(log(X[k]) * X[k - 1] for k if k > 0 and X[k] > 0)[i], 9)",
        "min(sort(X[k] * W[P[k] % N] for k in P[i]..P[i] + 3)[1], 9)",
        "sort(pad(X[k], 0) * pad(W[k], 0) for k in P[i]..P[i] + 3)[1]",
        "pad(X[argmax(pad(W[k], -9) for k in i64(P[i])..i64(P[i]) + 3)], 0)",
        "sort(X[k] for k)[P[i]] if 0 <= P[i] < N else W[i]",
    ],
)
def test_the_gradient_is_the_slope(value, dynamic):
    text = f"def f(X: f64[N], W: f64[N], P: i32[N]) -> Y: f64[N] {{ Y[i] = {value} }}"
    forward = nautilus.parse(text, dynamic=dynamic)
    x, w, g, dx, dw = normal(5, 6, dtype=np.float64)
    p, step = i32(0, 3, 9, -1, 1, 2), 1e-7
    found = (forward if dynamic else forward.given(N=6)).gradient("X", "W").reference(x, w, p, g)
    ahead, behind = (forward.reference(x + by * dx, w + by * dw, p) for by in (step, -step))
    assert found[0] @ dx + found[1] @ dw == pytest.approx((ahead - behind) @ g / (2 * step), rel=1e-5)


def test_the_gradient_has_one_term_for_each_result():
    text = "def f(X: f32[B, N], W: f32[B]) -> Y: f32[B, N] { Y[b, r] = sort(X[b, n] * W[b] for n)[r] }"
    backward = nautilus.parse(text).given(B=2, N=9).gradient("X", "W").text
    loops = {x.name: (len(x.reduction.ranges), x.reduction.kind) for x in build(backward).stages if x.reduction}
    assert loops == {"Y_which": (1, "argsort"), "dX": (1, "sum"), "dW": (1, "sum")}
    assert "if Y_which[b, r] == n)" in backward
