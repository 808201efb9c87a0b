"""Orders a call on a card with the work of the other libraries whose arrays it uses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray
from nautilus.runtime.libraries import Library

_captured: set[StridedArray] = set()  # a CUDA graph may use them at any later time


@contextmanager
def ordered_with_owners(arrays: Mapping[StridedArray, Library], runner: Library, device: int | None) -> Iterator[None]:
    """Puts what is queued on the runner's stream after the earlier work of each array's library, and before its later.

    DLPack only orders the earlier work, and names no stream. So with such an array, the host waits for the kernels:
    afterwards its library may free, write or read it.
    """
    if device is None or all(library is runner and library.has_known_stream for library in arrays.values()):
        yield
        return
    stream = runner.stream_getter(device)()
    with gpu.on_device(device):
        if gpu.is_capturing(stream):  # nothing runs now, and a graph cannot wait for what is outside it
            _captured.update(array for array, library in arrays.items() if not library.has_known_stream)
            yield
            return
        others = {library.stream_getter(device)() for library in arrays.values()} - {stream}
        for other in others:
            gpu.queue_wait(stream, other)
        try:
            yield
        finally:
            for other in others:
                gpu.queue_wait(other, stream)
            if not all(library.has_known_stream for library in arrays.values()):
                gpu.synchronize(stream)
