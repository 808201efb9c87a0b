"""Models at the edges of types, indices and files, against onnxruntime or values that are worked out by hand."""

import itertools

import numpy as np
import onnx
import pytest
from frontends.extremes import edge_values
from frontends.onnx.samples import assert_same, classifier, expected, model, normal

import nautilus
from nautilus import ArgumentError, ProgramError

PLACINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]


@pytest.mark.parametrize("placing", PLACINGS)
@pytest.mark.parametrize("nearest", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_resize_picks_the_pixels_that_onnxruntime_picks(placing, nearest):
    options = f'coordinate_transformation_mode = "{placing}", nearest_mode = "{nearest}"'
    scales = [(", s", np.float32([1, scale])) for scale in (0.3, 0.8, 1.02, 1.2, 3.7)]
    sizes = [(", , s", np.int64([1, size])) for size in (6, 28)]
    for extent, (inputs, s) in itertools.product((10, 26, 34), scales + sizes):
        proto = model(f"f (float[1, {extent}] x) => (float[] y) {{ y = Resize<{options}>(x, {inputs}) }}", 19, s=s)
        x = np.arange(extent, dtype=np.float32)[None]
        assert_same(nautilus.from_onnx(proto).reference(x), expected(proto, x), 0)


def test_a_range_of_floats_is_as_long_as_in_onnxruntime():
    for start, limit, delta in np.float32([(0.1, 1.1, 0.25), (0, 0.3, 0.1), (0.3, 1.7, 0.2), (-0.7, 0.3, 0.5)]):
        proto = model("f () => (float[] y) { y = Range(a, b, c) }", a=start, b=limit, c=delta)
        assert_same(nautilus.from_onnx(proto).reference(), expected(proto))


def test_functions_keep_their_whole_range(device):
    names = ["Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Asin", "Acos", "Atan"]
    results, body = ", ".join(f"float[] {n}_" for n in names), " ".join(f"{n}_ = {n}(x)" for n in names)
    sizes = np.float32([0, 1e-30, 1e-5, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 20, 89, 89.4, 90, 1e20, 3e38, np.inf, np.nan])
    x = np.concatenate([sizes, -sizes])
    found = nautilus.from_onnx(model(f"f (float[30] x) => ({results}) {{ {body} }}"), device=device)(x)
    with np.errstate(all="ignore"):
        for name, result in zip(names, found, strict=True):
            function = getattr(np, name.lower().replace("a", "arc", 1))
            np.testing.assert_allclose(result, function(x.astype(np.float64)).astype(np.float32), 1e-6, err_msg=name)


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("source", INTEGERS)
def test_a_cast_between_integers_keeps_the_low_bits(source, device):
    codes = {name: onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in INTEGERS}
    results = ", ".join(f"{name}[] as_{name}" for name in codes)
    body = " ".join(f"as_{name} = Cast<to = {code}>(x)" for name, code in codes.items())
    compiled = nautilus.from_onnx(model(f"f ({source}[N] x) => ({results}) {{ {body} }}"), device=device)
    x = edge_values(source)
    assert [y.tolist() for y in compiled(x)] == [x.astype(name).tolist() for name in codes]


SQUARE = '<domain: "local", opset_import: ["": 20]> Square (a) => (b) { b = Mul(a, a) }'
IS_TOP = '<domain: "local", opset_import: ["": 20]> IsTop (a) => (b) { top = ReduceMax(a) b = Equal(a, top) }'


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("s = Mul(x, x) y = IsInf(s)", lambda s: np.isinf(s)),
        ("s = local.Square(x) y = IsInf(s)", lambda s: np.isinf(s)),
        ("s = Mul(x, x) d = Sub(s, s) y = IsNaN(d)", lambda s: np.isinf(s)),
        ("s = Mul(x, x) top = ReduceMin(s) y = Equal(s, top)", lambda s: s == s.min()),
        ("s = Mul(x, x) n = Neg(s) y = local.IsTop(n)", lambda s: s == s.min()),
        ("s = Mul(x, x) y = ArgMax<keepdims = 0>(s)", lambda s: np.asarray(s.argmax())),
        ("s = Mul(x, x) f = Cast<to = 1>(s) y = Floor(f)", lambda s: np.floor(s.astype(np.float32))),
    ],
)
def test_a_test_sees_narrow_floats_as_they_would_be_stored(body, function, device):
    x = np.float16([1.001, 300, 400, 50.03, 77.7])
    proto = model(f"f (float16[5] x) => (float[] y) {{ {body} }} {SQUARE} {IS_TOP}", 20)
    with np.errstate(over="ignore"):
        assert_same(nautilus.from_onnx(proto, device=device)(x), [function(x * x)], 0)


