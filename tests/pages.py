"""Reads the code blocks of the manual's pages, and runs them."""

import re
import shlex
import shutil
from pathlib import Path

from typer.testing import CliRunner

from nautilus.cli.main import app

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def run_python(name):
    """Runs a page's Python as one program, and returns the names that it defines."""
    exec("\n".join(blocks(name, "python")), names := {})
    return names


def enter_checkout(folder, monkeypatch):
    """Moves to a folder with a copy of the examples and no tuning records."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NAUTILUS_RECORDS", str(folder / "records"))


def run_command(line):
    """Runs a line of shell that starts `nautilus`, and returns what it prints."""
    words = shlex.split(line, comments=True)
    assert words[0] == "nautilus", line
    end = words.index(">") if ">" in words else len(words)
    result = CliRunner().invoke(app, words[1:end], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    if ">" in words:
        Path(words[end + 1]).write_text(result.stdout, encoding="utf-8")
    return result.stdout


def shell_lines(name):
    return [line for block in blocks(name, "sh") for line in block.splitlines()]


def shrunk(line):
    """A search or a gradient, at sizes that are quick to schedule."""
    return re.sub(r"(?<==)(512|4096)\b", "8", line) if re.search(r"nautilus (tune|gradient) ", line) else line


def without_numbers(text):
    """Estimates change with the cost model and the GPU, and line breaks change with them."""
    return " ".join(re.sub(r"sm_\w+|\d[\d.,]*", "0", text).split())
