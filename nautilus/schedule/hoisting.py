"""Factors that do not vary with the term leave a sum, and multiply its result."""

from collections.abc import Collection
from dataclasses import replace

from nautilus.lang.affine import simplify
from nautilus.lang.expr import TRUE, Const, Expr, Op, Var, less, substitute
from nautilus.schedule.computation import TOTAL, Computation, Fold, extent_of, factors, product_of
from nautilus.schedule.exactness import Stages, sums_safely


def hoist(stage: Computation, on_chip: Collection[str], stages: Stages, is_contraction: bool) -> Computation:
    """Turns sum(c * a * b for k) into c * sum(a * b for k) where c does not vary with k, and likewise for a divisor.

    That leaves plain operands for a product instruction. But c may be what keeps the sum in range. So unless the types
    of a and b do that, c moves only from around a contraction's whole term, and the total is watched (see doubts.py).
    An empty sum is left alone, as c * 0 is NaN for an infinite c.
    """
    term, fold, dtype = stage.value, stage.fold, stage.value.dtype
    if fold is None or fold.combine != "add" or not dtype.is_float or fold.where is not TRUE:
        return stage
    if not all(simplify(less(0, extent_of(r))) is TRUE for r in fold.ranges):
        return stage

    def is_fixed(factor: Expr) -> bool:
        return factor.free.isdisjoint(stage.reducing) and factor.tensors.isdisjoint(on_chip)

    total: Expr = Var(TOTAL, dtype)
    while isinstance(term, Op) and term.name in ("mul", "div") and term.dtype == dtype:
        a, b = term.args[::-1] if term.name == "mul" and is_fixed(term.args[0]) else term.args
        if not is_fixed(b) or a.dtype != dtype:
            break
        term, total = a, term.with_args((total, b))
    inner, varying = ([part for part in factors(term) if is_fixed(part) == fixed] for fixed in (True, False))
    if len(varying) < 2:
        return stage
    is_safe = sums_safely(rest := product_of(varying, dtype), stages)
    if is_safe and inner:
        term, total = rest, product_of([total, *inner], dtype)
    if term is stage.value or not (is_safe or is_contraction):
        return stage
    return replace(stage, value=term, fold=with_scale(fold, total, is_safe))


def with_scale(fold: Fold, scaled: Expr, is_safe: bool) -> Fold:
    """The sum, with a finish that starts from `scaled` in place of the total."""
    scale = substitute(scaled, {TOTAL: fold.lost_scale or Const(1, scaled.dtype)})
    lost_scale = None if is_safe and not fold.lost_scale else scale
    return replace(fold, finish=substitute(fold.finish, {TOTAL: scaled}), lost_scale=lost_scale)
