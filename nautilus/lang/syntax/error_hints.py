"""Explains syntax errors. It recognizes habits from other languages, and characters that only look right."""

import re
import unicodedata

from lark import UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from nautilus.errors import ProgramError, Span
from nautilus.lang.syntax.source import COMMENT_HINT, NEARBY, Source, follows_slashes

# Tried in order on the code near the error. The first group is what the caret marks.
_HABITS = (
    (r"(/\*)", "/* */ is not a comment", COMMENT_HINT),
    (r"(?:^|[{};,]\s*|^\s+)(//)", "// is floor division, not a comment", COMMENT_HINT),
    (r"(//)\s*\w+[ \t]+(?!(?:if|else|for|and|or)\b)\w", "// is floor division, not a comment", COMMENT_HINT),
    (r"((?:[-+*/%&|^]|<<|>>)=)", "{} cannot update a stage: each is defined once", "write Y[i] = sum(X[i, k] for k)"),
    (r"(&&)", "there is no operator &&", "write `and`"),
    (r"(\|\|)", "there is no operator ||", "write `or`"),
    (r"(!)(?!=)", "there is no operator !", "write `not`"),
    (r"\bin\s+(range)\s*\(", "there is no range()", "write `for k < n` or `for k in lo..hi`"),
    (r"\](\[)", "subscripts share one pair of brackets", "write X[i, j]"),
    (
        r"(?<![\w.])((?!0[xX])\d+\.?\d*(?:[eE][-+]?\d+)?[fFuUlL]+)\b",
        "a number takes no suffix",
        "cast it, as in f32(1)",
    ),
    (r"(?:^|[{;])\s*(return)\b", "there is no return", "name the output after -> and define it: Y[i] = ..."),
    (r"\[[^\[\]()]*(:)[^\[\]()]*\]", "there are no slices", "name an index for each axis: X[i, j]"),
    (r"\b(?:np|numpy|torch|math|jnp|tl)(\.)[^\W\d]\w*\(", "functions have no prefix", "write exp(x), not np.exp(x)"),
    (r"\s(@)\s", "there is no operator @", "write sum(A[i, k] * B[k, j] for k)"),
)
_LOOKALIKES = {
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "-"),
    **dict.fromkeys("\u00d7\u00b7\u2217\u22c5", "*"),
    **dict(zip("\u00f7\u3001\u3002\u3010\u3011", "/,.[]", strict=True)),
    **{"\u2264": "<=", "\u2265": ">=", "\u2260": "!=", "\u2192": "->", "\u221e": "inf"},
    **dict.fromkeys("\u2019\u2032", "'"),
}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_TERMINALS = {
    **{"NAME": "a name", "NUMBER": "a number", "MESSAGE": "a message", "ASSERT": "assert"},
    **{"DEF": "def", "SCHEDULE": "schedule", "ELSE": "else", "FOR": "for"},
    **{"RPAR": ")", "RSQB": "]", "RBRACE": "}", "LPAR": "(", "LSQB": "[", "LBRACE": "{"},
    **{"COMMA": "a comma", "COLON": ":", "EQUAL": "=", "_ARROW": "->", "_DOTS": ".."},
}


