"""`mirror` and `wrap`, which fold a subscript back into its axis.

Each becomes an `edge` at the subscript `s if 0 <= s < n else fold(s)`, so later passes need not know them. The `edge`
deals with an empty tensor, and the choice lets an axis that is never left keep its plain subscript.
"""

from collections.abc import Callable, Sequence

from nautilus.lang.arith.prover import Prover
from nautilus.lang.ir.dtypes import BOOL, I64, U64
from nautilus.lang.ir.expr import Expr, Op, Read, maximum, minimum, rebuild, select
from nautilus.lang.sema.drafts import Draft
from nautilus.lang.sema.guards import conditional_reads, within


def folded(read: Read, shape: Sequence[Expr], guard: str) -> Read:
    """Returns the read of the element that `mirror(read)` or `wrap(read)` stands for."""
    fold = _reflected if guard == "mirror" else _remainder
    pairs = zip(read.args, shape, strict=True)
    return read.with_args(tuple(select(within([s], [n]), s, fold(s, n)) for s, n in pairs))


def _reflected(subscript: Expr, length: Expr) -> Expr:
    """Reflects at both ends. On an axis of 4, the subscripts from 0 on give 0 1 2 3 2 1, again and again."""
    period = maximum(length * 2 - 2, 1)
    phase = _remainder(subscript, period)
    return minimum(phase, period - phase)


def _remainder(subscript: Expr, period: Expr) -> Expr:
    """Returns `subscript % period`. A u64 is divided as it is, since an i64 may not hold it."""
    match subscript:
        case Op("cast", (unsigned,)) if unsigned.dtype == U64:
            return Op("cast", (Op("mod", (unsigned, Op("cast", (period,), U64)), U64),), I64)
    return subscript % period


def without_needless_folds(draft: Draft, prover_for: Callable[[tuple[Expr, ...]], Prover]) -> Draft:
    """Unfolds each subscript that is inside its axis wherever it is read.

    In `wrap(U[t - 1, x + 1]) if t > 0 else 0`, only `x + 1` stays folded, so the distance in `t` is plain to see.
    """
    is_inside: dict[tuple[Expr, Expr], bool] = {}  # for a read and one of its subscripts
    for access in conditional_reads(draft.body, draft.reduction):
        for subscript in access.read.args if access.guard == "edge" else ():
            if isinstance(subscript, Op) and subscript.name == "select":
                may_leave = prover_for(access.conditions).allows(Op("not", subscript.args[:1], BOOL))
                key = access.read, subscript
                is_inside[key] = is_inside.get(key, True) and not may_leave
    if not any(is_inside.values()):
        return draft

    def unfolded(old: Expr, new: Expr) -> Expr:
        if not (isinstance(old, Op) and old.name == "edge"):
            return new
        (written,), (read,) = old.args, new.args
        pairs = zip(written.args, read.args, strict=True)
        subscripts = tuple(now.args[1] if is_inside.get((written, before)) else now for before, now in pairs)
        return new.with_args((read.with_args(subscripts),))

    return draft.mapped(lambda expr: rebuild(expr, unfolded))
