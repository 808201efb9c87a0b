"""The GPUs of this machine: whether there are any, what they are, and their contexts, copies and streams."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from nautilus.errors import DeviceError
from nautilus.targets import DEFAULT_TARGET, Card, Target, target_named

_OLDEST_DRIVER = 13000  # it loads the machine code of every NVRTC 13
_OLDEST_MAJOR_CAPABILITY = 8  # Ampere brought bf16 and asynchronous copies
_NAME_BYTES = 256
_TRANSFERS_A_CYCLE = 2  # of the memory clock that the driver reports, for GDDR and HBM alike
_USE_THE_EMULATOR = "the device 'cpu' runs the same code in the emulator"


def call_driver(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Calls a function of the CUDA driver, and gives its result if it has one. A failure raises DeviceError."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"the GPU reports {describe_status(status)}, in {function.__name__}")
    return results[0] if results else None


@cache
def libcuda() -> ctypes.CDLL:
    """Loads the driver through ctypes, for the few functions whose bindings do not serve."""
    return ctypes.CDLL("libcuda.so.1")


def describe_status(status: Any) -> str:
    """The name of one of the driver's errors, and what it means."""
    _, meaning = driver.cuGetErrorString(status)
    return f"{status.name}: {meaning.decode()}" if meaning else str(status.name)


def why_no_gpu() -> str | None:
    """The reason why this process cannot use a GPU, or None if it can."""
    reason, process = _start_driver()
    if reason is None and process != os.getpid():
        return "this process was forked after CUDA had started, so it cannot use a card; start processes with 'spawn'"
    return reason


@cache
def _start_driver() -> tuple[str | None, int]:
    """Starts the driver. Gives the reason if it did not start, and the process that tried."""
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # the bindings found no libcuda
        return "no NVIDIA driver is installed", os.getpid()
    return f"the NVIDIA driver says {describe_status(status)}" if status else None, os.getpid()


def gpu_available() -> bool:
    return why_no_gpu() is None


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise DeviceError(f"there is no GPU: {reason}", hint=_USE_THE_EMULATOR)


def current_device() -> int:
    """The number of the GPU that this thread last chose, through PyTorch, CuPy or CUDA itself."""
    require_gpu()
    return int(call_driver(driver.cuCtxGetDevice)) if int(call_driver(driver.cuCtxGetCurrent)) else 0


def target_at_hand(device: int | None = None) -> Target:
    """The target of a GPU, by default the current one; with no GPU, the default target."""
    if device is None and not gpu_available():
        return DEFAULT_TARGET
    return _target_of(current_device() if device is None else device)


@cache
def _target_of(device: int) -> Target:
    require_gpu()
    if (version := call_driver(driver.cuDriverGetVersion)) < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and Nautilus needs 13",
            hint="install driver 580 or later, or use the device 'cpu', which runs the same code in the emulator",
        )
    card, attribute = card_of(device), partial(_attribute, _handle(device))
    return replace(
        target_for(card.name, attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")).on(card),
        shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads_per_multiprocessor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
    )


def card_of(device: int) -> Card:
    """Asks the driver for a GPU's name, multiprocessors, clocks and memory."""
    handle = _handle(device)

    def hertz(name: str) -> float:
        try:
            return 1e3 * _attribute(handle, name)
        except DeviceError:  # the clocks only serve estimates
            return 0

    name = call_driver(driver.cuDeviceGetName, _NAME_BYTES, handle).partition(b"\0")[0].decode(errors="replace")
    bytes_a_cycle = _TRANSFERS_A_CYCLE * _attribute(handle, "GLOBAL_MEMORY_BUS_WIDTH") // 8
    return Card(
        name=name,
        multiprocessors=_attribute(handle, "MULTIPROCESSOR_COUNT"),
        clock=hertz("CLOCK_RATE"),
        memory_peak=hertz("MEMORY_CLOCK_RATE") * bytes_a_cycle,
        l2_bytes=_attribute(handle, "L2_CACHE_SIZE"),
    )


def _attribute(handle: Any, name: str) -> int:
    code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call_driver(driver.cuDeviceGetAttribute, code, handle))


def target_for(name: str, major: int, minor: int) -> Target:
    """The target of a GPU with this name and compute capability."""
    if major < _OLDEST_MAJOR_CAPABILITY:
        raise DeviceError(
            f"{name} has compute capability {major}.{minor}, and Nautilus needs 8.0 or later", hint=_USE_THE_EMULATOR
        )
    return replace(target_named(f"sm_{major}{minor}"), card=name)


def _handle(device: int) -> Any:
    require_gpu()
    return call_driver(driver.cuDeviceGet, device)


@cache
def context_of(device: int) -> int:
    """The GPU's primary context, which PyTorch and CuPy use too. It is held until the process ends."""
    return int(call_driver(driver.cuDevicePrimaryCtxRetain, _handle(device)))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes a GPU current, for every library in this thread."""
    context = context_of(device)
    previous = int(call_driver(driver.cuCtxGetCurrent))
    call_driver(driver.cuCtxSetCurrent, context)
    try:
        yield
    finally:
        # A thread with no context is on GPU 0 already, and its next calls are quicker if the context stays.
        if previous or device:
            call_driver(driver.cuCtxSetCurrent, previous)


def copy_memory(destination: int, source: int, size: int, stream: int) -> None:
    """Queues a copy between any two of the host and the current GPU."""
    if size:
        call_driver(driver.cuMemcpyAsync, destination, source, size, stream)


def synchronize(stream: int) -> None:
    """Waits for a stream of the current GPU."""
    call_driver(driver.cuStreamSynchronize, stream)


def synchronize_device() -> None:
    """Waits for all streams of the current GPU."""
    call_driver(driver.cuCtxSynchronize)


def queue_wait(stream: int, other: int) -> None:
    """Makes the later work of `stream` wait for what `other` holds now. The host does not wait."""
    event = call_driver(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        call_driver(driver.cuEventRecord, event, other)
        call_driver(driver.cuStreamWaitEvent, stream, event, 0)
    finally:
        call_driver(driver.cuEventDestroy, event)  # CUDA keeps it until it has happened


def is_capturing(stream: int) -> bool:
    """Whether the stream's work is being captured in a CUDA graph. That of the default stream never is."""
    return stream != 0 and bool(call_driver(driver.cuStreamIsCapturing, stream))
