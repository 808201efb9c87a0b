"""Times the 30 kernels of PolyBench, in examples/polybench, each against the floor that `explain` gives it.

A KERNEL is a kernel or a category. Kernels compile side by side and take turns on the card. Results are compared with
NumPy's, at the large scale only with --check. The exit status is 1 if one fails, is wrong or is left unfinished.
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

import measure
import torch
from card import captured, card_name, on_card, side_stream, wall_seconds
from polybench_cases.case import SCALES
from polybench_cases.catalog import CASES, CATEGORIES, CATEGORY_OF, TOLERANCES, error, prepared
from workers import Result, Workers

from nautilus.runtime.files import write_atomically

FORMAT = 1
_LONG_CALL = 0.1  # seconds. A longer call is timed once
_LONGEST_ESTIMATE = 5  # seconds. A call with a longer one is not made
_LARGEST_WORKSPACE = 0.25  # of the card's memory, which all the processes share


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    listing = (f"{x}: {', '.join(name for name in CASES if CATEGORY_OF[name] == x)}" for x in CATEGORIES)
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="\n".join(listing), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("kernels", nargs="*", metavar="KERNEL", default=list(CATEGORIES), help="by default, all")
    add("--scale", choices=SCALES, default="large", help="the sizes (default: large); tiny also runs without a GPU")
    add("--dtype", choices=list(TOLERANCES), default="float64", help="of the floats (default: float64)")
    add("--check", action="store_true", help="check the large scale too, which takes NumPy up to minutes")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes (default: one for each core)")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop by then, and report what is done")
    add("--json", type=Path, default=Path("build/polybench.json"), metavar="FILE", help="the results")
    options = parser.parse_args(arguments)
    if unknown := set(options.kernels) - {*CASES, *CATEGORIES}:
        parser.error(f"there is no kernel {min(unknown)!r}; choose from {', '.join([*CATEGORIES, *CASES])}")
    options.kernels = [name for name in CASES if name in options.kernels or CATEGORY_OF[name] in options.kernels]
    if min(options.jobs, options.deadline) <= 0:
        parser.error("--jobs and --deadline must be above 0")
    if not (options.scale == "tiny" or torch.cuda.is_available()):
        parser.error("needs a GPU, or --scale tiny")
    return options


def timed(name: str, scale: str, dtype: str, checks: bool) -> Result:
    """Compiles, times and checks a kernel. Every call waits for a turn, since some take seconds."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kernel, problem = prepared(name, scale, dtype, "gpu" if device == "cuda" else "cpu")
    tensors = [torch.tensor(x, device=device) for x in problem.arrays]
    explanation = kernel.explain(*tensors)
    result: Result = {"floor seconds": explanation.floor_seconds, "workspace bytes": explanation.workspace_bytes}
    if explanation.seconds > _LONGEST_ESTIMATE:
        return {"failure": f"it is not run, because it would take about {explanation.seconds:.0f} s"}
    if device == "cuda" and explanation.workspace_bytes > _LARGEST_WORKSPACE * torch.cuda.mem_get_info()[1]:
        return {"failure": f"it is not run, because it needs {explanation.workspace_bytes / 1e9:.0f} GB of workspace"}

    def step() -> list[torch.Tensor]:
        return list(measure.several(kernel(*tensors)))

    with on_card(), side_stream():
        step()
        replay, results = captured(step)
        seconds = wall_seconds(replay)
        if device == "cuda" and seconds < _LONG_CALL:
            seconds = statistics.median(measure.race([replay])[0])
        found = [x.cpu().numpy() for x in results]
    return result | {"seconds": seconds} | ({"error": error(found, problem)} if checks else {})


def is_sound(result: Result, dtype: str) -> bool:
    """Whether a kernel ran, and gave the right result if that was checked."""
    return "failure" not in result and result.get("error", 0) <= TOLERANCES[dtype]


def describe(name: str, result: Result, dtype: str) -> str:
    if "failure" in result:
        return f"{name}: FAILED\n{result['failure']}"
    seconds, floor = result["seconds"], result["floor seconds"]
    line = f"{name:15}{seconds * 1e6:12.1f} us {seconds / floor:9.1f} times its floor of {floor * 1e6:8.1f} us"
    line += f", workspace {result['workspace bytes'] / 1e6:7.1f} MB"
    line += f", error {result['error']:.1e}" if "error" in result else ""
    return line if is_sound(result, dtype) else f"{line}  WRONG"


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    deadline, results = time.monotonic() + options.deadline, dict[str, Result]()
    head = {"format": FORMAT, "card": card_name(), "scale": options.scale, "dtype": options.dtype}
    print(f"On {head['card']}, untuned, at the {options.scale} scale in {options.dtype}:")
    job = partial(timed, scale=options.scale, dtype=options.dtype, checks=options.check or options.scale != "large")
    with Workers(options.jobs) as workers:
        for name, result in workers.run(job, options.kernels, math.inf, deadline):
            results[name] = result
            write_atomically(options.json, json.dumps(head | {"kernels": results}, indent=1).encode())
            print(describe(name, result, options.dtype), flush=True)
    if unfinished := [name for name in options.kernels if name not in results]:
        print(f"The deadline came before {', '.join(unfinished)}.")
    return int(bool(unfinished) or not all(is_sound(result, options.dtype) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
