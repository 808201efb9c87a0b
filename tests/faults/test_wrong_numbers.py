"""Inputs on which tensor compilers are known to give wrong numbers, with results that were worked out by hand."""

import ml_dtypes
import numpy as np
import pytest
from support import MATMUL, example, scheduled

import nautilus
from nautilus.errors import LimitError

NAN, INF = np.nan, np.inf
BF16 = ml_dtypes.bfloat16
COPY = "def f(X: T[N]) -> Y: T[N] { Y[i] = X[i] }"
COPY_2D = "def f(X: T[M, N]) -> Y: T[M, N] { Y[i, j] = X[i, j] }"
ENDINGS = pytest.mark.parametrize("ending", ["", "as_written()"], ids=["completed", "as_written"])
#: for a reduction of Y over k
REDUCTIONS = {
    "default": "",
    "serial": "as_written()",
    "split": "Y: split(k, 4) -> ko, ki",
    "unrolled": "Y: split(k, 4) -> ko, ki; unroll(ki)\nas_written()",
    "reversed": "Y: split(k, 2) -> ko, ki; reverse(ko, ki)\nas_written()",
    "threads": "Y: split(k, 4) -> ko, ki; bind(ki, to=thread)",
    "warps": "Y: split(k, 2) -> ko, ki; bind(ki, to=warp)",
    "blocks": "Y: split(k, 2) -> ko, ki; bind(ko, to=block)",
}
EACH_REDUCTION = pytest.mark.parametrize("schedule", REDUCTIONS.values(), ids=REDUCTIONS)


def kernel(text, device, schedule="", name="f"):
    return nautilus.parse(scheduled(text, schedule, name) if schedule else text, name, device=device)


def reduce(expression, x, result, device, schedule=""):
    return kernel(f"def f(X: T[N]) -> Y: {result}[] {{ Y[] = {expression} }}", device, schedule)(x)


def assert_equal(found, expected):
    np.testing.assert_array_equal(np.asarray(found, np.float64), expected)


def assert_copies_and_touches_nothing_else(copy, shape, device):
    """The output is a window in a larger array, on the device itself."""
    xp = pytest.importorskip("cupy") if device == "gpu" else np
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    window = tuple(slice(128, 128 + extent) for extent in shape)
    around = xp.full(np.add(shape, 256).tolist(), -1, np.float32)
    copy(xp.asarray(x), out=around[window])
    assert_equal(around.get() if device == "gpu" else around, np.pad(x, 128, constant_values=-1))


TAILS = {
    "296_by_128": (COPY, (296,), "Y: split(i, 128) -> io, ii; bind(io, to=block); bind(ii, to=thread)"),
    "296_in_vectors": (COPY, (296,), "Y: split(i, 8, 16) -> io, it, iv; bind(it, to=thread); vectorize(iv)"),
    "48_by_32_by_10": (COPY, (48,), "Y: split(i, 32) -> io, ii; split(ii, 10) -> a, b; bind(b, to=thread)"),
    "48_by_32_outer_by_10": (COPY, (48,), "Y: split(i, 32) -> io, ii; split(io, 10) -> a, b; bind(b, to=block)"),
    "9_columns_in_groups_of_8": (
        COPY_2D,
        (10, 70),
        "Y: tile(i, j, 4, 8) -> io, jo, ii, ji; bind(jo, io, to=block); group(jo, 8)",
    ),
}


@ENDINGS
@pytest.mark.parametrize("name", TAILS)
def test_tails_write_every_element_and_nothing_beyond(name, ending, device):
    text, shape, schedule = TAILS[name]
    assert_copies_and_touches_nothing_else(kernel(text, device, f"{schedule}\n{ending}"), shape, device)


@pytest.mark.parametrize("name", TAILS)
def test_tails_write_every_element_once(name, device):
    """An update in place shows a second write."""
    text, shape, schedule = TAILS[name]
    x = (pytest.importorskip("cupy") if device == "gpu" else np).zeros(shape, np.float32)
    kernel(text.replace("] }", "] + 1 }"), device, schedule)(x, out=x)
    assert (x == 1).all()


