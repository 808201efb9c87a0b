"""The caches that a matmul asks for: of its operands, and of what is read beside its results."""

from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import Read, Var, reads
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.copies import tma_obstacle
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.tensorize import varies_with
from nautilus.schedule.rules.context import CacheHint, Context, is_gather, is_plain
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.pick_mma import Contraction, count_contractions, feeding_unit
from nautilus.schedule.rules.split_reduction import main_index

MOST_UNROLLED = 32  # terms; more would not fit the instruction cache
_MOST_RESIDENT = 80 << 10  # bytes of weights that stay in shared memory, which leaves most of it to the pipeline


class OperandHints:
    """Leaves the hints for one matmul's caches, which `stage_operands` turns into directives.

    `steps` are the matmul's loops from chunk to chunk, and `chunk` those within one.
    """

    def __init__(
        self, draft: StageDraft, context: Context, found: Contraction, steps: list[Loop], chunk: list[Loop]
    ) -> None:
        self.draft, self.context, self.found, self.steps, self.chunk = draft, context, found, steps, chunk
        self.assignment, self.root = context.assignment(draft.name), context.root_of(draft.name)

    def leave(self, site: Site | None, is_chained: bool) -> None:
        """Leaves the hints. `site` is the matmul's own loop over chunks, if it has one."""
        if site or self.assignment.host in self.context.chunk_sites:
            self._for_operands(site)
        feeder = feeding_unit(self.draft.name, self.context) if site else None
        if site and feeder and feeder.is_tensor_core:
            self._for_biases(site)
            self._for_rows()
        elif self.found.unit.is_tensor_core and not is_chained and not self.draft.sites:
            self.context.kernels[self.root].stage_bytes = self._stage_bytes()
            if self.found.unit.is_async:
                self._for_addends()
        elif self.found.unit.is_async and not site and self._is_one_block_of_terms():
            self.context.kernels[self.root].stage_bytes = self._stage_bytes()
            self._for_scales(self.context.chunk_sites[self.assignment.host])

    def _is_one_block_of_terms(self) -> bool:
        """Whether the matmul is one term of the sum around it, and both its operands move with that sum's loop."""
        in_memory = [read for read in reads(self.draft.stage.value) if read.tensor in self.context.planner.buffers]
        is_inside = self.assignment.kind == Attachment.TERMS and self.assignment.host in self.context.chunk_sites
        return is_inside and all(self._outer_chunk_site([read]) for read in in_memory)

    def _for_scales(self, site: Site) -> None:
        """Loads block scales into registers before the matmul starts, or the threads would wait for them after it."""
        for reader, read in self.context.global_reads(self.root):
            if reader == self.assignment.host:
                self.context.caches[read.tensor].append(CacheHint(None, site))

    def _for_operands(self, site: Site | None) -> None:
        """Asks for a cache in shared memory, and perhaps one in registers, of each operand that the tile reuses."""
        draft, context = self.draft, self.context
        registers = self._register_site(site)
        everything = reads(draft.stage.value)
        tables = {name for read in everything for subscript in read.args for name in subscript.tensors}
        in_memory = [read for read in everything if read.tensor in context.planner.buffers.keys() - tables]
        for tensor in dict.fromkeys(read.tensor for read in in_memory):
            own = [read for read in in_memory if read.tensor == tensor]
            if self._is_reused(own):
                has_halo = self.found.has_halo and any(map(self._slides, own))
                is_straight = all(context.runs_along(read).isdisjoint(draft.reducing) for read in own)
                at = self._shared_site(own, site, has_halo)
                context.caches[tensor].append(CacheHint(at, registers, has_halo=has_halo, is_straight=is_straight))

    def _is_reused(self, own: list[Read]) -> bool:
        """Whether a tensor varies along the terms, and each element serves a whole row or column of results."""
        by_row, by_column = varies_with(self.found.row, self.found.group or 1), varies_with(self.found.column)
        if any(by_row(read) and by_column(read) for read in own):
            return False
        return any(not read.free.isdisjoint(self.draft.reducing) for read in own)

    def _slides(self, read: Read) -> bool:
        """Whether a read is a sliding window: one subscript has both a tap and an index of the tile."""
        tiled = {*self.found.rows, *self.found.columns}.difference(self.context.phases_in(self.draft.name))
        return any(not x.free.isdisjoint(self.found.taps) and not x.free.isdisjoint(tiled) for x in read.args)

    def _shared_site(self, own: list[Read], site: Site | None, has_halo: bool) -> Site:
        """The innermost loop along which an operand moves."""
        chunks = [loop for loop in self.steps if not self.found.is_tap(loop.indices)]
        if has_halo and chunks and not self.draft.sites:
            return chunks[-1].site
        if self._stays(own):
            return self._block_site()
        return site or self._outer_chunk_site(own) or self.context.block_site(self.root)

    def _outer_chunk_site(self, own: list[Read]) -> Site | None:
        """The loop over the chunks of the reduction that this matmul stands in, if an operand moves along it."""
        outer = self.assignment.host
        terms = {(outer, index) for index in self.context.planner.stages[outer].reducing}
        moves = any(self.assignment.index_map.get(index) in terms for read in own for index in read.free)
        return self.context.chunk_sites.get(outer) if moves else None

    def _block_site(self) -> Site:
        return self.draft.block_loops[-1].site if self.draft.name == self.root else self.context.block_site(self.root)

    def _stays(self, own: list[Read]) -> bool:
        """Whether these are small weights that every tile needs whole, and that stay in a persistent block."""
        draft, context, indices = self.draft, self.context, {index for read in own for index in read.free}
        if not self.found.unit.is_async or not self.found.has_halo or draft.sites:
            return False
        is_parted = any(draft.tile_size([x]) < context.extent((draft.name, x)) for x in indices if x in draft.spatial)
        is_split = any(loop.reduces and loop.is_bound for loop in draft.nest.loops)
        if is_parted or is_split or context.points(draft.name, indices) * own[0].dtype.bytes > _MOST_RESIDENT:
            return False
        return context.chooser.decide(f"{draft.name}.{own[0].tensor}.stays", True)

    def _register_site(self, site: Site | None) -> Site | None:
        """Where ordinary cores fetch operands: for each term, or each row of a window's taps. Unrolls those loops."""
        nest, names = self.draft.nest, {loop.name for loop in self.chunk}
        walked = [x for x in nest.loops[nest.position(site.loop) + 1 if site else 0 :] if not x.is_bound]
        terms = [loop for loop in walked if loop.name in names]
        if self.found.format or not terms:
            return None
        results = size_of(loop for loop in walked[walked.index(terms[-1]) :] if not loop.reduces)
        if results == 1:  # no operand would be used twice
            return None
        taps = [loop for loop in terms if self.found.is_tap(loop.indices)]
        self._unroll(taps[-2:] or terms[-1:])
        return (terms[-2:][0] if taps else terms[-1]).site

    def _unroll(self, loops: list[Loop]) -> None:
        if short := [loop.name for loop in loops if not loop.mark and size_of([loop]) <= MOST_UNROLLED]:
            self.draft.do("unroll", *short)

    def _stage_bytes(self) -> int:
        """The bytes of both operands of one chunk; 0 if they do not have the pipeline to themselves."""
        form = self.found.format
        if form is None or self.found.has_halo or count_contractions(self.root, self.context) != 1:
            return 0
        rows_and_columns = sum(map(self.draft.tile_size, self.found.tiled_sides))
        return rows_and_columns * size_of(self.chunk) * form.dtype.bytes * form.pieces

    def _for_biases(self, site: Site) -> None:
        """Prefetches biases and masks along the feeding matmul's columns, or each chunk would wait for them."""
        context, name = self.context, self.draft.name
        columns = (name, main_index(self.draft))
        for reader, read in context.global_reads(self.root):
            moves = any(context.assignment(reader).index_map.get(index) == columns for index in read.free)
            is_cached = any(hint.shared and hint.shared.stage == name for hint in context.caches[read.tensor])
            if not moves or is_cached or is_gather(read) or not self._is_beside_matmuls(reader, read):
                continue
            by_tma = tma_obstacle(context.planner.buffers[read.tensor]) is None  # any other copy keeps it from lagging
            if context.chooser.decide(f"{name}.{read.tensor}.cached", by_tma):
                context.caches[read.tensor].append(CacheHint(site))

    def _for_rows(self) -> None:
        """Holds in registers what the loop reads once for each row, such as a saved maximum."""
        context, row = self.context, self.assignment.index_map[self.found.row]
        inside = {self.draft.name, *context.in_loop_of(self.draft.name)}
        found = [(reader, read) for reader, read in context.global_reads(self.root) if reader in inside]
        for reader, read in found:
            followed = {context.assignment(reader).index_map.get(index) for index in read.free}
            is_outer = all(
                x and x[0] == self.root and x[1] not in context.planner.stages[self.root].reducing for x in followed
            )
            is_vector = row in followed and is_outer and followed.isdisjoint(context.partition.whole)
            is_only_use = all(x is read for _, x in found if x.tensor == read.tensor)
            if is_vector and is_plain(read) and is_only_use:
                context.caches[read.tensor].append(CacheHint(None, self._block_site()))

    def _is_beside_matmuls(self, reader: str, read: Read) -> bool:
        """Whether a read is a box, and no operand of the matmuls that feed this one, which ask for their own caches."""
        is_operand = (
            self.context.assignment(reader).kind == Attachment.TERMS and self.context.planner.stages[reader].reduction
        )
        return not is_operand and all(isinstance(atom, Var) for at in read.args for atom in linear(at).terms)

    def _for_addends(self) -> None:
        """Prefetches what the epilogue reads for each result, such as a residual, or tensor cores would wait for it."""
        context, root, planner = self.context, self.root, self.context.planner
        if root == self.draft.name or planner.stages[root].reduction:
            return
        results = {self.assignment.index_map[index] for index in (self.found.row, self.found.column)}
        everything = list(context.global_reads(root))
        tensors = [read.tensor for _, read in everything]
        for read in (read for reader, read in everything if reader == root and context.spans(root, read, results)):
            is_open = tensors.count(read.tensor) == 1 and not planner.directives[read.tensor]
            suits = is_open and tma_obstacle(planner.buffers[read.tensor]) is None
            if suits and context.chooser.decide(f"{root}.{read.tensor}.cached", True):
                context.caches[read.tensor].append(CacheHint(self._block_site()))
                context.kernels[root].stage_bytes = 0
