"""The sizes that the rules offer to the tuner, and their first guesses for each matmul unit.

None of these decides what is legal. A first guess that does not fit is repaired, and the cost model improves it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from nautilus.instructions import FMA, MMA, VECTOR_BYTES, WARP, WGMMA

Shape = tuple[int, int]  # rows and columns


@dataclass(frozen=True)
class Knob:
    """The values of a hole that are worth trying, and the first guess."""

    choices: tuple[int, ...]
    default: int


@dataclass(frozen=True)
class UnitSizes:
    """The choices and the first guesses for one family of matmul instructions."""

    rows: tuple[int, ...]  # of a block's tile
    columns: tuple[int, ...]
    tiles: tuple[Shape, ...]  # first guesses for it, the largest first
    chunk: Knob  # the K tile, in terms of 16 bits on tensor cores
    chunk_as_columns: int  # the first guess where the terms are the columns of another matmul
    depth: Knob  # of the operands' pipeline
    group: int  # rows of tiles that are walked together, so that a wave of blocks covers about a square
    repack_from: int  # repacking an operand pays if each of its elements is used in so many products
    equal_tiles: tuple[Shape, ...] = ()  # as fast as the largest, so that one which fills the last wave can be picked


#: Its accumulators take half the registers of a multiprocessor, so it has no room for a second set.
LARGEST_TILE = (128, 256)
_SMALLER_TILES = ((128, 128), (128, 64), (64, 64))

SIZES = {
    FMA: UnitSizes(
        rows=(16, 32, 64, 96, 128, 256),
        columns=(16, 32, 64, 96, 128, 192, 256),
        tiles=((128, 128), (64, 128), (64, 64)),  # two or more blocks fit, and cover each other's barriers
        chunk=Knob((4, 8, 16, 32), 16),
        chunk_as_columns=64,
        depth=Knob((1, 2, 3, 4), 2),  # a chunk takes longer than a load
        group=8,
        repack_from=1024,
    ),
    MMA: UnitSizes(
        rows=(16, 32, 64, 128, 256),
        columns=(16, 32, 64, 128, 256),
        tiles=_SMALLER_TILES,  # its operands need registers too
        chunk=Knob((16, 32, 64, 128), 32),
        chunk_as_columns=64,
        depth=Knob((2, 3, 4, 5), 3),
        group=8,
        repack_from=256,
    ),
    WGMMA: UnitSizes(
        rows=(64, 128, 192, 256),
        columns=(16, 32, 64, 96, 128, 192, 256),
        tiles=(LARGEST_TILE, *_SMALLER_TILES),
        chunk=Knob((16, 32, 64, 128, 256), 64),  # a row of the widest swizzle
        chunk_as_columns=128,
        depth=Knob((2, 3, 4, 5, 6, 8), 4),
        group=16,
        repack_from=256,
        equal_tiles=(LARGEST_TILE, (128, 192), (192, 192), (128, 128)),
    ),
}

_LARGEST_POWER = 1 << 15  # no tile on the chip has more elements along one index


def powers_of_two(least: int = 1, most: int = _LARGEST_POWER) -> tuple[int, ...]:
    """The powers of two from `least`, which must be one of them, up to `most`. The result is never empty."""
    count = (min(max(most, least), _LARGEST_POWER) // least).bit_length()
    return tuple(least << power for power in range(count))


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def up_to(options: Iterable[int], extent: int, unit: int = 1) -> tuple[int, ...]:
    """The options that are worth trying for an extent: none is longer than it needs to be."""
    return tuple(sorted({min(option, round_up(extent, unit)) for option in options}))


def dividing(options: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The options that divide a size, if any does. All divide 0."""
    return tuple(option for option in options if size % option == 0) or options


def rows_in_whole_vectors(length: int, element_bytes: int) -> int:
    """How many short rows a thread must take, so that they are whole vectors; 1 for a row that threads share."""
    return VECTOR_BYTES // math.gcd(VECTOR_BYTES, length * element_bytes) if length < WARP else 1
