"""A staged write as steps: results go to a tile first, and from there to global memory in wide pieces."""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Map, Node, SerialLoop, Tile, expand
from nautilus.codegen.to_tiles.tile_table import TileTable, axes_of
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Read, Var, substitute
from nautilus.schedule.plan.caches import points
from nautilus.schedule.plan.plan import Cache, Member, MemorySpace, StagedWrite
from nautilus.schedule.plan.staged_writes import filling_loops


def into_staging(
    value: Expr, staged: StagedWrite, member: Member, axes: tuple[Axis, ...], mask: Expr, tiles: TileTable
) -> list[Node]:
    """The steps that put a member's results into its staging cache."""
    place = _place_of_result(staged.cache, member, tiles)
    if staged.is_full:
        # Results beyond the tensor's end are never stored, so they may be anything. Under a mask they would be
        # branches, and their registers would stay live from tile to tile.
        value, mask = tiles.guarded(value), TRUE
    if staged.cache.space == MemorySpace.SHARED or member.stage.reducer is None:
        return [Map(place, value, axes, mask)]
    # An accumulator cannot change its layout, so this tile passes results to the threads that store them.
    finished = tiles.local(member.name, "finished", value.dtype, axes, MemorySpace.CHIP)
    return [Map(finished, value, axes, mask), Map(place, finished, axes, mask)]


def _place_of_result(cache: Cache, member: Member, tiles: TileTable) -> Read:
    return tiles.in_cache(cache, [part.count(at) for part, at in zip(cache.region, member.subscripts, strict=True)])


def out_of_staging(
    body: Sequence[Node], staged: StagedWrite, member: Member, mask: Expr, tiles: TileTable
) -> list[Node]:
    """Adds to `body`, which fills a staging cache where `mask` holds, the steps that empty it."""
    cache = staged.cache
    buffer, axes = tiles.plan.buffer_of(member.name), axes_of(filling_loops(member, cache), member)
    private = tuple(axis for axis in axes if axis.name in {loop.id for loop in cache.private})
    if not staged.is_full:
        target, free = tiles.in_memory(buffer, member.subscripts), (x if x in private else x.unbound() for x in axes)
        return [*body, Map(target, _place_of_result(cache, member, tiles), tuple(free), mask, cache.via)]
    target, source = tiles.in_memory(buffer, points(cache)), tiles.in_cache(cache, cache.counts)
    store = Map(target, source, (*private, *(Axis(*digit) for digit in cache.digits)), tiles.holds(target), cache.via)
    if cache.region and staged.width < cache.region[-1].extent:
        return _in_pieces(body, store, cache, staged.width, tiles)
    return [*body, store]


def _in_pieces(body: Sequence[Node], store: Map, cache: Cache, width: int, tiles: TileTable) -> list[Node]:
    """Keeps the results in registers, and passes them through a narrow tile one piece after another."""
    staging, staged = tiles.tiles[cache.name], store.value
    assert isinstance(staged, Read)
    dtype = staging.dtype.carrier
    held = Tile(f"{cache.tensor}.result", dtype, staging.shape, MemorySpace.CHIP, tensor=cache.tensor, span=cache.span)

    def hold(node: Node) -> list[Node]:
        if not isinstance(node, Map) or node.target.tensor != cache.name:
            return [node]
        value = node.value
        if isinstance(value, Op) and value.name == "cast" and value.args[0].dtype.carrier == held.dtype:
            value = value.args[0]  # rounded on the way out, where two go in one instruction
        return [replace(node, target=tiles.at(held, node.target.args), value=value)]

    whole, piece = store.axes[-1], Var(f"{cache.name}.piece")
    column = Axis(f"{cache.name}.column", width)
    axes, shift = (*store.axes[:-1], column), {whole.name: piece * width + Var(column.name)}
    tiles.tiles[cache.name] = replace(staging, shape=(*staging.shape[:-1], Const(width)), slots=cache.depth)
    slot = [piece % cache.depth] if cache.depth > 1 else []
    narrow = staged.with_args((*staged.args[:-1], Var(column.name), *slot))
    result = substitute(tiles.at(held, staged.args), shift)
    rounded = result if held.dtype == staging.dtype else Op("cast", (result,), staging.dtype)
    target = store.target.with_args(tuple(substitute(arg, shift) for arg in store.target.args))
    out = replace(store, target=target, value=narrow, axes=axes, mask=substitute(store.mask, shift))
    pieces = SerialLoop(piece.name, Const(whole.extent // width), (Map(narrow, rounded, axes, TRUE), out), unroll=True)
    return [*expand(body, hold), pieces]
