"""PyTorch's tensors as the memory that a graph runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nautilus.frontends.compile.memory import Ints
from nautilus.lang.ir.dtypes import DType
from nautilus.runtime.libraries import FastLibrary, known_library
from nautilus.runtime.torch_types import TORCH_TYPES

_guards = torch._C._dynamo.guards  # as Inductor's code does, for the public functions take several times as long


@dataclass(frozen=True)
class TorchMemory:
    """Memory from PyTorch's allocator, which knows of streams and CUDA graphs. Its GPU must be current."""

    device: Any

    view = staticmethod(_guards._reinterpret_tensor)

    def on_gpu(self) -> tuple[FastLibrary, int] | None:
        library = known_library(torch.empty(0, device="meta"))
        return (library, self.device.index) if self.device.type == "cuda" and isinstance(library, FastLibrary) else None

    def allocator(self, shape: Ints, strides: Ints, dtype: DType) -> Callable[[], Any]:
        empty = _guards._empty_strided_cuda if self.device.type == "cuda" else _guards._empty_strided_cpu
        return partial(empty, shape, strides, TORCH_TYPES[dtype])

    @staticmethod
    def conforms(array: Any, strides: Ints, /) -> bool:
        """Whether a tensor has these strides, and is not negated lazily: its memory would then hold other values."""
        return (array.stride() == strides or _has_equal_strides(array, strides)) and not array.is_neg()

    @staticmethod
    def conform(array: Any, strides: Ints, /) -> Any:
        if array.stride() == strides or _has_equal_strides(array, strides):
            return array
        return TorchMemory.copy(array, strides)

    @staticmethod
    def copy(array: Any, strides: Ints, /) -> Any:
        once = array[tuple(slice(None if stride else 1) for stride in strides)]
        copy = torch.empty_strided(once.shape, strides, dtype=array.dtype, device=array.device)
        return copy.copy_(once).expand(array.shape)


def _has_equal_strides(array: Any, strides: Ints) -> bool:
    """Whether a tensor's strides differ from these only where they mean nothing."""
    triples = zip(array.shape, array.stride(), strides, strict=True)
    return not array.numel() or all(extent < 2 or found == wanted for extent, found, wanted in triples)
