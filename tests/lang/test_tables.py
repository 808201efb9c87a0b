"""Tables of constants: their types, bounds and errors, and the code that reads them."""

import numpy as np
import pytest
from lang.programs import build, f32, i32, marked, normal, refusal, run, stage

import nautilus
from nautilus.lang.ir.printer import print_algorithm
from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax.parser import parse
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS


def row(body, output="f32[N]"):
    return f"def f(X: f32[N], P: i32[N]) -> Y: {output} {{ {body} }}"


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("L = [-1, 0.5, 4,]; Y[i] = L[P[i] % 3] * X[i]", [-1, 8, -3, 16]),
        ("L = [-1, 0.5, 4]; Y[i] = pad(L[P[i]], 7)", [-1, 4, 7, 7]),
        ("L = [-1, 0.5, 4]; Y[i] = edge(L[P[i]])", [-1, 4, 4, -1]),
        ("L = [-1, 0.5, 4]; Y[i] = L[P[i]] if 0 <= P[i] < 3 else X[i]", [-1, 4, 3, 4]),
        ("L = [1, 2, 1]; Y[i] = sum(L[r] * pad(X[i + r - 1], 0) for r)", [4, 8, 12, 11]),
        ("L = [1, 2, 3, 4, 5, 6, 7, 8]; Y[i] = L[i * 5 & 7]", [1, 6, 3, 8]),
        ("L = [1, -1]; Y[i] = pad(X[i + L[i % 2]], 0)", [2, 1, 4, 3]),
        ("L = [True, False]; Y[i] = X[i] if L[i % 2] else 0", [1, 0, 3, 0]),
        ("h = 0.5; L = [h, sqrt(4), -inf]; M = [L[1], L[0]]; Y[i] = M[i % 2] + max(L[2], 0)", [2, 0.5, 2, 0.5]),
        ("L = [3, 1, 2]; Y[i] = sort(L[k] for k)[i % 3]", [1, 2, 3, 1]),
    ],
)
def test_values(body, expected, dynamic):
    assert run(row(body), f32(1, 2, 3, 4), i32(0, 2, 9, -1), dynamic=dynamic).tolist() == expected


def test_a_table_is_no_stage_and_a_constant_subscript_folds():
    text = row("L = [3, 1.5, N]; Y[i] = L[P[i] % 3] + X[i] * L[2] + X[i] ** Two[0]").replace("L =", "Two = [2]; L =")
    algorithm = build(text, N=4)
    assert (len(algorithm.stages), algorithm.unused) == (1, ())
    assert "= [3.0, 1.5, 4.0][P[i] % 3] + X[i] * 4.0 + X[i] * X[i]" in print_algorithm(algorithm)


def test_the_entries_are_weak():
    text = "def f(X: T[N], P: u8[N]) -> Y: f64[N] { L = [0.1, 0.7]; S[i] = L[P[i] & 1] * X[i]; Y[i] = S[i] }"
    assert [stage(build(text, N=2, T=t), "S").dtype.name for t in ("bf16", "f64", "i8")] == ["bf16", "f64", "f32"]
    assert run(text, np.ones(2), np.array([0, 1], np.uint8)).tolist() == [0.1, 0.7]


def test_a_table_may_be_an_argument_an_output_a_place_and_part_of_an_assertion():
    text = """def dot(A: T[N], B: T[N]) -> C: T[] { C[] = sum(A[k] * B[k] for k) }
    def f(X: f64[3], U: f64[3]) -> (Y: f64[], Z: i8[2], X') {
      L = [0.1, 1, 2]; Z = [-300, 5]; Order = [2, 0, 1]
      assert all(U[k] > L[k] for k), "too small"
      Y = dot(X, L)
      X'[Order[k]] = X[k]
    }"""
    kernel = nautilus.parse(text, "f")
    y, z, x = kernel.reference(np.array([1.0, 2, 3]), np.full(3, 5.0))
    assert (y, z.tolist(), x.tolist()) == (8.1, [-128, 5], [2, 3, 1])
    with pytest.raises(nautilus.FailedAssertion, match="too small"):
        kernel.reference(np.ones(3), np.array([1.0, 1, 3]))


def test_the_limits_of_integer_entries_are_known():
    assert run(row("L = [3, 0, 2, 1, 9]; Y[i] = X[L[i]]"), f32(1, 2, 3, 4), i32(0, 0, 0, 0)).tolist() == [4, 1, 3, 2]
    assert "may be outside X" in refusal(build, row("L = [3, 0, 4, 1]; Y[i] = X[L[i]]"), N=4).message


