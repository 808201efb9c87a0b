"""`uniform` and `normal`: their bits, their distributions, and what they cost."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from support import check, kernels_in, problem_of, scheduled

import nautilus
from nautilus.lang.compare import tolerances
from nautilus.lang.ir.random import _fma, normal, philox, uniform
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS
from nautilus.tuners.cost.arithmetic import arithmetic_of

DROPOUT = """def dropout(X: T[M, N], Seed: u64[], p: f32 = 0.1) -> Y: T[M, N] {
  Y[i, j] = X[i, j] / (1 - p) if uniform(Seed, i, j) >= p else 0
}"""
SEED = np.array(2**64 - 12345, np.uint64)
# The known answers of Philox4x32-10 that its authors publish with Random123: the counter, the key and the result.
KNOWN = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def joined(words):
    """Numbers of 64 bits, from pairs of words with the lower one first."""
    return np.array([int(word, 16) for word in words.split()], "<u4").view("<u8")


def words_of(start, *integers):
    """The words for some arguments, as the language defines them, with Python's integers."""
    stream = start
    for integer in integers[1:-1]:
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            stream %= 2**64
            stream = (stream ^ stream >> shift) * factor
        stream += integer
    last = (integers[-1] + 2**63) % 2**64 - 2**63
    parts = integers[0] if len(integers) > 1 else 0, last // 4, stream
    return [int(word[0]) for word in philox(*(np.array([x % 2**64], np.uint64) for x in parts))]


def uniform_of(*integers):
    return (words_of(len(integers), *integers)[integers[-1] % 4] >> 8) / 2**24


def normal_of(*integers):
    length, turn = words_of(-len(integers), *integers)[integers[-1] & 2 :][:2]
    angle = math.pi * ((turn + 2**30) % 2**31 - 2**30 + 0.5) / 2**31 + math.pi * (turn >> 31)
    radius = math.sqrt(-2 * math.log(float(np.float32(length | 1)) / 2**32))
    return radius * (math.sin if integers[-1] % 2 else math.cos)(angle)


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN)
def test_philox_gives_the_published_answers(counter, key, result):
    found = philox(joined(key), joined(counter)[:1], joined(counter)[1:])
    assert " ".join(f"{int(word[0]):08x}" for word in found) == result


def test_a_kernel_gives_the_published_answers(device):
    """The third has a counter that no index reaches. The hash of three arguments adds a constant to the second."""
    text = """def f(Key: u64[], High: u64[], Low: i64[]) -> Y: f32[4] {
      Y[j] = uniform(Key, High - 2185194620014831856, 4 * Low + j)
    }"""
    kernel = nautilus.parse(text, device=device)
    for counter, key, result in KNOWN[:2]:
        low, high = joined(counter)
        found = kernel(np.array(joined(key)[0]), np.array(high), np.array(low).view(np.int64))
        assert (found * 2**24).tolist() == [int(word, 16) >> 8 for word in result.split()]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6])
def test_all_bits_of_all_arguments_count_as_defined(count, device):
    rng = np.random.default_rng(count)
    edges = np.array([0, 1, -1, -4, -5, 2**31, 2**32, 2**63 - 1, -(2**63)], np.int64)
    values = np.concatenate([rng.choice(edges, (64, count)), rng.integers(-(2**63), 2**63, (64, count))])
    listed = ", ".join(f"A[i, {at}]" for at in range(count))
    text = f"def f(A: T[N, {count}]) -> (U: f32[N], Z: f32[N]) {{ U[i] = uniform({listed}); Z[i] = normal({listed}) }}"
    kernel = nautilus.parse(text, device=device)
    for array in map(values.astype, ("i8", "u8", "i4", "u4", "i1") if count == 3 else ("i8", "u8")):
        u, z = kernel(array)
        assert u.tolist() == [uniform_of(*row) for row in array.tolist()]
        np.testing.assert_allclose(z, [normal_of(*row) for row in array.tolist()], rtol=0, atol=2e-6)
        assert [x.tolist() for x in kernel.reference(array)] == [u.tolist(), z.tolist()]


