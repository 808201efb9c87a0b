"""Each directive at work on algorithms other than products. No factor here divides its extent."""

import re

import numpy as np
import pytest
from support import assert_close, check, example, inputs_of, kernels_in, scheduled, space_of

import nautilus
from nautilus.schedule.plan.planner import apply_schedule

ROWS, STENCILS = example("rows"), example("stencils")
IMAGE, TABLE = {"H": 37, "W": 70}, {"T": "f32", "M": 11, "N": 301}
AS_WRITTEN = "\nas_written()"
both_ways = pytest.mark.parametrize("ending", ["", AS_WRITTEN], ids=["completed", "as_written"])


def run(text, name, directives, device, kernels=1, dynamic=(), **sizes):
    """Holds the result to the reference, and returns the loop nest."""
    text, arrays = scheduled(text, directives, name), inputs_of(text, name, **sizes)
    kernel = nautilus.parse(text, name, device=device, target="sm_90a", dynamic=dynamic)
    assert_close(kernel(*arrays), kernel.reference(*arrays))
    assert kernels_in(kernel.source(*arrays)) == kernels
    return kernel.emit("loops", *arrays)


def folded(text, kernel, directives, **sizes):
    """The stages whose storage is a ring that slides."""
    problem, space = space_of(scheduled(text, directives, kernel), kernel, **sizes)
    return {name for name, x in apply_schedule(problem, space.schedule(space.default)).members.items() if x.window}


@pytest.mark.parametrize(
    ("directives", "order"),
    [
        ("split(y, 3, 5) -> a, b, c; reorder(c, x, a); bind(b, to=thread)", "c b x a"),
        ("tile(x, y, 16, 3) -> a, b, c, d; reorder(b, a); bind(a, b, to=block); bind(d, c, to=thread)", "b a c d"),
        ("fuse(y, x) -> f; split(f, 48, 4) -> a, b, c; bind(a, to=block); bind(b, to=thread); vectorize(c)", "a b c"),
        (
            "split(x, 7, 3) -> a, b, c; reverse(y, a, c); unroll(c); bind(y, to=block.y); bind(b, to=thread.x)",
            "y a b c",
        ),
        ("split(y, 2, 4) -> a, b, c; bind(b, to=warpgroup); bind(c, to=warp); split(x, 32); bind(xi, to=thread)", ""),
        ("tile(y, x, 4, 16); bind(yo, xo, to=block); threads(32); group(yo, 4); persistent(); occupancy(2)", ""),
        ("split(y, 4, 3) -> a, b, c; bind(a, to=block); bind(b, to=cluster); threads(48)", "a b c x"),
    ],
)
def test_loops_of_a_stencil(directives, order, device):
    loops = run(STENCILS, "jacobi", f"V: {directives}{AS_WRITTEN}", device, **IMAGE)
    assert " ".join(re.findall(r" V\.(\w+) <", loops)).startswith(order)


BLUR_TILES = "Out: tile(y, x, 8, 32) -> yo, xo, yi, xi; bind(yo, xo, to=block)\n"


@both_ways
@pytest.mark.parametrize(
    ("directives", "region"),
    [
        ("Rows: compute_at(Out.xo)", "10 x 32"),
        ("Rows: compute_at(Out.yi)", "3 x 32"),
        ("bind(yi, xi, to=thread)\nRows: compute_at(Out.xi)", "3 x 1"),
        ("bind(yi, xi, to=thread)\nRows: compute_at(Out.xo); bind(x, to=thread); unroll(s)", "10 x 32"),
        ("bind(xi, to=thread); reorder(yi, r)\nRows: compute_at(Out.r)", "1 x 1"),
    ],
)
def test_compute_at_infers_the_region(directives, region, ending, device):
    assert f"compute Rows: {region}" in run(STENCILS, "blur", BLUR_TILES + directives + ending, device, **IMAGE)


def test_halos_grow_along_a_chain(device):
    directives = "V: tile(y, x, 8, 24) -> yo, xo, yi, xi; bind(yo, xo, to=block); threads(64)\n"
    loops = run(STENCILS, "jacobi_x4", f"{directives}U1, U2, U3: compute_at(V.xo){AS_WRITTEN}", device, **IMAGE)
    assert re.findall(r"compute U\d: (\d+ x \d+)", loops) == ["14 x 30", "12 x 28", "10 x 26"]


def test_a_chain_mixes_all_placements(device):
    directives = """V: split(y, 6) -> yo, yi; bind(yo, to=block); threads(32)
      U3: inline()
      U2: compute_at(V.yo)
      U1: compute_root(); bind(y, to=block); bind(x, to=thread)"""
    loops = run(STENCILS, "jacobi_x4", directives + AS_WRITTEN, device, kernels=2, **IMAGE)
    assert "compute U2: 10 x 66" in loops
    assert "U3" not in loops


