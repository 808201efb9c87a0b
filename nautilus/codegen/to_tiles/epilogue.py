"""A staged write as steps: results go to a tile first, and from there to global memory in wide pieces."""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Map, Node, SerialLoop, Tile, expand
from nautilus.codegen.to_tiles.tile_table import TileTable, axes_of
from nautilus.instructions import Via
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Read, Var, all_of, substitute
from nautilus.schedule.plan.caches import points
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.plan import Cache, Member, MemorySpace, StagedWrite
from nautilus.schedule.plan.staged_writes import filling_loops
from nautilus.schedule.rewrite.mask_bounds import for_every, negation


def into_staging(
    value: Expr, staged: StagedWrite, member: Member, axes: tuple[Axis, ...], mask: Expr, tiles: TileTable
) -> list[Node]:
    """The steps that put a member's results into its staging cache."""
    place = _place_of_result(staged, tiles)
    if staged.is_full:
        # Results beyond the tensor's end are never stored, so they may be anything. Under a mask they would be
        # branches, and their registers would stay live from tile to tile.
        value, mask = tiles.guarded(value), TRUE
    if staged.cache.space == MemorySpace.SHARED or member.stage.reducer is None:
        return [Map(place, value, axes, mask)]
    # An accumulator cannot change its layout, so this tile passes results to the threads that store them.
    finished = tiles.local(member.name, "finished", value.dtype, axes, MemorySpace.CHIP)
    return [Map(finished, value, axes, mask), Map(place, finished, axes, mask)]


def _place_of_result(staged: StagedWrite, tiles: TileTable) -> Read:
    return tiles.in_cache(staged.cache, list(map(Footprint.count, staged.cache.region, staged.subscripts)))


def out_of_staging(
    body: Sequence[Node], staged: StagedWrite, member: Member, mask: Expr, tiles: TileTable
) -> list[Node]:
    """Adds to `body`, which fills a staging cache where `mask` holds, the steps that empty it."""
    cache = staged.cache
    buffer, axes = tiles.plan.buffer_of(member.name), axes_of(filling_loops(member, cache), member)
    private = tuple(axis for axis in axes if axis.name in {loop.id for loop in cache.private})

    def in_memory(subscripts: Sequence[Expr]) -> Read:
        return tiles.in_memory(buffer, map(tiles.looked_up, subscripts))

    if not staged.is_full:
        free = tuple(x if x in private else x.unbound() for x in axes)
        return [*body, Map(in_memory(member.subscripts), _place_of_result(staged, tiles), free, mask, cache.via)]
    target = in_memory(cache.gather.in_tensor(points(cache)) if cache.gather else points(cache))
    own = (*private, *(Axis(*digit) for digit in cache.digits))
    stores = [Map(target, tiles.in_cache(cache, cache.counts), own, tiles.holds(target), cache.via)]
    if member.stage.interleaving and not member.stage.interleaving.phases:
        stores = _only_rows(stores[0], staged, member, tiles)
    if cache.region and staged.width < cache.region[-1].extent:
        return _in_pieces(body, stores, cache, staged.width, tiles)
    return [*body, *stores]


def _only_rows(store: Map, staged: StagedWrite, member: Member, tiles: TileTable) -> list[Map]:
    """Masks a store to skip the padding in a tile of rows. TMA cannot, so threads store tiles that have any."""
    assert member.stage.interleaving is not None
    cache, place = staged.cache, member.stage.axes[1].name
    along = (at for at, subscript in enumerate(member.stage.result_subscripts) if place in subscript.free)
    axis = cache.gather.axis if cache.gather else next(along)
    indices = {**member.indices, place: points(cache)[axis] - staged.subscripts[axis] + member.indices[place]}
    indices[place] = tiles.plan.ranges.simplify(indices[place])
    is_row = tiles.looked_up(substitute(member.stage.interleaving.where, indices))
    by_threads = replace(store, mask=all_of([is_row, store.mask]), via=Via.LOAD)
    if store.via != Via.TMA:
        return [by_threads]
    is_full = for_every(is_row, {axis.name for axis in store.axes}, tiles.plan.ranges)
    return [replace(store, mask=is_full), replace(by_threads, mask=all_of([negation(is_full), by_threads.mask]))]


def _in_pieces(body: Sequence[Node], stores: Sequence[Map], cache: Cache, width: int, tiles: TileTable) -> list[Node]:
    """Keeps the results in registers, and passes them through a narrow tile one piece after another."""
    store = stores[0]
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
    out = (replace(x, target=target, value=narrow, axes=axes, mask=substitute(x.mask, shift)) for x in stores)
    pieces = SerialLoop(piece.name, Const(whole.extent // width), (Map(narrow, rounded, axes, TRUE), *out), unroll=True)
    return [*expand(body, hold), pieces]
