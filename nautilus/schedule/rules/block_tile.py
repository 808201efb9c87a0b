"""A block's tile in a kernel with no matmul: how much of each index of the root it takes."""

import math

from nautilus.instructions import LINE_BYTES, VECTOR_BYTES, WARP, WARPGROUP
from nautilus.lang.ir.dtypes import F64
from nautilus.lang.ir.expr import reads
from nautilus.schedule.rules.context import ENOUGH_WAVES, HELD_PER_THREAD, THREADS, Context, is_gather
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.sizes import powers_of_two, round_up, rows_in_whole_vectors, up_to

TERMS_PER_THREAD = 16  # that a thread loads for one step of a reduction: enough in flight to cover the latency
SORTED_BYTES = 128  # of keys that a thread has: most exchanges then stay among its own registers
_VECTORS_PER_THREAD = 2  # in a map, for the same reason
_LEAST_STRIP = 4 * VECTOR_BYTES  # bytes of a row in memory, two sectors, that a block takes of a set of columns
_LINEAR_FORM_GROWTH = 4  # a scan or a scatter has work for each tile, which a larger one spreads
_SQUARE_GROWTH = 2  # likewise a halo or a transposition
_TRANSPOSED_ROW, _STENCIL_ROW = 64, 128  # the longest rows of tiles that should be tall too
_LEAST_DYNAMIC_WORK = 1 << 22  # points that a kernel with a dynamic size is taken to visit
_TUNED_INDICES = 2  # the fastest ones, whose sizes are holes
_MOST_PER_THREAD = 8  # along an index, where the user has bound the threads


