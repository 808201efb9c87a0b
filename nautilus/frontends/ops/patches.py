"""Changes some elements of a tensor: as a formula for all of the result, or in place at the cost of those alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import (
    Computed,
    Destination,
    GraphTensor,
    Indices,
    Input,
    Pick,
    axes,
    axis_of,
    compute,
    patch_behind,
    reduce_over,
)
from nautilus.frontends.graph.views import (
    broadcast,
    chain,
    count,
    dense_strides,
    narrow,
    replaced,
    root_of,
    root_subscripts,
    viewed_as,
)
from nautilus.frontends.ops.bundles import integer_element
from nautilus.frontends.ops.indexing import Selection, as_subscript, merged_subscript, padded
from nautilus.lang.ir.expr import Expr, substitute


@dataclass(frozen=True)
class Patch:
    """New values for some elements of a tensor. The caller checks that the subscripts are in range."""

    old: GraphTensor
    values: GraphTensor
    subscripts: Indices  # of the element that each value replaces, in the `axes` of the values


def at_indices(x: GraphTensor, indices: Sequence[GraphTensor | None], values: GraphTensor, negative: bool) -> Patch:
    """NumPy's `x[a, :, b] = values`, where None stands for the colon."""
    selection = Selection.of(x, indices)
    values = broadcast(values, selection.shape)
    i = axes(values.rank)
    at = selection.plain_subscripts(i)
    for axis, positions in selection.indices.items():
        at[axis] = as_subscript(integer_element(positions, i[selection.own]), x.shape[axis], negative)
    return Patch(x, values, tuple(at[axis] for axis in range(x.rank)))


def along_axis(x: GraphTensor, axis: int, indices: GraphTensor, values: GraphTensor) -> Patch:
    """NumPy's `put_along_axis`, with indices and values of one shape, which spans the other axes."""
    i = axes(x.rank)
    position = as_subscript(integer_element(indices, i), x.shape[axis], negative=False)
    return Patch(x, values, replaced(i, axis, position))


def whole(patch: Patch) -> GraphTensor:
    """The formula for all of the new tensor. Of several values for one element, the last wins.

    Each element first learns the number of its value, by a scatter of those numbers, and then gathers it.
    """
    old, values, own = patch.old, patch.values, axes(patch.values.rank)
    kept = {own.index(at): axis for axis, at in enumerate(patch.subscripts) if at in own}
    moved = [axis for axis in range(old.rank) if axis not in kept.values()]
    keys = [axis for axis in range(values.rank) if axis not in kept]
    extents, counts = tuple(old.shape[axis] for axis in moved), tuple(values.shape[axis] for axis in keys)
    place = merged_subscript([patch.subscripts[axis] for axis in moved], extents)
    lines = [axis for axis in kept if own[axis].free <= place.free]  # along which the subscripts differ

    def spread(number: Expr) -> dict[int, Expr]:
        steps = zip(keys, dense_strides(counts), counts, strict=True)
        return {key: number // index(step) % index(n) if len(keys) > 1 else number for key, step, n in steps}

    def names(element: Expr, line: Sequence[Expr], number: Expr) -> Expr:
        at = dict(zip(lines, line, strict=True)) | spread(number)
        return scalar("p == i", p=substitute(place, {own[axis].name: i for axis, i in at.items()}), i=element)

    shape = (*(values.shape[axis] for axis in lines), count(extents))
    last = reduce_over("last", "max", shape, (count(counts),), lambda _, k: k[0], lambda i, k: names(i[-1], i[:-1], *k))

    def element(i: Indices) -> Expr:
        line, flat = [i[kept[axis]] for axis in lines], merged_subscript([i[axis] for axis in moved], extents)
        number = index(0) if count(counts) == 1 else scalar("max(n, 0)", n=last[(*line, flat)])
        is_new = names(flat, line, number) if count(counts) == 1 else scalar("n >= 0", n=last[(*line, flat)])
        at = {axis: i[theirs] for axis, theirs in kept.items()} | spread(number)
        new = padded(values, [at[axis] for axis in range(values.rank)], 0)
        return scalar("new if is_new else old", new=new, is_new=is_new, old=old[i])

    return compute("updated", old.shape, element, old.dtype)


def in_place(patch: Patch) -> GraphTensor:
    """The new tensor, where the old is a view of an input. A kernel writes only the values, and needs no other memory.

    If the old tensor is still needed after that, the partitioner has it copied first.
    """
    root, subscripts = root_of(patch.old), root_subscripts(patch.old, patch.subscripts)
    assert isinstance(root.source, Input)
    formula = Computed(patch.values[axes(patch.values.rank)], destination=Destination(root, subscripts, patch.old))
    values = GraphTensor(patch.values.shape, root.dtype, formula, "values")
    return viewed_as(patch.old, GraphTensor(root.shape, root.dtype, Input(root.source.strides, (values,)), root.name))


def slice_in_place(x: GraphTensor, part: GraphTensor, axis: int, start: Size, step: int = 1) -> GraphTensor:
    """Gives a view of an input with `part` in place of a slice, as `in_place` does.

    A change to a slice comes as a patch of that slice, and then as this. The patch has done all the work.
    """
    axis = axis_of(axis, x.rank)
    old = narrow(x, axis, start, part.shape[axis], step)
    new = part if _is_patched_slice(part, old) else in_place(Patch(old, part, axes(x.rank)))
    return viewed_as(x, root_of(new))


def _is_patched_slice(part: GraphTensor, old: GraphTensor) -> bool:
    """Whether a part is a slice of an input, after patches that changed nothing outside that slice."""
    root = new = root_of(part)
    while root is not root_of(old):
        patch = patch_behind(root)
        if patch is None or patch.old.shape != root_of(old).shape:
            return False
        if not _lies_in(patch.view, viewed_as(old, root := patch.old)):
            return False
    return viewed_as(old, new) is part


def _lies_in(inner: GraphTensor, outer: GraphTensor) -> bool:
    """Whether a view plainly shows no element that another does not."""
    if outer in chain(inner):
        return True
    if not isinstance(outer.source, Pick):
        return False
    base, used = outer.source.base, [cut.axis for cut in outer.source.cuts if cut.axis is not None]
    own = next((x for x in chain(inner) if isinstance(x.source, Pick) and x.source.base is base), None)
    if own is None or len(set(used)) < len(used):  # a diagonal
        return False
    runs = zip(_runs(own), _runs(outer), base.shape, strict=True)
    return all(theirs in (ours, (0, 1, extent)) for ours, theirs, extent in runs)


def _runs(view: GraphTensor) -> list[tuple[Size, int, Size]]:
    """The start, the step and the length of what a Pick shows along each axis of its base."""
    assert isinstance(view.source, Pick)
    return [(cut.start, cut.step, 1 if cut.axis is None else view.shape[cut.axis]) for cut in view.source.cuts]
