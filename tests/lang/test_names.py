"""What is refused without any sizes, and names that must work."""

import numpy as np
import pytest
from lang.programs import build, f32, marked, refusal, run

from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax.parser import parse

OTHERS = "def half(x, by=2) = x / by\ndef copy(A: T[M], gain: f32 = 1) -> B: T[M] { B[i] = gain * A[i] }\n"


def checked(text):
    check(parse(text))


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("Y[i] = x[i]", "x", "did you mean X?"),
        ("Y[i] = X[j]", "j", "j is not defined"),
        ("Y[i] = expp(X[i])", "expp", "did you mean exp?"),
        ("Y[i] = relu(X[i])", "relu", "write max(x, 0)"),
        ("Y[i] = summ(X[k] for k)", "summ", "did you mean sum?"),
        ("Y[i] = sum(X[i])", "sum", "needs an index"),
        ("Y[i] = max(X[i])", "max(X[i])", "takes 2 arguments, not 1"),
        ("Y[i] = X(i)", "X", "read it with brackets"),
        ("Y[i] = exp[i]", "exp", "is a function"),
        ("Y[i] = X", "X", "needs 1 subscript"),
        ("Y[i] = X[i, i]", "X[i, i]", "has 1 axis, but is read with 2 subscripts"),
        ("Y[i] = N[i]", "N[i]", "is a size"),
        ("Y[i, j] = X[i]", "Y", "declared with 1 axis"),
        ("Y[i] = X[i]; Y[i] = 0", "Y", "already a stage"),
        ("X[i] = 0; Y[i] = 0", "X", "already an input"),
        ("A[i] = X[i]", "Y", "never defined"),
        ("Y[i] = sum(X[i] for i)", "i", "already an index"),
        ("Y[i] = sum(X[n] for n)", "n", "already a scalar"),
        ("Y[N] = 0", "N", "already a size"),
        ("Y[i] = argmax(X[k] * X[l] for k, l)", "l", "takes one index"),
        ("Y[i] = X[-1]", "-1", "N - 1"),
        ("Y[i] = pad(X[i] + 1, 0)", "X[i] + 1", "guards one read"),
        ("A[i < n] = 1; Y[i] = 0", "n", "n: const"),
        ("Y[i] = half(1, 2, 3)", "half(1, 2, 3)", "takes 2 arguments, not 3"),
        ("Y[i] = half(1, bye=3)", "bye", "did you mean by?"),
        ("Y[i] = half(1, x=3)", "x", "given twice"),
        ("Y[i] = copy(X)", "copy", "a statement of its own"),
        ("Y = copy()", "copy()", "needs an argument for A"),
        ("Y = copy(X[0])", "X[0]", "name of a tensor"),
        ("Y, Z = copy(X)", "Y", "has 1 output, not 2"),
        ("Y = f(X, n)", "f", "calls itself"),
        ("Y[i] = X[i] // 2", "//", "needs integers"),
        ("Y[i] = X[i] ^ 2", "^", "a power is written **"),
        ("Y[i] = ~X[i]", "~", "needs an integer"),
        ("Y[i] = X[i / 2]", "i / 2", "divide with //"),
        ("Y[i] = X[i > 2]", "i > 2", "must be an integer, but this is bool"),
        ("Y[i] = sum(X[k + 1] for k)", "k", "k has no extent"),
        ("Y[i] = X[i64(X[i] > 0) + i32(X[i]) * 0.5]", "i64(X[i] > 0) + i32(X[i]) * 0.5", "this is f32"),
        ("Y[i] = u64(i) + i32(i)", "+", "no type holds both"),
        ("Y[i] = i32(i) + 2 ** 40", "+", "does not fit in i32"),
    ],
)
def test_wrong_statements(text, place, words):
    error = refusal(checked, f"{OTHERS}def f(X: f32[N], n: i32) -> Y: f32[N] {{ {text} }}")
    assert words in str(error)
    assert marked(error) == place


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ("(X: float[N]) -> Y: f32[N]", "did you mean f32?"),
        ("(X) -> Y: f32[N]", "X needs a type"),
        ("(X: f32[N], X: f32[N]) -> Y: f32[N]", "X is already an input"),
        ("(Y: f32[N]) -> Y: f32[N]", "has the name of an input"),
        ("(X: T[T]) -> Y: f32[1]", "T is already a type"),
        ("(X: f32[N]) -> Y: f32", "needs a shape"),
        ("(X: f32[N] = 0) -> Y: f32[N]", "cannot have a default"),
        ("(n: i32) -> Y: f32[n]", "declare it as n: const"),
        ("(X: f32[N]) -> Y: f32[N / 2]", "divide with //"),
        ("(c: const = 0.5) -> Y: f32[1]", "must be an integer"),
        ("(c: i32 = 0.5) -> Y: f32[1]", "c is i32, but is given f32"),
        ("(out: f32) -> Y: f32[1]", "out is reserved"),
        ("() -> Y: f32[-1]", "would be negative"),
    ],
)
def test_wrong_signatures(signature, words):
    error = refusal(checked, f"def f{signature} {{ Y[i] = 0 }}")
    assert words in str(error)
    assert error.span is not None


