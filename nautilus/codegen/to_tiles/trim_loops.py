"""Turns masks into loop bounds: a loop over chunks of terms skips those at both ends in which no term counts.

Where `skip` has made a list of tiles (see tile_lists.py), the loop walks that list instead.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from nautilus.codegen.ir.tile import (
    Axis,
    Map,
    Node,
    Reduce,
    SerialLoop,
    SyncKind,
    Uniform,
    at_iteration,
    is_sync,
    tiles_read,
    tiles_written,
    walk,
)
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.lang.arith.simplify import Linear, linear, simplify
from nautilus.lang.ir.expr import ZERO, Expr, Var, all_of, as_int, conjuncts, equal, maximum, minimum, reads, substitute
from nautilus.schedule.directives import Merge
from nautilus.schedule.plan.plan import Accumulated, KernelPlan, Member, MemorySpace
from nautilus.schedule.plan.sites import loops_of
from nautilus.schedule.rewrite.computation import VISIT, Visits, extent_of
from nautilus.schedule.rewrite.mask_bounds import Bounds, bounds_of, data_bounds, for_some, hull, without_shortcuts

_LISTED_SHARE = 4  # for estimates, a list has one tile in so many


def trimmed(
    loop: SerialLoop, owner: Member, inside: Sequence[Axis], kernel: KernelPlan, tiles: TileTable
) -> list[Node]:
    """A reduction's loop, with its bounds tightened. `inside` are the owner's loops that vary within one iteration."""
    plan, writers = tiles.plan, _writers_inside(loop, kernel, tiles)
    if not _may_skip_iterations(loop, writers, owner, kernel, tiles):
        return [loop]
    own = _own_axes(loop, owner, inside, tiles)
    varying = [axis.name for axis in inside if axis not in own]
    if any(cache.is_multicast and plan.kernel_of(cache.site.stage) is kernel for cache in plan.caches.values()):
        varying.append(kernel.rank)  # blocks that share loads walk in step
    counting = (owner, *kernel.carried_by(owner), *writers)
    if not own and (listed := _listed(loop, counting, varying, tiles)):
        return listed
    lo, hi = reduce(hull, (_bounds(loop, member, varying, member is not owner, tiles) for member in counting))
    if lo is None and hi is None:
        return [loop]
    # One iteration stays, unless each thread is on its own. Masks make it harmless, and a pipeline can count on it.
    in_range, last, least = plan.ranges.simplify, maximum(loop.extent - 1, 0), 0 if own else 1
    first = in_range(minimum(maximum(lo, 0), last)) if lo else ZERO
    values = [Uniform(f"{loop.name}.first", first, axes=own)] if first is not ZERO else []
    start = Var(values[0].name) if values else ZERO
    count = in_range(minimum(maximum(hi, start + least), loop.extent) - start if hi else loop.extent - start)
    if count is loop.extent:
        return [loop]
    most, typical = plan.ranges.bounds(loop.extent), _typical(loop, owner) if lo and lo.tensors else None
    values.append(Uniform(f"{loop.name}.count", count, (min(most[0], least), most[1]), own, typical))
    body = at_iteration(loop.body, loop.name, start + Var(loop.name)) if start is not ZERO else loop.body
    return [*values, replace(loop, extent=Var(values[-1].name), body=body)]


def _listed(loop: SerialLoop, counting: Sequence[Member], varying: Sequence[str], tiles: TileTable) -> list[Node]:
    """Makes a loop walk only the listed tiles. Empty unless all the `counting` members have one list that suits it."""
    owner, ranges = counting[0], tiles.plan.ranges
    lists = [_list_of(member) for member in counting if not member.stage.made_for]
    if not (visits := lists[0]) or any(not x or (x.count, x.tile) != (visits.count, visits.tile) for x in lists):
        return []
    term = linear(owner.indices[visits.index])
    chunk = term.terms.get(Var(loop.name), 0)
    lo, hi = ranges.bounds((term - Linear({Var(loop.name): chunk})).expr)
    if chunk <= 0 or visits.size % chunk or lo < 0 or hi >= chunk:
        return []
    each, now = visits.size // chunk, Var(loop.name)
    count, tile = (
        tiles.looked_up(substitute(x, {**owner.indices, VISIT.name: now // each})) for x in (visits.count, visits.tile)
    )
    if not (count.free | tile.free).isdisjoint(varying):
        return []
    # As in a trimmed loop, one iteration stays. The last tile may have chunks beyond the loop's end, which would
    # have no masks of their own.
    if each > 1 and not ranges.proves(equal(loop.extent % each, 0)):
        return []
    most = ranges.bounds(loop.extent)
    typical = as_int(ranges.simplify(loop.extent // _LISTED_SHARE + 1))
    length = Uniform(
        f"{loop.name}.count", minimum(maximum(count * each, 1), loop.extent), (min(most[0], 1), most[1]), (), typical
    )
    return [
        length,
        replace(loop, extent=Var(length.name), body=at_iteration(loop.body, loop.name, tile * each + now % each)),
    ]


def _list_of(member: Member) -> Visits | None:
    """A member's list of tiles, if it is known that no term counts outside them."""
    reduction = member.stage.reduction
    if reduction is None or reduction.visits is None:
        return None
    needed, known = (
        {*map(simplify, conjuncts(without_shortcuts(x)))} for x in (reduction.visits.needed, reduction.support)
    )
    return reduction.visits if needed <= known else None


