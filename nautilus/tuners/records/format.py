"""The stored form of tuning records: one JSON file a record, with nothing of the machine's paths in it."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from nautilus.runtime.cache import cache_dir, records_dir, write_or_warn
from nautilus.tuners.records import stored_json

FORMAT = 1


@dataclass(frozen=True)
class Key:
    """What a record is for. A folder holds one record for each."""

    kernel: str
    outline: str  # a digest of the stages and their operations, which is the same at all sizes
    written: str  # the user's partial schedule
    types: Mapping[str, str]  # of each input and output
    layout: Mapping[str, str]  # the order of each one's axes in memory
    math: str
    target: str
    card: str
    fingerprint: str  # of the algorithm, at its static sizes
    views: Mapping[str, str]  # strides and alignment
    sizes: Mapping[str, int | bool]  # static sizes, constants, and the values that dynamic sizes had

    @property
    def family(self) -> str:
        """A name that records share if they differ only in sizes, strides or GPU, so that their choices carry over."""
        digest = _digest([self.outline, self.written, self.types, self.layout, self.math, self.target])
        return f"{re.sub(r'[^A-Za-z0-9_]', '_', self.kernel)[:40]}-{digest}"

    @property
    def name(self) -> str:
        return f"{self.family}-{_digest(asdict(self))}"

    @property
    def path(self) -> Path:
        return records_dir() / f"{self.name}.json"

    @property
    def journal_path(self) -> Path:
        return cache_dir() / "searches" / f"{self.name}.jsonl"


@dataclass(frozen=True)
class Record:
    """The winner of a search."""

    key: Key
    schedule: str  # completed, as .nau text
    sketch: str  # with `values`, the candidate that gave the schedule
    values: Mapping[str, int | bool | str]
    seconds: stored_json.Seconds
    measured: bool

    @property
    def provenance(self) -> str:
        """Where its time comes from, in words."""
        return f"measured on {self.key.card}" if self.measured else "estimated"


_unsaved: dict[Path, Record] = {}  # what the disk refused still serves this process


def as_data(record: Record) -> dict[str, object]:
    return {"format": FORMAT, **asdict(record)}


def as_file(record: Record) -> bytes:
    return f"{json.dumps(as_data(record), indent=1, ensure_ascii=False)}\n".encode()


def write_record(record: Record) -> None:
    """Stores a record. If the disk refuses, it warns, and the record serves this process alone."""
    _unsaved[record.key.path] = record
    if write_or_warn(record.key.path, as_file(record)):
        del _unsaved[record.key.path]


def remove_record(key: Key) -> None:
    _unsaved.pop(key.path, None)
    with suppress(OSError):
        key.path.unlink()


def read_record(key: Key) -> Record | None:
    return next((record for record in _read_files(key.path.name, warns=False) if record.key == key), None)


def read_family(key: Key) -> list[Record]:
    """Reads the records of the key's family, and warns of those that it cannot."""
    return [record for record in _read_files(f"{key.family}-*.json", warns=True) if record.key.family == key.family]


def read_others(key: Key) -> list[Record]:
    """Reads the records of all other families, and passes silently over those that it cannot."""
    return [record for record in _read_files("*-*-*.json", warns=False) if record.key.family != key.family]


def _read_files(pattern: str, warns: bool) -> list[Record]:
    try:
        paths = sorted(records_dir().glob(pattern))
    except OSError:
        paths = []
    records = {}
    for path in paths:
        try:
            records[path] = parse_record(stored_json.decoded(stored_json.read_stored(path)))
        except (OSError, ValueError) as error:
            if warns:
                warnings.warn(f"the tuning record {path} is skipped: {error}", RuntimeWarning, stacklevel=1)
    records |= {path: record for path, record in _unsaved.items() if path.parent == records_dir()}
    return list(records.values())


def parse_record(data: object) -> Record:
    """Makes a record from decoded JSON, or raises a ValueError."""
    record = stored_json.parsed(data, Record, FORMAT)
    as_file(record)  # JSON can spell half of a character, which could not be written again
    return record


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
