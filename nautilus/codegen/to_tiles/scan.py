"""A scan as steps: one for each tile, and a total that is carried from tile to tile and from block to block."""

from nautilus.codegen.ir.tile import Axis, Map, Node, Reduce, Scan, SerialLoop, Sync, SyncKind, Tile
from nautilus.codegen.to_tiles.masks import Masks
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import Read, Var, all_of, as_int, conjuncts, less
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.plan import Member, MemorySpace
from nautilus.schedule.problem import View
from nautilus.schedule.rewrite.computation import extent_of


def scan_step(
    member: Member, total: Read, axes: tuple[Axis, ...], masks: Masks, only_totals: bool, tiles: TileTable
) -> Reduce:
    """The step that adds a tile's terms to the total, and unless `only_totals`, leaves the running values."""
    scan = member.stage.scan
    assert scan is not None
    value = tiles.resolve(member.stage.value, member)
    mask = all_of([masks.writes, masks.region, tiles.resolve(scan.where, member)])
    if only_totals:
        return Reduce(total, scan.combine, value, axes, mask)
    into, loops = tiles.local(member.name, "running", total.dtype, axes), member.tile_loops
    along = tuple(loops.index(loop) for loop in member.scanned if loop in loops)
    return Scan(
        total, scan.combine, value, axes, mask, into=into, start=scan.start, along=along, is_backward=scan.is_backward
    )


def with_carry(
    loops: list[Node],
    member: Member,
    total: Read,
    axes: tuple[Axis, ...],
    masks: Masks,
    only_totals: bool,
    tiles: TileTable,
) -> list[Node]:
    """Starts a scan's total before its loops: from the totals of the earlier blocks, if blocks share the scan."""
    scan, first, name = member.stage.scan, member.scanned[0], member.name
    assert scan is not None
    if first.level != Level.BLOCK:
        return [Map(total, scan.start, axes), *loops]
    others = [axis for axis in member.stage.axes if axis.name != scan.index]
    shape = (first.extent, *(simplify(extent_of(axis)) for axis in others))
    parts = Tile(f"{name}.parts", total.dtype.carrier, shape, MemorySpace.GLOBAL, View.dense(shape))
    row = [member.indices[axis.name] - axis.lo for axis in others]
    if only_totals:
        own, merge = tiles.at(parts, [first.var, *row]), Sync(SyncKind.MERGE, scan.combine, places=(total,))
        # The rows that only pad this block's tile may be another block's.
        along = {name for loop in member.scanned for name in loop.var.free}
        is_own = all_of([*(x for x in conjuncts(masks.writes) if x.free.isdisjoint(along)), tiles.holds(own)])
        return [Map(total, scan.start, axes), *loops, merge, Map(own, total, axes, is_own)]
    free, part = tuple(axis.unbound() for axis in axes), Var(f"{name}.part")
    earlier = tiles.local(name, "earlier", total.dtype, free)
    known = tiles.local(name, "first", total.dtype, free, MemorySpace.CHIP)
    theirs = tiles.at(parts, [part, *row])
    mask = all_of([less(first.var, part) if scan.is_backward else less(part, first.var), tiles.holds(theirs)])
    update: Node
    if count := as_int(first.extent):
        update = Reduce(earlier, scan.combine, theirs, (*free, Axis(part.name, count)), mask)
    else:
        update = SerialLoop(part.name, first.extent, (Reduce(earlier, scan.combine, theirs, free, mask),))
    merge = Sync(SyncKind.MERGE, scan.combine, places=(earlier,))
    return [Map(earlier, scan.start, free), update, merge, Map(known, earlier, free), Map(total, known, axes), *loops]
