"""Runs a module on a GPU or in the emulator, wherever its arrays are and however they overlap."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from nautilus.codegen.module import Module
from nautilus.errors import DeviceError
from nautilus.forks import delaying_forks
from nautilus.runtime import gpu, nvrtc
from nautilus.runtime.arrays import StridedArray, may_overlap
from nautilus.runtime.launch import LaunchPlan, ScalarValue
from nautilus.runtime.libraries import NUMPY, Library, cupy_library
from nautilus.runtime.transfer import allocate_like, copy_span, download, has_gaps

_WARM_UP_SOURCE = 'extern "C" __global__ void warm(float* x) { x[threadIdx.x] += 1; }'

_captured: set[StridedArray] = set()  # a CUDA graph may use them at any later time


def run_on_gpu(
    plan: LaunchPlan,
    inputs: Sequence[StridedArray],
    outputs: Sequence[StridedArray],
    scalars: Mapping[str, ScalarValue],
    library: Library,
) -> None:
    """Queues the kernels on the library's current stream. If the arrays are on the host, waits for the results.

    The output of an update is the very StridedArray of its input.
    """
    device, from_host = plan.device, outputs[0].device is None
    library = cupy_library() if from_host else library
    with gpu.on_device(device):
        stream = library.stream_getter(device)()
        sources = [
            _copy(array, library, device, stream) if from_host or _is_overwritten(array, outputs) else array
            for array in inputs
        ]
        on_gpu = dict(zip(inputs, sources, strict=True))
        results = [on_gpu.get(x) or allocate_like(x, library, device) for x in outputs] if from_host else outputs
        scratch = library.scratch_allocator(plan.scratch_bytes, device)() if plan.scratch_bytes else None
        addresses = [array.address for array in (*sources, *results)]
        plan.launch(addresses, 0 if scratch is None else library.address_of(scratch), scalars, stream)
        if from_host:
            for output, result in zip(outputs, results, strict=True):
                if has_gaps(output):
                    output.numpy()[...] = download(result, stream).numpy()
                else:
                    copy_span(output, result, stream)
            gpu.synchronize(stream)


def run_in_emulator(
    module: Module,
    inputs: Mapping[str, StridedArray],
    outputs: Mapping[str, StridedArray],
    scalars: Mapping[str, ScalarValue],
    library: Library,
) -> None:
    """Runs the module on the host, with copies of any arrays on a GPU. `scalars` holds the dynamic sizes too."""
    from nautilus.runtime.emulator import emulate

    written = list(outputs.values())
    device = written[0].device
    if device is None:
        sources = {n: _copy(a, NUMPY, None, 0) if _is_overwritten(a, written) else a for n, a in inputs.items()}
        emulate(module, {name: array.numpy() for name, array in {**sources, **outputs}.items()}, scalars)
        return
    stream = library.stream_getter(device)()
    sources = {name: download(array, stream) for name, array in inputs.items()}
    on_host = {array: sources[name] for name, array in inputs.items()}
    results = {name: on_host.get(array) or allocate_like(array, NUMPY, None) for name, array in outputs.items()}
    emulate(module, {name: array.numpy() for name, array in {**sources, **results}.items()}, scalars)
    for name, output in outputs.items():
        merged = download(output, stream)  # only now, for its gaps may hold an earlier output
        merged.numpy()[...] = results[name].numpy()
        with gpu.on_device(device):
            copy_span(output, merged, stream)
            gpu.synchronize(stream)


def _is_overwritten(array: StridedArray, outputs: Sequence[StridedArray]) -> bool:
    """Whether an output overlaps an input, which then needs a copy.

    An update of the input itself does not count, since its kernels read each old value before they overwrite it.
    """
    return any(array is not output and may_overlap(array, output) for output in outputs)


def _copy(array: StridedArray, library: Library, device: int | None, stream: int) -> StridedArray:
    copy = allocate_like(array, library, device)
    copy_span(copy, array, stream)
    return copy


@contextmanager
def ordered_with_owners(arrays: Mapping[StridedArray, Library], runner: Library, device: int | None) -> Iterator[None]:
    """Synchronizes the runner's stream with the stream of each array's library, before and after the block.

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


@cache
def warm_up(device: int) -> None:
    """Starts NVRTC and a GPU in the background, while the first call is still completing its schedule."""
    # Not a daemon: an exit must not meet NVRTC with its locks held.
    thread = threading.Thread(target=_start_nvrtc_and_gpu, args=(device,), name="nautilus-warm-up", daemon=False)
    with suppress(RuntimeError):  # no more threads can start
        thread.start()


@delaying_forks()
def _start_nvrtc_and_gpu(device: int) -> None:
    with suppress(DeviceError):  # the call meets the same error, and reports it
        nvrtc.compile_cuda(_WARM_UP_SOURCE, gpu.target_at_hand(device))
        gpu.context_of(device)
