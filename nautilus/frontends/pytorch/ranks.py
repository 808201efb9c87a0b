"""Sorting, selecting, searching and counting."""

import math
from collections.abc import Callable
from functools import partial

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.tensors import GraphTensor, Unsupported, reduce_over
from nautilus.frontends.graph.views import flattened, reshape, with_an_axis
from nautilus.frontends.ops import ranks
from nautilus.frontends.ops.arithmetic import elementwise
from nautilus.frontends.ops.indexing import gather_along, in_range
from nautilus.frontends.pytorch.rules import AtenCall, rule
from nautilus.lang.ir.dtypes import I64


def _ranked(call: AtenCall) -> GraphTensor:
    """The tensor whose elements are to be ranked, with at least one axis."""
    x: GraphTensor = call.x
    if x.dtype.is_float and x.dtype.bytes == 1:
        raise Unsupported("it ranks fp8")
    return with_an_axis(x)


def _shaped(call: AtenCall, found: list[GraphTensor]) -> list[GraphTensor]:
    return [reshape(x, call.shape) for x in found]


@rule("sort sort.stable")
def _sort(call: AtenCall) -> list[GraphTensor]:
    x = _ranked(call)
    return _shaped(call, ranks.first(x, call.dim, x.shape[call.dim], call.descending, 1 in call.used))


@rule("topk")
def _top(call: AtenCall) -> list[GraphTensor]:
    number = call.k if call.x.rank else 1
    return _shaped(call, ranks.first(_ranked(call), call.dim, number, call.largest, 1 in call.used))


@rule("kthvalue")
def _kth(call: AtenCall) -> list[GraphTensor]:
    x = _ranked(call)
    if not 1 <= call.hint(call.k) <= call.hint(x.shape[call.dim]):
        raise Unsupported("there is no element of that rank")
    return _shaped(call, ranks.first(x, call.dim, 1, False, 1 in call.used, skipped=call.k - 1))


def _median(find: Callable[[GraphTensor, int, bool], list[GraphTensor]], call: AtenCall) -> list[GraphTensor]:
    x, axis = _ranked(call), call.get("dim")
    if 0 in x.shape:
        raise Unsupported("it has no elements")
    x = flattened(x) if axis is None else x
    return _shaped(call, find(x, axis or 0, 1 in call.used))


rule("median median.dim")(partial(_median, ranks.median))
rule("nanmedian nanmedian.dim")(partial(_median, ranks.median_of_numbers))


def _search(call: AtenCall, ascending: GraphTensor, x: GraphTensor) -> GraphTensor:
    if ascending.dtype != x.dtype and not (ascending.dtype.is_integer and x.dtype.is_integer):
        raise Unsupported("its operands have different types")
    if (order := call.get("sorter")) is not None:
        call.checks.append(in_range(order, ascending.shape[-1], negative=False))
        ascending = gather_along(ascending, -1, order, negative=False)
    return ranks.search(ascending, x, call.right or call.get("side") == "right")


rule("searchsorted.Tensor")(lambda call: _search(call, call.sorted_sequence, call.self))
rule("bucketize.Tensor")(lambda call: _search(call, call.boundaries, call.self))


@rule("histc")
def _histogram(call: AtenCall) -> GraphTensor:
    """Counts in equal bins, of which the last includes its end."""
    bounds = {"low": call.min, "high": call.max}
    if not all(isinstance(x, int | float) and math.isfinite(x) for x in bounds.values()) or call.min >= call.max:
        raise Unsupported("its range comes from the data")
    x = flattened(call.x)
    if x.dtype.is_float:
        found = "i64((x - low) * n / (high - low))"
    else:
        found, bounds = "(i64(x) - low) * n // (high - low)", {name: int(value) for name, value in bounds.items()}
    bins = elementwise("bin", f"min({found}, n - 1) if low <= x <= high else -1", I64, x=x, n=call.bins, **bounds)
    return reduce_over(
        "count", "sum", call.shape, x.shape, lambda *_: 1, lambda i, k: scalar("p == i", p=bins[k], i=i[0])
    )
