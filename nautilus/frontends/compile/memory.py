"""The arrays that a model runs on: how a library allocates them, and takes views of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from nautilus.lang.ir.dtypes import DType
from nautilus.runtime.libraries import FastLibrary, cupy_library

Ints = tuple[int, ...]


class Memory(Protocol):
    """One library's memory on one device. Strides and offsets count elements."""

    def on_gpu(self) -> tuple[FastLibrary, int] | None:
        """The library and the number of the GPU; None for the host."""

    def allocator(self, shape: Ints, strides: Ints, dtype: DType) -> Callable[[], Any]:
        """A function that makes such arrays, with nothing in them."""

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int, /) -> Any:
        """Another array in the same memory."""

    def conforms(self, array: Any, strides: Ints, /) -> bool:
        """Whether the array's elements lie in memory as these strides say."""

    def conform(self, array: Any, strides: Ints, /) -> Any:
        """The array, or a copy with these strides if it has others."""

    def copy(self, array: Any, strides: Ints, /) -> Any:
        """A copy with these strides, at an aligned address."""


def span_of(shape: Ints, strides: Ints) -> int:
    """The number of elements from an array's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class ArrayMemory:
    """The memory of NumPy; or of CuPy, on a GPU."""

    library: Any = np
    gpu: int | None = None

    def on_gpu(self) -> tuple[FastLibrary, int] | None:
        return None if self.gpu is None else (cupy_library(), self.gpu)

    def allocator(self, shape: Ints, strides: Ints, dtype: DType) -> Callable[[], Any]:
        size = span_of(shape, strides)
        return lambda: self.view(self.library.empty(size, dtype.numpy), shape, strides, 0)

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int, /) -> Any:
        steps = tuple(stride * array.itemsize for stride in strides)
        if self.library is not np:
            return self.library.ndarray(shape, array.dtype, array.data + offset * array.itemsize, steps)
        as_strided, bits = np.lib.stride_tricks.as_strided, array.view(f"u{array.itemsize}")  # it has no name for bf16
        return as_strided(as_strided(bits, (offset + 1,), (array.itemsize,))[offset:], shape, steps).view(array.dtype)

    def conforms(self, array: Any, strides: Ints, /) -> bool:
        triples = zip(array.shape, array.strides, strides, strict=True)
        return all(extent < 2 or found == wanted * array.itemsize for extent, found, wanted in triples)

    def conform(self, array: Any, strides: Ints, /) -> Any:
        return array if self.conforms(array, strides) else self.copy(array, strides)

    def copy(self, array: Any, strides: Ints, /) -> Any:
        copy = self.view(self.library.empty(span_of(array.shape, strides), array.dtype), array.shape, strides, 0)
        copy[...] = array
        return copy
