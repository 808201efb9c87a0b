"""The harness runs a candidate in place, from the same old values each time, and sees what it gets wrong."""

import numpy as np
import pytest
from support import problem_of
from tuners.cards import EmulatedCard

from nautilus.codegen.lower import lower
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Chooser
from nautilus.tuners.measure.harness import Harness, Setup
from nautilus.tuners.measure.inputs import random_inputs

TEXT = """def f(X: f32[50000, 4], New: f32[6, 4], At: i64[6], Count: i32[9]) -> (X', Count') {
  X'[At[n], d] = New[n, d]
  Count'[i] = Count[i] + 1
}"""


def faults(*texts):
    """Runs the code of each text in turn, as candidates for TEXT."""
    problem, _ = problem_of(TEXT)
    setup = Setup(problem, problem.algorithm, {}, {}, {"At": np.array([7, 40000, 7, -1, 7, 3])}, 0)
    harness, found = Harness(setup, lambda: EmulatedCard({})), []
    for text in texts:
        its, partial = problem_of(text)
        harness.load(text, lower(its, complete(its, partial, "plain", Chooser())[0]), None)
        harness.run(text)
        found.append(harness.check().fault)
    return found


def test_right_candidates_pass_whichever_value_wins():
    backwards = TEXT.replace("X'[At[n], d] = New[n, d]", "X'[At[5 - n], d] = New[5 - n, d] + 0 * At[n]")
    assert faults(TEXT, TEXT, backwards) == [None] * 3


@pytest.mark.parametrize("wrong", ["X'[At[n] + 1, d] = New[n, d]", "X'[At[n], d] = -New[n, d]"])
def test_a_wrong_patch_is_seen_in_a_large_array(wrong):
    text = TEXT.replace("X'[At[n], d] = New[n, d]", wrong)
    first, right, later = faults(text, TEXT, text)
    assert right is None and "X' differs from the reference" in first and "X' differs from the reference" in later


def test_random_subscripts_spread_over_the_array():
    at = random_inputs(problem_of(TEXT)[0].algorithm)["At"]
    assert at.min() >= 0 and 1000 < at.max() < 50000
