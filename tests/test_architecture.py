"""docs/architecture.md shows what the compiler prints, and names files that exist."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nautilus.cli.main import app

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
SHOWN = dict(re.findall(r"^### [^\n]*`--as (\w+)`\)\n\n```text\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("form", ["algorithm", "cuda", "loops", "tile", "kernel"])
def test_each_form_is_shown_as_it_is_printed(form, tmp_path):
    file = tmp_path / "norms.nau"
    file.write_text(re.search(r"```nau\n(.*?)```", PAGE, re.DOTALL)[1])
    result = CliRunner().invoke(app, ["emit", str(file), "--set", "M=1000,N=128", "--target", "sm_90a", "--as", form])
    assert SHOWN[form] in re.sub(r"^// ", "", result.output, flags=re.MULTILINE)


def test_each_file_that_it_names_exists():
    files = [path.as_posix() for folder in ("nautilus", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|cuh|h))`", PAGE)
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
