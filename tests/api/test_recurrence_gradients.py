"""The gradients of recurrences, through the reference, against PyTorch's autograd on plain loops."""

import re

import numpy as np
import pytest
from support import example

import nautilus

torch = pytest.importorskip("torch")
F = torch.nn.functional

KERNELS = example("recurrences")
IN_F64 = re.sub(r"\b(bf16|f16|f32)\b", "f64", KERNELS)


def scanned(step, *arrays):
    """Stacks along axis 1 the states that a step gives, from 0."""
    states = [0]
    for t in range(arrays[0].shape[1]):
        states.append(step(states[-1], *(array[:, t] for array in arrays)))
    return torch.stack(states[1:], 1)


def gated_scan(x, g):
    return scanned(lambda state, x, g: g.exp() * state + x, x, g)


def selective_scan(u, delta, a, into, out):
    states = gated_scan((delta * u)[..., None] * into[:, :, None], delta[..., None] * a)
    return (states * out[:, :, None]).sum(-1)


def gated_linear_attention(q, k, v, g):
    return (q[..., None] * gated_scan(k[..., None] * v[..., None, :], g[..., None])).sum(-2)


def decayed_attention(q, k, v, g):
    return gated_linear_attention(q, k, v, g[..., None])


def delta_rule(q, k, v, g, beta):
    def step(state, k, v, g, beta):
        decayed = g.exp()[..., None, None] * state
        error = v - (k[..., None] * decayed).sum(-2)
        return decayed + (beta[..., None] * k)[..., None] * error[..., None, :]

    return (q[..., None] * scanned(step, k, v, g, beta)).sum(-2)


def lstm(x, w, r):
    hidden, cell = [torch.zeros_like(x[0])], 0
    for row in x:
        i, f, g, o = row @ w.mT + hidden[-1] @ r.mT
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        hidden.append(o.sigmoid() * cell.tanh())
    return torch.stack(hidden[1:])


def heat(u):
    for _ in range(3):
        wide = F.pad(u[None], (1, 1, 1, 1), "replicate")[0]
        u = 0.2 * (u + wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:])
    return u


def tridiagonal(low, mid, high, rhs):
    return torch.linalg.solve(mid.diag_embed() + low[:, 1:].diag_embed(-1) + high[:, :-1].diag_embed(1), rhs)


def time_warp(x, y):
    best = {}
    for i, j in np.ndindex(x.shape[1], y.shape[1]):
        before = [best[at] for at in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if at in best]
        best[i, j] = (x[:, i] - y[:, j]).abs() + (torch.stack(before).amin(0) if before else 0)
    return best[i, j]


def shortest_paths(via):
    for k in range(len(via)):
        via = torch.minimum(via, via[:, k, None] + via[k])
    return via


def cholesky(a):
    return torch.linalg.cholesky(a.tril() + a.tril(-1).mT)


def assert_matches_autograd(kernel, function, arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*tensors)
    np.testing.assert_allclose(kernel.reference(*arrays), result.detach(), atol=1e-10)
    seed = np.random.default_rng(1).standard_normal(result.shape)
    found = kernel.gradient().reference(*arrays, seed)
    wanted = torch.autograd.grad(result, tensors, torch.tensor(seed))
    for ours, theirs in zip(found if len(arrays) > 1 else [found], wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.random(shape) for shape in shapes]


