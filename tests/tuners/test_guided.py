"""The cost models, and the tuner that follows them."""

import math
import random
import statistics
import sys

import lightgbm
import numpy as np
import pytest
from tuners.toys import BEST, ToyEvaluator, ToySpace, modelled, searched

from nautilus.tuners import Outcome
from nautilus.tuners.budget import Budget
from nautilus.tuners.conformance import check_cost_model, check_tuner
from nautilus.tuners.cost.forest import Forest, read_forest
from nautilus.tuners.cost.models import Boosted, Roofline
from nautilus.tuners.registry import installed_cost_models, load_cost_model, load_tuner
from nautilus.tuners.search.guided import Guided
from nautilus.tuners.search.loop import Search
from nautilus.tuners.search.modelled_space import ModelledSpace

SPACE = ToySpace()
FEASIBLE = [candidate for candidate in SPACE.everything() if not SPACE.violations(candidate)]


def test_stored_trees_predict_what_lightgbm_does(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 9, (200, 3)).astype(float)
    data = lightgbm.Dataset(x, x[:, 0] * (x[:, 2] > 2) + rng.normal(size=200))
    booster = lightgbm.train({"verbose": -1, "num_threads": 1, "min_data_in_leaf": 3}, data, 10)
    (tmp_path / "trees").write_text(Forest.of_lightgbm(booster.dump_model(), "abc").text({}))
    rows = [{name: value for name, value in zip("abc", row, strict=True) if value} for row in x]
    np.testing.assert_allclose(read_forest(tmp_path / "trees")(rows), booster.predict(x), atol=1e-4)


def test_the_model_learns_what_the_roofline_misses():
    space, unseen = modelled(SPACE), FEASIBLE[3::7]

    def error():
        pairs = zip(unseen, space.predict(unseen), strict=True)
        return statistics.mean(abs(math.log(time / SPACE.truth(candidate))) for candidate, time in pairs)

    before = error()
    for candidate in FEASIBLE[::21]:
        space.record_outcome(candidate, Outcome(SPACE.truth(candidate)))
    assert error() < before / 2


def test_the_time_of_wrong_code_is_unlearnt():
    space = modelled(SPACE)
    space.record_outcome(SPACE.default, Outcome(SPACE.estimate(SPACE.default)))
    space.record_outcome(BEST, Outcome(1e-9))
    assert space.predict([BEST])[0] < SPACE.estimate(BEST) / 10
    space.record_outcome(BEST, Outcome(None, "wrong"))
    assert space.predict([BEST]) == [pytest.approx(SPACE.estimate(BEST))]


def test_guided_tries_structures_first_and_stops_when_gains_end():
    search, evaluator = searched(Guided, 500, model=Boosted)
    assert search.ranking[0].candidate == BEST
    assert 48 < search.trials < 120
    assert len({(c.sketch, *c.values[:3]) for c in evaluator.submitted[:10]}) == 10
    assert [trial for trial in search.history.values() if trial.outcome.failure] == []


def test_when_the_time_is_up_a_tuner_is_stopped_in_mid_thought_and_not_blamed():
    space = ModelledSpace(SPACE, prepare=lambda candidates: False)
    search = Search(space, ToyEvaluator(SPACE), Budget(10), prune=True)
    search.begin([BEST])
    search.run("guided", Guided, 0, lambda: None)
    assert (search.trials, search.notes) == (1, [])


def test_without_lightgbm_the_search_goes_on_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    search, _ = searched(Guided, 12, model=Boosted)
    assert search.trials == 12
    assert ["stopped learning" in note and "lightgbm" in note for note in search.notes] == [True]


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ({"__init__": lambda *_: 1 / 0}, "ZeroDivisionError"),
        ({"predict": lambda self, rows: [math.nan] * len(rows)}, "a finite time"),
        ({"predict": lambda self, rows: []}, "for each candidate"),
        ({"learn": lambda *_: sys.exit(1)}, "SystemExit"),
    ],
)
def test_a_broken_cost_model_is_named_by_the_suite_and_by_a_search_that_goes_on(broken, words):
    model = type("Broken", (Roofline,), broken)
    search, _ = searched(Guided, 6, model=model)
    assert search.trials == 6
    assert ["the cost model 'toy'" in note and words in note for note in search.notes] == [True]
    with pytest.raises(AssertionError, match=words):
        check_cost_model(model)


def test_the_built_in_cost_models_conform():
    for model in installed_cost_models():
        check_cost_model(load_cost_model(model.name))


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ({"ask": lambda self, count: [self._space.default] * 9}, r"ask\(4\) returned more"),
        ({"ask": lambda self, count: ["fast"]}, "make candidates with space.candidate"),
        ({"ask": lambda self, count: [self._space.sample(random.Random())]}, "one seed differ"),
        ({"tell": lambda self, candidate, outcome: math.log(outcome.seconds)}, "every candidate fails: TypeError"),
        ({"tell": print}, "standard output"),
    ],
)
def test_the_suite_finds_what_is_wrong_with_a_tuner(broken, words):
    with pytest.raises(AssertionError, match=words):
        check_tuner(type("Broken", (load_tuner("random"),), broken))
