"""Gradients of a part of a graph, by the derivation that any `.nau` kernel gets.

The part becomes an Algorithm, and the stages of its backward pass come back as one bundle of formulas. The scheduler
then sees them all in one def, and computes a large product again in each kernel that needs it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nautilus.frontends.compile.to_algorithm import declared, stage_of
from nautilus.frontends.graph.symbolic import Shape, Size, index
from nautilus.frontends.graph.tensors import (
    Bundle,
    Computed,
    GraphTensor,
    Input,
    Unsupported,
    ancestry,
    axes,
    constant_of,
    terms,
)
from nautilus.frontends.graph.views import is_view, reshape
from nautilus.frontends.ops.bundles import bundled, mask_element
from nautilus.frontends.ops.rounding import rounded
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.autodiff.gradients import backward
from nautilus.lang.autodiff.saving import with_reciprocal
from nautilus.lang.autodiff.supports import support
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage, Tensor, needed_stages
from nautilus.lang.ir.expr import (
    ONE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    all_of,
    as_int,
    conjuncts,
    replace_reads,
    rewrite,
    substitute,
)


@dataclass(frozen=True)
class KnownTensors:
    """The tensors that stand for those of a forward formula in its backward pass."""

    values: Mapping[GraphTensor, GraphTensor]  # of all its placeholders, and of the formulas that were saved
    reciprocals: Mapping[GraphTensor, GraphTensor] = field(default_factory=dict)  # of formulas that only divide
    masks: Collection[GraphTensor] = ()  # placeholders whose formulas are written out, where that is cheap


def gradients(
    output: GraphTensor, seed: GraphTensor, wanted: Sequence[GraphTensor], known: KnownTensors
) -> list[GraphTensor]:
    """Derives the gradients of the `wanted` placeholders of a formula, given `seed`, the gradient of its `output`."""
    names = {x: f"{x.name} {at}" for at, x in enumerate(ancestry([output])) if not is_view(x)}
    derived = backward(_algorithm(output, names), [names[x] for x in wanted])
    stages, given = derived.stages, {names[x]: value for x, value in known.values.items()}
    given[f"d {names[output]}"] = seed
    for divisor, reciprocal in known.reciprocals.items():
        _, stages, inverse = with_reciprocal(declared(divisor, names[divisor]), derived.forward, stages)
        given[inverse.name] = reciprocal
    importer = _Importer(
        {name: reshape(x, _without_ones(x.shape)) for name, x in given.items()},
        {names[x] for x in known.masks},
        {index(extent): extent for x in names for extent in x.shape},
    )
    for stage in needed_stages([x for x in stages if x.name not in given], derived.gives):
        importer.add(stage)
    return [reshape(importer.tensors[result.name], x.shape) for result, x in zip(derived.gives, wanted, strict=True)]


def _without_ones(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _algorithm(output: GraphTensor, names: Mapping[GraphTensor, str]) -> Algorithm:
    """Writes a formula without its axes of one element, each of which would put a condition on every gradient."""
    shapes = {name: x.shape for x, name in names.items()}

    def squeezed(read: Read) -> Read:
        at = (subscript for subscript, extent in zip(read.args, shapes[read.tensor], strict=True) if extent != 1)
        return read.with_args(tuple(at))

    def stage(tensor: GraphTensor) -> Stage:
        whole = stage_of(tensor, names[tensor], names.__getitem__)
        ones = {axis.name: ZERO for axis in whole.axes if axis.hi is ONE}
        found = whole.mapped(lambda expr: substitute(replace_reads(expr, squeezed), ones))
        found = replace(found, axes=tuple(axis for axis in whole.axes if axis.name not in ones))
        return replace(found, rounded=True, shape=array(tensor).shape) if tensor is output else found

    def array(tensor: GraphTensor) -> Tensor:
        return Tensor(names[tensor], tensor.dtype, tuple(map(index, _without_ones(tensor.shape))))

    inputs = tuple(array(x) for x in names if isinstance(x.source, Input))
    stages = tuple(stage(x) for x in names if isinstance(x.source, Computed))
    dynamic = {name for shape in shapes.values() for extent in shape for name in index(extent).free}
    return Algorithm("graph", inputs, (array(output),), stages, dynamic=tuple(sorted(dynamic)))


@dataclass(frozen=True)
class _Importer:
    """Turns stages into the formulas of one bundle."""

    tensors: dict[str, GraphTensor]  # those that were given, and the stages so far
    masks: Collection[str]
    sizes: Mapping[Expr, Size]
    maps: dict[str, Stage] = field(default_factory=dict)
    bundle: Bundle = field(default_factory=Bundle)

    def add(self, stage: Stage) -> None:
        kind, loops = (stage.reduction.kind, stage.reduction.ranges) if stage.reduction else (None, ())
        indices = zip((*stage.axes, *loops), (*axes(len(stage.axes)), *terms(len(loops))), strict=True)
        own = {theirs.name: ours for theirs, ours in indices}
        body, where = self._formula(stage.body, own), all_of(self._conditions(stage, own))
        source = Computed(body, kind, tuple(map(self._extent, loops)), where, follows=True, bundle=self.bundle)
        name = "_".join(word for word in stage.name.split() if not word.isdigit())
        tensor = GraphTensor(tuple(map(self._extent, stage.axes)), stage.dtype, source, name)
        (self.tensors[stage.name],) = bundled(
            self.bundle, [rounded(tensor) if stage.rounded else tensor], lambda x: x.serial > tensor.serial
        )
        if kind is None:
            self.maps[stage.name] = stage

    def _conditions(self, stage: Stage, indices: Mapping[str, Expr]) -> Iterator[Expr]:
        """Those on a reduction's terms. A sum takes the zeros that a mask in memory makes, as tensor cores must."""
        if stage.reduction:
            implied = support(stage.body, self.maps) if stage.reduction.kind == "sum" else []
            for test in conjuncts(stage.reduction.where):
                yield from (x for x in conjuncts(self._formula(test, indices)) if not (x.tensors and test in implied))

    def _extent(self, loop: Range) -> Size:
        size = self.sizes.get(loop.hi, as_int(simplify(loop.hi)))
        if loop.lo is not ZERO or size is None:
            raise Unsupported("its gradient has a loop with other bounds than 0 and a size")
        return size

    def _formula(self, expr: Expr, indices: Mapping[str, Expr]) -> Expr:
        def in_graph(node: Expr) -> Expr:
            match node:
                case Read(name, at) if name in self.masks:
                    return mask_element(self.tensors[name], at)
                case Read(name, at):
                    return constant_of(self.tensors[name]) or self.tensors[name][at]
                case Op("mul", (x, Op("cast", (Const(1),)))):  # a factor that is known to be 1
                    return x
                case Op("promote", (x,)):  # a graph's formulas are text to the language, which promotes by itself
                    return Op("cast", (x,), node.dtype) if x.tensors and x.dtype.carrier != node.dtype.carrier else x
            return node

        return rewrite(substitute(expr, indices), in_graph)