@both_ways
@pytest.mark.parametrize(
    "directives",
    [
        BLUR_TILES + "Rows: compute_at(Out.yi); store_at(Out.xo)",
        BLUR_TILES + "reverse(yi)\nRows: compute_at(Out.yi); store_at(Out.xo)",
        BLUR_TILES + "reorder(xi, yi); bind(xi, to=thread)\nRows: compute_at(Out.yi); store_at(Out.xi)",
        "Out: tile(y, x, 5, 32) -> yo, xo, yi, xi; reorder(xo, yo); bind(xo, to=block)\n"
        "Rows: compute_at(Out.yo); store_at(Out.xo)",
    ],
    ids=["down", "up", "for each thread", "five rows a step"],
)
def test_store_at_slides_a_window(directives, ending, device):
    run(STENCILS, "blur", directives + ending, device, **IMAGE)
    assert folded(STENCILS, "blur", directives + ending, **IMAGE) == {"Rows"}


@pytest.mark.parametrize(
    ("placement", "rows"), [("compute_at(Out.yi); store_at(Out.xo)", 3), ("compute_at(Out.xo)", 10)]
)
def test_a_window_folds_the_storage(placement, rows):
    text = scheduled(STENCILS, f"{BLUR_TILES}threads(32)\nRows: {placement}{AS_WRITTEN}", "blur")
    assert f"Rows: f32[{rows}, 32]" in nautilus.parse(text, "blur", device="cpu").given(H=256, W=256).emit("tile")


def test_a_window_of_a_reduction_loads_only_for_its_new_rows():
    """In each step but the first, the sum of the terms is masked, and not only the store of its result."""
    text = scheduled(STENCILS, f"{BLUR_TILES}Rows: compute_at(Out.yi); store_at(Out.xo){AS_WRITTEN}", "blur")
    steps = nautilus.parse(text, "blur", device="cpu").given(H=256, W=256).emit("tile")
    assert re.search(r"add= Image.*\n +for (Rows.y < 1,|.*\n +if .*Out\.yi)", steps)


@pytest.mark.parametrize("dynamic", [[], ["H"]])
def test_windows_slide_along_a_chain(dynamic, device):
    directives = """V: split(x, 24) -> xo, xi; reorder(xo, y); bind(xo, to=block); threads(32)
      U1, U2, U3: compute_at(V.y); store_at(V.xo)"""
    run(STENCILS, "jacobi_x4", directives + AS_WRITTEN, device, dynamic=dynamic, **IMAGE)
    assert folded(STENCILS, "jacobi_x4", directives + AS_WRITTEN, dynamic=dynamic, **IMAGE) == {"U1", "U2", "U3"}


def test_a_window_with_nothing_to_reuse_is_filled_anew(device):
    directives = "Y: split(i, 4) -> io, ii; bind(io, to=block)\nY_mean: compute_at(Y.ii); store_at(Y.io)"
    run(ROWS, "rmsnorm", directives, device, **TABLE)
    assert folded(ROWS, "rmsnorm", directives, **TABLE) == set()


VOLUME = "V: tile(y, x, 4, 16) -> yo, xo, yi, xi; reorder(yo, xo, z); bind(yo, xo, to=block); bind(yi, xi, to=thread)\n"


@pytest.mark.parametrize(
    ("caches", "expected"),
    [
        ("cache(shared, at=V.z)", "3 x 6 x 18 in shared, depth 1, via load"),
        ("cache(shared, at=V.xo, pad=1)", "7 x 6 x 18 in shared"),
        ("cache(shared, at=V.z, depth=2)", "depth 2, via load"),
        ("cache(shared, at=V.z, depth=3, via=async)", "depth 3, via async"),
        ("cache(register, at=V.z, depth=2)", "3 x 3 x 3 in register"),
        ("cache(shared, at=V.xo); cache(register, at=V.z)", "3 x 3 x 3 in register"),
    ],
)
def test_caches_with_halos(caches, expected, device):
    assert expected in run(STENCILS, "heat3d", f"{VOLUME}U: {caches}{AS_WRITTEN}", device, D=7, H=12, W=44)


@pytest.mark.parametrize(
    "caches",
    [
        "X: cache(shared, at=Y.io, swizzle=128)",
        "X: cache(shared, at=Y.io, via=tma)",
        "X: cache(shared, at=Y.io, via=async, pad=4)\nY: cache(shared, at=Y.io, via=tma)",
        "Y: cache(shared, at=Y.io, depth=2, width=16)",
        "Y: cache(register, at=Y.io)",
    ],
)
def test_cached_reads_and_staged_writes_of_a_transpose(caches, device):
    directives = f"Y: tile(j, i, 32, 32) -> jo, io, ji, ii; bind(jo, io, to=block); threads(64)\n{caches}{AS_WRITTEN}"
    loops = run(ROWS, "transpose", directives, device, T="f32", M=44, N=76)
    assert ("cache X: 32 x 32" in loops, "write Y: 32 x 32" in loops) == ("X:" in caches, "Y:" in caches)


