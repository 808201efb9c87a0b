"""The commands as they work on an .onnx file.

A model has many kernels, so they report on each distinct one, or on the one that `--kernel` names.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from nautilus.api.kernel import EmitForm, Kernel
from nautilus.cli.export import write_files
from nautilus.cli.npy import check_writable, read_array, write_array
from nautilus.cli.options import Request, TuneOptions
from nautilus.cli.output import INTERRUPTED, finish, note
from nautilus.cli.run import compared_in_time, run_summary
from nautilus.codegen.cuda.c_syntax import identifier
from nautilus.codegen.cuda.export import exported_files
from nautilus.codegen.cuda.export.device import nvcc_flag
from nautilus.errors import ArgumentError, suggest
from nautilus.frontends.onnx.compiler import ModelCompiler, prepared
from nautilus.frontends.onnx.devices import ArrayDevice
from nautilus.frontends.onnx.export import export_model
from nautilus.frontends.onnx.instances import GivenInput, check_input
from nautilus.frontends.onnx.reading import Network, Port, read
from nautilus.frontends.onnx.tensors import FROM_NUMPY, Array
from nautilus.frontends.onnx.tuning import check_kernel_name
from nautilus.frontends.onnx.tuning import tune as tune_model
from nautilus.lang.compare import Comparison
from nautilus.lang.ir.builtins import count
from nautilus.lang.ir.limits import MAX_EXTENT
from nautilus.lang.settings import Setting
from nautilus.tuners.explain.reports import summary_of_calls

_MOST_EXPLAINED = 5  # of a model's distinct calls, unless all are asked for


def _load(request: Request, command: str | None = None) -> ModelCompiler:
    """Reads the model. A command that works only on a whole model passes its name, so that --kernel is refused."""
    if command and request.kernel is not None:
        raise ArgumentError(f"{command} takes the whole of a model, and no --kernel")
    return ModelCompiler(read(request.file), request.options)


def check(request: Request) -> None:
    """Checks a model's operators; and once its sizes are known, its translation and every kernel's schedule."""
    compiler = _load(request, "check")
    network, kernels = compiler.network, []
    lines = [f"{request.file}: {count(len(network.nodes), 'node')}, all of supported operators"]
    lines += [f"input {port.name}: {port}" for port in network.inputs]
    needs_sizes = network.sizes or any(port.shape is None for port in network.inputs)
    if request.given or not needs_sizes:
        instance = compiler.instance(given := _given_inputs(network, request))
        kernels = prepared(compiler.runner(instance, ArrayDevice()), instance.sizes(given), binaries=False)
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


def run(
    request: Request, input_files: Mapping[str, Path], output_files: Mapping[str, Path], is_compared: bool, seed: int
) -> None:
    """Runs the model, and compares each kernel's result with the reference on the inputs that the kernel had."""
    compiler, rng = _load(request, "run"), np.random.default_rng(seed)
    network, comparisons = compiler.network, list[tuple[str, Comparison]]()
    for name in output_files:
        if name not in network.outputs:
            raise ArgumentError(f"{request.file} has no output {name}", hint=suggest(name, network.outputs))
    check_writable(output_files)
    given = _given_inputs(network, request, input_files, rng)

    too_slow: list[str] = []

    def compared(kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        kernel(*inputs, out=outputs)
        found = _comparisons(kernel, inputs, outputs, rng)
        comparisons.extend((kernel.name, comparison) for comparison in found)
        if len(found) < len([output for output in outputs if output.size]):
            too_slow.append(kernel.name)

    with (device := compiler.device_for(ArrayDevice(), given)).entered():
        results = [device.get(x) for x in compiler.run(given, [device.put(x.values()) for x in given], device)]
    outputs = dict(zip(network.outputs, results, strict=True))
    for name, path in output_files.items():  # first, so that a slow or failed comparison loses nothing
        write_array(path, outputs[name])
    if is_compared:
        compiler.step_through(given, compared)

    target, drawn = request.options.target_for(None).name, [p.name for p in network.inputs if p.name not in input_files]
    gpu_number = request.options.gpu_to_run(None)
    lines = [run_summary(str(request.file), target, gpu_number, drawn)]
    reports = {}
    for name, array in outputs.items():
        dtype, file = FROM_NUMPY[array.dtype], str(output_files[name]) if name in output_files else None
        lines.append(f"{name}: {dtype}{list(array.shape)}" + (f", saved to {file}" if file else ""))
        reports[name] = {"type": dtype.name, "shape": array.shape, "file": file}
    wrong = [(name, comparison) for name, comparison in comparisons if not comparison.ok]
    lines += [f"in {name}, {comparison}" for name, comparison in wrong]
    lines += [f"{name} was not compared: the reference is too slow at these sizes" for name in dict.fromkeys(too_slow)]
    if is_compared and not wrong and not too_slow:
        lines.append("every kernel's result matches the reference")
    facts = {
        "target": target,
        "device": "cpu" if gpu_number is None else "gpu",
        "outputs": reports,
        "comparisons": [{"kernel": name, **asdict(comparison)} for name, comparison in comparisons],
    }
    finish(request.as_json, facts, "\n".join(lines), status=1 if wrong else 0)


def _comparisons(
    kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Any], rng: np.random.Generator
) -> Sequence[Comparison]:
    """Compares the outputs of one call of a kernel with the reference on the same inputs."""
    variants, arguments = kernel._variants, kernel._described(inputs, outputs, {})
    algorithm = variants.static(bindings := variants.bind(arguments))
    read, written = (
        {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
        for tensors, arrays in ((algorithm.inputs, inputs), (algorithm.outputs, outputs))
    )
    scalars = variants.scalars(arguments, bindings)
    return list(compared_in_time(algorithm, read, written, scalars, variants.options.math, rng).values())


def _calls(request: Request) -> Iterator[tuple[Kernel, list[Any], list[Any], int]]:
    """Yields each distinct call of a kernel, with its inputs, its outputs, and how often the model makes it."""
    compiler = _load(request)
    instance = compiler.instance(given := _given_inputs(compiler.network, request))
    check_kernel_name(request.kernel, [piece.name for piece in instance.plan.pieces])
    samples = compiler.runner(instance, ArrayDevice()).samples(instance.sizes(given))
    return (sample[1:] for sample in samples if request.kernel in (None, sample[0].name))


def schedule(request: Request) -> None:
    """Prints the completed schedule of each kernel."""
    found = [{"kernel": k.name, "schedule": k.schedule(*x, out=y)} for k, x, y, _ in _calls(request)]
    finish(request.as_json, {"kernels": found}, "\n".join(entry["schedule"] for entry in found))


def emit(request: Request, form: EmitForm) -> None:
    """Prints a form of each kernel.

    Algorithms are printed as the model's .nau text, which every command can read again.
    """
    found = [
        {"kernel": k.name, "text": k._variants.program.text if form == "algorithm" else k.emit(form, *x, out=y)}
        for k, x, y, _ in _calls(request)
    ]
    text = "\n".join(dict.fromkeys(entry["text"] for entry in found))
    finish(request.as_json, {"form": form, "kernels": found}, text)


def _refuse_options(**given: object) -> None:
    """Raises an error if any of these options, which only .nau files take, was given."""
    for name, value in given.items():
        if value:
            hint = "`nautilus emit --as algorithm` prints a model's kernels as one"
            raise ArgumentError(f"--{name.replace('_', '-')} needs a .nau file", hint=hint)


def explain(request: Request, profile: bool, full: bool, report: Path | None) -> None:
    """Prints the estimates for the model, and then for its kernels, sorted by their time over all their calls."""
    _refuse_options(profile=profile, report=report)
    found = [(kernel.explain(*x, out=y), calls) for kernel, x, y, calls in _calls(request)]
    found.sort(key=lambda entry: -entry[0].seconds * entry[1])
    facts = {"estimated": True, "kernels": [{"calls": calls, **asdict(call)} for call, calls in found]}
    if full or len(found) <= 1:
        parts = [f"{count(calls, 'call')} of {call.text(full)}" for call, calls in found]
    else:
        parts = [f"{count(calls, 'call')} of {call.overview()}" for call, calls in found[:_MOST_EXPLAINED]]
        parts.append("The slowest come first. --kernel NAME reports on one in detail, and --full on all.")
    finish(request.as_json, facts, "\n\n".join([summary_of_calls(found), *parts] if len(found) > 1 else parts))


def tune(request: Request, search: TuneOptions) -> None:
    """Tunes the model's kernels within one budget, and prints their winners."""
    _refuse_options(cost_model=search.cost_model, report=search.report, workers=search.workers)
    if search.write:
        raise ArgumentError("--write needs a .nau file", hint="a model's winners are kept as tuning records")
    compiler = _load(request)
    given = _given_inputs(compiler.network, request)
    results = tune_model(compiler, given, search.tuner, search.budget, search.seed, request.kernel, note)
    fields = "seconds", "measured", "trials", "notes", "schedule"
    found = [{"kernel": name, **{field: getattr(result, field) for field in fields}} for name, result in results]
    is_interrupted = any(result.interrupted for _, result in results)
    text = "\n".join(f"{result.schedule.rstrip()}\n# {name}: {result}" for name, result in results)
    finish(
        request.as_json, {"kernels": found, "interrupted": is_interrupted}, text, INTERRUPTED if is_interrupted else 0
    )


def export(request: Request, folder: Path, name: str | None) -> None:
    """Writes the whole model as a header, a CUDA file and a file of weights."""
    compiler = _load(request, "export")
    instance = compiler.instance(given := _given_inputs(compiler.network, request))
    if fixed := [size for size in request.options.dynamic if size not in instance.places]:
        raise ArgumentError(f"{fixed[0]} cannot be dynamic in this model", hint="leave it out of --dynamic")
    name = identifier(request.file.stem) if name is None else name
    linked = export_model(compiler, instance, instance.sizes(given), name)
    contents = exported_files(linked.interface, linked.module) | {f"{linked.interface.name}.weights": linked.weights}
    files = write_files(folder, contents)
    flag = nvcc_flag(linked.module)
    facts = {"name": linked.interface.name, "target": linked.module.target.name, "files": files, "nvcc": flag}
    finish(request.as_json, facts, f"wrote {', '.join(files)}; build with nvcc {flag}")


def _given_inputs(
    network: Network,
    request: Request,
    files: Mapping[str, Path] | None = None,
    rng: np.random.Generator | None = None,
) -> list[GivenInput]:
    """Returns the model's inputs, with shapes from --set and from files, and values from files or at random.

    Without `rng`, the inputs that have no file have no values.
    """
    ports, sizes = {port.name: port for port in network.inputs}, _sizes(network, request.given)
    loaded = {}
    for name, path in (files or {}).items():
        if name not in ports:
            raise ArgumentError(f"{network.file} has no input {name}", hint=suggest(name, ports))
        array = loaded[name] = read_array(path, ports[name].dtype)
        check_input(ports[name], array.shape, FROM_NUMPY[array.dtype])
        for size, extent in zip(ports[name].shape or (), array.shape, strict=False):
            if isinstance(size, str) and sizes.setdefault(size, extent) != extent and size in request.given:
                raise ArgumentError(f"{size} is set to {sizes[size]}, but in {path} it is {extent}")
    others = [port for port in network.inputs if port.name not in loaded]
    if shapeless := [port.name for port in others if port.shape is None]:
        raise ArgumentError(f"the input {shapeless[0]} declares no shape", hint="`nautilus run` takes it by --input")
    named = dict.fromkeys(size for port in others for size in port.shape or () if isinstance(size, str))
    if missing := [size for size in named if size not in sizes]:
        hint = f"as in --set {','.join(f'{size}=8' for size in missing)}"
        if dynamic := [size for size in missing if size in request.options.dynamic]:
            hint += f"; {', '.join(dynamic)} will stay dynamic, and the value is only taken as a typical one"
        raise ArgumentError(f"{network.file} needs a value for {', '.join(missing)}", hint=hint)

    def given(port: Port) -> GivenInput:
        if port.name in loaded:
            return GivenInput(loaded[port.name].shape, lambda: loaded[port.name])
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in port.shape or ())
        return GivenInput(shape, cache(partial(_drawn, port, shape, rng)))

    return list(map(given, network.inputs))


def _sizes(network: Network, settings: Mapping[str, Setting]) -> dict[str, int]:
    """Checks that the values of --set are sizes of the model, and returns them."""
    for name, value in settings.items():
        if name not in network.sizes:
            raise ArgumentError(
                f"no input of {network.file} has a size named {name}", hint=suggest(name, network.sizes)
            )
        if type(value) is not int or not 0 <= value <= MAX_EXTENT:
            raise ArgumentError(f"the size {name} must be a whole number from 0 to 2**48, but it is {value}")
    return {name: int(value) for name, value in settings.items()}


def _drawn(port: Port, shape: tuple[int, ...], rng: np.random.Generator | None) -> Array:
    """Draws random values for an input. Integers are 0 or 1, which serves for masks and for indices into any table."""
    if rng is None:
        raise ArgumentError(f"a shape depends on the values in {port.name}, which only `nautilus run` can be given")
    values = rng.standard_normal(shape, np.float32) if port.dtype.is_float else rng.integers(0, 2, shape)
    return np.asarray(values).astype(port.dtype.numpy)
