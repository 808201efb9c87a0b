"""What bounds inference knows of ranks and of found indices: how many terms a sort has, and where an argmax can be."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from nautilus.lang.arith.prover import Givens, Prover
from nautilus.lang.arith.simplify import SAFE, linear, simplify
from nautilus.lang.ir.algorithm import Range, Reduction
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import (
    TRUE,
    Expr,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    equal,
    less,
    maximum,
    minimum,
    product,
    reads,
    rebuild,
    substitute,
)
from nautilus.lang.ir.limits import MAX_EXTENT
from nautilus.lang.sema.drafts import Draft
from nautilus.lang.sema.guards import ConditionalRead, bounds_of, guarded_reads
from nautilus.lang.sema.operators import logic

_HUGE_SIZE = 2**24  # a rank that needs more terms than this to be safe is taken for a mistake


def rank_read(rank: Expr) -> Read:
    """Returns a read with the rank as its subscript, by which the rank is proved and its place is remembered."""
    return Read("the sorted terms", (rank,), I64)


def length_of(loop: Range) -> Expr:
    """Returns hi - lo, with the terms that the two share cancelled."""
    return (linear(loop.hi) - linear(loop.lo)).expr


def count_of(lengths: Sequence[Expr]) -> Expr:
    """Returns the number of points of loops that have these lengths. A length may be negative."""
    fixed = math.prod(max(n, 0) for length in lengths if (n := as_int(length)) is not None)
    others = [length for length in lengths if as_int(length) is None]
    if len(others) > 1:
        others = [length if isinstance(length, Var) else maximum(length, 0) for length in others]
    return simplify(product([*others, min(fixed, MAX_EXTENT)]))


def most_terms(reduction: Reduction, givens: Givens, inside: tuple[Expr, ...]) -> Expr:
    """Returns the most terms that a reduction has where the conditions `inside` hold, in sizes alone."""
    lengths = []
    for loop, hull in zip(reduction.ranges, reduction.hull, strict=True):
        length = simplify(length_of(loop))
        if not givens.is_static(length):
            _, longest = Prover(givens, inside).limits(length)
            length = givens.least([hull.hi - hull.lo, *([longest] if longest else [])])
        lengths.append(givens.ranges.simplify(length))
        inside += bounds_of(loop)
    return givens.ranges.simplify(count_of(lengths))


def least_size(is_too_small: Callable[[int], bool]) -> int | None:
    """Finds the least size that is not too small, if 0 is; None if even a huge one is."""
    if is_too_small(_HUGE_SIZE):
        return None
    enough = 1
    while is_too_small(enough):
        enough *= 2
    return bisect_left(range(enough), True, lo=enough // 2, key=lambda size: not is_too_small(size))


def with_found_indices(
    access: ConditionalRead, searches: Mapping[str, Draft], givens: Givens, assumes_terms: bool
) -> ConditionalRead:
    """Adds to a read's conditions what is known of each index in its subscripts that one of the `searches` found.

    With `assumes_terms`, a range whose length is a dynamic size is taken not to be empty.
    """
    guarded, facts, clamped = guarded_reads(access.read), list[Expr](), dict[Expr, Expr]()
    for index in (read for read in reads(*access.read.args) if read.tensor in searches and read not in guarded):
        search = searches[index.tensor]
        assert search.reduction is not None
        reduction = search.reduction.mapped(partial(substitute, values=dict(zip(search.axes, index.args, strict=True))))
        facts += _facts(index, reduction, givens, assumes_terms)
        (loop,) = reduction.ranges
        if not (loop.lo.tensors or loop.hi.tensors):  # a clamp shows that arithmetic on the index cannot wrap
            lo, hi = givens.ranges.bounds(loop.lo)[0], givens.ranges.bounds(loop.hi)[1] - 1
            clamped[index] = minimum(maximum(index, int(max(min(lo, -1), -SAFE))), int(min(max(hi, -1), SAFE)))
    known = replace(access, conditions=(*access.conditions, *facts))
    return known.mapped(lambda expr: rebuild(expr, lambda old, new: clamped.get(old, new))) if facts else access


def _facts(index: Read, search: Reduction, givens: Givens, assumes_terms: bool) -> Iterator[Expr]:
    """Yields that an index is in the range of its search, or is -1 where that may have no term."""
    (loop,) = search.ranges
    length = simplify(length_of(loop))
    is_inside, is_none = all_of([at_most(loop.lo, index), less(index, loop.hi)]), equal(index, -1)
    has_terms = givens.is_static(length) and (assumes_terms if length.free else (as_int(length) or 0) > 0)
    if has_terms:
        yield less(loop.lo, loop.hi)
    if search.where is not TRUE:
        yield logic("or", is_inside, is_none)
    elif has_terms:  # and the rank is checked against that length
        yield is_inside
    else:
        yield logic("or", is_inside, all_of([is_none, at_most(loop.hi, loop.lo + search.rank)]))
