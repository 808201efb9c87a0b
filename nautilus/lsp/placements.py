"""The slow job: completes a schedule by the cost model, and says where that puts each stage. No code is generated."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from nautilus.api.winners import may_serve
from nautilus.errors import LimitError, NautilusError, ScheduleError
from nautilus.lang.syntax.schedule_ast import ScheduleBlock
from nautilus.lsp.checks import Kernel, block_of, described, kernel_of, types_of
from nautilus.lsp.reports import Report
from nautilus.lsp.scenarios import Scenario, likeliest
from nautilus.lsp.units import Unit
from nautilus.schedule.plan.plan import Member, Plan
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.printer import print_directive
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule, subject
from nautilus.schedule.select import has_options_for, schedule_in, select, sizes_of
from nautilus.tuners.space import SearchSpace


def place_unit(unit: Unit, at: int | None) -> Report:
    """Completes the unit's schedule block number `at`, and reports where it puts each stage.

    With None, it completes the block that a call would use, at the values in the def's own comments.
    """
    try:
        kernel = kernel_of(unit)
        if kernel is None:
            return Report()
        block = None if at is None else block_of(unit.blocks[at])
        found = kernel.scenarios(None if at is None else unit.blocks[at])
        scenario = likeliest(found)
    except NautilusError as error:  # the quick job reports it
        return Report(obstacle=error.message)
    report, problem = described(kernel, scenario), scenario.problem
    if problem is None:
        return report
    try:
        schedule = _completed(problem, schedule_in(block, problem) if block else _serving(kernel, problem))
    except NautilusError as error:
        if scenario.assumed:
            is_certain = block is not None and _is_misplaced(error, block, found)
        else:
            is_certain = block is None or _serves(block, problem)
        return replace(report, errors=(error,) if is_certain else (), obstacle=error.message)
    return _placed(report, problem, schedule)


def _completed(problem: Problem, partial: Schedule) -> Schedule:
    space = SearchSpace(problem, partial)
    return space.schedule(space.default)


def _serving(kernel: Kernel, problem: Problem) -> Schedule:
    """Selects the schedule that a call would use among the def's blocks."""
    blocks = [block_of(piece) for piece in kernel.unit.blocks]
    return select([block for block in blocks if may_serve(block, problem)], problem)


def _serves(block: ScheduleBlock, problem: Problem) -> bool:
    """Whether a block's conditions hold. Malformed ones count as false, for the quick job reports them."""
    with suppress(ScheduleError):
        return may_serve(block, problem) and has_options_for(block, problem) and not sizes_of(block, problem).is_empty
    return False


def _is_misplaced(error: NautilusError, block: ScheduleBlock, others: Iterator[Scenario]) -> bool:
    """Whether an error is about a `compute_at` or `store_at` that is illegal whatever sizes are assumed.

    That depends on which stage reads which, so one more scenario with the same error confirms it.
    """
    sites = [x.args[0].span for x in block.directives if x.name in ("compute_at", "store_at")]
    if isinstance(error, LimitError) or error.span not in sites:
        return False
    other = next((scenario.problem for scenario in others if scenario.problem), None)
    try:
        if other:
            _completed(other, schedule_in(block, other))
    except NautilusError as again:
        return (again.message, again.span) == (error.message, error.span)
    return False


def _placed(report: Report, problem: Problem, schedule: Schedule) -> Report:
    """Adds each stage's placement and directives to a report."""
    plan, directives = apply_schedule(problem, schedule), defaultdict(list)
    places = {stage.name: "Replaced by other stages, in a rewrite." for stage in problem.algorithm.stages}
    for at, directive in enumerate(schedule.directives):
        is_added = at >= len(schedule.directives) - schedule.added
        directives[subject(directive)].append(print_directive(directive) + ("  # added" if is_added else ""))
        if directive.name == "inline":
            places[subject(directive)] = "Inlined into its readers."
    places |= {name: _place(member, plan) for name, member in plan.members.items()}
    return replace(
        report,
        types={**types_of(plan.problem.algorithm), **report.types},
        placements=places,
        directives={name: tuple(lines) for name, lines in directives.items()},
        target=problem.target.name,
    )


def _place(member: Member, plan: Plan) -> str:
    """Says in words where a stage is computed and where it is stored."""
    kernel = plan.kernel_of(member.name)
    if member.site is None:
        where = f"The root of a kernel of {kernel.config.threads} threads"
    else:
        how = "Rolled into" if member.is_online else "Computed with" if member.is_sibling else "Computed at"
        tile = " \u00d7 ".join(str(part.extent) for part in member.region)
        where = f"{how} `{member.site}`{f', {tile} at a time' if tile else ''}, in the kernel of `{kernel.root.name}`"
    return f"{where}; {'written to global memory' if member.write else 'kept on the chip'}."
