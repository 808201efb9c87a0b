"""The algebra of layouts. A user's binds, a tensor-core fragment and a coalesced copy are all lists of digits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from nautilus.codegen.ir.tile import Axis, Digit, Layout, Step, Tile
from nautilus.lang.arith.simplify import Interval, Ranges, linear
from nautilus.lang.ir.expr import ZERO, Expr, Read, Var, substitute
from nautilus.schedule.plan.loop_nest import Mark

THREAD = Var("$tid")


def thread_variable(digit: Digit) -> Var:
    return Var(f"$t{digit.lane}x{digit.extent}" + (f"of{digit.period}" if digit.period else ""))


def thread_value(digit: Digit) -> Expr:
    """The value of a thread digit, from the thread's number."""
    return (THREAD % digit.period if digit.period else THREAD) // digit.lane % digit.extent


def variables(layout: Layout, axes: Sequence[Axis]) -> list[Var]:
    """A variable for each digit of a step. Equal thread digits share theirs."""
    return [thread_variable(digit) if digit.lane else Var(f"{axes[digit.axis].name}.{digit.scale}") for digit in layout]


def coordinates(layout: Layout, axes: Sequence[Axis]) -> tuple[dict[str, Expr], dict[str, Interval]]:
    """Each axis of a step in terms of its digits, and the ranges of those."""
    values: dict[str, Expr] = {axis.name: ZERO for axis in axes}
    intervals: dict[str, Interval] = {}
    for digit, variable in zip(layout, variables(layout, axes), strict=True):
        values[axes[digit.axis].name] += variable * digit.scale
        intervals[variable.name] = (0, digit.extent - 1)
    return values, intervals


def registers(layout: Layout) -> int:
    """How many elements each thread holds."""
    return math.prod(digit.extent for digit in layout if not digit.lane)


def threads_used(layout: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in layout if digit.lane)


def span_along(layout: Iterable[Digit], axis: int | None) -> int:
    """The elements that the digits of one axis reach, which may run past its end."""
    return math.prod(digit.extent for digit in layout if digit.axis == axis)


def register_index(layout: Layout, subscripts: Sequence[Expr]) -> Expr:
    """The position of an element among its thread's registers."""
    index: Expr = ZERO
    for digit in layout:
        if not digit.lane:
            index = index * digit.extent + subscripts[digit.axis] // digit.scale % digit.extent
    return index


def pinned(axes: Sequence[Axis]) -> Layout:
    """The digits that the schedule bound."""
    return tuple(Digit(at, 1, x.extent, x.lane, x.period) for at, x in enumerate(axes) if x.lane and x.extent > 1)


def room(axes: Sequence[Axis], threads: int) -> int:
    """How many threads the bound loops leave for the other axes."""
    return min((axis.lane for axis in axes if axis.lane), default=threads)


def completed(digits: Iterable[Digit], axes: Sequence[Axis]) -> Layout:
    """Makes a full layout of some digits: adds the bound ones, and a register digit for each axis that has none."""
    given = [digit for digit in digits if digit.extent > 1]
    taken = {digit.axis for digit in given}
    walked = [Digit(at, 1, x.extent) for at, x in enumerate(axes) if at not in taken and not x.lane and x.extent > 1]
    layout = (*pinned(axes), *walked, *given)
    return tuple(sorted(layout, key=lambda digit: axes[digit.axis].mark == Mark.VECTORIZE))


def covers(digits: Iterable[Digit], extent: int) -> bool:
    """Whether the digits count from 0 without gaps or repeats, at least up to the extent."""
    span = 1
    for digit in sorted(digits, key=lambda digit: digit.scale):
        if digit.scale != span:
            return False
        span *= digit.extent
    return span >= extent


def layout_of_tile(tile: Tile, access: Read, layout: Layout, axes: Sequence[Axis], ranges: Ranges) -> Layout | None:
    """Infers the layout of a tile from that of a step, so that each thread holds the elements it touches; or None."""
    positions = {axis.name: at for at, axis in enumerate(axes)}
    ranked: list[tuple[int, Digit]] = []
    for at, (subscript, extent) in enumerate(zip(access.args, tile.extents, strict=False)):
        form, found = linear(subscript), []
        for atom, coefficient in form.terms.items():
            if isinstance(atom, Var) and atom.name in positions:
                own = [(rank, d) for rank, d in enumerate(layout) if d.axis == positions[atom.name]]
                found += [(rank, replace(d, axis=at, scale=d.scale * coefficient)) for rank, d in own]
            else:  # a serial loop, which each thread goes through
                count = ranges.bounds(atom)[1] + 1 if isinstance(atom, Var) else math.inf
                found.append((-1, Digit(at, coefficient if count < math.inf else 0, int(min(count, extent)))))
        if not form.constant and covers((digit for _, digit in found), extent):
            ranked += found
        elif any(digit.lane and axes[digit.axis].name in subscript.free for digit in layout):
            return None
        else:
            ranked.append((-1, Digit(at, 1, extent)))
    return tuple(digit for _, digit in sorted(ranked, key=lambda pair: pair[0]) if digit.extent > 1)


