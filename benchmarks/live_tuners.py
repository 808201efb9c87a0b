"""Runs real searches with each tuner, and times all their winners in turns. Needs a GPU.

Each search starts with no records. A distance is from the fastest of all winners, and of the row's measured space.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from measured_spaces.files import SUFFIX, read_recording
from measured_spaces.measure import StudyMeasurer
from measured_spaces.workloads import WORKLOADS
from record_spaces import SPACES, setup_row

from nautilus.runtime.files import write_atomically
from nautilus.runtime.gpu import why_no_gpu
from nautilus.schedule.schedule import Schedule
from nautilus.tuners import Candidate, driver
from nautilus.tuners.budget import Budget
from nautilus.tuners.measure.compile_pool import BuildPool, ScheduleCompiler
from nautilus.tuners.measure.device import CudaDevice, MeasuringDevice
from nautilus.tuners.measure.harness import Harness, Setup
from nautilus.tuners.records.choose import untuned
from nautilus.tuners.search.feature_space import Analyzer, FeatureSpace

FORMAT = 1
_RACE_SECONDS = 1.5


def race(
    setup: Setup,
    space: FeatureSpace,
    analyzer: Analyzer,
    card: Callable[[], MeasuringDevice],
    entrants: list[Candidate],
) -> list[float]:
    pool: BuildPool[Schedule] = BuildPool(partial(ScheduleCompiler, analyzer), 2)
    with closing(StudyMeasurer(pool, partial(Harness, setup, card), space.schedule, space.estimate)) as measurer:
        for candidate in set(entrants):
            measurer.submit(candidate)
        times: dict[Candidate, float | None] = {}
        while times.keys() != set(entrants):
            times |= {report.candidate: report.outcome.seconds for report in measurer.collect(1)}
        again = measurer.time_again([candidate for candidate in times if times[candidate]], _RACE_SECONDS)
    return [again.get(candidate, float("inf")) for candidate in entrants]


def compare(
    name: str,
    card: Callable[[], MeasuringDevice],
    tuners: Sequence[str],
    trials: int,
    seeds: int,
    spaces: Path = SPACES,
) -> dict[str, dict[str, list[float]]]:
    """For each tuner, the times and the distances of its winners, and the seconds that its searches took.

    `default` stands for the schedule of a call that has no record.
    """
    setup, written, _ = setup_row(WORKLOADS[name], 0)
    analyzer = Analyzer(setup.problem, written, {})
    space = FeatureSpace(analyzer)
    default = untuned(space, setup.problem.target.name)
    entrants, took = [("default", default)], dict[str, list[float]]()
    if (path := spaces / f"{name}{SUFFIX}").exists():
        times = read_recording(path).times
        best = min(times, key=times.__getitem__)
        if any(sketch.name == best.sketch for sketch in space.sketches):
            entrants.append(("recorded", space.candidate(best.sketch, dict(best.values))))
    for tuner in tuners:
        for seed in range(seeds):
            with tempfile.TemporaryDirectory(prefix="nautilus-live-", ignore_cleanup_errors=True) as folder:
                os.environ.update(NAUTILUS_CACHE=folder, NAUTILUS_RECORDS="")
                seeded, _, resize = setup_row(WORKLOADS[name], seed)
                budget = Budget(trials)
                result = driver.tune(seeded, written, resize, card, tuner, budget)
            if result.interrupted or result.winner is None:
                raise KeyboardInterrupt
            print(*(f"{name}, {tuner}: {note}\n" for note in result.notes), sep="", end="", file=sys.stderr)
            entrants.append((tuner, result.winner))
            took.setdefault(tuner, []).append(budget.elapsed)
    entrants = [(who, candidate) for who, candidate in entrants if not space.violations(candidate)]
    with tempfile.TemporaryDirectory(prefix="nautilus-live-", ignore_cleanup_errors=True) as folder:
        os.environ["NAUTILUS_CACHE"] = folder
        seconds = race(setup, space, analyzer, card, [candidate for _, candidate in entrants])
    results = {who: {"times": list[float](), "distances": [], "seconds": took.get(who, [])} for who, _ in entrants}
    for (who, _), time in zip(entrants, seconds, strict=True):
        results[who]["times"].append(time)
        results[who]["distances"].append(time / min(seconds) - 1)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", metavar="ROW", choices=list(WORKLOADS), help="of rows.py or workloads.py")
    parser.add_argument("--tuners", nargs="+", default=["guided", "tpe", "random"], metavar="NAME")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--spaces", type=Path, default=SPACES, metavar="FOLDER")
    parser.add_argument("--json", type=Path, default=Path("build/live_tuners.json"), metavar="FILE")
    options = parser.parse_args()
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    rows = {}
    for name in options.rows:
        card = partial(CudaDevice, 0)
        rows[name] = results = compare(name, card, options.tuners, options.trials, options.seeds, options.spaces)
        write_atomically(options.json, json.dumps({"format": FORMAT, "trials": options.trials, "rows": rows}).encode())
        for who, result in results.items():
            took = f" in {statistics.fmean(result['seconds']):.1f} s" if result["seconds"] else ""
            print(f"{name:22} {who:10} {' '.join(f'{x:6.1%}' for x in result['distances'])}{took}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
