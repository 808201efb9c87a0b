"""Cuts any text, however broken, into tokens, and those into defs and schedule blocks."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nautilus.lang.ir.builtins import KEYWORDS
from nautilus.lang.syntax.source import Source

_NAME = re.compile(r"[^\W\d]\w*(?:'\w*)?")
_TOKEN = re.compile(
    rf'#.*|"[^"\n]*"|\?\w*|{_NAME.pattern}|\d\w*(?:\.(?!\.)\w*)?|->|\.\.|[<>=!]=|\S'  # a number is only passed over
)
_OPTIONS = re.compile(r"#\s*nautilus:")
OPENERS, CLOSERS = ("(", "[", "{"), (")", "]", "}")


class Token(NamedTuple):
    """A word or a sign, and its offset in the text."""

    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_name(self) -> bool:
        return _NAME.fullmatch(self.text) is not None and self.text not in KEYWORDS

    @property
    def nesting(self) -> int:
        """How it changes the depth of brackets: by 1, -1 or 0."""
        if self.text in OPENERS:
            return 1
        return -1 if self.text in CLOSERS else 0


def text_at(tokens: Sequence[Token], at: int) -> str:
    """Returns the text of the token at a position, or an empty string beyond either end."""
    return tokens[at].text if 0 <= at < len(tokens) else ""


@dataclass(eq=False)
class Item:
    """A def, a helper or a schedule block, up to the start of the next. Text before the first is `stray`."""

    kind: Literal["def", "schedule", "stray"]
    tokens: list[Token]
    options: list[Token] = field(default_factory=list)  # what follows `# nautilus:` in comments above it or inside it

    @property
    def title(self) -> Token:
        """Its name, or its first token while it has none."""
        return self.tokens[1] if self.name else self.tokens[0]

    @property
    def name(self) -> str:
        return self.tokens[1].text if self.kind != "stray" and self.tokens[1:] and self.tokens[1].is_name else ""

    def before(self, offset: int) -> list[Token]:
        """Its tokens that end at or before an offset."""
        return self.tokens[: bisect_right(self.tokens, offset, key=lambda token: token.end)]


class Outline:
    """A file as a list of items, each with its tokens."""

    def __init__(self, source: Source) -> None:
        self.source = source
        found = [Token(match[0], match.start()) for match in _TOKEN.finditer(source.text)]
        self._comments = [token for token in found if token.text.startswith("#")]
        self.items = _items([token for token in found if not token.text.startswith("#")], source.text)
        self.defs = {item.name: item for item in reversed(self.items) if item.kind == "def" and item.name}
        last_lines = [self.line_of(item.tokens[-1]) for item in self.items]
        for comment in self._comments:
            mark, at = _OPTIONS.match(comment.text), bisect_left(last_lines, self.line_of(comment))
            if mark and at < len(self.items):
                self.items[at].options.append(Token(comment.text[mark.end() :], comment.start + mark.end()))

    def line_of(self, token: Token) -> int:
        return self.source.span(token.start, token.end).line

    def item_at(self, offset: int) -> Item | None:
        """The last item that starts at or before an offset."""
        at = bisect_right(self.items, offset, key=lambda item: item.tokens[0].start)
        return self.items[at - 1] if at else None

    def name_at(self, offset: int) -> Token | None:
        """The name that an offset is in, or at either end of."""
        item = self.item_at(offset)
        return next((x for x in item.tokens if x.start <= offset <= x.end and x.is_name), None) if item else None

    def is_in_comment(self, offset: int) -> bool:
        return any(comment.start < offset <= comment.end for comment in self._comments)


def _items(tokens: Sequence[Token], text: str) -> list[Item]:
    """Groups tokens into items."""
    items: list[Item] = []
    depth = 0
    for at, token in enumerate(tokens):
        if _starts_item(tokens, at, depth, text):
            items.append(Item("def" if token.text == "def" else "schedule", []))
            depth = 0
        elif not items:
            items.append(Item("stray", []))
        items[-1].tokens.append(token)
        depth += token.nesting
    return items


def _starts_item(tokens: Sequence[Token], at: int, depth: int, text: str) -> bool:
    """Whether a token starts an item, even after an unclosed one. Inside a def, `schedule` may be a user's name."""
    token = tokens[at]
    if token.text not in ("def", "schedule"):
        return False
    follows_an_item = text_at(tokens, at - 1) in ("", "}")
    if depth <= 0 and (follows_an_item or text[token.start - 1] == "\n"):
        return True
    follows = ("(",) if token.text == "def" else ("{", "on")
    return text_at(tokens, at + 2) in follows and tokens[at + 1].is_name
