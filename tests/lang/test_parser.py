"""Files as people save them, syntax errors, and schedule blocks."""

import codecs

import pytest
from lang.programs import EXAMPLES, marked, refusal

from nautilus.lang.fingerprint import fingerprint
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import Const, Var
from nautilus.lang.sema.specialize import check, specialize
from nautilus.lang.syntax.parser import parse, parse_file, parse_schedules
from nautilus.lang.syntax.schedule_ast import Directive, Formula, Hole, Site, Word

CLEAN = "# 加倍\ndef double(X: f32[N]) -> Y: f32[N] {\n  Y[i] = 2 * X[i]  # 每个元素\n}\n"


def meaning(program):
    return fingerprint(specialize(program, program.definition(), {"N": 4}))


def body(text):
    return f"def f(X: f32[N]) -> Y: f32[N] {{\n  {text}\n}}\n"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.nau")), ids=lambda path: path.name)
def test_the_examples_check(path):
    program = parse_file(path)
    check(program)
    assert program.definitions
    assert program.file == str(path)


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "mark": CLEAN.encode("utf-8-sig"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "gbk": CLEAN.encode("gbk"),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "no final newline": CLEAN.rstrip().encode(),
    "no-break spaces": CLEAN.replace(" ", "\u00a0").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(tmp_path, how):
    path = tmp_path / "my kernel.nau"
    path.write_bytes(SAVED[how])
    assert meaning(parse_file(path)) == meaning(parse(CLEAN))


def test_bytes_that_are_not_utf8_are_located(tmp_path):
    path = tmp_path / "a.nau"
    path.write_bytes(body("Y[i] = caf\xe9").encode("latin-1"))
    error = refusal(parse_file, path)
    assert (error.message, error.span.line, error.span.column) == ("this is not UTF-8 text", 2, 13)


def test_files_that_cannot_be_read(tmp_path):
    assert "No such file" in refusal(parse_file, tmp_path / "absent.nau").message
    assert "directory" in refusal(parse_file, tmp_path).message


def test_an_error_shows_its_place():
    error = refusal(parse, "\ufeff" + body("Y[i] =\tX[i] * * 2").replace("\n", "\r\n"), "a.nau")
    assert str(error).splitlines() == [
        "a.nau:2:17: error: * is not expected here",
        "    Y[i] = X[i] * * 2",
        "                  ^",
        "  expected an expression",
    ]


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("Y[i] = max(X[i]\uff0c0)", "\uff0c", "fullwidth comma"),
        ("Y[i] = abs\uff08X[i])", "\uff08", "write the ASCII ("),
        ("Y[i] = X[i] \u2212 1", "\u2212", "write the ASCII -"),
        ("Y[i] = \u200bX[i]", "\u200b", "zero width space"),
        ("// double it\n  Y[i] = X[i]", "//", "comments start with #"),
        ("Y[i] = X[i] // double it", "//", "comments start with #"),
        ("Y[i] = X[i] // copy", "copy", "comments start with #"),
        ("A[i] = X[i] // a copy, no more\n  Y[i] = A[i]", "//", "comments start with #"),
        ("A[i] = X[i]\n  // the result\n  Y[i] = A[i]", "//", "comments start with #"),
        ("Y[i] = X[i] /* copy */", "/*", "comments start with #"),
        ("Y[i] += X[i]", "+=", "each is defined once"),
        ("Y[i] = X[i] > 0 && X[i] < 1", "&&", "write `and`"),
        ("Y[i] = X[i] > 0 ? 1 : 0", "?", "a if condition else b"),
        ("Y[i] = X[i] * 2.0f", "2.0f", "no suffix"),
        ("Y[i] = X[i][0]", "[", "one pair of brackets"),
        ("Y[i] = sum(X[:])", ":", "no slices"),
        ("Y[i] = sum(X[k] for k in range(3))", "range", "for k < n"),
        ("Y[i] = np.exp(X[i])", ".", "functions have no prefix"),
        ("Y[Bin[i]] = X[i]", "Bin[i]", "a scatter is Y[b] = sum("),
        ("Y[i] = X[i]; return Y", "return", "there is no return"),
        ("Y[i] = exp(X[i]", "(", "is not closed"),
        ("A[i] = exp(X[i]\n  Y[i] = A[i]", "(", "is not closed"),
        ("Y[i] = X[i] if i > 0", "}", "else"),
        ("Y[i + 1] = X[i]", "i + 1", "must be a plain name"),
        ("Y[i] = 1e999", "1e999", "too large for f64"),
        ("Y[i] = 99999999999999999999", "99999999999999999999", "64 bits"),
        ("Y[i] = 0x_", "0x_", "not a number"),
        ("Y[i] = 0 < i & i < 3", "&", "binds tighter"),
        ("Y[i] = max(a=1, 2)", "2", "cannot follow"),
    ],
)
def test_syntax_errors_name_their_cause(text, place, words):
    error = refusal(parse, body(text))
    assert words in str(error)
    assert marked(error) == place


def test_every_truncation_of_a_file_parses_or_is_located():
    text = (EXAMPLES / "scheduled.nau").read_text(encoding="utf-8")
    start, end = text.index("def with_holes"), text.index("def thread_per_element")
    for cut in range(start + 1, end - 3):
        if text[start:cut].rstrip()[-5:] != " k) }":
            assert refusal(parse, text[start:cut]).span is not None


def test_a_missing_brace_is_reported_where_it_opens():
    error = refusal(parse, CLEAN.replace("}", ""))
    assert (error.message, error.span.line) == ("this { is not closed", 2)


def test_the_default_kernel_is_the_one_that_no_other_calls():
    twice = "def twice(X: f32[N]) -> Y: f32[N] { A = double(X); Y = double(A) }"
    assert parse(twice + CLEAN).definition().name == "twice"
    several = parse(CLEAN + body("Y[i] = X[i]"))
    assert refusal(several.definition).hint == "choose from: double, f"
    assert refusal(several.definition, "doubel").hint == "did you mean double?"
    assert "defines no kernel" in refusal(parse("# nothing").definition).message


def test_schedule_blocks():
    text = (
        "schedule f on sm_90a { first() A, B: any(i, -2, H // G, C.ko, ?, n=?rows{1, mma}) -> a, b; last() C: next() }"
    )
    (block,) = parse_schedules(text)
    both = (Word("A"), Word("B"))
    args = (Word("i"), Formula(Const(-2)), Formula(Var("H") // Var("G")), Site("C", "ko"), Hole())
    options = ((Word("n"), Hole("rows", (Formula(Const(1)), Word("mma")))),)
    assert (block.kernel, block.target) == (Word("f"), Word("sm_90a"))
    assert block.directives == (
        Directive((), "first"),
        Directive(both, "any", args, options, (Word("a"), Word("b"))),
        Directive(both, "last"),
        Directive((Word("C"),), "next"),
    )
    assert block.directives[1].span.column == text.index("any") + 1


def test_wrong_schedule_blocks():
    assert "only schedules belong here" in refusal(parse_schedules, CLEAN).message
    assert marked(refusal(parse_schedules, "schedule f { C: split(i, 2.5) }")) == "2.5"
    assert refusal(parse, CLEAN + "schedule doubel {}").hint == "did you mean double?"


def test_numbers_and_numpy_type_names():
    program = parse("def f() -> Y: float32[] { Y[] = 0xFF + 1_000 + .5 + 2. + 1e1 }")
    assert specialize(program, program.definition(), {}).stages[0].body is Const(1267.5, F32)
