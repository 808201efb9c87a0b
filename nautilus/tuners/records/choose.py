"""Chooses the schedule of a call: its tuning record's, else that of a record for other sizes, else the default."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from nautilus.codegen.lower import lower
from nautilus.codegen.module import Module
from nautilus.errors import NautilusError, ScheduleError
from nautilus.lang.syntax.parser import parse_schedules
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.select import check_blocks, has_options_for, schedule_in
from nautilus.tuners.cost.forest import Forest, pretrained
from nautilus.tuners.protocol import BareSpace, Candidate
from nautilus.tuners.records.format import Record
from nautilus.tuners.records.lookup import ChosenSchedule, Lookup
from nautilus.tuners.records.transfer import candidates_of
from nautilus.tuners.search.feature_space import Analyzer, FeatureSpace
from nautilus.tuners.space import SearchSpace

_TOLERANCE = 1.2  # a record from other sizes serves unless it is estimated to be this much slower than the default
_CLEARLY_FASTER = 0.95  # of the default's predicted time: a smaller gain is within the model's error


def choose(
    problem: Problem, partial: Schedule, lookup: Lookup, lower: Callable[[Problem, Schedule], Module] = lower
) -> tuple[ChosenSchedule, Module]:
    """Returns the first schedule that `lower` accepts, and its code. Records are tried before the default.

    Tiles are shaped for the values of the dynamic sizes in the lookup's key. A size with no value there takes that of
    the nearest record, if it is in the lookup's range.
    """
    for record in lookup.exact:
        try:
            schedule = schedule_of(record, problem)
            return ChosenSchedule(schedule, record.schedule, record), lower(problem, schedule)
        except NautilusError as error:
            message = f"the tuning record {record.key.path} is skipped: {error.message}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def lowered(candidate: Candidate, borrowed_from: Record | None = None) -> tuple[ChosenSchedule, Module]:
        schedule, is_borrowed = space.schedule(candidate), borrowed_from is not None
        chosen = ChosenSchedule(schedule, print_schedule(schedule, problem), borrowed_from, is_borrowed)
        return chosen, lower(problem, schedule)

    forest = _guiding_trees(problem.target.name)
    theirs = lookup.others[0].key.sizes if lookup.others else {}
    typical = {name: value for name, value in theirs.items() if value in lookup.within[name]} | dict(lookup.key.sizes)
    space = FeatureSpace(Analyzer(problem, partial, typical)) if forest else SearchSpace(problem, partial, typical)
    for candidate, borrowed_from in _better_than_default(space, lookup.others, problem.target.name):
        with suppress(ScheduleError):
            return lowered(candidate, borrowed_from)
    return lowered(space.default)


def _guiding_trees(target: str) -> Forest | None:
    """Returns a target's pretrained trees, if they chose better defaults than the roofline on held-out kernels."""
    forest = pretrained(target)
    return forest if forest and forest.guides_calls else None


def _better_than_default(
    space: SearchSpace, records: list[Record], target: str
) -> Iterator[tuple[Candidate, Record | None]]:
    """Yields the candidates to try first: those of records for other sizes, then the default's best neighbour."""
    for candidate, record in candidates_of(records, space).items():
        if space.estimate(candidate) <= _TOLERANCE * space.estimate(space.default):
            yield candidate, record
    yield untuned(space, target), None


def untuned(space: SearchSpace, target: str) -> Candidate:
    """Returns the candidate for a call that has no tuning record: the default, or a better neighbour of it.

    Looking at neighbours takes time, so it is done only for targets on which measurements have shown a gain. Those are
    the ones with a pretrained model.
    """
    has_measured_spaces = pretrained(target) is not None
    if not (has_measured_spaces and space.local_trials):
        return space.default
    return preferred(space, _guiding_trees(target), space.local_trials)


def preferred(space: BareSpace, forest: Forest | None, most: int) -> Candidate:
    """Returns the default, or a neighbour that is predicted to be clearly faster.

    The prediction is the roofline's, corrected by `forest` if there is one. It evaluates at most `most` neighbours,
    since a first call is waiting, and only of the default's sketch, since estimates of different sketches compare
    poorly.
    """
    others = [other for other in space.neighbours(space.default) if other.sketch == space.default.sketch][:most]
    near = [space.default, *(other for other in others if not space.violations(other))]
    times = np.array([space.estimate(c) for c in near])
    if forest:
        times *= np.exp(forest([space.features(c) for c in near]))
    return near[int(times.argmin())] if times.min() < _CLEARLY_FASTER * times[0] else space.default


def schedule_of(record: Record, problem: Problem) -> Schedule:
    """Parses a record's schedule. Raises a NautilusError if it does not serve the problem, as after an edit."""
    blocks = parse_schedules(record.schedule, record.key.path.name)
    check_blocks(blocks)
    schedule = schedule_in(next((block for block in blocks if has_options_for(block, problem)), None), problem)
    if not schedule.as_written:
        raise ScheduleError("it has no completed schedule for this call")
    return schedule
