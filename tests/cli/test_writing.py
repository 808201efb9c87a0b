"""`nautilus tune --write`."""

import codecs
import errno
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nautilus import load
from nautilus.api import tuning

TEXT = """# 加倍 {
def double(X: T[N]) -> Y: T[N] { Y[i] = 2 * X[i] }
schedule double {
\tY: split(i, ?{64, 128}) -> io, ii   # mine }
}"""
FILE = Path("my kernel.nau")
OPTIONS = "'my kernel.nau' --device cpu --target sm_90a --set N=1000,T=f32"
WRITE = f"tune {OPTIONS} --write --tuner random --trials 2"


def test_the_file_alone_gives_the_winners_code(nautilus, monkeypatch):
    options = "scheduled.nau --kernel with_holes --device cpu --target sm_90a --set M=256,N=256,K=128"
    before = Path("scheduled.nau").read_bytes()
    Path("before.nau").write_bytes(before)
    assert nautilus.json(f"tune {options} --write --tuner random --trials 4")["written"] == "scheduled.nau"
    recorded = options.replace("scheduled", "before")
    assert nautilus.json(f"schedule {recorded}")["origin"] == "tuned"
    winner = nautilus(f"emit {recorded}").stdout
    monkeypatch.setenv("NAUTILUS_RECORDS", "none")
    assert nautilus(f"emit {options}").stdout == winner
    assert "when(M=256, K=128, N=256, aligned=16)" in nautilus(f"schedule {options}").stdout
    assert "when(" not in nautilus(f"schedule {options},M=512").stdout
    assert Path("scheduled.nau").read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("mark", "encoding", "line_end"),
    [
        (b"", "utf-8", "\n"),
        (b"", "gbk", "\r\n"),
        (codecs.BOM_UTF8, "utf-8", "\r"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
    ],
)
def test_the_users_bytes_are_kept(nautilus, quick, mark, encoding, line_end):
    before = mark + TEXT.replace("\n", line_end).encode(encoding)
    FILE.write_bytes(before)
    nautilus(WRITE)
    after = FILE.read_bytes()
    assert after.startswith(before)
    lines = after[len(before) :].decode(encoding).split(line_end)
    assert lines[2:4] == [
        "schedule double on sm_90a {  # nautilus tune: 1 us, estimated",
        "  when(T=f32, N=1000, aligned=16)",
    ]
    nautilus(WRITE)
    assert FILE.read_bytes().startswith(before)
    assert FILE.read_bytes().decode(encoding).count("when(") == 1


def test_a_winner_replaces_only_that_for_the_same_conditions(nautilus, quick):
    FILE.write_text(TEXT, encoding="utf-8")
    nautilus(WRITE)
    nautilus(f"{WRITE} --set N=2000")
    edited = FILE.read_text(encoding="utf-8").replace("as_written()\n}", "as_written()  # why }\n}  # after", 1)
    FILE.write_text(edited.replace("1 us", "7 us"), encoding="utf-8")
    nautilus(WRITE)
    text = FILE.read_text(encoding="utf-8")
    assert [text.count(part) for part in ("N=1000", "N=2000", "1 us", "7 us", "# why }", "}  # after")] == [1] * 6
    assert text.index("N=1000") < text.index("N=2000")
    assert quick[2] == quick[0]
    assert "the file's winner leaves nothing to choose" in nautilus(WRITE.replace("--write", "")).stderr


def test_a_winner_does_not_bind_strided_arrays(nautilus, quick):
    nautilus("tune matmul.nau --write --target sm_90a --set M=256,N=256,K=256,T=bf16")
    matmul, a = load("matmul.nau", target="sm_90a"), np.zeros((256, 512), "bfloat16")
    assert "when(" in matmul.schedule(a[:, :256].copy(), a[:, :256].copy())
    assert "when(" not in matmul.schedule(a[:, ::2], a[:, :256])


def test_a_link_and_the_permissions_are_kept(nautilus, quick):
    real = Path("real.nau")
    real.write_text(TEXT, encoding="utf-8")
    real.chmod(0o640)
    FILE.symlink_to(real)
    nautilus(WRITE)
    assert FILE.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert "when(" in real.read_text(encoding="utf-8")


