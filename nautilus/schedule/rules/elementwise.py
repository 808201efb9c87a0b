"""The rule for any stage that no other takes: a tile for each block, whose threads are left to layout inference."""

import math
from collections import defaultdict

from nautilus.instructions import VECTOR_BYTES, WARP, WARPGROUP
from nautilus.lang.arith.simplify import divisor_of
from nautilus.lang.ir.expr import Expr, Read, reads
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.copies import contiguous_axis
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.rules.block_tile import SORTED_BYTES, TERMS_PER_THREAD
from nautilus.schedule.rules.context import (
    ENOUGH_WAVES,
    HELD_PER_THREAD,
    THREADS,
    CacheHint,
    Context,
    is_gather,
    is_plain,
)
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment, Index
from nautilus.schedule.rules.grid import bind_to_cluster, cut_grid, share_row
from nautilus.schedule.rules.pick_mma import feeding_unit
from nautilus.schedule.rules.sizes import Knob, next_power_of_two, powers_of_two, rows_in_whole_vectors, up_to
from nautilus.schedule.rules.split_reduction import (
    chunk_size,
    cut_across_layouts,
    cut_box_of_terms,
    cut_terms,
    main_index,
    note_chunk_site,
    share_dynamic_loop,
    share_loops,
    split_k,
    static_size,
    trimming_indices,
)

_DYNAMIC_TERMS, _DYNAMIC_RESULTS = 1024, 4096  # a tile of a loop whose extent is known only at run time
_DYNAMIC_BLOCKS = 1024  # the blocks that a loop of such an extent is assumed to have
_WORTH_TRIMMING = 1024  # terms, beyond which a mask may skip enough chunks to pay for the loop
_TRIMMED_CHUNK = Knob(powers_of_two(most=2048), THREADS)  # short, for only whole chunks are skipped
_LEAST_CHUNKS = 2  # for each block of a split
_FULL_WAVES, _MOST_WAVES = 8, 32  # of blocks: as many as a multiprocessor holds at once, and the most that are tried
_LEAST_PART = 1 << 13  # terms for each block of a split, to pay for its merge
_DYNAMIC_PART = 4 * _LEAST_PART  # the first guess along a dynamic size, which may turn out large
_DYNAMIC_SHARES = powers_of_two(64)  # iterations for each block there
_SCAN_CHUNKS = powers_of_two(4, 1 << 14)
_DYNAMIC_SCAN_SHARE = Knob(powers_of_two(most=32), 4)  # chunks for each block
_WORTH_RUNS = 8 * WARP  # elements of a scan, from which on a warp's threads have runs to themselves
_WORTH_TWO_PASSES = 8  # parts of a scan, beyond which they make up for reading the input twice
_MOST_HELD = 3 * HELD_PER_THREAD  # elements of a thread that has 128 registers
_WORTH_TRANSPOSING = 8  # elements along both sides of a tile, from which on it goes through shared memory


def shape_any(draft: StageDraft, context: Context) -> None:
    """Gives a stage its loops. This rule always applies."""
    has_fused, hints = bool(context.in_loop_of(draft.name)), context.hints(draft.name)
    per_thread = _wants_thread_per_point(draft, has_fused)
    if draft.is_root:
        cut_grid(draft, context, per_thread)
        share_row(draft, context)
    elif hints.cluster > 1 and draft.stage.reduction:
        bind_to_cluster(draft, draft.reducing[0], context)
    if draft.stage.scan:
        steps = _cut_scan(draft, context, draft.stage.scan.index)
    elif draft.stage.scatter:
        site = context.chunk_sites.get(draft.name)
        steps = [site.loop] if site else []
    else:
        steps = _cut_reduction(draft, context, has_fused)
    _tile_dynamic_loops(draft)
    _serial_loops_first(draft, steps, has_fused)
    note_chunk_site(draft, context, [loop for loop in draft.nest.loops if loop.name in steps and loop.reduces])
    if draft.is_root and per_thread:
        _bind_points_to_threads(draft)
    if draft.is_root and not hints.unit:
        _choose_threads(draft, context)


def _wants_thread_per_point(draft: StageDraft, has_fused: bool) -> bool:
    """Whether the user has attached something deep inside the tile, or has ordered serial terms inside it."""
    has_serial_terms = any(_is_serial_term(loop, draft) for loop in draft.nest.loops)
    has_ordered_terms = has_serial_terms and bool(draft.nest.orders) and not has_fused
    return not draft.is_threaded and (draft.has_inner_site or has_ordered_terms)


def _is_serial_term(loop: Loop, draft: StageDraft) -> bool:
    return loop.reduces and not loop.is_bound and (loop.size is None or loop.name in draft.sites)


