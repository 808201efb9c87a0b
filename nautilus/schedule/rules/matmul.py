"""The rule for contractions: a tile of results, the terms in chunks, and threads laid out for an instruction."""

import math
from dataclasses import replace

from nautilus.instructions import VECTOR_BYTES, WARP, WARPGROUP, WIDEST_MATMUL
from nautilus.lang.ir.expr import Expr, Read, Var, reads
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.caches import tma_obstacle
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.tensorize import SHAPES, varies_with
from nautilus.schedule.rules.block_tile import kernel_reads, shares_columns
from nautilus.schedule.rules.context import CacheHint, Context
from nautilus.schedule.rules.draft import StageScheduler, round_up
from nautilus.schedule.rules.elementwise import cut_grid
from nautilus.schedule.rules.pick_mma import Contraction, contractions_in, find_contraction
from nautilus.schedule.rules.split_reduction import (
    chunk_size,
    cut_terms,
    feeder,
    joined,
    main_index,
    note_steps,
    share_steps,
)

_LANES = (4, 8)  # a warp's threads along rows and columns: each of its reads of shared memory is then one pass
_UNROLLED = 32  # terms; more would not fit the instruction cache
_RESIDENT = 80 << 10  # bytes
_ONE_CHUNK = 256  # terms, at most, that a product inside another's loop takes at once


def shape_product(draft: StageScheduler, context: Context) -> bool:
    """False if the rule does not apply."""
    found = find_contraction(draft.stage, {index: draft.extent(index) for index in draft.spatial}, context)
    placed = draft.placed
    if found is None or draft.has_inner_site or draft.windows:
        return False
    is_asked = context.planner.find(draft.name, "tensorize") is not None
    if not is_asked and any(loop.level == "thread" for loop in placed.threaded):
        found = replace(found, instruction="fma", format=None)
    if any({found.row, found.column} <= set(loop.indices) for loop in draft.inner(found.row) if loop.level != "block"):
        return False
    if placed.private and found.instruction == "fma":
        return False
    product = _Product(draft, context, found)
    outer = product.cut_results()
    steps, chunk = product.cut_terms()
    bound, walked = product.lay_out_fma() if found.instruction == "fma" else product.lay_out_tensor_cores()
    batch = [loop for index in draft.spatial if index not in product.indices for loop in draft.inner(index)]
    middle = (*steps, *bound) if context.partition.attached_to(draft.name) else (*bound, *steps)
    draft.arrange([*draft.nest.grid, *outer, *middle, *chunk, *batch, *walked])
    if found.instruction != "fma" and not is_asked:
        draft.do("tensorize", found.instruction)
    product.wish_for_caches(site := note_steps(draft, context, steps), steps, chunk)
    if site and feeder(draft, context) == "wgmma":
        _wish_for_biases(draft, context, site, found.row)
    elif found.instruction == "wgmma" and not product.is_chained and not draft.sites:
        context.kernels[product.root].step_bytes = product.step_bytes(chunk)
        _wish_for_addends(draft, context, found, product.block_site())
    return True


def _wish_for_biases(draft: StageScheduler, context: Context, site: Site, row: str) -> None:
    """What has an element for each result of the first product is loaded ahead too, or each step would wait for it."""
    members = context.partition.assigned
    both = {members[draft.name].index_map[row], (draft.name, main_index(draft))}
    for reader, read in kernel_reads(members[draft.name].root, context):
        leaders = {members[reader].index_map.get(index) for index in read.free}
        is_plain = all(isinstance(arg, Var) for arg in read.args) and not context.caches[read.tensor]
        if is_plain and both <= leaders and context.chooser.decide(f"{draft.name}.{read.tensor}.cached", True):
            context.caches[read.tensor].append(CacheHint(site))


