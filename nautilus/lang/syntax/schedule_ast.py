"""Schedules as written: the syntax tree of a `schedule` block. Their meaning is in `nautilus.schedule`."""

from dataclasses import dataclass, field

from nautilus.errors import Span
from nautilus.lang.ir.expr import Expr


@dataclass(frozen=True)
class Word:
    """A name: of a stage, a loop, a size, a type or a choice."""

    text: str
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Formula:
    """An integer, or integer arithmetic on names, each of which is a Var. In `when`, a comparison of two such."""

    expr: Expr
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Site:
    """A loop of a stage, such as `C.jo`. A level of the hardware, such as `block.x`, is written the same way."""

    stage: str
    loop: str
    span: Span | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.stage}.{self.loop}"


@dataclass(frozen=True)
class Hole:
    """A value that is left to the tuner: `?`, `?name`, `?{a, b}` or `?name{a, b}`."""

    name: str = ""
    choices: tuple["Value", ...] = ()
    span: Span | None = field(default=None, compare=False)


Value = Word | Formula | Site | Hole


@dataclass(frozen=True)
class Directive:
    """One line of a schedule: its name, its arguments, and the names that it gives to new loops."""

    subjects: tuple[Word, ...]  # the latest `A, B:` before it; none if there was none
    name: str
    args: tuple[Value, ...] = ()
    options: tuple[tuple[Word, Value], ...] = ()
    results: tuple[Word, ...] = ()
    span: Span | None = field(default=None, compare=False)  # of its name


@dataclass(frozen=True)
class ScheduleBlock:
    """The directives for one kernel, on one target or on all."""

    kernel: Word
    target: Word | None
    directives: tuple[Directive, ...]
