"""Moving elements about: gathers, scatters, concatenation and padding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from weakref import WeakKeyDictionary

from nautilus.frontends.graph.scalars import ScalarLike, converted, scalar, term
from nautilus.frontends.graph.symbolic import SIZE_LIMIT, Shape, Size, index
from nautilus.frontends.graph.tensors import (
    Check,
    Computed,
    GraphTensor,
    Indices,
    Join,
    Unsupported,
    axes,
    axis_of,
    compute,
    join_of,
    reduce_over,
    terms,
)
from nautilus.frontends.graph.views import (
    broadcast,
    common_shape,
    cropped,
    permute,
    repeated_axes,
    replaced,
    root_of,
    viewed_as,
    with_ones,
)
from nautilus.frontends.ops.aligning import follows
from nautilus.frontends.ops.axis_order import ordered_like, transposed_order
from nautilus.frontends.ops.positions import known_position
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Expr, all_of

_MOST_PARTS = 16  # of a concatenation in one formula, whose choices nest


class Border(StrEnum):
    """What padding fills its new elements with, in the words of NumPy and ONNX."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    WRAP = "wrap"


@dataclass(frozen=True)
class Padding:
    """A tensor, and a border of one value around it."""

    inner: GraphTensor
    widths: tuple[tuple[Size, Size], ...]  # before and after each axis
    value: ScalarLike


_paddings: "WeakKeyDictionary[GraphTensor, Padding]" = WeakKeyDictionary()


def padded(x: GraphTensor, at: Sequence[Expr], fill: ScalarLike) -> Expr:
    """An element, or `fill` outside the tensor."""
    value = term(fill)
    is_plain = x.dtype.is_float or (x.dtype.is_integer and fill == 0)
    return scalar("pad(x, fill)", x=x[at], fill=value if is_plain else converted(value, x.dtype))


def in_range(indices: GraphTensor, extent: Size, negative: bool = True) -> Check:
    """Checks that each index names one of `extent` elements. With `negative`, it may count from the end."""
    once = cropped(indices, with_ones(indices.shape, repeated_axes(indices)))
    if order := transposed_order(once):
        once = permute(once, order)
    first = -extent if negative else 0

    def is_inside(_: Indices, k: Indices) -> Expr:
        return scalar("first <= p < n", p=converted(once[k[: once.rank]], I64), first=first, n=extent)

    size = f" of {extent} elements" if isinstance(extent, int) else ""
    holds = reduce_over("all", "all", (), once.shape, is_inside)
    return Check(holds, f"an index is out of range for an axis{size}")


def as_subscript(element: Expr, extent: Size, negative: bool) -> Expr:
    """An element of a tensor of indices as a subscript. With `negative`, it may count from the end."""
    position = converted(element, I64)
    return scalar("p + n if p < 0 else p", p=position, n=extent) if negative else position


def merged_subscript(subscripts: Sequence[Expr], extents: Sequence[Size]) -> Expr:
    """The subscript along one axis that stands for several, in row-major order."""
    flat, *others = subscripts
    for subscript, extent in zip(others, extents[1:], strict=True):
        flat = scalar("outer * n + p", outer=flat, n=extent, p=subscript)
    return flat


@dataclass(frozen=True)
class Selection:
    """The elements that NumPy's `x[a, :, b]` selects, where None stands for the colon.

    The axes of the indices take the place of those that they index if these are neighbours, and otherwise come first.
    """

    indices: Mapping[int, GraphTensor]  # by the axis of `x`, and all of one shape
    shape: Shape  # of the result
    own: slice  # the result's axes that are those of the indices
    rest: Sequence[int]  # the axes of `x` that have a colon

    @staticmethod
    def of(x: GraphTensor, indices: Sequence[GraphTensor | None]) -> "Selection":
        given = {axis: t for axis, t in enumerate(indices) if t is not None}
        common = common_shape(*(t.shape for t in given.values()))
        rest = [axis for axis in range(x.rank) if axis not in given]
        first = min(given) if max(given) - min(given) < len(given) else 0
        extents = [x.shape[axis] for axis in rest]
        spread = {axis: broadcast(t, common) for axis, t in given.items()}
        return Selection(spread, (*extents[:first], *common, *extents[first:]), slice(first, first + len(common)), rest)

    def plain_subscripts(self, at: Indices) -> dict[int, Expr]:
        """For an element of the result, the subscripts of `x` along the axes that have a colon."""
        return dict(zip(self.rest, at[: self.own.start] + at[self.own.stop :], strict=True))


def _looked_up(x: GraphTensor, at: Sequence[Expr]) -> Expr:
    """Reads an element under a guard, for a thread may run before the check of its indices stops the program."""
    return padded(x, at, math.nan if x.dtype.is_float else 0)


