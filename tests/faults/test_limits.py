"""Each limit on input holds under a cap on time and memory, and below them the work grows about linearly."""

import cProfile
import json
import lzma
import os
import pstats
import subprocess
import sys
from pathlib import Path

import pytest
from faults import extremes
from faults.damage import TIMES
from measured_spaces.files import read_recording

from benchmarks.scaling import PROGRAMS, compile_text
from nautilus import TuningError
from nautilus.codegen.passes.feasibility import MAX_UNROLLED
from nautilus.lang.ir import limits
from nautilus.schedule.rewrite.substitution import MAX_NODES
from nautilus.tuners.cost.forest import read_forest
from nautilus.tuners.records import stored_json
from nautilus.tuners.records.bundles import read_records

slow = pytest.mark.skipif(not TIMES, reason="takes minutes: set NAUTILUS_FUZZ_INPUT")


@pytest.mark.parametrize(
    ("cases", "seconds"), [(extremes.QUICK, 20), pytest.param(extremes.SLOW, 180, marks=slow)], ids=["quick", "slow"]
)
def test_programs_at_and_beyond_each_limit(cases, seconds):
    # Each thread of OpenBLAS would reserve address space.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    lines = subprocess.check_output([sys.executable, extremes.__file__, str(seconds), *cases], env=environment)
    endings = dict(map(json.loads, lines.splitlines()))
    assert {name: endings.get(name) for name, (_, words) in cases.items() if words not in endings.get(name, "")} == {}


def test_a_huge_stored_file_and_a_pipe_are_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(stored_json.MAX_STORED_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.json")
    words = "not a regular file of at most 256 MB"
    assert [words in fault for fault in read_records(tmp_path).faults] == [True, True]
    for path in tmp_path.iterdir():
        for read in (read_forest, read_recording):
            with pytest.raises(TuningError, match=words):
                read(path)


def test_a_small_file_does_not_unpack_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_json, "MAX_STORED_BYTES", 1 << 20)
    (tmp_path / "a.json.xz").write_bytes(lzma.compress(b" " * (2 << 20), preset=0))
    with pytest.raises(TuningError, match="unpacks to more than 1 MB"):
        read_recording(tmp_path / "a.json.xz")


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8").replace("2⁴⁸", f"{2**48:,}")
    figures = [value for name, value in vars(limits).items() if name.startswith("MAX_")] + [MAX_NODES, MAX_UNROLLED]
    assert [figure for figure in figures if f"| {figure:,}" not in page] == []


@slow
@pytest.mark.parametrize("name", ["elementwise", "stencils", "outputs", "expression", "reductions"])
def test_ten_times_the_program_takes_about_ten_times_the_calls(name):
    """Calls of functions stand for time, as they do not depend on the machine."""

    def calls(count):
        profile = cProfile.Profile()
        profile.runcall(compile_text, PROGRAMS[name](count))
        return pstats.Stats(profile).total_calls

    compile_text(PROGRAMS[name](2))
    assert calls(200) < 20 * calls(20)
