"""Constants, shapes, and the operators that only rearrange."""

import math

import numpy as np

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import GraphTensor, Unsupported, axis_of, compute
from nautilus.frontends.graph.views import broadcast, common_shape, count, narrow, permute, replaced, reshape
from nautilus.frontends.onnx.facts import number_of
from nautilus.frontends.onnx.folding import sizes_of
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.tensors import FROM_NUMPY, array_of, type_named
from nautilus.frontends.ops import indexing
from nautilus.frontends.ops.arithmetic import arange, full
from nautilus.lang.ir.dtypes import I64

operator = Registry()


def extents(node: Node, sizes: list[Size]) -> list[Size]:
    node.require(not any(node.facts.is_less(n, 0) for n in sizes), f"the shape {sizes} has a negative extent")
    return sizes


def sliced(x: GraphTensor, axis: int, start: Size, length: Size, step: int = 1) -> GraphTensor:
    """A slice that is known to be in bounds. With dynamic sizes the language cannot know that, and needs a guard."""
    is_static = all(isinstance(n, int) for n in (start, length, x.shape[axis]))
    if is_static or (start, length, step) == (0, x.shape[axis], 1):
        return narrow(x, axis, start, length, step)
    shape = replaced(x.shape, axis, length)
    return compute(x.name, shape, lambda i: scalar("edge(x)", x=x[replaced(i, axis, i[axis] * step + index(start))]))


@operator("Constant")
def _constant(node: Node) -> GraphTensor:
    node.require(len(node.attributes) == 1, "a constant needs exactly one attribute")
    ((name, value),) = node.attributes.items()
    node.require("string" not in name, "the element type STRING is not supported")
    is_stored = name in ("value", "sparse_value")
    array = array_of(value) if is_stored else np.array(value, np.float32 if "float" in name else np.int64)
    return node.facts.constant("constant", array)


@operator("ConstantOfShape")
def _filled(node: Node) -> GraphTensor:
    value = array_of(node.option("value")) if "value" in node.attributes else np.zeros(1, np.float32)
    node.require(value.size == 1, "value must have one element")
    return full(extents(node, node.sizes("input")), number_of(value), FROM_NUMPY[value.dtype])


