"""Updates as kernels: right against NumPy, and copied only where old values would be lost."""

import random
import re

import numpy as np
import pytest
from support import assert_close, check, example, inputs_of, kernels_in, space_of

import nautilus
from nautilus.runtime.nvrtc import ptx
from nautilus.schedule.printer import print_schedule
from nautilus.targets import TARGETS

HEAD = "def f(X: f32[N, N], Z: f32[N, N], At: i64[N], k: i64 = 3)"


def put(array, rows, values):
    array, is_inside = array.copy(), (rows >= 0) & (rows < len(array))
    array[rows[is_inside]] = values[is_inside]
    return array


def stencil(x):
    return x + np.pad(x, ((1, 0), (0, 0)))[:-1]


def assigned(x, place, values):
    x = x.copy()
    x[place] = values
    return x


# The outputs and the body; the results by NumPy; and the updates that are copied.
CASES = {
    "elementwise": ("X' { X'[i, j] = X[i, j] * Z[j, i] }", lambda x, z, at: x * z.T, []),
    "rows": ("X' { X'[i, j] = X[i, j] - max(X[i, c] for c) }", lambda x, z, at: x - x.max(1)[:, None], []),
    "columns": ("X' { X'[i, j] = X[i, j] - sum(X[r, j] for r) }", lambda x, z, at: x - x.sum(0), []),
    "everything": ("X' { X'[i, j] = X[i, j] - sum(X[r, c] for r, c) }", lambda x, z, at: x - x.sum(), []),
    "scan": ("X' { X'[i, j] = sum(X[i, c] for c < j + 1) }", lambda x, z, at: x.cumsum(1), []),
    "product added": ("X' { X'[i, j] = X[i, j] + sum(Z[i, c] * Z[c, j] for c) }", lambda x, z, at: x + z @ z, []),
    "old beside new": (
        "(X', Y: f32[N, N]) { X'[i, j] = X[i, j] + 1; Y[i, j] = X[j, i] }",
        lambda x, z, at: (x + 1, x.T),
        None,
    ),
    "old after new": (
        "(X', Z') { X'[i, j] = X[i, j] + 1; Z'[i, j] = X'[i, j] * X[i, j] + Z[i, j] }",
        lambda x, z, at: (x + 1, (x + 1) * x + z),
        [],
    ),
    "swap": ("(X', Z') { X'[i, j] = Z[i, j]; Z'[i, j] = X[i, j] }", lambda x, z, at: (z, x), None),
    "transpose": ("X' { X'[i, j] = X[j, i] }", lambda x, z, at: x.T, ["X'"]),
    "stencil": ("X' { X'[i, j] = X[i, j] + pad(X[i - 1, j], 0) }", lambda x, z, at: stencil(x), ["X'"]),
    "square": ("X' { X'[i, j] = sum(X[i, c] * X[c, j] for c) }", lambda x, z, at: x @ x, ["X'"]),
    "rows from data": ("X' { X'[At[n], j] = Z[n, j] }", lambda x, z, at: put(x, at, z), []),
    "named subscript": ("X' { To[n] = At[n] + 1; X'[To[n], j] = Z[n, j] }", lambda x, z, at: put(x, at + 1, z), []),
    "guarded subscript": (
        "X' { X'[pad(At[n - 1], -1), j] = Z[n, j] }",
        lambda x, z, at: put(x, np.r_[-1, at[:-1]], z),
        [],
    ),
    "product scattered": (
        "X' { X'[At[n], j] = sum(Z[n, c] * Z[c, j] for c) }",
        lambda x, z, at: put(x, at, z @ z),
        None,
    ),
    "one row": ("X' { X'[k, j] = 2 * pad(X[3, j], 0) }", lambda x, z, at: assigned(x, 3, 2 * x[3]), None),
    "first rows": ("X' { X'[i < 2, j] = -pad(X[i, j], 0) }", lambda x, z, at: assigned(x, slice(2), -x[:2]), []),
    "beyond the end": ("X' { X'[i < N + 5, j] = i }", lambda x, z, at: np.indices(x.shape)[0] * 1.0, []),
    "one element": ("X' { X'[N - 1, 0] = 7 }", lambda x, z, at: assigned(x, (-1, 0), 7), []),
    "diagonal": ("X' { X'[i, i] = X[i, i] + 1 }", lambda x, z, at: x + np.eye(len(x)), []),
    "shifted": ("X' { X'[n + k, j] = X[n, j] }", lambda x, z, at: assigned(x, slice(3, None), x[:-3]), ["X'"]),
    "added at rows": (
        "X' { X'[At[n], j] = pad(X[At[n], j], 0) + 1 }",
        lambda x, z, at: put(x, at, x[at % len(x)] + 1),
        ["X'"],
    ),
    "updated subscripts": (
        "(X', At') { At'[n] = At[n] + 1; X'[At[n], j] = Z[n, j] }",
        lambda x, z, at: (put(x, at, z), at + 1),
        ["X'"],
    ),
    "computed subscripts": (
        "X' { X'[i, argmax(Z[i, c] for c)] = 9 }",
        lambda x, z, at: assigned(x, (np.arange(len(x)), z.argmax(1)), 9),
        ["X'"],
    ),
    "read afterwards": (
        "(X', Y: f32[N]) { X'[At[n], j] = Z[n, j]; Y[j] = sum(X'[r, j] - X[r, j] for r) }",
        lambda x, z, at: (put(x, at, z), (put(x, at, z) - x).sum(0)),
        ["X'"],
    ),
}


