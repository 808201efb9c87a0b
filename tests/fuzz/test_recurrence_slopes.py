"""The gradients of drawn recurrences against central differences. NAUTILUS_FUZZ=500 draws that many cases."""

import random

import numpy as np
import pytest
from fuzz.recurrences import FAMILIES, draw_recurrence
from fuzz.seeds import seeds
from support import inputs_of

import nautilus
from nautilus.api.gradient import as_tuple

_STEP = 1e-7


def _with_floats(seed):
    rng = random.Random(seed)
    while True:
        recurrence = draw_recurrence(rng, FAMILIES[seed % len(FAMILIES)])
        if recurrence.is_float and recurrence.has_order:
            return recurrence.case()


@pytest.mark.parametrize("seed", seeds(12))
def test_the_gradient_is_the_slope(seed):
    case, rng = _with_floats(seed), np.random.default_rng(seed)
    print(case)
    given = case.given | {"T": "f64"}
    kernel = nautilus.parse(case.algorithm, dynamic=case.dynamic).given(**given)
    coarse = inputs_of(case.algorithm, seed=seed, **given)  # many would lie on the kink of a `min` or an `abs`
    arrays = [x + rng.uniform(-0.1, 0.1, x.shape) if x.dtype.kind == "f" else x for x in coarse]
    weights = [rng.standard_normal(result.shape) for result in as_tuple(kernel.reference(*arrays))]
    directions = [rng.standard_normal(x.shape) if x.dtype.kind == "f" else None for x in arrays]

    def loss(by):
        moved = (x if way is None else x + by * way for x, way in zip(arrays, directions, strict=True))
        return sum((y * weight).sum() for y, weight in zip(as_tuple(kernel.reference(*moved)), weights, strict=True))

    gradients = as_tuple(kernel.gradient().reference(*arrays, *weights))
    pairs = zip(gradients, (way for way in directions if way is not None), strict=True)
    slope = (loss(_STEP) - loss(-_STEP)) / (2 * _STEP)
    assert sum((gradient * way).sum() for gradient, way in pairs) == pytest.approx(slope, rel=1e-3, abs=1e-5)
