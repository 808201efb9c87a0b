"""A scatter as steps: each term is added to its own total by an atomic instruction."""

from collections.abc import Iterator, Sequence

from nautilus.codegen.ir.tile import Axis, Map, Node, Reduce, Tile
from nautilus.codegen.to_tiles.accumulate import total_in_memory
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Expr, Op, Read, all_of, at_most, less, reads, select
from nautilus.schedule.plan.caches import points
from nautilus.schedule.plan.plan import Cache, Member, MemorySpace, StagedWrite
from nautilus.schedule.rewrite.computation import Scatter


def scatter_terms(member: Member, axes: tuple[Axis, ...], mask: Expr, tiles: TileTable) -> Iterator[Node]:
    """The steps for a tile of terms. Subscripts and terms are loaded as tiles first, which allows wide accesses."""
    scatter, staged = _scatter(member), tiles.plan.staged.get(member.name)
    kept = all_of([mask, tiles.resolve(scatter.where, member)])

    def loaded(role: str, value: Expr) -> Map:
        tile = tiles.local(member.name, role, value.dtype.carrier, axes, MemorySpace.CHIP)
        return Map(tile, select(kept, value, Const(0, value.dtype)), axes)

    subscripts, tests = [], [kept]
    for axis, subscript in zip(scatter.axes, scatter.subscripts, strict=True):
        value = tiles.resolve(subscript, member)
        if value.tensors:
            narrow = value.args[0] if isinstance(value, Op) and value.name == "promote" else value
            yield (load := loaded(axis.name, narrow))
            value = load.target if load.target.dtype == I64 else Op("promote", (load.target,), I64)
        subscripts.append(value)
        tests += [at_most(axis.lo, value), less(value, axis.hi)]
    inside, term = tiles.plan.ranges.simplify(all_of(tests)), tiles.resolve(member.stage.value, member)
    gathers = any(subscript.tensors for read in reads(term) for subscript in read.args)
    if term.tensors and term.dtype.kind != "pair" and not gathers:
        yield (load := loaded("terms", term))
        term = load.target
    if staged:
        counts = [part.count(subscript) for part, subscript in zip(staged.cache.region, subscripts, strict=True)]
        target = _in_shared(staged.cache, counts, member, tiles)
    else:
        target = total_in_memory(member, subscripts, tiles)
    yield Reduce(target, scatter.combine, term, axes, inside, is_atomic=True)


def through_shared(body: Sequence[Node], staged: StagedWrite, member: Member, tiles: TileTable) -> list[Node]:
    """Lets a block keep totals of its own while `body` runs, and then adds them to those of all."""
    scatter, cache = _scatter(member), staged.cache
    own, total = _in_shared(cache, cache.counts, member, tiles), total_in_memory(member, points(cache), tiles)
    axes = tuple(Axis(*digit) for digit in cache.digits)
    flush = Reduce(total, scatter.combine, own, axes, tiles.holds(total), is_atomic=True)
    return [Map(own, scatter.start, axes), *body, flush]


def _scatter(member: Member) -> Scatter:
    assert member.stage.scatter is not None
    return member.stage.scatter


def _in_shared(cache: Cache, counts: Sequence[Expr], member: Member, tiles: TileTable) -> Read:
    shape, dtype = tuple(Const(part.extent) for part in cache.region), _scatter(member).start.dtype.carrier
    return tiles.at(Tile(cache.name, dtype, shape, MemorySpace.SHARED, tensor=member.name, span=cache.span), counts)
