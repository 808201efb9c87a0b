"""Random programs and networks, however they are cut and laid out, give eager's results."""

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


def draw_layer(rng, values):
    """A layer on the images so far. `z` holds the weights.

    Those of a batch norm are cloned, for with strided ones PyTorch's own gradient on the host is wrong.
    """
    images = [name for name in values if name != "z"]
    a, b = rng.choice(images[-2:]), rng.choice(images)
    size, stride, outputs = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2]), rng.choice([2, 4, 8])
    window, padding = f":{size}, :{size}", rng.randrange(size // 2 + 1)
    widths = [rng.choice([0, 0, 1, 2, -1]) for _ in range(4)]
    return rng.choice(
        [
            f"F.conv2d({a}, z[:{outputs}, :{a}.shape[1], {window}], None, {stride}, {padding}) / 4",
            f"F.conv2d({a}, z[:{outputs}, :{a}.shape[1], :1, :1], z[:{outputs}, 0, 0, 0]).tanh()",
            f"F.conv2d({a}, z[:{a}.shape[1], :1, {window}], None, {stride}, {padding}, 1, {values[a].shape[1]})",
            f"F.conv2d(F.pad({a}, {widths}), z[:{outputs}, :{a}.shape[1], {window}], None, {stride}) / 4",
            f"F.conv_transpose2d({a}, z[:{a}.shape[1], :{outputs}, {window}], None, {stride}) / 4",
            f"F.avg_pool2d({a}, {size}, {stride}, {padding}, {rng.random() < 0.5}, {rng.random() < 0.5})",
            f"F.max_pool2d(F.pad({a}, (0, 1, 1, 0), value=-torch.inf), 2, {stride})",
            f"F.pad({a}, (1, 0, 0, 1), {rng.choice(['constant', 'reflect'])!r})",
            f"F.batch_norm({a}, None, None, z[:{a}.shape[1], 1, 0, 0].clone(), None, True, eps=0.1)",
            f"F.interpolate({a}, scale_factor={rng.choice([0.5, 2])})",
            f"torch.cat([{a}, {b}.sin()], {rng.choice([0, 1, 1, 1, 3])})",
            f"torch.cat([F.conv2d({a}, z[:{outputs}, :{a}.shape[1]], None, 1, 1), F.avg_pool2d({a}, 3, 1, 1)], 1)",
            f"{a}.roll((1, 2), (1, 3)) + {a}.mean((2, 3), True)",
            f"{a} + {b}",
            f"{a}.erfinv().nan_to_num(0, 0, 0).clamp(-1, 1).detach()",  # left to PyTorch
        ]
    )


@pytest.mark.parametrize("seed", seeds(12))
def test_a_random_program(seed, monkeypatch):
    use_the_reference(monkeypatch)
    check(seed, draw, [normal(5, 4, 6), normal(6, 4).T, normal(4, 12)[:, 1:7]], is_dynamic=seed % 2 == 0)


@pytest.mark.parametrize("seed", seeds(2))
def test_a_random_network(seed, monkeypatch):
    use_the_reference(monkeypatch)
    images = [normal(2, 4, 8, 8), normal(2, 4, 8, 8).to(memory_format=torch.channels_last)]
    check(seed, draw_layer, [*images, normal(8, 8, 3, 3)], is_dynamic=False)


def check(seed, draw, inputs, is_dynamic):
    """Draws a program of 14 lines on three inputs, and compares it with eager PyTorch."""
    rng, lines, modules = random.Random(seed), [], {"torch": torch, "F": torch.nn.functional}
    inputs = [x.detach().requires_grad_(seed % 3 == 0) for x in inputs]
    values = dict(zip("xyz", inputs, strict=True))
    while len(lines) < 14:
        try:
            found = eval(text := draw(rng, values), modules | values)
        except (RuntimeError, IndexError, ValueError):  # the operands do not fit
            continue
        if 0 < math.prod(found.shape) < 2000 and found.ndim < 6:
            values[name := f"v{len(lines)}"] = found
            lines.append(f"    {name} = {text}")
    results = ["v13", "v12", *rng.sample(list(values), 2)]
    print(source := "\n".join(["def program(x, y, z):", *lines, f"    return {', '.join(results)}"]))
    exec(source, modules)
    ours, reports = compiled(modules["program"], dynamic=is_dynamic)
    assert_agrees(ours, modules["program"], inputs, tolerance=2e-3)
    assert [found for found in fallbacks(reports) if found[0] != "aten::erfinv"] == []
