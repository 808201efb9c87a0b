"""The errors, types and placements that the compiler's jobs find, and what they may assume."""

import re

import pytest
from support import EXAMPLES

from nautilus.lsp.checks import check_unit
from nautilus.lsp.document import Version
from nautilus.lsp.hover import describe_tensor
from nautilus.lsp.placements import place_unit
from nautilus.lsp.symbols import Symbol
from nautilus.lsp.units import marked

COPY = "def f(X: T[M, N]) -> Y: T[M, N] { Y[i, j] = X[i, j] }\n"
SHIFT = "def f(X: f32[M]) -> Y: f32[N] { Y[i] = X[i + 1] }\n"
BLUR = """def f(I: f32[H, W]) -> Out: f32[H - 2, W] {
  Rows[y, x] = mean(edge(I[y, x + s]) for s in -1..2)
  Out[y, x] = Rows[y, x] + Rows[y + 2, x]
}
"""


def units(text):
    return list(Version(text, "test.nau").units.values())


def errors(text, in_full=False):
    """The marked text and the message of each error; `in_full`, with those of completing each block."""
    found = []
    for unit in units(text):
        found += check_unit(unit, text).errors
        found += [x for at in range(len(unit.blocks) * in_full) for x in place_unit(unit, at).errors]
    return list(dict.fromkeys((marked(error.span), error.message) for error in found))


def hover(text, name, block=None):
    (unit,) = units(text)
    return describe_tensor(name, Symbol("stage", f"{name}[i]", None), check_unit(unit, text), place_unit(unit, block))


def test_each_def_and_each_block_has_its_own_error():
    text = (
        "oops\n"
        "def a(X: f32[N]) -> Y: f32[N] { Y[i] = (X[i] \n"
        "def b(X: f32[N]) -> Y: f32[N] { Y[i] = Z[i] } def c(X: f32[N]) -> Y: f32[N] { Y[i] = X[i] // 2 }\n"
        f"{COPY}schedule f {{ Y: split(i, }}\nschedule f {{ Y: splat(i, 2) }}\nschedule g {{ }}"
    )
    found = sorted((x.span.line, x.span.column) for unit in units(text) for x in check_unit(unit, text).errors)
    assert found == [(1, 1), (2, 40), (3, 40), (3, 91), (5, 22), (6, 17), (7, 10)]


def test_a_hint_knows_the_other_defs():
    text = "def silu(x) = x * sigmoid(x)\ndef f(X: f32[N]) -> Y: f32[N] { Y[i] = sylu(X[i]) }"
    assert [x.hint for unit in units(text) for x in check_unit(unit, text).errors] == ["did you mean silu?"]
    assert errors(text.replace("sylu", "silu")) == []
    assert errors(COPY + COPY) == [("f", "f is already a def, on line 1")]


@pytest.mark.parametrize(
    ("directives", "place", "message"),
    [
        ("Z: inline()", "Z", "f has no stage or input Z"),
        ("Out: split(k, 2)", "k", "Out has no loop k"),
        ("Out: split(y, ?); unroll(y)", "y", "Out.y is gone: it became yo, yi"),
        ("Out: bind(y, to=block); split(y, W // 2)", "y", "cannot split y: it is already bound to block"),
        ("Rows: compute_at(Out.xo)", "Out.xo", "Out has no loop xo"),
        ("Out: inline()", "inline", "Out is an output, so all of it must be stored"),
        ("when(K=3)", "K", "when(...) cannot test K"),
        ("Raws: clone_in(Out)", "Raws", "f has no stage or input Raws"),
    ],
)
def test_an_error_in_a_schedule_needs_no_sizes(directives, place, message):
    assert errors(f"{BLUR}schedule f {{ {directives} }}") == [(place, message)]


def test_an_illegal_site_needs_no_sizes():
    ((place, message),) = errors(BLUR + "schedule f { Out: compute_at(Rows.x) }", in_full=True)
    assert place == "Rows.x" and "Out cannot be computed at Rows.x" in message


