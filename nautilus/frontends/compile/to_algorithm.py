"""Asks the schedule's partitioner which tensors of a graph share a kernel.

The whole graph becomes one Algorithm. That is never compiled, so it needs no text and no proof of bounds. The answer is
kept in the cache folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from nautilus.api.schedule_cache import CacheEntry
from nautilus.frontends.graph.scalars import typed
from nautilus.frontends.graph.symbolic import Shape, index
from nautilus.frontends.graph.tensors import (
    Bundle,
    Computed,
    GraphTensor,
    Input,
    Pick,
    ancestry,
    axes,
    bundle_of,
    tensor_of,
    terms,
)
from nautilus.frontends.graph.views import count, index_ranges, root_of, root_subscripts
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, Tensor
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, Op, Read, Var, nodes, replace_reads

_MANY_READERS = 4  # from here on, computing a number once and storing it costs little beside them
_FEWEST_CACHED = 100  # tensors; a smaller graph is partitioned in a few hundredths of a second


@dataclass(frozen=True)
class TensorGroup:
    """The tensors that one def computes; or an input that the framework makes, as the only member."""

    members: tuple[GraphTensor, ...]  # operands first
    stored: tuple[GraphTensor, ...]


def views_read(groups: Iterable[TensorGroup]) -> defaultdict[GraphTensor, list[GraphTensor]]:
    """For each input and formula, the views through which some groups read it."""
    views = defaultdict[GraphTensor, list[GraphTensor]](list)
    for view in (view for group in groups for member in group.members for view in member.operands):
        views[root_of(view)].append(view)
    return views


def groups_of(outputs: Sequence[GraphTensor], alone: Collection[GraphTensor] = ()) -> list[TensorGroup]:
    """Lists the kernels that compute some formulas and inputs, and the framework's steps between them, in order.

    Nothing is fused with a formula that is to stay `alone`.
    """
    names = {tensor: f"t{at}" for at, tensor in enumerate(ancestry(outputs))}
    bundles = _bundles(names, outputs)
    opaque = [name for x, name in names.items() if x in bundles or x in alone or _needs(x) is not None]

    def partition() -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        from nautilus.schedule.rules.fusion_groups import fusion_groups  # a cached model needs no scheduler

        translator = _Translator(names, _widely_read(names), bundles)
        algorithm, relays = translator.algorithm(outputs), translator.relays
        groups = fusion_groups(algorithm, [*opaque, *relays])
        return [(x.stages, x.stored) for x in groups if x.stages[-1] not in relays]

    if len(names) < _FEWEST_CACHED:
        found = partition()
    else:
        entry = CacheEntry("partitions", [_structure(names), [names[x] for x in outputs], opaque])
        found = entry.read_or_make(list, partition)
    tensors = {name: tensor for tensor, name in names.items()}
    groups = [TensorGroup(*(tuple(tensors[name] for name in part) for part in group)) for group in found]
    return [bundles.get(group.members[0], group) for group in groups]


def _bundles(tensors: Collection[GraphTensor], outputs: Iterable[GraphTensor]) -> dict[GraphTensor, TensorGroup]:
    """The group of each bundle, under its first member. It stores what is read outside it."""
    members, stored = defaultdict[Bundle, list[GraphTensor]](list), set(outputs)
    for tensor in tensors:
        if bundle := bundle_of(tensor):
            members[bundle].append(tensor)
        if isinstance(tensor.source, Computed | Input):
            stored.update(root for root in _roots(tensor.operands) if bundle_of(root) is not bundle)
    return {own[0]: TensorGroup(tuple(own), tuple(x for x in own if x in stored)) for own in members.values()}


def _roots(tensors: Iterable[GraphTensor]) -> list[GraphTensor]:
    """The distinct inputs and formulas behind some tensors."""
    return list(dict.fromkeys(root_of(tensor) for tensor in tensors))


def _widely_read(tensors: Iterable[GraphTensor]) -> set[GraphTensor]:
    """The single numbers in memory that many formulas read, such as a learning rate."""
    formulas = (x for x in tensors if isinstance(x.source, Computed))
    readers = Counter(root for x in formulas for root in {root_of(operand) for operand in x.operands})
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
                return (
                    re.sub(r"%\d+", lambda read: by_handle[read[0]], repr((body, where))),
                    kind,
                    over,
                    types,
                    bundles[bundle_of(tensor)],
                )
            case Pick(_, cuts):
                return cuts
        return type(tensor.source).__name__, _needs(tensor) is None

    bundles = {bundle: at for at, bundle in enumerate(dict.fromkeys(map(bundle_of, names)))}
    by_handle = {f"%{tensor.serial}": name for tensor, name in names.items()}
    return repr([(x.shape, x.dtype.name, [names[operand] for operand in x.operands], definition(x)) for x in names])


def _ranges(indices: Sequence[Var], shape: Shape) -> tuple[Range, ...]:
    return tuple(Range(i.name, ZERO, index(extent)) for i, extent in zip(indices, shape, strict=True))


def declared(tensor: GraphTensor, name: str) -> Tensor:
    """A tensor as an input or an output of an Algorithm."""
    return Tensor(name, tensor.dtype, tuple(map(index, tensor.shape)))


def stage_of(tensor: GraphTensor, name: str, name_of: Callable[[GraphTensor], str]) -> Stage:
    """A formula as a stage, which reads the inputs and formulas behind its views by their names."""
    formula, ranges = tensor.source, index_ranges(tensor)
    assert isinstance(formula, Computed)

    def through_views(read: Read) -> Read:
        view = tensor_of(read)
        return Read(name_of(root_of(view)), tuple(map(ranges.simplify, root_subscripts(view, read.args))), read.dtype)

    body, where = (typed(replace_reads(expr, through_views)) for expr in (formula.body, formula.where))
    over = _ranges(terms(len(formula.over)), formula.over)
    reduction = Reduction(formula.kind, over, where, over) if formula.kind else None
    return Stage(name, _ranges(axes(tensor.rank), tensor.shape), tensor.dtype, body, reduction)


@dataclass(frozen=True)
class _Translator:
    """Writes a graph as an Algorithm.

    The partitioner fuses stages that read the same tensor, which for a single number saves nothing, and would tie a
    model's parameters into a few large defs. So each reader gets such a number through a *relay*: an opaque stage of
    its own, which keeps the dependence and is no kernel.

    A bundle is one opaque stage, under the name of its first member. Its results are relays of that.
    """

    names: Mapping[GraphTensor, str]  # of all tensors, operands first
    relayed: Collection[GraphTensor]
    bundles: Mapping[GraphTensor, TensorGroup]  # by their first members
    relays: dict[str, None] = field(default_factory=dict)  # their names, once there is an algorithm

    def algorithm(self, outputs: Sequence[GraphTensor]) -> Algorithm:
        """A step of the framework is a stage that reads what it needs, and the step before it, to keep their order."""
        stages, inputs, stored, last_step = [], [], list(outputs), list[GraphTensor]()
        for tensor in self.names:
            if group := self.bundles.get(tensor):
                roots = [x for x in _roots(x for own in group.members for x in own.operands) if x not in group.members]
                stages += self._bundle_stages(group, roots)
                stored += roots
            elif isinstance(tensor.source, Computed) and not tensor.source.bundle:
                numbers = [x for x in _roots(tensor.operands) if x in self.relayed]
                stages += [*(self._relay(x, tensor) for x in numbers), self._formula_stage(tensor)]
                stored += numbers
            elif (needs := _needs(tensor)) is not None:
                roots = [root_of(x) for x in needs]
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

    def _bundle_stages(self, group: TensorGroup, operands: Iterable[GraphTensor]) -> list[Stage]:
        first = group.members[0]
        results = [self._stage(x, self._opaque(TRUE, [first])) for x in group.stored if x is not first]
        self.relays.update(dict.fromkeys(stage.name for stage in results))
        return [self._stage(first, self._opaque(TRUE, operands)), *results]

    def _declared(self, tensor: GraphTensor) -> Tensor:
        return declared(tensor, self.names[tensor])

    def _stage(self, tensor: GraphTensor, body: Expr) -> Stage:
        own = _ranges(axes(tensor.rank), tensor.shape)
        return Stage(self.names[tensor], own, tensor.dtype, body, shape=self._declared(tensor).shape)

    def _opaque(self, value: Expr, tensors: Iterable[GraphTensor]) -> Expr:
        """Makes a value depend on some tensors too, in a way that no rule can see through."""
        corners = (Read(self.names[x], (ZERO,) * x.rank, x.dtype) for x in tensors)
        return Op("opaque", (value, *corners), value.dtype)

    def _formula_stage(self, tensor: GraphTensor) -> Stage:
        stage = stage_of(tensor, self.names[tensor], partial(self._name_for, tensor))
        read = stage.tensors
        if lost := [x for x in _roots(tensor.operands) if self._name_for(tensor, x) not in read]:
            # A constant condition has dropped them, or they belong to its destination. The def's text has them.
            stage = replace(stage, body=self._opaque(stage.body, lost))
        return replace(stage, shape=self._declared(tensor).shape)
