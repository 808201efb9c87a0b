"""Each command's output and exit status."""

import codecs
import pickle
import time
from pathlib import Path

import numpy as np
import pytest

from nautilus.api.kernel import Kernel

SMALL = "--set M=3,N=4 --set K=5,T=f32"
DOUBLE = "# 加倍\ndef double(X: f32[N]) -> Y: f32[N] {\n\tY[i] = 2 * X[i]\n}"


def test_check_goes_further_with_sizes(nautilus):
    Path("wide.nau").write_text(DOUBLE + "\nschedule double { Y: bind(i, to=thread) }", encoding="utf-8")
    assert "1 kernel, 1 schedule, no errors" in nautilus("check wide.nau").stdout
    assert nautilus.json("check wide.nau --set N=64")["checked_in_full"] == ["double"]
    assert "2048 threads in a block, and the limit is 1024" in nautilus("check wide.nau --set N=2048", 1).stderr


def test_an_error_is_located_in_text_and_in_json(nautilus):
    Path("[bold] x.nau").write_text("def f(X: f32[N]) -> Y: f32[N] {\n  Y[i] = Z[i]\n}")
    assert nautilus("check '[bold] x.nau'", 1).stderr.startswith("[bold] x.nau:2:10: error: ")
    error = nautilus.json("check '[bold] x.nau'", 1)["error"]
    assert (error["kind"], error["file"], error["line"], error["column"]) == ("ProgramError", "[bold] x.nau", 2, 10)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        *(
            (f"{name} no.nau", 1, "cannot read no.nau")
            for name in ("check", "run", "schedule", "emit", "explain", "tune")
        ),
        ("emit .", 1, "cannot read ."),
        ("emit rows.nau", 1, "kernels: name one"),
        ("explain matmul.nau", 1, "matmul needs a value for M, K, N, T"),
        (f"emit matmul.nau {SMALL},T=f23", 1, "did you mean f32?"),
        (f"emit matmul.nau {SMALL},M=1.5", 1, "the size M must be a whole number"),
        (f"run matmul.nau {SMALL} --input a=a.npy", 1, "matmul has no input a\n  did you mean A?"),
        (f"run matmul.nau {SMALL} --output C=no/c.npy", 1, "there is no folder no"),
        (f"tune matmul.nau {SMALL} --tuner tpee", 1, "did you mean tpe?"),
        ("emit", 2, "Missing argument"),
        ("emit matmul.nau --set M", 2, "not of the form NAME=VALUE"),
        ("emit matmul.nau --as sass", 2, "sass"),
        ("emit matmul.nau --target sm_99", 2, "there is no target 'sm_99'"),
        ("tune matmul.nau --seconds nan", 2, "not a positive number"),
        ("tune matmul.nau --trials 0", 2, "--trials"),
    ],
)
def test_mistakes(nautilus, line, status, words):
    assert words in nautilus(line, status).stderr


@pytest.mark.parametrize(
    "data",
    [
        DOUBLE.replace("\n", "\r\n").encode(),
        DOUBLE.encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + DOUBLE.encode("utf-16-le"),
        DOUBLE.encode("gbk"),
        DOUBLE.replace(" ", "\xa0").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "gbk", "no-break spaces"],
)
def test_files_as_people_save_them(nautilus, data):
    Path("clean.nau").write_text(DOUBLE.partition("\n")[2] + "\n")
    Path("my 文件.nau").write_bytes(data)
    assert nautilus("emit 'my 文件.nau' --set N=8").stdout == nautilus("emit clean.nau --set N=8").stdout


def test_run_reads_fortran_order_and_big_endian_and_saves(nautilus, device):
    a, b = np.arange(15.0).reshape(3, 5), np.arange(20.0).reshape(5, 4)
    np.save("a.npy", np.asfortranarray(a, np.float32))
    np.save("b, 2.npy", b.astype(">f4"))
    facts = nautilus.json(f"run matmul.nau --input A=a.npy --input 'B=b, 2.npy' --output C=c.npy --device {device}")
    assert (facts["device"], facts["outputs"]["C"]["comparison"]["ok"]) == (device, True)
    np.testing.assert_array_equal(np.load("c.npy"), (a @ b).astype(np.float32), strict=True)


def test_run_draws_inputs_and_fails_on_a_wrong_result(nautilus, monkeypatch):
    text = nautilus(f"run matmul.nau {SMALL} --device cpu").stdout
    assert "ran in the emulator, with random A, B" in text
    assert "C matches the reference" in text
    monkeypatch.setattr(Kernel, "__call__", lambda self, a, b: a @ b + 1)
    assert not nautilus.json(f"run matmul.nau {SMALL}", 1)["outputs"]["C"]["comparison"]["ok"]


def test_run_refuses_pickles_and_damaged_files(nautilus):
    np.save("objects.npy", np.array([{}], object))
    Path("pickle.npy").write_bytes(pickle.dumps([1]))
    np.save("cut.npy", np.ones((9, 9)))
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:200])
    for name, words in {"objects": "pickled objects", "pickle": "is not a .npy file", "cut": "is damaged"}.items():
        assert words in nautilus(f"run matmul.nau --input A={name}.npy", 1).stderr


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("algorithm", "sum(A[i, k] * B[k, j] for k"),
        ("loops", "thread.x C.ii < 32"),
        ("tile", "shared A.shared: f32[32, 32]"),
        ("kernel", "__global__"),
        ("cuda", "// schedule thread_per_element on sm_80"),
        ("ptx", ".target sm_80"),
    ],
)
def test_emit(nautilus, form, words):
    line = f"emit scheduled.nau --kernel thread_per_element --set M=64,N=64,K=64 --target sm_80 --as {form}"
    assert words in nautilus(line).stdout


