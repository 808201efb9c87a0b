"""Nsight Compute's counters for one run of a schedule, beside what the features predict."""

import csv
import math
import os
import pickle
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nautilus.codegen.lower import lower
from nautilus.codegen.persistent_loops import launches_of
from nautilus.errors import DeviceError
from nautilus.instructions import SECTOR_BYTES, WARP
from nautilus.runtime.cache import cached_binary
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.tuners.cost.features import features_of
from nautilus.tuners.measure.device import MeasuringDevice
from nautilus.tuners.measure.harness import Harness, Setup
from nautilus.tuners.measure.workers import child_command
from nautilus.tuners.records.lookup import ChosenSchedule
from nautilus.tuners.space import works_of

_TIMEOUT = 600.0

# For each feature, the metric that measures it, and the factor from the metric's unit to the feature's.
_METRICS = {
    "seconds": ("gpu__time_duration.sum", 1e-9),
    "memory_bytes": ("dram__bytes.sum", 1),
    "l2_bytes": ("lts__t_sectors_srcunit_tex.sum", SECTOR_BYTES),
    "l2_hit_rate": ("lts__t_sector_hit_rate.pct", 0.01),
    "instructions": ("smsp__inst_executed.sum", 1),
    "active_lanes": ("smsp__thread_inst_executed_per_inst_executed.ratio", 1 / WARP),
    "read_coalescing": ("smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct", 0.01),
    "write_coalescing": ("smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct", 0.01),
    "registers": ("launch__registers_per_thread", 1),
    "occupancy": ("sm__warps_active.avg.pct_of_peak_sustained_active", 0.01),
}
_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
_PASSES = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"


@dataclass(frozen=True)
class ProfiledFeature:
    """One feature, as predicted and as Nsight Compute measured it."""

    feature: str
    predicted: float
    measured: float | None  # None if this card or this kernel has no such count


@dataclass(frozen=True)
class KernelProfile:
    name: str
    counters: tuple[ProfiledFeature, ...]


def find_ncu() -> str:
    """Finds Nsight Compute's command, on the PATH or in a CUDA toolkit."""
    toolkits = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), "/usr/local/cuda"]
    places = [None, *(os.path.join(toolkit, "bin") for toolkit in toolkits)]
    if found := next(filter(None, (shutil.which("ncu", path=place) for place in places)), None):
        return found
    raise DeviceError("profiling needs ncu, which is not on the PATH", hint="it comes with NVIDIA Nsight Compute")


def profile(
    ncu: str, setup: Setup, choice: ChosenSchedule, make_device: Callable[[], MeasuringDevice]
) -> list[KernelProfile]:
    """Runs a schedule once under Nsight Compute, on random inputs and from a cold L2.

    The GPU's clocks are left alone.
    """
    problem, module = setup.problem, lower(setup.problem, choice.schedule)
    metrics = [*(metric for metric, _ in _METRICS.values()), _CONFLICTS, _PASSES]
    with tempfile.TemporaryDirectory(prefix="nautilus-profile-") as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((setup, make_device, module, cached_binary(module.source, problem.target))))
        options = ["--csv", "--print-units", "base", "--clock-control", "none", "--metrics", ",".join(metrics)]
        counts = parse_counts(_output_of([ncu, *options, *child_command(run, str(job))]))
    profiles = []
    works = works_of(problem, apply_schedule(problem, choice.schedule), setup.sizes)
    for work, launch in zip(works, launches_of([work.kernel for work in works], module), strict=True):
        if not work.tasks:
            continue
        if launch.function not in counts:
            raise DeviceError(f"ncu gave no counters for the kernel {launch.function}")
        predicted, measured = features_of([work], problem.target, setup.sizes), _features(counts[launch.function])
        counters = (ProfiledFeature(name, predicted.get(name, 0), value) for name, value in measured.items())
        profiles.append(KernelProfile(work.kernel.name, tuple(counters)))
    return profiles


def _output_of(command: list[str]) -> str:
    """Runs ncu and returns what it printed, or raises a DeviceError that says why it failed."""
    environment = {**os.environ, "LC_ALL": "C"}  # ncu groups digits as the locale does
    try:
        ncu = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, start_new_session=True
        )
    except OSError as error:
        raise DeviceError(f"cannot run {command[0]}: {error.strerror or error}") from None
    with ncu:
        try:
            output, errors = (data.decode(errors="replace") for data in ncu.communicate(timeout=_TIMEOUT))
        except subprocess.TimeoutExpired:
            raise DeviceError(f"ncu did not finish in {_TIMEOUT:.0f} s") from None
        finally:
            if ncu.returncode is None:
                with suppress(OSError):
                    os.killpg(ncu.pid, signal.SIGKILL)  # with the process that it profiles
    complaints = [x.removeprefix("==ERROR==").strip() for x in f"{output}\n{errors}".splitlines() if "==ERROR==" in x]
    if ncu.returncode or complaints:
        cause = " ".join([*complaints[:1], *errors.strip().splitlines()[-1:]]) or f"its status was {ncu.returncode}"
        hint = "the driver keeps the counters for root, unless NVreg_RestrictProfilingToAdminUsers=0"
        raise DeviceError(f"ncu failed: {cause}", hint=hint if "ERR_NVGPUCTRPERM" in cause else None)
    return output


def parse_counts(text: str) -> dict[str, dict[str, float]]:
    """Parses the output of `ncu --csv` into values by kernel and metric.

    It has a row for each metric, among other lines. A value of `n/a` is left out.
    """
    rows = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))
    if not {"Kernel Name", "Metric Name", "Metric Value"} <= set(rows.fieldnames or ()):
        raise DeviceError("ncu printed no table of counters", hint=next(reversed(text.strip().splitlines()), None))
    counts: dict[str, dict[str, float]] = {}
    for row in rows:
        with suppress(ValueError):
            if math.isfinite(value := float((row["Metric Value"] or "").replace(",", ""))):
                counts.setdefault(row["Kernel Name"].partition("(")[0], {})[row["Metric Name"]] = value
    return counts


def _features(counts: Mapping[str, float]) -> dict[str, float | None]:
    """Converts one kernel's metrics to the features that they measure."""
    found = {name: counts[metric] * unit if metric in counts else None for name, (metric, unit) in _METRICS.items()}
    for name in ("read_coalescing", "write_coalescing"):
        found[name] = found[name] or None  # TMA and cp.async are not counted
    passes = counts.get(_PASSES) if _CONFLICTS in counts else None
    return found | {"conflict_share": counts[_CONFLICTS] / passes if passes else None}


def run(job: str) -> None:
    """Runs the pickled job once. It is the main function of the process that ncu watches."""
    setup, make_device, module, binary = pickle.loads(Path(job).read_bytes())
    harness = Harness(setup, make_device)
    harness.load("", module, binary)
    harness.run("")
