"""Finds what a def declares from its tokens alone, so that it works while the def does not parse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nautilus.lang.ir.algorithm import updated_by
from nautilus.lang.ir.builtins import is_type_variable
from nautilus.lang.syntax.source import Source
from nautilus.lsp.outline import CLOSERS, OPENERS, Item, Token, text_at
from nautilus.lsp.reports import StageFacts


@dataclass(frozen=True)
class Declaration:
    """A name, where it is declared, and the text that shows what it is."""

    token: Token
    kind: str  # such as "input" or "size"
    text: str
    scope: range | None = None  # the offsets at which an index is visible


@dataclass(frozen=True)
class Statement:
    """One statement of a def."""

    tokens: Sequence[Token]
    targets: Sequence[Token]
    axes: Sequence[Token]
    reducing: Sequence[Declaration]  # the indices of all its reductions


class Declarations:
    """Finds the parameters, statements and indices of one def or helper."""

    def __init__(self, item: Item, source: Source) -> None:
        self._source, tokens = source, item.tokens
        body = _body_start(tokens)
        self.body_offset = tokens[body].end if body < len(tokens) else None
        self.signature = self._text(tokens[:body])
        self.parameters: dict[str, Declaration] = {}
        for parameter in self._parameters(tokens[2:body]):
            self.parameters.setdefault(parameter.token.text, parameter)
        rest = tokens[body + 1 :]
        starts = [0] if text_at(tokens, body) == "=" else _statement_starts(rest)
        parts = [rest[start:end] for start, end in zip(starts, [*starts[1:], len(rest)], strict=False)]
        limits = [*(part[0].start - 1 for part in parts[1:]), len(source.text)]
        self.statements: list[Statement] = []
        self.targets: dict[str, Declaration] = {}
        self.indices: list[Declaration] = []
        for part, limit in zip(parts, limits, strict=False):
            self._add(part, limit, has_left_side=text_at(tokens, body) == "{" and part[0].text != "assert")

    def visible_at(self, offset: int) -> dict[str, Declaration]:
        """Maps each name that is visible at an offset to its declaration.

        A statement hides the output that it defines, and an inner index hides an outer one.
        """
        indices = {x.token.text: x for x in self.indices if x.scope and offset in x.scope}
        return self.parameters | self.targets | indices

    def index_of(self, stage: str, name: str) -> Token | None:
        """Finds where an index of a stage's statement is declared."""
        own = (x for x in self.statements if any(target.text == stage for target in x.targets))
        indices = (index for x in own for index in (*x.axes, *(other.token for other in x.reducing)))
        return next((index for index in indices if index.text == name), None)

    def stages(self) -> dict[str, StageFacts]:
        """Guesses the stages from the tokens: one for each statement, with the loops of all its reductions."""
        found = {}
        for statement in self.statements:
            axes = tuple(dict.fromkeys(axis.text for axis in statement.axes))
            reducing = tuple(dict.fromkeys(x.token.text for x in statement.reducing if x.token.text not in axes))
            reads = frozenset(token.text for token in statement.tokens if token not in statement.targets)
            for name in (target.text for target in statement.targets):
                if self.targets[name].kind == "stage" or reducing or name in self.parameters:
                    found[name] = StageFacts(axes, reducing, reads)
        return found

    def _text(self, tokens: Sequence[Token]) -> str:
        return self._source.text[tokens[0].start : tokens[-1].end] if tokens else ""

    def _parameters(self, tokens: Sequence[Token]) -> Iterator[Declaration]:
        """Yields the parameters and outputs, and then each mention of a size or a type variable."""
        arrow = next((at for at, token in enumerate(tokens) if token.text == "->"), len(tokens))
        inputs, outputs = _listed(tokens[:arrow]), _listed(tokens[arrow + 1 :])
        for param in inputs:  # the tokens of a tensor are: its name, ":", its type, "[", and its shape
            kind = {"const": "const", "": "parameter"}.get(text_at(param, 2), "scalar")
            yield Declaration(param[0], "input" if text_at(param, 3) == "[" else kind, self._text(param))
        yield from (Declaration(param[0], "output", self._text(param)) for param in outputs)
        for param in (*inputs, *outputs):
            if text_at(param, 1) == ":" and is_type_variable(text_at(param, 2)):
                yield Declaration(param[2], "type variable", param[2].text)
            if text_at(param, 3) != "[":
                continue
            for at, token in enumerate(param[4:], 4):
                if token.is_name and text_at(param, at + 1) != "(":
                    yield Declaration(token, "size", token.text)

    def _add(self, tokens: Sequence[Token], limit: int, has_left_side: bool) -> None:
        """Records a statement and the names that it declares. Its indices are visible up to the offset `limit`."""
        left = tokens[: [token.text for token in tokens].index("=")] if has_left_side else []
        if text_at(left, 1) == "[":
            targets, axes = [left[0]], self._axes(left)
        else:
            targets, axes = [token for token in left if token.is_name], []
        is_table = text_at(tokens, len(left) + 1) == "["
        kind = "stage" if text_at(left, 1) == "[" else "table" if is_table else "value"
        for target in targets:
            self.targets.setdefault(target.text, Declaration(target, kind, self._text(left)))
        reducing = _reduction_indices(tokens, limit)
        self.indices += [*(Declaration(x, "index", x.text, range(tokens[0].start, limit + 1)) for x in axes), *reducing]
        self.statements.append(Statement(tokens, targets, axes, reducing))

    def _axes(self, left: Sequence[Token]) -> list[Token]:
        """Finds the indices that the left side of a statement declares."""
        if updated_by(left[0].text) is None:
            return [subscript[0] for subscript in _listed(left[1:])]
        # In an update, each new name on the left is an index.
        names = (x for at, x in enumerate(left) if x.is_name and text_at(left, at + 1) not in ("[", "("))
        new = [x for x in names if x.text not in self.parameters and x.text not in self.targets]
        return sorted({x.text: x for x in reversed(new)}.values(), key=lambda token: token.start)


