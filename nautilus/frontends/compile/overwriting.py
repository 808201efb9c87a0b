"""Lets a kernel write the new value of a graph's argument over the old one, where nothing can miss the old."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from nautilus.frontends.compile.coalescing import DefArguments
from nautilus.frontends.compile.strides import Layouts, slowest_first
from nautilus.frontends.compile.to_algorithm import TensorGroup
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Input
from nautilus.frontends.graph.views import chain


def overwritable(
    replaces: Mapping[GraphTensor, GraphTensor],
    groups: Sequence[TensorGroup],
    kept: Iterable[GraphTensor],
    layouts: Layouts,
) -> dict[GraphTensor, GraphTensor]:
    """Of the results that each replace an argument, those that may lie in its memory.

    `groups` are the steps in order, and `kept` the tensors that are needed beyond them, such as the outputs. What the
    framework's steps take counts as kept too, for their results may be views of it.
    """
    members = [(at, member) for at, group in enumerate(groups) for member in group.members]
    shown = (x for _, member in members if not isinstance(member.source, Computed) for x in member.operands)
    uses = Counter(chain(x)[-1] for x in (*kept, *shown))
    last_read = {chain(x)[-1]: at for at, member in members for x in member.operands}
    written = {x: at for at, group in enumerate(groups) for x in group.stored if isinstance(x.source, Computed)}

    def fits(new: GraphTensor, old: GraphTensor) -> bool:
        is_alike = (new.shape, new.dtype, layouts.strides(new)) == (old.shape, old.dtype, layouts.strides(old))
        return is_alike and layouts.place_of(new).root is new and slowest_first(layouts.strides(old)) is not None

    return {
        new: old
        for new, old in replaces.items()
        if new in written and last_read.get(old, 0) <= written[new] and (uses[new], uses[old]) == (1, 0)
        if fits(new, old)
    }


def updates_of(arguments: DefArguments) -> dict[GraphTensor, GraphTensor] | None:
    """For each output of a def that lies where an input does, that input; None if some two overlap in another way."""
    places, found = arguments.places, {}
    for new in (x for x in arguments.outputs if isinstance(places[x].root.source, Input)):
        for old in (x for x in arguments.inputs if places[x].root is places[new].root):
            if places[old] != places[new] or new in found:
                return None
            found[new] = old
    return found
