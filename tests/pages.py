"""Reads the code blocks of the manual's pages, and runs them."""

import re
import shlex
import shutil
from pathlib import Path

from typer.testing import CliRunner

from nautilus.cli.main import app

ROOT = Path(__file__).parents[1]
_TINY_SEARCH = ["--trials", "1", "--device", "cpu", "--target", "sm_90a"]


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
    """Runs a line of shell that starts `nautilus`, and returns what it prints. A search gets one estimated trial."""
    words = shlex.split(line, comments=True)
    start, end = words.index("nautilus"), words.index(">") if ">" in words else len(words)
    variables = dict(word.split("=") for word in words[:start])
    arguments = words[start + 1 : end]
    if arguments[0] == "tune":
        arguments += _TINY_SEARCH
    result = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    if ">" in words:
        Path(words[end + 1]).write_text(result.stdout, encoding="utf-8")
    return result.stdout


def shell_lines(name):
    return [line for block in blocks(name, "sh") for line in block.splitlines()]


def shrunk(line):
    """A search at sizes that are quick to schedule and to emulate."""
    return re.sub(r"(?<==)(512|4096)\b", "8", line) if re.search(r"nautilus (tune|gradient) ", line) else line


def without_numbers(text):
    """Estimates change with the cost model, and their line breaks with them."""
    return " ".join(re.sub(r"\d[\d.,]*", "0", text).split())
