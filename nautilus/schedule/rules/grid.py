"""The rules for a kernel's grid: which loops of its root are blocks, in what order, and which blocks form clusters."""

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.expr import Const, all_of
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.rewrite.mask_bounds import bounds_of
from nautilus.schedule.rules.block_tile import BlockTile
from nautilus.schedule.rules.context import HELD_PER_THREAD, THREADS, Context
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import HELD
from nautilus.schedule.rules.matmul_tile import matmul_tile
from nautilus.schedule.rules.pick_mma import contractions_in
from nautilus.schedule.rules.sizes import powers_of_two, round_up, up_to
from nautilus.schedule.rules.split_reduction import trimming_indices
from nautilus.schedule.rules.stage_results import has_room_for_totals

_TERMS_A_TOTAL = 32  # of a block, beside which adding its totals to those of the others counts for little
_SCATTER_RESIDENTS = 4  # blocks on a multiprocessor, at least
_LEAST_SHARE = 2048  # elements of a row for each block of a cluster; fewer would not pay for its barriers
_HELD_IN_CLUSTER = 2 * THREADS * HELD_PER_THREAD  # elements that such a block holds, which lets two be resident
_HELD_ALONE = 2 * _HELD_IN_CLUSTER  # one block does better up to this, since it needs no cluster


def cut_grid(draft: StageDraft, context: Context, per_thread: bool = False, last: tuple[str, ...] = ()) -> None:
    """Binds the tiles of a root to blocks. The `last` indices vary fastest, in that order."""
    sizes, order = _tile(draft, context, per_thread), context.fastest_first(draft.stage)
    has_fused = bool(context.fused(draft.name))
    if not sizes and order and (has_fused or not draft.stage.scan):  # fused stages need a loop to stand in
        sizes = _one_block(draft, order[-1])
    is_exact = has_fused or draft.stage.has_moving_bounds or context.kernels[draft.name].unit is not None
    indices = sorted(sizes, key=lambda index: (last.index(index) if index in last else -1, -order.index(index)))
    outer = [loop for index in indices for loop in draft.cut(index, sizes[index], is_exact and sizes[index] > 1)]
    draft.bind(_paired(draft, context, _in_runs_of_tiles(draft, context, outer)), Level.BLOCK)
    _longest_first(draft, context)


def _tile(draft: StageDraft, context: Context, per_thread: bool) -> dict[str, int]:
    """The size of a block's tile along each index that it does not take whole."""
    parted = [x for x in draft.spatial if (draft.name, x) not in context.partition.whole or draft.written_size(x)]
    first = None if per_thread else next(contractions_in(draft.name, context), None)
    if first and (first[0] == draft.name or not draft.is_threaded):
        return matmul_tile(draft, context, *first, parted)
    return BlockTile(draft, context, parted).sizes(per_thread)


def _one_block(draft: StageDraft, slowest: str) -> dict[str, int]:
    """Provides a block loop of one iteration. Returns the tile sizes that are still to be cut for that."""
    if draft.extent(slowest) == 1:
        return {slowest: 1}
    draft.bind([draft.split_off(slowest)], Level.BLOCK)
    return {}


