"""Contractions, found by dependence: an index is a row or a column by which operands vary with it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import Expr, Op, Var, as_int, conjuncts, nodes, reads, substitute
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.operand_formats import formats, in_bytes
from nautilus.schedule.plan.plan import Matmul, Member
from nautilus.schedule.plan.thread_binding import ISSUERS, UNITS
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import Computation, Stages, extent_of, factors, product_of
from nautilus.schedule.schedule import integer, subject, word
from nautilus.targets import TARGETS

SHAPES = {"mma": (16, 8), "wgmma": (64, 8)}  # the smallest product: rows and columns
_OTHER_TYPES = (
    'tensorize(fma) serves any type; they also take two i8, u8 or fp8 operands, and f32 with math "split" or "tf32"'
)
_ROLES = ("row", "column", "reduction")


Varies = Callable[[Expr], bool]


@lru_cache(maxsize=256)
def varies_with(index: str, run: int = 1) -> Varies:
    """A test of whether an expression varies with the index; with a `run`, within each so many values of it."""
    if run == 1:
        return lambda expr: index in expr.free
    ranges, digits = Ranges({".low": (0, run - 1)}), {index: Var(index) * run + Var(".low")}
    return lambda expr: ".low" in ranges.simplify(substitute(expr, digits)).free


def shared_run(stage: Computation, index: str) -> int:
    """How many neighbouring values of an index share an operand, as heads share keys by K[h // 4]; or else 0."""
    divisors = {
        as_int(node.args[1]) or 1
        for node in nodes(stage.value)
        if isinstance(node, Op) and node.name == "floordiv" and node.args[0] is Var(index)
    }
    return min((divisor for divisor in divisors if divisor > 1), default=0)


def is_contraction(stage: Computation, by_row: Varies, by_column: Varies) -> bool:
    """Whether values of the reduction are reused both ways, in any semiring."""
    reducing = {r.name for r in stage.reduction.ranges} if stage.reduction else set()
    kinds = {(by_row(read), by_column(read)) for read in reads(stage.value) if not read.free.isdisjoint(reducing)}
    return kinds >= {(True, False), (False, True)}


def has_matmul(stage: Computation) -> bool:
    axes = [axis.name for axis in stage.axes if as_int(extent_of(axis)) != 1]
    return stage.reduction is not None and any(
        is_contraction(stage, varies_with(row, run or 1), varies_with(column))
        for row, column in permutations(axes, 2)
        for run in {0, shared_run(stage, row)}
    )


def operands(stage: Computation, by_row: Varies, by_column: Varies) -> tuple[Expr, Expr] | str:
    """The term as left * right, for tensor cores; or what stands in the way."""
    reduction, dtype = stage.reduction, stage.value.dtype
    term, divisors = stage.value, list[Expr]()
    while isinstance(term, Op) and term.name == "div" and term.args[0].dtype == dtype:
        term, divisors = term.args[0], [term.args[1], *divisors]
    # A product that belongs to one side stays whole, for its order may be what keeps it in range.
    parts = factors(term, lambda part: by_row(part) and by_column(part))
    if reduction is None or reduction.combine != "add" or len(parts) < 2:
        return "it is not a sum of products"
    if any(by_row(test) and by_column(test) for test in conjuncts(reduction.where)):
        return "its bounds or its condition vary with both the row and the column"
    on_right = list(map(by_column, parts))
    if not any(on_right):  # the columns are padding, or read nothing but padding
        on_right[max((at for at, part in enumerate(parts) if not by_row(part)), default=-1)] = True
    left, right = ([part for part, side in zip(parts, on_right, strict=True) if side == s] for s in (False, True))
    if not left or any(map(by_row, right)) or any(by_row(x) and by_column(x) for x in divisors):
        return "it needs one operand that does not vary with the column, and one that does not vary with the row"
    sides = [product_of(left, dtype), product_of(right, dtype)]
    for divisor in divisors:
        side = int(by_column(divisor))
        sides[side] = Op("div", (sides[side], divisor), dtype)
    return sides[0], sides[1]


def find_matmul(
    placed: Member, directive: Directive, problem: Problem, stages: Stages, ranges: Ranges
) -> Matmul | None:
    """What a `tensorize` means in this nest. FMA is what every reduction gets anyway, and owns no loop."""
    stage, nest, target = placed.stage, placed.nest, problem.target
    instruction, span = word(directive.args[0]), directive.args[0].span

    def refuse(reason: str, hint: str | None = "tensorize(fma) serves any reduction") -> ScheduleError:
        return ScheduleError(f"{stage.name} cannot use {instruction}: {reason}", span, hint)

    if stage.reduction is None:
        raise refuse("it has no reduction", "tensorize applies to a sum of products")
    if instruction == "fma":
        return None
    if instruction not in target.instructions:
        having = ", ".join(name for name, other in TARGETS.items() if instruction in other.instructions)
        raise refuse(f"{target.name} does not have it", f"it is on {having}; here there are fma and mma")
    for loop in placed.threaded:
        if UNITS[loop.level] < UNITS[ISSUERS[instruction]]:
            hint = f"bind it to {ISSUERS[instruction]}, or not at all"
            raise refuse(f"{loop.name} is bound to {loop.level}, and the instruction lays out its own threads", hint)
    spatial = [loop for loop in reversed(nest.loops) if not loop.level and not loop.reduces]
    inner = next((loop for loop in reversed(nest.loops) if not loop.level and loop.reduces), None)
    if len(spatial) < 2 or inner is None:
        raise refuse("it needs unbound loops for rows, columns and terms", "split the bound ones first")

    def by(*loops: Loop) -> Varies:
        names, is_single = {loop.id for loop in loops}, any(loop.size == 1 for loop in loops)
        return lambda expr: is_single or not names.isdisjoint(ranges.simplify(substitute(expr, placed.indices)).free)

    column, found = spatial[0], [operands(stage, by(row), by(spatial[0])) for row in spatial[1:]]
    for row, sides in zip(spatial[1:], found, strict=True):
        if isinstance(sides, str) or set(row.indices) & set(column.indices):
            continue
        possible = formats(*sides, stage.value.dtype, problem, stages)
        if not possible:
            raise refuse(f"its terms are {stage.value.dtype}, and tensor cores take f16 and bf16", _OTHER_TYPES)
        form = next((x for x in possible if (inner.size or 1) % x.terms == 0), possible[-1])
        units = (SHAPES[instruction][0], form.columns, form.terms)
        for loop, unit, role in zip((row, column, inner), units, _ROLES, strict=True):
            if loop.size is None or (loop.size % unit and loop is not row):
                extent = "an extent known only at run time" if loop.size is None else f"extent {loop.size}"
                raise refuse(f"its {role} loop {loop.name} has {extent}", f"split it by a multiple of {unit}")
        rows, columns = [row], [column]
        for loop in (x for x in spatial[1:] if x is not row and size_of([x]) > 1):
            if operands(stage, by(*rows, loop), by(*columns)) == sides:
                rows.append(loop)
            elif operands(stage, by(*rows), by(*columns, loop)) == sides:
                columns.append(loop)
        left, right = (in_bytes(side, stages) or side for side in sides) if form.dtype.bytes == 1 else sides
        return Matmul(instruction, tuple(rows), tuple(columns), inner, left, right, form, span)
    if column.size == 1 or all(row.size == 1 for row in spatial[1:]):
        raise refuse("it has a single row or a single column", "split that loop by 64, which pads it")
    raise refuse(next((sides for sides in found if isinstance(sides, str)), "no unbound loop runs along its rows"))


def with_lag(matmul: Matmul | None, directive: Directive, constants: Mapping[str, int]) -> Matmul | None:
    (value,) = directive.args
    lag = integer(value, constants)
    if lag == 0:
        return matmul
    if lag != 1 or matmul is None or matmul.instruction != "wgmma" or matmul.format.is_flushed:
        reason = "only wgmma runs in the background" if lag == 1 else f"a lag is 0 or 1, not {lag}"
        reason = "each chunk's sum is needed at once" if lag == 1 and matmul and matmul.format.is_flushed else reason
        raise ScheduleError(
            f"{subject(directive)} cannot lag: {reason}", directive.span, "use lag(1) with tensorize(wgmma)"
        )
    return replace(matmul, lag=lag, span=directive.span or matmul.span)
