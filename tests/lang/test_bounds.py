"""Extents, regions and bounds."""

import itertools
import random

import numpy as np
import pytest
from lang.programs import build, example, f32, i32, marked, refusal, run, stage

from nautilus.errors import ProgramError
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.guards import conditional_reads

SIGNATURE = "def f(X: f32[N], Ids: i32[N], Byte: u8[N], n: i32) -> Y: f32[N]"


def spans(ranges):
    return [f"{print_expr(r.lo)}..{print_expr(r.hi)}" for r in ranges]


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize(
    "body",
    [
        "Y[i] = X[i - 1] if i > 0 else 0",
        "Y[i] = 0 if i == 0 or i == N - 1 else X[i - 1] + X[i + 1]",
        "Y[i] = i + 1 < N and X[i + 1] > 0",
        "Y[i] = X[N - 1 - i] + X[0] + X[i // 2] + X[(i + 5) % N] + X[abs(i - 1) if N > 1 else 0]",
        "Y[i] = X[min(i + 1, N - 1)] + X[clamp(i - 3, 0, N - 1)]",
        "Y[i] = X[i + 1] if i % 2 == 0 and N % 2 == 0 else 0",
        "Y[i] = sum(X[i - k] for k < i + 1)",
        "Y[i] = sum(X[i + k] for k in -2..3 if 0 <= i + k < N)",
        "Y[i] = sum(X[i + k] for k < 2) if i < N - 1 else 0",
        "Y[i] = X[Ids[i]] if 0 <= Ids[i] < N else 0",
        "Y[i] = X[i + n] if 0 <= i + n < N else 0",
        "Y[i] = X[i64(Ids[i]) % N] + edge(X[Ids[i]])",
        "Y[i] = sum(X[k] for k in Ids[i]..n)",
        "S[b] = b * b; Y[i] = S[Byte[i]]",
        "D[i, j] = X[i - j]; E[i, j] = 2 * D[i, j]; Y[i] = sum(E[i, j] for j < i + 1)",
        "A[i] = X[i + 9]; Y[i] = X[i]",
    ],
)
def test_reads_that_are_safe(body, dynamic):
    x, text = f32(*range(10)), f"{SIGNATURE} {{ {body} }}"
    assert run(text, x, i32(*range(-3, 17, 2)), x.astype(np.uint8), n=3, dynamic=dynamic).shape == (10,)


@pytest.mark.parametrize(
    ("body", "place", "words"),
    [
        ("Y[i] = X[i + 1]", "X[i + 1]", "i + 1 runs from 1 to 10, but axis 0 of X has 10 elements"),
        ("Y[i] = X[i - 2] if i > 0 else 0", "X[i - 2]", "runs from -1 to 7"),
        ("Y[i] = X[i] + X[N]", "X[N]", "the subscript is 10"),
        ("Y[i] = X[i + 1] > 0 and i + 1 < N", "X[i + 1]", "runs from 1 to 10"),
        ("A[i] = X[i]; Y[i] = A[i - 1]", "X[i]", "runs from -1 to 8"),
        ("A[i < 4] = X[i]; Y[i] = A[i]", "A[i]", "axis 0 of A has 4 elements"),
        ("Y[i] = sum(X[k] for k < i + 2)", "X[k]", "runs from 0 to 10"),
        ("Y[i] = X[Ids[i]]", "X[Ids[i]]", "comes from data"),
        ("Y[i] = X[i + n]", "X[i + n]", "comes from data"),
        ("Y[i] = X[Ids[i]] if Ids[i] < N else 0", "X[Ids[i]]", "comes from data"),
        ("Y[i] = X[Ids[i]] if Ids[i] >= 0 and Ids[i] + 1 <= N else 0", "X[Ids[i]]", "comes from data"),
        ("A[i] = X[i]; Y[i] = A[Ids[i]]", "A[Ids[i]]", "comes from data"),
        ("Y[i] = sum(X[k] * X[k + 1] for k < Ids[i])", "X[k + 1]", "runs from 1 to 10"),
        ("A[i < 0] = 1; Y[i] = edge(A[i])", "A[i]", "has no edge"),
        ("A[i < 4] = 1; Y[i] = sum(A[k] * X[k] for k)", "k", "axis 0 of A has 4, but axis 0 of X has 10"),
        ("A[i] = i; Y[i] = pad(A[i], 0)", "A[i]", "axis 0 of A has no extent"),
        ("Y[i < 4] = X[i]", "4", "declared as 10"),
    ],
)
def test_reads_that_are_not(body, place, words):
    error = refusal(build, f"{SIGNATURE} {{ {body} }}", N=10)
    assert words in error.message
    assert marked(error) == place


