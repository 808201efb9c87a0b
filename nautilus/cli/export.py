"""`nautilus export`: writes a kernel as CUDA source and a C header."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nautilus.api.arguments import Arguments
from nautilus.api.variants import BoundCall, Scope, Variants
from nautilus.cli.options import Request
from nautilus.cli.output import finish
from nautilus.codegen.cuda.export import MARK, WEIGHTS_MARK, exported_files
from nautilus.codegen.cuda.export.device import nvcc_flag
from nautilus.codegen.cuda.export.interface import Interface, Limit
from nautilus.errors import ArgumentError
from nautilus.lang.ir.builtins import TYPES
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Var
from nautilus.lang.sema.bind import scalar_values
from nautilus.lang.sema.signature import written
from nautilus.runtime.files import write_atomically

_ORIGINS = {
    "default": "the default one: `nautilus tune`, with the same options, may find a faster one",
    "nearest": "that of the nearest tuning record",
    "tuned": "the tuned one",
}


def export(request: Request, folder: Path, name: str | None) -> None:
    """Writes the kernel as NAME.h and NAME.cu in the folder."""
    variants = request.load()
    instance = variants.bind_call(Arguments(request.given))
    interface = _interface(variants, instance, request.given, variants.definition.name if name is None else name)
    variant = variants.variant(replace(instance, scope=Scope.EACH_CLASS))
    files = write_files(folder, exported_files(interface, variant.module))

    origin = variant.choice.origin
    had_choices = not variants.written(instance.problem, instance.sizes).as_written
    lines = [f"wrote {' and '.join(files)}; build with nvcc {nvcc_flag(variant.module)}"]
    if had_choices:
        lines.append(f"the schedule is {_ORIGINS[origin]}")
    facts = {
        "kernel": variants.definition.name,
        "name": interface.name,
        "target": instance.problem.target.name,
        "origin": origin,
        "files": files,
        "nvcc": nvcc_flag(variant.module),
    }
    finish(request.as_json, facts, "\n".join(lines))


def _interface(variants: Variants, instance: BoundCall, given: Mapping[str, object], name: str) -> Interface:
    """Describes the exported C function.

    A scalar that has a value from --set is fixed, and the others are parameters.
    """
    definition, scalars, notes = variants.definition, {}, {}
    for param in definition.scalars:
        assert param.type is not None
        dtype = TYPES.get(param.type.text) or instance.bindings[param.type.text]
        assert isinstance(dtype, DType)
        if param.name.text not in given:
            scalars[param.name.text] = dtype
        if param.default:
            notes[param.name.text] = f"its default is {written(param.default)}"
    rest = replace(definition, params=tuple(param for param in definition.params if param.name.text not in scalars))
    fixed = scalar_values(variants.program, rest, instance.bindings, given)
    algorithm = instance.general.algorithm
    values = "".join(f", {key}={value}" for key, value in (*algorithm.types, *algorithm.constants, *fixed.items()))
    title = f"The kernel {definition.name}{values}"
    limits = tuple(Limit.on_product([*map(Var, limit.sizes)], limit.most, limit.least) for limit in algorithm.limits)
    tensors = algorithm.inputs, tuple(tensor for tensor in algorithm.outputs if tensor.name not in algorithm.updates)
    return Interface(
        name, title, *tensors, algorithm.dynamic, scalars, fixed, notes, limits=limits, updates=algorithm.updates
    )


def write_files(folder: Path, contents: Mapping[str, bytes]) -> list[str]:
    """Writes files into the folder, and returns their paths. It replaces only files that an earlier export wrote."""
    files = {folder / name: data for name, data in contents.items()}
    try:
        for path in files:
            if path.exists() and not _is_exported(path):
                message = f"{path} exists, and `nautilus export` did not write it"
                raise ArgumentError(message, hint="move it away, or choose another folder or --name")
        for path, data in files.items():
            write_atomically(Path(os.path.realpath(path)), data, is_users=True)
    except OSError as error:
        reason = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise ArgumentError(f"cannot write {path}: {reason}") from None
    return list(map(str, files))


def _is_exported(path: Path) -> bool:
    """Whether a file starts with one of the marks that an export writes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)).startswith((MARK.encode(), WEIGHTS_MARK.encode()))
