"""What a mask says of a whole tile: whether it keeps some point or every point, and between which bounds."""

from collections.abc import Callable, Collection
from functools import lru_cache

from nautilus.lang.arith.simplify import FAR, Linear, Ranges, is_wrapped, linear
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.expr import (
    FALSE,
    TRUE,
    Const,
    Expr,
    Op,
    Var,
    all_of,
    conjuncts,
    less,
    maximum,
    minimum,
    nodes,
    rewrite,
    select,
)
from nautilus.schedule.rewrite.computation import Accumulation
from nautilus.schedule.rewrite.headroom import saturated

_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq", "and": "or", "or": "and"}

Bounds = tuple[Expr | None, Expr | None]  # lo <= x < hi; None where there is no bound


def negation(condition: Expr) -> Expr:
    match condition:
        case Op("not", (inner,)):
            return inner
        case Op("and" | "or" as name, (a, b)):
            return Op(_OPPOSITE[name], (negation(a), negation(b)), BOOL)
        case Op(name, (a, _) as args) if name in _OPPOSITE and not a.dtype.is_float:
            return Op(_OPPOSITE[name], args, BOOL)
    return FALSE if condition is TRUE else TRUE if condition is FALSE else Op("not", (condition,), BOOL)


def with_shortcut(test: Expr, sufficient: Expr) -> Expr:
    """The same test, with a note of a condition that implies it and is easier to settle for a whole tile."""
    return Op("shortcut", (test, sufficient), BOOL)


def without_shortcuts(expr: Expr) -> Expr:
    return rewrite(
        expr, lambda x: x.args[0] if isinstance(x, Op) and x.name == "shortcut" else x, lambda x: bool(x.tensors)
    )


def _either(a: Expr, b: Expr) -> Expr:
    return TRUE if TRUE in (a, b) else b if a is FALSE else a if b is FALSE else Op("or", (a, b), BOOL)


@lru_cache(maxsize=1 << 12)
def _negative_form(test: Expr) -> Linear | None:
    """Writes a comparison of indices as `form < 0`, and returns that linear form; None for any other test."""
    match test:
        case Op("shortcut", (inner, _)):
            return _negative_form(inner)
        case Op("lt" | "le" | "gt" | "ge" as name, (a, b)) if a.dtype == I64:
            if _is_wide(a) and _is_wide(b):
                return None
            left, right = (linear(saturated(side) if _is_wide(side) else side) for side in (a, b))
            return (left - right if name in ("lt", "le") else right - left) - Linear({}, name in ("le", "ge"))
    return None


def _is_wide(side: Expr) -> bool:
    """Whether a side of a comparison may be any i64, so that arithmetic on it could wrap."""
    is_unchecked = isinstance(side, Const) or is_wrapped(side) or (side.tensors and side in linear(side).terms)
    return bool(is_unchecked) and max(map(abs, Ranges().bounds(side))) > FAR


def _in_comparisons(test: Expr) -> Expr:
    """The same test, with an equation of integers as two comparisons and with no `not` in front of one."""
    match test:
        case Op("shortcut", (inner, _)):
            return _in_comparisons(inner)
        case Op("eq", (a, _) as args) if a.dtype == I64:
            return Op("and", (Op("le", args, BOOL), Op("ge", args, BOOL)), BOOL)
        case Op("not", (Op(name, _) as inner,)) if name in _OPPOSITE:
            return negation(inner)
    return test


def _over_tile(condition: Expr, varying: Collection[str], ranges: Ranges, every: bool, unknown: Expr) -> Expr:
    def one(test: Expr) -> Expr:
        if test.free.isdisjoint(varying):
            return test
        if every and isinstance(test, Op) and test.name == "shortcut":
            return one(test.args[1])
        match _in_comparisons(test):
            case Op("and", parts):
                return all_of(map(one, parts))
            case Op("or", (a, b)):
                return _either(one(a), one(b))
            case comparison if form := _negative_form(comparison):
                moving, rest = form.partition(lambda atom, _: not atom.free.isdisjoint(varying))
                least, most = ranges.bounds(moving.expr)
                extreme = most if every else least
                if abs(extreme) < FAR and all(not x.tensors and x.free <= set(varying) for x in moving.terms):
                    return less((rest + Linear({}, int(extreme))).expr, 0)
        return unknown

    return ranges.simplify(all_of(map(one, conjuncts(condition))))


