"""The rule for contractions: a tile of results, the terms in chunks, and threads laid out for the unit."""

import math
from dataclasses import replace
from itertools import chain

from nautilus.instructions import FMA, LINE_BYTES, WARP, WIDEST_MATMUL
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.rules.context import ENOUGH_WAVES, Context
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.grid import cut_grid
from nautilus.schedule.rules.matmul_caches import MOST_UNROLLED, OperandHints
from nautilus.schedule.rules.matmul_threads import lay_out_threads
from nautilus.schedule.rules.pick_mma import Contraction, feeding_unit, find_contraction
from nautilus.schedule.rules.sizes import LARGEST_TILE, SIZES, Knob, round_up
from nautilus.schedule.rules.split_reduction import chunk_size, cut_terms, joined, main_index, note_chunk_site, split_k

_ONE_CHUNK = 256  # terms, at most, that a matmul inside another's loop takes at once
_UNROLLED = Knob((4, 8, 16), 8)  # terms of such a matmul on ordinary cores
_BUSY_RESULTS, _MOST_RESIDENT = 128 * 64, 4  # results that keep eight warps busy; blocks that may share them
_STREAMING_ROWS = 32  # with no more rows or columns than this, a matmul is bound by memory
_CACHED_MULTIPLY_ADDS = 2048  # which take 32 KB. In a longer loop, warps wait for their instructions
_LONGEST_RUN = 8  # pixels in a chunk of a filter's gradient; beyond that, few loads are left to save
_LEAST_CHUNKS, _LEAST_CHAINED_CHUNKS = 8, 4  # for each block of a split, to pay for its pipeline and its merge


def shape_matmul(draft: StageDraft, context: Context) -> bool:
    """Gives a contraction its loops. Says whether the rule applies."""
    found = _contraction(draft, context)
    if found is None:
        return False
    is_asked = context.planner.find(draft.name, "tensorize") is not None
    # Back to back with another matmul, whose results are its operand or the other way round.
    own = context.assignment(draft.name)
    is_chained = own.kind == Attachment.TERMS or bool(feeding_unit(own.host or draft.name, context))
    outer = _cut_results(draft, context, found, is_chained)
    steps, chunk = _cut_terms(draft, context, found, is_chained)
    if is_asked and found.unit.is_tensor_core:
        parted, chunk = _fitted(draft, found, chunk)
        outer += parted
    bound, walked = lay_out_threads(draft, context, found, is_chained)
    if found.format is None and not found.taps:
        chunk = _within_instruction_cache(draft, chunk, size_of(walked))
    batch = [loop for index in draft.spatial if index not in found.tiled for loop in draft.inner(index)]
    middle = (*steps, *bound) if context.in_loop_of(draft.name) else (*bound, *steps)
    draft.arrange([*draft.nest.grid, *outer, *middle, *chunk, *batch, *walked])
    if found.unit.is_tensor_core and not is_asked:
        draft.do("tensorize", found.unit.name)
    OperandHints(draft, context, found, steps, chunk).leave(note_chunk_site(draft, context, steps), is_chained)
    return True


def _contraction(draft: StageDraft, context: Context) -> Contraction | None:
    """The stage's contraction, unless the user's directives leave no room for this rule."""
    found = find_contraction(draft.stage, {index: draft.extent(index) for index in draft.spatial}, context)
    if found is None or draft.has_inner_site or draft.written.serial:
        return None
    has_thread_loops = any(loop.level == Level.THREAD for loop in draft.member.threaded)
    if has_thread_loops and not context.planner.find(draft.name, "tensorize"):
        found = replace(found, unit=FMA, format=None)
    fuses_sides = any(found.column in x.indices for x in draft.inner(found.row) if x.level != Level.BLOCK)
    return None if fuses_sides or (draft.member.private and found.unit == FMA) else found


