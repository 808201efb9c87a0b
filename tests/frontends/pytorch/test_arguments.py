"""What a def is passed: axes that it treats alike as one, and a tensor once in place of its shifted slices."""

import re

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402

X, Y, AT = normal(3, 5, 7).detach(), normal(3, 5, 7).detach(), torch.arange(105).reshape(3, 5, 7) % 3

#: A function, its inputs, and the shapes in the head of its one def.
CASES = {
    "a map": (lambda x, y: x * y.sigmoid(), [X, Y], ["105"] * 3),
    "a scale for each plane": (lambda x, y: x * y[:, None, None], [X, Y[:, 0, 0].clone()], ["3, 35", "3", "3, 35"]),
    "a shared row": (lambda x, y: x * y, [X, Y[0, 0]], ["3, 5, 7", "7", "3, 5, 7"]),
    "a maximum over the first axis": (lambda x: x.amax(0).exp(), [X], ["3, 35", "35"]),
    "a softmax over the last axis": (lambda x: x.softmax(2), [X], ["3, 5, 7"] * 2),
    "a sum of planes": (lambda x: x.sum((1, 2)), [X], ["3, 35", "3"]),
    "a scan": (lambda x: x.cumsum(0), [X], ["3, 35"] * 2),
    "whole vectors": (lambda x: x.exp(), [normal(3, 8).detach()], ["3, 8"] * 2),
    "planes with gaps": (lambda x: x[:, 1:].exp(), [X], ["3, 28"] * 2),
    "rows with gaps": (lambda x, y: x[..., 1:] + y, [X, Y[..., 1:].clone()], ["3, 5, 6"] * 3),
    "a transposed operand": (lambda x: x + x.mT, [normal(2, 5, 5).detach()], ["2, 5, 5"] * 2),
    "an index as a value": (lambda x: x.tril(), [X], ["3, 5, 7"] * 2),
    "a gather from a vector": (lambda x, at: x[at], [X[0, 0], AT], ["105", "7", "105"]),
    "a gather along an axis": (lambda x, at: x.gather(0, at), [X, AT], ["3, 5, 7"] * 3),
    "a stencil": (
        lambda x: x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1],
        [X.view(7, 15)],
        ["7, 15", "5, 13"],
    ),
    "halves": (lambda x: x[:, :8] * x[:, 8:], [normal(3, 16).detach()], ["3, 8"] * 3),
}


@pytest.mark.parametrize("name", CASES)
def test_the_shapes_that_a_def_is_given(name, place):
    function, inputs, shapes = CASES[name]
    ours, reports = compiled(function)
    assert_agrees(ours, function, [x.to(place) for x in inputs])
    assert re.findall(r": \w+\[(.*?)\]", reports[0].source) == shapes


@pytest.mark.parametrize("name", CASES)
def test_with_a_dynamic_first_axis_and_gradients(name, monkeypatch):
    use_the_reference(monkeypatch)
    function, inputs, _ = CASES[name]
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    ours, reports = compiled(function, dynamic=None)
    assert_agrees(ours, function, inputs)
    assert_agrees(ours, function, [torch.cat([x, x.flip(0)]) if len(x) == len(inputs[0]) else x for x in inputs])
    assert not fallbacks(reports)
