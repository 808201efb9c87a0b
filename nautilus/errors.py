"""The errors of Nautilus. Every mistake of a user is a NautilusError, which can point at its place in the source."""

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

PLEASE_REPORT = "this is a bug in Nautilus, and no mistake of yours; please report it"
_CONTEXT = 80  # characters shown on each side of the caret, on a very long line
_MOST_LISTED = 20  # names in a hint


@dataclass(frozen=True)
class Span:
    """A stretch of one line of a source file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    length: int
    line_text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """Returns the source line, with carets under this span on a second line."""
        text = "".join(c if c.isprintable() else " " for c in self.line_text)
        start = self.column - 1
        before, rest = text[max(0, start - _CONTEXT) : start].lstrip(), text[start : start + 2 * _CONTEXT].rstrip()
        return f"    {before}{rest}\n    {' ' * _width(before)}{'^' * max(1, _width(rest[: self.length]))}"


def _width(text: str) -> int:
    """Counts the terminal columns that a text takes. Wide East Asian characters take two."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


class NautilusError(Exception):
    """A mistake in a program, a schedule or a call: the cause, where it is, and what would work."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message, span, hint)
        self.message, self.span, self.hint = message, span, hint

    def __str__(self) -> str:
        lines = [f"{self.span}: error: {self.message}", self.span.excerpt()] if self.span else [self.message]
        return "\n".join([*lines, f"  {self.hint}"] if self.hint else lines)


class ProgramError(NautilusError):
    """The text does not parse, or its algorithm is wrong: names, types, extents or bounds."""


class ScheduleError(NautilusError):
    """A schedule is illegal."""


class LimitError(ScheduleError):
    """A schedule needs more of something than the hardware has."""

    def __init__(
        self, message: str, span: Span | None = None, hint: str | None = None, needed: float = 1, limit: float = 0
    ) -> None:
        super().__init__(message, span, hint)
        self.needed, self.limit = needed, limit


class ArgumentError(NautilusError):
    """A call has the wrong arrays, sizes, scalars or options."""


class DeviceError(NautilusError):
    """A GPU or a tool is missing, or a kernel failed on it."""


class FailedAssertion(NautilusError, RuntimeError):
    """An `assert` of a def is false, in the emulator or in the reference."""


class TuningError(NautilusError):
    """A search could not start or found nothing, or a tuning record is unreadable."""


class CompilerBug(Exception):
    """A form failed its verifier, or generated code did not compile.

    It is never the user's fault, and no search catches it.
    """


def suggest(name: str, known: Iterable[str]) -> str | None:
    """Returns a hint for a misspelt name: the nearest of the known names, or else a list of them."""
    names = list(dict.fromkeys(known))
    near = [n for n in names if n.lower() == name.lower()] or difflib.get_close_matches(name, names, n=1)
    if near:
        return f"did you mean {near[0]}?"
    shown = names if len(names) <= _MOST_LISTED else [*names[:_MOST_LISTED], "..."]
    return f"choose from: {', '.join(shown)}" if names else None