def _writers_inside(loop: SerialLoop, kernel: KernelPlan, tiles: TileTable) -> list[Member]:
    """The members that add their terms to global memory in each iteration, and so need only those that have any."""
    atomic = (
        x for x in kernel.members if isinstance(x.write, Accumulated) and x.write.merge == Merge.ATOMIC and x.site
    )
    return [x for x in atomic if any(around.id == loop.name for around in loops_of(x.name, tiles.plan.members))]


def _may_skip_iterations(
    loop: SerialLoop, writers: Sequence[Member], owner: Member, kernel: KernelPlan, tiles: TileTable
) -> bool:
    """Whether a loop may skip iterations. It may not if it slides a window, stores, or has a cluster barrier."""
    slides = any(member.window and member.window.loop.id == loop.name for member in kernel.members)
    added_to = {member.name for member in writers if member.site and member.site.stage == owner.name}
    written = (tiles.tiles[name] for name in tiles_written(loop.body))
    stores = any(tile.space == MemorySpace.GLOBAL and tile.tensor not in added_to for tile in written)
    return not (slides or stores or any(is_sync(node, SyncKind.CLUSTER_BARRIER) for node in walk(loop.body)))


def _own_axes(loop: SerialLoop, owner: Member, inside: Sequence[Axis], tiles: TileTable) -> tuple[Axis, ...]:
    """The thread loops on which bounds from data depend, if threads need not walk the loop in step."""
    reduction = owner.stage.reduction
    assert reduction is not None
    work = [node for node in walk(loop.body) if not isinstance(node, SerialLoop)]
    if not all(x.depth == 1 if isinstance(x, Map) else isinstance(x, Reduce) and not x.mma for x in work):
        return ()
    spaces = {tiles.tiles[name].space for name in tiles_read(work) | tiles_written(work)}
    has_atomics = any(isinstance(x, Reduce) and x.is_atomic for x in work)
    if has_atomics or not spaces <= {MemorySpace.GLOBAL, MemorySpace.REGISTER}:
        return ()
    rows = {loop.id for loop in owner.threaded if not loop.reduces}
    data = reads(tiles.resolve(reduction.where, owner, served=False))
    return tuple(axis for axis in inside if axis.name in rows and any(axis.name in read.free for read in data))


def _typical(loop: SerialLoop, owner: Member) -> int | None:
    """The iterations of an average row, for estimates. Rows whose starts come from data share the terms evenly."""
    needed = {name for end in data_bounds(owner.stage.reduction) for name in end.free}
    needed = needed.union(*owner.stage.reduction.needs.values()) if owner.stage.reduction else needed
    sizes = [as_int(loop.extent), *(as_int(extent_of(axis)) for axis in owner.stage.axes if axis.name in needed)]
    return None if None in sizes else (sizes[0] or 0) // math.prod(size or 1 for size in sizes[1:]) + 1


def _bounds(loop: SerialLoop, member: Member, varying: Sequence[str], is_inside: bool, tiles: TileTable) -> Bounds:
    """The iterations outside which none of a member's terms counts. One that `is_inside` has loops of its own there."""
    reduction = member.stage.reduction
    assert reduction is not None
    tests = (x for x in conjuncts(all_of([reduction.where, reduction.support])) if x.tensors <= tiles.buffers.keys())
    condition: Expr = tiles.resolve(all_of(tests), member, served=False)
    own = (*member.private, *member.nest.loops) if is_inside else ()
    return bounds_of(for_some(condition, {*varying, *(x.id for x in own)}, tiles.plan.ranges), loop.name)
