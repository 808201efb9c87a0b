"""Which part of a tensor in global memory an access touches, and whether another access touches the same."""

import math
from collections.abc import Callable, Mapping

from nautilus.codegen.ir.tile import Step, Tile
from nautilus.instructions import SECTOR_BYTES
from nautilus.lang.arith.simplify import Ranges, evaluate, linear
from nautilus.lang.ir.expr import Expr, Read, reads
from nautilus.tuners.cost.from_data import direct_variables


def bytes_moved(
    access: Read, step: Step, tile: Tile, sizes: Mapping[str, int], efficiency: float, is_write: bool
) -> float:
    """The bytes of the sectors that one run of a step moves, if its warps use the share `efficiency` of each.

    An element of `T[I[i]]` takes a sector of its own, whereas one of `X[i, 0]` in rows of three takes a row.
    `X[i, I[i, j]]` takes no more than its rows.
    """
    size, pitches = tile.dtype.bytes, _pitches(tile, sizes)
    shape = [max(evaluate(extent, sizes), 1) for extent in tile.shape]
    counts = [_points(step, arg.free) for arg in access.args]
    points = min(math.prod(map(min, counts, shape)), _points(step, access.free))
    run = 1  # elements that lie together
    apart = SECTOR_BYTES  # bytes from one run to the next, but at most a sector
    for subscript, pitch in zip(access.args, pitches, strict=True):
        count = _points(step, direct_variables(subscript))
        distance = pitch * (1 if is_write else max(_spacing(subscript), 1))
        if distance == size:
            run = max(run, count)
        elif count > 1 and distance:
            apart = min(apart, distance)
    moved = points * size / min(efficiency, run * size / apart, 1)
    if is_write or not any(arg.tensors and pitch == size for arg, pitch in zip(access.args, pitches, strict=True)):
        return moved
    reached = (n if arg.tensors else min(count, n) for arg, count, n in zip(access.args, counts, shape, strict=True))
    return min(moved, math.prod(reached) * size)


def are_apart(a: Read, b: Read, tile: Tile, sizes: Mapping[str, int], ranges: Callable[[], Ranges]) -> bool:
    """Whether two accesses keep to different parts of a tensor, as `X[0, i]` and `X[1, i]` do.

    The taps of a stencil do not, and nor do accesses that share their sectors, as `X[2 * i]` and `X[2 * i + 1]`.
    """
    for first, second, pitch in zip(a.args, b.args, _pitches(tile, sizes), strict=True):
        if first is second:
            continue
        shift, spacing = linear(first) - linear(second), _spacing(first)
        gap = min(shift.constant % spacing, -shift.constant % spacing) if spacing and not shift.terms else 0
        if gap * pitch >= SECTOR_BYTES:
            return True
        (low, high), (other_low, other_high) = ranges().bounds(first), ranges().bounds(second)
        shared, fewer = min(high, other_high) - max(low, other_low) + 1, min(high - low, other_high - other_low) + 1
        if 2 * shared < fewer and abs(low - other_low) * pitch >= SECTOR_BYTES:  # padded tiles overlap a little
            return True
    return False


def move_together(a: Read, b: Read) -> bool:
    """Whether two accesses of one step follow the same loops and data. `X[i, j]` and `X[j, i]` do not."""
    return all(x.free == y.free and reads(x) == reads(y) for x, y in zip(a.args, b.args, strict=True))


def _points(step: Step, names: frozenset[str]) -> int:
    return math.prod(axis.extent for axis in step.axes if axis.name in names)


def _pitches(tile: Tile, sizes: Mapping[str, int]) -> list[int]:
    """The bytes between neighbours along each axis."""
    assert tile.view is not None
    return [abs(evaluate(stride, sizes)) * tile.dtype.bytes for stride in tile.view.strides]


def _spacing(subscript: Expr) -> int:
    """The distance between the values of a subscript: 2 for `2 * i + 1`, and 0 for a constant."""
    return math.gcd(*linear(subscript).terms.values())
