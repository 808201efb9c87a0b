"""Completes and lowers the versions of a problem. Only a call that is not in the cache imports this."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from nautilus.api.schedule_cache import Compiled
from nautilus.codegen.lower import fallback_program, lower_versions
from nautilus.codegen.module import Module
from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import TRUE, Expr
from nautilus.schedule.alignment import Aligned
from nautilus.schedule.plan.checked_sums import needs_fallback
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.printer import print_aligned
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.mask_bounds import negation
from nautilus.schedule.rewrite.scan_scatter import may_scatter_floats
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
    may_scatter = may_scatter_floats(general.algorithm)
    if aligned is None:
        only, module = choose(general, partial, lookup, _lower_alone)
        return Compiled((only,), module, only.text, (lookup,), may_scatter)
    fast_partial = written(aligned.problem)
    lookups = Lookup.of(key_of(aligned.problem, fast_partial, sizes)), lookup
    plain, _ = choose(general, partial, lookup)
    fast = None
    with suppress(ScheduleError):  # the general version serves these sizes too
        fast, _ = choose(aligned.problem, fast_partial, lookups[0])
    if fast is None:
        return Compiled((plain,), _lower_alone(general, plain.schedule), plain.text, lookups, may_scatter)
    condition = aligned.condition
    module = _lower([(aligned.problem, fast.schedule, condition), (general, plain.schedule, negation(condition))])
    text = f"{print_aligned(fast.schedule, aligned.problem)}\n{plain.text}"
    return Compiled((fast, plain), module, text, lookups, may_scatter)


def _lower_alone(problem: Problem, schedule: Schedule) -> Module:
    return _lower([(problem, schedule, TRUE)])


def _lower(versions: Sequence[tuple[Problem, Schedule, Expr]]) -> Module:
    """Lowers the versions, the most general one last. If any has a checked sum, the fallback's kernels follow."""
    is_checked = any(needs_fallback(apply_schedule(problem, schedule)) for problem, schedule, _ in versions)
    return lower_versions(versions, fallback_program(versions[-1][0]) if is_checked else [])


def estimate_seconds(problem: Problem, schedule: Schedule, sizes: Mapping[str, int]) -> float:
    """The roofline model's time for one call."""
    works = works_of(problem, apply_schedule(problem, schedule), sizes)
    return sum(estimate(work, problem.target).seconds for work in works if work.tasks)
