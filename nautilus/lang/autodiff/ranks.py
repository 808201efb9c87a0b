"""The gradient of `sort`: it goes to the one term that has the rank, which `argsort` finds again."""

from dataclasses import replace

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.autodiff.chain_rule import Conditions
from nautilus.lang.autodiff.stage_table import StageTable
from nautilus.lang.ir.algorithm import Range, Reduction, Stage
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Expr,
    Var,
    all_of,
    as_int,
    at_most,
    conjuncts,
    less,
    maximum,
    substitute,
)
from nautilus.lang.sema.guards import bounds_of
from nautilus.lang.sema.ranks import count_of, length_of


def picked_term(stage: Stage, reduction: Reduction, table: StageTable) -> tuple[Expr, Conditions]:
    """Returns the term that a sort gives, with no loop in it, and the conditions under which there is one.

    The sort is then a gather, so its gradient is a scatter with one term for each result.
    """
    flat, sizes = Var("term "), frozenset(table.algorithm.dynamic)
    loops = [_even(loop, hull, sizes) for loop, hull in zip(reduction.ranges, reduction.hull, strict=True)]
    lengths = [simplify(length_of(loop)) for loop in loops]
    places = {}
    for at, (loop, length) in enumerate(zip(loops, lengths, strict=True)):
        digit = flat // count_of(lengths[at + 1 :])
        places[loop.name] = simplify((digit % length if at else digit) + loop.lo)
    bounds = [test for loop in reduction.ranges if loop not in loops for test in bounds_of(loop)]
    if len(loops) > 1 and any(length.free for length in lengths):  # no proof sees through such a quotient
        bounds = [test for loop in reduction.ranges for test in bounds_of(loop)]
    kept = all_of(substitute(test, places) for test in (*bounds, reduction.where))
    term, count = substitute(stage.body, places), count_of(lengths)
    search = Reduction("argsort", (Range(flat.name, ZERO, count),), kept, rank=reduction.rank)
    if len(loops) == 1 and bounds:  # a bound that varies stays one, which spares the rest of the hull
        ends = (reduction.ranges[0].lo, reduction.ranges[0].hi)
        own = Range(flat.name, *(end if loops[0].lo is ZERO else simplify(end - loops[0].lo) for end in ends))
        search = replace(search, ranges=(own,), where=substitute(reduction.where, places))
    which = table.add(f"{stage.name} which", stage.axes, I64, term, search)
    if kept is TRUE and (as_int(count) or 0) > 0:
        return substitute(term, {flat.name: which}), ()
    found = {flat.name: maximum(which, 0)}
    tests = (at_most(0, which), less(which, count), *conjuncts(substitute(kept, found)))
    return substitute(term, found), tests


def _even(loop: Range, hull: Range, sizes: frozenset[str]) -> Range:
    """Returns a loop that holds this one and has a length in sizes alone: itself if it can, and else its hull."""
    length = simplify(length_of(loop))
    return loop if length.free <= sizes and not length.tensors else hull
