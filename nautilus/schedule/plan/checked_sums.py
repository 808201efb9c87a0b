"""Which sums are fast in a way that goes wrong for NaN, infinities or extreme values, and so have their totals checked.

Tensor cores leave a term out by multiplying it by 0, and a factor that is moved may be the one that kept a sum in
range. Either shows in the total. A kernel that finds such a total sets a flag, and a fallback then computes the call
again, on ordinary cores and with each term as it is written (see codegen/to_tiles/fallback.py).
"""

from nautilus.lang.ir.expr import FALSE, Expr, Op, conjuncts
from nautilus.schedule.plan.plan import Matmul, Member, Plan
from nautilus.schedule.rewrite.computation import Accumulation, Computation
from nautilus.schedule.rewrite.tables import Table


def needs_fallback(plan: Plan) -> bool:
    return any(map(is_checked, plan.members.values())) or bool(checked_tables(plan))


def checked_tables(plan: Plan) -> list[Table]:
    """The tables that bad data, such as decreasing offsets, can break. They set the same flag."""
    return [x for x in plan.problem.algorithm.stages if isinstance(x, Table) and x.is_broken is not FALSE]


def is_checked(member: Member) -> bool:
    """Whether a member's results must be checked, and computed again by the fallback if they are suspect."""
    stage, reduction, matmul = member.stage, member.stage.reduction, member.matmul
    if reduction is None or not stage.value.dtype.is_float:
        return stage.is_checked
    if reduction.moved_factors or (matmul and matmul.format.is_right_whole):  # a piece of 0 may meet an infinity
        return True
    return matmul is not None and (_masks_with_zeros(stage, reduction, matmul) or _is_regrouped(stage.value, matmul))


def _masks_with_zeros(stage: Computation, reduction: Accumulation, matmul: Matmul) -> bool:
    """Whether an operand's element can count for one result of a tile and be left out of another."""
    axes = {axis.name for axis in stage.axes}
    tiled = {index for loop in (*matmul.rows, *matmul.columns) for index in loop.indices}
    shared_along = tiled | (axes - (matmul.left.free & matmul.right.free))
    return any(not test.free.isdisjoint(shared_along) for test in conjuncts(reduction.where))


def _is_regrouped(term: Expr, matmul: Matmul) -> bool:
    """Whether the operands multiply the factors in another order than the term does. For fp8 that cannot show."""
    is_as_written = isinstance(term, Op) and term.name == "mul" and set(term.args) == set(matmul.sides)
    is_fp8 = matmul.format.dtype.bytes == 1
    return not is_as_written and not is_fp8
