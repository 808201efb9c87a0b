"""What docs/language.md shows is true."""

import re

from lang.programs import EXAMPLES, i32, refusal, run

from nautilus.lang.sema.bind import bind
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse

PAGE = (EXAMPLES.parent / "docs" / "language.md").read_text(encoding="utf-8")


def test_its_kernels_specialize():
    program = parse("\n".join(re.findall(r"```nau\n(.*?)```", PAGE, re.DOTALL)))
    assert len(program.definitions) == 18
    for kernel in program.definitions:
        given = dict.fromkeys([*kernel.sizes, *(const.name.text for const in kernel.consts)], 4)
        given |= dict.fromkeys(kernel.type_variables, "f32")
        assert specialize(program, kernel, bind(program, kernel, {}, given)).stages


def test_its_errors_are_the_real_ones():
    errors = re.findall(r"```text\n(.*?)\n```", PAGE, re.DOTALL)
    assert len(errors) == 2
    for shown in errors:
        program = parse(shown.splitlines()[1].strip(), shown.partition(":")[0])
        assert str(refusal(specialize, program, program.definition(), {"N": 10})) == shown


def test_its_edit_distance_counts_edits():
    text = next(block for block in re.findall(r"```nau\n(.*?)```", PAGE, re.DOTALL) if "edit_distance" in block)
    assert run(text, i32(*b"kitten"), i32(*b"sitting"), kernel="edit_distance") == 3
