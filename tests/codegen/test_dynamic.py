"""One binary for all values of a dynamic size, which loses little to the code for one value."""

import re

import numpy as np
import pytest
from support import MATMUL, assert_close, check, example, inputs_of, scheduled

import nautilus

CASES = {
    "matmul": (
        MATMUL,
        {"T": "bf16"},
        [dict(zip("MNK", x, strict=True)) for x in ((70, 72, 136), (99, 72, 51), (65, 0, 8))],
    ),
    "softmax": (example("rows"), {"T": "bf16"}, [{"M": 3, "N": 4104}, {"M": 2, "N": 1001}, {"M": 16, "N": 8}]),
    "column_sum": (example("rows"), {"T": "f32", "N": 8}, [{"M": 70001}, {"M": 5}, {"M": 0}]),
    "attention": (
        example("attention"),
        {"B": 1, "H": 4, "G": 1, "S": 1, "D": 64},
        [{"L": 4500}, {"L": 1}, {"L": 130}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_source_serves_aligned_odd_and_empty_sizes_of_a_class(name, device):
    text, fixed, calls = CASES[name]
    kernel, sources = nautilus.parse(text, name, device=device, target="sm_90a", dynamic=list(calls[0])), set()
    for sizes in calls:
        arrays = inputs_of(text, name, **fixed, **sizes)
        assert_close(kernel(*arrays), kernel.reference(*arrays))
        sources.add(kernel.source(*arrays))
    assert len(sources) == 1


def test_rows_of_whole_vectors_need_no_copy_and_both_schedules_can_be_pasted():
    options = {"device": "cpu", "target": "sm_90a", "dynamic": ["M", "N", "K"]}
    kernel = nautilus.parse(MATMUL, **options).given(T="bf16", M=4096)
    fast, general = kernel.schedule().split("\n\n")
    assert "when(aligned=16)" in fast
    assert "via=tma" in fast
    assert ["repack" in fast, "repack" in general] == [False, True]
    assert nautilus.parse(MATMUL + kernel.schedule(), **options).given(T="bf16", M=4096).source() == kernel.source()


def test_a_dynamic_number_of_rows_needs_one_version():
    kernel = nautilus.parse(MATMUL, device="cpu", dynamic=["M"]).given(T="bf16", M=4096, N=256, K=256)
    assert kernel.source().count("__global__") == 1


def test_blocks_share_a_long_reduction_of_a_dynamic_length():
    kernel = nautilus.parse(example("attention"), "attention", device="cpu", dynamic=["L"])
    assert "merge" in kernel.given(**CASES["attention"][1]).source()


def test_a_vector_of_any_length_moves_in_wide_accesses(device):
    kernel = nautilus.parse("def f(X: f32[N]) -> Y: f32[N] { Y[i] = X[i] * 2 }", device=device, dynamic=["N"])
    x = np.arange(20001, dtype=np.float32)
    assert (kernel(x) == 2 * x).all()
    assert "load_vector<4>" in kernel.source(x)


def test_tuning_serves_the_version_of_its_sizes():
    kernel = nautilus.parse(example("rows"), "transpose", device="cpu", dynamic=["M", "N"])
    x = np.ones((64, 128), np.float32)
    lines = [line.partition("#")[0].strip() for line in kernel.tune(x, trials=3).schedule.splitlines()[1:]]
    near, aligned, general = kernel.schedule(x).split("\n\n")
    for block in (near, aligned):
        assert [line.strip() for line in block.splitlines()[1:] if "when(" not in line] == lines
    assert ["aligned" in block for block in (near, aligned, general)] == [True, True, False]
    assert kernel(x[:5, :7].copy()).shape == (7, 5)


def test_dynamic_sizes_take_the_choices_that_were_tuned_at_fixed_ones(monkeypatch, tmp_path):
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path))
    sizes, text = {"T": "bf16", "N": 8, "H": 56, "W": 56, "C": 64, "K": 64, "R": 3, "S": 3}, example("conv")
    arrays = inputs_of(text, "conv_nhwc", **sizes)

    def splits(**options):
        schedule = nautilus.parse(text, "conv_nhwc", device="cpu", **options).schedule(*arrays)
        return {tuple(re.findall(r"split\([xy], \d+", block)) for block in schedule.split("\n\n")}

    blind = splits(dynamic=["H", "W"])
    nautilus.parse(text, "conv_nhwc", device="cpu").tune(*arrays, trials=1)
    assert splits(dynamic=["H", "W"]) == splits() != blind


def test_two_outputs_of_a_dynamic_length_share_a_kernel(device):
    text = "def f(X: f32[N]) -> (A: f32[N], B: f32[N]) { A[i] = X[i] * 2; B[i] = X[i] + pad(X[i + 1], 0) }"
    kernel = nautilus.parse(text, device=device, dynamic=["N"])
    assert "compute_with" in kernel.schedule()
    for size in (0, 1, 4096, 5003):
        assert_close(kernel(x := np.arange(size, dtype=np.float32)), kernel.reference(x))


@pytest.mark.filterwarnings("error")
def test_stages_that_cannot_share_a_kernel_still_get_tiles(device):
    text = """def f(A: f32[I, K], B: f32[K, J]) -> (Y: f32[I, J], E: f32[I, J]) {
      S[i, j] = sum(pad(A[i, k], 0) * pad(B[k, j], 0) for k < K)
      Y[i, j] = sum(S[i, j + r] for r in -1..2)
      E[i, j] = S[i, j] + 2
    }"""
    kernel, arrays = nautilus.parse(text, device=device, dynamic=["I", "K"]), inputs_of(text, I=100, J=16, K=8)
    assert "S: compute_root()" in kernel.schedule(*arrays)
    assert "threads(" in kernel.schedule(*arrays)
    assert_close(kernel(*arrays), kernel.reference(*arrays))


BESIDE = "def f(X: f32[M, N], B: f32[M]) -> (Y: f32[M, N], G: f32[M]) { Y[i, j] = X[i, j] + B[i]; G[i] = 2 * B[i] + 7 }"
INSIDE = BESIDE.replace(
    "Y[i, j] = X[i, j] + B[i]; G[i] = 2 * B[i] + 7", "G[i] = 2 * B[i] + 7; Y[i, j] = X[i, j] + G[i]"
)
SUMS = """def f(A: f32[M, K], B: f32[K, N]) -> (C: f32[M, N], Q: f32[K]) {
  C[i, j] = sum(A[i, k] * B[k, j] for k)
  Q[k] = sum(A[i, k] for i)
}"""
TILED = "C: tile(i, j, 16, 32) -> io, jo, ii, ji; split(k, 16) -> ko, ki; bind(io, jo, to=block)\n"


@pytest.mark.parametrize("columns", [0, 3])
@pytest.mark.parametrize(
    "text",
    [
        BESIDE,
        scheduled(INSIDE, "Y: split(j, 8) -> jo, ji; bind(i, jo, to=block)\nG: compute_at(Y.jo)", "f"),
        scheduled(
            BESIDE, "Y: split(j, 8) -> jo, ji; bind(jo, to=launch); bind(i, to=block)\nG: compute_with(Y.i)", "f"
        ),
        scheduled(SUMS, TILED + "Q: compute_with(C.ko, merge=atomic)", "f"),
        scheduled(SUMS, TILED + "Q: compute_with(C.ko, merge=parts)", "f"),
    ],
)
def test_a_fused_output_is_computed_though_its_kernel_is_empty(text, columns, device):
    check(text, device=device, dynamic=("N",), M=30, N=columns, **({"K": 4} if "K]" in text else {}))
