"""A kernel's gradient as a kernel of its own, and as text."""

import json
import pickle

import numpy as np
import pytest
from support import MATMUL, assert_close, example

import nautilus

SCALE = """def scale(X: T[M, N], W: T[N], by: f32 = rsqrt(N), skip: const = 1) -> Y: T[M, N - skip] {
  Y[i, j] = by * X[i, j + skip] * W[j + skip]
}"""


def draw(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_is_the_slope(forward, backward, arrays, wanted):
    """Compares each gradient, along a random direction, with a central difference of the forward kernel."""
    rng, step = np.random.default_rng(1), 1e-6
    seed = rng.standard_normal(forward.reference(*arrays).shape)
    found = backward.reference(*arrays, seed)
    for at, gradient in zip(wanted, found if len(wanted) > 1 else [found], strict=True):
        direction = rng.standard_normal(arrays[at].shape)
        ahead, behind = (
            forward.reference(*arrays[:at], arrays[at] + by * direction, *arrays[at + 1 :]) for by in (step, -step)
        )
        slope = ((ahead - behind) * seed).sum() / (2 * step)
        assert abs(slope) > 1e-3
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6)


def test_it_runs_and_gives_the_gradients_in_the_order_that_was_asked(device):
    a, b, dc = draw((5, 3), (3, 4), (5, 4), dtype=np.float32)
    backward = nautilus.parse(MATMUL, device=device).given(M=5, K=3, N=4, T="f32").gradient("B", "A")
    assert "def matmul_backward(A: f32[5, 3], B: f32[3, 4], dC: f32[5, 4]) -> (dB: f32[3, 4], dA: f32[5, 3])" in (
        backward.text
    )
    assert " C[" not in backward.text  # no gradient reads the forward result
    assert_close(backward(a, b, dC=dc), (a.T @ dc, dc @ b.T))
    assert_close(pickle.loads(pickle.dumps(backward))(a, b, dc), (a.T @ dc, dc @ b.T))
    assert "schedule matmul_backward on" in backward.schedule()
    assert backward.explain().kernels


def test_the_text_of_attention_parses_and_is_the_slope():
    forward = nautilus.parse(example("attention").replace("bf16", "f64"), "attention")
    forward = forward.given(B=2, H=4, G=2, S=3, L=5, D=4, causal=1)
    text = forward.gradient("Q", "K").text
    assert_is_the_slope(forward, nautilus.parse(text), draw((2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)), [0, 1])


@pytest.mark.parametrize(
    ("value", "is_idle"),
    [
        ("W[i, j] / Sum[i]", True),
        ("X[i, j] - Top[i] - log(Sum[i])", True),
        ("Top[i] + log2(Sum[i]) * 0.6931471805599453 + X[i, j]", True),
        ("0 if Top[i] == -inf or j == 1 else W[i, j] / Sum[i]", True),
        ("exp(2 * (X[i, j] - Top[i])) / Sum[i] / Sum[i]", True),
        ("W[i, j] / (Sum[i] + 1)", False),
        ("W[i, j] / Sum[(i + 1) % 4]", False),
        ("W[i, j] / sum(W[n, j] for n)", False),
        ("W[i, j] / Sum[i] + Top[i]", False),
        ("(W[i, j] if j > 0 else 1) / Sum[i]", False),
        ("exp(2 * (X[i, j] - Top[i])) / Sum[i]", False),
        ("W[i, j] / Sum[i] if Top[i] > 0 else X[i, j]", False),
    ],
)
def test_a_maximum_that_only_shifts_exponentials_has_no_gradient(value, is_idle):
    forward = nautilus.parse(f"""def f(X: f64[4, 5]) -> Y: f64[4, 5] {{
      Top[i] = max(X[i, j] for j); W[i, j] = exp(X[i, j] - Top[i]); Sum[i] = sum(W[i, j] for j)
      Y[i, j] = {value} }}""")
    backward = forward.gradient()
    assert "argmax" not in backward.text or not is_idle
    assert_is_the_slope(forward, backward, draw((4, 5)), [0])


@pytest.mark.parametrize(
    ("term", "where", "total_where", "is_exchanged"),
    [
        ("W[i, j] / Sum[i] * V[j, d]", "", "", True),
        ("V[j, d] * P[i, j]", "", "", True),
        ("Kept[i, j] * V[j, d]", "", "", True),
        ("P[i, j] * V[j, d]", "if j < i", "if j < i", True),
        ("P[i, j] * V[j, d]", "if j < i", "", False),
        ("P[i, j] * (V[j, d] + Sum[i])", "", "", False),
    ],
)
def test_the_gradient_of_a_normalizer_comes_from_the_result(term, where, total_where, is_exchanged):
    forward = nautilus.parse(f"""def f(X: f64[4, 5], V: f64[5, 3]) -> O: f64[4, 3] {{
      W[i, j] = exp(X[i, j]); Sum[i] = sum(W[i, j] for j {total_where}); P[i, j] = W[i, j] / Sum[i]
      Kept[i, j] = P[i, j] * ((i + j) % 2); O[i, d] = sum({term} for j {where}) }}""")
    backward = forward.gradient()
    assert (" O[" in backward.text) == is_exchanged
    assert_is_the_slope(forward, backward, draw((4, 5), (5, 3)), [0, 1])


