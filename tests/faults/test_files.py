"""Files as people save them give a clean one's numbers, and any name or path stays text."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from lang.test_parser import CLEAN, SAVED
from typer.testing import CliRunner

import nautilus
from nautilus.cli.main import app
from nautilus.cli.npy import read_array
from nautilus.codegen.cuda.emit import comment
from nautilus.codegen.cuda.export.header import header
from nautilus.codegen.cuda.export.interface import Interface
from nautilus.lang.ir.dtypes import F32

AWKWARD = ("a */ b", 'a" b', "a\\", "a??/", "a\n#error b", "a\r#error b", "a\0b", "a\u2028b", "a\u202eb", "\udcff")


def test_each_way_to_save_a_program_gives_the_same_numbers(tmp_path, device):
    for how, data in SAVED.items():
        (tmp_path / f"{how}.nau").write_bytes(data)
        assert nautilus.load(tmp_path / f"{how}.nau", device=device)(np.float32([1, 2])).tolist() == [2, 4], how


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_each_form_of_npy_gives_the_same_array(tmp_path, version):
    for kind in ("f2", "f4", "f8", "i2", "i4", "i8", "u1", "?"):
        for values in (np.arange(24).reshape(2, 3, 4), np.array(1), np.zeros((0, 3))):
            for order, end in ("C<", "C>", "F<", "F>"):
                with (tmp_path / "a.npy").open("wb") as file:
                    np.lib.format.write_array(file, values.astype(end + kind, order), version)
                np.testing.assert_array_equal(read_array(tmp_path / "a.npy", None), values.astype(kind), strict=True)


def test_a_path_changes_nothing_in_the_exported_code(tmp_path):
    def exported(name):
        path = tmp_path / f"{name}.nau"
        path.parent.mkdir(exist_ok=True)
        path.write_text(CLEAN.replace("double", "twice"), encoding="utf-8")
        line = ["export", str(path), "--set", "N=4", "--output", str(tmp_path / "out")]
        assert CliRunner().invoke(app, line, catch_exceptions=False).exit_code == 0
        return {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}

    assert exported('*/ "x"\n#error <权重>\\') == exported("clean")


def test_any_text_stays_in_its_comment_or_string_of_a_header(tmp_path):
    """A model's names reach the header. A comment that swallowed a line would take a declaration with it."""
    problem, choice = nautilus.parse(CLEAN).given(N=4)._scheduled(out=None)
    algorithm, names = problem.problem.algorithm, [f"{n}{text}" for n, text in enumerate(AWKWARD)]
    interface = Interface("f", " ".join(AWKWARD), algorithm.inputs, algorithm.outputs, (), dict.fromkeys(names, F32))
    constants = {f"TEXT{n}": text for n, text in enumerate(AWKWARD)}
    interface = replace(interface, notes=dict(zip(names, AWKWARD, strict=True)), constants=constants)
    lines = [header(interface, choice.module)]
    for n, text in enumerate(AWKWARD):
        size = len(text.encode(errors="replace")) + 1
        lines += [comment(text), f"typedef char t{n}[sizeof f_TEXT{n} == {size} ? 1 : -1];", f"t{n} used{n};"]
    (tmp_path / "main.c").write_text("\n".join([*lines, ""]), encoding="utf-8")
    flags = "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only"
    done = subprocess.run(["gcc", *flags, tmp_path / "main.c"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
