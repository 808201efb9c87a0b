"""The directives that give an algorithm more stages. They take effect before any other."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from nautilus.errors import ScheduleError, suggest
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.syntax.schedule_ast import Directive, Hole, Value
from nautilus.schedule.directives import FACTOR, RESTRUCTURING, WAYS, check_number
from nautilus.schedule.names import fresh
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.forms import carry_of
from nautilus.schedule.recurrences.state_buffers import with_state_views
from nautilus.schedule.recurrences.ways import without_cycles
from nautilus.schedule.rewrite.balance import balanced, row_axis
from nautilus.schedule.rewrite.clones import cloned
from nautilus.schedule.rewrite.computation import reduction_in, regions_of, tensor_names
from nautilus.schedule.rewrite.inlined_gathers import with_gathers_inlined
from nautilus.schedule.rewrite.moments import in_one_pass, moments_of
from nautilus.schedule.rewrite.patch_outputs import with_patches_as_outputs
from nautilus.schedule.rewrite.polyphase import phased, phases_of
from nautilus.schedule.rewrite.ranks import with_ranks_spelt_out
from nautilus.schedule.rewrite.segments import segmented
from nautilus.schedule.rewrite.selectors import selections
from nautilus.schedule.rewrite.shared_remainders import by_remainders, shared_periods
from nautilus.schedule.rewrite.tile_lists import data_mask, with_visits
from nautilus.schedule.schedule import integer, subject, word


def restructured(problem: Problem, directives: Iterable[Directive]) -> Problem:
    """The problem after the directives that change its stages. Patches, cycles and sorts become ordinary stages too."""
    problem, directives = with_patches_as_outputs(problem), list(directives)
    algorithm = with_ranks_spelt_out(without_cycles(problem.algorithm, directives))
    for directive in (x for x in directives if x.name in RESTRUCTURING and x.name not in WAYS):
        algorithm = _applied(algorithm, directive, algorithm.spans)
    return replace(problem, algorithm=algorithm, views=with_state_views(problem.views, algorithm))


@lru_cache(maxsize=64)
def _applied(algorithm: Algorithm, directive: Directive, spans: object) -> Algorithm:
    algorithm = with_gathers_inlined(algorithm) if directive.name in ("segment", "skip") else algorithm
    name, stages = subject(directive), algorithm.stages
    stage = next((stage for stage in stages if stage.name == name), None)
    if carry := carry_of(name, algorithm):
        raise ScheduleError(f"{name} is carried by {carry.root}, so it cannot take {directive.name}", directive.span)
    if directive.name == "clone_in":
        return _with_clone(algorithm, directive)
    if stage is None:  # resolving the names says so
        return algorithm
    stage, taken = reduction_in(stage, algorithm), tensor_names(algorithm)
    if directive.name == "segment":
        return _segmented(algorithm, stage, directive)
    if directive.name == "skip":
        return _listed(algorithm, stage, directive)
    if directive.name == "moments":
        return _in_one_pass(algorithm, stage, directive)
    if directive.name == "phases" and len(directive.args) == 1:
        axis = word(directive.args[0])
        if period := shared_periods(stage).get(axis):
            return by_remainders(algorithm, stage.name, axis, period)
    if directive.name == "balance":
        made = _balanced(stage, directive, taken, algorithm)
    else:
        made = _phased(stage, directive, taken, algorithm)
    at = stages.index(stage)
    return replace(algorithm, stages=(*stages[:at], *made, *stages[at + 1 :]))


def _with_clone(algorithm: Algorithm, directive: Directive) -> Algorithm:
    stages = {stage.name: stage for stage in algorithm.stages}

    def meant(name: Value) -> str:
        if word(name) not in stages:
            raise ScheduleError(f"{algorithm.name} has no stage {word(name)}", name.span, suggest(word(name), stages))
        return reduction_in(stages[word(name)], algorithm).name

    found = cloned(algorithm, meant(directive.subjects[0]), [meant(name) for name in directive.args])
    if isinstance(found, str):
        consumers = ", ".join(map(word, directive.args))
        raise ScheduleError(f"{subject(directive)} cannot be cloned in {consumers}: {found}", directive.span)
    return found


def _balanced(stage: Stage, directive: Directive, taken: set[str], algorithm: Algorithm) -> list[Stage]:
    found, (index, *values) = row_axis(stage), directive.args
    if stage.reduction and not isinstance(found, str) and stage.reduction.ranges[0].name != word(index):
        found = f"its terms go along {stage.reduction.ranges[0].name}"
    if isinstance(found, str):
        raise ScheduleError(f"{subject(directive)} cannot be balanced: {found}", directive.span, "remove balance")
    return balanced(stage, found, [_factor(value, algorithm) for value in values], taken)


def _phased(stage: Stage, directive: Directive, taken: set[str], algorithm: Algorithm) -> list[Stage]:
    found, phases = phases_of(stage), []
    for index in directive.args:
        if word(index) not in found:
            hint = f"it takes an index from 0 whose condition is like `(y + 1 - {word(index)}) % 2 == 0`, once"
            raise ScheduleError(f"{subject(directive)} has no phases along {word(index)}", index.span, hint)
        phases.append(found.pop(word(index)))
    return phased(stage, phases, fresh(f"{stage.name}_phases", taken), algorithm)


def _in_one_pass(algorithm: Algorithm, stage: Stage, directive: Directive) -> Algorithm:
    found, (factor, *indices) = moments_of(stage, {other.name: other for other in algorithm.stages}), directive.args
    if found is None:
        hint = (
            "it takes a sum or a mean of (x - m) ** 2, where m comes from one of the same x, over sizes that are known"
        )
        raise ScheduleError(f"{subject(directive)} is no variance", directive.span, hint)
    names = list(map(word, indices))
    for at, index in enumerate(indices):
        if names[at] not in found.lengths or names[at] in names[:at]:
            hint = f"name each at most once: {', '.join(found.lengths)}"
            raise ScheduleError(f"{subject(directive)} cannot go in parts along {names[at]}", index.span, hint)
    return in_one_pass(algorithm, found, _factor(factor, algorithm), names)


def _factor(value: Value, algorithm: Algorithm) -> int:
    """The value of a factor. A hole counts as 2: only the names of stages are wanted yet, and it changes none."""
    return 2 if isinstance(value, Hole) else check_number(FACTOR, integer(value, dict(algorithm.constants)), value)


def _segmented(algorithm: Algorithm, stage: Stage, directive: Directive) -> Algorithm:
    (factor, *rows), found = directive.args, list(selections(stage, regions_of(algorithm)))
    for selection in (x for x in found if sorted(x.rows) == sorted(map(word, rows))):
        return segmented(algorithm, stage, selection, _factor(factor, algorithm))
    hint = "it takes a sum with an operand such as `W[Expert[t], n, k]`, or with `if Start[e] <= t < Start[e + 1]`"
    hint = f"data selects an operand by {', '.join(found[0].rows)}" if found else hint
    raise ScheduleError(
        f"{subject(directive)} has no segments along {', '.join(map(word, rows))}", directive.span, hint
    )


def _listed(algorithm: Algorithm, stage: Stage, directive: Directive) -> Algorithm:
    (factor, *indices), mask = directive.args, data_mask(stage, {other.name: other for other in algorithm.stages})
    if mask and {mask.row, mask.term} == {*map(word, indices)}:
        return with_visits(algorithm, stage, mask, _factor(factor, algorithm))
    hint = "it takes a reduction over one index, whose bounds or condition come from data and differ from row to row"
    hint = f"its mask is along {mask.row} and {mask.term}" if mask else hint
    message = f"{subject(directive)} has no tiles to skip along {' and '.join(map(word, indices))}"
    raise ScheduleError(message, directive.span, hint)
