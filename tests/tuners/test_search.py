"""The search loop keeps its budget, spends it on what is promising, and outlives its tuner."""

import random
from collections import Counter

import pytest
from tuners.toys import BEST, ToyEvaluator, ToySpace, searched

from nautilus.errors import CompilerBug
from nautilus.tuners import Candidate, Outcome
from nautilus.tuners.budget import Budget
from nautilus.tuners.search.loop import Evaluation, Search


class Blind:
    """Proposes anything, infeasible or not, and repeats itself."""

    def __init__(self, space, seed):
        self.all, self.rng = space.everything(), random.Random(seed)
        self.asked, self.told = [], []
        Blind.latest = self

    def ask(self, count):
        batch = [self.rng.choice(self.all + self.asked * 20) for _ in range(count)]
        self.asked += batch
        return batch

    def tell(self, candidate, outcome):
        self.told.append((candidate, outcome))


@pytest.mark.parametrize("trials", [1, 2, 7, 40])
def test_exactly_the_trials_are_spent_and_none_twice(trials):
    search, evaluator = searched(Blind, trials)
    assert search.trials == len(evaluator.submitted) == len(set(evaluator.submitted)) == trials
    assert evaluator.submitted[0] == ToySpace().default


def test_the_tuner_is_told_once_of_each_thing_that_it_asked_for():
    search, evaluator = searched(Blind, 40)
    assert Counter(candidate for candidate, _ in Blind.latest.told) == Counter(Blind.latest.asked)
    assert {outcome.failure for _, outcome in Blind.latest.told} == {None, "infeasible", "pruned"}
    for candidate, outcome in Blind.latest.told:
        assert (candidate in evaluator.submitted) == (outcome.seconds is not None)
        assert outcome == search.outcome(candidate)


def test_each_sketch_opens_with_its_best_estimates():
    _, evaluator = searched(Blind, 40)
    space, opening = ToySpace(), evaluator.submitted[1:7]
    assert [candidate.sketch for candidate in opening] == ["fast", "slow"] * 3
    assert {space.estimate(candidate) for candidate in opening} == {space.estimate(BEST)}


def test_a_sketch_that_runs_slower_than_it_promises_loses_its_share():
    shares = [
        Counter(candidate.sketch for candidate in searched(Blind, 120, prune=prune)[1].submitted)["slow"]
        for prune in (True, False)
    ]
    assert shares[0] < shares[1] / 2


def test_a_tuner_that_only_repeats_itself_does_not_hold_up_the_end():
    class Stuck(Blind):
        def ask(self, count):
            return self.all[:1]

    search, _ = searched(Stuck, 10_000)
    assert search.trials < 100
    assert search.ranking[0].candidate == BEST  # by polishing alone


@pytest.mark.parametrize("method", ["__init__", "ask", "tell", "observe"])
def test_a_tuner_that_raises_is_named_and_the_search_goes_on(method):
    def broken(*args):
        raise KeyError("lost")

    search, _ = searched(type("Broken", (Blind,), {method: broken}), 60)
    assert search.notes == ["the tuner 'toy' was dropped: it raised KeyError: 'lost'"]
    assert search.ranking[0].candidate == BEST


@pytest.mark.parametrize("answer", [None, ["fast"], [Candidate("other", ())], [Candidate("fast", (("rows", 17),))]])
def test_what_is_not_a_candidate_never_reaches_the_compiler(answer):
    search, evaluator = searched(type("Odd", (Blind,), {"ask": lambda self, count: answer}), 20)
    assert "was dropped: it raised TypeError" in search.notes[0]
    assert set(evaluator.submitted) <= set(ToySpace().everything())


def test_a_compiler_bug_is_not_blamed_on_the_tuner():
    def ask(self, count):
        raise CompilerBug("a verifier failed")

    with pytest.raises(CompilerBug, match="a verifier failed"):
        searched(type("Innocent", (Blind,), {"ask": ask}), 20)


def test_when_the_time_is_gone_nothing_more_is_tried():
    space = ToySpace()
    evaluator = ToyEvaluator(space)
    search = Search(space, evaluator, Budget(seconds=1, start=Budget().start - 2), prune=True)
    search.run("toy", Blind, 0, lambda: None)
    assert evaluator.submitted == []


def test_a_later_report_overrules_a_time():
    search, _ = searched(Blind, 10)
    fastest, second = search.ranking[:2]
    search.settle(Evaluation(fastest.candidate, Outcome(None, "wrong", "C[0] is 1, not 2")))
    assert (search.ranking[0], search.trials) == (second, 10)
