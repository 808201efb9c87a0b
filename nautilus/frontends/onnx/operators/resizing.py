"""Resizing, an axis at a time. Which elements a result reads, and their weights, are tables made while translating."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.tensors import GraphTensor, Indices, Unsupported, compute
from nautilus.frontends.graph.views import replaced, reshape
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.tensors import Array
from nautilus.frontends.ops.arithmetic import cast, elementwise, reduce, widened
from nautilus.lang.ir.expr import Expr

operator = Registry()

_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}
_TIE = 1e-6  # onnxruntime takes a position this near to a half for one


@dataclass(frozen=True)
class _Stretch:
    axis: int
    old: int
    new: int
    scale: float
    start: float  # of the region of interest, as shares of the axis
    end: float


@operator("Resize", "Upsample")
def _resize(node: Node) -> GraphTensor:
    x, radius = node[0], node.choice("mode", _RADII)
    node.require(x.dtype.is_float or not radius, f"interpolation of {x.dtype} is not supported")
    outside, stretches = [], _stretches(node)
    if not _is_cropped(node) and all(stretch.new == stretch.old for stretch in stretches):
        return x  # as in onnxruntime and PyTorch, even if a scale is not quite 1
    for stretch in stretches:
        sources = _sources(node, stretch)
        if not np.array_equal(sources, np.arange(stretch.old)):
            node.require(stretch.old > 0, f"axis {stretch.axis} is empty")
            x = _interpolated(node, x, stretch, sources, radius) if radius else _nearest(node, x, stretch, sources)
        if _is_cropped(node) and (beyond := (sources < 0) | (sources > stretch.old - 1)).any():
            outside.append(node.facts.constant("outside", beyond.reshape(-1, *[1] * (x.rank - stretch.axis - 1))))
    for mask in outside:
        x = elementwise("filled", "fill if c else x", x.dtype, x=x, c=mask, fill=node.option("extrapolation_value"))
    return cast(x, node[0].dtype)


def _is_cropped(node: Node) -> bool:
    return bool(node.option("coordinate_transformation_mode") == "tf_crop_and_resize")


def _stretches(node: Node) -> list[_Stretch]:
    x, scales, sizes = node[0], node.numbers("scales"), node.sizes("sizes")
    axes = node.axes(x.rank) or list(range(x.rank))
    region = (_is_cropped(node) and node.numbers("roi")) or [0] * len(axes) + [1] * len(axes)
    given = [node.facts.fixed(n) if n != x.shape[axis] else 1 for axis, n in zip(axes, sizes, strict=False)] or scales
    if len(sizes or scales) != len(axes) or len(region) != 2 * len(axes) or not all(0 < n < math.inf for n in given):
        raise Unsupported(f"scales {scales}, sizes {sizes} and roi {region} do not fit the shape {list(x.shape)}")
    policy = node.choice(
        "keep_aspect_ratio_policy", {"stretch": None, "not_larger": min, "not_smaller": max}, "stretch"
    )
    found = []
    for at, axis in enumerate(axes):
        start, end = region[at], region[at + len(axes)]
        is_same = (sizes[at] == x.shape[axis] and not policy) if sizes else scales[at] == 1
        if is_same and (start, end) == (0, 1):  # so a dynamic batch stays dynamic
            continue
        old = node.facts.fixed(x.shape[axis])
        if not sizes:
            scale, new = scales[at], int(np.float32(old * scales[at]))
        elif policy:
            scale = policy(
                node.facts.fixed(n) / max(node.facts.fixed(x.shape[a]), 1) for a, n in zip(axes, sizes, strict=True)
            )
            new = int(scale * old + 0.5)
        else:
            new = node.facts.fixed(sizes[at])
            scale = new / max(old, 1)
        found.append(_Stretch(axis, old, new, scale, start, end))
    return found


def _sources(node: Node, stretch: _Stretch) -> Array:
    """Where each element of the result lies in the input.

    It is worked out in f32, step by step as in onnxruntime, for the last bit may decide which element is nearest.
    """
    old, new, scale, start, end = map(np.float32, (stretch.old, stretch.new, stretch.scale, stretch.start, stretch.end))
    i, gaps = np.arange(stretch.new, dtype=np.float32), np.float32(max(stretch.new - 1, 1))
    centred = (i + 0.5) / scale - 0.5
    margin = old / 2 * (1 - new / (scale * np.maximum(old, 1)))
    cropped = start * (old - 1) + i * (end - start) * (old - 1) / gaps if new > 1 else i + (start + end) / 2 * (old - 1)
    places: dict[str, Any] = {
        "half_pixel": centred,
        "half_pixel_symmetric": (margin + (i.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32),
        "pytorch_half_pixel": centred if new > 1 else np.zeros_like(centred),
        "tf_half_pixel_for_nn": (i + 0.5) / scale,
        "asymmetric": i / scale,
        "align_corners": i * (old - 1) / gaps,
        "tf_crop_and_resize": cropped,
    }
    return np.asarray(node.choice("coordinate_transformation_mode", places, "asymmetric"), np.float64)


def _nearest(node: Node, x: GraphTensor, stretch: _Stretch, sources: Array) -> GraphTensor:
    rounded = {
        "round_prefer_floor": np.ceil(sources - 0.5 - _TIE),
        "round_prefer_ceil": np.floor(sources + 0.5 + _TIE),
        "floor": np.floor(sources),
        "ceil": np.ceil(sources),
    }
    chosen = node.choice("nearest_mode", rounded, "floor" if stretch.scale >= 1 else "ceil")
    chosen, axis = chosen.clip(0, stretch.old - 1).astype(np.int64), stretch.axis
    shape, times = replaced(x.shape, axis, stretch.new), stretch.new // stretch.old
    if np.array_equal(chosen, np.arange(stretch.old).repeat(times)):
        return compute("resized", shape, lambda i: x[replaced(i, axis, i[axis] // max(times, 1))])
    table = node.facts.constant("source", chosen)
    return compute("resized", shape, lambda i: scalar("edge(x)", x=x[replaced(i, axis, table[i[axis]])]))


def _interpolated(node: Node, x: GraphTensor, stretch: _Stretch, sources: Array, radius: int) -> GraphTensor:
    narrowing = min(stretch.scale, 1) if node.option("antialias") else 1
    reach, axis = math.ceil(radius / narrowing), stretch.axis
    taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    d, a = abs(taps - sources[:, None]) * narrowing, node.option("cubic_coeff_a", 0)
    cubic = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    weights = np.where(d < radius, cubic if radius == 2 else 1 - d, 0)
    if node.option("exclude_outside"):
        weights *= (taps >= 0) & (taps < stretch.old)
    totals = weights.sum(1, keepdims=True)
    wide = widened(x)
    shares = node.facts.constant("weight", (weights / np.where(totals == 0, 1, totals)).astype(wide.dtype.numpy))
    table = node.facts.constant("source", taps.clip(0, stretch.old - 1).astype(np.int32))

    def term(i: Indices) -> Expr:
        tap = i[axis], i[-1]
        return scalar("edge(x) * share", x=wide[replaced(i[:-1], axis, table[tap])], share=shares[tap])

    shape = replaced(x.shape, axis, stretch.new)
    return reshape(reduce("sum", compute("resized", (*shape, 2 * reach), term), [-1]), shape)
