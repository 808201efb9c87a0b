"""A kernel as a custom operator: its gradients are PyTorch's, and PyTorch can compile around it."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import nautilus
from nautilus.api.kernel import Kernel

torch = pytest.importorskip("torch")
F = torch.nn.functional

from frontends.pytorch.support import assert_agrees, normal  # noqa: E402

EXAMPLES = Path(__file__).parents[3] / "examples"


def example(file, name, old="bf16", new="f32"):
    return (EXAMPLES / file).read_text().replace(old, new), name


def vector(body, more="", shape="N"):
    return f"def f(X: f32[N]{more}) -> Y: f32[{shape}] {{ {body} }}", "f"


IDS = torch.tensor([2, 0, 2, 4])
STARTS, COLUMNS = torch.tensor([0, 2, 2, 5], dtype=torch.int32), torch.tensor([0, 3, 1, 1, 2], dtype=torch.int32)

CASES = {
    "matmul": (example("matmul.nau", "matmul"), torch.mm, [normal(3, 4), normal(4, 5)]),
    "softmax": (example("rows.nau", "softmax"), lambda x: x.softmax(1), [normal(3, 5)]),
    "swiglu": (
        example("linear.nau", "swiglu"),
        lambda x, w, v: F.silu(x @ w.T) * (x @ v.T),
        [normal(3, 4), normal(5, 4), normal(5, 4)],
    ),
    "shared keys": (
        example("attention.nau", "attention", "causal: const = 0", "causal: const = 1"),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        [normal(2, n, 5, 8, dtype=torch.bfloat16) for n in (4, 2, 2)],
    ),
    "strided convolution": (
        example("conv.nau", "conv_nhwc", "stride: const = 1", "stride: const = 2"),
        lambda x, f: F.conv2d(x.permute(0, 3, 1, 2), f.permute(0, 3, 1, 2), None, 2, 1).permute(0, 2, 3, 1),
        [normal(2, 7, 6, 3), normal(4, 3, 3, 3)],
    ),
    "min-plus": (
        example("irregular.nau", "minplus"),
        lambda a, b: (a[:, :, None] + b).amin(1),
        [normal(3, 4), normal(4, 5)],
    ),
    "an output of integers": (
        example("irregular.nau", "kmeans_assign"),
        lambda x, c: tuple(torch.cdist(x, c).min(1))[::-1],
        [normal(6, 3), normal(4, 3)],
    ),
    "gather": (example("irregular.nau", "embedding"), lambda t, i: t[i], [normal(5, 3), IDS]),
    "ragged rows": (
        example("irregular.nau", "spmv"),
        lambda s, c, v, x: torch.zeros(3).index_add(0, torch.tensor([0, 0, 2, 2, 2]), v * x[c]),
        [STARTS, COLUMNS, normal(5), normal(4)],
    ),
    "scan": (vector("Y[i] = sum(X[k] for k < i + 1)"), lambda x: x.cumsum(0), [normal(6)]),
    "running mean": (
        vector("Y[i] = mean(X[k] for k < i + 1)"),
        lambda x: x.cumsum(0) / torch.arange(1, 7),
        [normal(6)],
    ),
    "product with a zero": (
        vector("Y[i] = prod(X[k] for k < i + 1)"),
        lambda x: x.cumprod(0),
        [torch.tensor([2.0, 3, 0, 5, 0, 7], requires_grad=True)],
    ),
    "stencil with edges": (
        vector("S[i] = edge(X[i]) ** 2; Y[i] = S[i - 2] - 3 * S[i + 1]"),
        lambda x: (s := F.pad(x[None], (2, 1), "replicate")[0] ** 2)[:-3] - 3 * s[3:],
        [normal(6)],
    ),
    "a fill that varies": (
        vector("Y[i] = pad(X[i + 2], X[0] * 3)"),
        lambda x: torch.cat([x[2:], 3 * x[:1], 3 * x[:1]]),
        [normal(6)],
    ),
    "reversed and wrapped": (
        vector("Y[i] = X[N - 1 - i] * X[(i + 2) % N]"),
        lambda x: x.flip(0) * x.roll(-2),
        [normal(6)],
    ),
    "pooling": (
        (
            "def f(X: f32[H, W]) -> Y: f32[H // 2, W // 2] { Y[i, j] = max(X[2 * i + r, 2 * j + s] for r < 2, s < 2) }",
            "f",
        ),
        lambda x: F.max_pool2d(x[None], 2)[0],
        [normal(5, 6)],
    ),
    "an output that is read": (
        (
            "def f(X: f32[N], Unused: f32[]) -> (A: f32[N], B: f32[]) { A[i] = X[i] ** 2; B = sum(A[i] ** 2 for i) }",
            "f",
        ),
        lambda x, _: (x**2, (x**4).sum()),
        [normal(4), normal()],
    ),
    "functions": (
        vector(
            "P[i] = abs(X[i]) + 0.5; Y[i] = exp2(X[i]) * expm1(X[i]) + log(P[i]) * log2(P[i])"
            " - log1p(P[i]) / sqrt(P[i])"
            " + rsqrt(P[i]) + sin(X[i]) * cos(X[i]) + tan(tanh(X[i])) + atan2(X[i], P[i]) + erf(X[i]) + P[i] ** X[i]"
            " + clamp(X[i], -0.5, 0.5) + floor(X[i]) + X[i] % P[i] + max(X[i], -X[i] * 2)"
        ),
        lambda x: (
            x.exp2() * x.expm1()
            + (p := x.abs() + 0.5).log() * p.log2()
            - p.log1p() / p.sqrt()
            + sum([p.rsqrt(), x.sin() * x.cos(), x.tanh().tan(), x.atan2(p), x.erf(), p**x, x.clamp(-0.5, 0.5)])
            + sum([x.floor(), x % p, x.maximum(-x * 2)])
        ),
        [normal(16)],
    ),
    "a branch that is not taken": (
        vector("Y[i] = sqrt(X[i]) if X[i] > 0 else 0"),
        lambda x: torch.where(x > 0, x.abs().sqrt(), 0),
        [normal(8)],
    ),
    "names that hide others": (
        ("def 函数(权重: f32[N], dY: f32[N]) -> Y: f32[N] { cos[a] = sin(权重[a]); Y[a] = cos[a] * dY[a] }", "函数"),
        lambda x, y: x.sin() * y,
        [normal(4), normal(4)],
    ),
}


@pytest.fixture
def by_numpy(monkeypatch):
    """The reference in place of the emulator, which takes seconds to compile each kernel."""

    def call(kernel, *arrays, **keywords):
        types = [
            t.dtype
            for t in kernel._variants.bind_call(kernel._described(arrays, None, keywords)).general.algorithm.outputs
        ]
        found = kernel.reference(*arrays, **keywords)
        found = [
            torch.from_numpy(np.array(x)).to(getattr(torch, dtype.numpy.name))
            for x, dtype in zip(found if len(types) > 1 else [found], types, strict=True)
        ]
        return found[0] if len(found) == 1 else tuple(found)

    if not os.environ.get("NAUTILUS_TORCH_KERNELS"):
        monkeypatch.setattr(Kernel, "__call__", call)


@pytest.mark.parametrize("name", CASES)
def test_the_gradients_are_pytorchs(name, by_numpy):
    (text, kernel), formula, inputs = CASES[name]
    tolerance = 3e-2 if inputs[0].dtype == torch.bfloat16 else 1e-4
    assert_agrees(nautilus.parse(text, kernel, device="cpu").torch_op(), formula, inputs, tolerance=tolerance)


SCALE = """def scale(X: T[M, N], W: T[N], by: f32 = 2, skip: const = 1) -> Y: T[M, N - skip] {
  Y[i, j] = by * X[i, j + skip] * W[j + skip]
}"""


def test_it_runs_as_cuda_with_keywords_and_dynamic_sizes(device):
    op = nautilus.parse(SCALE, device=device, dynamic=["M"]).torch_op()
    for rows, by in ((3, 0.5), (6, -4)):
        inputs = [
            x.detach().to("cuda" if device == "gpu" else "cpu").requires_grad_() for x in (normal(rows, 5), normal(5))
        ]
        assert_agrees(partial(op, by=by, skip=2), lambda x, w, by=by: by * (x * w)[:, 2:], inputs)


def test_it_passes_pytorchs_own_checks(by_numpy):
    op = nautilus.parse(SCALE, device="cpu").torch_op()
    torch.library.opcheck(op, (normal(3, 5), normal(5)), {"by": 3.0})
    assert torch.autograd.gradcheck(op, (normal(3, 5, dtype=torch.float64), normal(5, dtype=torch.float64)))


def test_a_new_size_does_not_make_pytorch_compile_again(by_numpy):
    op, graphs = nautilus.parse(SCALE, device="cpu").given(by=3).torch_op(), []

    def counting(module, _):
        graphs.append(module)
        return module

    function = torch.compile(lambda x, w: op(x, w).sin(), backend=counting, dynamic=True, fullgraph=True)
    for shape in ((3, 5), (4, 7)):
        assert_agrees(function, lambda x, w: (3 * x * w)[:, 1:].sin(), [normal(*shape), normal(shape[1])])
    assert len(graphs) == 1


def test_a_wrong_shape_names_the_parameter():
    with pytest.raises(nautilus.ArgumentError, match="axis 0 of W must be N = 5"):
        nautilus.parse(SCALE).torch_op()(normal(3, 5), normal(4))


def test_forward_mode_is_refused_only_where_a_tangent_would_be_lost(by_numpy):
    op, x, w = nautilus.parse(SCALE, device="cpu").torch_op(), torch.ones(3, 5), torch.ones(5)
    with pytest.raises(nautilus.ArgumentError, match="scale has no forward-mode derivative"):
        torch.func.jvp(lambda w: op(x, w), (w,), (w,))
    _, tangent = torch.func.jvp(lambda y: y * op(x, w), (x[:, 1:],), (x[:, 1:],))
    assert (tangent == 2).all()


@pytest.mark.gpu
def test_a_cuda_graph_replays_it():
    op, x, w = nautilus.parse(SCALE).torch_op(), torch.ones(3, 5, device="cuda"), torch.ones(5, device="cuda")
    op(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = op(x, w)
    x.fill_(4)
    graph.replay()
    assert (y == 8).all()


STEP = "def step(P: f32[N], G: f32[N], rate: f32 = 1) -> (P', Old: f32[]) { P'[i] = P[i] - rate * G[i]; Old = P[0] }"


@pytest.mark.parametrize("backend", [None, "aot_eager", "nautilus"])
def test_an_operator_declares_what_it_updates(backend):
    step = nautilus.parse(STEP, device="cpu").torch_op()
    assert [x.name for x in step._opoverload._schema.arguments if x.alias_info and x.alias_info.is_write] == ["P"]

    def run(p, g):
        before = p * 10
        return before + step(p, g, rate=2.0) + p

    p, g = torch.arange(1.0, 5.0), torch.ones(4)
    found = (torch.compile(run, backend=backend, fullgraph=True) if backend else run)(p, g)
    assert (found.tolist(), p.tolist()) == ([10, 21, 32, 43], [-1, 0, 1, 2])


def test_an_operator_with_updates_takes_no_part_in_gradients():
    clear = nautilus.parse("def clear(P: f32[N]) -> P' { P'[0] = 0 }", device="cpu").torch_op()
    torch.library.opcheck(clear, (torch.ones(4),))
    p = torch.ones(4, requires_grad=True)
    with pytest.raises(nautilus.errors.ArgumentError, match="clear updates in place, so it has no gradient"):
        clear(p)
    with torch.no_grad():
        assert clear(p) is None
    assert p.tolist() == [0, 1, 1, 1]
