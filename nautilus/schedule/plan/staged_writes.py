"""Staged writes, which are epilogues through shared memory.

A root has one by a cache at one of its own loops. A stage that is stored from inside a kernel has one at its site.
"""

import math

from nautilus.errors import ScheduleError
from nautilus.instructions import Via
from nautilus.lang.ir.expr import TRUE, all_of, conjuncts, less
from nautilus.lang.sema.guards import within
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.caches import check_options, loops_around, new_cache, space_of, stages_a_write
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Accumulated, Cache, KernelPlan, Member, MemorySpace, StagedWrite, Stored
from nautilus.schedule.plan.writes import once_in_cluster
from nautilus.schedule.recurrences.forms import carry_of
from nautilus.schedule.schedule import site_of


def staging_cache(member: Member, plan: PartialPlan) -> Cache | None:
    """The cache through which a member is written, if it has one."""
    name = member.name
    own = [d for d in plan.directives[name] if d.name == "cache" and stages_a_write(d, plan)]
    if not own:
        return None
    directive, site = own[0], site_of(own[0])
    path, private = loops_around(directive, plan)
    has_parts = isinstance(member.write, Accumulated) and member.write.parts
    is_carried = member.site is not None and carry_of(name, plan.problem.algorithm) is not None
    if is_carried:
        is_box = is_carried_box(member, site, plan) and not private
    else:
        is_box = site == member.site and is_a_plain_tile(member, plan)
    if len(own) > 1 or has_parts or not member.write or (member.site and not is_box):
        hint = "a write is staged once, where a block has whole results, and by no loop of a stage inside another"
        raise ScheduleError(f"the write of {name} cannot be staged here", own[-1].span, hint)
    for loop in (loop for loop in path if loop.reduces and not loop.is_bound):
        message = f"the write of {name} cannot be staged at {site.loop}: it has no result inside {loop.name}"
        raise ScheduleError(message, site.span, f"use a loop outside {loop.name}")
    if member.stage.scatter and (space_of(directive) != MemorySpace.SHARED or len(directive.options) > 1):
        message = f"the totals of {name} can be kept only in plain shared memory"
        raise ScheduleError(message, directive.span, f"write cache(shared, at={site})")
    private = tuple(loop for loop in private if not loop.reduces)
    region = member.region if member.site and not is_carried else plan.written_region(name, site, private)
    cache = new_cache(directive, plan.write_of(name, site), region, private, plan)
    check_options(cache, True, plan)
    return cache


def is_a_plain_tile(member: Member, plan: PartialPlan) -> bool:
    """Whether a stage inside another is a map that is stored a box at a time, with no loops of its own."""
    is_shaped = any(d.name not in ("compute_at", "store_root", "cache") for d in plan.directives[member.name])
    is_box = all(part.is_dense and part.edge is None for part in member.region)
    is_single = not (member.site and plan.members[member.site.stage].threaded)
    return member.write == Stored(TRUE) and not member.stage.reducer and is_box and is_single and not is_shaped


def is_carried_box(member: Member, site: Site, plan: PartialPlan) -> bool:
    """Whether the steps inside a site give a carried member a result for each element of a box."""
    assert member.site is not None
    root = plan.members[member.site.stage]
    if site.stage != root.name or root.nest.position(site.loop) > root.nest.position(member.site.loop):
        return False
    # Only the end of the tensor may mask a step, and no inner loop that a split has left too long.
    ends = [tail for tail in root.time_tails if root.time_loops[0].id in tail.free]
    return member.write == Stored(all_of(ends)) and not member.nest.result_tails


def filling_loops(root: Member, cache: Cache) -> list[Loop]:
    """The root's loops whose iterations put results into its staging cache."""
    inside = (*root.serial[root.depth_of(cache.site) :], *root.tile_loops)
    return [loop for loop in inside if not loop.reduces]


def staged_write(cache: Cache, kernel: KernelPlan, plan: PartialPlan) -> StagedWrite:
    """How a kernel's results leave its staging cache. TMA and narrow pieces need a box that the loops fill."""
    row = cache.region[-1].extent if cache.region else 1
    member = plan.members[cache.tensor]
    if member.stage.scatter:
        return StagedWrite(cache, is_full=True, width=row, subscripts=())
    is_full, width = _is_full(cache, kernel, plan), min(cache.width or row, row)
    if (cache.via == Via.TMA or width < row) and not (is_full and all(part.is_dense for part in cache.region)):
        message = f"the write of {cache.tensor} cannot be staged in boxes: its loops do not fill a box exactly"
        raise ScheduleError(message, cache.span, "use factors that divide each other, or via=load with no width")
    if row % width or (row > width and row // width % cache.depth):
        message = f"rows of {row} cannot be written {width} at a time through {cache.depth} buffers"
        raise ScheduleError(message, cache.span, "width must divide the row, and depth the number of pieces")
    return StagedWrite(cache, is_full, width, plan.write_of(member.name, cache.site).subscripts)


def _is_full(cache: Cache, kernel: KernelPlan, plan: PartialPlan) -> bool:
    """Whether there is an iteration for each element of the cache, and only the tensor's end masks any."""
    root, buffer, simplify = kernel.root, plan.buffer_of(cache.tensor), plan.ranges.simplify
    if root.name != cache.tensor:  # it is stored from inside: its region is a box, which any block may write
        return once_in_cluster(plan.members[cache.tensor], kernel) is TRUE
    iterations = size_of(loop for loop in filling_loops(root, cache) if loop not in cache.private)
    mask = all_of([once_in_cluster(root, kernel), simplify(all_of(root.nest.result_tails))])
    offsets = [simplify(subscript - axis.lo) for subscript, axis in zip(root.subscripts, buffer.axes, strict=True)]
    inside = simplify(within(offsets, [simplify(extent) for extent in buffer.shape]))
    interleaving = root.stage.interleaving
    if interleaving and interleaving.phases:  # a quotient beyond its range has no results inside the tensor
        quotients = [axis for axis in root.stage.axes if axis.name not in interleaving.phases]
        inside = all_of([inside, *(simplify(less(root.indices[axis.name], axis.hi)) for axis in quotients)])
    return iterations == math.prod(part.extent for part in cache.region) and {*conjuncts(mask)} <= {*conjuncts(inside)}
