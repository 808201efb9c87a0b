"""Printed algorithms and fingerprints."""

import re

import pytest
from lang.programs import build, example

from nautilus.lang.fingerprint import fingerprint
from nautilus.lang.ir.expr import Var, maximum, minimum
from nautilus.lang.ir.printer import print_algorithm, print_expr, show_expr


def test_an_algorithm_shows_regions_and_types():
    assert print_algorithm(build(example("rows"), "rmsnorm", ["M"], N=8, T="bf16")) == (
        "def rmsnorm(X: bf16[M, 8], W: bf16[8], eps: f32) -> Y: bf16[M, 8] {\n"
        "  Y_mean[i < M] = mean(X[i, k] * X[i, k] for k < 8)  # bf16\n"
        "  Y[i < M, j < 8] = X[i, j] * rsqrt(Y_mean[i] + eps) * W[j]  # bf16, rounded\n"
        "}\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        "a - (b - a) * 0.1",
        "a - b - (a + b)",
        "(-a) ** b ** -a",
        "(a ** b) ** a",
        "-(a * b) / -2.0",
        "(a if a < b else b) if not (a > 0.0 or b > 0.0) else a if isnan(b) else -inf",
        "i32(a) >> 1 & (i32(b) | 3)",
        "(a < b) == (b < a)",
    ],
)
def test_an_expression_prints_as_it_was_written(text):
    algorithm = build(f"def f(A: f32[], B: f32[]) -> Y: f64[] {{ a = A; b = B; S[] = {text}; Y[] = S }}")
    assert print_expr(algorithm.stages[0].body) == re.sub(r"\b[ab]\b", lambda name: f"{name[0].upper()}[]", text)


def test_what_a_long_expression_repeats_is_shown_once():
    a, b = Var("a"), Var("b")
    assert show_expr(minimum(a + b, a + b)) == "min(a + b, a + b)"
    for _ in range(60):
        a, b = minimum(a, b), maximum(a, b)
    shown = show_expr(a + b)
    assert shown.startswith("min($115, $116) + max($115, $116) where $1 = min(min(a, b), max(a, b)), $2 = max(")
    assert len(shown) < 3000


def test_a_fingerprint_follows_the_meaning():
    def of(body, **given):
        return fingerprint(build(f"def f(X: T[N]) -> Y: T[N] {{ {body} }}", **({"N": 4, "T": "f32"} | given)))

    plain = of("Y[i] = 2 * X[i]")
    assert plain == of("# twice\n Idle[i] = 0; Y[i] = (1 + 1) * (X[i])")
    others = [
        of("Y[i] = 3 * X[i]"),
        of("Y[i] = 2 * f32(X[i])"),
        of("Y[i] = 2 * X[i]", N=5),
        of("Y[i] = 2 * X[i]", T="f16"),
    ]
    assert len({plain, *others, of("Y[i] = sum(X[k] for k)"), of("Y[i] = max(X[k] for k)")}) == 7
