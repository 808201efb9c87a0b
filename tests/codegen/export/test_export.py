"""`nautilus export`: its files build with nvcc alone, and their launchers give the reference's results."""

import ctypes
import json
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_bool, c_char_p, c_double, c_float, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pages
import pytest
from codegen.export.machines import Emulated, OnCard, nvcc
from ml_dtypes import bfloat16
from typer.testing import CliRunner

import nautilus
from nautilus.api.arguments import Arguments
from nautilus.api.variants import Scope
from nautilus.cli.main import app
from nautilus.codegen import module as description
from nautilus.runtime.gpu import gpu_available, target_at_hand

ROOT = Path(__file__).parents[3]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
OK, BAD_SIZE, BAD_POINTER, OVERLAP, BAD_WORKSPACE, WRONG_DEVICE, CUDA_ERROR = range(7)

# Names that C, its headers or the launcher also use; several kernels and workspaces; every kind of scalar.
AWKWARD = """
def awkward(float: f32[R, stream], I: u8[R - 1], 权重: f64[], plan: bf16, Size: i8, flag: bool, host: f64,
            int: f32 = 3, big: i64 = 1) -> (workspace: f32[(stream + 1) // 2], Plan: f64[R - 1]) {
  Rows[r] = sum(float[r, s] for s)
  Shifted[r, s] = float[r, s] - Rows[r]
  workspace[s] = sum(Shifted[r, 2 * s] for r < R) * plan + Size + int
  Plan[r] = (I[r] * 权重 + host if flag else 0) + big
}
schedule awkward { when(stream <= 32) Rows, Shifted: compute_root() }
schedule awkward { Rows, Shifted: compute_root() }
"""
MATMUL = (ROOT / "examples" / "matmul.nau").read_text()
STRIDED = """
def strided(A: bf16[128, 64], B: bf16[64, 64]) -> C: bf16[64, 64] { C[i, j] = sum(A[2 * i, k] * B[k, j] for k) }
schedule strided on sm_90a {
  C: split(k, 64) -> ko, ki; tensorize(wgmma)
  A: cache(shared, at=C.ko, via=tma)
}
"""
CHUNKED = """
def chunked(X: f32[M, 8]) -> Y: f32[M] {
  Twice[i, j] = 2 * X[i, j]
  Y[i] = sum(Twice[i, j] for j)
}
schedule chunked {
  Y: split(i, 16) -> chunk, ii; bind(chunk, to=launch)
  Twice: compute_at(Y.chunk)
}
"""
SWEEPS = """
def sweeps(X: f32[L, N]) -> Y: f32[L, N] {
  Down[t < L, i < N] = X[t, i] + 0.5 * pad(Down[t, i - 1], 0) + 0.25 * pad(Up[t - 1, i], 0)
  Up[t < L, i < N] = Down[t, i] - 0.5 * pad(Up[t, i + 1], 0)
  Y[t, i] = Up[t, i]
}
schedule sweeps {
  Up: step(1)  # along t, which leaves two cycles along i
  Down, Up: step(1)
}
"""
NOISE = "def noise(seed: u64) -> Y: f32[M, 8] { Y[i, j] = normal(seed, i, j) + uniform(seed, i, j) }"
UPDATES = """
def updates(X: f32[N, N], At: i32[2], Log: f32[S]) -> (X', Log') { X'[i, j] = X[j, i]; Log'[At[n]] = X[0, 0] + n }
"""
EXPORTS = {  # name: text, def, given, dynamic
    "matmul": (MATMUL, "matmul", {"T": "bf16", "K": 128, "N": 128}, ["M"]),
    "small": (MATMUL, "matmul", {"T": "f32", "M": 3, "K": 4, "N": 5}, []),
    "strided": (STRIDED, "strided", {}, []),
    "updates": (UPDATES, "updates", {"N": 40}, ["S"]),
    "chunked": (CHUNKED, "chunked", {}, ["M"]),
    "sweeps": (SWEEPS, "sweeps", {}, ["L", "N"]),
    "noise": (NOISE, "noise", {}, ["M"]),
    "awkward": (AWKWARD, "awkward", {"int": 0.1, "big": -(2**40)}, ["R", "stream"]),
}


