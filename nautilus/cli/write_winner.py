"""`nautilus tune --write`: puts the winning schedule into the user's file, as a block that a comment marks.

No byte outside that block changes, whatever the file's encoding and line ends.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nautilus.api.arguments import Arguments
from nautilus.api.loading import variants_of
from nautilus.api.variants import Variants
from nautilus.api.winners import conditions_of, has_conditions_of, is_winner, is_winner_for, winner_mark
from nautilus.cli.saved_text import LINE_END, SavedText, edit_text
from nautilus.codegen.lower import lower
from nautilus.errors import ScheduleError, TuningError
from nautilus.lang.syntax.parser import parse, parse_schedules
from nautilus.schedule.alignment import narrowed
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.select import as_conditions, sizes_of
from nautilus.schedule.size_sets import ALL_SIZES, SizeSet
from nautilus.tuners.records.lookup import ChosenSchedule
from nautilus.tuners.results import format_seconds

_COMMENT = re.compile(r"#[^\r\n]*")
_BRACE_OR_COMMENT = re.compile(rf"[{{}}]|{_COMMENT.pattern}")


def without_winners(variants: Variants) -> Variants:
    """Drops the winners that earlier searches wrote.

    A winner leaves nothing to choose, so a new search starts from what the user wrote.
    """
    blocks = tuple(block for block in variants.program.schedules if not is_winner(block))
    return Variants(replace(variants.program, schedules=blocks), variants.definition, variants.options)


def check_writable(path: Path, variants: Variants, arguments: Arguments) -> None:
    """Raises, before a search starts, any error that would keep its winner out of the file."""
    bound = variants.bind_call(arguments)
    problem = bound.problem
    written = variants.written(problem, bound.sizes)
    block = _block(problem, Schedule(written.kernel, as_written=True), ALL_SIZES, "")
    edited = _with_winners(SavedText.read(path), problem, {ALL_SIZES: block})
    try:
        _reloaded(edited, variants).written(problem, bound.sizes)
    except ScheduleError as error:
        hint = "a winner would tie with it: delete its as_written(), or one of its conditions"
        own = [b.kernel.span for b in variants.program.schedules if has_conditions_of(b, problem)] or [error.span]
        raise TuningError("this schedule of yours already has the winner's conditions", own[0], hint) from None


def write_winner(path: Path, variants: Variants, arguments: Arguments) -> None:
    """Writes the schedule that calls now use into the file, on top of any edits since the search began.

    With dynamic sizes it writes a block for each version that was tuned.
    """
    bound = variants.bind_call(arguments).alone
    own = variants.variant(bound)
    siblings = (x for x in variants.versions(bound) if x.base is own.base)
    tuned = (x for x in siblings if x is own or x.choice.origin == "tuned")
    blocks = {x.version.ranges: _block(x.base, x.choice.schedule, x.version.ranges, _remark(x.choice)) for x in tuned}
    source, checked = lower(own.problem, own.choice.schedule).source, set[tuple[str, ...]]()

    def edit(saved: SavedText) -> SavedText:
        edited = _with_winners(saved, own.base, blocks)
        words = tuple(_COMMENT.sub("", edited.text).split())
        if words not in checked:  # the check is slow, and a save that changed only comments needs no new one
            after = _reloaded(edited, variants)
            variant = after.variant(after.bind_call(arguments).alone)
            if lower(narrowed(variant.base, own.lowered_for), variant.choice.schedule).source != source:
                message = f"{path} is left as it was: it would not give the winner's code"
                raise TuningError(message, hint="was it just edited?")
            checked.add(words)
        return edited

    edit_text(path, edit)


def _reloaded(saved: SavedText, variants: Variants) -> Variants:
    """Parses an edited text, and loads the same kernel from it with the same options."""
    return variants_of(parse(saved.text, str(saved.path)), variants.definition.name, variants.options)


def _remark(choice: ChosenSchedule) -> str:
    """Gives the winner's time and where it comes from, for the comment on its block."""
    assert choice.record is not None
    return f"{format_seconds(choice.record.seconds)}, {choice.record.provenance}"


def _block(problem: Problem, schedule: Schedule, ranges: SizeSet, remark: str) -> list[str]:
    """Prints a winner's schedule block, as lines."""
    facts = ", ".join(f"{name}={value}" for name, value in conditions_of(problem).items())
    (when,) = parse_schedules(f"schedule {schedule.kernel} {{ when({facts}) }}")
    conditions = (*when.directives, *as_conditions(ranges))
    first, *rest = print_schedule(replace(schedule, conditions=conditions), problem).splitlines()
    return [f"{first}  {winner_mark(remark, problem)}", *rest]


def _with_winners(saved: SavedText, problem: Problem, blocks: Mapping[SizeSet, list[str]]) -> SavedText:
    """Returns the text with these blocks in it.

    They replace the earlier winners that serve any of the same calls, and keep the user's comments in those. If there
    are none, they go at the end.
    """
    text, end_of_line = saved.text, saved.line_end
    first, *rest = "\n\n".join(map("\n".join, blocks.values())).split("\n")
    winners = (x for x in parse(text, str(saved.path)).schedules if is_winner_for(x, problem))
    old = [x.kernel.span for x in winners if any(map(sizes_of(x, problem).meets, blocks))]
    line_starts = [0, *(match.end() for match in LINE_END.finditer(text))]
    starts, kept = [line_starts[span.line - 1] for span in old if span], list[str]()
    if not starts:
        gap = end_of_line if text.endswith(("\n", "\r")) else 2 * end_of_line
        return replace(saved, text=text + gap + end_of_line.join([first, *rest, ""]))
    for start in reversed(starts):
        end, comments = _block_from(text, start)
        kept[:0] = [f"  {comment}" for comment in comments[1:] if comment.rstrip() != "# added"]
        if start == starts[0]:
            text = text[:start] + end_of_line.join([first, *kept, *rest]) + text[end:]
        else:
            text = text[:start] + text[end:].lstrip("\r\n")
    return replace(saved, text=text)


def _block_from(text: str, start: int) -> tuple[int, list[str]]:
    """Returns the offset at which the block that begins at `start` ends, and its comments."""
    depth, comments = 0, []
    for match in _BRACE_OR_COMMENT.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if match[0].startswith("#"):
            comments.append(match[0])
        elif not depth:
            return match.end(), comments
    raise AssertionError("a block that parses has an end")
