"""The rule for any stage: a tile for each block. Its threads are left to layout inference."""

import math

from nautilus.instructions import VECTOR_BYTES, WARP
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.rewrite.computation import PrefixScan
from nautilus.schedule.rules.block_tile import (
    EACH,
    THREADS,
    bind_to_cluster,
    block_tile,
    held_tensors,
    kernel_reads,
    longest_row,
    share_row,
)
from nautilus.schedule.rules.context import CacheHint, Context
from nautilus.schedule.rules.draft import POWERS, StageScheduler, round_up, up_to
from nautilus.schedule.rules.split_reduction import (
    chunk_size,
    cut_terms,
    feeder,
    is_trimmed,
    long_first,
    main_index,
    note_steps,
    share_open_loop,
    share_steps,
)

_CHUNK = 1024  # of a loop whose extent is known only at run time
_LEAST_PART = 1 << 13  # terms for a block, when a reduction is shared between blocks
_MOST_HELD = 1 << 16  # elements in the registers of one block


def cut_grid(draft: StageScheduler, context: Context, per_thread: bool = False, last: tuple[str, ...] = ()) -> None:
    """Binds the tiles of a root to blocks. The `last` indices vary fastest, in that order."""
    sizes, order = block_tile(draft, context, per_thread), context.fastest_first(draft.stage)
    wish, fused = context.kernels[draft.name], context.partition.fused(draft.name)
    exact = bool(fused) or bool(draft.stage.reduction and any(draft.stage.reduction.needs.values()))
    if (
        not sizes and draft.spatial and (fused or not isinstance(draft.stage.linear_form, PrefixScan))
    ):  # guests need a loop to stand in
        sizes = {order[-1]: 1} if draft.extent(order[-1]) == 1 else {}
        draft.bind([] if sizes else [draft.split_off(order[-1])], "block")
    indices = sorted(sizes, key=lambda index: (last.index(index) if index in last else -1, -order.index(index)))
    is_exact = {index: (exact or bool(wish.instruction)) and sizes[index] > 1 for index in indices}
    outer = [loop for index in indices for loop in draft.cut(index, sizes[index], is_exact[index])]
    draft.bind(_paired(draft, context, outer), "block")
    long_first(draft, context)


def _paired(draft: StageScheduler, context: Context, outer: list[Loop]) -> list[Loop]:
    """Two tiles with the same columns may form a cluster, which loads their right operand once."""
    wish, nest = context.kernels[draft.name], draft.nest
    loop = next((x for x in reversed(outer) if set(x.indices) <= set(wish.pairs) and (x.size or 1) % 2 == 0), None)
    if (
        loop is None
        or nest.bound_to("cluster")
        or draft.sites
        or not context.chooser.decide(f"{draft.name}.paired", False)
    ):
        return outer
    rest, pair = draft.split(loop, 2, "bc")
    draft.outer += [rest.name, pair.name]
    draft.bind([pair], "cluster")
    wish.is_paired = True
    return [rest if other == loop else other for other in outer]


def shape_map(draft: StageScheduler, context: Context) -> None:
    is_root, wish = draft.placed.site is None, context.kernels[context.root_of(draft.name)]
    has_serial_terms = any(
        x.reduces and not x.level and (x.size is None or x.name in draft.sites) for x in draft.nest.loops
    )
    is_host = bool(context.partition.attached_to(draft.name))
    per_thread = not draft.is_threaded and (
        draft.has_inner_site or (has_serial_terms and bool(draft.nest.orders) and not is_host)
    )
    if is_root:
        cut_grid(draft, context, per_thread)
        share_row(draft, context)
    elif wish.cluster > 1 and draft.stage.reduction:
        bind_to_cluster(draft, draft.reducing[0], context)
    steps = _step_through_terms(draft, context, is_host)
    if isinstance(linear_form := draft.stage.linear_form, PrefixScan):
        steps = _step_along_scan(draft, context, linear_form.index)
    for loop in draft.nest.loops:
        if loop.size is None and not loop.level and loop.name not in (*draft.sites, *draft.outer):
            draft.split(loop, _CHUNK * (1 if loop.reduces else 4))
    serial = [
        x
        for x in draft.nest.loops
        if not x.level and (x.size is None or x.name in steps or (x.reduces and x.name in draft.sites))
    ]
    if not any(not draft.nest.loop(site).reduces and not draft.nest.loop(site).level for site in draft.sites):
        end = max((draft.nest.loops.index(x) + 1 for x in serial if x.reduces), default=0)
        ahead = [*(x for x in serial if not x.reduces), *(x for x in draft.nest.loops[:end] if x.reduces)]
        threaded = [loop for loop in draft.nest.loops if loop.is_threaded]
        draft.arrange([*draft.nest.grid, *((*ahead, *threaded) if is_host else (*threaded, *ahead))])
    note_steps(draft, context, [loop for loop in draft.nest.loops if loop.name in steps and loop.reduces])
    if per_thread and is_root:
        ends = [
            at + 1 for at, x in enumerate(draft.nest.loops) if x.name in draft.sites or (x.size is None and not x.level)
        ]
        draft.bind((x for x in draft.nest.loops[: max(ends, default=0)] if not x.reduces and x.size), "thread")
    if is_root and not wish.instruction:
        _fill_block(draft, context)


