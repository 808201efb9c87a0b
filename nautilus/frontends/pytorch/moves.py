"""Views, indexing, concatenation and padding."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, dropwhile

from nautilus.frontends.graph import views
from nautilus.frontends.graph.scalars import ScalarLike, scalar
from nautilus.frontends.graph.symbolic import Shape, Size, index, least, most
from nautilus.frontends.graph.tensors import (
    Cut,
    GraphTensor,
    Indices,
    Input,
    Unsupported,
    axes,
    axis_of,
    compute,
    constant_of,
    reduce_over,
)
from nautilus.frontends.graph.views import count, cropped, flattened, narrow, replaced, reshape, root_of, with_an_axis
from nautilus.frontends.ops import indexing, patches
from nautilus.frontends.ops.arithmetic import cast, elementwise, full, widened
from nautilus.frontends.ops.one_hot import one_hot
from nautilus.frontends.pytorch.maps import apply, converted, element
from nautilus.frontends.pytorch.rules import PATCHES, UNORDERED, VIEWS, AtenCall, rule
from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import Expr, Var


def fixed(value: Size, what: str) -> int:
    if not isinstance(value, int):
        raise Unsupported(f"{what} is dynamic")
    return value


@rule("alias detach lift_fresh", among=VIEWS)
@rule("detach_copy")  # the graph of a scan's step has such copies of views
@rule("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze", among=VIEWS)
def _reshape(call: AtenCall) -> GraphTensor:
    return reshape(call.x, call.shape)


def _check_relabels(call: AtenCall) -> None:
    """Refuses an `as_strided` unless it shows the same elements in the same order, as for a memory format."""

    def steps(shape: Shape, strides: Shape) -> object:
        long = [(n, stride) for n, stride in zip(shape, strides, strict=True) if n != 1]
        dense = views.dense_strides(tuple(n for n, _ in long))
        return count(shape) if dense == tuple(stride for _, stride in long) else long

    before, is_given = call.operands[0], isinstance(root_of(call.x).source, Input)
    starts_there = call.storage_offset is None or (call.storage_offset == 0 and before.is_at_start and not is_given)
    if not starts_there or steps(before.shape, before.strides) != steps(call.size, call.stride):
        raise Unsupported("it depends on how a tensor lies in memory")


@rule("as_strided", among=VIEWS)
def _as_strided(call: AtenCall) -> GraphTensor:
    _check_relabels(call)
    return reshape(call.x, call.shape)


@rule("as_strided_scatter")
def _as_strided_scatter(call: AtenCall) -> GraphTensor:
    _check_relabels(call)
    if call.storage_offset is None and not call.operands[0].is_at_start:
        raise Unsupported("it depends on how a tensor lies in memory")
    return reshape(call.src, call.shape)


rule("permute", among=VIEWS)(lambda call: views.permute(call.x, call.dims))
rule("expand", among=VIEWS)(lambda call: views.broadcast(call.x, call.shape))


def _from_start(position: Size, extent: Size) -> Size:
    """Converts a position that counts from the end if it is negative."""
    if isinstance(position, int):
        return position + extent if position < 0 else position
    return position + extent * most(least(-position, 1), 0)


def _slice_start(call: AtenCall, length: Size) -> Size:
    """Finds where a slice starts. PyTorch guards on the sign of that, since the length depends on it."""
    start, extent = call.get("start", 0), call.x.shape[call.dim]
    if call.hint(start) >= 0:
        return 0 if length == 0 else start
    return start + extent if length == -start else most(start + extent, 0)


@rule("slice_copy.Tensor")
@rule("slice.Tensor", among=VIEWS)
def _slice(call: AtenCall) -> GraphTensor:
    length = call.shape[call.dim]
    return narrow(call.x, call.dim, _slice_start(call, length), length, fixed(call.step, "the step"))


@rule("select_copy.int")
@rule("select.int", among=VIEWS)
def _select(call: AtenCall) -> GraphTensor:
    is_from_end = call.hint(call.index) < 0  # PyTorch guards on that
    return views.take(call.x, call.dim, call.index + call.x.shape[call.dim] if is_from_end else call.index)


@rule("split_copy.Tensor")
@rule("split_with_sizes", among=VIEWS)
def _split(call: AtenCall) -> list[GraphTensor]:
    lengths = call.get("split_sizes") or [part.shape[call.dim] for part in call.results if part]
    starts = [0, *accumulate(lengths)]
    return [narrow(call.x, call.dim, start, length) for start, length in zip(starts, lengths, strict=False)]


@rule("diagonal", among=VIEWS)
def _diagonal(call: AtenCall) -> GraphTensor:
    x, last = call.x, len(call.shape) - 1
    starts = {axis_of(call.dim1, x.rank): most(-call.offset, 0), axis_of(call.dim2, x.rank): most(call.offset, 0)}
    others = iter(range(last))
    return views.pick(
        x, call.shape, [Cut(last, starts[a]) if a in starts else Cut(next(others)) for a in range(x.rank)]
    )


@rule("flip")
def _flip(call: AtenCall) -> GraphTensor:
    x: GraphTensor = call.x
    for axis in call.dims if x.rank else ():
        x = views.flip(x, axis)
    return x


@rule("roll")
def _roll(call: AtenCall) -> GraphTensor:
    x = call.x if call.dims and call.x.rank else flattened(call.x)
    shifts: dict[int, Size] = {}
    for dim, shift in zip(call.dims or [0], call.shifts, strict=True):
        axis = axis_of(dim, x.rank)
        shifts[axis] = shifts.get(axis, 0) + shift
    return call.x if 0 in x.shape else reshape(indexing.roll(x, shifts), call.shape)


@rule("repeat")
def _repeat(call: AtenCall) -> GraphTensor:
    return indexing.tile(reshape(call.x, (1,) * (len(call.repeats) - call.x.rank) + call.x.shape), call.repeats)


@rule("cat")
def _concatenate(call: AtenCall) -> GraphTensor:
    parts = [converted(part, call.dtype) for part in call.tensors if part.rank == len(call.shape)]
    return indexing.concatenate(parts, call.dim)


@rule("stack")
def _stack(call: AtenCall) -> GraphTensor:
    """Joins along a new axis. PyTorch's decomposition would merge that with the next, which fixes their layout."""
    axis = axis_of(call.dim, len(call.shape))
    return indexing.concatenate([views.unsqueeze(converted(part, call.dtype), axis) for part in call.tensors], axis)


