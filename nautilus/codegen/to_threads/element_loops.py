"""Steps on ordinary instructions: each thread walks its elements, and moves neighbours in one access where it can."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nautilus.codegen.ir.addresses import LONGEST_WINDOW, alignment, offset, window_pieces
from nautilus.codegen.ir.layout import span_along
from nautilus.codegen.ir.thread import Address, Call, For, If, Statement, Store, nest
from nautilus.codegen.ir.tile import Map, Reduce, Step, sources
from nautilus.codegen.to_threads.division import without_divisions
from nautilus.codegen.to_threads.frame import ThreadFrame, ThreadLoops, without_trivial
from nautilus.codegen.to_threads.long_loops import streaming_nest
from nautilus.codegen.to_threads.peel_masks import at_edge, interior
from nautilus.instructions import ASYNC_BYTES, VECTOR_BYTES, Via
from nautilus.lang.arith.simplify import Ranges, divisor_of, linear
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    conjuncts,
    less,
    reads,
    rewrite,
    select,
    substitute,
)
from nautilus.lang.sema.guards import within
from nautilus.schedule.rewrite.mask_bounds import without_shortcuts


def combined(combine: str, total: Expr, term: Expr) -> Expr:
    if combine == "add" and total.dtype.is_float and isinstance(term, Op) and term.name == "mul":
        return Op("fma", (*term.args, total), total.dtype)
    return Op(combine, (total, term), total.dtype)


def uniform(expr: Expr, frame: ThreadFrame) -> Expr:
    """A value that belongs to no step."""
    ranges = frame.note({})
    return _addressed(ranges.simplify(expr), {}, frame, ranges)


def walk_elements(step: Step, frame: ThreadFrame) -> list[Statement]:
    if found := interior(step, frame.kernel, frame.note({})):
        condition, inside = uniform(found[0], frame), _walk(found[1], frame)
        if condition is TRUE:
            return inside
        return [If(condition, tuple(inside), tuple(_walk(at_edge(step, found[0], frame.note({})), frame)))]
    return _walk(step, frame)


def _walk(step: Step, frame: ThreadFrame) -> list[Statement]:
    assert step.layout is not None
    spread = ThreadLoops(step, step.layout, frame)
    mask, is_needed = _padded(step, frame)
    value = without_divisions(step.value, [axis.name for axis in step.axes if axis.extent > 1])
    safe = dict.fromkeys(_reached(spread.at(value)), spread.at(is_needed))
    value = select(is_needed, value, Const(0, value.dtype))
    value = combined(step.combine, step.target, value) if isinstance(step, Reduce) and not step.is_atomic else value
    owner = TRUE if frame.kernel.tiles[step.target.tensor].layout is not None else frame.is_owner(step.layout)
    mask = spread.at(all_of([owner, mask]))
    value = spread.at(value)
    mask, value = (
        _addressed(mask, {}, frame, spread.ranges),
        _addressed(value, safe | dict.fromkeys(_reached(value), TRUE), frame, spread.ranges),
    )
    subscripts = [_addressed(x, {}, frame, spread.ranges) for x in spread.at(step.target).args]
    tile = frame.kernel.tiles[step.target.tensor]
    target = Address(tile.name, spread.ranges.simplify(offset(tile, subscripts)))
    if isinstance(step, Reduce) and step.is_atomic:
        return nest(spread.loops, mask, [Call(f"atomic_{step.combine}", (target, value))])
    is_async = step.via == Via.ASYNC
    if joined := spread.join_last(step):
        mask, value = joined(mask), joined(value)
        target = Address(target.array, joined(target.offset))
    last = spread.loops[-1] if spread.loops else None
    if last and last.name not in mask.free and (pieces := _load_window(target, value, last, spread)):
        return nest(spread.loops[:-1], mask, pieces)
    count = math.gcd(int(spread.intervals[last.name][1]) + 1, VECTOR_BYTES) if last else 1
    while last and count > 1:
        runs = _Runs(spread, last, count)
        if runs.lane.name not in runs.cut(mask).free:
            body = runs.statements(Address(target.array, runs.cut(target.offset)), runs.cut(value), is_async)
            if body:
                return streaming_nest(without_trivial([*spread.loops[:-1], runs.outer]), runs.cut(mask), body, spread)
            break
        count //= 2
    if is_async and isinstance(value, Read) and frame.arrays[target.array].dtype.bytes >= ASYNC_BYTES:
        return nest(spread.loops, mask, [_copy_async(target, value, frame.arrays[target.array].dtype.bytes)])
    return streaming_nest(spread.loops, mask, [Store(target, value)], spread)


def _padded(step: Step, frame: ThreadFrame) -> tuple[Expr, Expr]:
    """The mask where digits run past the ends of axes, and the condition without which the value is 0 there.

    Registers that only pad a tile are written all the same: under a mask they would stay live for ever.
    """
    tiles, tests, zeros = frame.kernel.tiles, [], []
    target = tiles[step.target.tensor]
    for at, axis in enumerate(step.axes):
        test, variable = less(Var(axis.name), axis.extent), Var(axis.name)
        span = span_along(step.layout or (), at)
        where = step.target.args.index(variable) if variable in step.target.args else None
        has_room = span_along(target.layout or (), where) >= span
        is_far = any(axis.name in read.free and tiles[read.tensor].layout is None for read in sources(step))
        if span > axis.extent and not (
            has_room and (isinstance(step, Map) or not is_far) and target.dtype.kind != "pair"
        ):
            tests.append(test)
        elif span > axis.extent and is_far:
            zeros.append(test)
    return all_of([*tests, step.mask]), all_of(zeros)


def _reached(root: Expr) -> set[Expr]:
    """The nodes that are evaluated whatever the values."""
    seen, stack = set(), [root]
    while stack:
        node = stack.pop()
        if node not in seen and node.tensors:
            seen.add(node)
            stack += node.args[:1] if isinstance(node, Op) and node.name in ("select", "and", "or") else node.args
    return seen


def _addressed(root: Expr, safe: Mapping[Expr, Expr], frame: ThreadFrame, ranges: Ranges) -> Expr:
    """Subscripts become offsets. A read is guarded by the condition that makes it `safe`, or by its tile's bounds."""
    root, tiles, simplify = without_shortcuts(root), frame.kernel.tiles, ranges.simplify
    done: dict[Expr, Expr] = {}
    for read in reads(root):
        tile, subscripts = tiles[read.tensor], [_replaced(arg, done) for arg in read.args]
        inside: Expr = TRUE
        if safe.get(read) is not TRUE and tile.layout is None:
            inside = simplify(within(subscripts[: len(tile.shape)], tile.shape))
            inside = inside if inside is TRUE else safe.get(read, inside)
        guard = () if inside is TRUE else (inside, _zero(read.dtype))
        done[read] = Read(read.tensor, (simplify(offset(tile, subscripts)), *guard), read.dtype)
    return _replaced(root, done)


