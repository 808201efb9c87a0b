"""Moves the factors that do not vary with the term out of a sum."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Var, less, reads, select, substitute
from nautilus.schedule.plan.tensorize import has_matmul
from nautilus.schedule.rewrite.computation import (
    TOTAL,
    Accumulation,
    Computation,
    Factor,
    Stages,
    extent_of,
    factors,
    in_regions,
    product_of,
    regions_of,
    scaled_by,
)
from nautilus.schedule.rewrite.value_ranges import sums_safely


def hoist(
    stage: Computation, on_chip: Collection[str], stages: Stages, algorithm: Algorithm, is_tensorized: bool
) -> Computation:
    """Turns sum(c * a * b for k) into c * sum(a * b for k) where c does not vary with k, and likewise for a divisor.

    That leaves plain operands for a product instruction. But c may be what keeps the sum in range, and an infinite c
    makes NaN of an empty sum. Where either can happen, c moves only in a contraction, and the total is checked (see
    checked_sums.py). From inside the term it moves only if the types of a and b keep their product in range.
    """
    reduction, dtype = stage.reduction, stage.value.dtype
    if reduction is None or reduction.combine != "add" or not dtype.is_float:
        return stage
    has_terms = _always_has_terms(reduction)
    is_fixed = partial(_is_fixed, reducing=stage.reducing, on_chip=on_chip, has_terms=has_terms)
    moved, term = _outer_factors(stage.value, is_fixed)
    inner, varying = ([part for part in factors(term) if is_fixed(part) == fixed] for fixed in (True, False))
    if len(varying) < 2:
        return stage
    fits = sums_safely(rest := product_of(varying, dtype), stages)
    if fits and inner:
        moved, term = [*(("mul", factor) for factor in inner), *moved], rest
    is_safe = fits and has_terms and len(moved) == 1
    if not moved or not (is_safe or is_tensorized or has_matmul(stage)):
        return stage
    moved = moved if has_terms else [(name, _one_if_outside(factor, algorithm)) for name, factor in moved]
    reduction = replace(reduction, finish=substitute(reduction.finish, {TOTAL: scaled_by(Var(TOTAL, dtype), moved)}))
    return replace(
        stage,
        value=term,
        reduction=reduction if is_safe and not reduction.moved_factors else checked(reduction, moved, fits),
    )


def _always_has_terms(reduction: Accumulation) -> bool:
    return reduction.where is TRUE and all(simplify(less(0, extent_of(r))) is TRUE for r in reduction.ranges)


def _is_fixed(factor: Expr, reducing: Collection[str], on_chip: Collection[str], has_terms: bool) -> bool:
    """Whether a factor is the same for all terms, and can be read where the sum is finished."""
    is_plain = all(isinstance(at, Var) for read in reads(factor) for at in read.args)
    return factor.free.isdisjoint(reducing) and factor.tensors.isdisjoint(on_chip) and (has_terms or is_plain)


def _outer_factors(term: Expr, is_fixed: Callable[[Expr], bool]) -> tuple[list[Factor], Expr]:
    """The fixed factors and divisors that are applied last, in their order, and what they are applied to."""
    moved, dtype = list[Factor](), term.dtype
    while isinstance(term, Op) and term.name in ("mul", "div") and term.dtype == dtype:
        a, b = term.args[::-1] if term.name == "mul" and is_fixed(term.args[0]) else term.args
        if not is_fixed(b) or a.dtype != dtype:
            break
        moved, term = [(term.name, b), *moved], a
    return moved, term


def _one_if_outside(factor: Expr, algorithm: Algorithm) -> Expr:
    """Guards a factor's reads, which are known to be in bounds only where there is a term."""
    return select(in_regions(factor, regions_of(algorithm)), factor, Const(1, factor.dtype))


def checked(reduction: Accumulation, moved: Sequence[Factor], fits: bool) -> Accumulation:
    """Marks a sum for a check of its total with these factors. `fits` says that it stays in range without them."""
    return replace(reduction, moved_factors=(*moved, *reduction.moved_factors), may_underflow=not fits)