def test_nothing_shrinks_silently():
    text = "def f(X: f32[M]) -> Y: f32[N] {{ {} }}".format
    assert "i runs to 2 in Y, but axis 0 of X has 3" in refusal(build, text("Y[i] = X[i]"), M=3, N=2).message
    assert "i < 2" in refusal(build, text("Y[i] = 1 + sum(X[i] for k < 2)"), M=3, N=2).hint
    for body in ("Y[i < N] = X[i]", "Y[i] = pad(X[i], 0)", "Y[i] = X[i] if i < M else 0", "Y[i] = X[i] + 0 * X[i + 1]"):
        assert run(text(body), f32(1, 2, 3), N=2).tolist() == [1, 2]


def test_a_guarded_axis_gives_an_extent_only_where_no_other_does():
    text = "def f(A: f32[M], B: f32[N]) -> Y: f32[] {{ Y[] = sum({} for k) }}".format
    assert run(text("pad(A[k], 5) * B[k]"), f32(1), f32(1, 1, 1)) == 11
    assert run(text("pad(A[k], 5)"), f32(1), f32(1, 1, 1)) == 1


def test_regions_hold_what_the_outputs_need():
    blur = build(example("stencils"), "blur", H=8, W=9)
    assert spans(stage(blur, "Rows").axes) == ["-1..9", "0..9"]
    blur = build(example("stencils"), "blur", ["H"], W=9)
    assert spans(stage(blur, "Rows").axes) == ["-1..H + 1", "0..9"]
    text = f"{SIGNATURE} {{ A[i] = X[i]; B[i] = X[i]; Y[i] = (A[2 * i] if i < 3 else 0) + pad(B[i + 4], 0) }}"
    a, b, _ = build(text, N=10).stages
    assert (spans(a.axes), a.shape, spans(b.axes), repr(b.shape)) == (["0..5"], None, ["4..10"], "(10,)")


def test_bounds_from_data_are_clipped_and_have_a_hull():
    reduction = build(example("irregular"), "spmv", ["Z"], M=3, N=4).stages[0].reduction
    assert spans(reduction.ranges) == ["max(Start[i], 0)..min(Start[i + 1], Z)"]
    assert spans(reduction.hull) == ["0..Z"]
    assert spans(build(example("rows"), "cumsum", M=2, N=7, T="f32").stages[0].reduction.hull) == ["0..7"]


def test_a_box_with_points_that_no_output_needs_is_made_safe():
    text = "def f(X: f32[N]) -> Y: f32[N] { D[i, j] = X[i - j]; Y[i] = sum(D[i, j] for j < i + 1) }"
    assert print_expr(build(text, N=4).stages[0].body) == "pad(X[i - j], 0.0)"
    assert run(text, f32(1, 2, 3)).tolist() == [1, 3, 6]


def test_a_dynamic_size_must_be_safe_for_all_its_values():
    text = "def f(X: f32[N]) -> Y: f32[] { Y[] = X[3] }"
    assert build(text, N=4).stages
    assert "every value of the dynamic N" in refusal(build, text, dynamic=["N"]).hint


def test_a_dynamic_extent_is_index_arithmetic():
    text = "def f(X: f32[N]) -> Y: f32[2 ** N] { Y[i] = 0 }"
    assert spans(build(text, N=3).stages[0].axes) == ["0..8"]
    assert "N cannot be dynamic" in refusal(build, text, dynamic=["N"]).message


