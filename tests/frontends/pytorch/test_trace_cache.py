"""A graph that was traced once is not traced again, and no other graph is ever taken for it."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from frontends.pytorch.support import compiled, fallbacks, use_the_reference  # noqa: E402

from nautilus.frontends.pytorch import tracing  # noqa: E402


@pytest.fixture
def schedule_cache():
    """Here it stays on."""


@pytest.fixture
def traces(monkeypatch, empty_cache):
    """The graphs that have gone through AOTAutograd."""
    traced, trace = [], tracing.through_autograd
    monkeypatch.setattr(tracing, "through_autograd", lambda *args: traced.append(args[1]) or trace(*args))
    monkeypatch.setattr("nautilus.api.compile_server.start_server", lambda: None)
    use_the_reference(monkeypatch)
    return traced


def check(function, *inputs, **options):
    """Compiles afresh, and compares the results, their strides and what becomes of the inputs with eager's."""
    ours, reports = compiled(function, **options)
    copies = [[x.detach().clone().requires_grad_(x.requires_grad) for x in inputs] for _ in range(2)]
    found, expected = ours(*copies[0]), function(*copies[1])
    torch.testing.assert_close((found, copies[0]), (expected, copies[1]), check_stride=True, rtol=1e-2, atol=1e-2)
    return found, copies[0], reports


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


NETWORK = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.MaxPool2d(2))
STORED = {
    "a network": (NETWORK.eval().requires_grad_(False), values(2, 3, 8, 8).to(memory_format=torch.channels_last)),
    "attention": (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), values(1, 2, 8, 4)),
    "a fallback": (lambda x: x.exp().mode()[0] + 1, values(5, 6)),
    "views of results": (lambda x: ((x[..., 1::2] * 2).T, x.sum(0).reshape(2, 3)), values(5, 6)),
    "odd arguments": (lambda x: x.clamp(min=-float("inf")).double() + torch.ones(6, device=x.device), values(5, 6)),
}


@pytest.mark.parametrize("name", STORED)
def test_a_second_compile_gives_the_same_without_tracing(name, traces):
    (first,), (second,) = (check(*STORED[name])[2] for _ in range(2))
    assert len(traces) == 1
    assert (second.source, second.fallbacks, second.translated) == (first.source, first.fallbacks, first.translated)


def test_a_stored_dropout_draws_anew_and_follows_its_option(traces):
    def drawn(seed, **options):
        ours = compiled(lambda x: F.dropout(x, 0.5), **options)[0]
        return torch.manual_seed(seed) and ours(torch.ones(64)).tolist()

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(traces) == 1
    assert drawn(1, fallback_random=True) == (torch.manual_seed(1) and F.dropout(torch.ones(64), 0.5).tolist())


def test_whatever_decides_a_trace_is_in_its_key(traces):
    def scaled(factor):
        return lambda x: x @ x * factor

    x = values(4, 4)
    for _ in range(2):
        for factor, array in [(2, x), (3, x), (2, x.T), (2, x.double()), (2, x[:2, :2])]:
            check(scaled(factor), array)
        with torch.autocast("cpu", torch.bfloat16):
            assert check(scaled(2), x)[0].dtype == torch.bfloat16
    assert len(traces) == 6


def test_a_graph_that_changes_an_input_is_traced_each_time(traces):
    for _ in range(2):
        check(lambda x: x.add_(1) * 2, values(5))
    assert len(traces) == 2


def test_an_output_that_is_a_view_of_an_input_stays_one(traces):
    for _ in range(2):
        (view, _), (x,), _ = check(lambda x: (x[1:], x + 1), values(5))
        assert view._base is x
    assert len(traces) == 2


def test_a_stored_inference_graph_does_not_serve_a_call_that_needs_gradients(traces):
    def sine(x):
        return x.sin()

    for needs_gradient in (False, True, True):
        y, (x,), _ = check(sine, values(5).requires_grad_(needs_gradient))
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert len(traces) == 3


def test_a_stored_graph_records_no_gradient_in_its_fallbacks(traces):
    for _ in range(2):
        y, _, reports = check(lambda x: x.mode()[0].detach(), values(5).requires_grad_())
        assert fallbacks(reports) and not y.requires_grad


def test_dynamic_sizes_are_traced_each_time(traces):
    for _ in range(2):
        check(lambda x: x * x.shape[0], values(5), dynamic=True)
    assert len(traces) == 2


def test_a_function_that_dynamo_does_not_look_into_may_change(traces):
    factor = [2]
    opaque = torch.compiler.allow_in_graph(lambda x: x * factor[0])
    for factor[0] in (2, 3):
        check(lambda x: opaque(x) + 1, values(5))
    assert len(traces) == 2
