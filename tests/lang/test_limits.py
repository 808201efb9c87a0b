"""Large programs work, and absurd ones are refused."""

import numpy as np
import pytest
from lang.programs import build, f32, refusal, run

from nautilus.lang.ir.expr import nodes
from nautilus.lang.syntax.parser import parse


def kernel(value, before=""):
    return f"{before}\ndef f(X: f32[N]) -> Y: f32[N] {{ Y[i] = {value} }}"


def test_a_long_sum_is_balanced():
    signs = np.random.default_rng(0).choice([1, -1], 3000)
    text = kernel("X[i]" + "".join(f" {'+' if sign > 0 else '-'} {n} * X[i]" for n, sign in enumerate(signs)))
    depth = {}
    for node in nodes(build(text, N=1).stages[0].body):
        depth[node] = 1 + max((depth[arg] for arg in node.args), default=0)
    assert max(depth.values()) < 50
    assert run(text, f32(1)) == 1 + signs @ np.arange(3000)


@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_a_chain_of_200_stencils(dynamic):
    stages = "\n".join(f"S{n + 1}[i] = (S{n}[i] + S{n}[i + 1] + S{n}[i + 2]) / 3" for n in range(200))
    text = f"def f(S0: f32[N + 400]) -> S200: f32[N] {{ {stages} }}"
    assert run(text, f32(*range(403)), dynamic=dynamic).tolist() == [200, 201, 202]


@pytest.mark.parametrize(
    ("form", "depth"),
    [("abs({})", 110), ("X[i] + ({})", 55), ("-{}", 110), ("pad(X[i32({})], 1)", 36), ("1 if i == 5 else {}", 110)],
)
def test_deep_nesting_works_up_to_its_limit(form, depth):
    def nested(levels):
        value = "X[i]"
        for _ in range(levels):
            value = form.format(value)
        return kernel(value)

    assert run(nested(depth), f32(0)) == 0
    assert "limit of 120 levels" in refusal(parse, nested(3000)).message


@pytest.mark.parametrize(
    ("step", "count", "words"),
    [
        ("h{0}(x) + h{0}(x + 1)", 40, "200,000 operations"),
        ("h{0}(x * x)", 40, "200,000 operations"),
        ("h{0}(x)", 500, "120 levels"),
    ],
)
def test_helpers_that_expand_without_end(step, count, words):
    helpers = "def h0(x) = x\n" + "".join(f"def h{n + 1}(x) = {step.format(n)}\n" for n in range(count))
    assert words in refusal(build, kernel(f"h{count}(X[i])", helpers), N=1).message


@pytest.mark.parametrize(
    ("body", "count", "words"), [("A = g{0}(X); Y = g{0}(A)", 20, "2,000 stages"), ("Y = g{0}(X)", 40, "limit of 32")]
)
def test_calls_that_expand_without_end(body, count, words):
    bodies = ["Y[i] = X[i]", *(body.format(n) for n in range(count))]
    text = "".join(f"def g{n}(X: f32[N]) -> Y: f32[N] {{ {each} }}\n" for n, each in enumerate(bodies))
    assert words in refusal(build, text, N=1).message


def test_other_limits():
    assert "limit of 1,000,000 bytes" in refusal(parse, " " * 2_000_000).message
    assert "a depth of 300" in refusal(build, kernel("X[i]" + " / 3 * 2" * 1000), N=1).message
    assert "16 axes" in refusal(parse, f"def f() -> Y: f32[{'1, ' * 17}] {{}}").message
    assert "2**48" in refusal(build, "def f(X: f32[N]) -> Y: f32[N * N] { Y[i] = 0 }", N=2**30).message
