"""Chooses a block's tile in a kernel with matmuls: by default the largest that leaves few multiprocessors idle."""

import math
from itertools import product

from nautilus.instructions import FMA, SECTOR_BYTES, WARP
from nautilus.lang.ir.dtypes import F32, F64
from nautilus.lang.ir.expr import Expr, Op, Read, nodes
from nautilus.schedule.plan.copies import contiguous_axis, has_odd_rows, tma_obstacle
from nautilus.schedule.recurrences.places import loops_around
from nautilus.schedule.rules.context import ENOUGH_WAVES, Context
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.pick_mma import (
    Contraction,
    chained_matmuls,
    contractions_in,
    count_contractions,
    halo_along,
)
from nautilus.schedule.rules.pixel_tile import Box, Side, best_boxes
from nautilus.schedule.rules.sizes import LARGEST_TILE, SIZES, Knob, Shape, dividing, next_power_of_two, up_to
from nautilus.schedule.rules.split_reduction import trimming_indices
from nautilus.targets import SCHEDULERS

_NEARLY_ALL = 0.9  # of the multiprocessors; a few idle ones cost less than a smaller tile
_ROW_LOADING = 48  # loading one row of an operand takes as long as computing so many results
_WARP_RESULTS = 64 * WARP  # on ordinary cores, where each thread has 8 x 8
_CLEARLY_FEWER = 0.8  # of a scheduler's warps, which makes up for the loads of a smaller tile or a larger halo
_LONG_PART = 2048  # terms in a part of split-K, whose operands are then several times as large as its results
_LONG_PART_ON_FMA = 512  # the same on ordinary cores, where so many take far longer than the merge
_LONG_EPILOGUE = 12  # operations for each result, as in the slope of an activation
_TERMS_AN_OPERATION = 128  # with fewer for each operation on a result, the epilogue takes over a fifth of the time
_STORING = 6  # operations that take as long as storing a result
_SHORT_LOOP = 1 << 17  # multiplications for one row of results, up to which a block's start and end dominate
_NARROW = 64  # columns of results, up to which a matmul is over before the next one's operands are ready
_WIDEST_TALL = 128  # columns of results, that take half the registers of a warp with 32 rows
_LONGEST_WHOLE_GROUP = 64  # heads that share an operand, and that a tile takes together
_THREAD_TILE = Knob((1, 2, 4, 8), 4)  # along one index, where the user has bound the threads
_SHARED_COLUMNS = (64, 128, 256, 512)  # of a tile whose columns two warpgroups may share
COLUMNS_FOR_ONE_GROUP = 128  # beyond this, two warpgroups share the columns of a tile with few rows


def matmul_tile(
    draft: StageDraft, context: Context, stage: str, found: Contraction, parted: list[str]
) -> dict[str, int]:
    """The tile's size along each of the root's `parted` indices. It follows the contraction `found` in a `stage`."""
    return _MatmulTile(draft, context, stage, found, parted).chosen()


def shares_columns(found: Contraction, stage: str, context: Context) -> bool:
    """Whether two warpgroups would split the columns, because the rows are too few for both."""
    rows = found.group or context.points(stage, found.rows)
    return found.unit.reads_shared and len(found.columns) > 1 and rows <= found.unit.rows


def _is_arithmetic(node: Expr) -> bool:
    return node.dtype.is_float and not isinstance(node, Read)


