"""Each family of ATen's operators is translated, with its gradients, and gives what eager PyTorch gives."""

import pytest

torch = pytest.importorskip("torch")
F, aten = torch.nn.functional, torch.ops.aten

from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from nautilus.frontends.pytorch.compiling import compile_graph  # noqa: E402
from nautilus.frontends.pytorch.rules import RULES  # noqa: E402
from nautilus.frontends.pytorch.settings import Settings  # noqa: E402

X, Y, IMAGE = normal(3, 4, 6), normal(4, 1), normal(2, 4, 7, 6)
Q, K, V = normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 8)
IDS, SIGNED = torch.tensor([[0, 2], [2, 2]]), torch.tensor([-7, -3, 0, 5, 120])
KEEP = torch.arange(35).reshape(5, 7) % 3 * torch.arange(5)[:, None] > 0  # its first query sees nothing


def constant(*tensors):
    return [x.detach() for x in tensors]


CASES = {
    "activations": (
        lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.elu(x), F.leaky_relu(x, 0.1), x.relu()),
        [X],
    ),
    "smooth rectifiers": (lambda x, w: (F.mish(x * 15), F.softplus(x * 9, 2, 12), F.prelu(x, w)), [X, normal(4)]),
    "arithmetic": (
        lambda x, y: (x.add(y, alpha=2) / y, x.clamp(-1, 0.5) ** 3, x.atan(), torch.where(x > y, x, 0.5), x.triu(1)),
        [X, Y],
    ),
    "integers": (
        lambda i: (i // 2, i % 3, i.fmod(-2), i.div(2, rounding_mode="trunc"), i / 2, i.char() * 3, i.byte(), ~(i > 0)),
        [SIGNED],
    ),
    "narrow floats are compared as they would be stored": (
        lambda x: ((x * 3) == (x * 3).amax(), x == 0.1, (x * 3).long()),
        [torch.tensor([0.1, 0.333, 85.5, 85.0]).bfloat16()],
    ),
    "views": (
        lambda x: (x[1:, -3::2].transpose(0, 2).reshape(4, 6) + 1, x.split([1, 5], 2)[1] * x[..., -1:], x.flip(1)),
        [X],
    ),
    "joins": (lambda x: (torch.cat([x, -x[:, :2]], 1), F.pad(x, (1, -2), value=3.0), x.repeat(2, 1, 2)), [X]),
    "shifts": (
        lambda x: (
            x.roll((1, -8, 2), (0, 2, 0)),
            x.roll(5),
            F.pad(x.cumsum(1), (0, 0, 2, 0)),
            F.pad(x.cumsum(2), (1, 1)),
        ),
        [X],
    ),
    "indexing": (
        lambda x, i: (
            F.embedding(i, x[0], padding_idx=0),
            x[:, i - 1],
            x[:, i - 1, i[0]],
            x[0].gather(1, i.repeat(2, 1)),
        ),
        [X, IDS],
    ),
    "reductions": (
        lambda x: (x.sum((0, 2)), x.mean(), x.amax(1), x.max(2), x.argmin(), x.var(1), x.cumsum(1), (x > 1).any(0)),
        [X],
    ),
    "norms": (
        lambda x, w: (F.layer_norm(x, [6], w, w), F.rms_norm(x, [6], w), F.group_norm(x, 2, w[:4]), x.softmax(1)),
        [X, normal(6)],
    ),
    "batch norm": (
        lambda x, w: (F.batch_norm(x, None, None, w, w, training=True), F.batch_norm(x, *constant(w, w.abs()), w)),
        [IMAGE, normal(4)],
    ),
    "scatters that reduce": (
        lambda x, at: [x.scatter_reduce(1, at, x.sin(), way) for way in ("mean", "amin")],
        [normal(2, 3), torch.tensor([[0, 2, 0], [1, 1, 1]])],
    ),
    "loss": (lambda x, t: F.cross_entropy(x[0], t, ignore_index=2), [X, torch.tensor([0, 2, 5, 1])]),
    "products": (
        lambda x, w: (F.linear(x, w, w[:, 0]), x @ x.mT, x[0, 0] @ w[0], torch.einsum("abc,dc->dba", x, w)),
        [X, normal(5, 6)],
    ),
    "convolutions": (
        lambda x, w: (
            F.conv2d(x, w, w[:, 0, 0, 0], stride=2, padding=(2, 1), dilation=(2, 1), groups=2),
            F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1, groups=2),
            F.conv2d(x[:, :2, :6], w, stride=(3, 2)),
        ),
        [IMAGE, normal(4, 2, 3, 2)],
    ),
    "pooling": (
        lambda x: (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (1, 3)),
        ),
        [IMAGE],
    ),
    "causal attention": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True), [Q, K, V]),
    "masked attention": (
        lambda q, k, v, m: F.scaled_dot_product_attention(q[:, :2], k, v, m, scale=0.3),
        [Q, K, V, KEEP],
    ),
    "no elements": (lambda x: (x.sum(0), x.exp(), x.T @ x), [normal(0, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name, monkeypatch):
    use_the_reference(monkeypatch)
    function, inputs = CASES[name]
    ours, reports = compiled(function)
    assert_agrees(ours, function, inputs)
    assert reports
    assert fallbacks(reports) == []


def test_attention_with_a_mask_for_each_window_is_one_kernel(monkeypatch):
    use_the_reference(monkeypatch)

    def attend(q, k, v, mask):
        scores = (q @ k.mT).view(2, 3, 2, 5, 5) + mask[:, None]
        return scores.view(6, 2, 5, 5).softmax(-1) @ v

    ours, reports = compiled(attend)
    assert_agrees(ours, attend, constant(*(normal(6, 2, 5, 4) for _ in range(3)), normal(3, 5, 5)))
    assert reports[0].source.count("def ") == 1


@pytest.mark.parametrize("name", ["causal attention", "masked attention"])
def test_attention_that_does_not_compile_runs_in_pytorch(name, monkeypatch):
    use_the_reference(monkeypatch)
    for operator in ("attention", "attention_backward"):
        monkeypatch.delitem(RULES, f"nautilus_backend.{operator}.default")
    function, inputs = CASES[name]
    ours, reports = compiled(function)
    assert_agrees(ours, function, inputs)
    assert len(fallbacks(reports)) == 2


def test_a_mask_of_indices_stays_a_condition_whatever_its_layout(monkeypatch):
    use_the_reference(monkeypatch)

    def attend(q, k, v):
        rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        nothing_hidden = (rows >= 0)[None, None].expand(1, 1, -1, k.shape[2])
        return [F.scaled_dot_product_attention(q[:, :2], k, v, mask) for mask in (columns <= rows, nothing_hidden)]

    ours, reports = compiled(attend)
    assert_agrees(ours, attend, [Q, K, V])
    assert reports[0].source.count("else -inf") == 1


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_the_attentions_that_pytorch_picks_on_a_gpu(kind, monkeypatch):
    """They have no code for the host, but they can be traced there, gradients and all."""
    use_the_reference(monkeypatch)
    target = getattr(aten, f"_scaled_dot_product_{kind}_attention")
    extra = () if kind == "flash" else (None, True)

    def step(q, k, v, seed):
        out = target(q, k, v, *extra, 0.0, True)[0]
        return out, *torch.autograd.grad(out, (q, k, v), seed)

    inputs = [normal(2, 5, 3, 8).transpose(1, 2).detach().requires_grad_() for _ in range(4)]
    with FakeTensorMode() as mode:
        module = make_fx(step)(*map(mode.from_tensor, inputs))
    reports = []
    found = compile_graph(Settings(report=reports.append), "inference", module)(constant(*inputs))
    out = F.scaled_dot_product_attention(*inputs[:3], is_causal=True)
    torch.testing.assert_close(list(found), [out, *torch.autograd.grad(out, inputs[:3], inputs[3])])
    assert fallbacks(reports) == []
