"""Views, which cost nothing: each becomes a subscript, or a stride of a kernel's argument."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

from nautilus.frontends.graph.symbolic import SIZE_LIMIT, Shape, Size, index, quotient
from nautilus.frontends.graph.tensors import (
    Cut,
    GraphTensor,
    Indices,
    Pick,
    Reshape,
    Unsupported,
    axis_of,
    index_extents,
)
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import Expr

_T = TypeVar("_T")
_views: "WeakValueDictionary[Hashable, GraphTensor]" = WeakValueDictionary()


def pick(x: GraphTensor, shape: Iterable[Size], cuts: Iterable[Cut]) -> GraphTensor:
    """Makes a strided view. Picks in a row become one, and one that changes nothing gives its base."""
    shape, cuts = tuple(shape), tuple(cuts)
    if isinstance(x.source, Pick):
        inner = [(c, Cut(None) if c.axis is None else cuts[c.axis]) for c in x.source.cuts]
        x, cuts = x.source.base, tuple(Cut(b.axis, a.start + a.step * b.start, a.step * b.step) for a, b in inner)
    cuts = tuple(Cut(None, c.start) if c.axis is None or shape[c.axis] == 1 else c for c in cuts)
    if shape == x.shape and all(cut == Cut(axis) or shape[axis] == 1 for axis, cut in enumerate(cuts)):
        return x
    return _view(x, shape, cuts)


def _view(base: GraphTensor, shape: Shape, cuts: tuple[Cut, ...] | None) -> GraphTensor:
    """Interns a view, so that a kernel that reads one twice takes one argument."""
    source = Reshape(base) if cuts is None else Pick(base, cuts)
    return _views.setdefault((base.serial, shape, cuts), GraphTensor(shape, base.dtype, source, base.name))


def reshape(x: GraphTensor, shape: Iterable[Size]) -> GraphTensor:
    """Reshapes in row-major order. One extent may be -1."""
    shape, size = tuple(shape), count(x.shape)
    if shape.count(-1) == 1 and (rest := count(extent for extent in shape if extent != -1)) != 0:
        shape = tuple(size // rest if extent == -1 else extent for extent in shape)
    if isinstance(size, int) and isinstance(count(shape), int) and (size != count(shape) or -1 in shape):
        raise Unsupported(f"the shape {list(x.shape)} cannot become {list(shape)}")
    for base in (x, x.source.base) if isinstance(x.source, Reshape) else (x,):
        if [extent for extent in shape if extent != 1] == [extent for extent in base.shape if extent != 1]:
            long = iter(axis for axis, extent in enumerate(shape) if extent != 1)
            return pick(base, shape, [Cut(None if extent == 1 else next(long)) for extent in base.shape])
    if isinstance(x.source, Reshape) or (isinstance(x.source, Pick) and _only_ones_differ(x, x.source)):
        return reshape(x.source.base, shape)
    return _reshaped_before_repeating(x, shape) or _view(x, shape, None)


def _reshaped_before_repeating(x: GraphTensor, shape: Shape) -> GraphTensor | None:
    """Moves a broadcast after a reshape, if that does not mix repeated axes with others."""
    if not isinstance(x.source, Pick) or 0 in shape:
        return None
    repeated, runs = repeated_axes(x), groups(x.shape, shape)
    if not repeated or any(repeated & set(old) and not repeated >= set(old) for old, _ in runs):
        return None
    spread = {axis for old, new in runs if repeated & set(old) for axis in new}
    once = pick(x.source.base, with_ones(x.shape, repeated), x.source.cuts)
    return broadcast(reshape(once, with_ones(shape, spread)), shape)


def repeated_axes(x: GraphTensor) -> set[int]:
    """The axes along which a view is broadcast."""
    if not isinstance(x.source, Pick):
        return set()
    return {axis for axis, n in enumerate(x.shape) if n not in (0, 1)} - {cut.axis for cut in x.source.cuts}


def with_ones(shape: Shape, ones: Collection[int]) -> Shape:
    return tuple(1 if axis in ones else extent for axis, extent in enumerate(shape))


def _only_ones_differ(view: GraphTensor, source: Pick) -> bool:
    order = [cut.axis for cut in source.cuts if cut.axis is not None]
    return is_permutation(view) and order == sorted(order)


def is_permutation(view: GraphTensor) -> bool:
    """Whether it is a Pick that shows each element of its base once."""
    if not isinstance(view.source, Pick):
        return False
    order = sorted(cut.axis for cut in view.source.cuts if cut.axis is not None)
    return is_whole(view) and order == [axis for axis, extent in enumerate(view.shape) if extent != 1]


def is_whole(view: GraphTensor) -> bool:
    """Whether it is a Pick that only orders and repeats its base."""
    return isinstance(view.source, Pick) and all(
        extent == 1 if cut.axis is None else cut == Cut(cut.axis) and extent == view.shape[cut.axis]
        for cut, extent in zip(view.source.cuts, view.source.base.shape, strict=True)
    )


def is_shift_of(a: GraphTensor, b: GraphTensor) -> bool:
    """Whether two views are slices of one tensor that start at most half their length apart along each axis.

    Along a dynamic axis, any constant distance counts.
    """
    if not (isinstance(a.source, Pick) and isinstance(b.source, Pick)):
        return False
    if a.source.base is not b.source.base or a.shape != b.shape:
        return False

    def is_near(ours: Cut, theirs: Cut) -> bool:
        if ours.axis is None or ours.axis != theirs.axis or not ours.step == theirs.step == 1:
            return ours == theirs
        distance, extent = ours.start - theirs.start, a.shape[ours.axis]
        return isinstance(distance, int) and (not isinstance(extent, int) or 2 * abs(distance) <= extent)

    return all(map(is_near, a.source.cuts, b.source.cuts))


def chain(tensor: GraphTensor) -> list[GraphTensor]:
    """The tensor, the base of that if it is a view, and so on to an input or a formula."""
    found = [tensor]
    while isinstance(source := found[-1].source, Pick | Reshape):
        found.append(source.base)
    return found


def root_of(tensor: GraphTensor) -> GraphTensor:
    """The input or the formula whose elements a tensor shows. That is the tensor itself, unless it is a view."""
    return chain(tensor)[-1]


def is_view(tensor: GraphTensor) -> bool:
    return isinstance(tensor.source, Pick | Reshape)


def is_invertible(view: GraphTensor) -> bool:
    return isinstance(view.source, Reshape) or is_permutation(view)


def undo(view: GraphTensor, x: GraphTensor) -> GraphTensor:
    """Arranges `x`, which has the shape of an invertible view, as the view's base is."""
    source = view.source
    assert isinstance(source, Pick | Reshape)
    if isinstance(source, Reshape):
        return reshape(x, source.base.shape)
    place = {cut.axis: axis for axis, cut in enumerate(source.cuts)}
    return pick(x, source.base.shape, [Cut(place.get(axis)) for axis in range(view.rank)])


