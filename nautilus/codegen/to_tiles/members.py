"""The steps of one member of a kernel, with all that is attached to its loops.

Every member goes through the same life: its accumulator, if it has one, is started; its terms are added; and its tile
is finished and written. Its modes (see plan.py) say only where each of those stands, and where the tile goes.
"""

from collections.abc import Iterator
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Body, Map, Node, Reduce, SerialLoop, Sort, Sync, SyncKind, at_iteration
from nautilus.codegen.to_tiles.accumulate import add_part
from nautilus.codegen.to_tiles.epilogue import into_staging, out_of_staging
from nautilus.codegen.to_tiles.fallback import is_not_finite, is_suspect, set_flag_by_rows
from nautilus.codegen.to_tiles.histories import at_this_step, remember_step
from nautilus.codegen.to_tiles.masks import Masks
from nautilus.codegen.to_tiles.mma_steps import multiply
from nautilus.codegen.to_tiles.scan import scan_step, with_carry
from nautilus.codegen.to_tiles.scatter import scatter_terms, through_shared
from nautilus.codegen.to_tiles.tile_table import TileTable, axes_of
from nautilus.codegen.to_tiles.trim_loops import trimmed
from nautilus.instructions import Via
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Read, all_of, select, substitute
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.caches import points
from nautilus.schedule.plan.checked_sums import is_checked
from nautilus.schedule.plan.plan import Accumulated, Cache, KernelPlan, Member, Online, Running, Stored
from nautilus.schedule.plan.writes import once_in_cluster
from nautilus.schedule.recurrences.forms import History
from nautilus.schedule.rewrite.computation import TOTAL, Accumulation, PrefixScan
from nautilus.schedule.rewrite.online_reduce import BEFORE, RUNNING


