"""The rule for the stages of a kernel that carries recurrences: its grid, its loops over steps, and its threads."""

import math

from nautilus.instructions import LINE_BYTES, WARP, WARPGROUP
from nautilus.lang.ir.expr import Read, nodes
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import time_loops
from nautilus.schedule.recurrences.forms import Carry, carry_of
from nautilus.schedule.rules.carried_matmuls import matmul_tiles, multiply_in_step, step_matmuls
from nautilus.schedule.rules.carried_threads import CarriedThreads, Share, deal_out
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.sizes import next_power_of_two, powers_of_two

_CHUNKS = powers_of_two(4, 256)  # steps whose inputs are copied at a time
_LONGEST_USUAL_CHUNK = 4 * WARP  # steps, in a first guess
_CHUNK_BYTES = 128  # of those inputs, for each thread
_UNROLLED = 512  # instructions in the innermost loop, which lets loads start some steps early
_WHOLLY_UNROLLED = 2048  # instructions of all the steps
_RENAMING = 8  # steps, over which the moves that are left of a deep history count for little
_MOST_UNROLLED = 16  # steps


def shape_carried(draft: StageDraft, context: Context) -> bool:
    """Gives a stage of a carrying kernel its loops. Says whether the rule applies."""
    carry = carry_of(draft.name, context.planner.problem.algorithm)
    if carry is None:
        return False
    hints, is_unshaped = context.kernels[carry.root], context.is_unshaped(draft.name)
    if draft.is_root and step_matmuls(carry, context):
        _cut_grid(draft, carry, matmul_tiles(carry, context), 1)
        _cut_steps(draft, carry, context, 1)
    elif draft.is_root:
        hints.dealt = None if draft.is_threaded else deal_out(carry, context)
        _shape_dealt_root(draft, carry, context, hints.dealt)
    has_results = not draft.is_root or draft.name in carry.stored  # else it only lends its loops
    if hints.unit:
        multiply_in_step(draft, carry, context)
    elif hints.dealt and not hints.dealt.is_private and is_unshaped and has_results:
        _bind_families(draft, hints.dealt)
    return True


