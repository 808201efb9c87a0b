"""Divides a file into units that the compiler checks one by one: a def, the defs that it calls, and its schedules.

So an error in one def hides none in another, and an edit has only the units that it touches checked again.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from nautilus.errors import Span
from nautilus.lang.ir.graphs import reachable
from nautilus.lsp.outline import Item, Outline, Token, text_at


@dataclass(frozen=True)
class Piece:
    """The text of one item, and its place in the file."""

    text: str
    start: Span
    title: Span
    options: tuple[Span, ...]  # of its `# nautilus:` comments


@dataclass(frozen=True)
class Unit:
    """A def with all that it needs. Stray text, and the schedules of a def that is missing, are units too."""

    name: str
    own: Piece
    needed: tuple[Piece, ...]  # the defs that it calls, and others of its name
    blocks: tuple[Piece, ...]
    callees: frozenset[str]  # the defs that it calls, less any that call it in turn

    @cached_property
    def key(self) -> Hashable:
        """A key that is equal for units that differ only in their place in the file."""
        pieces = (self.own, *self.needed, *self.blocks)
        return tuple((piece.text, *map(marked, piece.options)) for piece in pieces)

    @property
    def file(self) -> str:
        return self.own.start.file


def marked(span: Span) -> str:
    """Returns the text that a span covers."""
    return span.line_text[span.column - 1 : span.column - 1 + span.length]


def laid_out(pieces: Iterable[Piece]) -> str:
    """Joins pieces into one text, with blanks that keep each at its line and column, so that errors point right."""
    parts, line, column = [], 1, 1
    for piece in sorted(pieces, key=lambda piece: (piece.start.line, piece.start.column)):
        lines = piece.start.line - line
        parts += ["\n" * lines, " " * (piece.start.column - (1 if lines else column)), piece.text]
        *above, last = piece.text.split("\n")
        line, column = piece.start.line + len(above), len(last) + (1 if above else piece.start.column)
    return "".join(parts)


def units_of(outline: Outline) -> dict[Item, Unit]:
    """Maps each item, other than the schedules of a def, to its unit. Callees come before their callers."""
    source, named, blocks = outline.source, defaultdict[str, list[Item]](list), defaultdict[str, list[Item]](list)

    def span(token: Token) -> Span:
        return source.span(token.start, token.end)

    def piece(item: Item) -> Piece:
        text = source.text[item.tokens[0].start : item.tokens[-1].end]
        return Piece(text, span(item.tokens[0]), span(item.title), tuple(map(span, item.options)))

    pieces = {item: piece(item) for item in outline.items}
    for item in (item for item in outline.items if item.name in outline.defs):
        (named if item.kind == "def" else blocks)[item.name].append(item)
    mentions = {
        name: [x for item in items for x in _called(item.tokens) if x in named] for name, items in named.items()
    }
    closures = {name: set(reachable(mentions, [name])) for name in named}
    units = {}
    for item in (item for item in outline.items if item not in blocks.get(item.name, ())):
        closure = sorted(closures.get(item.name, ()))
        needed = tuple(pieces[other] for name in closure for other in named[name] if other is not item)
        callees = frozenset(name for name in closure if item.name not in closures[name])
        schedules = tuple(pieces[block] for block in blocks.get(item.name, ()))
        units[item] = Unit(item.name, pieces[item], needed, schedules, callees)
    return dict(sorted(units.items(), key=lambda pair: len(pair[1].callees)))


def _called(tokens: Sequence[Token]) -> set[str]:
    return {token.text for at, token in enumerate(tokens) if text_at(tokens, at + 1) == "("}
