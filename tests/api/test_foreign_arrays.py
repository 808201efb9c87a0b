"""Arrays that come through DLPack, and calls that mix libraries."""

from contextlib import nullcontext

import numpy as np
import pytest

import nautilus
from nautilus.runtime import gpu
from nautilus.runtime.execute import ordered_with_owners
from nautilus.runtime.libraries import NUMPY, NumPy

TWICE = "def twice(X: f32[N]) -> Y: f32[N] { Y[i] = 2 * X[i] }"
ADD = "def add(A: f32[N], B: f32[N]) -> C: f32[N] { C[i] = A[i] + B[i] }"
ONES = np.ones(4, np.float32)


class Plain:
    def __init__(self, values=None):
        self.values = np.zeros(4, np.float32) if values is None else values

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class CopiesUnlessForbidden(Plain):
    def __dlpack__(self, copy=None, **options):
        return self.values.__dlpack__(copy=copy is None, **options)


class MustCopy(Plain):
    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("it has no memory to share")
        return self.values.__dlpack__(copy=True, **options)


class AlwaysCopies(Plain):
    def __dlpack__(self, copy=None, **options):
        return self.values.__dlpack__(copy=True, **options)


class Unversioned(Plain):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


class UnversionedWithInterface(Unversioned):
    @property
    def __array_interface__(self):
        return self.values.__array_interface__


class UnversionedCopy(UnversionedWithInterface):
    def __dlpack__(self, stream=None):
        return self.values.copy().__dlpack__()


@pytest.mark.parametrize("kind", [Plain, CopiesUnlessForbidden, UnversionedWithInterface])
def test_out_is_written_in_place(kind):
    assert nautilus.parse(TWICE, device="cpu")(ONES, out=kind()).values.tolist() == [2] * 4


@pytest.mark.parametrize("kind", [MustCopy, AlwaysCopies, Unversioned, UnversionedCopy])
def test_what_may_be_a_copy_or_immutable_is_an_input_but_no_out(kind):
    twice, out = nautilus.parse(TWICE, device="cpu"), kind()
    assert twice(kind(ONES)).tolist() == [2] * 4
    with pytest.raises(nautilus.ArgumentError, match=r"Y is read-only|Y cannot be exported .* no memory to share"):
        twice(ONES, out=out)
    assert not out.values.any()


def test_a_numpy_scalar_is_no_out():
    total = nautilus.parse("def total(X: f32[N]) -> Y: f32[] { Y[] = sum(X[i] for i) }", device="cpu")
    with pytest.raises(nautilus.ArgumentError, match="the array for Y is read-only"):
        total(ONES, out=np.float32(0))


def test_an_array_of_jax_is_never_written():
    jnp = pytest.importorskip("jax.numpy")
    twice, out = nautilus.parse(TWICE), jnp.zeros(4)
    with pytest.raises(nautilus.ArgumentError, match="the array for Y is read-only"):
        twice(jnp.ones(4), out=out)
    assert (out.tolist(), twice(jnp.ones(4)).tolist()) == ([0] * 4, [2] * 4)


def test_jax_narrows_a_result_only_if_it_fits():
    jnp = pytest.importorskip("jax.numpy")
    square = nautilus.parse("def square(X: i32[N]) -> Y: i64[N] { Y[i] = i64(X[i]) * i64(X[i]) }")
    assert square(jnp.array([-3, 4])).tolist() == [9, 16]
    with pytest.raises(nautilus.ArgumentError, match="a result of type i64 does not fit in the i32"):
        square(jnp.array([1 << 20, 4]))


class OnStream(NumPy):
    def __init__(self, stream, has_known_stream=True):
        self.stream_getter, self.has_known_stream = lambda device: lambda: stream, has_known_stream


@pytest.mark.parametrize(
    ("other", "is_capturing", "expected"),
    [
        (OnStream(5), False, ["kernel"]),
        (OnStream(7), False, ["5 waits for 7", "kernel", "7 waits for 5"]),
        (OnStream(5, has_known_stream=False), False, ["kernel", "the host waits for 5"]),
        (OnStream(7, has_known_stream=False), True, ["kernel"]),
    ],
)
def test_the_kernel_is_ordered_with_the_other_librarys_work(monkeypatch, other, is_capturing, expected):
    events, runner = [], OnStream(5)
    monkeypatch.setattr(gpu, "on_device", nullcontext)
    monkeypatch.setattr(gpu, "is_capturing", lambda stream: is_capturing)
    monkeypatch.setattr(gpu, "queue_wait", lambda stream, other: events.append(f"{stream} waits for {other}"))
    monkeypatch.setattr(gpu, "synchronize", lambda stream: events.append(f"the host waits for {stream}"))
    with ordered_with_owners({NUMPY.describe("A", ONES): runner, NUMPY.describe("B", ONES): other}, runner, 0):
        events.append("kernel")
    assert events == expected


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Plain], ids=["torch", "dlpack"])
@pytest.mark.parametrize("slow_side", ["owner", "runner"])
def test_arrays_of_another_stream_are_neither_read_early_nor_reused_early(wrap, slow_side):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    add, theirs, ours = nautilus.parse(ADD), torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    zeros, b, out = cupy.zeros(4096, np.float32), torch.zeros(4096, device="cuda"), torch.zeros(4096, device="cuda")
    for value in (1, 2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(theirs if slow_side == "owner" else torch.cuda.ExternalStream(ours.ptr)):
            torch.cuda._sleep(200_000_000)
        with torch.cuda.stream(theirs), ours:
            b.fill_(value)
            add(zeros, wrap(b), out=wrap(out))
            b.fill_(-1)
            assert out.unique().tolist() == [value]


@pytest.mark.gpu
def test_a_dlpack_input_is_made_ready_for_pytorchs_stream():
    torch, asked = pytest.importorskip("torch"), []

    class Watched(Plain):
        def __dlpack__(self, **options):
            asked.append(options["stream"])
            return super().__dlpack__(**options)

    with torch.cuda.stream(side := torch.cuda.Stream()):
        ones = torch.ones(4, device="cuda")
        assert nautilus.parse(ADD)(ones, Watched(ones)).tolist() == [2] * 4
    assert asked == [side.cuda_stream]
