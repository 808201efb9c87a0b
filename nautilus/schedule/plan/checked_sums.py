"""Which sums are fast in a way that goes wrong for NaN, infinities or extreme values, and so have their totals checked.

Tensor cores leave a term out by multiplying it by 0, and a factor that is moved may be the one that kept a sum in
range. Either shows in the total. A kernel that finds such a total sets a flag, and a fallback then computes the call
again, on ordinary cores and with each term as it is written (see codegen/to_tiles/fallback.py).
"""

from nautilus.lang.ir.expr import Expr, Op, conjuncts
from nautilus.schedule.plan.plan import Placed, Plan, Product
from nautilus.schedule.rewrite.computation import Computation, Fold


def needs_fallback(plan: Plan) -> bool:
    return any(map(is_checked, plan.stages.values()))


def is_checked(placed: Placed) -> bool:
    stage, fold, product = placed.stage, placed.stage.fold, placed.product
    if fold is None or not stage.value.dtype.is_float:
        return False
    if fold.moved_factors:
        return True
    return product is not None and (_masks_with_zeros(stage, fold, product) or _is_regrouped(stage.value, product))


def _masks_with_zeros(stage: Computation, fold: Fold, product: Product) -> bool:
    """Whether an operand's element can count for one result of a tile and be left out of another."""
    axes = {axis.name for axis in stage.axes}
    tiled = {index for loop in (*product.rows, *product.columns) for index in loop.indices}
    shared_along = tiled | (axes - (product.left.free & product.right.free))
    return any(not test.free.isdisjoint(shared_along) for test in conjuncts(fold.where))


def _is_regrouped(term: Expr, product: Product) -> bool:
    """Whether the operands multiply the factors in another order than the term does. For fp8 that cannot show."""
    is_as_written = isinstance(term, Op) and term.name == "mul" and set(term.args) == set(product.sides)
    is_fp8 = product.format.dtype.bytes == 1
    return not is_as_written and not is_fp8
