"""The fuzzer of recurrences. NAUTILUS_FUZZ=500 draws that many cases, in place of the usual few."""

import random

import pytest
from fuzz.memoised import evaluate
from fuzz.recurrences import FAMILIES, draw_recurrence
from fuzz.seeds import seeds
from support import assert_close, inputs_of

import nautilus
from nautilus.errors import ProgramError


def _drawn(seed):
    """A case, its arrays and the results that Python gives. None, once the error is checked, if it has no order."""
    rng = random.Random(seed)
    recurrence = draw_recurrence(rng, FAMILIES[seed % len(FAMILIES)])
    case = recurrence.case()
    print(case)
    try:
        arrays = inputs_of(case.algorithm, seed=seed, **case.given)
    except ProgramError as error:
        assert error.span is not None and not recurrence.has_order, error
        return None
    inputs = dict(zip(recurrence.inputs, arrays, strict=True))
    dtype = inputs[next(name for name in inputs if name != "Shift")].dtype
    return case, arrays, evaluate(recurrence.statements, inputs, recurrence.sizes, recurrence.outputs, dtype)


@pytest.mark.parametrize("seed", seeds(70))
def test_the_reference_gives_what_python_does(seed):
    if drawn := _drawn(seed):
        case, arrays, expected = drawn
        found = nautilus.parse(case.algorithm).reference(*arrays)
        found = found if isinstance(found, tuple) else (found,)
        assert_close(
            tuple(
                x.astype(arrays[0].dtype) if x.dtype.kind == "f" and arrays[0].dtype.kind != "i" else x for x in found
            ),
            expected,
        )
