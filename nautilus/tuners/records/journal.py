"""The outcomes of a search that has not ended, so that the next one need not measure them again, nor hang on them.

Each line is one JSON object. A search that ends removes its journal: the times of different days do not compare well.
"""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nautilus.tuners.protocol import BareSpace, Candidate, Outcome
from nautilus.tuners.records import stored_json
from nautilus.tuners.results import Trial

FORMAT = 1
_Costly = Literal["serialized", "wrong", "crashed", "timeout"]  # the other failures are found again at once
_COSTLY = get_args(_Costly)


@dataclass(frozen=True)
class _Line:
    sketch: str
    values: dict[str, int | bool | str]
    failure: _Costly | None
    seconds: stored_json.Seconds | None = None
    detail: str = ""


class Journal:
    def __init__(self, path: Path, space: BareSpace) -> None:
        self._path = path
        self._written: dict[Candidate, Outcome] = {}
        self.outcomes = _read(path, space)  # from earlier searches, fastest first

    def add(self, trials: Iterable[Trial]) -> None:
        """Appends what is new, or overruled. If the disk refuses, the record's writer warns of it."""
        new = {
            trial.candidate: trial.outcome
            for trial in trials
            if trial.outcome.failure in (None, *_COSTLY) and self._written.get(trial.candidate) != trial.outcome
        }
        if not new:
            return
        self._written |= new
        entries = (
            {"format": FORMAT, "sketch": candidate.sketch, "values": dict(candidate.values), **vars(outcome)}
            for candidate, outcome in new.items()
        )
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("".join(f"\n{json.dumps(entry)}" for entry in entries))  # the last line may be cut short

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def _read(path: Path, space: BareSpace) -> dict[Candidate, Outcome]:
    """Passes over lines that are damaged, or that name no feasible candidate of this space."""
    try:
        lines = stored_json.read_stored(path).splitlines()
    except (OSError, ValueError):
        return {}
    sketches, outcomes = {sketch.name for sketch in space.sketches}, {}
    for line in lines:
        with suppress(ValueError):
            entry = stored_json.parsed(stored_json.decoded(line), _Line, FORMAT)
            if entry.sketch not in sketches:
                continue
            candidate = space.candidate(entry.sketch, entry.values)
            if dict(candidate.values) != entry.values or space.violations(candidate):
                continue
            if entry.failure:
                outcomes[candidate] = Outcome(None, entry.failure, entry.detail)
            elif entry.seconds is not None:
                outcomes[candidate] = Outcome(entry.seconds)
    return dict(sorted(outcomes.items(), key=lambda item: math.inf if item[1].failure else item[1].seconds or 0))