@pytest.mark.parametrize("given", [{}, {"M": 3}, {"M": 3, "N": 5, "skip": 2}, {"by": -0.1}])
@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_what_was_given_is_in_the_text(given, dynamic):
    forward = nautilus.parse(SCALE, dynamic=dynamic).given(T="f64", **given)
    backward, arrays = forward.gradient(), draw((3, 5), (5,))
    assert f"X: f64[{given.get('M', 'M')}, {'N' if dynamic else given.get('N', 'N')}]" in backward.text
    assert_is_the_slope(forward, backward, arrays, [0, 1])
    assert_is_the_slope(forward, nautilus.parse(backward.text), arrays, [0, 1])
    assert_is_the_slope(forward.given(by=3), backward.given(by=3), arrays, [0, 1])


def test_a_dynamic_size_stays_dynamic():
    backward = nautilus.parse(SCALE, dynamic=["M"]).given(T="f32", M=8, N=5).gradient("W")
    assert backward.source() == backward.source(M=100)


@pytest.mark.parametrize(
    ("text", "head"),
    [
        (
            "def 函数(权重: f64[N], dY: f64[N], λ: f64 = 2) -> Y: f64[N] "
            "{ cos[a] = sin(权重[a]); Y[a] = λ * cos[a] * dY[a] }",
            "def 函数_backward(权重: f64[4], dY: f64[4], dY2: f64[4], λ: f64 = 2.0) -> (d权重: f64[4], ddY: f64[4])",
        ),
        (
            "def g(X: f64[N]) -> Y: f64[N] { S[w] = X[w] ** 2; Y[w] = sum(S[a] * X[w] for a < N) }\n"
            "def f(w: f64[N], exp: f64[N]) -> Y: f64[N] { Z = g(w); Y[i] = Z[i] * exp[i] }",
            "def f_backward(w: f64[4], exp: f64[4], dY: f64[4]) -> (dw: f64[4], dexp: f64[4])",
        ),
    ],
)
def test_names_are_kept_and_none_hides_another(text, head):
    forward = nautilus.parse(text).given(N=4)
    assert head in forward.gradient().text
    assert_is_the_slope(forward, forward.gradient(), draw((4,), (4,)), [0, 1])


@pytest.mark.parametrize("dtype", ["u32", "u64"])
def test_an_index_that_meets_an_unsigned_tensor_wraps(dtype):
    text = f"def f(X: f64[N], U: {dtype}[], k: i32 = -3) -> Y: f64[N] {{ Y[i] = X[i] * f64((U + (i + k)) % 1000) }}"
    forward, bits = nautilus.parse(text).given(N=5), int(dtype[1:])
    found = forward.gradient().reference(np.ones(5), np.array(1, f"uint{bits}"), np.ones(5))
    assert found.tolist() == [(i - 2) % 2**bits % 1000 for i in range(5)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["Tabel"], "embed has no input Tabel\n  did you mean Table?"),
        (["Y"], "embed has no input Y\n  choose from: Table"),
        (["Ids"], "Ids is i64, so it has no gradient\n  the inputs of floats are: Table"),
        (["by"], "by is a scalar, so it has no gradient\n  make it a tensor with no axes: by: f32[]"),
        (["Table", "Table"], "Table is named twice"),
        ([["Table"]], 'gradient takes the names of inputs, not a value of type list\n  write gradient("Table")'),
    ],
)
def test_only_inputs_of_floats_have_gradients(names, message):
    text = "def embed(Table: f32[V], Ids: i64[N], by: f32) -> Y: f32[N] { Y[n] = by * pad(Table[Ids[n]], 0) }"
    with pytest.raises(nautilus.ArgumentError) as caught:
        nautilus.parse(text).gradient(*names)
    assert str(caught.value) == message


def test_the_gradient_of_a_square_matmul_keeps_the_names_of_the_indices():
    text = "def f(A: f32[8, 8], B: f32[8, 8]) -> C: f32[8, 8] { C[i, j] = sum(A[i, k] * B[k, j] for k) }"
    assert "dB[k < 8, j < 8] = sum(A[i, k] * dC[i, j] for i < 8)" in nautilus.parse(text).gradient().text


