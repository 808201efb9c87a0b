"""A compiled function that changes its arguments does so in place, wherever no old value is still needed."""

import re

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import compiled, normal, outcome, use_the_reference  # noqa: E402

from nautilus.frontends.pytorch.compiling import CompiledGraph  # noqa: E402


def momentum(p, v, g):
    v.mul_(0.9).add_(g)
    p.sub_(v, alpha=0.1)


def normalized(p, v, g):
    p.div_(p.abs().sum(1, keepdim=True))
    return p, p @ v.T


def viewed(p, v, g):
    return p.mul_(g)[1:]


def old_needed_later(p, v, g):
    old = p.clone()
    p.add_(1)
    return (p @ v.T) @ old


def also_returned(p, v, g):
    new = p + g
    p.copy_(new)
    return new


def swapped(p, v, g):
    old = p.clone()
    p.copy_(v)
    v.copy_(old)


def shifted(p, v, g):
    p[1:] += p[:-1].clone()


def transposed(p, v, g):
    p.copy_(p.T * 2)


def replaced(p, v, g):
    p.copy_(v @ g)


def read_by_pytorch(p, v, g):
    totals = p.i0()
    p.neg_()
    return totals


#: how many of the arguments are certainly written in place
CASES = {momentum: 2, normalized: 1, transposed: 1, replaced: 1}
CASES |= dict.fromkeys((viewed, old_needed_later, also_returned, swapped, shifted, read_by_pytorch), 0)


@pytest.mark.parametrize(("size", "dynamic"), [(24, False), (7, False), (9, True)])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_arguments_change_as_in_eager(function, size, dynamic, monkeypatch):
    returned, call = [], CompiledGraph.__call__
    monkeypatch.setattr(CompiledGraph, "__call__", lambda *x: returned.append(call(*x)) or returned[-1])
    ours, _ = compiled(function, dynamic)
    values = torch.randn(3, size, size, generator=torch.Generator().manual_seed(0))
    mine, theirs = ([x.clone() for x in values] for _ in range(2))
    for _ in range(2):
        found, expected = ours(*mine), function(*theirs)
        torch.testing.assert_close((found, mine), (expected, theirs), rtol=1e-4, atol=1e-4)
    addresses = {x.data_ptr() for x in mine}
    assert sum(x.data_ptr() in addresses for x in returned[-1][: CASES[function]]) == CASES[function]
    assert function is not normalized or found[0] is mine[0]
    assert function is not also_returned or found.data_ptr() not in addresses


def test_a_step_of_an_optimizer_is_one_def_with_updates():
    weight, velocity = torch.nn.Parameter(torch.ones(8, 8).T), torch.ones(8, 8).T
    step, reports = compiled(momentum)
    with torch.no_grad():
        step(weight, velocity, torch.ones(8, 8))
    assert re.search(r"-> \(\w+', \w+'\) \{", reports[0].source) and len(reports[0].kernels) == 1
    torch.testing.assert_close(weight.detach(), torch.full((8, 8), 0.81))
    assert weight._version > 0


def test_a_training_graph_updates_running_statistics_in_place(place, monkeypatch):
    returned, call = [], CompiledGraph.__call__
    monkeypatch.setattr(CompiledGraph, "__call__", lambda *x: returned.append(call(*x)) or returned[-1])
    mine, theirs = (torch.nn.BatchNorm1d(4, device=place) for _ in range(2))
    ours, _ = compiled(mine)
    x = normal(6, 4).to(place)
    torch.testing.assert_close(outcome(ours, [x], mine.parameters()), outcome(theirs, [x], theirs.parameters()))
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict())
    assert {id(x) for x in returned[0][:3]} == {id(x) for x in mine.buffers()}


def test_a_gradient_sees_the_old_value_of_a_changed_buffer(monkeypatch):
    def function(x, buffer):
        scale = buffer[1:] * 2
        buffer.add_(1)
        return (x * scale).sin()

    use_the_reference(monkeypatch)
    x, mine, theirs = normal(4), torch.arange(5.0), torch.arange(5.0)
    torch.testing.assert_close(
        outcome(lambda x: compiled(function)[0](x, mine), [x]), outcome(lambda x: function(x, theirs), [x])
    )
    torch.testing.assert_close(mine, theirs)
