"""The manual's examples run, and its tables leave nothing out."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

pytest.importorskip("torch")

from nautilus.frontends.compile.summary import KernelSummary
from nautilus.frontends.pytorch.report import Fallback, GraphReport
from nautilus.frontends.pytorch.settings import Settings

PAGE = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text(encoding="utf-8")


def test_the_examples_run_and_print_the_def_that_is_shown(capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names := {})
    assert "in 1 call of 1 kernel, and 0 in PyTorch" in capsys.readouterr().out
    shown, found = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1], names["reports"][0].source
    assert shown.splitlines()[1:] == found.replace("X[", "Args[").splitlines()[1:]


def test_every_option_and_field_is_documented():
    names = [field.name for kind in (Settings, GraphReport, Fallback, KernelSummary) for field in fields(kind)]
    assert [name for name in names if f"`{name}`" not in PAGE] == []
