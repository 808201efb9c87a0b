"""`nautilus.from_onnx`: whole models against onnxruntime, dynamic sizes, files, and mistakes."""

import copy
import json
import os
import pickle
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pages
import pytest
from frontends.onnx.samples import assert_same, classifier, encoder, expected, model, normal, tokens

import nautilus
from nautilus import ArgumentError, ProgramError

ADD = "add (float[N] x, float[N] y) => (float[N] z) { z = Add(x, y) }"


def test_an_encoder_is_compiled_once_for_all_sizes(device):
    proto = encoder()
    before, compiled = proto.SerializeToString(), nautilus.from_onnx(proto, device=device, dynamic=["batch", "length"])
    assert (compiled.inputs, compiled.outputs) == (["ids", "mask"], ["hidden", "first"])
    texts = set()
    for inputs in tokens(2, 5), tokens(1, 1), tokens(3, 16):
        assert_same(compiled(*inputs), expected(proto, *inputs))
        texts.add(compiled.program(*inputs))
    (text,) = texts
    assert "i64[2]" not in text  # no shape is left for a kernel to read
    assert proto.SerializeToString() == before
    with pytest.raises(ProgramError, match=r"\(Add\): the shape \[16, 8\] does not broadcast to \[1, 17, 8\]"):
        compiled(*tokens(1, 17))


def test_a_classifier_runs_on_any_layout(device):
    proto, image = classifier(), normal(9, 9, 3, 2).T.astype(">f4")
    assert_same(nautilus.from_onnx(proto, device=device)(image=image), expected(proto, image.astype(np.float32)))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))])
def test_a_model_that_has_run_can_be_copied(device, copied):
    proto, image = classifier(), normal(2, 3, 9, 9)
    compiled = nautilus.from_onnx(proto, device=device)
    compiled(image)
    assert_same(copied(compiled)(image), expected(proto, image))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_on_a_card_stay_there(library):
    module, proto, inputs = pytest.importorskip(library), encoder(), tokens(2, 5)
    arrays = [module.asarray(x) if library == "cupy" else module.from_numpy(x).cuda() for x in inputs]
    results = nautilus.from_onnx(proto)(*arrays)
    assert_same([x.get() if library == "cupy" else x.cpu().numpy() for x in results], expected(proto, *inputs))


def test_results_are_of_the_inputs_library_and_share_no_memory(device):
    torch, x = pytest.importorskip("torch"), normal(3)
    proto = model("f (float[3] x) => (float[3] x, float[3] y, float[3] y, float[3] w) { y = Identity(x) }", w=normal(3))
    compiled = nautilus.from_onnx(proto, device=device)
    first, wanted = compiled(x), [x.copy()] * 3 + [onnx.numpy_helper.to_array(proto.graph.initializer[0])]
    for array, values in zip(first, wanted, strict=True):
        np.testing.assert_array_equal(array, values)
        array[:] = 0
    assert_same([tensor.numpy() for tensor in compiled(torch.from_numpy(x))], wanted)


@pytest.mark.parametrize(
    ("opset", "body", "shapes"),
    [
        (9, "y = Softmax<axis = 1>(x)", [(2, 3, 4)]),
        (9, "a = Slice<starts = [-2], ends = [9], axes = [1]>(x) y = Unsqueeze<axes = [0, 4]>(a)", [(2, 3, 4)]),
        (9, "a = Clip<max = 0.5>(x) y = Pad<pads = [0, -1, 2, 0, 0, 1], value = 3.0>(a)", [(2, 3, 4)]),
        (9, "s = Constant<value = float[3] {1, 1, 2.5}>() y = Upsample(x, s)", [(2, 3, 4)]),
        (11, "a, b = Split<axis = 2, split = [1, 3]>(x) y = ReduceSum<axes = [-1]>(b)", [(2, 3, 4)]),
        (18, "s = Constant<value_ints = [0, -1]>() y = Reshape(x, s)", [(2, 3, 4), (5, 1, 2), (1, 1, 1)]),
        (18, "y = Squeeze(x)", [(2, 3, 4), (2, 1, 4), (5, 3, 2)]),
        (18, 'y = MaxPool<kernel_shape = [3], strides = [2], auto_pad = "SAME_LOWER">(x)', [(1, 2, 6), (1, 2, 7)]),
        (
            18,
            "y = AveragePool<kernel_shape = [3], strides = [2], ceil_mode = 1, count_include_pad = 1>(x)",
            [(1, 2, 6), (1, 2, 7)],
        ),
        (  # in float64, 10 * 0.7 would be under 7
            18,
            """n = Shape<start = 2>(x) f = Cast<to = 1>(n) k = Constant<value_float = 0.7>() p = Mul(f, k)
            end = Cast<to = 7>(p) start = Constant<value_ints = [0]>() axis = Constant<value_ints = [2]>()
            y = Slice(x, start, end, axis)""",
            [(1, 2, 10), (1, 2, 3)],
        ),
        (
            18,
            """n = Size(x) six = Constant<value_int = 6>() c = Greater(n, six)
            y = If(c) <then_branch = t () => (float[] a) { a = Neg(x) },
                       else_branch = e () => (float[] b) { b = Exp(x) }>""",
            [(1, 2, 3), (1, 2, 4), (1, 1, 2)],
        ),
    ],
)
def test_old_opsets_and_sizes_that_change_a_decision(opset, body, shapes):
    proto = model(f"f (float[A, B, C] x) => (float[] y) {{ {body} }}", opset)
    compiled = nautilus.from_onnx(proto, dynamic=["A", "B", "C"])
    for shape in shapes:
        assert_same(compiled.reference(x := normal(*shape)), expected(proto, x))


