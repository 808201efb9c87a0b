"""Going to a definition. `$` marks the cursor, and `@` the name that it must lead to."""

import pytest

from nautilus.lsp.symbols import symbol_at

NORM = "def f(X: f32[M, N]) -> Y: f32[M] { Y[i] = sqrt(sum(X[i, j] for j)) }\n"


@pytest.mark.parametrize(
    "text",
    [
        "def f(@X: f32[N]) -> Y: f32[N] { Y[i] = $X[i] }",
        "def f(X: f32[@N]) -> Y: f32[N] { Y[i] = X[i] / N$ }",
        "def f(X: @T[N]) -> Y: T[N] { Y[i] = $T(X[i]) }",
        "def f(X: f32[N]) -> $Y: f32[N] { @Y[i] = X[i] }",
        "def f(X: f32[N]) -> Y: f32[N] { A[i] = X[i]; Y[@i] = A[$i] }",
        "def f(X: f32[N]) -> Y: f32[N] { Y[i] = La$ter[i]; @Later[i] = X[i] }",
        "def f(X: f32[N]) -> Y: f32[] { Y = sum(X[k] for k) / max(X[$k] for @k) }",
        "def f(X: f32[N]) -> Y: f32[] { Y = sum(X[r + $s] for r < min(2, N), @s in 0..2) }",
        "def f(X: f32[N]) -> Y: f32[N] { @half = N // 2\n Y[i] = X[i] + $half }",
        "def f(X: f32[N], At: i32[M]) -> X' { X'[At[@n]] = $n }",
        "def @silu(x) = x * sigmoid(x)\ndef f(X: f32[N]) -> Y: f32[N] { Y[i] = $silu(X[i]) }",
        "def silu(@x) = x * sigmoid($x)",
        "def g(X: f32[N], @eps: f32) -> Y: f32[N] { Y[i] = eps }\ndef f(X: f32[N]) -> Y: f32[N] { Y = g(X, $eps=1) }",
        "def g(X: f32[N]) -> Y: f32[N] { Y[i] = X[i] }\ndef f(@X: f32[N]) -> Y: f32[N] { Y = g($X) }",
        "def f(X: f32[N]) -> Y: f32[N] { A[i] = (X[i\n @B[i] = 1 +\n Y[i] = $B[",
        "def f(@schedule: f32[N]) -> Y: f32[N] { Y[i] = $schedule[i] }",
        NORM.replace("def f", "def @f") + "schedule $f { }",
        NORM.replace("{ Y", "{ @Y") + "schedule f { $Y: split(i, 2) }",
        NORM.replace("{ Y", "{ @Y") + "schedule f { $Y_sum: compute_root() }",
        NORM.replace("for j", "for @j") + "schedule f { Y: split($j, 2) }",
        NORM.replace("Y[i]", "Y[@i]") + "schedule f { Y: split($i, 2) -> i, ii }",
        NORM.replace("[M, N]", "[M, @N]") + "schedule f { Y: split(j, $N // 2) }",
        NORM + "schedule f { Y: split(i, 2) -> a, @b; split(j, 2) -> c, d; unroll($b) }",
        NORM + "schedule f { Y: @split(i, 2); unroll($ii) }",
        NORM + "schedule f { X: cache(shared, at=Y.$jo)\n Y: split(j, 32) -> @jo, ji",
    ],
)
def test_a_name_leads_to_its_definition(cursor, text):
    outline, offset, stages = cursor(text.replace("@", ""))
    symbol = symbol_at(outline, outline.item_at(offset), outline.name_at(offset), stages)
    assert symbol.origin.start == text.replace("$", "").index("@")


@pytest.mark.parametrize(
    "text",
    [
        NORM.replace("sqrt", "$sqrt"),
        NORM.replace("Y[i] =", "A[k] = 1; Y[i] = $k +"),
        NORM + "schedule f { Y: split($k, 2) }",
        NORM + "schedule $g { }",
    ],
)
def test_a_name_without_one_leads_nowhere(cursor, text):
    outline, offset, stages = cursor(text)
    assert symbol_at(outline, outline.item_at(offset), outline.name_at(offset), stages) is None
