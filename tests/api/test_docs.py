"""The examples of the pages on Python and the command line run, and their tables leave nothing out."""

from dataclasses import fields
from pathlib import Path

import pages
import pytest
from typer.main import get_command

import nautilus
from nautilus.cli.main import app
from nautilus.tuners.explain.reports import KernelReport


def test_the_python_examples_run(capsys):
    pages.run_python("python.md")
    printed = capsys.readouterr().out
    assert "schedule matmul on" in printed
    assert f"print(error.message)  # {printed.splitlines()[-1]}\n" in pages.page("python.md")


@pytest.mark.usefixtures("quick")
def test_the_commands_run_and_print_what_is_shown(tmp_path, monkeypatch):
    pages.enter_checkout(tmp_path, monkeypatch)
    summary, advice, winner = pages.blocks("cli.md", "text")
    assert advice in "".join(pages.run_command(pages.shrunk(line)) for line in pages.shell_lines("cli.md"))

    written = pages.without_numbers(Path("examples/matmul.nau").read_text(encoding="utf-8"))
    assert [part for part in winner.split("...") if pages.without_numbers(part) not in written] == []

    Path("normalize.nau").write_text(*pages.blocks("cli.md", "nau"), encoding="utf-8")
    report = pages.run_command("nautilus explain normalize.nau --set M=8192,N=8192 --target sm_90a")
    assert pages.without_numbers(summary) in pages.without_numbers(report)


def test_every_command_option_and_field_is_documented():
    commands = get_command(app).commands
    names = [f"`nautilus {name}" for name in commands]
    options = (param for command in commands.values() for param in command.params if param.opts[0].startswith("--"))
    names += [f"`{(option.secondary_opts or option.opts)[0]}" for option in options]
    names += [f"`{field.name}`" for kind in (nautilus.Explanation, KernelReport) for field in fields(kind)]
    assert [name for name in names if name not in pages.page("cli.md")] == []
