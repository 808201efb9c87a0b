"""Reductions along time: a window of earlier steps is written out, and a total of all steps becomes a recurrence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, as_int, less, select, substitute
from nautilus.lang.ir.expr import product as expr_product
from nautilus.lang.sema.operators import labelled
from nautilus.schedule.recurrences.editing import Namer, own_read, with_item, with_new_stages
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.rewrite.computation import convert, extent_of
from nautilus.schedule.rewrite.substitution import COMBINES, identity_of

ASSOCIATIVE = ("sum", "prod", "min", "max", "any", "all")
_LONGEST_WINDOW = 32  # terms


def written_out(stage: Stage) -> Stage:
    """A reduction of a few terms as a map, so that each term has a fixed distance. Any other stage stays as it is."""
    reduction = stage.reduction
    if reduction is None or reduction.kind not in ASSOCIATIVE:
        return stage
    ends = [(as_int(index.lo), as_int(index.hi)) for index in reduction.ranges]
    values = [range(lo, hi) for lo, hi in ends if lo is not None and hi is not None]
    if len(values) < len(ends) or not 0 < math.prod(map(len, values)) <= _LONGEST_WINDOW:
        return stage
    term, names = select(reduction.where, stage.body, identity_of(reduction.kind, stage.body.dtype)), reduction.ranges
    terms = (
        substitute(term, {x.name: Const(at) for x, at in zip(names, point, strict=True)}) for point in product(*values)
    )
    body = reduce(lambda a, b: _combined(reduction.kind, a, b), terms)
    return replace(stage, body=simplify(body), reduction=None)


def _combined(kind: str, a: Expr, b: Expr) -> Expr:
    return Op(COMBINES.get(kind, kind), (a, b), b.dtype)


def running(algorithm: Algorithm, stage: Stage, names: Sequence[str], is_backward: bool) -> Algorithm:
    """Makes a reduction a running total along the first of these indices, with one total for each value of the others.

    It can then advance with the recurrence that it reads, whose steps need not be kept.
    """
    if stage.reduction and stage.reduction.kind == "mean":
        return _running_mean(algorithm, stage, names, is_backward)
    reduction, namer = stage.reduction, Namer(algorithm)
    if reduction is None or reduction.kind not in ASSOCIATIVE:
        raise Obstacle(f"it is not one of {', '.join(ASSOCIATIVE)}")
    fixed = {x.name: x for x in reduction.ranges if x in reduction.hull and x.lo is ZERO}
    if len(set(names)) < len(names) or not fixed.keys() >= set(names):
        raise Obstacle(f"it takes, once each, its indices that run from 0 to a size: {', '.join(fixed) or 'none'}")
    time, *kept = (fixed[name] for name in names)
    axes, dtype = (*stage.axes, *(x for x in reduction.ranges if x.name in names)), stage.body.dtype
    ranges, hull = (tuple(x for x in group if x.name not in names) for group in (reduction.ranges, reduction.hull))
    identity, position = identity_of(reduction.kind, dtype), axes.index(time)
    terms = Stage(
        namer(f"{stage.name}_terms"),
        axes,
        dtype,
        stage.body,
        replace(reduction, ranges=ranges, hull=hull),
        span=stage.span,
    )
    totals = Read(namer(f"{stage.name}_running"), own_read(terms).args, dtype)

    def total_at(step: Expr) -> Expr:
        read = totals.with_args(with_item(totals.args, position, simplify(step)))
        exists = less(read.args[position], time.hi) if is_backward else less(-1, read.args[position])
        return select(simplify(exists), read, identity)

    term = own_read(terms) if ranges else select(reduction.where, stage.body, identity)
    before = total_at(Var(time.name) + (1 if is_backward else -1))
    made = Stage(totals.tensor, axes, dtype, _combined(reduction.kind, before, term), span=stage.span)
    rest = replace(reduction, ranges=tuple(kept), hull=tuple(kept), where=TRUE) if kept else None
    last = replace(stage, body=total_at(ZERO if is_backward else time.hi - 1), reduction=rest)
    return with_new_stages(algorithm, [terms, made, last])


def _running_mean(algorithm: Algorithm, stage: Stage, names: Sequence[str], is_backward: bool) -> Algorithm:
    """A running sum, and a division after it."""
    reduction, dtype = stage.reduction, stage.body.dtype.carrier
    assert reduction is not None
    if reduction.where is not TRUE or reduction.ranges != reduction.hull:
        raise Obstacle("the number of its terms must follow from the sizes")
    name = Namer(algorithm)(f"{stage.name}_total")
    total = Stage(name, stage.axes, dtype, stage.body, replace(reduction, kind="sum"), span=stage.span)
    count = convert(expr_product(map(extent_of, reduction.ranges)), dtype)
    mean = labelled(Op("div", (own_read(total), count), dtype), stage.body.dtype)
    algorithm = with_new_stages(algorithm, [total, replace(stage, body=mean, reduction=None)])
    return running(algorithm, total, names, is_backward)
