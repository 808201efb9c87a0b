"""Convolutions, stencils, sparse rows and awkward products: what completion makes of them, and their directives."""

import re

import numpy as np
import pytest
from support import MATMUL, assert_close, check, completed, example, inputs_of, scheduled

import nautilus
from nautilus.errors import ScheduleError

CONV, IRREGULAR, LINEAR, STENCILS = map(example, ("conv", "irregular", "linear", "stencils"))
IMAGE = {"T": "bf16", "N": 128, "H": 28, "W": 28, "C": 128, "K": 128, "R": 3, "S": 3}
TILED = "C: tile(i, j, 64, 64) -> io, jo, ii, ji; split(k, 32) -> ko, ki; reorder(ko, ii, ji)\n"


def source_of(text, kernel, math="ieee", **given):
    return nautilus.parse(text, kernel, device="cpu", target="sm_90a", math=math).given(**given).source()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_is_one_kernel_on_tensor_cores(stride):
    source = source_of(CONV, "conv_nhwc", stride=stride, **IMAGE)
    assert source.count("__global__") == 1
    assert "nau::wgmma" in source
    assert "nau::tma_load" in source


def test_channels_first_are_repacked_and_not_unfolded():
    schedule = completed(CONV, "conv_nchw", **IMAGE)
    assert re.search(r"X: repack\(1\)", schedule)
    assert "tensorize(wgmma)" in schedule


@pytest.mark.parametrize("taps", [{"R": 4, "S": 4}, {"R": 3, "S": 1}])
def test_a_transposed_convolution_walks_only_the_taps_that_count(taps, device):
    text = scheduled(CONV, "Y: phases(r, s)", "conv_transposed")
    check(text, "conv_transposed", device, T="bf16", N=2, H=5, W=8, C=32, K=16, **taps)
    assert "phases(r, s)" in completed(CONV, "conv_transposed", **IMAGE | {"R": 4, "S": 4})


def test_phases_of_an_odd_length_with_an_epilogue(device):
    text = """def f(X: f32[N], F: f32[5]) -> Y: f32[3 * N - 1] {
      Y[y] = 1 + max(pad(X[(y + r) // 3], 0) * F[r] for r if (y + r) % 3 == 0)
    }"""
    check(scheduled(text, "Y: phases(r)", "f"), None, device, dynamic=["N"], N=7)


def test_phases_stay_inside_the_computed_part_of_a_stage(device):
    text = """def f(X: f32[N]) -> Y: f32[N] {
      S[j < N] = X[j] + 1
      Y[j] = sum(edge(S[(j + 2 + k) // 2]) * (k + 1) for k < 4 if (j + 2 + k) % 2 == 0)
    }"""
    check(scheduled(text, "Y: phases(k) S: compute_root()", "f"), None, device, dynamic=["N"], N=31)


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [("jacobi_x4", {"H": 2048, "W": 2048}), ("harris", {"H": 2048, "W": 2048}), ("heat3d", dict.fromkeys("DHW", 256))],
)
def test_a_stencil_pipeline_is_one_kernel(kernel, sizes):
    source = source_of(STENCILS, kernel, **sizes)
    assert source.count("__global__") == 1
    assert ("store_at" in source) == (kernel != "heat3d")


def test_rows_that_tma_cannot_address_are_repacked_only_where_that_pays():
    assert "repack" in completed(MATMUL, T="bf16", M=2049, N=2051, K=2053)
    assert "repack" not in completed(MATMUL, T="bf16", M=49, N=51, K=53)


@pytest.mark.parametrize(
    "directives", ["A: repack(0)", "B: repack(1)", "C: repack(0)", "A, B: repack(1)\nC: tensorize(wgmma); repack(1)"]
)
def test_repack_changes_no_result(directives, device):
    source = check(scheduled(MATMUL, directives), None, device, T="bf16", M=67, N=45, K=51)
    assert source.count("__global__") > directives.count("repack")


@pytest.mark.parametrize("directives", ["C: tensorize(mma)", "C: tensorize(wgmma)\nA, B: repack(1, pieces=3)"])
def test_split_is_as_accurate_as_f32_and_tf32_is_not(directives, device):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 64, 256)).astype(np.float32)
    exact = a.astype(np.float64) @ b.T

    def error(text, math):
        return np.abs(nautilus.parse(text, device=device, target="sm_90a", math=math)(a, b.T.copy()) - exact).mean()

    plain = error(MATMUL, "ieee")
    assert error(scheduled(MATMUL, directives), "split") < 2 * plain
    assert 100 * plain < error(scheduled(MATMUL, "C: tensorize(mma)"), "tf32") < 0.05


