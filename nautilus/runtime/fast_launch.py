"""The quick way to launch: for arrays on a GPU that are laid out just as those of an earlier call were.

Everything that follows from the layouts is worked out once, so a call only allocates and passes addresses on.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

# On the path of every call, where the same function of cuda-bindings takes longer.
from cupy_backends.cuda.api.driver import ctxGetCurrent

from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray
from nautilus.runtime.launch import LaunchPlan, ScalarValue
from nautilus.runtime.libraries import FastLibrary

FastLaunch = Callable[[list[int], Sequence[Any] | None, Mapping[str, ScalarValue]], Any]
UpdatingLaunch = Callable[[Sequence[Any], list[int], Mapping[str, ScalarValue]], Any]


def fast_launcher(
    plan: LaunchPlan, library: FastLibrary, inputs: Sequence[StridedArray], outputs: Sequence[StridedArray]
) -> FastLaunch:
    """Makes the function call(addresses, written, scalars), which launches the plan on arrays like these.

    `addresses` are those of the inputs, and then of any `written`. The function returns the output, or a tuple of
    several; or None, having done nothing, if `written` may overlap anything.
    """
    device, launch, scratch_bytes = plan.device, plan.launch, plan.scratch_bytes
    context, current_stream = gpu.context_of(device), library.stream_getter(device)
    address_of, count_write = library.address_of, library.count_write
    allocate, *others = (library.quick_allocator(output.shape, output.dtype, device) for output in outputs)
    take, release = library.workspaces(device)

    # Two arrays are apart unless the difference of their addresses lies in a range that their layouts fix.
    arrays = (*inputs, *outputs)
    spans = [array.span for array in arrays]
    clashes = [
        (i, j, spans[j][0] - spans[i][1], spans[j][1] - spans[i][0])
        for i in range(len(inputs), len(spans))
        for j in range(i)
        if arrays[j] is not arrays[i]
    ]

    def call(addresses: list[int], written: Sequence[Any] | None, scalars: Mapping[str, ScalarValue]) -> Any:
        if ctxGetCurrent() != context:
            with gpu.on_device(device):
                return call(addresses, written, scalars)
        if written is not None:
            for i, j, low, high in clashes:
                if low < addresses[i] - addresses[j] < high:
                    return None
            if count_write:
                count_write(written)
            result = tuple(written) if others else written[0]
        elif others:
            result = (allocate(), *[other() for other in others])
            addresses += map(address_of, result)
        else:
            result = allocate()
            addresses.append(address_of(result))
        stream = current_stream()
        if not scratch_bytes:
            launch(addresses, 0, scalars, stream)
            return result
        scratch = take(scratch_bytes, stream)
        try:
            launch(addresses, scratch, scalars, stream)
        finally:
            release(scratch)
        return result

    return call


def updating_launcher(
    plan: LaunchPlan,
    library: FastLibrary,
    inputs: Sequence[StridedArray],
    outputs: Sequence[StridedArray],
    launch: FastLaunch,
) -> UpdatingLaunch:
    """Makes the function call(arrays, addresses, scalars), for outputs of which some are the very arrays of inputs.

    `arrays` are the inputs, and then those of any `out`. It passes them on to `launch`, from `fast_launcher`.
    """
    fresh = [output for output in outputs if output not in inputs]
    places = [[*inputs, *fresh].index(output) for output in outputs]
    allocators = [library.quick_allocator(output.shape, output.dtype, plan.device) for output in fresh]
    device, address_of, count = plan.device, library.address_of, len(inputs)
    context = gpu.context_of(device)

    def call(arrays: Sequence[Any], addresses: list[int], scalars: Mapping[str, ScalarValue]) -> Any:
        if allocators and len(arrays) == count:
            if ctxGetCurrent() != context:
                with gpu.on_device(device):
                    return call(arrays, addresses, scalars)
            arrays = (*arrays, *[allocate() for allocate in allocators])
            addresses += map(address_of, arrays[count:])
        return launch([*addresses[:count], *[addresses[at] for at in places]], [arrays[at] for at in places], scalars)

    return call
