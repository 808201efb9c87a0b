"""Region inference: which part of a tensor is needed inside a loop.

A region is a list of digits for each axis, not a box: a thread that needs rows 0 to 3 and 64 to 67 keeps 8 rows.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nautilus.lang.arith.overflow import wrapped
from nautilus.lang.arith.simplify import Linear, Ranges, is_wrapped, linear
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.expr import ZERO, Const, Expr, Op, as_int
from nautilus.schedule.plan.gathers import Gather
from nautilus.schedule.rewrite.computation import clamp, extent_of

_HUGE = 2**30  # a width beyond this comes from a size that is known only at run time


@dataclass(frozen=True)
class Footprint:
    """The points base + sum(stride * d), for each digit d below its extent. Digits are listed largest first.

    The base of a cache may read tensors in global memory.
    """

    base: Expr
    digits: tuple[tuple[int, int], ...]  # (stride, extent)
    edge: Expr | None = None  # if given, a point outside 0..edge stands for the nearest one inside
    is_whole: bool = False  # it is the whole axis, for want of a bound
    gather: Gather | None = None  # if its points are the rows of a gather, and not subscripts
    run: int = 0  # for a gather: how many rows at a time are neighbours in the tensor

    @property
    def extent(self) -> int:
        return math.prod(extent for _, extent in self.digits)

    @property
    def is_dense(self) -> bool:
        return self.edge is None and all(stride == 1 for stride, _ in self.digits)

    def point(self, count: Expr) -> Expr:
        """The subscript of the count-th point."""
        point, weight = self.base, self.extent
        for position, (stride, extent) in enumerate(self.digits):
            weight //= extent
            point += (count // weight % extent if position else count // weight) * stride
        if self.base.tensors and not Ranges().cannot_overflow(self.base) and point is not self.base:
            point = wrapped(point)
        return point if self.edge is None else clamp(point, self.edge)

    def count(self, subscript: Expr) -> Expr:
        """The inverse of `point`."""
        rest = (clamp(subscript, self.edge) if self.is_whole and self.edge else subscript) - self.base
        if self.base.tensors:
            rest = _unmarked(subscript) - self.base
        count: Expr = ZERO if self.digits else rest
        for stride, extent in self.digits:
            count, rest = count * extent + rest // stride, rest % stride
        return count


@dataclass(frozen=True)
class AccessRange:
    """The values of one subscript: base + offset + sum(stride * d) for each term's d below its extent."""

    base: Expr
    offset: int
    terms: tuple[tuple[int, int], ...]

    @property
    def width(self) -> int:
        return sum(stride * (extent - 1) for stride, extent in self.terms) + 1


def _unmarked(subscript: Expr) -> Expr:
    """Strips the `wrapped` mark from a subscript that comes from data. Its distance from another stays the same."""
    return subscript.args[0] if is_wrapped(subscript) and subscript.tensors else subscript


def access_range(
    subscript: Expr, fixed: Collection[str], ranges: Ranges, tables: Collection[str] = ()
) -> AccessRange | None:
    """The values that a subscript takes while the `fixed` variables keep theirs. None if they have no known bound.

    A read of one of the `tables` counts as fixed if its own subscripts are.
    """
    form = linear(ranges.simplify(subscript))
    data = linear(_unmarked(ranges.simplify(subscript)))
    is_known = all(x.tensors <= {*tables} and x.free <= {*fixed} for x in data.terms if x.tensors)
    form = data if is_known else form
    base, terms = Linear({}, form.constant), []
    for atom, coefficient in form.terms.items():
        found = (atom, 1) if is_known and atom.tensors else _atom_range(atom, fixed, ranges)
        if found is None:
            return None
        low, width = found
        base += linear(low if coefficient > 0 else low + (width - 1)) * coefficient
        if width > 1:
            terms.append((abs(coefficient), width))
    return AccessRange(Linear(base.terms).expr, base.constant, tuple(terms))


def _atom_range(atom: Expr, fixed: Collection[str], ranges: Ranges) -> tuple[Expr, int] | None:
    """The least value of one term of a subscript, and how many values follow from there."""
    if not atom.tensors and all(name in fixed for name in atom.free):
        return atom, 1
    lo, hi = ranges.bounds(atom)
    whole = (Const(int(lo)), int(hi - lo) + 1) if hi - lo < _HUGE else None
    if atom.tensors or not isinstance(atom, Op) or not any(name in fixed for name in atom.free):
        return whole
    parts = [access_range(arg, fixed, ranges) for arg in atom.args] if atom.name in ("floordiv", "min", "max") else []
    match parts:
        case [AccessRange() as a, AccessRange() as b] if atom.name != "floordiv":
            width = max(a.width, b.width)
        case [AccessRange() as a, AccessRange() as b] if b.base is ZERO and not b.terms and b.offset > 0:
            width = (a.width + b.offset - 2) // b.offset + 1
        case _:
            return whole
    low = ranges.simplify(atom.with_args((a.base + a.offset, b.base + b.offset)))
    return whole if whole and whole[1] <= width else (low, width)


def footprint(accessed: Sequence[AccessRange | None], whole: Range, edge: Expr | None) -> Footprint | None:
    """One footprint for several subscripts. With no common base: the whole axis, or None if that is dynamic."""
    known = [found for found in accessed if found is not None]
    if len(known) < len(accessed) or len({found.base for found in known}) > 1:
        size = as_int(extent_of(whole))
        return None if size is None else Footprint(whole.lo, ((1, max(size, 1)),), edge, is_whole=True)
    start = min(found.offset for found in known)
    shapes, shifts = {tuple(sorted(found.terms)) for found in known}, {found.offset - start for found in known}
    if len(shapes) == 1:
        step = math.gcd(*shifts)
        terms = [*shapes.pop(), *([(step, max(shifts) // step + 1)] if step else [])]
    else:
        terms = [(1, max(found.offset - start + found.width for found in known))]
    return Footprint((linear(known[0].base) + Linear({}, start)).expr, _merge(terms), edge)


def _merge(terms: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Joins terms that touch or overlap, so that each point has one spelling."""
    digits: list[tuple[int, int]] = []
    for stride, extent in sorted(terms):
        while digits:
            last, count = digits[-1]
            if stride > sum(s * (n - 1) for s, n in digits) and stride != last * count:
                break
            digits.pop()
            step = math.gcd(last, stride)
            stride, extent = step, (last * (count - 1) + stride * (extent - 1)) // step + 1
        digits.append((stride, extent))
    return tuple(reversed(digits))
