"""How a matmul's tile is shared out among threads, warps or warpgroups."""

import math

from nautilus.instructions import BANK_BYTES, MATRIX_ROWS, VECTOR_BYTES, WARP, WARPGROUP
from nautilus.lang.ir.dtypes import F64
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.rules.context import THREADS, Context
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.matmul_tile import COLUMNS_FOR_ONE_GROUP, shares_columns
from nautilus.schedule.rules.pick_mma import Contraction
from nautilus.targets import SCHEDULERS

_LANES = (4, 8)  # a warp's threads along rows and columns: each of its reads of shared memory is then one pass
_THREAD_SIDES = (1, 2, 4, 8, 16)
#: The rows and columns of a thread's tile. A key is the least that the block's results, divided by THREADS, must be.
_THREAD_TILES = {96: (8, 16), 32: (8, 8), 8: (4, 4), 0: (2, 4)}
_THREE_VECTORS = 12  # elements; a side that is a multiple of this gets it in place of the longest power of two
_WARP_SIDES = (16, 32, 64)
_WARP_SIDE = 64  # 64 x 64 results take half a warp's registers; a tile with room for too few has half that side
_MOST_WARPGROUPS = 3  # that compute; more would have too few registers, so each then takes two instructions' rows


def lay_out_threads(
    draft: StageDraft, context: Context, found: Contraction, is_chained: bool
) -> tuple[list[Loop], list[Loop]]:
    """Binds loops of the tile, or leaves a number of threads. Returns the bound loops, and those that are walked."""
    if not found.unit.is_tensor_core and not draft.is_threaded:
        return _for_threads(draft, context, found, draft.name if is_chained else context.root_of(draft.name))
    if found.unit.threads == WARP and is_chained and context.is_wide(draft.name):
        _warps_along_columns(draft, found)
    elif found.unit.threads == WARP and is_chained:
        _warps_along_rows(draft, context, found)
    elif found.unit.threads == WARP and not draft.is_threaded:
        _for_warps(draft, context, found)
    elif found.unit.threads == WARPGROUP and not draft.is_threaded:
        _for_warpgroups(draft, context, found)
    return draft.thread_loops, [loop for index in found.tiled for loop in draft.inner(index) if not loop.is_bound]


def _for_threads(draft: StageDraft, context: Context, found: Contraction, hole: str) -> tuple[list[Loop], list[Loop]]:
    """Gives each thread runs of neighbours, a vector long, with the runs of a warp side by side."""
    sizes = list(map(draft.tile_size, found.tiled_sides))
    defaults = next(tile for least, tile in _THREAD_TILES.items() if math.prod(sizes) // THREADS >= least)
    run = VECTOR_BYTES // max(draft.stage.value.dtype.carrier.bytes, BANK_BYTES)
    lanes, warps, walked = list[Loop](), list[Loop](), list[Loop]()
    for side, name, size, across, default in zip(
        found.tiled_sides, ("rows", "columns"), sizes, _LANES, defaults, strict=True
    ):
        count = context.chooser.pick(f"{hole}.thread_{name}", _THREAD_SIDES, default)
        count = math.gcd(_THREE_VECTORS if count == _THREAD_SIDES[-1] and size % _THREE_VECTORS == 0 else count, size)
        vector, in_warp, runs, rest = draft.carve(side[0], (min(count, run), across, max(count // run, 1)), "vlrw")
        for index in side[1:]:
            more, above = draft.carve(index, (max(count // size_of([*vector, *runs]), 1),), "rw")
            runs, rest = more + runs, above + rest
        lanes, warps, walked = lanes + in_warp, warps + rest, walked + runs + vector
    draft.bind([*warps, *lanes], Level.THREAD)
    context.hints(draft.name).thread_results = size_of(walked)
    return [*warps, *lanes], walked


def _warps_along_rows(draft: StageDraft, context: Context, found: Contraction) -> None:
    """Lets warps split only the rows, so that one matmul's results are the next one's operand where they are."""
    root, rows, least = context.root_of(draft.name), draft.tile_size(found.tiled_sides[0]), found.unit.rows
    usual = 2 * least if context.kernels[root].has_tall_warps else least
    warps = rows // context.chooser.pick(f"{root}.warp_rows", (least, 2 * least), usual) if rows > least else SCHEDULERS
    context.kernels[root].threads = max(context.kernels[root].threads, max(warps, 1) * WARP)


def _warps_along_columns(draft: StageDraft, found: Contraction) -> None:
    """Lets warps split the columns, where the registers of one could not hold a row."""
    size = draft.tile_size([found.column])
    draft.bind(draft.carve(found.column, (size // math.gcd(size // found.least[1], SCHEDULERS),), "fw")[1], Level.WARP)


def _for_warps(draft: StageDraft, context: Context, found: Contraction) -> None:
    """Gives each warp a box of the tile."""
    root, bound = context.root_of(draft.name), list[Loop]()
    is_small = draft.tile_size(found.tiled) < SCHEDULERS * _WARP_SIDE**2
    for side, name, least in zip(found.tiled_sides, ("rows", "columns"), found.least, strict=False):
        extent = draft.tile_size(side)
        is_halved = (is_small and extent < 2 * _WARP_SIDE) or (name == "columns" and draft.stage.value.dtype == F64)
        size = context.chooser.pick(f"{root}.warp_{name}", _WARP_SIDES, _WARP_SIDE // 2 if is_halved else _WARP_SIDE)
        if not extent > math.gcd(size, extent) >= least:
            continue
        for index in side:
            own, rest = draft.carve(index, (size,), "fw")
            size, bound = size // size_of(own), bound + rest
    draft.bind(bound, Level.WARP)


def _for_warpgroups(draft: StageDraft, context: Context, found: Contraction) -> None:
    """Lets warpgroups split the rows; or two of them the columns, if those are many and the rows few."""
    rows, columns = found.tiled_sides
    long = {index: size for index in columns if (size := draft.tile_size([index])) > 1}
    is_single = context.hints(draft.name).overlaps_epilogues
    is_shared = math.prod(long.values()) > COLUMNS_FOR_ONE_GROUP and shares_columns(found, draft.name, context)
    if long and ((is_shared and not is_single) or context.is_wide(draft.name)):
        index, size = list(long.items())[-1]
        if size % (2 if len(long) > 1 else 2 * MATRIX_ROWS) == 0:
            draft.bind(draft.carve(index, (size // 2,), "fw")[1], Level.WARPGROUP)
            return
    root, height, least = context.root_of(draft.name), draft.tile_size(rows), found.unit.rows
    usual = least if height <= _MOST_WARPGROUPS * least and not is_single else 2 * least
    each = context.chooser.pick(f"{root}.group_rows", (least, 2 * least), usual)
    context.kernels[root].threads = max(context.kernels[root].threads, max(height // each, 1) * WARPGROUP)
