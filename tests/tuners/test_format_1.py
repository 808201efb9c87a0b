"""Records, bundles and journals that an earlier Nautilus stored still open whole, and are still used.

The files in format_1/ were written by commit db2e9bc, with made-up times. They are never to be written again.
"""

import json
import shutil
from pathlib import Path

import pytest
from tuners.cards import TEXT, X, factor

import nautilus
from nautilus.targets import DEFAULT_TARGET
from nautilus.tuners.records.bundles import bundle_text, merge_into, read_records

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STORED = Path(__file__).with_name("format_1")
SHARES = """def shares(X: f32[M, N]) -> Y: f32[M, N] {
  Total[i] = sum(exp(X[i, j]) for j)
  Y[i, j] = exp(X[i, j]) / Total[i]
}"""


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Records and journals are looked for in a copy of the files. Binaries and the emulator stay where they are."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.setattr("nautilus.tuners.records.format.cache_dir", lambda: folder)
    monkeypatch.setenv("NAUTILUS_RECORDS", str(folder / "records"))
    monkeypatch.setattr("nautilus.runtime.gpu.target_at_hand", lambda device: DEFAULT_TARGET)
    return folder


def chosen(text, **sizes):
    return nautilus.parse(text, device="cpu").given(**sizes)._scheduled(out=None)[1].choice


@pytest.mark.parametrize(("size", "origin"), [(4096, "tuned"), (5000, "nearest")])
def test_a_record_serves_its_own_size_and_others(size, origin):
    choice = chosen(TEXT.replace("CHOICES", "32, 64, 96"), N=size)
    assert (choice.origin, factor(choice.text)) == (origin, 96)


def test_a_bundle_opens_whole_and_its_records_serve(stored):
    found = read_records(stored / "bundle.json")
    assert not found.faults
    assert json.loads(bundle_text(found.records)) == json.loads((STORED / "bundle.json").read_text())
    assert merge_into(stored / "records", found.records).added == 2
    for record in found.records:
        choice = chosen(SHARES, **record.key.sizes)
        assert (choice.origin, choice.text) == ("tuned", record.schedule)


def test_a_search_resumes_from_a_journal(on_card):
    result = on_card("cpu", "32, 64, 96", {64: "hang"}).tune(X, trials=8)
    assert "resumed an interrupted search, with its 3 measurements" in result.notes
    assert (factor(result.schedule), result.failures) == (32, {})
