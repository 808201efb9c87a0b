"""The ways to run a recurrence: that each gives the steps' result, when it is chosen, and when it is refused."""

import random
import re

import ml_dtypes
import numpy as np
import pytest
from fuzz.ways import draw_stencil
from support import assert_close, check, example, inputs_of, kernels_in, problem_of, scheduled

import nautilus
from nautilus.codegen.lower import lower_versions
from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.expr import TRUE
from nautilus.schedule.completion import complete
from nautilus.schedule.directives import WAYS
from nautilus.schedule.holes import Chooser

TEXT = example("recurrences") + example("applied_recurrences") + example("polybench/stencils")
HEADS = {"B": 8, "L": 4096, "H": 32, "D": 128, "E": 128}


def first_guess(text, kernel, sketch="plain", **given):
    problem, partial = problem_of(text, kernel, **given)
    return problem, complete(problem, partial, sketch, Chooser())[0]


def ways(text, kernel, sketch="plain", **given):
    return {directive.name for directive in first_guess(text, kernel, sketch, **given)[1].directives}


def workspace_bytes(text, kernel, sketch="plain", **given):
    """With those of the fallback."""
    module = lower_versions([(*first_guess(text, kernel, sketch, **given), TRUE)])
    return sum(evaluate(space.bytes, {}) for space in module.workspaces)


def runnable(text, directives, kernel, device, **given):
    return nautilus.parse(scheduled(text, directives, kernel), kernel, device=device, target="sm_90a").given(**given)


@pytest.mark.parametrize(
    ("kernel", "given", "way"),
    [
        ("gated_scan", {"B": 8, "L": 8192, "D": 2048}, "carry"),
        ("gated_scan", {"B": 1, "L": 1 << 20, "D": 16}, "parallel_scan"),
        ("time_warp", {"B": 8192, "M": 512, "N": 512}, "skew"),
        ("heat", {"H": 4096, "W": 4096, "steps": 200}, "slide"),
        ("shortest_paths", {"N": 4096}, "step"),
    ],
)
def test_the_way_suits_the_sizes(kernel, given, way):
    assert way in ways(TEXT, kernel, **given)


@pytest.mark.parametrize(
    ("kernel", "given", "expected"),
    [
        ("smith_waterman", {"B": 16384, "M": 256, "N": 256}, {"running", "skew", "carry"}),
        ("advantages", {"B": 32, "L": 1 << 20}, {"parallel_scan", "carry"}),
        ("wave", {"H": 4096, "W": 4096, "steps": 100}, {"slide", "step"}),
        ("iir_blur", {"H": 4096, "W": 4096}, {"carry"}),
    ],
)
def test_the_applied_examples_keep_the_ways_that_were_timed(kernel, given, expected):
    assert set(ways(example("applied_recurrences"), kernel, **given)) & set(WAYS) == expected


