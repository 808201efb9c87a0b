"""Finds the directives of a schedule block from its tokens alone, so that it works while the block does not parse."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nautilus.lsp.outline import CLOSERS, OPENERS, Token, text_at
from nautilus.schedule.directives import FORMS, Slot


@dataclass
class Call:
    """A directive, as far as it has been typed."""

    subjects: Sequence[Token]
    name: Token
    arguments: list[list[Token]] = field(default_factory=lambda: [[]])  # the last may be empty
    results: Sequence[Token] = ()
    is_closed: bool = False

    @property
    def positional(self) -> list[list[Token]]:
        return [argument for argument in self.arguments if argument and text_at(argument, 1) != "="]

    @property
    def options(self) -> dict[str, list[Token]]:
        return {argument[0].text: argument[2:] for argument in self.arguments if text_at(argument, 1) == "="}

    def slot(self, position: int) -> Slot | None:
        """What belongs in the argument at this position."""
        form, argument = FORMS.get(self.name.text), self.arguments[position]
        if form is None:
            return None
        if text_at(argument, 1) == "=":
            return form.options.get(argument[0].text)
        if any(text_at(earlier, 1) == "=" for earlier in self.arguments[:position]):
            return None
        return form.args[position] if position < len(form.args) else form.more


class Block:
    """The directives among the tokens of a schedule item, or among its first ones."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.calls: list[Call] = []
        self.subjects: Sequence[Token] = ()  # the latest
        self.is_closed = False
        self._tokens = tokens
        at = next((at for at, token in enumerate(tokens) if token.text == "{"), len(tokens)) + 1
        while at < len(tokens) and not self.is_closed:
            if subjects := self._subjects(at):
                self.subjects, at = subjects, at + 2 * len(subjects)
            elif tokens[at].is_name and text_at(tokens, at + 1) == "(":
                self.calls.append(Call(self.subjects, tokens[at]))
                at = self._results(self._arguments(at + 2))
            else:
                self.is_closed, at = tokens[at].text == "}", at + 1

    def calls_of(self, subject: str) -> list[Call]:
        return [call for call in self.calls if any(token.text == subject for token in call.subjects)]

    def _names(self, at: int) -> list[Token]:
        """The names from a position on, with commas between them."""
        tokens, names = self._tokens, list[Token]()
        while at < len(tokens) and tokens[at].is_name and (not names or tokens[at - 1].text == ","):
            names.append(tokens[at])
            at += 2
        return names

    def _subjects(self, at: int) -> list[Token]:
        names = self._names(at)
        return names if text_at(self._tokens, at + 2 * len(names) - 1) == ":" else []

    def _arguments(self, start: int) -> int:
        """Reads the last call's arguments, to its `)` or to what cannot be one. Returns the position after them."""
        call, tokens, depth = self.calls[-1], self._tokens, 0
        for at in range(start, len(tokens)):
            token = tokens[at]
            is_directive = token.text in FORMS and text_at(tokens, at + 1) == "("
            if token.text == ";" or is_directive or self._subjects(at):
                return at
            depth += (token.text in OPENERS) - (token.text in CLOSERS)
            if depth < 0:
                call.is_closed = token.text == ")"
                return at + 1 if call.is_closed else at
            if token.text == "," and depth == 0:
                call.arguments.append([])
            else:
                call.arguments[-1].append(token)
        return len(tokens)

    def _results(self, at: int) -> int:
        if text_at(self._tokens, at) != "->":
            return at
        names = self._names(at + 1)
        if text_at(self._tokens, at + 2 * len(names)) in ("(", ":"):  # the last name starts something else
            names = names[:-1]
        self.calls[-1].results = names
        return at + max(2 * len(names), 1)
