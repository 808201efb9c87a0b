"""Starts NVRTC and a card in the background, while the first call is still completing its schedule."""

import threading
from contextlib import suppress
from functools import cache

from nautilus.errors import DeviceError
from nautilus.forks import delaying_forks
from nautilus.runtime import gpu, nvrtc

_SOURCE = 'extern "C" __global__ void warm(float* x) { x[threadIdx.x] += 1; }'


@cache
def warm_up(device: int) -> None:
    # Not a daemon: an exit must not meet NVRTC with its locks held.
    thread = threading.Thread(target=_start, args=(device,), name="nautilus-warm-up", daemon=False)
    with suppress(RuntimeError):  # no more threads can start
        thread.start()


@delaying_forks()
def _start(device: int) -> None:
    with suppress(DeviceError):  # the call meets the same error, and reports it
        nvrtc.compile_cuda(_SOURCE, gpu.target_at_hand(device))
        gpu.context_of(device)
