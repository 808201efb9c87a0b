"""Compares the predicted features of each row's untuned kernels with Nsight Compute's counters. Needs a GPU and ncu."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path

from measured_spaces.workloads import FAMILIES, WORKLOADS
from record_spaces import setup_row

from nautilus.errors import NautilusError
from nautilus.runtime.files import write_atomically
from nautilus.runtime.gpu import why_no_gpu
from nautilus.tuners.explain.ncu import ProfiledFeature, find_ncu, profile
from nautilus.tuners.measure.device import CudaDevice
from nautilus.tuners.records.choose import choose
from nautilus.tuners.records.lookup import Lookup, key_of

FORMAT = 1
_SHARES = ("l2_hit_rate", "active_lanes", "read_coalescing", "write_coalescing", "occupancy", "conflict_share")


def summary(counters: list[ProfiledFeature]) -> str:
    """Shares are compared by their difference, and counts by their ratio."""
    errors = defaultdict(list)
    for counter in counters:
        if counter.measured is not None and (counter.measured or counter.feature in _SHARES):
            scale = 1 if counter.feature in _SHARES else counter.measured
            errors[counter.feature].append((counter.predicted - counter.measured) / scale)
    lines = ["| Feature | Kernels | Median error | Median of its size | Worst |", "| --- | ---: | ---: | ---: | ---: |"]
    for name, own in errors.items():
        bias, size, worst = statistics.median(own), statistics.median(map(abs, own)), max(own, key=abs)
        unit = " points" if name in _SHARES else "%"
        lines.append(f"| {name} | {len(own)} | {' | '.join(f'{100 * x:.0f}{unit}' for x in (bias, size, worst))} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of rows.py; by default {', '.join(FAMILIES)}")
    parser.add_argument("--json", type=Path, default=Path("build/counters.json"), metavar="FILE")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in WORKLOADS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    results, counters, status = {}, [], 0
    for name in options.rows or FAMILIES:
        setup, written, _ = setup_row(WORKLOADS[name], 0)
        try:
            chosen, _ = choose(setup.problem, written, Lookup.of(key_of(setup.problem, written, {})))
            kernels = profile(find_ncu(), setup, chosen, partial(CudaDevice, 0))
        except NautilusError as error:
            print(f"{name}: {error}", file=sys.stderr)
            status = 1
            continue
        results[name] = [asdict(kernel) for kernel in kernels]
        counters += [counter for kernel in kernels for counter in kernel.counters]
        data = {"format": FORMAT, "card": setup.problem.target.card, "rows": results}
        write_atomically(options.json, json.dumps(data, indent=1).encode())
    print(summary(counters))
    return status


if __name__ == "__main__":
    sys.exit(main())
