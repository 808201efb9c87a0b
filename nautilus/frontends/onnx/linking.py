"""A model's plan as one module, for export: all its launches in order, one block of weights, and shared workspaces."""

import hashlib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import assert_never

from nautilus.api.arguments import Arguments
from nautilus.api.variants import Variants
from nautilus.codegen.cuda.export import WEIGHTS_MARK
from nautilus.codegen.cuda.export.device import KERNEL
from nautilus.codegen.cuda.export.interface import Interface, Limit, Part
from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.codegen.module import Argument, Launch, Module, Pointer, Scalar, TensorMap, Workspace
from nautilus.errors import ArgumentError
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.strides import Place
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensor_names import Names
from nautilus.frontends.graph.tensors import Tensor
from nautilus.frontends.graph.views import count, dense_strides
from nautilus.frontends.onnx.facts import Condition
from nautilus.frontends.onnx.instances import Instance
from nautilus.frontends.onnx.plans import Plans
from nautilus.frontends.onnx.stopping import trapping_module
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import divisor_of, simplify
from nautilus.lang.ir import algorithm
from nautilus.lang.ir.dtypes import BOOL, U8
from nautilus.lang.ir.expr import ZERO, Expr, Op, Var, substitute
from nautilus.lang.ir.printer import print_expr
from nautilus.schedule.names import fresh
from nautilus.schedule.problem import View

_ALIGNMENT = 256


@dataclass(frozen=True)
class Linked:
    interface: Interface
    module: Module
    weights: bytes


def link(plans: Plans, instance: Instance, sizes: Mapping[str, int], name: str) -> Linked:
    network = plans.network
    if instance.read:
        decisive = network.inputs[min(instance.read)].name
        raise ArgumentError(f"{network.file} cannot be exported: a shape depends on the values in {decisive!r}")
    names = Names()
    inputs = {tensor: names.fresh(tensor.name) for tensor in instance.inputs}
    outputs = {tensor: names.fresh(wish) for tensor, wish in zip(instance.plan.outputs, network.outputs, strict=False)}
    outcomes = {instance.plan.places[tensor].root for tensor in instance.plan.outputs[len(network.outputs) :]}
    linker = _Linker(plans, {size: Var(names.fresh(size)) for size in instance.places}, sizes)
    block, (weights, offsets) = names.fresh("weights"), _packed(instance)
    linker.homes |= {tensor: Part(wish, ZERO) for tensor, wish in inputs.items()}
    linker.homes |= {instance.plan.places[tensor].root: Part(wish, ZERO) for tensor, wish in outputs.items()}
    linker.homes |= {tensor: Part(block, index(offset)) for tensor, offset in offsets.items()}
    linker.add_all(instance.plan.pieces, outcomes)

    def declared(tensors: Mapping[Tensor, str]) -> tuple[algorithm.Tensor, ...]:
        return tuple(algorithm.Tensor(n, x.dtype, tuple(map(linker.formula, x.shape))) for x, n in tensors.items())

    interface = Interface(
        name,
        "An ONNX model",
        (*declared(inputs), algorithm.Tensor(block, U8, (index(len(weights)),))),
        declared(outputs),
        tuple(variable.name for variable in linker.variables.values()),
        notes={block: f"the contents of {name}.weights"},
        parts=linker.parts,
        limits=tuple(sorted({*map(linker.limit, instance.conditions), *linker.limits}, key=lambda limit: limit.text)),
        constants={"weights_bytes": len(weights), "weights_mark": weights[:_ALIGNMENT].rstrip(b"\0").decode()},
    )
    return Linked(interface, linker.module(), weights)


def _packed(instance: Instance) -> tuple[bytes, dict[Tensor, int]]:
    """The mark and a digest, and then each weight at a multiple of the alignment."""
    data, offsets = bytearray(_ALIGNMENT), {}
    for tensor, values in instance.weights.items():
        offsets[tensor] = len(data)
        data += values.tobytes() + bytes(-values.nbytes % _ALIGNMENT)
    digest = hashlib.sha256(repr([(x.dtype, x.shape) for x in offsets]).encode() + data).hexdigest()
    data[:_ALIGNMENT] = f"{WEIGHTS_MARK}{digest}".encode().ljust(_ALIGNMENT, b"\0")
    return bytes(data), offsets


