"""A graph is cut into kernels where an expert would cut it, and the pieces together give its result."""

import numpy as np

import nautilus
from nautilus.frontends.compile.grouping import MOST_STAGES
from nautilus.frontends.compile.partition import partition
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.compile.to_nau import print_graph
from nautilus.frontends.graph import views
from nautilus.frontends.graph.symbolic import symbol
from nautilus.frontends.graph.tensors import placeholder
from nautilus.frontends.ops import arithmetic, conv_pool
from nautilus.frontends.ops.arithmetic import elementwise, matmul
from nautilus.lang.ir.dtypes import BF16, F32


def layers(batch, length, width, count, dtype):
    x = placeholder("x", (batch, length, width), dtype)
    inputs = [x]

    def weight(*shape):
        inputs.append(placeholder(f"weight {len(inputs)}", shape, dtype))
        return inputs[-1]

    for _ in range(count):
        normal = arithmetic.normalize(x, [-1], 1e-5, weight(width)).value
        qkv = views.reshape(matmul(normal, weight(width, 3 * width)), (batch, length, 3, 2, width // 2))
        q, k, v = (views.transpose(views.take(qkv, 2, n), 1, 2) for n in range(3))
        mixed = matmul(arithmetic.softmax(matmul(q, views.transpose(k)), -1), v)
        mixed = views.reshape(views.transpose(mixed, 1, 2), x.shape)
        x = elementwise("add", "x + y + b", x=x, y=matmul(mixed, weight(width, width)), b=weight(width))
    return inputs, x


def test_a_layer_is_four_kernels_and_equal_layers_share_them():
    plan = partition([layers(4, 256, 128, 6, BF16)[1]])
    assert len(plan.pieces) == 6 * 4
    assert len({piece.source for piece in plan.pieces}) <= 5  # the first norm reads an input, which has three axes
    assert {place.root.dtype for piece in plan.pieces for place in piece.outputs} == {BF16}
    assert "//" not in plan.source  # every view became strides


def test_the_pieces_give_what_the_whole_does_at_any_size():
    inputs, y = layers(2, symbol("S"), 8, 1, F32)
    runner = Runner(partition([y]), inputs, lambda p: nautilus.parse(p.source, device="cpu", dynamic=p.sizes))
    for length in (5, 3):
        fixed, whole = layers(2, length, 8, 1, F32)
        arrays = [np.random.default_rng(n).normal(size=x.shape).astype(np.float32) for n, x in enumerate(fixed)]
        expected = nautilus.parse(print_graph("f", [whole], fixed).source).reference(*arrays)
        np.testing.assert_allclose(runner(arrays, {"S": length})[0], expected, rtol=1e-3, atol=1e-3)


def test_a_convolution_takes_its_epilogue_and_stores_channels_last():
    x, w, scale = (placeholder("x", shape, BF16) for shape in [(2, 8, 6, 6), (8, 8, 3, 3), (8, 1, 1)])
    for _ in range(2):
        y = conv_pool.convolve(x, w, None, [conv_pool.Slide(3, 1, 1, 1)] * 2)
        x = elementwise("relu", "max(y * s + x, 0)", y=y, s=scale, x=x)
    first, second = partition([x]).pieces
    assert (first.outputs[0].shape, first.outputs[0].strides) == ((2, 6, 6, 8), (288, 48, 8, 1))
    assert second.outputs[0].strides == (288, 6, 1, 36)


def test_a_long_chain_is_cut():
    x = placeholder("x", (8,), F32)
    for _ in range(500):
        x = elementwise("step", "sin(x)", x=x)
    sizes = [len(piece.stages) for piece in partition([x]).pieces]
    assert sum(sizes) == 500
    assert max(sizes) <= MOST_STAGES
