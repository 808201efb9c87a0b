"""`assert`: what it may say, and that kernels stop exactly when it is false."""

import numpy as np
import pytest

import nautilus
from nautilus.errors import FailedAssertion, ProgramError
from nautilus.runtime.cache import cached_binary
from nautilus.targets import TARGETS

LOOK_UP = """
def look_up(Table: f32[V, D], Ids: i64[M, N]) -> Y: f32[M, N, D] {
  assert all(0 <= Ids[i, j] < V for i, j), "an id is out of range"
  Y[i, j, d] = pad(Table[Ids[i, j], d], 0)
}"""


def on_host(text, **options):
    """A failed assertion on a card ends its context."""
    return nautilus.parse(text, device="cpu", **options)


@pytest.mark.parametrize("dynamic", [(), ("V", "D", "M", "N")])
@pytest.mark.parametrize("depth", [3, 0])
def test_a_call_stops_if_any_point_fails(dynamic, depth):
    kernel, table = on_host(LOOK_UP, dynamic=dynamic), np.arange(5 * depth, dtype=np.float32).reshape(5, depth)
    whole = np.full((37, 30), 99)  # what lies between the ids is out of range
    ids = whole[:, ::2].T
    ids[...] = np.arange(ids.size).reshape(ids.shape) % 5
    np.testing.assert_array_equal(kernel(table, ids), table[ids])
    np.testing.assert_array_equal(kernel.reference(table, ids), table[ids])
    for place, bad in ((0, 0), 5), ((14, 36), -1), ((7, 20), 2**32):
        good, ids[place] = ids[place], bad
        for call in kernel, kernel.reference:
            with pytest.raises(FailedAssertion, match="an id is out of range"):
                call(table, ids)
        ids[place] = good


@pytest.mark.parametrize("dynamic", [(), ("M", "N")])
def test_an_assertion_with_no_points_holds(dynamic):
    assert on_host(LOOK_UP, dynamic=dynamic)(np.zeros((0, 2), np.float32), np.zeros((3, 0), np.int64)).size == 0


def test_it_compiles_for_a_card_with_dynamic_sizes():
    assert cached_binary(on_host(LOOK_UP, dynamic=("V", "D", "M", "N")).source(), TARGETS["sm_90a"])


def test_it_takes_no_launch_and_compiles_for_a_card():
    source = on_host(LOOK_UP).given(V=100, D=64, M=8, N=1000).source()
    assert source.count("__global__") == source.count("nau::require(") == 1
    assert cached_binary(source, TARGETS["sm_90a"])


def test_a_kernel_with_few_threads_leaves_it_to_one_of_its_own():
    kernel = on_host("def f(X: i32[N]) -> Y: i32[] { assert all(X[i] >= 0 for i)  Y[] = X[0] }")
    x = np.ones(100_000, np.int32)
    assert kernel.source(x).count("__global__") == 2
    assert kernel(x) == 1
    x[-1] = -1
    with pytest.raises(FailedAssertion, match="the assert on line 1 is false"):
        kernel(x)


def test_it_may_use_stages_guards_scalars_and_conditions_also_in_a_def_that_is_called():
    kernel = on_host("""
    def steps(X: f32[N], most: f32) -> Y: f32[N] {
      Step[i < N] = X[i] - pad(X[i - 1], 0)
      assert all(edge(Step[i + 1]) <= most for i in 1..N if X[i] > 0), "too steep"
      Y[i] = Step[i]
    }
    def f(X: f32[N], most: f32) -> Y: f32[N] { Y = steps(X, most) }""")
    x = np.array([9, -20, 1, 3, 4], np.float32)
    for call in kernel, kernel.reference:
        np.testing.assert_array_equal(call(x, most=2.0), np.diff(x, prepend=0))
        with pytest.raises(FailedAssertion, match="too steep"):
            call(x, most=1.5)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("assert X[0] > 0", "an assert takes a reduction by `all`"),
        ("assert all(X[i] < sum(X[k] for k) for i)", "an assert cannot read .*, which is a reduction"),
        ("assert all(X[k] > 0 for i < 4, k < i)", "the bounds of an assert may use only sizes and consts"),
        ("assert all(uniform(X[i], i) > 0 for i)", "an assert cannot use random numbers"),
        ("assert all(X[i + 1] > 0 for i < 4)", "X is read out of bounds"),
    ],
)
def test_what_it_cannot_say_is_refused(statement, message):
    with pytest.raises(ProgramError, match=message):
        on_host(f"def f(X: i32[4]) -> Y: i32[4] {{ {statement}  Y[i] = X[i] }}")


def test_it_goes_with_an_update_but_may_not_read_what_that_changes():
    text = "def f(X: i32[4], At: i32[2]) -> X' {{ X'[At[n]] = 7 + At[n]  assert all({}[i] >= 0 for i) }}"
    kernel, x = on_host(text.format("At")), np.zeros(4, np.int32)
    assert kernel(x, np.array([3, 1], np.int32)).tolist() == [0, 8, 0, 10]
    with pytest.raises(FailedAssertion):
        kernel(x, np.array([3, -1], np.int32))
    with pytest.raises(ProgramError, match="an assert cannot read X, which an update changes"):
        on_host(text.format("X"))
