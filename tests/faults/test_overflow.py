"""Arithmetic on indices wraps as that on data does. The expected values come from NumPy's int64."""

import numpy as np
import pytest

import nautilus

X = np.arange(100, 400, dtype=np.int64)
INDEX = np.arange(X.size)
A, C = 6364136223846793005, 1442695040888963407
STATE = INDEX * A + C
STEPS = INDEX[:, None] + np.arange(3) * (2**63 - 1)
CASES = {
    f"(i * {A} + {C}) % 7": STATE % 7,
    f"((i * {A} + {C}) * 21 + i) % 7": (STATE * 21 + INDEX) % 7,
    "i * 2654435761 * 2246822519 // 1000": INDEX * 2654435761 * 2246822519 // 1000,
    f"i * {2**62} // {2**62}": INDEX * 2**62 // 2**62,
    f"i * {2**62} > 0": INDEX * 2**62 > 0,
    f"max(i + {2**63 - 9}, 0)": np.maximum(INDEX + (2**63 - 9), 0),
    f"X[(i * {A} + {C}) % 200 + 1]": X[STATE % 200 + 1],
    f"sum(pad(X[i + s * {2**63 - 1}], 0) for s < 3)": np.where((STEPS >= 0) & (STEPS < 300), STEPS + 100, 0).sum(1),
}


@pytest.mark.parametrize("dynamic", [(), ("N",)], ids=["static", "dynamic"])
def test_a_hash_of_an_index_wraps(dynamic, device):
    outputs = ", ".join(f"Y{n}: i64[N]" for n in range(len(CASES)))
    stages = "\n".join(f"Y{n}[i] = {value}" for n, value in enumerate(CASES))
    kernel = nautilus.parse(
        f"def f(X: i64[300], Z: i64[N]) -> ({outputs}) {{ {stages} }}", device=device, dynamic=dynamic
    )
    for found in (kernel(X, X), kernel.reference(X, X)):
        assert [text for text, own in zip(CASES, found, strict=True) if (own != CASES[text]).any()] == []


@pytest.mark.parametrize("subscript", ["i << 70", "9223372036854775807", "i - 9223372036854775807", "i * 2**62"])
def test_a_stage_is_not_read_where_the_length_of_its_region_would_wrap(subscript):
    text = f"def f(X: f32[4]) -> Y: f32[4] {{ Total[j] = sum(X[k] * j for k); Y[i] = Total[{subscript}] }}"
    with pytest.raises(nautilus.ProgramError, match="of Total has no limit that can be shown"):
        nautilus.parse(text)


@pytest.mark.parametrize(
    "schedule", ["", "Y: split(r, 4) -> ro, ri\nX: cache(shared, at=Y.ro)"], ids=["free", "cached"]
)
def test_a_cache_of_a_whole_axis_has_no_zeros_for_pad(schedule, device):
    """A subscript in i32 may wrap, so it has no bounds, and the cache holds exactly the axis."""
    text = "def f(X: f32[3]) -> Y: f32[5] { Y[i] = sum(pad(X[i32(i) + r - 4], 0) * (r + 1) for r < 8) }"
    found = nautilus.parse(f"{text}\nschedule f {{ {schedule} }}", device=device)(np.float32([1, 10, 100]))
    assert found.tolist() == [765, 654, 543, 432, 321]


