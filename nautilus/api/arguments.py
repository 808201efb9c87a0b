"""Reads the arrays that a user passes, and checks that they can be used together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from nautilus.errors import ArgumentError
from nautilus.lang.ir.algorithm import updated_by
from nautilus.lang.ir.builtins import count
from nautilus.lang.syntax.ast import Definition
from nautilus.runtime.arrays import StridedArray, may_overlap, may_overlap_itself
from nautilus.runtime.dlpack import DLPackLibrary
from nautilus.runtime.libraries import NUMPY, Library, Torch, known_library
from nautilus.runtime.transfer import compact


@dataclass(frozen=True)
class ArrayArgument:
    value: Any  # the user's object
    library: Library
    array: StridedArray
    is_meta: bool = False  # it has a shape and strides, but no memory and no device


@dataclass(frozen=True)
class Arguments:
    """The arrays and keywords of a call. With no arrays, it stands for dense ones of the given sizes and types."""

    given: Mapping[str, Any]
    inputs: Mapping[str, ArrayArgument] = field(default_factory=dict)
    outputs: Mapping[str, ArrayArgument] = field(default_factory=dict)  # of `out`: all but the updates, or none
    updates: Mapping[str, ArrayArgument] = field(default_factory=dict)  # for each, the input that it is written over

    @property
    def all(self) -> dict[str, ArrayArgument]:
        return {**self.inputs, **self.outputs}

    @property
    def written(self) -> dict[str, ArrayArgument]:
        """The user's arrays that a call writes, by the names of their outputs."""
        return {**self.updates, **self.outputs}

    @property
    def library(self) -> Library:
        """The library of the first array. It makes the outputs, and says which stream is current."""
        return next((argument.library for argument in self.all.values()), NUMPY)

    @property
    def place(self) -> int | None:
        """The GPU that holds the arrays, or None for the host."""
        return next((argument.array.device for argument in self.all.values() if not argument.is_meta), None)


def in_order(
    definition: Definition, arrays: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Moves the inputs that were passed by name to their positions."""
    names = [param.name.text for param in definition.inputs]
    if keywords.keys().isdisjoint(names):
        return tuple(arrays), dict(keywords)
    for name in names[: len(arrays)]:
        if name in keywords:
            raise ArgumentError(f"{definition.name} got {name} twice, by position and by name")
    if missing := [name for name in names[len(arrays) :] if name not in keywords]:
        raise ArgumentError(f"{definition.name} got no array for {', '.join(missing)}")
    ordered = (*arrays, *(keywords[name] for name in names[len(arrays) :]))
    return ordered, {name: value for name, value in keywords.items() if name not in names}


def read_arguments(
    definition: Definition,
    arrays: Sequence[Any],
    out: Any,
    given: Mapping[str, Any],
    takes_meta: bool = False,
    writes_updates: bool = True,
) -> Arguments:
    """Describes each array, and checks their number and their devices, and that outputs can be written.

    A caller that reads no elements `takes_meta` tensors of PyTorch too. Without `writes_updates`, the arrays of
    updates are inputs like any other.
    """
    inputs = [param.name.text for param in definition.inputs]
    updates = definition.updates
    outputs = [param.name.text for param in definition.outputs if param.name.text not in updates]
    if len(arrays) != len(inputs):
        by_name = [param.name.text for param in definition.params if param.shape is None]
        raise ArgumentError(
            f"{definition.name} takes {_counted(inputs)}, but got {len(arrays)}",
            hint=f"scalars and consts go by name: {by_name[0]}=..." if by_name and len(arrays) > len(inputs) else None,
        )
    written = () if out is None else out if isinstance(out, tuple | list) else (out,)
    if out is not None and len(written) != len(outputs):
        hint = f"{', '.join(updates)} cannot go elsewhere: an update is written over its input" if updates else None
        raise ArgumentError(f"out must be {_counted(outputs)}, but it is {len(written)}", hint=hint)
    read: dict[str, ArrayArgument] = {}
    for name, value in zip((*inputs, *outputs), (*arrays, *written), strict=False):
        if takes_meta and isinstance(library := known_library(value), Torch) and value.is_meta:
            read[name] = ArrayArgument(value, library, library.describe_meta(name, value), is_meta=True)
        else:
            is_written = name in outputs or (name in updates.values() and writes_updates)
            read[name] = _read(name, value, not is_written, next(iter(read.values()), None))
    arguments = Arguments(
        given,
        {name: read[name] for name in inputs},
        {name: read[name] for name in outputs if name in read},
        {new: read[old] for new, old in updates.items()},
    )
    real = {name: argument for name, argument in read.items() if not argument.is_meta}
    for (first, a), (second, b) in combinations(real.items(), 2):
        if a.array.device != b.array.device:
            raise ArgumentError(
                f"{first} is on {a.array.place}, but {second} is on {b.array.place}", hint="move them to one device"
            )
    targets = arguments.written if writes_updates else arguments.outputs
    _check_outputs({name: argument.array for name, argument in targets.items() if not argument.is_meta})
    return arguments


def _counted(names: Sequence[str]) -> str:
    return f"{count(len(names), 'array')} ({', '.join(names)})" if names else "no arrays"


def _read(name: str, value: Any, is_input: bool, first: ArrayArgument | None) -> ArrayArgument:
    """Describes one array. The kernels will run on the current stream of the `first` argument's library."""
    library = known_library(value)
    if library is None:
        if not (hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")):
            raise ArgumentError(
                f"{name} must be an array, but it is of type {type(value).__name__}",
                hint="pass an array of NumPy, CuPy or PyTorch, or any that has __dlpack__",
            )
        runner = first.library if first and first.array.device is not None else None
        library = DLPackLibrary(value, runner, is_output=not is_input)
    array = library.describe(name, value)
    return ArrayArgument(value, library, compact(array) if is_input and array.device is None else array)


def _check_outputs(outputs: Mapping[str, StridedArray]) -> None:
    for name, array in outputs.items():
        if not array.writable:
            remedy = "pass an array that its library lets others write in place"
            hint = remedy if updated_by(name) else f"leave out= out, or {remedy}"
            raise ArgumentError(f"the array for {name} is read-only", hint=hint)
        if may_overlap_itself(array):
            raise ArgumentError(f"the array for {name} overlaps itself: its strides are {array.strides}")
    for (first, a), (second, b) in combinations(outputs.items(), 2):
        if may_overlap(a, b):
            raise ArgumentError(f"the arrays for {first} and {second} overlap")
