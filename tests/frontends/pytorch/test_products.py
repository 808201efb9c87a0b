"""Grouped and scaled products agree with their definitions."""

import itertools

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from frontends.pytorch.support import compiled, fallbacks, normal, outcome, use_the_reference  # noqa: E402

ENDS = [8, 8, 24]  # the second group is empty
SPANS = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]
GROUPED = {
    "rows": ((24, 16), (3, 16, 8), lambda a, b: torch.cat([a[own] @ b[e] for e, own in enumerate(SPANS)])),
    "columns": ((3, 8, 16), (16, 24), lambda a, b: torch.cat([a[e] @ b[:, own] for e, own in enumerate(SPANS)], 1)),
    "terms": ((8, 24), (24, 16), lambda a, b: torch.stack([a[:, own] @ b[own] for own in SPANS])),
    "batch": ((3, 8, 16), (3, 16, 8), torch.bmm),
}


def coarse(*shape, dtype):
    """Values whose products and short sums are exact."""
    return (normal(*shape).detach() * 2).round().to(dtype)


@pytest.mark.parametrize("form", GROUPED)
def test_grouped_products_and_their_gradients(form, place, monkeypatch):
    if place == "cpu":
        use_the_reference(monkeypatch)
    *shapes, definition = GROUPED[form]
    ends = None if form == "batch" else torch.tensor(ENDS, dtype=torch.int32, device=place)
    operands = [coarse(*shape, dtype=torch.bfloat16).to(place).requires_grad_() for shape in shapes]
    ours, reports = compiled(lambda a, b: torch._grouped_mm(a, b, ends))
    torch.testing.assert_close(outcome(ours, operands), outcome(definition, operands), rtol=2**-6, atol=2**-6)
    assert fallbacks(reports) == []


@pytest.mark.parametrize("form", GROUPED)
def test_scaled_grouped_products(form, place, monkeypatch):
    if place == "cpu" and form != "rows":
        use_the_reference(monkeypatch)
    *shapes, _ = GROUPED[form]
    a, b = (coarse(*(n if n == 3 else 2 * n for n in shape), dtype=torch.float8_e4m3fn).to(place) for shape in shapes)
    sa = normal(*(3,) * (form != "rows"), a.shape[-2]).detach().to(place)
    sb = normal(*(3,) * (form != "columns"), b.shape[-1]).detach().to(place)
    parts = []
    for group, own in enumerate(slice(2 * span.start, 2 * span.stop) for span in SPANS):
        left = (a[group] if a.ndim == 3 else a).double() * (sa[group] if sa.ndim == 2 else sa)[:, None]
        right = (b[group] if b.ndim == 3 else b).double() * (sb[group] if sb.ndim == 2 else sb)
        rows, terms, columns = (own if form == cut else slice(None) for cut in ("rows", "terms", "columns"))
        parts.append(left[rows, terms] @ right[terms, columns])
    wanted = torch.cat(parts, int(form == "columns")) if form in ("rows", "columns") else torch.stack(parts)
    ends = None if form == "batch" else 2 * torch.tensor(ENDS, dtype=torch.int32, device=place)
    scales = (sa.flatten(), sb.flatten()) if form == "terms" else (sa, sb)
    ours, reports = compiled(lambda *x: torch._scaled_grouped_mm(*x, ends, out_dtype=torch.bfloat16))
    torch.testing.assert_close(ours(a, b.mT.contiguous().mT, *scales), wanted.bfloat16(), rtol=2**-6, atol=1e-4)
    assert fallbacks(reports) == []


def spread(scales, shape):
    """A scale for each element."""
    for axis, extent in enumerate(shape):
        if scales.shape[axis] not in (1, extent):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, extent)
    return scales


def by_recipes(recipes, layouts):
    def multiply(a, b, sa, sb, bias, out_dtype):
        kinds = [getattr(F.ScalingType, name) for name in recipes]
        return F.scaled_mm(a, b, layouts[0](sa), kinds[0], layouts[1](sb), kinds[1], bias=bias, output_dtype=out_dtype)

    return multiply


def by_shapes(a, b, sa, sb, bias, out_dtype):
    return torch._scaled_mm(a, b, sa, sb, bias=bias, out_dtype=out_dtype)


def by_columns(x):
    return x.T.contiguous().T


SCALED = {
    "tensors": (256, (1, 1), (1, 1), by_shapes),
    "rows": (256, (16, 1), (1, 256), by_shapes),
    "blocks": (256, (16, 2), (2, 2), by_shapes),
    "a short last block": (144, (16, 2), (2, 256), by_shapes),
    "rows, by recipe": (256, (16, 1), (1, 256), by_recipes(["RowWise"] * 2, [torch.clone] * 2)),
    "blocks, by recipe": (
        256,
        (16, 2),
        (2, 2),
        by_recipes(["BlockWise1x128", "BlockWise128x128"], [by_columns, lambda x: by_columns(F.pad(x, (0, 0, 0, 2)))]),
    ),
}


@pytest.mark.parametrize("form", SCALED)
def test_scaled_products(form, place, monkeypatch):
    if "recipe" in form and torch.__version__ < (2, 12):
        pytest.skip("Dynamo does not trace F.scaled_mm")
    if place == "cpu":
        use_the_reference(monkeypatch)
    depth, *shapes, multiply = SCALED[form]
    a, b = (coarse(n, depth, dtype=torch.float8_e4m3fn).to(place) for n in (16, 256))
    sa, sb, bias = (normal(*shape).detach().to(place) for shape in (*shapes, (256,)))
    ours, reports = compiled(multiply)
    wanted = (a.double() * spread(sa, a.shape)) @ (b.T.double() * spread(sb, b.T.shape)) + bias.bfloat16()
    found = ours(a, b.T, sa, sb, bias.bfloat16(), torch.float32)
    torch.testing.assert_close(found, wanted.float(), rtol=1e-5, atol=1e-4)
    assert fallbacks(reports) == []


def test_a_cast_to_fp8_rounds_and_overflows_as_in_eager(place):
    x = torch.arange(-(2**15), 2**15, 2, device=place).short().view(torch.bfloat16)
    ours, reports = compiled(lambda x: x.to(torch.float8_e4m3fn))
    torch.testing.assert_close(ours(x).float(), x.to(torch.float8_e4m3fn).float(), rtol=0, atol=0, equal_nan=True)
    assert fallbacks(reports) == []


def test_matrices_that_are_picked_by_index_are_not_copied(place):
    def function(x, w, at):
        return x @ w[at], torch.bmm(w.mT[at], x[:, 0, :, None])

    ours, reports = compiled(function)
    x, w = (coarse(*shape, dtype=torch.float16).to(place) for shape in ((4, 5, 8), (3, 8, 6)))
    at = torch.tensor([2, -1, 0, 2], device=place)
    torch.testing.assert_close(ours(x, w, at), function(x, w, at), rtol=0, atol=0)
    assert "Gathered" not in reports[0].source
