"""Finds matmuls by dependence: an index is a row or a column by which operands vary with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from nautilus.errors import LimitError, ScheduleError
from nautilus.instructions import MMA_INSTRUCTIONS, UNITS, MatmulUnit
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.dtypes import F32, I64
from nautilus.lang.ir.expr import Expr, Op, Var, as_int, conjuncts, nodes, reads, substitute
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.operand_formats import Format, formats, in_bf16, in_bytes
from nautilus.schedule.plan.plan import Matmul, Member
from nautilus.schedule.plan.thread_binding import THREADS_IN
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import Computation, Stages, extent_of, factors, product_of
from nautilus.schedule.schedule import integer, subject, word
from nautilus.targets import TARGETS

Varies = Callable[[Expr], bool]  # whether an expression varies along the rows, or along the columns


def unit_of(tensorize: Directive) -> MatmulUnit:
    return UNITS[word(tensorize.args[0])]


@lru_cache(maxsize=256)
def varies_with(index: str, group: int = 1) -> Varies:
    """Returns a test of whether an expression varies with an index, or within each `group` of its values."""
    if group == 1:
        return lambda expr: index in expr.free
    ranges, digits = Ranges({".low": (0, group - 1)}), {index: Var(index) * group + Var(".low")}
    return lambda expr: ".low" in ranges.simplify(substitute(expr, digits)).free


@lru_cache(maxsize=256)
def group_size(term: Expr, index: str) -> int:
    """How many neighbouring values of an index share an operand, as heads share keys by K[h // 4]; or else 0."""
    divisors = {
        as_int(node.args[1]) or 1
        for node in nodes(term)
        if isinstance(node, Op) and node.name == "floordiv" and node.args[0] is Var(index)
    }
    return min((divisor for divisor in divisors if divisor > 1), default=0)


def is_contraction(stage: Computation, by_row: Varies, by_column: Varies) -> bool:
    """Whether the reduction reuses what it reads both along the rows and along the columns, in any semiring."""
    kinds = {(by_row(read), by_column(read)) for read in reads(stage.value)}
    along_terms = {(by_row(x), by_column(x)) for x in reads(stage.value) if not x.free.isdisjoint(stage.reducing)}
    # A read that is the same for all terms could be moved out of a sum, but not out of a search for the nearest point.
    is_search = stage.reduction is not None and stage.reduction.combine in ("min", "max") and (True, True) not in kinds
    return (kinds if is_search and along_terms else along_terms) >= {(True, False), (False, True)}


def has_matmul(stage: Computation) -> bool:
    """Whether the stage is a contraction along any two of its axes."""
    axes = [axis.name for axis in stage.axes if as_int(extent_of(axis)) != 1]
    return stage.reduction is not None and any(
        is_contraction(stage, varies_with(row, group or 1), varies_with(column))
        for row, column in permutations(axes, 2)
        for group in {0, group_size(stage.value, row)}
    )


def operands(stage: Computation, by_row: Varies, by_column: Varies) -> tuple[Expr, Expr] | str:
    """Factors the term as left * right for tensor cores, or returns the reason why it cannot be."""
    reduction, dtype, (term, divisors) = stage.reduction, stage.value.dtype, _without_divisors(stage.value)

    def by_both(expr: Expr) -> bool:
        return by_row(expr) and by_column(expr)

    parts = factors(term, by_both)  # a product on one side stays whole, for its order may be what keeps it in range
    if reduction is None or reduction.combine != "add" or len(parts) == 1:
        is_widened = reduction is not None and reduction.combine == "add" and dtype == I64
        return "its sum needs 64 bits, which tensor cores lack" if is_widened else "it is not a sum of products"
    if any(map(by_both, conjuncts(reduction.where))):
        return "its bounds or its condition vary with both the row and the column"
    left, right = _sorted_into_sides(parts, by_row, by_column)
    if not left or any(map(by_row, right)) or any(map(by_both, divisors)):
        return "it needs one operand that does not vary with the column, and one that does not vary with the row"
    sides = [product_of(left, dtype), product_of(right, dtype)]
    for divisor in divisors:
        side = 1 if by_column(divisor) else 0
        sides[side] = Op("div", (sides[side], divisor), dtype)
    return sides[0], sides[1]


def _without_divisors(term: Expr) -> tuple[Expr, list[Expr]]:
    dtype, divisors = term.dtype, list[Expr]()
    while isinstance(term, Op) and term.name == "div" and term.args[0].dtype == dtype:
        term, divisors = term.args[0], [term.args[1], *divisors]
    return term, divisors


def _sorted_into_sides(parts: Sequence[Expr], by_row: Varies, by_column: Varies) -> tuple[list[Expr], list[Expr]]:
    """Parts factors into those of the left operand, and those of the right one, which vary with the column."""
    on_right = list(map(by_column, parts))
    if not any(on_right):  # the columns are padding, or read nothing but padding
        on_right[max((at for at, part in enumerate(parts) if not by_row(part)), default=-1)] = True
    pairs = list(zip(parts, on_right, strict=True))
    return [part for part, is_right in pairs if not is_right], [part for part, is_right in pairs if is_right]


def find_matmul(
    member: Member, directive: Directive, problem: Problem, stages: Stages, ranges: Ranges
) -> Matmul | None:
    """What a `tensorize` means in a member's nest. FMA is what every reduction gets anyway, and owns no loop."""
    return _Tensorizer(member, directive, problem, stages, ranges).matmul()


class _Tensorizer:
    def __init__(self, member: Member, directive: Directive, problem: Problem, stages: Stages, ranges: Ranges) -> None:
        self.member, self.stage, self.problem, self.stages, self.ranges = member, member.stage, problem, stages, ranges
        self.unit, self.span = unit_of(directive), directive.args[0].span

    def _refusal(self, reason: str, hint: str | None = "tensorize(fma) serves any reduction") -> ScheduleError:
        return ScheduleError(f"{self.stage.name} cannot use {self.unit.name}: {reason}", self.span, hint)

    def matmul(self) -> Matmul | None:
        if self.stage.reduction is None:
            raise self._refusal("it has no reduction", "tensorize applies to a sum of products")
        if not self.unit.is_tensor_core:
            return None
        self._check_issuer()
        unbound = [loop for loop in reversed(self.member.nest.loops) if not loop.is_bound]
        spatial, terms = [loop for loop in unbound if not loop.reduces], [loop for loop in unbound if loop.reduces]
        if len(spatial) <= 1 or not terms:
            raise self._refusal("it needs unbound loops for rows, columns and terms", "split the bound ones first")
        column, *others = spatial
        row, sides = self._row(column, others)
        form = self._format(sides, row, column, terms[0])
        rows, columns = self._extended([row], [column], others, sides)
        left, right = (in_bytes(side, self.stages) or side for side in sides) if form.dtype.bytes == 1 else sides
        right = (in_bf16(right) or right) if form.is_right_whole else right
        return Matmul(form, tuple(rows), tuple(columns), terms[0], left, right, self.span)

    def _check_issuer(self) -> None:
        """Refuses a target without the unit, and threads that are bound more finely than it is issued."""
        target, unit = self.problem.target, self.unit
        if unit not in target.units:
            having = ", ".join(name for name, other in TARGETS.items() if unit in other.units)
            here = " and ".join(other.name for other in target.units)
            raise self._refusal(f"{target.name} does not have it", f"it is on {having}; here there are {here}")
        issuer = next(level for level, threads in THREADS_IN.items() if threads == unit.threads)
        for loop in (loop for loop in self.member.threaded if THREADS_IN[loop.level] < unit.threads):
            reason = f"{loop.name} is bound to {loop.level}, and the instruction lays out its own threads"
            raise self._refusal(reason, f"bind it to {issuer}, or not at all")

    def _operands(self, rows: Sequence[Loop], columns: Sequence[Loop]) -> tuple[Expr, Expr] | str:
        def along(loops: Sequence[Loop]) -> Varies:
            names, indices = {loop.id for loop in loops}, self.member.indices
            if any(loop.size == 1 for loop in loops):
                return lambda _: True
            return lambda expr: not names.isdisjoint(self.ranges.simplify(substitute(expr, indices)).free)

        return operands(self.stage, along(rows), along(columns))

    def _row(self, column: Loop, candidates: Sequence[Loop]) -> tuple[Loop, tuple[Expr, Expr]]:
        """The innermost loop that can run along the rows, and the operands that it gives."""
        obstacles = []
        for row in candidates:
            sides = self._operands([row], [column])
            if isinstance(sides, str):
                obstacles.append(sides)
            elif set(row.indices).isdisjoint(column.indices):
                return row, sides
        if column.size == 1 or all(row.size == 1 for row in candidates):
            raise self._refusal("it has a single row or a single column", "split that loop by 64, which pads it")
        raise self._refusal(obstacles[0] if obstacles else "no unbound loop runs along its rows")

    def _format(self, sides: tuple[Expr, Expr], row: Loop, column: Loop, inner: Loop) -> Format:
        """The fastest format whose shape the loops fit. Rows are padded, so any number of them does."""
        dtype = self.stage.value.dtype
        possible = formats(self.unit, *sides, dtype, self.problem, self.stages)
        if not possible:
            rows = (
                row for row in MMA_INSTRUCTIONS if self.problem.target.instruction_for(self.unit, row.operand) == row
            )
            types = ", ".join("tf32" if row.operand == F32 else row.operand.name for row in rows)
            hint = 'tensorize(fma) serves any type; f32 goes to tensor cores with math "split" or "tf32"'
            raise self._refusal(
                f"its terms are {dtype}, and {self.unit.name} takes two operands of one of {types}", hint
            )
        form = next((x for x in possible if (inner.size or 1) % x.instruction.terms == 0), possible[-1])
        steps = (self.unit.rows, form.instruction.columns, form.instruction.terms)
        for loop, step, role in zip((row, column, inner), steps, ("row", "column", "reduction"), strict=True):
            if loop.size is None or (loop.size % step and loop is not row):
                extent = "an extent known only at run time" if loop.size is None else f"extent {loop.size}"
                raise self._refusal(f"its {role} loop {loop.name} has {extent}", f"split it by a multiple of {step}")
        return form

    def _extended(
        self, rows: list[Loop], columns: list[Loop], outer: Sequence[Loop], sides: tuple[Expr, Expr]
    ) -> tuple[list[Loop], list[Loop]]:
        """The rows and the columns, with each outer loop that leaves the operands as they are."""
        for loop in (loop for loop in outer if loop is not rows[0] and size_of([loop]) > 1):
            if self._operands([*rows, loop], columns) == sides:
                rows.append(loop)
            elif self._operands(rows, [*columns, loop]) == sides:
                columns.append(loop)
        return rows, columns


def check_width(member: Member) -> None:
    """Refuses a column loop that is wider than the one instruction that takes it."""
    matmul = member.matmul
    if matmul and not matmul.unit.has_fixed_width:
        width, limit = size_of(matmul.columns[:1]), matmul.unit.most_columns
        if width > limit:
            message = f"{matmul.unit.name} would span {width} columns, and the limit is {limit}"
            raise LimitError(message, matmul.span, "split the column loop", width, limit)


def with_lag(matmul: Matmul | None, directive: Directive, constants: Mapping[str, int]) -> Matmul | None:
    """A stage's matmul after its `lag` directive."""
    lag = integer(directive.args[0], constants)
    if lag == 0:
        return matmul
    if lag != 1:
        reason = f"a lag is 0 or 1, not {lag}"
    elif matmul and matmul.format.is_promoted:
        reason = "each chunk's sum is needed at once"
    elif matmul is None or not matmul.unit.is_async:
        reason = "only wgmma runs in the background"
    else:
        return replace(matmul, lag=lag, span=directive.span or matmul.span)
    raise ScheduleError(
        f"{subject(directive)} cannot lag: {reason}", directive.span, "use lag(1) with tensorize(wgmma)"
    )
