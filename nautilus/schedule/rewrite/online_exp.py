"""Which exponentials can be taken against a running extreme, and what repairs their sums when it moves.

exp(c * x + y), where r = max(x) and y does not vary with the term, is exp(c * (x - r)) * exp(c * r + y). The first
factor cannot overflow, whatever r has reached so far. The second is taken once, when r is final.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, all_of
from nautilus.schedule.rewrite.mask_bounds import negation
from nautilus.schedule.rewrite.polynomials import Monomial, Polynomial, atom, inverse, plus, polynomial, times


def split_mask(expr: Expr, fill: float) -> tuple[Expr, Expr]:
    """Writes an expression as `value if condition else fill`, for an infinite fill. Returns condition and value."""
    match expr:
        case Op("select", (condition, a, b)):
            for mask, kept, other in ((condition, a, b), (negation(condition), b, a)):
                if isinstance(other, Const) and other.value == fill:
                    inner, core = split_mask(kept, fill)
                    return all_of([mask, inner]), core
        case Op("add" | "sub" as name, (a, b)):
            (left, a), (right, b) = split_mask(a, fill), split_mask(b, fill if name == "add" else -fill)
            is_zero = isinstance(b, Const) and b.value == 0 and right is not TRUE
            return all_of([left, right]), a if is_zero else expr.with_args((a, b))
        case Op("mul" | "div", (a, Const(k))) | Op("mul", (Const(k), a)) if k and math.isfinite(k):
            mask, core = split_mask(a, fill if k > 0 else -fill)
            return mask, expr.with_args(tuple(core if arg is a else arg for arg in expr.args))
        case Op("neg" | "promote" | "cast" as name, (a,)) if a.dtype.is_float and expr.dtype.bytes > 1:
            mask, core = split_mask(a, -fill if name == "neg" else fill)
            return mask, expr.with_args((core,))
    return TRUE, expr


def logarithm_of_base(expr: Expr) -> float:
    """The logarithm of an exponential's base; 0 for anything else. The exponent is the last operand."""
    match expr:
        case Op("exp" | "exp2" as name, _):
            return 1 if name == "exp" else math.log(2)
        case Op("pow", (Const(base), _)) if expr.dtype.is_float and 1 < base < math.inf:
            return math.log(base)
    return 0


def split_scale(expr: Expr) -> tuple[Expr, float]:
    """The expression as a value times a positive number."""
    match expr:
        case Op("mul" | "div" as name, (a, Const(k))) | Op("mul" as name, (Const(k), a)) if 0 < k < math.inf:
            core, scale = split_scale(a)
            return core, scale * k if name == "mul" else scale / k
    return expr, 1.0


@dataclass(frozen=True)
class Separation:
    """An exponent taken apart as slope * (x - r) + rest."""

    slope: Polynomial
    rest: Polynomial


def separate(exponent: Expr, x: Expr, r: Expr, indices: Collection[str]) -> Separation | None:
    """Takes an exponent apart, if the slope and the rest are the same for all values of these indices."""

    def moving(monomial: Monomial) -> Monomial:
        return frozenset(item for item in monomial if not item[0].free.isdisjoint(indices))

    whole, own = polynomial(exponent), polynomial(x)
    first = next((monomial for monomial in own if moving(monomial)), None)
    alike = {monomial: c for monomial, c in whole.items() if first and moving(monomial) == moving(first)}
    if first is None or not alike:
        return None
    slope = times(alike, inverse({first: own[first]}))
    rest = plus(whole, times(slope, plus(own, atom(r), -1)), -1)
    return None if any(map(moving, rest)) else Separation(slope, rest)
