"""`nautilus explain --profile`: shows Nsight Compute's counters beside the estimates."""

import textwrap
from dataclasses import asdict, replace
from functools import partial

from nautilus.api.arguments import Arguments
from nautilus.api.tuning import setup_of
from nautilus.api.variants import Variants
from nautilus.cli.output import table
from nautilus.errors import DeviceError
from nautilus.tuners.explain.ncu import ProfiledFeature, find_ncu, profile
from nautilus.tuners.measure.device import CudaDevice
from nautilus.tuners.results import format_seconds


def counters(variants: Variants, arguments: Arguments) -> tuple[list[object], str]:
    """Profiles the kernel under Nsight Compute. Returns the counters as facts for JSON, and as text."""
    card = variants.options.gpu_to_tune(None)
    if card is None:
        raise DeviceError("--profile needs a GPU of the target", hint="without it, explain gives the estimates alone")
    ncu, (setup, _) = find_ncu(), setup_of(variants, arguments, 0)
    variant = variants.variant(variants.bind_call(arguments).alone)
    kernels = profile(ncu, replace(setup, problem=variant.problem), variant.choice, partial(CudaDevice, card))
    texts = [
        f"kernel {kernel.name}, in one run under Nsight Compute:\n"
        + textwrap.indent(table([("", "predicted", "measured", "ratio"), *map(_row, kernel.counters)]), "  ")
        for kernel in kernels
    ]
    return [asdict(kernel) for kernel in kernels], "\n\n".join(texts)


def _row(counter: ProfiledFeature) -> tuple[str, str, str, str]:
    def shown(value: float) -> str:
        if counter.feature == "seconds":
            return format_seconds(value)
        return f"{value:,.0f}" if value > 9 else f"{value:.2f}"  # only one digit needs decimals

    measured = "n/a" if counter.measured is None else shown(counter.measured)
    ratio = f"{counter.predicted / counter.measured:.2f}" if counter.measured else ""
    return counter.feature, shown(counter.predicted), measured, ratio
