"""Keeps the record of a search up to date, so that an interruption, even `kill -9`, loses no winner."""

from collections.abc import Mapping

from nautilus.codegen.lower import lower
from nautilus.errors import NautilusError
from nautilus.runtime.files import locked
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.protocol import Candidate
from nautilus.tuners.records.choose import schedule_of
from nautilus.tuners.records.format import Record, read_record, remove_record, write_record
from nautilus.tuners.records.lookup import key_of, nearest_records
from nautilus.tuners.records.transfer import candidates_of, similar_candidates
from nautilus.tuners.search.loop import Search
from nautilus.tuners.space import SearchSpace


class Checkpoint:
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
        """Stores the new record, unless another search's is better. Gives the one that is stored."""
        with locked(self.key.path.parent):
            if (found := read_record(self.key)) != self._stored:  # a search or a merge beside this one wrote it
                self._old = self._stored = found
            chosen = self._old if new is None or self._old_stands(new, search) else new
            if chosen is None and self._stored:
                remove_record(self.key)  # the only candidate with a time has been found wrong
            elif chosen and chosen != self._stored:
                write_record(chosen)
        self._stored = chosen
        return chosen

    def _old_stands(self, new: Record, search: Search) -> bool:
        """Times of different days do not compare well, so they decide only if the old winner was not tried again."""
        old = self._old
        if old is None or not old.measured:
            return False
        if new.measured and (new.seconds <= old.seconds or self._was_tried(old, search)):
            return False
        if old.schedule not in self._legal:
            self._legal[old.schedule] = self._is_legal(old)
        return self._legal[old.schedule]

    def _was_tried(self, record: Record, search: Search) -> bool:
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
