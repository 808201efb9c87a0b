"""Random programs of scans, with maps, reductions, products and PyTorch's own steps around them, agree with eager."""

import random

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import compiled, fallbacks, normal, stepwise, use_the_reference  # noqa: E402
from fuzz.seeds import seeds  # noqa: E402
from torch._higher_order_ops import scan  # noqa: E402

#: Each makes a value of a step, of 2 by 4, from two others.
IN_A_STEP = (
    *("{a} * {b}.sigmoid()", "{a} * 0.5 + {b}", "({a} @ w).tanh()", "{a}.softmax(1) - {b}.sin()", "{a}.flip(1) / 2"),
    *("{a}.view(4, 2).T.reshape(2, 4).clone()", "{a}.cumsum(1).cos()", "{a}.roll(1, 0) * w[0].cos()", "w[:2] + 1"),
    *("torch.cat([{a}[:, 1:], {b}[:, :1]], 1)", "{a}.sort(1).values", "torch.maximum({a}, {b}.mean(0) - 1)"),
)
#: Each makes a sequence from two others.
AROUND = (
    *("{a}.tanh() * {b}", "{a}.sin().i0()", "{a} @ w", "{a}.sum(2, keepdim=True) * {b}.sigmoid()", "{a}.flip(0)"),
    *("{a}.logcumsumexp(0)", "{a} + {b}[-1]", "torch.cat([{a}, {b}], 2)[:, :, 2:6]", "{a}.softmax(0)"),
)


def scan_lines(draw, name, sequences):
    values, lines = ["c[0]", "c[1]", "x"], [f"def step_{name}(c, x):"]
    for at in range(draw.randint(2, 5)):
        formula = draw.choice(IN_A_STEP).format(a=draw.choice(values), b=draw.choice(values))
        lines.append(f"    v{at} = ({formula}).contiguous()")
        values.append(f"v{at}")
    made = [f"{draw.choice(values[2:])}.clone()" for _ in range(3)]
    firsts = [
        draw.choice(["torch.zeros(2, 4)", "h * 1", f"{draw.choice(sequences)}[0].contiguous() * 1"]) for _ in "ab"
    ]
    rest = f"{draw.choice(sequences)}.contiguous(), reverse={draw.random() < 0.4}"
    call = f"scan(step_{name}, ({', '.join(firsts)}), {rest})"
    return [*lines, f"    return ({made[0]}, {made[1]}), {made[2]}", f"(last, other), {name} = {call}"]


def program(seed):
    draw, sequences, lines = random.Random(seed), ["xs"], ["def function(xs, w, h):"]
    for at in range(count := draw.randint(3, 7)):
        if at == count // 2 or draw.random() < 0.2:
            lines += scan_lines(draw, f"s{at}", sequences)
        else:
            lines.append(f"s{at} = " + draw.choice(AROUND).format(a=sequences[-1], b=draw.choice(sequences)))
        sequences.append(f"s{at}")
    lines += draw.choice([[], [], ["h.copy_(other)"], [f"xs.copy_({draw.choice(sequences[1:])} * 1)"]])
    return "\n    ".join([*lines, f"return {sequences[-1]}, {draw.choice([*sequences[1:], 'last', 'last'])}"])


@pytest.mark.parametrize("seed", seeds(3))
def test_a_program(seed, monkeypatch):
    use_the_reference(monkeypatch)
    functions = []
    for scanned in (scan, stepwise):
        exec(text := program(seed), names := {"torch": torch, "scan": scanned})
        functions.append(names["function"])
    ours, reports = compiled(functions[0])
    mine = [normal(*shape).detach() for shape in ((3 + seed % 3, 2, 4), (4, 4), (2, 4))]
    if seed % 2:
        torch._dynamo.maybe_mark_dynamic(mine[0], 0)
    theirs = [x.clone() for x in mine]
    found, wanted = ours(*mine), functions[1](*theirs)
    torch.testing.assert_close((found, mine), (wanted, theirs), rtol=1e-3, atol=1e-3, msg=lambda x: f"{text}\n{x}")
    assert {name for name, _ in fallbacks(reports)} <= {"aten::i0"}, text
