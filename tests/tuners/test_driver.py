"""Whole searches that measure, among candidates that are wrong, crash or hang."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from tuners.cards import TEXT, SharedCard, X, factor

import nautilus
from nautilus.api import tuning
from nautilus.api.arguments import Arguments
from nautilus.api.options import Options
from nautilus.tuners.budget import Budget
from nautilus.tuners.records.format import Record, read_family, write_record
from nautilus.tuners.records.lookup import key_of

pytestmark = pytest.mark.usefixtures("empty_records")


def test_what_writes_nothing_crashes_or_hangs_is_reported_and_never_wins(on_card, device):
    kernel = on_card(device, "32, 64, 96, 128", {32: "idle", 64: "crash", 96: "hang"})
    result = kernel.tune(X, tuner="random", trials=8)
    assert (result.measured, factor(result.schedule)) == (True, 128)
    assert result.failures == {"wrong": 1, "crashed": 1, "timeout": 1}
    assert any("rejected as 'wrong'" in note and "unwritten" in note for note in result.notes)
    assert factor(kernel.source(X)) == 128
    np.testing.assert_array_equal(kernel(X), 2 * X)


def test_when_no_candidate_works_nothing_is_recorded(on_card, empty_records):
    with pytest.raises(nautilus.TuningError, match=r"no candidate worked\n.*2 rejected as 'wrong'"):
        on_card("cpu", "32, 64", {32: "idle", 64: "idle"}).tune(X, tuner="random", trials=4)
    assert not list(empty_records.glob("*.json"))


def test_an_interrupted_search_is_kept_and_resumed_and_no_estimate_replaces_it(on_card, empty_records, monkeypatch):
    kernel = on_card("cpu", "32, 36, 40", {})

    def interrupt(progress):
        if progress.best is not None:
            raise KeyboardInterrupt

    first = tuning.tune(kernel._variants, Arguments({"N": X.size}), "random", Budget(8), 0, interrupt)
    (path,) = empty_records.glob("*.json")
    assert first.interrupted
    assert json.loads(path.read_text())["schedule"] == first.schedule

    second = kernel.tune(X, tuner="random", trials=8)
    assert any(note.startswith("resumed an interrupted search") for note in second.notes)
    assert (factor(second.schedule), second.seconds, second.spread) == (32, pytest.approx(32e-6), 0)
    assert kernel.explain(X).measured_seconds == second.seconds

    monkeypatch.setattr(Options, "gpu_to_tune", lambda self, place: None)
    third = kernel.tune(X, tuner="random", trials=2)
    assert any(note.startswith("calls keep an earlier record, measured at 32 us") for note in third.notes)
    assert json.loads(path.read_text())["measured"]


KILLED = """
import os, signal, sys
from functools import partial
import nautilus
from nautilus.api import tuning
from nautilus.api.arguments import Arguments
from nautilus.api.options import Options
from nautilus.tuners.budget import Budget
from nautilus.tuners.records.format import Record, read_family, write_record
from nautilus.tuners.records.lookup import key_of
from tuners.cards import EmulatedCard

Options.gpu_to_tune = lambda self, place: 0
tuning.partial = lambda *_: partial(EmulatedCard, {64: "idle"})
die = lambda progress: progress.trials >= 3 and os.kill(os.getpid(), signal.SIGKILL)
tuning.tune(nautilus.parse(sys.argv[1])._variants, Arguments({"N": 1000}), "guided", Budget(8), 0, die)
"""


def test_after_kill_9_the_best_so_far_serves_and_no_failure_is_met_again(on_card):
    kernel = on_card("cpu", "32, 64, 96", {64: "hang"})  # which would end as a timeout, if it ran
    command = [sys.executable, "-c", KILLED, TEXT.replace("CHOICES", "32, 64, 96")]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}).returncode == -9
    assert factor(kernel.schedule(X)) == 32
    result = kernel.tune(X, trials=8)
    assert "resumed an interrupted search, with its 3 measurements" in result.notes
    assert (factor(result.schedule), result.failures) == (32, {})


def test_on_a_shared_gpu_the_finals_decide_and_the_spread_is_shown(on_card, monkeypatch, tmp_path):
    kernel = on_card("cpu", "32, 33, 48", {})
    monkeypatch.setattr(tuning, "partial", lambda *_: partial(SharedCard, {}))
    result = tuning.tune(
        kernel._variants, Arguments({"N": X.size}), "guided", Budget(8), 0, None, report=tmp_path / "a.html"
    )
    assert min(result.history, key=lambda trial: trial.seconds).candidate != result.winner
    assert factor(result.schedule) == 32
    assert "spread 50.0%" in str(result)
    assert any("does other work share the GPU" in note for note in result.notes)
    assert result.report.read_text().count("<circle") == 3 * 3


def test_with_nowhere_to_write_a_search_warns_and_its_winner_serves_this_process(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path / "file" / "records"))
    kernel = nautilus.parse(TEXT.replace("CHOICES", "1, 2, 256"), device="cpu")
    with pytest.warns(RuntimeWarning, match="cannot write to"):
        result = kernel.tune(X, trials=3)
    assert kernel._variants.variant(kernel._variants.bind_call(Arguments({"N": X.size}))).choice.record
    assert kernel.schedule(X) == result.schedule


def test_a_measurement_that_is_stored_during_a_search_on_estimates_stays(empty_records):
    kernel, stored = nautilus.parse(TEXT.replace("CHOICES", "32, 64"), device="cpu"), []
    arguments = Arguments({"N": X.size})
    problem = kernel._variants.bind_call(arguments).problem
    key = key_of(problem, kernel._variants.written(problem), {})

    def store(progress):
        if not stored:
            stored.append(Record(key, kernel.schedule(X), "", {}, 1.0, True))
            write_record(stored[0])

    result = tuning.tune(kernel._variants, arguments, "random", Budget(2), 0, store)
    assert read_family(key) == stored
    assert "calls keep an earlier record, measured at 1 s" in result.notes
