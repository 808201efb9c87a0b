"""Turns the stages of an algorithm into Computations, with the inlined ones substituted into their readers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from nautilus.errors import LimitError
from nautilus.lang.arith.overflow import Policy, Wrapping, wrapped
from nautilus.lang.arith.simplify import Ranges, is_wrapped, simplify
from nautilus.lang.ir.algorithm import RANKED, Algorithm, Range, Reduction, Stage
from nautilus.lang.ir.dtypes import BOOL, I64, DType
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    at_most,
    less,
    nodes,
    rewrite,
    select,
    substitute,
)
from nautilus.lang.sema.guards import within
from nautilus.schedule.recurrences.forms import carries, launch_sizes
from nautilus.schedule.rewrite.computation import (
    TOTAL,
    Accumulation,
    Computation,
    Sorting,
    clamp,
    convert,
    extent_of,
    pair_of,
    shapes_of,
    size_ranges,
)
from nautilus.schedule.rewrite.headroom import with_headroom
from nautilus.schedule.rewrite.sum_conditions import without_choices
from nautilus.schedule.rewrite.tables import CheckedMap, ListedReduction, PlacedStage, SortedStage, Table, TiledStage

MAX_NODES = 50_000  # in one stage, after inlining
COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "any": "or", "all": "and"}  # the others keep their names


def expanded(algorithm: Algorithm, inlined: Collection[str]) -> dict[str, Computation]:
    """The stages that are not inlined, as Computations."""
    substitution, found = _Substitution(algorithm, inlined), {}
    for stage in algorithm.stages:
        value, reduction = substitution.of_stage(stage)
        if stage.name in inlined:
            substitution.bodies[stage.name] = tuple(axis.name for axis in stage.axes), value
        else:
            storage = stage.dtype if stage.rounded else stage.dtype.carrier
            is_sorted = isinstance(stage, SortedStage)
            found[stage.name] = Computation(
                *(stage.name, stage.axes, storage, value, reduction, stage.span),
                linear_form=Sorting("min", ZERO, TRUE, ZERO, stage.axes[-1].name) if is_sorted else None,
                is_used=stage.is_used if isinstance(stage, TiledStage) else TRUE,
                inverse=stage.inverse if isinstance(stage, Table) else None,
                interleaving=stage.placed if isinstance(stage, PlacedStage) else None,
                is_checked=isinstance(stage, CheckedMap),
                is_history=any(carry.history(stage.name) for carry in carries(algorithm)),
            )
    return found


class _Substitution:
    """Puts the bodies of the inlined stages seen so far in place of their reads, and spells guards out."""

    def __init__(self, algorithm: Algorithm, inlined: Collection[str]) -> None:
        self._dynamic, self._launch_sizes, self._inlined = algorithm.dynamic, launch_sizes(algorithm), inlined
        self._shapes, self._ranges = shapes_of(algorithm), Ranges(size_ranges(algorithm))
        self.bodies: dict[str, tuple[tuple[str, ...], Expr]] = {}

    def of_stage(self, stage: Stage) -> tuple[Expr, Accumulation | None]:
        """A stage's value; or its term, and how that is accumulated."""
        if stage.reduction is None:
            return _rounded(self._expand(stage.body, stage), stage), None
        # A bound that had a name is as good as one in place, for finding scans and shortening loops.
        loops = tuple(Range(x.name, self._bound(x.lo, stage), self._bound(x.hi, stage)) for x in stage.reduction.ranges)
        term, reduction = _accumulation(stage.body, replace(stage.reduction, ranges=loops), self._launch_sizes)
        if not isinstance(stage, Table):  # a table is spelt as its rewrite wants it
            term, reduction = without_choices(term, reduction, stage.axes, lambda expr: self._with_bodies(expr, stage))
        finish = self._expand(reduction.finish, stage) if stage.reduction.origin is not ZERO else reduction.finish
        reduction = replace(reduction, where=self._expand(reduction.where, stage), finish=_rounded(finish, stage))
        if visits := reduction.visits:
            reduction = replace(reduction, visits=replace(visits, needed=self._expand(visits.needed, stage)))
        return self._expand(term, stage), reduction

    def _bound(self, end: Expr, stage: Stage) -> Expr:
        return end if end.tensors.isdisjoint(self.bodies) else self._expand(end, stage)

    def _expand(self, expr: Expr, stage: Stage) -> Expr:
        is_inlining = not expr.tensors.isdisjoint(self.bodies)
        expr = self._with_bodies(rewrite(expr, self._unguarded), stage)
        wrapping = Wrapping(self._dynamic, {})
        for index in (*stage.axes, *(stage.reduction.hull if stage.reduction else ())):
            wrapping.enter(index)
        expr = self._ranges.simplify(wrapping.mark(expr, Policy.TRUST) if is_inlining else expr)
        return expr if stage.name in self._inlined else with_headroom(expr, wrapping, self._ranges)

    def _unguarded(self, node: Expr) -> Expr:
        match node:
            case Op("pad", (Read(tensor, subscripts) as read, value)):
                return select(within(subscripts, self._shapes[tensor]), read, value)
            case Op("edge", (Read(tensor, subscripts) as read,)) if tensor in self.bodies:
                return read.with_args(tuple(map(clamp, subscripts, self._shapes[tensor])))
        return node

    def _with_bodies(self, expr: Expr, stage: Stage) -> Expr:
        size = 0

        def inline(node: Expr) -> Expr:
            nonlocal size
            if not isinstance(node, Read) or node.tensor not in self.bodies:
                return node
            names, body = self.bodies[node.tensor]
            size += sum(1 for _ in nodes(body))
            if size > MAX_NODES:
                message = f"inlining makes {stage.name} larger than the limit of {MAX_NODES} operations"
                raise LimitError(message, stage.span, f"give {node.tensor} compute_root()", size, MAX_NODES)
            value = substitute(body, dict(zip(names, node.args, strict=True)))
            return wrapped(value) if value.dtype == I64 else value

        return rewrite(expr, inline)


