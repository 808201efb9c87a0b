"""Attention is one kernel, however it is spelt, masked or sized."""

import re

import numpy as np
import pytest
from support import assert_close, check, completed, example, inputs_of, kernels_in, scheduled

import nautilus
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS

SIGNATURE = """def f(Q: T[S, D], K: T[L, D], V: T[L, E], Bias: T[S, L], Doc: i32[L], Length: i32[], Sink: f32[],
  scale: f32 = 0.25) -> O: T[S, E]"""
SIZES = {"S": 200, "L": 304, "D": 32, "E": 48, "T": "bf16"}
SCORE = "Z[i, j] = sum(Q[i, d] * K[j, d] for d)"
SOFTMAX = """Top[i] = max(X[i, j] for j); W[i, j] = exp(X[i, j] - Top[i]); Total[i] = sum(W[i, j] for j)
  O[i, e] = sum(W[i, j] / Total[i] * V[j, e] for j)"""
DOT = "sum(Q[i, d] * K[{0}, d] for d) / 4"


def masked(over):
    return f"""{SCORE}; Top[i] = max(Z[i, j] for {over}); W[i, j] = exp((Z[i, j] - Top[i]) / 4)
      O[i, e] = sum(V[j, e] * W[i, j] / sum(W[i, k] for {over.replace("j", "k")}) for {over})"""


SPELLINGS = {
    "textbook": f"{SCORE}; X[i, j] = Z[i, j] / sqrt(D); {SOFTMAX}",
    "scalar scale": f"{SCORE}; X[i, j] = scale * Z[i, j]; {SOFTMAX}",
    "scale in the exponent": f"""{SCORE}; Top[i] = max(Z[i, j] for j); W[i, j] = exp2(Z[i, j] * scale - scale * Top[i])
      O[i, e] = sum(V[j, e] * W[i, j] for j) / sum(W[i, j] for j)""",
    "reciprocal": f"""{SCORE}; Top[i] = max(Z[i, j] for j); W[i, j] = exp(-Top[i] + Z[i, j])
      Inverse[i] = 1 / sum(W[i, j] for j); P[i, j] = T(Inverse[i] * W[i, j]); O[i, e] = sum(V[j, e] * P[i, j] for j)""",
    "nested": f"""O[i, e] = sum(exp({DOT.format("j")} - max({DOT.format("k")} for k)) * V[j, e] for j)
      / sum(exp({DOT.format("j")} - max({DOT.format("k")} for k)) for j)""".replace("\n", " "),
    "log-sum-exp": f"""{SCORE}; Top[i] = max(Z[i, j] for j); Log[i] = Top[i] + log(sum(exp(Z[i, j] - Top[i]) for j))
      O[i, e] = sum(exp(Z[i, j] - Log[i]) * V[j, e] for j)""",
    "sink": f"""{SCORE}; Top[i] = max(max(Z[i, j] for j), T(Sink[])); W[i, j] = exp(Z[i, j] - Top[i])
      O[i, e] = sum(W[i, j] * V[j, e] for j) / (sum(W[i, j] for j) + exp(Sink[] - Top[i]))""",
    "minimum": f"""{SCORE}; Low[i] = min(Z[i, j] for j); W[i, j] = exp(Low[i] - Z[i, j])
      O[i, e] = sum(W[i, j] * V[j, e] for j) / sum(W[i, j] for j)""",
    "bias and slope": f"{SCORE}; X[i, j] = Z[i, j] / 4 + Bias[i, j] - abs(i - j) / 64; {SOFTMAX}",
    "mask as -inf": f"{SCORE}; X[i, j] = -inf if j > i else Z[i, j] / 4; {SOFTMAX}",
    "mask added": f"{SCORE}; X[i, j] = (Z[i, j] + (0 if j <= i or j < 20 else -inf)) / 4; {SOFTMAX}",
    "mask as if": masked("j if i - 70 < j <= i"),
    "mask as a bound": masked("j < i + 1"),
    "rows without keys": masked("j if j < i - 150"),
    "length": masked("j if j < 100 + Length[]"),
    "documents": masked("j if pad(Doc[i], 0) % 3 == Doc[j] % 3"),
    "bound, divided last": f"""{SCORE}; Top[i] = max(Z[i, j] for j < i + 1); W[i, j] = 2 ** (Z[i, j] - Top[i])
      O[i, e] = sum(W[i, j] * V[j, e] for j < i + 1) / sum(W[i, j] for j < i + 1)""",
    "no softmax": f"{SCORE}; O[i, e] = sum(sigmoid(Z[i, j]) * V[j, e] for j < i + 1)",
}


def program(name):
    return f"{SIGNATURE} {{\n  {SPELLINGS[name].replace('; ', chr(10))}\n}}\n"


