"""Dropout runs in the kernels, from seeds that PyTorch's generator gives."""

import math

import pytest

import nautilus
from nautilus.frontends.graph.tensors import Unsupported

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from frontends.pytorch.support import compiled, fallbacks, normal, use_the_reference  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from nautilus.frontends.pytorch import compiling  # noqa: E402
from nautilus.frontends.pytorch.settings import Settings  # noqa: E402

SEEDS = [("aten::randint", "it draws random numbers")]


@pytest.fixture
def by_numpy(monkeypatch):
    use_the_reference(monkeypatch)


def trained(function, x, seed=0):
    """The result, and the gradient of its sum."""
    torch.manual_seed(seed)
    y = function(x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def twice(x):
    return F.dropout(F.dropout(x, 0.5) * 3, 0.5)


def test_it_fuses_and_saves_only_its_seeds(device):
    ours, reports = compiled(twice)
    x, saved = torch.ones(64, 64, device="cuda" if device == "gpu" else "cpu", requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y, gradient = trained(ours, x)
    assert set(y.unique().tolist()) == {0, 12}
    assert abs((y != 0).float().mean() - 0.25) < 0.03  # the two masks are independent
    assert torch.equal(gradient, y)
    assert fallbacks(reports) == SEEDS
    assert [len(report.kernels) for report in reports] == [1, 1]
    assert {x.dtype for x in saved} == {torch.int64}
    assert sum(x.numel() for x in saved) <= 4


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_the_generator_decides_the_masks(needs_gradient, by_numpy):
    (ours, reports), x = compiled(twice), torch.ones(16, 16, requires_grad=needs_gradient)
    runs = [torch.manual_seed(seed) and (ours(x), ours(x)) for seed in (1, 1, 2)]
    assert all(map(torch.equal, runs[0], runs[1]))
    assert not torch.equal(*runs[0])
    assert not torch.equal(runs[0][0], runs[2][0])
    assert fallbacks(reports) == SEEDS


@pytest.mark.parametrize("where", ["inside", "outside", "outside and reentrant"])
def test_a_checkpoint_sees_the_same_masks_twice(where, by_numpy):
    def layer(x):
        return F.dropout(F.dropout(x, 0.5).exp(), 0.5)

    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant="reentrant" in where)

    ours, reports = compiled(checkpointed(layer) if where == "inside" else layer)
    x = torch.ones(16, 16, requires_grad=True)
    y = (ours if where == "inside" else checkpointed(ours))(x)
    y.sum().backward()
    assert len(y.unique()) == 3
    torch.testing.assert_close(x.grad, torch.where(y > 3, 2 * y, 0))
    assert set(fallbacks(reports)) == set(SEEDS)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[:, ::2], lambda x: x.sum(), lambda x: x[:1].expand_as(x)],
)
def test_any_view_has_eagers_layout_and_the_gradient_of_its_mask(view, dynamic, by_numpy):
    def function(x):
        return F.dropout(view(x), 0.25).flatten()[None] * 2, F.dropout(view(x), 0.25)

    ours, reports = compiled(function, dynamic=dynamic)
    for x in (normal(3, 4, 5), normal(6, 7, 9))[: 1 + dynamic]:
        flat, y = ours(x)
        assert y.stride() == (view(x) * 2).stride()
        expected = view(x).flatten()[None] * (flat != 0) * 2 / 0.75, view(x) * (y != 0) / 0.75
        torch.testing.assert_close((flat, y), expected)
        gradients = (torch.autograd.grad(a.sum() + b.square().sum(), x) for a, b in ((flat, y), expected))
        torch.testing.assert_close(*gradients)
    assert set(fallbacks(reports)) == set(SEEDS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_types_limits_and_nan(dtype, by_numpy):
    x = torch.tensor([1.0, math.nan], dtype=dtype).repeat(1000, 1)
    none, some, everything, off, empty = compiled(
        lambda x: [*(F.dropout(x, p) for p in (0, 0.2, 1)), F.dropout(x, 0.2, training=False), F.dropout(x[:0])]
    )[0](x)
    torch.testing.assert_close((none, everything, off, empty), (x, x * 0, x, x[:0]), equal_nan=True)
    assert (some.dtype, some[:, 0].unique().tolist()) == (dtype, [0, 1.25])
    assert abs(some[:, 0].double().mean() - 1) < 0.06
    assert some[:, 1].isnan().all()


def test_a_graph_that_pytorch_runs_has_the_same_masks(monkeypatch, by_numpy):
    (ours, reports), x = compiled(twice), torch.ones(5, 7, requires_grad=True)
    y = ours(x)

    def refuse(*_):
        raise Unsupported("it is refused")

    monkeypatch.setattr(compiling, "Translation", refuse)
    y.sum().backward()
    assert ("nautilus_backend::uniform", "it is refused") in fallbacks(reports)
    assert y.any()
    assert torch.equal(x.grad, y)


def test_the_option_is_a_bool():
    with pytest.raises(nautilus.ArgumentError, match="fallback_random must be True or False, not 'no'"):
        Settings.checked({"fallback_random": "no"}, None)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_new_masks():
    ours, x = compiled(twice)[0], torch.ones(64, 64, device="cuda")
    ours(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x)
    first, second = (graph.replay() or y.clone() for _ in range(2))
    assert set(first.unique().tolist()) == {0, 12}
    assert not torch.equal(first, second)
