"""Networks of images take no kernels that only transpose or pad, and give eager's results and strides."""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402

from nautilus.api.kernel import Kernel  # noqa: E402

X, POINT, DEPTH, DENSE = (normal(*x).detach() for x in [(2, 4, 8, 8), (4, 4, 1, 1), (4, 1, 3, 3), (4, 4, 3, 3)])


def dense(x):
    return F.conv2d(x, DENSE, padding=1)


def bottleneck(x):
    return (F.conv2d(dense(F.conv2d(x, POINT).relu()), POINT, POINT[0, :, 0, 0]) + x).relu()


#: A function, and for each of its kernels whether it writes planes.
CASES = {
    "a bottleneck": (bottleneck, [False, False, True]),
    "a separable convolution": (lambda x: F.conv2d(F.conv2d(x, DEPTH, padding=1, groups=4), POINT), [True, True]),
    "a pool before a convolution": (lambda x: dense(F.avg_pool2d(x, 3, 1, 1)), [False, True]),
    "a pool alone": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False).relu(), [True]),
    "a linear layer over channels": (
        lambda x: F.linear(x.movedim(1, 3).contiguous(), POINT[..., 0, 0]).relu().movedim(3, 1).contiguous() + x,
        [True],
    ),
    "uneven padding": (lambda x: F.conv2d(F.pad(dense(x), (0, 1, 2, 0)), DENSE, stride=2), [False, True]),
    "a padded pool": (lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-math.inf), 3, 2), [True]),
    "other padding": (lambda x: dense(F.pad(dense(x), (1, 1, 1, 1), "reflect")), [False, False, True]),
    "upsampling": (lambda x: dense(F.interpolate(dense(x), scale_factor=2)), [False, False, True]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_layout_that_each_kernel_writes(name, monkeypatch):
    use_the_reference(monkeypatch)
    (function, expected), written, call = CASES[name], [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *args, out: written.extend(out) or call(*args, out=out))
    ours, reports = compiled(function)
    torch.testing.assert_close(ours(X), function(X), check_stride=True, rtol=1e-4, atol=1e-4)
    assert fallbacks(reports) == []
    channels = [x.shape.index(4) for x in written]
    assert [x.stride(axis) > 1 for x, axis in zip(written, channels, strict=True)] == expected


def test_a_planar_network_trains_with_channels_last(monkeypatch):
    use_the_reference(monkeypatch)

    def network(x, point, window, scale):
        y = F.batch_norm(F.conv2d(x, window, padding=1), None, None, scale, scale, training=True).relu()
        y = F.conv_transpose2d(F.conv2d(y, point).tanh(), point)
        return y, F.max_pool2d(F.conv2d(y, window), 2).sin().i0().exp()

    saved, inputs = [], [x.clone().requires_grad_() for x in (X, POINT / 2, DENSE / 6, normal(4).detach())]
    ours, _ = compiled(network)
    assert_agrees(ours, network, inputs, tolerance=1e-3)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert ours(*inputs)[0].is_contiguous()
    planar = [x for x in saved if x.shape == X.shape and x.is_contiguous()]
    assert len(planar) == 2 < sum(x.shape == X.shape for x in saved)  # the input and the first result

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        assert_agrees(ours, network, inputs, tolerance=1e-3)


def test_kernels_write_the_parts_of_a_concatenation_in_place(place):
    def branches(x, point):
        inner = torch.cat([F.max_pool2d(x, 3, 1, 1), F.conv2d(x, point).relu()], 1)
        return torch.cat([inner, x], 1)

    ours, reports = compiled(branches, math="ieee")
    found = ours(X.to(place), POINT.to(place))
    torch.testing.assert_close(found.cpu(), branches(X, POINT), check_stride=True)
    assert [kernel.name.split("_")[0] for kernel in reports[0].kernels] == ["pooled", "product", "copy"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_maps_of_a_concatenation_go_into_its_parts(layout, place):
    def block(x, point, window, scale):
        inner = torch.cat([F.conv2d(x, point), F.conv2d(x, window, padding=1)], 1).relu()
        return (torch.cat([F.max_pool2d(x, 3, 1, 1), inner], 1) * scale[:, None, None]).tanh()

    inputs = [x.to(place) for x in (X.to(memory_format=layout), POINT, DENSE, normal(12).detach())]
    ours, reports = compiled(block, math="ieee")
    found = ours(*inputs)
    torch.testing.assert_close(found.cpu(), block(*(x.cpu() for x in inputs)), rtol=1e-4, atol=1e-4)
    assert found.stride() == block(*inputs).stride()
    assert reports[0].source.count("def ") == reports[0].source.count("tanh(") == 3


def test_a_concatenation_with_several_readers_keeps_its_maps(monkeypatch):
    use_the_reference(monkeypatch)

    def block(x):
        whole = torch.cat([F.conv2d(x, POINT), dense(x)], 1).relu()
        return whole, whole.exp(), whole * whole.mean((2, 3), keepdim=True)

    ours, reports = compiled(block)
    torch.testing.assert_close(ours(X), block(X), check_stride=True, rtol=1e-4, atol=1e-4)
    assert reports[0].source.count("exp(") == 1


def test_windows_that_tile_an_image(monkeypatch):
    use_the_reference(monkeypatch)

    def function(x, y):
        whole = F.conv2d(x[..., :3, :3], DENSE).relu().mean((2, 3))
        return whole, F.conv2d(x, DENSE[..., :2, :2], stride=2), F.conv2d(y, DENSE[..., :2, :2], stride=2)

    inputs = normal(2, 4, 16, 16).detach(), X.to(memory_format=torch.channels_last)
    torch.testing.assert_close(compiled(function)[0](*inputs), function(*inputs), check_stride=True)


@pytest.mark.parametrize(
    ("options", "subscript"),
    [
        ({"scale_factor": 2}, "// 2"),
        ({"scale_factor": 3}, "clamp("),
        ({"scale_factor": 25, "mode": "bilinear"}, "clamp("),  # 37.5 / 25 - 0.5 rounds to 1, or to just below
        ({"scale_factor": 4, "mode": "nearest-exact"}, "// 4"),
        ({"scale_factor": 2, "mode": "bilinear"}, "// 2"),
        ({"scale_factor": 4, "mode": "bicubic"}, "// 4"),
        ({"size": (21, 21), "mode": "bilinear", "align_corners": True}, "clamp("),
        ({"scale_factor": 1.5}, "clamp("),
        ({"size": (17, 3)}, "clamp("),
    ],
)
def test_an_interpolation_reads_its_sources_with_no_guard(options, subscript, monkeypatch):
    use_the_reference(monkeypatch)
    ours, reports = compiled(lambda x: F.interpolate(x, **options))
    torch.testing.assert_close(ours(X), F.interpolate(X, **options))
    assert subscript in reports[0].source
    assert "pad(" not in reports[0].source
    assert len(reports[0].kernels) <= 3