def test_literals_scalars_and_arithmetic_that_wraps(device):
    text = """def f(seed: u64, k: i64) -> Y: f32[4, 9] {
      Hash[j] = j * 0x7000000000000001
      Y[i, j] = (uniform(seed, k + j) if i == 0 else uniform(-3, Hash[j]) if i == 1
                 else uniform(0xFFFFFFFFFFFFFFFF, 5) if i == 2 else uniform(k, 4 - j))
    }"""
    kernel, seed, k = nautilus.parse(text, device=device), 2**64 - 2, 2**63 - 3
    rows = [[(seed, k + j), (-3, j * 0x7000000000000001), (-1, 5), (k, 4 - j)] for j in range(9)]
    expected = [[uniform_of(*integers) for integers in row] for row in rows]
    assert kernel(seed=seed, k=k).T.tolist() == kernel.reference(seed=seed, k=k).T.tolist() == expected


@pytest.mark.parametrize(
    ("directives", "dynamic", "columns"),
    [
        ("", (), 1024),
        ("", (), 1021),
        ("", ("M", "N"), 1024),
        ("", ("M", "N"), 7),
        ("Y: split(j, 6) -> jo, ji; bind(jo, to=block); bind(i, to=thread)", (), 100),
        ("Z: compute_root()", (), 100),
    ],
)
def test_every_schedule_draws_the_bits_of_the_reference(directives, dynamic, columns, device):
    text = """def f(Seed: u64[]) -> Y: f32[M, N] {
      Z[i, j] = normal(Seed, i, j)
      Y[i, j] = Z[i, j] + uniform(Seed, i, j - 2)
    }"""
    kernel = nautilus.parse(scheduled(text, directives, "f"), device=device, dynamic=dynamic).given(M=40, N=columns)
    i, j = np.ogrid[:40, :columns]
    np.testing.assert_array_equal(kernel(SEED), normal(SEED, i, j) + uniform(SEED, i, j - 2), strict=True)


ATTENTION = """def f(Q: bf16[2, 128, 64], K: bf16[2, 128, 64], V: bf16[2, 128, 64], S: u64[]) -> O: bf16[2, 128, 64] {
  Score[h, i, j] = sum(Q[h, i, d] * K[h, j, d] for d) / 8
  Top[h, i] = max(Score[h, i, j] for j)
  Weight[h, i, j] = exp(Score[h, i, j] - Top[h, i])
  Kept[h, i, j] = 2 * Weight[h, i, j] if uniform(S, h, i, j) >= 0.5 else 0
  O[h, i, d] = sum(Kept[h, i, j] * V[h, j, d] for j) / sum(Weight[h, i, j] for j)
}"""


def test_attention_with_dropout_is_one_kernel_on_tensor_cores(device):
    schedule = nautilus.parse(ATTENTION.replace("[2, 128", "[64, 2048"), target="sm_90a").schedule()
    source = check(f"{ATTENTION}\n{schedule}", device=device)
    assert kernels_in(source) == 1
    assert "mma" in source


@pytest.mark.parametrize(
    "value",
    [
        "sum(X[k] for k < i64(uniform(1, i) * 64) % 40)",
        "sum(X[k] for k if i64(uniform(1, k) * 32) == i)",
        "sum(X[k] * round(normal(1, k)) for k < i + 1)",
        "argmax(uniform(1, i, k) for k < 300)",
        "pad(X[i + i64(normal(1, i))], 0)",
    ],
)
def test_bounds_conditions_and_subscripts_may_be_random(value, device):
    check(f"def f(X: f32[40]) -> Y: f32[40] {{ Y[i] = {value} }}", device=device)