def _tile_dynamic_loops(draft: StageDraft) -> None:
    for loop in draft.nest.loops:
        if loop.size is None and not loop.is_bound and loop.name not in (*draft.sites, *draft.outer):
            draft.split(loop, _DYNAMIC_TERMS if loop.reduces else _DYNAMIC_RESULTS)


def _serial_loops_first(draft: StageDraft, steps: list[str], has_fused: bool) -> None:
    """Moves the loops that must be serial outwards, unless the user has attached something to a loop over results."""
    loops = draft.nest.loops
    if any(loop.name in draft.sites and not loop.reduces and not loop.is_bound for loop in loops):
        return
    serial = [loop for loop in loops if _must_be_serial(loop, draft, steps)]
    end = max((loops.index(loop) + 1 for loop in serial if loop.reduces), default=0)
    ahead = [loop for loop in serial if not loop.reduces] + [loop for loop in loops[:end] if loop.reduces]
    draft.arrange([*draft.nest.grid, *(ahead + draft.thread_loops if has_fused else draft.thread_loops + ahead)])


def _must_be_serial(loop: Loop, draft: StageDraft, steps: list[str]) -> bool:
    return _is_serial_term(loop, draft) or (not loop.is_bound and (loop.size is None or loop.name in steps))


def _bind_points_to_threads(draft: StageDraft) -> None:
    """Binds the loops over results that stand around a site or a serial loop."""
    loops = draft.nest.loops
    ends = [at + 1 for at, x in enumerate(loops) if x.name in draft.sites or (x.size is None and not x.is_bound)]
    draft.bind((loop for loop in loops[: max(ends, default=0)] if not loop.reduces and loop.size), Level.THREAD)


def _cut_reduction(draft: StageDraft, context: Context, has_fused: bool) -> list[str]:
    """Cuts the terms into chunks if fused stages need that, or a mask lets some be skipped. Returns the outer loops."""
    if draft.stage.reduction is None or draft.member.is_online:
        return []
    if has_fused:
        steps = _cut_for_fused(draft, context)
        waves = ENOUGH_WAVES if feeding_unit(draft.name, context) else _FULL_WAVES
        return [loop.name for loop in split_k(draft, context, steps, _LEAST_CHUNKS, waves)]
    if trimming_indices(draft.name, context) and draft.extent(main_index(draft)) > _WORTH_TRIMMING and not draft.sites:
        return [loop.name for loop in cut_terms(draft, chunk_size(draft, context, _TRIMMED_CHUNK, 1))[0]]
    if draft.is_root and draft.has_plain_terms and (crossed := context.crossed_reads(draft.name)):
        return _cut_for_crossed(draft, context, crossed)
    _share_terms(draft, context)
    return []


def _cut_for_crossed(draft: StageDraft, context: Context, crossed: list[Read]) -> list[str]:
    """Cuts square chunks for operands that are contiguous along different indices, and transposes all but one."""
    across = {index for read in crossed for index in context.runs_along(read) if index in draft.reducing}
    steps = split_k(draft, context, cut_across_layouts(draft, context, across), _LEAST_CHUNKS, _FULL_WAVES)
    for read in crossed:
        if context.runs_along(read) != context.runs_along(crossed[0]):
            context.caches[read.tensor].append(CacheHint(steps[-1].site, is_transposed=True))
    return [loop.name for loop in steps]


def _cut_for_fused(draft: StageDraft, context: Context) -> list[Loop]:
    """Cuts the terms into the chunks for which fused stages are computed. Returns the loops from chunk to chunk."""
    points, is_fed = _fused_chunk(draft, context), feeding_unit(draft.name, context) is not None
    if len(draft.reducing) > 1 and not is_fed and draft.has_plain_terms:
        return cut_box_of_terms(draft, context, points)
    return cut_terms(draft, chunk_size(draft, context, Knob(powers_of_two(), points), 1))[0]


