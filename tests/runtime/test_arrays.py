"""Descriptions of arrays: strides, alignment, overlap, and copies that keep them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nautilus.errors import ArgumentError
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.ir.expr import Const, Var
from nautilus.runtime.arrays import may_overlap, may_overlap_itself, view_of
from nautilus.runtime.dlpack import DLPackLibrary
from nautilus.runtime.libraries import NUMPY, known_library
from nautilus.runtime.transfer import allocate_like, compact, copy_span

BASE = np.arange(6 * 7 * 8, dtype=np.float32).reshape(6, 7, 8)
slices = st.builds(
    slice, st.none() | st.integers(0, 5), st.none() | st.integers(0, 8), st.sampled_from([1, 2, 3, -1, -2])
)
views = st.builds(lambda cut, order: BASE[cut].transpose(order), st.tuples(*[slices] * 3), st.permutations(range(3)))


def describe(value):
    return known_library(value).describe("X", value)


def static_strides(value):
    return [evaluate(stride, {}) for stride in view_of(describe(value), tuple(map(Const, value.shape))).strides]


@given(views)
def test_a_view_has_the_real_strides_at_the_sizes_of_the_call(value):
    view = view_of(describe(value), (Var("A"), Var("B"), Var("C")))
    for extent, formula, real in zip(value.shape, view.strides, value.strides, strict=True):
        if extent > 1 and value.size:
            assert evaluate(formula, dict(zip("ABC", value.shape, strict=True))) * 4 == real


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_dense_arrays_of_any_size_share_a_view(order):
    sizes = (Var("A"), Const(5), Var("C"))
    small, large = (
        np.empty([shape[axis] for axis in order]).transpose(np.argsort(order)) for shape in [(2, 5, 3), (7, 5, 9)]
    )
    assert view_of(describe(small), sizes) == view_of(describe(large), sizes)


def test_strides_that_mean_nothing_are_the_dense_ones():
    assert static_strides(np.empty((9, 9))[:1, :4]) == [4, 1]
    assert static_strides(np.empty((1, 9)).T) == [1, 1]
    assert static_strides(np.empty((9, 9))[:0, ::3]) == [3, 1]
    assert static_strides(np.broadcast_to(np.empty(4), (3, 4))) == [0, 1]


def test_alignment_is_that_of_the_first_element():
    x = np.empty(64, np.float16)
    assert [describe(x[start:]).alignment for start in (0, 1, 2, 4, 6, 8)] == [16, 2, 4, 8, 4, 16]


@given(views, views)
def test_overlap_is_found_exactly(a, b):
    assert may_overlap(describe(a), describe(b)) == bool(np.intersect1d(a, b).size)
    assert not may_overlap_itself(describe(a))


def test_broadcasts_and_windows_overlap_themselves():
    assert may_overlap_itself(describe(np.broadcast_to(np.empty(4), (3, 4))))
    assert may_overlap_itself(describe(np.lib.stride_tricks.sliding_window_view(np.empty(9), 3)))


@given(views)
def test_a_copy_has_the_same_layout_in_other_memory(value):
    array = describe(value)
    copy = allocate_like(array, NUMPY, None)
    copy_span(copy, array, 0)
    np.testing.assert_array_equal(copy.numpy(), value)
    assert (copy.strides, copy.alignment) == (array.strides, array.alignment)
    assert not may_overlap(copy, array)


def test_only_arrays_that_are_mostly_gaps_are_compacted():
    wide = np.arange(1 << 20, dtype=np.int32).reshape(4, -1)
    half = describe(wide[:, ::2])
    assert compact(half) is half
    column = compact(describe(wide[:, 5]))
    assert column.strides == (1,) and column.numpy().tolist() == wide[:, 5].tolist()


def test_what_strides_cannot_describe_is_copied():
    packed = np.zeros(5, [("tag", "u1"), ("value", "f4")])
    packed["value"] = range(5)
    for value in (packed["value"], np.arange(5, dtype=">f4")):
        array = describe(value)
        assert (array.strides, array.dtype.name, array.numpy().tolist()) == ((1,), "f32", [0, 1, 2, 3, 4])


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_every_type_passes_through_numpy_torch_and_dlpack(dtype):
    torch = pytest.importorskip("torch")
    values = (np.arange(12).reshape(3, 4) % 5).astype(dtype.numpy)
    tensor = torch.from_numpy(values.view(f"u{dtype.bytes}")).view(getattr(torch, dtype.numpy.name))[1:].T
    foreign = DLPackLibrary(tensor)
    for array in (describe(values[1:].T), describe(tensor), foreign.describe("X", tensor)):
        assert (array.dtype, array.strides, array.device) == (dtype, (1, 4), None)
        np.testing.assert_array_equal(array.numpy(), values[1:].T)
    assert foreign.export(foreign.allocator((2,), dtype, None)(), dtype).dtype == tensor.dtype


def test_dlpack_tells_of_arrays_that_are_read_only():
    value = np.zeros(3)
    assert DLPackLibrary(value).describe("X", value).writable
    value.flags.writeable = False
    assert not DLPackLibrary(value).describe("X", value).writable


def test_torch_tensors_without_plain_memory():
    torch = pytest.importorskip("torch")
    assert describe(torch.tensor([1 + 2j]).conj().imag).numpy().tolist() == [-2]
    with pytest.raises(ArgumentError, match=r"X must be a strided tensor, but is torch\.sparse_coo"):
        describe(torch.eye(2).to_sparse())
    with pytest.raises(ArgumentError, match="X must be on the device cpu or cuda, but is on meta"):
        describe(torch.empty(2, device="meta"))