@pytest.mark.parametrize("space", ["shared", "register"])
def test_a_cache_of_clamped_reads_and_one_of_a_stage(space, device):
    directives = f"""{BLUR_TILES}bind(yi, xi, to=thread)
      Rows: compute_root(); bind(y, to=block); split(x, 32); bind(xi, to=thread); cache({space}, at=Out.xi)
      Image: cache({space}, at=Rows.xo)"""
    assert run(STENCILS, "blur", directives + AS_WRITTEN, device, kernels=2, **IMAGE).count(f"in {space}") == 2


def test_a_register_cache_leaves_a_read_by_data_to_memory(device):
    directives = """Loss: bind(i, to=block); threads(64)
      Top, Loss_sum: compute_at(Loss.i)
      X: cache(register, at=Loss.i)"""
    assert run(ROWS, "cross_entropy", directives + AS_WRITTEN, device, M=5, N=301).count("cache X") == 1


@both_ways
@pytest.mark.parametrize(
    ("kernel", "directives"),
    [
        ("column_sum", "Y: split(j, 40) -> jo, ji; reorder(jo, i, ji); bind(jo, to=block)"),
        (
            "column_sum",
            "Y: split(j, 3, 32) -> jo, jr, jt; split(i, 4); reorder(io, jo, jr, ii, jt); bind(jt, to=thread)",
        ),
        ("softmax", "Top, Total: compute_root(); reorder(j, i)\nWeight: inline()"),
    ],
)
def test_a_reduction_outside_spatial_loops(kernel, directives, ending, device):
    run(ROWS, kernel, directives + ending, device, kernels=3 if kernel == "softmax" else 1, **TABLE)


REDUCE = """def f(X: T[M, N]) -> (Y: {result}[M]) {{ Y[i] = {kind}(X[i, j] for j) }}"""
BINDINGS = {
    "thread": "split(j, 24) -> a, b; bind(b, to=thread)",
    "warp": "split(j, 3, 32) -> a, b, c; bind(b, to=warp); bind(c, to=thread)",
    "warpgroup": "split(j, 2, 50) -> a, b, c; bind(b, to=warpgroup); bind(c, to=thread)",
    "cluster": "split(j, 101) -> a, b; bind(a, to=cluster); threads(32)",
    "block": "split(j, 70) -> a, b; bind(a, to=block); threads(32)",
    "all": "split(j, 2, 2, 32) -> a, b, c, d; bind(a, to=block); bind(b, to=cluster)\n"
    "bind(c, to=warp); bind(d, to=thread)",
}


@pytest.mark.parametrize("level", BINDINGS)
@pytest.mark.parametrize(
    ("kind", "dtype", "result"), [("mean", "bf16", "T"), ("min", "i32", "T"), ("argmax", "f32", "i64")]
)
def test_a_bound_reduction(kind, dtype, result, level, device):
    """The coarse values have many ties, of which argmax gives the first."""
    text, directives = REDUCE.format(kind=kind, result=result), f"Y: bind(i, to=block); {BINDINGS[level]}{AS_WRITTEN}"
    source = check(scheduled(text, directives, "f"), None, device, **TABLE | {"T": dtype})
    assert (kernels_in(source) > 1) == ("to=block" in BINDINGS[level])
    assert ("__cluster_dims__" in source) == ("to=cluster" in BINDINGS[level])


def test_a_reduction_over_blocks_gives_the_same_bits_each_time(device):
    text = scheduled(ROWS, "Y: bind(i, to=block); split(j, 48) -> jo, jt; bind(jt, to=thread)" + AS_WRITTEN, "sum_all")
    kernel, x = nautilus.parse(text, "sum_all", device=device), np.random.default_rng(0).random((50, 301), np.float32)
    assert len({kernel(x).tobytes() for _ in range(3)}) == 1
    assert_close(kernel(x), kernel.reference(x))


LOG_SUM = """def f(X: T[M, N]) -> Y: T[M] {
  Top[i] = max(X[i, j] for j)
  Total[i] = sum(exp(X[i, j] - Top[i]) for j)
  Y[i] = Top[i] + log(Total[i])
}"""


