"""Runs all the suites and the models on the card, or those named, and publishes what they measure.

    libraries   kernels that libraries have (run.py)
    frontier    kernels that people write by hand (frontier.py)
    polybench   the kernels of PolyBench (polybench.py)
    cliffs      random PyTorch programs, and those that were once slow (cliffs.py)
    models      whole models under torch.compile (models.py)

The exit status is 1 if a row fails, gives a wrong result or is left unfinished.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # the checkout serves where Nautilus is not installed

from publish import publish  # noqa: E402
from publishing.results import PUBLISHED, PublishError  # noqa: E402
from publishing.runs import read_run  # noqa: E402

from nautilus.runtime.gpu import why_no_gpu  # noqa: E402

_UNCOUNTED_SECONDS = 10  # that a script may take to import PyTorch and to end its workers, outside its own deadline
_MOST_JOBS = 13  # of run.py, each of which keeps its row's arrays on the card


@dataclass(frozen=True)
class Suite:
    """A script that takes the names of rows, `--deadline` and `--json`."""

    script: Path
    options: tuple[str, ...]  # they come before the names
    weight: float  # its part of a deadline, in proportion to those of the other suites


SUITES = {
    "libraries": Suite(HERE / "run.py", ("--seconds=0", f"--jobs={min(len(os.sched_getaffinity(0)), _MOST_JOBS)}"), 2),
    "frontier": Suite(HERE / "frontier.py", (), 3),
    "polybench": Suite(HERE / "polybench.py", (), 1),
    "cliffs": Suite(HERE / "cliffs.py", ("race",), 2),
    "models": Suite(HERE / "models.py", ("--parallel",), 4),
}


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", default=list(SUITES), help="by default, all")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="for all; what is done then is published")
    add("--resume", action="store_true", help="run only the rows that the runs in the folder have not measured")
    add("--tune", type=float, default=0, metavar="SECONDS", help="for each row of the frontier (default 0)")
    add("--folder", type=Path, default=Path("build/suites"), help="for the runs (default build/suites)")
    add("--no-publish", action="store_true", help="leave the results and the pages as they are")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if not (options.deadline > _UNCOUNTED_SECONDS and options.tune >= 0):
        parser.error(f"--deadline must be above {_UNCOUNTED_SECONDS}, and --tune 0 or more")
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    return options


def runs_of(suite: str, folder: Path) -> list[Path]:
    """The files of a suite's runs, the earliest first."""
    return sorted(folder.glob(f"{suite}-[0-9][0-9][0-9].json"))


def rows_left(suite: str, folder: Path) -> list[str]:
    """The rows that no run in the folder has timed. One that failed is among them."""
    timed = {name for path in runs_of(suite, folder) for name, x in read_run(path)[1].items() if not x.failure}
    return [name for name in PUBLISHED[suite] if name not in timed]


def run_suites(suites: Mapping[str, Suite], folder: Path, seconds: float) -> None:
    """Runs what is left of each suite, one after another. Time that one does not use goes to those after it."""
    end = time.monotonic() + seconds
    left = {name: rows for name in suites if (rows := rows_left(name, folder))}
    weights = {name: suites[name].weight * len(rows) / len(PUBLISHED[name]) for name, rows in left.items()}
    for name, rows in left.items():
        share = (end - time.monotonic()) * weights[name] / sum(weights.values()) - _UNCOUNTED_SECONDS
        del weights[name]
        if share > 0:
            number = max((int(path.stem[-3:]) for path in runs_of(name, folder)), default=0) + 1
            print(f"\n{name}: {len(rows)} rows", flush=True)
            limits = f"--deadline={share}", f"--json={folder / f'{name}-{number:03}.json'}"
            subprocess.run([sys.executable, suites[name].script, *suites[name].options, *rows, *limits], check=False)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    suites = {name: SUITES[name] for name in options.suites}
    if options.tune and "frontier" in suites:
        suites["frontier"] = replace(suites["frontier"], options=(f"--tune={options.tune}",))
    if not options.resume:
        for path in (path for name in suites for path in runs_of(name, options.folder)):
            path.unlink()
    try:
        run_suites(suites, options.folder, options.deadline)
        if not options.no_publish:
            publish([path for name in suites for path in runs_of(name, options.folder)])
        left = {name: rows for name in suites if (rows := rows_left(name, options.folder))}
    except PublishError as error:
        sys.exit(str(error))
    for name, rows in left.items():
        print(
            f"{name}: {len(rows)} of {len(PUBLISHED[name])} rows have no time, such as {rows[0]}; --resume runs them."
        )
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(main())
