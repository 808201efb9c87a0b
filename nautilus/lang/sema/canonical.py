"""Brings the index arithmetic of a stage into canonical form, once its region says what may overflow."""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.lang.arith.overflow import Policy, Wrapping, wrapped
from nautilus.lang.arith.simplify import FAR, is_exact, linear, simplify
from nautilus.lang.ir.algorithm import SEARCHES, Range, Reduction
from nautilus.lang.ir.builtins import COMPARISONS
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.expr import FALSE, ZERO, Const, Expr, Op, Var, all_of, less, reads, rewrite, substitute
from nautilus.lang.sema.drafts import Draft
from nautilus.lang.sema.operators import labelled, logic
from nautilus.lang.sema.types import fold

_TESTS = frozenset(COMPARISONS.values())


def canonical_draft(draft: Draft, axes: Sequence[Range], wrapping: Wrapping) -> Draft:
    """Marks what may overflow in a stage, and simplifies its subscripts, bounds and tests of indices."""
    for axis in axes:
        wrapping.enter(axis)
    for at in range(len(draft.reduction.ranges) if draft.reduction else 0):
        draft = _enter_loop(draft, at, wrapping)
    for read in reads(*draft.expressions):
        for subscript in read.args:
            wrapping.mark(subscript, Policy.ASSUME)
    if draft.reduction:
        wrapping.mark(draft.reduction.rank, Policy.ASSUME)
    draft = draft.mapped(lambda expr: canonical(wrapping.mark(expr)))
    if draft.reduction:
        ranges = tuple(Range(r.name, _end(r.lo), _end(r.hi)) for r in draft.reduction.ranges)
        # An empty reduction has no index to find, and no longer a test that reads what the origin does.
        origin = ZERO if draft.reduction.where is FALSE else draft.reduction.origin
        rank = simplify(draft.reduction.rank)
        draft = replace(draft, reduction=replace(draft.reduction, ranges=ranges, origin=origin, rank=rank))
    return draft


def _end(bound: Expr) -> Expr:
    """Simplifies a bound of a loop. A constant is capped, so that the length of an empty loop cannot wrap."""
    bound = simplify(bound)
    return Const(max(-FAR, min(bound.value, FAR))) if isinstance(bound, Const) else bound


def _enter_loop(draft: Draft, at: int, wrapping: Wrapping) -> Draft:
    """Declares one loop of the reduction to `wrapping`, after shifting it to start at 0 if its start may be far."""
    assert draft.reduction is not None
    loop = draft.reduction.ranges[at]
    lo, hi = (wrapping.mark(end, Policy.ASSUME) for end in (loop.lo, loop.hi))
    start, end = wrapping.magnitude(lo), wrapping.magnitude(hi)
    is_near = wrapping.is_small(start.below) and any(map(wrapping.is_small, (start.above, end.above)))
    slides_with_data = bool(loop.lo.tensors) and isinstance(_length(loop), Const)  # its hull is all that a type holds
    if slides_with_data or not is_near:
        return _enter_loop(_from_zero(draft, draft.reduction, at), at, wrapping)
    wrapping.enter(Range(loop.name, lo, hi))
    return draft


def _from_zero(draft: Draft, reduction: Reduction, at: int) -> Draft:
    """Makes a loop that may start anywhere count from 0, so that it is short and its arithmetic cannot overflow."""
    loop = reduction.ranges[at]
    draft = draft.mapped(lambda expr: substitute(expr, {loop.name: loop.lo + Var(loop.name)}))
    assert draft.reduction is not None
    ranges = list(draft.reduction.ranges)
    ranges[at] = Range(loop.name, ZERO, _length(loop))
    where = all_of([less(loop.lo, loop.hi), draft.reduction.where])  # the difference may have wrapped
    origin = loop.lo if reduction.kind in SEARCHES else ZERO
    return replace(draft, reduction=replace(reduction, ranges=tuple(ranges), where=where, origin=origin))


def _length(loop: Range) -> Expr:
    """Returns hi - lo, with the terms that the two share cancelled."""
    form = linear(loop.hi) - linear(loop.lo)
    return form.expr if is_exact(form) else loop.hi - loop.lo


def canonical(marked: Expr) -> Expr:
    """Simplifies the subscripts and the tests of indices in an expression, and drops what these decide."""
    return rewrite(marked, _rule)


def _rule(node: Expr) -> Expr:
    if not isinstance(node, Op):
        return node.with_args(tuple(map(simplify, node.args)))
    match node:
        case Op(name, (a, _)) if name in _TESTS and a.dtype == I64 and not node.tensors:
            return simplify(_without_abs(node))
        case Op("select", (Const(value), then, otherwise)):
            return labelled(then if value else otherwise, node.dtype)
        case Op("and" | "or" as name, (a, b)):
            return logic(name, a, b)
        case Op("wrapped", (a,)):
            return wrapped(a)
    return fold(node.name, node.args, node.dtype)


def _without_abs(test: Expr) -> Expr:
    """Rewrites abs(x) < n as x < n and -x < n. Such bounds can shorten a loop."""
    match test:
        case Op("gt" | "ge" as name, (limit, Op("abs", _) as distance)):
            return _without_abs(Op("lt" if name == "gt" else "le", (distance, limit), BOOL))
        case Op("lt" | "le" as name, (Op("abs", (x,)), limit)):
            return logic("and", fold(name, (x, limit), BOOL), fold(name, (fold("neg", (x,), I64), limit), BOOL))
    return test
