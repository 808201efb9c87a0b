"""Any bytes in a stored file give something that can be used, or an error that names the file."""

import io
import json
import lzma
import math
import warnings
from functools import cache

import numpy as np
import pytest
from faults.damage import damaged_bytes, damaged_json, damaged_program, fuzz
from measured_spaces.files import Entry, Recording, read_recording, write_recording
from measured_spaces.replay import distance, replay
from support import space_of
from tuners.toys import ToySpace
from typer.testing import CliRunner

import nautilus
from nautilus.cli.main import app
from nautilus.cli.npy import read_array
from nautilus.errors import ArgumentError, TuningError
from nautilus.lang.ir.dtypes import BF16, DTYPES
from nautilus.runtime import nvrtc
from nautilus.runtime.cache import cached_binary
from nautilus.schedule.schedule import Schedule
from nautilus.targets import DEFAULT_TARGET, Card
from nautilus.tuners import Outcome
from nautilus.tuners.cost.forest import Forest, read_forest
from nautilus.tuners.records.checkpoint import Checkpoint, Journal
from nautilus.tuners.records.format import as_file
from nautilus.tuners.results import Trial
from nautilus.tuners.search.random_search import RandomSearch

DOUBLE = "def double(X: f32[N]) -> Y: f32[N] { Y[i] = 2 * X[i] }"


@cache
def checkpoint_of(text, size):
    problem, space = space_of(text, N=size)
    return (lambda: Checkpoint(problem, Schedule("double"), {}, space, True)), space


@pytest.fixture
def record(tmp_path, monkeypatch):
    """The path and the bytes of a record for DOUBLE."""
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path))
    make, space = checkpoint_of(DOUBLE, 4096)
    made = make().record(space.default, 1e-5)
    return made.key.path, as_file(made)


def test_a_damaged_record_serves_or_is_skipped(record):
    path, data = record

    def attempt(rng):
        fields = json.loads(data)
        fields["schedule"] = damaged_program(fields["schedule"], rng)
        path.write_bytes(damaged_json(data, rng) if rng.random() < 0.7 else json.dumps(fields).encode())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert "__global__" in nautilus.parse(DOUBLE, device="cpu").given(N=4096).source()
            for text in (DOUBLE, DOUBLE.replace("2 *", "1 +")):  # searches at another size, and of a similar kernel
                make, space = checkpoint_of(text, 5000)
                checkpoint = make()
                assert not any(map(space.violations, [*checkpoint.earlier, *checkpoint.similar]))
        assert all(f"{path} is skipped" in str(warning.message) for warning in caught)
        return "skipped" if caught else "read"

    assert fuzz(20, attempt).keys() == {"read", "skipped"}


def test_a_damaged_bundle_is_listed_and_merged_or_is_named(record, tmp_path):
    data = json.dumps({"format": 1, "records": [json.loads(record[1])]}).encode()
    path, merged = tmp_path / "bundle.json", tmp_path / "merged.json"

    def attempt(rng):
        path.write_bytes(damaged_json(data, rng))
        merged.unlink(missing_ok=True)
        listing, merge = (
            CliRunner().invoke(app, ["records", *line], catch_exceptions=False)
            for line in (["list", str(path)], ["merge", str(path), "--into", str(merged)])
        )
        assert listing.exit_code == 0
        assert all(line.isprintable() for line in listing.output.splitlines())
        assert merged.exists() if merge.exit_code == 0 else str(path) in merge.stderr
        return merge.exit_code

    assert fuzz(30, attempt).keys() == {0, 1}


def test_a_damaged_line_of_a_journal_costs_only_itself(tmp_path):
    path, space = tmp_path / "journal.jsonl", ToySpace()
    first, second, last = [each for each in space.everything() if not space.violations(each)][:3]
    outcomes = {first: Outcome(1e-3), second: Outcome(None, "wrong", "by 1"), last: Outcome(2e-3)}
    Journal(path, space).add(Trial(candidate, 1, outcome, 0) for candidate, outcome in outcomes.items())
    *lines, whole = path.read_bytes().strip().split(b"\n")

    def attempt(rng):
        path.write_bytes(damaged_json(rng.choice(lines), rng) + b"\n" + whole)
        found = Journal(path, space).outcomes
        assert found[last] == outcomes[last]
        assert all(outcome.failure or 0 <= outcome.seconds < math.inf for outcome in found.values())
        return len(found)

    assert fuzz(300, attempt).keys() == {1, 2}


