"""Source text: decoding a file as its author saved it, and turning offsets into spans."""

import json
import os
import re
from bisect import bisect_right
from itertools import accumulate

from nautilus.errors import ProgramError, Span
from nautilus.lang.ir.limits import MAX_FILE_BYTES

BYTE_ORDER_MARK = "\ufeff"
COMMENT_HINT = "comments start with #"
NEARBY = 200  # characters searched on each side of an error, so that a very long line costs no more


class Source:
    """The text of a file, with plain line ends and no byte-order mark."""

    def __init__(self, text: str, file: str) -> None:
        if len(text) > MAX_FILE_BYTES:
            raise _too_large(file)
        self.text = text.removeprefix(BYTE_ORDER_MARK).replace("\r\n", "\n").replace("\r", "\n")
        self.file = file
        self.lines = self.text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self.lines[:-1])]

    def span(self, start: int, end: int) -> Span:
        """Returns the span between two offsets, cut at the end of its first line."""
        row = bisect_right(self._starts, start) - 1
        line, column = self.lines[row], start - self._starts[row]
        return Span(self.file, row + 1, column + 1, max(1, min(end - start, len(line) - column)), line)


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads a source file in whichever encoding it was saved."""
    try:
        with open(path, "rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ProgramError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise _too_large(os.fspath(path))
    # Bytes that do not decode become U+FFFD: harmless in a comment, and a located error anywhere else.
    return data.decode(encoding_of(data), errors="replace")


def encoding_of(data: bytes) -> str:
    """Detects UTF-8, UTF-16 or UTF-32.

    The name that it returns states the byte order, and leaves a byte-order mark in the decoded text.
    """
    name = json.detect_encoding(data).removesuffix("-sig")
    return f"{name}-{'le' if data[0] == 0xFF else 'be'}" if name in ("utf-16", "utf-32") else name


def _too_large(file: str) -> ProgramError:
    return ProgramError(f"{file} is larger than the limit of {MAX_FILE_BYTES:,} bytes")


def follows_slashes(span: Span) -> bool:
    """Whether only words lie between a `//` and this place, as in a comment."""
    before = span.line_text[max(0, span.column - NEARBY) : span.column - 1]
    return re.search(r"\s//[\w\s]*$", before) is not None and span.line_text[span.column - 1] not in ")]},"