class _Linker:
    def __init__(self, plans: Plans, variables: dict[str, Var], sizes: Mapping[str, int]) -> None:
        self._plans, self.variables, self._sizes = plans, variables, sizes
        self.homes: dict[Tensor, Part] = {}
        self.parts: dict[str, Part] = {}
        self.limits: list[Limit] = []  # that the kernels have
        self._launches: list[Launch] = []
        self._workspaces: list[Workspace] = []
        self._free: list[Workspace] = []
        self._symbols: dict[str, dict[str, str]] = {}  # for each source, its kernels' names in the whole
        self._code: list[str] = []

    def formula(self, size: Size) -> Expr:
        return substitute(index(size), self.variables)

    def limit(self, condition: Condition) -> Limit:
        test = ("ne", "eq", "ge", "lt")[2 * condition.is_sign + condition.outcome]
        holds = simplify(Op(test, (self.formula(condition.size), ZERO), BOOL))
        return Limit(holds, print_expr(holds))

    def module(self) -> Module:
        code = "\n".join(self._code)
        target = self._plans.options.target_for(None)
        return Module(f"{prelude_for(code)}\n{code}", target, tuple(self._launches), tuple(self._workspaces))

    def add_all(self, pieces: list[Piece], outcomes: Collection[Tensor]) -> None:
        """A trap follows each piece that makes one of the `outcomes` of checks."""
        last = {place.root: at for at, piece in enumerate(pieces) for place in (*piece.outputs, *piece.inputs)}
        held: dict[Tensor, Workspace] = {}
        for at, piece in enumerate(pieces):
            for root in (place.root for place in piece.outputs if place.root not in self.homes):
                held[root] = self._take(self.formula(count(root.shape) * root.dtype.bytes))
                self.homes[root] = Part(held[root].name, ZERO)
            self._add(piece)
            for root in (place.root for place in piece.outputs if place.root in outcomes):
                self._add_trap(held[root])
            self._free += [held.pop(root) for root in list(held) if last[root] == at]

    def _take(self, size: Expr) -> Workspace:
        """A model has few different sizes, so memory that goes only to a tensor of the same size is reused well."""
        found = next((space for space in self._free if space.bytes is size), None)
        if found:
            self._free.remove(found)
        else:
            self._workspaces.append(found := Workspace(f"workspace {len(self._workspaces)}", size))
        return found

    def _add(self, piece: Piece) -> None:
        variants = self._plans.variants(piece)
        module, tensors = self._compiled(piece, variants)
        renamed = {ours: self.variables[theirs] for ours, theirs in piece.sizes.items()}
        own = {space.name: self._take(substitute(space.bytes, renamed)) for space in module.workspaces}
        places = {name: space.name for name, space in own.items()}
        for name, place in tensors.items():
            home, places[name] = self.homes[place.root], f"{name} of {piece.name}, call {len(self._launches)}"
            offset = home.offset + self.formula(place.offset * place.root.dtype.bytes)
            self.parts[places[name]] = Part(home.base, offset)
        symbols = self._included(module)
        self._launches += [
            replace(
                launch,
                function=symbols[launch.function],
                blocks=substitute(launch.blocks, renamed),
                arguments=tuple(_moved(argument, places, renamed) for argument in launch.arguments),
            )
            for launch in module.launches
        ]
        self._free += own.values()

    def _add_trap(self, outcome: Workspace) -> None:
        module = trapping_module(self._plans.options.target_for(None))
        (launch,) = module.launches
        function = self._included(module)[launch.function]
        self._launches.append(replace(launch, function=function, arguments=(Pointer(outcome.name),)))

    def _compiled(self, piece: Piece, variants: Variants) -> tuple[Module, dict[str, Place]]:
        instance = variants.bind_call(Arguments({ours: self._sizes[theirs] for ours, theirs in piece.sizes.items()}))
        params = (*instance.general.algorithm.inputs, *instance.general.algorithm.outputs)
        tensors = {param.name: place for param, place in zip(params, (*piece.inputs, *piece.outputs), strict=True)}
        ours = {theirs: Var(name) for name, theirs in piece.sizes.items() if name in instance.general.algorithm.dynamic}
        for limit in instance.general.algorithm.limits:
            self.limits.append(Limit.on_product([self.variables[piece.sizes[n]] for n in limit.sizes], limit.most))
        views = {name: _view(place, ours) for name, place in tensors.items()}
        return variants.variant(replace(instance, general=replace(instance.general, views=views))).module, tensors

    def _included(self, module: Module) -> dict[str, str]:
        if module.source not in self._symbols:
            taken = [name for names in self._symbols.values() for name in names.values()]
            head, first, rest = module.source.partition(KERNEL)
            symbols, code = self._symbols.setdefault(module.source, {}), first + rest
            for launch in module.launches:
                symbols[launch.function] = fresh(launch.function, [*taken, *symbols.values()])
            code = re.sub(r"\b\w+(?=\(\n)", lambda found: symbols.get(found[0], found[0]), code)
            self._code.append(re.match(r"(//.*\n)*", head)[0] + code)  # type: ignore[index]
        return self._symbols[module.source]


def _view(place: Place, ours: Mapping[str, Var]) -> View:
    """As a call would see the array, so that the same tuning records serve."""
    triples = zip(place.shape, place.strides, dense_strides(place.shape), strict=True)
    strides = [index(dense if extent == 1 else stride) for extent, stride, dense in triples]
    if foreign := {name for stride in strides for name in stride.free} - set(ours):
        raise ArgumentError(f"{min(foreign)} cannot be dynamic in an export, because of the strides of {place.root}")
    alignment = math.gcd(divisor_of(index(place.offset * place.root.dtype.bytes)), VECTOR_BYTES)
    return View(tuple(simplify(substitute(stride, ours)) for stride in strides), alignment)


def _moved(argument: Argument, places: Mapping[str, str], sizes: Mapping[str, Var]) -> Argument:
    match argument:
        case Pointer(tensor):
            return Pointer(places[tensor])
        case Scalar(name, dtype):
            return Scalar(sizes[name].name, dtype)
        case TensorMap(tensor, _, shape, strides):
            shape, strides = (tuple(substitute(x, sizes) for x in formulas) for formulas in (shape, strides))
            return replace(argument, tensor=places[tensor], shape=shape, strides=strides)
        case _:
            assert_never(argument)