def command(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def kernel_of(name):
    text, kernel, given, dynamic = EXPORTS[name]
    return nautilus.parse(text, kernel, dynamic=dynamic).given(**given)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder of all exports, each compiled as its header says, and with no warning."""
    folder = tmp_path_factory.mktemp("an export")
    for name, (text, kernel, given, dynamic) in EXPORTS.items():
        source = folder / f"{name}.nau"
        source.write_text(text, encoding="utf-8")
        settings = ",".join(f"{key}={value}" for key, value in given.items())
        options = "--kernel", kernel, "--name", name, "--set", settings, "--dynamic", ",".join(dynamic)
        command("export", source, "-o", folder, *options)
        flag = re.search(r"nvcc (\S+)", (folder / f"{name}.h").read_text(encoding="utf-8"))[1]
        warnings = "-Xcompiler=-fPIC,-Wall,-Wextra", "-Werror=all-warnings", "-Xptxas=-v"
        log = nvcc(flag, *warnings, "-c", folder / f"{name}.cu", "-o", folder / f"{name}.o")
        assert "warning" not in log
        assert "serialized" not in log
    nvcc("-Xcompiler=-fPIC", "-I", folder, "-c", ROOT / "examples/export/main.cpp", "-o", folder / "main.o")
    return folder


def load(kind, folder):
    modules = {}
    for name, (_, kernel, given, dynamic) in EXPORTS.items():
        variants = nautilus.load(folder / f"{name}.nau", kernel, dynamic=dynamic)._variants  # so it is in the cache
        modules[name] = variants.variant(replace(variants.bind_call(Arguments(given)), scope=Scope.EACH_CLASS)).module
    return kind(sorted(folder.glob("*.o")), modules, folder / f"{kind.__name__}.so")


@pytest.fixture(scope="module")
def emulated(built):
    return load(Emulated, built)


@pytest.fixture(scope="module")
def on_card(built):
    return load(OnCard, built)


@pytest.fixture
def machine(request, device):
    return request.getfixturevalue("emulated" if device == "cpu" else "on_card")


class Call:
    """One call's arguments, which a test may spoil before it launches."""

    def __init__(self, machine, name, inputs, outputs, sizes=(), scalars=()):
        self.machine, self.name, self.outputs = machine, name, outputs
        self.sizes, self.scalars = list(sizes), scalars
        self.addresses = [machine.upload(array) for array in (*inputs, *outputs)]
        self.bytes = c_size_t(1)
        assert self.function("workspace_bytes")(*map(c_int64, sizes), byref(self.bytes)) == OK
        self.workspace = machine.upload(np.full(self.bytes.value, 0xFF, np.uint8)) if self.bytes.value else 0

    def function(self, name):
        return getattr(self.machine.library, f"{self.name}_{name}")

    def launch(self):
        """The status and the message."""
        last = c_void_p(self.workspace), self.bytes, c_void_p(self.machine.stream)
        status = self.function("launch")(
            *map(c_void_p, self.addresses), *map(c_int64, self.sizes), *self.scalars, *last
        )
        self.function("last_error").restype = c_char_p
        return status, self.function("last_error")().decode()

    def results(self):
        assert self.launch() == (OK, "")
        return list(map(self.machine.download, self.addresses[-len(self.outputs) :], self.outputs))


def whole(shape, dtype):
    return np.random.default_rng(sum(shape)).integers(0, 2, shape).astype(dtype)


def small_call(machine):
    a, b = whole((3, 4), np.float32), whole((4, 5), np.float32)
    return Call(machine, "small", [a, b], [np.full((3, 5), np.nan, np.float32)]), a @ b


def awkward_call(machine, rows=5, columns=7):
    inputs = whole((rows, columns), np.float32), whole((rows - 1,), np.uint8), np.array(0.3)
    outputs = np.full((columns + 1) // 2, np.nan, np.float32), np.full(rows - 1, np.nan)
    scalars = c_float(1.001), c_int8(-5), c_bool(True), c_double(0.1)
    expected = kernel_of("awkward").reference(*inputs, plan=1.001, Size=-5, flag=True, host=0.1)
    return Call(machine, "awkward", inputs, outputs, (rows, columns), scalars), expected


@needs_nvcc
class TestLaunching:
    def test_fixed_sizes(self, machine):
        call, expected = small_call(machine)
        assert call.bytes.value == 0
        np.testing.assert_array_equal(call.results()[0], expected)

    def test_updates_are_written_over_their_inputs(self, machine, built):
        assert "float* X, const int32_t* At, float* Log,\n    int64_t S," in (built / "updates.h").read_text()
        x, log = whole((40, 40), np.float32), np.full(4, 9, np.float32)
        call = Call(machine, "updates", [x, np.array([4, 2], np.int32), log], [], [4])
        assert call.launch() == (OK, "")
        np.testing.assert_array_equal(machine.download(call.addresses[0], x), x.T)
        np.testing.assert_array_equal(machine.download(call.addresses[2], log), [9, 9, x[0, 0] + 1, 9])
        call.addresses[1] = call.addresses[0]
        assert call.launch()[0] == OVERLAP

    @pytest.mark.parametrize("rows", [0, 1, 77])
    def test_one_binary_with_tensor_maps_serves_every_size(self, machine, built, rows):
        assert gpu_available() or "tiled_map(&" in (built / "matmul.cu").read_text()
        a, b = whole((rows, 128), bfloat16), whole((128, 128), bfloat16)
        (c,) = Call(machine, "matmul", [a, b], [np.full((rows, 128), np.nan, bfloat16)], [rows]).results()
        np.testing.assert_array_equal(c.astype(np.float32), a.astype(np.float32) @ b.astype(np.float32))

    def test_a_tensor_map_that_takes_every_other_element(self, machine, built):
        assert gpu_available() or "{1, 2}" in (built / "strided.cu").read_text()
        x, f = whole((128, 64), bfloat16), whole((64, 64), bfloat16)
        (y,) = Call(machine, "strided", [x, f], [np.full((64, 64), np.nan, bfloat16)]).results()
        np.testing.assert_array_equal(y.astype(np.float32), kernel_of("strided").reference(x, f))

    @pytest.mark.parametrize(("rows", "columns"), [(5, 7), (1, 3), (70, 0), (33, 300)])
    def test_workspaces_scalars_and_any_names(self, machine, rows, columns):
        call, expected = awkward_call(machine, rows, columns)
        assert call.bytes.value >= 4 * rows * (columns // 2)
        for result, wanted, tolerance in zip(call.results(), expected, (1e-6, 1e-15), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=tolerance)

    @pytest.mark.parametrize("rows", [0, 16, 77])
    def test_a_loop_around_launches(self, machine, rows):
        x = whole((rows, 8), np.float32)
        (y,) = Call(machine, "chunked", [x], [np.full(rows, np.nan, np.float32)], [rows]).results()
        np.testing.assert_array_equal(y, 2 * x.sum(axis=1))

    @pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 4)])
    def test_nested_loops_over_the_steps_of_a_recurrence(self, machine, built, shape):
        assert re.search(r"^    for \(int counter", (built / "sweeps.cu").read_text(), re.MULTILINE)
        x = whole(shape, np.float32)
        (y,) = Call(machine, "sweeps", [x], [np.full(shape, np.nan, np.float32)], shape).results()
        np.testing.assert_allclose(y, kernel_of("sweeps").reference(x), rtol=1e-6)

    def test_random_numbers_are_those_of_the_reference(self, machine):
        (y,) = Call(machine, "noise", [], [np.full((5, 8), np.nan, np.float32)], [5], [c_uint64(2**64 - 9)]).results()
        np.testing.assert_array_equal(y, kernel_of("noise").reference(M=5, seed=2**64 - 9).astype(np.float32))

    def test_a_new_thread_can_launch(self, machine):
        a, b = whole((2, 128), bfloat16), whole((128, 128), bfloat16)
        call = Call(machine, "matmul", [a, b], [np.zeros((2, 128), bfloat16)], [2])
        assert ThreadPoolExecutor(1).submit(call.launch).result() == (OK, "")

    def test_the_example_runs(self, machine, capfd):
        assert machine.library.main() == 0
        ctypes.CDLL(None).fflush(None)
        assert capfd.readouterr().out == "M = 1: right\nM = 200: right\n"

    def test_every_kernel_goes_to_the_callers_stream(self, emulated):
        emulated.streams.clear()
        awkward_call(emulated)[0].results()
        assert len(emulated.streams) >= 3
        assert set(emulated.streams) == {emulated.stream}

    @pytest.mark.gpu
    def test_a_launch_is_captured_in_a_graph(self, on_card):
        call, expected = small_call(on_card)
        assert small_call(on_card)[0].launch() == (OK, "")
        on_card.cupy_stream.begin_capture()
        assert call.launch() == (OK, "")
        graph = on_card.cupy_stream.end_capture()
        assert np.isnan(on_card.download(call.addresses[-1], expected)).all()
        graph.launch(on_card.cupy_stream)
        np.testing.assert_array_equal(on_card.download(call.addresses[-1], expected), expected)

    @pytest.mark.gpu
    def test_a_build_without_hoppers_own_instructions_is_refused_on_the_card(self, built, tmp_path):
        if target_at_hand().name != "sm_90a":
            pytest.skip("needs a Hopper card")
        nvcc("-arch=sm_90", built / "matmul.cu", built / "main.o", "-o", tmp_path / "main")
        done = subprocess.run([tmp_path / "main"], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (
            1,
            "error: the kernels need -arch=sm_90a, in the build and in GPU 0\n",
        )


@needs_nvcc
class TestRefusing:
    @pytest.mark.parametrize(
        ("field", "at", "spoil", "status", "message"),
        [
            ("sizes", 0, lambda c: -1, BAD_SIZE, "the size R must be from 0 to 2^31 - 1, but it is -1"),
            ("sizes", 1, lambda c: 2**31, BAD_SIZE, "the size stream must be from 0 to 2^31 - 1, but it is 2147483648"),
            ("sizes", 0, lambda c: 0, BAD_SIZE, "axis 0 of I would be -1"),
            ("sizes", None, lambda c: [2**31 - 1] * 2, BAD_SIZE, "float would be too large for any memory"),
            ("addresses", 2, lambda c: 0, BAD_POINTER, "权重 is null, and must hold 8 bytes"),
            ("addresses", 0, lambda c: c.addresses[0] + 4, BAD_POINTER, "float must be aligned to 16 bytes"),
            ("addresses", 4, lambda c: c.addresses[0] + 128, OVERLAP, "Plan is written, and overlaps float"),
            ("addresses", 4, lambda c: c.addresses[3], OVERLAP, "workspace is written, and overlaps Plan"),
            ("addresses", 1, lambda c: c.workspace + 16, OVERLAP, "the workspace is written, and overlaps I"),
            ("workspace", None, lambda c: 0, BAD_WORKSPACE, "the workspace is null"),
            ("workspace", None, lambda c: c.workspace + 16, BAD_WORKSPACE, "the workspace must be aligned to 256"),
            ("bytes", None, lambda c: c_size_t(c.bytes.value - 1), BAD_WORKSPACE, "the workspace must hold"),
        ],
    )
    def test_a_wrong_argument_is_named_and_nothing_is_queued(self, emulated, field, at, spoil, status, message):
        call, _ = awkward_call(emulated)
        if at is None:
            setattr(call, field, spoil(call))
        else:
            getattr(call, field)[at] = spoil(call)
        emulated.streams.clear()
        found, text = call.launch()
        assert (found, text[: len(message)], emulated.streams) == (status, message, [])

    def test_inputs_may_overlap(self, emulated):
        b = whole((128, 128), bfloat16)
        call = Call(emulated, "matmul", [b, b], [np.zeros((2, 128), bfloat16)], [2])
        call.addresses[0] = call.addresses[1]
        np.testing.assert_array_equal(call.results()[0], b[:2].astype(np.float32) @ b.astype(np.float32))

    @pytest.mark.parametrize(
        ("field", "value", "message"),
        [("probe_threads", 32, "the kernels need -arch=sm_"), ("shared_limit", 8, "shared memory, and GPU 0 has 8")],
    )
    def test_a_card_that_cannot_run_the_kernels(self, emulated, monkeypatch, field, value, message):
        monkeypatch.setattr(emulated.card, field, value)
        a, b = whole((2, 128), bfloat16), whole((128, 128), bfloat16)
        call = Call(emulated, "matmul", [a, b], [a], [2])
        status, text = ThreadPoolExecutor(1).submit(call.launch).result()  # a thread checks its card once
        assert status == WRONG_DEVICE
        assert message in text

    def test_a_failed_launch_is_reported(self, emulated, monkeypatch):
        monkeypatch.setattr(emulated, "failure", 400)
        assert small_call(emulated)[0].launch() == (
            CUDA_ERROR,
            "launching small_nau_matmul_C failed: invalid resource handle",
        )

    def test_a_build_for_too_old_an_architecture_says_what_to_pass(self, built, tmp_path):
        log = nvcc("-arch=sm_75", "-c", built / "matmul.cu", "-o", tmp_path / "old.o", succeeds=False)
        assert "build matmul.cu with -arch=sm_" in log

    def test_the_headers_are_c99_and_go_together(self, built, tmp_path):
        names = ["complex", "termios", *EXPORTS, "matmul"]
        (tmp_path / "main.c").write_text("".join(f"#include <{name}.h>\n" for name in names))
        flags = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"
        done = subprocess.run(["gcc", *flags, "-I", built, tmp_path / "main.c"], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


class TestCommand:
    SMALL = ROOT / "examples" / "matmul.nau", "--set", "M=3,N=4,K=5,T=f32"

    def test_it_reports_its_files_and_replaces_them(self, tmp_path):
        folder = tmp_path / "new" / "folder"
        command("export", *self.SMALL, "-o", folder)
        facts = json.loads(command("export", *self.SMALL, "--target", "sm_80", "-o", folder, "--json").stdout)
        assert facts["files"] == [str(folder / "matmul.h"), str(folder / "matmul.cu")]
        assert (facts["name"], facts["origin"], facts["nvcc"]) == ("matmul", "default", "-arch=sm_80")
        assert "T=f32, M=3, K=5, N=4, for sm_80" in (folder / "matmul.h").read_text()

    def test_it_exports_the_tuned_schedule(self, tmp_path, empty_cache):
        command("tune", *self.SMALL, "--device", "cpu", "--tuner", "random", "--trials", "2")
        assert "the schedule is the tuned one" in command("export", *self.SMALL, "-o", tmp_path).stdout
        schedule = command("schedule", *self.SMALL).stdout.splitlines()[1].partition("#")[0].strip()
        assert schedule in (tmp_path / "matmul.cu").read_text()

    def test_a_users_own_file_is_kept(self, tmp_path):
        (tmp_path / "matmul.cu").write_text("mine")
        assert "did not write it" in command("export", *self.SMALL, "-o", tmp_path, status=1).stderr
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"matmul.cu": "mine"}

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            (["--set", "M=3", "-o", "out"], "matmul needs a value for K, N, T"),
            ([*SMALL[1:], "-o", "out", "--name", "../up"], "'../up' cannot name C functions"),
            ([*SMALL[1:], "-o", "file"], "file is not a folder"),
        ],
    )
    def test_mistakes(self, tmp_path, monkeypatch, options, message):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "file").touch()
        assert message in command("export", self.SMALL[0], *options, status=1).stderr
        assert [path.name for path in tmp_path.iterdir()] == ["file"]

    def test_the_manuals_commands_run_and_give_its_declarations(self, tmp_path, monkeypatch):
        """Without a Hopper card to run the program on, nvcc only plans the builds."""
        page = pages.page("deployment.md")
        pages.enter_checkout(tmp_path, monkeypatch)
        for line in pages.shell_lines("deployment.md"):
            if line.startswith("nautilus export examples/"):
                pages.run_command(line)
            elif line.startswith("nvcc") and shutil.which("nvcc"):
                arguments = shlex.split(line.partition("&&")[0])[1:]
                assert all(Path(word).is_file() for word in arguments if word.endswith((".cu", ".cpp")))
                if gpu_available() and target_at_hand().name == "sm_90a":
                    subprocess.run(line, shell=True, check=True)
                else:
                    nvcc("--dryrun", *arguments)
        headers = " ".join(" ".join(path.read_text().split()) for path in tmp_path.rglob("*.h"))
        declarations = re.findall(r"[^;]+;", re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
        assert len(declarations) == 3
        assert [text for text in declarations if " ".join(text.split()) not in headers] == []
        assert [code for code in re.findall(r"(NAUTILUS_\w+) = ", headers) if f"`{code}`" not in page] == []


def test_the_launcher_knows_every_field_of_a_module():
    """A new field is about launching: teach it to codegen/cuda/export and compile/linking.py, then list it here."""
    known = {
        "Pointer": "tensor",
        "Scalar": "name dtype",
        "TensorMap": "tensor dtype shape strides box swizzle steps rounds",
        "Workspace": "name bytes",
        "Launch": "function blocks threads shared_bytes arguments cluster read_only code waits is_cooperative",
        "KernelCode": "parameters body occupancy registers uses_tensor_cores",
        "LaunchLoop": "counter count body carries",
        "Module": "source target steps workspaces",
    }
    classes = [x for x in vars(description).values() if is_dataclass(x) and x.__module__ == description.__name__]
    assert {x.__name__: " ".join(field.name for field in fields(x)) for x in classes} == known