def _cut_results(draft: StageDraft, context: Context, found: Contraction, is_chained: bool) -> list[Loop]:
    """Cuts a tile that whole instructions cover. Returns the outer loops that stay serial, inside another stage."""
    if draft.is_root:
        cut_grid(draft, context, last=found.tiled)
    (rows, columns), (least_rows, least_columns, least_terms) = found.tiled_sides, found.least
    row_step = 1 if found.group else least_rows
    is_filled = len(rows) > 1 and draft.tile_size(rows) % row_step == 0  # by its several indices together
    outer = [] if is_filled else _pad(draft, rows[0], row_step)
    step = least_terms if is_chained else least_columns
    outer += _pad(draft, columns[0], 2 * step, 2) if context.is_wide(draft.name) else _pad(draft, columns[0], step)
    context.hints(draft.name).unit = found.unit
    return outer


def _fitted(draft: StageDraft, found: Contraction, chunk: list[Loop]) -> tuple[list[Loop], list[Loop]]:
    """Fits a written tile to a written instruction: pads what it does not divide, and splits what is too large.

    Returns the loops over the parts of the tile, and those within a chunk.
    """

    def fit(loop: Loop, step: int, most: int, longest: int = WIDEST_MATMUL) -> tuple[Loop, Loop] | None:
        size = loop.size or 0
        fits = size % step == 0 and size <= max(most, min(longest, WIDEST_MATMUL))
        if fits or not loop.is_free or loop.name in draft.sites:
            return None
        count = math.ceil(size / most)
        return draft.split(loop, round_up(math.ceil(size / count), step), "ti")

    parted, columns = [], min(draft.tile_size([found.column]), LARGEST_TILE[1])
    tallest = max(math.prod(LARGEST_TILE) // columns, LARGEST_TILE[0])  # with more rows, registers would not hold it
    sides = (found.row, 1, LARGEST_TILE[0], tallest), (found.column, found.least[1], LARGEST_TILE[1], WIDEST_MATMUL)
    for index, step, most, longest in sides:
        if draft.inner(index) and (parts := fit(draft.inner(index)[-1], step, most, longest)):
            parted.append(parts[0])
            draft.outer.append(parts[0].name)
    terms, least_terms = size_of(chunk[-1:]), found.least[2]
    if chunk and terms % least_terms and (parts := fit(chunk[-1], least_terms, terms)):
        chunk = [*chunk[:-1], *parts]
    return parted, chunk


def _within_instruction_cache(draft: StageDraft, chunk: list[Loop], results: int) -> list[Loop]:
    """Halves the loop over a chunk's terms that will be unrolled, if it has too many multiply-adds for a thread."""
    terms = size_of(chunk[-1:])
    is_too_long = terms <= MOST_UNROLLED and terms * results > _CACHED_MULTIPLY_ADDS
    if not is_too_long or terms % 2 or not chunk[-1].is_free or chunk[-1].name in draft.sites:
        return chunk
    return [*chunk[:-1], *draft.split(chunk[-1], terms // 2, "hu")]


def _pad(draft: StageDraft, index: str, step: int, instructions: int = 1) -> list[Loop]:
    """Cuts an index that is still whole into tiles that are a multiple of `step`, unless it is one already."""
    size = min(round_up(draft.extent(index), step), instructions * WIDEST_MATMUL)
    if draft.inner(index) != draft.nest.digits_of(index) or size == draft.extent(index):
        return []
    return draft.cut(index, draft.fixed_size(index) or size, exact=True)


def _cut_terms(
    draft: StageDraft, context: Context, found: Contraction, is_chained: bool
) -> tuple[list[Loop], list[Loop]]:
    """Cuts the terms into chunks. Returns the loops from chunk to chunk, and those within one."""
    if _takes_one_chunk(draft, context):
        single = [loop for loop in draft.nest.loops if loop.reduces and main_index(draft) not in loop.indices]
        return [], [*single, *_one_chunk(draft, context, found)]
    steps, chunk = _cut_chunks(draft, context, found)
    taps = [loop for loop in steps if found.is_tap(loop.indices)]
    steps = [loop for loop in steps if loop not in taps]
    if not found.has_halo or not steps:  # each tap is a chunk like any other
        steps, taps = steps + taps if context.in_loop_of(draft.name) else joined(draft, steps + taps), []
        if not draft.sites:  # the pipeline goes along the last of them
            steps = sorted(steps, key=lambda loop: loop.size != 1)
    elif found.format is None:  # each thread walks the taps
        chunk, taps = [*chunk, *taps], []
    if not draft.sites or is_chained:
        least = _LEAST_CHAINED_CHUNKS if is_chained else _LEAST_CHUNKS
        steps = split_k(draft, context, steps, least, _waves(draft, found))
    return [*steps, *joined(draft, taps)], chunk


def _waves(draft: StageDraft, found: Contraction) -> int:
    """How many blocks keep a multiprocessor busy. On ordinary cores, small tiles have too few warps to hide waits."""
    if found.unit.is_tensor_core:
        return ENOUGH_WAVES
    return ENOUGH_WAVES * min(max(_BUSY_RESULTS // draft.tile_size(found.tiled), 1), _MOST_RESIDENT)


def _cut_chunks(draft: StageDraft, context: Context, found: Contraction) -> tuple[list[Loop], list[Loop]]:
    """Cuts the main index of the terms. Where a tile has a filter's taps, a chunk also takes a run of pixels.

    The taps then share the pixels that are loaded, as the pixels of a convolution share a halo.
    """
    shifted = [pixel for tap, pixel in found.shifts if draft.tile_size([tap]) > 1 and pixel != main_index(draft)]
    if not shifted or not draft.has_plain_terms or found.format is None:
        return cut_terms(draft, chunk_size(draft, context, _chunk_of(found, draft, context), found.least[2]))
    runs = [n for n in range(1, _LONGEST_RUN + 1) if draft.extent(shifted[0]) % n == 0]
    run = context.chooser.pick(f"{draft.name}.run", runs, runs[-1])
    knob = replace(found.chunk, default=2 * found.chunk.default // run)
    steps, chunk = cut_terms(draft, chunk_size(draft, context, knob, found.least[2]))
    outer, inner = draft.split(draft.nest.loop(shifted[0]), run)
    return [outer if loop.name == shifted[0] else loop for loop in steps], [inner, *chunk]


def _chunk_of(found: Contraction, draft: StageDraft, context: Context) -> Knob:
    """The sizes for a chunk. With few rows it is longer, so that the other operand streams in whole lines.

    Warps with a large tile take one line of each row, if two blocks then have room for two buffers each.
    """
    if found.format is None or found.taps:
        return found.chunk
    line, sides = LINE_BYTES // found.format.dtype.bytes, list(map(draft.tile_size, found.tiled_sides))
    if min(context.points(draft.name, side) for side in (found.rows, found.columns)) <= _STREAMING_ROWS:
        return replace(found.chunk, default=max(found.chunk.default, 2 * line))
    is_large = found.unit.threads == WARP and found.format.pieces == 1 and tuple(sides) == SIZES[found.unit].tiles[0]
    has_room = 2 * 2 * sum(sides) * LINE_BYTES <= context.target.shared_per_block
    return replace(found.chunk, default=line) if is_large and has_room else found.chunk


def _takes_one_chunk(draft: StageDraft, context: Context) -> bool:
    """Whether a matmul is short, and stands in another's loop, whose pipeline brings its operands."""
    main, is_inside = main_index(draft), bool(context.assignment(draft.name).host)
    digits, is_single = draft.nest.digits_of(main), all(draft.extent(x) == 1 for x in draft.reducing if x != main)
    longest = _ONE_CHUNK * (3 if context.is_wide(draft.name) else 1)  # keys may be a little wider than values
    is_short = is_single and len(digits) == 1 and (digits[0].size or math.inf) <= longest
    return is_short and is_inside and not (draft.sites or context.in_loop_of(draft.name))


def _one_chunk(draft: StageDraft, context: Context, found: Contraction) -> list[Loop]:
    """Returns the loops of a matmul that takes all its terms at once, padded to whole instructions if need be."""
    main = main_index(draft)
    (loop,), extent, step = draft.nest.digits_of(main), draft.extent(main), found.least[2]
    is_long = extent > MOST_UNROLLED and extent % _UNROLLED.default == 0
    if found.format is None and is_long and not draft.is_pinned(loop):
        unrolled = context.chooser.pick(f"{draft.name}.unrolled", _UNROLLED.choices, _UNROLLED.default)
        return list(draft.split(loop, unrolled))
    return [loop] if extent % step == 0 else list(chain(*cut_terms(draft, round_up(extent, step))))