def test_a_mask_of_documents_stores_only_its_list_of_tiles(device):
    text = program("documents")
    long = completed(text, None, "wgmma", **SIZES | {"S": 32768, "L": 32768})
    stored = {re.sub(r"\d", "", name) for name in re.findall(r"(\w+): compute_root", long)}
    assert stored == {"O_list", "O_before", "O_min", "O_max"}
    assert long.count("tensorize(wgmma)") == 2
    assert not compile_cuda(check(text + long, None, device, **SIZES), TARGETS["sm_90a"]).wgmma_serialized


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "documents"])
def test_each_spelling_is_one_kernel_on_tensor_cores(name, device):
    text = program(name)
    assert "compute_root" not in completed(text, **SIZES | {"S": 32768, "L": 32768})
    long = completed(text, None, "wgmma", **SIZES | {"S": 32768, "L": 32768})
    assert long.count("tensorize(wgmma)") == 2
    source = check(text + long, None, device, **SIZES)
    assert kernels_in(source) == 1
    assert not compile_cuda(source, TARGETS["sm_90a"]).wgmma_serialized


@pytest.mark.parametrize("name", ["textbook", "mask as -inf", "mask as if", "length"])
@pytest.mark.parametrize(("dtype", "target", "call"), [("f16", "sm_80", "nau::mma<"), ("f32", "sm_90a", "nau::fma(")])
def test_other_instructions(name, dtype, target, call, device):
    text, sizes = program(name), SIZES | {"T": dtype}
    long = completed(text, target=target, **sizes | {"S": 32768, "L": 32768})
    source = check(text + long, None, device, target, **sizes)
    assert call in source
    assert kernels_in(source) == 1


@pytest.mark.parametrize(("keys", "values"), [(64, 64), (72, 40), (192, 128), (256, 256)])
def test_head_sizes(keys, values, device):
    text, sizes = program("mask as -inf"), SIZES | {"D": keys, "E": values}
    source = check(text + completed(text, **sizes | {"S": 32768, "L": 32768}), None, device, **sizes)
    assert kernels_in(source) == 1


@pytest.mark.parametrize("name", ["mask as -inf", "mask as if", "mask as a bound", "mask added", "length"])
def test_masked_tiles_are_skipped(name):
    kernel = nautilus.parse(program(name)).given(**SIZES | {"S": 32768, "L": 32768})
    assert ".count = " in kernel.emit("tile")


@pytest.mark.parametrize("length", [-100, -95, 28, 133])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_nan_past_the_length_has_no_effect(length, dtype, device):
    text, sizes = program("length"), SIZES | {"T": dtype}
    q, k, v, *rest, _, sink = inputs_of(text, **sizes)
    k[100 + length :] = v[100 + length :] = np.nan
    kernel = nautilus.parse(text + completed(text, **sizes | {"S": 32768, "L": 32768}), device=device)
    arrays = q, k, v, *rest, np.array(length, np.int32), sink
    assert np.isfinite(kernel(*arrays).astype(np.float32)).all()
    assert_close(kernel(*arrays), kernel.reference(*arrays))


@pytest.mark.parametrize("name", ["mask as a bound", "documents"])
def test_nan_in_a_key_that_no_row_keeps_has_no_effect(name, device):
    text, sizes = program(name), SIZES | {"S": 256}
    q, k, v, bias, documents, *rest = inputs_of(text, **sizes)
    documents[:], documents[256:] = 0, 1
    k[256:] = v[256:] = np.nan
    schedule = completed(text, None, "wgmma", {"O.chunk": 96, "O_sum.chunk": 96}, **sizes | {"S": 32768, "L": 32768})
    assert np.isfinite(
        nautilus.parse(text + schedule, device=device)(q, k, v, bias, documents, *rest).astype(float)
    ).all()


def test_infinite_and_huge_scores_follow_the_formula(device):
    text = program("bias and slope")
    q, k, v, bias, *rest = inputs_of(text, **SIZES)
    bias[0], bias[1, :256], bias[2], bias[3, 290], bias[4, 7] = -np.inf, -np.inf, -1e30, np.inf, np.nan
    kernel = nautilus.parse(text + completed(text, **SIZES | {"S": 32768, "L": 32768}), device=device)
    found = kernel(q, k, v, bias, *rest)
    assert list(np.isnan(found.astype(float)).all(axis=1)[:6]) == [True, False, False, True, True, False]
    assert_close(found, kernel.reference(q, k, v, bias, *rest))


def test_a_nested_formula_agrees_with_numpy(device):
    q, k, v, *rest = inputs_of(program("nested"), **SIZES | {"T": "f32"})
    weights = np.exp(q.astype(float) @ k.T / 4)
    expected = weights @ v / weights.sum(axis=1, keepdims=True)
    assert_close(nautilus.parse(program("nested"), device=device)(q, k, v, *rest), expected)


@pytest.mark.parametrize("merge", ["cluster", "block"])
@pytest.mark.parametrize("sketch", ["wgmma", "mma"])
def test_few_queries_split_the_keys_and_heads_share_them(sketch, merge, device):
    sizes = {"B": 1, "H": 8, "G": 2, "S": 1, "L": 2100, "D": 64}
    text = completed(example("attention"), "attention", sketch, {"O.parts": 4, "O.merge": merge}, **sizes)
    assert "split(h, 4)" in text
    assert f"bind(jb, to={merge})" in text
    check(example("attention") + text, "attention", device, **sizes)


