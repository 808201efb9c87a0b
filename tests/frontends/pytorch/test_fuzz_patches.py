"""Random programs that write into views of their arguments, and read them before and after, agree with eager."""

import random

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import compiled, normal, use_the_reference  # noqa: E402
from fuzz.seeds import seeds  # noqa: E402

#: Each shows a matrix of 4 by 4 in a tensor of 2 by 8 by 4.
VIEWS = ("[0, :4]", "[1][2:6]", "[1, ::2].T", ".view(4, 4, 4)[:, 1]", ".view(16, 4)[5:9]")
WRITES = (
    "{x}[at] = {y}[:2] + 1",
    "{x}[:, at] = {y}[:, 2:] * 2",
    "{x}.index_copy_(0, at, {y}[1:3] - 1)",
    "{x}[at, at - 4] = {y}.sum(1)[:2]",
    "{x}.scatter_(1, at.expand(4, 2), {y} * 3)",
    "{x}[1] = {y}[2] + 2",
    "{x}[1:3] += 1",
    "{x}.copy_({y}.index_copy(1, at, {y}[:, :2] + 1))",
    "{t}.mul_(0.5)",
    "{t}[0] = {t}.index_copy(1, at + 3, {y}.reshape(2, 2, 4))[0]",
)
READS = ("{x}.clone()", "{t}.clone()", "{x} @ {y}", "{x}.i0()", "{x}", "{t} + 1")


def program(seed):
    draw, lines = random.Random(seed), ["def function(a, b, at):", "kept = [at * 1]"]
    for _ in range(draw.randint(2, 6)):
        names = {"t": draw.choice("aab"), **{x: draw.choice("aab") + draw.choice(VIEWS) for x in "xy"}}
        line = draw.choice(WRITES) if draw.random() < 0.7 else f"kept.append({draw.choice(READS)})"
        lines.append(line.format(**names))
    return "\n    ".join([*lines, draw.choice(["return kept", "return kept[-1].sum() * a"])])


@pytest.mark.parametrize("seed", seeds(4))
def test_a_program(seed, monkeypatch):
    use_the_reference(monkeypatch)
    exec(text := program(seed), names := {})
    ours, _ = compiled(names["function"])
    mine = [normal(2, 8, 4).detach() for _ in range(2)]
    theirs, at = [x.clone() for x in mine], torch.tensor([3, 1])
    found, wanted = ours(*mine, at), names["function"](*theirs, at)
    torch.testing.assert_close((found, mine), (wanted, theirs), rtol=1e-4, atol=1e-4, msg=lambda x: f"{text}\n{x}")
