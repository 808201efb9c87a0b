"""How an operand must lie in shared memory for tensor cores to read it there."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nautilus.codegen.ir.addresses import chunk_size, chunk_width
from nautilus.codegen.ir.mma_layouts import RUN, Shares, terms_of
from nautilus.codegen.ir.tile import Axis, Reduce, SharedLayout, Tile
from nautilus.instructions import SWIZZLES
from nautilus.lang.arith.simplify import Linear, divisor_of, linear
from nautilus.lang.ir.expr import Expr, Var


class OperandAxis(NamedTuple):
    """Where an axis of a step runs in a tile: its subscript there is `stride` times that axis, plus some start."""

    axis: int
    stride: int
    start: int  # what divides every start


def operand_axis(read: Expr, axis: Axis) -> OperandAxis | None:
    """Finds the one subscript of a read that is a multiple of this axis plus something else."""
    variable = Var(axis.name)
    uses = [at for at, subscript in enumerate(read.args) if axis.name in subscript.free]
    if len(uses) != 1 or any(subscript.tensors for subscript in read.args):
        return None
    form = linear(read.args[uses[0]])
    step = form.terms.get(variable, 0)
    rest = (form - Linear({variable: step})).expr
    return None if axis.name in rest.free or step <= 0 else OperandAxis(uses[0], step, divisor_of(rest))


def group_stride(tile: Tile, order: Sequence[int], read: Expr, step: Reduce, shares: Shares) -> int | None:
    """The distance between the groups of 8 neighbouring rows that a descriptor reads, if it is always the same."""
    rows = [0]
    for at, share in (pair for pair in shares if pair[1] > 1):
        found = operand_axis(read, step.axes[at])
        assert found is not None
        pitch = found.stride * math.prod(tile.extents[axis] for axis in order[order.index(found.axis) + 1 : -1])
        rows = [count * pitch + row for count in range(share) for row in rows]
    stride = rows[RUN] if len(rows) > RUN else RUN
    return stride if all(row == at // RUN * stride + at % RUN for at, row in enumerate(rows)) else None


def arrange_operand(tile: Tile, read: Expr, step: Reduce, shares: Shares, fast: int | None) -> SharedLayout | None:
    """Lays out a tile with the operand's axes innermost, under the widest swizzle that fits. `fast` must come last.

    The swizzle depends only on the address, so an operand may start at any row: a tap of a window is such a start.
    """
    assert step.mma is not None
    shares = [pair for pair in shares if pair[1] > 1]
    across = [found for at, _ in shares if (found := operand_axis(read, step.axes[at]))]
    terms = operand_axis(read, step.axes[step.mma.inner])
    if len(across) < len(shares) or terms is None or tile.pad:
        return None
    own = list(dict.fromkeys(place.axis for place in reversed(across)))
    if terms.stride != 1 or terms.start % terms_of(step) or terms.axis in own:
        return None
    if fast in (None, terms.axis):
        order = _innermost(tile, [*own, terms.axis])
        is_regular = not step.mma.unit.reads_shared or group_stride(tile, order, read, step, shares)
        return _swizzled(tile, order, tile.extents[terms.axis]) if is_regular else None
    return _transposed(tile, across, terms, step, shares[0][1]) if across[0].axis == fast else None


def _transposed(
    tile: Tile, across: list[OperandAxis], terms: OperandAxis, step: Reduce, share: int
) -> SharedLayout | None:
    """The layout with the operand's first row or column axis innermost, if the instruction can read that.

    A descriptor steps from one chunk of the swizzle's width to the next. That step can go along a second axis, if the
    first fills just one chunk.
    """
    assert step.mma is not None
    side, *more = across
    is_aligned = side.stride == 1 and side.start % RUN == 0 and tile.extents[terms.axis] % RUN == 0
    if not is_aligned or not step.mma.instruction.can_transpose:
        return None
    # wgmma walks whole chunks of a tile that is stored across; ldmatrix takes any address.
    chunks = (side.start, share) if step.mma.unit.reads_shared else ()
    order = _innermost(tile, [*(x.axis for x in more if x.axis != side.axis), terms.axis, side.axis])
    found = _swizzled(tile, order, math.gcd(tile.extents[side.axis], *chunks))
    if found is None or not more:
        return found
    is_one_chunk = step.mma.unit.reads_shared and found.swizzle == share * tile.dtype.bytes
    return found if is_one_chunk and len(more) == 1 and more[0].axis != side.axis else None


def chunk_stride(tile: Tile, read: Expr, step: Reduce, shares: Shares) -> int:
    """The elements between the chunks that a descriptor reads of a tile that is stored across."""
    assert tile.shared_layout is not None
    _, *more = (operand_axis(read, step.axes[at]) for at, share in shares if share > 1)
    if not more or more[0] is None:
        return chunk_size(tile)
    order = tile.shared_layout.order
    rows = math.prod(tile.extents[axis] for axis in order[order.index(more[0].axis) + 1 : -1])
    return more[0].stride * rows * chunk_width(tile)


def _innermost(tile: Tile, axes: Sequence[int]) -> tuple[int, ...]:
    return (*(at for at in range(len(tile.shape)) if at not in axes), *axes)


def _swizzled(tile: Tile, order: tuple[int, ...], span: int) -> SharedLayout | None:
    """A layout with the widest swizzle that divides `span` elements; None if none agrees with what the tile has."""
    for swizzle in (tile.swizzle,) if tile.swizzle else SWIZZLES:
        shared_layout = SharedLayout(order, swizzle=swizzle)
        if span * tile.dtype.bytes % swizzle == 0 and tile.shared_layout in (None, shared_layout):
            return shared_layout
    return None
