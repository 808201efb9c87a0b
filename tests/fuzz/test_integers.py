"""Integer programs at extreme values give what Python's integers do, however they are named and whatever is dynamic."""

import random

import numpy as np
import pytest
from fuzz.integers import TENSORS, Drawer, draw_values, program
from fuzz.seeds import seeds
from support import problem_of, scheduled

import nautilus


def can_be_dynamic(text):
    """Not if a loop's extent takes bits of N, or overflows."""
    try:
        problem_of(text, dynamic=["N"], N=1)
    except nautilus.ArgumentError as error:
        assert "N cannot be dynamic" in error.message
        return False
    return True


@pytest.mark.parametrize("seed", seeds(24))
def test_integers_wrap_as_written(seed, device):
    rng = random.Random(seed)
    terms = [Drawer(rng, tensors=rng.random() < 0.7).result() for _ in range(3)]
    length = rng.choice((1, 5, 32, 33, 70, 130))
    for text, placements in (program(terms), program(terms, rng)):
        dynamic = ["N"] * (rng.random() < 0.5 and can_be_dynamic(text))
        needed = [stage.name for stage in problem_of(text, dynamic=dynamic, N=length)[0].algorithm.stages]
        text = scheduled(text, "\n".join(f"{x}: {how}" for x, how in placements.items() if x in needed), "f")
        kernel = nautilus.parse(text, device=device, dynamic=dynamic)
        for _ in range(2):
            values = draw_values(rng, length)
            arrays, scalars = [values[name] for name in TENSORS], {name: values[name] for name in "swt"}
            wanted = [[int(term.value({**values, "i": i})) for i in range(length)] for term in terms]
            story = f"{text}{scalars}, N = {length}, dynamic {dynamic}"
            np.testing.assert_array_equal(kernel.reference(*arrays, **scalars), wanted, f"the reference of\n{story}")
            np.testing.assert_array_equal(kernel(*arrays, **scalars), wanted, story)
