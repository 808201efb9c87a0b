"""Lowers a step on ordinary instructions to the loops in which each thread walks its own elements."""

import math
from collections.abc import Iterable, Mapping

from nautilus.codegen.ir.addresses import offset
from nautilus.codegen.ir.layout import span_along
from nautilus.codegen.ir.thread import Address, Call, If, Statement, Store, nest
from nautilus.codegen.ir.tile import Map, Reduce, Step, sources
from nautilus.codegen.to_threads.division import without_divisions
from nautilus.codegen.to_threads.frame import ThreadFrame, ThreadLoops, without_trivial
from nautilus.codegen.to_threads.long_loops import streaming_nest
from nautilus.codegen.to_threads.peel_masks import at_edge, interior
from nautilus.codegen.to_threads.vector_accesses import VectorLoop, async_copy, load_window
from nautilus.instructions import ASYNC_BYTES, VECTOR_BYTES, Via
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import (
    TRUE,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    conjuncts,
    less,
    reads,
    select,
)
from nautilus.lang.sema.guards import within
from nautilus.schedule.rewrite.mask_bounds import without_shortcuts


def _combined(combine: str, total: Expr, term: Expr) -> Expr:
    """Adds a term to a total, with a fused multiply-add where that applies."""
    if combine == "add" and total.dtype.is_float and isinstance(term, Op) and term.name == "mul":
        return Op("fma", (*term.args, total), total.dtype)
    return Op(combine, (total, term), total.dtype)


def uniform(expr: Expr, frame: ThreadFrame, digits: Iterable[Var] = ()) -> Expr:
    """Lowers a value outside any step, such as a loop's bound: simplifies it, and turns subscripts into offsets.

    It may vary with some `digits` of the thread's number.
    """
    ranges = frame.ranges() | {digit.name: frame.intervals[digit.name] for digit in digits}
    return _addressed(ranges.simplify(expr), {}, frame, ranges)


def walk_elements(step: Step, frame: ThreadFrame) -> list[Statement]:
    """Lowers a step. One with costly masks gets two versions, for interior tiles and for those at an edge."""
    if found := interior(step, frame.kernel, frame.ranges()):
        condition, inside = uniform(found[0], frame), _walk(found[1], frame)
        if condition is TRUE:
            return inside
        return [If(condition, tuple(inside), tuple(_walk(at_edge(step, found[0], frame.ranges()), frame)))]
    return _walk(step, frame)


def _walk(step: Step, frame: ThreadFrame) -> list[Statement]:
    """Lowers one version of a step, with the widest accesses that its layout allows."""
    assert step.layout is not None
    spread = ThreadLoops(step, step.layout, frame)
    mask, is_needed = _padding_guards(step, frame)
    value = without_divisions(
        step.value, [step.axes[digit.axis].name for digit in step.layout if not digit.lane and digit.extent > 1]
    )
    safe = dict.fromkeys(_always_evaluated(spread.at(value)), spread.at(is_needed))
    value = select(is_needed, value, Const(0, value.dtype))
    value = _combined(step.combine, step.target, value) if isinstance(step, Reduce) and not step.is_atomic else value
    owner = TRUE if frame.kernel.tiles[step.target.tensor].layout is not None else frame.is_owner(step.layout)
    mask = spread.at(all_of([owner, mask]))
    value = spread.at(value)
    safe |= dict.fromkeys(_always_evaluated(value), TRUE)
    mask, value = _addressed(mask, {}, frame, spread.ranges), _addressed(value, safe, frame, spread.ranges)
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
    if last and last.name not in mask.free and (pieces := load_window(target, value, last, spread)):
        return nest(spread.loops[:-1], mask, pieces)
    count = math.gcd(int(spread.intervals[last.name][1]) + 1, VECTOR_BYTES) if last else 1
    while last and count > 1:
        vectors = VectorLoop(spread, last, count)
        if vectors.lane.name not in vectors.cut(mask).free:
            body = vectors.statements(Address(target.array, vectors.cut(target.offset)), vectors.cut(value), is_async)
            if body:
                return streaming_nest(
                    without_trivial([*spread.loops[:-1], vectors.outer]), vectors.cut(mask), body, spread
                )
            break
        count //= 2
    if is_async and isinstance(value, Read) and frame.arrays[target.array].dtype.bytes >= ASYNC_BYTES:
        return nest(spread.loops, mask, [async_copy(target, value, frame.arrays[target.array].dtype.bytes)])
    return streaming_nest(spread.loops, mask, [Store(target, value)], spread)


def _padding_guards(step: Step, frame: ThreadFrame) -> tuple[Expr, Expr]:
    """Guards the points at which a layout runs past the ends of a step's axes.

    Returns the step's mask, and a condition outside which the value is 0. Registers that only pad a tile are written
    all the same, because under a mask they would stay live for ever.
    """
    tiles, tests, zeros = frame.kernel.tiles, [], []
    target = tiles[step.target.tensor]
    for at, axis in enumerate(step.axes):
        test, variable = less(Var(axis.name), axis.extent), Var(axis.name)
        span = span_along(step.layout or (), at)
        where = step.target.args.index(variable) if variable in step.target.args else None
        has_room = span_along(target.layout or (), where) >= span
        reads_memory = any(axis.name in read.free and tiles[read.tensor].layout is None for read in sources(step))
        may_write_padding = has_room and (isinstance(step, Map) or not reads_memory) and target.dtype.kind != "pair"
        if span > axis.extent and not may_write_padding:
            tests.append(test)
        elif span > axis.extent and reads_memory:
            zeros.append(test)
    return all_of([*tests, step.mask]), all_of(zeros)


def _always_evaluated(root: Expr) -> set[Expr]:
    """The nodes that read a tensor, and that no `select`, `and` or `or` can skip."""
    seen, stack = set(), [root]
    while stack:
        node = stack.pop()
        if node not in seen and node.tensors:
            seen.add(node)
            stack += node.args[:1] if isinstance(node, Op) and node.name in ("select", "and", "or") else node.args
    return seen


def _addressed(root: Expr, safe: Mapping[Expr, Expr], frame: ThreadFrame, ranges: Ranges) -> Expr:
    """Turns subscripts into offsets, and guards each read by its condition in `safe`, or else by its tile's bounds."""
    root, tiles, simplify = without_shortcuts(root), frame.kernel.tiles, ranges.simplify
    done: dict[Expr, Expr] = {}
    for read in reads(root):
        tile, subscripts = tiles[read.tensor], [_replaced(arg, done) for arg in read.args]
        inside: Expr = TRUE
        if safe.get(read) is not TRUE and tile.layout is None:
            inside = simplify(within(subscripts[: len(tile.shape)], tile.shape))
            inside = inside if inside is TRUE else safe.get(read, inside)
        guard = () if inside is TRUE else (inside, Const(0, read.dtype))
        done[read] = Read(read.tensor, (simplify(offset(tile, subscripts)), *guard), read.dtype)
    return _replaced(root, done)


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
