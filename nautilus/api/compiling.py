"""Completes and lowers the versions of a problem. Only a call that is not in the cache imports this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nautilus.api.variants import Compiled, Version
from nautilus.codegen.lower import lower, lower_versions
from nautilus.codegen.module import Module
from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import TRUE, Expr, all_of
from nautilus.lang.syntax.schedule_ast import Directive, Formula
from nautilus.schedule.alignment import Aligned, narrowed
from nautilus.schedule.printer import print_aligned, print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.mask_bounds import negation
from nautilus.schedule.rewrite.scan_scatter import may_use_float_atomics
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.select import as_conditions
from nautilus.schedule.size_classes import size_classes
from nautilus.schedule.size_sets import ALL_SIZES, SizeSet
from nautilus.tuners.records.cases import Blocks, Case, cases_of
from nautilus.tuners.records.choose import choose
from nautilus.tuners.records.lookup import ChosenSchedule
from nautilus.tuners.records.near_tuned import near_tuned


def compile_problem(
    general: Problem, aligned: Aligned | None, blocks: Blocks, wanted: SizeSet | None, typical: Mapping[str, int]
) -> Compiled:
    """Makes one module for a class of the dynamic sizes, or for all of them. It has a version for each case in that.

    With no class `wanted`, it serves all sizes, and only the file and the records part them. Default schedules
    are made for the `typical` values of those sizes that their class gives none.
    """
    every = cases_of(general, aligned, blocks, in_classes=wanted is not None, typical=typical)
    served = _served_together(wanted or ALL_SIZES, every, general)
    cases, hull = _meeting(served, every), SizeSet.around(served)
    # The last version also gives the kernels that all fall back on, so it must be right at every size of the module.
    last = narrowed(general, hull)
    chosen = [pair for at in range(len(cases) - 1) for pair in _chosen(cases[: at + 1], aligned)]
    chosen += _near_tuned(cases, aligned)
    case = cases[-1]

    def lowered(_: Problem, schedule: Schedule) -> Module:
        return lower(last, schedule) if chosen else lower_versions([(last, schedule, TRUE)])

    choice, module = choose(case.problem, case.partial, _usable(case, chosen).lookup, lowered)
    chosen.append((case, choice))
    if len(chosen) > 1:
        problems = [*(case.problem for case, _ in chosen[:-1]), last]
        conditions = _conditions([case.sizes for case, _ in chosen])
        module = lower_versions(list(zip(problems, (x.schedule for _, x in chosen), conditions, strict=True)))
    versions = tuple(Version(x.ranges, x.aligned is not None, choice, _text(x, choice)) for x, choice in chosen)
    lookups = tuple({case.lookup.key.family: case.lookup for case in every}.values())
    has_atomics = any(may_use_float_atomics(general.algorithm, case.partial) for case in cases)
    return Compiled(versions, module, tuple(served) if wanted else (None,), hull, lookups, has_atomics)


def _served_together(wanted: SizeSet, cases: Sequence[Case], general: Problem) -> list[SizeSet]:
    """The classes that share a module with one: all that the user wrote or tuned for, and any with the same cases."""
    classes = [x.sizes for x in size_classes(general.algorithm)]
    if wanted == ALL_SIZES:
        return [ALL_SIZES]
    own = _meeting([wanted], cases)
    if any(case.is_asked_for for case in own):
        found = [x for x in classes if any(case.is_asked_for for case in _meeting([x], cases))]
    else:
        found = [x for x in classes if list(map(id, _meeting([x], cases))) == list(map(id, own))]
    return [*found, ALL_SIZES] if found == classes else found


def _meeting(classes: Sequence[SizeSet], cases: Sequence[Case]) -> list[Case]:
    """The cases that serve some size of these classes."""
    return [
        case
        for at, case in enumerate(cases)
        if any(
            (case.sizes & sizes).without(x.sizes for x in cases[:at] if x.aligned is case.aligned) for sizes in classes
        )
    ]


def _chosen(cases: Sequence[Case], aligned: Aligned | None) -> list[tuple[Case, ChosenSchedule]]:
    """The versions for the last of these cases."""
    case, found = cases[-1], _near_tuned(cases, aligned)
    try:
        found.append((case, choose(case.problem, case.partial, _usable(case, found).lookup)[0]))
    except ScheduleError:
        if not case.aligned:  # else the general version serves these sizes too
            raise
    return found


def _near_tuned(cases: Sequence[Case], aligned: Aligned | None) -> list[tuple[Case, ChosenSchedule]]:
    """The version for the sizes around those that the last of these cases was tuned at, if it serves those."""
    *earlier, case = cases
    point = dict(case.tuned[0].key.sizes) if case.tuned else None
    if point is None or not case.sizes.holds(point) or any(other.sizes.holds(point) for other in earlier):
        return []
    # Rows that are no whole vectors keep their length, for the aligned version is better at most others.
    odd = {name: point[name] for name, own in (aligned.sizes.ranges if aligned else ()) if point[name] not in own}
    return [found] if (found := near_tuned(case, SizeSet.only(odd))) else []


def _usable(case: Case, chosen: Sequence[tuple[Case, ChosenSchedule]]) -> Case:
    """The case, where a winner that is legal only near its own sizes lends just its choices to the others."""
    for _, choice in chosen[-1:]:
        if choice.record in case.lookup.exact and not choice.borrowed:
            try:
                lower(case.problem, choice.schedule)
            except ScheduleError:
                return replace(case, lookup=replace(case.lookup, key=replace(case.lookup.key, fingerprint="")))
    return case


def _conditions(sets: Sequence[SizeSet]) -> Iterator[Expr]:
    """For each set, the condition that it is the first to hold the sizes."""
    for at, sizes in enumerate(sets):
        yield all_of([sizes.condition, *(negation(other.condition) for other in sets[:at] if other.meets(sizes))])


def _text(case: Case, choice: ChosenSchedule) -> str:
    """A version's schedule, with the conditions that tell it from the others."""
    if not (case.aligned or case.ranges.ranges):
        return choice.text
    dynamic, conditions = case.base.algorithm.dynamic, list[Directive]()
    for when in choice.schedule.conditions:
        static = tuple(x for x in when.args if isinstance(x, Formula) and x.expr.free.isdisjoint(dynamic))
        conditions += [replace(when, args=static)] if static or when.options else []
    schedule = replace(choice.schedule, conditions=(*conditions, *as_conditions(case.ranges)))
    return print_aligned(schedule, case.base) if case.aligned else print_schedule(schedule, case.base)
