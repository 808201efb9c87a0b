"""The emulator and the card both give what NumPy does, and the emulator gives what a card was recorded to give."""

from pathlib import Path

import numpy as np
import pytest
from runtime.emulator.record import CASES, digest, on_device


@pytest.mark.parametrize("name", CASES)
def test_emulator_agrees_with_numpy(name):
    case = CASES[name]()
    for seed in range(3):
        case.check(case.emulated(seed))


@pytest.mark.parametrize("name", CASES)
def test_emulator_agrees_with_the_recorded_card(name):
    case = CASES[name]()
    arrays = case.emulated()
    with np.load(Path(__file__).parent / "card.npz") as card:
        assert digest(case, arrays) == card[name].item(), "if the case has changed, run record.py on a Hopper GPU"
        if case.tolerance:
            case.check(arrays, {output: card[f"{name}.{output}"] for output in case.tolerance})


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_card_agrees_with_numpy(name):
    case = CASES[name]()
    case.check(on_device(case, "gpu"))
