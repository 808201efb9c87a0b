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
    """An integer, or integer arithmetic on names, each of which is a Var."""

    expr: Expr
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Site:
    """`C.jo`, and also `block.x`."""

    stage: str
    loop: str
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Hole:
    """`?`, `?name`, `?{a, b}` or `?name{a, b}`."""

    name: str = ""
    choices: tuple["Value", ...] = ()
    span: Span | None = field(default=None, compare=False)


Value = Word | Formula | Site | Hole


@dataclass(frozen=True)
class Directive:
    subjects: tuple[Word, ...]  # the latest `A, B:` before it; none if there was none
    name: str
    args: tuple[Value, ...] = ()
    options: tuple[tuple[Word, Value], ...] = ()
    results: tuple[Word, ...] = ()
    span: Span | None = field(default=None, compare=False)  # of its name


@dataclass(frozen=True)
class ScheduleBlock:
    kernel: Word
    target: Word | None
    directives: tuple[Directive, ...]
