"""Online reductions in a loop nest: where `roll` is legal, and which terms one iteration gives them."""

from collections.abc import Sequence
from itertools import dropwhile, takewhile

from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import Expr, substitute
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.plan.sites import Path
from nautilus.schedule.rewrite.computation import reduced_ranges
from nautilus.schedule.schedule import site_of


def roll_site(reduction: str, plan: PartialPlan) -> Site:
    """The loop of a reduction in which its online reductions advance. Refuses rolls that name different loops."""
    found = (plan.find(name, "roll") for name, into in sorted(plan.placement.rolled) if into == reduction)
    first, *others = (site_of(directive) for directive in found if directive)
    for site in (site for site in others if site != first):
        message = f"the reductions that roll in {reduction} must share one loop, but another names {first.loop}"
        raise ScheduleError(message, site.span, f"use roll({reduction}.{first.loop})")
    return first


def around_accumulator(reduction: Member, site: Site, path: Path) -> Path:
    """The loops that stand around the accumulators of a roll. Refuses a site that cannot roll."""
    chunk_to_chunk = [loop for loop in reduction.nest.loops if loop.reduces and not loop.is_bound]
    start = next((at for at, loop in enumerate(path) if loop in chunk_to_chunk), len(path))
    where = f"cannot roll at {site}"
    for loop in (*path[start:], path[-1]):
        if loop is path[-1] and loop.is_bound:
            raise ScheduleError(f"{where}: {loop.name} is bound to {loop.level}", site.span, _legal_rolls(reduction))
        if not loop.reduces and not loop.is_bound:
            message = f"{where}: {loop.name} does not go from terms to terms"
            raise ScheduleError(message, site.span, _legal_rolls(reduction))
    for loop in (loop for loop in reduction.nest.loops if loop.reduces):
        hint = "split each index, and roll at the last of the outer loops"
        if len(loop.indices) > 1:
            raise ScheduleError(f"{where}: {loop.name} joins several indices", site.span, hint)
        if loop.size is None and loop not in path and loop.level != Level.BLOCK:
            raise ScheduleError(f"{where}: {loop.name} has an extent known only at run time", site.span, hint)
    return path[:start]


def _legal_rolls(reduction: Member) -> str | None:
    """A hint that lists the first run of serial loops over terms."""
    serial = dropwhile(lambda loop: not loop.reduces, (loop for loop in reduction.nest.loops if not loop.is_bound))
    legal = ", ".join(f"roll({loop.id})" for loop in takewhile(lambda loop: loop.reduces, serial))
    return f"legal here: {legal}" if legal else None


def check_inside_roll(member: Member, path: Path, roll: Site) -> None:
    """Refuses a site outside the rolled loop for a stage that reads a running result."""
    if member.site and all(loop.site != roll for loop in path):
        message = f"{member.name} reads a result that advances in {roll}, so it belongs inside that loop"
        raise ScheduleError(message, member.site.span, f"use compute_at({roll}), or inline()")


def chunk_loops(reduction: Member, path: Path) -> list[list[Loop]]:
    """For each index of a reduction, the digits that vary within one iteration of the last loop on the path."""
    return [
        [loop for loop in reduction.nest.digits_of(index) if loop.is_threaded or not (loop.is_bound or loop in path)]
        for index in reduction.stage.reducing
    ]


def chunk_terms(reduction: Member, path: Path, counts: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Gives a reduction's indices at a position within one chunk, and the tails that mask them.

    `counts` has that position for each index, as an online reduction in the same loop walks the chunk.
    """
    nest, values = reduction.nest, {}
    for loops, count in zip(chunk_loops(reduction, path), counts, strict=True):
        for at, loop in enumerate(loops):
            digit = count // size_of(loops[at + 1 :])
            values[loop.id] = digit % loop.extent if at else digit
    reducing = {name for loop in nest.loops if loop.reduces for name in loop.var.free}
    tails = [*(tail for tail in nest.tails if not tail.free.isdisjoint(reducing)), *reduction.tails]

    def position(index: str, start: Expr) -> Expr:
        part = reduction.terms.get(index)
        return part.point(nest.counts[index]) if part else start + nest.counts[index]

    indices = [position(index.name, index.lo) for index in reduced_ranges(reduction.stage)]
    return [substitute(index, values) for index in indices], [substitute(tail, values) for tail in tails]
