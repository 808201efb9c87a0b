"""Syntax highlighting for .nau: one table of rules, as a Pygments lexer and as a TextMate grammar.

The words come from the language's built-in names and the catalogue of directives. Run this module to print the grammar.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Whitespace, string_to_tokentype

from nautilus.lang.ir.builtins import CONSTANTS, FUNCTIONS, KEYWORDS, REDUCTIONS, TYPES
from nautilus.schedule.directives import AXES, FORMS

SCOPES = {  # the TextMate scope of each of Pygments's tokens
    "Comment.Single": "comment.line.number-sign",
    "Keyword": "keyword.control",
    "Keyword.Constant": "constant.language",
    "Keyword.Declaration": "storage.type.function",
    "Keyword.Pseudo": "keyword.other.directive",
    "Keyword.Type": "storage.type",
    "Name": "variable.other",
    "Name.Attribute": "variable.parameter",
    "Name.Builtin": "support.function",
    "Name.Constant": "support.constant",
    "Name.Decorator": "constant.other.placeholder",
    "Name.Function": "entity.name.function",
    "Name.Label": "entity.name.type",
    "Literal.Number": "constant.numeric",
    "Literal.String": "string.quoted.double",
    "Operator": "keyword.operator",
    "Punctuation": "punctuation",
}


@dataclass(frozen=True)
class _TokenRule:
    """A pattern, and the tokens that it matches.

    The pattern means the same in Python and in Oniguruma. With several tokens, it has a group for each.
    """

    pattern: str
    tokens: tuple[str | None, ...]  # None for white space
    opens: str | None = None  # a state, which lasts until the next closing brace


def _rule(pattern: str, *tokens: str | None, opens: str | None = None) -> _TokenRule:
    return _TokenRule(pattern, tokens, opens)


def _any(words: Iterable[object]) -> str:
    """Returns a pattern that matches any of these as a whole word."""
    return rf"\b(?:{'|'.join(sorted({str(word) for word in words}))})\b"


_NAME, _CALLED = r"[^\W\d]\w*(?:'\w*)?", r"(?=\s*\()"
_SLOTS = [slot for form in FORMS.values() for slot in (*form.args, *form.options.values())]
_CHOICES = _any(choice for slot in _SLOTS if slot.kind == "word" for choice in (*slot.choices, *slot.rare))
_COMMON = [
    _rule(r"#.*", "Comment.Single"),
    _rule(r'"[^"\n]*"', "Literal.String"),
    _rule(r"0[xX][0-9a-fA-F_]+|(?:\d[\d_]*(?:\.(?!\.)[\d_]*)?|\.\d[\d_]*)(?:[eE][+-]?\d+)?", "Literal.Number"),
    _rule(_any(KEYWORDS), "Keyword"),
    _rule(_any([*TYPES, "const"]), "Keyword.Type"),
    _rule(_any(CONSTANTS) + r"(?!\s*\[)", "Keyword.Constant"),
    _rule(_any([*FUNCTIONS, *REDUCTIONS]) + _CALLED, "Name.Builtin"),
    _rule(_NAME, "Name"),
    _rule(r"->|\.\.|\*\*|//|<<|>>|[<>=!]=|[-+*/%&|^~<>=]", "Operator"),
    _rule(r"[()\[\]{},:;.]", "Punctuation"),
]
_VALUES = [
    _rule(r"(\?\w*)(\s*)(\{)", "Name.Decorator", None, "Punctuation", opens="hole"),
    _rule(r"\?\w*", "Name.Decorator"),
    _rule(rf"{_CHOICES}(?:\.{_any(AXES)})?", "Name.Constant"),
    *_COMMON,
]
_STATES = {
    "root": [
        _rule(rf"\b(def)(\s+)({_NAME})", "Keyword.Declaration", None, "Name.Function"),
        _rule(rf"\b(schedule)(\s+)({_NAME})", "Keyword.Declaration", None, "Name.Function", opens="schedule"),
        *_COMMON,
    ],
    "schedule": [
        _rule(r"\b(on)(\s+)(sm_\w+)", "Keyword", None, "Name.Constant"),
        _rule(_any(FORMS) + _CALLED, "Keyword.Pseudo"),
        _rule(rf"{_NAME}(?=(?:\s*,\s*{_NAME})*\s*:)", "Name.Label"),
        _rule(rf"{_NAME}(?=\s*=(?!=))", "Name.Attribute"),
        *_VALUES,
    ],
    "hole": _VALUES,
}


def _for_pygments(rule: _TokenRule) -> tuple[Any, ...]:
    tokens = [string_to_tokentype(token) if token else Whitespace for token in rule.tokens]
    action = bygroups(*tokens) if len(tokens) > 1 else tokens[0]  # type: ignore[no-untyped-call]
    return rule.pattern, action, *([rule.opens] if rule.opens else [])


class NauLexer(RegexLexer):
    """The Pygments lexer for .nau files."""

    name = "Nautilus"
    aliases = ["nau", "nautilus"]  # noqa: RUF012
    filenames = ["*.nau"]  # noqa: RUF012
    tokens = {  # noqa: RUF012
        state: [
            (r"\s+", Whitespace),
            *([] if state == "root" else [(r"\}", string_to_tokentype("Punctuation"), "#pop")]),
            *map(_for_pygments, rules),
        ]
        for state, rules in _STATES.items()
    }


def _for_textmate(rule: _TokenRule) -> dict[str, object]:
    first = 1 if len(rule.tokens) > 1 else 0  # group 0 is the whole match
    captures = {str(at): {"name": f"{SCOPES[token]}.nau"} for at, token in enumerate(rule.tokens, first) if token}
    if not rule.opens:
        return {"match": rule.pattern, **({"captures": captures} if first else captures["0"])}
    return {
        "begin": rule.pattern,
        "beginCaptures": captures,
        "end": r"\}",
        "endCaptures": {"0": {"name": f"{SCOPES['Punctuation']}.nau"}},
        "patterns": [{"include": f"#{rule.opens}"}],
    }


def textmate_grammar() -> str:
    """Returns the TextMate grammar, as JSON text."""
    grammar = {
        "comment": f"Printed by: python -m {__spec__.name}",
        "name": "Nautilus",
        "scopeName": "source.nau",
        "fileTypes": ["nau"],
        "patterns": [{"include": "#root"}],
        "repository": {state: {"patterns": list(map(_for_textmate, rules))} for state, rules in _STATES.items()},
    }
    return json.dumps(grammar, indent=1)


if __name__ == "__main__":
    print(textmate_grammar())
