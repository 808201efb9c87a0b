"""Lets a kernel write over a graph's argument, where nothing can miss it: with new values, or if it is donated."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from nautilus.frontends.compile.coalescing import DefArguments
from nautilus.frontends.compile.strides import Layouts, slowest_first
from nautilus.frontends.compile.to_algorithm import TensorGroup, views_read
from nautilus.frontends.graph.tensors import (
    Computed,
    GraphTensor,
    Input,
    axes,
    cycle_of,
    destination_of,
    patch_behind,
    tensor_of,
)
from nautilus.frontends.graph.views import chain, count, is_invertible, is_view, root_of
from nautilus.lang.ir.expr import reads


class Overwriting:
    """Decides which new values and patches go into the memory of the arguments that they change.

    `groups` are the steps in order, and `kept` the tensors that are needed beyond them, such as the outputs. What the
    framework's steps take counts as kept too, for their results may be views of it. `checked` has, for each
    group, the views that its assertions read.
    """

    def __init__(
        self,
        replaces: Mapping[GraphTensor, GraphTensor],
        groups: Sequence[TensorGroup],
        kept: Iterable[GraphTensor],
        checked: Sequence[Iterable[GraphTensor]],
        layouts: Layouts,
    ) -> None:
        self._replaces, self._layouts = replaces, layouts
        self._uses, self._last_read = _uses(groups, kept)
        for at, root in ((at, root_of(view)) for at, views in enumerate(checked) for view in views):
            self._last_read[root] = max(self._last_read.get(root, 0), at + 1)  # other threads may be writing already
        self._successors: dict[GraphTensor, GraphTensor] = {}  # for a tensor that was patched in place, the new one
        self._patched = {x.operands[0]: x for group in groups for x in group.members if patch_behind(x)}
        self._written_at = {x: at for at, group in enumerate(groups) for x in group.stored}

    def replaced_by(self, new: GraphTensor) -> GraphTensor | None:
        """The argument, after its patches, over which a result may be written."""
        old, layouts = self._replaces.get(new), self._layouts
        while old in self._successors:
            old = self._successors[old]
        if old is None or self._uses[new] != 1 or not self._is_free(old, new):
            return None
        is_alike = (new.shape, new.dtype, layouts.strides(new)) == (old.shape, old.dtype, layouts.strides(old))
        is_argument = isinstance(layouts.place_of(old).root.source, Input)
        return old if is_alike and is_argument and layouts.place_of(new).root is new else None

    def target_of(self, values: GraphTensor) -> GraphTensor:
        """What the values of a patch are written into: the old tensor if that is free, or else a new copy of it."""
        destination, patched = destination_of(values), self._patched[values]
        assert destination is not None
        target = old = destination.old
        if self._is_free(old, values):
            self._successors[old] = patched
        else:
            target = self._layouts.copy_of(old)
        self._layouts.overwrite(patched, target)
        return target

    def _is_free(self, old: GraphTensor, new: GraphTensor) -> bool:
        """Whether nothing can miss a tensor once a formula has been written."""
        is_dead = not self._uses[old] and self._last_read.get(old, 0) <= self._written_at[new]
        return is_dead and old not in self._successors and slowest_first(self._layouts.strides(old)) is not None


def counters(tensors: Sequence[GraphTensor], replaces: Mapping[GraphTensor, GraphTensor]) -> set[GraphTensor]:
    """The new values of single numbers whose old values others read, as the length of a cache is read.

    Each follows from its old value alone, and nothing waits for it. So it can be written in place by a last kernel.
    """
    readers = Counter(root for x in tensors if not is_view(x) for root in {root_of(y) for y in x.operands})
    found = ((new, old) for new, old in replaces.items() if count(old.shape) == 1 and readers[old] > 1)
    return {
        new for new, old in found if isinstance(new.source, Computed) and new.operands == (old,) and not readers[new]
    }


def _uses(
    groups: Sequence[TensorGroup], kept: Iterable[GraphTensor]
) -> tuple[Counter[GraphTensor], dict[GraphTensor, int]]:
    """How often each input and formula is kept or shown to the framework, and the last group that reads it."""
    members = [(at, member) for at, group in enumerate(groups) for member in group.members]
    shown = (x for _, member in members if not isinstance(member.source, Computed) for x in member.operands)
    last_read = {root_of(x): at for at, member in members for x in member.operands}
    return Counter(root_of(x) for x in (*kept, *shown)), last_read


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
        if not isinstance(formula := member.source, Computed) or formula.kind or cycle_of(member):
            return None
        for read in (x for x in reads(formula.body) if root_of(tensor_of(x)) in derived):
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
