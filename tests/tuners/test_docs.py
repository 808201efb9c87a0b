"""The examples of the pages on tuning and plugins work, and the manual names every feature."""

import json
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

import pages
import pytest
from tuners.toys import BEST, searched

from nautilus.tuners.conformance import _real_space


def test_the_plugins_of_the_guide_conform_and_search():
    names = pages.run_python("plugins.md")
    names["test_conformance"]()
    search, _ = searched(names["Mine"], 60, model=names["Scaled"])
    assert (search.notes, search.ranking[0].candidate) == ([], BEST)
    for group, plugins in tomllib.loads(*pages.blocks("plugins.md", "toml"))["project"]["entry-points"].items():
        assert entry_points(group=group)
        assert {name.partition(":")[2] for name in plugins.values()} <= names.keys()


@pytest.mark.usefixtures("quick")
def test_each_search_of_the_manual_leaves_a_record(tmp_path, monkeypatch):
    pages.enter_checkout(tmp_path, monkeypatch)
    pages.run_python("tuning.md")
    for line in pages.shell_lines("tuning.md"):
        pages.run_command(pages.shrunk(line))
    assert len(json.loads(Path("tuned.json").read_text(encoding="utf-8"))["records"]) == 2
    assert len(list(Path("records").rglob("*.json"))) == 4


def test_every_feature_is_documented():
    space, page = _real_space(), pages.page("tuning.md")
    own = [name for name in space.features(space.default) if not name.startswith(("hole:", "seconds_", "share_"))]
    assert len(own) > 60
    assert [name for name in own if f"`{name}`" not in page] == []
