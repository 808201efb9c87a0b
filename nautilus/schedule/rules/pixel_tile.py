"""The shapes worth trying for one side of a matmul's tile, where that side has several indices, as pixels do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from nautilus.instructions import MATRIX_ROWS, WIDEST_MATMUL, MatmulUnit

_KEPT, _KEPT_ON_FMA = 4, 8  # shapes that the tuner gets; on ordinary cores many cost about the same
_MOST_PADDED = 64  # a short index may be padded to any power of two up to this, which fills an instruction
_VECTOR = 4  # neighbours that a thread on ordinary cores loads at once

# The weights of the cost by which shapes are ranked, as shares of a tile's time. They are estimates.
_NARROWNESS = 0.25  # of a tile's width, by which each instruction is in effect wider than it is
_READING = 1 / 3  # of its time, that a square instruction waits for shared memory, whose whole rate it needs
_LOADING = 0.1  # of the time goes into loading the side, and so grows with its halo
_PER_ROW = 0.04  # for each row in memory, as a share of one element's time
_PER_INDEX = 0.002  # breaks ties in favour of fewer indices

Box = tuple[int, ...]  # a size for each index, fastest first


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a matmul, with a value for each of their indices, fastest first."""

    extents: tuple[int, ...]
    fixed: tuple[int | None, ...]  # the sizes that are already decided
    halos: tuple[int, ...]  # by how much a tile grows along each index, if it is loaded once for all taps
    unit: MatmulUnit
    is_rows: bool
    column_step: int  # of the instruction
    groups: int = 1  # warpgroups that share it, along its last long index
    #: If results are neighbours in memory along its first index: how many share a sector, times the share of a tile's
    #: time that goes into storing them. A run of results costs about one sector more than it fills.
    store_cost: float = 0

    @property
    def has_gaps(self) -> bool:
        """Whether the instruction reads the tile in shared memory, where a halo lies between its rows."""
        return self.unit.reads_shared and any(self.halos)


@lru_cache(maxsize=256)
def best_boxes(side: Side, most: int) -> list[Box]:
    """The boxes of at most so many points that waste least on padding, halos and narrow instructions, best first."""

    def cost(box: Box) -> float:
        padded = math.prod(-(-extent // size) * size / extent for extent, size in zip(side.extents, box, strict=True))
        loaded = math.prod(1 + halo / size for halo, size in zip(side.halos, box, strict=True))
        scattered = _PER_ROW / box[0] + _PER_INDEX * len([size for size in box if size > 1])
        narrow = _narrowness(side, box, most)
        run = box[0] if box[0] < side.extents[0] else math.prod(box[:2])
        return padded * narrow * (1 + side.store_cost / run) * (1 - _LOADING + _LOADING * loaded + scattered)

    ranked = sorted((box for box in _boxes(side, most) if _width(side, box)), key=cost)
    return ranked[: _KEPT if side.unit.is_tensor_core else _KEPT_ON_FMA]


def _narrowness(side: Side, box: Box, most: int) -> float:
    """The factor by which a box is slower than the largest, for loading the other operand more often.

    Global memory gives that operand once for a tile, and shared memory once for each instruction.
    """
    width, points = _width(side, box), math.prod(box)
    if not side.unit.reads_shared or side.is_rows:
        return 1 + most * _NARROWNESS / (width * side.groups)

    def reading(columns: float) -> float:
        return 1 + _READING * (side.unit.rows / columns) ** 2

    return (1 + most * _NARROWNESS / points) * reading(width) / reading(points / side.groups)


def _boxes(side: Side, most: int, at: int = 0) -> Iterator[Box]:
    if at == len(side.extents):
        yield ()
        return
    fixed = side.fixed[at]
    for size in [fixed] if fixed else _sizes_for(side.extents[at], most):
        yield from ((size, *rest) for rest in _boxes(side, max(most // size, 1), at + 1))


def _sizes_for(extent: int, most: int) -> list[int]:
    """The divisors of an extent, powers of two that do not pad it far, and the next multiple of a matrix's rows."""
    longest_power = max(2 * extent - 1, _MOST_PADDED)
    sizes = [n for n in range(1, most + 1) if extent % n == 0 or (n.bit_count() == 1 and n <= longest_power)]
    padded = extent + -extent % MATRIX_ROWS
    return [*sizes, padded] if padded <= most and padded not in sizes else sizes


def _width(side: Side, box: Box) -> int:
    """How much of a box one instruction takes from shared memory as it lies there; 0 if it cannot take the box."""
    if not side.unit.is_tensor_core:
        return math.prod(box) * math.gcd(box[0], _VECTOR) // _VECTOR
    sizes = [size for size in box if size > 1] or [1]
    if sizes[-1] % side.groups:
        return 0
    sizes[-1] //= side.groups
    if side.is_rows:
        return math.prod(box) if _fills_rows(side, sizes) else 0
    return _columns_at_once(side, sizes)


def _columns_at_once(side: Side, sizes: list[int]) -> int:
    if side.unit.has_fixed_width or (side.has_gaps and sizes[0] != MATRIX_ROWS):
        width = sizes[0]
    else:  # a descriptor steps over one gap, from each matrix to the next
        width = math.prod(sizes[:2] if side.has_gaps else sizes)
    return width if sizes[0] % side.column_step == 0 and width <= WIDEST_MATMUL else 0


def _fills_rows(side: Side, sizes: list[int]) -> bool:
    """Whether the sizes make whole instructions, whose matrices lie at equal distances if a descriptor reads them."""
    left = side.unit.rows
    is_regular = sizes[0] % left == 0 or (sizes[0] == MATRIX_ROWS and math.prod(sizes[:2]) % left == 0)
    for size in sizes:
        if left % size and size % left:
            return False
        left = max(left // size, 1)
    return left == 1 and (is_regular or not side.has_gaps)
