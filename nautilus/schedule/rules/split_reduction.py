"""The rules for a reduction's terms: chunks (K tiles), and parts for several blocks (split-K)."""

from collections.abc import Collection
from itertools import takewhile

from nautilus.instructions import VECTOR_BYTES, WARP, WIDEST_MATMUL, MatmulUnit
from nautilus.lang.ir.expr import all_of
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.rewrite.mask_bounds import bounds_of
from nautilus.schedule.rules.context import ENOUGH_WAVES, THREADS, Context
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.pick_mma import chained_matmuls, contractions_in, feeding_unit
from nautilus.schedule.rules.sizes import SIZES, Knob, dividing, next_power_of_two, powers_of_two, round_up, up_to

_WIDE = 128  # columns of results, beyond which their accumulator leaves registers for only half a chunk of scores
_FED_STEP, _FED_STEP_ON_FMA = 16, 4  # a chunk that a matmul fills is a multiple of an instruction's terms, or a vector
_CROSSED_CHUNK = 4096  # elements of an operand that pass through shared memory at a time
_MUCH_PADDING = 1.25  # times the terms
_UNEVEN_WAVES = 16  # times as many blocks, where their lengths differ, so that the longest is a small part of the time
_DYNAMIC_SHARES = powers_of_two(4, 512)  # chunks for each block, along a dynamic size
_DYNAMIC_MARGIN = 4  # times the least share, for the first guess, since the size may turn out large


def main_index(draft: StageDraft) -> str:
    """The index of a reduction that is cut into chunks: the one that the user has split, or else the longest."""
    return max(reversed(draft.reducing), key=lambda x: (len(draft.nest.digits_of(x)) > 1, draft.extent(x)))


