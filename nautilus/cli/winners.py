"""`nautilus tune --write`: a winner as a schedule block of the user's file. A comment on its first line marks it."""

import re
from dataclasses import replace
from pathlib import Path

from nautilus.api.arguments import Arguments
from nautilus.api.loading import variants_of
from nautilus.api.variants import Variants
from nautilus.api.winners import conditions_of, has_conditions_of, is_winner, is_winner_for, winner_mark
from nautilus.cli.saved import LINE_END, SavedText, edit_text
from nautilus.errors import ScheduleError, TuningError
from nautilus.lang.syntax.parser import parse, parse_schedules
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.records.lookup import ChosenSchedule
from nautilus.tuners.results import format_seconds

_COMMENT = re.compile(r"#[^\r\n]*")
_BRACE_OR_COMMENT = re.compile(rf"[{{}}]|{_COMMENT.pattern}")


def without_winners(variants: Variants) -> Variants:
    """A winner is complete, so a new search starts from what the user wrote."""
    blocks = tuple(block for block in variants.program.schedules if not is_winner(block))
    return Variants(replace(variants.program, schedules=blocks), variants.definition, variants.options)


def check_writable(path: Path, variants: Variants, arguments: Arguments) -> None:
    """Finds before a search what would keep its winner out of the file."""
    problem = variants.instance(arguments).problem
    written = variants.written(problem)
    block = _block(problem, Schedule(written.kernel, as_written=True), "")
    edited = _with_winner(SavedText.read(path), problem, block)
    try:
        _reloaded(edited, variants).written(problem)
    except ScheduleError as error:
        hint = "a winner would tie with it: delete its as_written(), or one of its conditions"
        own = [b.kernel.span for b in variants.program.schedules if has_conditions_of(b, problem)] or [error.span]
        raise TuningError("this schedule of yours already has the winner's conditions", own[0], hint) from None


def write_winner(path: Path, variants: Variants, arguments: Arguments) -> None:
    """Writes the schedule that calls now use, into the file as it is now."""
    instance = variants.instance(arguments)
    choice = variants.variant(instance).choice
    block, checked = _block(instance.problem, choice.schedule, _remark(choice)), set[tuple[str, ...]]()

    def edit(saved: SavedText) -> SavedText:
        edited = _with_winner(saved, instance.problem, block)
        words = tuple(_COMMENT.sub("", edited.text).split())
        if words not in checked:  # the check is slow, and a save that changed only comments needs no new one
            after = _reloaded(edited, variants)
            if after.variant(after.instance(arguments)).choice.module.source != choice.module.source:
                message = f"{path} is left as it was: it would not give the winner's code"
                raise TuningError(message, hint="was it just edited?")
            checked.add(words)
        return edited

    edit_text(path, edit)


def _reloaded(saved: SavedText, variants: Variants) -> Variants:
    return variants_of(parse(saved.text, str(saved.path)), variants.definition.name, variants.options)


def _remark(choice: ChosenSchedule) -> str:
    record = choice.record
    assert record is not None
    how = f"measured on {record.key.card}" if record.measured else "estimated"
    return f"{format_seconds(record.seconds)}, {how}"


def _block(problem: Problem, schedule: Schedule, remark: str) -> list[str]:
    """The lines of a winner."""
    facts = ", ".join(f"{name}={value}" for name, value in conditions_of(problem).items())
    (when,) = parse_schedules(f"schedule {schedule.kernel} {{ when({facts}) }}")
    first, *rest = print_schedule(replace(schedule, conditions=when.directives), problem).splitlines()
    return [f"{first}  {winner_mark(remark, problem)}", *rest]


def _with_winner(saved: SavedText, problem: Problem, block: list[str]) -> SavedText:
    """In the place of an earlier winner for the same problem, whose comments it keeps; else at the end."""
    text, end_of_line, (first, *rest) = saved.text, saved.line_end, block
    others = parse(text, str(saved.path)).schedules
    old = next((other.kernel.span for other in others if is_winner_for(other, problem)), None)
    if old is None:
        gap = end_of_line * (1 if text.endswith(("\n", "\r")) else 2)
        return replace(saved, text=text + gap + end_of_line.join([first, *rest, ""]))
    start = [0, *(match.end() for match in LINE_END.finditer(text))][old.line - 1]
    end, comments = _block_from(text, start)
    kept = [f"  {comment}" for comment in comments[1:] if comment.rstrip() != "# added"]
    return replace(saved, text=text[:start] + end_of_line.join([first, *kept, *rest]) + text[end:])


def _block_from(text: str, start: int) -> tuple[int, list[str]]:
    """Where it ends, and its comments."""
    depth, comments = 0, []
    for match in _BRACE_OR_COMMENT.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if match[0].startswith("#"):
            comments.append(match[0])
        elif not depth:
            return match.end(), comments
    raise AssertionError("a block that parses has an end")
