"""Scans, scatters and ragged rows take linear work."""

from itertools import pairwise

import numpy as np
import pytest
from support import assert_close, check, completed, example, kernels_in, scheduled, space_of

import nautilus
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS

SCANS = {
    "inclusive": "T[M, N] { Y[i, j] = sum(X[i, k] for k < j + 1) }",
    "exclusive": "T[M, N] { Y[i, j] = sum(X[i, k] for k < j) }",
    "backward": "T[M, N] { Y[i, j] = sum(X[i, k] for k in j..N) }",
    "as a condition": "T[M, N] { Y[i, j] = sum(X[i, k] * 2 for k if k > j and X[i, k] > 0) }",
    "down columns": "T[M, N] { Y[i, j] = max(X[k, j] for k < i + 1) }",
    "mean": "T[M, N] { Y[i, j] = mean(X[i, k] for k < j + 1) }",
    "argmax": "i64[M, N] { Y[i, j] = argmax(X[i, k] for k < j + 1) }",
    "any": "bool[M, N] { Y[i, j] = any(X[i, k] > 2 for k in j..N) }",
}


def scan(name):
    return f"def f(X: T[M, N]) -> Y: {SCANS[name]}\n"


@pytest.mark.parametrize(("rows", "length"), [(70, 33), (20, 1100)])
@pytest.mark.parametrize("name", SCANS)
def test_scans(name, rows, length, device):
    source = check(scan(name), None, device, M=rows, N=length, T="f32")
    assert ": scan(" in source
    assert compile_cuda(source, TARGETS["sm_80"]).functions


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize("name", ["inclusive", "backward"])
def test_a_long_scan_agrees_with_numpy(name, dynamic, device):
    x = np.random.default_rng(0).integers(-9, 9, (2, 300001), np.int32)
    direction = -1 if name == "backward" else 1
    found = nautilus.parse(scan(name), device=device, dynamic=dynamic)(x)
    np.testing.assert_array_equal(found, x[:, ::direction].cumsum(axis=1)[:, ::direction])


def test_blocks_share_a_scan_that_has_few_rows():
    assert "bind(jb, to=block)" in completed(scan("inclusive"), M=1, N=1 << 26, T="f32")


@pytest.mark.parametrize("name", ["inclusive", "backward", "argmax"])
@pytest.mark.parametrize(
    "directives",
    [
        "as_written()",
        "bind(i, to=thread); as_written()",
        "split(j, 7, 3) -> jo, jt, jv; bind(i, to=block); bind(jt, to=thread); as_written()",
        "split(j, 3, 32) -> jb, jw, jt; bind(jb, to=block); bind(jw, to=warp); bind(jt, to=thread)",
        "split(j, 2, 20) -> jb, js, ji; bind(jb, to=block); reorder(js, i, ji)\nX: cache(shared, at=Y.js, depth=2)",
    ],
)
def test_a_scan_under_a_users_schedule(name, directives, device):
    check(scheduled(scan(name), f"Y: scan(j); {directives}", "f"), None, device, M=9, N=205, T="f32")


@pytest.mark.parametrize(
    ("terms", "directives"),
    [
        ("j..N", "bind(i, to=block); threads(128)\nS: compute_at(Y.i)"),
        ("0..j + 1", "split(j, 68) -> jo, ji; bind(i, to=block); threads(128)\nS: compute_at(Y.jo)"),
        ("j..N", "split(j, 68) -> jo, ji; bind(i, to=block); threads(128)\nS: compute_at(Y.jo)"),
    ],
)
def test_a_scan_leaves_out_the_registers_that_pad_its_tile(terms, directives, device):
    text = f"""def f(X: T[M, N]) -> Y: T[M, N] {{
      S[i < M, j < N] = sum(X[i, k] for k if k <= j and k % 3 != 1)
      Y[i, j] = sum(S[i, k] for k in {terms})
    }}
    """
    check(scheduled(text, f"Y: scan(j); {directives}\nas_written()", "f"), None, device, M=5, N=136, T="f32")


