"""The stored form of a measured space: some hundreds of one workload's candidates, with their features and times.

A file is JSON, compressed with xz. It holds all that a replay or a model needs, and so outlives its compiler.
"""

import json
import lzma
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Annotated

import msgspec

from nautilus.errors import TuningError
from nautilus.runtime.files import write_atomically
from nautilus.targets import Card
from nautilus.tuners.protocol import Candidate, Failure, Hole, Outcome, Sketch
from nautilus.tuners.records import stored_json

FORMAT = 1
SUFFIX = ".json.xz"

_Time = Annotated[float, msgspec.Meta(ge=1e-18, lt=1e18)]  # seconds; times are divided by one another
_Value = int | bool | str


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    origin: str  # default, random, near (one of the fastest at the time), or `from` and whose winner it was
    features: Mapping[str, float]
    outcome: Outcome
    again: float | None = None  # the median of later timings, which the fastest get, in turns
    registers: int | None = None  # from ptxas
    spill_bytes: int | None = None


@dataclass(frozen=True)
class Recording:
    workload: str
    family: str  # workloads that are so alike that a model must not be tested on one after training on another
    target: str
    card: Card
    sketches: tuple[Sketch, ...]
    default: Candidate
    entries: tuple[Entry, ...]
    transfers: Mapping[str, Candidate]  # what the winners of other workloads come to here

    @cached_property
    def times(self) -> dict[Candidate, float]:
        """The best knowledge of each time. The later timings are of a warmer card, so they are scaled to the first."""
        timed = [(e.candidate, e.outcome.seconds, e.again) for e in self.entries if e.outcome.seconds]
        scale = statistics.median([first / again for _, first, again in timed if again] or [1])
        return {candidate: again * scale if again else first for candidate, first, again in timed}


def write_recording(recording: Recording, folder: Path) -> Path:
    names = sorted({name for entry in recording.entries for name in entry.features})

    def plain(candidate: Candidate) -> list[object]:
        return [candidate.sketch, *(value for _, value in candidate.values)]

    def short(number: float | None) -> float | None:
        return None if number is None else float(f"{number:.5g}")

    entries = recording.entries
    data = {
        "format": FORMAT,
        **{name: getattr(recording, name) for name in ("workload", "family", "target")},
        "card": asdict(recording.card),
        "sketches": {s.name: {hole.name: hole.choices for hole in s.holes} for s in recording.sketches},
        "default": plain(recording.default),
        "transfers": {name: plain(candidate) for name, candidate in recording.transfers.items()},
        "candidates": [plain(entry.candidate) for entry in entries],
        "origins": [entry.origin for entry in entries],
        "seconds": [short(entry.outcome.seconds) for entry in entries],
        "failures": [entry.outcome.failure for entry in entries],
        "again": [short(entry.again) for entry in entries],
        "registers": [entry.registers for entry in entries],
        "spill_bytes": [entry.spill_bytes for entry in entries],
        "features": {name: [short(entry.features.get(name)) for entry in entries] for name in names},
    }
    path = folder / f"{recording.workload}{SUFFIX}"
    write_atomically(path, lzma.compress(json.dumps(data, separators=(",", ":")).encode()))
    return path


def read_recording(path: Path) -> Recording:
    try:
        return _parse(stored_json.decoded(stored_json.unpacked(stored_json.read_stored(path))))
    except (OSError, ValueError, OverflowError) as error:
        raise TuningError(f"cannot read the measured space {path}: {error}") from None


def read_recordings(folder: Path) -> list[Recording]:
    if paths := sorted(folder.glob(f"*{SUFFIX}")):
        return [read_recording(path) for path in paths]
    raise TuningError(f"there is no measured space in {folder}", hint="benchmarks/record_spaces.py makes them on a GPU")


@dataclass(frozen=True)
class _File:
    """The lists from `candidates` on, and each feature, have an item for each candidate."""

    workload: str
    family: str
    target: str
    card: Card
    sketches: dict[str, dict[str, list[_Value]]]
    default: list[_Value]  # a candidate is its sketch, and then the value of each hole
    transfers: dict[str, list[_Value]]
    candidates: list[list[_Value]]
    origins: list[str]
    seconds: list[_Time | None]
    failures: list[Failure | None]
    again: list[_Time | None]
    registers: list[int | None]
    spill_bytes: list[int | None]
    features: dict[str, list[float | None]]


def _parse(data: object) -> Recording:
    file = stored_json.parsed(data, _File, FORMAT)

    def candidate(plain: list[_Value]) -> Candidate:
        holes = file.sketches.get(str(plain[0])) if plain else None
        values = tuple(zip(holes or (), plain[1:], strict=False))
        if holes is None or len(plain) != len(holes) + 1 or any(value not in holes[hole] for hole, value in values):
            raise ValueError("one of its candidates is of none of its sketches")
        return Candidate(str(plain[0]), values)

    msgspec.convert(file.features.get("seconds"), list[stored_json.Seconds])  # every candidate has an estimate
    rows = zip(*file.features.values(), strict=True)
    features = [{name: x for name, x in zip(file.features, row, strict=True) if x is not None} for row in rows]
    outcomes = starmap(Outcome, zip(file.seconds, file.failures, strict=True))
    columns = map(candidate, file.candidates), file.origins, features, outcomes, file.again
    entries = tuple(starmap(Entry, zip(*columns, file.registers, file.spill_bytes, strict=True)))
    if not any(entry.outcome.seconds for entry in entries):
        raise ValueError("none of its candidates has a time")
    sketches = tuple(
        Sketch(name, tuple(Hole(hole, tuple(choices)) for hole, choices in holes.items()))
        for name, holes in file.sketches.items()
    )
    transfers = {name: candidate(plain) for name, plain in file.transfers.items()}
    about = file.workload, file.family, file.target, file.card
    return Recording(*about, sketches, candidate(file.default), entries, transfers)
