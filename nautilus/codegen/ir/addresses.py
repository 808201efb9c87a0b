"""Addresses: where an element of a tile lies, counted in elements from the tile's start."""

import math
from collections.abc import Sequence

from nautilus.codegen.ir.layout import register_index, registers
from nautilus.codegen.ir.tile import Tile
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import Linear, divisor_of, linear
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import ZERO, Expr, Op, Var

SWIZZLE_ROWS = 8  # a swizzle's pattern repeats after this many rows
REGISTER_BYTES = 1 << 10  # a larger private tile cannot be in registers, so its loops need no unrolling
STACK_BYTES = 16 << 10  # and one that is larger than this goes to a workspace
LONGEST_WINDOW = 32  # elements in a row of a thread's window, up to which each piece of it gets an access of its own
_LINE = 128  # bytes: one pass over the banks, and the alignment that TMA needs


def slot_variable(ring: str) -> Var:
    return Var(f"${ring}.slot")


def alignment(tile: Tile) -> int:
    """The bytes that divide a tile's address, and each slot's. A swizzle depends on the address, so it must align."""
    if tile.view is not None:
        return tile.view.alignment
    return max(_LINE, SWIZZLE_ROWS * tile.shared_layout.swizzle) if tile.shared_layout else VECTOR_BYTES


def chunk_width(tile: Tile) -> int:
    """The elements of a row that are contiguous in shared memory: all of it, or the width of the swizzle."""
    assert tile.shared_layout is not None
    order, swizzle = tile.shared_layout.order, tile.shared_layout.swizzle
    return swizzle // tile.dtype.bytes if swizzle else tile.extents[order[-1]] if order else 1


def chunk_size(tile: Tile) -> int:
    """The elements in one chunk of every row, with their padding."""
    assert tile.shared_layout is not None
    rows = math.prod(tile.extents[axis] for axis in tile.shared_layout.order[:-1])
    if tile.shared_layout.swizzle:
        rows = -(-rows // SWIZZLE_ROWS) * SWIZZLE_ROWS
    return rows * (chunk_width(tile) + tile.shared_layout.pad)


def slot_size(tile: Tile) -> int:
    """The elements of one slot: for the block in shared memory, for one thread in registers."""
    if tile.layout is not None:
        return registers(tile.layout)
    assert tile.shared_layout is not None
    order, unit = tile.shared_layout.order, alignment(tile) // tile.dtype.bytes
    chunks = tile.extents[order[-1]] // chunk_width(tile) if order else 1
    return -(-chunks * chunk_size(tile) // unit) * unit


def size_in_bytes(tile: Tile) -> int:
    return slot_size(tile) * tile.slots * tile.dtype.bytes


def offset(tile: Tile, subscripts: Sequence[Expr], swizzled: bool = True) -> Expr:
    """Where an element lies. TMA and wgmma apply the swizzle themselves, and take the place with `swizzled` off."""
    if tile.view is not None:
        return sum(map(Expr.__mul__, subscripts, tile.view.strides), start=ZERO)
    has_slot = len(subscripts) > len(tile.shape)
    start = (subscripts[-1] if has_slot else slot_variable(tile.ring) if tile.ring else ZERO) * slot_size(tile)
    if tile.layout is not None:
        return start + register_index(tile.layout, subscripts)
    assert tile.shared_layout is not None
    if not tile.shared_layout.order:
        return start
    *slow, fast = tile.shared_layout.order
    row: Expr = ZERO
    for axis in slow:
        row = row * tile.extents[axis] + subscripts[axis]
    column, width, swizzle = subscripts[fast], chunk_width(tile), tile.shared_layout.swizzle
    if not swizzle:
        return start + row * (width + tile.shared_layout.pad) + column
    unit, within = VECTOR_BYTES // tile.dtype.bytes, column % width
    if swizzled:  # each 16 bytes trade places within their row, by the number of the row's 128-byte line
        line = row // (_LINE // swizzle) % (swizzle // VECTOR_BYTES)
        within = Op("bitxor", (within // unit, line), I64) * unit + column % unit
    return start + column // width * chunk_size(tile) + row * width + within


def aligned_pieces(start: int, count: int, width: int) -> list[tuple[int, int]]:
    """Cuts so many neighbours into the fewest accesses that are aligned, each as its first element and its length.

    No access is longer than `width`, a power of two, and `start` is the first address, up to a multiple of that.
    """
    pieces, at = [], 0
    while at < count:
        length = math.gcd(start + at, width, 1 << (count - at).bit_length() - 1)
        pieces.append((at, length))
        at += length
    return pieces


def window_pieces(place: Expr, count: int, tile: Tile) -> list[tuple[int, int]]:
    """The aligned accesses that load so many neighbours in global memory, from a place on."""
    form, most = linear(place), min(alignment(tile), VECTOR_BYTES) // tile.dtype.bytes
    return aligned_pieces(form.constant, count, math.gcd(max(most, 1), divisor_of(Linear(form.terms).expr)))
