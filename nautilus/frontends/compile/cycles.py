"""Puts into the def of a recurrence the maps that feed it and the formulas that read its states.

A state-space model has a state, and often a factor and a term, that are many times larger than its inputs and its
output. The scheduler can keep those out of memory only if all that touches them is in one def.
"""

from collections.abc import Collection, Iterable, Sequence

from nautilus.frontends.compile.coalescing import reuses_terms
from nautilus.frontends.compile.to_algorithm import TensorGroup, views_read
from nautilus.frontends.graph.tensors import (
    Computed,
    GraphTensor,
    ancestry,
    cycle_of,
    index_extents,
    tensor_of,
)
from nautilus.frontends.graph.views import repeated_axes, root_of
from nautilus.lang.ir.expr import reads


def with_neighbours_in_cycles(
    groups: Sequence[TensorGroup], kept: Collection[GraphTensor], apart: Collection[GraphTensor]
) -> list[TensorGroup]:
    """The groups after those moves. The `kept` tensors must stay in memory, and those `apart` in their own groups."""
    firsts = [group.members[0] for group in groups if cycle_of(group.members[0])]
    if not firsts:
        return list(groups)
    grower = _Grower(groups, kept, apart)
    for first in firsts:
        for state in grower.group_of(first).stored:
            grower.take_readers(state)
    for first in firsts:
        while grower.take_producers(first):
            pass
    return grower.groups


class _Grower:
    def __init__(
        self, groups: Sequence[TensorGroup], kept: Collection[GraphTensor], apart: Collection[GraphTensor]
    ) -> None:
        self.groups, self._kept, self._apart = list(groups), kept, apart
        self._operands: dict[TensorGroup, set[GraphTensor]] = {}

    def group_of(self, member: GraphTensor) -> TensorGroup:
        return next(group for group in self.groups if member in group.members)

    def _read_by(self, group: TensorGroup) -> set[GraphTensor]:
        """The inputs and formulas that a group reads from memory."""
        if group not in self._operands:
            self._operands[group] = views_read([group]).keys() - group.members
        return self._operands[group]

    def _readers(self, tensor: GraphTensor) -> list[TensorGroup]:
        return [group for group in self.groups if tensor in self._read_by(group)]

    def _may_move(self, tensor: GraphTensor) -> bool:
        formula = tensor.source
        if not isinstance(formula, Computed) or formula.destination or tensor in self._apart:
            return False
        return not formula.bundle or bool(cycle_of(tensor))

    def take_readers(self, state: GraphTensor) -> None:
        """Merges the readers of a state into its group, if it then need not be stored."""
        own, readers = self.group_of(state), self._readers(state)
        members = [x for group in readers for x in group.members]
        if state in self._kept or state not in views_read([own]) or not readers:
            return
        if all(self._may_move(x) and _is_light(x, state) for x in members):
            self._merge([own, *readers])

    def _merge(self, parts: Sequence[TensorGroup]) -> None:
        """Makes one group of several, unless a way from one to another leads through the rest."""
        first, last = (self.groups.index(parts[end]) for end in (0, -1))
        before, after = list[TensorGroup](), list[TensorGroup]()
        for group in self.groups[first : last + 1]:
            is_delayed = not self._read_by(group).isdisjoint(_stored(after))
            if group in parts:
                if is_delayed:
                    return
            elif is_delayed or not self._read_by(group).isdisjoint(_stored(parts)):
                if not isinstance(group.members[0].source, Computed):  # the framework's steps keep their order
                    return
                after.append(group)
            else:
                before.append(group)
        needed = {x for group in self.groups if group not in parts for x in self._read_by(group)}
        stored = tuple(x for x in _stored(parts) if x in needed or x in self._kept)
        merged = TensorGroup(_in_order(x for group in parts for x in group.members), stored)
        self.groups[first : last + 1] = [*before, merged, *after]

    def take_producers(self, member: GraphTensor) -> bool:
        """Moves into a member's group a map that is stored for it alone, and says whether there was one."""
        own = self.group_of(member)
        for source, wanted in ((group, x) for group in self.groups for x in group.stored if x in self._read_by(own)):
            others = tuple(x for x in source.stored if x is not wanted)
            moved = _behind([wanted], set(source.members).difference(others))
            are_maps = all(self._may_move(x) and _is_plain_map(x) for x in moved)
            if are_maps and wanted not in self._kept and self._readers(wanted) == [own]:
                self.groups[self.groups.index(own)] = TensorGroup(_in_order([*moved, *own.members]), own.stored)
                at = self.groups.index(source)
                self.groups[at : at + 1] = [TensorGroup(_behind(others, source.members), others)] if others else []
                return True
        return False


def _stored(groups: Iterable[TensorGroup]) -> list[GraphTensor]:
    return [x for group in groups for x in group.stored]


def _in_order(tensors: Iterable[GraphTensor]) -> tuple[GraphTensor, ...]:
    return tuple(sorted(set(tensors), key=lambda x: x.serial))


def _behind(results: Iterable[GraphTensor], members: Collection[GraphTensor]) -> tuple[GraphTensor, ...]:
    """Those of some members that it takes to compute the results."""
    return tuple(x for x in ancestry(results, lambda x: root_of(x) in members) if x in members)


def _is_plain_map(tensor: GraphTensor) -> bool:
    return isinstance(tensor.source, Computed) and not tensor.source.kind and not tensor.source.bundle


def _is_light(tensor: GraphTensor, state: GraphTensor) -> bool:
    """Whether a formula is no product, or one with a term for each element of the state, as a vector's product has."""
    formula = tensor.source
    assert isinstance(formula, Computed)
    if not reuses_terms(tensor, formula):
        return True
    indices = {i.name for i, extent in index_extents(tensor).items() if extent != 1}
    own = (read for read in reads(formula.body) if root_of(tensor_of(read)) is state)
    return any(indices <= read.free and not repeated_axes(tensor_of(read)) for read in own)