def test_the_reference_rounds_a_multiply_add_once():
    """The exact sum lies just off a tie of f32, and a sum in f64 would land on it."""
    a, b, c = np.float32([1 + 2**-23]), np.float32(2**-24 - 2**-47), np.float32(1 + 2**-23)
    exact = Fraction(float(a[0])) * Fraction(float(b)) + Fraction(float(c))
    assert 0 < Fraction(float(c) + 2**-24) - exact < Fraction(1, 2**60)
    assert _fma(a, b, c) == c != np.float32(float(a[0]) * float(b) + float(c))


def test_dropout_and_its_gradient_drop_the_same_elements(device):
    forward, ones = nautilus.parse(DROPOUT, device=device), np.ones((64, 256), np.float32)
    y = forward(ones, SEED, p=0.75)
    assert set(y.ravel()) == {0, 4}
    assert abs((y == 0).mean() - 0.75) < 0.015
    np.testing.assert_array_equal(forward.given(T="f32").gradient("X")(ones, SEED, 3 * ones, p=0.75), 3 * y)
    assert (forward(ones, SEED + np.uint64(1), p=0.75) != y).mean() > 0.3
    assert tolerances(problem_of(DROPOUT, M=64, N=256, T="f32")[0].algorithm)["Y"].ties == 0


@pytest.mark.parametrize("arguments", ["Seed + (i - 3), i", "s, k + i", "u32(7) * i, i64(X[i] * 0), -i", "-1, u8(i)"])
def test_a_gradient_draws_with_the_same_arguments(arguments):
    text = f"def f(X: f32[N], Seed: u64[], s: u64, k: i32) -> Y: f32[N] {{ Y[i] = X[i] * normal({arguments}) }}"
    forward, ones = nautilus.parse(text).given(s=2**64 - 1, k=2**31 - 2), np.ones(8, np.float32)
    expected = forward.reference(ones, SEED)
    assert len(set(expected)) == 8
    np.testing.assert_array_equal(forward.gradient().reference(ones, SEED, ones), expected)


def _distance(probabilities):
    """Kolmogorov and Smirnov's statistic, which exceeds 1.95 once in a thousand samples."""
    ordered = np.sort(probabilities.ravel())
    return np.abs(ordered - (np.arange(ordered.size) + 0.5) / ordered.size).max() * math.sqrt(ordered.size)


@pytest.mark.parametrize("position", range(4))
def test_the_distributions_are_right_along_each_argument(position):
    count = 1 << 18
    arguments = [np.arange(count) if at == position else 1 for at in range(4)]
    u, z = uniform(*arguments).astype(np.float64), normal(*arguments).astype(np.float64)
    assert 0 <= u.min() < u.max() < 1
    assert _distance(u) < 1.95
    assert _distance(np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2) < 1.95
    for power, moment, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs((z**power).mean() - moment) < 4 * math.sqrt(variance / count)
    beyond = count * math.erfc(3.5 / math.sqrt(2))
    assert abs((abs(z) > 3.5).sum() - beyond) < 4 * math.sqrt(beyond)
    bits = (u * 2**24).astype(np.int64)[:, None] >> np.arange(24) & 1
    assert np.abs(bits.mean(0) - 0.5).max() < 4.5 * 0.5 / math.sqrt(count)


def test_related_arguments_give_unrelated_numbers():
    j = np.arange(1 << 16) * 4
    calls = [(1, 0, 0, j + step) for step in range(4)] + [(2, 0, 0, j), (1, 1, 0, j), (1, 0, 1, j), (1, 0, 0, ~j)]
    calls += [(1, 0, j), (1, j), (0, j), (j,), (1, j, 0), (1 + 2**32, 0, 0, j), (1, -(2**63), -(2**63), j)]
    drawn = np.array([x for call in calls for x in (uniform(*call) - 0.5, normal(*call))], np.float64)
    for values in (drawn, drawn**2):
        correlations = np.corrcoef(values) - np.eye(len(values))
        assert np.abs(correlations).max() < 4.5 / math.sqrt(j.size)


