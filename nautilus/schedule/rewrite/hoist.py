"""Factors that do not vary with the term leave a sum, and multiply its result."""

from collections.abc import Collection, Sequence
from dataclasses import replace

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
    term, reduction, dtype = stage.value, stage.reduction, stage.value.dtype
    if reduction is None or reduction.combine != "add" or not dtype.is_float:
        return stage
    has_terms = reduction.where is TRUE and all(simplify(less(0, extent_of(r))) is TRUE for r in reduction.ranges)

    def is_fixed(factor: Expr) -> bool:
        is_plain = all(isinstance(at, Var) for read in reads(factor) for at in read.args)
        return factor.free.isdisjoint(stage.reducing) and factor.tensors.isdisjoint(on_chip) and (has_terms or is_plain)

    moved: list[Factor] = []
    while isinstance(term, Op) and term.name in ("mul", "div") and term.dtype == dtype:
        a, b = term.args[::-1] if term.name == "mul" and is_fixed(term.args[0]) else term.args
        if not is_fixed(b) or a.dtype != dtype:
            break
        moved, term = [(term.name, b), *moved], a
    inner, varying = ([part for part in factors(term) if is_fixed(part) == fixed] for fixed in (True, False))
    if len(varying) < 2:
        return stage
    fits = sums_safely(rest := product_of(varying, dtype), stages)
    if fits and inner:
        moved, term = [*(("mul", factor) for factor in inner), *moved], rest
    is_safe = fits and has_terms and len(moved) == 1
    if not moved or not (is_safe or is_tensorized or has_matmul(stage)):
        return stage
    if not has_terms:  # a factor's reads are known to be in bounds only where there is a term
        moved = [(name, select(in_regions(x, regions_of(algorithm)), x, Const(1, x.dtype))) for name, x in moved]
    reduction = replace(reduction, finish=substitute(reduction.finish, {TOTAL: scaled_by(Var(TOTAL, dtype), moved)}))
    return replace(
        stage,
        value=term,
        reduction=reduction if is_safe and not reduction.moved_factors else checked(reduction, moved, fits),
    )


def checked(reduction: Accumulation, moved: Sequence[Factor], fits: bool) -> Accumulation:
    """The sum, with its total to be checked against these factors too. `fits` says that it stays in range itself."""
    return replace(reduction, moved_factors=(*moved, *reduction.moved_factors), may_underflow=not fits)