@pytest.mark.parametrize("dynamic", [(), ("N",)], ids=["static", "dynamic"])
def test_a_power_of_an_index_wraps(dynamic, device):
    i = np.arange(56_000)
    cases = {"i * i * i * i % 7": i**4 % 7, "(i + 1) ** 4 // 3": (i + 1) ** 4 // 3, "i ** 3 * i > 0": i**4 > 0}
    outputs = ", ".join(f"Y{n}: i64[N]" for n in range(len(cases)))
    stages = "\n".join(f"Y{n}[i] = {value}" for n, value in enumerate(cases))
    kernel = nautilus.parse(f"def f(Z: i64[N]) -> ({outputs}) {{ {stages} }}", device=device, dynamic=dynamic)
    assert [text for text, own in zip(cases, kernel(i), strict=True) if (own != cases[text]).any()] == []


def test_a_small_power_is_still_a_subscript(device):
    kernel = nautilus.parse("def f(X: i64[300]) -> Y: i64[6] { Y[i] = X[i * i * i + 1] }", device=device)
    assert kernel(X).tolist() == X[np.arange(6) ** 3 + 1].tolist()


@pytest.mark.parametrize("placed", ["", "H: compute_root()", "H: inline()"])
@pytest.mark.parametrize("dynamic", [(), ("N",)], ids=["static", "dynamic"])
def test_a_hash_wraps_across_stages(placed, dynamic, device):
    text = "def f(X: i64[N]) -> Y: i64[N] { H[i] = i * 2654435761; Y[i] = X[H[i] * 2246822519 % N] }"
    kernel = nautilus.parse(f"{text}\nschedule f {{ {placed} }}", device=device, dynamic=dynamic)
    np.testing.assert_array_equal(kernel(X), X[INDEX * 2654435761 * 2246822519 % X.size])


@pytest.mark.parametrize(
    "value",
    [
        "sum(X[k] for k if k <= i and i - k < limit)",
        "sum(X[k] for k if i - limit < k <= i)",
        "sum(X[k] for k in i - limit..i + 1)",
        "sum(X[k] for k if abs(i - k) <= limit and k <= i)",
        "sum(X[k] for k < min(i32(i) + 1, limit))",
    ],
)
def test_the_largest_integer_is_no_limit(value, device):
    kernel = nautilus.parse(f"def f(X: i64[N], limit: i64) -> Y: i64[N] {{ Y[i] = {value} }}", device=device)
    for run in (kernel, kernel.reference):
        np.testing.assert_array_equal(run(X, limit=2**63 - 1), X.cumsum())


def test_a_window_from_an_i64_scalar_still_shortens_its_loop():
    text = "def f(X: f32[4096], w: i64) -> Y: f32[4096] { Y[i] = sum(X[k] * i for k if i - w < k <= i) }"
    (first,) = [line for line in nautilus.parse(text).emit("tile").splitlines() if ".first = " in line]
    assert "- w" in first


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        ("sum(X[n] for n)", [2**30 * 40] * 40),
        ("sum(X[n] for n < i + 1)", [2**30 * (i + 1) for i in range(40)]),
        ("sum(X[n] for n if X[n] % 7 == i)", [2**30 * 40 * (i == 2**30 % 7) for i in range(40)]),
        ("prod(X[n] for n < 2)", [2**60] * 40),
    ],
)
def test_reductions_of_integers_are_wide(value, wanted, device):
    kernel = nautilus.parse(f"def f(X: i32[N]) -> Y: i64[N] {{ Y[i] = {value} }}", device=device)
    for run in (kernel, kernel.reference):
        assert run(np.full(40, 2**30, np.int32)).tolist() == wanted


def test_a_sum_that_fits_32_bits_is_computed_in_them():
    kernel = nautilus.parse("def f(X: u8[N]) -> Y: f32[] { Y = sum(X[n] for n) }")
    assert "# u8" in kernel.given(N=2**23).emit("algorithm")
    assert "# i64" in kernel.given(N=2**24).emit("algorithm")


def test_a_dynamic_product_of_bytes_is_wide_only_where_it_must_be(device):
    text = "def f(A: i8[K], B: i8[K]) -> Y: i64[] { Y = sum(A[k] * B[k] for k) }"
    kernel = nautilus.parse(text, device=device, dynamic=["K"])
    for length in (131_071, 131_072):
        a = np.full(length, -128, np.int8)
        assert kernel(a, a) == 2**14 * length


def test_a_long_chain_converts_from_left_to_right(device):
    chain = " + ".join(["X[i]"] + ["B[i]"] * 70)
    kernel = nautilus.parse(f"def f(X: i64[N], B: i32[N]) -> Y: i64[N] {{ Y[i] = {chain} }}", device=device)
    assert kernel(np.int64([1]), np.int32([2**30])).tolist() == [70 * 2**30 + 1]


def test_a_short_loop_from_data_is_not_balanced_over_all_integers():
    text = "def f(U: i32[70]) -> Y: i64[70] { Y[i] = sum(k * 3 for k in U[i]..U[i] + 3) }"
    assert "balance" not in nautilus.parse(text).schedule()


def test_a_loop_whose_end_has_wrapped_is_empty(device):
    text = f"def f(X: i64[300]) -> Y: i64[] {{ Y = sum(1 for k in {2**63 - 1}..{2**63 - 1} + 3) }}"
    assert nautilus.parse(text, device=device)(X) == 0


def test_short_loops_from_distant_starts_take_only_their_own_terms(device):
    text = "def f(U: i32[N]) -> Y: i64[N] { Y[i] = sum(k for k in i64(U[i])..i64(U[i]) + 3) }"
    starts = np.int32([-(2**31), 0, 2**31 - 1, 5])
    assert nautilus.parse(text, device=device)(starts).tolist() == [3 * start + 3 for start in starts.tolist()]


def test_an_argmin_with_no_terms_does_not_read_where_its_loop_starts(device):
    text = """def f(A: i64[N]) -> Y: i64[N] {
      Start[i] = A[i] + i
      Y[i] = argmin(A[0] for k in Start[i]..Start[i] + 3 if N < 0)
    }"""
    assert nautilus.parse(text, device=device)(np.arange(3)).tolist() == [-1, -1, -1]
