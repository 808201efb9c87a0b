"""Keeps a search's best record and its outcomes on disk, so that an interruption, even `kill -9`, loses neither."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nautilus.codegen.lower import lower
from nautilus.errors import NautilusError
from nautilus.runtime.files import locked
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.protocol import BareSpace, Candidate, Outcome
from nautilus.tuners.records import stored_json
from nautilus.tuners.records.choose import schedule_of
from nautilus.tuners.records.format import Record, read_record, remove_record, write_record
from nautilus.tuners.records.lookup import key_of, nearest_records
from nautilus.tuners.records.transfer import candidates_of, similar_candidates
from nautilus.tuners.results import Trial
from nautilus.tuners.search.loop import Search
from nautilus.tuners.space import SearchSpace

_JOURNAL_FORMAT = 1
_Costly = Literal["serialized", "wrong", "crashed", "timeout"]  # the other failures are found again at once
_COSTLY = get_args(_Costly)


class Checkpoint:
    """Finds the records that a search starts from, and keeps the search's own record up to date."""

    def __init__(
        self, problem: Problem, partial: Schedule, sizes: Mapping[str, int], space: SearchSpace, measured: bool
    ) -> None:
        self._problem, self._space, self._measured = problem, space, measured
        self.key = key_of(problem, partial, sizes)
        records = nearest_records(self.key)
        self.earlier = list(candidates_of(records, space))  # a search starts from these
        self.similar = {c: r for c, r in similar_candidates(self.key, space).items() if c not in self.earlier}
        self._legal: dict[str, bool] = {}  # for each schedule that was read back
        self._old = self._stored = next((record for record in records if record.key == self.key), None)

    def record(self, candidate: Candidate, seconds: float) -> Record:
        return Record(
            self.key, self._text(candidate), candidate.sketch, dict(candidate.values), seconds, self._measured
        )

    def keep(self, new: Record | None, search: Search) -> Record | None:
        """Stores the new record, unless another search's is better. Returns the one that is stored."""
        with locked(self.key.path.parent):
            if (found := read_record(self.key)) != self._stored:  # a search or a merge beside this one wrote it
                self._old = self._stored = found
            chosen = self._old if new is None or self._prefers_old(new, search) else new
            if chosen is None and self._stored:
                remove_record(self.key)  # the only candidate with a time has been found wrong
            elif chosen and chosen != self._stored:
                write_record(chosen)
        self._stored = chosen
        return chosen

    def _prefers_old(self, new: Record, search: Search) -> bool:
        """Whether the earlier record should stay.

        Times of different days do not compare well, so they decide only if the old winner was not tried again.
        """
        old = self._old
        if old is None or not old.measured:
            return False
        if new.measured and (new.seconds <= old.seconds or self._was_tried(old, search)):
            return False
        if old.schedule not in self._legal:
            self._legal[old.schedule] = self._is_legal(old)
        return self._legal[old.schedule]

    def _was_tried(self, record: Record, search: Search) -> bool:
        """Whether this search has an outcome for the record's schedule."""
        candidates = (*self.earlier, *candidates_of([record], self._space))
        return any(search.outcome(c) and self._text(c) == record.schedule for c in candidates)

    def _is_legal(self, record: Record) -> bool:
        try:
            lower(self._problem, schedule_of(record, self._problem))
        except NautilusError:
            return False
        return True

    def _text(self, candidate: Candidate) -> str:
        return print_schedule(self._space.schedule(candidate), self._problem)


@dataclass(frozen=True)
class _Line:
    sketch: str
    values: dict[str, int | bool | str]
    failure: _Costly | None
    seconds: stored_json.Seconds | None = None
    detail: str = ""


class Journal:
    """Logs the outcomes of a running search, so that a resumed one need not measure them again, nor hang on them.

    Each line is one JSON object. A search that ends removes its journal: the times of different days do not compare
    well.
    """

    def __init__(self, path: Path, space: BareSpace) -> None:
        self._path = path
        self._written: dict[Candidate, Outcome] = {}
        self.outcomes = _read_journal(path, space)  # from earlier searches, fastest first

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
            {"format": _JOURNAL_FORMAT, "sketch": candidate.sketch, "values": dict(candidate.values), **vars(outcome)}
            for candidate, outcome in new.items()
        )
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("".join(f"\n{json.dumps(entry)}" for entry in entries))  # the last line may be cut short

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def _read_journal(path: Path, space: BareSpace) -> dict[Candidate, Outcome]:
    """Reads the outcomes, fastest first. It skips lines that are damaged or name no feasible candidate."""
    try:
        lines = stored_json.read_stored(path).splitlines()
    except (OSError, ValueError):
        return {}
    sketches, outcomes = {sketch.name for sketch in space.sketches}, {}
    for line in lines:
        with suppress(ValueError):
            entry = stored_json.parsed(stored_json.decoded(line), _Line, _JOURNAL_FORMAT)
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
