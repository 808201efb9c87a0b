"""Runs each row's tuned schedule at reduced sizes under compute-sanitizer. Needs a GPU and that tool.

Each array has an allocation of its own, and a persistent kernel gets few blocks, so that each walks several tiles. The
exit status is 1 if a tool reports anything.
"""

import argparse
import itertools
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

from rows import F32_RATE, RECORDS, ROWS

from nautilus.api.tuning import setup_of
from nautilus.codegen.lower import lower
from nautilus.codegen.module import Module
from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime.gpu import why_no_gpu
from nautilus.runtime.nvrtc import Binary, compile_cuda
from nautilus.tuners.measure.device import CudaDevice
from nautilus.tuners.measure.inputs import Array, random_inputs, shape_of
from nautilus.tuners.measure.reduced_problem import reduce_sizes, reduced_problem

TOOLS = ("memcheck", "racecheck", "synccheck")
_WORK = 3e7  # operations; products get more, so that their pipelines go round
Job = tuple[str, Module, Binary, dict[str, Array], dict[str, bool | int | float]]


def job(name: str) -> Job:
    os.environ["NAUTILUS_RECORDS"] = str(RECORDS / name)
    row = ROWS[name]
    kernel, arrays = row.load("auto"), [np.zeros(spec.shape, spec.dtype) for spec in row.inputs]
    setup, resize = setup_of(kernel._variants, kernel._described(arrays, None, {}), 0)
    schedule = kernel._scheduled(*arrays, out=None)[1].choice.schedule
    for doublings in itertools.count():  # a schedule may rely on a size, such as that of a group; the full ones serve
        work = 2**doublings * _WORK * (row.peak / F32_RATE * 4 if row.flops else 1)
        small, _ = reduce_sizes(setup.static, resize, work)
        problem = reduced_problem(setup.problem, small, {})
        with suppress(ScheduleError):
            few = max(launch.cluster for launch in lower(problem, schedule).launches)
            break
    module = lower(replace(problem, target=replace(problem.target, multiprocessors=few)), schedule)
    memory = random_inputs(small) | {x.name: np.zeros(shape_of(x), x.dtype.numpy) for x in small.outputs}
    memory |= {space.name: np.zeros(evaluate(space.bytes, {}), np.uint8) for space in module.workspaces}
    return name, module, compile_cuda(module.source, problem.target), memory, dict(setup.scalars)


def launch(jobs: list[Job]) -> None:
    card = CudaDevice(0)
    for name, module, binary, memory, scalars in jobs:
        pointers = {tensor: card.allocate(array.nbytes) for tensor, array in memory.items()}
        for tensor, array in memory.items():
            card.upload(pointers[tensor], array)
        card.bind(module, binary, pointers, scalars)()
        card.wait()
        print(f"ran {name}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="of rows.py; by default all")
    parser.add_argument("--launch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        launch(pickle.loads(options.launch.read_bytes()))
        return 0
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}")
    if reason := why_no_gpu() or (not shutil.which("compute-sanitizer") and "compute-sanitizer is not on the PATH"):
        parser.error(f"cannot run here: {reason}")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_workers=4) as pool:
        jobs = list(pool.map(job, options.rows or ROWS))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(jobs))
        command = ["--error-exitcode", "1", "--print-limit", "20", sys.executable, __file__, "--launch", file.name]
        runs = [
            subprocess.Popen(["compute-sanitizer", "--tool", tool, *command], stdout=subprocess.PIPE, text=True)
            for tool in TOOLS
        ]
        for tool, run in zip(TOOLS, runs, strict=True):
            lines = run.communicate()[0].splitlines()
            count = sum(line.startswith("ran ") for line in lines)
            print(
                f"{tool}, {count} of {len(jobs)} rows:",
                *(lines if run.returncode else lines[-1:]),
                sep="\n",
                flush=True,
            )
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    sys.exit(main())
