"""`.onnx` files on the command line."""

import ctypes
import json
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest
from codegen.export.machines import Emulated, OnCard, nvcc
from frontends.onnx.samples import assert_same, encoder, expected, model, normal, tokens
from typer.testing import CliRunner

import nautilus
from nautilus.cli import onnx_commands
from nautilus.cli.main import app

SIZES = "--set batch=2,length=5 --dynamic batch,length"
ENCODER = encoder()


def command(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path / "records"))
    onnx.save(ENCODER, "encoder.onnx")
    onnx.save(model("f (float[?, 4] x) => (float[] y) { a = Softmax(x) y = Gemm(a, w) }", w=normal(4, 3)), "small.ONNX")
    onnx.save(model("f (float[6] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"), "reshape.onnx")


def test_run_reads_saves_and_compares(device):
    np.save("x.npy", x := normal(2, 4))
    text = command(f"run small.ONNX --input x=x.npy --output y=y.npy --device {device}")
    assert "y: f32[2, 3], saved to y.npy\nevery kernel's result matches the reference" in text
    assert_same([np.load("y.npy")], expected(onnx.load("small.ONNX", "protobuf"), x))
    facts = command(f"run small.ONNX --set x_0=2 --device {device} --json")
    assert [comparison["ok"] for comparison in facts["comparisons"]] == [True, True]


def test_run_names_a_kernel_that_is_wrong(monkeypatch):
    monkeypatch.setattr(nautilus.Kernel, "__call__", lambda self, *arrays, out: out[0].fill(7))
    assert re.search(r"in product_\w+, Product differs", command("run small.ONNX --set x_0=2 --device cpu", status=1))


def test_each_kernel_can_be_inspected_and_tuned():
    assert "input x: f32[x_0, 4]\nattributes, shapes and kernels depend on sizes" in command("check small.ONNX")
    softmax, product = command("check small.ONNX --set x_0=2 --json")["kernels"]
    assert nautilus.parse(command("emit small.ONNX --set x_0=2 --as algorithm"), product).name == product
    assert command(f"emit small.ONNX --set x_0=2 --kernel {softmax}").count("// Made by Nautilus") == 1
    assert command(f"explain small.ONNX --set x_0=2 --kernel {product}").startswith(f"1 call of {product}")
    assert command("explain small.ONNX --set x_0=2").startswith("The model makes 2 calls, of which 2 differ\n  floor")
    options = f"small.ONNX --set x_0=2 --kernel {softmax} --device cpu --json"
    (tuned,) = command(f"tune {options} --tuner random --trials 2")["kernels"]
    assert command(f"schedule {options}")["kernels"] == [{"kernel": softmax, "schedule": tuned["schedule"]}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run encoder.onnx --set batch=1", "needs a value for length"),
        ("run encoder.onnx --set batch=1,lenght=2", "did you mean length?"),
        ("run encoder.onnx --set batch=1,length=f32", "the size length must be a whole number"),
        ("run encoder.onnx --input idz=x.npy", "did you mean ids?"),
        ("run encoder.onnx --output last=x.npy", "has no output last"),
        ("run encoder.onnx --input ids=x.npy", "the input 'ids' must be i64[batch, length], but it is f32[2, 4]"),
        ("run small.ONNX --input x=x.npy --set x_0=3", "x_0 is set to 3, but in x.npy it is 2"),
        ("run small.ONNX --kernel k", "takes the whole of a model"),
        ("emit small.ONNX --set x_0=3 --kernel k", "has no kernel k"),
        ("tune small.ONNX --write", "--write needs a .nau file"),
        ("export reshape.onnx -o out", "a shape depends on the values in s"),
        ("export small.ONNX --dynamic x_0 -o out", "as in --set x_0=8; x_0 will stay dynamic"),
        ("check none.onnx", "cannot read none.onnx"),
    ],
)
def test_mistakes(line, message):
    np.save("x.npy", normal(2, 4))
    assert message in command(line, status=1)


def test_an_export_is_scheduled_for_the_given_values_of_its_dynamic_sizes(tmp_path):
    onnx.save(model("f (float[rows, 256] x) => (float[] y) { y = MatMul(x, w) }", w=normal(256, 256)), "linear.onnx")

    def rows_of_a_tile(rows):
        command(f"export linear.onnx --set rows={rows} --dynamic rows --target sm_80 -o {rows}")
        assert "int64_t rows" in (tmp_path / f"{rows}/linear.h").read_text()
        return int(re.search(r"(?:tile\(\w+, \w+|split\(\w+), (\d+)", (tmp_path / f"{rows}/linear.cu").read_text())[1])

    assert rows_of_a_tile(8) <= 16 < rows_of_a_tile(65536)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_whole_model_is_exported_as_one_function(device, tmp_path, monkeypatch):
    linked, link = [], onnx_commands.export_model
    monkeypatch.setattr(onnx_commands, "export_model", lambda *arguments: linked.append(link(*arguments)) or linked[0])
    facts = command(f"export encoder.onnx {SIZES} -o . --json")
    assert facts["files"] == ["encoder.h", "encoder.cu", "encoder.weights"]
    header, weights = (tmp_path / "encoder.h").read_text(), np.fromfile("encoder.weights", np.uint8)
    assert f"#define encoder_weights_bytes {weights.size}\n" in header
    assert weights.tobytes().startswith(re.search(r'encoder_weights_mark "(.{80,})"', header)[1].encode() + b"\0")

    assert nvcc(facts["nvcc"], "-Xcompiler=-fPIC,-Wall", "-c", "encoder.cu") == ""
    machine = (Emulated if device == "cpu" else OnCard)(["encoder.o"], {"encoder": linked[0].module}, tmp_path / "e.so")
    library, size = machine.library, ctypes.c_size_t()
    for shape in (2, 5), (1, 16):
        wanted, sizes = expected(ENCODER, *(inputs := tokens(*shape))), list(map(ctypes.c_int64, shape))
        assert library.encoder_workspace_bytes(*sizes, ctypes.byref(size)) == 0
        arrays = *inputs, weights, *map(np.zeros_like, wanted), np.full(size.value, 0xFF, np.uint8)
        *tensors, workspace = (ctypes.c_void_p(machine.upload(array)) for array in arrays)
        assert library.encoder_launch(*tensors, *sizes, workspace, size, ctypes.c_void_p(machine.stream)) == 0
        assert_same([machine.download(at.value, like) for at, like in zip(tensors[3:], wanted, strict=True)], wanted)

    library.encoder_last_error.restype = ctypes.c_char_p
    assert library.encoder_workspace_bytes(ctypes.c_int64(1), ctypes.c_int64(17), ctypes.byref(size)) == 1
    assert library.encoder_last_error() == b"this export serves only sizes with length < 17"
    assert [x.function for x in linked[0].module.launches].count("trap_unless") == 1  # for the tokens