HEAD = "def f(Q: bf16[L, D], K: bf16[L, D], V: bf16[L, D], G: f32[L], First: f32[D, D])"
READER = "O[t, e] = sum(Q[t, d] * S[t, d, e] for d)"
STATES = {
    "order of terms": "S[t, d, e] = V[t, e] * K[t, d] + pad(S[t - 1, d, e], 0) * exp(-abs(G[t]))",
    "a factor": "S[t, d, e] = sigmoid(G[t]) * pad(S[t - 1, d, e], 0) + K[t, d] * V[t, e]",
    "no decay": "S[t, d, e] = pad(S[t - 1, d, e], 0) + K[t, d] * V[t, e]",
    "backwards": "S[t, d, e] = sigmoid(G[t]) * pad(S[t + 1, d, e], 0) + K[t, d] * V[t, e]",
    "by columns": "S[t, d, e] = sigmoid(V[t, e]) * pad(S[t - 1, d, e], 0) + K[t, d] * V[t, e]",
    "a reset": "S[t, d, e] = K[t, d] * V[t, e] if G[t] > 1 else pad(S[t - 1, d, e], 0) + K[t, d] * V[t, e]",
    "padding": "S[t, d, e] = 0.9 * pad(S[t - 1, d, e], 0) + K[t, d] * V[t, e] if G[t] > -1 else pad(S[t - 1, d, e], 0)",
    "named stages": """New[t, d, e] = K[t, d] * V[t, e]; Keep[t] = sigmoid(G[t])
        Old[t, d < D, e < D] = Keep[t] * S[t - 1, d, e] if t > 0 else 0; S[t, d, e] = New[t, d, e] + Old[t, d, e]""",
}
SPELLINGS = {name: f"-> O: bf16[L, D] {{ {state}; {READER} }}" for name, state in STATES.items()}
SPELLINGS["before the step"] = SPELLINGS["a factor"].replace("Q[t, d] * S[t, d, e]", "Q[t, d] * pad(S[t - 1, d, e], 0)")
SPELLINGS["a bonus"] = f"""-> O: bf16[L, D] {{ {STATES["a factor"]}
    O[t, e] = sum(Q[t, d] * (pad(S[t - 1, d, e], 0) + First[0, d] * K[t, d] * V[t, e]) for d) }}"""
SPELLINGS["both ways"] = f"""-> O: bf16[L, D] {{ {STATES["a factor"]}; {STATES["backwards"].replace("S[", "R[")}
    O[t, e] = sum(Q[t, d] * (S[t, d, e] + R[t, d, e]) for d) }}"""
SPELLINGS["first and last"] = """-> (O: bf16[L, D], Last: f32[D, D]) {
    S[t < L + 1, d, e] = First[d, e] if t == 0 else sigmoid(G[t - 1]) * S[t - 1, d, e] + K[t - 1, d] * V[t - 1, e]
    O[t, e] = sum(Q[t, d] * S[t + 1, d, e] for d); Last[d, e] = S[L, d, e] }"""