class MemberBuilder:
    """Builds the steps of one member. With `only_totals`, a scan stores each block's total and no results."""

    def __init__(self, member: Member, kernel: KernelPlan, tiles: TileTable, only_totals: bool = False) -> None:
        self.member, self.kernel, self.tiles, self.plan = member, kernel, tiles, tiles.plan
        self.only_totals = only_totals
        self.masks, self.staged = Masks(member, tiles), self.plan.staged.get(member.name)
        self.axes, self.result_axes = axes_of(member.tile_loops, member), axes_of(member.accumulator_loops, member)

    def _builder(self, member: Member) -> "MemberBuilder":
        return MemberBuilder(member, self.kernel, self.tiles)

    # The loops.

    def body(self, depth: int = 0) -> Body:
        """All that stands inside the member's first `depth` serial loops."""
        member = self.member
        nodes = self._with_siblings_carried(depth) if depth < len(member.serial) else self._innermost()
        if depth == member.accumulator_depth:
            nodes = self._with_accumulator(nodes)
        if self.staged and member.depth_of(self.staged.cache.site) == depth and not self.only_totals:
            if member.stage.scatter:
                nodes = through_shared(nodes, self.staged, member, self.tiles)
            else:
                nodes = out_of_staging(nodes, self.staged, member, self._once(self.masks.writes), self.tiles)
        siblings = [x for x in self.kernel.members if x.is_sibling and member.depth_of(x.site) == depth]
        body = [*self._producers(depth), *nodes, *(node for x in siblings for node in self._builder(x).body())]
        return tuple(self._with_end_of_step(body, depth) if member.recurrences else body)

    @property
    def _histories(self) -> list[Member]:
        return [x for x in self.kernel.members if isinstance(x.carry, History)]

    def start_of_history(self) -> list[Node]:
        """The steps that fill a history before the first step. They read no cache, for none is filled yet."""
        return self._write(self.tiles.resolve(self.member.stage.value, self.member, served=False), self.axes)

    def _with_end_of_step(self, body: list[Node], depth: int) -> list[Node]:
        """Appends to a carrying root's body the updates of its histories, and the staged writes of its members."""
        root, tiles = self.member, self.tiles
        for history in (x for x in self._histories if root.depth_of(x.site) == depth):
            body += remember_step(history, root, tiles)
        for member in (x for x in self.kernel.members if x.site and x.name in self.plan.staged):
            staged = self.plan.staged[member.name]
            if root.depth_of(staged.cache.site) == depth and self._builder(member).is_carried:
                body = out_of_staging(body, staged, member, TRUE, tiles)
        return body

    @property
    def is_carried(self) -> bool:
        """Whether the member belongs to a recurrence that its root carries."""
        carry = self.kernel.root.recurrences
        return carry is not None and self.member.name in carry.members

    def _with_siblings_carried(self, depth: int) -> list[Node]:
        """A serial loop, between the starts and the finishes of the accumulators and histories that it carries."""
        carried = [self._builder(x) for x in self.kernel.members if x.carry == Running(self.member.serial[depth])]
        starts: list[Node] = [Map(x._accumulator(), x.reduction.start, x.result_axes) for x in carried]
        if self.member.serial[depth] in self.member.time_loops[:1]:
            starts += [node for x in self._histories for node in self._builder(x).start_of_history()]
        return [*starts, *self._loop(depth), *(node for x in carried for node in (x.merge(), *x.finish()))]

    def _loop(self, depth: int) -> list[Node]:
        member, loop = self.member, self.member.serial[depth]
        node = SerialLoop(loop.id, loop.extent, self.body(depth + 1), unroll=bool(loop.mark))
        walk = member.stage.scan or member.recurrences
        if walk and walk.is_backward and loop in (*member.scanned, *member.time_loops):
            return [replace(node, body=at_iteration(node.body, loop.id, loop.extent - 1 - loop.var))]
        if loop.reduces and not member.is_online and not loop.mark:
            inside = axes_of((*member.serial[depth + 1 :], *member.tile_loops), member)
            return trimmed(node, member, inside, self.kernel, self.tiles)
        return [node]

    def _innermost(self) -> list[Node]:
        member, stage = self.member, self.member.stage
        if stage.scan:
            return self._scan(stage.scan)
        if stage.scatter:
            return list(scatter_terms(member, self.axes, self.masks.writes, self.tiles))
        if member.matmul:
            return multiply(self._accumulator(), member, self.axes, self.masks, self.tiles)
        if sample := self.kernel.root.recurrences and self.kernel.root.recurrences.sample(member.name):
            return self._write(at_this_step(sample, member, self.tiles), self.axes)
        value = self.tiles.resolve(stage.value, member)
        if stage.sorted_along:
            return self._sort(value)
        if stage.reduction:
            return [Reduce(self._accumulator(), stage.reduction.combine, value, self.axes, self.masks.of_terms(value))]
        return [*self._write(value, self.axes), *self._check_of_map()]

    def _check_of_map(self) -> list[Node]:
        """Asks for the fallback if a checked map has a value that is not finite."""
        member = self.member
        if not (self.plan.has_fallback and member.stage.is_checked):
            return []
        found = self.tiles.element(member.name, member.subscripts)
        return set_flag_by_rows(member.name, is_not_finite(found), self.axes, self.masks.results, self.tiles)

    def _producers(self, depth: int) -> Iterator[Node]:
        """The caches and the members that stand at the top of the body inside `depth` serial loops."""
        member = self.member
        caches = [cache for cache in self.plan.caches.values() if member.depth_of(cache.site) == depth]
        yield from (step for cache in caches if cache.tensor in self.tiles.buffers for step in self._fill(cache))
        for other in (other for other in self.kernel.members if other.site):
            if member.depth_of(other.site) == depth and not other.is_sibling and not isinstance(other.carry, History):
                builder = self._builder(other)
                yield from builder.advance([*builder.body()], builder.merge()) if other.is_online else builder.body()
            yield from (step for cache in caches if cache.tensor == other.name for step in self._fill(cache))
        if any(member.depth_of(online.site) == depth for online in self.kernel.carried_by(member)):
            yield from self.rescale()

    def _fill(self, cache: Cache) -> list[Map]:
        """The copies that fill a cache, with zeros beyond its tensor."""
        tiles, is_clamped = self.tiles, any(part.edge is not None for part in cache.region)
        is_from_memory = cache.source == cache.tensor
        place = cache.gather.in_tensor(points(cache)) if cache.gather and is_from_memory else points(cache)
        source = tiles.located(cache.source, place, is_clamped)
        value = select(tiles.has_room_for(source), source, Const(0, source.dtype))
        axes = (*axes_of(cache.private, self.member), *(Axis(name, extent) for name, extent in cache.digits))
        target = tiles.in_cache(cache, cache.counts)
        places = tiles.pieces(target) or [target]
        pairs = zip(places, tiles.pieces(value) or [value] * len(places), strict=True)
        via = cache.via if value.tensors else Via.LOAD  # it may lie wholly outside its tensor
        return [Map(place, piece, axes, TRUE, via, cache.depth) for place, piece in pairs if isinstance(place, Read)]

    # The accumulator.

    @property
    def reduction(self) -> Accumulation:
        assert self.member.stage.reduction is not None
        return self.member.stage.reduction

    def _accumulator(self) -> Read:
        return self.tiles.accumulator(self.member, self.result_axes)

    def _with_accumulator(self, loops: list[Node]) -> list[Node]:
        """Starts the accumulators that some loops carry, and finishes them. Online reductions share those loops."""
        member = self.member
        if member.stage.scan:
            return with_carry(
                loops, member, self._accumulator(), self.result_axes, self.masks, self.only_totals, self.tiles
            )
        if member.stage.reduction is None or isinstance(member.carry, Online | Running):
            return loops
        carried = [*map(self._builder, self.kernel.carried_by(member)), self]
        in_cluster = any(loop.reduces and loop.size != 1 for loop in member.nest.bound_to(Level.CLUSTER))
        starts = [Map(x._accumulator(), x.reduction.start, x.result_axes) for x in carried]
        merges = [node for builder in carried for node in builder.merge_after_loop(in_cluster)]
        return [*starts, *loops, *merges, *(node for builder in carried for node in builder.finish())]

    def _scan(self, scan: PrefixScan) -> list[Node]:
        step = scan_step(self.member, self._accumulator(), self.axes, self.masks, self.only_totals, self.tiles)
        if self.only_totals:
            return [step]
        running = self.tiles.local(self.member.name, "running", step.target.dtype, self.axes)
        return [
            step,
            *self._write(substitute(self.tiles.resolve(scan.finish, self.member), {TOTAL: running}), self.axes),
        ]

    def _sort(self, key: Expr) -> list[Node]:
        (along,) = (x for x in self.member.nest.digits_of(self.member.stage.sorted_along) if x.size != 1)
        axes = tuple(sorted(self.axes, key=lambda axis: axis.name == along.id))
        keys, is_row = self.tiles.local(self.member.name, "keys", key.dtype, axes), self.masks.of_result(key)
        return [Sort(keys, select(is_row, key, Const(0, key.dtype)), axes), *self._write(keys, self.axes)]

    def merge(self) -> Sync:
        """Combines the threads' parts of each result. Layout inference drops it if no threads share a result."""
        return Sync(SyncKind.MERGE, self.reduction.combine, places=(self._accumulator(),))

    def rescale(self) -> list[Node]:
        """Corrects the sum so far for the move of a running extreme that its terms depend on."""
        if self.reduction.rescale is None:
            return []
        total, factor = self._accumulator(), self.tiles.resolve(self.reduction.rescale, self.member, served=False)
        return [Map(total, Op("mul", (total, factor), total.dtype), self.result_axes, self.masks.of_result(factor))]

    def advance(self, adding: list[Node], *merging: Node) -> list[Node]:
        """One step of an online reduction. Only a running extreme is merged at once, for the others read it."""
        if not self.reduction.is_running:
            return [*self.rescale(), *adding]
        member, tiles, axes = self.member, self.tiles, self.result_axes
        before, running = (
            Map(tiles.in_stage(member, member.counts, state=state), self._accumulator(), axes, self.masks.writes)
            for state in (BEFORE, RUNNING)
        )
        return [before, *adding, *merging, running]

    def merge_after_loop(self, in_cluster: bool) -> list[Node]:
        """Combines the parts of each result after the loop: those of the threads, and of the blocks in a cluster."""
        if not in_cluster:
            return [] if self.reduction.is_running else [self.merge()]
        kinds = SyncKind.PUBLISH, SyncKind.CLUSTER_BARRIER, SyncKind.COLLECT, SyncKind.CLUSTER_BARRIER
        exchange: list[Node] = [Sync(kind, self.reduction.combine, places=(self._accumulator(),)) for kind in kinds]
        return self.advance([], *exchange) if self.reduction.is_running else [*self.rescale(), self.merge(), *exchange]

    def finish(self) -> list[Node]:
        """Writes a reduction's results; or its part of them, which a later kernel checks and finishes."""
        member, total = self.member, self._accumulator()
        if isinstance(member.write, Accumulated):
            mask = self._once(all_of([self.masks.results, member.write.owner]))
            return [add_part(member, total, self.result_axes, mask, self.tiles)]

        def resolve(expr: Expr) -> Expr:
            return self.tiles.resolve(expr, member, served=False)

        check: list[Node] = []
        if self.plan.has_fallback and is_checked(member):
            suspect = is_suspect(total, self.reduction, resolve)
            check = set_flag_by_rows(member.name, suspect, self.result_axes, self.masks.results, self.tiles)
        return [*check, *self._write(substitute(resolve(self.reduction.finish), {TOTAL: total}), self.result_axes)]

    # The result.

    def _once(self, mask: Expr) -> Expr:
        return all_of([once_in_cluster(self.member, self.kernel), mask])

    def _write(self, value: Expr, axes: tuple[Axis, ...]) -> list[Node]:
        """The steps that put a value into the member's tile, into global memory, or both."""
        member, tiles, mask = self.member, self.tiles, self.masks.of_write(value)
        if member.site is None:
            if member.write is None:  # it only lends its loops to the stages that it carries
                return []
            if self.staged:
                return into_staging(value, self.staged, member, axes, mask, tiles)
            return [Map(tiles.located(member.name, member.subscripts), value, axes, self._once(mask))]
        on_chip = tiles.in_stage(member, member.counts)
        if any(other.matmul for other in self.kernel.members):  # their few warps cannot hide a load behind a branch
            value, mask = tiles.guarded(value), self.masks.writes
        if not isinstance(member.write, Stored):
            return [Map(on_chip, value, axes, mask)]
        in_memory = tiles.in_memory(self.plan.buffer_of(member.name), member.subscripts)
        owns = self._once(all_of([member.write.owner, self.masks.writes, self.masks.region]))
        if self.staged:
            staging = into_staging(on_chip, self.staged, member, axes, owns, tiles)
            emptied = staging if self.is_carried else out_of_staging(staging, self.staged, member, owns, tiles)
            return [Map(on_chip, value, axes, mask), *emptied]
        return [Map(on_chip, value, axes, mask), Map(in_memory, on_chip, axes, owns)]
