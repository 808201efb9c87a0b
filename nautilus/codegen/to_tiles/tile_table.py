"""The tiles of a kernel, and the element of one that each read or write of a plan means."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Tile
from nautilus.codegen.to_tiles.repack_kernels import piece_name
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.dtypes import BF16, DType
from nautilus.lang.ir.expr import (
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    conjuncts,
    nodes,
    replace_reads,
    select,
    substitute,
)
from nautilus.lang.sema.guards import within
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.plan.plan import Buffer, Cache, KernelPlan, Lane, Member, MemorySpace, Plan, Window
from nautilus.schedule.plan.sliding_window import renewal
from nautilus.schedule.recurrences.forms import History
from nautilus.schedule.rewrite.computation import clamp, shapes_of
from nautilus.schedule.rewrite.online_reduce import BEFORE, RUNNING


def axes_of(loops: Iterable[Loop], member: Member) -> tuple[Axis, ...]:
    """A member's loops as the axes of a step."""
    lanes = ((loop, member.lanes.get(loop.id, Lane(0))) for loop in loops)
    return tuple(Axis(loop.id, size_of([loop]), lane.stride, lane.period, loop.mark) for loop, lane in lanes)


def _is_unrolled_ring(member: Member, plan: Plan) -> bool:
    if not (isinstance(member.carry, History) and member.carry.is_ring and member.site):
        return False
    return all(loop.mark or loop.size == 1 for loop in plan.members[member.site.stage].time_loops)


def _shape_of(item: Member | Cache) -> tuple[Expr, ...]:
    return (*(loop.extent for loop in item.private), *(Const(part.extent) for part in item.region))


