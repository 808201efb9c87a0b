"""The commands, for an .onnx file. A model is many kernels: they report on each distinct one, or on `--kernel`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nautilus.api.kernel import Form, Kernel
from nautilus.cli.comparing import compared_in_time
from nautilus.cli.export import write_files
from nautilus.cli.model_inputs import inputs_of
from nautilus.cli.npy import check_writable, write_array
from nautilus.cli.output import INTERRUPTED, finish, note
from nautilus.cli.request import Request
from nautilus.codegen.cuda.c_syntax import identifier
from nautilus.codegen.cuda.export import exported_files
from nautilus.codegen.cuda.export.device import nvcc_flag
from nautilus.errors import ArgumentError, suggest
from nautilus.frontends.onnx.linking import link
from nautilus.frontends.onnx.placing import Home
from nautilus.frontends.onnx.plans import Plans, prepared
from nautilus.frontends.onnx.reading import read
from nautilus.frontends.onnx.tensors import FROM_NUMPY
from nautilus.frontends.onnx.tuning import check_kernel_name
from nautilus.frontends.onnx.tuning import tune as tune_model
from nautilus.lang.compare import Comparison
from nautilus.lang.ir.builtins import count
from nautilus.runtime.gpu import target_at_hand
from nautilus.tuners.budget import Budget
from nautilus.tuners.protocol import DEFAULT_TUNER


def _load(request: Request, command: str | None = None) -> Plans:
    """A `command` is one that works on the whole model only."""
    if command and request.kernel is not None:
        raise ArgumentError(f"{command} takes the whole of a model, and no --kernel")
    return Plans(read(request.file), request.options)


def check(request: Request) -> None:
    """Its operators; and once its sizes are known, its translation and every kernel's schedule."""
    plans = _load(request, "check")
    network, kernels = plans.network, []
    lines = [f"{request.file}: {count(len(network.nodes), 'node')}, all of supported operators"]
    lines += [f"input {port.name}: {port}" for port in network.inputs]
    if request.given or not (network.sizes or any(port.shape is None for port in network.inputs)):
        instance = plans.instance(given := inputs_of(network, request.given))
        kernels = prepared(plans.runner(instance, Home()), instance.sizes(given), binaries=False)
        calls = count(sum(kernel.calls for kernel in kernels), "call")
        lines.append(f"it runs as {calls} of {count(len(kernels), 'kernel')}, with no errors")
    else:
        lines.append("attributes, shapes and kernels depend on sizes: give them with --set to check those too")
    facts = {
        "inputs": {port.name: str(port) for port in network.inputs},
        "outputs": network.outputs,
        "kernels": [kernel.name for kernel in kernels],
        "target": request.options.target_for(None).name,
    }
    finish(request.as_json, facts, "\n".join(lines))