def _in_runs_of_tiles(draft: StageDraft, context: Context, outer: list[Loop]) -> list[Loop]:
    """Gives each block of a scatter many tiles, if it can keep totals of its own. Returns the loops over blocks."""
    if not draft.stage.scatter or not outer or draft.sites or not has_room_for_totals(draft.name, context):
        return outer
    wanted = _SCATTER_RESIDENTS * context.target.multiprocessors
    tiles = outer[0].size or 1
    terms = size_of(loop for loop in draft.nest.loops if loop not in outer)
    totals = context.planner.problem.likely_size(context.planner.buffers[draft.name].shape)
    least = min(tiles, -(-size_of(outer) // wanted), -(-_TERMS_A_TOTAL * totals // terms))
    if (each := context.chooser.pick(f"{draft.name}.tiles", up_to((least, 2 * least, 4 * least), tiles), least)) == 1:
        return outer
    block, within = draft.split(outer[0], each, "bs")
    draft.outer += [block.name, within.name]
    context.chunk_sites[draft.name] = within.site
    return [block, *outer[1:]]


def _paired(draft: StageDraft, context: Context, outer: list[Loop]) -> list[Loop]:
    """Lets two tiles with the same columns form a cluster, which loads their right operand once. Returns the rest."""
    hints = context.kernels[draft.name]
    even = [loop for loop in outer if set(loop.indices) <= set(hints.pairable) and (loop.size or 1) % 2 == 0]
    has_clusters = context.target_for(draft.name).blocks_per_cluster > 1
    is_possible = even and has_clusters and not draft.nest.bound_to(Level.CLUSTER) and not draft.sites
    if not is_possible or not context.chooser.decide(f"{draft.name}.paired", False):
        return outer
    rest, pair = draft.split(even[-1], 2, "bc")
    draft.outer += [rest.name, pair.name]
    draft.bind([pair], Level.CLUSTER)
    hints.is_paired = True
    return [rest if loop == even[-1] else loop for loop in outer]


def _longest_first(draft: StageDraft, context: Context) -> None:
    """Starts the blocks with most terms first, as under a causal mask, so that short ones fill the end."""
    split_here = {directive.results[0].text for directive in draft.added if directive.name == "split"}
    for name in (draft.name, *context.fused(draft.name)):
        index_map = context.assignment(name).index_map
        for own, grows in trimming_indices(name, context).items():
            along = (x for x in draft.nest.bound_to(Level.BLOCK) if index_map.get(own) == (draft.name, x.indices[-1]))
            loop, is_uneven = next(along, None), grows or _only_shrinks(name, own, context)
            if loop and loop.name in split_here and loop.size != 1 and is_uneven:
                context.kernels[draft.name].uneven = loop.name
                if grows:
                    draft.do("reverse", loop.name)
                return


def _only_shrinks(stage: str, index: str, context: Context) -> bool:
    """Whether an index moves the lower bound of a reduction's terms, and not the upper one too as a window does."""
    reduction = context.planner.stages[stage].reduction
    assert reduction is not None
    ends = (bounds_of(all_of([reduction.where, reduction.support]), term.name)[1] for term in reduction.ranges)
    return not any(end and index in end.free for end in ends)


def share_row(draft: StageDraft, context: Context) -> None:
    """Shares a row among a cluster, if it is too long for the registers of one block."""
    root, hints, row = draft.name, context.kernels[draft.name], context.longest_row(draft.name)
    whole = [index for _, index in context.taken_whole(root)]
    if context.partition.fusions.get(root) != HELD or hints.unit or not _all_walk_one_row(draft, context, whole, row):
        return
    counts = powers_of_two(most=min(context.target_for(root).blocks_per_cluster, row // _LEAST_SHARE))
    enough = next((n for n in counts if row <= (_HELD_ALONE if n == 1 else _HELD_IN_CLUSTER * n)), counts[-1])
    if (count := context.chooser.pick(f"{root}.cluster", counts, enough)) > 1:
        hints.cluster, hints.row = count, row
        for index in whole:
            bind_to_cluster(draft, index, context)


def _all_walk_one_row(draft: StageDraft, context: Context, whole: list[str], row: int) -> bool:
    """Whether a root is a map along one row, and the stages fused into it are maps or reductions along the same."""

    def walks_it(name: str) -> bool:
        reduction, assignment = context.planner.stages[name].reduction, context.assignment(name)
        is_along = reduction is None or [index.hi for index in reduction.ranges] == [Const(row)]
        is_aligned = None not in assignment.index_map.values() and not assignment.halo
        return is_along and is_aligned and not context.planner.directives[name]

    is_unsplit = all(len(draft.nest.digits_of(index)) == 1 and draft.extent(index) == row for index in whole)
    return not draft.stage.reducer and len(whole) <= 1 and is_unsplit and all(map(walks_it, context.fused(draft.name)))


def bind_to_cluster(draft: StageDraft, index: str, context: Context) -> None:
    """Shares out an index that walks the kernel's row among its cluster, in parts that start at whole vectors."""
    hints = context.hints(draft.name)
    each = round_up(-(-hints.row // hints.cluster), VECTOR_BYTES)
    draft.share_among(Level.CLUSTER, draft.nest.loop(index), each, "ci")