INDEXED = {
    "Gather": ("y = Gather(x, at)", (2,)),
    "GatherElements": ("y = GatherElements(x, at)", (2,)),
    "GatherND": ("y = GatherND(x, at)", (2, 1)),
    "ScatterElements": ("y = ScatterElements(x, at, new)", (2,)),
    "ScatterND": ('y = ScatterND<reduction = "add">(x, at, new)', (2, 1)),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_stops_the_run(name, device):
    body, shape = INDEXED[name]
    proto = model(f"f (float[N] x, int64{list(shape)} at) => (float[] y) {{ {body} }}", new=normal(2))
    compiled, x = nautilus.from_onnx(proto, device=device, dynamic=["N"]), normal(5)
    for wrong, call in itertools.product((5, -6, 2**32, -(2**63)), (compiled, compiled.reference)):
        with pytest.raises(ArgumentError, match=rf"the node for 'y' \({name}\): an index is out of range"):
            call(x, np.int64([0, wrong]).reshape(shape))
    assert_same(compiled(x, at := np.int64([4, -5]).reshape(shape)), expected(proto, x, at))


def test_a_constant_index_out_of_range_is_a_mistake_in_the_model():
    proto = model("f (float[5] x) => (float[] y) { y = GatherElements(x, at) }", at=[0, 5])
    with pytest.raises(ProgramError, match="an index is out of range for an axis of 5 elements"):
        nautilus.from_onnx(proto).reference(normal(5))


def test_an_update_must_fit_into_its_cache():
    text = "f (float[1, 4, 1] x, float[1, 2, 1] new, int64[1] at) => (float[] y) { y = TensorScatter(x, new, at) }"
    compiled, x, new = nautilus.from_onnx(model(text, 24)), normal(1, 4, 1), normal(1, 2, 1)
    assert_same(compiled.reference(x, new, np.int64([2])), [np.concatenate([x[:, :2], new], 1)])
    with pytest.raises(ArgumentError, match="an update does not fit into the cache"):
        compiled.reference(x, new, np.int64([3]))


@pytest.mark.gpu
def test_a_model_with_a_check_raises_on_a_card_and_can_be_captured():
    torch = pytest.importorskip("torch")
    compiled = nautilus.from_onnx(model("f (float[5] x, int64[2] at) => (float[] y) { y = Gather(x, at) }"))
    x, at = torch.arange(5.0).cuda(), torch.tensor([0, 5]).cuda()
    with pytest.raises(ArgumentError, match="an index is out of range"):
        compiled(x, at)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (y,) = compiled(x, at)
    at.fill_(3)
    graph.replay()
    assert y.tolist() == [3, 3]


@pytest.fixture
def hub(tmp_path):
    """A snapshot whose files are links to blobs."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(proto := classifier(), blobs / "whole")
    onnx.save(proto, blobs / "model.onnx", save_as_external_data=True, location="model.data", size_threshold=0)
    for name, digest in ("model.onnx", "1f"), ("model.data", "2e"):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    return snapshot


def test_external_data_loads_from_a_cache_of_links(hub, tmp_path):
    image = normal(1, 3, 9, 9)
    wanted = expected(onnx.load(tmp_path / "blobs" / "whole"), image)
    assert_same(nautilus.from_onnx(hub / "model.onnx").reference(image), wanted)


def test_external_data_may_not_lead_elsewhere(hub, tmp_path):
    outside = (tmp_path / "blobs" / "2e").rename(tmp_path / "outside")
    (hub / "model.data").unlink()
    (hub / "model.data").symlink_to(outside)
    (hub / "folder").symlink_to(tmp_path)
    proto = onnx.load(hub / "model.onnx", load_external_data=False)
    for location in "model.data", "folder/outside", "../../../outside", str(outside):
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        (hub / "model.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(ProgramError, match="leads out of the model's folder"):
            nautilus.from_onnx(hub / "model.onnx")
