"""`nautilus records`: listing, exporting and merging tuning records."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nautilus.cli.options import Json
from nautilus.cli.output import finish, reporting, table, warn
from nautilus.errors import TuningError

if TYPE_CHECKING:
    from nautilus.tuners.records.format import Record

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List, export and merge tuning records.")

KernelFilter = Annotated[str | None, typer.Option("--kernel", metavar="NAME", help="Only the records of this def.")]
CardFilter = Annotated[
    str | None, typer.Option("--card", metavar="TEXT", help="Only the records of GPUs whose name holds this.")
]
Measured = Annotated[bool, typer.Option("--measured", help="Leave out the estimates.")]


@app.command("list")
def show(
    sources: Annotated[
        list[Path] | None, typer.Argument(metavar="[SOURCE]...", help="Files or folders; by default what calls use.")
    ] = None,
    kernel: KernelFilter = None,
    card: CardFilter = None,
    measured: Measured = False,
    as_json: Json = False,
) -> None:
    """List tuning records."""
    from nautilus.runtime.cache import records_dir
    from nautilus.tuners.records.format import as_data
    from nautilus.tuners.results import format_seconds

    with reporting(as_json):
        records, faults = _read(sources, kernel, card, measured)
        records.sort(key=lambda r: (r.key.kernel, [*r.key.types.values()], [*r.key.sizes.values()], r.key.card))
        rows = [
            (
                record.key.kernel,
                ",".join(dict.fromkeys(record.key.types.values())),
                ",".join(f"{name}={size}" for name, size in record.key.sizes.items()),
                record.key.target,
                record.key.card,
                f"{format_seconds(record.seconds)} ({'measured' if record.measured else 'estimated'})",
                record.key.name,
            )
            for record in records
        ]
        places = ", ".join(map(str, sources or [records_dir()]))
        text = table([("kernel", "types", "sizes", "target", "card", "time", "name"), *rows])
        facts = {"records": [{"name": record.key.name, **as_data(record)} for record in records], "skipped": faults}
        finish(as_json, facts, text if rows else f"no such records in {places}")


@app.command()
def export(
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION", help="A bundle, ending in .json, or a folder.")],
    kernel: KernelFilter = None,
    card: CardFilter = None,
    measured: Measured = False,
    as_json: Json = False,
) -> None:
    """Add the records that calls use to a bundle or a folder."""
    from nautilus.runtime.cache import records_dir

    with reporting(as_json):
        records, faults = _read(None, kernel, card, measured)
        if not records:
            raise TuningError(f"there are no such records in {records_dir()}", hint="`nautilus records list` shows all")
        _merge(destination, records, faults, as_json, 0)


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Records, bundles or folders.")],
    into: Annotated[
        Path | None, typer.Option("--into", metavar="PATH", help="A bundle or a folder; by default what calls use.")
    ] = None,
    kernel: KernelFilter = None,
    card: CardFilter = None,
    measured: Measured = False,
    as_json: Json = False,
) -> None:
    """Add records to those that calls use. For each call and GPU, a measured one wins, and then the faster."""
    from nautilus.runtime.cache import records_dir

    with reporting(as_json):
        records, faults = _read(sources, kernel, card, measured)
        if not records:
            raise TuningError(f"there are no such records in {', '.join(map(str, sources))}")
        _merge(into or records_dir(), records, faults, as_json, 1 if faults else 0)


def _read(
    sources: list[Path] | None, kernel: str | None, card: str | None, measured: bool
) -> tuple[list[Record], list[str]]:
    """Returns the records in the sources that pass the filters, and a message for each file that was skipped."""
    from nautilus.runtime.cache import records_dir
    from nautilus.tuners.records.bundles import read_records

    found = [read_records(source) for source in sources or ()]
    if not sources and records_dir().is_dir():
        found = [read_records(records_dir(), deep=False)]
    faults = [fault for part in found for fault in part.faults]
    for fault in faults:
        warn(f"skipped {fault}")

    def passes(record: Record) -> bool:
        is_of_card = (card or "").lower() in record.key.card.lower()
        return kernel in (None, record.key.kernel) and is_of_card and (record.measured or not measured)

    return [record for part in found for record in part.records if passes(record)], faults


def _merge(destination: Path, records: list[Record], faults: list[str], as_json: bool, status: int) -> None:
    from nautilus.tuners.records.bundles import merge_into

    merged = merge_into(destination, records)
    text = f"{destination}: {merged.added} added, {merged.replaced} replaced, {merged.kept} kept as they were"
    finish(as_json, {"destination": str(destination), **asdict(merged), "skipped": faults}, text, status)
