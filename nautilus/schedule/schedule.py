"""The Schedule form: directives for one kernel, each with one subject, and how their values are read and made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.errors import ScheduleError, suggest
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.expr import Const, Var
from nautilus.lang.syntax.schedule_ast import Directive, Formula, Site, Value, Word

Options = Mapping[str, int | str]


@dataclass(frozen=True)
class Schedule:
    kernel: str
    directives: tuple[Directive, ...] = ()
    conditions: tuple[Directive, ...] = ()  # its when(...)
    as_written: bool = False
    added: int = 0  # how many of the last directives came from completion


def subject(directive: Directive) -> str:
    return directive.subjects[0].text


def option(directive: Directive, name: str) -> Value | None:
    return next((value for key, value in directive.options if key.text == name), None)


def site_of(directive: Directive) -> Site:
    site = option(directive, "at") or directive.args[0]
    assert isinstance(site, Site)
    return site


def word(value: Value) -> str:
    assert isinstance(value, Word), value
    return value.text


def integer(value: Value, constants: Mapping[str, int]) -> int:
    """The value of a factor, which is a number, or arithmetic on the sizes that are known when compiling."""
    assert isinstance(value, Word | Formula), value
    expr = Var(value.text) if isinstance(value, Word) else value.expr
    for name in sorted(expr.free - constants.keys()):
        raise ScheduleError(f"{name} is not a size known at compile time", value.span, suggest(name, constants))
    try:
        return evaluate(expr, constants)
    except ValueError:
        raise ScheduleError("a factor must be a whole number", value.span, "use + - * // % min max") from None


def as_value(plain: int | str | Site) -> Value:
    return Formula(Const(plain)) if isinstance(plain, int) else Word(plain) if isinstance(plain, str) else plain


def with_options(directive: Directive, options: Options) -> Directive:
    """A directive with those of these options that it lacks."""
    missing = [(Word(key), as_value(value)) for key, value in options.items() if option(directive, key) is None]
    return replace(directive, options=(*directive.options, *missing))


def make(
    stage: str, name: str, /, *args: int | str | Site, results: Sequence[str] = (), **options: int | str | Site
) -> Directive:
    """A directive that no user wrote."""
    return Directive(
        (Word(stage),),
        name,
        tuple(map(as_value, args)),
        tuple((Word(key), as_value(value)) for key, value in options.items()),
        tuple(map(Word, results)),
    )
