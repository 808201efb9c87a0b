"""The few things that measuring needs of a GPU. Only this file of the tuners touches one."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
from cupy_backends.cuda.api import driver, runtime

from nautilus.codegen.module import Module
from nautilus.runtime.gpu import context_of, target_at_hand
from nautilus.runtime.launch import Executable, Number
from nautilus.runtime.nvrtc import Binary
from nautilus.tuners.measure.inputs import Array

Run = Callable[[], None]

_STREAM = 0  # the default one: all work of this process is in order
_FLUSH = 5  # times the size of L2, which does not evict strictly by age
_HEAD_START = 3  # flushes queued before the first timed run, so that the host stays ahead of the card


class Card(Protocol):
    """Addresses are 256-byte aligned. Work happens in the order of the calls, and `download` waits for it."""

    def allocate(self, size: int) -> int: ...

    def upload(self, address: int, data: Array) -> None: ...

    def download(self, address: int, size: int) -> Array:
        """Bytes."""

    def fill(self, address: int, byte: int, size: int) -> None: ...

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def bind(self, module: Module, binary: Binary, pointers: Mapping[str, int], scalars: Mapping[str, Number]) -> Run:
        """Loads the module. The result queues one run of it."""

    def wait(self) -> None: ...

    def time(self, run: Run, count: int) -> list[float]:
        """The seconds of each of `count` runs, from a cold L2, without the host's share."""


class CudaCard:
    """It keeps its card current and frees nothing, so it belongs in a process of its own."""

    def __init__(self, device: int) -> None:
        self._device = device
        driver.ctxSetCurrent(context_of(device))
        self._flush_bytes = _FLUSH * target_at_hand(device).l2_bytes
        self._flushed = self.allocate(self._flush_bytes)
        self._events: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        return int(runtime.malloc(max(size, 1)))

    def upload(self, address: int, data: Array) -> None:
        dense = np.ascontiguousarray(data)
        runtime.memcpy(address, dense.ctypes.data, dense.nbytes, runtime.memcpyHostToDevice)

    def download(self, address: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        runtime.memcpy(data.ctypes.data, address, size, runtime.memcpyDeviceToHost)
        return data

    def fill(self, address: int, byte: int, size: int) -> None:
        runtime.memsetAsync(address, byte, size, _STREAM)

    def copy(self, destination: int, source: int, size: int) -> None:
        runtime.memcpyAsync(destination, source, size, runtime.memcpyDeviceToDevice, _STREAM)

    def bind(self, module: Module, binary: Binary, pointers: Mapping[str, int], scalars: Mapping[str, Number]) -> Run:
        executable = Executable(module, binary, self._device)
        return lambda: executable.launch(pointers, scalars, _STREAM)

    def wait(self) -> None:
        runtime.deviceSynchronize()

    def time(self, run: Run, count: int) -> list[float]:
        while len(self._events) < count:
            self._events.append((runtime.eventCreate(), runtime.eventCreate()))
        for _ in range(_HEAD_START):
            self.fill(self._flushed, 0, self._flush_bytes)
        for start, end in self._events[:count]:
            self.fill(self._flushed, 0, self._flush_bytes)  # the launch is queued while this runs
            runtime.eventRecord(start, _STREAM)
            run()
            runtime.eventRecord(end, _STREAM)
        self.wait()
        return [runtime.eventElapsedTime(start, end) / 1e3 for start, end in self._events[:count]]
