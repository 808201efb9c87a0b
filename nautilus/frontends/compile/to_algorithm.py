"""Asks the schedule's partitioner which tensors of a graph share a kernel.

The whole graph becomes one Algorithm. That is never compiled, so it needs no text and no proof of bounds. The answer is
kept in the cache folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nautilus.api.schedule_cache import CacheEntry
from nautilus.frontends.graph.scalars import typed
from nautilus.frontends.graph.symbolic import Shape, index
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Input, Pick, ancestry, axes, tensor_of, terms
from nautilus.frontends.graph.views import base_subscripts, chain, count, index_ranges
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, Tensor
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, Op, Read, nodes, replace_reads

_MANY_READERS = 4  # from here on, computing a number once and storing it costs little beside them
_FEWEST_CACHED = 100  # tensors; a smaller graph is partitioned in a few hundredths of a second


@dataclass(frozen=True)
class TensorGroup:
    """The tensors that one kernel computes; or an input that the framework makes, as the only member."""

    members: tuple[GraphTensor, ...]  # operands first
    stored: tuple[GraphTensor, ...]


def views_read(groups: Iterable[TensorGroup]) -> defaultdict[GraphTensor, list[GraphTensor]]:
    """For each input and formula, the views through which some groups read it."""
    views = defaultdict[GraphTensor, list[GraphTensor]](list)
    for view in (view for group in groups for member in group.members for view in member.operands):
        views[chain(view)[-1]].append(view)
    return views


def groups_of(outputs: Sequence[GraphTensor], alone: Collection[GraphTensor] = ()) -> list[TensorGroup]:
    """Lists the kernels that compute some formulas and inputs, and the framework's steps between them, in order.

    Nothing is fused with a formula that is to stay `alone`.
    """
    names = {tensor: f"t{at}" for at, tensor in enumerate(ancestry(outputs))}
    opaque = [name for tensor, name in names.items() if tensor in alone or _needs(tensor) is not None]

    def partition() -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        from nautilus.schedule.rules.fusion_groups import fusion_groups  # a cached model needs no scheduler

        translator = _Translator(names, _widely_read(names))
        algorithm, relays = translator.algorithm(outputs), translator.relays
        groups = fusion_groups(algorithm, [*opaque, *relays])
        return [(x.stages, x.stored) for x in groups if x.stages[-1] not in relays]

    if len(names) < _FEWEST_CACHED:
        found = partition()
    else:
        entry = CacheEntry("partitions", [_structure(names), [names[x] for x in outputs], opaque])
        found = entry.read_or_make(list, partition)
    tensors = {name: tensor for tensor, name in names.items()}
    return [TensorGroup(*(tuple(tensors[name] for name in part) for part in group)) for group in found]


def _widely_read(tensors: Iterable[GraphTensor]) -> set[GraphTensor]:
    """The single numbers in memory that many formulas read, such as a learning rate."""
    formulas = (x for x in tensors if isinstance(x.source, Computed))
    readers = Counter(root for x in formulas for root in {chain(operand)[-1] for operand in x.operands})
    found = (x for x, number in readers.items() if number >= _MANY_READERS and count(x.shape) == 1)
    return {x for x in found if any(isinstance(source.source, Input) for source in ancestry([x]))}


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
    """Writes a graph as an Algorithm.

    The partitioner fuses stages that read the same tensor, which for a single number saves nothing, and would tie a
    model's parameters into a few large defs. So each reader gets such a number through a *relay*: an opaque stage of
    its own, which keeps the dependence and is no kernel.
    """

    names: Mapping[GraphTensor, str]  # of all tensors, operands first
    relayed: Collection[GraphTensor]
    relays: dict[str, None] = field(default_factory=dict)  # their names, once there is an algorithm

    def algorithm(self, outputs: Sequence[GraphTensor]) -> Algorithm:
        """A step of the framework is a stage that reads what it needs, and the step before it, to keep their order."""
        stages, inputs, stored, last_step = [], [], list(outputs), list[GraphTensor]()
        for tensor in self.names:
            if isinstance(tensor.source, Computed):
                numbers = [x for x in dict.fromkeys(chain(x)[-1] for x in tensor.operands) if x in self.relayed]
                stages += [*(self._relay(x, tensor) for x in numbers), self._formula_stage(tensor, tensor.source)]
                stored += numbers
            elif (needs := _needs(tensor)) is not None:
                roots = [chain(x)[-1] for x in needs]
                stages.append(self._stage(tensor, self._opaque(TRUE, [*roots, *last_step])))
                stored, last_step = [*stored, *roots], [tensor]
            elif isinstance(tensor.source, Input):
                inputs.append(self._declared(tensor))
        sizes = {name for tensor in self.names for extent in tensor.shape for name in index(extent).free}
        results = tuple(self._declared(x) for x in dict.fromkeys(stored) if isinstance(x.source, Computed))
        return Algorithm("graph", tuple(inputs), results, tuple(stages), dynamic=tuple(sorted(sizes)))

    def _name_for(self, reader: GraphTensor, tensor: GraphTensor) -> str:
        return f"{self.names[tensor]}_{self.names[reader]}" if tensor in self.relayed else self.names[tensor]

    def _relay(self, number: GraphTensor, reader: GraphTensor) -> Stage:
        self.relays[name := self._name_for(reader, number)] = None
        return replace(self._stage(number, self._opaque(TRUE, [number])), name=name)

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
            return Read(self._name_for(tensor, root), tuple(map(ranges.simplify, at)), read.dtype)

        body, where = (typed(replace_reads(expr, through_views)) for expr in (formula.body, formula.where))
        sources = dict.fromkeys(chain(operand)[-1] for operand in tensor.operands)
        if lost := [x for x in sources if self._name_for(tensor, x) not in body.tensors | where.tensors]:
            body = self._opaque(body, lost)  # a constant condition has dropped them, but the def's text will not
        over = _ranges(terms(len(formula.over)), formula.over)
        return self._stage(tensor, body, Reduction(formula.kind, over, where, over) if formula.kind else None)
