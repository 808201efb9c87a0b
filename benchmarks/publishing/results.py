"""The published results: a file for each suite in benchmarks/results, with a line for each row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

import frontier_rows.catalog
import rows
from cliff_finder.catalog import DRAWN_TYPES, drawn_names
from cliff_finder.named import NAMED
from model_rows import MODELS
from polybench_cases.catalog import CASES

from nautilus.runtime.files import write_atomically

#: Take a new seed once a rule of the compiler has been made with a program of this draw in view.
DRAW_SEED, DRAW_COUNT = 13, 200
DRAWN = drawn_names(DRAW_COUNT, DRAW_SEED, DRAWN_TYPES)

#: The names of the rows that are published, for each suite.
PUBLISHED = {
    "libraries": list(rows.ROWS),
    "frontier": list(frontier_rows.catalog.ROWS),
    "polybench": list(CASES),
    "cliffs": [*NAMED, *DRAWN],
    "models": list(MODELS),
}
_DIGITS = 5  # significant ones, which is more than any page shows


class PublishError(Exception):
    """Results or a page that cannot be published, and why."""


@dataclass(frozen=True)
class Measurement:
    """What one run found for one row. A ratio is the best peer's time over ours, and None is not measured."""

    card: str
    failure: str = ""  # why the row has no time
    seconds: float | None = None  # untuned
    ratio: float | None = None
    tuned_seconds: float | None = None
    tuned_ratio: float | None = None
    tuning_seconds: float | None = None
    peer: str = ""
    skipped_peers: str = ""
    floor_seconds: float | None = None
    eager_seconds: float | None = None
    peak_bytes: float | None = None
    peer_peak_bytes: float | None = None
    error: float | None = None
    eager_error: float | None = None

    @property
    def final_seconds(self) -> float | None:
        """The tuned time if there is one, and otherwise the untuned."""
        return self.tuned_seconds or self.seconds

    @property
    def final_ratio(self) -> float | None:
        """The tuned ratio if there is one, and otherwise the untuned."""
        return self.tuned_ratio or self.ratio


Measurements = Mapping[str, Measurement]  # by row
Results = Mapping[str, Measurements]  # by suite


def read_results(folder: Path) -> dict[str, dict[str, Measurement]]:
    """Reads each suite's file. A row that is no longer published is left out."""
    results = {}
    for suite, names in PUBLISHED.items():
        path = folder / f"{suite}.json"
        try:
            stored = json.loads(path.read_bytes())
            results[suite] = {name: Measurement(**stored[name]) for name in names if name in stored}
        except (OSError, ValueError, TypeError) as error:
            raise PublishError(f"cannot read {path}: {error}") from error
    return results


def write_results(folder: Path, results: Results) -> None:
    """Writes a line for each row, in a fixed order, so that a diff shows just the rows that were measured again."""
    for suite, names in PUBLISHED.items():
        lines = (f'"{name}": {json.dumps(_stored(results[suite][name]))}' for name in names if name in results[suite])
        write_atomically(folder / f"{suite}.json", ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def _stored(measurement: Measurement) -> dict[str, object]:
    values = {x.name: value for x in fields(measurement) if (value := getattr(measurement, x.name)) != x.default}
    return {key: value if isinstance(value, str) else float(f"{value:.{_DIGITS}g}") for key, value in values.items()}