def _fused_chunk(draft: StageDraft, context: Context) -> int:
    """The terms in a chunk that give each thread enough to do, counting those of the stages fused into it."""
    results = size_of(loop for loop in draft.nest.loops if not loop.reduces and not loop.is_in_grid)
    loads = max(results // draft.tile_size(_window_axes(draft)), 1)  # for one term
    nested_terms = context.longest_row(draft.name) // context.terms(draft.name) if draft.is_root else 1
    nested_loads = loads * nested_terms // draft.tile_size(_axes_that_share_terms(draft, context))
    return max(TERMS_PER_THREAD * THREADS // max(loads, nested_loads), 1)


def _window_axes(draft: StageDraft) -> list[str]:
    """The axes that shift a longer index of the terms, as a filter's do in its gradient. Their results share loads."""
    subscripts = [at.free for read in reads(draft.stage.value) for at in read.args]

    def shifts(axis: str, term: str) -> bool:
        return draft.extent(axis) < draft.extent(term) and any({axis, term} <= free for free in subscripts)

    return [axis for axis in draft.spatial if any(shifts(axis, term) for term in draft.reducing)]


def _axes_that_share_terms(draft: StageDraft, context: Context) -> list[str]:
    """The axes along which no stage in a reduction's loop varies: one score serves a whole row of attention."""
    nested = (x for x in context.in_loop_of(draft.name).values() if x.kind == Attachment.TERMS)
    varying = {index for assignment in nested for index in assignment.index_map.values()}
    return [axis for axis in draft.spatial if (draft.name, axis) not in varying]


def _blocks(draft: StageDraft) -> int:
    return math.prod(loop.size or _DYNAMIC_BLOCKS for loop in draft.block_loops)


def _share_terms(draft: StageDraft, context: Context) -> None:
    """Lets blocks share a long reduction where there are too few results to fill the GPU (split-K)."""
    terms = [loop for loop in draft.nest.loops if loop.reduces]
    if not draft.is_root or draft.sites or not all(loop.is_free for loop in terms):
        return
    if draft.has_plain_terms:
        terms = list(map(draft.nest.loop, context.terms_in_memory(draft.name)))
    if not (terms := [loop for loop in terms if loop.size != 1]):
        return
    work = size_of(loop for loop in draft.nest.loops if loop.level != Level.BLOCK)
    if terms[0].size is None:
        share_dynamic_loop(draft, context, terms[0], Knob(_DYNAMIC_SHARES, max(_DYNAMIC_PART // work, THREADS)))
    elif (parts := _parts(draft, context, min(static_size(terms), work // _LEAST_PART))) > 1:
        share_loops(draft, terms, parts)


def _parts(draft: StageDraft, context: Context, most: int) -> int:
    """Chooses how many blocks share a reduction: by default 1, unless there are too few blocks to fill the GPU."""
    multiprocessors, blocks = context.target.multiprocessors, _blocks(draft)
    most = min(most, _MOST_WAVES * multiprocessors // blocks)
    default = min(most, _FULL_WAVES * multiprocessors // blocks) if blocks < ENOUGH_WAVES * multiprocessors else 1
    return context.chooser.pick(f"{draft.name}.parts", powers_of_two(most=most), default)


def _cut_scan(draft: StageDraft, context: Context, index: str) -> list[str]:
    """Cuts a long scan into chunks. Returns the loop over them."""
    loop, *written = draft.nest.digits_of(index)
    if written or not loop.is_free:
        return [loop.name] if loop.is_free else []
    rows = size_of(other for other in draft.nest.loops if other != loop and other.level != Level.BLOCK)
    choices = up_to(_SCAN_CHUNKS, draft.extent(index))
    size = context.chooser.pick(f"{draft.name}.chunk", choices, HELD_PER_THREAD * THREADS // rows)
    if loop.size is not None and size >= loop.size:
        return []
    step = draft.split(loop, size)[0]
    step = _share_scan(draft, context, step) if draft.is_root else step
    draft.outer.append(step.name)
    context.chunk_sites[draft.name] = step.site
    return [step.name]


def _share_scan(draft: StageDraft, context: Context, step: Loop) -> Loop:
    """Lets blocks share a scan where there are too few rows to fill the GPU. Returns the loop within one."""
    if step.size is None:
        return share_dynamic_loop(draft, context, step, _DYNAMIC_SCAN_SHARE)
    most = min(step.size // _LEAST_CHUNKS, _FULL_WAVES * context.target.multiprocessors // _blocks(draft))
    usual = most if most > _WORTH_TWO_PASSES else 1
    parts = context.chooser.pick(f"{draft.name}.parts", powers_of_two(most=most), usual)
    return draft.share_among(Level.BLOCK, step, -(-step.size // parts)) if parts > 1 else step


def _choose_threads(draft: StageDraft, context: Context) -> None:
    """Chooses the threads of a kernel without matmuls, and what it keeps on the chip."""
    root, hints, whole = draft.name, context.kernels[draft.name], context.partition.whole
    parted = [
        x
        for x in draft.nest.loops
        if not x.reduces and not x.is_bound and x.name not in draft.outer and (root, x.indices[0]) not in whole
    ]
    points = size_of(parted) * context.longest_row(root) // hints.cluster
    site = draft.block_loops[-1].site if draft.block_loops else None
    held = _held_tensors(draft, context, points) if site else []
    # Before the threads double, each holds up to a third more than usual.
    default = next_power_of_two(max(3 * points // (4 * HELD_PER_THREAD), WARPGROUP)) if held else THREADS
    most = context.target.threads_per_block
    if size := context.sorted_bytes(root):  # few blocks finish sooner with fewer keys for each thread
        each = SORTED_BYTES if _blocks(draft) >= _FULL_WAVES * context.target.multiprocessors else SORTED_BYTES // 2
        default = next_power_of_two(max(points * size // each, WARP))
    if default >= most and points * len(held) <= _MOST_HELD * most // 2:
        default = most // 2  # the block is alone in any case, and fewer warps meet sooner
    rows = rows_in_whole_vectors(context.longest_row(root), draft.stage.storage.bytes) if held else 1
    busy = size_of(parted) // rows if rows > 1 else points  # more threads would be idle, or break up vectors
    choices = up_to(powers_of_two(WARP, most), max(busy, WARP), WARP)
    hints.threads, hints.held = context.chooser.pick(f"{root}.threads", choices, default), points * len(held)
    for tensor in held:
        context.caches[tensor].append(CacheHint(None, site))
    if site and draft.stage.scan and not draft.sites:
        _stage_misaligned_scan(draft, context, context.chunk_sites.get(root, site))
    if site and draft.spatial and not draft.stage.reducer:
        _hint_transposes(draft, context, site, held)


def _stage_misaligned_scan(draft: StageDraft, context: Context, site: Site) -> None:
    """Passes a scan's rows through shared memory, if they are not whole vectors in global memory.

    Each thread can then scan a run of neighbours by itself, where it would else exchange every element.
    """
    assert draft.stage.scan is not None
    index, buffers = draft.stage.scan.index, context.planner.buffers
    sources = [
        x.tensor
        for reader, x in context.global_reads(draft.name)
        if reader == draft.name and index in context.runs_along(x)
    ]
    lengths = (
        divisor_of(buffers[name].shape[contiguous_axis(buffers[name]) or 0]) * buffers[name].dtype.bytes
        for name in sources
    )
    is_misaligned = any(length % (VECTOR_BYTES // 2) for length in lengths) and not draft.is_dynamic(index)
    if is_misaligned and draft.extent(index) >= _WORTH_RUNS and context.chooser.decide(f"{draft.name}.staged", True):
        context.kernels[draft.name].stages_results = True
        for tensor in sources:
            context.caches[tensor].append(CacheHint(site))


def _held_tensors(draft: StageDraft, context: Context, points: int) -> list[str]:
    """The tensors that several stages read, element for element, along a row that the block holds in registers."""
    is_static = all(loop.size for loop in draft.nest.loops if not loop.is_bound)
    if context.partition.fusions.get(draft.name) != "held" or not is_static:
        return []
    readers: dict[str, dict[tuple[Index | Expr | None, ...], set[str]]] = defaultdict(lambda: defaultdict(set))
    for reader, read in context.global_reads(draft.name):
        if is_plain(read) and None in (pattern := _parted_indices(reader, read, context)):
            readers[read.tensor][pattern].add(reader)
    held = [tensor for tensor, patterns in readers.items() if len(patterns) == 1 and len(*patterns.values()) > 1]
    return held if points * len(held) <= context.target.registers_per_multiprocessor else []


def _parted_indices(reader: str, read: Read, context: Context) -> tuple[Index | Expr | None, ...]:
    """For each subscript of a plain read, its constant or the root's index that it follows; None along the row."""
    assignment = context.assignment(reader)

    def followed(subscript: Expr) -> Index | Expr | None:
        if not subscript.free:
            return subscript
        index = assignment.index_map.get(min(subscript.free))
        return index if index and index[0] == assignment.root and index not in context.partition.whole else None

    return tuple(map(followed, read.args))


def _hint_transposes(draft: StageDraft, context: Context, site: Site, held: list[str]) -> None:
    """Transposes in shared memory each input of a map that is contiguous along another index than its output."""
    fastest, *others = context.fastest_first(draft.stage)
    for reader, read in context.global_reads(draft.name):
        across = [index for index in others if index in context.runs_along(read)]
        is_direct = reader == draft.name and not is_gather(read) and read.tensor not in held
        is_transposed = is_direct and bool(across) and fastest in read.free
        if is_transposed and min(draft.tile_size([fastest]), draft.tile_size(across[:1])) >= _WORTH_TRANSPOSING:
            context.caches[read.tensor].append(CacheHint(site, is_transposed=True))