class _MatmulTile:
    def __init__(self, draft: StageDraft, context: Context, stage: str, found: Contraction, parted: list[str]) -> None:
        self.draft, self.context, self.stage, self.found, self.root = draft, context, stage, found, draft.name
        self.sizes = {index: draft.fixed_size(index) or draft.written_size(index) or 1 for index in parted}
        index_map = context.assignment(stage).index_map
        #: for each index of the contraction that a tile can split, the root's index that it follows
        self.follows = {own: x[1] for own, x in index_map.items() if x and x[0] == self.root and x[1] in self.sizes}
        self.rows, self.columns = self._tiled(found.rows), self._tiled(found.columns)
        #: a tile takes all the phases that alternate in memory, or its results would lie apart
        self.alternating = [x for x in context.phases_in(self.root) if x == context.fastest_first(draft.stage)[0]]
        self.sizes |= {x: draft.fixed_size(x) or draft.extent(x) for x in self.alternating if x in self.sizes}
        if found.group:  # the queries go whole with the heads of a group
            queries = [self.follows[x] for x in found.rows[1:] if self.sizes.get(self.follows.get(x, "")) == 1]
            self.sizes |= {index: draft.extent(index) for index in queries}
            self.rows = self.rows[:1]

    def _tiled(self, side: tuple[str, ...]) -> list[str]:
        return [index for index in side if index in self.follows] if side[0] in self.follows else []

    def chosen(self) -> dict[str, int]:
        self._leave_hints()
        found, sizes = self.found, SIZES[self.found.unit]
        (rows, columns), shape = self._evened_out(self._first_guess())
        self._choose(self.rows, "rows", Knob(sizes.rows, rows), found.least[0], shape)
        self._choose(self.columns, "columns", Knob(sizes.columns, columns), found.least[1], shape)
        self.context.kernels[self.root].has_tall_warps = self._has_room_for_tall_warps()
        return self.sizes

    def _has_room_for_tall_warps(self) -> bool:
        """Whether each warp of chained matmuls can take the rows of two mma.sync instructions.

        Its registers must hold their results, and each scheduler must still have a warp.
        """
        unit, rows = self.found.unit, math.prod(self.sizes[self.follows[index]] for index in self.rows)
        feeding, carried = chained_matmuls(self.root, self.context)
        is_narrow = self.context.whole_width(self.root) <= _WIDEST_TALL
        fills_schedulers = rows >= 2 * unit.rows * SCHEDULERS
        return unit.threads == WARP and feeding > 0 and carried == 1 and is_narrow and fills_schedulers

    def _leave_hints(self) -> None:
        """Records what later rules need to know about the kernel: its unit, its sides and what limits it."""
        context, found, hints = self.context, self.found, self.context.kernels[self.root]
        hints.unit, hints.is_latency_bound = found.unit, self._is_latency_bound()
        hints.rows = self.follows[found.row] if self.rows and not found.taps else ""
        hints.overlaps_epilogues = self._overlaps_epilogues()
        hints.columns = tuple(self.follows[index] for index in self.columns)
        if not found.unit.reads_shared or found.group or context.partition.whole:
            return
        # Blocks that share loads must walk the same single loop.
        has_one_loop = all(x.kind in (Attachment.BLOCK, Attachment.ROLLED) for x in context.fused(self.root).values())
        if has_one_loop and not trimming_indices(self.stage, context):
            hints.pairable = tuple(self.follows[index] for index in self.rows)

    def _is_latency_bound(self) -> bool:
        """Whether two narrow matmuls stand in a short loop, so that a block would mostly start, end and wait."""
        context, width = self.context, self.context.whole_width(self.root)
        if context.assignment(self.stage).kind == Attachment.TERMS:
            width = max(width, context.terms(self.stage))
        is_chained = any(context.assignment(x).kind == Attachment.TERMS for x, _ in contractions_in(self.root, context))
        work = width * context.terms(context.assignment(self.stage).host or self.stage)
        return self.found.unit.is_async and is_chained and width <= _NARROW and work <= _SHORT_LOOP

    def _has_addend(self) -> bool:
        """Whether the epilogue reads an element of some tensor for each result."""
        context, followed = self.context, self.context.assignment(self.stage).index_map
        results = {followed[self.found.row], followed[self.found.column]}
        return any(x == self.root and context.spans(x, read, results) for x, read in context.global_reads(self.root))

    def _overlaps_epilogues(self) -> bool:
        """Chooses whether two blocks share a multiprocessor, so that one multiplies while the other finishes a tile."""
        context, root = self.context, self.draft.stage
        reductions = {name for name in context.kernel(self.root) if context.planner.stages[name].reduction}
        if not self.found.unit.is_async or reductions - {self.stage}:
            return False
        if self._blocks(LARGEST_TILE) < ENOUGH_WAVES * context.target.multiprocessors:
            return False
        operations = 0 if root.reduction else sum(isinstance(x, Op) for x in nodes(root.value, enter=_is_arithmetic))
        is_worth = context.terms(self.stage) <= _TERMS_AN_OPERATION * (operations + _STORING)
        if operations > _LONG_EPILOGUE and self._has_addend():
            is_worth = False  # half of a multiprocessor has no room for the addend, and one warpgroup is too slow
        if len(self.columns) == 1 and has_odd_rows(context.planner.buffers[self.root]):
            is_worth = False  # one warpgroup is too slow, too, for results that leave one at a time
        return context.chooser.fork(("alone", "overlapped"), False, is_worth)

    def _blocks(self, tile: Shape) -> int:
        """How many blocks a tile of this shape makes."""
        tiled = {self.follows[index] for index in (*self.rows, *self.columns)}
        batch = math.prod(-(-self.draft.extent(x) // size) for x, size in self.sizes.items() if x not in tiled)
        extents = (math.prod(self.draft.extent(self.follows[x]) for x in side) for side in (self.rows, self.columns))
        return batch * math.prod(-(-extent // size) for extent, size in zip(extents, tile, strict=True))

    def _parts(self) -> int:
        """How many blocks could share the terms of a tile, with little time lost in merging their parts."""
        reduction = self.context.assignment(self.stage).host or self.stage
        least = _LONG_PART if self.found.unit.is_tensor_core else _LONG_PART_ON_FMA
        return max(self.context.terms(reduction) // least, 1) if reduction == self.root else 1

    def _first_guess(self) -> Shape:
        """The default rows and columns of the tile."""
        found, multiprocessors, sizes = self.found, self.context.target.multiprocessors, SIZES[self.found.unit]
        tiled = {self.follows[index] for index in (*self.rows, *self.columns)}
        needs_registers = (
            count_contractions(self.root, self.context) > 1
            or (found.format and found.format.is_promoted)
            or not tiled.issuperset(self.alternating)
            or self.context.planner.stages[self.stage].value.dtype.carrier.bytes > F32.bytes
            or self.context.kernels[self.root].overlaps_epilogues
        )
        tiles = [tile for tile in sizes.tiles if not (needs_registers and tile == LARGEST_TILE)]
        if found.unit.is_tensor_core and self.context.planner.stages[self.stage].value.dtype == F64:
            tiles = tiles[-1:]  # several blocks must fit, or tensor cores are idle at each barrier
        if self.context.is_wide(self.root):  # registers hold the rows of one instruction
            return found.unit.rows, tiles[-1][1]
        if self.context.kernels[self.root].is_latency_bound:
            return tiles[-1]
        enough = _NEARLY_ALL * multiprocessors
        largest = next((tile for tile in tiles if self._blocks(tile) * self._parts() >= enough), tiles[-1])
        if loops_around(self.context.planner.problem.algorithm).get(self.root):  # a step's latency counts many times
            return self._spread_out(largest)
        is_plain = len(self.rows) == 1 and self.columns and not (found.taps or found.shifts)
        if largest != LARGEST_TILE or self._blocks(largest) < enough or not is_plain:
            return largest
        # Threads that store results themselves, or load addends, need more registers than three warpgroups have.
        by_tma = tma_obstacle(self.context.planner.buffers[self.root], writes=True) is None and not self._has_addend()
        equal = [tile for tile in sizes.equal_tiles if by_tma or tile[0] <= LARGEST_TILE[0]]
        return min(equal, key=self._time, default=largest)

    def _evened_out(self, tile: Shape) -> tuple[Shape, int]:
        """Returns a tile, and the number of its box of pixels. Both change if that shares warps out more evenly.

        That matters for a convolution on ordinary cores with few waves, which lasts as long as its busiest scheduler.
        """
        are_rows, sides = len(self.rows) > 1, (self.rows, self.columns)
        pixels, filters = sides if are_rows else sides[::-1]
        if self.found.unit != FMA or not self.found.has_halo or len(pixels) <= 1 or len(filters) != 1:
            return tile, 0
        most, usual = tile if are_rows else tile[::-1]
        # With few filters a block has few warps, and other limits decide.
        boxes = self._boxes(pixels, are_rows, most) if self.draft.extent(self.follows[filters[0]]) >= usual else []

        def rounds(choice: tuple[int, int]) -> int:
            sizes = dict(
                zip((self.follows[x] for x in (*filters, *pixels)), (choice[0], *boxes[choice[1]]), strict=True)
            )
            blocks = math.prod(-(-self.draft.extent(x) // size) for x, size in (self.sizes | sizes).items())
            warps = -(-math.prod(sizes.values()) // _WARP_RESULTS)
            return math.ceil(math.ceil(blocks / self.context.target.multiprocessors) * warps / SCHEDULERS)

        count, number = min(product((usual, usual // 2), range(len(boxes))), key=rounds, default=(usual, 0))
        if not boxes or rounds((count, number)) > _CLEARLY_FEWER * rounds((usual, 0)):
            return tile, 0
        return ((most, count) if are_rows else (count, most)), number

    def _spread_out(self, tile: Shape) -> Shape:
        """Halves the longer side of a tile while there are idle multiprocessors for the blocks that this makes."""
        sizes, most = SIZES[self.found.unit], self.context.target_for(self.root).multiprocessors
        shorter, narrower = (tile[0] // 2, tile[1]), (tile[0], tile[1] // 2)
        halves = (shorter, narrower) if tile[0] > tile[1] else (narrower, shorter)
        smaller = (x for x in halves if x[0] >= sizes.rows[0] and x[1] >= sizes.columns[0] and self._blocks(x) <= most)
        return next(map(self._spread_out, smaller), tile)

    def _time(self, tile: Shape) -> int:
        """A measure of the kernel's time: a last wave takes as long as a full one, and a smaller tile loads more."""
        waves = -(-self._blocks(tile) // self.context.target.multiprocessors)
        return waves * (math.prod(tile) + _ROW_LOADING * sum(tile))

    def _choose(self, side: list[str], name: str, knob: Knob, step: int, shape: int) -> None:
        """Sets the sizes along the rows or the columns. The instruction takes them in multiples of `step`."""
        if len(side) > 1 and (box := self._box(side, name, knob, shape)):
            self.sizes.update(zip((self.follows[index] for index in side), box, strict=True))
        elif side and self.draft.fixed_size(index := self.follows[side[0]]) is None:
            if name == "rows" and self.found.group:
                knob, step = Knob(self._within_group(knob.choices), knob.default), 1
            else:
                knob = self._around_written(index, knob)
            extent = self.draft.extent(index)
            padding = max(step, min(next_power_of_two(extent), WARP))
            choices = up_to(knob.choices, extent, padding)
            if name == "rows":
                choices = dividing(choices, self.context.listed_size(self.root))
            self.sizes[index] = self.context.chooser.pick(f"{self.root}.{name}", choices, knob.default)

    def _within_group(self, choices: tuple[int, ...]) -> tuple[int, ...]:
        """The sizes that keep a tile inside one group of heads."""
        group = self.found.group
        return tuple(size for size in choices if group % size == 0 and group > _LONGEST_WHOLE_GROUP) or (group,)

    def _around_written(self, index: str, knob: Knob) -> Knob:
        """The sizes for an index, starting from the user's split of it if there is one."""
        written = self.draft.written_size(index) or 0
        if self.draft.is_threaded and not self.found.unit.is_tensor_core:
            return Knob(_THREAD_TILE.choices, written or _THREAD_TILE.default)
        return Knob((*knob.choices, written), written) if written >= knob.choices[0] else knob

    def _store_cost(self, index: str) -> float:
        """The weight of short runs of results along one of the root's indices; see `Side.store_cost`."""
        target, buffer = self.context.target, self.context.planner.buffers[self.root]
        if (axis := contiguous_axis(buffer)) is None or self.draft.stage.result_axes[axis].name != index:
            return 0
        rate = target.rate_of(self.found.unit) if self.found.unit.is_tensor_core else target.fma_rate
        storing, multiplying = buffer.dtype.bytes / target.memory_rate, 2 * self.context.terms(self.stage) / rate
        return SECTOR_BYTES / buffer.dtype.bytes * storing / (storing + multiplying)

    def _box(self, side: list[str], name: str, knob: Knob, shape: int) -> Box:
        """Chooses the sizes along a side that has several indices, by default the box with the number `shape`."""
        pick, is_rows = self.context.chooser.pick, name == "rows"
        is_shared = not is_rows and shares_columns(self.found, self.stage, self.context)
        most = pick(f"{self.root}.{name}", _SHARED_COLUMNS if is_shared else knob.choices, knob.default)
        boxes = self._boxes(side, is_rows, most)
        return boxes[pick(f"{self.root}.{name}_shape", range(len(boxes)), shape)] if boxes else ()

    def _boxes(self, side: list[str], is_rows: bool, most: int) -> list[Box]:
        """The best boxes of at most so many points for such a side; none, if no box suits the instruction."""
        draft, context, found, indices = self.draft, self.context, self.found, [self.follows[index] for index in side]
        is_shared = not is_rows and shares_columns(found, self.stage, context)
        fixed = [draft.fixed_size(index) or draft.written_size(index) for index in indices]
        fixed = [self.sizes[x] if x in self.alternating else size for x, size in zip(indices, fixed, strict=True)]
        if draft.is_dynamic(indices[-1]):  # a batch may turn out to be short
            fixed[-1] = fixed[-1] or 1
        halos = tuple(halo_along(index, found, self.stage, context) for index in side)
        groups = 2 if is_shared and most > COLUMNS_FOR_ONE_GROUP and not found.shifts else 1
        extents = tuple(map(draft.extent, indices))
        store_cost = self._store_cost(indices[0])
        shape = Side(extents, tuple(fixed), halos, found.unit, is_rows, found.least[1], groups, store_cost)
        return best_boxes(shape, most)