def run(request: Request, sources: Mapping[str, Path], sinks: Mapping[str, Path], is_compared: bool, seed: int) -> None:
    plans, rng = _load(request, "run"), np.random.default_rng(seed)
    network, comparisons = plans.network, list[tuple[str, Comparison]]()
    for name in sinks:
        if name not in network.outputs:
            raise ArgumentError(f"{request.file} has no output {name}", hint=suggest(name, network.outputs))
    check_writable(sinks)
    given = inputs_of(network, request.given, sources, rng)

    too_slow: list[str] = []

    def compared(kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        kernel(*inputs, out=outputs)
        found = _comparisons(kernel, inputs, outputs, rng)
        comparisons.extend((kernel.name, comparison) for comparison in found)
        if len(found) < sum(output.size > 0 for output in outputs):
            too_slow.append(kernel.name)

    with (home := plans.home_for(Home(), given)).entered():
        results = [home.get(x) for x in plans.run(given, [home.put(x.values()) for x in given], home)]
    outputs = dict(zip(network.outputs, results, strict=True))
    for name, path in sinks.items():  # first, so that a slow or failed comparison loses nothing
        write_array(path, outputs[name])
    if is_compared:
        plans.step_through(given, compared)

    target, drawn = request.options.target_for(None).name, [p.name for p in network.inputs if p.name not in sources]
    card = request.options.card_to_run(None)
    place = "in the emulator" if card is None else f"on {target_at_hand(card).card}"
    lines = [f"{request.file} for {target} ran {place}" + (f", with random {', '.join(drawn)}" if drawn else "")]
    reports = {}
    for name, array in outputs.items():
        dtype, file = FROM_NUMPY[array.dtype], str(sinks[name]) if name in sinks else None
        lines.append(f"{name}: {dtype}{list(array.shape)}" + (f", saved to {file}" if file else ""))
        reports[name] = {"type": dtype.name, "shape": array.shape, "file": file}
    wrong = [(name, comparison) for name, comparison in comparisons if not comparison.ok]
    lines += [f"in {name}, {comparison}" for name, comparison in wrong]
    lines += [f"{name} was not compared: the reference is too slow at these sizes" for name in dict.fromkeys(too_slow)]
    if is_compared and not wrong and not too_slow:
        lines.append("every kernel's result matches the reference")
    facts = {
        "target": target,
        "device": "cpu" if card is None else "gpu",
        "outputs": reports,
        "comparisons": [{"kernel": name, **asdict(comparison)} for name, comparison in comparisons],
    }
    finish(request.as_json, facts, "\n".join(lines), status=int(bool(wrong)))


def _comparisons(
    kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Any], rng: np.random.Generator
) -> Sequence[Comparison]:
    variants, arguments = kernel._variants, kernel._described(inputs, outputs, {})
    algorithm = variants.static(bindings := variants.bind(arguments))
    read, written = (
        {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
        for tensors, arrays in ((algorithm.inputs, inputs), (algorithm.outputs, outputs))
    )
    scalars = variants.scalars(arguments, bindings)
    return list(compared_in_time(algorithm, read, written, scalars, variants.options.math, rng).values())


def _calls(request: Request) -> Iterator[tuple[Kernel, list[Any], list[Any], int]]:
    """Each distinct call, and how often the model makes it."""
    plans = _load(request)
    instance = plans.instance(given := inputs_of(plans.network, request.given))
    check_kernel_name(request.kernel, [piece.name for piece in instance.plan.pieces])
    samples = plans.runner(instance, Home()).samples(instance.sizes(given))
    return (sample[1:] for sample in samples if request.kernel in (None, sample[0].name))


def schedule(request: Request) -> None:
    found = [{"kernel": k.name, "schedule": k.schedule(*x, out=y)} for k, x, y, _ in _calls(request)]
    finish(request.as_json, {"kernels": found}, "\n".join(entry["schedule"] for entry in found))


def emit(request: Request, form: Form) -> None:
    """The algorithms are printed as the model's .nau text, which every command can read again."""
    found = [
        {"kernel": k.name, "text": k._variants.program.text if form == "algorithm" else k.emit(form, *x, out=y)}
        for k, x, y, _ in _calls(request)
    ]
    text = "\n".join(dict.fromkeys(entry["text"] for entry in found))
    finish(request.as_json, {"form": form, "kernels": found}, text)


def _refuse_options(**given: object) -> None:
    for name, value in given.items():
        if value:
            hint = "`nautilus emit --as algorithm` prints a model's kernels as one"
            raise ArgumentError(f"--{name.replace('_', '-')} needs a .nau file", hint=hint)


def explain(request: Request, profile: bool) -> None:
    _refuse_options(profile=profile)
    found = [(kernel.explain(*x, out=y), calls) for kernel, x, y, calls in _calls(request)]
    found.sort(key=lambda entry: -entry[0].seconds * entry[1])
    facts = {"estimated": True, "kernels": [{"calls": calls, **asdict(report)} for report, calls in found]}
    text = "\n\n".join(f"{count(calls, 'call')} of {str(report).rstrip()}" for report, calls in found)
    finish(request.as_json, facts, text)


def tune(
    request: Request,
    tuner: str | None,
    budget: Budget,
    seed: int,
    write: bool,
    cost_model: str | None,
    report: Path | None,
    workers: str | None,
) -> None:
    _refuse_options(cost_model=cost_model, report=report, workers=workers)
    if write:
        raise ArgumentError("--write needs a .nau file", hint="a model's winners are kept as tuning records")
    plans = _load(request)
    given = inputs_of(plans.network, request.given)
    results = tune_model(plans, given, DEFAULT_TUNER if tuner is None else tuner, budget, seed, request.kernel, note)
    fields = "seconds", "measured", "trials", "notes", "schedule"
    found = [{"kernel": name, **{field: getattr(result, field) for field in fields}} for name, result in results]
    is_interrupted = any(result.interrupted for _, result in results)
    text = "\n".join(f"{result.schedule.rstrip()}\n# {name}: {result}" for name, result in results)
    finish(request.as_json, {"kernels": found, "interrupted": is_interrupted}, text, INTERRUPTED * is_interrupted)


def export(request: Request, folder: Path, name: str | None) -> None:
    plans = _load(request, "export")
    instance = plans.instance(given := inputs_of(plans.network, request.given))
    if fixed := [size for size in request.options.dynamic if size not in instance.places]:
        raise ArgumentError(f"{fixed[0]} cannot be dynamic in this model", hint="leave it out of --dynamic")
    linked = link(plans, instance, instance.sizes(given), identifier(request.file.stem) if name is None else name)
    contents = exported_files(linked.interface, linked.module) | {f"{linked.interface.name}.weights": linked.weights}
    files = write_files(folder, contents)
    flag = nvcc_flag(linked.module)
    facts = {"name": linked.interface.name, "target": linked.module.target.name, "files": files, "nvcc": flag}
    finish(request.as_json, facts, f"wrote {', '.join(files)}; build with nvcc {flag}")