def test_f32_stays_off_tensor_cores_unless_the_user_asks():
    sizes = {"T": "f32", "M": 1024, "N": 1024, "K": 1024}
    assert ["tensorize" in completed(MATMUL, math=x, **sizes) for x in ("ieee", "split", "tf32")] == [False, True, True]


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
@pytest.mark.parametrize(("kernel", "spelling"), [("linear_int8", "signed char"), ("linear_fp8", "nau::f8e4m3")])
def test_bytes_go_to_tensor_cores_as_they_are(kernel, spelling, instruction, device):
    source = check(scheduled(LINEAR, f"Y: tensorize({instruction})", kernel), kernel, device, M=70, N=48, K=160)
    assert re.search(rf"nau::{instruction}\w*<(\d+, )?{spelling}", source)


@pytest.mark.parametrize("directives", ["Y: tensorize(wgmma)", "W: compute_root()\nY: tensorize(wgmma)"])
def test_weights_of_four_bits_are_made_on_the_way_in_or_stored(directives, device):
    source = check(scheduled(LINEAR, directives, "linear_int4"), "linear_int4", device, M=16, N=320, K=256)
    assert source.count("__global__") == 1 + ("compute_root" in directives)


@pytest.mark.parametrize("directives", ["", "Y: balance(p, 4)", "Y: balance(p, 8, 4)"])
@pytest.mark.parametrize(
    "starts", [[0, 0, 1, 700, 700, 703, 1000], [0, 900, 30, 1000, 5, 6, 800], [-5, 3, 2000, 2000, 7, 7, 7]]
)
def test_sparse_rows_of_any_length_and_order(directives, starts, device):
    rng = np.random.default_rng(1)
    arrays = (
        np.int32(starts),
        rng.integers(0, 50, 1000, np.int32),
        *np.split(np.float32(rng.integers(-4, 5, 1050)), [1000]),
    )
    kernel = nautilus.parse(scheduled(IRREGULAR, directives, "spmv"), "spmv", device=device)
    assert_close(kernel(*arrays), kernel.reference(*arrays))


@pytest.mark.parametrize("divisor", [3, 12, -7, 1000, 65535])
def test_a_quotient_by_a_whole_constant_is_rounded_correctly(divisor, device):
    x = np.random.default_rng(2).integers(0x03000000, 0x7F800000, 20000, np.uint32).view(np.float32)
    x = np.concatenate([x[x > 1e-25], np.float32([0, -0.0, np.inf, -np.inf])])
    found = nautilus.parse(f"def f(X: f32[N]) -> Y: f32[N] {{ Y[i] = X[i] / {divisor} }}", device=device)(x)
    assert found.tobytes() == (x / np.float32(divisor)).tobytes()


def test_a_quotient_by_a_value_that_a_row_shares_is_rounded_correctly(device):
    ends = np.float32([0, np.inf, np.nan, 1, 0.75, 2**-149, 2**-127, 2**126, 2**127, np.finfo(np.float32).max])
    drawn = np.random.default_rng(2).integers(0, 2**32, (2, 492), np.uint32).view(np.float32)
    x, divisors = (np.concatenate([own, ends, -ends]) for own in drawn)
    kernel = nautilus.parse("def f(X: f32[N], S: f32[M]) -> Y: f32[M, N] { Y[i, j] = X[j] / S[i] }", device=device)
    assert "divide_by_shared" in kernel.source(x, divisors)
    with np.errstate(all="ignore"):
        found, expected = kernel(x, divisors), x / divisors[:, None]
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    apart = abs(found.view(np.int32).astype(np.int64) - expected.view(np.int32))  # in units of the last place
    assert not apart[abs(expected) >= 1e-30].any()
    assert apart[abs(expected) < 1e-30].max() <= 2


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ("A: repack(2)", "A has no axis 2"),
        ("A: repack(1, pieces=3)", "A cannot have 3 pieces"),
        ("A: repack(1); repack(0)", "A already has repack"),
        ("C: phases(k)", "C has no phases along k"),
        ("C: balance(k, 8)", "both its bounds must come from data"),
        (TILED + "A: cache(shared, at=C.ko, via=load, multicast=true)", "only a cache that is filled via=tma"),
        (TILED + "bind(io, jo, to=block)\nB: cache(shared, at=C.ko, via=tma, multicast=true)", "needs a cluster"),
        (
            TILED + "bind(io, to=cluster); bind(jo, to=block)\nA: cache(shared, at=C.ko, via=tma, multicast=true)",
            "need different parts of it",
        ),
    ],
)
def test_a_wrong_directive_is_refused_where_it_stands(directives, message):
    with pytest.raises(ScheduleError, match=message) as caught:
        source_of(scheduled(MATMUL, directives), None, T="bf16", M=128, N=128, K=128)
    assert caught.value.span.line_text.strip() in directives


