"""The rule for kernels that read neighbours: each thread computes a small tile, and all that it needs for that.

Values that neighbouring results share then stay in the thread's registers, and no stage waits for another thread. A
chain of stages slides down the tile, so that only a few rows of each are live.
"""

import math
from collections.abc import Iterator

from nautilus.instructions import WARP
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import Read, Var
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.caches import row_alignment
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.rules.block_tile import kernel_reads
from nautilus.schedule.rules.context import CacheHint, Context, ThreadSites
from nautilus.schedule.rules.draft import StageScheduler, up_to
from nautilus.schedule.rules.pick_mma import contractions_in

_THREADS, _RESULTS = 128, 32  # of a block, and of a thread
_EACH, _ACROSS = (1, 2, 3, 4, 6, 7, 8, 14, 16), (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SMALL, _MOST_TAPS = 16, 1024  # terms of a window: up to the first, all its inputs are in registers at once
_WORTH, _LARGE = 1 << 16, 1 << 20  # results, from which on the rule is tried, and preferred


def _shifted(root: str, context: Context) -> dict[str, set[str]]:
    """For each tensor whose elements several results need: the root's indices along which they do."""
    members, found = context.partition.assigned, dict[str, set[str]]()
    seen: dict[tuple[str, int, str], int] = {}
    for reader, read in kernel_reads(root, context):
        assignment, terms = members[reader], set(context.planner.stages[reader].reducing)
        for at, subscript in enumerate(read.args if not any(arg.tensors for arg in read.args) else ()):
            form = linear(subscript)
            for own in (atom.name for atom in form.terms if isinstance(atom, Var)):
                leader = assignment.index_map.get(own)
                if leader and own not in terms:
                    differs = seen.setdefault((read.tensor, at, leader[1]), form.constant) != form.constant
                    if differs or not terms.isdisjoint(subscript.free):
                        found.setdefault(read.tensor, set()).add(leader[1])
    return found


def _passed_on(root: str, context: Context) -> set[str]:
    """The root's indices along which its guests have halos."""
    members, graph = context.partition.assigned, context.planner.graph
    return {
        leader[1]
        for name, assignment in context.partition.fused(root).items()
        for use in graph.uses_of(name)
        for axis, subscript in zip(context.planner.stages[name].axes, use.read.args, strict=True)
        if (leader := assignment.index_map[axis.name]) and not isinstance(subscript, Var) and use.reader in members
    }


def _is_local(draft: StageScheduler, context: Context) -> bool:
    """Each result needs only a few points of each stage, and the user has not shaped the kernel."""
    root, planner, fused = draft.name, context.planner, context.partition.fused(draft.name)
    stages = [planner.stages[name] for name in (root, *fused)]
    is_plain = all(
        assignment.kind == "block" and None not in assignment.index_map.values() and not assignment.is_stored
        for assignment in fused.values()
    )
    is_open = not draft.sites and not any(planner.directives[stage.name] for stage in stages)
    is_short = all(not stage.linear_form and context.terms(stage.name) <= _MOST_TAPS for stage in stages)
    is_parted = all(index[0] != root for index in (*context.partition.whole, *context.partition.runs))
    return is_plain and is_open and is_short and is_parted and planner.exports.keys().isdisjoint(fused)


def _fitting(choices: tuple[int, ...], extent: int, wanted: int) -> int:
    """Near the wanted size, and with little left over in the last tile."""
    return min(choices, key=lambda n: -(-extent // n) * n / extent * (1 + 0.1 * abs(math.log2(n / max(wanted, 1)))))


def _sizes(
    draft: StageScheduler, context: Context, order: list[str], shifts: set[str], window: str
) -> Iterator[tuple[int, int]]:
    """For each index, fastest first: the results of one thread, and the threads."""
    buffer, pick = context.planner.buffers[draft.name], context.chooser.pick
    sliding = [index for index in order[1:3] if index in shifts]
    results, threads = _RESULTS * (1 + bool(window)), _THREADS
    for at, index in enumerate(order):
        extent = draft.extent(index)
        if at == 0:
            aligned = (row_alignment(buffer) if index in shifts else 4) // buffer.dtype.bytes
            each = max(min(aligned, 4), 1 + (index in shifts)) * (1 if sliding or index not in shifts else 2)
        elif index in sliding:
            is_last, has_taps = index == sliding[-1], context.terms(draft.name) > _SMALL
            each = _fitting(_EACH, extent, results if is_last else results // 2 if has_taps else 4 - 2 * bool(window))
        else:
            each = 1
        each = pick(f"{draft.name}.{index}_each", up_to(_EACH, extent), each) if at < 3 else 1
        count = -(-extent // each)
        across = _fitting(_ACROSS, count, min(threads, WARP if at == 0 else threads, count))
        across = pick(f"{draft.name}.{index}_threads", up_to(_ACROSS, count), across) if at < 3 else 1
        results, threads = max(results // each, 1), max(threads // across, 1)
        yield each, across


def shape_stencil(draft: StageScheduler, context: Context) -> bool:
    """False if the rule does not apply."""
    root = context.root_of(draft.name)
    if draft.placed.site:
        if root in context.thread_sites:
            _walk_taps(draft, context)
        return root in context.thread_sites
    if not _is_local(draft, context) or any(contractions_in(root, context)):
        return False
    shifted, halos = _shifted(root, context), _passed_on(root, context)
    order = [index for index in context.fastest_first(draft.stage) if draft.extent(index) > 1]
    shifts, points = halos.union(*shifted.values()), math.prod(map(draft.extent, order))
    if shifts.isdisjoint(order) or not context.chooser.fork(("spread", "private"), points >= _LARGE, points >= _WORTH):
        return False
    window = next((index for index in reversed(order[1:3]) if index in halos), "")
    blocks, threads, walked = list[Loop](), list[Loop](), list[Loop]()
    for index, (each, across) in reversed([*zip(order, _sizes(draft, context, order, shifts, window), strict=True)]):
        loop = draft.nest.loop(index)
        if each * across > 1 or index in (order[0], window):
            loop, inner = draft.split(loop, each * across)
            thread, own = draft.split(inner, each, "te")
            threads, walked = [*threads, thread], [own, *walked] if index == window else [*walked, own]
        blocks.append(loop)
    blocks = [draft.nest.loop(index) for index in draft.spatial if index not in order] + blocks
    draft.arrange([*blocks, *threads, *walked])
    draft.bind(blocks, "block")
    draft.bind(threads, "thread")
    if unrolled := [loop.name for loop in walked[:-1] or walked[: bool(window)]]:
        draft.do("unroll", *unrolled)
    own_site, block_site = Site(root, threads[-1].name), Site(root, blocks[-1].name)
    context.thread_sites[root] = ThreadSites(
        Site(root, walked[0].name) if window else own_site, own_site if window else None
    )
    context.kernels[root].slides = bool(window)
    is_deep = bool(halos) or any(context.terms(name) > _SMALL for name in (root, *context.partition.fused(root)))
    is_staged = context.chooser.decide(f"{root}.staged", is_deep)
    for tensor in (x for x in _cached(root, context, shifted) if is_staged):
        context.caches[tensor].append(CacheHint(block_site, has_halo=tensor in shifted))
    for tensor in (x for x in shifted if is_staged and not _in_long_windows(x, root, context)):
        context.caches[tensor].append(CacheHint(None, context.thread_sites[root].site))
    _walk_taps(draft, context)
    return True


def _cached(root: str, context: Context, shifted: dict[str, set[str]]) -> list[str]:
    weights = (read.tensor for _, read in kernel_reads(root, context) if _in_long_windows(read.tensor, root, context))
    return list(dict.fromkeys([*shifted, *weights]))


def _window_reads(name: str, context: Context) -> list[Read]:
    """What a stage with many taps reads for each."""
    terms = context.planner.stages[name].reducing if context.terms(name) > _SMALL else []
    own = (read for reader, read in kernel_reads(context.root_of(name), context) if reader == name)
    return [read for read in own if not read.free.isdisjoint(terms) and not any(arg.tensors for arg in read.args)]


def _in_long_windows(tensor: str, root: str, context: Context) -> bool:
    stages = (root, *context.partition.fused(root))
    return any(read.tensor == tensor for name in stages for read in _window_reads(name, context))


def _walk_taps(draft: StageScheduler, context: Context) -> None:
    """A long window goes row by row, each for all of a thread's results."""
    tensors = dict.fromkeys(read.tensor for read in _window_reads(draft.name, context))
    taps = [loop for loop in draft.nest.loops if loop.reduces]
    if not tensors or any(loop.size is None for loop in taps):
        return
    if len(taps) == 1 or (taps[-1].size or 1) > _SMALL:
        taps[-1:] = draft.split(taps[-1], _SMALL // 2)
    draft.arrange([*(loop for loop in draft.nest.loops if loop.level), *taps])
    draft.do("unroll", taps[-1].name)
    for tensor in tensors:
        context.caches[tensor].append(CacheHint(None, Site(draft.name, taps[-2].name)))
