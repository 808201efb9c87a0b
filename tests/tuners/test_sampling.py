"""The cost of a check is bounded, however many terms each result has."""

import signal
import time
from functools import partial

import numpy as np
import pytest
from tuners.cards import CountingCard, factor

import nautilus
from nautilus.api import tuning
from nautilus.api.arguments import Arguments
from nautilus.api.options import Options
from nautilus.tuners import driver
from nautilus.tuners.measure import emulate
from nautilus.tuners.measure.sampled_check import Oracle

SUMS = """
def sums(X: f32[N], K: const) -> Y: f32[N] { Y[i] = sum(f32((i + k) % 2) for k < 2 * K) + X[i] }
schedule sums {
  Y: split(i, ?{32, 64, 96}) -> io, ii; bind(io, to=block); bind(ii, to=thread)
  Y_sum: compute_at(Y.ii)
  as_written()
}
"""
POINTS = np.arange(128).reshape(-1, 1)


def oracle(terms, seconds):
    variants = nautilus.parse(SUMS)._variants
    algorithm = variants.static(variants.bind(Arguments({"N": 1 << 20, "K": terms})))
    return Oracle(algorithm, {"X": np.zeros(1 << 20, np.float32)}, {}, "ieee", seconds)


def test_cheap_points_are_all_compared():
    values = np.full(128, 5, np.float32)
    values[127] = 6
    found = oracle(5, 60).compare("Y", POINTS, values)
    assert (found.checked, found.wrong, found.worst) == (128, 1, (127,))


def test_dear_points_are_compared_as_far_as_there_is_time():
    points = np.arange(0, 1 << 20, 128).reshape(-1, 1)
    found = oracle(1 << 18, 2).compare("Y", points, np.full(len(points), 1 << 18, np.float32))
    assert found.ok and 8 <= found.checked < len(points)


def test_a_reference_that_would_take_hours_is_interrupted():
    slow, handler, began = oracle(1 << 29, 0.2), signal.getsignal(signal.SIGALRM), time.monotonic()
    assert slow.compare("Y", POINTS, np.zeros(128, np.float32)) is None
    assert time.monotonic() - began < 10
    assert signal.getsignal(signal.SIGALRM) == handler


def test_a_point_that_needs_a_huge_stage_is_not_begun(monkeypatch):
    variants = nautilus.parse("""def f(X: f32[N]) -> (Row: f32[N], All: f32[]) {
      Z[i, j] = exp(X[i] * X[j])
      Row[i] = sum(Z[i, j] for j)
      All[] = max(Row[i] for i) }""")._variants
    algorithm = variants.static(variants.bind(Arguments({"N": 1 << 16})))
    huge = Oracle(algorithm, {"X": np.zeros(1 << 16, np.float32)}, {}, "ieee", 60)
    assert huge.compare("Row", POINTS[:8], np.full(8, 1 << 16, np.float32)).ok
    monkeypatch.setattr(
        "nautilus.tuners.measure.sampled_check.compare", lambda *_: pytest.fail("it would allocate 32 GB")
    )
    assert huge.compare("All", np.zeros((1, 0), np.int64), np.zeros(1, np.float32)) is None


@pytest.mark.usefixtures("empty_records")
@pytest.mark.parametrize("fault", ["idle", "doubled"])
def test_a_search_starts_and_finds_wrong_code_though_the_reference_is_too_slow(monkeypatch, fault):
    faults = dict.fromkeys((32, 64), fault)
    monkeypatch.setattr(driver, "REFERENCE_SECONDS", 2)
    monkeypatch.setattr(emulate, "reduce_sizes", partial(emulate.reduce_sizes, most=1e5))  # this card is the emulator
    kernel = nautilus.parse(SUMS, device="cpu").given(N=128, K=CountingCard.K)
    kernel(np.zeros(128, np.float32), K=1)  # builds the emulator, which would outlast a candidate's time limit
    monkeypatch.setattr(Options, "gpu_to_tune", lambda self, place: 0)
    monkeypatch.setattr(tuning, "partial", lambda *_: partial(CountingCard, faults))
    result = kernel.tune(tuner="random", trials=8)
    assert any(note.endswith("with a candidate that matched it at smaller ones") for note in result.notes)
    assert factor(result.schedule) not in faults
    assert set(result.failures) - {"infeasible", "pruned"} == {"wrong"}


@pytest.mark.gpu
@pytest.mark.usefixtures("empty_records")
def test_a_loss_over_all_rows_is_tuned_on_the_card():
    loss = nautilus.parse("""def loss(X: bf16[M, D], W: bf16[V, D]) -> L: f32[] {
      Z[i, v] = sum(X[i, d] * W[v, d] for d) / 32
      Top[i] = max(Z[i, v] for v)
      L[] = mean(Top[i] for i) }""")
    result = loss.given(M=16384, V=65536, D=1024).tune(trials=8, seconds=40)
    assert result.trials >= 4 and "wrong" not in result.failures
    assert any("matched it at smaller ones" in note for note in result.notes)