class BlockTile:
    """Chooses a block's tile. The fastest indices are holes; slower ones fill the tile up, if those are short."""

    def __init__(self, draft: StageDraft, context: Context, parted: list[str]) -> None:
        self.draft, self.context, self.root, self.fused = draft, context, draft.name, context.fused(draft.name)
        self.reads = list(context.global_reads(self.root))
        along = {index for index, distance in context.distances(self.root).items() if distance < _LEAST_STRIP}
        along |= {(self.root, index) for read in context.crossed_reads(self.root) for index in context.runs_along(read)}
        #: the indices of the tile whose neighbours share sectors in the kernel's largest input
        self.contiguous = {index for index in parted if (self.root, index) in along}
        self.reads_along_rows = bool(along) and not self.contiguous
        order = [index for index in context.fastest_first(draft.stage) if index in parted]
        self.order = sorted(order, key=lambda x: (draft.extent(x) == 1, x != order[0] and x not in self.contiguous))
        in_one_run = math.prod(n for index, n in context.partition.runs.items() if index[0] == self.root)
        self.terms = max(context.longest_row(self.root) // in_one_run, 1)
        self.holds_rows = len(parted) < len(draft.spatial)
        passes = [x for x, fused in self.fused.items() if fused.kind == Attachment.BLOCK and context.terms(x) >= WARP]
        self.has_passes = len(passes) > 1  # so what one has read should still be in L1 for the next
        self.has_halo = any(assignment.halo for assignment in self.fused.values())

    @property
    def _transposes(self) -> bool:
        return len(self.order) > 1 and self.order[1] in self.contiguous

    @property
    def _copies_rows(self) -> bool:
        """Whether a map gathers whole rows. Each load then waits for its index, so more must be in flight."""
        is_row = (is_gather(read) and self.order[0] in self.context.runs_along(read) for _, read in self.reads)
        return bool(self.order) and self.terms == 1 and any(is_row)

    def sizes(self, per_thread: bool) -> dict[str, int]:
        """The size along each index that is parted. With `per_thread`, each thread takes one point."""
        points = self._spread(self._points(per_thread))
        widest, sizes = self._widest_row(points), {}
        for at, index in enumerate(self.order):
            room = max(min(points, widest) if at == 0 else points, 1)
            sizes[index] = self.draft.fixed_size(index) or self._size(index, room, is_hole=at < _TUNED_INDICES)
            points //= sizes[index]
        return sizes

    def _points(self, per_thread: bool) -> int:
        """How many results give a block's threads enough to do."""
        if self.draft.is_threaded:
            return 1
        if size := self.context.sorted_bytes(self.root):
            return max(SORTED_BYTES * WARPGROUP // (size * self.terms), 1)
        if (self.terms >= WARP or self.holds_rows) and self.reads_along_rows:
            return self._rows()
        if self.holds_rows or self.has_passes:
            return max(HELD_PER_THREAD * THREADS // self.terms, _LEAST_STRIP // self.draft.stage.storage.bytes)
        element = min(self.context.planner.buffers[self.root].dtype.bytes, F64.bytes)
        in_vectors = _VECTORS_PER_THREAD * VECTOR_BYTES // element
        return THREADS * (1 if per_thread or self.terms >= WARP else in_vectors) * self._growth()

    def _rows(self) -> int:
        """How many rows a block takes, where they are contiguous in memory. Streamed rows get a warp each."""
        is_streamed = not self.holds_rows and any(x.kind == Attachment.ROLLED for x in self.fused.values())
        each = HELD_PER_THREAD if self.fused else TERMS_PER_THREAD
        return max(THREADS // WARP if is_streamed else 1, each * THREADS // self.terms)

    def _growth(self) -> int:
        if self.draft.stage.linear_form:
            return _LINEAR_FORM_GROWTH
        return _SQUARE_GROWTH if self.has_halo or self._transposes or self._copies_rows else 1

    def _spread(self, points: int) -> int:
        """Halves a tile until there are blocks enough, or a smaller one would idle threads or read parts of lines."""
        total, least = math.prod(map(self.draft.extent, self.order)), max(THREADS // self.terms, self._line())
        if any(map(self.draft.is_dynamic, self.order)):
            total = max(total, _LEAST_DYNAMIC_WORK // self.terms)
        while points > least and total // points < ENOUGH_WAVES * self.context.target.multiprocessors:
            points //= 2
        return points

    def _line(self) -> int:
        """The results that take a whole line of the largest input, or a warp; 1 if they do not lie along it."""
        if not self.contiguous:
            return 1
        _, widest = max(self.reads, key=lambda pair: len(pair[1].free))
        return max(LINE_BYTES // self.context.planner.buffers[widest.tensor].dtype.bytes, WARP)

    def _widest_row(self, points: int) -> int:
        if self._transposes:
            return _TRANSPOSED_ROW
        rereads = len(self.reads) > len({read.tensor for _, read in self.reads})
        has_neighbours = rereads or 1 < self.terms < WARP or self.draft.sites or self.has_halo
        return _STENCIL_ROW if has_neighbours and len(self.order) > 1 else points

    def _size(self, index: str, room: int, is_hole: bool) -> int:
        draft, extent, written = self.draft, self.draft.extent(index), self.draft.written_size(index)
        size = written or min(1 << (room.bit_length() - 1), extent)
        if not written and self._bounds_follow_data(index):
            size = 1
        elif is_hole:
            powers = powers_of_two(most=_MOST_PER_THREAD) if draft.is_threaded else powers_of_two()
            choices = [n for n in (*powers, size) if n >= min(size, self._fewest_short_rows())]
            size = self.context.chooser.pick(f"{self.root}.{index}", up_to(choices, extent), size)
        return round_up(size, self.context.partition.runs.get((self.root, index), 1))

    def _fewest_short_rows(self) -> int:
        """How many short rows, which no vector divides, make whole vectors for each thread; 1 for any other tile."""
        rows = rows_in_whole_vectors(self.terms, self.draft.stage.storage.bytes)
        return rows * THREADS if self.holds_rows and rows > 1 else 1

    def _bounds_follow_data(self, index: str) -> bool:
        """Whether a long loop has bounds from data along an index. It is trimmed only if its block has one value."""
        for name, assignment in self.context.kernel(self.root).items():
            stage = self.context.planner.stages[name]
            if stage.reduction and self.context.terms(name) > THREADS:
                bounds = [read for read in reads(stage.reduction.where) if read.free.isdisjoint(stage.reducing)]
                if any(assignment.index_map.get(own) == (self.root, index) for read in bounds for own in read.free):
                    return True
        return False
