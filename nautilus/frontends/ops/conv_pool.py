"""Convolutions and pooling, on [batch, channels, *space] with any number of axes of space.

Each is computed with the channels last, which is the order that tensor cores read, and returned as a view. Two
exceptions save a transposition: what treats each plane by itself leaves planes as they are, and a matmul over
channels can read and write planes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nautilus.frontends.compile.strides import Layouts, strided
from nautilus.frontends.graph.scalars import ScalarLike, scalar
from nautilus.frontends.graph.symbolic import Size, index, least, quotient
from nautilus.frontends.graph.tensors import GraphTensor, Indices, Unsupported, compute, reduce_over
from nautilus.frontends.graph.views import broadcast, count, permute, reshape, transpose
from nautilus.frontends.ops.arithmetic import elementwise, matmul
from nautilus.frontends.ops.axis_order import Channels, fills_tiles, is_planar, is_whole_vectors, reordered
from nautilus.frontends.ops.indexing import padded, padding_of
from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.expr import Expr, all_of, maximum, minimum


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    size: int
    stride: int = 1
    before: Size = 0  # padding
    after: Size = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, extent: Size, ceil: bool = False) -> Size:
        """The number of windows along an extent.

        With `ceil`, a last window may overhang, if it starts before the padding after the end.
        """
        room = extent + self.before + self.after - self.reach
        if not ceil:
            return room // self.stride + 1
        return least((room + self.stride - 1) // self.stride, (extent + self.before - 1) // self.stride) + 1

    def position(self, place: Expr, tap: Expr) -> Expr:
        return place * self.stride + tap * self.dilation - index(self.before)


def channels_last(x: GraphTensor) -> GraphTensor:
    return permute(x, [0, *range(2, x.rank), 1])


def channels_first(x: GraphTensor) -> GraphTensor:
    return permute(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def positions(slides: Sequence[Slide], places: Indices, taps: Indices) -> list[Expr]:
    return [slide.position(*at) for slide, *at in zip(slides, places, taps, strict=True)]


def tap(x: GraphTensor, slides: Sequence[Slide], at: Sequence[Expr], fill: ScalarLike, ceil: bool = False) -> Expr:
    return padded(x, at, fill) if ceil or any(s.before != 0 or s.after != 0 for s in slides) else x[at]


def _places(x: GraphTensor, slides: Sequence[Slide], ceil: bool = False) -> list[Size]:
    if x.rank != len(slides) + 2:
        raise Unsupported(f"a window of {len(slides)} axes does not fit the shape {list(x.shape)}")
    return [slide.places(extent, ceil) for slide, extent in zip(slides, x.shape[2:], strict=True)]


def _each(channels: Size, groups: int) -> Size:
    if (each := quotient(channels, groups)) is None:
        raise Unsupported(f"{channels} channels do not form {groups} groups")
    return each


def _biased(y: GraphTensor, bias: GraphTensor | None) -> GraphTensor:
    return channels_first(y if bias is None else elementwise("biased", "y + bias", y=y, bias=bias))


def _without_padding(x: GraphTensor, slides: Sequence[Slide], fill: float) -> tuple[GraphTensor, Sequence[Slide]]:
    """Leaves it to the windows to pad an image, if that has been padded with the value that they would use."""
    padding = padding_of(x)
    if padding is None or padding.value != fill or x.rank != len(slides) + 2:
        return x, slides
    amounts = [amount for width in padding.widths for amount in width]
    if amounts[:4] != [0] * 4 or not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return x, slides
    pairs = zip(slides, padding.widths[2:], strict=True)
    return padding.inner, [replace(s, before=s.before + a, after=s.after + b) for s, (a, b) in pairs]


def _as_its_planes(y: GraphTensor, x: GraphTensor, wanted: Channels) -> GraphTensor:
    """Makes a formula with channels last planar, if it is made plane by plane from a planar image, and may stay so."""
    return reordered(y, [0, y.rank - 1, *range(1, y.rank - 1)]) if wanted is not Channels.LAST and is_planar(x) else y


def convolve(
    x: GraphTensor,
    weight: GraphTensor,
    bias: GraphTensor | None,
    slides: Sequence[Slide],
    groups: int = 1,
    wanted: Channels = Channels.LAST,
) -> GraphTensor:
    """Convolves. `weight` is [output channels, input channels of a group, *window]."""
    outputs, inputs = _each(weight.shape[0], groups), weight.shape[1]
    if inputs * groups != x.shape[1]:
        raise Unsupported(f"weights of the shape {list(weight.shape)} do not fit {x.shape[1]} channels")
    x, slides = _without_padding(x, slides, 0)
    places = _places(x, slides)
    if groups == 1 and _is_a_matmul(x, slides, places):
        return _biased(_by_patches(x, weight, places, wanted), bias)

    def element(i: Indices, k: Indices) -> Expr:
        channel = k[-1] if groups == 1 else i[-1] // index(outputs) * index(inputs) + k[-1]
        pixel = tap(x, slides, [i[0], channel, *positions(slides, i[1:-1], k[:-1])], 0)
        return scalar("x * w", x=pixel, w=weight[(i[-1], k[-1], *k[:-1])])

    y = reduce_over("convolved", "sum", (x.shape[0], *places, weight.shape[0]), (*weight.shape[2:], inputs), element)
    return _biased(_as_its_planes(y, x, wanted) if inputs == 1 and groups > 1 else y, bias)


def _is_a_matmul(x: GraphTensor, slides: Sequence[Slide], places: Sequence[Size]) -> bool:
    """Whether the windows tile the image, and a matrix of them costs no copy that a convolution would save."""
    tiles = all(
        replace(s, stride=s.size if n == 1 else s.stride) == Slide(s.size, s.size) and n * s.size == extent
        for s, n, extent in zip(slides, places, x.shape[2:], strict=True)
    )
    is_a_view = count(s.size for s in slides) == 1 or count(places) == 1
    return tiles and (is_a_view or is_planar(x) or not is_whole_vectors(x.shape[1:2], x.dtype))


def _by_patches(x: GraphTensor, weight: GraphTensor, places: Sequence[Size], wanted: Channels) -> GraphTensor:
    """Convolves by a matmul, where the windows tile the image. Its terms go in the order in which the weights lie.

    Strides cannot make one axis of the pixels of all images if those are planar. Then each image has a matmul.
    """
    depth, batch, outputs = count(weight.shape[1:]), x.shape[0], weight.shape[0]
    cut = reshape(x, (*x.shape[:2], *(n for pair in zip(places, weight.shape[2:], strict=True) for n in pair)))
    within = [1, *range(3, cut.rank, 2)]
    if not Layouts().locate(reshape(weight, (outputs, depth))):
        weight, within = channels_last(weight), [*within[1:], 1]
    patches = reshape(permute(cut, [0, *range(2, cut.rank, 2), *within]), (batch, *places, depth))
    matrix, each_image = reshape(weight, (outputs, depth)), reshape(patches, (batch, count(places), depth))
    if fills_tiles(tuple(places)) and wanted is Channels.FIRST:
        return channels_last(reshape(matmul(matrix, transpose(strided(each_image))), (batch, outputs, *places)))
    if fills_tiles(tuple(places)) and is_planar(x) and Layouts().locate(each_image):
        product = matmul(each_image, broadcast(transpose(matrix), (batch, depth, outputs)))
        return reshape(product, (batch, *places, outputs))
    return matmul(patches, transpose(matrix))


def sources(slides: Sequence[Slide], at: Indices, taps: Indices) -> tuple[list[Expr], Expr]:
    """The place of the window whose tap falls on a position, and whether there is such a place."""
    offsets = [p + index(s.before) - tap * s.dilation for s, p, tap in zip(slides, at, taps, strict=True)]
    pairs = list(zip(offsets, slides, strict=True))
    hits = all_of(scalar("p == 0", p=offset % s.stride) for offset, s in pairs if s.stride > 1)
    return [offset // s.stride for offset, s in pairs], hits


def convolve_transposed(
    x: GraphTensor,
    weight: GraphTensor,
    bias: GraphTensor | None,
    slides: Sequence[Slide],
    extents: Sequence[Size],
    groups: int = 1,
) -> GraphTensor:
    """Convolves backwards.

    `weight` is [input channels, output channels of a group, *window], and `extents` is the result's space.
    """
    inputs, outputs = _each(weight.shape[0], groups), weight.shape[1]

    def element(i: Indices, k: Indices) -> Expr:
        channel = k[-1] if groups == 1 else i[-1] // index(outputs) * index(inputs) + k[-1]
        pixel = padded(x, [i[0], channel, *sources(slides, i[1:-1], k[:-1])[0]], 0)
        return scalar("x * w", x=pixel, w=weight[(channel, i[-1] % index(outputs), *k[:-1])])

    def hits(i: Indices, k: Indices) -> Expr:
        return sources(slides, i[1:-1], k[:-1])[1]

    shape = (x.shape[0], *extents, outputs * groups)
    return _biased(reduce_over("convolved", "sum", shape, (*weight.shape[2:], inputs), element, hits), bias)


def _pool(kind: Kind, x: GraphTensor, slides: Sequence[Slide], ceil: bool, fill: ScalarLike) -> GraphTensor:
    def element(i: Indices, k: Indices) -> Expr:
        return tap(x, slides, [i[0], i[-1], *positions(slides, i[1:-1], k)], fill, ceil)

    return reduce_over(
        "pooled", kind, (x.shape[0], *_places(x, slides, ceil), x.shape[1]), [s.size for s in slides], element
    )


def max_pool(
    x: GraphTensor, slides: Sequence[Slide], ceil: bool = False, wanted: Channels = Channels.LAST
) -> GraphTensor:
    lowest = -math.inf if x.dtype.is_float else int(np.iinfo(x.dtype.numpy).min)
    if not ceil:  # which counts the windows by where the padding starts
        x, slides = _without_padding(x, slides, lowest)
    return channels_first(_as_its_planes(_pool("max", x, slides, ceil, lowest), x, wanted))


def window_counts(extents: Sequence[Size], slides: Sequence[Slide], places: Indices, count_padding: bool) -> Expr:
    """How many taps of a window fall inside the tensor, or with `count_padding`, inside its padding."""
    total = index(1)
    for extent, slide, place in zip(extents, slides, places, strict=True):
        lo, hi = (-slide.before, extent + slide.after) if count_padding else (0, extent)
        start, step = slide.position(place, index(0)), slide.dilation
        first, end = ((index(bound) - start + (step - 1)) // step for bound in (lo, hi))
        total *= minimum(end, slide.size) - maximum(first, 0)
    return total


def average_pool(
    x: GraphTensor,
    slides: Sequence[Slide],
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
    wanted: Channels = Channels.LAST,
) -> GraphTensor:
    total = _as_its_planes(_pool("sum", x, slides, ceil, 0), x, wanted)
    is_even = not ceil and (count_padding or all(s.before == s.after == 0 for s in slides))
    fixed = divisor or (count(s.size for s in slides) if is_even else None)

    def element(i: Indices) -> Expr:
        return scalar("x / n", x=total[i], n=fixed or window_counts(x.shape[2:], slides, i[1:-1], count_padding))

    return channels_first(_as_its_planes(compute("average", total.shape, element, x.dtype), x, wanted))
