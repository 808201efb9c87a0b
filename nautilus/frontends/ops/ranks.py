"""Sorting and selecting along an axis, and searching what is sorted. The order is stable, and NaN is the largest."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from nautilus.frontends.graph.scalars import bits_of, scalar
from nautilus.frontends.graph.symbolic import SIZE_LIMIT, Size, index
from nautilus.frontends.graph.tensors import (
    Computed,
    GraphTensor,
    Indices,
    axes,
    axis_of,
    compute,
    next_serial,
    reduce_over,
)
from nautilus.frontends.graph.views import replaced
from nautilus.frontends.ops.arithmetic import elementwise, full, reduce
from nautilus.frontends.ops.bundles import in_one_def
from nautilus.frontends.ops.rounding import rounded
from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.expr import Expr, Op

_RADIX = 8  # of a search. The probes of one step do not wait for each other, and few steps compile quickly
_POWERS = [_RADIX**n for n in range(21)]  # those that fit an i64

#: Gives the rank of a result, from its index along the axis.
_Rank = Callable[[Expr], Expr]


def _descending_key(x: Expr) -> Expr:
    """A key that falls as `x` rises. Negating a float would leave NaN last, so its key is an integer."""
    if not x.dtype.is_float:
        return scalar("not x" if x.dtype == BOOL else "~x", x=x)
    bits = bits_of(x)
    most = (1 << 8 * bits.dtype.bytes - 1) - 1
    key = scalar("-most if isnan(x) else bits & most if bits < 0 else -bits", x=x, bits=bits, most=most)
    return Op("cast", (key,), bits.dtype)


def _ranked(kind: Kind, x: GraphTensor, axis: int, number: Size, rank: _Rank, descending: bool = False) -> GraphTensor:
    def key(i: Indices, k: Indices) -> Expr:
        element = x[replaced(i, axis, k[0])]
        return _descending_key(element) if descending else element

    found = reduce_over(kind, kind, replaced(x.shape, axis, number), (x.shape[axis],), key)
    assert isinstance(found.source, Computed)
    return replace(found, source=replace(found.source, rank=rank(axes(x.rank)[axis])))


def _at(x: GraphTensor, axis: int, places: GraphTensor) -> GraphTensor:
    found = compute("ranked", places.shape, lambda i: scalar("edge(x)", x=x[replaced(i, axis, places[i])]), x.dtype)
    return rounded(found)  # or else a test of it would round it in another def


def first(
    x: GraphTensor, axis: int, number: Size, descending: bool, needs_places: bool, skipped: Size = 0
) -> list[GraphTensor]:
    """The first elements in sorted order after some that are `skipped`, and their places along the axis.

    The caller knows that there are so many. Unless it `needs_places`, the elements are sorted without them.
    """
    axis, start = axis_of(axis, x.rank), next_serial()
    shape, extent = replaced(x.shape, axis, number), x.shape[axis]
    if 0 in shape or extent == 1:
        return [full(shape, 0, x.dtype) if 0 in shape else x, full(shape, 0, I64)]

    def rank(i: Expr) -> Expr:
        is_proved = isinstance(number + skipped, int) or (number, skipped) == (extent, 0)
        wanted = index(skipped) if number == 1 else i if skipped == 0 else i + index(skipped)
        return wanted if is_proved else scalar("min(max(r, 0), n - 1)", r=wanted, n=extent)

    places = _ranked("argsort", x, axis, number, rank, descending)
    if needs_places or descending or x.dtype == BOOL:
        return in_one_def([_at(x, axis, places), places], start)
    return [*in_one_def([_ranked("sort", x, axis, number, rank)], start), *in_one_def([places], start)]


def median(x: GraphTensor, axis: int, needs_places: bool) -> list[GraphTensor]:
    """The lower median and its place, with the axis kept. A line that has a NaN gives its first."""
    value, place = first(x, axis, 1, False, needs_places, (x.shape[axis] - 1) // 2)
    if not x.dtype.is_float:
        return [value, place]
    top = reduce("max", x, [axis], keep=True)
    return [
        elementwise("median", "top if isnan(top) else x", x.dtype, x=value, top=top),
        elementwise("place", "b if isnan(top) else a", I64, a=place, b=reduce("argmax", x, [axis], True), top=top),
    ]


def median_of_numbers(x: GraphTensor, axis: int, needs_places: bool) -> list[GraphTensor]:
    """As `median`, but of the elements that are not NaN. It is NaN if all are."""
    if not x.dtype.is_float:
        return median(x, axis, needs_places)
    lower_half = first(x, axis, (x.shape[axis] + 1) // 2, False, needs_places)
    numbers = reduce("sum", elementwise("number", "0 if isnan(x) else 1", I64, x=x), [axis], keep=True)
    middle = elementwise("middle", "max(n - 1, 0) // 2", I64, n=numbers)
    return [_at(found, axis_of(axis, x.rank), middle) for found in lower_half]


def search(ascending: GraphTensor, x: GraphTensor, after_equals: bool) -> GraphTensor:
    """For each element, where it would go in a sorted vector; or in its own line of a tensor of those.

    Each step finds one digit of that position, by counting the evenly spaced probes that the element comes after.
    """
    start, extent = next_serial(), ascending.shape[-1]
    test = f"1 if end <= n and not edge(a) {'>' if after_equals else '>='} x else 0"

    def refined(so_far: GraphTensor | None, step: int) -> GraphTensor:
        def is_passed(i: Indices, k: Indices) -> Expr:
            end = scalar("p + (k + 1) * step", p=so_far[i] if so_far else 0, k=k[0], step=step)
            probed = ascending[(*i[: ascending.rank - 1], scalar("end - 1", end=end))]
            return scalar(test, end=end, n=extent, a=probed, x=x[i])

        digit = reduce_over("digit", "sum", x.shape, (_RADIX - 1,), is_passed)
        return elementwise("position", "p + digit * step", I64, p=so_far or 0, digit=digit, step=step)

    steps = takewhile(lambda step: step <= (extent if isinstance(extent, int) else SIZE_LIMIT - 1), _POWERS)
    found = None
    for step in reversed(list(steps)):
        found = refined(found, step)
    return in_one_def([found], start)[0] if found else full(x.shape, 0, I64)
