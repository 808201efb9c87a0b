"""Plugins, installed as pip would install them, but into a folder of the test's own."""

import importlib
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
from tuners.cards import TEXT, EmulatedCard, FaultyCudaCard, X

import nautilus
from nautilus.api import tuning
from nautilus.api.options import Options

PLUGINS = Path(__file__).parents[2] / "plugins"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """install(distribution, {tuner: "module:Class"}, {module: text})"""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def add(distribution, tuners, modules, group="nautilus.tuners"):
        info = site / f"{distribution.replace('-', '_')}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in tuners.items()))
        for name, text in modules.items():
            (site / f"{name}.py").write_text(text)
        importlib.invalidate_caches()

    yield add
    for module in site.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.fixture
def plugins(install):
    for path in PLUGINS.glob("*/pyproject.toml"):
        settings = tomllib.loads(path.read_text())
        modules = {
            name: path.with_name(f"{name}.py").read_text() for name in settings["tool"]["setuptools"]["py-modules"]
        }
        install(settings["project"]["name"], settings["project"]["entry-points"]["nautilus.tuners"], modules)


@pytest.fixture
def empty_records(tmp_path, monkeypatch):
    """No other test's tuning records, but its binaries and its emulator."""
    monkeypatch.setenv("NAUTILUS_RECORDS", str(tmp_path / "records"))
    return tmp_path / "records"


@pytest.fixture
def on_card(monkeypatch):
    """on_card(device, choices, {factor: fault}) gives a kernel whose searches measure."""
    # The emulator is built at its first use, which would outlast a candidate's time limit.
    nautilus.parse(TEXT.replace("CHOICES", "32, 64"), device="cpu")(X)

    def make(device, choices, faults):
        card = partial(EmulatedCard if device == "cpu" else FaultyCudaCard, faults)
        monkeypatch.setattr(Options, "gpu_to_tune", lambda self, place: 0)
        monkeypatch.setattr(tuning, "partial", lambda *_: card)
        return nautilus.parse(TEXT.replace("CHOICES", choices), device=device)

    return make