def chunk_size(draft: StageDraft, context: Context, knob: Knob, step: int) -> int:
    """The terms in a chunk, a multiple of `step`. If they are the columns of another matmul, that decides the sizes."""
    index = main_index(draft)
    if (fixed := draft.fixed_size(index)) is not None:
        return fixed
    if unit := feeding_unit(draft.name, context):
        if not _feeds_along(draft.name, index, context):
            return 1  # each term is a matmul of its own, as in a sum over a batch
        usual = SIZES[unit].chunk_as_columns * (2 if _is_fed_deeply(draft.name, context) else 1)
        knob = Knob(SIZES[unit].columns, usual // _shortening(draft, context, unit))
        step = _FED_STEP if unit.is_tensor_core else _FED_STEP_ON_FMA
    written = draft.written_size(index) or 0
    offered = [round_up(size, step) for size in knob.choices]
    choices = up_to((*offered, written) if written >= step else offered, draft.extent(index), step)
    choices = dividing(choices, context.listed_size(draft.name))
    usual = written if written in choices else _least_padded(choices, knob.default, draft.extent(index))
    return context.chooser.pick(f"{draft.name}.chunk", choices, usual)


def _least_padded(choices: tuple[int, ...], usual: int, extent: int) -> int:
    """Returns the usual chunk, or one of half to twice its size if that needs much less padding."""
    near = [size for size in choices if usual <= 2 * size <= 4 * usual]
    best = min(near, key=lambda size: (round_up(extent, size), abs(size - usual)), default=usual)
    return best if extent > usual and round_up(extent, usual) >= _MUCH_PADDING * round_up(extent, best) else usual


def _feeds_along(reduction: str, index: str, context: Context) -> bool:
    """Whether an index of a reduction is a row or a column of some matmul in its loop."""
    found = contractions_in(context.root_of(reduction), context)
    tiled = (context.assignment(name).index_map[own] for name, x in found for own in (*x.rows, *x.columns))
    return (reduction, index) in tiled


def _is_fed_deeply(reduction: str, context: Context) -> bool:
    """Whether a kernel's one matmul loads both operands anew for each chunk, so that a wide chunk saves loads."""
    (name, _), *others = contractions_in(context.root_of(reduction), context)
    return not others and context.terms(name) > WIDEST_MATMUL


def _shortening(draft: StageDraft, context: Context, unit: MatmulUnit) -> int:
    """By what factor chunks must be shorter than usual, where one matmul feeds another.

    Wide results that the loop carries leave fewer registers for a chunk. A second feeding matmul with operands as wide
    also leaves less shared memory.
    """
    root = context.root_of(draft.name)
    (feeding, carried), width = chained_matmuls(root, context), context.whole_width(root)
    if feeding > 1 and width > _WIDE:
        return 4
    hints = context.hints(root)
    if unit.threads == WARP and width <= _WIDE:  # the usual chunk of mma.sync is half as long to begin with
        return 2 if hints.has_tall_warps and 2 * width > _WIDE else 1
    return 2 if max(carried, 1) * width > _WIDE or hints.is_latency_bound else 1


def cut_terms(draft: StageDraft, size: int) -> tuple[list[Loop], list[Loop]]:
    """Cuts a reduction into chunks. Returns the unbound loops from chunk to chunk, and those within one."""
    index = main_index(draft)
    others = {loop.name: loop for other in draft.reducing for loop in draft.nest.digits_of(other)}.values()
    outside = [loop for loop in others if not loop.mark and index not in loop.indices]
    draft.cut(index, size, exact=True)
    chunk = draft.inner(index)
    outside += draft.nest.digits_of(index)[: -len(chunk) or None]
    steps = sorted((loop for loop in outside if not loop.is_bound), key=lambda loop: draft.nest.position(loop.name))
    return steps, [loop for loop in chunk if not loop.is_bound]


def cut_box_of_terms(draft: StageDraft, context: Context, points: int) -> list[Loop]:
    """Cuts a reduction over several indices into chunks that lie together in memory. Returns the loops between them."""
    order = context.terms_in_memory(draft.name)
    if order != draft.reducing:
        draft.reorder(order)
    choices = up_to(powers_of_two(), context.terms(draft.name))
    room = context.chooser.pick(f"{draft.name}.chunk", choices, points)
    while len(order) > 1 and draft.extent(order[-1]) <= room and not draft.is_dynamic(order[-1]):
        room //= draft.extent(order.pop())
    size = min(next_power_of_two(room), draft.extent(order[-1]))
    return [*map(draft.nest.loop, order[:-1]), *draft.cut(order[-1], size, exact=True)]


def cut_across_layouts(draft: StageDraft, context: Context, across: Collection[str]) -> list[Loop]:
    """Cuts a reduction into chunks that are long along each of the indices `across`. Returns the loops between them.

    Its operands are contiguous along different indices, and this lets each be loaded in whole lines.
    """
    results = size_of(loop for loop in draft.nest.loops if not loop.reduces and not loop.is_in_grid)
    side = next_power_of_two(round((_CROSSED_CHUNK / results) ** (1 / len(across)))) if across else 1
    side = context.chooser.pick(f"{draft.name}.chunk", powers_of_two(WARP, _CROSSED_CHUNK // WARP), side)
    steps: list[Loop] = []
    for index in context.terms_in_memory(draft.name):
        is_cut = index in across
        steps += draft.cut(index, min(side, draft.extent(index)), exact=True) if is_cut else [draft.nest.loop(index)]
    names = [loop.name for loop in steps]
    draft.reorder([*names, *(loop.name for loop in draft.nest.loops if loop.reduces and loop.name not in names)])
    return steps


def share_loops(draft: StageDraft, loops: list[Loop], parts: int, level: Level = Level.BLOCK) -> list[Loop]:
    """Shares out nested loops among at most so many blocks. Returns the loops within one.

    A loop that is too short for that gives each of its iterations to other blocks, and the next one goes on.
    """
    first, *rest = loops
    size = first.size or 1
    if 2 * size <= parts and rest and rest[0].size and level == Level.BLOCK:
        return [draft.share_among(level, first, 1), *share_loops(draft, rest, parts // size)]
    each = -(-size // parts)
    return [draft.share_among(level, first, round_up(each, VECTOR_BYTES) if each > THREADS else each), *rest]


def static_size(loops: list[Loop]) -> int:
    """The iterations of nested loops, as far inwards as their extents are known."""
    return size_of(takewhile(lambda loop: loop.size is not None and loop.is_free, loops))


def joined(draft: StageDraft, loops: list[Loop]) -> list[Loop]:
    """Fuses nested loops over chunks where it can, so that a pipeline does not drain between them."""
    if len(loops) <= 1 or not _may_fuse(draft, loops):
        return loops
    names, terms = [loop.name for loop in loops], [loop.name for loop in draft.nest.loops if loop.reduces]
    if not any(terms[at : at + len(names)] == names for at in range(len(terms))):
        draft.reorder([*names, *(name for name in terms if name not in names)])
    whole = loops[0]
    for loop in loops[1:]:
        whole = draft.fuse(whole, loop)
    return [whole]


def _may_fuse(draft: StageDraft, loops: list[Loop]) -> bool:
    is_users = bool(draft.nest.orders) or any(draft.is_pinned(loop) or loop.name in draft.sites for loop in loops)
    return not is_users and not draft.stage.has_moving_bounds and all(loop.size is not None for loop in loops)


def note_chunk_site(draft: StageDraft, context: Context, steps: list[Loop]) -> Site | None:
    """Records the loop at which fused stages and caches stand: the one that the user named, or the last of `steps`."""
    named = [x for x in draft.nest.loops if x.reduces and not x.is_bound and x.name in draft.written.of_stages]
    if loops := named or steps:
        context.chunk_sites[draft.name] = max(loops, key=lambda loop: draft.nest.position(loop.name)).site
    return context.chunk_sites.get(draft.name)


def split_k(draft: StageDraft, context: Context, steps: list[Loop], least: int, waves: int) -> list[Loop]:
    """Lets blocks share a long reduction where there are too few tiles for so many `waves` of blocks.

    Each takes `least` chunks or more. Returns `steps`, the loops from chunk to chunk, as they are within one block.
    """
    levels = _levels_for_parts(draft, context) if steps and not draft.is_pinned(steps[0]) else []
    if not levels:
        return steps
    first, *rest = steps
    if first.size is None:
        knob = Knob(_DYNAMIC_SHARES, _DYNAMIC_MARGIN * least)
        return [share_dynamic_loop(draft, context, first, knob), *rest] if Level.BLOCK in levels else steps
    chunks = static_size(steps) if Level.BLOCK in levels and not draft.sites else first.size
    parts = _parts(draft, context, chunks // least, waves, levels)
    if parts == 1:
        return steps
    suits_cluster = parts in powers_of_two(most=min(context.target.blocks_per_cluster, first.size))
    usable = [x.value for x in levels if x == Level.BLOCK or suits_cluster]
    # Fused stages would each need a merge kernel, which a cluster spares.
    usual = usable[-1] if context.fused(context.root_of(draft.name)) else usable[0]
    level = context.chooser.pick(f"{draft.name}.merge", usable, usual)
    if has_lengths_from_data(context.root_of(draft.name), context) and first.size >= parts and not draft.sites:
        within, part = draft.split(first, parts, "sb")  # the blocks take turns, so any length is shared evenly
        draft.bind([part], Level(level))
        return [within, *rest]
    return share_loops(draft, steps, parts, Level(level))


def _levels_for_parts(draft: StageDraft, context: Context) -> list[Level]:
    """The levels that could share a reduction: blocks if nothing in the kernel needs its result, and a cluster."""
    root, kind = context.root_of(draft.name), context.assignment(draft.name).kind
    is_paired = context.hints(draft.name).is_paired
    nests = [draft.nest, *(member.nest for member in context.planner.members_of(root))]
    is_shared = any(x.reduces or (x.level == Level.CLUSTER and not is_paired) for nest in nests for x in nest.grid)
    if is_shared or kind not in (Attachment.ROOT, Attachment.BLOCK):
        return []
    possible = {
        Level.BLOCK: kind == Attachment.ROOT and all(x.kind != Attachment.BESIDE for x in context.fused(root).values()),
        Level.CLUSTER: context.target_for(root).blocks_per_cluster > 1 and not is_paired,
    }
    return [level for level, is_possible in possible.items() if is_possible]


def _parts(draft: StageDraft, context: Context, most: int, waves: int, levels: list[Level]) -> int:
    """Chooses into how many parts a reduction is split. By default it is split only if half the GPU would be idle."""
    nest = draft.nest if draft.is_root else context.planner.members[context.root_of(draft.name)].nest
    blocks = context.planner.problem.likely_size(x.extent for x in nest.grid)
    wanted = waves * context.target_for(draft.name).multiprocessors
    if has_lengths_from_data(context.root_of(draft.name), context):
        wanted *= _UNEVEN_WAVES
    most = min(most, wanted // blocks)
    if Level.BLOCK not in levels:
        most = min(most, context.target.blocks_per_cluster)
    choices = powers_of_two(most=most)
    if Level.BLOCK in levels and most // 2 > context.target.blocks_per_cluster:  # a number that fills the last wave
        choices = tuple(sorted({*choices, most // 2}))
    return context.chooser.pick(f"{draft.name}.parts", choices, most // 2 if blocks < wanted // 2 else 1)


def share_dynamic_loop(draft: StageDraft, context: Context, loop: Loop, knob: Knob) -> Loop:
    """Gives each block a fixed share of a dynamic loop, whose extent decides their number. Returns the inner loop."""
    blocks = context.planner.problem.likely_size(x.extent for x in draft.nest.grid)
    is_few = blocks < ENOUGH_WAVES * context.target.multiprocessors
    share = context.chooser.pick(f"{draft.name}.share", (0, *knob.choices), knob.default if is_few else 0)
    return draft.share_among(Level.BLOCK, loop, share) if share else loop


def trimming_indices(stage: str, context: Context) -> dict[str, bool]:
    """The indices on which the bounds of a reduction's terms depend, each with whether only the upper one does."""
    reduction, found = context.planner.stages[stage].reduction, dict[str, bool]()
    if reduction is None:
        return found
    for index in reduction.ranges:
        lo, hi = bounds_of(all_of([reduction.where, reduction.support]), index.name)
        found |= dict.fromkeys(hi.free if hi else (), True) | dict.fromkeys(lo.free if lo else (), False)
    return found


def has_lengths_from_data(root: str, context: Context) -> bool:
    """Whether data says how many terms the blocks of a kernel have, so that some may take far longer than others."""
    for stage in (context.planner.stages[name] for name in context.kernel(root)):
        if reduction := stage.reduction:
            mask, axes = all_of([reduction.where, reduction.support]), {axis.name for axis in stage.axes}
            ends = (end for index in reduction.ranges for end in bounds_of(mask, index.name))
            if reduction.visits or any(end and end.tensors and end.free & axes for end in ends):
                return True
    return False
