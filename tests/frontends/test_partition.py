"""A graph is cut into kernels where an expert would cut it, and the pieces together give its result."""

import numpy as np
import pytest

import nautilus
from nautilus.frontends.compile.partition import partition
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.compile.strides import Layouts
from nautilus.frontends.compile.to_nau import print_graph
from nautilus.frontends.graph import views
from nautilus.frontends.graph.symbolic import symbol
from nautilus.frontends.graph.tensors import GraphTensor, Input, placeholder
from nautilus.frontends.ops import arithmetic, conv_pool
from nautilus.frontends.ops.arithmetic import elementwise, matmul
from nautilus.lang.ir.dtypes import BF16, F32
from nautilus.schedule.rules import fusion_groups
from nautilus.schedule.rules.fusion import MOST_STAGES


@pytest.fixture
def schedule_cache(empty_cache):
    """In place of the fixture that turns the cache off."""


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


def stages_of(*outputs):
    return [[stage.name for stage in piece.stages] for piece in partition(outputs).pieces]


def matrices(*shapes):
    return (placeholder("x", shape, BF16) for shape in shapes)


def test_matmuls_that_share_an_operand_share_a_kernel_and_other_deep_ones_do_not():
    x, y, u, w = matrices(*[(4096, 2048)] * 2, *[(2048, 4096)] * 2)
    assert stages_of(elementwise("gated", "a * b", a=matmul(x, u), b=matmul(x, w))) == [["product", "product", "gated"]]
    assert len(stages_of(elementwise("sum", "a + b", a=matmul(x, u), b=matmul(y, w)))) == 2
    x, u, w = (placeholder("x", t.shape, F32) for t in (x, u, w))
    assert len(stages_of(elementwise("gated", "a * b", a=matmul(x, u), b=matmul(x, w)))) == 2


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "kernels"),
    [(8192, 128, BF16, 1), (8192, 1024, BF16, 2), (32, 128, BF16, 2), (8192, 128, F32, 2)],
)
def test_two_layers_share_a_kernel_if_they_are_narrow_and_fill_the_tensor_cores(rows, width, dtype, kernels):
    x, u, w = (placeholder("x", shape, dtype) for shape in [(rows, width), (width, 512), (512, width)])
    assert len(stages_of(matmul(elementwise("relu", "max(x, 0)", x=matmul(x, u)), w))) == kernels


def test_a_cut_falls_on_the_narrowest_tensor():
    x, w = matrices((512, 512), (512, 512))
    wide = elementwise("scaled", "2 * x", x=arithmetic.widened(matmul(x, w)))
    plan = partition([arithmetic.reduce("max", wide, [0]), arithmetic.reduce("max", wide, [1])])
    assert [place.root.dtype for place in plan.pieces[0].outputs] == [BF16]
    assert len(plan.pieces) == 3


def test_no_kernel_spans_a_step_of_the_framework_and_those_keep_their_order():
    (x,) = matrices((8, 8))
    first = elementwise("first", "x + 1", x=x)
    layouts = Layouts()
    early = GraphTensor((8, 8), BF16, Input(None, (layouts.demand(first),)), "early")
    late = GraphTensor((8, 8), BF16, Input(None, ()), "late")
    last = layouts.demand(elementwise("last", "a + b + c", a=first, b=early, c=late))
    steps = partition([last], layouts).steps
    assert [x.name if isinstance(x, GraphTensor) else x.stages[-1].name for x in steps] == [
        "first",
        "early",
        "late",
        "last",
    ]


def test_a_map_is_laid_out_as_its_sources_are():
    x = placeholder("x", (2, 8, 6, 6), BF16, (288, 1, 48, 8))
    w = placeholder("w", (8, 8, 3, 3), BF16)
    y = conv_pool.convolve(elementwise("relu", "max(x, 0)", x=x), w, None, [conv_pool.Slide(3)] * 2)
    assert partition([y]).pieces[0].outputs[0].strides == (288, 1, 48, 8)


def test_a_second_process_partitions_nothing_again(monkeypatch):
    first = partition([layers(4, 256, 128, 6, BF16)[1]])
    monkeypatch.setattr(fusion_groups, "fusion_groups", lambda *_: pytest.fail("it was partitioned"))
    assert partition([layers(4, 256, 128, 6, BF16)[1]]).source == first.source
    with pytest.raises(pytest.fail.Exception):
        partition([layers(4, 256, 136, 6, BF16)[1]])