def test_what_is_missing_is_named():
    with pytest.raises(nautilus.ArgumentError, match="matmul needs a value for T"):
        nautilus.parse(MATMUL).gradient("A")
    with pytest.raises(nautilus.ArgumentError, match="matmul has no input of floats"):
        nautilus.parse(MATMUL).given(T="i32").gradient()
    with pytest.raises(nautilus.ArgumentError, match="best has no output of floats"):
        nautilus.parse("def best(X: f32[N]) -> Y: i64[] { Y = argmax(X[k] for k) }").gradient("X")
    with pytest.raises(nautilus.ProgramError, match=r"(?s)cannot be derived for every N: X may be read.*as in N=64"):
        nautilus.parse("def third(X: f32[N]) -> Y: f32[] { Y = X[2] }").gradient("X")


@pytest.mark.parametrize("dynamic", [(), ("M",)])
def test_the_operator_uses_the_records_of_the_gradient(records, monkeypatch, dynamic):
    torch = pytest.importorskip("torch")
    forward = nautilus.parse(SCALE.replace("scale", f"scale{len(dynamic)}"), device="cpu", dynamic=dynamic)
    text = forward.given(M=6, N=9, T="f32", by=4).gradient("X").text
    nautilus.parse(text, device="cpu", dynamic=dynamic).given(**dict.fromkeys(dynamic, 6)).tune(trials=2)
    (path,) = records.glob("*.json")

    used, variant = [], nautilus.api.variants.Variants.variant
    monkeypatch.setattr("nautilus.api.variants.Variants.variant", lambda *args: used.append(variant(*args)) or used[-1])
    x, w = torch.ones(6, 9, requires_grad=True), torch.ones(9)
    forward.torch_op()(x, w, by=2.0).backward(torch.ones(6, 8))
    assert x.grad.tolist() == [[0] + [2] * 8] * 6
    assert used[-1].choice.origin == "tuned"
    assert used[-1].choice.text == json.loads(path.read_text())["schedule"]


def test_a_rounded_operand_leaves_the_products_of_the_gradient_plain():
    text = """def mix(W: f32[M, N], V: bf16[N, D]) -> O: bf16[M, D] {
      O[i, d] = sum(bf16(W[i, j]) * V[j, d] for j)
    }"""
    backward = nautilus.parse(text).given(M=64, N=64, D=64).gradient("W", "V").text
    assert "sum(dO[" in backward
    assert "bf16(bf16(" not in backward


PRODUCT = "def f(A: {0}[M, K], B: {0}[N, K]{1}) -> Y: {2} {{\n  S[i, j] = sum(A[i, k] * B[j, k] for k)\n  {3}\n}}"


@pytest.mark.parametrize(
    "value", ["sum(max(S[i, j], 0) for j) / sum(i32(S[i, j] > 0) for j)", "log(sum(exp(S[i, j] / 8 - 95) for j))"]
)
def test_a_saved_divisor_may_be_an_integer_or_tiny(value):
    forward = nautilus.parse(PRODUCT.format("f32", "", "f32[M]", f"Y[i] = {value}")).given(M=32, N=32, K=16)
    assert "inverse" not in forward.gradient().forward.text


def test_a_second_gradient_and_the_reference_need_no_saved_stage():
    forward = nautilus.parse(PRODUCT.format("f64", "", "f64[M, N]", "Y[i, j] = tanh(S[i, j] / 9)"), device="gpu")
    backward = pickle.loads(pickle.dumps(forward.given(M=16, N=16, K=16).gradient("A")))
    assert backward.forward is not None
    a, b, seed, direction = draw(*[(16, 16)] * 4)
    second = backward.gradient("A").reference(a, b, seed, direction)
    ahead, behind = (backward.reference(a + step * direction, b, seed) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(second, (ahead - behind) / 2e-5, atol=1e-6)


@pytest.mark.parametrize("sizes", [{}, {"M": 4096, "N": 4096, "K": 64}])
def test_scores_are_not_saved_beside_a_bias_of_their_size(sizes):
    text = PRODUCT.format("bf16", ", C: bf16[M, N]", "f32[M]", "Y[i] = log(sum(exp(S[i, j] + C[i, j]) for j))")
    assert "S_saved" not in nautilus.parse(text).given(**sizes).gradient().forward.text


def test_the_small_gradients_of_an_f16_loss_are_not_rounded_to_f16():
    text = PRODUCT.format("f16", "", "f32[]", "Y[] = mean(tanh(S[i, j]) for i, j)")
    assert "f16(" not in nautilus.parse(text).given(M=4096, N=4096, K=64).gradient().text