def gather(x: GraphTensor, axis: int, indices: GraphTensor, negative: bool = True) -> GraphTensor:
    """NumPy's `take`. With `negative`, those indices count from the end. The caller checks them with `in_range`."""
    axis = axis_of(axis, x.rank)
    return gather_nd(x, [None] * axis + [indices], negative)


def gather_along(x: GraphTensor, axis: int, indices: GraphTensor, negative: bool = True) -> GraphTensor:
    """NumPy's `take_along_axis`, with the shape of `indices`."""
    axis = axis_of(axis, x.rank)

    def element(i: Indices) -> Expr:
        return _looked_up(x, replaced(i, axis, as_subscript(indices[i], x.shape[axis], negative)))

    return compute("gathered", indices.shape, element, x.dtype)


def gather_nd(x: GraphTensor, indices: Sequence[GraphTensor | None], negative: bool = True) -> GraphTensor:
    """NumPy's `x[a, :, b]`, where None stands for the colon."""
    selection = Selection.of(x, indices)
    given = selection.indices

    def element(i: Indices) -> Expr:
        at, own = selection.plain_subscripts(i), i[selection.own]
        known = {axis: known_position(t, own, x.shape[axis]) for axis, t in given.items()}
        if all(known.values()):  # as a formula of indices, the result can bound a loop
            return x[[known.get(axis) or at[axis] for axis in range(x.rank)]]
        at |= {axis: as_subscript(t[own], x.shape[axis], negative) for axis, t in given.items()}
        return _looked_up(x, [at[axis] for axis in range(x.rank)])

    found = compute("gathered", selection.shape, element, x.dtype)
    is_axis_for_axis = found.rank == x.rank and selection.own.start == min(given)
    return ordered_like(found, x) if is_axis_for_axis else found


def scatter_sum(values: GraphTensor, axis: int, indices: GraphTensor, extent: Size) -> GraphTensor:
    """Adds each slice of `values` along `axis` into the one of `extent` slices that the vector `indices` names."""
    axis = axis_of(axis, values.rank)
    return reduce_over(
        "scattered",
        "sum",
        replaced(values.shape, axis, extent),
        indices.shape,
        lambda i, k: values[replaced(i, axis, k[0])],
        lambda i, k: scalar("p == i", p=indices[k], i=i[axis]),
    )


def scatter_sum_nd(values: GraphTensor, axis: int, indices: Sequence[GraphTensor], extents: Shape) -> GraphTensor:
    """Scatters as `scatter_sum` does, along several axes that become one. Negative indices count from the end."""

    def goes_to(i: Indices, k: Indices) -> Expr:
        subscripts = [as_subscript(p[k], n, negative=True) for p, n in zip(indices, extents, strict=True)]
        return scalar("p == i", p=merged_subscript(subscripts, extents), i=i[axis])

    shape = replaced(values.shape, axis, math.prod(extents))
    return reduce_over(
        "scattered", "sum", shape, indices[0].shape, lambda i, k: values[replaced(i, axis, k[0])], goes_to
    )


def concatenate(parts: Sequence[GraphTensor], axis: int) -> GraphTensor:
    """Joins parts of one type along an axis."""
    axis = axis_of(axis, parts[0].rank)
    if any(replaced(part.shape, axis) != replaced(parts[0].shape, axis) for part in parts):
        raise Unsupported(f"the shapes {[list(part.shape) for part in parts]} differ in more than axis {axis}")
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS:
        runs = range(0, len(parts), _MOST_PARTS)
        return concatenate([concatenate(parts[start : start + _MOST_PARTS], axis) for start in runs], axis)
    longest = max(parts, key=lambda part: extent if isinstance(extent := part.shape[axis], int) else SIZE_LIMIT)
    if order := transposed_order(longest):
        whole = joined(Join(tuple(permute(part, order) for part in parts), order.index(axis)))
        return permute(whole, [order.index(own) for own in range(whole.rank)])
    return joined(Join(tuple(parts), axis))


def with_maps_in_parts(x: GraphTensor, is_wanted: bool) -> GraphTensor:
    """Says of a concatenation, or of a view of one, whether a map that reads it is to be computed in its parts.

    That needs parts of fixed sizes that kernels of reductions make, which then take the map as their epilogue.
    """
    root = root_of(x)
    join = join_of(root)
    if join is None:
        return x
    is_wanted = is_wanted and all(isinstance(extent, int) for extent in root.shape) and _is_of_reductions(join)
    if is_wanted == join.takes_maps:
        return x
    return viewed_as(x, joined(replace(join, takes_maps=is_wanted)))


def _is_of_reductions(join: Join) -> bool:
    """Whether each part follows a reduction, or is a concatenation that takes maps itself."""
    return all(follows(part) or ((inner := join_of(root_of(part))) and inner.takes_maps) for part in join.parts)