def test_pieces_need_a_product_that_takes_them():
    with pytest.raises(ScheduleError, match="A cannot be repacked in pieces: C needs it whole"):
        source_of(scheduled(MATMUL, "A: repack(1, pieces=3)"), None, T="f32", M=64, N=64, K=64)


@pytest.mark.parametrize(("dtype", "width"), [("bf16", 8), ("f32", 4)])
def test_a_gathered_row_moves_in_wide_accesses(dtype, width, device):
    text = "def f(Table: T[V, D], Ids: i64[N]) -> Y: T[N, D] { Y[n, d] = pad(Table[Ids[n], d], 7) + Table[0, d] }"
    text += " schedule f { Y: split(d, 512) -> do, di; bind(n, do, to=block); threads(32) }"
    table, _ = inputs_of(text, T=dtype, V=9, D=776, N=6)
    ids, kernel = np.array([8, -1, 9, 2**62, 0, 3]), nautilus.parse(text, device=device)
    assert kernel.source(table, ids).count(f"load_vector<{width}>(Table_run") >= 2
    assert_close(kernel(table, ids), kernel.reference(table, ids))


@pytest.mark.parametrize("dynamic", [(), ("N",)], ids=["static", "dynamic"])
@pytest.mark.parametrize("value", ["sum(X[k] for k < i + 1)", "max(X[k] for k in i..N)"])
def test_blocks_share_the_scan_of_one_long_vector(value, dynamic, device):
    kernel = nautilus.parse(f"def f(X: i32[N]) -> Y: i32[N] {{ Y[i] = {value} }}", device=device, dynamic=dynamic)
    x = np.random.default_rng(0).integers(-99, 99, 300_001, np.int32) - np.arange(300_001, dtype=np.int32) // 999
    assert "bind(ib, to=block)" in kernel.schedule(x)
    assert (kernel(x) == (x.cumsum() if "sum" in value else np.maximum.accumulate(x[::-1])[::-1])).all()


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        ("X[k] for k if i - 4 <= k <= i + 4", "X[k] for k if abs(k - i) <= 4"),
        ("X[k] for k if i - 4 <= k <= i + 4", "X[k] for k if 5 > abs(i - k)"),
        ("X[k] for k if i - 4 <= k <= i + 4", "X[k] for k in max(0, i - 4)..min(N, i + 5)"),
        ("X[k] for k if Bin[k] == i", "X[k] if Bin[k] == i else 0 for k"),
    ],
)
def test_another_spelling_gets_the_same_schedule(plain, other, device):
    text = "def f(X: f32[N], Bin: i32[N]) -> Y: f32[N] {{ Y[i] = sum({}) }}"
    first, second = (nautilus.parse(text.format(terms), device=device) for terms in (plain, other))
    assert first.given(N=1 << 20).schedule() == second.given(N=1 << 20).schedule()
    x, bins = np.arange(1500, dtype=np.float32), np.arange(1500, dtype=np.int32) * 7 % 1600 - 50
    assert_close(second(x, bins), first.reference(x, bins))


def test_a_kernel_that_the_rules_cannot_shape_runs_with_a_warning(monkeypatch):
    def refuse(draft, context):
        raise nautilus.ScheduleError("no shape suits")

    monkeypatch.setattr("nautilus.schedule.completion.shape_any", refuse)
    kernel = nautilus.parse("def f(X: f32[3]) -> Y: f32[3] { Y[i] = X[i] + 1 }", device="cpu")
    with pytest.warns(RuntimeWarning, match="very slow: no shape suits"):
        assert kernel(np.zeros(3, np.float32)).tolist() == [1, 1, 1]
