"""Finds the directives of a schedule block from its tokens alone, so that it works while the block does not parse."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nautilus.lsp.outline import Token, text_at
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

    @property
    def loops(self) -> list[str]:
        """The names of the loops among its arguments."""
        return self.loops_before(len(self.arguments))

    def loops_before(self, position: int) -> list[str]:
        slots = ((argument, self.slot(at)) for at, argument in enumerate(self.arguments[:position]))
        return [argument[0].text for argument, slot in slots if argument and slot and slot.kind == "loop"]

    def slot(self, position: int) -> Slot | None:
        """Returns what the directive takes as the argument at this position, if it takes any."""
        form, argument = FORMS.get(self.name.text), self.arguments[position]
        if form is None:
            return None
        if text_at(argument, 1) == "=":
            return form.options.get(argument[0].text)
        if any(text_at(earlier, 1) == "=" for earlier in self.arguments[:position]):
            return None
        return form.args[position] if position < len(form.args) else form.more


class Block:
    """Parses the directives of a schedule block. The tokens may stop anywhere, as they do at the cursor."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.calls: list[Call] = []
        self.subjects: Sequence[Token] = ()  # the stages before the last colon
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
        """Reads a list of names with commas between them, from a position on."""
        tokens, names = self._tokens, list[Token]()
        while at < len(tokens) and tokens[at].is_name and (not names or tokens[at - 1].text == ","):
            names.append(tokens[at])
            at += 2
        return names

    def _subjects(self, at: int) -> list[Token]:
        """Reads the names of `A, B:` at a position, or none if no colon follows them."""
        names = self._names(at)
        return names if text_at(self._tokens, at + 2 * len(names) - 1) == ":" else []

    def _arguments(self, start: int) -> int:
        """Reads the last call's arguments, and returns the position after them.

        They end at its `)`, or at a token that cannot be part of an argument.
        """
        call, tokens, depth = self.calls[-1], self._tokens, 0
        for at in range(start, len(tokens)):
            token = tokens[at]
            is_directive = token.text in FORMS and text_at(tokens, at + 1) == "("
            if token.text == ";" or is_directive or self._subjects(at):
                return at
            depth += token.nesting
            if depth < 0:
                call.is_closed = token.text == ")"
                return at + 1 if call.is_closed else at
            if token.text == "," and depth == 0:
                call.arguments.append([])
            else:
                call.arguments[-1].append(token)
        return len(tokens)

    def _results(self, at: int) -> int:
        """Reads the last call's `-> a, b`, if it has one, and returns the position after that."""
        if text_at(self._tokens, at) != "->":
            return at
        names = self._names(at + 1)
        if text_at(self._tokens, at + 2 * len(names)) in ("(", ":"):  # the last name starts something else
            names = names[:-1]
        self.calls[-1].results = names
        return at + max(2 * len(names), 1)