@pytest.mark.parametrize(
    ("body", "message", "place"),
    [
        ("L = [1, 2]; Y[i] = L[i]", "the subscript i runs from 0 to 3, but axis 0 of L has 2 elements", "L[i]"),
        ("L = [1, 2]; Y[i] = L[2]", "the subscript is 2, but axis 0 of L has 2 elements", "L[2]"),
        ("L = [1, 2]; Y[i] = L[P[i] & 3]", "may be outside L", "L[P[i] & 3]"),
        ("L = [1, 2]; Y[i] = L[i, i]", "L has 1 axis, but is read with 2 subscripts", "L[i, i]"),
        ("L = [1, 2]; Y[i] = L", "L needs 1 subscript", "L"),
        ("L = [1, X[0]]; Y[i] = 0", "a table cannot depend on X, which is an input", "X"),
        ("x = X[0]; L = [1, 2 * x]; Y[i] = 0", "an entry of a table must be known at compile time", "2 * x"),
        ("L = []; Y[i] = 0", "the table L has no entries", "L = []"),
        ("L = [[1], [2]]; Y[i] = 0", "[ is not expected here", "["),
        ("Y = [1, 2]", "Y is declared with 4 elements, but this table has 2", "Y = [1, 2]"),
        (f"L = [{'0,' * 4097}]; Y[i] = 0", "L has more than the limit of 4,096 entries", "L"),
    ],
    ids=range(11),
)
def test_a_mistake_is_a_located_error(body, message, place):
    error = refusal(build, row(body), N=4)
    assert message in error.message
    assert marked(error) == place


def test_a_size_in_a_table_cannot_be_dynamic():
    text = row("L = [1, N]; Y[i] = L[i % 2]")
    check(parse(text))
    assert "known at compile time" in refusal(build, text, dynamic=["N"]).message


def test_a_const_may_pick_an_entry_for_a_bound():
    text = "def f(X: f32[9], c: const) -> Y: f32[] { Width = [2, 5]; S[i < Width[c]] = X[i]; Y[] = sum(S[i] for i) }"
    check(parse(text))
    assert run(text, np.ones(9, np.float32), c=1) == 5


def test_entries_that_bound_a_loop_give_its_hull(device):
    text = row("L = [3, 1, 2]; Y[i] = sum(pad(X[i + k], 0) for k < L[i % 3])")
    assert stage(build(text, N=4), "Y").reduction.hull[0].hi.value == 3
    assert nautilus.parse(text, device=device)(f32(1, 2, 3, 4), i32(0, 0, 0, 0)).tolist() == [6, 2, 7, 4]


def test_the_gradient_prints_the_table():
    text = "def f(P: u8[N], Table: f64[N]) -> Y: f64[N] { L = [0.1, -2, 3]; Y[i] = L[P[i] % 3] * Table[i] ** 2 }"
    backward = nautilus.parse(text).gradient("Table")
    x, g = normal(2, 4, dtype=np.float64)
    assert "Table2 = [0.1, -2.0, 3.0]" in backward.text
    assert backward.reference(np.arange(4, dtype=np.uint8), x, g) == pytest.approx([0.1, -2, 3, 0.1] * (2 * x * g))


@pytest.mark.parametrize(("count", "is_shuffled"), [(1024, True), (1001, False)])
def test_only_whole_warps_read_a_table_by_shuffles(count, is_shuffled, device):
    text = """def f(P: u8[N]) -> Y: f32[N] { L = [0.5, 1, 2, 3, 4, 5]; Y[i] = L[P[i] % 6] if P[i] > 9 else -1 }
    schedule f { Y: split(i, 64) -> io, ii; bind(io, to=block); bind(ii, to=thread) }"""
    p, kernel = np.arange(count).astype(np.uint8), nautilus.parse(text, device=device)
    np.testing.assert_array_equal(kernel(p), np.where(p > 9, np.maximum(p % 6, 0.5), -1))
    assert ("nau::shuffle(" in kernel.source(p)) == is_shuffled


def test_each_kind_of_table_runs(device):
    wide = np.arange(256) ** 2 / 8
    text = f"""def f(P: u8[N]) -> (A: f32[N], B: i64[N], C: f64[N], D: bool[N]) {{
      Few = [nan, -inf, 2]; Wide = [{", ".join(map(str, wide))}]
      Small = [-1, 2, -3, 4, 5]; Large = [-(2 ** 40), 1, 2, 3, 2 ** 62]
      Fine = [0.1, inf, 0.3, 0.4, 0.5]; Flag = [True, False, False, True, True]
      A[i] = Few[P[i] % 3] + Wide[P[i]]
      B[i] = Small[P[i] % 5] * 2 ** 31 + Large[i % 5]
      C[i] = pad(Fine[P[i] - 3], 0)
      D[i] = Flag[P[i] % 5]
    }}"""
    p, kernel = np.arange(256, dtype=np.uint8)[::-1].copy(), nautilus.parse(text, device=device)
    a, b, c, d = kernel(p)
    np.testing.assert_array_equal(a, np.array([np.nan, -np.inf, 2])[p % 3] + wide[p])
    large = np.array([-(2**40), 1, 2, 3, 2**62])[np.arange(256) % 5]
    np.testing.assert_array_equal(b, np.array([-1, 2, -3, 4, 5])[p % 5] * 2**31 + large)
    assert c[::-1].tolist() == [0, 0, 0, 0.1, np.inf, 0.3, 0.4, 0.5] + [0] * 248
    np.testing.assert_array_equal(d, np.isin(p % 5, (0, 3, 4)))
    (usage,) = compile_cuda(kernel.source(p), TARGETS["sm_90a"]).functions.values()
    assert usage.stack_bytes == 0  # no table is a local array
