"""Selects, from the schedule blocks of a file, the Schedule that serves one problem."""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.errors import ArgumentError, ScheduleError, suggest
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.syntax.schedule_ast import Directive, Formula, ScheduleBlock, Value, Word
from nautilus.schedule.alignment import alignment_of
from nautilus.schedule.directives import WHOLE_SCHEDULE, check_form
from nautilus.schedule.names import resolve_names
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.schedule import Schedule, integer
from nautilus.targets import target_named


def check_blocks(blocks: Sequence[ScheduleBlock]) -> None:
    """Checks what needs no sizes: targets, and the form of each directive."""
    for block in blocks:
        _target_of(block)
        for directive in block.directives:
            check_form(directive)


def select(blocks: Sequence[ScheduleBlock], problem: Problem) -> Schedule:
    """The matching block that says most: by its target, its conditions, then as_written(). Else an empty one."""
    check_blocks(blocks)
    matching = [
        block
        for block in blocks
        if _target_of(block) in (None, problem.target.name)
        and all(_holds(key, value, problem) for when in _named(block, "when") for key, value in when.options)
    ]
    if not matching:
        return Schedule(problem.algorithm.name)
    *others, block = sorted(matching, key=_precedence)
    if others and _precedence(others[-1]) == _precedence(block):
        raise ScheduleError(
            f"{block.kernel.text} has two schedules for this call; the other is at {others[-1].kernel.span}",
            block.kernel.span,
            "remove one, or tell them apart with `on` or when(...)",
        )
    single = [
        replace(directive, subjects=(name,))
        for directive in block.directives
        if directive.name not in WHOLE_SCHEDULE
        for name in directive.subjects
    ]
    conditions = tuple(replace(when, subjects=()) for when in _named(block, "when"))
    directives = resolve_names(single, restructured(problem, single).algorithm)
    return Schedule(problem.algorithm.name, directives, conditions, bool(_named(block, "as_written")))


def _named(block: ScheduleBlock, name: str) -> list[Directive]:
    return [directive for directive in block.directives if directive.name == name]


def _precedence(block: ScheduleBlock) -> tuple[bool, int, bool]:
    conditions = sum(len(when.options) for when in _named(block, "when"))
    return block.target is not None, conditions, bool(_named(block, "as_written"))


def _target_of(block: ScheduleBlock) -> str | None:
    try:
        return target_named(block.target.text).name if block.target else None
    except ArgumentError as error:
        raise ScheduleError(error.message, block.target.span if block.target else None, error.hint) from None


def _holds(key: Word, value: Value, problem: Problem) -> bool:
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