def test_wrong_helpers():
    assert "a -> b -> a" in refusal(parse, "def a(x) = b(x)\ndef b(x) = a(x)").message
    assert "already a def, on line 1" in refusal(parse, "def a(x) = x\ndef a(y) = y").message
    summed = "def a(x) = sum(x for k < 2)\ndef f(X: f32[N]) -> Y: f32[a(N)] { Y[i] = 0 }"
    assert "cannot hold a reduction" in refusal(checked, summed).message
    assert "y is not defined" in refusal(parse, "def a(x) = y").message


def test_check_reports_only_what_is_wrong_for_all_types():
    checked("def f(X: T[N], W: U[M]) -> Y: T[N] { Y[i] = X[i] // 2 + sum(X[k] * W[k] for k) }")
    assert marked(refusal(checked, "def f(X: T[N]) -> Y: T[N] { Y[i] = X[i] // 2 + X[0.5] }")) == "0.5"


def test_check_finds_a_gather_without_a_guard():
    text = "def f(Table: f32[V], Ids: i64[N]) -> Y: f32[N] { Y[n] = Table[Ids[n]] }"
    assert "comes from data" in refusal(checked, text).message


def test_names_of_cuda_and_of_other_scripts():
    text = """def f(float: f32[int], threadIdx: f32[int], x: f32[int], X: f32[int]) -> 权重: f32[int] {
      权重[行] = float[行] + threadIdx[行] * x[行] - X[行] }"""
    assert run(text, f32(1), f32(2), f32(3), f32(4)) == [3]


def test_a_users_name_hides_a_built_in_one():
    assert run("def exp(x) = x + 1\ndef f(pi: f32[]) -> max: f32[] { max[] = exp(pi[]) }", np.float32(2)) == 3


def test_a_size_may_have_the_name_of_a_type():
    assert run("def f(X: f32[f32]) -> Y: f32[] { Y[] = f32 }", f32(0, 0, 0)) == 3


def test_lifted_reductions_are_named_in_source_order():
    text = """def f(X: f32[M, N]) -> Y: f32[M, N] {
      Y[i, j] = sum(X[i, k] * sum(X[l, k] * X[l, j] for l) for k) / max(X[i, k] for k) }"""
    found = [(s.name, [axis.name for axis in s.axes], s.host) for s in build(text, M=2, N=3).stages]
    assert found == [
        ("Y_sum2", ["j", "k"], "Y"),
        ("Y_sum", ["i", "j"], "Y"),
        ("Y_max", ["i"], "Y"),
        ("Y", ["i", "j"], None),
    ]


def test_the_stages_of_a_call_take_its_name_and_avoid_the_users():
    text = """def centre(X: f32[N]) -> Y: f32[N] { Twice[i] = 2 * X[i]; Y[i] = Twice[i] - mean(X[k] for k) }
    def f(X: f32[N]) -> Y: f32[N] { A = centre(X); A_Twice[i] = A[i]; Idle[i] = 0; Y = centre(A_Twice) }"""
    algorithm = build(text, N=3)
    assert [s.name for s in algorithm.stages] == ["A_Twice2", "A_mean", "A", "A_Twice", "Y_Twice", "Y_mean", "Y"]
    assert algorithm.unused == ("Idle",)


def test_a_callees_index_does_not_capture_the_callers_names():
    text = """def powers(x) = sum(x ** k for k < 3)
    def scale(X: f32[N], by: f32) -> Y: f32[N] { Y[s] = by * X[s] + sum(powers(k) for k < 3) }
    def f(X: f32[N], s: f32) -> Y: f32[N] { Y = scale(X, by=s + 1) }"""
    assert run(text, f32(1, 2), s=9).tolist() == [21, 31]


def test_named_values():
    text = (
        "def f(X: f32[N]) -> (Y: f32[N], Top: f32[]) { last = N - 1; Top = max(X[k] for k); Y[i] = X[last - i] / Top }"
    )
    y, top = run(text, f32(1, 2, 4))
    assert (y.tolist(), top) == ([1, 0.5, 0.25], 4)


def test_wrong_calls():
    def call(signature, body):
        return refusal(
            build, f"def g(A: f32[M], B: f32[M]) -> C: f32[M] {{ C[i] = A[i] }}\ndef f{signature} {{ {body} }}"
        )

    error = call("(X: f32[3], W: f32[4]) -> Y: f32[3]", "Y = g(X, W)")
    assert (marked(error), "must be M = 3 (from axis 0 of A)" in error.message) == ("W", True)
    assert "A must be f32, but it is f16" in call("(X: f16[3]) -> Y: f32[3]", "Y = g(X, X)").message
    assert "g gives f32[3], but Y is declared as f32[2]" in call("(X: f32[3]) -> Y: f32[2]", "Y = g(X, X)").message
    assert "axis 0 of S has no extent" in call("() -> Y: f32[2]", "S[i] = 1.0; Y = g(S, S)").message
