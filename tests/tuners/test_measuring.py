"""The order in which built candidates reach the card."""

from concurrent.futures import Future
from contextlib import closing
from functools import partial
from types import SimpleNamespace

from tuners.hosts import NumberBench

from nautilus.tuners import Candidate
from nautilus.tuners.measure.compile_pool import Build
from nautilus.tuners.measure.on_gpu import Measurer


def outcomes(entries, signal):
    """Of (sketch, seconds), which are submitted in this order and built in the opposite one."""
    futures = {Candidate(sketch, (("seconds", str(seconds)),)): Future() for sketch, seconds in entries}
    pool = SimpleNamespace(size=1, submit=lambda candidate, guard: futures[candidate], close=lambda: None)
    with closing(Measurer(pool, partial(NumberBench, signal), lambda x: x, lambda _: 1)) as measurer:
        for candidate in futures:
            measurer.submit(candidate)
        for candidate, future in reversed(futures.items()):
            future.set_result(Build(candidate.values[0][1], None, None))
        signal.touch()
        reports = []
        while len(reports) < len(futures):
            reports += measurer.collect(1)
    return [report.outcome.seconds or report.outcome.failure for report in reports]


def test_the_first_to_be_submitted_is_timed_first_though_it_compiles_last(tmp_path):
    assert outcomes([("a", 3), ("a", 1), ("a", 2)], tmp_path / "go") == [3, 1, 2]


def test_a_sketch_that_is_slow_and_hopeless_gets_one_run(tmp_path):
    entries = [("good", 1e-4), ("bad", 0.5), ("bad", 0.6), ("poor", 0.01), ("poor", 0.02)]
    assert outcomes(entries, tmp_path / "go") == [1e-4, 0.5, "pruned", 0.01, 0.02]
