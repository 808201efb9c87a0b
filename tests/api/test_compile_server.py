"""Other processes make the same code as this one would, and nothing is lost when they fail."""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

import nautilus
from nautilus.api import compile_server, compiling
from nautilus.api.compile_server import compile_ahead, parse_ahead
from nautilus.api.options import Options
from nautilus.runtime import nvrtc
from nautilus.runtime.cache import cached_binary

TEXTS = [f"def f(X: f32[64, {n}]) -> Y: f32[64] {{ Y[i] = sum(X[i, j] for j) }}" for n in (8, 48, 512)]


@pytest.fixture
def schedule_cache(monkeypatch, empty_cache):
    """Here it stays on, and the server is used on a machine of one core too."""
    monkeypatch.setattr(compile_server, "_cores", lambda: 2)


def filled(texts, binaries=False):
    kernels = [nautilus.parse(text, target="sm_90a") for text in texts]
    compile_ahead([(kernel._variants, kernel._bound(out=None)) for kernel in kernels], binaries)
    return kernels


def test_the_caller_compiles_nothing_and_gets_the_code_that_it_would_have_made(monkeypatch, tmp_path):
    variants = []
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "compile_problem", None)
        patch.setattr("nautilus.tuners.records.near_tuned.estimate_seconds", None)
        patch.setattr(nvrtc, "compile_cuda", None)
        for kernel in filled(TEXTS, binaries=True):
            variants.append(variant := kernel._scheduled(out=None)[1])
            assert variant.estimated_seconds({}) > 0
            assert cached_binary(variant.module.source, variant.module.target).functions
    monkeypatch.setenv("NAUTILUS_CACHE", str(tmp_path / "another"))
    assert [x.module.source for x in variants] == [nautilus.parse(text, target="sm_90a").source() for text in TEXTS]


def test_programs_are_parsed_and_specialized_ahead(monkeypatch, tmp_path):
    texts = {str(tmp_path / f"{number}.nau"): text for number, text in enumerate([*TEXTS, "def broken("])}
    for file, text in texts.items():
        Path(file).write_text(text)
    *good, broken = texts
    parse_ahead(texts, Options.checked(None, "cpu", "ieee", ()))
    with pytest.raises(nautilus.ProgramError, match=r"3\.nau:1:11"):
        nautilus.load(broken)
    monkeypatch.setattr("nautilus.lang.syntax.parser.parse", None)
    monkeypatch.setattr("nautilus.api.variants.specialize", Mock(side_effect=AssertionError))
    assert all("sum(" in nautilus.load(file).emit("algorithm") for file in good)


def test_an_illegal_schedule_is_reported_by_the_caller_and_spoils_no_other(empty_cache):
    *_, wrong = filled([*TEXTS, TEXTS[0] + "\nschedule f { Y: split(k, 4) }"])
    assert len(list((empty_cache / "schedules").iterdir())) == len(TEXTS)
    with pytest.raises(nautilus.ScheduleError, match=r"<string>:2:\d+: error: Y has no loop k"):
        wrong.source()


def test_a_server_that_dies_costs_only_time(empty_cache):
    filled(TEXTS)
    compile_server._client(os.getpid())._worker._process._child.kill()
    others = [text.replace("sum", "max") for text in TEXTS]
    with pytest.warns(RuntimeWarning, match="kernels are compiled one at a time: the worker process ended"):
        assert "__global__" in filled(others)[0].source()
    filled([text.replace("sum", "min") for text in TEXTS])
    assert len(list((empty_cache / "schedules").iterdir())) == 2 * len(TEXTS) + 1


SCRIPT = f"""
import os, sys, threading, time
from pathlib import Path
import nautilus
from nautilus.api import compile_server

def leave_while_busy():
    while not (worker := compile_server._client(os.getpid())._worker._process):
        time.sleep(0.01)
    server = worker._child.pid
    while not (forked := Path(f"/proc/{{server}}/task/{{server}}/children").read_text()):
        time.sleep(0.01)
    print(server, forked, flush=True)
    os._exit(0)

print("started", flush=True)
compile_server._cores = lambda: 2
compile_server.start_server()
threading.Thread(target=leave_while_busy, daemon=True).start()
kernels = [nautilus.parse(text) for text in {TEXTS!r}]
compile_server.compile_ahead([(kernel._variants, kernel._bound(out=None)) for kernel in kernels], True)
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_script_with_no_main_guard_runs_once_and_leaves_no_process_behind(tmp_path):
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        pytest.skip("this kernel does not list the children of a process")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    started, *processes = subprocess.check_output([sys.executable, script], env=environment, text=True).split()
    assert started == "started" and len(processes) >= 2 and all(map(str.isdigit, processes))
    deadline = time.monotonic() + 60
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, processes))