def arguments(size, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.integers(-4, 5, (2, size, size)).astype(np.float32)
    return x, z, rng.permutation(size + 4)[:size] - 2


def copied(kernel, *arrays):
    return [note.split()[0] for note in kernel.explain(*arrays).notes if "then copied" in note]


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize("name", CASES)
def test_an_update_is_right_and_copied_only_if_it_must_be(name, dynamic, device):
    body, formula, copies = CASES[name]
    kernel = nautilus.parse(f"{HEAD} -> {body}", device=device, dynamic=dynamic)
    for size in (136, 7) if dynamic else (136,):
        arrays = arguments(size)
        expected = formula(*(array.copy() for array in arrays))
        assert_close(kernel.reference(*arrays), expected)
        assert_close(kernel(*arrays), expected)
    if copies is not None:
        # A small dynamic product splits its sum, and the kernel that merges the parts needs no copy.
        assert copied(kernel, *arguments(1032 if dynamic else 136)) == copies


@pytest.mark.parametrize("name", ["rows", "transpose", "rows from data", "shifted"])
@pytest.mark.parametrize("view", [np.s_[1:38, 2:39], np.s_[37:0:-1, 73::-2]])
def test_a_strided_array_is_updated_and_its_gaps_are_not(name, view, device):
    body, formula, _ = CASES[name]
    (x, z, at), whole = arguments(37), np.full((80, 40), 99, np.float32).T
    whole[view] = x
    expected = assigned(whole, view, formula(x, z, at))
    nautilus.parse(f"{HEAD} -> {body}", device=device)(whole[view], z, at)
    np.testing.assert_array_equal(whole, expected)


def test_of_two_values_for_one_element_one_wins_and_readers_see_that_one(device):
    (x, z, _), at = arguments(64), np.arange(64) % 2
    z += 10 * np.arange(64, dtype=np.float32)[:, None]
    added = nautilus.parse(f"{HEAD} -> X' {{ X'[At[n], j] = pad(X[At[n], j], 0) + Z[n, j] }}", device=device)
    found = added(x.copy(), z, at) - x
    assert all((found[row] == z[row::2]).any(0).all() for row in (0, 1)) and not found[2:].any()
    read = f"{HEAD} -> (X', Y: f32[N, N]) {{ X'[At[n], j] = Z[n, j]; Y[i, j] = X'[i, j] }}"
    np.testing.assert_array_equal(*nautilus.parse(read, device=device)(x, z, at))


def test_empty_arrays_are_left_alone(device):
    text = "def f(X: f32[S, 2], New: f32[N, 2], At: i32[N]) -> X' { X'[At[n], d] = New[n, d] + pad(X[0, d], 0) }"
    for dynamic in ((), ("S", "N")):
        kernel = nautilus.parse(text, device=device, dynamic=dynamic)
        for slots, count in ((0, 3), (3, 0), (0, 0)):
            x, new, at = np.ones((slots, 2), np.float32), np.ones((count, 2), np.float32), np.zeros(count, np.int32)
            np.testing.assert_array_equal(kernel.reference(x, new, at), np.ones((slots, 2)))
            np.testing.assert_array_equal(kernel(x, new, at), np.ones((slots, 2)))


def test_a_tensor_with_no_axes_is_updated_after_all_have_read_it(device):
    text = "def f(X: f32[N], Step: i32[]) -> (X', Step') { Step' = Step + 1; X'[i] = X[i] * Step' + Step }"
    x, step = np.ones(9000, np.float32), np.array(4, np.int32)
    nautilus.parse(text, device=device)(x, step)
    assert step == 5 and (x == 9).all()


def test_called_from_another_def_an_update_is_an_ordinary_value(device):
    text = f"""{HEAD} -> X' {{ X'[At[n], j] = Z[n, j] }}
    def twice(X: f32[N, N]) -> X' {{ X'[i, j] = 2 * X[i, j] }}
    def value(A: f32[N, N], B: f32[N, N], To: i64[N]) -> Y: f32[N, N] {{ C = twice(A); Y = f(C, A, To) }}
    def passed(A: f32[N, N], B: f32[N, N], To: i64[N]) -> A' {{ A' = f(A, B, To) }}
    def crossed(A: f32[N, N], B: f32[N, N], To: i64[N]) -> B' {{ B' = f(A, B, To) }}"""
    x, z, at = arguments(40)
    np.testing.assert_array_equal(nautilus.parse(text, "value", device=device)(x, z, at), put(2 * x, at, x))
    np.testing.assert_array_equal(x, arguments(40)[0])
    passed = nautilus.parse(text, "passed", device=device)
    np.testing.assert_array_equal(passed(x.copy(), z, at), put(x, at, z))
    assert kernels_in(passed.source(x, z, at)) == 1
    np.testing.assert_array_equal(nautilus.parse(text, "crossed", device=device)(x, z.copy(), at), put(x, at, z))


def test_a_kernel_that_reads_old_values_goes_first(device):
    for outputs in ("X', Y: f32[N, N]", "Y: f32[N, N], X'"):
        for body in ("X'[i, j] = X[i, j] + 1; Y[i, j] = X[j, i]", "Y[i, j] = X[j, i]; X'[i, j] = X[i, j] + 1"):
            text = f"{HEAD} -> ({outputs}) {{ {body} }} schedule f {{ X', Y: compute_root() }}"
            kernel, (x, z, at) = nautilus.parse(text, device=device), arguments(40)
            assert_close(kernel(x.copy(), z, at), (x + 1, x.T) if outputs[0] == "X" else (x.T, x + 1))
            assert copied(kernel, x, z, at) == []


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("value", ["X[i, j] - X[i, 0]", "X[i, N - 1 - j]", "X[i, (j + N // 2) % N] * 2 - X[i, j]"])
def test_a_row_that_one_block_has_needs_no_copy(value, dtype, device):
    text = f"def f(X: T[M, N]) -> X' {{ X'[i, j] = {value} }}"
    given = {"M": 37, "N": 256, "T": dtype}
    assert kernels_in(check(text, device=device, **given)) == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [("C'[i, j]", "C[i, j] + "), ("A'[i, j]", ""), ("C'[M - 1 - i, j]", ""), ("A'[i, j]", "C[i, j] + A[i, j] + ")],
)
@pytest.mark.parametrize("sketch", ["mma", "wgmma"])
def test_products_on_tensor_cores_update_in_place(left, right, sketch, device):
    text = f"""def f(C: bf16[M, N], A: bf16[M, N], B: bf16[N, N]) -> {left[:2]} {{
      {left} = {right}sum(A[i, k] * B[j, k] for k)
    }}"""
    given, rng = {"M": 300, "N": 128}, random.Random(left + right)
    problem, space = space_of(f"{text} schedule f {{ {left[:2]}{'_sum' * bool(right)}: tensorize({sketch}) }}", **given)
    for candidate in (space.default, space.sample(rng), space.sample(rng)):
        check(f"{text}\n{print_schedule(space.schedule(candidate), problem)}", device=device, **given)


