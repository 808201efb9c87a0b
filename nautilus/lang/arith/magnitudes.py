"""Upper bounds on the size of i64 expressions, as polynomials in the dynamic sizes.

A bound counts every term of a sum in full, with no cancelling. So where it is small, the terms may be regrouped, or
moved across a comparison, and nothing overflows.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Op, as_int
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE

Monomial = tuple[str, ...]  # a product of dynamic sizes, sorted

# A polynomial that outgrows these counts as unbounded, which keeps a chain of products from taking exponential work.
MOST_TERMS, _HIGHEST_DEGREE = 64, 16


def largest(monomial: Monomial, coefficient: int) -> int:
    """Returns the most that a term can be, for any dynamic sizes."""
    return coefficient * int(MAX_DYNAMIC_SIZE ** len(monomial))


@dataclass(frozen=True)
class Bound:
    """An upper bound, as a polynomial in the dynamic sizes with positive coefficients."""

    terms: Mapping[Monomial, int]

    @staticmethod
    def of(number: int) -> "Bound":
        return Bound({(): number} if number > 0 else {})

    @cached_property
    def worst(self) -> int:
        """Its value where every dynamic size is as large as can be."""
        return sum(largest(*term) for term in self.terms.items())

    def __add__(self, other: "Bound") -> "Bound":
        return _tractable(Counter(self.terms) + Counter(other.terms))

    def __or__(self, other: "Bound") -> "Bound":
        """Returns a bound on the greater of the two."""
        return _tractable(Counter(self.terms) | Counter(other.terms))

    def __mul__(self, other: "Bound") -> "Bound":
        terms: Counter[Monomial] = Counter()
        for a, x in self.terms.items():
            for b, y in other.terms.items():
                terms[tuple(sorted(a + b))] += x * y
        return _tractable(terms)

    def divided(self, divisor: int) -> "Bound":
        """Divides each coefficient, rounding up."""
        return Bound({monomial: -(-c // divisor) for monomial, c in self.terms.items()})


_NOTHING, _UNBOUNDED = Bound.of(0), Bound.of(2**63)


def _tractable(terms: Mapping[Monomial, int]) -> Bound:
    """Returns the bound with these terms, or no bound at all if they are too many or too large."""
    is_huge = any(len(monomial) > _HIGHEST_DEGREE or c > 2**63 for monomial, c in terms.items())
    return _UNBOUNDED if is_huge or len(terms) > MOST_TERMS else Bound(terms)


class Magnitude(NamedTuple):
    """Bounds on both sides of a value: it lies from -below to above."""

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
        return ANY_I64 if dtype.is_float or dtype.bytes == 8 else Magnitude.between(*dtype.limits)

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
    """Returns the magnitude of an operation on i64 operands, provided that it does not overflow."""
    a, b = operands[0], operands[-1]
    if rule := _RULES.get(op.name):
        return rule(a, b)
    return _scaled(op.name, a, b, as_int(op.args[-1]))


def _scaled(name: str, a: Magnitude, b: Magnitude, constant: int | None) -> Magnitude:
    """Bounds a quotient or a shift, of which more is known if its second operand is a constant."""
    match name:
        case "floordiv" if constant is not None and constant > 0:
            return Magnitude(a.below.divided(constant), a.above.divided(constant))
        case "floordiv":
            return _either_sign(a.size) if b.below.terms else a
        case "shl" if constant is not None and 0 <= constant < 64:
            return _times(a, Magnitude.between(0, 1 << constant))
        case "shr" if constant is not None and 0 <= constant < 64:
            return Magnitude(a.below.divided(1 << constant), a.above.divided(1 << constant))
        case "shr":
            return a
    return ANY_I64


def _bitwise(a: Magnitude, b: Magnitude) -> Magnitude:
    if not a.below.terms and not b.below.terms:
        return Magnitude(_NOTHING, a.above + b.above)
    return _either_sign((a.size | b.size) * Bound.of(2))


def _masked(a: Magnitude, b: Magnitude) -> Magnitude:
    """Bounds `a & b`, which is no more than an operand that is never negative."""
    masks = [x.above for x in (a, b) if not x.below.terms]
    return Magnitude(_NOTHING, _lesser(masks[0], masks[-1])) if masks else _bitwise(a, b)


# Each takes the first and the last i64 operand.
_RULES: dict[str, Callable[[Magnitude, Magnitude], Magnitude]] = {
    "add": lambda a, b: Magnitude(a.below + b.below, a.above + b.above),
    "sub": lambda a, b: Magnitude(a.below + b.above, a.above + b.below),
    "neg": lambda a, _: Magnitude(a.above, a.below),
    "mul": _times,
    "mod": lambda _, b: b,
    "abs": lambda a, _: Magnitude(_NOTHING, a.below | a.above),
    "min": lambda a, b: Magnitude(a.below | b.below, _lesser(a.above, b.above)),
    "max": lambda a, b: Magnitude(_lesser(a.below, b.below), a.above | b.above),
    "select": lambda a, b: Magnitude(a.below | b.below, a.above | b.above),
    "cast": lambda a, _: a,
    "promote": lambda a, _: a,
    "invert": lambda a, _: Magnitude(a.above + Bound.of(1), a.below),
    "bitand": _masked,
    "bitor": _bitwise,
    "bitxor": _bitwise,
}
