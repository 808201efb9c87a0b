"""Replays the measured spaces, and reports each tuner's distance from the best against its measurements. Needs no GPU.

The cost model that a workload's searches start from is trained here, on the other families alone.
"""

import argparse
import json
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # the checkout serves where Nautilus is not installed

from measured_spaces.files import Recording, read_recordings  # noqa: E402
from measured_spaces.replay import distance, replay  # noqa: E402
from measured_spaces.train import boosted_from, left_out  # noqa: E402

from nautilus.errors import NautilusError  # noqa: E402
from nautilus.runtime.files import write_atomically  # noqa: E402
from nautilus.tuners.cost.forest import Forest  # noqa: E402
from nautilus.tuners.registry import installed_tuners, load_tuner  # noqa: E402

FORMAT = 1
NEAR = 0.03
PLAIN, UNTRAINED = "plain-", "untrained-"


def searches(name: str, trials: list[int], seeds: int, recording: Recording, prior: Forest | None) -> list[list[float]]:
    """For each number of trials, each seed's distance. Each is a search of its own, for tuners plan by their budget."""
    tuner = load_tuner(name.removeprefix(PLAIN).removeprefix(UNTRAINED))
    if name.startswith(PLAIN):
        tuner = type(name, (tuner,), {"steers": True})
    prior = None if name.startswith(UNTRAINED) else prior
    return [
        [replay(recording, tuner, partial(boosted_from, prior, seed), count, seed) for seed in range(seeds)]
        for count in trials
    ]


def cell(distances: list[float]) -> str:
    near = statistics.fmean(x <= NEAR for x in distances)
    return f"{statistics.fmean(distances):.1%} ({near:.0%})"


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    for row in (heads, ["---", *["---:"] * (len(heads) - 1)], *rows):
        print(f"| {' | '.join(row)} |")
    print()


def report(recordings: list[Recording], trials: list[int], results: dict[str, dict[str, list[list[float]]]]) -> None:
    print(f"The mean distance from the best, and in brackets the share of searches within {NEAR:.0%}:\n")
    rows = [
        [name, *(cell([x for runs in own.values() for x in runs[at]]) for at in range(len(trials)))]
        for name, own in results.items()
    ]
    print_table(["Tuner", *(f"{count} measurements" for count in trials)], rows)
    at = trials.index(32) if 32 in trials else len(trials) - 1
    print(f"Each workload's mean distance, untuned and after {trials[at]} measurements:\n")
    rows = [
        [r.workload, str(len(r.times)), f"{distance(r, r.default):.1%}"]
        + [f"{statistics.fmean(own[r.workload][at]):.1%}" for own in results.values()]
        for r in recordings
    ]
    print_table(["Workload", "Candidates", "Default", *results], rows)
    print("Another workload's winner, carried over with no measurement:\n")
    rows = [[name, r.workload, f"{distance(r, c):.1%}"] for r in recordings for name, c in r.transfers.items()]
    print_table(["From", "To", "Distance"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"by default all; {PLAIN}NAME has no opening, pruning or polishing, and {UNTRAINED}NAME no pretrained trees"
    parser.add_argument("tuners", nargs="*", metavar="TUNER", help=names)
    parser.add_argument("--spaces", type=Path, default=HERE / "spaces", metavar="FOLDER")
    parser.add_argument("--trials", type=int, nargs="+", default=[8, 16, 32, 64], metavar="N")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=None, help="processes; by default one a core")
    parser.add_argument("--json", type=Path, metavar="FILE", help="for every search's distance")
    options = parser.parse_args()
    if min(*options.trials, options.seeds, options.jobs or 1) < 1:
        parser.error("trials, seeds and jobs must be positive")
    installed = [tuner.name for tuner in installed_tuners() if not tuner.error]
    results = {}
    try:
        recordings = read_recordings(options.spaces)
        priors = left_out(recordings)
        with ProcessPoolExecutor(options.jobs) as pool:
            for name in options.tuners or [*installed, f"{UNTRAINED}guided", f"{PLAIN}tpe", f"{PLAIN}random"]:
                search = partial(searches, name, options.trials, options.seeds)
                found = pool.map(search, recordings, [priors[recording.family] for recording in recordings])
                results[name] = {recording.workload: runs for recording, runs in zip(recordings, found, strict=True)}
    except NautilusError as error:
        sys.exit(str(error))
    print(f"{len(recordings)} spaces, measured on {recordings[0].card.name}; {options.seeds} seeds.\n")
    report(recordings, options.trials, results)
    if options.json:
        data = {"format": FORMAT, "trials": options.trials, "distances": results}
        write_atomically(options.json, json.dumps(data).encode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
