"""A call the long way: bind, compile if need be, allocate, and run on a card or in the emulator."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from nautilus.api.arguments import Arguments
from nautilus.api.variants import BoundCall, Variant, Variants
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray, dense_strides
from nautilus.runtime.execute import run_in_emulator, run_on_card
from nautilus.runtime.streams import ordered_with_owners
from nautilus.runtime.warming import warm_up

_SLOW_EMULATION = 1e10  # operations: several minutes


def call(variants: Variants, arguments: Arguments, given: str, keywords: Mapping[str, Any]) -> Any:
    """`given` and `keywords` are the two sources of `arguments.given`, by which a later call finds its shortcut."""
    instance, library = variants.instance(arguments), arguments.library
    scalars = variants.scalars(arguments, instance.bindings)
    card = variants.options.card_to_run(arguments.place)
    if card is not None:
        warm_up(card)
    variant = variants.variant(instance)
    inputs = {name: argument.array for name, argument in arguments.inputs.items()}
    outputs = {name: argument.array for name, argument in arguments.outputs.items()} or _allocate(instance, arguments)
    owners = {argument.array: argument.library for argument in arguments.all.values()}
    with ordered_with_owners(owners, library, arguments.place):
        if card is None:
            _warn_if_slow(variants, variant, instance)
            run_in_emulator(variant.module, inputs, outputs, {**scalars, **instance.sizes}, library)
        else:
            prepared, written = variant.prepared(card, instance.sizes), list(outputs.values())
            run_on_card(prepared, list(inputs.values()), written, scalars, library)
            variants.shortcuts.learn(
                given, keywords, arguments, instance.bindings, scalars, variant.deterministic, prepared, written
            )
    for argument in arguments.outputs.values():
        argument.library.written(argument.value, argument.array)
    results = [argument.value for argument in arguments.outputs.values()]
    results = results or [library.export(array.owner, array.dtype) for array in outputs.values()]
    return results[0] if len(results) == 1 else tuple(results)


def _allocate(instance: BoundCall, arguments: Arguments) -> dict[str, StridedArray]:
    library, place, arrays = arguments.library, arguments.place, {}
    with nullcontext() if place is None else gpu.on_device(place):
        for tensor in instance.problem.algorithm.outputs:
            shape = tuple(evaluate(extent, instance.sizes) for extent in tensor.shape)
            value = library.allocator(shape, tensor.dtype, place)()
            address = library.address_of(value)
            arrays[tensor.name] = StridedArray(value, address, shape, dense_strides(shape), tensor.dtype, place)
    return arrays


def _warn_if_slow(variants: Variants, variant: Variant, instance: BoundCall) -> None:
    from nautilus.schedule.plan.planner import apply_schedule
    from nautilus.tuners.measure.reduced_problem import work  # a call on a card should not pay for these
    from nautilus.tuners.space import works_of

    if work(variants.static(instance.bindings)) <= _SLOW_EMULATION:
        return
    # Scans, scatters and masks take less than their formulas say.
    works = works_of(variant.problem, apply_schedule(variant.problem, variant.choice.schedule), instance.sizes)
    if (operations := sum(x.tasks * (x.operations + x.tensor_operations) for x in works)) > _SLOW_EMULATION:
        warnings.warn(
            f"{variants.definition.name} runs in the emulator, where its {operations:.0e} operations may take minutes "
            "or hours; smaller sizes test the same code",
            RuntimeWarning,
            stacklevel=4,
        )