@operator("Range")
def _range(node: Node) -> GraphTensor:
    node.require(all(count(x.shape) == 1 for x in node.all), "start, limit and delta must be single numbers")
    dtype, (delta,) = node[0].dtype, node.numbers("delta")
    node.require(delta != 0, "delta is 0")
    if dtype.is_float:
        (start,), (limit,) = node.numbers("start"), node.numbers("limit")
        node.require(math.isfinite(steps := (limit - start) / delta), f"there is no range from {start} to {limit}")
        return arange(max(math.ceil(steps), 0), start, delta, dtype)
    (first,), (end,) = (sizes_of(x, node.facts) for x in node.all[:2])
    length = -((first - end) // delta) if delta < 0 else (end - first + delta - 1) // delta
    return arange(0 if node.facts.is_less(length, 0) else length, first, delta, dtype)


@operator("EyeLike")
def _eye(node: Node) -> GraphTensor:
    node.require(node[0].rank == 2, "the input must be a matrix")
    dtype = type_named(node.option("dtype")) if "dtype" in node.attributes else node[0].dtype
    return compute("eye", node[0].shape, lambda i: scalar("j - i == k", i=i[0], j=i[1], k=node.option("k")), dtype)


@operator("Shape")
def _shape(node: Node) -> GraphTensor:
    sizes = node[0].shape[node.option("start") : node.option("end")]
    if all(isinstance(size, int) for size in sizes):
        return node.facts.constant("shape", np.array(sizes, np.int64))
    return indexing.concatenate([full((1,), size, I64) for size in sizes], 0)


@operator("Size")
def _size(node: Node) -> GraphTensor:
    return full((), count(node[0].shape), I64)


@operator("Identity")
def _identity(node: Node) -> GraphTensor:
    return node[0]


@operator("Reshape")
def _reshape(node: Node) -> GraphTensor:
    x, facts, shape = node[0], node.facts, node.sizes("shape")
    misfit = f"the shape {list(x.shape)} cannot become {shape}"
    for axis, extent in enumerate(shape):
        if not node.option("allowzero") and facts.is_equal(extent, 0):
            node.require(axis < x.rank, misfit)
            shape[axis] = x.shape[axis]
    if shape.count(-1) == 1 and not facts.is_equal(rest := count(n for n in shape if n != -1), 0):
        shape[shape.index(-1)] = count(x.shape) // rest
    node.require(not any(facts.is_less(n, 0) for n in shape) and facts.is_equal(count(shape), count(x.shape)), misfit)
    return reshape(x, shape)


@operator("Flatten")
def _flatten(node: Node) -> GraphTensor:
    x, axis = node[0], node.option("axis")
    node.require(abs(axis) <= x.rank, f"there is no axis {axis} among {x.rank}")
    return reshape(x, (count(x.shape[:axis]), count(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(node: Node) -> GraphTensor:
    x = node[0]
    ones = [axis for axis in node.axes(x.rank) or range(x.rank) if node.facts.is_equal(x.shape[axis], 1)]
    node.require(set(node.axes(x.rank)) <= set(ones), f"those axes of the shape {list(x.shape)} are not all 1")
    for axis in ones:
        x = sliced(x, axis, 0, 1)  # for a dynamic size is 1 only in this call
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in ones])


@operator("Unsqueeze")
def _unsqueeze(node: Node) -> GraphTensor:
    rank = node[0].rank + len(node.integers("axes"))
    new, old = node.axes(rank), iter(node[0].shape)
    return reshape(node[0], [1 if axis in new else next(old) for axis in range(rank)])


@operator("Transpose")
def _transpose(node: Node) -> GraphTensor:
    return permute(node[0], node.option("perm", range(node[0].rank)[::-1]))


@operator("Expand")
def _expand(node: Node) -> GraphTensor:
    shape = tuple(extents(node, node.sizes("shape")))
    result = broadcast(node[0], common_shape(node[0].shape, shape))
    broadcast(full(shape, 0, I64), result.shape)  # which refuses a misfit
    return result


@operator("Tile")
def _tile(node: Node) -> GraphTensor:
    times = extents(node, node.sizes("repeats"))
    node.require(len(times) == node[0].rank, f"repeats must have {node[0].rank} elements, but it is {times}")
    return indexing.tile(node[0], times)


@operator("Concat")
def _concatenate(node: Node) -> GraphTensor:
    node.require(len({x.rank for x in node.all}) == 1, "the inputs differ in their number of axes")
    return indexing.concatenate(node.all, node.option("axis"))


@operator("Split")
def _split(node: Node) -> list[GraphTensor]:
    x, axis = node[0], axis_of(node.option("axis"), node[0].rank)
    extent, parts = x.shape[axis], node.option("num_outputs", node.outputs)
    node.require(parts > 0, "num_outputs must be positive")
    each = (extent + parts - 1) // parts
    lengths = extents(node, node.sizes("split") or [*[each] * (parts - 1), extent - each * (parts - 1)])
    node.require(node.facts.is_equal(sum(lengths), extent), f"the parts {lengths} do not add up to {extent}")
    return [sliced(x, axis, sum(lengths[:at]), length) for at, length in enumerate(lengths)]


@operator("Slice")
def _slice(node: Node) -> GraphTensor:
    x, facts, starts, ends = node[0], node.facts, node.sizes("starts"), node.sizes("ends")
    axes, steps = node.axes(x.rank) or range(len(starts)), node.integers("steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) <= x.rank or 0 in steps:
        raise Unsupported(f"starts {starts}, ends {ends} and steps {steps} do not fit the shape {list(x.shape)}")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = x.shape[axis]
        lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)
        start, end = (bound + extent if facts.is_less(bound, 0) else bound for bound in (start, end))
        start, end = facts.clamped(start, 0, highest), facts.clamped(end, lowest, highest)
        length = ((end - start if step > 0 else start - end) + abs(step) - 1) // abs(step)
        if facts.is_less(length, 1):
            start, length = 0, 0
        x = sliced(x, axis, start, length, 1 if length in (0, 1) else step)
    return x


@operator("DepthToSpace", "SpaceToDepth")
def _blocks(node: Node) -> GraphTensor:
    x, size = node[0], node.option("blocksize")
    node.require(x.rank == 4 and size > 0, f"the shape {list(x.shape)} has no blocks of {size}")
    order = node.choice("mode", {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}, "DCR")
    n, c, h, w = x.shape
    is_spread = node.operator == "DepthToSpace"
    c, h, w = (c // size**2, h, w) if is_spread else (c, h // size, w // size)
    fine = n, c, h, size, w, size
    node.require(node.facts.is_equal(count(fine), count(x.shape)), f"the shape {list(x.shape)} has no blocks of {size}")
    back = [order.index(axis) for axis in range(6)]
    if is_spread:
        return reshape(permute(reshape(x, [fine[axis] for axis in back]), order), (n, c, h * size, w * size))
    return reshape(permute(reshape(x, fine), back), (n, c * size**2, h, w))
