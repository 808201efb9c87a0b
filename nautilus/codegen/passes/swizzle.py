"""Orders, pads or swizzles the tiles in shared memory that no instruction has laid out, to suit their readers."""

from dataclasses import replace

from nautilus.codegen.ir.tile import (
    Digit,
    Map,
    Node,
    SharedLayout,
    Step,
    Tile,
    TileKernel,
    copied,
    expand,
    sources,
    steps,
)
from nautilus.codegen.passes.coalesce import coalesced
from nautilus.instructions import SWIZZLES, VECTOR_BYTES, WARP, Via
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import ONE, Read, Var, as_int
from nautilus.schedule.plan.caches import may_transpose
from nautilus.schedule.plan.copies import TMA_BOX
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.schedule.problem import DYNAMIC_STRIDE


def swizzle_shared_tiles(kernel: TileKernel) -> TileKernel:
    """Gives each such tile a layout with few bank conflicts, and narrows the copies that must now transpose."""
    all_steps = steps(kernel.body)
    unarranged = [
        tile for tile in kernel.tiles.values() if tile.space == MemorySpace.SHARED and tile.shared_layout is None
    ]
    kernel = kernel.with_tiles(
        replace(tile, shared_layout=_shared_layout(tile, all_steps, kernel)) for tile in unarranged
    )

    def narrow(node: Node) -> list[Node]:
        """Makes a cp.async that transposes copy single elements, for it cannot take a vector apart."""
        if isinstance(node, Map) and node.via == Via.ASYNC:
            tile = kernel.tiles[node.target.tensor]
            if tile.shared_layout and tile.shared_layout.order[-1:] != _order_in_memory(tile, node, kernel)[-1:]:
                return [replace(node, layout=coalesced(node, kernel.tiles, kernel.config.threads, vectors=False))]
        return [node]

    return replace(kernel, body=expand(kernel.body, narrow))


def _order_in_memory(tile: Tile, copy: Step | None, kernel: TileKernel) -> tuple[int, ...]:
    """The order of the tensor at the other end of a copy, if that is in global memory."""
    ends = [kernel.tiles[access.tensor] for access in (copy.target, copied(copy)) if access] if copy else []
    view = next((end.view for end in ends if end.view and len(end.shape) == len(tile.shape)), None)
    if view is None:
        return tuple(range(len(tile.shape)))
    distance = [abs(as_int(stride) or DYNAMIC_STRIDE) if stride is not ONE else 0 for stride in view.strides]
    return tuple(sorted(range(len(tile.shape)), key=lambda axis: (-distance[axis], axis)))


def _axis_moved(access: Read, step: Step, digit: Digit) -> tuple[int, int] | None:
    """The axis of the tile along which a digit of the step moves, and how far."""
    variable = Var(step.axes[digit.axis].name)
    moves = [(at, linear(subscript).terms.get(variable, 0) * digit.scale) for at, subscript in enumerate(access.args)]
    return next((move for move in moves if move[1]), None)


def _shared_layout(tile: Tile, all_steps: list[Step], kernel: TileKernel) -> SharedLayout:
    """The order of a tile's axes, and the padding or the swizzle of its rows."""
    if not tile.shape:
        return SharedLayout(())
    readers = [(step, read) for step in all_steps for read in sources(step) if read.tensor == tile.name]
    writers = [(step, step.target) for step in all_steps if step.target.tensor == tile.name]
    copy = next((step for step, _ in (*writers, *readers) if _is_global_copy(step, kernel)), None)
    via, is_staged = (copy.via, copy.target.tensor != tile.name) if copy else (None, False)
    order, consumers = _order_in_memory(tile, copy, kernel), [] if is_staged else readers
    if may_transpose(via, tile.dtype.bytes):
        order = _transposed(order, tile, consumers)
    if is_staged:
        order = _lanes_innermost(order, writers)
    if tile.swizzle or tile.pad is not None:
        return SharedLayout(order, tile.pad or 0, tile.swizzle or 0)
    crosses = any(_crosses_rows(access, step, order[-1], tile) for step, access in (*readers, *writers))
    if via == Via.TMA:
        needs_one = is_staged or crosses or tile.extents[order[-1]] > TMA_BOX
        return SharedLayout(order, swizzle=_widest_swizzle(tile, order[-1]) if needs_one else 0)
    return SharedLayout(order, pad=_padding(tile, order[-1], consumers, crosses))


def _is_global_copy(step: Step, kernel: TileKernel) -> bool:
    return bool(step.via) and any(kernel.tiles[access.tensor].view for access in (step.target, *sources(step)))


def _widest_swizzle(tile: Tile, fast: int) -> int:
    return next((width for width in SWIZZLES if tile.extents[fast] * tile.dtype.bytes % width == 0), 0)


def _padding(tile: Tile, fast: int, readers: list[tuple[Step, Read]], crosses_rows: bool) -> int:
    """The elements to leave after each row."""
    row = tile.extents[fast] * tile.dtype.bytes
    is_vectorized = any(_vector_axis(read, step) == fast for step, read in readers)
    if is_vectorized and row % VECTOR_BYTES and row > VECTOR_BYTES:  # so that each row is aligned
        return -row % VECTOR_BYTES // tile.dtype.bytes
    if crosses_rows and row % (2 * VECTOR_BYTES) == 0:  # an odd number of vectors spreads a column over the banks
        return VECTOR_BYTES // tile.dtype.bytes
    return 0


def _transposed(order: tuple[int, ...], tile: Tile, readers: list[tuple[Step, Read]]) -> tuple[int, ...]:
    """Makes contiguous the axis along which a reader takes vectors, if the swizzle that was asked for allows."""
    wanted = [axis for step, read in readers if (axis := _vector_axis(read, step)) is not None][:1]
    fitting = (x for x in (*wanted, *reversed(order)) if tile.extents[x] * tile.dtype.bytes % (tile.swizzle or 1) == 0)
    fast = next(fitting)
    return (*(axis for axis in order if axis != fast), fast)


def _lanes_innermost(order: tuple[int, ...], writers: list[tuple[Step, Read]]) -> tuple[int, ...]:
    """Reorders axes so that the rows that a warp writes at once are neighbours, and so lie in different banks."""
    *slow, fast = order
    lanes = [(step, place, x) for step, place in writers for x in step.layout or () if 0 < x.lane < WARP]
    across = {move[0] for step, place, digit in lanes if (move := _axis_moved(place, step, digit))}
    return (*(axis for axis in slow if axis not in across), *(axis for axis in slow if axis in across), fast)


def _vector_axis(read: Read, step: Step) -> int | None:
    """The axis along which one thread reads neighbours, so that it can take them in one access."""
    for digit in reversed([digit for digit in step.layout or () if not digit.lane]):
        if move := _axis_moved(read, step, digit):
            return move[0] if move[1] == 1 and digit.extent % 2 == 0 else None
    return None


def _crosses_rows(access: Read, step: Step, fast: int, tile: Tile) -> bool:
    """Whether the threads of a warp go from row to row without covering the rows, and so meet in the same banks."""
    layout = step.layout or ()
    moves = [(d, move[0]) for d in layout if d.lane < WARP and (move := _axis_moved(access, step, d))]
    covered = max((d.scale * d.extent for d, axis in moves if d.lane and axis == fast), default=1)
    is_transposed = any(d.lane == 1 and axis != fast for d, axis in moves)
    return any(d.lane and axis != fast for d, axis in moves) and (is_transposed or covered < tile.extents[fast])
