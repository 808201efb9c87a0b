"""Which part of a merge, a scan or a sort stays inside a warp, as shuffles, and which goes through shared memory."""

import math
from dataclasses import replace

from nautilus.codegen.ir.tile import Digit, Layout, Scan, Sort
from nautilus.instructions import LINE_BYTES, VECTOR_BYTES, WARP

_SCRATCH_BYTES = 16 << 10  # of shared memory for a merge; a larger tile passes through it in rounds


def _within_warp(digit: Digit, threads: int) -> int:
    """How many of a thread digit's values lie in one warp."""
    return math.gcd(digit.extent, WARP // digit.lane) if threads % WARP == 0 and WARP % digit.lane == 0 else 1


def shuffle_masks(digits: Layout, threads: int) -> list[int]:
    """The lane masks of the butterfly shuffles that merge along these digits, as far as they lie in a warp."""
    return sorted(d.lane << bit for d in digits for bit in range(_within_warp(d, threads).bit_length() - 1))


def across_warps(digits: Layout, threads: int) -> Layout:
    """What is left of the digits after the shuffles."""
    lows = [(digit, _within_warp(digit, threads)) for digit in digits]
    return tuple(replace(d, extent=d.extent // low, lane=d.lane * low) for d, low in lows if d.extent > low)


def batch_of(registers: int, bytes_each: int) -> int:
    """How many of a thread's registers go through the scratch in one round."""
    most = min(registers, max(_SCRATCH_BYTES // bytes_each, 1))
    return next(count for count in range(most, 0, -1) if registers % count == 0)


def is_within_warp(digit: Digit, threads: int) -> bool:
    return _within_warp(digit, threads) == digit.extent


def scan_levels(step: Scan, threads: int) -> list[Digit]:
    """The digits along a scan, least significant first. One that spans warps is cut where a warp ends."""
    levels = []
    digits = (digit for digit in step.layout or () if digit.axis in step.along)
    for digit in sorted(digits, key=lambda digit: (-step.along.index(digit.axis), digit.scale)):
        low = _within_warp(digit, threads) if digit.lane else digit.extent
        levels += [replace(digit, extent=low), replace(digit, extent=digit.extent // low, lane=digit.lane * low)]
    return [digit for digit in levels if digit.extent > 1]


def scan_scratch(step: Scan, threads: int) -> int:
    """The elements of shared memory through which warps pass their totals."""
    levels = scan_levels(step, threads)
    first = next((at for at, x in enumerate(levels) if x.lane and not is_within_warp(x, threads)), None)
    others = (digit for digit in step.layout or () if digit.axis not in step.along)
    return 0 if first is None else math.prod(digit.extent for digit in (*levels[first:], *others))


def sort_layout(step: Sort, threads: int) -> Layout:
    """Gives each row of a sort as few threads as keep the block busy, but enough to load whole lines."""
    *others, along = step.axes
    usable = threads & -threads if threads % WARP == 0 else 1  # the largest power of two that divides them
    rows = 1 << (math.prod(axis.extent for axis in others) - 1).bit_length()
    vector = min(VECTOR_BYTES // step.target.dtype.bytes, along.extent)
    lanes = min(max(usable // rows, LINE_BYTES // VECTOR_BYTES), along.extent // vector, usable)
    digits, lane = list[Digit](), lanes
    for at, axis in reversed(list(enumerate(others))):
        count = min(usable // lane, 1 << (axis.extent - 1).bit_length())
        digits += [Digit(at, 1, count, lane), Digit(at, count, -(-axis.extent // count))]
        lane *= count
    last, span = len(others), vector * lanes
    digits += [Digit(last, vector, lanes, 1), Digit(last, span, along.extent // span), Digit(last, 1, vector)]
    return tuple(digit for digit in digits if digit.extent > 1)


def sort_shares(step: Sort) -> tuple[int, int]:
    """How many threads have one row of a sort, and how many of its keys each has."""
    lanes = math.prod(x.extent for x in step.layout or () if x.lane and x.axis == len(step.axes) - 1)
    return lanes, step.axes[-1].extent // lanes


def sort_scratch(step: Sort, threads: int) -> int:
    """The elements of shared memory through which threads pass keys. One more in each line spreads them over banks."""
    lanes, each = sort_shares(step)
    return each * (threads + 1) if lanes > 1 else 0
