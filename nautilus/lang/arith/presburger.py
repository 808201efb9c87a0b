"""Translates conditions on integers into linear constraints, with what is known of each nonlinear term in them."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations

from nautilus.lang.arith.fourier_motzkin import All, Constraint, Either
from nautilus.lang.arith.overflow import may_overflow
from nautilus.lang.arith.simplify import Interval, Linear, Ranges, linear
from nautilus.lang.ir.builtins import BITCASTS
from nautilus.lang.ir.dtypes import BOOL, I64, DType
from nautilus.lang.ir.expr import ONE, ZERO, Const, Expr, Op, Read, Var, maximum, minimum, nodes

_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_EXACT = ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "bitand", "bitor", "bitxor")
_MAX_PRODUCTS = 8  # that are compared with each other
_SMALL = 2**30  # a bound beyond this says no more than that a size is a size


class Abstraction:
    """Rewrites integers and conditions as i64 arithmetic on variables alone.

    What is read from data, or may have wrapped, becomes a variable that can take any value of its type.
    """

    def __init__(self, intervals: Mapping[str, Interval], stored: Collection[str]) -> None:
        self.ranges = Ranges(intervals)
        self.opaque: set[str] = set()
        self._stored = stored  # the tensors whose values lie in their own type, not only in its carrier
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        for node in nodes(expr, enter=lambda node: node not in self._done and not node.dtype.is_float):
            self._done[node] = self._rewrite(node)
        return self._done[expr]

    def _anything(self, dtype: DType, limits: Interval | None = None) -> Expr:
        """Makes a new variable that can take any value of the type, or any within the limits."""
        name = f"#{len(self.opaque)}"
        self.opaque.add(name)
        if dtype != BOOL:
            self.ranges.add({name: limits or dtype.limits})
        return Var(name, BOOL if dtype == BOOL else I64)

    def _fits(self, expr: Expr, dtype: DType) -> bool:
        (lo, hi), (least, most) = self.ranges.bounds(expr), dtype.limits
        return least <= lo and hi <= most

    def _rewrite(self, node: Expr) -> Expr:
        if isinstance(node, Const):
            return node if node.dtype == BOOL else Const(node.value)
        if isinstance(node, Var):
            return node if node.dtype in (I64, BOOL) else self._anything(node.dtype)
        if isinstance(node, Read):
            return self._anything(node.dtype if node.tensor in self._stored else node.dtype.carrier)
        assert isinstance(node, Op)
        if node.name in BITCASTS or any(arg.dtype.is_float for arg in node.args):
            return self._anything(node.dtype)
        args = tuple(self._done[arg] for arg in node.args)
        if node.dtype == BOOL:
            is_logic = node.name in ("and", "or", "not") or (node.name in _OPPOSITE and args[0].dtype == I64)
            return Op(node.name, args, BOOL) if is_logic else self._anything(BOOL)
        if node.name in ("lookup", "popcount"):
            return self._anything(node.dtype, self._limits(node, self.ranges.bounds(args[0])))
        found = self._integer(node, args)
        is_index = node.dtype == I64 and found is not None and self.opaque.isdisjoint(found.free)
        if found is not None and (is_index or self._fits(found, node.dtype.carrier)):
            return found
        return self._anything(node.dtype.carrier)

    @staticmethod
    def _limits(node: Op, operand: Interval) -> Interval:
        """Returns the limits of a lookup or a popcount, from those of its first operand."""
        lo, hi = operand
        if node.name == "popcount":
            return 0, int(hi).bit_length() if lo >= 0 and hi < math.inf else 8 * node.args[0].dtype.carrier.bytes
        entries = [int(entry.value) for entry in node.args[1:] if isinstance(entry, Const)]
        reached = entries[int(lo) : int(hi) + 1] if 0 <= lo <= hi < len(entries) else entries
        return min(reached), max(reached)

    def _integer(self, node: Op, args: tuple[Expr, ...]) -> Expr | None:
        """Returns the operation in exact i64 arithmetic, or None if it has no such form."""
        match node.name, args:
            case "cast" | "promote", (value,) if value.dtype == BOOL:
                return Op("select", (value, ONE, ZERO), I64)
            case "cast", (value,) if not self._fits(value, node.dtype):
                least, most = node.dtype.limits
                return maximum(minimum(value, most), least)
            case "cast" | "promote" | "edge", (value,):
                return value
            case "wrapped", (value,):
                return value if not may_overflow(node.args[0]) or self._fits(value, I64) else None
            case "pad", (value, filler):
                return Op("select", (self._anything(BOOL), self._anything(node.args[0].dtype.carrier), filler), I64)
            case "shr" | "shl", (value, Const(count)) if 0 <= count < 32:
                return value // (1 << int(count)) if node.name == "shr" else value * (1 << int(count))
        return Op(node.name, args, I64) if node.name in (*_EXACT, "select") else None


def at_least(a: Expr, b: Expr, gap: int = 0) -> Linear:
    """Returns the row for a >= b + gap."""
    return linear(a) - linear(b) - Linear({}, gap)


def same(a: Expr, b: Expr) -> All:
    """Returns the constraint a == b."""
    return All((at_least(a, b), at_least(b, a)))


def constraint_of(condition: Expr, holds: bool = True) -> Constraint:
    """Translates a condition that went through an Abstraction; without `holds`, its negation."""
    match condition:
        case Const(value):
            return All() if bool(value) == holds else Either()
        case Var(name):
            flag = Var(f"#{name}")
            return at_least(flag, ONE) if holds else at_least(ZERO, flag)
        case Op("not", (inner,)):
            return constraint_of(inner, not holds)
        case Op("and" | "or" as name, (a, b)):
            return (All if (name == "and") == holds else Either)((constraint_of(a, holds), constraint_of(b, holds)))
    assert isinstance(condition, Op)
    return _comparison(condition.name if holds else _OPPOSITE[condition.name], *condition.args)


def _comparison(name: str, a: Expr, b: Expr) -> Constraint:
    if name == "eq":
        return same(a, b)
    if name == "ne":
        return Either((at_least(a, b, 1), at_least(b, a, 1)))
    gap = 1 if name in ("gt", "lt") else 0
    return at_least(a, b, gap) if name in ("gt", "ge") else at_least(b, a, gap)


def nonlinear_facts(
    roots: Collection[Expr], abstraction: Abstraction, is_bounded: Callable[[str], bool]
) -> Iterator[Constraint]:
    """Yields what is known of each nonlinear term, and the interval of each variable that `is_bounded` names."""
    products: list[tuple[Expr, Expr, Expr]] = []
    for node in nodes(*roots):
        is_atom = node.dtype == I64 and not isinstance(node, Const) and node in linear(node).terms
        if not is_atom or (isinstance(node, Var) and not is_bounded(node.name)):
            continue
        lo, hi = abstraction.ranges.bounds(node)
        largest_useful = math.inf if isinstance(node, Var) else _SMALL
        if abs(lo) < largest_useful:
            yield at_least(node, Const(int(lo)))
        if abs(hi) < largest_useful:
            yield at_least(Const(int(hi)), node)
        yield from _definition_of(node)
        match node:
            case Op("mul", (a, b)):
                products += [(a, b, node), (b, a, node)]
            case Op("floordiv", (_, b)) if not isinstance(b, Const):
                products += [(b, node, b * node)]
    yield from _orderings(products)


def _orderings(products: list[tuple[Expr, Expr, Expr]]) -> Iterator[Constraint]:
    """Compares each (factor, x, factor * x) with 0, and with the others that have the same factor."""
    for factor, x, product in products:
        yield _ordered(factor, x, product, ZERO, ZERO)
    for (factor, x, first), (other, y, second) in combinations(products[: 2 * _MAX_PRODUCTS], 2):
        if factor is other:
            yield _ordered(factor, x, first, y, second)


def _ordered(factor: Expr, x: Expr, first: Expr, y: Expr, second: Expr) -> Constraint:
    """States that first = factor * x and second = factor * y are ordered as x and y are, a whole factor apart."""
    above = All((at_least(factor, ONE), at_least(x, y, 1), at_least(first, second + factor)))
    below = All((at_least(factor, ONE), at_least(y, x, 1), at_least(second, first + factor)))
    level = All((same(x, y), same(first, second)))
    zero = All((same(factor, ZERO), same(first, ZERO), same(second, ZERO)))
    return Either((at_least(ZERO, factor, 1), zero, above, below, level))


def _definition_of(node: Expr) -> Iterator[Constraint]:
    """Yields the linear constraints that define a quotient, a remainder, `min`, `max`, `abs` or `select`."""
    match node:
        case Op("floordiv", (a, Const(c) as b)) if c > 0:
            yield All((at_least(a, node * b), at_least(node * b + b, a, 1)))
        case Op("mod", (a, Const(c) as b)) if c > 0:
            yield same(a, (a // b) * b + node)
        case Op("floordiv", (a, b)) if not isinstance(b, Const):
            positive = All((at_least(b, ONE), at_least(a, b * node), at_least(b * node + b, a, 1)))
            yield Either((at_least(ZERO, b, 1), All((same(b, ZERO), same(node, ZERO))), positive))
            yield Either((at_least(ZERO, b, 1), at_least(ZERO, a, 1), at_least(a, node)))
        case Op("mod", (_, b)):
            positive = All((at_least(node, ZERO), at_least(b, node, 1)))
            yield Either((at_least(ZERO, b, 1), All((same(b, ZERO), same(node, ZERO))), positive))
        case Op("min", (a, b)):
            yield All((at_least(a, node), at_least(b, node), Either((at_least(node, a), at_least(node, b)))))
        case Op("max", (a, b)):
            yield All((at_least(node, a), at_least(node, b), Either((at_least(a, node), at_least(b, node)))))
        case Op("abs", (a,)):
            yield All((at_least(node, a), at_least(node, ZERO - a), Either((same(node, a), same(node, ZERO - a)))))
        case Op("select", (condition, a, b)):
            yield Either(
                (All((constraint_of(condition), same(node, a))), All((constraint_of(condition, False), same(node, b))))
            )
