"""Each tuner, loaded by its entry point, keeps the protocol; those that learn beat chance."""

import statistics

import pytest
from tuners.toys import BEST, HOLES, ToySpace, alone, searched

from nautilus.tuners import Hole, Sketch
from nautilus.tuners.conformance import check_tuner
from nautilus.tuners.cost.models import Boosted
from nautilus.tuners.registry import load_tuner

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["tpe", "cmaes", "random", "guided", "climb", "evolve", "reinforce"])
def tuner(request, plugins):
    return load_tuner(request.param)


def test_each_conforms(tuner):
    check_tuner(tuner)


def test_a_seed_fixes_the_candidates_and_none_comes_twice(tuner, capfd):
    first, again, other = (alone(tuner, ToySpace(), 20, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == len(first)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "holes", [(), (Hole("via", ("tma",)),), HOLES[2:3], HOLES[2:]], ids=["none", "fixed", "one", "two"]
)
def test_a_small_space_is_exhausted_and_then_the_search_ends(tuner, holes):
    space = ToySpace((Sketch("fast", holes),))
    assert sorted(alone(tuner, space, 1000), key=str) == sorted(space.everything(), key=str)


def test_with_the_driver_each_finds_the_optimum(tuner):
    search, _ = searched(tuner, 60, model=Boosted)
    assert search.notes == []
    assert search.ranking[0].candidate == BEST


@pytest.mark.parametrize("name", ["tpe", "cmaes", "climb"])
def test_later_candidates_are_faster_than_random_ones(name, plugins):
    space = ToySpace()

    def late(name):
        runs = [[c for c in alone(load_tuner(name), space, 70, seed) if not space.violations(c)] for seed in (0, 1)]
        return statistics.median(space.truth(candidate) for run in runs for candidate in run[-25:])

    assert late(name) < 0.6 * late("random")


@pytest.mark.parametrize("name", ["evolve", "reinforce"])
def test_the_plugins_learn_from_outcomes_what_no_estimate_shows(name, plugins):
    space = ToySpace()
    late = [candidate for seed in range(4) for candidate in alone(load_tuner(name), space, 40, seed)[20:]]
    assert statistics.mean(candidate.sketch == "fast" for candidate in late) > 0.75


def test_tpe_learns_to_avoid_what_is_infeasible():
    space = ToySpace((Sketch("fast", (*HOLES[:2], Hole("depth", tuple(range(3, 40))))),))
    feasible = statistics.mean(not space.violations(c) for c in space.everything())
    asked = alone(load_tuner("tpe"), space, 30)
    assert feasible < 0.15
    assert 30 / len(asked) > 2 * feasible
