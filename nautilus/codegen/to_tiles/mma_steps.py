"""A reduction on tensor cores, as steps: masked operands, and one product or several."""

from collections.abc import Sequence

from nautilus.codegen.ir.tile import Axis, Instruction, Map, Node, Reduce, Sync
from nautilus.codegen.to_tiles.accesses import TileTable
from nautilus.codegen.to_tiles.masks import Masks
from nautilus.codegen.to_tiles.repack_kernels import pieces_of
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import FALSE, TRUE, Const, Expr, Op, Read, all_of, reads, select
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import Member


def multiply(total: Read, placed: Member, axes: tuple[Axis, ...], masks: Masks, places: TileTable) -> list[Node]:
    matmul, names = placed.matmul, [axis.name for axis in axes]
    assert matmul is not None
    form = matmul.format
    rows, columns = ([loop for loop in side if loop.id in names] for side in (matmul.rows, matmul.columns))
    body: list[Node] = []
    sides = []
    for side, own, other in ((matmul.left, rows, columns), (matmul.right, columns, rows)):
        value, unknown = masks.operand(side, own, other)
        if unknown is not TRUE:
            search, kept = _kept_by_any(unknown, value, axes, placed.name, places)
            body, value = [*body, *search], select(kept, value, Const(0, value.dtype))
        sides.append(places.pieces(value) or pieces_of(value, form.pieces))

    def positions(loops: Sequence[Loop]) -> tuple[int, ...]:
        return tuple(names.index(loop.id) for loop in loops)

    instruction = Instruction(
        matmul.instruction,
        positions(rows),
        positions(columns),
        names.index(matmul.inner.id),
        matmul.span,
        matmul.lag,
    )
    kept_apart = tuple(axis for axis in axes if axis.lane or axis.name in total.free or axis.extent == 1)
    target = places.whole(f"{placed.name}.chunk", total.dtype, kept_apart) if form.is_flushed else total
    # Products of two small pieces are below the last bit. Tensor cores truncate, so the smaller go first.
    pairs = [(at, order - at) for order in reversed(range(form.pieces)) for at in range(order + 1)]
    mask = FALSE if masks.terms is FALSE else TRUE
    products = [
        Reduce(target, "add", Op("mul", (sides[0][a], sides[1][b]), form.dtype), axes, mask, instruction)
        for a, b in pairs
    ]
    if not form.is_flushed:
        return [*body, *products]
    start = Map(target, Const(0, total.dtype), kept_apart, mask)
    return [*body, start, *products, Reduce(total, "add", target, kept_apart, mask)]


def _kept_by_any(
    condition: Expr, operand: Expr, axes: tuple[Axis, ...], stage: str, places: TileTable
) -> tuple[list[Node], Read]:
    """Finds for which elements of an operand a condition holds anywhere in the tile."""
    axes = tuple(Axis(axis.name, axis.extent) for axis in axes if axis.name in condition.free)
    own = tuple(axis for axis in axes if axis.name in operand.free)
    total = places.whole(fresh(f"{stage}.any", places.tiles), BOOL, own)
    kept = places.whole(fresh(f"{stage}.needed", places.tiles), BOOL, own, "chip")
    inside = all_of(places.holds(read) for read in reads(condition))
    search = Reduce(total, "or", all_of([inside, condition]), axes)
    return [Map(total, FALSE, own), search, Sync("merge", "or", places=(total,)), Map(kept, total, own)], kept
