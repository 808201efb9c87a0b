"""Asks the schedule's partitioner which tensors of a graph share a kernel.

The whole graph becomes one Algorithm. That is never compiled, so it needs no text and no proof of bounds. The answer is
kept in the cache folder.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nautilus.api.schedule_cache import CacheEntry
from nautilus.frontends.graph.scalars import typed
from nautilus.frontends.graph.symbolic import Shape, index
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Input, Pick, ancestry, axes, tensor_of, terms
from nautilus.frontends.graph.views import base_subscripts, chain, index_ranges
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, Tensor
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, Op, Read, nodes, replace_reads

_FEWEST_CACHED = 100  # tensors; a smaller graph is partitioned in a few hundredths of a second


@dataclass(frozen=True)
class TensorGroup:
    """The tensors that one kernel computes; or an input that the framework makes, as the only member."""

    members: tuple[GraphTensor, ...]  # operands first
    stored: tuple[GraphTensor, ...]


def groups_of(outputs: Sequence[GraphTensor], alone: Collection[GraphTensor] = ()) -> list[TensorGroup]:
    """Lists the kernels that compute some formulas and inputs, and the framework's steps between them, in order.

    Nothing is fused with a formula that is to stay `alone`.
    """
    names = {tensor: f"t{at}" for at, tensor in enumerate(ancestry(outputs))}
    opaque = [name for tensor, name in names.items() if tensor in alone or _needs(tensor) is not None]

    def partition() -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        from nautilus.schedule.rules.fusion_groups import fusion_groups  # a cached model needs no scheduler

        return [(x.stages, x.stored) for x in fusion_groups(_Translator(names).algorithm(outputs), opaque)]

    if len(names) < _FEWEST_CACHED:
        found = partition()
    else:
        entry = CacheEntry("partitions", [_structure(names), [names[x] for x in outputs], opaque])
        found = entry.read_or_make(list, partition)
    tensors = {name: tensor for tensor, name in names.items()}
    return [TensorGroup(*(tuple(tensors[name] for name in part) for part in group)) for group in found]


def _needs(tensor: GraphTensor) -> tuple[GraphTensor, ...] | None:
    """The operands of a step of the framework; None for any other tensor."""
    return tensor.source.needs if isinstance(tensor.source, Input) else None


def _structure(names: Mapping[GraphTensor, str]) -> str:
    """A text that is the same for equal graphs, in any process."""

    def definition(tensor: GraphTensor) -> object:
        match tensor.source:
            case Computed(body, kind, over, where):
                types = [node.dtype.name for node in nodes(body, where)]
                return re.sub(r"%\d+", lambda read: by_handle[read[0]], repr((body, where))), kind, over, types
            case Pick(_, cuts):
                return cuts
        return type(tensor.source).__name__, _needs(tensor) is None

    by_handle = {f"%{tensor.serial}": name for tensor, name in names.items()}
    return repr([(x.shape, x.dtype.name, [names[operand] for operand in x.operands], definition(x)) for x in names])


def _ranges(indices: Sequence[Expr], shape: Shape) -> tuple[Range, ...]:
    return tuple(Range(min(i.free), ZERO, index(extent)) for i, extent in zip(indices, shape, strict=True))


@dataclass(frozen=True)
class _Translator:
    names: Mapping[GraphTensor, str]  # of all tensors, operands first

    def algorithm(self, outputs: Sequence[GraphTensor]) -> Algorithm:
        """A step of the framework is a stage that reads what it needs, and the step before it, to keep their order."""
        stages, inputs, stored, last_step = [], [], list(outputs), list[GraphTensor]()
        for tensor in self.names:
            if isinstance(tensor.source, Computed):
                stages.append(self._formula_stage(tensor, tensor.source))
            elif (needs := _needs(tensor)) is not None:
                roots = [chain(x)[-1] for x in needs]
                stages.append(self._stage(tensor, self._opaque(TRUE, [*roots, *last_step])))
                stored, last_step = [*stored, *roots], [tensor]
            elif isinstance(tensor.source, Input):
                inputs.append(self._declared(tensor))
        sizes = {name for tensor in self.names for extent in tensor.shape for name in index(extent).free}
        results = tuple(self._declared(x) for x in dict.fromkeys(stored) if isinstance(x.source, Computed))
        return Algorithm("graph", tuple(inputs), results, tuple(stages), dynamic=tuple(sorted(sizes)))

    def _declared(self, tensor: GraphTensor) -> Tensor:
        return Tensor(self.names[tensor], tensor.dtype, tuple(map(index, tensor.shape)))

    def _stage(self, tensor: GraphTensor, body: Expr, reduction: Reduction | None = None) -> Stage:
        own = _ranges(axes(tensor.rank), tensor.shape)
        return Stage(self.names[tensor], own, tensor.dtype, body, reduction, shape=self._declared(tensor).shape)

    def _opaque(self, value: Expr, tensors: Iterable[GraphTensor]) -> Expr:
        """Makes a value depend on some tensors too, in a way that no rule can see through."""
        corners = (Read(self.names[x], (ZERO,) * x.rank, x.dtype) for x in tensors)
        return Op("opaque", (value, *corners), value.dtype)

    def _formula_stage(self, tensor: GraphTensor, formula: Computed) -> Stage:
        ranges = index_ranges(tensor)

        def through_views(read: Read) -> Read:
            *views, root = chain(tensor_of(read))
            at = read.args
            for view in views:
                at = base_subscripts(view, at)
            return Read(self.names[root], tuple(map(ranges.simplify, at)), read.dtype)

        body, where = (typed(replace_reads(expr, through_views)) for expr in (formula.body, formula.where))
        sources = dict.fromkeys(chain(operand)[-1] for operand in tensor.operands)
        if lost := [x for x in sources if self.names[x] not in body.tensors | where.tensors]:
            body = self._opaque(body, lost)  # a constant condition has dropped them, but the def's text will not
        over = _ranges(terms(len(formula.over)), formula.over)
        return self._stage(tensor, body, Reduction(formula.kind, over, where, over) if formula.kind else None)
