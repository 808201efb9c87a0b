"""The few things that measuring needs of a GPU. Only this file of the tuners touches one."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
from cuda.bindings import driver

from nautilus.codegen.module import Module
from nautilus.runtime.gpu import call_driver, context_of, copy_memory, synchronize_device, target_at_hand
from nautilus.runtime.launch import Executable, ScalarValue
from nautilus.runtime.nvrtc import Binary
from nautilus.tuners.measure.inputs import Array

BoundModule = Callable[[], None]

_STREAM = 0  # the default one: all work of this process is in order
_FLUSH = 5  # times the size of L2, which does not evict strictly by age
_HEAD_START = 3  # flushes queued before the first timed run, so that the host stays ahead of the GPU


class MeasuringDevice(Protocol):
    """A GPU, or a stand-in for one.

    Addresses are 256-byte aligned. Work happens in the order of the calls, and `download` waits for it.
    """

    def allocate(self, size: int) -> int: ...

    def upload(self, address: int, data: Array) -> None: ...

    def download(self, address: int, size: int) -> Array:
        """Copies `size` bytes to the host."""

    def fill(self, address: int, byte: int, size: int) -> None: ...

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def bind(
        self, module: Module, binary: Binary, pointers: Mapping[str, int], scalars: Mapping[str, ScalarValue]
    ) -> BoundModule:
        """Loads the module. The result queues one run of it."""

    def wait(self) -> None: ...

    def time(self, run: BoundModule, count: int) -> list[float]:
        """Times each of `count` runs, in seconds, from a cold L2 and without the host's share."""


class CudaDevice:
    """A real GPU. It keeps its context current and frees nothing, so it belongs in a process of its own."""

    def __init__(self, device: int) -> None:
        self._device = device
        call_driver(driver.cuCtxSetCurrent, context_of(device))
        self._flush_bytes = _FLUSH * target_at_hand(device).l2_bytes
        self._flushed = self.allocate(self._flush_bytes)
        self._events: list[tuple[object, object]] = []

    def allocate(self, size: int) -> int:
        return int(call_driver(driver.cuMemAlloc, max(size, 1)))

    def upload(self, address: int, data: Array) -> None:
        dense = np.ascontiguousarray(data)
        call_driver(driver.cuMemcpyHtoD, address, dense.ctypes.data, dense.nbytes)

    def download(self, address: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        call_driver(driver.cuMemcpyDtoH, data.ctypes.data, address, size)
        return data

    def fill(self, address: int, byte: int, size: int) -> None:
        call_driver(driver.cuMemsetD8Async, address, byte, size, _STREAM)

    def copy(self, destination: int, source: int, size: int) -> None:
        copy_memory(destination, source, size, _STREAM)

    def bind(
        self, module: Module, binary: Binary, pointers: Mapping[str, int], scalars: Mapping[str, ScalarValue]
    ) -> BoundModule:
        executable = Executable(module, binary, self._device)
        return lambda: executable.launch(pointers, scalars, _STREAM)

    def wait(self) -> None:
        synchronize_device()

    def time(self, run: BoundModule, count: int) -> list[float]:
        while len(self._events) < count:
            self._events.append((call_driver(driver.cuEventCreate, 0), call_driver(driver.cuEventCreate, 0)))
        for _ in range(_HEAD_START):
            self.fill(self._flushed, 0, self._flush_bytes)
        for start, end in self._events[:count]:
            self.fill(self._flushed, 0, self._flush_bytes)  # the launch is queued while this runs
            call_driver(driver.cuEventRecord, start, _STREAM)
            run()
            call_driver(driver.cuEventRecord, end, _STREAM)
        self.wait()
        return [call_driver(driver.cuEventElapsedTime, start, end) / 1e3 for start, end in self._events[:count]]
