"""Moving elements about: gathers, scatters, concatenation and padding."""

import math
from collections.abc import Sequence
from enum import StrEnum
from itertools import accumulate

from nautilus.frontends.graph.scalars import ScalarLike, converted, scalar, term
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import (
    Check,
    Cut,
    GraphTensor,
    Indices,
    Unsupported,
    axis_of,
    compute,
    reduce_over,
)
from nautilus.frontends.graph.views import broadcast, common_shape, pick, repeated_axes, replaced, with_ones
from nautilus.frontends.ops.arithmetic import elementwise, reduce
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Expr, all_of

_MOST_PARTS = 16  # of a concatenation in one formula, whose choices nest


class Border(StrEnum):
    """What padding fills its new elements with, in the words of NumPy and ONNX."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    WRAP = "wrap"


def padded(x: GraphTensor, at: Sequence[Expr], fill: ScalarLike) -> Expr:
    """An element, or `fill` outside the tensor."""
    value = term(fill)
    is_plain = x.dtype.is_float or (x.dtype.is_integer and fill == 0)
    return scalar("pad(x, fill)", x=x[at], fill=value if is_plain else converted(value, x.dtype))


def in_range(indices: GraphTensor, extent: Size, negative: bool = True) -> Check:
    """Checks that each index names one of `extent` elements. With `negative`, it may count from the end."""
    once = pick(indices, with_ones(indices.shape, repeated_axes(indices)), map(Cut, range(indices.rank)))
    inside = elementwise("inside", "first <= p < n", p=once, first=-extent if negative else 0, n=extent)
    size = f" of {extent} elements" if isinstance(extent, int) else ""
    holds = reduce("all", inside, range(inside.rank)) if inside.rank else inside
    return Check(holds, f"an index is out of range for an axis{size}")


def _position(indices: GraphTensor, at: Sequence[Expr], extent: Size, negative: bool) -> Expr:
    position = converted(indices[at], I64)
    return scalar("p + n if p < 0 else p", p=position, n=extent) if negative else position


def _looked_up(x: GraphTensor, at: Sequence[Expr]) -> Expr:
    """Reads an element under a guard, for a kernel may run before the check of its indices stops the program."""
    return padded(x, at, math.nan if x.dtype.is_float else 0)


def gather(x: GraphTensor, axis: int, indices: GraphTensor, negative: bool = True) -> GraphTensor:
    """NumPy's `take`. With `negative`, those indices count from the end. The caller checks them with `in_range`."""
    axis = axis_of(axis, x.rank)
    return gather_nd(x, [None] * axis + [indices], negative)


def gather_along(x: GraphTensor, axis: int, indices: GraphTensor, negative: bool = True) -> GraphTensor:
    """NumPy's `take_along_axis`, with the shape of `indices`."""
    axis = axis_of(axis, x.rank)

    def element(i: Indices) -> Expr:
        return _looked_up(x, replaced(i, axis, _position(indices, i, x.shape[axis], negative)))

    return compute("gathered", indices.shape, element, x.dtype)


def gather_nd(x: GraphTensor, indices: Sequence[GraphTensor | None], negative: bool = True) -> GraphTensor:
    """NumPy's `x[a, :, b]`, where None stands for the colon."""
    given = {axis: t for axis, t in enumerate(indices) if t is not None}
    shape = common_shape(*(t.shape for t in given.values()))
    rest = [axis for axis in range(x.rank) if axis not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0

    def element(i: Indices) -> Expr:
        at = dict(zip(rest, i[:first] + i[first + len(shape) :], strict=True))
        for axis, t in given.items():
            at[axis] = _position(broadcast(t, shape), i[first : first + len(shape)], x.shape[axis], negative)
        return _looked_up(x, [at[axis] for axis in range(x.rank)])

    extents = [x.shape[axis] for axis in rest]
    return compute("gathered", (*extents[:first], *shape, *extents[first:]), element, x.dtype)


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
    starts: list[Size] = [0, *accumulate(part.shape[axis] for part in parts)]

    def element(i: Indices) -> Expr:
        *others, last = (part[replaced(i, axis, i[axis] - index(s))] for part, s in zip(parts, starts, strict=False))
        value: Expr = last
        for other, end in reversed(list(zip(others, starts[1:], strict=False))):
            value = scalar("a if i < end else b", a=other, b=value, i=i[axis], end=end)
        return value

    return compute("joined", replaced(parts[0].shape, axis, starts[-1]), element, parts[0].dtype)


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
    return compute("padded", [n + a + b for n, (a, b) in zip(x.shape, widths, strict=True)], element, x.dtype)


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
