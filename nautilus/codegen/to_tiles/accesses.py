"""Where each read of a plan lands: the tiles of a kernel, and subscripts in them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from nautilus.codegen.ir.tile import Axis, Tile
from nautilus.codegen.to_tiles.repack_kernels import piece_name
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.dtypes import BF16, DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, all_of, conjuncts, nodes, select, substitute
from nautilus.lang.sema.guards import within
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.plan.plan import Buffer, Cache, Member, Plan
from nautilus.schedule.rewrite.computation import clamp, shapes_of
from nautilus.schedule.rewrite.online_reduce import BEFORE, RUNNING


def shape_of(private: Sequence[Loop], region: Sequence[Footprint]) -> tuple[Expr, ...]:
    return (*(loop.extent for loop in private), *(Const(axis.extent) for axis in region))


class TileTable:
    """Collects the tiles that one kernel touches."""

    def __init__(self, plan: Plan, root: str) -> None:
        self.plan, self.shapes = plan, shapes_of(plan.problem.algorithm)
        self.tiles: dict[str, Tile] = {}
        self._repacked = {buffer.name: buffer for buffer in plan.buffers.values() if buffer.of}
        #: what this kernel reads in global memory
        self.buffers = {**plan.buffers, **{name: x for name, x in plan.exports.items() if plan.root_of(name) != root}}

    def storage(self, tensor: str) -> DType:
        buffer = self.buffers.get(tensor)
        return buffer.dtype if buffer else self.plan.stages[tensor].stage.storage

    def at(self, tile: Tile, subscripts: Sequence[Expr], dtype: DType | None = None) -> Read:
        self.tiles.setdefault(tile.name, tile)
        return Read(tile.name, tuple(map(self.plan.ranges.simplify, subscripts)), dtype or tile.dtype)

    def whole(
        self, name: str, dtype: DType, axes: Sequence[Axis], space: Literal["register", "chip"] = "register"
    ) -> Read:
        """A tile with an element for each point of some axes."""
        tile = Tile(name, dtype.carrier, tuple(Const(axis.extent) for axis in axes), space)
        return self.at(tile, [Var(axis.name) for axis in axes], dtype)

    def in_copy(self, copy: Cache, counts: Sequence[Expr], dtype: DType | None = None) -> Read:
        storage, shape = self.storage(copy.tensor), shape_of(copy.private, copy.region)
        if copy.space == "register":
            tile = Tile(copy.name, storage.carrier, shape, "register", span=copy.span)
        else:
            tile = Tile(copy.name, storage, shape, "shared", pad=copy.pad, swizzle=copy.swizzle, span=copy.span)
            tile = replace(tile, is_multicast=copy.is_multicast)
        return self.at(tile, [*(loop.var for loop in copy.private), *counts], dtype or storage)

    def in_stage(self, placed: Member, counts: Sequence[Expr], dtype: DType | None = None, state: str = "") -> Read:
        """With a `state`: in the tile that has a running extreme, now or one iteration ago."""
        counts, span = list(counts), placed.site.span if placed.site else None
        if window := placed.window:  # folded, so that an element keeps its place as the region slides
            extent = placed.region[window.axis].extent
            counts[window.axis] = (counts[window.axis] + window.loop.var * window.step) % extent
        suffix = state or "tile" * (placed.name in self.plan.exports)
        name, shape = f"{placed.name}.{suffix}".rstrip("."), shape_of(placed.private, placed.region)
        tile = Tile(name, placed.stage.storage, shape, "chip", span=span)
        return self.at(tile, [*(loop.var for loop in placed.private), *counts], dtype)

    def state(self, name: str, tensor: str, subscripts: Sequence[Expr]) -> Read:
        placed = self.plan.stages[tensor]
        return self.in_stage(placed, list(map(Footprint.count, placed.region, subscripts)), state=name)

    def in_memory(self, buffer: Buffer, subscripts: Iterable[Expr], dtype: DType | None = None) -> Read:
        tile = Tile(
            buffer.name, buffer.dtype, tuple(map(self.plan.ranges.simplify, buffer.stored)), "global", buffer.view
        )
        return self.at(tile, [s - axis.lo for s, axis in zip(subscripts, buffer.axes, strict=True)], dtype)

    def element(
        self, source: str, subscripts: Sequence[Expr], clamped: bool = False, dtype: DType | None = None
    ) -> Read:
        """An element of a tensor, by the tensor's own subscripts, in the tensor or in a copy of it."""
        plan = self.plan
        if buffer := self.buffers.get(source):
            return self.in_memory(buffer, map(clamp, subscripts, self.shapes[source]) if clamped else subscripts, dtype)
        if copy := plan.copies.get(source):
            return self.in_copy(copy, list(map(Footprint.count, copy.region, subscripts)), dtype)
        return self.in_stage(
            plan.stages[source], list(map(Footprint.count, plan.stages[source].region, subscripts)), dtype
        )

    def resolve(self, expr: Expr, reader: Member, served: bool = True) -> Expr:
        """A stage's expression in terms of loops and tiles. With `served` off, it reads no cache."""
        done: dict[Expr, Expr] = {}
        pending: dict[Read, tuple[Expr, ...]] = {}  # placed where used, as that says whether it is clamped

        def get(node: Expr, clamped: bool = False) -> Expr:
            if not isinstance(node, Read):
                return done[node]
            source = self.plan.serving.get(Use(reader.name, node, clamped)) if served else None
            return self.element(source or node.tensor, pending[node], clamped, node.dtype)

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
                done[node] = reader.indices.get(node.name, node)
            else:
                done[node] = node.with_args(tuple(map(get, node.args)))
        return self.plan.ranges.simplify(get(expr))

    def _zero_padded(self, node: Expr, reader: Member) -> Expr | None:
        is_padded = isinstance(node, Op) and node.name == "select" and node.args[2] is Const(0, node.dtype)
        return self._cached_where(node.args[1], reader) if is_padded else None

    def holds(self, read: Read) -> Expr:
        """The condition that an element is inside its tile; for a repacked tensor, inside the tensor."""
        buffer = self._repacked.get(read.tensor)
        return self.plan.ranges.simplify(within(read.args, (buffer or self.tiles[read.tensor]).shape))

    def has_room_for(self, read: Read) -> Expr:
        return self.plan.ranges.simplify(within(read.args, self.tiles[read.tensor].shape))

    def pieces(self, value: Expr) -> list[Expr]:
        """For a masked read of a tensor that is repacked in pieces, or of its cache: the same read of each."""
        match value:
            case Op("select", (test, inner, Const(0))):
                return [select(test, piece, Const(0, piece.dtype)) for piece in self.pieces(inner)]
            case Read(name, subscripts):
                copy, tile = self.plan.copies.get(name), self.tiles[name]
                buffer = self.buffers.get(copy.tensor) if copy else self._repacked.get(name)
                count = buffer.pieces if buffer and buffer.pieces > 1 else 0
                return [self.at(replace(tile, name=piece_name(name, n)), subscripts, BF16) for n in range(count)]
        return []

    def nonzero_only_if(self, operand: Expr, reader: Member) -> Expr | None:
        """A condition without which a plain read gives 0: masked weights do, and so does a cache beyond its tensor."""
        operand = plain_read(operand) or operand
        if isinstance(operand, Read) and (weights := self.plan.stages.get(operand.tensor)) and reader.stage.reduction:
            here = dict(zip((axis.name for axis in weights.stage.result_axes), operand.args, strict=True))
            zeroed = conjuncts(simplify(substitute(weights.stage.zero_unless, here)))
            if tests := [test for test in conjuncts(reader.stage.reduction.where) if test in zeroed]:
                return self.resolve(all_of(tests), reader)
        return self._cached_where(operand, reader)

    def _cached_where(self, operand: Expr, reader: Member) -> Expr | None:
        if not isinstance(operand, Read) or operand.tensor not in self.buffers:
            return None
        name = self.plan.serving.get(Use(reader.name, operand, False))
        if name is None or any(arg.tensors for arg in operand.args):
            return None
        while copy := self.plan.copies.get(name):
            if any(axis.edge is not None or axis.is_whole for axis in copy.region):  # neither has zeros around it
                return None
            name = copy.source
        return self.holds(self.element(name, [substitute(arg, reader.indices) for arg in operand.args]))
