"""Recurrences in the language: their types, extents and order, their errors, and their reference."""

from dataclasses import replace

import numpy as np
import pytest
from lang.programs import build, example, f32, i32, marked, normal, prepare, refusal, run, stage

import nautilus
from nautilus.errors import CompilerBug
from nautilus.lang.arith.dependences import cycles, dependences, distance
from nautilus.lang.arith.ordering import batch_axes, recurrences
from nautilus.lang.compare import compare
from nautilus.lang.ir.expr import Var
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.reference import recurrences as stepping
from nautilus.lang.reference import reference, reference_at
from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax.parser import parse
from nautilus.tuners.measure.inputs import sample_points
from nautilus.tuners.measure.sampled_check import Oracle, sharing_recurrences

KERNELS = example("recurrences")
HEAD = "def f(X: f32[N], P: i32[N], A: f32[N, N]) -> Y: f32[N]"


def shown(part):
    if isinstance(part, str):
        return part
    times = ", ".join(dict.fromkeys(print_expr(time) for _, time in part.times))
    return f"{times}: ({' '.join(map(shown, part.body))})"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("kernel", "order"),
    [
        ("delta_rule", "t: (Decayed Error_sum Error State)"),
        ("lstm", "t: (Z_sum2 Z C H)"),
        ("heat", "t: (U)"),
        ("tridiagonal", "i: (Pivot Ratio); i: (Reduced); 0 - i: (X)"),
        ("time_warp", "i + j: (Best)"),
        ("shortest_paths", "k: (Via)"),
        ("cholesky", "j: (Rest_sum Rest L)"),
    ],
)
def test_the_examples_run_along_their_natural_axes(kernel, order, dynamic):
    definition = parse(KERNELS).definition(kernel)
    given = dict.fromkeys([*definition.sizes, *(const.name.text for const in definition.consts)], 9)
    algorithm = build(KERNELS, kernel, definition.sizes if dynamic else (), **given)
    sweeps = recurrences(algorithm)
    assert "; ".join(map(shown, sweeps)) == order
    assert [tuple(x.name for x in cycle) for cycle in cycles(algorithm.stages)] == [x.leaves for x in sweeps]


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize(
    ("body", "order"),
    [
        ("Y[i] = X[i] + (Y[i // 2] if i > 0 else 0)", "i: (Y)"),
        ("Y[i] = X[i] + pad(Y[2 * i + 1], 0) + pad(Y[2 * i + 2], 0)", "0 - i: (Y)"),
        ("Y[i] = X[i] + sum(A[i, k] * Y[k] for k in i + 1..N)", "0 - i: (Y_sum Y)"),
        ("Y[i] = X[i] + (Y[P[i]] if 0 <= P[i] < i else 0)", "i: (Y)"),
        ("Ok[i] = 0 <= P[i] < i; Y[i] = X[i] + (Y[P[i]] if Ok[i] else 0)", "i: (Y)"),
        ("Y[i] = X[i] + pad(S[i + 1], 0); S[i < N] = pad(Y[i - 2], 1)", "i, i + 1: (S Y)"),
        ("S[n, c] = A[n, c] + pad(S[n - 1, c - P[n]], 0); Y[i] = S[i, i]", "n: (S)"),
        (
            "S[i, j] = A[i, j] + (max(S[i, k] + S[k + 1, j] for k in i..j) if i < j else 0); Y[i] = S[0, i]",
            "j - i: (S_max S)",
        ),
        (
            "S[i, j] = A[i, j] - (sum(S[i, k] * S[k, j] for k < j) if j < i else sum(S[i, k] * S[k, j] for k < i));"
            "Y[i] = S[i, i]",
            "i + j: (S_sum S_sum2 S)",
        ),
        (
            "U[t < 9, i, j] = A[i, j] + pad(U[t, i - 1, j + 1], 0) + pad(U[t, i, j - 1], 0)"
            " + pad(U[t - 1, i + 1, j + 1], 0); Y[i] = U[8, i, i]",
            "t * 4 + i * 2 + j: (U)",
        ),
        (
            "F[t < 9, i] = X[i] + pad(B[t - 1, i], 0) + pad(F[t, i - 1], 0); B[t, i] = F[t, i] + pad(B[t, i + 1], 0);"
            "Y[i] = B[8, i]",
            "t: (i: (F) 0 - i: (B))",
        ),
        ("Y[i] = S[i] + 1; S[i] = 2 * X[i]", ""),
    ],
)
def test_an_order_is_found(body, order, dynamic):
    algorithm = build(f"{HEAD} {{ {body} }}", dynamic=dynamic, N=40)
    assert "; ".join(map(shown, recurrences(algorithm))) == order