def _wish_for_addends(draft: StageScheduler, context: Context, found: Contraction, site: Site) -> None:
    """What an epilogue reads for each result arrives while the product runs, or the tensor cores would wait for it."""
    members, planner = context.partition.assigned, context.planner
    root, both = members[draft.name].root, {members[draft.name].index_map[x] for x in (found.row, found.column)}
    accesses = list(kernel_reads(root, context))
    for reader, read in accesses:
        is_plain = all(isinstance(arg, Var) for arg in read.args) and not planner.directives[read.tensor]
        is_plain &= [other.tensor for _, other in accesses].count(read.tensor) == 1
        is_late = (
            reader == root != draft.name
            and not planner.stages[root].reduction
            and tma_obstacle(planner.buffers[read.tensor]) is None
        )
        if is_plain and is_late and both <= {members[reader].index_map.get(index) for index in read.free}:
            wanted = context.chooser.decide(f"{root}.{read.tensor}.cached", True)
            context.caches[read.tensor] += [CacheHint(site)] * wanted
            context.kernels[root].step_bytes *= not wanted


class _Product:
    def __init__(self, draft: StageScheduler, context: Context, found: Contraction) -> None:
        self.draft, self.context, self.instruction, self.run = draft, context, found.instruction, found.run
        self.row, self.column, self.pick = found.row, found.column, context.chooser.pick
        self.assignment = context.partition.assigned[draft.name]
        self.root, self.found = self.assignment.root, found
        self.sides = found.rows[:1] if found.run else found.rows, found.columns
        self.indices = tuple(index for side in self.sides for index in reversed(side))
        self.is_chained = self.assignment.kind == "terms" or bool(feeder(draft, context))

    def cut_results(self) -> list[Loop]:
        """Returns the outer loops that stay serial, as they do inside another stage's loop."""
        draft, context = self.draft, self.context
        if draft.placed.site is None:
            cut_grid(draft, context, last=self.indices)
        outer = []
        rows, columns, terms = self.found.units
        for side, unit in zip(
            self.sides, (1 if self.run else rows, terms if self.is_chained else columns), strict=True
        ):
            index = side[0]
            size = min(round_up(draft.extent(index), unit), WIDEST_MATMUL)
            is_uncut = draft.inner(index) == draft.nest.digits_of(index)
            is_filled = len(side) > 1 and side is self.sides[0] and self._size(side) % unit == 0
            if is_uncut and size != draft.extent(index) and not is_filled:
                outer += draft.cut(index, draft.fixed_size(index) or size, exact=True)
        context.kernels[self.root].instruction = self.instruction
        return outer

    def _size(self, side: tuple[str, ...]) -> int:
        return size_of(loop for index in side for loop in self.draft.inner(index))

    def cut_terms(self) -> tuple[list[Loop], list[Loop]]:
        """The loops from chunk to chunk, and those within one."""
        draft, found, options, unit = self.draft, self.found, self.found.sizes, self.found.units[2]
        index, is_host = main_index(draft), bool(self.context.partition.attached_to(draft.name))
        extent, digits = draft.extent(index), draft.nest.digits_of(index)
        is_short = len(draft.reducing) == len(digits) == 1 and (digits[0].size or math.inf) <= _ONE_CHUNK
        if self.assignment.host and is_short and not draft.sites and not is_host:
            if found.format is None and extent > _UNROLLED and extent % 8 == 0 and not draft.is_pinned(digits[0]):
                return [], list(draft.split(digits[0], self.pick(f"{draft.name}.unrolled", (4, 8, 16), 8)))
            return [], digits if extent % unit == 0 else cut_terms(draft, round_up(extent, unit))[1]
        steps, chunk = cut_terms(draft, chunk_size(draft, self.context, options.chunks, options.chunk, unit))
        taps = [loop for loop in steps if set(loop.indices) <= set(found.taps)]
        steps = [loop for loop in steps if loop not in taps]
        if not found.has_halo or not steps:
            steps, taps = steps + taps if is_host else joined(draft, steps + taps), []
        elif found.format is None:
            chunk, taps = [*chunk, *taps], []
        if not draft.sites or self.is_chained:
            steps = share_steps(draft, self.context, steps, 4 if self.is_chained else 8, 2)
        return [*steps, *joined(draft, taps)], chunk

    def lay_out_fma(self) -> tuple[list[Loop], list[Loop]]:
        """Each thread has runs of neighbours, and the runs of a warp lie side by side."""
        draft = self.draft
        if draft.is_threaded:
            loops = [loop for index in self.indices for loop in draft.inner(index)]
            return [loop for loop in draft.nest.loops if loop.is_threaded], [loop for loop in loops if not loop.level]
        tile = list(map(self._size, self.sides))
        each = math.prod(tile) // 256
        defaults = (8 if each >= 32 else 4 if each >= 8 else 2, 16 if each >= 96 else 8 if each >= 64 else 4)
        run = VECTOR_BYTES // max(draft.stage.value.dtype.carrier.bytes, 4)
        slots = []
        for (index, *others), name, extent, lanes, default in zip(
            self.sides, ("rows", "columns"), tile, _LANES, defaults, strict=True
        ):
            hole = f"{draft.name if self.is_chained else self.root}.thread_{name}"
            count = self.pick(hole, (1, 2, 4, 8, 16), default)
            # A side of three times a power of two gives each thread three runs.
            count = math.gcd(count * 3 // 4 if count == 16 and extent % 12 == 0 else count, extent)
            own = draft.carve(index, (min(count, run), lanes, max(count // run, 1)), "vlrw")
            for other in others:
                walked, rest = draft.carve(other, (max(count // size_of([*own[0], *own[2]]), 1),), "rw")
                own[2], own[3] = walked + own[2], rest + own[3]
            slots.append(own)
        bound = [loop for slot in (3, 1) for side in slots for loop in side[slot]]
        draft.bind(bound, "thread")
        return bound, [loop for side in slots for slot in (2, 0) for loop in side[slot]]

    def lay_out_tensor_cores(self) -> tuple[list[Loop], list[Loop]]:
        draft, bound = self.draft, list[Loop]()
        kernel, rows = self.context.kernels[self.root], self._size(self.sides[0])
        if self.instruction == "mma" and self.is_chained:  # warps part the rows alone, so results stay where they are
            warps = rows // self.pick(f"{self.root}.warp_rows", (16, 32), 16) if rows > SHAPES["mma"][0] else 4
            kernel.threads = max(kernel.threads, max(warps, 1) * WARP)
        elif self.instruction == "mma" and not draft.is_threaded:
            for side, name, unit in zip(self.sides, ("rows", "columns"), self.found.units, strict=False):
                extent = self._size(side)
                size = self.pick(f"{self.root}.warp_{name}", (16, 32, 64, 128), 64 if extent >= 128 else 32)
                for index in side if extent > math.gcd(size, extent) >= unit else ():
                    own, rest = draft.carve(index, (size,), "fw")
                    size, bound = size // size_of(own), bound + rest
            draft.bind(bound, "warp")
        elif not draft.is_threaded and self._has_two_groups():
            last = next(index for index in reversed(self.sides[1]) if self._size((index,)) > 1)
            draft.bind(draft.carve(last, (self._size((last,)) // 2,), "fw")[1], "warpgroup")
        elif not draft.is_threaded:
            groups = max(rows // self.pick(f"{self.root}.group_rows", (64, 128), 64 if rows <= 192 else 128), 1)
            kernel.threads = max(kernel.threads, groups * WARPGROUP)
        walked = [loop for index in self.indices for loop in draft.inner(index) if not loop.level]
        return [loop for loop in draft.nest.loops if loop.is_threaded], walked

    def _has_two_groups(self) -> bool:
        sizes = [size for index in self.sides[1] if (size := self._size((index,))) > 1]
        is_wide = math.prod(sizes) > 128 and sizes[-1] % (2 if len(sizes) > 1 else 16) == 0
        return is_wide and shares_columns(self.found, self.draft.name, self.context)

    def _register_site(self, site: Site | None, chunk: list[Loop]) -> Site | None:
        """Operands of ordinary instructions are fetched for one term at a time, or for one row of a window's taps."""
        draft, nest = self.draft, self.draft.nest
        walked = [x for x in nest.loops[nest.position(site.loop) + 1 if site else 0 :] if not x.level]
        terms = [loop for loop in walked if loop.name in {x.name for x in chunk}]
        if (
            not terms
            or self.found.format
            or size_of(x for x in walked[walked.index(terms[-1]) :] if not x.reduces) == 1
        ):
            return None
        taps = [loop for loop in terms if set(loop.indices) <= set(self.found.taps)]
        if short := [x.name for x in taps[-2:] or terms[-1:] if not x.mark and size_of([x]) <= _UNROLLED]:
            draft.do("unroll", *short)
        return Site(draft.name, terms[-2 if taps and len(terms) > 1 else -1].name)

    def wish_for_caches(self, site: Site | None, steps: list[Loop], chunk: list[Loop]) -> None:
        """For the operands that vary along the terms, and that several results share."""
        draft, context, assignment, found = self.draft, self.context, self.assignment, self.found
        if site is None and assignment.host not in context.steps:
            return
        registers = self._register_site(site, chunk)
        accesses = [read for read in reads(draft.stage.value) if read.tensor in context.planner.buffers]
        by_row, by_column = varies_with(self.row, self.run or 1), varies_with(self.column)
        for tensor in dict.fromkeys(read.tensor for read in accesses):
            own = [read for read in accesses if read.tensor == tensor]
            is_shared = not any(by_row(read) and by_column(read) for read in own)
            is_plain = not any(arg.tensors for read in own for arg in read.args)
            if is_shared and is_plain and any(not read.free.isdisjoint(draft.reducing) for read in own):
                leaders = [assignment.index_map.get(index) for read in own for index in read.free]
                moves = any(
                    x and x[0] == assignment.host and x[1] in context.planner.stages[x[0]].reducing for x in leaders
                )
                outside = context.steps.get(assignment.host) if moves else None
                is_straight = all(context.runs_along(read).isdisjoint(draft.reducing) for read in own)
                at = site or outside or context.block_site(self.root)
                has_halo = found.has_halo and any(_slides(x, found) for read in own for x in read.args)
                chunks = [loop for loop in steps if not set(loop.indices) <= set(found.taps)]
                if has_halo and chunks and not draft.sites:
                    at = Site(draft.name, chunks[-1].name)
                elif self._stays(own):
                    at = self.block_site()
                context.caches[tensor].append(CacheHint(at, registers, has_halo=has_halo, is_straight=is_straight))

    def step_bytes(self, chunk: list[Loop]) -> int:
        form, is_alone = self.found.format, sum(1 for _ in contractions_in(self.root, self.context)) == 1
        each = form.dtype.bytes * form.pieces if form and is_alone and not self.found.has_halo else 0
        return sum(map(self._size, self.sides)) * size_of(chunk) * each

    def block_site(self) -> Site:
        if self.draft.name != self.root:
            return self.context.block_site(self.root)
        return Site(self.root, next(loop for loop in reversed(self.draft.nest.loops) if loop.level == "block").name)

    def _stays(self, own: list[Read]) -> bool:
        """Small weights that every tile needs whole stay in a persistent block's shared memory."""
        draft, context = self.draft, self.context
        indices = {index for read in own for index in read.free}
        if self.instruction != "wgmma" or not self.found.has_halo or draft.sites:
            return False
        if any(self._size((x,)) < context.extent((draft.name, x)) for x in indices if x in draft.spatial):
            return False
        size = math.prod(context.extent((draft.name, index)) for index in indices) * own[0].dtype.bytes
        is_whole = not any(loop.reduces and loop.level for loop in draft.nest.loops)
        return is_whole and size <= _RESIDENT and context.chooser.decide(f"{draft.name}.{own[0].tensor}.stays", True)


def _slides(subscript: Expr, found: Contraction) -> bool:
    return not subscript.free.isdisjoint(found.taps) and not subscript.free.isdisjoint((*found.rows, *found.columns))
