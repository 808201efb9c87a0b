"""Measures some hundreds of candidates of each workload, for replay.py and train_model.py. Needs a GPU.

Each workload's file is written as soon as it is done, and workloads that have one are skipped.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # the checkout serves where Nautilus is not installed

from measured_spaces.files import SUFFIX, Recording, read_recording, read_recordings, write_recording  # noqa: E402
from measured_spaces.measure import record_space  # noqa: E402
from measured_spaces.workloads import FAMILIES, UNSEEN, WORKLOADS  # noqa: E402
from rows import EXAMPLES, Row  # noqa: E402

from nautilus.api.arguments import read_arguments  # noqa: E402
from nautilus.api.loading import variants_of  # noqa: E402
from nautilus.api.options import Options  # noqa: E402
from nautilus.api.tuning import setup_of  # noqa: E402
from nautilus.lang.syntax.parser import parse_file  # noqa: E402
from nautilus.runtime.gpu import why_no_gpu  # noqa: E402
from nautilus.schedule.schedule import Schedule  # noqa: E402
from nautilus.targets import target_named  # noqa: E402
from nautilus.tuners.budget import Budget  # noqa: E402
from nautilus.tuners.measure.compile_pool import cores  # noqa: E402
from nautilus.tuners.measure.device import CudaDevice, MeasuringDevice  # noqa: E402
from nautilus.tuners.measure.harness import Setup  # noqa: E402
from nautilus.tuners.measure.reduced_problem import Resize  # noqa: E402
from nautilus.tuners.search.feature_space import Analyzer  # noqa: E402

SPACES = HERE / "spaces"


def setup_row(row: Row, seed: int) -> tuple[Setup, Schedule, Resize]:
    """The inputs give only their shapes. Their values are drawn as for a search with no arrays."""
    arrays = [np.empty(spec.shape, spec.dtype) for spec in row.inputs]
    variants = variants_of(parse_file(EXAMPLES / row.file), row.kernel, Options.checked(None, "auto", row.math, ()))
    setup, resize = setup_of(variants, read_arguments(variants.definition, arrays, None, row.given), seed)
    return replace(setup, inputs={}), variants.written(setup.problem), resize


def record_row(
    row: Row,
    earlier: list[Recording],
    make_device: Callable[[], MeasuringDevice],
    budget: Budget,
    builders: int,
    seed: int,
) -> Recording:
    setup, written, _ = setup_row(row, seed)
    best = {other.workload: min(other.times, key=other.times.__getitem__) for other in earlier if other.times}
    winners = {name: (candidate.sketch, dict(candidate.values)) for name, candidate in best.items()}
    family = FAMILIES.get(row.name, Path(row.file).stem)
    return record_space(row.name, family, setup, written, make_device, winners, budget, builders)


def recounted(recording: Recording) -> Recording:
    """With the features as they are counted now. The times still hold only if the candidates give the same code."""
    setup, written, _ = setup_row(WORKLOADS[recording.workload], 0)
    target = target_named(recording.target).on(recording.card)
    analyzer = Analyzer(replace(setup.problem, target=target), written, {})
    return replace(
        recording, entries=tuple(replace(e, features=analyzer(e.candidate).features) for e in recording.entries)
    )


def summary(recording: Recording) -> str:
    times, failures = recording.times, Counter(e.outcome.failure for e in recording.entries if e.outcome.failure)
    best, default = min(times.values(), default=np.nan), times.get(recording.default, np.nan)
    speeds = f"best {best * 1e6:8.1f} us, default {default * 1e6:8.1f} us"
    return f"{recording.workload:22} {len(times):4} timed, {speeds}  {dict(failures) or ''}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of rows.py or workloads.py; by default {', '.join(FAMILIES)}"
    )
    parser.add_argument("--seconds", type=float, default=20, help="for each workload (default 20)")
    parser.add_argument("--candidates", type=int, default=600, help="the most of each workload (default 600)")
    parser.add_argument("--out", type=Path, default=SPACES, metavar="FOLDER")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recount", action="store_true", help="count the features again, which needs no GPU")
    options = parser.parse_args()
    if options.recount:
        for recording in read_recordings(options.out):
            write_recording(recounted(recording), options.out)
        return 0
    if unknown := [name for name in options.rows if name not in WORKLOADS or name in UNSEEN]:
        known = (name for name in WORKLOADS if name not in UNSEEN)
        parser.error(f"there is no row {unknown[0]!r} to record; choose from {', '.join(known)}")
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    done, status = [read_recording(path) for path in sorted(options.out.glob(f"*{SUFFIX}"))], 0
    with tempfile.TemporaryDirectory(prefix="nautilus-spaces-", ignore_cleanup_errors=True) as folder:
        os.environ["NAUTILUS_CACHE"] = folder  # thousands of binaries that no call will use
        for name in options.rows or FAMILIES:
            if any(recording.workload == name for recording in done):
                continue
            budget, card = Budget(options.candidates, options.seconds), partial(CudaDevice, 0)
            try:
                recording = record_row(WORKLOADS[name], done, card, budget, max(1, cores() - 2), options.seed)
            except Exception:  # the other rows are still worth their time on the card
                traceback.print_exc()
                status = 1
                continue
            if recording.times:
                write_recording(recording, options.out)
                done.append(recording)
            print(f"{summary(recording)}  in {budget.elapsed:.0f} s", flush=True)
            status |= not recording.times
    return status


if __name__ == "__main__":
    sys.exit(main())
