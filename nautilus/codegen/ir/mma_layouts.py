"""The layouts that tensor-core instructions demand of their accumulators and operands.

All units share one fragment: a warp has 16 rows, and thread t of it holds rows t // 4 and t // 4 + 8, and in each
run of 8 columns the two from 2 * (t % 4). A left operand in registers lies the same way, with 4 bytes of terms in place
of two columns. Rows and columns may each count through several axes, as those of an image's pixels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from nautilus.codegen.ir.layout import completed, room
from nautilus.codegen.ir.tile import Axis, Digit, Layout, Reduce
from nautilus.instructions import WARP
from nautilus.schedule.plan.loop_nest import Mark

WARP_ROWS, RUN = 16, 8
WORD = 4  # bytes
_QUAD = 4  # neighbouring threads, which share a row
_QUADS = WARP // _QUAD  # so a thread has every eighth row

Shares = list[tuple[int, int]]  # the positions of axes, fastest first, each with how much of it one instruction takes


def terms_of(step: Reduce) -> int:
    """The terms that one instruction takes."""
    assert step.mma is not None
    return step.mma.instruction.terms


def row_shares(step: Reduce) -> Shares:
    """How much of each row axis one instruction takes. Where they do not fill it, the last is padded."""
    assert step.mma is not None
    rows, left, shares = step.mma.rows, step.mma.unit.rows, []
    for at in rows:
        extent = step.axes[at].extent
        shares.append((at, left if at == rows[-1] or left % extent else extent))
        left //= shares[-1][1]
    return shares


def column_shares(step: Reduce) -> Shares:
    """How much of each column axis one instruction takes: a fixed number of columns, or all that it is given."""
    assert step.mma is not None
    if step.mma.unit.has_fixed_width:
        return [(step.mma.columns[0], step.mma.unit.most_columns)]
    return [(at, step.axes[at].extent) for at in step.mma.columns]


def width_of(step: Reduce) -> int:
    """The columns of one instruction."""
    return math.prod(share for _, share in column_shares(step))


def _unmarked(step: Reduce) -> list[Axis]:
    """A step's axes without their marks, for the instruction decides the order of a fragment's registers."""
    return [replace(axis, mark=Mark.NONE) for axis in step.axes]


def _along_rows(scale: int, extent: int, lane: int, shares: Shares) -> Iterator[Digit]:
    """A digit of the instruction's rows, cut where it goes from one axis into the next."""
    start = 1
    for at, share in shares:
        lo, hi = max(scale, start), min(scale * extent, start * share)
        if lo < hi:
            yield Digit(at, lo // start, hi // lo, lane * lo // scale)
        start *= share


def _rows_and_warps(step: Reduce, threads: int) -> tuple[list[Digit], int, int]:
    """The row digits above a warp's 16 rows; the warps that are left for columns, and the lane at which they start."""
    assert step.mma is not None
    unit, shares = step.mma.unit, row_shares(step)
    digits, lane = [], unit.threads
    spare = room(step.axes, threads) // lane
    for at, share in reversed(shares):
        repeats = -(-step.axes[at].extent // share)
        down = math.gcd(spare, repeats)
        digits += [Digit(at, share * repeats // down, down, lane), Digit(at, share, repeats // down)]
        spare, lane = spare // down, lane * down
    return (
        [*digits, *_along_rows(WARP_ROWS, unit.threads // WARP, WARP, shares)],
        spare if unit.has_fixed_width else 1,
        lane,
    )


def _within_warp(step: Reduce, axis: int, extent: int, run: int) -> list[Digit]:
    """The digits of one warp's fragment, in which a thread has `run` neighbours along the axis."""
    shares = row_shares(step)
    across = _QUAD * run
    own_rows = _along_rows(_QUADS, WARP_ROWS // _QUADS, 0, shares)
    in_registers = [Digit(axis, across, extent // across), *own_rows, Digit(axis, 1, run)]
    return [*_along_rows(1, _QUADS, _QUAD, shares), Digit(axis, run, _QUAD, lane=1), *in_registers]


def matmul_layout(step: Reduce, threads: int) -> Layout:
    """The layout of a matmul's step. Threads that no bound loop uses share out the rows, then the columns."""
    (column, _), *above = column_shares(step)
    (rows, spare, lane), extent = _rows_and_warps(step, threads), step.axes[column].extent
    across = math.gcd(spare, extent // RUN)
    digits = [Digit(column, extent // across, across, lane), *rows, *(Digit(at, 1, n) for at, n in reversed(above))]
    return completed([*digits, *_within_warp(step, column, extent // across, 2)], _unmarked(step))


def left_layout(step: Reduce, threads: int) -> Layout:
    """The layout of a left operand in registers, over the matmul's axes."""
    assert step.mma is not None
    inner, run = step.mma.inner, WORD // step.value.dtype.bytes
    digits = [*_rows_and_warps(step, threads)[0], *_within_warp(step, inner, step.axes[inner].extent, run)]
    return completed(digits, _unmarked(step))
