"""Keeps a comparison such as `k <= i + offset` affine in its indices, though `offset` may be any i64.

The sum may wrap, so its terms cannot be moved. But it equals `i + clamp(offset)` as far as a comparison with an index
can tell, unless it overflows; and whether it does is a comparison of `i` with the room that `offset` leaves. Tiles can
be skipped, and loops shortened, by both.
"""

from nautilus.lang.affine import FAR, Ranges, is_exact, is_wrapped, linear
from nautilus.lang.dtypes import BOOL, I64
from nautilus.lang.expr import FALSE, Const, Expr, Op, Read, at_most, less, maximum, minimum, nodes
from nautilus.lang.operators import logic
from nautilus.lang.wrapping import Wrapping, wrapped

_LEAST, _MOST = -(2**63), 2**63 - 1
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def clamped(value: Expr) -> Expr:
    """A stand-in for any i64, which compares with every narrow value as that does, and leaves room to add one."""
    return maximum(minimum(value, FAR), -FAR)


def with_headroom(expr: Expr, wrapping: Wrapping, ranges: Ranges) -> Expr:
    """An equal expression, with the indices taken out of the wrapped sums that are subscripts or meet an index."""

    def parts(total: Expr) -> tuple[Expr, Expr] | None:
        """The narrow terms of a wrapped sum, and the others."""
        if not is_wrapped(total) or not is_exact(form := linear(total.args[0])):
            return None
        wide, near = form.partition(lambda atom, c: not wrapping.is_narrow(atom * c, "trust"))
        has_both = near.terms and wide.terms and wrapping.is_narrow(near.expr, "trust")
        return (near.expr, wrapped(wide.expr)) if has_both else None

    def subscript(total: Expr) -> Expr:
        """It is in bounds wherever it is used, so it has not overflowed."""
        return found[0] + clamped(found[1]) if (found := parts(total)) else total

    def test(name: str, other: Expr, total: Expr) -> Expr | None:
        found = parts(total) if wrapping.is_narrow(other, "trust") else None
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
            case Op(name, (a, _)) if name in _MIRRORED and a.dtype == I64:
                done[node] = test(name, *args) or test(_MIRRORED[name], *args[::-1]) or done[node]
    return ranges.simplify(done[expr])


def _compared(name: str, other: Expr, index: Expr, wide: Expr, ranges: Ranges) -> Expr:
    """`other <name> index + wide`, with the sum wrapping."""
    lo, hi = ranges.bounds(index)
    room_above = clamped(wrapped(Const(_MOST) - wrapped(maximum(wide, 0))))
    room_below = clamped(wrapped(Const(_LEAST) - wrapped(minimum(wide, -1))))
    over = (less(room_above, index), at_most(index, room_above)) if hi > 0 else None
    under = (less(index, room_below), at_most(room_below, index)) if lo < 0 else None
    # A sum that overflows upwards lands below every index, and one that overflows downwards above.
    makes_true, makes_false = (under, over) if name in ("lt", "le") else (over, under)
    found: Expr = Op(name, (other, index + clamped(wide)), BOOL)
    found = logic("and", found, makes_false[1]) if makes_false else found
    return logic("or", found, makes_true[0] if makes_true else FALSE)
