"""Which sums are fast in a way that goes wrong for NaN, infinities or huge values.

Tensor cores leave a term out by multiplying it by 0, and a factor that is moved may be the one that kept a sum in
range. Either shows as a total that is not finite, or near an end of its range. A kernel that meets one raises an
alarm, and the call is then computed again, on ordinary cores and with each term as it is written.
"""

from nautilus.lang.expr import Expr, Op, conjuncts
from nautilus.schedule.plan import Placed, Plan, Product


def has_doubts(plan: Plan) -> bool:
    return any(map(is_doubtful, plan.stages.values()))


def is_doubtful(placed: Placed) -> bool:
    fold, product, term = placed.stage.fold, placed.product, placed.stage.value
    if fold is None or not term.dtype.is_float:
        return False
    if fold.watched or product is None:
        return bool(fold.watched)
    axes = {axis.name for axis in placed.stage.axes}
    tiled = {index for loop in (*product.rows, *product.columns) for index in loop.indices}
    shared_along = tiled | (axes - (product.left.free & product.right.free))
    return _is_regrouped(term, product) or any(not test.free.isdisjoint(shared_along) for test in conjuncts(fold.where))


def _is_regrouped(term: Expr, product: Product) -> bool:
    is_as_written = isinstance(term, Op) and term.name == "mul" and set(term.args) == set(product.sides)
    return not is_as_written and product.format.dtype.bytes > 1