def _body_start(tokens: Sequence[Token]) -> int:
    """The position of a def's `{`, or of a helper's `=`."""
    starts = (at for at, x in enumerate(tokens) if x.text == "{" or (x.text == "=" and text_at(tokens, at - 1) == ")"))
    return next(starts, len(tokens))


def _listed(tokens: Sequence[Token]) -> list[list[Token]]:
    """Splits a list at its commas, after any opening bracket, and keeps the parts that start with a name."""
    parts: list[list[Token]] = [[]]
    depth = 0
    for token in tokens[1:] if text_at(tokens, 0) in OPENERS else tokens:
        depth += token.nesting
        if depth < 0:
            break
        if token.text == "," and depth == 0:
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part and part[0].is_name]


def _statement_starts(tokens: Sequence[Token]) -> list[int]:
    """Finds each statement by its `=`. No expression holds `] =`, so that counts even after an unclosed bracket."""
    starts: list[int] = []
    opened: list[int] = []
    subscripted = 0  # the name before the last bracket that was closed
    for at, token in enumerate(tokens):
        start = at if token.text == "assert" else None
        if token.text in OPENERS:
            opened.append(at)
        elif token.text in CLOSERS:
            subscripted = opened.pop() - 1 if opened else -1
        elif token.text == "=" and text_at(tokens, at - 1) == "]":
            start = subscripted if subscripted >= 0 and tokens[subscripted].is_name else None
        elif token.text == "=" and not opened and at and tokens[at - 1].is_name:
            start = _first_target(tokens, at - 1)
        if start is not None:
            starts.append(start)
            opened.clear()
    return starts


def _first_target(tokens: Sequence[Token], last: int) -> int:
    """Goes back from the last name in `a, b, c =` to the first."""
    while last >= 2 and tokens[last - 1].text == "," and tokens[last - 2].is_name:
        last -= 2
    return last


def _reduction_indices(tokens: Sequence[Token], limit: int) -> list[Declaration]:
    """Finds the indices after each `for`, outermost first. Each is visible inside its reduction's brackets."""
    opened: list[tuple[int, list[Token]]] = [(tokens[0].start if tokens else 0, [])]
    closed: list[tuple[range, list[Token]]] = []
    for at, token in enumerate(tokens):
        before = text_at(tokens, at - 1)
        if token.text in OPENERS:
            opened.append((token.end, []))
        elif token.text in CLOSERS and opened[1:]:
            start, indices = opened.pop()
            closed.append((range(start, token.end), indices))
        elif token.is_name and (before == "for" or (before == "," and opened[-1][1])):
            opened[-1][1].append(token)
    closed += [(range(start, limit + 1), indices) for start, indices in opened]
    closed.sort(key=lambda pair: pair[0].start)
    return [Declaration(index, "index", index.text, scope) for scope, indices in closed for index in indices]
