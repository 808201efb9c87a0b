"""Selects, from the schedule blocks of a file, the Schedule that serves one problem."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from nautilus.errors import ArgumentError, ScheduleError, suggest
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.dtypes import BOOL, DTYPES
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Var, as_int, substitute
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE
from nautilus.lang.syntax.schedule_ast import Directive, Formula, ScheduleBlock, Value, Word
from nautilus.schedule.alignment import alignment_of
from nautilus.schedule.directives import WHOLE_SCHEDULE, check_form
from nautilus.schedule.names import resolve_names
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.headroom import MIRRORED
from nautilus.schedule.schedule import Schedule, integer
from nautilus.schedule.size_sets import ALL_SIZES, SizeRange, SizeSet
from nautilus.targets import target_named

_Match = tuple[ScheduleBlock, SizeSet]
_NO_SIZES = SizeSet.of({"": SizeRange.of(1, 0)})


def check_blocks(blocks: Sequence[ScheduleBlock]) -> None:
    """Checks what needs no sizes: targets, and the form of each directive."""
    for block in blocks:
        _target_of(block)
        for directive in block.directives:
            check_form(replace(directive, args=()) if directive.name == "when" else directive)
        for value in (value for when in _named(block, "when") for value in when.args):
            if not (isinstance(value, Formula) and value.expr.dtype == BOOL):
                raise ScheduleError("a condition belongs here", value.span, "write it like when(T=bf16, M <= 16)")


def select(blocks: Sequence[ScheduleBlock], problem: Problem, sizes: Mapping[str, int] | None = None) -> Schedule:
    """The schedule of the most specific block that matches at these values of the dynamic sizes, or an empty one."""
    values = problem.values(sizes or {}) if any(map(_comparisons, blocks)) else {}
    return schedule_in(next((block for block, _ in ranked(blocks, problem, SizeSet.only(values))), None), problem)


def ranked(blocks: Sequence[ScheduleBlock], problem: Problem, within: SizeSet) -> list[_Match]:
    """The blocks that match at some of these dynamic sizes, each with those sizes, and before the blocks that it beats.

    They stay in the order of the file as far as that allows. Two that tie for some call are an error.
    """
    check_blocks(blocks)
    left = [(block, sizes_of(block, problem) & within) for block in blocks if has_options_for(block, problem)]
    left, found = [(block, sizes) for block, sizes in left if not sizes.is_empty], list[_Match]()

    def beats(first: _Match, second: _Match) -> bool:
        return first[1].meets(second[1]) and _is_more_specific(first[0], second[0], problem)

    while left:
        best = left.pop(next(at for at, x in enumerate(left) if not any(beats(other, x) for other in left)))
        for other, sizes in left:
            if not beats(best, (other, sizes)) and (best[1] & sizes).without(taken for _, taken in found):
                raise ScheduleError(
                    f"{other.kernel.text} has two schedules for this call; the other is at {best[0].kernel.span}",
                    other.kernel.span,
                    "remove one, or tell them apart with `on` or when(...)",
                )
        found.append(best)
    return found


def has_options_for(block: ScheduleBlock, problem: Problem) -> bool:
    """Whether a block is for this target, and all the `NAME=value` of its `when` hold."""
    options = (option for when in _named(block, "when") for option in when.options)
    return _target_of(block) in (None, problem.target.name) and all(_holds(*option, problem) for option in options)


def schedule_in(block: ScheduleBlock | None, problem: Problem) -> Schedule:
    """A block's directives, each with one subject, and with the names of this problem's stages."""
    if block is None:
        return Schedule(problem.algorithm.name)
    single = [
        replace(directive, subjects=(name,))
        for directive in block.directives
        if directive.name not in WHOLE_SCHEDULE
        for name in directive.subjects
    ]
    conditions = tuple(replace(when, subjects=()) for when in _named(block, "when"))
    directives = resolve_names(single, restructured(problem, single).algorithm)
    return Schedule(problem.algorithm.name, directives, conditions, bool(_named(block, "as_written")))


def sizes_of(block: ScheduleBlock, problem: Problem) -> SizeSet:
    """The values of the dynamic sizes at which the comparisons of a block's `when` hold."""
    return sizes_in(_named(block, "when"), problem)


def sizes_in(conditions: Sequence[Directive], problem: Problem) -> SizeSet:
    tests = (test for when in conditions for test in when.args if isinstance(test, Formula))
    return reduce(SizeSet.__and__, (_solutions(test, problem.algorithm) for test in tests), ALL_SIZES)


