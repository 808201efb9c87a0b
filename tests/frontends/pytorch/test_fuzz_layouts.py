"""Random programs of views, maps, reductions and products, however they are cut and laid out, give eager's results."""

import math
import random

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402
from fuzz.seeds import seeds  # noqa: E402


def draw(rng, values):
    """An expression in the values so far. It takes sizes from `.shape`, so that they can be dynamic."""
    a = rng.choice(list(values)[-3:] if rng.random() < 0.7 else list(values))
    b, rank = rng.choice(list(values)), values[a].ndim
    axis, other = rng.randrange(max(rank, 1)), rng.randrange(max(rank, 1))
    return rng.choice(
        [
            f"{a}.permute({rng.sample(range(rank), rank)})",
            f"{a}.flatten({axis}, {axis + 1})",
            f"{a}.unflatten({axis}, {rng.choice([(2, -1), (-1, 2), (-1, 3), (1, -1)])})",
            f"{a}.reshape({b}.shape) * {b}",
            f"{a}.transpose({axis}, {other}).reshape({a}.shape)",
            f"{a}[{':, ' * axis}{rng.choice(['1:', ':-1', '::2', '-1', '0', '-2:', 'None'])}]",
            f"{a}.unsqueeze({axis}).expand(*{a}.shape[:{axis}], 2, *{a}.shape[{axis}:])",
            f"{a}.{rng.choice(['contiguous()', 'clone()', f'flip({axis})', f'roll(1, {axis})'])}",
            f"{a}.{rng.choice(['sin()', 'tanh()', 'double().cos().float()', 'tril()'])}",
            f"{a} {rng.choice('+-*')} {b}",
            f"torch.where({a} > 0.1234, {b}, torch.arange({a}.shape[-1]) / 8)",
            f"{a}.{rng.choice(['sum', 'mean', 'logsumexp'])}({axis}, {rng.random() < 0.5})",
            f"{a} - {a}.mean({axis}, True)",
            f"{a}.{rng.choice(['softmax', 'cumsum'])}({axis})",
            f"torch.nn.functional.layer_norm({a}, {a}.shape[{axis}:], eps=0.1)",
            f"({a} @ {b}{rng.choice(['', '.mT'])}) / 4",
            f"({a} @ {a}.mT).softmax(-1) @ {a}",
            f"torch.cat([{a}, {b}], {axis})",
            f"torch.nn.functional.pad({a}, (1, 2))",
            f"{a}.erfinv().nan_to_num(0, 0, 0).clamp(-1, 1).detach()",  # left to PyTorch
        ]
    )


@pytest.mark.parametrize("seed", seeds(12))
def test_a_random_program(seed, monkeypatch):
    use_the_reference(monkeypatch)
    rng, lines = random.Random(seed), []
    inputs = [normal(5, 4, 6), normal(6, 4).T, normal(4, 12)[:, 1:7]]
    inputs = [x.detach().requires_grad_(seed % 3 == 0) for x in inputs]
    values = dict(zip("xyz", inputs, strict=True))
    while len(lines) < 14:
        try:
            found = eval(text := draw(rng, values), {"torch": torch, **values})
        except (RuntimeError, IndexError):  # the operands do not fit
            continue
        if 0 < math.prod(found.shape) < 2000 and found.ndim < 6:
            values[name := f"v{len(lines)}"] = found
            lines.append(f"    {name} = {text}")
    results = ["v13", "v12", *rng.sample(list(values), 2)]
    print(source := "\n".join(["def program(x, y, z):", *lines, f"    return {', '.join(results)}"]))
    exec(source, names := {"torch": torch})
    ours, reports = compiled(names["program"], dynamic=seed % 2 == 0)
    assert_agrees(ours, names["program"], inputs, tolerance=2e-3)
    assert {operator for operator, _ in fallbacks(reports)} <= {"aten::erfinv"}
