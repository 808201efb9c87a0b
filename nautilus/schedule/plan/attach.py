"""Puts a stage into the kernel of another: checks its site, and finds its region and what it writes to memory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from nautilus.errors import ScheduleError
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import ZERO, Expr, Read, as_int
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import OF_A_KERNEL, Level
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.online import around_accumulator, check_inside_roll, roll_site
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Accumulated, Member, Online
from nautilus.schedule.plan.sites import Access, Path, check_site, path_to, threads_on
from nautilus.schedule.plan.writes import with_write
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.schedule import site_of


def attached(member: Member, accesses: Sequence[Access], plan: PartialPlan) -> Member:
    """Attaches a stage at its site, and finds its region and its modes. `accesses` are all the reads of it."""
    member = _at_its_site(member, plan)
    name, stage, site = member.name, member.stage, member.site
    assert site is not None
    if plan.find(name, "store_root"):
        plan.exports.setdefault(name, plan.workspace(name))
    if name in plan.exports and site.stage in plan.members:  # later kernels read it in global memory
        root = plan.root_of(site.stage)
        accesses = [x for x in accesses if not isinstance(x.by, Use) or plan.root_of(x.by.reader) == root]
    path = _checked_path(member, site, accesses, plan)

    def is_private(loop: Loop) -> bool:
        return all(loop in access.threads for access in accesses) and not (member.is_online and loop.reduces)

    private, outer = tuple(takewhile(is_private, threads_on(path))), plan.members[site.stage]
    around = around_accumulator(outer, site, path) if member.is_online else path
    scope = plan.scope(site, around, private)
    needed = accesses or [Access(name, _namesakes(stage, outer, member.is_sibling), False, path, private)]
    region = scope.region(name, needed, stage.axes, plan.shapes.get(name, ()))
    if stage.sorted_along:  # each result depends on all the terms
        region = (*region[:-1], Footprint(ZERO, ((1, as_int(stage.axes[-1].hi) or 1),)))
    return with_write(replace(member, region=region, private=private), around, scope, plan)


def _at_its_site(member: Member, plan: PartialPlan) -> Member:
    stage, directive = member.stage, plan.find(member.name, "compute_at", "compute_with")
    site = site_of(directive) if directive else roll_site(stage.rolled_into, plan)
    if stage.scatter:
        message = f"{member.name} is a scatter, so any block may add to any part of it"
        raise ScheduleError(message, site.span, "use compute_root()")
    if stage.interleaving:
        raise ScheduleError(
            f"{member.name} is interleaved, so it is a kernel of its own", site.span, "use compute_root()"
        )
    if stage.rolled_into in plan.members:
        _check_roll(plan.members[stage.rolled_into], plan)
    carry = Online(stage.rolled_into) if stage.rolled_into and stage.reduction else None
    return replace(member, site=site, carry=carry, is_sibling=bool(directive and directive.name == "compute_with"))


def _check_roll(outer: Member, plan: PartialPlan) -> None:
    """Refuses a wrong roll at once, so that the error is not about a stage that rolling made."""
    site = roll_site(outer.name, plan)
    around_accumulator(outer, site, path_to(site, plan.members))


def _checked_path(member: Member, site: Site, accesses: Sequence[Access], plan: PartialPlan) -> Path:
    """The loops around a member's site. Refuses the site unless all readers in the kernel come after it."""
    if not member.is_online and not member.is_sibling:
        path = check_site(member, site, accesses, plan.members)
        if member.stage.rolled_into:
            check_inside_roll(member, path, roll_site(member.stage.rolled_into, plan))
        return path
    if site.stage not in plan.members:
        raise _refusal(member, f"{site.stage} has no loops, since it is inlined", "name a stage that is computed")
    path = path_to(site, plan.members)
    if member.is_online:
        _check_readers_of_online(member, path, accesses, plan)
    elif accesses:
        hint = "use compute_at; or store_root(), for a reader in a later kernel"
        raise _refusal(member, f"{accesses[0].reader} reads it", hint)
    return path


def _refusal(member: Member, reason: str, hint: str) -> ScheduleError:
    site = member.site
    assert site is not None
    return ScheduleError(f"{member.name} cannot be computed at {site}: {reason}", site.span, hint)


def _check_readers_of_online(member: Member, path: Path, accesses: Sequence[Access], plan: PartialPlan) -> None:
    """Refuses a reader that would not find the finished result on the chip."""
    assert member.site is not None
    outer = plan.members[member.site.stage]
    outside = path_to(outer.site, plan.members) if outer.site else ()
    around = around_accumulator(outer, member.site, path)
    repeats = [loop for loop in around if not loop.is_bound and loop.size != 1]
    for access in accesses:
        reader = plan.members[access.reader]
        if outer.name in (reader.name, reader.stage.rolled_into):
            continue
        if reader.is_sibling and len(path) > len(around) and path[len(around)] in access.path:
            reason = f"{reader.name} reads it inside {path[len(around)].id}, where it is not finished"
            raise _refusal(member, reason, "compute_at a loop outside the reduction takes two passes")
        is_on_chip = plan.root_of(reader.name) == plan.root_of(outer.name) and not isinstance(outer.write, Accumulated)
        is_in_same_iteration = access.is_inside(outside, ()) and all(loop in access.path for loop in repeats)
        if not (is_on_chip and is_in_same_iteration):
            hint = "add store_root(), for a reader in a later kernel; or use compute_root()"
            raise _refusal(member, f"{reader.name} also reads it, outside the loops around {outer.name}", hint)


def _namesakes(stage: Computation, outer: Member, with_terms: bool) -> tuple[Expr, ...]:
    """Subscripts for a stage that nothing in its kernel reads.

    Each axis follows the index of `outer` with the same name and range. One with no such index is computed whole.
    """
    theirs = outer.stage.indices if with_terms else outer.stage.axes
    from_data = Read(stage.name, (), I64)  # which may be any value
    return tuple(outer.indices[axis.name] if axis in theirs else from_data for axis in stage.axes)


def check_attached(member: Member, outer: Member, rank: str, directives: Sequence[Directive]) -> None:
    """Refuses a grid, a cluster or a directive for a whole kernel on a member that is not the root."""
    site, nest = member.site, member.nest
    assert site is not None
    where = f"{member.name} is computed at {site}"
    grid = filter(None, (nest.launch_loop, *nest.bound_to(Level.BLOCK)))
    for span in (*(d.span for d in directives if d.name in OF_A_KERNEL), *(loop.span for loop in grid)):
        hint = "blocks, and directives for a whole kernel, belong to its root"
        raise ScheduleError(f"{where}, so it has no grid", span, hint)
    differs_by_block = any(rank in part.base.free for part in (*member.region, *member.terms.values()))
    for loop in nest.bound_to(Level.CLUSTER):
        if member.is_online or differs_by_block or not loop.reduces:
            hint = "inside another stage, a cluster can share only a reduction whose results all its blocks need"
            raise ScheduleError(f"cannot bind {loop.name} to cluster: {where}", loop.span, hint)
    if member.is_online and differs_by_block and any(loop.reduces for loop in outer.nest.bound_to(Level.CLUSTER)):
        message = f"the blocks of a cluster share the terms of {member.name}, but need different results"
        raise ScheduleError(message, site.span, "use compute_at, or bind no reduction to the cluster")
