"""Scans and recurrent layers become recurrences, and give eager's results and gradients."""

import math
import re

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, stepwise, use_the_reference  # noqa: E402
from torch._higher_order_ops import associative_scan, scan  # noqa: E402
from torch._higher_order_ops.associative_scan import associative_scan_op  # noqa: E402

from nautilus.frontends.pytorch import recurrent_layers  # noqa: E402


def linear_scan(gates, terms, dim, reverse=False):
    """PyTorch's function refuses tensors on the host, so for those this calls its operator in the same way."""

    def combine(a1, b1, a2, b2):
        return [a1 * a2, a2 * b1 + b2]

    if gates.is_cuda:
        return associative_scan(lambda x, y: combine(*x, *y), [gates, terms], dim, reverse)[1]
    xs = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in (gates, terms)]
    states = associative_scan_op(combine, xs, ())[1]
    return (states.flip(0) if reverse else states).movedim(0, dim)


def linear_steps(gates, terms, dim, reverse=False):
    pairs = torch.stack([gates, terms]).movedim(dim + 1, 0)
    return stepwise(lambda h, x: (x[0] * h + x[1],) * 2, 0, pairs, reverse)[1].movedim(0, dim)


def plain(*shapes, **where):
    return [normal(*shape).detach().to(**where) for shape in shapes]


def heads(report):
    return re.findall(r"def \w+\((.*?)\) -> (.*?) {", report.source, re.DOTALL)


def test_a_state_space_model_is_one_def_that_stores_no_state(place):
    def model(scanned, u, delta, a, b, c):
        states = scanned((delta[..., None] * a).exp(), (delta * u)[..., None] * b[:, :, None], 1)
        return torch.einsum("bldn,bln->bld", states, c) + u

    u, delta, a, b, c = plain((2, 9, 4), (2, 9, 4), (4, 3), (2, 9, 3), (2, 9, 3), device=place)
    ours, reports = compiled(lambda *x: model(linear_scan, *x))
    assert_agrees(ours, lambda *x: model(linear_steps, *x), [u, delta.abs(), -a.abs(), b, c])
    assert fallbacks(reports) == []
    assert len(heads(reports[0])) == 1 and "4, 3]" not in heads(reports[0])[0][1]


def test_a_backward_scan_at_dynamic_sizes_flips_nothing(monkeypatch):
    use_the_reference(monkeypatch)
    ours, reports = compiled(lambda a, x: linear_scan(a.sigmoid(), x, 2, reverse=True), dynamic=True)
    for shape in ((2, 3, 5), (4, 2, 7)):
        assert_agrees(ours, lambda a, x: linear_steps(a.sigmoid(), x, 2, reverse=True), plain(shape, shape))
    assert fallbacks(reports) == [] and len(reports) == 1
    assert "i + 1" in reports[0].source and "- i" not in reports[0].source


@pytest.mark.parametrize("reverse", [False, True])
def test_training_through_a_scan_saves_no_weight_for_each_step(reverse, monkeypatch):
    def network(scanned, x, first, w, r):
        def step(carry, x):
            hidden = (x @ w + carry[0] @ r).tanh()
            return (hidden, carry[1] * 0.5 + hidden.sum(1)), hidden + carry[1].sin()[:, None]

        return scanned(step, (first, first[:, 0] * 2), x.transpose(0, 1), reverse=reverse)

    use_the_reference(monkeypatch)
    ours, reports = compiled(lambda *x: network(scan, *x), dynamic=reverse)
    assert_agrees(ours, lambda *x: network(stepwise, *x), [normal(2, 5, 3), normal(2, 4), normal(3, 4), normal(4, 4)])
    assert fallbacks(reports) == [] and [report.kind for report in reports] == ["forward", "backward"]
    assert not any("[5, 4, 4]" in report.source for report in reports)


def viterbi(best, x):
    best, choice = (best[:, None] + x.view(3, 3)).max(0)
    return best - best.sort().values[1], choice


def nested(carry, x):
    last, ys = scan(lambda c, y: ((c * y).sin() + 1, c + y), carry[0].clone(), x.view(3, 3).sum(1) + carry)
    return ys.tanh() * last, ys.flip(0)


