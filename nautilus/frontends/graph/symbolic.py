"""Extents and strides: integers, or polynomials in named sizes, which compare equal however they were worked out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

from nautilus.lang.arith.simplify import evaluate, simplify
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Expr, Op, Var

_Monomial = tuple[Expr, ...]  # sorted; each factor is a name, or an operation that is no polynomial

SIZE_LIMIT = 2**31  # every dynamic size of a def is below it
_INTEGER = "\1"  # starts the name of an integer that is no size


@dataclass(frozen=True)
class Symbolic:
    """A size that is known only at run time. Its arithmetic gives a plain int wherever the names cancel."""

    terms: tuple[tuple[_Monomial, int], ...]

    @cached_property
    def expr(self) -> Expr:
        products = (reduce(Expr.__mul__, factors) * c if factors else Const(c) for factors, c in self.terms)
        return simplify(reduce(Expr.__add__, products))

    def __add__(self, other: "Size") -> "Size":
        total = Counter(dict(self.terms))
        total.update(_terms(other))
        return _size(total)

    def __mul__(self, other: "Size") -> "Size":
        total = Counter[_Monomial]()
        for left, a in self.terms:
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right, key=repr))] += a * b
        return _size(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    def __floordiv__(self, other: "Size") -> "Size":
        return _floor(self, other)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return _floor(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: "Size") -> "Size":
        return other - other // self * self

    def __repr__(self) -> str:
        return repr(self.expr)


Size = int | Symbolic
Shape = tuple[Size, ...]


def symbol(name: str) -> Symbolic:
    """A dynamic size. The name may be any text."""
    return _atom(Var(name))


def integer_name(name: str) -> str:
    """The name for a symbol that may be any i64, such as an offset that a caller passes."""
    return _INTEGER + name


def has_integers(size: Size) -> bool:
    """Whether it is made of more than sizes, as `-n` is for the slice `x[n:]` with a negative n."""
    return any(name.startswith(_INTEGER) for name in index(size).free)


def index(size: Size | Expr) -> Expr:
    """The size as part of a subscript or a formula."""
    return size.expr if isinstance(size, Symbolic) else size if isinstance(size, Expr) else Const(size)


def value_of(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return sum(
        c * math.prod(values[x.name] if isinstance(x, Var) else evaluate(x, values) for x in factors)
        for factors, c in size.terms
    )


def least(a: Size, b: Size) -> Size:
    gap = a - b
    return (a if gap <= 0 else b) if isinstance(gap, int) else _atom(Op("min", (index(a), index(b)), I64))


def most(a: Size, b: Size) -> Size:
    gap = a - b
    return (b if gap <= 0 else a) if isinstance(gap, int) else _atom(Op("max", (index(a), index(b)), I64))


def quotient(a: Size, b: Size) -> Size | None:
    """Gives a / b, if that is seen to be whole."""
    if a == b:
        return 1 if b != 0 else None
    rest, divisor, found = a, _terms(b), Counter[_Monomial]()
    if not divisor:
        return None
    factors, scale = max(divisor.items(), key=_rank)
    while rest != 0:
        term, c = max(_terms(rest).items(), key=_rank)
        if c % scale or Counter(factors) - Counter(term):
            return None
        part = {tuple(sorted((Counter(term) - Counter(factors)).elements(), key=repr)): c // scale}
        found.update(part)
        rest = rest - _size(part) * b
    return _size(found)


def _rank(term: tuple[_Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [repr(factor) for factor in term[0]]


def _floor(a: Size, b: Size) -> Size:
    if (whole := quotient(a, b)) is not None:
        return whole
    if isinstance(b, int) and b > 0 and all(c % b == 0 for factors, c in _terms(a).items() if factors):
        return _size({factors: c // b for factors, c in _terms(a).items()})
    carry = _terms(a).get((), 0) // b if isinstance(b, int) and b > 0 else 0
    return _atom(index(a - carry * b) // index(b)) + carry


def _atom(expr: Expr) -> Symbolic:
    return Symbolic((((expr,), 1),))


def _terms(size: Size) -> dict[_Monomial, int]:
    return dict(size.terms) if isinstance(size, Symbolic) else {(): size} if size else {}


def _size(terms: Mapping[_Monomial, int]) -> Size:
    kept = sorted(((factors, c) for factors, c in terms.items() if c), key=_rank, reverse=True)
    return 0 if not kept else kept[0][1] if not kept[0][0] else Symbolic(tuple(kept))
