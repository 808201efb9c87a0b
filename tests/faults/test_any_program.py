"""Any bytes in a .nau file give the reference's result, or an error that says where."""

import math
import re
from functools import partial

from faults.damage import damaged_bytes, damaged_program, fuzz
from lang.programs import EXAMPLES

import nautilus
from nautilus.api.arguments import Arguments
from nautilus.errors import ArgumentError, ProgramError, ScheduleError
from nautilus.lang.compare import compare
from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax.parser import parse, parse_file
from nautilus.tuners.measure.inputs import random_inputs, shape_of
from nautilus.tuners.measure.reduced_problem import work


def _kernels():
    """Each def of the examples, with its schedules and all that it calls."""
    for path in sorted(EXAMPLES.glob("*.nau")):
        text = re.sub(r"#.*", "", path.read_text(encoding="utf-8"))
        items = [(item, re.match(r"\w+ (\w+)", item)[1]) for item in re.split(r"(?m)^(?=def |schedule )", text)[1:]]
        for definition in parse(text).definitions:
            names = {definition.name}
            for item, name in reversed(items):
                names |= {*re.findall(r"(\w+)\(", item)} if name in names else set()
            yield definition.name, "".join(item for item, name in items if name in names)


KERNELS = list(_kernels())
WHOLE_FILE = ("defines no kernel", "has no kernel", "kernels: name one")


def ending_of(action, text):
    """An error in a text has a place in it. One in the arguments has none."""
    try:
        action()
    except ArgumentError:
        return "arguments"
    except (ProgramError, ScheduleError) as error:
        span = error.span
        assert span or any(words in error.message for words in WHOLE_FILE), f"{error} has no place in {text!r}"
        assert not span or 1 <= span.column <= len(span.line_text) + 1, f"{error} is beside its line in {text!r}"
        assert error.message in str(error)
        return "located"
    except Exception as error:
        error.add_note(repr(text))
        raise
    return "result"


def through(finish, rng, device="cpu"):
    name, text = rng.choice(KERNELS)
    text = damaged_program(text, rng)

    def action():
        definition = parse(text).definition(name)
        dynamic = [size for size in definition.sizes if rng.random() < 0.15]
        sizes = (0, 1, 5, 32, 32, 64, 64, 64) if len(definition.sizes) < 4 else (1, 2, 3, 3, 5, 8, 16)
        given = {size: rng.choice(sizes) for size in definition.sizes}
        given |= {each: rng.choice(("f32", "f32", "bf16", "i32")) for each in definition.type_variables}
        given |= {const.name.text: rng.choice((1, 2, 4)) for const in definition.consts if const.default is None}
        try:
            finish(nautilus.parse(text, name, device=device, dynamic=dynamic).given(**given))
        except Exception as error:
            error.add_note(f"with {given}, and dynamic {dynamic}")
            raise

    return ending_of(action, text)


def run_if_small(kernel):
    assert (
        "__global__" in kernel.source() or not kernel._variants.variant(kernel._bound(out=None).alone).module.launches
    )
    variants, arguments = kernel._variants, Arguments(kernel._given)
    bindings = variants.bind(arguments)
    algorithm, scalars = variants.static(bindings), variants.scalars(arguments, bindings)
    if work(algorithm) + sum(math.prod(shape_of(tensor)) for tensor in algorithm.inputs) < 3e6:
        inputs = random_inputs(algorithm, 0)
        results = kernel(*(array.copy() for array in inputs.values()))  # it may update them
        names = [tensor.name for tensor in algorithm.outputs]
        outputs = dict(zip(names, results if isinstance(results, tuple) else [results], strict=True))
        assert [str(each) for each in compare(algorithm, inputs, outputs, scalars, "ieee", None) if not each.ok] == []


def test_damaged_bytes_parse_or_are_located(tmp_path):
    def attempt(rng):
        data = rng.choice(KERNELS)[1].encode(rng.choice(("utf-8", "utf-8", "utf-16", "utf-32")))
        data = damaged_bytes(data, rng) if rng.random() < 0.9 else rng.randbytes(rng.randrange(9))
        (tmp_path / "a.nau").write_bytes(data)
        return ending_of(lambda: check(parse_file(tmp_path / "a.nau")), data)

    assert {"result", "located"} <= fuzz(150, attempt).keys()


def test_damaged_programs_elaborate_or_are_located():
    assert {"result", "located"} <= fuzz(150, partial(through, lambda kernel: kernel.emit("algorithm"))).keys()


def test_damaged_programs_give_the_references_result_or_are_located(device):
    assert {"result", "located"} <= fuzz(20, partial(through, run_if_small, device=device)).keys()
