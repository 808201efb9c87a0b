"""The rule for short rows whose bounds come from data, as in a sparse matrix: a few threads walk each."""

import math

from nautilus.instructions import WARP, WARPGROUP
from nautilus.lang.ir.expr import as_int, reads
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import size_of
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.mask_bounds import data_bounds
from nautilus.schedule.rules.context import CacheHint, Context, is_gather
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.sizes import Knob, powers_of_two, up_to

_LONG_ROW = 1024  # terms of an average row, beyond which a whole block takes each
_DYNAMIC_ROW = 32  # a guess at them, where the sizes do not tell
_MOST_PER_ROW = WARPGROUP  # threads, along the terms and the row's columns together
_THREADS = Knob((64, 128, 256), 128)  # few, for a block lasts as long as its longest row
_TERMS_PER_STEP = Knob((1, 2, 4, 8), 4)  # of one thread: a vector of f32


def shape_ragged(draft: StageDraft, context: Context) -> bool:
    """Gives a stage in a kernel of ragged rows its loops. Says whether the rule applies."""
    hints = context.hints(draft.name)
    if draft.is_root:
        rows = _ragged_rows(draft.name, context)
        if not rows or draft.sites or (length := _average_length(draft.name, rows, context)) > _LONG_ROW:
            return False
        _cut_rows(draft, context, rows, length)
    if hints.lanes and draft.stage.reduction:
        _walk_row(draft, context, hints.lanes)
    return hints.lanes > 0


def _reductions(root: str, context: Context) -> list[str]:
    return [name for name in context.kernel(root) if context.planner.stages[name].reducer]


def _ragged_rows(root: str, context: Context) -> set[str]:
    """The root's indices that pick a row, if the kernel has only ragged reductions and maps, all left to the rules."""
    rows = [_rows_of(name, context) for name in _reductions(root, context)]
    is_aligned = all(
        x.kind == Attachment.BLOCK and not x.halo and None not in x.index_map.values()
        for x in context.fused(root).values()
    )
    is_open = all(map(context.is_unshaped, context.kernel(root)))
    return set().union(*rows) if all(rows) and is_aligned and is_open and not context.taken_whole(root) else set()


def _rows_of(name: str, context: Context) -> set[str]:
    """The root's indices on which both bounds of a stage's terms depend, through data."""
    ends, index_map = data_bounds(context.planner.stages[name].reduction), context.assignment(name).index_map
    return {followed[1] for end in ends for own in end.free if (followed := index_map.get(own))}


def _average_length(root: str, rows: set[str], context: Context) -> int:
    names = _reductions(root, context)
    if any(as_int(extent_of(index)) is None for name in names for index in context.planner.stages[name].indices):
        return _DYNAMIC_ROW
    return max(map(context.terms, names)) // context.points(root, rows)


def _cut_rows(draft: StageDraft, context: Context, rows: set[str], length: int) -> None:
    """Gives each block some rows. A row's threads go along its fastest other index, and then along its terms."""
    root, pick, hints = draft.name, context.chooser.pick, context.kernels[draft.name]
    order = sorted(context.fastest_first(draft.stage), key=lambda index: index in rows)
    columns = [index for index in order if index not in rows and draft.extent(index) > 1][:1]
    sizes = {x: pick(f"{root}.{x}", up_to(powers_of_two(most=_MOST_PER_ROW), draft.extent(x)), WARP) for x in columns}
    across = math.prod(sizes.values())
    lanes = powers_of_two(most=min(WARP, _MOST_PER_ROW // across))
    hints.lanes = pick(f"{root}.lanes", lanes, length // _TERMS_PER_STEP.default // across)
    threads = pick(f"{root}.threads", _THREADS.choices, _THREADS.default)
    sizes[next(index for index in order if index in rows)] = max(threads // (across * hints.lanes), 1)
    tiles = [draft.cut(index, sizes.get(index, 1), exact=index in sizes) for index in reversed(order)]
    draft.bind([loop for tile in tiles for loop in tile], Level.BLOCK)
    draft.arrange(draft.nest.grid)


def _walk_row(draft: StageDraft, context: Context, lanes: int) -> None:
    """Shares a row's terms among its threads. Each takes neighbours in one wide load, or they do in narrow ones."""
    root = context.root_of(draft.name)
    each = context.chooser.pick(f"{root}.each", _TERMS_PER_STEP.choices, _TERMS_PER_STEP.default)
    step, chunk = draft.split(draft.nest.loop(draft.reducing[0]), lanes * each)
    if each > 1 and context.chooser.decide(f"{root}.wide", True):
        lane, own = draft.split(chunk, each, "le")
        for read in reads(draft.stage.value):
            if context.runs_along(read) == set(draft.reducing) and not is_gather(read):
                context.caches[read.tensor].append(CacheHint(None, step.site))
    else:
        own, lane = draft.split(chunk, lanes, "el")
    order = context.fastest_first(draft.stage)[::-1]
    results = [loop for index in order for loop in draft.inner(index) if size_of([loop]) > 1]
    draft.arrange([*draft.nest.grid, *results, lane, step, own])
    draft.bind([*results, lane], Level.THREAD)