SCATTERS = {
    "sum": "T[B] { Y[b] = sum(X[n, 0] for n if Bin[n] == b) }",
    "count": "i32[B] { Y[b] = sum(1 for n if b == Bin[n] and n % 2 == 0) }",
    "mean": "T[B] { Y[b] = mean(X[n, 0] for n if Bin[n] == b) }",
    "rows": "T[B, D] { Y[b, d] = sum(X[n, d] for n if Bin[n] == b) }",
    "max": "T[B, D] { Y[b, d] = max(X[n, d] - Z[b] for n if Bin[n] == b) }",
    "any": "bool[B] { Y[b] = any(X[n, 1] > 1 for n if Bin[n] == b) }",
    "two bins": "T[B, B] { Y[a, b] = sum(X[n, 0] for n if Bin[n] == a and Bin[N - 1 - n] == b) }",
}


def scatter(name):
    return f"def f(Bin: i32[N], X: T[N, D], Z: T[B]) -> Y: {SCATTERS[name]}\n"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("count", [0, 1003, 1 << 24])
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name, count, dtype, device):
    rng, schedule = np.random.default_rng(0), completed(scatter(name), N=count or 9, D=5, B=12, T=dtype)
    assert "scatter(" in schedule
    kernel, count = nautilus.parse(scatter(name) + schedule, device=device), min(count, 5000)
    numbers = (
        np.round(rng.normal(size=shape) * 4).astype({"f32": "float32", "bf16": "bfloat16"}[dtype])
        for shape in ((count, 5), 12)
    )
    arrays = rng.integers(-2, 14, count, np.int32), *numbers
    assert_close(kernel(*arrays), kernel.reference(*arrays))
    assert compile_cuda(kernel.source(*arrays), TARGETS["sm_80"]).functions


def test_a_block_of_a_shared_scan_leaves_the_totals_of_the_next_blocks_rows(device):
    text = """def f(X: f32[24, 48]) -> Y: f32[24, 48] { Y[i, j] = sum(X[i, k] for k in j..48) }
    schedule f { Y: scan(j); split(j, 4) -> jo, ji; split(i, 7) -> io, ii; split(ii, 4) -> a, b
                    bind(io, jo, to=block); reverse(io) }"""
    check(text, device=device)


def test_a_scatter_is_named_through_its_host(device):
    assert "atomic_add" in check(
        scheduled(scatter("count"), "Y: scatter(b)", "f"), None, device, N=99, D=1, B=4, T="f32"
    )


def test_few_bins_are_kept_in_shared_memory():
    assert "cache(shared" in completed(example("irregular"), "histogram", N=1 << 26, bins=256)


@pytest.mark.parametrize(
    ("file", "kernel", "sizes"),
    [
        ("rows", "cumsum", lambda n: {"M": 4096, "N": n, "T": "f32"}),
        ("irregular", "histogram", lambda n: {"N": 1024 * n, "bins": 64 * n}),
        ("irregular", "spmv", lambda n: {"M": 64 * n, "Z": 1024 * n, "N": n}),
    ],
)
def test_work_grows_linearly(file, kernel, sizes):
    spaces = (space_of(example(file), kernel, **sizes(n))[1] for n in (1 << 12, 1 << 16))
    small, large = (space.features(space.default)["operations"] for space in spaces)
    assert large < 20 * small


def test_ragged_rows_of_very_different_lengths(device):
    rng = np.random.default_rng(0)
    start = np.cumsum([0, 3, 0, 2500, 1, 0, 700], dtype=np.int32)
    column, value, x = (
        rng.integers(0, 50, start[-1], np.int32),
        *(rng.integers(-4, 4, n).astype(np.float32) for n in (start[-1], 50)),
    )
    expected = [value[a:b] @ x[column[a:b]] for a, b in pairwise(start)]
    np.testing.assert_array_equal(
        nautilus.parse(example("irregular"), "spmv", device=device)(start, column, value, x), expected
    )


def test_a_short_scan_shares_the_kernel_of_its_map(device):
    text = """def f(X: f32[M, N]) -> Y: f32[M, N] {
      S[i, j] = sum(X[i, k] for k < j + 1)
      Y[i, j] = S[i, j] * X[i, j] }"""
    assert kernels_in(check(text, "f", device, M=37, N=300)) == 1
