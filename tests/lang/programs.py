"""Short ways from text to an Algorithm, to its values, and to its error."""

from pathlib import Path

import numpy as np
import pytest

from nautilus.errors import NautilusError
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.reference import reference
from nautilus.lang.sema.bind import bind, scalar_values
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse

EXAMPLES = Path(__file__).parents[2] / "examples"
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


def example(name):
    return (EXAMPLES / f"{name}.nau").read_text(encoding="utf-8")


def build(text, kernel=None, dynamic=(), **given):
    program = parse(text)
    definition = program.definition(kernel)
    return specialize(program, definition, bind(program, definition, {}, given, dynamic), dynamic)


def prepare(text, *arrays, kernel=None, dynamic=(), **given):
    """The Algorithm for these arrays, the arrays by name, and the scalars."""
    program = parse(text)
    definition = program.definition(kernel)
    inputs = {param.name.text: np.asarray(a) for param, a in zip(definition.inputs, arrays, strict=True)}
    bindings = bind(program, definition, {name: (a.shape, _BY_NUMPY[a.dtype]) for name, a in inputs.items()}, given)
    scalars = scalar_values(program, definition, bindings, given) | {name: bindings[name] for name in dynamic}
    return specialize(program, definition, bindings, dynamic), inputs, scalars


def run(text, *arrays, **options):
    outputs = list(reference(*prepare(text, *arrays, **options)).values())
    return outputs[0] if len(outputs) == 1 else outputs


def refusal(action, *args, **options):
    with pytest.raises(NautilusError) as caught:
        action(*args, **options)
    return caught.value


def marked(error):
    """The text under the carets."""
    span = error.span
    return span.line_text[span.column - 1 : span.column - 1 + span.length]


def stage(algorithm, name):
    return next(stage for stage in algorithm.stages if stage.name == name)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)