def test_a_shape_may_be_an_input():
    compiled = nautilus.from_onnx(model("f (float[6] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"))
    x, shape = normal(6), np.array([2, 3])
    assert_same(compiled.reference(x, shape), [x.reshape(2, 3)])
    shape[:] = 3, 2
    assert_same(compiled.reference(x, shape), [x.reshape(3, 2)])


def test_sizes_that_cannot_be_dynamic_are_compiled_in():
    compiled = nautilus.from_onnx(model(ADD.replace("[N] y", "[M] y")), dynamic=["M", "N"])
    with pytest.warns(RuntimeWarning, match=r"sizes cannot be dynamic here.*\(Add\)"):
        assert_same(compiled.reference(x := normal(3), y := normal(3)), [x + y])


def test_functions_of_the_model_unsorted_nodes_and_dead_ones():
    proto = model(
        """f (float[N] x) => (float[N] z) { z = local.Twice(y) y = local.Twice<alpha = 0.5>(x) dead = NonZero(x) }
        <domain: "local", opset_import: ["": 18]>
        Twice <alpha: float = 0.25> (a) => (c) { b = LeakyRelu<alpha: float = @alpha>(a) c = Add(b, b) }"""
    )
    assert_same(nautilus.from_onnx(proto).reference(np.float32([-8, 1])), [np.float32([-4, 4])])


def test_weights_of_four_bits():
    w, scales = (np.arange(32) % 16 - 8).reshape(8, 4), abs(normal(2, 4))
    text = (
        "f (float[2, 8] x) => (float[2, 4] y) { d = DequantizeLinear<axis = 0, block_size = 4>(w, s) y = MatMul(x, d) }"
    )
    compiled = nautilus.from_onnx(model(text, 21, w=w.astype(ml_dtypes.int4), s=scales))
    assert_same(compiled.reference(x := normal(2, 8)), [x @ (w.astype(np.float32) * scales.repeat(4, 0))])


def test_any_names_stay_names():
    proto, names = model(ADD), ["def } # \n", "权重/0:0"]
    for port, name in zip(proto.graph.input, names, strict=True):
        port.name, port.type.tensor_type.shape.dim[0].dim_param = name, "a + b"
    proto.graph.node[0].input[:] = names
    inputs = dict(zip(names, (x := normal(3), y := normal(3)), strict=True))
    assert_same(nautilus.from_onnx(proto, dynamic=["a + b"]).reference(**inputs), [x + y])


