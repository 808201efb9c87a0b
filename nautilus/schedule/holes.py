"""Holes: decisions that are left open, by a user's `?` or by a rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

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
    forks: list[str] = field(
        default_factory=list
    )  # other ways to fuse or to multiply, which would lead to other questions
    has_matmul: bool = False  # otherwise the sketch's instruction made no difference
    taken: Sequence[str] = ()  # the forks that the sketch's name asks for

    def fork(self, ways: tuple[str, str], prefers_second: bool, is_worth: bool = True) -> bool:
        """A choice that leads to other holes, and so to another sketch. Says whether the second way is taken.

        The search is told of the other way only if it `is_worth` a look.
        """
        is_second = ways[1] in self.taken or (prefers_second and ways[0] not in self.taken)
        if is_worth and not any(way in (*self.taken, *self.forks) for way in ways):
            self.forks.append(ways[not is_second])
        return is_second

    def pick(self, name: str, choices: Sequence[_C], default: _C) -> _C:
        """Where the wanted number is not among the choices, the nearest below it serves."""
        wanted = self.answers.get(name, self.given.get(name, default))
        if wanted not in choices and not (isinstance(wanted, int) and isinstance(default, int)):
            wanted = default
        below = [x for x in choices if isinstance(x, int) and isinstance(wanted, int) and x <= wanted]
        answer = next((x for x in choices if x == wanted), max(below, default=choices[0]))
        if len(choices) > 1 and name not in self.asked:
            self.asked[name], self.answers[name] = tuple(choices), answer
        return answer

    def decide(self, name: str, default: bool) -> bool:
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


def fill_holes(directives: Sequence[Directive], algorithm: Algorithm, chooser: Chooser) -> list[Directive]:
    """A hole's name starts with `?`. One that the user did not name is called after its place."""
    found = [
        (at, key, slot, value)
        for at, directive in enumerate(directives)
        for key, slot, value in slots(directive)
        if isinstance(value, Hole)
    ]
    if not found:
        return list(directives)
    constants, sites = dict(algorithm.constants), _all_sites(directives, algorithm)
    names, options = [], dict[str, dict[Choice, Value]]()
    for at, key, _, hole in found:
        names.append(f"?{hole.name or f'{subject(directives[at])}.{directives[at].name}{at}.{key}'}")
    # Holes that list their choices come first: a bare `?name` takes those of its namesakes.
    for name, (_, _, slot, hole) in sorted(zip(names, found, strict=True), key=lambda pair: not pair[1][3].choices):
        own = _options(hole, slot, sites, constants)
        if name in options and not hole.choices and slot.kind == "number":
            own = {choice: value for choice, value in options[name].items() if isinstance(choice, int)}
        options[name] = {choice: value for choice, value in own.items() if choice in options.get(name, own)}
        if not options[name]:
            raise ScheduleError(f"the holes named {name} have no choice in common", hole.span)
    filled: dict[tuple[int, str], Value] = {}
    for name, (at, key, _, _) in zip(names, found, strict=True):
        numbers = [choice for choice in options[name] if isinstance(choice, int)]
        words = [choice for choice in options[name] if isinstance(choice, str)]
        answer = (
            chooser.pick(name, numbers, numbers[len(numbers) // 2]) if numbers else chooser.pick(name, words, words[0])
        )
        filled[at, key] = options[name][answer]
    return [
        replace(
            directive,
            args=tuple(filled.get((at, str(position)), arg) for position, arg in enumerate(directive.args)),
            options=tuple((key, filled.get((at, key.text), value)) for key, value in directive.options),
        )
        for at, directive in enumerate(directives)
    ]
