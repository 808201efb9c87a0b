"""Holes: decisions that are left open, by a user's `?` or by a rule."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from nautilus.errors import ScheduleError
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.syntax.schedule_ast import Directive, Hole, Site, Value
from nautilus.schedule.directives import Slot, check_number, slots
from nautilus.schedule.printer import print_value
from nautilus.schedule.schedule import as_value, integer, subject

Choice = int | str
_C = TypeVar("_C", int, str)


@dataclass
class Chooser:
    """Answers each question with the value given for it, or else with its default, and remembers what was asked."""

    given: Mapping[str, Choice] = field(default_factory=dict)
    asked: dict[str, tuple[Choice, ...]] = field(default_factory=dict)
    answers: dict[str, Choice] = field(default_factory=dict)
    forks: list[str] = field(default_factory=list)  # other ways to fuse or to multiply, with questions of their own
    stage_forks: list[str] = field(default_factory=list)  # forks that each place one stage otherwise
    has_matmul: bool = False  # otherwise the sketch's instruction made no difference
    taken: Sequence[str] = ()  # the forks that the sketch's name asks for
    untuned: Collection[str] = ()  # the stages whose holes keep their defaults

    def fork(self, ways: tuple[str, str], prefers_second: bool, is_worth: bool = True) -> bool:
        """Makes a choice that leads to other holes, and so to another sketch. Says whether the second way is taken.

        The search is told of the other way only if it `is_worth` a look.
        """
        is_second = ways[1] in self.taken or (prefers_second and ways[0] not in self.taken)
        if is_worth and not any(way in (*self.taken, *self.forks) for way in ways):
            self.forks.append(ways[0] if is_second else ways[1])
        return is_second

    def pick(self, name: str, choices: Sequence[_C], default: _C) -> _C:
        """Chooses a value for a hole. Where the wanted number is not among the choices, the nearest below serves."""
        wanted = self.answers.get(name, self.given.get(name, default))
        if wanted not in choices and not (isinstance(wanted, int) and isinstance(default, int)):
            wanted = default
        below = [x for x in choices if isinstance(x, int) and isinstance(wanted, int) and x <= wanted]
        answer = next((x for x in choices if x == wanted), max(below, default=choices[0]))
        is_tuned = len(choices) > 1 and name.partition(".")[0] not in self.untuned
        if is_tuned and name not in self.asked:
            self.asked[name], self.answers[name] = tuple(choices), answer
        return answer

    def decide(self, name: str, default: bool) -> bool:
        """Chooses yes or no for a hole."""
        return bool(self.pick(name, (0, 1), int(default)))


def _all_sites(directives: Sequence[Directive], algorithm: Algorithm) -> list[Value]:
    made = [Site(subject(directive), name.text) for directive in directives for name in directive.results]
    own = [
        Site(stage.name, index.name)
        for stage in reversed(algorithm.stages)
        for index in (*stage.axes, *(stage.reduction.ranges if stage.reduction else ()))
    ]
    return list(dict.fromkeys([*made, *own]))


def _options(hole: Hole, slot: Slot, sites: list[Value], constants: Mapping[str, int]) -> dict[Choice, Value]:
    values = hole.choices or (sites if slot.kind == "site" else [as_value(choice) for choice in slot.choices])
    if slot.kind != "number":
        return {print_value(value): replace(value, span=value.span or hole.span) for value in values}
    numbers = sorted({check_number(slot, integer(value, constants), value) for value in values})
    return {number: replace(as_value(number), span=hole.span) for number in numbers}


class _Occurrence(NamedTuple):
    """A hole, and where it stands."""

    name: str  # it starts with `?`; one that the user did not name is called after its place
    place: tuple[int, str]  # the number of its directive, and its position or keyword there
    slot: Slot
    hole: Hole


def _holes(directives: Sequence[Directive]) -> Iterator[_Occurrence]:
    for at, directive in enumerate(directives):
        for key, slot, value in slots(directive):
            if isinstance(value, Hole):
                name = value.name or f"{subject(directive)}.{directive.name}{at}.{key}"
                yield _Occurrence(f"?{name}", (at, key), slot, value)


def _common_options(
    holes: Sequence[_Occurrence], sites: list[Value], constants: Mapping[str, int]
) -> dict[str, dict[Choice, Value]]:
    """For each name, the choices that all holes of that name have. A bare `?name` takes those of its namesakes."""
    options: dict[str, dict[Choice, Value]] = {}
    for name, _, slot, hole in sorted(holes, key=lambda found: not found.hole.choices):
        own = _options(hole, slot, sites, constants)
        if name in options and not hole.choices and slot.kind == "number":
            own = {choice: value for choice, value in options[name].items() if isinstance(choice, int)}
        options[name] = {choice: value for choice, value in own.items() if choice in options.get(name, own)}
        if not options[name]:
            raise ScheduleError(f"the holes named {name} have no choice in common", hole.span)
    return options


def _answer(name: str, options: Mapping[Choice, Value], chooser: Chooser) -> Value:
    """The value for a hole. The default is the middle number, or the first word."""
    if numbers := [choice for choice in options if isinstance(choice, int)]:
        return options[chooser.pick(name, numbers, numbers[len(numbers) // 2])]
    words = list(map(str, options))
    return options[chooser.pick(name, words, words[0])]


def fill_holes(directives: Sequence[Directive], algorithm: Algorithm, chooser: Chooser) -> list[Directive]:
    """The directives, with the chooser's answer in place of each `?`."""
    holes = list(_holes(directives))
    if not holes:
        return list(directives)
    options = _common_options(holes, _all_sites(directives, algorithm), dict(algorithm.constants))
    filled = {found.place: _answer(found.name, options[found.name], chooser) for found in holes}
    return [
        replace(
            directive,
            args=tuple(filled.get((at, str(position)), arg) for position, arg in enumerate(directive.args)),
            options=tuple((key, filled.get((at, key.text), value)) for key, value in directive.options),
        )
        for at, directive in enumerate(directives)
    ]