def test_files_bytes_and_external_data(tmp_path):
    proto, image, path = classifier(), normal(1, 3, 9, 9), tmp_path / "a model.onnx"
    wanted, data = expected(proto, image), proto.SerializeToString()
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    for source in data, path, str(path):
        assert_same(nautilus.from_onnx(source).reference(image), wanted)
    for source in onnx.load(path, load_external_data=False), path.read_bytes():
        with pytest.raises(ProgramError, match="are in another file, which was not loaded"):
            nautilus.from_onnx(source)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ProgramError, match=r"cannot read the external data of .*weights\.bin"):
        nautilus.from_onnx(path)
    for contents, message in (data[:-99], "is not an ONNX model"), (b"", "has no graph with outputs"):
        path.write_bytes(contents)
        with pytest.raises(ProgramError, match=message):
            nautilus.from_onnx(path)
    with pytest.raises(ProgramError, match=r"cannot read .*No such file"):
        nautilus.from_onnx(tmp_path / "none.onnx")


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (18, "a = NonZero(x) b = NonZero(a) y = local.Own(b)", "not supported: NonZero (2 nodes), local.Own"),
        (6, "y = Add(x, x)", "not supported: Add of opset 6"),
        (999, "y = Neg(x)", "it has opset 999"),
        (18, "y = Add(x, y)", "the graph has a cycle through 'y'"),
        (18, "y = Neg(x) y = Abs(x)", "two nodes define 'y'"),
        (18, "y = Neg(z)", "the node for 'y' (Neg): nothing defines 'z'"),
        (18, '["first"] y = Softmax<axes = 1>(x)', "node 'first' (Softmax): its version 13 has no attribute 'axes'"),
        (18, "y = Softmax<axis = 2>(x)", "(Softmax): there is no axis 2 among 2"),
        (18, "y = ReduceMax<keepdims = 2>(x)", "keepdims must be 0 or 1"),
        (18, "y = Concat(x, x)", "the attribute axis is missing"),
        (18, "y = Add(x)", "it cannot take 1 inputs"),
        (18, "y = Not(x)", "the input X cannot be f32"),
        (18, "a = Size(x) y = Add(x, a)", "the input B is i64, and an earlier one is f32"),
        (18, "y = MatMul(x, x)", "the shapes [2, 40] and [2, 40] have no matrix product"),
        (18, "i = Constant<value_int = 2>() y = Gather(x, i)", "an index is outside axis 0"),
        (18, "s = ArgMax<keepdims = 0, axis = 1>(x) y = Expand(x, s)", "depends on the values in the input 'x'"),
    ],
)
def test_a_wrong_model_is_refused_at_its_node(opset, body, message):
    with pytest.raises(ProgramError, match=re.escape(message)):
        nautilus.from_onnx(model(f"f (float[2, 40] x) => (float[] y) {{ {body} }}", opset))(normal(2, 40))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x), "takes 2 inputs (x, y), but got 1"),
        (lambda f, x: f({"x": x, "y": x}), "model(**inputs)"),
        (lambda f, x: f(x, Y=x), "did you mean y?"),
        (lambda f, x: f(x, x=x), "got the input 'x' twice"),
        (lambda f, x: f(x, [1.0]), "the input 'y' must be an array, but it is of type list"),
        (lambda f, x: f(x, x.astype(float)), "the input 'y' must be f32[N], but it is f64[3]"),
        (lambda f, x: f(x[None], x), "the input 'x' must be f32[N], but it is f32[1, 3]"),
        (lambda f, x: nautilus.from_onnx(model(ADD), dynamic=["n"]), "did you mean N?"),
        (lambda f, x: f.tune(x, x, report="out.html"), "a model's tune has no option or input 'report'"),
        (lambda f, x: nautilus.from_onnx(3), "from_onnx takes a path, bytes or an onnx.ModelProto"),
        (lambda f, x: nautilus.load("model.onnx"), "use nautilus.from_onnx"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        call(nautilus.from_onnx(model(ADD)), normal(3))


def test_without_the_onnx_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(nautilus.DeviceError, match="pip install onnx"):
        nautilus.from_onnx("model.onnx")


@pytest.mark.usefixtures("quick")
def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    pages.enter_checkout(tmp_path, monkeypatch)
    pages.run_python("onnx.md")
    assert capsys.readouterr().out.count("def ") == 1
    for line in (*pages.shell_lines("onnx.md"), *(x for x in pages.shell_lines("deployment.md") if ".onnx" in x)):
        pages.run_command(line)
    assert np.load("y.npy").shape == (2, 3)
    assert {path.name for path in Path("build").iterdir()} == {"layer.h", "layer.cu", "layer.weights"}


@pytest.mark.skipif(not os.environ.get("NAUTILUS_ONNX_MINILM"), reason="downloads 90 MB: set NAUTILUS_ONNX_MINILM=1")
@pytest.mark.parametrize("dynamic", [[], ["batch_size", "sequence_length"]])
def test_minilm_gives_onnxruntimes_embeddings(device, dynamic, capsys):
    from huggingface_hub import hf_hub_download

    path, words = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json"))
    vocabulary = json.loads(Path(words).read_text(encoding="utf-8"))["model"]["vocab"]
    sentences = "[CLS] the animal has a spiral shell . [SEP]", "[CLS] hello there [SEP]" + " [PAD]" * 5
    ids = np.array([[vocabulary[word] for word in sentence.split()] for sentence in sentences])
    inputs = ids, (ids > 0).astype(np.int64), 0 * ids
    results, wanted = (
        nautilus.from_onnx(path, device=device, dynamic=dynamic)(*inputs),
        expected(onnx.load(path), *inputs),
    )
    with capsys.disabled():
        print(f"\nthe largest difference is {abs(results[0] - wanted[0]).max():.2g}")
    assert_same(results, wanted, 1e-4)