def _step_through_terms(draft: StageScheduler, context: Context, is_host: bool) -> list[str]:
    """Terms go in chunks if guests need that, or if a mask lets some be skipped. Returns the loops over chunks."""
    if draft.stage.reduction is None or draft.placed.is_rolled:
        return []
    results = size_of(loop for loop in draft.nest.loops if not loop.reduces and loop.level not in ("block", "cluster"))
    inside = longest_row(draft.name, context) // context.terms(draft.name) if draft.placed.site is None else 1
    is_masked = bool(is_trimmed(draft.name, context)) and draft.extent(main_index(draft)) > _CHUNK
    if not is_host and not (is_masked and not draft.sites):
        _share_terms(draft, context)
        return []
    default = max(16 * THREADS // (results * inside), 1) if is_host else THREADS
    size = chunk_size(draft, context, POWERS[: 16 if is_host else 12], default, 1)
    steps, _ = cut_terms(draft, size)
    if is_host:
        steps = share_steps(draft, context, steps, 2, 2 if feeder(draft, context) else 8)
    return [loop.name for loop in steps]


def _step_along_scan(draft: StageScheduler, context: Context, index: str) -> list[str]:
    """A long scan goes in chunks, and with too few rows to fill the GPU, blocks share each."""
    (loop, *written), name = draft.nest.digits_of(index), draft.name
    if written or loop.level or loop.mark:
        return [loop.name] * (not loop.level and not loop.mark)
    rows = size_of(x for x in draft.nest.loops if x != loop and x.level != "block")
    size = context.chooser.pick(f"{name}.chunk", up_to(POWERS[2:15], draft.extent(index)), EACH * THREADS // rows)
    if loop.size is not None and size >= loop.size:
        return []
    step = draft.split(loop, size)[0]
    blocks = math.prod(x.size or _CHUNK for x in draft.nest.bound_to("block"))
    if step.size is None and not draft.placed.site:
        step = share_open_loop(draft, context, step, POWERS[:6], 4)
    most = min((step.size or 1) // 2, 8 * context.planner.problem.target.multiprocessors // blocks)
    most *= loop.size is not None and not draft.placed.site
    parts = context.chooser.pick(f"{name}.parts", [n for n in POWERS if n <= max(most, 1)], most * (most > 8))
    if parts > 1:
        outer, step = draft.split(step, -(-size_of([step]) // parts), "bs")
        draft.bind([outer], "block")
    draft.outer.append(step.name)
    return [step.name]


def _share_terms(draft: StageScheduler, context: Context) -> None:
    """With too few results to fill the GPU, blocks share a long reduction."""
    multiprocessors, loops = context.planner.problem.target.multiprocessors, draft.nest.loops
    first = next((loop for loop in loops if loop.reduces and (loop.size or 2) > 1), None)
    if first is None or draft.placed.site or draft.sites or any(x.reduces and (x.level or x.mark) for x in loops):
        return
    if first.size is None:
        each = size_of(loop for loop in loops if loop.level != "block")
        share_open_loop(draft, context, first, POWERS[6:], max(4 * _LEAST_PART // each, THREADS))
        return
    blocks = math.prod(loop.size or _CHUNK for loop in draft.nest.bound_to("block"))
    work = size_of(loop for loop in loops if loop.level != "block")
    most = min(first.size, work // _LEAST_PART, 32 * multiprocessors // blocks)
    default = min(most, 8 * multiprocessors // blocks) * (blocks < 2 * multiprocessors)
    parts = context.chooser.pick(f"{draft.name}.parts", [n for n in POWERS if n <= max(most, 1)], default)
    if parts > 1:
        share = -(-first.size // parts)
        draft.bind([draft.split(first, round_up(share, VECTOR_BYTES) if share > THREADS else share, "bi")[0]], "block")


def _fill_block(draft: StageScheduler, context: Context) -> None:
    """The threads of a kernel without products, and what it keeps on the chip."""
    root, wish, partition = draft.name, context.kernels[draft.name], context.partition
    parted = [
        x for x in draft.nest.loops if not x.reduces and not x.level and (root, x.indices[0]) not in partition.whole
    ]
    points = size_of(parted) * longest_row(root, context) // wish.cluster
    blocks = [loop for loop in draft.nest.loops if loop.level == "block"]
    site = Site(root, blocks[-1].name) if blocks else None
    held = held_tensors(root, context) if partition.fusions.get(root) == "held" and site else []
    held *= points * len(held) <= _MOST_HELD and all(loop.size for loop in draft.nest.loops if not loop.level)
    default = 1 << (max(points // EACH, 128) - 1).bit_length() if held else THREADS
    choices = up_to(POWERS[5:11], max(points, WARP), WARP)
    wish.threads = context.chooser.pick(f"{root}.threads", choices, default)
    wish.held = points * len(held)
    for tensor in held:
        context.caches[tensor].append(CacheHint(None, site))
    sizes = {index: size_of(draft.inner(index)) for index in context.fastest_first(draft.stage)}
    for reader, read in (
        kernel_reads(root, context) if site and not (draft.stage.reduction or draft.stage.linear_form) and sizes else ()
    ):
        fastest, *others = (index for index in sizes)
        across = [index for index in others if index in context.runs_along(read)]
        is_plain = reader == root and not any(arg.tensors for arg in read.args) and read.tensor not in held
        if is_plain and fastest in read.free and across and min(sizes[fastest], sizes[across[0]]) >= 8:
            context.caches[read.tensor].append(CacheHint(site, turns=True))