def _shape_dealt_root(draft: StageDraft, carry: Carry, context: Context, dealt: CarriedThreads | None) -> None:
    parted = [axis for axis in draft.spatial if axis not in dict(carry.dependences)]
    tiles = {axis: x.threads * x.each for axis, x in dealt.parted.items()} if dealt else dict.fromkeys(parted, 1)
    threads = context.kernels[draft.name].threads = max(dealt.threads, WARP) if dealt else 0
    stretches = dealt.stretches if dealt else 1
    _cut_grid(draft, carry, tiles, stretches)
    if dealt and dealt.is_private:
        own = [loop for axis, share in dealt.parted.items() for loop in _threads_along(draft, axis, share)]
        draft.bind(own, Level.THREAD)
    _cut_steps(draft, carry, context, _chunk(draft, carry, context, tiles, (threads or WARPGROUP) // stretches))
    for last in time_loops(draft.nest, carry)[-1:]:
        if last.is_free and last.size and last.name not in draft.sites:
            _unroll(draft, last, _steps_unrolled(carry, context, dealt))


def _cut_grid(draft: StageDraft, carry: Carry, tiles: dict[str, int], stretches: int) -> None:
    """Binds tiles of the parted axes to blocks. If the recurrence restarts, each block gets `stretches` of those."""
    outer = [x for axis, size in tiles.items() for x in draft.cut(axis, draft.fixed_size(axis) or size, size > 1)]
    time, *written = draft.nest.digits_of(carry.index)
    if carry.restart and not written and time.is_free:
        stretch = draft.split(time, carry.restart, "bs")[0]
        block, *own = draft.split(stretch, stretches, "bt") if stretches > 1 else (stretch,)
        draft.bind(own, Level.THREAD)
        outer.insert(0, block)
    draft.bind(outer, Level.BLOCK)


def _cut_steps(draft: StageDraft, carry: Carry, context: Context, chunk: int) -> None:
    """Splits the steps into chunks. They go inside the threads that have their own states, and around all else."""
    whole, *parts = draft.nest.digits_of(carry.index) if carry.span > 1 else time_loops(draft.nest, carry)
    if whole.is_free and not parts:
        has_several_chunks = whole.size is None or whole.size > chunk
        if carry.span > 1:
            draft.split(whole, carry.span)
        elif chunk > 1 and (has_several_chunks or not draft.nest.grid):
            draft.split(whole, min(chunk, whole.size or chunk))
    crossed, time = dict(carry.dependences).keys() - {carry.index}, time_loops(draft.nest, carry)
    private = [x for x in draft.thread_loops if not x.reduces and x not in time and crossed.isdisjoint(x.indices)]
    draft.arrange([*draft.nest.grid, *private, *time])
    if time and (len(time) > 1 or chunk == 1):
        context.chunk_sites[draft.name] = time[0].site


def _streamed(carry: Carry, context: Context) -> list[tuple[str, Read]]:
    """The reads of global memory that change from step to step, each with its reader."""
    found = context.global_reads(carry.root)
    return [(name, read) for name, read in found if (carry.root, carry.index) in _followed(name, read, context)]


def _followed(reader: str, read: Read, context: Context) -> set[object]:
    return {context.assignment(reader).index_map.get(index) for index in read.free}


def _chunk(draft: StageDraft, carry: Carry, context: Context, tiles: dict[str, int], threads: int) -> int:
    """How many steps have their inputs copied together: whole lines of them, where time is the contiguous axis."""
    sizes, least = dict[str, int](), 1
    for reader, read in _streamed(carry, context):
        index_map = context.assignment(reader).index_map
        own = [(x, index_map[x]) for x in read.free if x in index_map and index_map[x] != (carry.root, carry.index)]
        lengths = (tiles.get(followed[1], 0) if followed and followed[0] == carry.root else 0 for _, followed in own)
        elements = math.prod(n or context.extent((reader, x)) for (x, _), n in zip(own, lengths, strict=True))
        sizes[read.tensor] = elements * read.dtype.bytes
        if any(index_map.get(x) == (carry.root, carry.index) for x in context.runs_along(read)):
            least = max(least, LINE_BYTES // read.dtype.bytes)
    wanted = max(
        _CHUNK_BYTES * threads // max(sum(sizes.values()), 1), least, _RENAMING, _longest_shift(carry, context)
    )
    choices = [n for n in _CHUNKS if n <= next_power_of_two(carry.restart or draft.extent(carry.index))] or [_CHUNKS[0]]
    return context.chooser.pick(f"{draft.name}.chunk", choices, min(wanted, _LONGEST_USUAL_CHUNK))


def _longest_shift(carry: Carry, context: Context) -> int:
    """The length of the longest history that shifts, rounded down to a power of two."""
    axes = ((x.name, context.planner.stages[x.name].axes[x.time].name) for x in carry.histories if not x.is_ring)
    return next_power_of_two(max(map(context.extent, axes), default=1) + 1) // 2


def _steps_unrolled(carry: Carry, context: Context, dealt: CarriedThreads | None) -> int:
    """Picks how many steps to unroll: enough to overlap loads, and to shift histories by renaming registers."""
    stages = [context.planner.stages[name] for name in context.kernel(carry.root) if not carry.history(name)]
    each = dealt.each if dealt else 1
    size = sum(each * sum(1 for x in nodes(stage.value) if x.tensors and not isinstance(x, Read)) for stage in stages)
    terms = max(context.terms(stage.name) for stage in stages)
    wanted = min(max(_UNROLLED // max(size, terms, 1), 2), _MOST_UNROLLED)
    steps = context.extent((carry.root, carry.index))
    if any(history.is_ring for history in carry.histories) and steps * max(size, terms) <= _WHOLLY_UNROLLED:
        wanted = next_power_of_two(steps)  # each step's terms, and their places in the ring, are then constants
    shift = _longest_shift(carry, context)
    wanted = max(wanted, shift, _RENAMING if shift > 1 else 1)
    return context.chooser.pick(f"{carry.root}.unrolled", powers_of_two(most=64), wanted)


def _unroll(draft: StageDraft, loop: Loop, steps: int) -> None:
    size = loop.size or 1
    steps = size if size <= steps else math.gcd(size, steps)
    if steps > 1:
        draft.do("unroll", (loop if steps == size else draft.split(loop, steps, "mu")[1]).name)


def _threads_along(draft: StageDraft, index: str, share: Share) -> list[Loop]:
    """Splits the loop of an index within a block's tile, and returns the part that is for threads."""
    inner = draft.inner(index)
    if share.threads == 1 or len(inner) != 1 or not inner[0].is_free:
        return []
    (loop,) = inner
    if loop.size == share.threads:
        return [loop]
    if share.is_interleaved or share.each == 1:
        return [draft.split(loop, share.threads, "et")[1]]
    if loop.size != share.threads * share.each:  # all stages must have as many threads, so it is padded first
        loop = draft.split(loop, share.threads * share.each)[1]
    return [draft.split(loop, share.each, "te")[0]]


def _bind_families(draft: StageDraft, dealt: CarriedThreads) -> None:
    """Binds the threads of a stage that has the fastest families. Layout inference places any other."""
    indices = [share.index_of(draft.name) for share in dealt.spread]
    own = [(index, share) for index, share in zip(indices, dealt.spread, strict=True) if index]
    if not own or None in indices[-len(own) :]:
        return
    loops = [loop for index, share in own for loop in _threads_along(draft, index, share)]
    draft.bind(loops, Level.THREAD)
    if draft.stage.reduction:  # with the terms outside, a thread's results share their loads and their merges
        time = time_loops(draft.nest, draft.member.recurrences) if draft.member.recurrences else []
        draft.arrange([*draft.nest.grid, *time, *draft.thread_loops, *(x for x in draft.nest.loops if x.reduces)])
