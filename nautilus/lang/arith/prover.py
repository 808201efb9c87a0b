"""Proves that reads are in bounds, and finds the range of a subscript in sizes alone, from the conditions around it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from nautilus.lang.arith.fourier_motzkin import All, Constraint, cases, eliminate
from nautilus.lang.arith.presburger import Abstraction, constraint_of, nonlinear_facts, same
from nautilus.lang.arith.simplify import Interval, Linear, Ranges
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Expr, Op, Var, at_most, less, maximum, minimum, nodes
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE

_SIZE: Interval = (0, MAX_DYNAMIC_SIZE)
_TARGET = Var("#target")

Limits = tuple[Expr | None, Expr | None]  # both ends included; None where there is no limit


@dataclass(frozen=True)
class Givens:
    """The facts that hold throughout a kernel."""

    sizes: frozenset[str]  # the dynamic ones
    conditions: tuple[Expr, ...]  # on those sizes
    stored: Collection[str]  # the inputs and the rounded stages

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(dict.fromkeys(self.sizes, _SIZE))

    def is_static(self, expr: Expr) -> bool:
        """Whether the expression depends on nothing but sizes."""
        return expr.free <= self.sizes and not expr.tensors

    def least(self, ends: Iterable[Expr]) -> Expr:
        return reduce(lambda a, b: self.ranges.simplify(minimum(a, b)), dict.fromkeys(ends))

    def greatest(self, ends: Iterable[Expr]) -> Expr:
        return reduce(lambda a, b: self.ranges.simplify(maximum(a, b)), dict.fromkeys(ends))


class Prover:
    """Answers questions about the points where some conditions hold, such as the bounds of the loops around a read."""

    def __init__(self, givens: Givens, conditions: Sequence[Expr]) -> None:
        self._givens = givens
        self._abstract = Abstraction(givens.ranges.intervals, givens.stored)
        self._tied: set[str] = set(givens.sizes)  # the variables of which an interval does not say everything
        self._conditions = [*givens.conditions, *conditions]
        self._is_empty = False
        self._limits: dict[Expr, Limits] = {}
        for condition in conditions:
            self._narrow(condition)
        self._abstract = Abstraction(self._abstract.ranges.intervals, givens.stored)

    def _narrow(self, condition: Expr) -> None:
        """Narrows the interval of an index by a condition that bounds it."""
        match condition:
            case Op("le", (end, Var(name) as index)) | Op("lt", (Var(name) as index, end)):
                is_bound = index.dtype == end.dtype == I64 and name not in self._givens.sizes and name not in end.free
                if is_bound:
                    ranges = self._abstract.ranges
                    (lo, hi), (a, b) = ranges.intervals.get(name, (-math.inf, math.inf)), self._interval(end)
                    lo, hi = (max(lo, a), hi) if condition.name == "le" else (lo, min(hi, b - 1))
                    ranges.add({name: (lo, hi)})
                    self._abstract.ranges = Ranges(ranges.intervals)
                    self._is_empty |= lo > hi
                    if isinstance(end, Const):
                        return
        self._tied |= condition.free

    def _interval(self, expr: Expr) -> Interval:
        return (
            (expr.value, expr.value) if isinstance(expr, Const) else self._abstract.ranges.bounds(self._abstract(expr))
        )

    def _constraint(self, *extra: Expr, target: Expr | None = None) -> Constraint:
        conditions = [self._abstract(condition) for condition in (*extra, *self._conditions)]
        parts, roots = [constraint_of(condition) for condition in conditions], conditions
        if target is not None:
            roots = [self._abstract(target), *conditions]
            parts.append(same(_TARGET, roots[0]))
        bounded = self._abstract.opaque | self._givens.sizes
        return All((*parts, *nonlinear_facts(roots, self._abstract, bounded.__contains__)))

    def allows(self, *conditions: Expr) -> bool:
        """Whether these conditions may hold too. False only if they certainly cannot."""
        return not self._is_empty and next(cases(self._constraint(*conditions)), None) is not None

    def escapes(self, subscript: Expr, length: Expr) -> list[Expr]:
        """Lists the ways for a subscript to fall outside 0..length that cannot be ruled out, as conditions."""
        (lo, hi), (shortest, _) = self._interval(subscript), self._interval(length)
        ways = [less(subscript, 0)] if lo < 0 else []
        if hi >= shortest:
            ways.append(at_most(length, subscript))
        return [way for way in ways if self.allows(way)]

    @cached_property
    def is_possible(self) -> bool:
        """Whether any point may meet the conditions."""
        return not self._is_empty and (self._tied <= self._givens.sizes or self.allows())

    def limits(self, expr: Expr) -> Limits:
        """Finds the least and the greatest value of an integer, in sizes alone."""
        if expr not in self._limits:
            self._limits[expr] = self._find_limits(expr)
        return self._limits[expr]

    def _find_limits(self, expr: Expr) -> Limits:
        if self._givens.is_static(expr):
            return expr, expr
        if self._tied.isdisjoint(expr.free) and not expr.tensors and not _repeats(expr):
            lo, hi = (Const(int(end)) if math.isfinite(end) else None for end in self._interval(expr))
            return lo, hi
        whole = self._constraint(target=expr)
        rough = self._hull(cases(whole, splits=0))
        if rough[0] is not None and rough[1] is not None and rough[1].free:
            return rough  # splitting would give the same limits, as longer expressions
        return self._hull(cases(whole))

    def _hull(self, systems: Iterable[list[Linear]]) -> Limits:
        """Returns the limits of the target variable over all the systems."""
        givens = self._givens
        lows: list[Expr | None] = []
        highs: list[Expr | None] = []
        for system in systems:
            rows = eliminate(system, lambda atom: atom is _TARGET or givens.is_static(atom))
            if rows is None:
                continue
            lower: list[Expr] = []
            upper: list[Expr] = []
            for row in rows:
                if c := row.terms.get(_TARGET, 0):
                    rest = row - Linear({_TARGET: c})
                    end = (Linear({}, c - 1) - rest).expr // c if c > 0 else rest.expr // -c
                    (lower if c > 0 else upper).append(givens.ranges.simplify(end))
            lows.append(givens.greatest(lower) if lower else None)
            highs.append(givens.least(upper) if upper else None)
        if not lows:
            return Const(0), Const(-1)
        lo = None if None in lows else givens.least(end for end in lows if end is not None)
        return lo, None if None in highs else givens.greatest(end for end in highs if end is not None)


def _repeats(expr: Expr) -> bool:
    """Whether a variable appears twice, which makes an interval wider than the truth."""
    return any(len(node.args) > 1 and not node.args[-1].free.isdisjoint(node.args[0].free) for node in nodes(expr))
