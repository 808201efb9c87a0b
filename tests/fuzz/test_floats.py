"""A sum is finite and accurate wherever its formula is, at every size, however it is named and whatever is dynamic."""

import random
from contextlib import suppress

import numpy as np
import pytest
from fuzz.floats import draw_case
from fuzz.seeds import seeds
from support import scheduled

import nautilus

_TOLERANCE = {"f16": 2**-8, "bf16": 2**-5, "f32": 2e-4, "f64": 1e-11}


@pytest.mark.parametrize("seed", seeds(24))
def test_a_sum_stays_in_the_range_of_its_formula(seed, device):
    rng = random.Random(seed)
    case = draw_case(rng)
    arrays, scalars = [case.arrays[name] for name in "ABIJ"], {name: case.arrays[name] for name in "sr"}
    wanted, _ = case.expected()
    text, dynamic = case.text(rng if rng.random() < 0.5 else None), [name for name in "MNK" if rng.random() < 0.15]
    target = rng.choice(("sm_90a", "sm_120", "sm_80"))
    kernel = nautilus.parse(text, device=device, dynamic=dynamic, target=target)
    # At such small sizes completion seldom chooses tensor cores.
    asked = scheduled(text, f"Y: tensorize({'wgmma' if target == 'sm_90a' else 'mma'})", "f")
    with suppress(nautilus.ScheduleError):
        if case.dtype in ("f16", "bf16") and rng.random() < 0.7:
            candidate = nautilus.parse(asked, device=device, dynamic=dynamic, target=target)
            candidate.source(*arrays)
            kernel, text = candidate, asked
    story = f"{text}{case.dtype}, {scalars}, {[(x.shape, float(x.flat[0])) for x in arrays]}, {dynamic}, {target}"
    np.testing.assert_allclose(kernel.reference(*arrays, **scalars), wanted, rtol=1e-9, err_msg=story)
    found = kernel(*arrays, **scalars).astype(np.float64)
    np.testing.assert_allclose(found, wanted, rtol=_TOLERANCE[case.dtype], err_msg=story)
