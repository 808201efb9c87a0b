"""Keeps a comparison such as `k <= i + offset` affine in its indices, though `offset` may be any i64.

The sum may wrap, so its terms cannot be moved. But it equals `i + clamp(offset)` as far as a comparison with an index
can tell, unless it overflows; and whether it does is a comparison of `i` with the room that `offset` leaves. Tiles can
be skipped, and loops shortened, by both.
"""

from nautilus.lang.arith.overflow import Policy, Wrapping, wrapped
from nautilus.lang.arith.simplify import ALL_I64, FAR, Ranges, is_exact, is_wrapped, linear
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.expr import FALSE, TRUE, Const, Expr, Op, Read, at_most, less, maximum, minimum, nodes
from nautilus.lang.sema.operators import logic

_LEAST, _MOST = map(int, ALL_I64)
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}  # each comparison, with its sides swapped


def saturated(value: Expr) -> Expr:
    """A stand-in for any i64, which compares with every safe value as that does, and leaves room to add one."""
    return maximum(minimum(value, FAR), -FAR)


def with_headroom(expr: Expr, wrapping: Wrapping, ranges: Ranges) -> Expr:
    """An equal expression, with the indices taken out of the wrapped sums that are subscripts or meet an index."""

    def parts(total: Expr) -> tuple[Expr, Expr] | None:
        """The safe terms of a wrapped sum, and the others."""
        if not is_wrapped(total) or not is_exact(form := linear(total.args[0])):
            return None
        wide, near = form.partition(lambda atom, c: not wrapping.cannot_overflow(atom * c, Policy.TRUST))
        has_both = near.terms and wide.terms and wrapping.cannot_overflow(near.expr, Policy.TRUST)
        return (near.expr, wrapped(wide.expr)) if has_both else None

    def subscript(total: Expr) -> Expr:
        """Rewrites a subscript, which is in bounds wherever it is used, and so has not overflowed."""
        return found[0] + saturated(found[1]) if (found := parts(total)) else total

    def test(name: str, other: Expr, total: Expr) -> Expr | None:
        found = parts(total) if wrapping.cannot_overflow(other, Policy.TRUST) else None
        return found and _compared(name, other, *found, ranges)

    if not any(map(is_wrapped, nodes(expr))):
        return expr
    done: dict[Expr, Expr] = {}
    for node in nodes(expr):
        args = tuple(done[arg] for arg in node.args)
        done[node] = node.with_args(args)
        match node:
            case Read():
                done[node] = node.with_args(tuple(map(subscript, args)))
            case Op("edge", (read,)):
                done[node] = node.with_args((read.with_args(tuple(done[arg] for arg in read.args)),))
            case Op(name, (a, _)) if name in MIRRORED and a.dtype == I64:
                done[node] = test(name, *args) or test(MIRRORED[name], *args[::-1]) or done[node]
    return ranges.simplify(done[expr])


def _compared(name: str, other: Expr, index: Expr, wide: Expr, ranges: Ranges) -> Expr:
    """`other <name> index + wide`, with the sum wrapping."""
    lo, hi = ranges.bounds(index)
    room_above = saturated(wrapped(Const(_MOST) - wrapped(maximum(wide, 0))))
    room_below = saturated(wrapped(Const(_LEAST) - wrapped(minimum(wide, -1))))
    over = less(room_above, index) if hi > 0 else FALSE
    under = less(index, room_below) if lo < 0 else FALSE
    # A sum that overflows upwards lands below every index, and one that overflows downwards above.
    makes_true, makes_false = (under, over) if name in ("lt", "le") else (over, under)
    exactly = Op(name, (other, index + saturated(wide)), BOOL)
    stays = TRUE if makes_false is FALSE else at_most(*makes_false.args[::-1])
    return logic("or", logic("and", exactly, stays), makes_true)