def test_reshapes_with_dynamic_sizes():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    text = """def f(X: f32[M, N]) -> Y: f32[M, N] {
      Flat[k < M * N] = X[k // N, k % N]
      Y[i, j] = Flat[i * N + j] }"""
    assert run(text, x, dynamic=["M", "N"]).tolist() == x.tolist()
    assert spans(build(text, dynamic=["M", "N"]).stages[0].axes) == ["0..M * N"]


def test_the_edge_of_a_tensor_that_may_be_empty():
    text = "def f(X: f32[M]) -> Y: f32[3] { Y[i] = edge(X[i]) }"
    assert print_expr(build(text, dynamic=["M"]).stages[0].body) == "edge(X[i]) if 0 < M else 0.0"


def _subscript(rng, names):
    a, b, c = rng.choice(names), rng.choice(names), rng.randint(1, 3)
    forms = [a, f"{a} + {c}", f"{a} - {c}", f"{a} - {b}", f"{a} + {b}", f"{a} // {c}", f"({a} + {b}) % {c}"]
    return rng.choice(
        [*forms, a, a, f"N - 1 - {a}", f"min({a}, {c})", f"max({a} - {c}, 0)", f"{a} * {b}", f"{c} * {a}"]
    )


def _value(rng, names, reads):
    def read():
        tensor, rank = rng.choice(reads)
        element = f"{tensor}[{', '.join(_subscript(rng, names) for _ in range(rank))}]"
        return rng.choice([element, element, f"pad({element}, 0)", f"edge({element})"]) if rank == 1 else element

    test = f"{_subscript(rng, names)} {rng.choice(['<', '>=', '==', '!='])} {rng.choice([*names, 'N', '0', '2'])}"
    return rng.choice([read(), f"({read()} if {test} else 1)", f"({read()} if {test} else {read()})"])


def _points(ranges, values):
    return itertools.product(*(range(int(evaluate(r.lo, values)), int(evaluate(r.hi, values))) for r in ranges))


@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_the_regions_of_random_programs_are_safe(dynamic):
    rng, accepted = random.Random(0), 0
    for _ in range(120):
        span = rng.choice(["0..2", "0..i", "i..N", "-1..1"])
        text = f"""def f(X: f32[N]) -> Y: f32[N] {{
          A[p < N] = {_value(rng, ["p"], [("X", 1)])}
          B[p, q] = {_value(rng, ["p", "q"], [("X", 1), ("A", 1)])}
          Y[i] = sum({_value(rng, ["i", "k"], [("B", 2)])} for k in {span}) }}"""
        try:
            algorithm = build(text, dynamic=dynamic, N=4)
        except ProgramError:
            continue
        accepted += 1
        for n in (0, 1, 4) if dynamic else (4,):
            _assert_safe(algorithm, n, text)
    assert accepted > 20


def _assert_safe(algorithm, n, text):
    """Visits every point of every region."""
    regions = {s.name: set(_points(s.axes, {"N": n})) for s in algorithm.stages} | {"X": {(i,) for i in range(n)}}
    for each in algorithm.stages:
        loops = each.axes + (each.reduction.hull if each.reduction else ())
        grid = np.array(list(_points(loops, {"N": n})), int).reshape(-1, len(loops))
        values = {"N": n} | {loop.name: column for loop, column in zip(loops, grid.T, strict=True)}
        for access in conditional_reads(each.body, each.reduction):
            keep = np.ones(len(grid), bool)
            for condition in access.conditions:
                keep &= evaluate(condition, values)
            subscripts = [np.broadcast_to(evaluate(s, values), len(grid))[keep] for s in access.read.args]
            if access.guard:
                at = subscripts[0]
                subscripts = [
                    at[(at >= 0) & (at < n)] if access.guard == "pad" else np.maximum(np.minimum(at, n - 1), 0)
                ]
            assert set(zip(*subscripts, strict=True)) <= regions[access.read.tensor], text
