"""Compares the default schedule with the winner of a search, on workloads that no model has seen. Needs a GPU.

The two are timed in turns. The exit status is 1 if any default is slower than the limit allows, or any workload fails.
"""

import argparse
import json
import sys
import traceback
from functools import partial
from pathlib import Path

from live_tuners import compare
from measured_spaces.workloads import UNSEEN, WORKLOADS

from nautilus.runtime.files import write_atomically
from nautilus.runtime.gpu import target_at_hand, why_no_gpu
from nautilus.tuners.measure.device import CudaDevice
from nautilus.tuners.protocol import DEFAULT_TUNER

FORMAT = 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default {', '.join(UNSEEN)}")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--limit", type=float, default=0.15, help="by how much a default may be slower (default 0.15)")
    parser.add_argument("--json", type=Path, default=Path("build/live_defaults.json"), metavar="FILE")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in WORKLOADS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    names, rows, within, card = options.rows or list(UNSEEN), {}, 0, target_at_hand().card
    print(f"{card}; {options.trials} trials of {DEFAULT_TUNER}.\n")
    print("| Workload | Default (µs) | Searched (µs) | The default is slower by |\n| --- | ---: | ---: | ---: |")
    for name in names:
        try:
            results = compare(name, partial(CudaDevice, 0), [DEFAULT_TUNER], options.trials, seeds=1)
            (default,), (searched,) = results["default"]["times"], results[DEFAULT_TUNER]["times"]
        except Exception:  # the other rows are still worth their time on the card
            traceback.print_exc()
            continue
        rows[name], slower = {"default": default, "searched": searched}, default / searched - 1
        within += slower <= options.limit
        print(f"| `{name}` | {default * 1e6:.1f} | {searched * 1e6:.1f} | {slower:.1%} |", flush=True)
        data = {"format": FORMAT, "card": card, "trials": options.trials, "rows": rows}
        write_atomically(options.json, json.dumps(data).encode())
    print(f"\n{within} of {len(names)} defaults are within {options.limit:.0%}.")
    return int(within < len(names))


if __name__ == "__main__":
    sys.exit(main())