def as_conditions(sizes: SizeSet) -> list[Directive]:
    """The `when` that selects a set of sizes; none for all sizes."""
    return [Directive((), "when", tuple(map(Formula, sizes.tests)))] if sizes.ranges else []


def _named(block: ScheduleBlock, name: str) -> list[Directive]:
    return [directive for directive in block.directives if directive.name == name]


def _comparisons(block: ScheduleBlock) -> list[Formula]:
    return [test for when in _named(block, "when") for test in when.args if isinstance(test, Formula)]


def _solutions(test: Formula, algorithm: Algorithm) -> SizeSet:
    constants = {name: Const(int(value)) for name, value in algorithm.constants}
    known = [*constants, *algorithm.dynamic]
    for name in sorted(test.expr.free.difference(known)):
        raise ScheduleError(f"when(...) cannot compare {name}", test.span, suggest(name, known))
    if (found := _as_set(substitute(test.expr, constants))) is None:
        hint = "compare one dynamic size with a number, like M <= 16, M == 1 or M % 8 == 0"
        raise ScheduleError("a launch cannot choose by this condition", test.span, hint)
    return found


def _as_set(test: Expr) -> SizeSet | None:
    """The sizes at which a comparison holds, if they make a SizeSet."""
    assert isinstance(test, Op)
    if not test.free:
        return ALL_SIZES if simplify(test) is TRUE else _NO_SIZES
    relation, (left, right) = test.name, map(simplify, test.args)
    if not left.free:
        relation, left, right = MIRRORED.get(relation, relation), right, left
    match left, as_int(right):
        case Var(name), int(bound) if relation != "ne":
            least = {"gt": bound + 1, "ge": bound, "eq": bound}.get(relation, 0)
            most = {"lt": bound - 1, "le": bound, "eq": bound}.get(relation, MAX_DYNAMIC_SIZE)
            return SizeSet.of({name: SizeRange.of(least, most)})
        case Op("mod", (Var(name), Const(unit))), 0 if relation == "eq" and unit > 0:
            return SizeSet.of({name: SizeRange.of(unit=int(unit))})
    return None


def _precedence(block: ScheduleBlock) -> tuple[bool, int, bool]:
    """Orders blocks by their target, their number of conditions, and as_written(). All ranges of a size count once."""
    compared = {name for test in _comparisons(block) for name in test.expr.free}
    conditions = len(compared) + sum(len(when.options) for when in _named(block, "when"))
    return block.target is not None, conditions, bool(_named(block, "as_written"))


def _is_more_specific(block: ScheduleBlock, other: ScheduleBlock, problem: Problem) -> bool:
    """Whether a block goes before another. Where all else is equal, it does if its ranges lie inside the other's."""
    if _precedence(block) != _precedence(other):
        return _precedence(block) > _precedence(other)

    def ranges(block: ScheduleBlock) -> SizeSet:  # of the sizes that are fixed, too
        written = (_as_set(test.expr) or ALL_SIZES for test in _comparisons(block))
        return reduce(SizeSet.__and__, written, sizes_of(block, problem))

    return ranges(block) != ranges(other) and ranges(block).is_within(ranges(other))


def _target_of(block: ScheduleBlock) -> str | None:
    try:
        return target_named(block.target.text).name if block.target else None
    except ArgumentError as error:
        raise ScheduleError(error.message, block.target.span if block.target else None, error.hint) from None


def _holds(key: Word, value: Value, problem: Problem) -> bool:
    """Whether one `NAME=value` of a `when` holds for a problem."""
    algorithm = problem.algorithm
    types, constants = dict(algorithm.types), dict(algorithm.constants)
    if key.text in types:
        spellings = {name: dtype for dtype in DTYPES.values() for name in (dtype.name, dtype.numpy.name)}
        if not isinstance(value, Word) or value.text not in spellings:
            raise ScheduleError(f"{key.text} needs a type here", value.span, f"choose from: {', '.join(DTYPES)}")
        return types[key.text] == spellings[value.text]
    known = [*types, *constants, *algorithm.dynamic, "aligned"]
    if key.text not in known:
        raise ScheduleError(f"when(...) cannot test {key.text}", key.span, suggest(key.text, known))
    if not isinstance(value, Word | Formula):
        raise ScheduleError(f"{key.text} needs a whole number here", value.span)
    number = integer(value, constants)
    if key.text in constants or key.text in algorithm.dynamic:
        return constants.get(key.text) == number
    return number > 0 and alignment_of(problem) % number == 0
