"""The graphs that both front ends build print as programs that mean the same as NumPy's operations."""

import numpy as np
import pytest

import nautilus
from nautilus.frontends.compile.to_nau import print_graph
from nautilus.frontends.graph import views
from nautilus.frontends.graph.symbolic import quotient, symbol
from nautilus.frontends.graph.tensors import Unsupported, placeholder
from nautilus.frontends.ops import arithmetic, conv_pool, indexing
from nautilus.frontends.ops.arithmetic import elementwise
from nautilus.frontends.ops.attention import Attention
from nautilus.frontends.ops.conv_pool import Slide
from nautilus.lang.ir.dtypes import DTYPES, F32, I8, I32, I64, U8

TYPES = {dtype.numpy: dtype for dtype in DTYPES.values()}
RNG = np.random.default_rng(0)
A, B, C = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 3, 4), (4, 5), (3, 1)])
IDS = np.array([[0, -1], [2, 1]])


def evaluated(build, *arrays):
    given = {placeholder(f"x{n}", array.shape, TYPES[array.dtype]): array for n, array in enumerate(arrays)}
    text = print_graph("f", [build(*given)])
    return nautilus.parse(text.source).reference(*(given[tensor] for tensor in text.inputs))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


CASES = {
    "broadcast": (lambda a, c: elementwise("y", "a * c + s", a=a, c=c, s=2), (A, C), A * C + 2),
    "views": (
        lambda a: views.narrow(views.reshape(views.permute(a, [2, 0, 1]), (-1, 2)), 0, 10, 4, -3),
        (A,),
        A.transpose(2, 0, 1).reshape(-1, 2)[10::-3],
    ),
    "crop": (lambda a: elementwise("y", "-a", a=views.narrow(a, 2, 0, 2)), (A,), -A[..., :2]),
    "identity": (lambda a: a, (A,), A),
    "reduce": (lambda a: arithmetic.reduce("max", a, [0, 2], keep=True), (A,), A.max((0, 2), keepdims=True)),
    "scan": (lambda a: arithmetic.scan("sum", a, 1), (A,), A.cumsum(1)),
    "softmax": (lambda a: arithmetic.softmax(a, -1), (A,), softmax(A)),
    "norm": (
        lambda a: arithmetic.normalize(a, [-1], 0.5).value,
        (A,),
        (A - A.mean(-1, keepdims=True)) / np.sqrt(A.var(-1, keepdims=True) + 0.5),
    ),
    "matmul": (arithmetic.matmul, (A, B), A @ B),
    "vector": (arithmetic.matmul, (A, B[:, 0]), A @ B[:, 0]),
    "attention": (
        lambda a: Attention(a, a, a, causal=0).forward().value,
        (A,),
        softmax(np.where(np.tri(3), A @ A.transpose(0, 2, 1) / 2, -np.inf)) @ A,
    ),
    "gather": (lambda a, i: indexing.gather(a, 1, i), (A, IDS), A[:, IDS]),
    "gather from a view": (
        lambda a, i: indexing.gather(views.narrow(a, 2, 0, 2), 2, i),
        (A, IDS),
        np.where(IDS < 2, A[..., :2][..., np.minimum(IDS, 1)], np.nan),
    ),
    "gather apart": (lambda a, i: indexing.gather_nd(a, [i, None, i]), (A, IDS % 2), A[IDS % 2, :, IDS % 2]),
    "concatenate": (lambda a: indexing.concatenate([a] * 20, 1), (A,), np.concatenate([A] * 20, 1)),
    **{
        border: (
            lambda a, border=border: indexing.pad(a, [(0, 0), (1, 2), (5, 0)], border),
            (A,),
            np.pad(A, [(0, 0), (1, 2), (5, 0)], border),
        )
        for border in indexing.Border
    },
    "convolve": (
        lambda a, w: conv_pool.convolve(a, w, None, [Slide(1)]),
        (A, C[None]),
        np.einsum("ncx,c->nx", A, C[:, 0])[:, None],
    ),
    "pool": (lambda a: conv_pool.max_pool(a, [Slide(2, 2)]), (A,), A.reshape(2, 3, 2, 2).max(-1)),
    "average": (
        lambda a: conv_pool.average_pool(a, [Slide(3, 3, 1, 1)], count_padding=False),
        (A,),
        A.reshape(2, 3, 2, 2).mean(-1),
    ),
    "narrow sums wrap": (lambda a: elementwise("y", "a + a", a=a), (np.int8([100, -100]),), np.int8([-56, 56])),
    **{
        f"casts to {to} wrap": (lambda a, to=to: arithmetic.cast(a, to), (big,), big.astype(to.numpy))
        for to in (I8, U8, I32)
        for big in [np.array([-1, 300, 2**31, -(2**40) - 7])]
    },
}


@pytest.mark.parametrize("name", CASES)
def test_an_operation_agrees_with_numpy(name):
    build, arrays, expected = CASES[name]
    found = evaluated(build, *arrays)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_any_name_is_safe():
    names = ["def", "exp", "", "0", "a.b/c:0", "a_b_c_0", "}\n# x", "权重", "inf", "True", "i", "x" * 999, "x" * 999]
    total = arithmetic.full((2,), 0.0, F32)
    for name in names:
        total = elementwise(name, "a + b", a=total, b=placeholder(name, (2,), F32))
    text = print_graph("for", [total])
    assert (nautilus.parse(text.source).reference(*[np.ones(2, np.float32)] * len(names)) == len(names)).all()


def test_the_text_reads_as_if_written_by_hand():
    x, w = placeholder("x", (8, 4), F32), placeholder("fc.weight", (2, 4), F32)
    y = elementwise("relu", "max(x, 0)", x=arithmetic.matmul(x, views.transpose(w)))
    assert print_graph("layer", [y]).source == (
        "def layer(X: f32[8, 4], FcWeight: f32[2, 4]) -> Relu: f32[8, 2] {\n"
        "  Product[i, j] = sum(X[i, k] * FcWeight[j, k] for k < 4)\n"
        "  Relu[i, j] = max(Product[i, j], 0)\n"
        "}\n"
    )


def test_dynamic_sizes_pass_through_a_reshape():
    b, s = symbol("batch size"), symbol("s")
    assert quotient(b * (s + 1) * 6, 2 * s + 2) == 3 * b
    x = placeholder("x", (b, s, 4), F32)
    text = print_graph("f", [arithmetic.reduce("sum", views.reshape(x, (-1, 4)), [1])])
    assert sorted(text.sizes.values()) == ["batch size", "s"]
    kernel = nautilus.parse(text.source, dynamic=text.sizes, device="cpu")
    np.testing.assert_allclose(kernel(A), A.reshape(-1, 4).sum(1), atol=1e-6)


def test_operands_that_do_not_fit_are_refused():
    x = placeholder("x", (2, 3), I64)
    with pytest.raises(Unsupported, match=r"\[2, 3\] and \[2, 3\] have no matrix product"):
        arithmetic.matmul(x, x)
    with pytest.raises(Unsupported, match=r"cannot become \[4, 1\]"):
        views.reshape(x, (4, -1))
