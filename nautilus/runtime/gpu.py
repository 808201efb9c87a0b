"""The cards of this machine: whether there are any, what they are, and their contexts.

CuPy's bindings are used wherever they have the call. They load in milliseconds, whereas `import cupy` takes most of a
second, which a PyTorch user need not pay. The driver's other calls go through ctypes.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from cupy_backends.cuda.api import driver, runtime

from nautilus.errors import DeviceError
from nautilus.targets import DEFAULT_TARGET, Target, target_named

_OLDEST_DRIVER = 13000  # it loads the machine code of every NVRTC 13

# Values of CUdevice_attribute, from cuda.h.
_MULTIPROCESSORS, _L2_BYTES, _THREADS_PER_MULTIPROCESSOR, _MAJOR, _MINOR, _SHARED_PER_BLOCK = 16, 38, 39, 75, 76, 97

CUDA_ERRORS = (driver.CUDADriverError, runtime.CUDARuntimeError)


@cache
def libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, action: str) -> None:
    """Raises for a status of the driver that is not success."""
    if status:
        raise DeviceError(f"{action} failed: {driver.CUDADriverError(status)}")


def why_no_gpu() -> str | None:
    reason, process = _start_driver()
    if reason is None and process != os.getpid():
        return "this process was forked after CUDA had started, so it cannot use a card; start processes with 'spawn'"
    return reason


@cache
def _start_driver() -> tuple[str | None, int]:
    """Why it did not start, if so, and the process that tried."""
    try:
        status = libcuda().cuInit(0)
    except OSError:
        return "no NVIDIA driver is installed", os.getpid()
    return f"the NVIDIA driver says {driver.CUDADriverError(status)}" if status else None, os.getpid()


def gpu_available() -> bool:
    return why_no_gpu() is None


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise DeviceError(f"there is no GPU: {reason}", hint="the device 'cpu' runs the same code in the emulator")


def current_device() -> int:
    """The card that this thread last chose, through PyTorch, CuPy or CUDA itself."""
    require_gpu()
    return int(driver.ctxGetDevice()) if driver.ctxGetCurrent() else 0


def target_at_hand(device: int | None = None) -> Target:
    """The target of a card, by default the current one; with no GPU, the default target."""
    if device is None and not gpu_available():
        return DEFAULT_TARGET
    return _card(current_device() if device is None else device)


@cache
def _card(device: int) -> Target:
    handle, value, name = _handle(device), ctypes.c_int(), ctypes.create_string_buffer(256)

    def attribute(code: int) -> int:
        check(libcuda().cuDeviceGetAttribute(ctypes.byref(value), code, handle), f"asking about GPU {device}")
        return value.value

    check(libcuda().cuDriverGetVersion(ctypes.byref(value)), "asking for the driver's version")
    if value.value < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {value.value // 1000}.{value.value % 1000 // 10}, and Nautilus needs 13",
            hint="install driver 580 or later, or use the device 'cpu', which runs the same code in the emulator",
        )
    check(libcuda().cuDeviceGetName(name, len(name), handle), f"asking about GPU {device}")
    card = name.value.decode(errors="replace")
    return replace(
        target_for(card, attribute(_MAJOR), attribute(_MINOR)),
        multiprocessors=attribute(_MULTIPROCESSORS),
        shared_per_block=attribute(_SHARED_PER_BLOCK),
        threads_per_multiprocessor=attribute(_THREADS_PER_MULTIPROCESSOR),
        l2_bytes=attribute(_L2_BYTES),
    )


def target_for(card: str, major: int, minor: int) -> Target:
    """The target of a compute capability."""
    if major < 8:
        raise DeviceError(
            f"{card} has compute capability {major}.{minor}, and Nautilus needs 8.0 or later",
            hint="the device 'cpu' runs the same code in the emulator",
        )
    return replace(target_named(f"sm_{major}{minor}"), card=card)


def _handle(device: int) -> ctypes.c_int:
    require_gpu()
    handle = ctypes.c_int()
    check(libcuda().cuDeviceGet(ctypes.byref(handle), device), f"finding GPU {device}")
    return handle


@cache
def context_of(device: int) -> int:
    """The card's primary context, which PyTorch and CuPy use too. It is held until the process ends."""
    context = ctypes.c_void_p()
    check(libcuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), _handle(device)), f"starting GPU {device}")
    return context.value or 0


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes a card current, for every library in this thread, and reports what fails on it as a DeviceError."""
    context = context_of(device)
    previous = driver.ctxGetCurrent()
    driver.ctxSetCurrent(context)
    try:
        yield
    except CUDA_ERRORS as error:
        raise DeviceError(f"GPU {device} reports {error}") from error
    finally:
        # A thread with no context is on card 0 already, and its next calls are quicker if the context stays.
        if previous or device:
            driver.ctxSetCurrent(previous)


def copy_memory(destination: int, source: int, size: int, stream: int) -> None:
    """Queues a copy between any two of the host and the current card."""
    if size:
        runtime.memcpyAsync(destination, source, size, runtime.memcpyDefault, stream)


def synchronize(stream: int) -> None:
    runtime.streamSynchronize(stream)


def synchronize_card() -> None:
    """Waits for all streams of the current card."""
    runtime.deviceSynchronize()


def queue_wait(stream: int, other: int) -> None:
    """Makes the later work of `stream` wait for what `other` holds now. The host does not wait."""
    event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
    try:
        runtime.eventRecord(event, other)
        runtime.streamWaitEvent(stream, event)
    finally:
        runtime.eventDestroy(event)  # CUDA keeps it until it has happened


def is_capturing(stream: int) -> bool:
    return bool(stream) and bool(runtime.streamIsCapturing(stream))
