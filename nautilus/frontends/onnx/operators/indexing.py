"""Gathers, scatters, padding and masks."""

from dataclasses import replace

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import GraphTensor, Indices, axis_of, compute, reduce_over
from nautilus.frontends.graph.views import count, dense_strides, replaced, reshape, take
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.operators.shapes import extents, sliced
from nautilus.frontends.ops import indexing
from nautilus.frontends.ops.arithmetic import arange, cast, elementwise
from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.dtypes import BOOL, I32, I64
from nautilus.lang.ir.expr import Expr

operator = Registry()

_BORDERS = {border.value: border for border in indexing.Border}
_COMBINING: dict[str, tuple[Kind, str] | None] = {
    **{"none": None, "add": ("sum", "x + y"), "mul": ("prod", "x * y")},
    **{"min": ("min", "min(x, y)"), "max": ("max", "max(x, y)")},
}


@operator("Gather")
def _gather(node: Node) -> GraphTensor:
    x, indices = node.all
    axis, facts = axis_of(node.option("axis"), x.rank), node.facts
    extent, known = x.shape[axis], facts.constants.get(indices)
    if known is not None and known.size:
        is_inside = facts.is_less(int(known.max()), extent) and not facts.is_less(int(known.min()), -extent)
        node.require(is_inside, f"an index is outside axis {axis} of the shape {list(x.shape)}")
    if known is None:
        node.check(indexing.in_range(indices, extent))
    if known is None or known.size != 1:
        return indexing.gather(x, axis, indices)
    position = known.item()
    part = sliced(x, axis, position + extent if position < 0 else position, 1)
    return reshape(part, replaced(x.shape, axis, *indices.shape))


def _check_along(node: Node, x: GraphTensor, indices: GraphTensor, axis: int) -> None:
    pairs = zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=False)
    fits = x.rank == indices.rank and not any(node.facts.is_less(a, b) for a, b in pairs)
    node.require(fits, f"indices of the shape {list(indices.shape)} do not fit the shape {list(x.shape)}")
    node.check(indexing.in_range(indices, x.shape[axis]))


@operator("GatherElements")
def _gather_elements(node: Node) -> GraphTensor:
    axis = axis_of(node.option("axis"), node[0].rank)
    _check_along(node, node[0], node[1], axis)
    return indexing.gather_along(node[0], axis, node[1])


def _depth(node: Node, x: GraphTensor, indices: GraphTensor, batch: int = 0) -> int:
    """The number of subscripts in each index. It checks them too."""
    depth = node.facts.fixed(indices.shape[-1]) if indices.rank > batch >= 0 else -1
    fits = 0 <= depth <= x.rank - batch and x.shape[:batch] == indices.shape[:batch]
    node.require(fits, f"indices of the shape {list(indices.shape)} do not fit the shape {list(x.shape)}")
    for axis in range(depth):
        node.check(indexing.in_range(take(indices, -1, axis), x.shape[batch + axis]))
    return depth


@operator("GatherND")
def _gather_nd(node: Node) -> GraphTensor:
    (x, indices), batch = node.all, node.option("batch_dims", 0)
    depth = _depth(node, x, indices, batch)
    node.require(depth > 0, "indices whose last axis is empty are not supported")
    shapes = ([n if at == axis else 1 for at, n in enumerate(indices.shape[:-1])] for axis in range(batch))
    batches = [reshape(arange(count(shape), 0, 1, I64), shape) for shape in shapes]
    return indexing.gather_nd(x, [*batches, *(take(indices, -1, axis) for axis in range(depth))])


def _offset(position: Expr, extent: Size, stride: Size, rest: Expr) -> Expr:
    """Adds a subscript to an offset. Once one is out of range, the offset is -1, so that nothing is written."""
    formula = "rest + (p + n if p < 0 else p) * stride if rest >= 0 and -n <= p < n else -1"
    return scalar(formula, p=position, n=extent, stride=stride, rest=rest)


def _scattered(node: Node, x: GraphTensor, targets: GraphTensor, updates: GraphTensor) -> GraphTensor:
    """Puts row k of `updates` in row `targets[k]` of the matrix `x`. Of several for one row, the last is kept."""
    combining = node.choice("reduction", _COMBINING, "none")

    def is_hit(i: Indices, k: Indices) -> Expr:
        return scalar("p == i", p=targets[k], i=i[0])

    def replacement(i: Indices) -> Expr:
        new = scalar("edge(x)", x=updates[last[i[0]], i[1]])
        return scalar("new if k >= 0 else old", new=new, k=last[i[0]], old=x[i])

    if 0 in updates.shape:
        return x
    if combining is None:
        last = reduce_over("last", "max", x.shape[:1], targets.shape, lambda i, k: k[0], is_hit)
        return compute("scattered", x.shape, replacement, x.dtype)
    kind, formula = combining
    terms = cast(updates, I32) if x.dtype == BOOL else updates
    total = reduce_over("updates", kind, x.shape, targets.shape, lambda i, k: terms[k[0], i[1]], is_hit)
    return elementwise("scattered", formula, x.dtype, x=cast(x, terms.dtype), y=total)


