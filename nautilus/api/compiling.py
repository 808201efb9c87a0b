"""Completes and lowers the versions of a problem. Only a call that is not in the cache imports this."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from nautilus.api.variants import Compiled
from nautilus.codegen.lower import lower_versions
from nautilus.codegen.module import Module
from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import TRUE
from nautilus.schedule.alignment import Aligned
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.printer import print_aligned
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.mask_bounds import negation
from nautilus.schedule.rewrite.scan_scatter import may_use_float_atomics
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.cost.roofline import estimate
from nautilus.tuners.records.choose import choose
from nautilus.tuners.records.lookup import Lookup, key_of
from nautilus.tuners.space import works_of


def compile_problem(
    general: Problem, aligned: Aligned | None, written: Callable[[Problem], Schedule], sizes: Mapping[str, int]
) -> Compiled:
    """Makes one module for the general version and any aligned one. `written` gives the user's schedule for each.

    `sizes` holds values of the dynamic sizes. They only say which record is nearest, so the default serves all.
    """
    partial = written(general)
    lookup = Lookup.of(key_of(general, partial, sizes))
    has_atomics = may_use_float_atomics(general.algorithm, partial)
    if aligned is None:
        only, module = choose(general, partial, lookup, _lower_alone)
        return Compiled((only,), module, only.text, (lookup,), has_atomics)
    fast_partial = written(aligned.problem)
    lookups = Lookup.of(key_of(aligned.problem, fast_partial, sizes)), lookup
    plain, _ = choose(general, partial, lookup)
    fast = None
    with suppress(ScheduleError):  # the general version serves these sizes too
        fast, _ = choose(aligned.problem, fast_partial, lookups[0])
    if fast is None:
        return Compiled((plain,), _lower_alone(general, plain.schedule), plain.text, lookups, has_atomics)
    condition = aligned.condition
    module = lower_versions(
        [(aligned.problem, fast.schedule, condition), (general, plain.schedule, negation(condition))]
    )
    text = f"{print_aligned(fast.schedule, aligned.problem)}\n{plain.text}"
    return Compiled((fast, plain), module, text, lookups, has_atomics)


def _lower_alone(problem: Problem, schedule: Schedule) -> Module:
    return lower_versions([(problem, schedule, TRUE)])


def estimate_seconds(problem: Problem, schedule: Schedule, sizes: Mapping[str, int]) -> float:
    """The roofline model's time for one call."""
    works = works_of(problem, apply_schedule(problem, schedule), sizes)
    return sum(estimate(work, problem.target).seconds for work in works if work.tasks)