def joined(join: Join) -> GraphTensor:
    """The formula of a concatenation."""
    parts, axis, starts = join.parts, join.axis, join.starts

    def element(i: Indices) -> Expr:
        *others, last = (part[replaced(i, axis, i[axis] - index(s))] for part, s in zip(parts, starts, strict=False))
        value: Expr = last
        for other, end in reversed(list(zip(others, starts[1:], strict=False))):
            value = scalar("a if i < end else b", a=other, b=value, i=i[axis], end=end)
        return value

    whole = compute("joined", replaced(parts[0].shape, axis, starts[-1]), element, parts[0].dtype)
    assert isinstance(whole.source, Computed)
    return replace(whole, source=replace(whole.source, join=join))


def pad(
    x: GraphTensor, widths: Sequence[tuple[Size, Size]], border: Border = Border.CONSTANT, value: ScalarLike = 0
) -> GraphTensor:
    """Pads before and after each axis. A negative width crops."""

    def subscript(i: Expr, before: Size, after: Size, extent: Size) -> Expr:
        i, last = i - index(before), index(extent - 1)
        if border in (Border.CONSTANT, Border.EDGE) or before == after == 0:
            return i
        if border is Border.WRAP or extent == 1:
            return i % index(extent)
        return scalar("last - abs(i % (2 * last) - last)", i=i, last=last)

    def element(i: Indices) -> Expr:
        at = [subscript(j, *width, extent) for j, width, extent in zip(i, widths, x.shape, strict=True)]
        return padded(x, at, value) if border is Border.CONSTANT else scalar("edge(x)", x=x[at])

    if all(width == (0, 0) for width in map(tuple, widths)):
        return x
    shape = tuple(n + a + b for n, (a, b) in zip(x.shape, widths, strict=True))
    if border is not Border.CONSTANT:
        return ordered_like(compute("padded", shape, element, x.dtype), x)
    as_sums = _sums_from_zero(x, widths, shape) if value == 0 else None
    found = as_sums or ordered_like(compute("padded", shape, element, x.dtype), x)
    _paddings[found] = Padding(x, tuple(widths), value)
    return found


def _sums_from_zero(x: GraphTensor, widths: Sequence[tuple[Size, Size]], shape: Shape) -> GraphTensor | None:
    """Writes zeros before a running sum as more of that sum, at which it has no terms yet; or gives None."""
    scan, own = x.source, axes(x.rank)
    padded_axes = [axis for axis, width in enumerate(widths) if tuple(width) != (0, 0)]
    if not (isinstance(scan, Computed) and scan.kind == "sum" and len(scan.over) == len(padded_axes) == 1):
        return None
    i, (before, after), (k,) = own[padded_axes[0]], widths[padded_axes[0]], terms(1)
    is_running = scan.where is scalar("k <= i", k=k, i=i) and i.free.isdisjoint(scan.body.free)
    if not (is_running and isinstance(before, int) and before > 0 and after == 0):
        return None
    return GraphTensor(shape, x.dtype, replace(scan, where=scalar("k <= i - n", k=k, i=i, n=before)), x.name)


def padding_of(x: GraphTensor) -> Padding | None:
    """What `pad` has made this tensor of, if it has filled its border with a constant."""
    return _paddings.get(x)


def roll(x: GraphTensor, shifts: Mapping[int, Size]) -> GraphTensor:
    """Shifts along some axes, with what leaves at one end coming in at the other."""

    def element(i: Indices) -> Expr:
        return x[
            [(j - index(shifts[a] % x.shape[a])) % index(x.shape[a]) if a in shifts else j for a, j in enumerate(i)]
        ]

    return ordered_like(compute("rolled", x.shape, element, x.dtype), x)


def overlay(x: GraphTensor, part: GraphTensor, axis: int, start: Size, step: int = 1) -> GraphTensor:
    """Gives `x`, with `part` in place of a slice of it."""
    axis = axis_of(axis, x.rank)

    def element(i: Indices) -> Expr:
        offset = i[axis] - index(start)
        tests = [scalar("0 <= p < n", p=offset, n=part.shape[axis] * step)]
        tests += [scalar("p == 0", p=offset % step)] if step > 1 else []
        return scalar("a if inside else b", a=part[replaced(i, axis, offset // step)], b=x[i], inside=all_of(tests))

    return compute("updated", x.shape, element, x.dtype)


def tile(x: GraphTensor, times: Sequence[Size]) -> GraphTensor:
    def element(i: Indices) -> Expr:
        return x[[j if t == 1 else j % index(n) for j, t, n in zip(i, times, x.shape, strict=True)]]

    return compute("tiled", [n * t for n, t in zip(x.shape, times, strict=True)], element, x.dtype)
