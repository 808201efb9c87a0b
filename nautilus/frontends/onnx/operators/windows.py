"""Convolutions and pooling."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import GraphTensor, Indices, compute, reduce_over
from nautilus.frontends.graph.views import count, dense_strides, flat_position
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.operators.shapes import extents
from nautilus.frontends.ops.arithmetic import elementwise, reduce, widened
from nautilus.frontends.ops.conv_pool import (
    Slide,
    average_pool,
    channels_first,
    convolve,
    convolve_transposed,
    max_pool,
    positions,
)
from nautilus.frontends.ops.indexing import padded
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Expr, all_of

operator = Registry()

_PADDINGS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")} | {"": "NOTSET"}


def _written(node: Node, x: GraphTensor, window: Sequence[Size]) -> list[Slide]:
    """The slides as the attributes give them, before any automatic padding."""
    rank, sizes = len(window), list(map(node.facts.fixed, window))
    strides, dilations = (node.option(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (node.choice("auto_pad", _PADDINGS) == "NOTSET" and node.option("pads")) or [0] * 2 * rank
    fits = 0 < rank == x.rank - 2 == len(strides) == len(dilations) == len(pads) / 2
    node.require(
        fits and min(*sizes, *strides, *dilations) > 0 and list(node.option("kernel_shape", sizes)) == sizes,
        f"the window {sizes}, strides {strides}, dilations {dilations} and pads {pads} do not fit {list(x.shape)}",
    )
    return [Slide(*fields) for fields in zip(sizes, strides, pads[:rank], pads[rank:], dilations, strict=True)]


def _shared(slide: Slide, total: Size, more_after: bool) -> Slide:
    before = total // 2 if more_after else total - total // 2
    return replace(slide, before=before, after=total - before)


def slides_of(node: Node, x: GraphTensor, window: Sequence[Size]) -> list[Slide]:
    slides, padding = _written(node, x, window), node.option("auto_pad")
    for axis, (slide, extent) in enumerate(zip(slides, x.shape[2:], strict=True)):
        if padding.startswith("SAME"):
            total = slide.reach - 1 - node.facts.fixed((extent - 1) % slide.stride)
            slides[axis] = slide = _shared(slide, max(total, 0), padding == "SAME_UPPER")
        is_short = node.facts.is_less(slide.places(extent, _is_ceiled(node)), 1)
        node.require(not is_short, f"a window that reaches over {slide.reach} does not fit the shape {list(x.shape)}")
    return slides


def _is_ceiled(node: Node) -> bool:
    return bool(node.option("ceil_mode")) and node.option("auto_pad") in ("", "NOTSET")


def _groups(node: Node) -> int:
    groups: int = node.option("group")
    node.require(groups > 0, f"group must be positive, but it is {groups}")
    return groups


def convolution(node: Node, x: GraphTensor, weight: GraphTensor, bias: GraphTensor | None) -> GraphTensor:
    slides = slides_of(node, x, weight.shape[2:])
    if (stored := node.facts.constants.get(weight)) is not None:  # laid out once as the kernel reads it
        weight = channels_first(node.facts.constant(weight.name, np.ascontiguousarray(np.moveaxis(stored, 1, -1))))
    return convolve(x, weight, bias, slides, _groups(node))


@operator("Conv")
def _convolve(node: Node) -> GraphTensor:
    return convolution(node, node[0], node[1], node.get(2))


@operator("ConvTranspose")
def _convolve_transposed(node: Node) -> GraphTensor:
    x, weight, padding = node[0], node[1], node.option("auto_pad")
    slides, space = _written(node, x, weight.shape[2:]), x.shape[2:]
    extra, wanted = node.option("output_padding") or [0] * len(space), node.option("output_shape", [])[-len(space) :]
    if not wanted and padding.startswith("SAME"):
        wanted = [extent * slide.stride for extent, slide in zip(space, slides, strict=True)]
    fits = x.shape[1] == weight.shape[0] and len(extra) == len(wanted or space) == len(space)
    node.require(fits, f"the weights {list(weight.shape)} or the attributes do not fit the shape {list(x.shape)}")
    whole = [s.stride * (n - 1) + more + s.reach for s, n, more in zip(slides, space, extra, strict=True)]
    for axis, extent in enumerate(wanted):
        total = node.facts.fixed(whole[axis] - extent)
        slides[axis] = _shared(slides[axis], total, padding == "SAME_UPPER")
        if total < 0:  # a result that is larger than the windows reach has its zeros at the end
            slides[axis] = replace(slides[axis], before=0, after=total)
    lengths = extents(node, [n - s.before - s.after for n, s in zip(whole, slides, strict=True)])
    return convolve_transposed(x, weight, node.get(2), slides, lengths, _groups(node))


@operator("MaxPool")
def _max_pool(node: Node) -> list[GraphTensor]:
    x, slides = node[0], slides_of(node, node[0], node.option("kernel_shape"))
    best, space, window = max_pool(x, slides, _is_ceiled(node)), x.shape[2:], [slide.size for slide in slides]

    def first_best(i: Indices, k: Indices) -> Expr:
        at = positions(slides, i[2:], k)
        inside = all_of(scalar("0 <= p < n", p=p, n=n) for p, n in zip(at, space, strict=True))
        flat = flat_position(at, space)
        operands = {"inside": inside, "x": padded(x, [*i[:2], *at], 0), "best": best[i], "flat": flat}
        return scalar("flat if inside and (x == best or isnan(x)) else size", size=count(space), **operands)

    def numbered(i: Indices) -> Expr:
        place: Expr = places[i]
        if node.option("storage_order"):
            digits = zip(space, dense_strides(space), dense_strides(space[::-1])[::-1], strict=True)
            place = sum((place // index(old) % index(n) * index(new) for n, old, new in digits), index(0))
        return (i[0] * index(x.shape[1]) + i[1]) * index(count(space)) + place

    if node.outputs == 1:
        return [best]
    places = reduce_over("place", "min", best.shape, window, first_best)
    return [best, compute("indices", best.shape, numbered, I64)]


@operator("AveragePool")
def _average_pool(node: Node) -> GraphTensor:
    """Averages windows. What a last one hangs over the padding is not counted, as in PyTorch and onnxruntime.

    ONNX's own reference counts it. With dilations there is no PyTorch to say which was meant.
    """
    x, is_ceiled, counts_padding = node[0], _is_ceiled(node), node.option("count_include_pad")
    slides = slides_of(node, x, node.option("kernel_shape"))
    for slide, extent in zip(slides, x.shape[2:], strict=True):
        if is_ceiled and counts_padding and slide.dilation > 1:
            message = "a dilated window that overhangs is not supported with count_include_pad: runtimes differ on it"
            node.require(node.facts.is_equal(slide.places(extent, ceil=True), slide.places(extent)), message)
    return average_pool(x, slides, is_ceiled, counts_padding)


@operator("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> GraphTensor:
    power = node.option("p")
    node.require(power > 0, f"p must be positive, but it is {power}")
    terms = elementwise("term", "abs(x) ** p", x=widened(node[0]), p=power)
    if node.operator == "LpPool":
        total = average_pool(terms, slides_of(node, terms, node.option("kernel_shape")), _is_ceiled(node), divisor=1)
    else:
        total = reduce("sum", terms, range(2, terms.rank), keep=True)
    return elementwise("root", "x ** root", node[0].dtype, x=total, root=1 / power)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> GraphTensor:
    return reduce("max" if node.operator == "GlobalMaxPool" else "mean", node[0], range(2, node[0].rank), keep=True)