def refuses(read, path, kind=TuningError):
    try:
        return read(path), False
    except kind as error:
        assert str(path) in error.message
        return None, True


def test_a_damaged_measured_space_replays_or_is_named(tmp_path):
    space = ToySpace()
    candidates = [space.default, *[each for each in space.everything() if not space.violations(each)][:3]]
    entries = tuple(
        Entry(each, "random", space.features(each), Outcome(space.truth(each)), 1e-3) for each in candidates
    )
    card = Card("Toy", 132, 1.7e9, 3e12, 1 << 25)
    made = Recording("a", "b", "sm_90a", card, space.sketches, space.default, entries, {"c": candidates[1]})
    path = write_recording(made, tmp_path)
    packed = path.read_bytes()

    def attempt(rng):
        inside = lzma.compress(damaged_json(lzma.decompress(packed), rng), preset=0)
        path.write_bytes(inside if rng.random() < 0.9 else damaged_bytes(packed, rng))
        recording, is_refused = refuses(read_recording, path)
        if recording:
            assert replay(recording, RandomSearch, None, 3, 0) >= 0
            assert all(distance(recording, each) >= 0 for each in (recording.default, *recording.transfers.values()))
        return is_refused

    assert fuzz(150, attempt).keys() == {True, False}


def test_damaged_trees_predict_or_are_named(tmp_path):
    columns = [0, 1], [0, 1, 0, 0, 0, 0], [0.5, 2.0, 1.0, 2.0, 10.0, 20.0], [2, 4, 2, 3, 4, 5]
    data, path = Forest(["a", "b"], *map(np.array, columns)).text({}).encode(), tmp_path / "trees.json"

    def attempt(rng):
        path.write_bytes(damaged_json(data, rng))
        forest, is_refused = refuses(read_forest, path)
        if forest:
            assert (forest.child >= np.arange(len(forest.child))).all()  # else a walk might never end
            assert np.isfinite(forest([{"a": 0}, {"a": 1, "b": 3}, {}])).tolist() == [True] * 3
        return is_refused

    assert fuzz(300, attempt).keys() == {True, False}


def test_a_damaged_binary_is_never_used(empty_cache, monkeypatch):
    source = 'extern "C" __global__ void fill(float* p) { *p = 1; }'
    binary = cached_binary(source, DEFAULT_TARGET)
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda *_, **__: binary)
    (path,) = (empty_cache / "binaries").iterdir()
    data = path.read_bytes()

    def attempt(rng):
        cut = rng.choice((200, len(data)))
        path.write_bytes(damaged_bytes(data[:cut], rng) + data[cut:])
        return cached_binary(source, DEFAULT_TARGET) == binary and path.read_bytes() == data

    assert fuzz(100, attempt).keys() == {True}


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning", "ignore::UserWarning")  # NumPy's
def test_a_damaged_npy_file_is_read_or_is_named(tmp_path):
    path, known = tmp_path / "a.npy", [dtype.numpy for dtype in DTYPES.values()]
    kinds = (
        "<f4",
        ">f8",
        "<f2",
        "|b1",
        "|V2",
        "|V1",
        "|V0",
        "<c8",
        "|O",
        "<U1",
        "|S0",
        "<M8[s]",
        "<f16",
        "(2,)f4",
        "T",
    )
    shapes = ((2, 3), (), (0,), (-1,), (2**62, 4), (2**40,), (0, 2**62), (1,) * 70, (1.5,), (True,), None)

    def attempt(rng):
        header = {"descr": rng.choice([*kinds, [("a", "<f4")], []]), "shape": rng.choice([*shapes, *[(2, 3)] * 9])}
        file = io.BytesIO()
        np.lib.format.write_array_header_1_0(file, header | {"fortran_order": False, "shape": header["shape"] or ()})
        data = file.getvalue() + rng.randbytes(96)
        path.write_bytes(damaged_bytes(data, rng) if rng.random() < 0.5 else data)
        array, is_refused = refuses(lambda path: read_array(path, rng.choice((None, BF16))), path, ArgumentError)
        assert is_refused or array.dtype in known
        return is_refused

    assert fuzz(300, attempt).keys() == {True, False}
