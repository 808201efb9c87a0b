"""What docs/language.md shows is true."""

import re

from lang.programs import EXAMPLES, refusal

from nautilus.lang.sema.bind import bind
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse

PAGE = (EXAMPLES.parent / "docs" / "language.md").read_text(encoding="utf-8")


def test_its_kernels_specialize():
    program = parse("\n".join(re.findall(r"```nau\n(.*?)```", PAGE, re.DOTALL)))
    assert len(program.definitions) == 13
    for kernel in program.definitions:
        given = dict.fromkeys([*kernel.sizes, *(const.name.text for const in kernel.consts)], 4)
        given |= dict.fromkeys(kernel.type_variables, "f32")
        assert specialize(program, kernel, bind(program, kernel, {}, given)).stages


def test_its_error_is_the_real_one():
    (shown,) = re.findall(r"```text\n(.*?)\n```", PAGE, re.DOTALL)
    program = parse(shown.splitlines()[1].strip(), "difference.nau")
    assert str(refusal(specialize, program, program.definition(), {"N": 10})) == shown