def for_some(condition: Expr, varying: Collection[str], ranges: Ranges) -> Expr:
    """A necessary condition, free of the varying variables, for this one to hold at some of their values."""
    return _over_tile(condition, varying, ranges, every=False, unknown=TRUE)


def for_every(condition: Expr, varying: Collection[str], ranges: Ranges) -> Expr:
    """A sufficient condition, free of the varying variables, for this one to hold at all their values."""
    return _over_tile(condition, varying, ranges, every=True, unknown=FALSE)


def exactly_for_some(condition: Expr, varying: Collection[str], ranges: Ranges) -> Expr | None:
    """Like `for_some`, but None if some part of the condition cannot be decided from bounds."""
    unknown = Var(".unknown", BOOL)
    found = _over_tile(condition, varying, ranges, every=False, unknown=unknown)
    return None if unknown.name in found.free else found


def is_affine(test: Expr, varying: Collection[str]) -> bool:
    """Whether a test is one comparison, in which the varying variables stand alone. `for_some` is then exact."""
    form = _negative_form(test)
    return form is not None and all(isinstance(x, Var) or x.free.isdisjoint(varying) for x in form.terms)


def _joined(pick: Callable[[Expr, Expr], Expr], a: Expr | None, b: Expr | None, needs_both: bool) -> Expr | None:
    if a and b:
        return pick(a, b)
    return None if needs_both else a or b


def hull(a: Bounds, b: Bounds) -> Bounds:
    """The tightest bounds that contain both."""
    return _joined(minimum, a[0], b[0], True), _joined(maximum, a[1], b[1], True)


def _overlap(a: Bounds, b: Bounds) -> Bounds:
    return _joined(maximum, a[0], b[0], False), _joined(minimum, a[1], b[1], False)


@lru_cache(maxsize=1 << 12)
def bounds_of(condition: Expr, name: str) -> Bounds:
    """Bounds on one variable, outside which the condition fails."""
    match _in_comparisons(condition):
        case Op("and", (a, b)):
            return _overlap(bounds_of(a, name), bounds_of(b, name))
        case Op("or", (a, b)) if name not in b.free and not b.tensors:
            lo, hi = bounds_of(a, name)
            return lo and select(b, Const(-FAR), lo), hi and select(b, Const(FAR), hi)
        case Op("or", (a, b)):
            return hull(bounds_of(a, name), bounds_of(b, name))
        case comparison if (form := _negative_form(comparison)) and is_affine(comparison, [name]):
            step = form.terms.get(Var(name), 0)
            rest = form - Linear({Var(name): step})
            if step > 0:
                return None, _quotient(rest * -1 + Linear({}, step - 1), step)
            if step < 0:
                return _quotient(rest + Linear({}, -step), -step), None
    return None, None


def _quotient(form: Linear, divisor: int) -> Expr:
    return form.expr if divisor == 1 else form.expr // divisor


def holds_somewhere(condition: Expr, name: str, lo: Expr, hi: Expr) -> Expr | None:
    """Exactly whether a condition holds for some value of an index, if bounds can tell."""
    tests = [test for test in conjuncts(condition) if name in test.free]
    if not all(is_affine(test, [name]) for test in tests):
        return None
    first, end = _overlap(bounds_of(all_of(tests), name), (lo, hi))
    assert first is not None
    assert end is not None
    return all_of([*(test for test in conjuncts(condition) if test not in tests), less(first, end)])


def tests_in(*exprs: Expr) -> list[Expr]:
    """The parts of the conditions of all selects."""
    selects = (node for node in nodes(*exprs) if isinstance(node, Op) and node.name == "select")
    return list(dict.fromkeys(test for node in selects for test in conjuncts(node.args[0])))


def data_bounds(reduction: Accumulation | None) -> list[Expr]:
    """Both bounds of a reduction over one index, if data gives both, as for the rows of a sparse matrix."""
    ends = bounds_of(reduction.where, reduction.ranges[0].name) if reduction and len(reduction.ranges) == 1 else ()
    found = [end for end in ends if end and end.tensors]
    return found if len(found) == 2 else []
