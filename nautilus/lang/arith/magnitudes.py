"""Upper bounds on the size of i64 expressions, as polynomials in the dynamic sizes.

A bound counts every term of a sum in full, with no cancelling. So where it is small, the terms may be regrouped, or
moved across a comparison, and nothing overflows.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nautilus.lang.ir.dtypes import BOOL, DType
from nautilus.lang.ir.expr import Op, as_int
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE

Monomial = tuple[str, ...]  # a product of dynamic sizes, sorted

# A polynomial that outgrows these counts as unbounded, which keeps a chain of products from taking exponential work.
MOST_TERMS, _HIGHEST_DEGREE = 64, 16


def largest(monomial: Monomial, coefficient: int) -> int:
    """The most that a term can be, for any dynamic sizes."""
    return coefficient * int(MAX_DYNAMIC_SIZE ** len(monomial))


@dataclass(frozen=True)
class Bound:
    """A polynomial with positive coefficients."""

    terms: Mapping[Monomial, int]

    @staticmethod
    def of(number: int) -> "Bound":
        return Bound({(): number} if number > 0 else {})

    @cached_property
    def worst(self) -> int:
        return sum(largest(*term) for term in self.terms.items())

    def __add__(self, other: "Bound") -> "Bound":
        return _tractable(Counter(self.terms) + Counter(other.terms))

    def __or__(self, other: "Bound") -> "Bound":
        """A bound on the greater of the two."""
        return _tractable(Counter(self.terms) | Counter(other.terms))

    def __mul__(self, other: "Bound") -> "Bound":
        terms: Counter[Monomial] = Counter()
        for a, x in self.terms.items():
            for b, y in other.terms.items():
                terms[tuple(sorted(a + b))] += x * y
        return _tractable(terms)

    def divided(self, divisor: int) -> "Bound":
        return Bound({monomial: -(-c // divisor) for monomial, c in self.terms.items()})


_NOTHING, _UNBOUNDED = Bound.of(0), Bound.of(2**63)


def _tractable(terms: Mapping[Monomial, int]) -> Bound:
    is_huge = any(len(monomial) > _HIGHEST_DEGREE or c > 2**63 for monomial, c in terms.items())
    return _UNBOUNDED if is_huge or len(terms) > MOST_TERMS else Bound(terms)


class Magnitude(NamedTuple):
    """The value lies from -below to above."""

    below: Bound
    above: Bound

    @property
    def size(self) -> Bound:
        return self.below + self.above

    @staticmethod
    def between(lo: int, hi: int) -> "Magnitude":
        return Magnitude(Bound.of(-lo), Bound.of(hi))

    @staticmethod
    def of_type(dtype: DType) -> "Magnitude":
        if dtype == BOOL:
            return Magnitude.between(0, 1)
        if dtype.is_float or dtype.bytes == 8:
            return ANY_I64
        limits = np.iinfo(dtype.numpy)
        return Magnitude.between(int(limits.min), int(limits.max))

    @staticmethod
    def of_size(name: str) -> "Magnitude":
        return Magnitude(_NOTHING, Bound({(name,): 1}))


ANY_I64 = Magnitude(_UNBOUNDED, _UNBOUNDED)


def _lesser(a: Bound, b: Bound) -> Bound:
    return a if a.worst <= b.worst else b


def _times(a: Magnitude, b: Magnitude) -> Magnitude:
    return Magnitude(a.below * b.above + a.above * b.below, a.above * b.above + a.below * b.below)


def _either_sign(size: Bound) -> Magnitude:
    return Magnitude(size, size)


def magnitude_of(op: Op, operands: Sequence[Magnitude]) -> Magnitude:
    """The magnitude of an operation on i64 operands, if it did not overflow."""
    a, b, last = operands[0], operands[-1], as_int(op.args[-1])
    match op.name:
        case "add":
            return Magnitude(a.below + b.below, a.above + b.above)
        case "sub":
            return Magnitude(a.below + b.above, a.above + b.below)
        case "neg":
            return Magnitude(a.above, a.below)
        case "mul":
            return _times(a, b)
        case "abs":
            return Magnitude(_NOTHING, a.below | a.above)
        case "min":
            return Magnitude(a.below | b.below, _lesser(a.above, b.above))
        case "max":
            return Magnitude(_lesser(a.below, b.below), a.above | b.above)
        case "select":
            return Magnitude(a.below | b.below, a.above | b.above)
        case "floordiv" if last is not None and last > 0:
            return Magnitude(a.below.divided(last), a.above.divided(last))
        case "floordiv":
            return _either_sign(a.size) if b.below.terms else a
        case "mod":
            return b
        case "shl" if last is not None and 0 <= last < 64:
            return _times(a, Magnitude.between(0, 1 << last))
        case "shr" if last is not None and 0 <= last < 64:
            return Magnitude(a.below.divided(1 << last), a.above.divided(1 << last))
        case "shr" | "cast" | "promote":
            return a
        case "invert":
            return Magnitude(a.above + Bound.of(1), a.below)
        case "bitand" if masks := [x.above for x in operands if not x.below.terms]:
            return Magnitude(_NOTHING, _lesser(masks[0], masks[-1]))
        case "bitor" | "bitxor" if not a.below.terms and not b.below.terms:
            return Magnitude(_NOTHING, a.above + b.above)
        case "bitand" | "bitor" | "bitxor":
            return _either_sign((a.size | b.size) * Bound.of(2))
    return ANY_I64