@operator("ScatterElements", "Scatter")
def _scatter_elements(node: Node) -> GraphTensor:
    x, indices, updates = node.all
    axis, strides = axis_of(node.option("axis"), x.rank), dense_strides(x.shape)
    _check_along(node, x, indices, axis)
    node.require(indices.shape == updates.shape, "indices and updates differ in shape")

    def target(i: Indices) -> Expr:
        others = sum((i[at] * index(strides[at]) for at in range(x.rank) if at != axis), index(0))
        return _offset(cast(indices, I64)[i], x.shape[axis], strides[axis], others)

    targets = reshape(compute("target", indices.shape, target, I64), (count(indices.shape),))
    return reshape(
        _scattered(node, reshape(x, (count(x.shape), 1)), targets, reshape(updates, (*targets.shape, 1))), x.shape
    )


@operator("ScatterND")
def _scatter_nd(node: Node) -> GraphTensor:
    x, indices, updates = node.all
    depth = _depth(node, x, indices)
    wanted = (*indices.shape[:-1], *x.shape[depth:])
    node.require(updates.shape == wanted, f"updates must have the shape {list(wanted)}, not {list(updates.shape)}")
    rows, width = count(indices.shape[:-1]), count(x.shape[depth:])
    positions = cast(reshape(indices, (rows, depth)), I64)

    def stepped(offsets: GraphTensor, axis: int, stride: Size) -> GraphTensor:
        return compute("target", (rows,), lambda i: _offset(positions[i[0], axis], x.shape[axis], stride, offsets[i]))

    targets = compute("target", (rows,), lambda _: 0, I64)
    for axis, stride in enumerate(dense_strides(x.shape[:depth])):
        targets = stepped(targets, axis, stride)
    matrix = reshape(x, (count(x.shape[:depth]), width))
    return reshape(_scattered(node, matrix, targets, reshape(updates, (rows, width))), x.shape)


@operator("TensorScatter")
def _update_cache(node: Node) -> GraphTensor:
    old, new, starts, axis = node[0], node[1], node.get(2), axis_of(node.option("axis"), node[0].rank)
    fits = axis > 0 and old.rank == new.rank and replaced(old.shape, axis) == replaced(new.shape, axis)
    node.require(fits, f"an update of the shape {list(new.shape)} does not fit {list(old.shape)} on axis {axis}")
    offset = node.choice("mode", {"linear": "i - start", "circular": "(i - start) % n"})

    def element(i: Indices) -> Expr:
        start = 0 if starts is None else reshape(starts, old.shape[:1])[i[0]]
        p = scalar(offset, i=i[axis], start=start, n=old.shape[axis])
        formula = "edge(new) if 0 <= p < n else old"
        return scalar(formula, new=new[replaced(i, axis, p)], old=old[i], p=p, n=new.shape[axis])

    if starts is not None and node.option("mode") == "linear":
        fitting = old.shape[axis] - new.shape[axis] + 1
        inside = indexing.in_range(starts, fitting, negative=False)
        node.check(replace(inside, message="an update does not fit into the cache at its write index"))
    return old if 0 in new.shape else compute("updated", old.shape, element, old.dtype)


@operator("Pad")
def _pad(node: Node) -> GraphTensor:
    x, pads, facts = node[0], node.sizes("pads"), node.facts
    axes, border = node.axes(x.rank) or range(x.rank), node.choice("mode", _BORDERS)
    node.require(len(pads) == 2 * len(axes), f"pads must have {2 * len(axes)} elements, but it is {pads}")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis] = before, after
        extents(node, [x.shape[axis] + before + after])
        first, last = (-width if facts.is_less(width, 0) else 0 for width in (before, after))
        is_cropped = (first, last) != (0, 0)
        if is_cropped and border is not indexing.Border.CONSTANT:  # the border is made from what the cropping leaves
            (length,) = extents(node, [x.shape[axis] - first - last])
            x, widths[axis] = sliced(x, axis, first, length), (before + first, after + last)
    given = node.get(2)
    if given is None or count(given.shape) == 0:
        return indexing.pad(x, widths, border, node.option("value", 0))
    literal = node.literal(given)
    return indexing.pad(x, widths, border, reshape(given, ())[()] if literal is None else literal)


@operator("Trilu")
def _triangle(node: Node) -> GraphTensor:
    x, formula = node[0], f"x if j - i {'>=' if node.option('upper') else '<='} k else zero"
    node.require(x.rank >= 2, "the input must have two axes or more")
    shift, zero = node.single("k", 0), False if x.dtype == BOOL else 0
    return compute(
        "triangle", x.shape, lambda i: scalar(formula, x=x[i], i=i[-2], j=i[-1], k=shift, zero=zero), x.dtype
    )


@operator("OneHot")
def _one_hot(node: Node) -> GraphTensor:
    indices, values, (depth,) = cast(node[0], I64), reshape(node[2], (2,)), extents(node, [node.single("depth")])
    axis = axis_of(node.option("axis"), indices.rank + 1)

    def element(i: Indices) -> Expr:
        formula = "hot if p == i or p + n == i else cold"
        return scalar(formula, p=indices[replaced(i, axis)], i=i[axis], n=depth, cold=values[0], hot=values[1])

    return compute("one_hot", (*indices.shape[:axis], depth, *indices.shape[axis:]), element, values.dtype)
