"""How an operand must lie in shared memory for tensor cores to read it there."""

import math
from collections.abc import Sequence

from nautilus.codegen.ir.mma_layouts import RUN, Shares, terms_of
from nautilus.codegen.ir.tile import Axis, Reduce, SharedLayout, Tile
from nautilus.instructions import SWIZZLES
from nautilus.lang.arith.simplify import Linear, divisor_of, linear
from nautilus.lang.ir.expr import Expr, Var


def operand_axis(read: Expr, axis: Axis) -> tuple[int, int, int] | None:
    """Finds the one subscript of a read that is a multiple of this axis plus something else.

    Returns its position, the multiple, and what divides the rest.
    """
    variable = Var(axis.name)
    uses = [at for at, subscript in enumerate(read.args) if axis.name in subscript.free]
    if len(uses) != 1 or any(subscript.tensors for subscript in read.args):
        return None
    form = linear(read.args[uses[0]])
    step = form.terms.get(variable, 0)
    rest = (form - Linear({variable: step})).expr
    return None if axis.name in rest.free or step <= 0 else (uses[0], step, divisor_of(rest))


def group_stride(tile: Tile, order: Sequence[int], read: Expr, step: Reduce, shares: Shares) -> int | None:
    """The distance between the groups of 8 neighbouring rows that a descriptor reads, if it is always the same."""
    rows = [0]
    for at, share in (pair for pair in shares if pair[1] > 1):
        found = operand_axis(read, step.axes[at])
        assert found is not None
        pitch = found[1] * math.prod(tile.extents[axis] for axis in order[order.index(found[0]) + 1 : -1])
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
    terms, by_threads = operand_axis(read, step.axes[step.mma.inner]), not step.mma.unit.reads_shared
    if len(across) < len(shares) or not terms or terms[1] != 1 or terms[2] % terms_of(step) or tile.pad:
        return None
    own = list(dict.fromkeys(axis for axis, _, _ in reversed(across)))
    if terms[0] in own:
        return None
    if fast in (None, terms[0]):
        own, span = [*own, terms[0]], tile.extents[terms[0]]
    else:
        (axis, stride, start), *more = across
        if (
            more
            or fast != axis
            or stride != 1
            or start % RUN
            or tile.extents[terms[0]] % RUN
            or not step.mma.instruction.can_transpose
        ):
            return None
        # wgmma walks whole chunks of a tile that is stored across; ldmatrix takes any address.
        own, span = [terms[0], axis], math.gcd(tile.extents[axis], *(() if by_threads else (start, shares[0][1])))
    order = (*(at for at in range(len(tile.shape)) if at not in own), *own)
    if order[-1] == terms[0] and not by_threads and not group_stride(tile, order, read, step, shares):
        return None
    for swizzle in (tile.swizzle,) if tile.swizzle else SWIZZLES:
        shared_layout = SharedLayout(order, swizzle=swizzle)
        if span * tile.dtype.bytes % swizzle == 0 and tile.shared_layout in (None, shared_layout):
            return shared_layout
    return None
