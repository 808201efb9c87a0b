"""Merges of partial results, as one thread sees them: by shuffles, through shared memory, and across a cluster."""

from collections.abc import Iterable
from functools import reduce

from nautilus.codegen.ir.layout import threads_used
from nautilus.codegen.ir.thread import Address, Call, For, Statement, Store, nest
from nautilus.codegen.ir.tile import Digit, Sync, SyncKind
from nautilus.codegen.passes.resources import scratch_name, scratch_size
from nautilus.codegen.passes.shuffles import across_warps, shuffle_masks
from nautilus.codegen.to_threads.frame import ThreadFrame, without_trivial
from nautilus.lang.ir.expr import ONE, TRUE, ZERO, Const, Expr, Op, Read, Var


def _number(digits: Iterable[Digit], frame: ThreadFrame) -> Expr:
    """Numbers the threads that differ in these digits."""
    number: Expr = ZERO
    for digit in sorted(digits, key=lambda digit: -digit.lane):
        number = number * digit.extent + frame.digit(digit)
    return number


def merge_threads(merge: Sync, frame: ThreadFrame) -> list[Statement]:
    """Combines the threads' parts of each result. Every thread that had a part gets the whole, with the same bits."""
    tile = frame.kernel.tiles[merge.places[0].tensor]
    size, dtype, register = frame.arrays[tile.name].size, tile.dtype, Var("$r")
    frame.note({register.name: (0, size - 1)})
    own = Read(tile.name, (register,), dtype)
    rounds = []
    for mask in shuffle_masks(merge.digits, frame.threads):
        other = Op("shuffle_xor", (own, Const(mask)), dtype)
        # The shuffle goes first where a lazy operator would let a thread skip it.
        args = (other, own) if merge.subject in ("and", "or") else (own, other)
        rounds.append(Store(Address(tile.name, register), Op(merge.subject, args, dtype)))
    in_warp: list[Statement] = [For(register.name, Const(size), tuple(rounds))] if rounds else []
    return [*in_warp, *_merge_warps(merge, frame)]


def _merge_warps(merge: Sync, frame: ThreadFrame) -> list[Statement]:
    """Combines through shared memory the parts that the shuffles have left in different warps."""
    tile = frame.kernel.tiles[merge.places[0].tensor]
    size, dtype = frame.arrays[tile.name].size, tile.dtype
    remaining = across_warps(merge.digits, frame.threads)
    if not remaining:
        return []
    name, kept = scratch_name(merge), [digit for digit in tile.layout or () if digit.lane]
    cells = scratch_size(merge, tile, frame.threads)
    frame.add_scratch(name, dtype, cells)
    parts, holders = threads_used(remaining), threads_used(kept)
    batch = cells // (parts * holders)
    outer, inner, part = For("$round", Const(size // batch), ()), For("$b", Const(batch), ()), Var("$p")
    loops = {outer.name: size // batch, inner.name: batch, part.name: parts}
    simplify = frame.note({name: (0, extent - 1) for name, extent in loops.items()}).simplify
    place = Address(tile.name, simplify(Var(outer.name) * batch + Var(inner.name)))
    own = Read(tile.name, (place.offset,), dtype)

    def cell(number: Expr) -> Expr:
        return simplify((Var(inner.name) * parts + number) * holders + _number(kept, frame))

    write = Store(Address(name, cell(_number(remaining, frame))), own)
    add = Store(place, Op(merge.subject, (own, Read(name, (cell(part),), dtype)), dtype))
    gather: list[Statement] = [
        Store(place, Read(name, (cell(ZERO),), dtype)),
        For(part.name, Const(parts), (add,), start=ONE),
    ]
    body = [
        *nest(without_trivial([inner]), frame.is_owner((*kept, *remaining)), [write]),
        frame.barrier(),
        *nest(without_trivial([inner]), TRUE, gather),
        frame.barrier(),
    ]
    return nest(without_trivial([outer]), TRUE, body)


def exchange(sync: Sync, frame: ThreadFrame) -> list[Statement]:
    """Publishes a block's part in its own shared memory, or collects those of its cluster in order of rank."""
    tile, name = frame.kernel.tiles[sync.places[0].tensor], scratch_name(sync)
    size, blocks = frame.arrays[tile.name].size, frame.kernel.config.cluster
    kept = tuple(digit for digit in tile.layout or () if digit.lane)
    frame.add_scratch(name, tile.dtype, size * threads_used(kept))
    each, ranks = For("$r", Const(size), ()), For("$rank", Const(blocks), ())
    simplify = frame.note({each.name: (0, size - 1), ranks.name: (0, blocks - 1)}).simplify
    place = Address(tile.name, simplify(Var(each.name)))
    cell = Address(name, simplify(place.offset * threads_used(kept) + _number(kept, frame)))
    if sync.kind == SyncKind.PUBLISH:
        own = Read(tile.name, (place.offset,), tile.dtype)
        return nest(without_trivial([each]), frame.is_owner(kept), [Store(cell, own)])
    parts = frame.temporary(f"{tile.name}.theirs", tile.dtype, blocks)
    load = Store(Address(parts.array.name, Var(ranks.name)), Call("load_remote", (cell, Var(ranks.name))))
    values: list[Expr] = [Read(parts.array.name, (Const(rank),), tile.dtype) for rank in range(blocks)]
    total = reduce(lambda a, b: Op(sync.subject, (a, b), tile.dtype), values)
    return nest(without_trivial([each]), TRUE, [parts, *nest([ranks], TRUE, [load]), Store(place, total)])