def _rounded(value: Expr, stage: Stage) -> Expr:
    is_cast = isinstance(value, Op) and value.name == "cast"
    exact = value.dtype == stage.dtype and (is_cast or stage.dtype == stage.dtype.carrier)
    return Op("cast", (value,), stage.dtype) if stage.rounded and not exact else value


def _extreme(dtype: DType, high: bool) -> Expr:
    if dtype.is_float or dtype == BOOL:
        return Const(high if dtype == BOOL else math.inf if high else -math.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return Const(int(limits.max if high else limits.min), dtype)


def identity_of(kind: str, dtype: DType) -> Expr:
    """The result of a reduction over no terms."""
    return _extreme(dtype, high=kind == "min") if kind in ("min", "max") else Const(kind in ("prod", "all"), dtype)


def _each_bound(end: Expr, tightest: str) -> list[Expr]:
    """Splits a bound into simpler ones: `max(0, i - 9)` is two lower bounds, each of which is affine."""
    inner = end.args[0] if is_wrapped(end) else end
    if isinstance(inner, Op) and inner.name == tightest and not end.tensors:
        return [part for arg in inner.args for part in _each_bound(arg, tightest)]
    return [end]


def fixed_loops(reduction: Reduction, sizes: set[str]) -> tuple[tuple[Range, ...], Expr]:
    """Ranges whose lengths are in sizes alone, and the condition under which a point of those is a term."""
    ranges, bounds = list[Range](), list[Expr]()
    for exact, hull in zip(reduction.ranges, reduction.hull, strict=True):
        length, index = extent_of(exact), Var(exact.name)
        is_fixed = length.free <= sizes and not length.tensors and exact.lo.free.isdisjoint(r.name for r in ranges)
        ranges.append(exact if is_fixed else hull)
        if not is_fixed:
            bounds += [at_most(lo, index) for lo in _each_bound(exact.lo, "max")]
            bounds += [less(index, hi) for hi in _each_bound(exact.hi, "min")]
    return tuple(ranges), all_of([*bounds, reduction.where])


class _Steps(NamedTuple):
    """The parts of an accumulation that depend on the kind of reduction."""

    term: Expr
    combine: str
    start: Expr
    finish: Expr


def _accumulation(term: Expr, reduction: Reduction, sizes: set[str]) -> tuple[Expr, Accumulation]:
    """Lowers a reduction to the term that it adds to its accumulator, and an Accumulation."""
    ranges, where = fixed_loops(reduction, sizes)
    if reduction.kind in RANKED:  # only front ends see one, which ask what can share a def; ranks.py spells it out
        steps = _plain(term, "min", ranges)._replace(combine="rank", finish=reduction.rank)
    elif reduction.kind in ("argmin", "argmax"):
        steps = _with_index(term, reduction, ranges[0])
    elif reduction.kind == "mean" and where is not TRUE:
        steps = _with_count(term)
    else:
        steps = _plain(term, reduction.kind, ranges)
    needs = {r.name: (r.lo.free | r.hi.free) - sizes for r in reduction.ranges}
    visits = reduction.visits if isinstance(reduction, ListedReduction) else None
    return steps.term, Accumulation(steps.combine, steps.start, ranges, where, steps.finish, needs, visits=visits)


def _plain(term: Expr, kind: str, ranges: Sequence[Range]) -> _Steps:
    dtype, total = term.dtype, Var(TOTAL, term.dtype)
    count = convert(simplify(reduce(Expr.__mul__, map(extent_of, ranges))), dtype) if kind == "mean" else None
    return _Steps(
        term, COMBINES.get(kind, kind), identity_of(kind, dtype), Op("div", (total, count), dtype) if count else total
    )


def _with_count(term: Expr) -> _Steps:
    """A mean that counts its terms as it adds them."""
    dtype = pair_of(term.dtype.carrier)
    total, start = Var(TOTAL, dtype), Op("pair", (Const(0, term.dtype.carrier), ZERO), dtype)
    count = convert(Op("second", (total,), I64), term.dtype)
    finish = Op("div", (Op("first", (total,), term.dtype), count), term.dtype)
    return _Steps(Op("pair", (term, Const(1)), dtype), "tally", start, finish)


def _with_index(term: Expr, reduction: Reduction, index: Range) -> _Steps:
    """An argmin or argmax. The index is kept as its distance from the start, since a negative one marks no term."""
    dtype, worst = pair_of(term.dtype.carrier), _extreme(term.dtype.carrier, high=reduction.kind == "argmin")
    found: Expr = Op("second", (Var(TOTAL, dtype),), I64)
    starts = [end for end in (index.lo, reduction.origin) if end is not ZERO]
    finish = select(less(found, 0), found, sum(starts, found)) if starts else found
    pair = Op("pair", (term, Var(index.name) - index.lo), dtype)
    return _Steps(pair, reduction.kind, Op("pair", (worst, Const(-1)), dtype), finish)
