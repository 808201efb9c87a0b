"""Masks become loop bounds: a loop over chunks of terms skips those at both ends in which no term counts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from nautilus.codegen.ir.tile import (
    Axis,
    Let,
    Loop,
    Map,
    Node,
    Reduce,
    Sync,
    at_iteration,
    tiles_read,
    tiles_written,
    walk,
)
from nautilus.codegen.to_tiles.accesses import TileTable
from nautilus.lang.ir.expr import ZERO, Expr, Var, all_of, as_int, conjuncts, maximum, minimum, reads
from nautilus.schedule.plan.plan import Member, rank_of
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.mask_bounds import Bounds, bounds_of, for_some, hull


def trimmed(loop: Loop, host: Member, later: Sequence[Axis], places: TileTable) -> list[Node]:
    """`later` are the host's loops that vary within one iteration."""
    plan = places.plan
    members, own = [host, *plan.rolled_in(host.name)], _own_axes(loop, host, later, places)
    varying = [axis.name for axis in later if axis not in own]
    root = plan.root_of(host.name)
    if any(copy.is_multicast and plan.root_of(copy.site.stage) == root for copy in plan.copies.values()):
        varying.append(rank_of(root))  # blocks that share loads walk in step
    lo, hi = reduce(hull, (_bounds(loop, placed, varying, places) for placed in members))
    slides = any(placed.window and placed.window.loop.id == loop.name for placed in plan.stages.values())
    stores = any(places.tiles[name].space == "global" for name in tiles_written(loop.body))
    meets = any(isinstance(node, Sync) and node.kind == "cluster" for node in walk(loop.body))
    if (lo is None and hi is None) or slides or stores or meets:
        return [loop]
    # One iteration stays, unless each thread is on its own. Masks make it harmless, and a pipeline can count on it.
    simplify, last, least = plan.ranges.simplify, maximum(loop.extent - 1, 0), int(not own)
    first = simplify(minimum(maximum(lo, 0), last)) if lo else ZERO
    lets = [Let(f"{loop.name}.first", first, axes=own)] if first is not ZERO else []
    start = Var(lets[0].name) if lets else ZERO
    count = simplify(minimum(maximum(hi, start + least), loop.extent) - start if hi else loop.extent - start)
    if count is loop.extent:
        return [loop]
    most, typical = plan.ranges.bounds(loop.extent), _typical(loop, host) if lo and lo.tensors else None
    lets.append(Let(f"{loop.name}.count", count, (min(most[0], least), most[1]), own, typical))
    body = at_iteration(loop.body, loop.name, start + Var(loop.name)) if start is not ZERO else loop.body
    return [*lets, replace(loop, extent=Var(lets[-1].name), body=body)]


def _own_axes(loop: Loop, host: Member, later: Sequence[Axis], places: TileTable) -> tuple[Axis, ...]:
    """The thread loops on which bounds from data depend, if threads need not walk the loop in step."""
    reduction = host.stage.reduction
    assert reduction is not None
    work = [node for node in walk(loop.body) if not isinstance(node, Loop)]
    if not all(x.depth == 1 if isinstance(x, Map) else isinstance(x, Reduce) and not x.instruction for x in work):
        return ()
    if any(places.tiles[name].space not in ("global", "register") for name in tiles_read(work) | tiles_written(work)):
        return ()
    rows = {x.id for x in host.threaded if not x.reduces}
    data = reads(places.resolve(reduction.where, host, served=False))
    return tuple(axis for axis in later if axis.name in rows and any(axis.name in read.free for read in data))


def _typical(loop: Loop, host: Member) -> int | None:
    """Rows whose starts come from data are taken to share the terms evenly."""
    needed = set().union(*host.stage.reduction.needs.values()) if host.stage.reduction else set()
    sizes = [as_int(loop.extent), *(as_int(extent_of(axis)) for axis in host.stage.axes if axis.name in needed)]
    return None if None in sizes else (sizes[0] or 0) // math.prod(size or 1 for size in sizes[1:]) + 1


def _bounds(loop: Loop, placed: Member, later: Sequence[str], places: TileTable) -> Bounds:
    reduction = placed.stage.reduction
    assert reduction is not None
    tests = (
        test
        for test in conjuncts(all_of([reduction.where, reduction.support]))
        if test.tensors <= places.buffers.keys()
    )
    condition: Expr = places.resolve(all_of(tests), placed, served=False)
    own = (*placed.private, *placed.nest.loops) if placed.is_rolled else ()
    return bounds_of(for_some(condition, {*later, *(x.id for x in own)}, places.plan.ranges), loop.name)