def diagnose(error: UnexpectedInput, source: Source) -> ProgramError:
    """Turns one of Lark's errors into a located error with a hint."""
    token = error.token if isinstance(error, UnexpectedToken) else None
    at_end = token is not None and token.type == "$END"
    start = (token.end_pos or 0) - 1 if token is not None and at_end else error.pos_in_stream or 0
    found = source.text[start : start + 1] if token is None or at_end else str(token)
    span = source.span(start, start + len(found))
    if habit := _habit(source, span):
        return habit
    if isinstance(error, UnexpectedCharacters):
        return _character(found, span)
    assert isinstance(error, UnexpectedToken)
    accepted = error.accepts or error.expected
    opened = _unclosed(source.text[: start + 1 if at_end else start])
    if opened is not None:
        bracket, place = source.text[opened], source.span(opened, opened + 1)
        is_wrong_closer = found in _CLOSERS.values() and found != _CLOSERS[bracket]
        starts_line = bracket != "{" and place.line < span.line and not span.line_text[: span.column - 1].strip()
        if at_end or (_is_accepted(_CLOSERS[bracket], accepted) and (is_wrong_closer or starts_line)):
            until = "the end of the file" if at_end else f"the {found} on line {span.line}"
            return ProgramError(f"this {bracket} is not closed", place, f"add {_CLOSERS[bracket]} before {until}")
    message = "the file ends too soon" if at_end else f"{found} is not expected here"
    return ProgramError(message, span, _expectation(found, accepted))


def _is_accepted(text: str, accepted: set[str]) -> bool:
    return any(_TERMINALS.get(terminal) == text for terminal in accepted)


def _expectation(found: str, accepted: set[str]) -> str:
    """Returns a hint on what could stand in place of the token that was found."""
    if found.startswith("?") and "PLUS" in accepted:
        return "a choice is written `a if condition else b`; holes belong in schedules"
    if found == "[" and "NUMBER" in accepted:
        return "a table has one axis, and is a statement of its own: Level = [-1.0, 0.5]"
    if "NUMBER" in accepted:
        return "expected an expression"
    if found == "=" and "PLUS" in accepted and "NAME" not in accepted:
        return "compare with ==; the axes of a stage are plain names"
    choices = [text for terminal, text in _TERMINALS.items() if terminal in accepted]
    if "PLUS" in accepted:
        choices = ["an operator", *(text for text in choices if text not in ("(", "["))]
    if len(choices) > 1:
        return f"expected {', '.join(choices[:-1])} or {choices[-1]}"
    return f"expected {choices[0]}" if choices else "remove it"


def _habit(source: Source, span: Span) -> ProgramError | None:
    """Looks near an error for a habit from another language.

    A line break ends no statement, so the cause may be on the last line of code before the error.
    """
    earlier = (row for row in range(span.line - 1, 0, -1) if source.lines[row - 1].partition("#")[0].strip())
    for row in (next(earlier, span.line), span.line):
        line = source.lines[row - 1]
        start = max(0, span.column - NEARBY) if row == span.line else max(0, len(line) - NEARBY)
        code = line.partition("#")[0][: start + 2 * NEARBY]
        for pattern, message, hint in _HABITS:
            match = re.compile(pattern).search(code, start)
            if match and (row < span.line or match.start(1) <= span.column):
                place = Span(source.file, row, match.start(1) + 1, len(match[1]), line)
                return ProgramError(message.format(match[1]), place, hint)
    if follows_slashes(span):
        return ProgramError("// is floor division, not a comment", span, COMMENT_HINT)
    return None


def _character(found: str, span: Span) -> ProgramError:
    """Returns the error for a character that starts no token."""
    if found in "\ufffd\0":
        return ProgramError("this is not UTF-8 text", span, "save the file as UTF-8")
    if found.isascii() and found.isprintable():
        return ProgramError(f"{found} is not expected here", span)
    name = f"U+{ord(found):04X} ({unicodedata.name(found, 'a control character').lower()})"
    plain = _LOOKALIKES.get(found, unicodedata.normalize("NFKC", found))
    hint = f"write the ASCII {plain}" if plain.isascii() and plain.isprintable() else "remove it"
    return ProgramError(f"the character {name} is not part of the language", span, hint)


def _unclosed(text: str) -> int | None:
    """Finds the offset of the innermost bracket that is still open."""
    stack: list[int] = []
    for match in re.finditer(r"#[^\n]*|[][(){}]", text):
        if match[0] in _CLOSERS:
            stack.append(match.start())
        elif stack and not match[0].startswith("#"):
            stack.pop()
    return stack[-1] if stack else None
