"""Sorting, selecting, searching and counting give eager's results, with ties, zeros of both signs and NaN."""

import math

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402

EXTREMES = [
    [1.0, math.inf, -0.0, math.nan, 1.0, 0.0, -math.inf],
    [-math.nan, 3, -2, 3, math.nan, -2, 1e-3],
    [*range(7)],
]


def check(function, *inputs, dynamic=False):
    ours, reports = compiled(function, dynamic)
    torch.testing.assert_close(ours(*inputs), function(*inputs), rtol=0, atol=0, equal_nan=True)
    assert fallbacks(reports) == []
    return reports[0].source


def ranked(x):
    return (
        *(tuple(x.sort(dim=dim, descending=down, stable=True)) for dim, down in ((1, False), (1, True), (0, True))),
        *(x.topk(3, largest=down).values for down in (False, True)),
        *(x.kthvalue(2).values, x.median(1).values, x[2].median(), x[:2].median(1, keepdim=True).values),
        *(x.nanmedian(1).values, x[:2].nanmedian(0).values, x[1].nanmedian(), x[1, :1].nanmedian()),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_ties_and_extreme_values(dtype, monkeypatch):
    use_the_reference(monkeypatch)
    x = torch.tensor(EXTREMES)
    if not dtype.is_floating_point:
        x = torch.tensor([[torch.iinfo(dtype).min, 3, torch.iinfo(dtype).max, 3, 0, 1, 0]] * 3)
    check(ranked, x.to(dtype))


def test_indices_and_gradients_at_dynamic_sizes(monkeypatch):
    def selections(x):
        return x.topk(2), x.topk(x.shape[1] // 2), x.T.sort(0), x.argsort(0, True), x.median(1), x.kthvalue(3, 1, True)

    def function(x):
        return *selections(x), torch.where(x > x.amin(0), x, math.nan).nanmedian(0)

    use_the_reference(monkeypatch)
    ours, reports = compiled(function, dynamic=True)
    for shape in ((3, 6), (4, 9)):
        assert_agrees(ours, function, [normal(*shape)])
    assert fallbacks(reports) == [] and len(reports) == 2


def test_a_sort_of_values_alone_finds_no_indices(monkeypatch):
    use_the_reference(monkeypatch)
    source = check(lambda x: (x.sort().values, x.median(1).indices[:2] * 0), torch.tensor(EXTREMES))
    assert " sort(" in source and source.count("argsort(") == 1


def test_searching_and_counting(place):
    def function(x, edges):
        lines = torch.stack([edges, edges + 1, edges - 1])
        found = torch.searchsorted(lines, x), torch.bucketize(x, edges, right=True, out_int32=True)
        return *found, torch.histc(x.nan_to_num(9, 9, 9), 4, -2, 6).cumsum(0, dtype=torch.int32)

    check(function, torch.tensor(EXTREMES, device=place), torch.tensor([-2.0, 0, 1, 1, 3], device=place))
