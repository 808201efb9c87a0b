"""A package imports only those above it, and the heavy dependencies load only when they are needed."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    *("errors", "forks", "lang", "instructions", "targets", "schedule", "codegen", "runtime", "tuners"),
    *("api", "frontends", "__init__", "lsp", "cli", "__main__"),
]


def imported(path: Path) -> list[tuple[int, str]]:
    """The full name of everything that the file imports, at any depth of its code."""
    found = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found += [(node.lineno, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            found += [(node.lineno, ".".join(filter(None, [*base, node.module, alias.name]))) for alias in node.names]
    return found


def package_of(name: str) -> str:
    part = [*name.split("."), ""][1]
    return part if part in ORDER else "__init__"


def test_a_package_imports_only_those_above_it():
    wrong = []
    for path in sorted((ROOT / "nautilus").rglob("*.py")):
        own = path.relative_to(ROOT / "nautilus").parts[0].removesuffix(".py")
        assert own in ORDER, f"give {own} a place in ORDER"
        wrong += [
            f"{path.relative_to(ROOT)}:{line} imports {name}"
            for line, name in imported(path)
            if name.split(".")[0] == "nautilus" and ORDER.index(package_of(name)) > ORDER.index(own)
        ]
    assert wrong == []


def test_lowering_refuses_a_schedule_in_one_file_only():
    files = (ROOT / "nautilus" / "codegen").rglob("*.py")
    refusing = [path.name for path in files if re.search(r"raise (Schedule|Limit)Error", path.read_text("utf-8"))]
    assert refusing == ["feasibility.py"]


def test_plugins_use_only_the_public_protocol():
    import nautilus.tuners

    public = {f"nautilus.tuners.{name}" for name in nautilus.tuners.__all__}
    sources = (ROOT / "plugins").glob("*/*.py")
    used = {name for path in sources for _, name in imported(path) if name.split(".")[0] == "nautilus"}
    assert used
    assert used <= public


def test_a_call_does_not_pay_for_what_only_tuning_needs():
    code = "import sys, nautilus, nautilus.tuners, nautilus.tuners.records.lookup; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert {"optuna", "cmaes", "torch", "typer"}.isdisjoint(loaded.stdout.split())
