"""Runs a module on a card or in the emulator, wherever its arrays are and however they overlap."""

from collections.abc import Mapping, Sequence

from nautilus.codegen.module import Module
from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray, may_overlap
from nautilus.runtime.launch import LaunchPlan, ScalarValue
from nautilus.runtime.libraries import NUMPY, Library, cupy_library
from nautilus.runtime.transfer import copy_to_twin, download, has_gaps, twin


def run_on_card(
    prepared: LaunchPlan,
    inputs: Sequence[StridedArray],
    outputs: Sequence[StridedArray],
    scalars: Mapping[str, ScalarValue],
    library: Library,
) -> None:
    """Queues the kernels on the library's current stream. If the arrays are on the host, waits for the results."""
    device, from_host = prepared.device, outputs[0].device is None
    library = cupy_library() if from_host else library
    with gpu.on_device(device):
        stream = library.stream_getter(device)()
        sources = [
            _copy(array, library, device, stream) if from_host or _is_overwritten(array, outputs) else array
            for array in inputs
        ]
        results = [twin(array, library, device) if from_host else array for array in outputs]
        scratch = library.scratch_allocator(prepared.scratch_bytes, device)() if prepared.scratch_bytes else None
        addresses = [array.address for array in (*sources, *results)]
        prepared.launch(addresses, 0 if scratch is None else library.address_of(scratch), scalars, stream)
        if from_host:
            for output, result in zip(outputs, results, strict=True):
                if has_gaps(output):
                    output.numpy()[...] = download(result, stream).numpy()
                else:
                    copy_to_twin(output, result, stream)
            gpu.synchronize(stream)


def run_in_emulator(
    module: Module,
    inputs: Mapping[str, StridedArray],
    outputs: Mapping[str, StridedArray],
    scalars: Mapping[str, ScalarValue],
    library: Library,
) -> None:
    """`scalars` holds the dynamic sizes too."""
    from nautilus.runtime.emulator import emulate

    written = list(outputs.values())
    device = written[0].device
    if device is None:
        sources = {n: _copy(a, NUMPY, None, 0) if _is_overwritten(a, written) else a for n, a in inputs.items()}
        emulate(module, {name: array.numpy() for name, array in {**sources, **outputs}.items()}, scalars)
        return
    stream = library.stream_getter(device)()
    sources = {name: download(array, stream) for name, array in inputs.items()}
    results = {name: twin(array, NUMPY, None) for name, array in outputs.items()}
    emulate(module, {name: array.numpy() for name, array in {**sources, **results}.items()}, scalars)
    for name, output in outputs.items():
        merged = download(output, stream)  # only now, for its gaps may hold an earlier output
        merged.numpy()[...] = results[name].numpy()
        with gpu.on_device(device):
            copy_to_twin(output, merged, stream)
            gpu.synchronize(stream)


def _is_overwritten(array: StridedArray, outputs: Sequence[StridedArray]) -> bool:
    return any(may_overlap(array, output) for output in outputs)


def _copy(array: StridedArray, library: Library, device: int | None, stream: int) -> StridedArray:
    copy = twin(array, library, device)
    copy_to_twin(copy, array, stream)
    return copy