@ENDINGS
def test_tails_count_every_term_once(ending, device):
    schedule = f"Y: split(k, 32) -> ko, ki; split(ki, 10) -> a, b\n{ending}"
    assert reduce("sum(X[k] for k)", np.arange(1, 49, dtype=np.float32), "f32", device, schedule) == 1176


@EACH_REDUCTION
def test_a_masked_load_adds_no_term(schedule, device):
    assert reduce("sum(exp(X[k]) for k)", np.zeros(5, np.float32), "f32", device, schedule) == 5
    assert reduce("max(X[k] for k)", np.full(5, -3, np.float32), "f32", device, schedule) == -3


@ENDINGS
@pytest.mark.parametrize("dtype", ["f32", "i32"])
def test_a_partial_warp_sums_all_its_threads(dtype, ending, device):
    x = np.arange(1, 49, dtype=np.float32 if dtype == "f32" else np.int32)
    assert reduce("sum(X[k] for k)", x, dtype, device, f"Y: bind(k, to=thread); threads(48)\n{ending}") == 1176


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 3, 0), (1, 1, 1)])
@pytest.mark.parametrize("dynamic", [(), ("M", "N", "K")], ids=["static", "dynamic"])
def test_sizes_0_and_1(m, n, k, dtype, dynamic, device):
    matmul = nautilus.parse(MATMUL, device=device, dynamic=dynamic)
    out = np.full((m, n), NAN, dtype)
    matmul(np.full((m, k), 3, dtype), np.full((k, n), -2, dtype), out=out)
    assert_equal(out, np.full((m, n), -6 * k))


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_past_2_to_the_31(dynamic):
    import cupy

    rows, columns = 2**15 + 1, 2**16
    x = cupy.zeros((rows, columns), np.uint8)
    x[-1, -1], x[-1, 0] = 7, 3

    def run(signature, statement, array):
        sizes = ["M", "N"] if dynamic and array.ndim == 2 else []  # a dynamic size is below 2**31
        return nautilus.parse(f"def f({signature} {{ {statement} }}", device="gpu", dynamic=sizes)(array)

    y = run("X: u8[M]) -> Y: u8[M]", "Y[i] = X[i] + 1", x.ravel())
    assert (int(y[0]), int(y[-columns]), int(y[-1]), int(y.min())) == (1, 4, 8, 1)
    y = run("X: u8[M, N]) -> Y: u8[N, M]", "Y[j, i] = X[i, j] + 1", x)
    assert (int(y[0, 0]), int(y[0, -1]), int(y[-1, -1]), int(y.min())) == (1, 4, 8, 1)
    assert run("X: u8[M, N]) -> Y: i32[M]", "Y[i] = sum(X[i, j] for j)", x)[-2:].tolist() == [0, 10]
    assert int(run("X: u8[M]) -> Y: i64[]", "Y[] = argmax(X[k] for k)", x.ravel())) == rows * columns - 1


def test_70000_tiles_on_block_y(device):
    schedule = "Y: split(i, 2) -> io, ii; bind(io, to=block.y); bind(j, to=block.x)\nas_written()"
    x = np.arange(280_000, dtype=np.int32).reshape(-1, 2)
    assert_equal(kernel(COPY_2D, device, schedule)(x), x)


def test_more_blocks_than_a_grid_holds_are_refused_with_the_limit():
    with pytest.raises(LimitError, match="2147483647"):
        kernel(COPY, "cpu", "Y: bind(i, to=block.y)").given(T="u8", N=2**31 + 5).source()


@pytest.mark.parametrize("schedule", ["", "R: inline()", "R: compute_root()", "O: split(x, 8)\nR: compute_at(O.xo)"])
def test_a_narrow_stage_is_carried_wide(schedule, device):
    text = "def f(I: u8[N]) -> O: u8[N - 1] {\nR[x] = I[x] + I[x + 1]\nO[x] = R[x] // 2\n}"
    assert_equal(kernel(text, device, schedule)(np.full(20, 200, np.uint8)), [200] * 19)


@EACH_REDUCTION
def test_nan_is_the_maximum_and_a_tie_goes_to_the_first(schedule, device):
    x = np.float32([1, NAN, 3])
    assert np.isnan(reduce("max(X[k] for k)", x, "f32", device, schedule))
    assert reduce("argmax(X[k] for k)", x, "i64", device, schedule) == 1
    assert reduce("argmax(X[k] for k)", np.float32([2, 7, 7]), "i64", device, schedule) == 1


