"""Whole calls and searches on a machine that is shared, full, read-only or interrupted."""

import errno
import json
import os
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tuners.cards import TEXT, X, factor

import nautilus
from nautilus.runtime.emulator import build

SCALE = "def f(X: T[M, N]) -> Y: T[M, N] { Y[i, j] = X[i, j] * 3 }"


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path / "records"))
    build.runtime()  # in the cache of all tests, where other processes find it


def start(script, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True)


def uncached():
    """A kernel that no cache holds."""
    return SCALE.replace("def f", f"def f{uuid.uuid4().hex}")


EIGHT = """
import multiprocessing, sys, warnings
import numpy as np
import nautilus

def call(_):
    kernel, x = nautilus.parse(sys.argv[1], device=sys.argv[2]), np.float32([[1, 2]])
    kernel.source(x)
    together.wait()
    return kernel(x).tolist()

warnings.simplefilter("error", RuntimeWarning)
nautilus.parse(sys.argv[1], device=sys.argv[2])
context = multiprocessing.get_context("fork")
together = context.Barrier(8, timeout=120)
with context.Pool(8) as pool:
    print(pool.map(call, range(8), 1))
"""


def test_eight_processes_that_build_one_kernel_at_once_all_get_its_result(device):
    output, errors = start(EIGHT, uncached(), device).communicate()
    assert output.strip() == str([[[3.0, 6.0]]] * 8), errors


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_call_with_a_disk_that_refuses_warns_and_is_right(code, empty_cache, monkeypatch, device):
    write = Path.write_bytes

    def refuse(path, data):
        if not path.is_relative_to(empty_cache):
            return write(path, data)
        if code == errno.ENOSPC:
            write(path, data[:100])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.warns(RuntimeWarning, match=f"cannot write to .*{os.strerror(code)}"):
        assert nautilus.parse(uncached(), device=device)(np.float32([[1, 2]])).tolist() == [[3, 6]]
    assert not [path for path in empty_cache.rglob("*") if path.is_file()]


def test_no_change_to_a_file_or_to_its_arrays_meets_a_stale_binary(tmp_path, device):
    path, x = tmp_path / "a.nau", np.arange(16, dtype=np.float32).reshape(4, 4)
    for times, array in [(3, x), (5, x), (5, x.T), (5, x.astype(np.int32)), (3, x)]:
        path.write_text(SCALE.replace("3", str(times)))
        np.testing.assert_array_equal(nautilus.load(path, device=device)(array), array * times, strict=True)


def test_two_host_threads_make_the_first_call_at_once(device):
    kernel, arrays = nautilus.parse(uncached(), device=device), [np.full((9, 9), n, np.float32) for n in range(8)]
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(kernel, arrays)), 3 * np.array(arrays))


def test_offsets_past_2_to_the_31_in_a_few_rows(device):
    """Pages that are never touched take no memory, so the emulator can do this too."""
    xp = pytest.importorskip("cupy") if device == "gpu" else np
    whole = xp.zeros((5, 2**29 + 16), np.uint8)
    whole[:, :4] = xp.arange(20, dtype=np.uint8).reshape(5, 4)
    last = nautilus.parse("def f(X: u8[N]) -> Y: u8[5] { Y[i] = X[i * (N // 5) + 3] }", device=device)
    assert last(whole.ravel()).tolist() == [3, 7, 11, 15, 19]
    nautilus.parse(SCALE, device=device)(xp.ones((5, 4), np.uint8), out=whole[:, -4:])
    assert whole[:, -5:].tolist() == [[0, 3, 3, 3, 3]] * 5


@pytest.mark.gpu
def test_a_search_changes_no_array_on_the_card():
    import cupy

    x, out = cupy.ones((50, 70), np.float32), cupy.zeros((50, 70), np.float32)
    assert nautilus.parse(SCALE, device="gpu").tune(x, out=out, trials=4).measured
    assert bool((x == 1).all()) and not out.any()


# The command, which says when it has its first time and then waits. Without a GPU, its card is the emulator.
TUNE = """
import signal, sys, time
from contextlib import nullcontext
from functools import partial
from nautilus.api import options, tuning
from nautilus.cli import main
from nautilus.cli import tune as command
from tuners.cards import EmulatedCard

def pause(progress):
    if progress.best is not None:
        print("measured", file=sys.stderr, flush=True)
        for _ in range(6000):  # a signal that comes just before a sleep does not end it
            time.sleep(0.1)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts by ignoring it
if sys.argv.pop(1) == "cpu":
    options.Options.gpu_to_tune = lambda self, place: 0
    tuning.partial = lambda *_: partial(EmulatedCard, {})
if sys.argv.pop(1) == "pause":
    command._progress_bar = lambda: nullcontext(pause)
main.main()
"""


ON_GPU = [pytest.param("gpu", name, marks=pytest.mark.gpu) for name in ("SIGINT", "SIGKILL")]


@pytest.mark.parametrize(("device", "name"), [("cpu", "SIGINT"), *ON_GPU])
def test_a_signal_loses_no_measurement_even_if_the_file_is_renamed(device, name, tmp_path):
    """A terminal sends Ctrl-C to the workers too. tests/tuners/test_driver.py has kill -9 without a GPU."""
    number = signal.Signals[name]
    path, text = tmp_path / "a.nau", TEXT.replace("CHOICES", "32, 64").replace("double", f"f{uuid.uuid4().hex}")
    options = "--set", f"N={X.size}", "--device", device, "--trials", "2", "--cost-model", "roofline", "--json"
    path.write_text(text)
    first = start(TUNE, device, "pause", "tune", path, *options)
    line = first.stderr.readline()
    os.killpg(first.pid, number)
    output, errors = first.communicate()
    assert (line, errors) == ("measured\n", "")
    assert first.returncode == (130 if number == signal.SIGINT else -number)
    (record,) = (json.loads(each.read_text()) for each in (tmp_path / "records").iterdir())
    assert record["measured"]
    assert number == signal.SIGKILL or json.loads(output)["schedule"] == record["schedule"]

    moved = tmp_path / "another name.nau"
    moved.write_text(f"# a new comment\n{text}")
    assert factor(nautilus.load(moved, device=device).source(X)) == factor(record["schedule"])
    output, errors = start(TUNE, device, "go", "tune", moved, *options).communicate()
    assert any(note.startswith("resumed an interrupted search") for note in json.loads(output)["notes"]), errors
