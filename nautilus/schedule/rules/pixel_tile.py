"""The shapes worth trying for one side of a product's tile, where that side has several indices, as pixels do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from nautilus.instructions import WIDEST_MATMUL
from nautilus.schedule.plan.tensorize import SHAPES

_KEPT = 4
_GROUP = 8  # rows that wgmma wants side by side

Box = tuple[int, ...]  # a size for each index, fastest first


@dataclass(frozen=True)
class Side:
    extents: tuple[int, ...]
    fixed: tuple[int | None, ...]
    halos: tuple[int, ...]  # by how much a tile grows along each index, if it is loaded once for all taps
    instruction: str
    is_rows: bool
    unit: int  # of a tensor core's columns
    groups: int = 1  # warpgroups that share it, along its last long index


def _boxes(side: Side, most: int, at: int = 0) -> Iterator[Box]:
    if at == len(side.extents):
        yield ()
        return
    extent, fixed = side.extents[at], side.fixed[at]
    sizes = [n for n in range(1, most + 1) if extent % n == 0 or (n.bit_count() == 1 and n < max(2 * extent, 65))]
    sizes += [n for n in range(_GROUP, most + 1, _GROUP) if extent < n < extent + _GROUP and n not in sizes]
    for size in [fixed] if fixed else sizes:
        yield from ((size, *rest) for rest in _boxes(side, max(most // size, 1), at + 1))


def _width(side: Side, box: Box) -> int:
    """How much of a box one instruction takes from shared memory as it lies there; 0 if it cannot take the box."""
    sizes = [size for size in box if size > 1] or [1]
    if side.instruction == "fma":
        return math.prod(box) * math.gcd(box[0], 4) // 4
    if sizes[-1] % side.groups:
        return 0
    sizes[-1] //= side.groups
    has_gaps = side.instruction == "wgmma" and any(side.halos)
    if not side.is_rows:
        width = math.prod(sizes[: 1 if side.instruction == "mma" else 1 + (sizes[0] == _GROUP) if has_gaps else None])
        return width * (sizes[0] % side.unit == 0 and width <= WIDEST_MATMUL)
    left = SHAPES[side.instruction][0]
    is_regular = sizes[0] % left == 0 or (sizes[0] == _GROUP and math.prod(sizes[:2]) % left == 0)
    for size in sizes:
        if left % size and size % left:
            return 0
        left = max(left // size, 1)
    return math.prod(box) * (left == 1 and (is_regular or not has_gaps))


@lru_cache(maxsize=256)
def best_boxes(side: Side, most: int) -> list[Box]:
    """Of at most so many points: those that waste least on padding, halos and narrow instructions come first."""

    def cost(box: Box) -> float:
        padded = math.prod(-(-extent // size) * size / extent for extent, size in zip(side.extents, box, strict=True))
        loaded = math.prod(1 + halo / size for halo, size in zip(side.halos, box, strict=True))
        scattered = 0.04 / box[0] + 0.002 * sum(size > 1 for size in box)
        return padded * (1 + most / 4 / (_width(side, box) * side.groups)) * (0.9 + 0.1 * loaded + scattered)

    return sorted((box for box in _boxes(side, most) if _width(side, box)), key=cost)[:_KEPT]
