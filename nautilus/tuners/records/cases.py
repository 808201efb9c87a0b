"""Divides the values of the dynamic sizes into cases, each of which gets a schedule of its own.

The boundaries come from the `when` ranges of the user's schedules, from the size classes, and from the sizes that were
tuned.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from nautilus.lang.syntax.schedule_ast import ScheduleBlock
from nautilus.schedule.alignment import Aligned, narrowed
from nautilus.schedule.problem import UNKNOWN_EXTENT, Problem
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.select import ranked, schedule_in, sizes_of
from nautilus.schedule.size_classes import SizeClass, classed_sizes, size_classes
from nautilus.schedule.size_sets import ALL_SIZES, SizeRange, SizeSet
from nautilus.tuners.records.format import Record
from nautilus.tuners.records.lookup import Lookup, key_of

_MOST_FOREIGN = 4  # tuned sizes that get a case when their records are for another version, such as with fixed sizes

Point = dict[str, int]  # a value for each dynamic size
Blocks = Callable[[Problem], Sequence[ScheduleBlock]]  # gives those of the file that may serve a version


@dataclass(frozen=True)
class Case:
    """A set of values of the dynamic sizes, with the partial schedule and the tuning records that apply to it."""

    ranges: SizeSet
    aligned: Aligned | None  # if it is for rows of whole vectors only
    base: Problem  # the aligned version or else the general one, which is what records are for
    partial: Schedule
    lookup: Lookup
    is_asked_for: bool  # by a range in the file, or by tuning
    tuned: tuple[Record, ...] = ()  # those for the one point that the case lies around, the best first

    @property
    def sizes(self) -> SizeSet:
        """The sizes that it serves, unless an earlier case does."""
        return self.ranges & self.aligned.sizes if self.aligned else self.ranges

    @property
    def problem(self) -> Problem:
        return narrowed(self.base, self.sizes)


def cases_of(
    general: Problem,
    aligned: Aligned | None,
    blocks: Blocks,
    in_classes: bool = True,
    typical: Mapping[str, int] | None = None,
) -> list[Case]:
    """Lists the cases of a problem. A call takes the first that holds its sizes.

    A case that was not tuned is scheduled for the values of its size class, and otherwise for the `typical` ones.
    """
    versions = [(aligned.problem, aligned), (general, None)] if aligned else [(general, None)]
    cases = (case for base, own in versions for case in _cases(base, own, blocks(base), in_classes, typical or {}))
    return [case for case in cases if not case.sizes.is_empty]


def _cases(
    base: Problem,
    aligned: Aligned | None,
    blocks: Sequence[ScheduleBlock],
    in_classes: bool,
    typical: Mapping[str, int],
) -> Iterator[Case]:
    """Yields the cases of each schedule block in the order of precedence, and then those of the sizes that are left."""
    served = aligned.sizes if aligned else ALL_SIZES
    written = [(schedule_in(block, base), sizes_of(block, base)) for block, _ in ranked(blocks, base, served)]
    classed, one_class = classed_sizes(base.algorithm), [SizeClass(ALL_SIZES, {})]
    # The user's ranges replace the classes. But a complete schedule, such as a winner, speaks only for its own sizes.
    has_ranges = any(sizes[name].is_bounded for x, sizes in written if not x.as_written for name in classed)
    classes = size_classes(base.algorithm) if in_classes and not has_ranges else one_class
    # A typical value is moved to one that the version serves, but not to 0, at which every schedule is estimated alike.
    typical = {name: served[name].nearest(max(value, served[name].unit)) for name, value in typical.items()}
    taken: list[SizeSet] = []
    for partial, own in (*written, (schedule_in(None, base), ALL_SIZES)):
        if left := own.without(taken):
            is_asked_for = has_ranges or any(own[name].is_bounded for name in classed)
            lookup = Lookup.of(key_of(base, partial, {}))
            whole = Case(SizeSet.around(left), aligned, base, partial, lookup, is_asked_for)
            parts = _parts(whole, one_class if partial.as_written else classes, typical)
            yield from (part for part in parts if part.ranges.without(taken))
            taken.append(own)


def _parts(whole: Case, classes: Sequence[SizeClass], typical: Mapping[str, int]) -> Iterator[Case]:
    """Divides a case by the size classes, and each class between the sizes that were tuned in it."""
    points = {} if whole.partial.as_written else _tuned_points(whole)

    def part(ranges: SizeSet, values: Mapping[str, int], tuned: tuple[Record, ...] = ()) -> Case:
        lookup = whole.lookup.at(ranges.nearest(values), ranges)
        return replace(whole, ranges=ranges, lookup=lookup, tuned=tuned, is_asked_for=whole.is_asked_for or bool(tuned))

    for size_class in (x for x in classes if x.sizes.meets(whole.ranges)):
        ranges = size_class.sizes & whole.ranges
        if inside := [dict(point) for point in points if ranges.holds(dict(point))]:
            yield from (part(cell, point, points[tuple(point.items())]) for cell, point in _cells(ranges, inside))
        else:
            far = {name: UNKNOWN_EXTENT for name, own in ranges.ranges if UNKNOWN_EXTENT not in own}
            yield part(ranges, {**far, **typical, **size_class.typical})


def _tuned_points(case: Case) -> dict[tuple[tuple[str, int], ...], tuple[Record, ...]]:
    """Maps each point at which the kernel was tuned to its records, the best first.

    A point gives a value to each dynamic size. Records that were tuned with those sizes fixed count too.
    """
    key, dynamic = case.lookup.key, case.base.algorithm.dynamic
    found: dict[tuple[tuple[str, int], ...], tuple[Record, ...]] = {}
    records = sorted(case.lookup.records, key=lambda x: (not x.measured, x.key.card != key.card, x.seconds))
    for record in records:
        has_same_names = record.key.sizes.keys() == {*key.sizes, *dynamic}
        if dynamic and has_same_names and key.sizes.items() <= record.key.sizes.items():
            point = tuple((name, int(record.key.sizes[name])) for name in dynamic)
            found[point] = (*found.get(point, ()), record)
    foreign = sorted(at for at, own in found.items() if all(x.key.fingerprint != key.fingerprint for x in own))
    kept = foreign[:: max(1, math.ceil(len(foreign) / _MOST_FOREIGN))]
    return {point: own for point, own in found.items() if point in kept or point not in foreign}


def _cells(sizes: SizeSet, points: list[Point]) -> Iterator[tuple[SizeSet, Point]]:
    """Divides a set of sizes into one cell around each point, as a k-d tree does.

    Each cut is between the two neighbouring values that differ by the largest factor, at their geometric mean.
    """
    if len(points) == 1:
        yield sizes, points[0]
        return
    gaps = ((name, *pair) for name in points[0] for pair in pairwise(sorted({point[name] for point in points})))
    name, low, high = max(gaps, key=lambda gap: gap[2] / max(gap[1], 1))
    cut = math.isqrt(low * high)
    yield from _cells(sizes.with_range(name, SizeRange.of(0, cut)), [x for x in points if x[name] <= cut])
    yield from _cells(sizes.with_range(name, SizeRange.of(cut + 1)), [x for x in points if x[name] > cut])
