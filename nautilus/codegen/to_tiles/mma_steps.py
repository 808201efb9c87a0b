"""A reduction on tensor cores, as steps: masked operands, and one matmul or several."""

from collections.abc import Sequence

from nautilus.codegen.ir.tile import Axis, Map, Mma, Node, Reduce, Sync, SyncKind
from nautilus.codegen.to_tiles.masks import Masks
from nautilus.codegen.to_tiles.repack_kernels import pieces_of
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import FALSE, TRUE, Const, Expr, Op, Read, all_of, reads, select
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import Member, MemorySpace


def multiply(total: Read, member: Member, axes: tuple[Axis, ...], masks: Masks, tiles: TileTable) -> list[Node]:
    """The steps that add one tile of terms to the accumulator `total`."""
    matmul, names = member.matmul, [axis.name for axis in axes]
    assert matmul is not None
    form = matmul.format
    rows, columns = ([loop for loop in side if loop.id in names] for side in (matmul.rows, matmul.columns))
    body: list[Node] = []
    sides = []
    for name, side, own, other in (("left", matmul.left, rows, columns), ("right", matmul.right, columns, rows)):
        value, unknown = masks.operand(side, matmul.right if name == "left" else matmul.left, own, other)
        if unknown is not TRUE:
            search, kept = _kept_by_any(unknown, value, axes, member.name, name, tiles)
            body, value = [*body, *search], select(kept, value, Const(0, value.dtype))
        is_whole = form.is_right_whole and name == "right"
        sides.append([value] if is_whole else tiles.pieces(value) or pieces_of(value, form.pieces))

    def positions(loops: Sequence[Loop]) -> tuple[int, ...]:
        return tuple(names.index(loop.id) for loop in loops)

    mma = Mma(
        form.instruction, positions(rows), positions(columns), names.index(matmul.inner.id), matmul.span, matmul.lag
    )
    result_axes = tuple(axis for axis in axes if axis.lane or axis.name in total.free or axis.extent == 1)
    is_promoted = form.is_promoted and (member.carry is not None or any(loop.reduces for loop in member.serial))
    target = tiles.local(member.name, "chunk", total.dtype, result_axes) if is_promoted else total
    # Products of two small pieces are below the last bit. Tensor cores truncate, so the smaller go first.
    pairs = [(at, order - at) for order in reversed(range(form.pieces)) for at in range(order + 1)]
    pairs = [(a, b) for a, b in pairs if b < len(sides[1])]
    mask = FALSE if masks.terms is FALSE else TRUE
    matmuls = [
        Reduce(target, "add", Op("mul", (sides[0][a], sides[1][b]), form.dtype), axes, mask, mma) for a, b in pairs
    ]
    if not is_promoted:
        return [*body, *matmuls]
    start = Map(target, Const(0, total.dtype), result_axes, mask)
    return [*body, start, *matmuls, Reduce(total, "add", target, result_axes, mask)]


def _kept_by_any(
    condition: Expr, operand: Expr, axes: tuple[Axis, ...], stage: str, side: str, tiles: TileTable
) -> tuple[list[Node], Read]:
    """The steps that find, for each element of an operand, whether a condition holds for any result in the tile."""
    axes = tuple(axis.unbound() for axis in axes if axis.name in condition.free)
    own = tuple(axis for axis in axes if axis.name in operand.free)
    total = tiles.local(stage, f"any_{side}", BOOL, own)
    kept = tiles.local(stage, f"needed_{side}", BOOL, own, MemorySpace.CHIP)
    inside = all_of(tiles.holds(read) for read in reads(condition))
    search = Reduce(total, "or", all_of([inside, condition]), axes)
    return [Map(total, FALSE, own), search, Sync(SyncKind.MERGE, "or", places=(total,)), Map(kept, total, own)], kept