def test_distances_and_batch_axes():
    (cycle,) = cycles(build(KERNELS, "heat", ("H", "W"), H=9, W=9, steps=3).stages)
    assert {distance(read, Var("t"), Var("t")) for read in dependences(cycle)} == {(1, 1)}
    assert {distance(read, Var("y"), Var("y")) for read in dependences(cycle)} == {(0, 0), (0, 1), (-1, 0)}
    (cycle,) = cycles(build(KERNELS, "cholesky", ("N",), B=2, N=9).stages)
    assert distance(dependences(cycle)[0], Var("j"), Var("j")) == (1, None)
    assert batch_axes(cycle) == [dict.fromkeys(("Rest_sum", "Rest", "L"), "b")]


@pytest.mark.parametrize(
    ("of", "value", "dtype"),
    [
        ("bf16", "pad(S[i - 1], 0) * 0.5 + X[i]", "bf16"),
        ("i8", "pad(S[i - 1], 0) + X[i]", "i8"),
        ("u32", "pad(S[i - 1], 0) * 31 + X[i]", "u32"),
        ("i32", "X[i] if i == 0 else S[i - 1] / 2", "f32"),
        ("i32", "X[i] + sum(S[k] for k < i)", "i64"),
        ("bool", "X[i] if i == 0 else S[i - 1] ^ X[i]", "bool"),
        ("f32", "X[i] if i == 0 else bitcast(bitcast(S[i - 1], u32) + 1, f32)", "f32"),
    ],
)
def test_the_type_is_the_narrowest_that_agrees(of, value, dtype):
    algorithm = build(f"def f(X: {of}[N]) -> Y: f64[N] {{ S[i] = {value}; Y[i] = S[i] }}", N=5)
    assert stage(algorithm, "S").dtype.name == dtype


def test_a_recurrence_of_literals_stays_weak():
    text = "def f(X: T[N]) -> Y: T[N] { S[i < N] = 1.0 if i == 0 else S[i - 1] * 0.1; Y[i] = S[i] * X[i] }"
    assert [stage(build(text, N=4, T=dtype), "S").dtype.name for dtype in ("f16", "f64")] == ["f32", "f64"]
    assert run(text, np.ones(3)).tolist() == [1, 0.1, 0.1 * 0.1]


def test_extents_pass_round_the_cycle_and_the_region_is_all_of_them():
    body = "S[i] = 2 * U[i]; U[i] = T[i] + 1; T[i] = pad(S[i - 1], 0) + X[i]; Y[i] = S[2]"
    algorithm = build(f"{HEAD} {{ {body} }}", N=7)
    assert {(x.axes[0].lo.value, x.axes[0].hi.value) for x in algorithm.stages} == {(0, 7)}


@pytest.mark.parametrize(
    ("body", "place", "message"),
    [
        ("Y[i] = Y[i] + X[i]", "Y", "Y[0] needs itself"),
        ("Y[i] = X[i] + edge(Y[i - 1])", "Y", "Y[0] needs itself"),
        ("Y[i] = X[i] + S[i]; S[i < N] = sum(Y[k] for k < i + 1)", "Y", "Y[0] needs itself, through S[0]"),
        ("Y[i] = X[i] + pad(Y[P[i]], 0)", "Y", "the cycle is: Y[i] reads Y[P[i]]. A subscript from data"),
        ("Y[i] = Y[i + 1] if i < 3 else Y[i - 1] if i > 3 else X[i]", "Y", "no order was found"),
        ("Y[i] = X[i] + Y[i - 1]", "Y[i - 1]", "Y is read out of bounds"),
        ("S[i] = pad(S[i - 1], 1) * 2; Y[i] = S[i]", "S", "axis 0 of S has no extent"),
        ("a = b + 1; b = a; Y[i] = X[i] + a", "a", "a needs itself, through b"),
        ("Level = [1, Level[0]]; Y[i] = X[i]", "Level", "depend on the table"),
        ("S = twice(Y); Y[i] = pad(S[i - 1], 0)", "S", "a call cannot be part of a recurrence"),
        ("Y[i] = pad(Y[i - 1, 0], 0)", "Y[i - 1, 0]", "Y has 1 axis"),
        ("Y[i] = pad(Y[i - 1], 0) & X[i]", "&", "needs integers"),
    ],
)
def test_a_mistake_is_marked(body, place, message):
    error = refusal(build, f"def twice(X: f32[N]) -> Y: f32[N] {{ Y[i] = 2 * X[i] }}\n{HEAD} {{ {body} }}", "f", N=8)
    assert message in str(error)
    assert marked(error) == place