def assert_near(got, want, share):
    """Against the size of each row, since tensor cores round the operands of its sums."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert (np.abs(got - want) <= share * np.abs(want).max(-1, keepdims=True)).all()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_chunks_do_not_depend_on_spelling(spelling, device):
    text = f"{HEAD} {SPELLINGS[spelling]}"
    assert "chunk" in ways(text, "f", "wgmma", L=4096, D=64)
    run, arrays = runnable(text, "O: chunk(32)", "f", device, L=75, D=16), inputs_of(text, "f", L=75, D=16)
    got, want = (x if isinstance(x, tuple) else (x,) for x in (run(*arrays), run.reference(*arrays)))
    assert_near(got[0], want[0], 2**-6)
    assert_close(got[1:], want[1:])


@pytest.mark.parametrize("spelling", ["backwards", "first and last"])
def test_one_chunk_may_hold_all_the_steps(spelling, device):
    text = f"{HEAD} {SPELLINGS[spelling]}"
    run, arrays = runnable(text, "O: chunk(32)", "f", device, L=20, D=16), inputs_of(text, "f", L=20, D=16)
    for got, want in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (run(*arrays), run.reference(*arrays))), strict=True
    ):
        assert_near(got, want, 2**-6)


def by_steps(queries, keys, values, decays):
    state, rows = np.zeros((keys.shape[1], values.shape[1])), []
    for query, key, value, decay in zip(*(x.astype(np.float64) for x in (queries, keys, values, decays)), strict=True):
        state = np.reshape(decay, (-1, 1)) * state + np.outer(key, value)
        rows.append(query @ state)
    return np.array(rows)


DECAYS = {
    "0": [0.0],
    "1": [1.0],
    "strong": [1e-30],
    "mixed": [0.0, 1.0, 1.0, 1e-20, 0.5, 0.999],
    "negative": [-0.9, 0.9],
}
LINEAR = """def f(Q: bf16[L, D], K: bf16[L, D], V: bf16[L, D], A: f32[L{}]) -> O: bf16[L, D] {{
  S[t, d, e] = A[t{}] * pad(S[t - 1, d, e], 0) + K[t, d] * V[t, e]; O[t, e] = sum(Q[t, d] * S[t, d, e] for d) }}"""


@pytest.mark.parametrize("is_by_channel", [False, True])
def test_chunks_are_right_at_extreme_decays(is_by_channel, device):
    text, rng = LINEAR.format(*((", D", ", d") if is_by_channel else ("", ""))), np.random.default_rng(0)
    run = runnable(text, "O: chunk(64)", "f", device, L=200, D=16)
    operands = rng.standard_normal((3, 200, 16)).astype(ml_dtypes.bfloat16)
    for choices in DECAYS.values():
        decays = rng.choice(choices, (200, 16) if is_by_channel else 200).astype(np.float32)
        assert_near(run(*operands, decays), by_steps(*operands, decays), 2**-6)


def test_chunks_stay_accurate_over_many_steps(device):
    steps, rng = 65536 if device == "gpu" else 4096, np.random.default_rng(0)
    run = runnable(LINEAR.format("", ""), "O: chunk(64)", "f", device, L=steps, D=16)
    operands, decays = rng.standard_normal((3, steps, 16)).astype(ml_dtypes.bfloat16), np.ones(steps, np.float32)
    assert_near(run(*operands, decays), by_steps(*operands, decays), 2**-6)


def test_a_scan_is_right_at_extreme_factors(device):
    text = "def f(A: f32[L], X: f32[L]) -> S: f32[L] { S[t] = A[t] * pad(S[t - 1], 0) + X[t] }"
    run, rng = runnable(text, "S: parallel_scan(256)", "f", device, L=65536), np.random.default_rng(0)
    terms = rng.standard_normal(65536).astype(np.float32)
    growing = np.full(65536, 1e30, np.float32), np.where(np.arange(65536) < 65535, 0, terms)  # only products overflow
    for factors, own in (*((rng.choice(x, 65536).astype(np.float32), terms) for x in DECAYS.values()), growing):
        state, want = 0.0, []
        for factor, term in zip(factors.tolist(), own.tolist(), strict=True):
            want.append(state := factor * state + term)
        assert_near(run(factors, own), want, 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_a_window_slides_through_any_stencil(seed, device):
    text, given = draw_stencil(random.Random(seed))
    assert kernels_in(check(text, "f", device, **given))


@pytest.mark.parametrize("barrier", ["grid", "cluster"])
def test_short_steps_are_one_kernel(barrier, device):
    text = scheduled(
        TEXT, f"Via: step(1, barrier={barrier})\nVia: split(i, 4) -> io, ii; bind(io, to=block)", "shortest_paths"
    )
    run = nautilus.parse(text, "shortest_paths", device=device, target="sm_90a")
    edges = np.random.default_rng(0).random((21, 21), np.float32)
    assert_close(run(edges), run.reference(edges))
    assert f"nau::{barrier}_sync(" in run.source(edges)
    assert not lower_versions([(*first_guess(text, "shortest_paths", N=21), TRUE)]).loops
    assert run.explain(edges).seconds > 0


@pytest.mark.parametrize(
    ("kernel", "given", "others"),
    [
        ("gated_scan", {"B": 2, "L": 37, "D": 8}, "dG, dX"),
        ("selective_scan", {"B": 1, "L": 21, "D": 4, "N": 4}, "State, dA, dOut"),
    ],
)
def test_a_gradient_in_segments(kernel, given, others, device):
    text = nautilus.parse(TEXT, kernel, device="cpu").given(**given).gradient().text
    text = scheduled(text, f"dState: checkpoint(8, {others})", f"{kernel}_backward")
    run, arrays = nautilus.parse(text, device=device, target="sm_90a"), [x / x.dtype.type(2) for x in inputs_of(text)]
    assert_close(run(*arrays), run.reference(*arrays), 2)


def backward(kernel, given, *inputs):
    return nautilus.parse(TEXT, kernel, device="cpu").given(**given).gradient(*inputs).text


def test_gradients_keep_few_states():
    given, state = {"B": 8, "L": 4096, "D": 2048, "N": 16}, 8 * 2048 * 16 * 4
    assert workspace_bytes(backward("selective_scan", given), None) < 4096 * state / 4
    state = 8 * 32 * 128 * 128 * 4
    assert workspace_bytes(backward("decayed_attention", HEADS, "Q", "K", "V"), None, "wgmma") < 2 * state
    assert workspace_bytes(backward("decayed_attention", HEADS, "G"), None, "wgmma") < 4096 * state / 16


@pytest.mark.parametrize(
    ("kernel", "given", "most"),
    [
        ("heat", {"H": 1024, "W": 1024, "steps": 200}, 2 * 4 << 20),
        ("seidel_2d", {"T": "f32", "N": 1024, "steps": 256}, 12 * 4 << 20),
        ("time_warp", {"B": 1, "M": 8192, "N": 8192}, 1 << 20),
    ],
)
def test_storage_is_folded(kernel, given, most):
    assert workspace_bytes(TEXT, kernel, **given) <= most


@pytest.mark.parametrize(
    ("kernel", "directives", "message"),
    [
        ("gated_scan", "State: reverse(t)", "cannot be reversed: State[b, t, d] reads State[b, t - 1, d]"),
        ("gated_scan", "H: carry(State); split(t, 4) -> o, i; reorder(i, o)", "H.i cannot stand outside o"),
        ("gated_scan", "H: chunk(16)", "H cannot take chunk"),
        ("gated_scan", "State: slide(d, 32)", "give it step(n) first"),
        ("heat", "U: carry(); bind(x, to=block)", "be shared among blocks"),
        ("heat", "U: parallel_scan(4)", "U cannot take parallel_scan"),
        ("heat", "U: step(4); slide(y, 8, 64)", "a tile loses 8 elements along y"),
        (
            "heat",
            "U: step(1, barrier=grid); split(y, 8) -> o, i; split(o, 2) -> a, b; bind(b, to=cluster)",
            "no cluster",
        ),
        ("time_warp", "Best: skew(i, i, 4)", "Best cannot take skew"),
        ("tridiagonal", "Ratio: parallel_scan(4)", "not affine"),
    ],
)
def test_a_way_that_breaks_the_order_is_refused(kernel, directives, message):
    given = dict.fromkeys(re.findall(r"\b[A-Z]\b(?=[],])|steps", TEXT.partition(f"def {kernel}(")[2].split("{")[0]), 40)
    with pytest.raises(ScheduleError) as caught:
        runnable(TEXT, directives, kernel, "cpu", **given).source()
    assert message in str(caught.value)
    assert caught.value.span is not None


SMOOTH = "S[t] = 0.5 * pad(S[t - 1], 0) + X[t]"
TABLE = "Best[i, j] = X[i] * X[j] + min(pad(Best[i - 1, j], 0), pad(Best[i, j - 1], 0))"
SHIFTED = "D[i, j] = pad(Best[i, j], 1) + 1; Y[i, j] = D[i - 1, j - 1] + D[i, j]"


@pytest.mark.parametrize(
    ("definition", "directives"),
    [
        (f"Y: f32[5] {{ {SMOOTH}; Y[c] = edge(S[4 * c]) + edge(S[4 * c + 3]) }}", "S: carry()"),
        (f"Y: f32[L + 9, 4] {{ {TABLE}; Y[i, j] = pad(Best[i, j], 1) + 1 }}", "Best: skew(i, j, 4, Y)"),
        (f"Y: f32[L, L] {{ {TABLE}; {SHIFTED} }}", "Best: skew(i, j, 4, Y)"),
    ],
)
def test_reads_beyond_the_ends_of_a_recurrence(definition, directives, device):
    check(scheduled(f"def f(X: f32[L]) -> {definition}", directives, "f"), device=device, L=14)


def test_checkpoints_refuse_a_stage_that_is_read_before_the_first_step():
    text = f"def f(X: f32[L]) -> Y: f32[L] {{ {SMOOTH}; D[t] = pad(S[t], 3) + 1; Y[t] = D[t - 1] * D[t] }}"
    with pytest.raises(ScheduleError, match="D is read before step 0"):
        first_guess(scheduled(text, "S: checkpoint(4, Y)", "f"), "f", L=14)


def test_a_tiny_state_does_not_underflow_in_f16(device):
    text = """def f(Q: f16[L, D], K: f16[L, D], V: f16[L, D]) -> O: f16[L, D] {
      S[t, d, e] = 0.9 * pad(S[t - 1, d, e], 0) + f32(1e-9) * K[t, d] * V[t, e]
      O[t, e] = sum(Q[t, d] * S[t, d, e] for d) * 1e9 }"""
    run, arrays = runnable(text, "O: chunk(32)", "f", device, L=75, D=16), inputs_of(text, "f", L=75, D=16)
    assert_near(run(*arrays), run.reference(*arrays), 2**-9)


@pytest.mark.parametrize("steps", [20, 32])
def test_a_scan_may_be_one_stretch(steps, device):
    text = "def f(X: f32[L]) -> Y: f32[L] { Y[t] = 0.5 * pad(Y[t - 1], 0) + X[t] }"
    found = runnable(text, "Y: parallel_scan(32)", "f", device, L=steps)(np.ones(steps, np.float32))
    np.testing.assert_allclose(found, 2 - 0.5 ** np.arange(steps), rtol=1e-6)


def test_a_scan_that_cancels_takes_single_steps(device):
    text = "def f(X: f32[L]) -> Y: f32[L] { Y[t] = 2 * pad(Y[t - 1], 1) - X[t] }"
    found = runnable(text, "Y: parallel_scan(32)", "f", device, L=128)(np.ones(128, np.float32))
    np.testing.assert_array_equal(found, 1)


STATE = "S[b, t < 40, d] = tanh(pad(S[b, t - 1, d], 0) + X[b, d] + t / 64)"
READERS = {
    "latch": "Y[b, d] = pad(S[b, Length[b] % 50 - 1, d], 7)",
    "running": "Y[b, d] = mean(S[b, t, d] for t) + sum(1 for t if S[b, t, d] > 0.5)",
}


@pytest.mark.parametrize("way", READERS)
def test_a_reader_takes_what_it_needs_as_the_steps_go_by(way, device):
    text = f"def f(X: f32[B, D], Length: i32[B]) -> Y: f32[B, D] {{ {STATE}; {READERS[way]} }}"
    assert way in ways(text, "f", B=1024, D=1024)
    assert workspace_bytes(text, "f", B=1024, D=1024) <= 3 * 4 << 20
    assert f"{way}(" in check(text, "f", device, B=9, D=5)


def test_a_dynamic_length_changes_no_way(device):
    given = {"B": 8, "L": 8192, "D": 2048, "dynamic": ("B", "L")}
    assert workspace_bytes(TEXT, "gated_scan", **given) == 0
    text = f"{HEAD} {SPELLINGS['named stages']} schedule f {{ O: chunk(32) }}"
    run = nautilus.parse(text, device=device, target="sm_90a", dynamic=("L",))
    arrays = inputs_of(text, "f", L=40, D=16)[:4]
    first = np.zeros((16, 16), np.float32)
    assert_near(run(*(x[:1] for x in arrays), first), run.reference(*(x[:1] for x in arrays), first), 2**-6)


@pytest.mark.parametrize("given", [{"L": 0, "I": 5}, {"L": 7, "I": 0}, {"L": 1, "I": 7}, {"L": 20, "I": 7}])
def test_the_least_sizes_on_a_card_without_clusters(given, device):
    text = """def f(X: f32[L, I]) -> Y: f32[I] {
      A[t, i] = pad(B[t - 3, i], 0) + pad(A[t, i - 1], 0) / 2 + X[t, i]
      B[t, i] = (A[t, i] + pad(B[t - 1, i + 1], 1)) / 4
      Y[i] = pad(A[L - 1, i], 0) }"""
    check(text, "f", device, "sm_80", **given)
    check(scheduled(text, "A: step(1, barrier=grid)", "f"), "f", device, "sm_80", **given)


def test_a_short_vector_is_scanned(device):
    text = """def f(U: f32[L], A: f32[2, 2], C: f32[2]) -> Y: f32[L] {
      X[t, i] = sum(A[i, k] * pad(X[t - 1, k], 1) for k) / 4 + C[i] * U[t]; Y[t] = sum(C[i] * X[t, i] for i) }"""
    assert "parallel_scan" in ways(text, "f", L=1 << 20)
    check(scheduled(text, "X: parallel_scan(16)", "f"), "f", device, L=70)


def test_zero_decays_cost_wide_results_no_digits(device):
    text = LINEAR.format("", "").replace("bf16", "f32") + " schedule f { O: chunk(64) }"
    run = nautilus.parse(text, device=device, target="sm_90a", math="split")
    operands = np.random.default_rng(0).standard_normal((3, 130, 16)).astype(np.float32)
    decays = np.where(np.arange(130) % 64 < 50, 0, 0.999).astype(np.float32)
    assert_near(run(*operands, decays), by_steps(*operands, decays), 2e-5)


WAVE = """def f(Speed: f32[H, W], Start: f32[H, W], T: const) -> Seen: f32[T, W] {
  P[t < T, y, x] = Start[y, x] if t == 0 else
    P[t - 1, y, x] - pad(P[t - 2, y, x], 0) / 2 + sigmoid(Speed[y, x]) * (pad(P[t - 1, y - 1, x], 0) - P[t - 1, y, x])
  Seen[t, x] = P[t, 2, x] }"""


def test_the_gradient_of_time_steps_keeps_few_of_them(device):
    text = nautilus.parse(WAVE, device="cpu").given(H=2048, W=2048, T=1024).gradient().text
    assert workspace_bytes(text, None) < 1024 * 2048 * 2048 * 4 / 4
    text = nautilus.parse(WAVE, device="cpu").given(H=4, W=5, T=21).gradient().text
    check(scheduled(text, "dP: checkpoint(8, P, dSpeed)\nP: checkpoint(8)", "f_backward"), None, device)


INTERVALS = """def f(X: i64[4, L, L]) -> S: i64[4, L, L] {
  S[b < 4, t < L, u < L] = X[b, t, u] + (max(S[b, t, k] + pad(S[b, k + 1, u], 0) for k in t..u) if u > t else 0)
}"""


@pytest.mark.parametrize("last", ["", "as_written()"])
@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_schedule_that_names_the_stages_of_a_step_serves_sizes_that_have_no_steps(length, last):
    lines = "S: step(1)\nS_steps: split(u, 32) -> uo, ui; bind(b, uo, to=block); threads(32)\n"
    lines += f"S_max: compute_at(S_steps.uo); split(k, 8) -> ko, ki\n{last}"
    kernel = nautilus.parse(scheduled(INTERVALS, lines, "f"), device="cpu", target="sm_90a", dynamic=("L",))
    (x,) = inputs_of(INTERVALS, L=length)
    np.testing.assert_array_equal(kernel(x), kernel.reference(x))


def test_a_triangular_solve_of_one_element_has_a_gradient(device):
    text = "def f(X: f32[L], W: f32[L, L]) -> S: f32[L] { S[t < L] = X[t] - sum(W[t, k] * S[k] for k < t) / (4 * L) }"
    backward = nautilus.parse(text, device=device, dynamic=("L",)).gradient()
    three = np.full(1, 3, np.float32)
    d_x, d_w = backward(three, three.reshape(1, 1), three)
    assert (d_x.tolist(), d_w.tolist()) == ([3], [[0]])