SOFTMAXES = {
    "default": "",
    "apart": "Top, Weight, Total: compute_root()",
    "tiles": "Top, Total: compute_at(Y.i); split(j, 128) -> jo, ji; bind(ji, to=thread)",
    "blocks": "Top, Total: compute_root(); split(j, 128) -> jo, ji; bind(jo, to=block)",
}


@pytest.mark.parametrize(
    ("name", "width"), [*((name, 320) for name in SOFTMAXES), ("default", 256 + 2**12), ("default", 256 + 2**17)]
)
def test_softmax_of_masked_tiles(name, width, device):
    x = np.full((2, width), -INF, np.float32)
    x[0, 256:] = -1000
    y = kernel(example("rows"), device, SOFTMAXES[name], "softmax")(x)
    np.testing.assert_allclose(y[0], [0] * 256 + [1 / (width - 256)] * (width - 256), rtol=2e-5)
    assert np.isnan(y[1]).all()


ATTENTION = """def f(Q: T[S, D], K: T[L, D], V: T[L, D], Bias: f32[S, L]) -> O: T[S, D] {
  Score[i, j] = sum(Q[i, d] * K[j, d] for d) + Bias[i, j]
  Top[i] = max(Score[i, j] for j)
  Weight[i, j] = exp(Score[i, j] - Top[i])
  O[i, d] = sum(Weight[i, j] * V[j, d] for j) / sum(Weight[i, j] for j)
}"""
DECODE = """def f(Q: T[B, S, D], K: T[B, L, D], V: T[B, L, D], Length: i32[B]) -> O: T[B, S, D] {
  Score[b, i, j] = sum(Q[b, i, d] * K[b, j, d] for d)
  Top[b, i] = max(Score[b, i, j] for j < Length[b])
  Weight[b, i, j] = exp(Score[b, i, j] - Top[b, i])
  O[b, i, d] = sum(Weight[b, i, j] * V[b, j, d] for j < Length[b]) / sum(Weight[b, i, j] for j < Length[b])
}"""


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_attention_over_masked_tiles(dtype, device):
    q, k, v = np.ones((64, 64), dtype), np.ones((320, 64), dtype), np.full((320, 64), 100, dtype)
    bias = np.zeros((64, 320), np.float32)
    bias[:, :256], bias[5], v[256:] = -INF, -INF, 3
    expected = np.full((64, 64), 3.0)
    expected[5] = NAN
    np.testing.assert_allclose(kernel(ATTENTION, device)(q, k, v, bias).astype(float), expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize("mask", ["j < Length[b]", "j if j < Length[b]"], ids=["bound", "condition"])
def test_nan_in_a_cache_past_its_length_has_no_effect(mask, queries, dtype, device):
    length = np.int32([1, 70, 160])
    q, k, v = np.ones((3, queries, 64), dtype), np.ones((3, 160, 64), dtype), np.full((3, 160, 64), 3, dtype)
    for b, n in enumerate(length):
        k[b, n:] = v[b, n:] = NAN
    found = kernel(DECODE.replace("j < Length[b]", mask), device)(q, k, v, length)
    np.testing.assert_allclose(found.astype(float), 3, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_division_floors_in_values(dtype, device):
    text = """def f(A: T[N], B: T[N]) -> (Q: T[N], R: T[N], ByLiterals: T[N], OfLiterals: T[N]) {
      Q[i] = A[i] // B[i]
      R[i] = A[i] % B[i]
      ByLiterals[i] = A[i] // 2 * 10 + A[i] % 3
      OfLiterals[i] = -7 // 2 if i < 2 else -7 % 3
    }"""
    found = kernel(text, device)(dtype([-7, -7, 7, -7, -7]), dtype([2, 3, -2, -2, 0]))
    assert_equal(found, [[-4, -3, -4, 3, 0], [1, 2, -1, -1, 0], [-38, -38, 31, -38, -38], [-4, -4, 2, 2, 2]])


@pytest.mark.parametrize("schedule", ["", "Q, R: split(i, 4) -> io, ii; vectorize(ii)", "as_written()"])
def test_division_floors_in_subscripts(schedule, device):
    text = """def f(X: i32[N]) -> (Q: i32[14], R: i32[14]) {
      Q[i] = X[(i - 7) // 2 + 10]
      R[i] = X[(i - 7) % 3 + 10]
    }"""
    quotients, remainders = kernel(text, device, schedule)(np.arange(-10, 10, dtype=np.int32))
    assert quotients.tolist() == [-4, -3, -3, -2, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3]
    assert remainders.tolist() == [2, 0, 1] * 4 + [2, 0]


@EACH_REDUCTION
def test_narrow_sums_accumulate_wide(schedule, device):
    assert reduce("sum(X[k] for k)", np.ones(1600, BF16), "bf16", device, schedule) == 1600
    assert reduce("sum(X[k] for k)", np.ones(300, np.uint8), "i32", device, schedule) == 300


@pytest.mark.parametrize("place", ["", "Mean: compute_root()"], ids=["free", "apart"])
@EACH_REDUCTION
def test_a_variance_does_not_cancel(schedule, place, device):
    text = "def f(X: f32[N]) -> Y: f32[] {\nMean[] = mean(X[k] for k)\nY[] = mean((X[k] - Mean[]) ** 2 for k)\n}"
    assert kernel(text, device, f"{place}\n{schedule}")(np.float32([0, 1, 2, 3]) + 10000) == 1.25


@pytest.mark.parametrize("width", [4, 256])
def test_a_variance_does_not_cancel_in_layernorm(width, device):
    offsets = np.resize(np.float32([0, 1, 2, 3]), (3, width))
    ones = np.ones(width, np.float32)
    found = kernel(example("rows"), device, name="layernorm")(offsets + 10000, ones, 0 * ones, eps=0)
    np.testing.assert_allclose(found, (offsets - 1.5) / 1.25**0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("0.1 * X[i]", np.float64([1]), 0.1),
        ("1e-300 * X[i]", np.float64([1]), 1e-300),
        ("0.1", np.float64([1]), 0.1),
        ("(0.1 + 0.2) * X[i]", np.float64([1]), 0.1 + 0.2),
        ("16777217 * X[i]", np.int32([1]), 16777217),
        ("16777217", np.int32([1]), 16777217),
        ("9007199254740993 * X[i]", np.int64([1]), 9007199254740993),
        ("1e-40 * X[i]", np.float32([1]), np.float32(1e-40)),
        ("X[i] * 1", np.float32([1e-40]), np.float32(1e-40)),
        ("X[i] * 0.5 * 2", np.float32([2**-140]), 2**-140),
    ],
)
def test_literals_are_exact(expression, x, expected, device):
    assert kernel(COPY.replace("X[i]", expression), device)(x).tolist() == [expected]


@pytest.mark.parametrize(
    "names",
    [
        "float threadIdx int x X 权重 i k",
        "nau blockIdx __global__ kernel double void const_ for_",
        "Y N_ X_shared acc tid shared f32_ sum_",
        "é ε Δ é2 _1 __ λ μ",
        "NULL errno linux NAN INFINITY M_PI asm this",
    ],
    ids=["common", "cuda", "generated", "unicode", "macros"],
)
@pytest.mark.parametrize("stored", [False, True], ids=["free", "stored"])
def test_any_name_works(names, stored, device):
    a, b, c, d, e, out, i, k = names.split()
    text = f"""def {d}_({a}: f32[N], {b}: f32[N, N], {c}: f32 = 2) -> {out}: f32[N] {{
      {d}[{i}] = {a}[{i}] * {c}
      {e}[{i}] = sum({b}[{i}, {k}] * {d}[{k}] for {k})
      {out}[{i}] = {e}[{i}] - {d}[{i}]
    }}"""
    schedule = f"{d}, {e}: compute_root()\n{b}: cache(shared, at={e}.{i})" if stored else ""
    found = kernel(text, device, schedule, f"{d}_")(np.float32([1, 2]), np.float32([[1, 2], [3, 4]]))
    assert found.tolist() == [8, 18]


@pytest.mark.parametrize("name", ["float", "main", "exp", "nau", "权重"])
def test_any_name_works_for_a_kernel(name, device):
    assert kernel(COPY.replace("def f", f"def {name}"), device, name=name)(np.float32([1, 2])).tolist() == [1, 2]


@ENDINGS
@pytest.mark.parametrize("copy", ["depth=1", "depth=2, via=load", "depth=3, via=async", "depth=2, via=tma"])
def test_a_shared_buffer_is_reused_by_the_next_iteration(copy, ending, device):
    """The emulator's clocks find a race whatever order it runs the threads in. Both axes end in a tail."""
    schedule = f"""C: tile(i, j, 8, 8) -> io, jo, ii, ji; split(k, 8) -> ko, ki; reorder(io, jo, ko, ii, ji, ki)
         bind(io, to=block); bind(ii, ji, to=thread)
      A, B: cache(shared, at=C.ko, {copy})
      {ending}"""
    a, b = np.arange(13 * 36, dtype=np.float32).reshape(13, 36), np.arange(36 * 20, dtype=np.float32).reshape(36, 20)
    assert_equal(kernel(MATMUL, device, schedule, "matmul")(a, b), a.astype(int) @ b.astype(int))


@ENDINGS
@pytest.mark.parametrize(
    "schedule",
    [
        "Y: split(i, 3, 40) -> io, im, ii; bind(io, to=block); bind(ii, to=thread)\nTotal: compute_at(Y.im)",
        "Y: split(i, 2, 3) -> io, im, ii; bind(io, to=block); bind(ii, to=warp)\n"
        "Total: compute_at(Y.im); bind(k, to=thread)",
        "Y: split(i, 3) -> io, ii; bind(ii, to=warpgroup)\n"
        "Total: compute_at(Y.ii); split(k, 4) -> ko, ki; bind(ko, to=warp); bind(ki, to=thread)",
    ],
    ids=["threads", "warps", "warpgroups"],
)
def test_a_barrier_is_not_under_the_condition_of_a_tail(schedule, ending, device):
    text = """def f(X: i32[M + 1, N]) -> Y: i32[M] {
      Total[i] = sum(X[i, k] for k)
      Y[i] = Total[i] * 2 + Total[i + 1]
    }"""
    x = np.arange(131 * 11, dtype=np.int32).reshape(131, 11)
    assert_equal(kernel(text, device, f"{schedule}\n{ending}")(x), x.sum(1)[:-1] * 2 + x.sum(1)[1:])


def test_a_chain_of_200_stencil_stages_is_not_inlined_exponentially(device):
    def chain(count):
        stages = "\n".join(f"S{n + 1}[x] = S{n}[x] + S{n}[x + 1] - S{n}[x + 2]" for n in range(count))
        return kernel(f"def f(S0: i32[N]) -> S{count}: i32[N - {2 * count}] {{\n{stages}\n}}", device)

    x = expected = np.arange(500, dtype=np.int32) ** 2 % 97
    for _ in range(200):
        expected = expected[:-2] + expected[1:-1] - expected[2:]
    long = chain(200)
    assert_equal(long(x), expected)
    assert len(long.source(x)) < 20 * len(chain(20).source(x))


def test_a_maximum_that_one_thread_of_a_padded_loop_holds_reaches_the_others(device):
    text = """def f(X: f32[2, 6]) -> Y: f32[2, 4] {
      Top[i] = max(X[i, k] for k)
      Y[i, j < 4] = sum(exp(X[i, k] - Top[i]) for k) }"""
    directives = """Y: bind(i, to=block); split(k, 3) -> ko, ki; bind(ki, to=thread); reorder(i, ko, ki, j)
      Top: roll(Y.ko); reverse(i); split(i, 2) -> io, ii; reverse(io); split(ii, 2) -> a, b; vectorize(b)
           tile(k, io, 2, 48) -> c, d, e, g
      as_written()"""
    x = np.log(np.float32([[1, 2, 1, 4, 2, 2], [8, 1, 1, 2, 2, 2]]))
    found = nautilus.parse(scheduled(text, directives, "f"), device=device)(x)
    np.testing.assert_allclose(found, [[3] * 4, [2] * 4], rtol=1e-5)