def test_a_patch_or_an_assertion_cannot_recur():
    error = refusal(check, parse("def f(X: f32[N]) -> X' { X'[0] = X'[1] }"))
    assert "the old value is X" in str(error)
    text = f"{HEAD} {{ Y[i] = pad(Y[i - 1], 0) + X[i]; assert all(Y[i] > 0 for i) }}"
    assert "cannot read Y, which is a recurrence" in str(refusal(build, text, N=4))


def test_the_last_step_of_a_dynamic_recurrence_is_a_limit_on_the_size():
    text = "def f(X: f32[N]) -> Y: f32[] { S[i] = pad(S[i - 1], 0) + X[i]; Y = S[N - 1] }"
    algorithm = build(text, dynamic=["N"], N=3)
    assert [all(limit.holds({"N": n}) for limit in algorithm.limits) for n in (0, 1)] == [False, True]
    assert "out of bounds" in str(refusal(build, text.replace("S[N - 1]", "S[N - 2]"), dynamic=["N"], N=3))


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize("size", [0, 1, 6])
def test_a_called_def_and_an_update_may_recur(size, dynamic):
    text = """def total(X: f32[N]) -> S: f32[N] { S[i] = pad(S[i - 1], 0) + X[i] }
    def f(X: f32[N]) -> X' { X'[i] = pad(X'[i + 1], 0) + Up[i]; Up = total(X) }"""
    x = np.arange(size, dtype=np.float32)
    assert run(text, x, dynamic=dynamic).tolist() == x.cumsum()[::-1].cumsum()[::-1].tolist()


def test_a_cycle_may_pass_through_named_values_and_helpers():
    text = """def half(x) = x / 2
    def f(X: f32[N]) -> Y: f32[N] {
      first = Y[0]; start = sum(Y[k] for k < 2)
      Y[i] = X[i] if i < 2 else half(Y[i - 1]) + first + start
    }"""
    assert run(text, f32(1, 2, 0, 0)).tolist() == [1, 2, 5, 6.5]


def test_a_recurrence_that_a_const_turns_off_is_plain():
    text = (
        "def f(X: f32[N], on_: const) -> Y: f32[N] { Y[i] = X[i] + (pad(S[i - 1], 0) if on_ else 0); S[i] = 2 * Y[i] }"
    )
    assert [x.name for x in build(text, N=3, on_=0).stages] == ["Y"]
    assert [run(text, f32(1, 1, 1), on_=flag).tolist() for flag in (0, 1)] == [[1, 1, 1], [1, 3, 7]]


def test_readers_of_an_output_see_it_rounded_but_a_state_is_carried_wide():
    ones = np.ones(2100, np.float16)
    assert run("def f(X: f16[N]) -> Y: f16[N] { Y[i] = pad(Y[i - 1], 0) + X[i] }", ones)[-1] == 2049
    assert run("def f(X: f16[N]) -> Y: f16[N] { S[i] = pad(S[i - 1], 0) + X[i]; Y[i] = S[i] }", ones)[-1] == 2100


def test_a_skewed_reduction_factorizes():
    text = """def lu(A: f64[N, N]) -> F: f64[N, N] {
      F[i, j] = (A[i, j] - sum(F[i, k] * F[k, j] for k < j)) / F[j, j] if j < i else
        A[i, j] - sum(F[i, k] * F[k, j] for k < i)
    }"""
    a = normal(7, 7, dtype=np.float64) + 7 * np.eye(7)
    found = run(text, a)
    np.testing.assert_allclose((np.tril(found, -1) + np.eye(7)) @ np.triu(found), a, atol=1e-12)


def test_nested_sweeps_match_loops():
    text = """def f(X: f64[N]) -> Y: f64[N] {
      F[t < 3, i] = pad(B[t - 1, i], X[i]) + 0.5 * pad(F[t, i - 1], 0)
      B[t, i] = F[t, i] - 0.5 * pad(B[t, i + 1], 0)
      Y[i] = B[2, i]
    }"""
    x = normal(9, dtype=np.float64)
    want = x.copy()
    for _ in range(3):
        for i in range(1, 9):
            want[i] += 0.5 * want[i - 1]
        for i in reversed(range(8)):
            want[i] -= 0.5 * want[i + 1]
    np.testing.assert_allclose(run(text, x), want)


