"""From loops to tiles: each root of a plan, with all that is attached to it, becomes a kernel of the Tile form."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nautilus.codegen.ir.tile import (
    Axis,
    Body,
    Loop,
    Map,
    Node,
    Reduce,
    Scan,
    Sync,
    TileKernel,
    at_iteration,
)
from nautilus.codegen.to_tiles.accesses import TileTable
from nautilus.codegen.to_tiles.dead_steps import cleaned
from nautilus.codegen.to_tiles.epilogue import stage_write
from nautilus.codegen.to_tiles.fallback import is_suspect, reset_kernel, set_flag_by_rows
from nautilus.codegen.to_tiles.masks import Masks
from nautilus.codegen.to_tiles.mma_steps import multiply
from nautilus.codegen.to_tiles.repack_kernels import repack_kernels
from nautilus.codegen.to_tiles.scatter import around_scatter, scatter_terms, through_shared
from nautilus.codegen.to_tiles.split_k import carried, merge_kernel, partial_place
from nautilus.codegen.to_tiles.trim_loops import trimmed
from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, all_of, equal, select, substitute
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan import loop_nest
from nautilus.schedule.plan.caches import points
from nautilus.schedule.plan.checked_sums import is_checked
from nautilus.schedule.plan.plan import Cache, Lane, Member, Plan, rank_of
from nautilus.schedule.plan.sliding_window import renewed
from nautilus.schedule.rewrite import computation
from nautilus.schedule.rewrite.computation import TOTAL, Accumulation, Scatter, extent_of, size_ranges
from nautilus.schedule.rewrite.online_reduce import BEFORE, RUNNING
from nautilus.schedule.rewrite.scan_scatter import scan_loops


def build_tiles(plan: Plan) -> Iterator[TileKernel]:
    if plan.has_fallback:
        yield reset_kernel(plan)
    yield from repack_kernels(plan, outputs=False)
    yield from _scheduled(plan)
    yield from repack_kernels(plan, outputs=True)


def _scheduled(plan: Plan) -> Iterator[TileKernel]:
    sizes = size_ranges(plan.problem.algorithm)
    for name, config in plan.kernels.items():
        root = plan.stages[name]
        stores = any(plan.root_of(other) == name for other in plan.exports)
        if not stores and any(extent_of(axis) is ZERO for axis in root.stage.result_axes):
            continue
        grid = [(loop.id, loop.extent) for loop in root.nest.bound_to("block")]
        grid += [(rank_of(name), Const(config.cluster))] * (config.cluster > 1)
        kernels = []
        # Blocks that share a scan first find their own totals, in a kernel with the same loops.
        for is_first in (True, False) if any(loop.level == "block" for loop in scan_loops(root)) else (False,):
            places = TileTable(plan, name)
            body, title = _StageBuilder(root, places, is_first).scope(0), name + ".totals" * is_first
            kernel = TileKernel(title, tuple(grid), places.tiles, body, config, sizes, span=root.stage.span)
            kernels.append(cleaned(replace(kernel, renewed=renewed(plan))))
        yield from around_scatter(kernels, root, plan) if isinstance(root.stage.linear_form, Scatter) else kernels
        for placed in (*plan.rolled_in(name), root) if root.is_shared_by_blocks else ():
            yield merge_kernel(placed, plan)


def axes_of(loops: Iterable[loop_nest.Loop], placed: Member) -> tuple[Axis, ...]:
    return tuple(
        Axis(loop.id, loop_nest.size_of([loop]), lane.stride, lane.period, loop.mark)
        for loop in loops
        for lane in [placed.lanes.get(loop.id, Lane(0))]
    )


class _StageBuilder:
    def __init__(self, placed: Member, places: TileTable, only_totals: bool = False) -> None:
        self.placed, self.places, self.plan, self.only_totals = placed, places, places.plan, only_totals
        self.along = scan_loops(placed)
        self.masks = Masks(placed, places)
        self.serial = self.plan.serial[placed.name]
        self.inner = [
            *placed.private,
            *(x for x in placed.nest.loops if x.level not in loop_nest.GRID and x not in self.serial),
        ]
        #: how many serial loops stand around the accumulator
        self.outside = next(
            (depth for depth, loop in enumerate(self.serial) if loop.reduces or loop in self.along), len(self.serial)
        )
        self.outside *= not placed.is_rolled
        spanned = [x for x in (*self.serial[self.outside :], *self.inner) if not x.reduces or x in placed.private]
        spanned = [loop for loop in spanned if loop not in self.along]
        self.spanned = axes_of(spanned, placed)
        for loop in (loop for loop in spanned if loop.size is None):
            message = f"the results of {placed.name} inside {self.serial[self.outside].name} have no fixed number"
            hint = f"{loop.name}'s extent is known only at run time: bind it to block, or move it outside"
            raise ScheduleError(message, loop.span or placed.stage.span, hint)

    def _depth(self, site: Site | None) -> int | None:
        """How many of this stage's serial loops stand around a site, if the site is one of its loops."""
        if site is None or site.stage != self.placed.name:
            return None
        position = self.placed.nest.position
        return sum(position(loop.name) <= position(site.loop) for loop in self.serial)

    def scope(self, depth: int) -> Body:
        """All that stands inside the first `depth` serial loops. A rolled stage is started and finished by its host."""
        placed, staged = self.placed, self.plan.staged.get(self.placed.name)
        body: list[Node]
        if depth < len(self.serial):
            loop = self.serial[depth]
            body = [Loop(loop.id, loop.extent, self.scope(depth + 1), unroll=bool(loop.mark))]
            if (
                loop in self.along
                and getattr(placed.stage.linear_form, "is_backward", False)
                and isinstance(body[0], Loop)
            ):
                body = [replace(body[0], body=at_iteration(body[0].body, loop.id, loop.extent - 1 - loop.var))]
            elif loop.reduces and not placed.is_rolled and not loop.mark and isinstance(body[0], Loop):
                body = trimmed(body[0], placed, axes_of((*self.serial[depth + 1 :], *self.inner), placed), self.places)
        elif placed.stage.reduction:
            body = self._update()
        elif isinstance(linear_form := placed.stage.linear_form, computation.PrefixScan):
            body = self._scan(linear_form)
        elif linear_form:
            body = list(scatter_terms(placed, axes_of(self.inner, placed), self.masks.writes, self.places))
        else:
            body = self._write(self.places.resolve(placed.stage.value, placed), axes_of(self.inner, placed))
        if placed.stage.reduction and depth == self.outside and not placed.is_rolled:
            group = [*(_StageBuilder(guest, self.places) for guest in self.plan.rolled_in(placed.name)), self]
            body = [*(member.start() for member in group), *body, *self._end(group)]
        if self.along and depth == self.outside:
            body = carried(body, placed, self._accumulator(), self.spanned, self.only_totals, self.places)
        if staged and self._depth(staged.site) == depth and isinstance(placed.stage.linear_form, Scatter):
            body = through_shared(body, staged, placed, self.places)
        elif staged and self._depth(staged.site) == depth and not self.only_totals:
            loops = [x for x in (*self.serial[depth:], *self.inner) if not x.reduces]
            body = stage_write(body, staged, placed, axes_of(loops, placed), self._once(self.masks.writes), self.places)
        last = [x for x in self.plan.stages.values() if x.comes_last and self._depth(x.site) == depth]
        return (*self._attached(depth), *body, *(node for x in last for node in _StageBuilder(x, self.places).scope(0)))

    def _attached(self, depth: int) -> Iterator[Node]:
        copies = [copy for copy in self.plan.copies.values() if self._depth(copy.site) == depth]
        yield from (step for copy in copies if copy.tensor in self.plan.buffers for step in self._fill(copy))
        for placed in self.plan.stages.values():
            if self._depth(placed.site) == depth and not placed.comes_last:
                guest = _StageBuilder(placed, self.places)
                yield from guest.advance([*guest.scope(0), guest.merge()]) if placed.is_rolled else guest.scope(0)
            if placed.site:
                yield from (step for copy in copies if copy.tensor == placed.name for step in self._fill(copy))
        if any(self._depth(guest.site) == depth for guest in self.plan.rolled_in(self.placed.name)):
            yield from self.rescale()

    def _fill(self, copy: Cache) -> list[Map]:
        clamped = any(axis.edge is not None for axis in copy.region)
        source = self.places.element(copy.source, points(copy), clamped)
        value = select(self.places.has_room_for(source), source, Const(0, source.dtype))
        axes = (*axes_of(copy.private, self.placed), *(Axis(name, extent) for name, extent in copy.digits))
        target = self.places.in_copy(copy, copy.counts)
        places = self.places.pieces(target) or [target]
        pairs = zip(places, self.places.pieces(value) or [value] * len(places), strict=True)
        via = copy.via if value.tensors else "load"  # it may lie wholly outside its tensor
        return [Map(at, piece, axes, TRUE, via, copy.depth) for at, piece in pairs if isinstance(at, Read)]

    @property
    def reduction(self) -> Accumulation:
        assert self.placed.stage.reduction is not None
        return self.placed.stage.reduction

    def _accumulator(self) -> Read:
        return self.places.whole(
            f"{self.placed.name}.total", (self.placed.stage.linear_form or self.reduction).start.dtype, self.spanned
        )

    def _scan(self, linear_form: computation.PrefixScan) -> list[Node]:
        placed, axes, total = self.placed, axes_of(self.inner, self.placed), self._accumulator()
        value = self.places.resolve(placed.stage.value, placed)
        mask = all_of([self.masks.writes, self.masks.region, self.places.resolve(linear_form.where, placed)])
        if self.only_totals:
            return [Reduce(total, linear_form.combine, value, axes, mask)]
        into = self.places.whole(f"{placed.name}.running", total.dtype, axes)
        along = tuple(self.inner.index(loop) for loop in self.along if loop in self.inner)
        scan = Scan(
            total,
            linear_form.combine,
            value,
            axes,
            mask,
            into=into,
            start=linear_form.start,
            along=along,
            is_backward=linear_form.is_backward,
        )
        return [scan, *self._write(substitute(self.places.resolve(linear_form.finish, placed), {TOTAL: into}), axes)]

    def start(self) -> Map:
        return Map(self._accumulator(), self.reduction.start, self.spanned)

    def merge(self) -> Sync:
        """Layout inference drops it, unless threads have parts of one result."""
        return Sync("merge", self.reduction.combine, places=(self._accumulator(),))

    def rescale(self) -> list[Node]:
        if self.reduction.rescale is None:
            return []
        total, factor = self._accumulator(), self.places.resolve(self.reduction.rescale, self.placed, served=False)
        return [Map(total, Op("mul", (total, factor), total.dtype), self.spanned, self.masks.of_result(factor))]

    def advance(self, moving: list[Node]) -> list[Node]:
        """`moving` adds terms and merges them. Only a running extreme needs the merge at once."""
        if not self.reduction.is_running:
            return [*self.rescale(), *moving[:-1]]
        counts = [self.placed.nest.counts[axis.name] for axis in self.placed.stage.axes]
        before, running = (
            Map(
                self.places.in_stage(self.placed, counts, state=state),
                self._accumulator(),
                self.spanned,
                self.masks.writes,
            )
            for state in (BEFORE, RUNNING)
        )
        return [before, *moving, running]

    def _end(self, group: list["_StageBuilder"]) -> Iterator[Node]:
        """Merges and finishes this reduction, and those that rolled in its loop."""
        is_shared = any(loop.reduces and loop.size != 1 for loop in self.placed.nest.bound_to("cluster"))
        for member in group:
            total, combine = (member._accumulator(),), member.reduction.combine
            kinds = ("publish", "cluster", "collect", "cluster") if is_shared else ()
            exchange: list[Node] = [Sync(kind, combine, places=total) for kind in kinds]
            if member.reduction.is_running:
                yield from member.advance(exchange) if is_shared else ()
            else:
                yield from (*(member.rescale() if is_shared else ()), member.merge(), *exchange)
        for member in group:
            if self.plan.has_fallback and is_checked(member.placed):
                yield from member.check(in_parts=self.placed.is_shared_by_blocks)
            yield from member.finish(in_parts=self.placed.is_shared_by_blocks)

    def _update(self) -> list[Node]:
        placed, axes = self.placed, axes_of(self.inner, self.placed)
        if placed.matmul:
            return multiply(self._accumulator(), placed, axes, self.masks, self.places)
        value = self.places.resolve(placed.stage.value, placed)
        return [Reduce(self._accumulator(), self.reduction.combine, value, axes, self.masks.of_terms(value))]

    def check(self, in_parts: bool) -> list[Node]:
        """Asks for the fallback if the total is suspect. That of several blocks is checked where it is merged."""
        if in_parts:
            return []
        suspect = is_suspect(
            self._accumulator(), self.reduction, lambda x: self.places.resolve(x, self.placed, served=False)
        )
        used = all_of([self.masks.writes, self.masks.region])
        return set_flag_by_rows(self.placed.name, suspect, self.spanned, used, self.places)

    def finish(self, in_parts: bool) -> list[Node]:
        placed, total = self.placed, self._accumulator()
        if in_parts:
            mask = all_of([self.masks.writes, self.masks.region, placed.owner or TRUE])
            return [Map(partial_place(placed, self.places), total, self.spanned, self._once(mask))]
        finish = self.places.resolve(self.reduction.finish, placed, served=False)
        return self._write(substitute(finish, {TOTAL: total}), self.spanned)

    def _once(self, mask: Expr) -> Expr:
        """Of the blocks of a cluster that have the same results, the first stores them."""
        root, placed = self.plan.root_of(self.placed.name), self.placed
        rank = rank_of(root)
        is_own = any(rank in placed.indices[axis.name].free for axis in placed.stage.axes)
        return mask if is_own or self.plan.kernels[root].cluster == 1 else all_of([equal(Var(rank), 0), mask])

    def _write(self, value: Expr, axes: tuple[Axis, ...]) -> list[Node]:
        placed, staged, mask = self.placed, self.plan.staged.get(self.placed.name), self.masks.of_write(value)
        subscripts = [placed.indices[axis.name] for axis in placed.stage.axes]
        if placed.site:
            target = self.places.in_stage(placed, [placed.nest.counts[axis.name] for axis in placed.stage.axes])
            if placed.owner is None:
                return [Map(target, value, axes, mask)]
            stored = self.places.in_memory(self.plan.exports[placed.name], subscripts)
            owns = self._once(all_of([placed.owner, self.masks.writes, self.masks.region]))
            return [Map(target, value, axes, mask), Map(stored, target, axes, owns)]
        if staged:
            counts = [axis.count(s) for axis, s in zip(staged.region, subscripts, strict=True)]
            return [Map(self.places.in_copy(staged, counts), value, axes, mask)]
        return [Map(self.places.element(placed.name, subscripts), value, axes, self._once(mask))]