def _pad(border: indexing.Border, call: AtenCall) -> GraphTensor:
    amounts = call.get("pad") or call.get("padding", [])
    widths = [(0, 0)] * (call.x.rank - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    return indexing.pad(call.x, widths, border, element(call.get("value", 0), call.dtype))


rule("constant_pad_nd")(partial(_pad, indexing.Border.CONSTANT))
rule("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_pad, indexing.Border.REFLECT))
rule("replication_pad1d replication_pad2d replication_pad3d")(partial(_pad, indexing.Border.EDGE))


def _with_slice(call: AtenCall, part: GraphTensor, start: Size, step: int = 1) -> GraphTensor:
    if call.in_place and 0 not in part.shape:
        return patches.slice_in_place(call.x, part, call.dim, start, step)
    return indexing.overlay(call.x, part, call.dim, start, step)


def _patched(call: AtenCall, patch: patches.Patch) -> GraphTensor:
    """Gives the new tensor. It takes the place of the old, unless determinism forbids values to race for an element."""
    if 0 in patch.values.shape:
        return patch.old
    own = {at for at in patch.subscripts if isinstance(at, Var)}
    may_collide = any(n != 1 and i not in own for i, n in zip(axes(patch.values.rank), patch.values.shape, strict=True))
    return patches.in_place(patch) if call.in_place and (call.may_race or not may_collide) else patches.whole(patch)


@rule("slice_scatter")
def _slice_scatter(call: AtenCall) -> GraphTensor:
    part = converted(call.src, call.dtype)
    start = call.get("start", 0)
    if isinstance(start, int):
        start = _slice_start(call, part.shape[call.dim])
    else:
        extent = call.x.shape[call.dim]
        start = _from_start(most(least(start, extent), -extent), extent)
    return _with_slice(call, part, start, fixed(call.step, "the step"))


@rule("select_scatter")
def _select_scatter(call: AtenCall) -> GraphTensor:
    part = views.unsqueeze(converted(call.src, call.dtype), call.dim)
    return _with_slice(call, part, _from_start(call.index, call.x.shape[call.dim]))


def _checked(call: AtenCall, indices: GraphTensor, extent: Size, negative: bool = False) -> GraphTensor:
    """Adds a check that stops the program if an index is out of range, and gives the indices back."""
    if 0 not in call.shape:
        call.checks.append(indexing.in_range(indices, extent, negative))
    return indices


@rule("embedding")
def _embedding(call: AtenCall) -> GraphTensor:
    return indexing.gather(call.weight, 0, _checked(call, call.indices, call.weight.shape[0]), negative=False)


@rule("index_select")
def _index_select(call: AtenCall) -> GraphTensor:
    x = with_an_axis(call.x)
    indices = _checked(call, call.index, x.shape[call.dim])
    return reshape(indexing.gather(x, call.dim, indices, negative=False), call.shape)


@rule("gather")
def _gather(call: AtenCall) -> GraphTensor:
    x, indices = with_an_axis(call.x), with_an_axis(call.index)
    if x.rank != indices.rank:
        raise Unsupported("the indices are empty")
    _checked(call, indices, x.shape[call.dim])
    return reshape(indexing.gather_along(x, call.dim, indices, negative=False), call.shape)


def _check_positions(indices: list[GraphTensor | None]) -> None:
    if any(t is not None and (t.dtype.kind != "int" or t.dtype.bytes < 4) for t in indices):
        raise Unsupported("it indexes by a mask")


@rule("_unsafe_index.Tensor")
def _unsafe_index(call: AtenCall) -> GraphTensor:
    _check_positions(call.indices)
    return indexing.gather_nd(call.x, call.indices)


def _check_each_axis(call: AtenCall) -> None:
    for indices, extent in zip(call.indices, call.x.shape, strict=False):
        if indices is not None and indices.dtype.kind != "bool":
            _checked(call, indices, extent, negative=True)


@rule("index.Tensor")
def _index(call: AtenCall) -> GraphTensor:
    found: GraphTensor = _unsafe_index(call)
    _check_each_axis(call)
    return found


@rule("embedding_dense_backward", among=UNORDERED)
def _embedding_backward(call: AtenCall) -> GraphTensor:
    if call.scale_grad_by_freq:
        raise Unsupported("it scales by frequency")
    number = count(call.indices.shape)
    rows, indices = reshape(call.grad_output, (number, call.shape[1])), reshape(call.indices, (number,))
    total = indexing.scatter_sum(rows, 0, indices, call.shape[0])
    if call.padding_idx == -1:
        return total
    return compute("rows", total.shape, lambda i: scalar("0 if i == n else x", x=total[i], i=i[0], n=call.padding_idx))


@rule("_unsafe_index_put", among=PATCHES)
@rule("_unsafe_index_put", among=UNORDERED)
def _unsafe_index_put(call: AtenCall) -> GraphTensor:
    given = [(axis, t) for axis, t in enumerate(call.indices) if t is not None]
    (axis, indices), *others = given
    x, values = call.x, converted(call.values, call.dtype)
    if not others and indices.dtype.kind == "bool" and values.rank == 0 and not call.accumulate:
        mask = reshape(indices, indices.shape + (1,) * (x.rank - axis - indices.rank))
        return elementwise("filled", "a if c else b", c=mask, a=values, b=x)
    _check_positions(call.indices)
    if not call.accumulate:
        values = reshape(values, dropwhile(lambda extent: extent == 1, values.shape))  # it may have too many
        return _patched(call, patches.at_indices(x, call.indices, values, negative=True))
    end = axis + len(given)
    if given[-1][0] != end - 1:
        raise Unsupported("only sums along neighbouring axes are scattered")
    shape = views.common_shape(*(t.shape for _, t in given))
    before, after, number = x.shape[:axis], x.shape[end:], count(shape)
    values = reshape(views.broadcast(values, (*before, *shape, *after)), (*before, number, *after))
    vectors = [reshape(views.broadcast(t, shape), (number,)) for _, t in given]
    return _added_to(x, reshape(indexing.scatter_sum_nd(values, axis, vectors, x.shape[axis:end]), x.shape))


def _is_zeros(x: GraphTensor) -> bool:
    return (number := constant_of(x)) is not None and not evaluate(number, {})


def _added_to(start: GraphTensor, total: GraphTensor) -> GraphTensor:
    """Adds the totals of a scatter to what was there. Zeros change nothing, for each total starts from +0 itself."""
    if _is_zeros(start):
        return cast(total, start.dtype)
    return elementwise("added", "x + y", start.dtype, x=start, y=total)


@rule("index_put", among=PATCHES)
@rule("index_put", among=UNORDERED)
def _index_put(call: AtenCall) -> GraphTensor:
    found: GraphTensor = _unsafe_index_put(call)
    _check_each_axis(call)
    return found


@rule("index_copy", among=PATCHES)
def _index_copy(call: AtenCall) -> GraphTensor:
    """Writes slices at indices. PyTorch's decomposition would let a negative index pass."""
    x = with_an_axis(call.x)
    axis = axis_of(call.dim, x.rank)
    indices = _checked(call, with_an_axis(call.index), x.shape[axis])
    patch = patches.at_indices(x, [*[None] * axis, indices], with_an_axis(call.source), negative=False)
    return reshape(_patched(call, patch), call.shape)


@rule("index_add", among=UNORDERED)
def _index_add(call: AtenCall) -> GraphTensor:
    """Adds slices at indices. PyTorch's decomposition would let a negative index pass."""
    x, terms = with_an_axis(call.x), with_an_axis(call.source)
    terms = terms if call.alpha == 1 else apply("scaled", "alpha * x", x.dtype, x=terms, alpha=call.alpha)
    indices = _checked(call, with_an_axis(call.index), x.shape[call.dim])
    total = indexing.scatter_sum(terms, call.dim, indices, x.shape[call.dim])
    return reshape(_added_to(x, total), call.shape)


def _check_scatter(call: AtenCall) -> int:
    axis = axis_of(call.dim, call.x.rank)
    if replaced(call.index.shape, axis) != replaced(call.x.shape, axis):
        raise Unsupported("the indices do not span the other axes")
    _checked(call, call.index, call.x.shape[axis])
    return axis


@rule("scatter.value scatter.src", among=PATCHES)
def _scatter(call: AtenCall) -> GraphTensor:
    """Translates a scatter. With one index for each line it is a choice, as in the gradient of a loss or a maximum."""
    axis, x, source = _check_scatter(call), call.x, call.get("src", call.get("value"))
    if call.index.shape[axis] != 1 or call.in_place:
        shape = call.index.shape
        values = source if isinstance(source, GraphTensor) else full(shape, element(source, x.dtype), x.dtype)
        return _patched(call, patches.along_axis(x, axis, call.index, cropped(values, shape)))
    if isinstance(source, GraphTensor) and source.shape == call.index.shape and x.dtype.is_float and _is_zeros(x):
        return one_hot(source, axis, call.index, x.shape[axis])

    def chosen(i: Indices) -> Expr:
        first = replaced(i, axis, index(0))
        value = source[first] if isinstance(source, GraphTensor) else element(source, x.dtype)
        return scalar("a if p == i else b", a=value, b=x[i], p=call.index[first], i=i[axis])

    return compute("scattered", x.shape, chosen, x.dtype)


def _scattered(call: AtenCall, kind: Kind, axis: int, term: Callable[[Indices], ScalarLike]) -> GraphTensor:
    """For each element, the reduction of the terms whose indices name it. A term is given its index's subscripts."""
    return reduce_over(
        "scattered",
        kind,
        call.x.shape,
        (call.index.shape[axis],),
        lambda i, k: term(replaced(i, axis, k[0])),
        lambda i, k: scalar("p == i", p=call.index[replaced(i, axis, k[0])], i=i[axis]),
    )


@rule("scatter_add", among=UNORDERED)
def _scatter_add(call: AtenCall) -> GraphTensor:
    axis = _check_scatter(call)
    if call.index.shape[axis] == 1 and call.src.shape == call.index.shape and call.dtype.is_float:
        return _added_to(call.x, one_hot(call.src, axis, call.index, call.x.shape[axis]))
    return _added_to(call.x, _scattered(call, "sum", axis, call.src.__getitem__))


#: For each of PyTorch's reductions, that of the terms, and how it takes in the element `x` that was there.
_SCATTER_REDUCTIONS: dict[str, tuple[Kind, str]] = {
    "sum": ("sum", "x + total"),
    "mean": ("sum", "x + total"),
    "prod": ("prod", "x * total"),
    "amax": ("max", "max(x, total)"),
    "amin": ("min", "min(x, total)"),
}


@rule("scatter_reduce.two", among=UNORDERED)
def _scatter_reduce(call: AtenCall) -> GraphTensor:
    x, axis, is_mean = call.x, _check_scatter(call), call.reduce == "mean"
    if call.reduce not in _SCATTER_REDUCTIONS or x.dtype.kind == "bool":
        raise Unsupported(f"it scatters {x.dtype} by {call.reduce}")
    kind, with_own = _SCATTER_REDUCTIONS[call.reduce]
    source = widened(call.src) if x.dtype.is_float else call.src
    total = _scattered(call, kind, axis, source.__getitem__)
    if call.include_self:
        total = elementwise("reduced", with_own, source.dtype if is_mean else x.dtype, x=x, total=total)
        if not is_mean:
            return total
    number = _scattered(call, "sum", axis, lambda _: 1)
    divisor = "(n + 1)" if call.include_self else "n"
    value = f"total {'/' if x.dtype.is_float else '//'} {divisor}" if is_mean else "total"
    formula = value if call.include_self else f"{value} if n > 0 else x"
    return elementwise("reduced", formula, x.dtype, x=x, total=total, n=number)