@pytest.mark.parametrize(
    ("text", "good", "bad", "message"),
    [
        (SHIFT, "M=9,N=8", "M=8,N=8", "X is read out of bounds"),
        (COPY + "schedule f { Y: bind(i, j, to=thread) }", "M=2,N=16,T=f32", "M=64,N=64,T=f32", "4096 threads"),
        (COPY + "schedule f { Y: split(i, M - 2000) }", "M=2004,N=4,T=f32", "M=4,N=4,T=f32", "at least 1"),
    ],
)
def test_an_error_that_depends_on_sizes_waits_for_them(text, good, bad, message):
    assert errors(text, in_full=True) == []
    assert "Assumed: `M=1024,N=1024" in hover(text, "Y")
    assert errors(f"# nautilus: --set {bad.partition(',')[2]}\n{text}", in_full=True) == []
    assert errors(f"# nautilus: --set {good}\n{text}", in_full=True) == []
    ((_, found),) = errors(f"# nautilus: --set {bad}\n{text}", in_full=True)
    assert message in found


def test_a_block_is_checked_at_its_own_conditions():
    block = "schedule f { when(M=64, N=64, T=f16) Y: bind(i, j, to=thread) }"
    assert "4096 threads" in errors(COPY + block, in_full=True)[0][1]
    small = "# nautilus: --set M=64,N=64,T=f32\n" + COPY + "schedule f { when(M <= 2) Y: bind(i, j, to=thread) }"
    assert errors(small, in_full=True) == []
    assert "128 threads" in hover(small, "Y", block=0) and "Assumed: `M=2`" in hover(small, "Y", block=0)
    assert "Y: i8[M, 8]" in hover(COPY + "schedule f { when(T=i8, N=8) }", "Y", block=0)
    assert errors(COPY + "schedule f { when(T=f33) }") == [("f33", "T needs a type here")]


@pytest.mark.parametrize(
    ("options", "place", "message"),
    [
        ("--set Q=3", "--set Q=3", "f has no scalar, const, size or type named Q"),
        ("--set M=1, T=f33 --math tf32", "--set M=1, T=f33", "T must be a type"),
        ("--set=M=-1", "--set=M=-1", "M must be a whole number that is not negative"),
        ("--set M", "--set M", "'M' is not of the form NAME=VALUE"),
        ("--set M=1 --target sm_1", "--target sm_1", "sm_1"),
        ("--math fast", "--math fast", "math cannot be 'fast'"),
        ("M=3", "M=3", "this comment takes --set, --target, --math, and not M"),
    ],
)
def test_a_wrong_comment_is_an_error(options, place, message):
    ((found_place, found),) = errors(f"# nautilus: {options}\n{COPY}")
    assert found_place == place and message in found


def test_a_comment_is_for_one_def():
    first, second = units(f"{COPY.strip()}  # nautilus: --set T=i8\n{COPY.replace('f(', 'g(')}")
    assert (check_unit(first, "").types["Y"], check_unit(second, "").types["Y"]) == ("i8[M, N]", "f32[M, N]")


def test_a_hover_has_the_region_and_the_tile():
    text = BLUR + "schedule f { Out: tile(y, x, 16, 64) -> yo, xo, yi, xi\n Rows: compute_at(Out.xo) }"
    shown = hover("# nautilus: --set W=128 --target sm_80\n" + text, "Rows")
    assert "Rows: f32[H, 128]" in shown and "# on sm_80" in shown and "Assumed: `H=1024`" in shown
    assert "Computed at `Out.xo`, 18 \u00d7 64 at a time, in the kernel of `Out`; kept on the chip." in shown
    assert "No output needs it" in hover(COPY.replace("{ Y", "{ Z[i] = 1; Y"), "Z")


def test_the_examples_have_no_errors():
    for name in ("scheduled", "serving", "updates", "recurrences"):
        assert errors((EXAMPLES / f"{name}.nau").read_text()) == []


def test_the_page_shows_a_real_hover():
    page = (EXAMPLES.parent / "docs" / "editors.md").read_text(encoding="utf-8")
    shown = hover(re.search(r"```nau\n(.*?)```", page, re.DOTALL)[1], "Rows")
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1].split() == re.sub(r"```nau|`", "", shown).split()