def _zero(dtype: DType) -> Expr:
    return Const(0, dtype)


def _replaced(root: Expr, done: dict[Expr, Expr]) -> Expr:
    """Replaces each read, and makes a choice between a read and a constant that read's guard."""
    results = dict(done)
    stack = [root]
    while stack:
        node = stack[-1]
        waiting = [arg for arg in node.args if arg.tensors and arg not in results] if node not in results else []
        if waiting:
            stack += waiting
            continue
        stack.pop()
        if node not in results:
            results[node] = _merge_guard(node.with_args(tuple(results.get(arg, arg) for arg in node.args)))
    return results[root]


def _merge_guard(node: Expr) -> Expr:
    match node:
        case Op("select", (condition, Read(_, (place, *guard)) as read, Const() as otherwise)):
            if not guard or set(conjuncts(guard[0])) <= set(conjuncts(condition)) or guard[1] is otherwise:
                return read.with_args((place, all_of([condition, *guard[:1]]), otherwise))
    return node


def _guard(read: Expr) -> Expr:
    return read.args[1] if len(read.args) > 1 else TRUE


def _copy_async(target: Address, source: Read, size: int) -> Call:
    return Call("copy_async", (target, Address(source.tensor, source.args[0]), _guard(source)), (size,))


def _load_vector(into: Address, source: Address, read: Expr, lanes: For, spread: ThreadLoops) -> Statement:
    """Loads neighbours into registers where the guard of a read holds, and gives them its other value elsewhere."""
    guard, width = _guard(read), (as_int(lanes.stop) or 1,)
    if guard is TRUE:
        return Call("load_vector", (into, source), width)
    if read.args[2] is _zero(read.args[2].dtype):
        return Call("load_vector", (into, source, guard), width)
    place = Address(into.array, spread.ranges.simplify(into.offset + Var(lanes.name)))
    return If(
        guard, (Call("load_vector", (into, source), width),), tuple(nest([lanes], TRUE, [Store(place, read.args[2])]))
    )


def _load_window(target: Address, value: Expr, loop: For, spread: ThreadLoops) -> list[Statement]:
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
        read, place = (
            spread.ranges.simplify(here(value)),
            Address(target.array, spread.ranges.simplify(here(target.offset))),
        )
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


class _Runs:
    """The innermost loop of a step, cut into runs of `count` lanes."""

    def __init__(self, spread: ThreadLoops, loop: For, count: int) -> None:
        self.spread, self.frame, self.count, self.lane = spread, spread.frame, count, Var(f"$v{count}")
        extent = int(spread.intervals[loop.name][1]) + 1
        self.outer = replace(spread.loop(f"{loop.name}.{count}", extent // count), unroll=loop.unroll)
        self.inner = spread.loop(self.lane.name, count)
        self._cut = {loop.name: Var(self.outer.name) * count + self.lane}

    def cut(self, expr: Expr) -> Expr:
        return self.spread.ranges.simplify(substitute(expr, self._cut))

    def _at(self, expr: Expr, lane: Expr) -> Expr:
        return self.spread.ranges.simplify(substitute(expr, {self.lane.name: lane}))

    def _run(self, *accesses: Read) -> _Run | None:
        """The widest run that is contiguous, aligned and under one condition in each of these accesses."""
        tiles = [self.frame.kernel.tiles[access.tensor] for access in accesses]
        if any(tile.layout is not None for tile in tiles) or any(
            self.lane.name not in a.args[0].free for a in accesses
        ):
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
        source, each = (
            Address(read.tensor, self._at(read.args[0], run.first)),
            self.spread.loop(f"$v{run.width}", run.width),
        )
        return nest(run.loops, TRUE, [_load_vector(self._moved(into, run.first), source, read_here, each, self.spread)])

    def statements(self, target: Address, value: Expr, is_async: bool) -> list[Statement]:
        """The statements that move whole vectors; none if no access can be widened."""
        storage, written = self.frame.arrays[target.array].dtype, Read(target.array, (target.offset,), value.dtype)
        if is_async and isinstance(value, Read) and (run := self._run(written, value)):
            source, place = self._at(value, run.first), Address(target.array, self._at(target.offset, run.first))
            if run.width * storage.bytes >= ASYNC_BYTES and isinstance(source, Read):
                return nest(run.loops, TRUE, [_copy_async(place, source, run.width * storage.bytes)])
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
