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
class Home:
    """The library that holds the tensors of a run, and its card; None is the host."""

    library: Library = NUMPY
    card: int | None = None

    def entered(self) -> AbstractContextManager[None]:
        return nullcontext() if self.card is None else gpu.on_device(self.card)

    @property
    def memory(self) -> Memory:
        if self.library is NUMPY:
            return ArrayMemory()
        if isinstance(self.library, CuPy):
            return ArrayMemory(sys.modules["cupy"], self.card)
        from nautilus.frontends.pytorch.tensors import TorchMemory

        return TorchMemory(sys.modules["torch"].device("cuda", self.card))

    def put(self, values: Array) -> Any:
        """Waits for a copy to a card, so that any stream may then read it."""
        values = np.asarray(values, order="C")
        if self.library is NUMPY:
            return values
        array = self.library.allocator(values.shape, FROM_NUMPY[values.dtype], self.card)()
        if self.card is None:
            self.library.describe("an output", array).numpy()[...] = values
        else:
            stream = self.library.stream_getter(self.card)()
            gpu.copy_memory(self.library.address_of(array), values.ctypes.data, values.nbytes, stream)
            gpu.synchronize(stream)
        return array

    def get(self, array: Any) -> Array:
        return array if self.library is NUMPY else host_values(self.library.describe("an output", array), self.library)


class Shelf:
    """A model's weights, each once in each home, however many plans use it."""

    def __init__(self) -> None:
        self._held: dict[tuple[object, ...], Any] = {}

    def put(self, values: Array, home: Home) -> Any:
        key = home, values.shape, values.dtype, hashlib.sha256(values.reshape(-1).view(np.uint8).data).digest()
        if key not in self._held:
            self._held[key] = home.put(values)
        return self._held[key]
