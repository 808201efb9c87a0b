"""The manuals' examples run, and their tables leave nothing out."""

import re
from dataclasses import fields
from pathlib import Path

from typer.main import get_command

import nautilus
from nautilus.cli.main import app
from nautilus.tuners.explain.reports import KernelReport

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_python_examples_run(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page("python.md"), re.DOTALL)), {})
    assert "schedule matmul on" in capsys.readouterr().out


def test_every_command_option_and_field_is_documented():
    commands = get_command(app).commands
    names = [f"`nautilus {name}" for name in commands]
    options = (param for command in commands.values() for param in command.params if param.opts[0].startswith("--"))
    names += [f"`{(option.secondary_opts or option.opts)[0]}" for option in options]
    names += [f"`{field.name}`" for kind in (nautilus.Explanation, KernelReport) for field in fields(kind)]
    assert [name for name in names if name not in page("cli.md")] == []