STEPS = {
    "choices": (viterbi, lambda: torch.zeros(3)),
    "a scan in a scan": (nested, lambda: torch.ones(3)),
    "a counter": (lambda n, x: (n + 100, x * n), lambda: torch.zeros((), dtype=torch.int8)),
    "a delay": (lambda old, x: (x[:3].clone(), old - x[3:6]), lambda: torch.ones(3)),
    "a swap": (lambda c, x: ((c[1].clone(), c[0] * 0.5), c[0] + x[0]), lambda: (torch.ones(2), torch.arange(2.0))),
    "a total": (lambda c, x: (c + x.view(3, 3) @ x.view(3, 3), c.new_ones(2)), lambda: torch.eye(3)),
    "a transpose": (lambda c, x: ((c.T + x.view(3, 3)).contiguous(), c[0] * 1), lambda: torch.zeros(3, 3)),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_of_other_kinds(name, monkeypatch):
    use_the_reference(monkeypatch)
    step, first = STEPS[name]
    ours, reports = compiled(lambda x: [scan(step, first(), xs) for xs in (x, x[:1])])
    assert_agrees(ours, lambda x: [stepwise(step, first(), xs) for xs in (x, x[:1])], plain((4, 9)))
    assert fallbacks(reports) == []


def test_an_index_is_checked_at_every_step(monkeypatch):
    def machine(scanned, table, letters):
        return scanned(lambda state, x: (table[state, x], state + 0), torch.zeros(2, dtype=torch.int64), letters)

    use_the_reference(monkeypatch)
    ours, reports = compiled(lambda *x: machine(scan, *x))
    table, letters = torch.tensor([[1, 2], [2, 0], [0, 7]]), torch.tensor([[0, 1], [1, 0], [1, 0], [0, 1]])
    assert_agrees(ours, lambda *x: machine(stepwise, *x), [table, letters])
    assert fallbacks(reports) == []
    with pytest.raises(Exception, match="an index is out of range"):
        ours(table, torch.ones_like(letters))


def test_a_step_without_a_translation_leaves_the_scan_to_pytorch(monkeypatch):
    def step(carry, x):
        return (carry + x).i0().log(), carry * x

    use_the_reference(monkeypatch)
    ours, reports = compiled(lambda x: scan(step, x[0] * 2, x))
    assert_agrees(ours, lambda x: stepwise(step, x[0] * 2, x), plain((4, 3)))
    assert fallbacks(reports) == [("scan", "its step has aten::i0: it has no translation")]


def test_a_narrow_state_is_carried_wide(monkeypatch):
    use_the_reference(monkeypatch)
    ones = torch.ones(600, dtype=torch.bfloat16)
    assert compiled(lambda x: linear_scan(x, x, 0))[0](ones)[-1] == 600  # steps in bf16 would stop at 256


LAYERS = {
    "lstm": lambda: torch.nn.LSTM(3, 4, batch_first=True, proj_size=2),
    "gru": lambda: torch.nn.GRU(3, 4, bidirectional=True),
    "rnn": lambda: torch.nn.RNN(3, 4, 2, nonlinearity="relu", bias=False),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "is_unrolled"), [*((name, False) for name in LAYERS), ("lstm", True)])
def test_recurrent_layers(name, is_unrolled, place, monkeypatch):
    if is_unrolled:
        monkeypatch.setattr(recurrent_layers, "USES_SCAN", False)
    if place == "cpu":
        use_the_reference(monkeypatch)
    torch.manual_seed(0)
    layer = LAYERS[name]().to(place).requires_grad_(name != "gru")
    with torch._dynamo.config.patch(allow_rnn=True), torch.backends.cudnn.flags(enabled=False):
        ours, reports = compiled(lambda x: layer(x))
        trained = [x for x in layer.parameters() if x.requires_grad]
        assert_agrees(ours, layer, plain((5, 5, 3), device=place), trained)
    assert fallbacks(reports) == [] and ("Previous" in reports[0].source) == recurrent_layers.USES_SCAN


def test_logcumsumexp_of_extreme_values(place):
    inf, nan = math.inf, math.nan
    rows = [[-inf, -inf, 0, -1e3, 1e3, 999], [1, inf, 2, inf, -inf, 0], [-3e38, 3e38, 1, nan, inf, 2]]
    x, (ours, reports) = torch.tensor(rows, device=place), compiled(lambda x: x.logcumsumexp(-1))
    torch.testing.assert_close(ours(x).cpu(), x.cpu().logcumsumexp(-1), equal_nan=True)
    assert fallbacks(reports) == []


def test_the_gradient_of_logcumsumexp(monkeypatch):
    def function(x):
        return x.logcumsumexp(0), x[:1].logcumsumexp(0), x[0, 0].logcumsumexp(0)

    use_the_reference(monkeypatch)
    ours, reports = compiled(function, dynamic=True)
    assert_agrees(ours, function, [normal(5, 3)])
    assert fallbacks(reports) == []
