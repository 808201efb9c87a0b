"""Lets a kernel write over a graph's argument, where nothing can miss it: with its new value, or if it is donated."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from nautilus.frontends.compile.coalescing import DefArguments
from nautilus.frontends.compile.strides import Layouts, slowest_first
from nautilus.frontends.compile.to_algorithm import TensorGroup, views_read
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Input, axes, tensor_of
from nautilus.frontends.graph.views import chain, is_invertible
from nautilus.lang.ir.expr import reads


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
    uses, last_read = _uses(groups, kept)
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


def _uses(
    groups: Sequence[TensorGroup], kept: Iterable[GraphTensor]
) -> tuple[Counter[GraphTensor], dict[GraphTensor, int]]:
    """How often each input and formula is kept or shown to the framework, and the last group that reads it."""
    members = [(at, member) for at, group in enumerate(groups) for member in group.members]
    shown = (x for _, member in members if not isinstance(member.source, Computed) for x in member.operands)
    last_read = {chain(x)[-1]: at for at, member in members for x in member.operands}
    return Counter(chain(x)[-1] for x in (*kept, *shown)), last_read


def reuse_donated(
    donated: Collection[GraphTensor],
    groups: Sequence[TensorGroup],
    kept: Iterable[GraphTensor],
    layouts: Layouts,
    argument: Callable[[GraphTensor], GraphTensor],
) -> None:
    """Lays a result in the memory of each donated argument whose last reader maps it element by element.

    So the gradient of a loss takes the place of its logits. `argument` says what a def is passed for a view.
    """
    uses, last_read = _uses(groups, kept)
    views = views_read(groups)
    for old in (x for x in donated if x in last_read and not uses[x]):
        group = groups[last_read[old]]
        view = _mapped_view(old, group)
        place = layouts.locate(view) if view and argument(view) is view else None
        if place and slowest_first(place.strides) == tuple(range(len(place.shape))):
            for new in (x for x in group.stored if (x.shape, x.dtype) == (place.shape, old.dtype) and not uses[x]):
                if layouts.lay_in(new, old, place.strides, views[new]):
                    break


def _mapped_view(old: GraphTensor, group: TensorGroup) -> GraphTensor | None:
    """The one view of all of a tensor that a group of maps reads, if each of their elements needs only its own."""
    views = views_read([group])[old]
    *steps, _ = chain(view := views[0])
    if len(set(views)) > 1 or not all(map(is_invertible, steps)):
        return None
    derived = {old}
    for member in group.members:
        if not isinstance(formula := member.source, Computed) or formula.kind:
            return None
        for read in (x for x in reads(formula.body) if chain(tensor_of(x))[-1] in derived):
            is_whole = tensor_of(read) is view or tensor_of(read) in group.members
            if not (is_whole and member.shape == view.shape and read.args == axes(view.rank)):
                return None
            derived.add(member)
    return view


def updates_of(arguments: DefArguments) -> dict[GraphTensor, GraphTensor] | None:
    """For each output of a def that lies where an input does, that input; None if some two overlap in another way."""
    places, found = arguments.places, {}
    for new in (x for x in arguments.outputs if isinstance(places[x].root.source, Input)):
        for old in (x for x in arguments.inputs if places[x].root is places[new].root):
            if places[old] != places[new] or new in found:
                return None
            found[new] = old
    return found
