"""The end of a step of a carried recurrence: histories and samples take in the new values of their sources."""

from nautilus.codegen.ir.tile import Map, Node, SerialLoop
from nautilus.codegen.to_tiles.tile_table import TileTable, axes_of
from nautilus.lang.ir.expr import ZERO, Const, Expr, Read, Var, all_of
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.recurrences.editing import with_item
from nautilus.schedule.recurrences.forms import History, Sample


def at_this_step(kept: History | Sample, member: Member, tiles: TileTable) -> Read:
    """The element of its source that a history or a sample copies in the current step."""
    return tiles.in_stage(tiles.plan.members[kept.source], with_item(member.counts, kept.time, ZERO))


def remember_step(member: Member, root: Member, tiles: TileTable) -> list[Node]:
    """The steps that add a source's tile to its history. Older steps first move up, unless the history is a ring."""
    history, ranges = member.carry, tiles.plan.ranges
    assert isinstance(history, History) and root.recurrences is not None
    along, length = member.stage.axes[history.time].name, member.region[history.time].extent
    time_loops = member.nest.digits_of(along)
    axes = axes_of((loop for loop in (*member.serial, *member.tile_loops) if loop not in time_loops), member)
    own = [tail for tail in member.nest.tails if tail.free.isdisjoint(loop.id for loop in time_loops)]
    mask = ranges.simplify(all_of([*root.time_tails, *own]))
    now = root.indices[root.recurrences.index] // root.recurrences.span

    def at(place: Expr) -> Map:
        source = at_this_step(history, member, tiles)
        return Map(tiles.in_stage(member, with_item(member.counts, history.time, place)), source, axes, mask)

    if history.is_ring:
        return [at(now % length)]
    name = f"{member.name}.age"
    age = (ranges | {name: (0, length - 2)}).simplify(Var(name))
    older = Map(at(Const(length - 1) - age).target, at(Const(length - 2) - age).target, axes, mask)
    return [SerialLoop(name, Const(length - 1), (older,), unroll=True), at(ZERO)] if length > 1 else [at(ZERO)]