class TileTable:
    """Collects the tiles that one kernel touches. With no `kernel`, it is one that finds every stage in memory."""

    def __init__(self, plan: Plan, kernel: KernelPlan | None = None) -> None:
        self.plan, self.shapes = plan, shapes_of(plan.problem.algorithm)
        self.tiles: dict[str, Tile] = {}
        self._repacked = {buffer.name: buffer for buffer in plan.buffers.values() if buffer.of}
        own = {member.name for member in kernel.members} if kernel else set()
        #: what this kernel reads in global memory
        self.buffers = {**plan.buffers, **{name: x for name, x in plan.exports.items() if name not in own}}

    def at(self, tile: Tile, subscripts: Sequence[Expr], dtype: DType | None = None) -> Read:
        """Returns an element of a tile, and adds the tile to the kernel if it is new."""
        self.tiles.setdefault(tile.name, tile)
        return Read(tile.name, tuple(map(self.plan.ranges.simplify, subscripts)), dtype or tile.dtype)

    def local(
        self, stage: str, role: str, dtype: DType, axes: Sequence[Axis], space: MemorySpace = MemorySpace.REGISTER
    ) -> Read:
        """Adds a scratch tile `stage.role` over some axes, and returns its element at those axes."""
        tile = Tile(f"{stage}.{role}", dtype.carrier, tuple(Const(axis.extent) for axis in axes), space, tensor=stage)
        return self.at(tile, [Var(axis.name) for axis in axes], dtype)

    def accumulator(self, member: Member, axes: Sequence[Axis]) -> Read:
        assert member.stage.reducer is not None
        total = self.local(member.name, "total", member.stage.reducer.start.dtype, axes)
        self.tiles[total.tensor] = replace(self.tiles[total.tensor], renewal=renewal(member, self.plan))
        return total

    def in_cache(self, cache: Cache, counts: Sequence[Expr], dtype: DType | None = None) -> Read:
        buffer = self.buffers.get(cache.tensor)
        storage = buffer.dtype if buffer else self.plan.members[cache.tensor].stage.storage
        tile = self.tiles.get(cache.name) or Tile(
            cache.name,
            storage.carrier if cache.space == MemorySpace.REGISTER else storage,
            _shape_of(cache),
            cache.space,
            pad=cache.pad,
            swizzle=cache.swizzle,
            is_multicast=cache.is_multicast,
            fills_in_steps=self._is_staged_by_steps(cache),
            renewal=renewal(cache, self.plan),
            tensor=cache.tensor,
            span=cache.span,
        )
        return self.at(tile, [*(loop.var for loop in cache.private), *counts], dtype or storage)

    def _is_staged_by_steps(self, cache: Cache) -> bool:
        staged = self.plan.staged.get(cache.tensor)
        return bool(staged and staged.cache is cache and self.plan.members[cache.site.stage].recurrences)

    def in_stage(self, member: Member, counts: Sequence[Expr], dtype: DType | None = None, state: str = "") -> Read:
        """An element of a member's results on the chip; with a `state`, of a running extreme, now or a step ago."""
        counts, role = list(counts), state or ("tile" if member.write else "")
        if window := member.window:  # folded, so that an element keeps its place as the region slides
            extent = member.region[window.axis].extent
            counts[window.axis] = (counts[window.axis] + window.loop.var * window.step) % extent
        tile = Tile(
            f"{member.name}.{role}" if role else member.name,
            member.stage.storage,
            _shape_of(member),
            MemorySpace.CHIP,
            renewal=renewal(member, self.plan),
            is_carried=isinstance(member.carry, Window | History),
            is_history=isinstance(member.carry, History),
            is_unrolled_ring=_is_unrolled_ring(member, self.plan),
            tensor=member.stage.made_for or member.name,
            span=member.site.span if member.site else None,
        )
        return self.at(tile, [*(loop.var for loop in member.private), *counts], dtype)

    def state(self, name: str, tensor: str, subscripts: Sequence[Expr]) -> Read:
        """An element of a running extreme, in the state RUNNING or BEFORE."""
        member = self.plan.members[tensor]
        return self.in_stage(member, list(map(Footprint.count, member.region, subscripts)), state=name)

    def in_memory(self, buffer: Buffer, subscripts: Iterable[Expr], dtype: DType | None = None, of: str = "") -> Read:
        """An element of a buffer in global memory, which may be a workspace `of` some stage."""
        shape = tuple(map(self.plan.ranges.simplify, buffer.padded_shape))
        tile = Tile(buffer.name, buffer.dtype, shape, MemorySpace.GLOBAL, buffer.view, tensor=of or buffer.name)
        return self.at(tile, [s - axis.lo for s, axis in zip(subscripts, buffer.axes, strict=True)], dtype)

    def element(
        self, source: str, subscripts: Sequence[Expr], clamped: bool = False, dtype: DType | None = None
    ) -> Read:
        """An element of a tensor, by the tensor's own subscripts, in the tensor or in a cache of it."""
        plan = self.plan
        if buffer := self.buffers.get(source):
            return self.in_memory(buffer, map(clamp, subscripts, self.shapes[source]) if clamped else subscripts, dtype)
        if cache := plan.caches.get(source):
            return self.in_cache(cache, list(map(Footprint.count, cache.region, subscripts)), dtype)
        member = plan.members[source]
        return self.in_stage(member, list(map(Footprint.count, member.region, subscripts)), dtype)

    def located(
        self, source: str, subscripts: Sequence[Expr], clamped: bool = False, dtype: DType | None = None
    ) -> Read:
        """Like `element`, for subscripts from the plan that may read tables, such as the points of a region."""
        element = self.element(source, subscripts, clamped, dtype)
        return element.with_args(tuple(map(self.looked_up, element.args)))

    def looked_up(self, expr: Expr) -> Expr:
        """Replaces the reads of tables in an expression by reads of their tiles, which give 0 out of bounds."""

        def element(read: Read) -> Expr:
            found = self.element(read.tensor, read.args, dtype=read.dtype)
            return select(self.holds(found), found, Const(0, read.dtype))

        return self.plan.ranges.simplify(replace_reads(expr, element))

    def resolve(self, expr: Expr, reader: Member, served: bool = True) -> Expr:
        """A stage's expression in terms of loops and tiles. With `served` off, it reads no cache."""
        done: dict[Expr, Expr] = {}
        pending: dict[Read, tuple[Expr, ...]] = {}  # placed where used, as that says whether it is clamped

        def get(node: Expr, clamped: bool = False) -> Expr:
            if not isinstance(node, Read):
                return done[node]
            serving = self.plan.serving.get(Use(reader.name, node, clamped)) if served else None
            if serving and any(x.gather or x.base.tensors for x in self.plan.caches[serving.cache].region):
                return self.located(serving.cache, serving.subscripts, clamped, node.dtype)
            return self.element(serving.cache if serving else node.tensor, pending[node], clamped, node.dtype)

        for node in nodes(expr):
            if isinstance(node, Read):
                pending[node] = tuple(map(get, node.args))
            elif isinstance(node, Op) and node.name == "edge":
                done[node] = get(node.args[0], clamped=True)
            elif isinstance(node, Op) and node.name in (RUNNING, BEFORE) and isinstance(read := node.args[0], Read):
                done[node] = self.state(node.name, read.tensor, pending[read])
            elif served and (inside := self._zero_padded(node, reader)):  # the cache has the zeros already
                tests = (
                    x for x in conjuncts(self.plan.ranges.simplify(get(node.args[0]))) if x not in conjuncts(inside)
                )
                done[node] = select(all_of(tests), get(node.args[1]), node.args[2])
            elif isinstance(node, Var):
                index = reader.indices.get(node.name, node)
                done[node] = self.looked_up(index) if index.tensors else index  # a loop may start where data says
            else:
                done[node] = node.with_args(tuple(map(get, node.args)))
        return self.plan.ranges.simplify(get(expr))

    def _zero_padded(self, node: Expr, reader: Member) -> Expr | None:
        """For `read if test else 0`, the condition outside which its cache already holds zeros; else None."""
        is_padded = isinstance(node, Op) and node.name == "select" and node.args[2] is Const(0, node.dtype)
        return self.cached_where(node.args[1], reader) if is_padded else None

    def holds(self, read: Read) -> Expr:
        """The condition that an element is inside its tile; for a repacked tensor, inside the tensor."""
        buffer = self._repacked.get(read.tensor)
        return self.plan.ranges.simplify(within(read.args, (buffer or self.tiles[read.tensor]).shape))

    def guarded(self, value: Expr) -> Expr:
        """A value whose reads give 0 outside their tiles, so that it needs no mask to be safe."""
        return replace_reads(value, lambda read: select(self.holds(read), read, Const(0, read.dtype)))

    def has_room_for(self, read: Read) -> Expr:
        """The condition that an element is inside its tile, padding included."""
        return self.plan.ranges.simplify(within(read.args, self.tiles[read.tensor].shape))

    def pieces(self, value: Expr) -> list[Expr]:
        """Splits a read of a tensor that is repacked in pieces into a read of each piece; empty for any other value."""
        match value:
            case Op("select", (test, inner, Const(0))):
                return [select(test, piece, Const(0, piece.dtype)) for piece in self.pieces(inner)]
            case Read(name, subscripts):
                cache, tile = self.plan.caches.get(name), self.tiles[name]
                buffer = self.buffers.get(cache.tensor) if cache else self._repacked.get(name)
                count = buffer.pieces if buffer and buffer.pieces > 1 else 0
                return [self.at(replace(tile, name=piece_name(name, n)), subscripts, BF16) for n in range(count)]
        return []

    def nonzero_only_if(self, operand: Expr, reader: Member) -> Expr | None:
        """A condition without which a plain read gives 0: masked weights do, and so does a cache beyond its tensor."""
        operand = plain_read(operand) or operand
        if isinstance(operand, Read) and (weights := self.plan.members.get(operand.tensor)) and reader.stage.reduction:
            here = dict(zip((axis.name for axis in weights.stage.result_axes), operand.args, strict=True))
            zeroed = conjuncts(simplify(substitute(weights.stage.zero_unless, here)))
            if tests := [test for test in conjuncts(reader.stage.reduction.where) if test in zeroed]:
                return self.resolve(all_of(tests), reader)
        return self.cached_where(operand, reader)

    def cached_where(self, operand: Expr, reader: Member) -> Expr | None:
        """The condition that a read is inside its tensor, if a cache serves it and has zeros elsewhere."""
        if not isinstance(operand, Read) or operand.tensor not in self.buffers:
            return None
        serving = self.plan.serving.get(Use(reader.name, operand, False))
        if serving is None:
            return None
        name = serving.cache
        while cache := self.plan.caches.get(name):
            if any(axis.edge is not None or axis.is_whole for axis in cache.region):  # neither has zeros around it
                return None
            name = cache.source
        return self.holds(self.element(name, [self.resolve(arg, reader) for arg in operand.args]))
