"""The rule for short rows whose bounds come from data: a few threads walk each."""

import math

from nautilus.instructions import WARP
from nautilus.lang.ir.expr import as_int, reads
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.loop_nest import size_of
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.mask_bounds import data_bounds
from nautilus.schedule.rules.context import CacheHint, Context
from nautilus.schedule.rules.draft import POWERS, StageScheduler, up_to

_LONG, _UNKNOWN = 1024, 32  # terms of an average row: beyond the first, a block takes each; the second is a guess


def _rows_of(name: str, context: Context) -> set[str]:
    """The root's indices on which both bounds of a stage's terms depend, through data."""
    ends, index_map = data_bounds(context.planner.stages[name].reduction), context.partition.assigned[name].index_map
    return {leader[1] for end in ends for own in end.free if (leader := index_map.get(own))}


def _ragged(root: str, context: Context) -> tuple[set[str], int]:
    """For a kernel of such reductions and of maps, which the user has left alone: their rows, and an average length."""
    planner, fused = context.planner, context.partition.fused(root)
    folds = [name for name in (root, *fused) if planner.stages[name].reduction or planner.stages[name].linear_form]
    rows = [_rows_of(name, context) for name in folds]
    is_plain = all(x.kind == "block" and not x.halo and None not in x.index_map.values() for x in fused.values())
    is_open = all(d.name == "balance" for name in (root, *fused) for d in planner.directives[name])
    if not (folds and all(rows) and is_plain and is_open) or any(x[0] == root for x in context.partition.whole):
        return set(), 0
    indices = set.union(*rows)
    extents = [x for name in folds for x in planner.stages[name].indices if as_int(extent_of(x)) is None]
    count = math.prod(context.extent((root, index)) for index in indices)
    return indices, _UNKNOWN if extents else max(map(context.terms, folds)) // count


def shape_ragged(draft: StageScheduler, context: Context) -> bool:
    """False if the rule does not apply."""
    root, pick = context.root_of(draft.name), context.chooser.pick
    wish = context.kernels[root]
    if draft.placed.site is None:
        rows, length = _ragged(root, context)
        if not rows or length > _LONG or draft.sites:
            return False
        order = sorted(context.fastest_first(draft.stage), key=lambda index: index in rows)
        wide = [index for index in order if index not in rows and draft.extent(index) > 1][:1]
        sizes = {x: pick(f"{root}.{x}", up_to(POWERS[:8], draft.extent(x)), WARP) for x in wide}
        across = math.prod(sizes.values())
        wish.lanes = pick(f"{root}.lanes", [n for n in POWERS[:6] if n * across <= 128], length // 4 // across)
        down = max(pick(f"{root}.threads", (64, 128, 256), 128) // (across * wish.lanes), 1)
        sizes[next(index for index in order if index in rows)] = down
        tiles = [draft.cut(x, sizes.get(x, 1), exact=x in sizes) for x in reversed(order)]
        draft.bind([loop for tile in tiles for loop in tile], "block")
        draft.arrange(draft.nest.grid)
    if wish.lanes and draft.stage.reduction:
        each = pick(f"{root}.each", (1, 2, 4, 8), 4)
        step, chunk = draft.split(draft.nest.loop(draft.reducing[0]), wish.lanes * each)
        # A thread takes neighbours in one wide load, or the threads of a row do in narrow ones.
        is_wide = each > 1 and context.chooser.decide(f"{root}.wide", True)
        lane, own = draft.split(chunk, each, "le") if is_wide else draft.split(chunk, wish.lanes, "el")[::-1]
        for read in reads(draft.stage.value) if is_wide else ():
            if context.runs_along(read) == set(draft.reducing) and not any(arg.tensors for arg in read.args):
                context.caches[read.tensor].append(CacheHint(None, Site(draft.name, step.name)))
        order = context.fastest_first(draft.stage)[::-1]
        results = [loop for index in order for loop in draft.inner(index) if size_of([loop]) > 1]
        draft.arrange([*draft.nest.grid, *results, lane, step, own])
        draft.bind([*results, lane], "thread")
    return bool(wish.lanes)
