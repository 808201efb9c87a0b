"""What the commands print. Everything that may hold a user's text is printed plainly, never as rich markup."""

import json
import math
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import typer

from nautilus.errors import PLEASE_REPORT, CompilerBug, NautilusError

JSON_FORMAT = 1
INTERRUPTED = 130  # the status, as a shell reports Ctrl-C


def warn(message: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def print_error(error: NautilusError) -> None:
    """Prints an error as a compiler does. One with a place already has the word "error" after that place."""
    print(error if error.span else f"error: {error}", file=sys.stderr)


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lays out rows in columns.

    Control characters are escaped, since a stranger's file may hold some that must not reach the terminal.
    """
    cells = [["".join(c if c.isprintable() else ascii(c)[1:-1] for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def finish(as_json: bool, facts: Mapping[str, object], text: str, status: int = 0) -> None:
    """Prints a command's result, as JSON facts or as text, and exits if the status is not 0."""
    if as_json:
        print(json.dumps(_finite({"format": JSON_FORMAT, "ok": status == 0, **facts}), indent=2))
    elif text:
        print(text.rstrip("\n"))
    if status:
        raise typer.Exit(status)


def describe(error: NautilusError) -> dict[str, object]:
    """Returns an error as it appears in JSON output."""
    span = error.span
    place = {"file": span.file, "line": span.line, "column": span.column} if span else {}
    return {"kind": type(error).__name__, "message": error.message, "hint": error.hint, **place}


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Turns a user's mistake into its message and status 1, and warnings into plain lines."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(message)
        try:
            try:
                yield
            except MemoryError:
                raise NautilusError("this machine has too little memory for these sizes") from None
        except NautilusError as error:
            print_error(error)
            finish(as_json, {"error": describe(error)}, "", status=1)
        except CompilerBug as bug:
            traceback.print_exc()
            print(f"error: {PLEASE_REPORT}", file=sys.stderr)
            finish(as_json, {"error": {"kind": "CompilerBug", "message": str(bug), "hint": None}}, "", status=1)


def _finite(value: object) -> object:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