@pytest.mark.parametrize(("sketch", "queries"), [("wgmma", 3), ("wgmma", 16), ("mma", 4), ("mma", 3), ("fma", 2)])
def test_a_few_queries_of_grouped_heads_are_the_rows_together(sketch, queries, device):
    sizes = {"B": 1, "H": 8, "G": 2, "S": queries, "L": 300, "D": 64, "causal": 1}
    text = completed(example("attention"), "attention", sketch, **sizes)
    assert "split(h, 4)" in text
    assert f"split(i, {queries})" in text
    check(example("attention") + text, "attention", device, **sizes)


@pytest.mark.parametrize("dynamic", [["L"], ["S", "L"]])
@pytest.mark.parametrize("keys", [0, 1, 300])
def test_dynamic_lengths(dynamic, keys, device):
    source = check(program("textbook"), None, device, dynamic=dynamic, **SIZES | {"L": keys})
    assert "roll(O." in source
    assert "compute_root" not in source


def test_keys_on_two_axes(device):
    text = """def f(Q: bf16[S, D], K: bf16[U, L, D], V: bf16[U, L, D]) -> O: bf16[S, D] {
      Z[i, u, v] = sum(Q[i, d] * K[u, v, d] for d) / 4
      Top[i] = max(Z[i, u, v] for u, v)
      O[i, e] = sum(exp(Z[i, u, v] - Top[i]) * V[u, v, e] for u, v) / sum(exp(Z[i, u, v] - Top[i]) for u, v)
    }\n"""
    schedule = completed(text, None, "wgmma", S=32768, U=64, L=256, D=32)
    assert check(text + schedule, None, device, S=70, U=3, L=136, D=32).count("__global__") == 1


@pytest.mark.parametrize("reader", ["A[i, (e + 1) % E]", "sum(A[i, k] * V[k, e] for k < E)"])
def test_a_reader_does_not_pull_attention_apart(reader):
    text = program("minimum").replace("O[i, e] =", "A[i < S, e < E] =").replace("\n}", f"\n  O[i, e] = {reader}\n}}")
    assert "Z: compute_at(A_sum." in completed(text, **SIZES | {"S": 32768, "L": 32768})


def test_a_scale_that_keeps_f16_in_range_stays_with_its_operand(device):
    body = f"{SCORE}\n W[i, j] = exp(Z[i, j])\n O[i, e] = sum(W[i, j] / sum(W[i, k] for k) * V[j, e] for j)"
    text, sizes = f"{SIGNATURE} {{\n{body}\n}}\n", SIZES | {"T": "f16"}
    check(text + completed(text, **sizes | {"S": 32768, "L": 1024}), None, device, **sizes)


def test_the_log_of_the_total_is_a_second_output(device):
    text = program("mask as -inf").replace("-> O: T[S, E]", "-> (O: T[S, E], Log: f32[S])")
    text = text.replace("\n}", "\n  Log[i] = Top[i] + log(Total[i])\n}")
    long = completed(text, **SIZES | {"S": 32768, "L": 32768})
    assert "compute_with" in long
    assert check(text + long, None, device, **SIZES).count("__global__") == 1


@pytest.mark.parametrize(
    "directives",
    [
        """O: split(i, 2, 64) -> io, iw, ii; split(j, 128) -> jo, ji
           reorder(io, jo, iw, ii, d, ji); reverse(io, jo)
           bind(b, h, io, to=block); bind(iw, to=warpgroup)
           tensorize(wgmma); lag(1); roles(loaders=1, turns=true)
        Score: inline()
        Score_sum: tensorize(wgmma)
        Score_sum, Masked, Weight: compute_at(O.jo)
        Top, Total: roll(O.jo)
        Q, O: cache(shared, at=O.io, via=tma)
        K, V: cache(shared, at=O.jo, depth=2, via=tma)
        as_written()""",
        "O: split(j, 64) -> jo, ji\n Top, Total: roll(O.jo)",
        "O: split(j, 96) -> jo, ji\n K: cache(shared, at=O.jo, depth=3)",
        "O: split(i, 192); lag(0); persistent()",
        "Score_sum: compute_root()",
        "Top: compute_root()",
    ],
)
def test_users_overrule_the_rules(directives, device):
    sizes = {"B": 1, "H": 2, "G": 1, "S": 200, "L": 300, "D": 64, "causal": 1}
    check(scheduled(example("attention"), directives, "attention"), "attention", device, **sizes)


def test_a_head_size_that_no_instruction_divides_stays_on_tensor_cores(device):
    text, sizes = f"{SIGNATURE} {{ {SPELLINGS['textbook']} }}", SIZES | {"D": 72}
    assert completed(text, **sizes | {"S": 32768, "L": 4096}).count("tensorize(wgmma)") == 2
    check(scheduled(text, "O, Z: tensorize(wgmma)", "f"), device=device, **sizes)
