"""Where a call of a model runs, and the copies that take arrays there and back."""

import hashlib
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from nautilus.frontends.compile.memory import ArrayMemory, Memory
from nautilus.frontends.onnx.tensors import FROM_NUMPY, Array
from nautilus.runtime import gpu
from nautilus.runtime.libraries import NUMPY, CuPy, Library
from nautilus.runtime.transfer import host_values


@dataclass(frozen=True)
class ArrayDevice:
    """The library that holds the tensors of a run, and its GPU; None is the host."""

    library: Library = NUMPY
    gpu_number: int | None = None

    def entered(self) -> AbstractContextManager[None]:
        return nullcontext() if self.gpu_number is None else gpu.on_device(self.gpu_number)

    @property
    def memory(self) -> Memory:
        if self.library is NUMPY:
            return ArrayMemory()
        if isinstance(self.library, CuPy):
            return ArrayMemory(sys.modules["cupy"], self.gpu_number)
        from nautilus.frontends.pytorch.memory import TorchMemory

        return TorchMemory(sys.modules["torch"].device("cuda", self.gpu_number))

    def put(self, values: Array) -> Any:
        """Copies values here. It waits for a copy to a GPU, so that any stream may then read it."""
        values = np.asarray(values, order="C")
        if self.library is NUMPY:
            return values
        array = self.library.allocator(values.shape, FROM_NUMPY[values.dtype], self.gpu_number)()
        if self.gpu_number is None:
            self.library.describe("an output", array).numpy()[...] = values
        else:
            stream = self.library.stream_getter(self.gpu_number)()
            gpu.copy_memory(self.library.address_of(array), values.ctypes.data, values.nbytes, stream)
            gpu.synchronize(stream)
        return array

    def get(self, array: Any) -> Array:
        return array if self.library is NUMPY else host_values(self.library.describe("an output", array), self.library)


class WeightStore:
    """A model's weights, each once on each device, however many translations use it."""

    def __init__(self) -> None:
        self._held: dict[tuple[object, ...], Any] = {}

    def put(self, values: Array, device: ArrayDevice) -> Any:
        key = device, values.shape, values.dtype, hashlib.sha256(values.reshape(-1).view(np.uint8).data).digest()
        if key not in self._held:
            self._held[key] = device.put(values)
        return self._held[key]