QKV = (2, 5, 2, 3), (2, 5, 2, 3), (2, 5, 2, 4)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gated_scan, [(2, 5, 3)] * 2),
        (selective_scan, [(2, 5, 3), (2, 5, 3), (3, 4), (2, 5, 4), (2, 5, 4)]),
        (decayed_attention, [*QKV, (2, 5, 2)]),
        (gated_linear_attention, [*QKV, (2, 5, 2, 3)]),
        (delta_rule, [*QKV, (2, 5, 2), (2, 5, 2)]),
        (lstm, [(5, 2, 3), (4, 3, 3), (4, 3, 3)]),
        (heat, [(4, 5)]),
        (tridiagonal, [(2, 5)] * 4),
        (time_warp, [(2, 5), (2, 4)]),
        (shortest_paths, [(6, 6)]),
        (cholesky, [(2, 5, 5)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_example_has_the_gradient_that_autograd_finds(function, shapes):
    kernel, arrays = nautilus.parse(IN_F64, function.__name__), draw(*shapes)
    if function is cholesky:
        arrays[0] += 5 * np.eye(5)
    assert_matches_autograd(kernel.given(steps=3) if function is heat else kernel, function, arrays)


@pytest.mark.parametrize("size", [1, 2, 6])
@pytest.mark.parametrize("guard", ["edge", "wrap", "mirror"])
def test_a_guard_in_a_step_sends_the_gradient_to_the_element_that_was_read(guard, size):
    text = f"""def f(X: f64[N]) -> Y: f64[N] {{
      U[t < 3, x] = X[x] if t == 0 else sin({guard}(U[t - 1, x + 2])) * {guard}(U[t - 1, x - 1])
      Y[x] = U[2, x]
    }}"""
    places = np.pad(np.arange(size), 2, {"mirror": "reflect"}.get(guard, guard))

    def function(u):
        for _ in range(2):
            u = u[places[4:]].sin() * u[places[1:-3]]
        return u

    kernel = nautilus.parse(text).given(N=size)
    assert_matches_autograd(kernel, function, draw(size))
    assert size < 6 or "sum(" not in kernel.gradient().text  # it gathers from its neighbours


def test_a_reduction_of_a_cycle_may_start_after_or_before_zero():
    text = """def f(X: f64[N], W: f64[3]) -> Y: f64[N] {
      Y[i] = X[i] + (sum(W[k + 1] * max(pad(Y[i + k - m - 2], 0) for m < 2) for k in -1..2) if i > 1 else 0)
    }"""

    def function(x, w):
        y = [x.new_zeros(())] * 4
        for i, value in enumerate(x):
            terms = (w[k + 1] * torch.maximum(y[i + k + 2], y[i + k + 1]) for k in (-1, 0, 1))
            y.append(value + (sum(terms) if i > 1 else 0))
        return torch.stack(y[4:])

    assert_matches_autograd(nautilus.parse(text).given(N=7), function, draw(7, 3))


def test_a_running_maximum_that_is_carried_keeps_its_gradient():
    text = """def f(X: f64[N]) -> Y: f64[N] {
      Top[i] = max(pad(Top[i - 1], 0), X[i])
      Y[i] = exp(Top[i] - max(Top[i], 0)) * pad(Top[i - 1], 0)
    }"""
    kernel = nautilus.parse(text).given(N=6)
    assert_matches_autograd(kernel, lambda x: F.pad(x.cummax(0).values, (1, -1)), draw(6))


def test_the_adjoint_of_linear_attention_is_linear_attention_backwards():
    backward = nautilus.parse(KERNELS, "decayed_attention").given(B=2, L=256, H=4, D=64, E=128).gradient("Q", "K", "V")
    step = "Q[b, t, h, d] * dO[b, t, h, e] + exp(pad(G[b, t + 1, h], 0.0)) * pad(dState[b, t + 1, h, d, e], 0.0)\n"
    assert step in backward.text
    assert "= sum(K[b, t, h, d] * dState[b, t, h, d, e] for d < 64)" in backward.text
    assert backward.forward is None  # the state is not saved


def test_a_state_that_is_an_output_is_saved():
    backward = nautilus.parse(IN_F64, "lstm").given(L=5, B=2, N=3).gradient()
    assert "It takes H from lstm_forward" in backward.text
    arrays = draw((5, 2, 3), (4, 3, 3), (4, 3, 3), (5, 2, 3))
    with_saved = backward.reference(*arrays, backward.forward.reference(*arrays[:3]))
    for ours, whole in zip(with_saved, backward.reference(*arrays), strict=True):
        np.testing.assert_allclose(ours, whole)


def test_a_backward_recurrence_has_a_gradient_in_turn():
    backward = nautilus.parse(IN_F64, "gated_scan").gradient("G")

    def function(x, g, seed):
        return torch.autograd.grad(gated_scan(x, g), g, seed, create_graph=True)[0]

    assert_matches_autograd(backward, function, draw(*[(2, 4, 3)] * 3))
