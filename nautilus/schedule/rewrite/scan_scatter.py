"""Recognizes scans and scatters, two kinds of masked reduction that need only linear work.

A scan keeps the terms up to its own index, so each result is the one before it and one more term. A scatter keeps the
terms whose subscript equals its own index, so each term can go straight to its result.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from nautilus.lang.arith.simplify import Linear, Ranges, linear
from nautilus.lang.ir.algorithm import Algorithm, Range
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Expr, Op, Var, all_of, at_most, conjuncts, less, nodes, substitute
from nautilus.lang.syntax.schedule_ast import Word
from nautilus.schedule.directives import Merge
from nautilus.schedule.rewrite.computation import Accumulation, Computation, LinearForm, PrefixScan, Scatter
from nautilus.schedule.rewrite.mask_bounds import bounds_of
from nautilus.schedule.schedule import Schedule, option


def _inside(value: Expr, index: Range) -> Expr:
    return all_of([at_most(index.lo, value), less(value, index.hi)])


def as_scan(stage: Computation, name: str, sizes: Ranges) -> Computation | str:
    """The stage as a scan along one of its indices; or what stands in the way."""
    reduction, axis = stage.reduction, next((axis for axis in stage.axes if axis.name == name), None)
    if reduction is None or len(reduction.ranges) != 1 or axis is None:
        return f"it is not a reduction over one index, with a result for each {name}"
    (terms,), own = reduction.ranges, Var(name)
    tests = [test for test in conjuncts(reduction.where) if name in test.free]
    lo, hi = bounds_of(tests[0], terms.name) if len(tests) == 1 and not tests[0].tensors else (None, None)
    end = lo or (hi and hi - 1)
    shift = sizes.simplify((linear(sizes.simplify(end)) - Linear({own: 1})).expr) if end else own
    has_same_terms = name not in stage.value.free | terms.lo.free
    has_one_moving_end = not (lo and hi) and shift.free <= sizes.intervals.keys()
    if not (has_same_terms and has_one_moving_end):
        return f"its terms must be the same for every {name}, and end at {name} plus a constant"
    if not sizes.proves(at_most(terms.hi, axis.hi + shift) if lo else at_most(axis.lo + shift, terms.lo)):
        return f"its first result along {name} already has several terms"
    here = {terms.name: own + shift}
    where = all_of(
        [_inside(own + shift, terms), *(substitute(x, here) for x in conjuncts(reduction.where) if x not in tests)]
    )
    scan = PrefixScan(
        reduction.combine, reduction.start, sizes.simplify(where), reduction.finish, name, is_backward=lo is not None
    )
    return replace(stage, value=sizes.simplify(substitute(stage.value, here)), reduction=None, linear_form=scan)


def depends_on_order(reduction: Accumulation | LinearForm) -> bool:
    """Whether the result has other bits when its terms come in another order, as they do through atomics."""
    return reduction.combine in ("add", "mul", "tally") and not reduction.start.dtype.is_integer


def has_atomics(reducer: Accumulation | LinearForm) -> bool:
    """Whether its terms can be added to a total in memory by atomic instructions."""
    return reducer.combine not in ("argmin", "argmax")


def may_use_float_atomics(algorithm: Algorithm, written: Schedule) -> bool:
    """Whether some completion of a schedule could add floats with atomics."""
    return any(directive.name == "compute_with" for directive in written.directives) or _may_scatter_floats(algorithm)


def asks_for_atomics(written: Schedule) -> str | None:
    """What in a user's schedule demands atomics, if anything does."""
    for directive in written.directives:
        if directive.name == "scatter":
            return "the scatter"
        if directive.name == "compute_with" and option(directive, "merge") == Word(Merge.ATOMIC):
            return "merge=atomic"
    return None


@lru_cache(maxsize=64)
def _may_scatter_floats(algorithm: Algorithm) -> bool:
    sums = (x for x in algorithm.stages if x.reduction and x.reduction.kind in ("sum", "prod", "mean"))
    parts = nodes(*(expr for stage in algorithm.stages for expr in stage.expressions))
    has_key = any(isinstance(x, Op) and x.name == "eq" and x.args[0].dtype == I64 for x in parts)
    return has_key and any(stage.dtype.is_float for stage in sums)


def _counts_if(stage: Computation, reduction: Accumulation) -> Expr:
    """The condition under which a term counts: the reduction's own, and in a sum also that of a choice of 0."""
    value = stage.value
    while isinstance(value, Op) and value.name in ("promote", "cast"):
        (value,) = value.args
    match value:
        case Op("select", (condition, _, Const(0))) if reduction.combine == "add":
            return all_of([reduction.where, condition])
    return reduction.where


def scatter_subscripts(stage: Computation) -> dict[str, tuple[Expr, Expr]]:
    """Finds the tests like `At[n] == s` in a reduction's condition. Maps each such axis `s` to the test and `At[n]`."""
    found: dict[str, tuple[Expr, Expr]] = {}
    axes = {axis.name for axis in stage.axes}
    for test in conjuncts(_counts_if(stage, stage.reduction)) if stage.reduction else ():
        sides = test.args if isinstance(test, Op) and test.name == "eq" and test.args[0].dtype == I64 else ()
        for index, value in (sides, sides[::-1]) if sides else ():
            is_free = isinstance(index, Var) and index.name in axes - found.keys() - value.free
            if is_free and not value.free.isdisjoint(stage.reducing) and value.free.isdisjoint(found):
                found.setdefault(min(index.free), (test, value))
    return found


def as_scatter(stage: Computation, names: Sequence[str], sizes: Ranges) -> Computation | str:
    """The stage as a map over its terms, each of which goes to one result; or what stands in the way."""
    reduction, found = stage.reduction, scatter_subscripts(stage)
    for name in (name for name in names if name not in found):
        return f"its condition does not set {name} equal to something that varies with the term"
    assert reduction is not None
    values = {name: found[name][1] for name in names}
    if not has_atomics(reduction):
        return f"{reduction.combine} has no atomic instruction"
    has_fixed_ranges = all((x.lo.free | x.hi.free) <= sizes.intervals.keys() for x in reduction.ranges)
    if not has_fixed_ranges or any(not value.free.isdisjoint(names) for value in values.values()):
        return "its subscripts or its range depend on its own indices"
    used = [found[name][0] for name in names]
    where = all_of(substitute(test, values) for test in conjuncts(reduction.where) if test not in used)
    subscripts = tuple(values.get(axis.name, Var(axis.name)) for axis in stage.axes)
    scatter = Scatter(reduction.combine, reduction.start, where, reduction.finish, stage.axes, subscripts)
    axes = (*reduction.ranges, *(axis for axis in stage.axes if axis.name not in names))
    return replace(stage, axes=axes, value=substitute(stage.value, values), reduction=None, linear_form=scatter)
