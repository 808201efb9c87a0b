"""The rule for kernels that read neighbours: each thread computes a small tile, and all that it needs for that.

Values that neighbouring results share then stay in the thread's registers, and no stage waits for another thread. A
chain of stages slides down the tile, so that only a few rows of each are live.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from nautilus.instructions import BANK_BYTES, VECTOR_BYTES, WARP
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import Read, Var, nodes
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.copies import row_alignment
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.rules.context import CacheHint, Context, ThreadSites, is_gather
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment, long_axes
from nautilus.schedule.rules.inline import has_costly_function
from nautilus.schedule.rules.pick_mma import contractions_in
from nautilus.schedule.rules.sizes import powers_of_two, up_to

_THREADS = 128  # of a block: few, for each takes many registers
_RESULTS, _SLIDING_RESULTS = 32, 64  # of a thread; one that slides holds only a few rows of them at a time
_LONGEST_RUN = 4  # neighbours of a thread along the fastest index: a vector of f32
_MIDDLE, _SLIDING_MIDDLE = 4, 2  # its results along the middle one of three indices, whose halo stays in registers
_PER_THREAD = (1, 2, 3, 4, 6, 7, 8, 14, 16)  # results along an index; the odd factors divide common image sizes
_ACROSS = powers_of_two(most=256)  # threads along an index
_TILED_INDICES = 3  # the fastest ones
_DISTANCE_COST = 0.1  # padding that is worth a size twice as far from the one that is wanted
_FEW_TAPS = 16  # of a window, up to which all its inputs are in registers at once
_MOST_TAPS = 1024  # beyond this a window is no stencil
_WORTH_TRYING, _PREFERRED = 1 << 16, 1 << 20  # results; fewer would not fill the GPU at so many for each thread


def shape_stencil(draft: StageDraft, context: Context) -> bool:
    """Gives a stage in a kernel of stencils its loops. Says whether the rule applies."""
    if draft.is_root and _is_local(draft, context) and not any(contractions_in(draft.name, context)):
        stencil = _Stencil.of(draft, context)
        if stencil.is_chosen():
            stencil.hint_caches(stencil.lay_out())
    if context.root_of(draft.name) not in context.thread_sites:
        return False
    _walk_taps(draft, context)
    return True


def _is_local(draft: StageDraft, context: Context) -> bool:
    """Whether each result needs only a few points of each stage, and the user has not shaped the kernel."""
    root, planner = draft.name, context.planner

    def is_simple(name: str) -> bool:
        is_short = not planner.stages[name].linear_form and context.terms(name) <= _MOST_TAPS
        return is_short and context.is_unshaped(name) and name not in planner.exports

    def is_aligned(name: str) -> bool:
        fused = context.assignment(name)
        follows = all(fused.index_map[axis] for axis in long_axes(planner.stages[name]))
        return fused.kind == Attachment.BLOCK and follows and not fused.is_stored

    is_parted = not context.taken_whole(root) and all(index[0] != root for index in context.partition.runs)
    if not is_parted or draft.sites:
        return False
    return all(map(is_simple, context.kernel(root))) and all(map(is_aligned, context.fused(root)))


@dataclass(frozen=True)
class _Stencil:
    draft: StageDraft
    context: Context
    order: list[str]  # the root's indices that are longer than 1, fastest first
    shifted: dict[str, set[str]]  # for each tensor whose elements several results need: the indices along which they do
    halos: set[str]  # the indices along which fused stages have halos
    shifts: set[str]  # all of those indices
    window: str  # the index along which fused stages slide, if they do

    @staticmethod
    def of(draft: StageDraft, context: Context) -> "_Stencil":
        shifted, halos = _shifted_reads(draft.name, context), _halo_indices(draft.name, context)
        order = [index for index in context.fastest_first(draft.stage) if draft.extent(index) > 1]
        window = next((index for index in reversed(order[1:_TILED_INDICES]) if index in halos), "")
        return _Stencil(draft, context, order, shifted, halos, halos.union(*shifted.values()), window)

    def is_chosen(self) -> bool:
        if self.shifts.isdisjoint(self.order):
            return False
        points = math.prod(map(self.draft.extent, self.order))
        return self.context.chooser.fork(("spread", "private"), points >= _PREFERRED, points >= _WORTH_TRYING)

    def _sizes(self) -> dict[str, tuple[int, int]]:
        """Picks, for each index, the results of one thread and the number of threads."""
        name, pick, sizes = self.draft.name, self.context.chooser.pick, dict.fromkeys(self.order, (1, 1))
        results, threads = _SLIDING_RESULTS if self.window else _RESULTS, _THREADS
        if max(self._small_windows.values(), default=1) > 1:  # each result has more inputs of its own
            results //= 2
        for index in self.order[:_TILED_INDICES]:
            extent = self.draft.extent(index)
            each = pick(f"{name}.{index}_each", up_to(_PER_THREAD, extent), self._per_thread(index, results))
            count = -(-extent // each)
            leaves_threads_to_others = index == self.order[0] and len(self.order) > 1
            wanted = min(threads, count, WARP if leaves_threads_to_others else threads)
            fitting = count if self._takes_whole_rows(index, count) else _fitting(_ACROSS, count, wanted)
            across = pick(f"{name}.{index}_threads", up_to(_ACROSS, count), fitting)
            sizes[index], results, threads = (each, across), max(results // each, 1), max(threads // across, 1)
        return sizes

    def _takes_whole_rows(self, index: str, threads: int) -> bool:
        """Whether so many threads should cover a row, which no warps divide, so that a warp goes on into the next."""
        return index == self.order[0] and index in self.shifts and threads <= _THREADS and threads % WARP != 0

    @cached_property
    def _small_windows(self) -> dict[Read, int]:
        """The reads of windows of few taps, weights included, each with the product of its strides."""
        found, context = {}, self.context
        for reader, read in context.global_reads(self.draft.name):
            own, taps = context.assignment(reader).index_map, context.planner.stages[reader].reducing
            if not read.free.isdisjoint(taps) and context.terms(reader) <= _FEW_TAPS and not is_gather(read):
                steps = (pair for subscript in read.args for pair in linear(subscript).terms.items())
                found[read] = math.prod(abs(n) for x, n in steps if isinstance(x, Var) and x.name in own.keys() - taps)
        return found

    @property
    def _windows_along_rows(self) -> set[str]:
        """The tensors that a window of few taps reads along the fastest index."""
        return {read.tensor for read in self._small_windows if self.order[0] in self.shifted.get(read.tensor, ())}

    @property
    def _stages_results(self) -> bool:
        """Whether vectors could load the windows but not store the results, which then go through shared memory."""
        buffers = self.context.planner.buffers
        rows = [row_alignment(buffers[tensor]) for tensor in self._windows_along_rows]
        return row_alignment(buffers[self.draft.name]) < BANK_BYTES and min(rows, default=0) == VECTOR_BYTES

    def _per_thread(self, index: str, results: int) -> int:
        """The first guess at a thread's results along an index, where it has room for so many more."""
        slower = [
            other for other in self.order[1:_TILED_INDICES] if other in self.shifts or self._shares_functions(other)
        ]
        if index == self.order[0]:
            return self._run(index, is_only=not slower)
        if index not in slower:
            return 1
        if index != slower[-1]:
            has_many_taps = self.context.terms(self.draft.name) > _FEW_TAPS
            results = results // 2 if has_many_taps else _SLIDING_MIDDLE if self.window else _MIDDLE
        return _fitting(_PER_THREAD, self.draft.extent(index), results)

    def _shares_functions(self, index: str) -> bool:
        """Whether results along an index need the same costly function of an element, as heads do a rotation's sine."""
        parts = nodes(self.draft.stage.value)
        return any(self.order[0] in x.free and index not in x.free and has_costly_function(x) for x in parts)

    def _run(self, index: str, is_only: bool) -> int:
        """The first guess at a thread's results along the fastest index.

        That is a vector if neighbours share inputs, and two vectors if they do along no other index.
        """
        buffer = self.context.planner.buffers[self.draft.name]
        if index not in self.shifts:
            return max(BANK_BYTES // buffer.dtype.bytes, 1)
        aligned = row_alignment(buffer) // buffer.dtype.bytes
        if self._stages_results:
            aligned = _LONGEST_RUN
        elif self._windows_along_rows and aligned < _LONGEST_RUN:  # a longer run would be stored with gaps
            return aligned
        vector = max(min(aligned, _LONGEST_RUN), 2)
        return 2 * vector if is_only else vector

    def lay_out(self) -> Site:
        """Makes the root's loops: blocks, threads, and those that a thread walks. Returns the site of a block."""
        draft, window, hints = self.draft, self.window, self.context.kernels[self.draft.name]
        blocks = [draft.nest.loop(index) for index in draft.spatial if index not in self.order]
        threads, walked = list[Loop](), list[Loop]()
        for index, (each, across) in reversed(self._sizes().items()):
            loop = draft.nest.loop(index)
            if each * across > 1 or index in (self.order[0], window):
                loop, inner = draft.split(loop, each * across)
                thread, own = draft.split(inner, each, "te")
                threads.append(thread)
                walked.insert(0 if index == window else len(walked), own)
            blocks.append(loop)
        draft.arrange([*blocks, *threads, *walked])
        draft.bind(blocks, Level.BLOCK)
        draft.bind(threads, Level.THREAD)
        if unrolled := walked[:-1] or (walked if window else []):
            draft.do("unroll", *(loop.name for loop in unrolled))
        own_site, hints.slides = threads[-1].site, bool(window)
        hints.stages_results = self._stages_results
        self.context.thread_sites[draft.name] = (
            ThreadSites(walked[0].site, own_site) if window else ThreadSites(own_site, None)
        )
        return blocks[-1].site

    def hint_caches(self, block_site: Site) -> None:
        """Stages the inputs in shared memory, by default where they are read many times over."""
        root, context = self.draft.name, self.context
        is_deep = bool(self.halos) or any(context.terms(name) > _FEW_TAPS for name in context.kernel(root))
        held = {read.tensor for read in self._small_windows}
        if context.chooser.decide(f"{root}.staged", is_deep):
            by_taps = {read.tensor for name in context.kernel(root) for read in _window_reads(name, context)}
            for tensor in self.shifted.keys() | by_taps:
                context.caches[tensor].append(CacheHint(block_site, has_halo=tensor in self.shifted))
            held = (held | self.shifted.keys()) - by_taps
        for tensor in held:
            context.caches[tensor].append(CacheHint(None, context.thread_sites[root].site))


def _shifted_reads(root: str, context: Context) -> dict[str, set[str]]:
    """For each tensor that is read at several offsets, or through a window: the root's indices along which it is."""
    found: dict[str, set[str]] = defaultdict(set)
    first_offset: dict[tuple[str, int, str], int] = {}
    for reader, read in (pair for pair in context.global_reads(root) if not is_gather(pair[1])):
        index_map, terms = context.assignment(reader).index_map, set(context.planner.stages[reader].reducing)
        for at, subscript in enumerate(read.args):
            form = linear(subscript)
            own = (atom.name for atom in form.terms if isinstance(atom, Var) and atom.name not in terms)
            for _, index in filter(None, map(index_map.get, own)):
                differs = first_offset.setdefault((read.tensor, at, index), form.constant) != form.constant
                if differs or not terms.isdisjoint(subscript.free):
                    found[read.tensor].add(index)
    return dict(found)


def _halo_indices(root: str, context: Context) -> set[str]:
    """The root's indices along which a fused stage is read at an offset."""
    return {
        followed[1]
        for name, fused in context.fused(root).items()
        for use in context.planner.graph.uses_of(name)
        for axis, subscript in zip(context.planner.stages[name].axes, use.read.args, strict=True)
        if (followed := fused.index_map[axis.name])
        and not isinstance(subscript, Var)
        and use.reader in context.partition.assigned
    }


def _fitting(choices: tuple[int, ...], extent: int, wanted: int) -> int:
    """The choice that is near the wanted size, and leaves little over in the last tile."""

    def cost(size: int) -> float:
        return -(-extent // size) * size / extent * (1 + _DISTANCE_COST * abs(math.log2(size / max(wanted, 1))))

    return min(choices, key=cost)


def _window_reads(name: str, context: Context) -> list[Read]:
    """What a stage with many taps reads for each."""
    terms = context.planner.stages[name].reducing if context.terms(name) > _FEW_TAPS else []
    own = (read for reader, read in context.global_reads(context.root_of(name)) if reader == name)
    return [read for read in own if not read.free.isdisjoint(terms) and not is_gather(read)]


def _walk_taps(draft: StageDraft, context: Context) -> None:
    """Walks a window of many taps row by row, each for all of a thread's results."""
    tensors = dict.fromkeys(read.tensor for read in _window_reads(draft.name, context))
    taps = [loop for loop in draft.nest.loops if loop.reduces and loop.size != 1]
    if not tensors or any(loop.size is None for loop in taps):
        return
    if len(taps) == 1 or (taps[-1].size or 1) > _FEW_TAPS:
        taps[-1:] = draft.split(taps[-1], _FEW_TAPS // 2)
    draft.arrange([*(loop for loop in draft.nest.loops if loop.is_bound), *taps])
    draft.do("unroll", taps[-1].name)
    for tensor in tensors:
        context.caches[tensor].append(CacheHint(None, taps[-2].site))
