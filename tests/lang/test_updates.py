"""Updates in the language: their errors, their printed form, their reference and their gradients."""

import numpy as np
import pytest
from lang.programs import refusal
from support import problem_of

import nautilus
from nautilus.errors import ProgramError
from nautilus.lang.compare import compare
from nautilus.lang.fingerprint import fingerprint
from nautilus.lang.reference import reference, reference_at
from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax.parser import parse

PUT = "def put(X: f32[S, D], New: f32[N, D], Slot: i64[N]) -> X' { X'[Slot[n], d] = New[n, d] }\n"
X = np.arange(12, dtype=np.float32).reshape(6, 2)
NEW = -1 - np.arange(10, dtype=np.float32).reshape(5, 2)
SLOT = np.array([4, -1, 1, 6, 4])
PATCHED = np.array([[0, 1], [-5, -6], [4, 5], [6, 7], [-9, -10], [10, 11]])


@pytest.mark.parametrize(
    ("text", "marked", "message"),
    [
        ("-> Z' { Z'[i] = X[i] }", "Z'", "Z' updates Z, which is no input tensor"),
        ("-> a' { a' = 1 }", "a'", "which is no input tensor"),
        ("-> X': f32[N] { X'[i] = 0 }", "f32", "has the type and the shape of X"),
        ("-> (X', X') { X'[i] = 0 }", "X'", "already an output"),
        ("-> X' { Y[i] = X[i] }", "X'", "the output X' is never defined"),
        ("-> Y: f32[N] { X'[i] = 0; Y[i] = X[i] }", "X'", "X' is not among the outputs"),
        ("-> X' { X'[i] = X'[i] + 1 }", "X'[i]", "X'[i] needs itself"),
        ("-> X' { X'[0] = 1; X'[1] = 2 }", "X'", "already a stage"),
        ("-> X' { X'[i, j] = 0 }", "X'", "declared with 1 axis, but has 2"),
        ("-> X' { X'[-1] = 0 }", "-1", "cannot be a negative number"),
        ("-> X' { X'[X[i]] = 0 }", "X[i]", "a subscript must be an integer"),
        ("-> X' { X'[i + 1] = 0 }", "i", "i has no extent"),
        ("-> X' { X'[Slto[n]] = 0 }", "Slto", "Slto is not defined"),
        ("-> X' { X'[At[n]] = X[At[n]] }", "X[At[n]]", "comes from data"),
        ("-> X' { X'[i'] = 0 }", "i'", "only an update has a '"),
        ("-> X' { X'a[i] = 0; X'[i] = 0 }", "X'a", "only an update has a '"),
        ("-> Y: f32[N] { Y[i + 1] = X[i] }", "i + 1", "must be a plain name"),
        ("-> X: f32[N] { X[i] = 0 }", "X", "write X'"),
    ],
)
def test_a_mistake_is_marked(text, marked, message):
    error = refusal(lambda: check(parse(f"def f(X: f32[N], At: i64[K], a: f32) {text}")))
    assert message in str(error)
    assert error.span.line_text[error.span.column - 1 :][: error.span.length] == marked


def test_a_patch_must_not_crop_or_overrun_what_it_reads():
    text = "def f(X: f32[4, 3], New: f32[2, 5], At: i64[2]) -> X' { X'[At[n], d] = New[n, d] }"
    assert "d runs to 3 in X', but axis 1 of New has 5" in str(refusal(problem_of, text))
    text = "def f(X: f32[4], At: i64[2]) -> X' { X'[At[n + 1]] = At[n] }"
    assert "At is read out of bounds" in str(refusal(problem_of, text))


def test_the_algorithm_shows_where_a_patch_writes():
    assert nautilus.parse(PUT).emit("algorithm", X, NEW, SLOT).splitlines()[:2] == [
        "def put(X: f32[6, 2], New: f32[5, 2], Slot: i64[5]) -> X' {",
        "  X'[Slot[n], d] = New[n, d]  # f32, rounded; for n < 5, d < 2",
    ]


def test_subscripts_on_the_left_are_part_of_a_kernels_key():
    texts = PUT, PUT.replace("X'[Slot[n]", "X'[Slot[n] + 1")
    assert len({fingerprint(problem_of(text, S=6, D=2, N=5)[0].algorithm) for text in texts}) == 2


def test_the_reference_skips_what_is_out_of_range_and_changes_no_argument():
    algorithm, inputs = problem_of(PUT, S=6, D=2, N=5)[0].algorithm, {"X": X.copy(), "New": NEW, "Slot": SLOT}
    np.testing.assert_array_equal(reference(algorithm, inputs)["X'"], PATCHED)
    np.testing.assert_array_equal(inputs["X"], X)
    points = {"X'": [[4, 1], [0, 1], [4, 1], [1, 0]]}
    np.testing.assert_array_equal(reference_at(algorithm, inputs, points)["X'"], [-10, 1, -10, -5])


@pytest.mark.parametrize(("value", "is_right"), [(-1, True), (-9, True), (8, False), (-5, False)])
def test_a_comparison_takes_any_value_that_names_an_element(value, is_right):
    algorithm, inputs = problem_of(PUT, S=6, D=2, N=5)[0].algorithm, {"X": X, "New": NEW, "Slot": SLOT}
    got = PATCHED.astype(np.float32)
    got[4, 0] = value
    assert compare(algorithm, inputs, {"X'": got})[0].ok == is_right
    assert compare(algorithm, inputs, {"X'": got[4]}, points={"X'": [[4, 0], [4, 1]]})[0].ok == is_right


def test_the_gradient_of_a_whole_update_takes_the_old_values():
    backward = nautilus.parse("def f(X: f32[M, N]) -> X' { X'[i, j] = X[i, j] ** 2 }", device="cpu").gradient()
    np.testing.assert_array_equal(backward(X, np.ones_like(X)), 2 * X)


def test_a_patch_has_a_gradient_only_as_an_ordinary_value():
    with pytest.raises(ProgramError, match="X' has subscripts on the left, so in place it has no gradient"):
        nautilus.parse(PUT).gradient()
    text = PUT + "def f(X: f32[S, D], New: f32[N, D], Slot: i64[N]) -> Y: f32[S, D] { Y = put(X, New, Slot) }"
    of_x, of_new = nautilus.parse(text, device="cpu").gradient()(X, NEW, SLOT, X + 1)
    np.testing.assert_array_equal(of_x, (X + 1) * [[1], [0], [1], [1], [0], [1]])
    np.testing.assert_array_equal(of_new, [[0, 0], [0, 0], [3, 4], [0, 0], [9, 10]])
