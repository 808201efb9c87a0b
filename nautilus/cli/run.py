"""`nautilus run`: runs a kernel on files or random inputs, and compares its outputs with the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nautilus.api.kernel import Kernel
from nautilus.api.variants import Variants
from nautilus.cli.npy import FROM_NUMPY, check_writable, read_array, write_array
from nautilus.cli.options import Request
from nautilus.cli.output import finish
from nautilus.errors import ArgumentError, suggest
from nautilus.lang.compare import Comparison, compare
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.builtins import TYPES
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.sema.bind import bind, scalar_values
from nautilus.lang.syntax.ast import Param
from nautilus.runtime.gpu import target_at_hand
from nautilus.tuners.measure.inputs import Array, random_array, sample_points, shape_of
from nautilus.tuners.measure.reduced_problem import work
from nautilus.tuners.measure.sampled_check import Oracle, sharing_recurrences

_WHOLE = 2e9  # operations; beyond them the reference is computed only at some points
_POINTS = 1024  # of each output
_REFERENCE_SECONDS = 60.0  # for the points of one output


def run(
    request: Request, input_files: Mapping[str, Path], output_files: Mapping[str, Path], is_compared: bool, seed: int
) -> None:
    """Runs the kernel, saves the outputs that have a file, and compares all of them with the reference."""
    variants = request.load()
    program, definition, options = variants.program, variants.definition, request.options
    _check_names(variants, input_files, definition.inputs, "input")
    # X names the update X' too, so that a shell needs no quotes for the prime.
    primed = {old: new for new, old in definition.updates.items()}
    output_files = {primed.get(name, name): path for name, path in output_files.items()}
    _check_names(variants, output_files, definition.outputs, "output")
    check_writable(output_files)
    params = {param.name.text: param for param in definition.inputs}
    loaded = {name: read_array(path, _wanted(params[name], request)) for name, path in input_files.items()}
    found = {name: (array.shape, FROM_NUMPY[array.dtype]) for name, array in loaded.items()}
    bindings = bind(program, definition, found, request.given)
    algorithm, scalars = variants.static(bindings), scalar_values(program, definition, bindings, request.given)
    gpu, rng = options.gpu_to_run(None), np.random.default_rng(seed)
    inputs = {t.name: loaded[t.name] if t.name in loaded else random_array(algorithm, t, rng) for t in algorithm.inputs}

    updated = definition.updates.values()  # the reference needs their old values
    result = Kernel(variants, request.given)(*(x.copy() if name in updated else x for name, x in inputs.items()))
    results = result if isinstance(result, tuple) else (result,)
    outputs: dict[str, Array] = {t.name: array for t, array in zip(algorithm.outputs, results, strict=True)}
    for name, path in output_files.items():  # first, so that a slow or failed comparison loses nothing
        write_array(path, outputs[name])

    comparisons = compared_in_time(algorithm, inputs, outputs, scalars, options.math, rng) if is_compared else {}

    target = options.target_for(None).name
    lines = [run_summary(algorithm.name, target, gpu, [name for name in inputs if name not in loaded])]
    reports = {}
    for tensor in algorithm.outputs:
        name, shape, comparison = tensor.name, list(shape_of(tensor)), comparisons.get(tensor.name)
        lines.append(
            f"{name}: {tensor.dtype}{shape}" + (f", saved to {output_files[name]}" if name in output_files else "")
        )
        if comparison:
            is_sampled = comparison.ok and comparison.checked < outputs[name].size
            lines.append(f"{comparison}" + (f", at {comparison.checked:,} sampled elements" if is_sampled else ""))
        elif is_compared and outputs[name].size:
            lines.append(f"{name} was not compared: the reference is too slow at these sizes, so try smaller ones")
        reports[name] = {
            "type": tensor.dtype.name,
            "shape": shape,
            "file": str(output_files[name]) if name in output_files else None,
            "comparison": comparison and {k: v for k, v in asdict(comparison).items() if k != "output"},
        }
    facts = {"kernel": algorithm.name, "target": target, "device": "cpu" if gpu is None else "gpu", "outputs": reports}
    finish(request.as_json, facts, "\n".join(lines), status=0 if all(c.ok for c in comparisons.values()) else 1)


def run_summary(name: str, target: str, gpu: int | None, random_inputs: Sequence[str]) -> str:
    """Says in one line what ran, where, and which of its inputs were random."""
    place = "in the emulator" if gpu is None else f"on {target_at_hand(gpu).card}"
    summary = f"{name} for {target} ran {place}"
    return f"{summary}, with random {', '.join(random_inputs)}" if random_inputs else summary


def _check_names(variants: Variants, files: Mapping[str, Path], params: Sequence[Param], kind: str) -> None:
    known = [param.name.text for param in params]
    for name in files:
        if name not in known:
            raise ArgumentError(f"{variants.definition.name} has no {kind} {name}", hint=suggest(name, known))


def _wanted(param: Param, request: Request) -> DType | None:
    """Returns a parameter's type, if its declaration or --set gives it."""
    declared = param.type.text if param.type else ""
    return TYPES.get(declared) or TYPES.get(str(request.given.get(declared)))


def compared_in_time(
    algorithm: Algorithm,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    scalars: Mapping[str, Any],
    math: str,
    rng: np.random.Generator,
) -> dict[str, Comparison]:
    """Compares the outputs with the reference: whole if they are small, and else at as many points as time allows.

    An output of which the reference could not compute even a few elements has no entry.
    """
    if work(algorithm) <= _WHOLE:
        return {comparison.output: comparison for comparison in compare(algorithm, inputs, outputs, scalars, math)}
    oracle, found = Oracle(algorithm, inputs, scalars, math, _REFERENCE_SECONDS), {}
    for name, output in outputs.items():
        points = sharing_recurrences(algorithm, name, sample_points(output.shape, _POINTS, rng))
        if len(points) and (comparison := oracle.compare(name, points, output[tuple(points.T)].reshape(-1))):
            found[name] = comparison
    return found