def test_subscripts_from_data_follow_a_tree():
    text = "def f(Parent: i32[N]) -> Depth: i32[N] { Depth[i] = Depth[Parent[i]] + 1 if 0 <= Parent[i] < i else 0 }"
    assert run(text, i32(-1, 0, 0, 2, 3, 9)).tolist() == [0, 1, 1, 2, 3, 0]


def test_the_reference_does_not_trust_the_order(monkeypatch):
    found = stepping.sweep_of

    def backwards(cycle):
        sweep = found(cycle)
        return replace(sweep, times=tuple((name, time * -1) for name, time in sweep.times))

    monkeypatch.setattr(stepping, "sweep_of", backwards)
    with pytest.raises(CompilerBug, match=r"Y reads Y\[i - 1\] before that is computed"):
        run("def f(X: f32[N]) -> Y: f32[N] { Y[i] = max(pad(Y[i - 1], 0), X[i]) }", f32(1, 2, 3))


def test_points_of_a_stencil_need_only_their_cones():
    algorithm, inputs, _ = prepare(KERNELS, normal(60, 50), kernel="heat", steps=4)
    rows = np.array([[0, 0], [30, 20], [59, 3], [31, 20]])
    whole = reference(algorithm, inputs)["End"]
    np.testing.assert_allclose(reference_at(algorithm, inputs, {"End": rows})["End"], whole[tuple(rows.T)])


def test_a_sample_of_a_huge_state_is_checked():
    shape = (64, 256, 32, 64)  # the state has 2**31 elements
    q, k, v = (np.broadcast_to(normal(256, 1, 64, seed=seed), shape) for seed in range(3))
    text, decay = KERNELS.replace("bf16", "f32"), np.full(shape[:3], -0.5, np.float32)
    algorithm, inputs, _ = prepare(text, q, k, v, decay, kernel="decayed_attention")
    points = sharing_recurrences(algorithm, "O", sample_points(shape, 16, np.random.default_rng(0)))
    assert len({(b, h, e) for b, _, h, e in points.tolist()}) == 2
    steps = np.arange(256)
    weights = np.tril(np.exp(-0.5 * abs(steps[:, None] - steps))) * (q[0, :, 0] @ k[0, :, 0].T)
    values = (weights @ v[0, :, 0])[points[:, 1], points[:, 3]].astype(np.float32)
    oracle = Oracle(algorithm, inputs, {}, "ieee", 60)
    assert oracle.compare("O", points, values).ok
    assert not oracle.compare("O", points, values * 1.01).ok


def test_a_long_run_in_f32_is_within_the_tolerance():
    algorithm, inputs, _ = prepare(
        "def f(X: f32[N]) -> Y: f32[N] { Y[i] = pad(Y[i - 1], 0) + X[i] }", abs(normal(3000))
    )
    found = inputs["X"].cumsum(dtype=np.float32)
    assert [compare(algorithm, inputs, {"Y": y})[0].ok for y in (found, found * 1.001)] == [True, False]


def test_a_reduction_of_the_state_keeps_its_type():
    text = "def f(G: T[N]) -> Y: T[N] { X[t < 3, i] = G[i] if t == 0 else STEP + G[i]; Y[i] = X[2, i] >> 1 }"
    wide, narrow = np.array([2**40 + 1, 3, 5], np.uint64), np.array([7000, 3, 5], np.int32)
    found = nautilus.parse(text.replace("STEP", "sum(X[t - 1, k] for k < N)")).reference(wide)
    np.testing.assert_array_equal(found, (wide.sum() + wide).sum() + wide >> np.uint64(1))
    found, state = (
        nautilus.parse(text.replace("STEP", "max(X[t - 1, k] for k < N) * 1000003")).reference(narrow),
        narrow,
    )
    for _ in range(2):
        state = state.max(keepdims=True) * np.int32(1000003) + narrow
    np.testing.assert_array_equal(found, state >> 1)


def test_an_index_takes_the_extent_of_its_namesake_in_the_cycle():
    text = "def f(X: f32[L]) -> Y: f32[L] { A[t] = 2 * pad(Y[t - 1], 1); Y[t] = A[t] + X[t] }"
    np.testing.assert_array_equal(nautilus.parse(text).reference(np.zeros(3, np.float32)), [2, 4, 8])
