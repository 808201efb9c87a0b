"""Finds the detail of a formula that keeps a matmul off the tensor cores."""

from collections.abc import Iterator
from itertools import permutations

from nautilus.instructions import MatmulUnit
from nautilus.lang.ir.dtypes import BF16, F32, I64
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, nodes, reads
from nautilus.lang.ir.printer import print_expr
from nautilus.schedule.plan.operand_formats import formats
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.plan.tensorize import group_size, has_matmul, is_contraction, operands, varies_with
from nautilus.schedule.rewrite.computation import Computation, extent_of, factors
from nautilus.tuners.cost.from_data import direct_variables

Obstacle = tuple[str, str]  # a clause that says why, and a sentence that says what would mend it


def why_not_tensorized(stage: Computation, plan: Plan) -> Obstacle:
    """Explains why a matmul does not use tensor cores, by repeating the checks that `tensorize` makes."""
    answers = list(_operands(stage))
    sides = next((answer for answer in answers if not isinstance(answer, str)), None)
    if sides is None:
        return str(answers[0]), _remedy_for_form(stage)
    if unit := fastest_unit(stage, plan):
        return "its formula allows them, but the schedule does not", f"Try `{stage.name}: tensorize({unit.name})`."
    narrow = min((read.dtype for read in reads(*sides)), key=lambda dtype: (not dtype.is_float, dtype.bytes))
    wide = next((side for side in sides if _unpromoted(side).dtype.bytes > BF16.bytes), None)
    if wide is None or not narrow.is_float:
        types = " and ".join(_unpromoted(side).dtype.name for side in sides)
        return f"no instruction takes operands of {types}", "Cast both to one type of a byte, or to bf16."
    name = _short(wide, _stages(plan))
    sources = ", ".join(_wide_inputs(wide, plan))
    origin = f", as it comes from {sources}" if sources and sources != name else ""
    reason = f"one operand is {narrow.name}, but the other, {name}, is {_unpromoted(wide).dtype.name}{origin}"
    return reason, f"Write {narrow.name}(...) around that operand, if it can bear the rounding."


def fastest_unit(stage: Computation, plan: Plan) -> MatmulUnit | None:
    """The fastest tensor cores of the target that take a matmul's operands, if any do."""
    sides = next((answer for answer in _operands(stage) if not isinstance(answer, str)), None)
    if sides is None:
        return None
    problem, stages = plan.problem, _stages(plan)
    units = reversed(problem.target.units)
    return next((unit for unit in units if formats(unit, *sides, stage.value.dtype, problem, stages)), None)


def _stages(plan: Plan) -> dict[str, Computation]:
    return {name: member.stage for name, member in plan.members.items()}


def _remedy_for_form(stage: Computation) -> str:
    """Suggests how to rewrite a reduction as a sum of a left operand times a right one."""
    if stage.value.dtype == I64:
        return "A shorter sum, which cannot overflow 32 bits, would use them."
    if stage.reduction and len(stage.reduction.where.free.difference(stage.reducing)) > 1:
        return "They take conditions on the row and the term, or on the column and the term."
    return "Write each product as a sum of its own, with one factor for the rows and one for the columns."


def hidden_sharing(stage: Computation) -> Obstacle | None:
    """Finds the subscript that keeps a sum of products from being seen as a matmul, as `h % G` in `K[h % G, j]`."""
    is_sum = stage.reduction is not None and stage.reduction.combine == "add"
    if not is_sum or len(factors(stage.value)) == 1 or has_matmul(stage):
        return None
    axes = {axis.name for axis in stage.axes}
    terms = [read for read in reads(stage.value) if read.dtype.is_float and not read.free.isdisjoint(stage.reducing)]
    if len(terms) < 2 or any(x.dtype.bytes > BF16.bytes for x in terms):  # it would not use tensor cores anyway
        return None
    for read in terms:
        plain = {subscript.name for subscript in read.args if isinstance(subscript, Var)}
        for subscript in read.args:
            indices = " and ".join(sorted((subscript.free & axes) - plain))
            if indices and _repeats_values(subscript) and subscript.free.isdisjoint(stage.reducing):
                reason = f"through `{print_expr(subscript)}`, both operands vary with {indices}, so it is no matmul"
                return reason, f"Give the results that share an element of {read.tensor} an index of their own."
    return None


def could_use_tf32(stage: Computation) -> bool:
    """Whether only the exactness of f32 keeps a matmul off the tensor cores."""
    return stage.value.dtype == F32 and any(not isinstance(answer, str) for answer in _operands(stage))


def _repeats_values(subscript: Expr) -> bool:
    """Whether many values of an index may give one subscript, by a remainder or through data."""
    has_remainder = any(isinstance(node, Op) and node.name == "mod" for node in nodes(subscript))
    return has_remainder or subscript.free != direct_variables(subscript)


def _operands(stage: Computation) -> Iterator[tuple[Expr, Expr] | str]:
    """Yields, for each choice of a row and a column axis, the matmul's two operands or the reason why it has none."""
    axes = [axis.name for axis in stage.axes if as_int(extent_of(axis)) != 1]
    for row, column in permutations(axes, 2):
        for group in sorted({0, group_size(stage.value, row)}):
            by_row, by_column = varies_with(row, group or 1), varies_with(column)
            if is_contraction(stage, by_row, by_column):
                yield operands(stage, by_row, by_column)


def _unpromoted(operand: Expr) -> Expr:
    return _unpromoted(operand.args[0]) if isinstance(operand, Op) and operand.name == "promote" else operand


def _short(operand: Expr, stages: dict[str, Computation]) -> str:
    """Names an operand, which after inlining may be too long to quote."""
    inner = _unpromoted(operand)
    if isinstance(inner, Read):
        is_weights = inner.tensor in stages and stages[inner.tensor].is_weights
        return "the exponential" if is_weights else inner.tensor
    return f"the function of {' and '.join(sorted(operand.tensors)) or 'indices'}"


def _wide_inputs(operand: Expr, plan: Plan) -> list[str]:
    """The inputs of more than 16 bits from which an operand is computed."""
    found, waiting = set(operand.tensors), list(operand.tensors)
    while waiting:
        member = plan.members.get(waiting.pop())
        more = member.stage.tensors - found if member else frozenset()
        found |= more
        waiting += more
    inputs = plan.problem.algorithm.inputs
    return [x.name for x in inputs if x.name in found and x.dtype.is_float and x.dtype.bytes > BF16.bytes]
