"""Moves the conditions of a sum to where later rules look for them, so that its speed does not depend on its spelling.

`sum(x if c else 0 for k)` becomes `sum(x for k if c)`, and a condition that is the same for all terms of a matmul is
applied to its total.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from nautilus.lang.ir.algorithm import Algorithm, Range
from nautilus.lang.ir.builtins import COMPARISONS
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, all_of, conjuncts, reads, select, substitute
from nautilus.schedule.rewrite.computation import TOTAL, Accumulation, Computation, regions_of
from nautilus.schedule.rewrite.mask_bounds import negation


def without_choices(
    term: Expr, reduction: Accumulation, axes: Sequence[Range], expand: Callable[[Expr], Expr]
) -> tuple[Expr, Accumulation]:
    """Takes choices of 0 out of the term of a matmul, and its sign too. `expand` puts inlined stages in place.

    Any other sum loses only choices that compare an axis with a term's index, as those of a scan or a scatter do.
    """
    if reduction.combine != "add":
        return term, reduction
    tests, core = _peeled(term)
    own, terms = {axis.name for axis in axes}, {index.name for index in reduction.ranges}
    is_negated = isinstance(core, Op) and core.name == "neg"
    is_matmul = bool(tests or is_negated) and _is_product(reads(expand(core)), own, terms)
    if not is_matmul and not (tests and all(_relates_indices(test, own, terms) for test in tests)):
        return term, reduction
    reduction = replace(reduction, where=all_of([reduction.where, *tests]))
    if is_matmul and is_negated and core.args[0].dtype == core.dtype:
        negated = Op("sub", (Const(0, core.dtype), Var(TOTAL, core.dtype)), core.dtype)
        return core.args[0], replace(reduction, finish=substitute(reduction.finish, {TOTAL: negated}))
    return core, reduction


def _peeled(term: Expr) -> tuple[list[Expr], Expr]:
    """The tests without which a term is 0, and its value where they all hold."""
    match term:
        case Op("select", (test, inner, Const(0))) if inner.dtype == term.dtype:
            tests, core = _peeled(inner)
            return [*conjuncts(test), *tests], core
        case Op("select", (test, Const(0) as zero, inner)):
            return _peeled(term.with_args((negation(test), inner, zero)))
        case Op("promote" | "neg", (inner,)):
            tests, core = _peeled(inner)
            return tests, term.with_args((core,))
        case Op("mul", (inner, Const(scale) as factor)) if math.isfinite(scale):
            tests, core = _peeled(inner)
            return tests, term.with_args((core, factor))
    return [], term


def _is_product(operands: Iterable[Read], axes: Collection[str], terms: Collection[str]) -> bool:
    """Whether two operands vary along the terms, and each has an axis of the result that the other lacks."""
    sides = [read.free.intersection(axes) for read in operands if not read.free.isdisjoint(terms)]
    return any(left - right and right - left for left, right in combinations(sides, 2))


def _relates_indices(test: Expr, axes: Collection[str], terms: Collection[str]) -> bool:
    is_of_integers = isinstance(test, Op) and test.name in COMPARISONS.values() and test.args[0].dtype.is_integer
    return is_of_integers and not test.free.isdisjoint(axes) and not test.free.isdisjoint(terms)


def with_masked_total(stage: Computation, on_chip: Collection[str], algorithm: Algorithm) -> Computation:
    """Applies to a matmul's total the tests that belong to no one operand, as `Mask[i, j]` does.

    All its terms are then computed, so every read must be in bounds without them.
    """
    reduction, operands = stage.reduction, reads(stage.value)
    if reduction is None or reduction.combine != "add":
        return stage
    tests = conjuncts(reduction.where)
    fixed = [x for x in tests if x.free.isdisjoint(stage.reducing) and x.tensors.isdisjoint(on_chip)]
    moved = [test for test in fixed if not any(test.free <= read.free for read in operands)]
    if not moved or not _is_product(operands, [axis.name for axis in stage.axes], stage.reducing):
        return stage
    regions = regions_of(algorithm)
    ends: dict[Expr, tuple[Expr, Expr]] = {Var(index.name): (index.lo, index.hi) for index in stage.indices}
    for read in reads(stage.value, reduction.where):
        region = regions.get(read.tensor, ())
        if [ends.get(at) for at in read.args] != [(axis.lo, axis.hi) for axis in region]:
            return stage
    total = Var(TOTAL, stage.value.dtype)
    finish = substitute(reduction.finish, {TOTAL: select(all_of(moved), total, Const(0, total.dtype))})
    return replace(stage, reduction=replace(reduction, where=all_of(x for x in tests if x not in moved), finish=finish))
