"""Training graphs give eager's gradients, and neither save nor copy more than they need."""

import re

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

LABELS, WEIGHTS = torch.tensor([3, -100, 0, 4]), torch.tensor([0.5, 1, 2, 3, 4])
LOSSES = {
    "weighted": lambda x: F.cross_entropy(x, LABELS, WEIGHTS, label_smoothing=0.1),
    "each_pixel": lambda x: F.cross_entropy(x.view(2, 5, 2, 1), LABELS.view(2, 2, 1), reduction="none"),
    "one_sample": lambda x: F.cross_entropy(x[0], LABELS[0], WEIGHTS, reduction="sum"),
    "chosen": lambda x: x.T.log_softmax(0).gather(0, LABELS.clamp_min(0)[None]),
    "checkpointed": lambda x: checkpoint(F.cross_entropy, x.sin(), LABELS, use_reentrant=False),
}


def saved_by(function, *inputs):
    """The tensors that a call saves for its gradient."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return saved


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_eagers_gradient(name, monkeypatch):
    use_the_reference(monkeypatch)
    ours, reports = compiled(LOSSES[name])
    assert_agrees(ours, LOSSES[name], [normal(4, 5)])
    assert not fallbacks(reports)


def test_a_loss_takes_any_number_of_rows(monkeypatch):
    use_the_reference(monkeypatch)
    ours, reports = compiled(F.cross_entropy, dynamic=True)
    for rows in (4, 3):
        assert_agrees(ours, F.cross_entropy, [normal(rows, 5), LABELS[:rows].clone()])
    assert len(reports) == 2 and not fallbacks(reports)


def test_logits_are_saved_in_their_own_type_with_aligned_rows_and_then_overwritten(place):
    def loss(x, weight):
        return F.cross_entropy((x @ weight.T).float(), labels, reduction="sum")

    labels = torch.tensor([514, -100, 0, 77], device=place)
    inputs = [normal(rows, 8, dtype=torch.bfloat16).to(place) for rows in (4, 515)]
    ours, reports = compiled(loss)
    assert_agrees(ours, loss, inputs, tolerance=0.05)
    (logits,) = (x for x in saved_by(ours, *inputs) if x.numel() == 4 * 515)
    assert logits.dtype == torch.bfloat16 and logits.stride(0) % 8 == 0
    assert not fallbacks(reports) and len(re.findall(r"= sum\(", reports[1].source)) == 2  # the two products
    assert re.search(r"-> \w+' \{", reports[1].source)


def test_a_retained_graph_keeps_its_logits(monkeypatch):
    use_the_reference(monkeypatch)
    x, weight = normal(4, 2), normal(2, 50)
    loss = compiled(lambda x: F.cross_entropy(x @ weight, LABELS))[0](x)
    (expected,) = torch.autograd.grad(F.cross_entropy(x @ weight, LABELS), x)
    for is_retained in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=is_retained)[0], expected)


def test_an_activation_is_computed_again(monkeypatch):
    use_the_reference(monkeypatch)
    ours, _ = compiled(lambda x, weight: (y := x @ weight) * y.tanh())
    assert sum(x.shape == (4, 6) for x in saved_by(ours, normal(4, 3), normal(3, 6))) == 1


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (2, 3, 0), (3, 1, 1)])
def test_a_pool_saves_narrow_positions(size, stride, padding, monkeypatch):
    def pooled(x):
        return F.max_pool2d(x, size, stride, padding, ceil_mode=True)

    use_the_reference(monkeypatch)
    ours, x = compiled(pooled)[0], normal(1, 2, 7, 6)
    assert_agrees(ours, pooled, [x])
    assert [x.dtype for x in saved_by(ours, x) if not x.is_floating_point()] == [torch.int16]


def test_parts_that_are_transposed_and_stacked_are_written_in_place(place):
    """So the gradients of queries, keys and values meet. Here one kernel makes two of the parts."""

    def joined(a, b, weight):
        first = a @ b
        return torch.stack([first.sin(), first.cos(), b @ a]).permute(2, 0, 1, 3).reshape(4, -1) @ weight

    inputs = [normal(*shape).detach().to(place) for shape in ((2, 4, 4), (2, 4, 4), (24, 4))]
    ours, reports = compiled(joined)
    torch.testing.assert_close(ours(*inputs), joined(*inputs), rtol=1e-4, atol=1e-4)
    assert not re.search("Joined.* =|Copy", reports[0].source), reports[0].source
