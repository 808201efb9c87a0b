"""Sets of tuning records, as users move them about: a folder of them, or a bundle of many in one file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nautilus.errors import TuningError
from nautilus.runtime.files import locked, write_atomically
from nautilus.tuners.records.format import FORMAT, Record, as_data, as_file, parse_record
from nautilus.tuners.records.stored_json import decoded, parsed, read_stored


@dataclass(frozen=True)
class _Bundle:
    records: list[object]  # each is parsed alone, so that a damaged one loses no other


@dataclass(frozen=True)
class Found:
    """The records that were read from a source."""

    records: list[Record] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # for each file or entry that could not be read


@dataclass(frozen=True)
class Merged:
    """How many records a merge added, replaced and left alone."""

    added: int
    replaced: int
    kept: int  # the destination's own was the same, or better


def read_records(source: Path, *, deep: bool = True) -> Found:
    """Reads a record, a bundle, or a folder of either; if `deep`, the folders in it too."""
    if not source.exists():
        raise TuningError(f"there is no file or folder {source}")
    found = Found()
    paths = sorted(source.glob("**/*.json" if deep else "*.json")) if source.is_dir() else [source]
    for path in paths:
        try:
            entries = list(_entries(path))
        except (OSError, ValueError) as error:
            found.faults.append(f"{path}: {getattr(error, 'strerror', None) or error}")
            continue
        for place, data in entries:
            try:
                found.records.append(parse_record(data))
            except ValueError as error:
                found.faults.append(f"{place}: {error}")
    return found


def _entries(path: Path) -> Iterator[tuple[str, object]]:
    """Yields the JSON of each record in a file, with its place for messages."""
    data = decoded(read_stored(path))
    if isinstance(data, dict) and isinstance(data.get("records"), list):
        entries = parsed(data, _Bundle, FORMAT).records
        yield from ((f"{path}, record {number}", entry) for number, entry in enumerate(entries, 1))
    else:
        yield str(path), data


def _rank(record: Record) -> tuple[bool, float, str]:
    """Sorts measurements before estimates, and then by time. The text decides a tie, so order never matters."""
    return not record.measured, record.seconds, json.dumps(as_data(record), sort_keys=True)


def best_of(records: Iterable[Record]) -> dict[str, Record]:
    """Keeps the best record for each key, by the key's name. The GPU is in the key, so two GPUs never compete."""
    return dict(sorted({record.key.name: record for record in sorted(records, key=_rank, reverse=True)}.items()))


def bundle_text(records: Iterable[Record]) -> str:
    """Prints a bundle. The same records always give the same text, so a committed bundle has small diffs."""
    entries = [as_data(record) for record in best_of(records).values()]
    return json.dumps({"format": FORMAT, "records": entries}, indent=1, ensure_ascii=False) + "\n"


def merge_into(destination: Path, records: Iterable[Record]) -> Merged:
    """Adds records to a bundle, whose name ends in .json, or to a folder. It loses only records that are beaten."""
    is_bundle = destination.suffix == ".json" and not destination.is_dir()
    with locked(destination.resolve().parent if is_bundle else destination):
        return _merge(destination, best_of(records), is_bundle)


def _merge(destination: Path, new: Mapping[str, Record], is_bundle: bool) -> Merged:
    if is_bundle:
        old = _readable(destination)
    elif destination.exists() and not destination.is_dir():
        raise TuningError(f"{destination} is not a folder", hint="the name of a bundle ends in .json")
    else:
        old = [record for name in new for record in _readable(destination / f"{name}.json")]
    before, after = best_of(old), best_of([*old, *new.values()])
    changed = [name for name in new if after[name] != before.get(name)]
    if is_bundle:
        _write(destination, bundle_text(after.values()).encode())
    else:
        for name in changed:
            _write(destination / f"{name}.json", as_file(after[name]))
    replaced = len(before.keys() & changed)
    return Merged(len(changed) - replaced, replaced, len(new) - len(changed))


def _readable(path: Path) -> list[Record]:
    """Reads a file that is about to be replaced, and raises if any of it cannot be read and so would be lost."""
    found = read_records(path) if path.exists() else Found()
    if found.faults:
        raise TuningError(f"nothing was written, for this would be lost: {found.faults[0]}", hint="move or delete it")
    return found.records


def _write(path: Path, data: bytes) -> None:
    try:
        write_atomically(path.resolve(), data, is_users=True)
    except OSError as error:
        raise TuningError(f"cannot write to {path}: {error.strerror or error}") from None
