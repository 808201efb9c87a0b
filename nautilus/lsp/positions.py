"""Converts between an editor's positions and the compiler's offsets and spans.

An editor counts in the code units that it agreed on, and may send a byte-order mark. The compiler counts characters
without that mark. Both end lines at LF, CRLF and CR only, whereas pygls also does at form feeds and the like.
"""

import re
from bisect import bisect_right
from itertools import accumulate

from lsprotocol.types import Position, Range
from pygls.workspace import PositionCodec

from nautilus.errors import Span
from nautilus.lang.syntax.source import BYTE_ORDER_MARK, Source


class Positions:
    """The positions of one version of a document."""

    def __init__(self, sent: str, source: Source, codec: PositionCodec) -> None:
        self._source, self._units = source, codec.client_num_units
        self._mark = self._units(BYTE_ORDER_MARK) if sent.startswith(BYTE_ORDER_MARK) else 0
        self._starts = [0, *(found.end() for found in re.finditer("\n", source.text))]

    def offset(self, position: Position) -> int:
        """Converts a position to an offset. One beyond the end of its line, or of the text, means that end."""
        if position.line >= len(self._starts):
            return len(self._source.text)
        ends = list(accumulate(map(self._units, self._source.lines[position.line])))
        wanted = position.character - (self._mark if position.line == 0 else 0)
        return self._starts[position.line] + bisect_right(ends, wanted)

    def of_span(self, span: Span) -> Range:
        row, first = span.line - 1, span.column - 1
        return Range(self._position(row, first), self._position(row, first + span.length))

    def between(self, start: int, end: int) -> Range:
        """The range between two offsets on one line."""
        row = bisect_right(self._starts, start) - 1
        return Range(*(self._position(row, offset - self._starts[row]) for offset in (start, end)))

    def _position(self, row: int, column: int) -> Position:
        return Position(row, self._units(self._source.lines[row][:column]) + (self._mark if row == 0 else 0))
