"""Copies arrays between the host and a GPU. A copy keeps strides and alignment, so the same binary serves it."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nautilus.instructions import VECTOR_BYTES
from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray, dense_strides
from nautilus.runtime.libraries import NUMPY, Library

_GAPS_WORTH_SKIPPING = 1 << 20  # bytes


def allocate_like(array: StridedArray, library: Library, device: int | None) -> StridedArray:
    """Allocates memory for an array with the same strides and alignment. A GPU that is named must be current."""
    start, end = array.span
    size = end - start + VECTOR_BYTES
    maker = NUMPY if device is None else library
    memory = np.empty(size, np.uint8) if device is None else library.scratch_allocator(size, device)()
    address = maker.address_of(memory) - start
    address += (array.address - address) % VECTOR_BYTES
    return replace(array, owner=memory, address=address, device=device, writable=True)


def copy_span(destination: StridedArray, source: StridedArray, stream: int) -> None:
    """Copies between arrays of one layout, gaps included. A copy that involves a GPU is only queued."""
    start, end = source.span
    if destination.device is None and source.device is None:
        destination.numpy()[...] = source.numpy()
    else:
        gpu.copy_memory(destination.address + start, source.address + start, end - start, stream)


def download(array: StridedArray, stream: int) -> StridedArray:
    """Copies an array to the host, as it is when the stream's work is done."""
    assert array.device is not None
    copy = allocate_like(array, NUMPY, None)
    with gpu.on_device(array.device):
        copy_span(copy, array, stream)
        gpu.synchronize(stream)
    return copy


def host_values(array: StridedArray, library: Library) -> NDArray[Any]:
    """The array's elements; on the host, not a copy."""
    return (array if array.device is None else download(array, library.stream_getter(array.device)())).numpy()


def has_gaps(array: StridedArray) -> bool:
    start, end = array.span
    return end - start > array.size * array.dtype.bytes


def compact(array: StridedArray) -> StridedArray:
    """Copies an array on the host to a dense one if its span is mostly gaps, which would be sent to the GPU too."""
    start, end = array.span
    if end - start < 2 * array.size * array.dtype.bytes + _GAPS_WORTH_SKIPPING:
        return array
    values = np.array(array.numpy(), order="C")
    return replace(array, owner=values, address=values.ctypes.data, strides=dense_strides(array.shape))