@pytest.mark.parametrize(("dtype", "dynamic"), [("f32", ()), ("bf16", ()), ("f32", ("M",))])
def test_four_neighbours_share_a_call(dtype, dynamic):
    kernel = nautilus.parse(DROPOUT, target="sm_90a", dynamic=dynamic).given(M=4096, N=4096, T=dtype)
    ptx = kernel.emit("ptx")
    products, numbers = ptx.count("mul.hi.u32"), ptx.count("cvt.rn.f32.u32")
    assert 4 * numbers < products <= 5 * numbers  # a call has 20
    assert "warning" not in compile_cuda(kernel.source(), TARGETS["sm_90a"]).log


def test_a_card_is_given_only_steps_that_round_as_numpy_does():
    text = "def f(Seed: u64[], X: f32[N]) -> Y: f32[N] { Y[i] = X[i] + normal(Seed, i) }"
    ptx = nautilus.parse(text, target="sm_80").given(N=4096).emit("ptx")
    assert {"sqrt.rn.f32", "div.rn.f32", "mul.rn.f32", "fma.rn.f32"} <= set(ptx.split())
    assert not re.search(r"\.approx|\.ftz|\.f64|\bmul\.f32|\.local", ptx)  # ptxas may fuse a plain mul into a sum


def test_the_cost_model_counts_the_calls_that_are_shared():
    def count(call, runs):
        (stage,) = problem_of(f"def f() -> Y: f32[8, 8] {{ Y[i, j] = {call} }}")[0].algorithm.stages
        return arithmetic_of(stage.body, ["i", "j"], runs)

    assert [count("uniform(1, i, j)", runs) for runs in ({"j": 8}, {"j": 2}, {"i": 4}, None)] == [18, 33, 63, 18]
    assert count("uniform(1, i, 2 * j)", {"j": 4}) == count("uniform(1, j, j)", {"j": 4}) == 63
    assert count("normal(1, i, j)", {"j": 4}) == 47


@pytest.mark.parametrize(
    ("call", "message", "column"),
    [
        ("uniform()", "uniform needs at least one integer", 1),
        ("normal(0, 1.0)", "normal takes integers, but this is f32", 11),
        ("uniform(X[i], i)", "uniform takes integers, but this is f32", 9),
        ("uniform(1, i > 0)", "uniform takes integers, but this is bool", 12),
        ("uniform(i, seed=1)", "uniform takes no keywords", 12),
        ("rand(i)", "there is no function rand", 1),
    ],
)
def test_mistakes_are_located(call, message, column):
    with pytest.raises(nautilus.ProgramError) as caught:
        nautilus.parse(f"def f(X: f32[N]) -> Y: f32[N] {{ Y[i] =\n{call} }}")
    assert (caught.value.message, caught.value.span.line, caught.value.span.column) == (message, 2, column)


def test_a_users_names_hide_them():
    text = """def uniform(x, y) = x * y
    def normal(X: f32[N]) -> Y: f32[N] { Y[i] = uniform(X[i], 0.5) }
    def g(normal: f32[N]) -> uniform: f32[N] { uniform[i] = normal[i] + 1 }
    def f(X: f32[N]) -> Y: f32[N] { Z = normal(X); Y = g(Z) }"""
    assert nautilus.parse(text).reference(np.float32([2, 4])).tolist() == [2, 3]
    assert "(normal: f32[N], duniform: f32[N]) -> dnormal: f32[N]" in nautilus.parse(text, "g").gradient().text


def test_a_gradient_renames_what_would_hide_them():
    text = """def noise(i) = normal(1, i)
    def f(normal: f32[N]) -> Y: f32[N] { Y[i] = normal[i] * noise(i) }"""
    ones = np.ones(4, np.float32)
    assert nautilus.parse(text).gradient().reference(ones, ones).tolist() == normal(1, np.arange(4)).tolist()
