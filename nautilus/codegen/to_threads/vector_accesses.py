"""Widens a thread's accesses to neighbouring elements into vector loads, vector stores and cp.async copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from nautilus.codegen.ir.addresses import LONGEST_WINDOW, alignment, window_pieces
from nautilus.codegen.ir.thread import Address, Call, For, If, Statement, Store, nest
from nautilus.codegen.to_threads.frame import ThreadLoops, without_trivial
from nautilus.instructions import ASYNC_BYTES, VECTOR_BYTES
from nautilus.lang.arith.simplify import divisor_of, linear
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    as_int,
    reads,
    rewrite,
    substitute,
)


def _guard(read: Expr) -> Expr:
    """The condition under which a lowered read is made."""
    return read.args[1] if len(read.args) > 1 else TRUE


def async_copy(target: Address, source: Read, size: int) -> Call:
    """A cp.async of so many bytes."""
    return Call("copy_async", (target, Address(source.tensor, source.args[0]), _guard(source)), (size,))


def _load_vector(into: Address, source: Address, read: Expr, lanes: For, spread: ThreadLoops) -> Statement:
    """Loads neighbours into registers where the guard of a read holds, and gives them its other value elsewhere."""
    guard, width = _guard(read), (as_int(lanes.stop) or 1,)
    if guard is TRUE:
        return Call("load_vector", (into, source), width)
    if read.args[2] is Const(0, read.args[2].dtype):
        return Call("load_vector", (into, source, guard), width)
    place = Address(into.array, spread.ranges.simplify(into.offset + Var(lanes.name)))
    return If(
        guard, (Call("load_vector", (into, source), width),), tuple(nest([lanes], TRUE, [Store(place, read.args[2])]))
    )


def load_window(target: Address, value: Expr, loop: For, spread: ThreadLoops) -> list[Statement]:
    """Loads a row of a thread's window from global memory: its aligned middle in vectors, and its ends apart.

    There are no statements if the step is something else, or if whole vectors or single elements do as well.
    """
    frame, simplify, count, lane = spread.frame, spread.ranges.simplify, as_int(loop.stop) or 0, Var(loop.name)
    if not isinstance(value, Read) or count > LONGEST_WINDOW or frame.arrays[target.array].space != "private":
        return []
    tile, start, into = frame.kernel.tiles[value.tensor], simplify(value.args[0] - lane), simplify(target.offset - lane)
    if tile.view is None or loop.name in start.free | into.free or start.tensors:
        return []
    pieces = window_pieces(start, count, tile)
    if len({length for _, length in pieces}) == 1 or frame.arrays[target.array].dtype != tile.dtype.carrier:
        return []
    body: list[Statement] = []
    for first, length in pieces:
        each = spread.loop(f"$v{length}", length)
        here = partial(substitute, values={loop.name: Var(each.name) + first})
        read = spread.ranges.simplify(here(value))
        place = Address(target.array, spread.ranges.simplify(here(target.offset)))
        singly = nest(without_trivial([each]), TRUE, [Store(place, read)])
        if length == 1 or each.name in _guard(read).free:
            body += singly
            continue
        ends = Address(target.array, simplify(into + first)), Address(value.tensor, simplify(start + first))
        body.append(_load_vector(*ends, read, each, spread))
    return body


@dataclass(frozen=True)
class _Run:
    """`width` neighbours in memory, starting at the lane `first`, for each iteration of `loops`."""

    width: int
    loops: Sequence[For]
    first: Expr


class VectorLoop:
    """The innermost loop of a step, split into an `outer` loop and vectors of `count` lanes."""

    def __init__(self, spread: ThreadLoops, loop: For, count: int) -> None:
        self.spread, self.frame, self.count, self.lane = spread, spread.frame, count, Var(f"$v{count}")
        extent = int(spread.intervals[loop.name][1]) + 1
        self.outer = replace(spread.loop(f"{loop.name}.{count}", extent // count), unroll=loop.unroll)
        self.inner = spread.loop(self.lane.name, count)
        self._cut = {loop.name: Var(self.outer.name) * count + self.lane}

    def cut(self, expr: Expr) -> Expr:
        """Rewrites an expression in terms of the outer loop and the lane."""
        return self.spread.ranges.simplify(substitute(expr, self._cut))

    def _at(self, expr: Expr, lane: Expr) -> Expr:
        return self.spread.ranges.simplify(substitute(expr, {self.lane.name: lane}))

    def _run(self, *accesses: Read) -> _Run | None:
        """The widest run that is contiguous, aligned and under one condition in each of these accesses."""
        tiles = [self.frame.kernel.tiles[access.tensor] for access in accesses]
        is_in_memory = all(tile.layout is None for tile in tiles)
        if not is_in_memory or any(self.lane.name not in access.args[0].free for access in accesses):
            return None
        width = min(self.count, *(min(alignment(tile), VECTOR_BYTES) // tile.dtype.bytes for tile in tiles))
        while width > 1:
            part = self.spread.loop(f"$part{self.count // width}", self.count // width)
            within_run = Var(self.spread.loop(f"$v{width}", width).name)
            lane = Var(part.name) * width + within_run
            starts = [self.spread.ranges.simplify(self._at(access.args[0], lane) - within_run) for access in accesses]
            starts = [linear(x).expr if x.tensors else x for x in starts]  # wrapping keeps a power of two as a factor
            varying = [*starts, *(self._at(_guard(access), lane) for access in accesses)]
            if all(within_run.name not in x.free for x in varying) and all(divisor_of(x) % width == 0 for x in starts):
                return _Run(width, without_trivial([part]), self.spread.ranges.simplify(Var(part.name) * width))
            width //= 2
        return None

    def _in_registers(self, array: str, place: Expr) -> Address | None:
        """Where lane 0 lies, if the lanes are neighbours in a private array."""
        start = self.spread.ranges.simplify(place - self.lane)
        is_run = self.frame.arrays[array].space == "private" and self.lane.name not in start.free
        return Address(array, start) if is_run else None

    def _moved(self, address: Address, by: Expr) -> Address:
        return Address(address.array, self.spread.ranges.simplify(address.offset + by))

    def _load(self, into: Address, read: Read, run: _Run) -> list[Statement]:
        read_here = self._at(read, run.first)
        source = Address(read.tensor, self._at(read.args[0], run.first))
        each = self.spread.loop(f"$v{run.width}", run.width)
        return nest(run.loops, TRUE, [_load_vector(self._moved(into, run.first), source, read_here, each, self.spread)])

    def statements(self, target: Address, value: Expr, is_async: bool) -> list[Statement]:
        """The statements that move whole vectors; none if no access can be widened."""
        storage, written = self.frame.arrays[target.array].dtype, Read(target.array, (target.offset,), value.dtype)
        if is_async and isinstance(value, Read) and (run := self._run(written, value)):
            source, place = self._at(value, run.first), Address(target.array, self._at(target.offset, run.first))
            if run.width * storage.bytes >= ASYNC_BYTES and isinstance(source, Read):
                return nest(run.loops, TRUE, [async_copy(place, source, run.width * storage.bytes)])
        if is_async and storage.bytes >= ASYNC_BYTES:
            return []
        loads = {read: run for read in reads(value) if (run := self._run(read))}
        store = self._run(written)
        if not loads and not store:
            return []
        direct = self._in_registers(target.array, target.offset)
        if isinstance(value, Read) and value in loads and direct:
            source_type = self.frame.arrays[value.tensor].dtype
            if storage in (source_type, source_type.carrier):
                return self._load(direct, value, loads[value])
        body: list[Statement] = []
        loaded: dict[Expr, Expr] = {}
        for read, run in loads.items():
            dtype = self.frame.arrays[read.tensor].dtype
            is_copy = read is value and dtype == storage
            declared = self.frame.temporary(f"{read.tensor}.run", dtype if is_copy else dtype.carrier, self.count)
            body += [declared, *self._load(Address(declared.array.name), read, run)]
            loaded[read] = Read(declared.array.name, (self.lane,), read.dtype)
        value = rewrite(value, lambda node: loaded.get(node, node), lambda node: bool(node.tensors))
        if store is None:
            return [*body, *nest([self.inner], TRUE, [Store(target, value)])]
        return [*body, *self._store(target, value, store)]

    def _store(self, target: Address, value: Expr, run: _Run) -> list[Statement]:
        storage = self.frame.arrays[target.array].dtype
        match value:
            case Op("cast", (exact,)) if value.dtype == storage and exact.dtype.carrier == storage.carrier:
                value = exact  # the store rounds, two at a time
        body: list[Statement] = []
        source = None
        if isinstance(value, Read) and self.frame.arrays[value.tensor].dtype in (storage, storage.carrier):
            source = self._in_registers(value.tensor, value.args[0]) if len(value.args) == 1 else None
        if source is None:
            is_copy = isinstance(value, Read) and self.frame.arrays[value.tensor].dtype == storage
            declared = self.frame.temporary(f"{target.array}.run", storage if is_copy else storage.carrier, self.count)
            source = Address(declared.array.name, ZERO)
            body = [declared, *nest([self.inner], TRUE, [Store(Address(source.array, self.lane), value)])]
        place = Address(target.array, self._at(target.offset, run.first))
        return [
            *body,
            *nest(run.loops, TRUE, [Call("store_vector", (place, self._moved(source, run.first)), (run.width,))]),
        ]
