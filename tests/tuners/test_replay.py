"""Recording a space, replaying it and training on it. The times here are made up, and only check the arithmetic."""

import lzma
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from measured_spaces.files import Entry, Recording, read_recording, write_recording
from measured_spaces.measure import record_space
from measured_spaces.replay import RecordedSpace, distance, replay
from measured_spaces.train import improves_calls, left_out, quality, train
from tuners.cards import EmulatedCard, X
from tuners.toys import BEST, ToySpace

from nautilus import TuningError
from nautilus.api.arguments import Arguments
from nautilus.api.tuning import setup_of
from nautilus.targets import Card
from nautilus.tuners import Outcome
from nautilus.tuners.budget import Budget
from nautilus.tuners.cost.forest import read_forest
from nautilus.tuners.search.random_search import RandomSearch

ROOT = Path(__file__).parents[2]
TOY = Card("Toy", 132, 2e9, 3e12, 1 << 20)


def toy(name, family, seed=0, slow_wins=False):
    space, rng = ToySpace(), random.Random(seed)
    entries = []
    for candidate in dict.fromkeys([space.default, BEST, *(space.sample(rng) for _ in range(150))]):
        values = dict(candidate.values)
        features = space.features(candidate) | {"depth": values["depth"], "slow": float(candidate.sketch == "slow")}
        seconds = space.truth(candidate) * (4 if slow_wins and candidate.sketch == "fast" else 1)
        entries.append(Entry(candidate, "near" if candidate == BEST else "random", features, Outcome(seconds)))
    return Recording(name, family, "sm_90a", TOY, space.sketches, space.default, tuple(entries), {})


def test_a_recording_holds_times_failures_features_and_transfers(on_card, tmp_path):
    variants = on_card("cpu", "32, 36, 64", {})._variants
    setup, _ = setup_of(variants, Arguments({"N": X.size}), 0)
    card, winners = partial(EmulatedCard, {64: "idle"}), {"other": ("bare", {"?Y.split0.1": 33})}
    made = record_space("double", "maps", setup, variants.written(setup.problem), card, winners, Budget(9, 1e3), 1)
    path = write_recording(made, tmp_path)
    read = read_recording(path)
    assert {c.values[0][1]: time for c, time in read.times.items()} == pytest.approx({32: 32e-6, 36: 36e-6})
    assert [entry.outcome.failure for entry in read.entries if entry.candidate not in read.times] == ["wrong"]
    assert all(entry.registers and entry.features["threads"] == entry.candidate.values[0][1] for entry in read.entries)
    assert (distance(read, read.transfers["other"]), distance(read, read.default)) == pytest.approx((0, 36 / 32 - 1))
    assert sum(entry.again is not None for entry in read.entries) == 2

    path.write_bytes(lzma.compress(b'{"format": 2}'))
    with pytest.raises(TuningError, match="it has format 2"):
        read_recording(path)


def test_a_replay_stays_among_what_was_measured_and_draws_only_what_was_drawn():
    recording = toy("a", "one")
    space, rng = RecordedSpace(recording), random.Random(0)
    assert {space.candidate(c.sketch, dict(c.values)) for c in ToySpace().everything()} == set(recording.times)
    assert BEST not in {space.sample(rng) for _ in range(2000)}
    assert replay(recording, RandomSearch, None, 1, 0) == distance(recording, recording.default) > 1
    assert replay(recording, RandomSearch, None, 150, 0) == 0


def test_training_helps_a_family_that_it_has_not_seen_and_never_sees_it():
    a, b = toy("a", "one"), toy("b", "two", 1)
    roofline, trained = quality(a, None), quality(a, left_out([a, b])["one"])
    assert trained.correlation > roofline.correlation
    assert trained.first < roofline.first
    misled = quality(a, left_out([a, toy("c", "two", 1, slow_wins=True)])["one"])
    assert misled.first > 1
    even, better, worse = (replace(roofline, untuned=distance) for distance in (0.3, 0, 0.45))
    assert improves_calls([(even, better)])
    assert not improves_calls([(even, even)])
    assert not improves_calls([(even, better), (even, worse)])
    with pytest.raises(TuningError, match="different cards: Other, Toy"):
        train([a, replace(b, card=replace(TOY, name="Other"))])


def test_the_scripts_run(tmp_path):
    def run(script, *options):
        command = [sys.executable, ROOT / "benchmarks" / script, "--spaces", tmp_path, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    for recording in (toy("a", "one"), toy("b", "two", 1)):
        write_recording(recording, tmp_path)
    assert "| Mean |" in run("train_model.py", "--write", "--out", tmp_path)
    assert set(read_forest(tmp_path / "sm_90a.json").names) == {"depth", "slow"}
    assert "| guided | 0.0% (100%) |" in run("replay.py", "guided", "--seeds", "1", "--trials", "16", "--jobs", "1")