def test_threads_wait_for_each_others_reads(device):
    text = f"""{HEAD} -> X' {{ X'[i, j] = X[i, N - 1 - j] }}
    schedule f {{ X': bind(i, to=block); X: cache(shared, at=X'.i) }}"""
    kernel, (x, z, at) = nautilus.parse(text, device=device), arguments(136)
    np.testing.assert_array_equal(kernel(x.copy(), z, at), x[:, ::-1])
    assert copied(kernel, x, z, at) == []
    text = f"""{HEAD} -> (X', Y: f32[N, N]) {{ Y[i, j] = X[i, N - 1 - j]; X'[i, j] = X[i, j] + 1 }}
    schedule f {{ Y: bind(i, to=block); X': compute_with(Y.i) }}"""
    kernel = nautilus.parse(text, device=device)
    assert_close(kernel(x.copy(), z, at), (x + 1, x[:, ::-1]))
    assert copied(kernel, x, z, at) == []


@pytest.mark.parametrize(
    "schedule",
    ["X'_sum: split(c, 32) -> co, ci; bind(co, to=block)", "X': split(i, 32) -> io, ii; bind(io, to=launch)"],
)
def test_split_reductions_and_launch_loops_keep_old_values(schedule, device):
    text = f"{HEAD} -> X' {{ X'[i, j] = X[j, i] + sum(X[i, c] * Z[c, j] for c) }} schedule f {{ {schedule} }}"
    x, z, at = arguments(72)
    np.testing.assert_array_equal(nautilus.parse(text, device=device)(x.copy(), z, at), x.T + x @ z)


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize("has_nan", [False, True])
def test_a_fallback_starts_from_the_old_values(has_nan, dynamic, device):
    text = """def f(C: f32[N, N], A: bf16[N, N], B: bf16[N, N], Last: f32[2, N]) -> (C', Last') {
      C'[i, j] = C[i, j] + sum(A[i, k] * B[k, j] for k < i + 1)
      Last'[1, j] = pad(C'[5, j], 0)
    }
    schedule f { C'_sum: tensorize(mma) }"""
    c, a, b, last = inputs_of(text, N=64)
    b[40, 3] = np.nan if has_nan else 0
    kernel = nautilus.parse(text, device=device, dynamic=dynamic)
    assert "_fallback" in kernel.source(c, a, b, last)
    expected = c + np.tril(a.astype(np.float32)) @ np.nan_to_num(b.astype(np.float32))
    expected[40:, 3] += b[40, 3]
    expected = expected, assigned(last, 1, expected[5])
    assert_close(kernel(c, a, b, last), expected)
    assert "C' is computed into a workspace and then copied: a checked sum" in " ".join(
        kernel.explain(c, a, b, last).notes
    )