@pytest.mark.parametrize(
    ("directives", "kernels"),
    [
        ("compute_at(Y.i)\nTop: roll(Total.j)", 1),
        ("compute_at(Y.i); split(j, 40); reverse(jo)\nTop: roll(Total.jo)\nY: threads(32)", 1),
        ("compute_at(Y.i); split(j, 48); bind(ji, to=thread)\nTop: roll(Total.jo)", 1),
        ("compute_at(Y.i); split(j, 3, 32) -> jc, jo, ji; bind(jc, to=cluster)\nTop: roll(Total.jo)", 1),
        ("split(j, 64); bind(i, to=block); threads(32)\nTop: roll(Total.jo); store_root()", 2),
        ("split(j, 2, 32) -> jb, jo, ji; bind(i, jb, to=block)\nTop: roll(Total.jo); store_root()", 4),
    ],
    ids=["term by term", "downwards", "threads", "cluster", "stored", "blocks"],
)
def test_a_rolled_sum_is_repaired_as_its_maximum_moves(directives, kernels, device):
    text = scheduled(LOG_SUM, f"Y: bind(i, to=block)\nTotal: {directives}{AS_WRITTEN}", "f")
    (x,) = inputs_of(text, **TABLE)
    x[0], x[1], x[2, :200], x[3, 100:] = np.arange(301), -np.arange(301), -np.inf, -np.inf
    kernel = nautilus.parse(text, device=device, target="sm_90a")
    assert_close(kernel(x), kernel.reference(x))
    assert kernels_in(kernel.source(x)) == kernels


@both_ways
@pytest.mark.parametrize(
    "term",
    ["sum(X[i, j] ** 2 / R[i] for j)", "sum(R[i] * X[i, j] for j if j % 3 == i)", "min(X[i, j] - R[i] for j)"],
)
def test_what_does_not_vary_with_the_term_is_applied_after_the_loop(term, ending, device):
    text = f"def f(X: T[M, N]) -> Y: T[M] {{ R[i] = mean(abs(X[i, j]) for j)\nY[i] = {term} }}"
    assert "roll R" in run(text, "f", "Y: split(j, 64) -> jo, ji\nR: roll(Y.jo)" + ending, device, **TABLE)


OUTPUTS = """def f(X: T[M, N]) -> (Y: T[M, N], Top: T[M], Half: T[M, N], Low: T[M]) {
  Top[i] = max(X[i, j] for j)
  Y[i, j] = X[i, j] - Top[i]
  Half[i, j] = X[i, j] / 2 + Top[i]
  Low[i] = min(X[i, j] for j)
}"""


@both_ways
@pytest.mark.parametrize(
    "directives",
    [
        "Y: split(i, 4); bind(io, to=block)\nTop: compute_at(Y.io)\nHalf, Low: compute_with(Y.io)",
        "Y: tile(i, j, 4, 64); bind(io, jo, to=block)\nTop: compute_at(Y.jo)\nHalf, Low: compute_with(Y.jo)",
        "Y: split(i, 4); bind(io, to=block); bind(ii, to=thread)\nTop: compute_at(Y.ii)\nHalf, Low: compute_with(Y.ii)",
    ],
    ids=["rows", "tiles that repeat a row", "threads"],
)
def test_outputs_share_a_kernel(directives, ending, device):
    run(OUTPUTS, "f", directives + ending, device, **TABLE)


LATER = """def f(X: T[M, N]) -> (Y: T[M, N], Z: T[N]) {
  Top[i] = max(X[i, j] for j)
  Y[i, j] = X[i, j] - Top[i]
  Z[j] = sum(Y[i, j] * Top[i] for i)
}"""


@both_ways
def test_store_root_serves_a_reader_in_a_later_kernel(ending, device):
    directives = "Y: split(i, 4); bind(io, to=block)\nTop: compute_at(Y.io); store_root()\nZ: compute_root()"
    assert "compute Top: 4" in run(LATER, "f", directives + ending, device, kernels=2, **TABLE)


@both_ways
def test_store_root_of_a_stage_that_its_kernel_does_not_read(ending, device):
    text = LATER.replace("X[i, j] - Top[i]", "X[i, j] - 1")
    directives = "Y: split(i, 4); bind(io, to=block)\nTop: compute_with(Y.io); store_root()\nZ: compute_root()"
    run(text, "f", directives + ending, device, kernels=2, **TABLE)


def test_a_write_is_staged_in_registers_though_other_threads_store_it(device):
    text = "def f(X: f32[N, 2]) -> Y: f32[N] { Y[i] = sum(X[i, k] for k) }"
    directives = (
        "Y: split(i, 3, 3) -> io, a, b; bind(io, to=block); threads(32); cache(register, at=Y.io); as_written()"
    )
    assert "Y_register" in check(scheduled(text, directives, "f"), device=device, N=100)