def redo(view: GraphTensor, x: GraphTensor) -> GraphTensor:
    """The same view of another tensor."""
    return pick(x, view.shape, view.source.cuts) if isinstance(view.source, Pick) else reshape(x, view.shape)


def viewed_as(view: GraphTensor, root: GraphTensor) -> GraphTensor:
    """The same chain of views, of another root."""
    for step in reversed(chain(view)[:-1]):
        root = redo(step, root)
    return root


def permute(x: GraphTensor, order: Sequence[int]) -> GraphTensor:
    order = [axis_of(axis, x.rank) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise Unsupported(f"{order} is no order of {x.rank} axes")
    return pick(x, [x.shape[axis] for axis in order], [Cut(order.index(axis)) for axis in range(x.rank)])


def transpose(x: GraphTensor, a: int = -2, b: int = -1) -> GraphTensor:
    a, b = axis_of(a, x.rank), axis_of(b, x.rank)
    return permute(x, [b if axis == a else a if axis == b else axis for axis in range(x.rank)])


def broadcast(x: GraphTensor, shape: Iterable[Size]) -> GraphTensor:
    shape = tuple(shape)
    new = len(shape) - x.rank
    if new < 0 or any(a not in (1, b) for a, b in zip(x.shape, shape[new:], strict=True)):
        raise Unsupported(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
    return pick(x, shape, [Cut(None if extent == 1 else new + axis) for axis, extent in enumerate(x.shape)])


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((extent for extent in column if extent != 1), 1) for column in columns)


def narrow(x: GraphTensor, axis: int, start: Size, length: Size, step: int = 1) -> GraphTensor:
    """Slices `length` elements from `start` along an axis. The step may be negative."""
    axis = axis_of(axis, x.rank)
    cuts = [Cut(a, start, step) if a == axis else Cut(a) for a in range(x.rank)]
    return pick(x, replaced(x.shape, axis, length), cuts)


def cropped(x: GraphTensor, shape: Iterable[Size]) -> GraphTensor:
    """The first elements along each axis. It also serves to spell equal dynamic sizes in another way."""
    return pick(x, shape, map(Cut, range(x.rank)))


def flattened(x: GraphTensor) -> GraphTensor:
    return reshape(x, (count(x.shape),))


def with_an_axis(x: GraphTensor) -> GraphTensor:
    """Makes a vector of a tensor that has no axes."""
    return x if x.rank else reshape(x, (1,))


def take(x: GraphTensor, axis: int, position: Size) -> GraphTensor:
    """One position of an axis, without that axis."""
    axis = axis_of(axis, x.rank)
    cuts = [Cut(None, position) if a == axis else Cut(a if a < axis else a - 1) for a in range(x.rank)]
    return pick(x, replaced(x.shape, axis), cuts)


def flip(x: GraphTensor, axis: int) -> GraphTensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def unsqueeze(x: GraphTensor, axis: int) -> GraphTensor:
    axis = axis_of(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def replaced(items: Sequence[_T], axis: int, *new: _T) -> tuple[_T, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def count(shape: Iterable[Size]) -> Size:
    return math.prod(shape)


def dense_strides(shape: Shape) -> Shape:
    return tuple(count(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_position(at: Sequence[Expr], shape: Shape) -> Expr:
    """The position of an element in row-major order."""
    return sum((i * index(stride) for i, stride in zip(at, dense_strides(shape), strict=True)), index(0))


def groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements. Axes of one element are left out."""
    left, right = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    found = []
    while left and right:
        pairs = ((a, b) for a in range(1, len(left) + 1) for b in range(1, len(right) + 1))
        same = (
            (a, b) for a, b in pairs if quotient(count(old[x] for x in left[:a]), count(new[x] for x in right[:b])) == 1
        )
        a, b = next(same, (len(left), len(right)))
        found.append((left[:a], right[:b]))
        left, right = left[a:], right[b:]
    return found


def index_ranges(tensor: GraphTensor) -> Ranges:
    """The values that the indices of a formula take, for simplifying its subscripts."""
    extents = index_extents(tensor).items()
    return Ranges({i.name: (0, max(n - 1, 0) if isinstance(n, int) else SIZE_LIMIT) for i, n in extents})


def base_subscripts(view: GraphTensor, at: Indices) -> Indices:
    """Where an element of a view lies in its base."""
    source = view.source
    if isinstance(source, Pick):
        return tuple(_subscript(cut, at) for cut in source.cuts)
    assert isinstance(source, Reshape)
    old = source.base.shape
    subscripts: list[Expr] = [index(0)] * len(old)
    for theirs, ours in groups(old, view.shape):
        flat = flat_position([at[axis] for axis in ours], tuple(view.shape[axis] for axis in ours))
        for axis, stride in zip(theirs, dense_strides(tuple(old[axis] for axis in theirs)), strict=True):
            subscripts[axis] = flat // index(stride) if axis == theirs[0] else flat // index(stride) % index(old[axis])
    return tuple(subscripts)


def root_subscripts(view: GraphTensor, at: Indices) -> Indices:
    """Where an element lies in the root of a chain of views."""
    for step in chain(view)[:-1]:
        at = base_subscripts(step, at)
    return at


def _subscript(cut: Cut, at: Indices) -> Expr:
    if cut.axis is None:
        return index(cut.start)
    scaled = at[cut.axis] if cut.step == 1 else at[cut.axis] * cut.step
    return scaled if cut.start == 0 else scaled + index(cut.start)
