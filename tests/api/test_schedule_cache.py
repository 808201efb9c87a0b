"""A second process schedules nothing again, and never gets the code of another call."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import nautilus
from nautilus.runtime.cache import write_entry

SUM = "def f(X: T[M, N]) -> Y: T[M] { Y[i] = sum(X[i, j] for j) }"
X = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)


@pytest.fixture
def schedule_cache():
    """Here it stays on."""


@pytest.mark.parametrize("dynamic", [[], ["N"]])
def test_a_second_process_loads_neither_the_parser_nor_the_compiler(dynamic, empty_cache):
    source = nautilus.parse(SUM, dynamic=dynamic).given(M=64, N=48, T="f32").source()
    code = f"""
import sys, nautilus
print(nautilus.parse({SUM!r}, dynamic={dynamic}).given(M=64, N=48, T="f32").source(), end="")
heavy = {{"networkx", "nautilus.lang.syntax.parser", "nautilus.schedule.completion", "nautilus.codegen.lower"}}
assert heavy.isdisjoint(sys.modules), heavy & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == source


def test_whatever_decides_the_code_is_in_the_key(empty_cache):
    sources = [
        nautilus.parse(SUM).source(X),
        nautilus.parse(SUM).source(X[:, :32]),
        nautilus.parse(SUM).source(np.asfortranarray(X)),
        nautilus.parse(SUM).source(X.astype(np.float64)),
        nautilus.parse(SUM, target="sm_80").source(X),
        nautilus.parse(SUM, dynamic=["M"]).source(X),
        nautilus.parse(SUM.replace("sum", "max")).source(X),
        nautilus.parse(SUM + "\nschedule f { Y: split(j, 5) -> jo, ji }").source(X),
    ]
    assert len(set(sources)) == len(sources) == len(list((empty_cache / "schedules").iterdir()))


def test_a_new_record_takes_over_from_a_stored_default(empty_cache):
    assert nautilus.parse(SUM, device="cpu")._scheduled(X, out=None)[1].choice.origin == "default"
    nautilus.parse(SUM, device="cpu").tune(X, trials=2)
    assert nautilus.parse(SUM, device="cpu")._scheduled(X, out=None)[1].choice.origin == "tuned"


def test_an_entry_cannot_run_code(empty_cache, tmp_path):
    class Making:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    source = nautilus.parse(SUM).source(X)
    (entry,) = (empty_cache / "schedules").iterdir()
    write_entry(entry, pickle.dumps(Making()))
    assert nautilus.parse(SUM).source(X) == source
    assert not (tmp_path / "made").exists()
