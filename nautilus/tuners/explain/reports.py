"""The results of `explain`, and how they are printed."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

from nautilus.lang.ir.builtins import count
from nautilus.tuners.results import format_seconds

_WIDTH = 100


@dataclass(frozen=True)
class AccessReport:
    """How a warp accesses a tensor in memory. Of several such accesses, this is the worst."""

    tensor: str
    space: str  # global or shared
    action: str  # read or write
    via: str  # load, async, tma, or the tensor cores' instruction
    efficiency: float | None = None  # global memory: the share of the bytes moved that the warp uses
    conflicts: float | None = None  # shared memory: passes over the banks, as a multiple of the fewest
    stride: int | None = None  # bytes between neighbouring threads, unless data decides it
    loop: str | None = None  # in which neighbouring threads differ, if the schedule bound one
    binding: str | None = None  # of that loop

    def __str__(self) -> str:
        if self.efficiency is not None:
            cost = f"{self.efficiency:.0%} of the bytes moved are used"
        elif self.conflicts is not None:
            cost = f"{self.conflicts:.2g}-way bank conflicts" if self.conflicts > 1 else "no bank conflicts"
        else:
            cost = f"in whole tiles, by {self.via}"
        return f"{self.action} {self.tensor}: {cost}"


@dataclass(frozen=True)
class KernelReport:
    """The report on one launch. `registers` and `spill_bytes` are from ptxas; counts and times are estimates."""

    name: str
    tiles: int  # points of the grid; a persistent block takes several
    threads: int
    operations: float  # on ordinary instructions, with a multiply-add as two
    tensor_operations: float
    traffic: Mapping[str, float]  # bytes, for each level of memory
    intensity: Mapping[str, float]  # operations a byte, for each level that has traffic
    shared_bytes: int
    registers: int
    spill_bytes: int
    resident_blocks: int  # on one multiprocessor
    resident_limit: str  # what allows no more
    occupancy: float  # the share of a multiprocessor's threads that these blocks have
    waves: float
    accesses: tuple[AccessReport, ...]
    roofline_seconds: float  # the longer of the arithmetic and the memory traffic, each at its peak rate
    roofline_limit: str
    bounds: Mapping[str, float]  # the seconds that each resource would take alone
    limit: str  # the longest of them
    seconds: float
    findings: tuple[str, ...]  # in words

    def __str__(self) -> str:
        spills = f"{self.spill_bytes} bytes spilled" if self.spill_bytes else "no spills"
        on_tensor_cores = f", and {_scaled(self.tensor_operations)} on tensor cores" if self.tensor_operations else ""
        resident = f"{count(self.resident_blocks, 'block')} on a multiprocessor, limited by {self.resident_limit}"
        slowest = sorted((item for item in self.bounds.items() if item[1] > 0), key=lambda item: -item[1])
        rows = {
            "operations": [_scaled(self.operations) + on_tensor_cores],
            "traffic": [", ".join(f"{level} {_scaled(size, 'B')}" for level, size in self.traffic.items())],
            "intensity": [", ".join(f"{level} {x:.4g}" for level, x in self.intensity.items()) + " operations a byte"],
            "shared memory": [f"{self.shared_bytes:,} bytes a block"],
            "registers": [f"{self.registers} a thread, {spills} (from ptxas)"],
            "occupancy": [f"{self.occupancy:.0%}: {resident}"],
            "waves": [f"{self.waves:.2f}"],
            "coalescing": [str(access) for access in self.accesses if access.space == "global"],
            "shared banks": [str(access) for access in self.accesses if access.space == "shared"],
            "roofline": [f"{format_seconds(self.roofline_seconds)}, bound by {self.roofline_limit}"],
            "each alone": [f"{resource} {format_seconds(seconds)}" for resource, seconds in slowest],
            "time": [f"{format_seconds(self.seconds)} (estimated)"],
        }
        lines = [f"kernel {self.name}: {count(self.tiles, 'tile')}, {count(self.threads, 'thread')} a block"]
        for label, texts in rows.items():
            lines += [f"  {'' if at else label:15}{text}" for at, text in enumerate(texts)]
        lines += [textwrap.fill(x, _WIDTH, initial_indent="  - ", subsequent_indent="    ") for x in self.findings]
        return "\n".join(lines)


@dataclass(frozen=True)
class Explanation:
    """The report on one call, with a KernelReport for each launch."""

    kernel: str
    target: str
    card: str  # whose rates the estimates use
    dynamic: Mapping[str, int]  # the values that were taken for the dynamic sizes
    seconds: float  # estimated, of all the kernels
    measured_seconds: float | None  # by tuning on a GPU, for just this call
    kernels: tuple[KernelReport, ...]

    def __str__(self) -> str:
        sizes = "".join(f", at {name}={size}" for name, size in self.dynamic.items())
        total = f"{count(len(self.kernels), 'kernel')}, {format_seconds(self.seconds)} (estimated)"
        if self.measured_seconds is not None:
            total += f"; tuning measured {format_seconds(self.measured_seconds)}"
        heading = f"{self.kernel} for {self.target}{sizes}: {total}"
        caution = f"Counts and times are estimates, for the rates of {self.card}. Nothing was run."
        return "\n\n".join([f"{heading}\n{caution}", *map(str, self.kernels)])


def _scaled(number: float, unit: str = "") -> str:
    """Prints three digits and an SI prefix. From 999.5 on, three digits would round to 1e+03."""
    prefixes = "", "k", "M", "G", "T", "P"
    power = next((n for n in range(len(prefixes)) if not number >= 999.5 * 1000**n), len(prefixes) - 1)
    return f"{number / 1000**power:.3g} {prefixes[power]}{unit}".rstrip()
