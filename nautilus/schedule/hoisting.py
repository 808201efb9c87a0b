"""Factors that do not vary with the term leave a sum, and multiply its result."""

from collections.abc import Collection
from dataclasses import replace

from nautilus.lang.affine import simplify
from nautilus.lang.algorithm import Algorithm
from nautilus.lang.expr import TRUE, Const, Expr, Op, Var, less, reads, select, substitute
from nautilus.schedule.computation import (
    TOTAL,
    Computation,
    Fold,
    extent_of,
    factors,
    in_regions,
    product_of,
    regions_of,
)
from nautilus.schedule.contraction import has_products
from nautilus.schedule.exactness import Stages, sums_safely


def hoist(stage: Computation, on_chip: Collection[str], stages: Stages, algorithm: Algorithm) -> Computation:
    """Turns sum(c * a * b for k) into c * sum(a * b for k) where c does not vary with k, and likewise for a divisor.

    That leaves plain operands for a product instruction. But c may be what keeps the sum in range, and an infinite c
    makes NaN of an empty sum. Where either can happen, c moves only in a contraction, and the total is watched (see
    doubts.py). From inside the term it moves only if the types of a and b keep their product in range.
    """
    term, fold, dtype = stage.value, stage.fold, stage.value.dtype
    if fold is None or fold.combine != "add" or not dtype.is_float:
        return stage

    has_terms = fold.where is TRUE and all(simplify(less(0, extent_of(r))) is TRUE for r in fold.ranges)

    def is_fixed(factor: Expr) -> bool:
        is_plain = all(isinstance(at, Var) for read in reads(factor) for at in read.args)
        return factor.free.isdisjoint(stage.reducing) and factor.tensors.isdisjoint(on_chip) and (has_terms or is_plain)

    outer: list[tuple[str, Expr]] = []  # in the order in which they apply
    while isinstance(term, Op) and term.name in ("mul", "div") and term.dtype == dtype:
        a, b = term.args[::-1] if term.name == "mul" and is_fixed(term.args[0]) else term.args
        if not is_fixed(b) or a.dtype != dtype:
            break
        outer, term = [(term.name, b), *outer], a
    inner, varying = ([part for part in factors(term) if is_fixed(part) == fixed] for fixed in (True, False))
    if len(varying) < 2:
        return stage
    fits = sums_safely(rest := product_of(varying, dtype), stages)
    moved = [("mul", factor) for factor in inner if fits] + outer
    is_safe = fits and has_terms and (not inner or len(moved) == 1)
    if not moved or not (is_safe or has_products(stage)):
        return stage
    scaled: Expr = Var(TOTAL, dtype)
    for name, factor in moved:
        if not has_terms:  # its reads are known to be in bounds only where there is a term
            factor = select(in_regions(factor, regions_of(algorithm)), factor, Const(1, factor.dtype))
        scaled = Op(name, (scaled, factor), dtype)
    return replace(stage, value=rest if fits and inner else term, fold=with_scale(fold, scaled, is_safe))


def with_scale(fold: Fold, scaled: Expr, is_safe: bool) -> Fold:
    """The sum, with a finish that starts from `scaled` in place of the total."""
    watched = substitute(fold.watched, {TOTAL: scaled}) if fold.watched else None if is_safe else scaled
    return replace(fold, finish=substitute(fold.finish, {TOTAL: scaled}), watched=watched)
