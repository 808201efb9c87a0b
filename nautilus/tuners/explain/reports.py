"""The results of `explain`, and how they are printed."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape

from nautilus.lang.ir.builtins import count
from nautilus.tuners.explain.page import page, table
from nautilus.tuners.results import format_seconds

NEAR = 1.25  # a time within this ratio of its floor leaves little to gain
NOTHING_WAS_RUN = " Nothing was run."
NARROW = "narrow accesses"  # a kind of loss that is always reported, for the roofline prices it too low
_WIDTH = 100
_NOTABLE = 0.05  # the share of a call's time from which a loss is reported
_LEAST = 1e-6  # seconds: the estimates cannot tell smaller losses
_MOST_LOSSES = 4  # that the text tells of
_MOST_NAMES = 3  # in a list, before the rest are counted
_MOST_IN_FULL, _MOST_IN_TABLE = 3, 8  # kernels; with more than the first, the text is a summary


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
        on_tensor_cores = f", and {scaled(self.tensor_operations)} on tensor cores" if self.tensor_operations else ""
        resident = f"{count(self.resident_blocks, 'block')} on a multiprocessor, limited by {self.resident_limit}"
        slowest = sorted((item for item in self.bounds.items() if item[1] > 0), key=lambda item: -item[1])
        rows = {
            "operations": [scaled(self.operations) + on_tensor_cores],
            "traffic": [", ".join(f"{level} {scaled(size, 'B')}" for level, size in self.traffic.items())],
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
        lines += map(_item, self.findings)
        return "\n".join(lines)


@dataclass(frozen=True)
class Loss:
    """One cause of the time that a call takes above its floor."""

    kind: str  # such as unfused, spills or few blocks
    subjects: tuple[str, ...]  # the stages, tensors or kernels that have it, the costliest first
    seconds: float  # estimated; losses may overlap, so they need not add up
    cause: str  # in words, for the first subject
    remedy: str  # empty if none is known
    detail: str = ""  # losses of one kind are told together if this is the same too

    @property
    def cost(self) -> str:
        return f"About {format_seconds(float(f'{self.seconds:.2g}'))}"

    def __str__(self) -> str:
        others = f"The same goes for {listed(self.subjects[1:])}." if self.subjects[1:] else ""
        return " ".join(filter(None, [self.cause, self.remedy, others]))


def largest(losses: Iterable[Loss], seconds: float) -> tuple[Loss, ...]:
    """Merges the losses that have one cause, and returns those that matter in a call of `seconds`, largest first."""
    merged: dict[tuple[str, str], Loss] = {}
    for loss in sorted((loss for loss in losses if loss.seconds >= _LEAST), key=lambda loss: -loss.seconds):
        first = merged.setdefault((loss.kind, loss.detail), replace(loss, seconds=0))
        subjects = tuple(dict.fromkeys((*first.subjects, *loss.subjects)))
        merged[loss.kind, loss.detail] = replace(first, subjects=subjects, seconds=first.seconds + loss.seconds)
    notable = (loss for loss in merged.values() if loss.seconds > _NOTABLE * seconds or loss.kind == NARROW)
    return tuple(sorted(notable, key=lambda loss: -loss.seconds))


@dataclass(frozen=True)
class Explanation:
    """The report on one call: the whole, and then a KernelReport for each launch."""

    kernel: str
    target: str
    card: str  # whose rates the estimates use
    dynamic: Mapping[str, int]  # the values that were taken for the dynamic sizes
    seconds: float  # estimated, of all the kernels
    measured_seconds: float | None  # by tuning on a GPU, for just this call
    floor_seconds: float  # each input read once and each output written once, or the arithmetic if that takes longer
    floor_limit: str  # memory, arithmetic, or launch if both take less than that
    floor_bytes: float
    workspace_bytes: int  # that a call allocates
    losses: tuple[Loss, ...]  # the largest first
    notes: tuple[str, ...]  # what would lower the floor, and what the estimate assumes
    kernels: tuple[KernelReport, ...]

    def __str__(self) -> str:
        return self.text()

    def text(self, full: bool = False) -> str:
        """The report as text. Unless it is `full`, many kernels are summed up in a table."""
        if full or len(self.kernels) <= _MOST_IN_FULL:
            return "\n\n".join([self.overview(full), *map(str, self.kernels)])
        slowest = self._slowest_first()
        rows = [("kernel", "time", "share", "limited by"), *map(self._row, slowest[:_MOST_IN_TABLE])]
        if rest := slowest[_MOST_IN_TABLE:]:
            seconds = sum(kernel.seconds for kernel in rest)
            rows.append((f"{len(rest)} more", format_seconds(seconds), f"{seconds / self.seconds:.0%}", ""))
        width = max(len(row[0]) for row in rows)
        lines = (f"  {name:{width}}  {time:>9}  {share:>5}  {limit}".rstrip() for name, time, share, limit in rows)
        more = "That is the slowest kernel. --full, or text(full=True), reports on all."
        return "\n\n".join([self.overview(), "\n".join(lines), str(slowest[0]), more])

    def overview(self, full: bool = False) -> str:
        """The opening of the report, which is about the whole call."""
        lines = [self._heading(), *(f"  {label:15}{text}" for label, text in self._figures())]
        lines += [_item(self._verdict(), "")]
        losses = self.losses if full else self.losses[:_MOST_LOSSES]
        lines += [_item(f"{loss.cost}: {loss}") for loss in losses]
        return "\n".join([*lines, *(_item(note, "") for note in self.notes), f"  {self._caution()}"])

    def html(self) -> str:
        """The full report, as one page that needs no network and runs no script."""
        losses = [(loss.cost, loss.kind, str(loss)) for loss in self.losses]
        details = (
            f"<details><summary>{escape(kernel.name)}</summary><pre>{escape(str(kernel))}</pre></details>"
            for kernel in self.kernels
        )
        parts = [
            f"<p>{escape(self._heading())}</p>",
            table(("", "The whole call"), [(label.capitalize(), text) for label, text in self._figures()]),
            f'<h2>Losses</h2><p class="result">{escape(self._verdict())}</p>',
            table(("Estimated", "Kind", "Cause and remedy"), losses) if losses else "",
            *(f"<p>{escape(note)}</p>" for note in (*self.notes, self._caution())),
            "<h2>Kernels</h2>",
            table(("Kernel", "Time", "Share", "Limited by"), map(self._row, self._slowest_first())),
            *details,
        ]
        return page(f"Explaining {self.kernel}", "\n".join(parts))

    def _heading(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.dynamic.items())
        at = f", at {sizes}" if sizes else ""
        return f"{self.kernel} for {self.target}{at}: {count(len(self.kernels), 'kernel')}"

    def _figures(self) -> list[tuple[str, str]]:
        work = {
            "memory": f"to move {scaled(self.floor_bytes, 'B')} once",
            "arithmetic": "for the arithmetic, at the card's peak rate",
            "launch": "to launch one kernel",
        }[self.floor_limit]
        rows = [
            ("floor", f"{format_seconds(self.floor_seconds)}, {work}"),
            ("estimate", format_seconds(self.seconds) + _ratio(self.seconds, self.floor_seconds)),
        ]
        if self.measured_seconds is not None:
            rows.append(("measured", f"{format_seconds(self.measured_seconds)}, by tuning"))
        return [*rows, ("workspace", scaled(self.workspace_bytes, "B") if self.workspace_bytes else "none")]

    def _verdict(self) -> str:
        if self.losses:
            return "The largest loss comes first:" if self.losses[1:] else "The largest loss:"
        is_near = self.seconds <= NEAR * self.floor_seconds
        return "It is near its floor, and has little to gain." if is_near else "No one loss stands out."

    def _caution(self) -> str:
        return f"Counts and times are estimates, for the rates of {self.card}.{NOTHING_WAS_RUN}"

    def _slowest_first(self) -> list[KernelReport]:
        return sorted(self.kernels, key=lambda kernel: -kernel.seconds)

    def _row(self, kernel: KernelReport) -> tuple[str, str, str, str]:
        return kernel.name, format_seconds(kernel.seconds), f"{kernel.seconds / self.seconds:.0%}", kernel.limit


def summary_of_calls(calls: Sequence[tuple[Explanation, int]]) -> str:
    """Prints the opening of the report on a model, from each distinct call and how often it is made."""
    seconds, floor = (sum(n * getattr(call, field) for call, n in calls) for field in ("seconds", "floor_seconds"))
    rows = {
        "floor": f"{format_seconds(floor)}, the sum of those of its calls",
        "estimate": format_seconds(seconds) + _ratio(seconds, floor),
    }
    losses = (replace(x, subjects=(call.kernel,), seconds=n * x.seconds) for call, n in calls for x in call.losses)
    lines = [f"The model makes {count(sum(n for _, n in calls), 'call')}, of which {len(calls)} differ"]
    lines += [f"  {label:15}{text}" for label, text in rows.items()]
    lines += [_item(f"{x.cost}, most in {x.subjects[0]}: {x}") for x in largest(losses, seconds)[:_MOST_LOSSES]]
    return "\n".join(lines)


def _ratio(seconds: float, floor: float) -> str:
    return f", {seconds / floor:,.1f} times the floor" if floor else ""


def _item(text: str, bullet: str = "- ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=f"  {bullet}", subsequent_indent=" " * (2 + len(bullet)))


def listed(names: Sequence[str]) -> str:
    """Joins names as in "A, B and C", and counts those beyond the first few."""
    shown = [*names[:_MOST_NAMES], f"{len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES + 1 else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def scaled(number: float, unit: str = "") -> str:
    """Prints three digits and an SI prefix. From 999.5 on, three digits would round to 1e+03."""
    prefixes = "", "k", "M", "G", "T", "P"
    power = next((n for n in range(len(prefixes)) if not number >= 999.5 * 1000**n), len(prefixes) - 1)
    return f"{number / 1000**power:.3g} {prefixes[power]}{unit}".rstrip()