@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_adamw_is_one_kernel_with_whole_vectors_and_coherent_loads(dynamic):
    kernel = nautilus.parse(example("updates"), "adamw", dynamic=dynamic).given(N=1 << 24)
    code, report = kernel.emit("kernel"), kernel.explain()
    assert len(report.kernels) == 1 and report.workspace_bytes == 0 and "sync" not in code
    assert re.findall(r"__restrict__ (\w+)", code) == ["Step", "G"]
    for name in "PMV":
        assert re.search(rf"load_vector<4>\(\w+, {name}_new \+", code) and f"store_vector<4>({name}_new +" in code
    vectors = re.findall(r"ld\.global(\.nc)?\.v4", ptx(kernel.source(), TARGETS["sm_90a"]))
    assert vectors.count("") >= 3 * vectors.count(".nc") / 2 > 0


def test_appending_costs_the_same_in_any_cache():
    kernel = nautilus.parse(example("updates"), "append_keys").given(N=256, G=8, D=128)
    small, large = (kernel.given(S=slots).explain() for slots in (1 << 10, 1 << 24))
    assert len(large.kernels) == 1 and large.workspace_bytes == 0
    assert (large.floor_bytes, large.kernels[0].tiles) == (small.floor_bytes, small.kernels[0].tiles)
    assert "store_vector<4>(Cache_new" in kernel.given(S=1 << 24, N=4096).source()


@pytest.mark.parametrize("columns", [64, 4096, 200_000])
def test_rows_of_any_length_need_no_copy(columns):
    assert copied(nautilus.parse(example("updates"), "normalize_rows").given(M=512, N=columns, T="bf16")) == []


@pytest.mark.parametrize("dynamic", [(), ("B", "S", "N")])
@pytest.mark.parametrize(
    ("statement", "dtype", "index"),
    [
        ("X'[b, At[b, n]] = New[b, n]", "bool", "u8"),
        ("X'[At[b, n] % B, At[b, n] // B] = New[b, n]", "f16", "i32"),
        ("X'[b < 2, edge(At[b, n]) * 3] = edge(New[b, n])", "i8", "u64"),
        ("X'[0, At[b, n] << 62 >> 62] = 0.1", "f64", "i64"),
        ("X'[b, b] = b", "bf16", "i16"),
    ],
)
def test_a_patch_in_place_equals_its_value_in_another_def(statement, dtype, index, dynamic, device):
    head = f"(X: {dtype}[B, S], New: {dtype}[B, N], At: {index}[B, N])"
    text = f"def f{head} -> X' {{ {statement} }} def g{head} -> Y: {dtype}[B, S] {{ Y = f(X, New, At) }}"
    x, new, at = inputs_of(text, "f", B=5, S=50, N=7)
    at[...] = np.random.default_rng(0).permutation(at.size).reshape(at.shape) * 2 - 3
    patch, value = (nautilus.parse(text, name, device=device, dynamic=dynamic) for name in "fg")
    expected = patch.reference(x, new, at)
    assert (expected != x).any()
    assert_close(value(x, new, at), expected)
    assert_close(patch(x, new, at), expected)