def test_a_full_disk_loses_neither_the_file_nor_the_winner(nautilus, quick, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    FILE.write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr("os.fsync", fail)
    result = nautilus(WRITE, 1)
    assert "cannot write to my kernel.nau: No space left on device" in result.stderr
    assert "as_written()" in result.stdout
    assert FILE.read_text(encoding="utf-8") == TEXT
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(("old", "new", "status"), [("# mine", "# still mine", 0), ("2 * X", "3 * X", 1)])
def test_an_edit_during_the_search_is_kept(nautilus, quick, monkeypatch, old, new, status):
    def tune(*arguments, search=tuning.tune, **options):
        FILE.write_text(TEXT.replace(old, new), encoding="utf-8")
        return search(*arguments)

    FILE.write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(tuning, "tune", tune)
    nautilus(WRITE, status)
    text = FILE.read_text(encoding="utf-8")
    assert text.startswith(TEXT.replace(old, new))
    assert ("when(" in text) == (status == 0)


def test_a_users_own_block_is_never_replaced(nautilus, quick):
    FILE.write_text(TEXT, encoding="utf-8")
    nautilus(WRITE)
    adopted = FILE.read_text(encoding="utf-8").replace("# nautilus tune:", "#")
    FILE.write_text(adopted, encoding="utf-8")
    assert "my kernel.nau:7:10: error: this schedule of yours already has" in nautilus(WRITE, 1).stderr
    assert (FILE.read_text(encoding="utf-8"), len(quick)) == (adopted, 1)


def test_a_save_while_the_winner_is_checked_is_kept(nautilus, quick, monkeypatch):
    saves = iter(["\n# one\n", "def other(X: f32[4]) -> Y: f32[4] { Y[i] = X[i] }\n"])

    def fsync(descriptor):
        with FILE.open("a", encoding="utf-8") as file:
            file.write(next(saves, ""))

    FILE.write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr("os.fsync", fsync)
    nautilus(WRITE)
    text = FILE.read_text(encoding="utf-8")
    assert text.startswith(f"{TEXT}\n# one\ndef other(")
    assert text.count("when(") == 1


def test_searches_that_end_together_keep_each_others_winners(nautilus):
    FILE.write_text(TEXT, encoding="utf-8")
    commands = [[sys.executable, "-m", "nautilus", *shlex.split(f"{WRITE} --set N={n}")] for n in (1000, 2000, 3000)]
    searches = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    assert [search.wait() for search in searches] == [0] * 3
    assert sorted(re.findall(r"N=(\d+)", FILE.read_text(encoding="utf-8"))) == ["1000", "2000", "3000"]


def test_a_winner_serves_only_the_math_that_it_was_tuned_for(nautilus, quick):
    options = "matmul.nau --target sm_90a --set M=256,N=256,K=256,T=f32"

    def served():
        schedules = {math: nautilus(f"schedule {options} --math {math}").stdout for math in ("ieee", "split", "tf32")}
        return {math: "tensorize" in text for math, text in schedules.items() if "when(" in text}

    nautilus(f"tune {options} --write --math tf32")
    assert served() == {"tf32": True}
    nautilus(f"tune {options} --write")
    nautilus(f"tune {options} --write --math tf32")
    assert served() == {"ieee": False, "tf32": True}
    assert Path("matmul.nau").read_text(encoding="utf-8").count("# nautilus tune:") == 2


def test_winners_for_dynamic_sizes_leave_other_calls_alone(nautilus, quick):
    options = "matmul.nau --target sm_90a --set M=64,N=64,K=64,T=f32"
    for size in "MN":
        nautilus(f"tune {options} --write --dynamic {size}")
    assert "when(" not in nautilus(f"schedule {options}").stdout
    assert "when(T=f32, K=64, N=64, aligned=16)" in nautilus(f"schedule {options},M=50 --dynamic M").stdout


def test_winners_at_several_sizes_stand_side_by_side(nautilus, quick, monkeypatch):
    options = f"{OPTIONS} --dynamic M --kernel total"
    FILE.write_text("def total(X: T[M, N]) -> Y: T[M] { Y[i] = sum(X[i, j] for j) }", encoding="utf-8")
    for size in (8, 2048, 32768, 8):
        nautilus(f"tune {options} --set M={size} --write")
    ranges = re.findall(r"when\((\d+) <= M(?:, M <= (\d+))?\)", FILE.read_text(encoding="utf-8"))
    assert {("2", "16"), ("1025", "8192"), ("8193", "")} <= set(ranges) and len(ranges) == len(set(ranges))
    monkeypatch.setenv("NAUTILUS_RECORDS", "none")
    assert "# added" not in nautilus(f"schedule {options} --set M=3000").stdout
    assert "# added" in nautilus(f"schedule {options} --set M=100").stdout
