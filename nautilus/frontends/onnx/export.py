"""Exports a model as one module: all its launches in order, one block of weights, and shared workspaces."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from nautilus.api.arguments import Arguments
from nautilus.codegen.cuda.export import WEIGHTS_MARK
from nautilus.codegen.cuda.export.interface import Interface, Limit, Part
from nautilus.codegen.module import Module
from nautilus.errors import ArgumentError
from nautilus.frontends.compile.linking import ModuleCall, link
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.strides import StridedPlace
from nautilus.frontends.compile.to_nau import TensorNames
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import GraphTensor
from nautilus.frontends.graph.views import dense_strides
from nautilus.frontends.onnx.compiler import ModelCompiler
from nautilus.frontends.onnx.facts import Condition
from nautilus.frontends.onnx.instances import TranslatedModel
from nautilus.frontends.onnx.stopping import trapping_module
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import divisor_of, simplify
from nautilus.lang.ir.algorithm import Tensor
from nautilus.lang.ir.dtypes import BOOL, U8
from nautilus.lang.ir.expr import ZERO, Expr, Op, Var, substitute
from nautilus.lang.ir.printer import print_expr
from nautilus.schedule.problem import View

_ALIGNMENT = 256  # bytes, of each weight: as cudaMalloc aligns


@dataclass(frozen=True)
class ExportedModel:
    """What the files of an export are made from."""

    interface: Interface
    module: Module
    weights: bytes


def export_model(
    compiler: ModelCompiler, instance: TranslatedModel, sizes: Mapping[str, int], name: str
) -> ExportedModel:
    """Compiles and links a model. Its dynamic sizes stay so, and its schedules are chosen at `sizes`."""
    network = compiler.network
    if instance.read:
        decisive = network.inputs[min(instance.read)].name
        raise ArgumentError(f"{network.file} cannot be exported: a shape depends on the values in {decisive!r}")
    names = TensorNames()
    inputs = {tensor: names.fresh(tensor.name) for tensor in instance.inputs}
    outputs = {tensor: names.fresh(wish) for tensor, wish in zip(instance.plan.outputs, network.outputs, strict=False)}
    pieces = _PieceCompiler(compiler, {size: Var(names.fresh(size)) for size in instance.places}, sizes)
    block, (weights, offsets) = names.fresh("weights"), _packed(instance)
    outside = {tensor: Part(wish, ZERO) for tensor, wish in inputs.items()}
    outside |= {instance.plan.places[tensor].root: Part(wish, ZERO) for tensor, wish in outputs.items()}
    outside |= {tensor: Part(block, index(offset)) for tensor, offset in offsets.items()}
    linked = link(list(pieces.calls(instance)), outside, pieces.formula)

    def declared(tensors: Mapping[GraphTensor, str]) -> tuple[Tensor, ...]:
        return tuple(Tensor(n, x.dtype, tuple(map(pieces.formula, x.shape))) for x, n in tensors.items())

    limits = {*map(pieces.limit, instance.conditions), *pieces.limits}
    interface = Interface(
        name,
        "An ONNX model",
        (*declared(inputs), Tensor(block, U8, (index(len(weights)),))),
        declared(outputs),
        tuple(variable.name for variable in pieces.variables.values()),
        notes={block: f"the contents of {name}.weights"},
        parts=linked.parts,
        limits=tuple(sorted(limits, key=lambda limit: limit.text)),
        constants={"weights_bytes": len(weights), "weights_mark": weights[:_ALIGNMENT].rstrip(b"\0").decode()},
    )
    return ExportedModel(interface, linked.with_source(), weights)


def _packed(instance: TranslatedModel) -> tuple[bytes, dict[GraphTensor, int]]:
    """Packs the weights into one block, after the mark and a digest. Gives it, and the offset of each."""
    data, offsets = bytearray(_ALIGNMENT), {}
    for tensor, values in instance.weights.items():
        offsets[tensor] = len(data)
        data += values.tobytes() + bytes(-values.nbytes % _ALIGNMENT)
    digest = hashlib.sha256(repr([(x.dtype, x.shape) for x in offsets]).encode() + data).hexdigest()
    data[:_ALIGNMENT] = f"{WEIGHTS_MARK}{digest}".encode().ljust(_ALIGNMENT, b"\0")
    return bytes(data), offsets


class _PieceCompiler:
    """Compiles the pieces of a model for all values of its dynamic sizes."""

    def __init__(self, compiler: ModelCompiler, variables: dict[str, Var], sizes: Mapping[str, int]) -> None:
        self._compiler, self.variables, self._sizes = compiler, variables, sizes
        self.limits: list[Limit] = []  # that the kernels have

    def formula(self, size: Size) -> Expr:
        """A size of the graph, in the names that the exported function gives its parameters."""
        return substitute(index(size), self.variables)

    def limit(self, condition: Condition) -> Limit:
        """A condition that the translation relied on, as a test for the exported function."""
        if_true, if_false = ("lt", "ge") if condition.is_sign else ("eq", "ne")
        holds = simplify(Op(if_true if condition.outcome else if_false, (self.formula(condition.size), ZERO), BOOL))
        return Limit(holds, print_expr(holds))

    def calls(self, instance: TranslatedModel) -> Iterator[ModuleCall]:
        """Yields the call of each piece, and after one that makes the outcome of a check, a trap."""
        plan, trap = instance.plan, trapping_module(self._compiler.options.target_for(None))
        outcomes = {plan.places[tensor].root for tensor in plan.outputs[len(self._compiler.network.outputs) :]}
        for piece in plan.pieces:
            yield self._call(piece)
            yield from (ModuleCall(trap, {"holds": place}, {}) for place in piece.outputs if place.root in outcomes)

    def _call(self, piece: Piece) -> ModuleCall:
        variants = self._compiler.variants(piece)
        bound = variants.bind_call(Arguments({ours: self._sizes[theirs] for ours, theirs in piece.sizes.items()}))
        algorithm = bound.general.algorithm
        names = [param.name for param in (*algorithm.inputs, *algorithm.outputs)]
        places = dict(zip(names, (*piece.inputs, *piece.outputs), strict=True))
        variables = {ours: self.variables[theirs] for ours, theirs in piece.sizes.items()}
        self.limits += [
            Limit.on_product([variables[x] for x in own.sizes], own.most, own.least) for own in algorithm.limits
        ]
        ours = {theirs: Var(name) for name, theirs in piece.sizes.items() if name in algorithm.dynamic}
        views = {name: _view(place, ours) for name, place in places.items()}
        bound = replace(bound, general=replace(bound.general, views=views), typical=tuple(bound.sizes.items()))
        module = variants.variant(bound).module
        return ModuleCall(module, places, {name: variable.name for name, variable in variables.items()})


def _view(place: StridedPlace, ours: Mapping[str, Var]) -> View:
    """Describes an array at all sizes as a call would see it, so that the same tuning records serve."""
    triples = zip(place.shape, place.strides, dense_strides(place.shape), strict=True)
    strides = [index(dense if extent == 1 else stride) for extent, stride, dense in triples]
    if foreign := {name for stride in strides for name in stride.free} - set(ours):
        raise ArgumentError(f"{min(foreign)} cannot be dynamic in an export, because of the strides of {place.root}")
    alignment = math.gcd(divisor_of(index(place.offset * place.root.dtype.bytes)), VECTOR_BYTES)
    return View(tuple(simplify(substitute(stride, ours)) for stride in strides), alignment)
