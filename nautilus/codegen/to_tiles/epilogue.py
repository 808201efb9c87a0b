"""A staged write: results go to a tile first, and from there to global memory in wide pieces."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Loop, Map, Node, Tile, expand
from nautilus.codegen.to_tiles.accesses import TileTable
from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Read, Var, conjuncts, reads, substitute
from nautilus.schedule.plan.caches import points
from nautilus.schedule.plan.plan import Cache, Member


def stage_write(
    body: Sequence[Node], copy: Cache, placed: Member, axes: Sequence[Axis], mask: Expr, places: TileTable
) -> list[Node]:
    """`body` fills the copy's tile, by loops `axes` under `mask`. Adds the steps that empty it."""
    own = [placed.indices[axis.name] for axis in placed.stage.axes]
    places.plan.ranges.add({name: (0, extent - 1) for name, extent in copy.digits})
    private = tuple(axis for axis in axes if axis.name in {loop.id for loop in copy.private})
    fills_region = math.prod(axis.extent for axis in axes if axis not in private) == math.prod(
        axis.extent for axis in copy.region
    ) and set(conjuncts(mask)) <= set(conjuncts(places.holds(places.element(placed.name, own))))
    last = copy.region[-1].extent if copy.region else 1
    width = min(copy.width or last, last)
    if (copy.via == "tma" or width < last) and not (fills_region and all(axis.is_dense for axis in copy.region)):
        message = f"the write of {placed.name} cannot be staged in boxes: its loops do not fill a box exactly"
        raise ScheduleError(message, copy.span, "use factors that divide each other, or via=load with no width")
    if last % width or (last // width > 1 and last // width % copy.depth):
        message = f"rows of {last} cannot be written {width} at a time through {copy.depth} buffers"
        raise ScheduleError(message, copy.span, "width must divide the row, and depth the number of pieces")
    if not fills_region:
        source = places.in_copy(copy, [axis.count(s) for axis, s in zip(copy.region, own, strict=True)])
        free = tuple(axis if axis in private else Axis(axis.name, axis.extent) for axis in axes)
        return [*body, Map(places.element(placed.name, own), source, free, mask, copy.via)]

    def unmasked(node: Node) -> list[Node]:
        """Results beyond the tensor's end are never stored, so they may be anything."""
        if not isinstance(node, Map) or node.target.tensor != copy.name:
            return [node]
        return [replace(node, mask=TRUE) if all(places.holds(x) is TRUE for x in reads(node.value)) else node]

    body = expand(body, unmasked)
    target, staged = places.element(placed.name, points(copy)), places.in_copy(copy, copy.counts)
    store = Map(target, staged, (*private, *(Axis(*digit) for digit in copy.digits)), places.holds(target), copy.via)
    return [*body, store] if width == last else _in_pieces(body, store, copy, width, places)


def _in_pieces(body: Sequence[Node], store: Map, copy: Cache, width: int, places: TileTable) -> list[Node]:
    """The results wait in registers, and pass through a narrow tile one piece after another."""
    staging, staged = places.tiles[copy.name], store.value
    assert isinstance(staged, Read)
    held = Tile(f"{copy.tensor}.result", staging.dtype.carrier, staging.shape, "chip", span=copy.span)

    def hold(node: Node) -> list[Node]:
        if not isinstance(node, Map) or node.target.tensor != copy.name:
            return [node]
        value = node.value
        if isinstance(value, Op) and value.name == "cast" and value.args[0].dtype.carrier == held.dtype:
            value = value.args[0]  # rounded on the way out, where two go in one instruction
        return [replace(node, target=places.at(held, node.target.args), value=value)]

    whole, piece = store.axes[-1], Var(f"{copy.name}.piece")
    column = Axis(f"{copy.name}.column", width)
    axes, shift = (*store.axes[:-1], column), {whole.name: piece * width + Var(column.name)}
    places.tiles[copy.name] = replace(staging, shape=(*staging.shape[:-1], Const(width)), slots=copy.depth)
    slot = staged.with_args((*staged.args[:-1], Var(column.name), *[piece % copy.depth] * (copy.depth > 1)))
    result = substitute(places.at(held, staged.args), shift)
    rounded = result if held.dtype == staging.dtype else Op("cast", (result,), staging.dtype)
    target = store.target.with_args(tuple(substitute(arg, shift) for arg in store.target.args))
    out = replace(store, target=target, value=slot, axes=axes, mask=substitute(store.mask, shift))
    pieces = Loop(piece.name, Const(whole.extent // width), (Map(slot, rounded, axes, TRUE), out), unroll=True)
    return [*expand(body, hold), pieces]