def layout_of_step(axes: Sequence[Axis], access: Read, tile: Tile, threads: int) -> Layout | None:
    """Infers the layout of a step from that of a tile, so that each thread touches the elements it holds; or None."""
    found: list[tuple[int, Digit]] = []
    for at, axis in enumerate(axes):
        if axis.lane or axis.name not in access.free:
            continue
        own = _digits_along(at, axis, access, tile)
        if own is None or not covers((digit for _, digit in own), axis.extent):
            return None
        if axis.mark and any(digit.lane for _, digit in own):
            return None
        found += own
    if not _threads_suffice([digit for _, digit in found], axes, threads):
        return None
    return completed((digit for _, digit in sorted(found, key=lambda pair: (pair[0], -pair[1].scale))), axes)


def _digits_along(at: int, axis: Axis, access: Read, tile: Tile) -> list[tuple[int, Digit]] | None:
    """The parts of a tile's digits that one axis of a step goes through, each with its place in the tile's layout."""
    assert tile.layout is not None
    tile_axis = next(position for position, subscript in enumerate(access.args) if axis.name in subscript.free)
    step = linear(access.args[tile_axis]).terms.get(Var(axis.name), 0)
    if step <= 0:
        return None
    own, is_whole = [], step == 1 and axis.extent == tile.extents[tile_axis]  # then it is padded as the tile is
    for rank, digit in enumerate(tile.layout):
        top = digit.scale * digit.extent
        lo, hi = max(digit.scale, step), top if is_whole else min(top, step * axis.extent)
        if digit.axis == tile_axis and lo < hi:
            hi = top if hi % lo or top % hi else hi  # padded, where it does not divide
            if lo % digit.scale or lo % step or hi % lo:
                return None
            own.append((rank, Digit(at, lo // step, hi // lo, digit.lane * lo // digit.scale, digit.period)))
    return own


def _threads_suffice(digits: Sequence[Digit], axes: Sequence[Axis], threads: int) -> bool:
    """Whether no two digits want the same threads, and all start afresh for each value of a bound loop."""
    spare = room(axes, threads)
    ends = sorted((digit.lane, digit.lane * digit.extent) for digit in digits if digit.lane)
    if any(end > start for (_, end), (start, _) in pairwise([*ends, (spare, 0)])):
        return False
    return not any(axis.lane for axis in axes) or all(spare % end == 0 for _, end in ends)


def _thread_number(layout: Layout, threads: int) -> tuple[Expr | None, dict[str, Interval]]:
    """Writes the thread's number in terms of a step's thread digits; None if it cannot be.

    Each gap between the digits, along which threads are replicas, gets a variable. Their intervals are returned too.
    """
    number: Expr = ZERO
    span, gaps = 1, dict[str, Interval]()
    for digit in [*sorted((d for d in layout if d.lane), key=lambda digit: digit.lane), None]:
        lane = digit.lane if digit else -(-threads // span) * span
        if lane % span or (digit and digit.period):
            return None, {}
        gaps[f"gap.{span}"] = (0, lane // span - 1)
        number += Var(f"gap.{span}") * span
        if digit:
            number, span = number + thread_variable(digit) * lane, lane * digit.extent
    return number, gaps


def _skips_replicas(step: Step, layout: Layout) -> bool:
    """Whether threads that hold the same elements of a step's target differ in which one they write."""
    held = [(digit.lane, digit.lane * digit.extent) for digit in layout if digit.lane]
    return any(
        not any(start < digit.lane * digit.extent and digit.lane < end for start, end in held)
        for digit in step.layout or ()
        if digit.lane and digit.extent > 1 and step.axes[digit.axis].name in step.target.free
    )


def is_local(
    step: Step, access: Read, layout: Layout, threads: int, known: Mapping[str, Interval], strict: bool
) -> bool:
    """Whether each thread of a step holds the elements that it touches, in a tile with this layout.

    If `strict`, all threads must also find them at the same register index.
    """
    assert step.layout is not None
    values, intervals = coordinates(step.layout, step.axes)
    number, gaps = _thread_number(step.layout, threads)
    simplify = Ranges({**known, **intervals, **gaps}).simplify
    subscripts = [simplify(substitute(subscript, values)) for subscript in access.args]
    own = {thread_variable(digit).name for digit in step.layout if digit.lane}
    if access is step.target and _skips_replicas(step, layout):
        return False
    for digit in layout:
        needed = simplify(subscripts[digit.axis] // digit.scale % digit.extent)
        if not digit.lane:
            if strict and (needed.tensors or not own.isdisjoint(needed.free)):
                return False
        elif thread_variable(digit).name in own:
            if needed is not thread_variable(digit):
                return False
        elif number is None or digit.period or needed is not simplify(number // digit.lane % digit.extent):
            return False
    return True