def test_explain(nautilus):
    line = "explain scheduled.nau --kernel thread_per_element --set M=64,N=64,K=64"
    text, facts = " ".join(nautilus(line).stdout.split()), nautilus.json(line)
    assert "The write of C is strided: C.ii is bound to thread.x" in text
    for row in ("operations", "traffic", "intensity", "registers", "occupancy", "waves", "coalescing", "roofline"):
        assert f" {row} " in text
    assert facts["estimated"]
    assert facts["kernels"][0]["operations"] == 2 * 64**3


def test_schedule_prints_what_tune_found(nautilus):
    options = f"matmul.nau {SMALL} --device cpu"
    assert nautilus.json(f"schedule {options}")["origin"] == "default"
    tuned = nautilus.json(f"tune {options} --tuner random --trials 3")
    assert (tuned["measured"], tuned["trials"], tuned["written"]) == (False, 3, None)
    assert any("its result matches the reference" in note for note in tuned["notes"])
    shown = nautilus(f"schedule {options}")
    assert shown.stdout == tuned["schedule"]
    assert "(estimated)" in shown.stderr


def test_tuners(nautilus):
    assert {"cmaes", "random", "tpe"} <= {line.split()[0] for line in nautilus("tuners").stdout.splitlines()}
    assert nautilus.json("tuners")["default"] == "guided"
    assert [model["name"] for model in nautilus.json("tuners")["cost_models"]] == ["boosted", "roofline"]
    assert set(nautilus.json("tuners --check roofline")["checks"].values()) == {None}
    assert "did you mean guided" in nautilus("tuners --check guide", 1).stderr


def test_without_gpp_run_and_tune_say_so(nautilus, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    options = f"matmul.nau {SMALL} --device cpu"
    assert "the emulator needs g++" in nautilus(f"run {options}", 1).stderr
    assert "not checked: the emulator needs g++" in nautilus(f"tune {options} --tuner random --trials 1").stderr
    for command in ("check", "schedule", "emit", "explain"):
        assert "matmul" in nautilus(f"{command} {options}").stdout


def test_run_compares_only_what_the_reference_has_time_for(nautilus, monkeypatch):
    command = "run matmul.nau --set M=64,N=64,K=64,T=f32"
    monkeypatch.setattr("nautilus.cli.run._WHOLE", 0)
    assert "at 1,028 sampled elements" in nautilus(command).stdout
    monkeypatch.setattr("nautilus.cli.run._REFERENCE_SECONDS", 0.05)
    monkeypatch.setattr("nautilus.tuners.measure.sampled_check.compare", lambda *_: time.sleep(60))
    assert "C was not compared: the reference is too slow" in nautilus(command).stdout


def test_a_gradient_is_a_program_for_the_other_commands(nautilus):
    text = nautilus("gradient matmul.nau --of B --set M=6,N=5,K=4,T=f32").stdout
    assert "def matmul_backward(A: f32[6, 4], B: f32[4, 5], dC: f32[6, 5]) -> dB: f32[4, 5] {" in text
    assert nautilus.json("gradient matmul.nau --of B --set M=6,N=5,K=4,T=f32")["text"] == text
    Path("backward.nau").write_text(text + "schedule matmul_backward { dB: split(k, 2) -> ko, ki; bind(ko, to=block) }")
    assert "split(k, 2)" in nautilus("schedule backward.nau").stdout
    assert "dB matches the reference" in nautilus("run backward.nau").stdout
    nautilus("export backward.nau -o built")
    assert "matmul_backward" in Path("built/matmul_backward.h").read_text()
    assert "takes no saved stage" in nautilus("gradient matmul.nau --forward --set T=f32", status=1).stderr
    assert "matmul has no input C" in nautilus("gradient matmul.nau --of A,C --set T=f32", status=1).stderr
    assert "this is an ONNX model" in nautilus("gradient model.onnx", status=1).stderr


def test_run_compares_an_update_with_the_old_values_and_saves_it(nautilus):
    np.save("x.npy", np.full((2, 4), 3, np.float32))
    facts = nautilus.json("run updates.nau --kernel normalize_rows --input X=x.npy --output X=new.npy")
    assert facts["outputs"]["X'"]["comparison"]["ok"] and facts["outputs"]["Length"]["comparison"]["ok"]
    assert (np.load("x.npy") == 3).all() and (np.load("new.npy") == 0.5).all()


def test_a_winner_for_an_update_is_written_and_read_again(nautilus):
    options = "updates.nau --kernel append_keys --set S=64,N=48,G=2,D=16"
    nautilus(f"tune {options} --trials 3 --write")
    assert "Cache':" in Path("updates.nau").read_text()
    assert "Cache' matches the reference" in nautilus(f"run {options}").output
