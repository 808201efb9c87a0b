"""The slow path of a call: it binds, compiles if need be, allocates, and runs on a GPU or in the emulator."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from nautilus.api.arguments import Arguments
from nautilus.api.variants import BoundCall, Variant, Variants
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray, dense_strides
from nautilus.runtime.execute import ordered_with_owners, run_in_emulator, run_on_gpu, warm_up

_SLOW_EMULATION = 1e10  # operations: several minutes


def call(variants: Variants, arguments: Arguments, given: str, keywords: Mapping[str, Any]) -> Any:
    """Runs a call, and gives its results.

    `given` and `keywords` are the two sources of `arguments.given`, by which the dispatch cache knows a later call.
    """
    bound, library = variants.bind_call(arguments), arguments.library
    scalars = variants.scalars(arguments, bound.bindings)
    device = variants.options.gpu_to_run(arguments.place)
    if device is not None:
        warm_up(device)
    variant = variants.variant(bound)
    inputs = {name: argument.array for name, argument in arguments.inputs.items()}
    outputs, theirs = _output_arrays(bound, arguments), arguments.written
    owners = {argument.array: argument.library for argument in arguments.all.values()}
    with ordered_with_owners(owners, library, arguments.place):
        if device is None:
            _warn_if_slow(variants, variant, bound)
            run_in_emulator(variant.module, inputs, outputs, {**scalars, **bound.sizes}, library)
        else:
            plan, written = variant.launch_plan(device, bound.sizes), list(outputs.values())
            run_on_gpu(plan, list(inputs.values()), written, scalars, library)
            variants.dispatch_cache.learn(
                given, keywords, arguments, bound.bindings, scalars, variant.deterministic, plan, written
            )
    for argument in theirs.values():
        argument.library.written(argument.value, argument.array)
    results = [
        theirs[name].value if name in theirs else library.export(x.owner, x.dtype) for name, x in outputs.items()
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _output_arrays(bound: BoundCall, arguments: Arguments) -> dict[str, StridedArray]:
    """Gives each output's array. Those that the user did not pass are made dense, with the first argument's library."""
    library, place, arrays = arguments.library, arguments.place, {}
    with nullcontext() if place is None else gpu.on_device(place):
        for tensor in bound.problem.algorithm.outputs:
            if argument := arguments.written.get(tensor.name):
                arrays[tensor.name] = argument.array
                continue
            shape = tuple(evaluate(extent, bound.sizes) for extent in tensor.shape)
            value = library.allocator(shape, tensor.dtype, place)()
            address = library.address_of(value)
            arrays[tensor.name] = StridedArray(value, address, shape, dense_strides(shape), tensor.dtype, place)
    return arrays


def _warn_if_slow(variants: Variants, variant: Variant, bound: BoundCall) -> None:
    """Warns of a call that would keep the emulator busy for minutes."""
    from nautilus.schedule.plan.planner import apply_schedule
    from nautilus.tuners.measure.reduced_problem import work  # a call on a GPU should not pay for these
    from nautilus.tuners.space import works_of

    if work(variants.static(bound.bindings)) <= _SLOW_EMULATION:
        return
    # Scans, scatters and masks take less than their formulas say.
    works = works_of(variant.problem, apply_schedule(variant.problem, variant.choice.schedule), bound.sizes)
    if (operations := sum(x.tasks * (x.operations + x.tensor_operations) for x in works)) > _SLOW_EMULATION:
        warnings.warn(
            f"{variants.definition.name} runs in the emulator, where its {operations:.0e} operations may take minutes "
            "or hours; smaller sizes test the same code",
            RuntimeWarning,
            stacklevel=4,
        )
