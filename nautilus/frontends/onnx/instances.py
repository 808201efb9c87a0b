"""Translates a model for inputs of certain shapes, and tells which later calls the same translation serves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nautilus.errors import ArgumentError
from nautilus.frontends.compile.partition import PartitionedGraph, partition
from nautilus.frontends.graph.symbolic import Shape, Size, symbol, value_of
from nautilus.frontends.graph.tensors import GraphTensor, Input, ancestry, placeholder
from nautilus.frontends.onnx.facts import Condition, TranslationFacts
from nautilus.frontends.onnx.folding import settled
from nautilus.frontends.onnx.reading import Network, Port
from nautilus.frontends.onnx.tensors import Array
from nautilus.frontends.onnx.translating import translate
from nautilus.lang.ir.builtins import count
from nautilus.lang.ir.dtypes import F8E4M3, F8E5M2, DType


@dataclass(frozen=True)
class GivenInput:
    """An input of a call. Its values are fetched only if a shape depends on them."""

    shape: tuple[int, ...]
    values: Callable[[], Array]


@dataclass(frozen=True, eq=False)
class TranslatedModel:
    """A model as a partitioned graph, with the conditions under which it is right."""

    plan: PartitionedGraph  # its outputs are the model's, and then the outcome of each check
    checks: tuple[str, ...]  # what to say if one fails
    inputs: tuple[GraphTensor, ...]
    weights: Mapping[GraphTensor, Array]  # dense; the plan's other placeholders
    places: Mapping[str, tuple[int, int]]  # an input and an axis of it that have each dynamic size
    conditions: frozenset[Condition]
    read: Mapping[int, Array]  # the inputs whose values it was made for

    @cached_property
    def has_fp8(self) -> bool:
        stored = (*self.inputs, *self.weights, *(place.root for piece in self.plan.pieces for place in piece.outputs))
        return any(tensor.dtype in (F8E4M3, F8E5M2) for tensor in stored)

    def sizes(self, given: Sequence[GivenInput]) -> dict[str, int]:
        return {name: given[at].shape[axis] for name, (at, axis) in self.places.items()}

    def serves(self, given: Sequence[GivenInput]) -> bool:
        pairs = list(zip(self.inputs, given, strict=True))
        if any(tensor.rank != len(x.shape) for tensor, x in pairs):
            return False
        sizes = self.sizes(given)
        return (
            all(tuple(value_of(n, sizes) for n in tensor.shape) == x.shape for tensor, x in pairs)
            and all(condition.holds(sizes) for condition in self.conditions)
            and all(given[at].values().tobytes() == values.tobytes() for at, values in self.read.items())
        )


def check_input(port: Port, shape: tuple[int, ...], dtype: DType) -> None:
    """Checks an input's type and shape.

    Axes of one name need not agree: exporters reuse names, and other runtimes let that pass.
    """
    wanted = shape if port.shape is None else port.shape
    fits = len(wanted) == len(shape) and all(a == b for a, b in zip(wanted, shape, strict=True) if isinstance(a, int))
    if dtype != port.dtype or not fits:
        hint = f"it needs {count(len(wanted), 'axis', 'axes')}" if len(wanted) != len(shape) else None
        raise ArgumentError(f"the input {port.name!r} must be {port}, but it is {dtype}{list(shape)}", hint=hint)


def instantiate(network: Network, given: Sequence[GivenInput], dynamic: Sequence[str]) -> TranslatedModel:
    """Translates and partitions a model for a call. The sizes named in `dynamic` stay symbols."""
    places: dict[str, tuple[int, int]] = {}
    sizes: dict[str, int] = {}

    def shape_of(at: int, port: Port) -> Shape:
        shape = list[Size](given[at].shape)
        for axis, (name, extent) in enumerate(zip(port.shape or (), given[at].shape, strict=False)):
            if isinstance(name, str) and name in dynamic and sizes.setdefault(name, extent) == extent:
                places.setdefault(name, (at, axis))
                shape[axis] = symbol(name)
        return tuple(shape)

    inputs = [placeholder(port.name, shape_of(at, port), port.dtype) for at, port in enumerate(network.inputs)]
    facts = TranslationFacts(sizes, {tensor: x.values for tensor, x in zip(inputs, given, strict=True)})
    outputs = [settled(tensor, facts) for tensor in translate(network, inputs, facts)]
    outputs += [check.holds for check in facts.checks]
    stored = (tensor for tensor in ancestry(outputs) if isinstance(tensor.source, Input) and tensor not in facts.inputs)
    return TranslatedModel(
        partition(outputs),
        tuple(f"{network.file}: {check.message}" for check in facts.checks),
        tuple(inputs),
        {tensor: np.asarray(facts.constants[tensor], order="C") for tensor in stored},
        places,
        frozenset(facts.conditions),
        {at: facts.read[tensor] for at, tensor in enumerate(inputs) if tensor in facts.read},
    )
