"""The Pygments lexer and the TextMate grammar know the whole language, and agree."""

import json
import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from nautilus.cli.highlighting import SCOPES, NauLexer, textmate_grammar
from nautilus.lang.ir.builtins import CONSTANTS, FUNCTIONS, REDUCTIONS, TYPES
from nautilus.lang.syntax.parser import parse_file
from nautilus.schedule.directives import FORMS

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.nau"))
EXTENSION = ROOT / "editors" / "vscode"
GRAMMAR = (EXTENSION / "nau.tmLanguage.json").read_text(encoding="utf-8")
LARK = (ROOT / "nautilus" / "lang" / "nau.lark").read_text(encoding="utf-8")


def by_pygments(text):
    return [(word, str(token).removeprefix("Token.")) for token, word in NauLexer().get_tokens(text) if word.strip()]


def by_textmate(text):
    """As an editor reads the file: a line at a time, taking the earliest match, and of those the first rule's."""
    repository, tokens = json.loads(GRAMMAR)["repository"], {f"{scope}.nau": token for token, scope in SCOPES.items()}
    found, stack = [], [repository["root"]["patterns"]]
    for line in text.splitlines():
        at = 0
        while matches := [
            (m, r) for r in stack[-1] if (m := re.compile(r.get("match") or r["begin"]).search(line, at))
        ]:
            match, rule = min(matches, key=lambda pair: pair[0].start())
            captures = rule.get("captures") or rule.get("beginCaptures") or {"0": rule}
            found += [(match[int(group)], tokens[capture["name"]]) for group, capture in captures.items()]
            if "begin" in rule:
                end = {"match": rule["end"], "captures": rule["endCaptures"], "closes": True}
                stack.append([end, *repository[rule["patterns"][0]["include"][1:]]["patterns"]])
            elif "closes" in rule:
                stack.pop()
            at = match.end()
    assert len(stack) == 1
    return found


both = pytest.mark.parametrize("tokens", [by_pygments, by_textmate])


@both
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_coloured_as_the_parser_reads_them(tokens, path):
    text, program = path.read_text(encoding="utf-8"), parse_file(path)
    found = tokens(text)
    assert {token for _, token in found} <= set(SCOPES)
    assert "".join("".join(word for word, _ in found).split()) == "".join(text.split())
    directives = [d.name for block in program.schedules for d in block.directives]
    assert [word for word, token in found if token == "Keyword.Pseudo"] == directives
    named = [*(d.name for d in (*program.definitions, *program.helpers)), *(s.kernel.text for s in program.schedules)]
    assert sorted(word for word, token in found if token == "Name.Function") == sorted(named)


@both
def test_every_word_of_the_language_is_known(tokens):
    assert [n for n in TYPES if tokens(n) != [(n, "Keyword.Type")]] == []
    assert [n for n in CONSTANTS if tokens(n) != [(n, "Keyword.Constant")]] == []
    assert [n for n in {*FUNCTIONS, *REDUCTIONS} - {*TYPES} if (n, "Name.Builtin") not in tokens(f"{n}(x)")] == []
    assert [
        n for n, form in FORMS.items() if (n, "Keyword.Pseudo") not in tokens(f"schedule f {{ {form.usage} }}")
    ] == []
    found = dict(tokens("def f() schedule f on sm_80 { }"))
    for literal in set(re.findall(r'"([^"\s]+)"', LARK)):
        token = found.get(literal) or dict(tokens(literal))[literal]
        assert token.startswith("Keyword") if literal.isalpha() else token in ("Operator", "Punctuation"), literal


@both
def test_a_word_is_coloured_by_its_place(tokens):
    text = """def 权重(exp2x: f32[N]) -> split: f32[N] { split[i] = sum(0x1F * 1.5e-3 for k in 1..3) }  # def g
    schedule 权重 { A, B: cache(shared, depth=?d{2, 3}) bind(i, to=thread.x) splitt(i) }
    def tile(shared) = unroll(shared)"""
    words = {}
    for word, token in tokens(text):
        words.setdefault(token, []).append(word)
    assert words["Keyword.Pseudo"] == ["cache", "bind"]
    assert words["Name.Constant"] == ["shared", "thread.x"]
    assert words["Name.Function"] == ["权重", "权重", "tile"]
    assert words["Literal.Number"] == ["0x1F", "1.5e-3", "1", "3", "2", "3"]
    assert (words["Name.Label"], words["Name.Attribute"], words["Name.Decorator"]) == (
        ["A", "B"],
        ["depth", "to"],
        ["?d"],
    )
    assert (words["Name.Builtin"], words["Comment.Single"]) == (["sum"], ["# def g"])


@both
def test_a_prime_is_part_of_its_name(tokens):
    found = tokens("def f() -> X' { } schedule f { X'_sum: inline() }")
    assert ("X'", "Name") in found and ("X'_sum", "Name.Label") in found


def test_the_grammar_is_current():
    hint = "run: python -m nautilus.cli.highlighting > editors/vscode/nau.tmLanguage.json"
    assert json.loads(GRAMMAR) == json.loads(textmate_grammar()), hint


def test_both_are_registered():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert EntryPoint("nau", project["entry-points"]["pygments.lexers"]["nau"], "").load() is NauLexer
    contributes = json.loads((EXTENSION / "package.json").read_text())["contributes"]
    assert (EXTENSION / contributes["grammars"][0]["path"]).read_text(encoding="utf-8") == GRAMMAR
    assert json.loads((EXTENSION / contributes["languages"][0]["configuration"]).read_text())["comments"]
