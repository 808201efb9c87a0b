"""Arranges the tiles in shared memory that no instruction has arranged: the order of axes follows their readers."""

from dataclasses import replace

from nautilus.codegen.cuda.smem_descriptors import SWIZZLES
from nautilus.codegen.ir.tile import Digit, Map, Node, SharedLayout, Step, Tile, TileKernel, expand, sources, steps
from nautilus.codegen.passes.coalesce import coalesced
from nautilus.errors import ScheduleError
from nautilus.instructions import ASYNC_BYTES, VECTOR_BYTES, WARP
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import ONE, Read, Var, as_int


def arrange_shared(kernel: TileKernel) -> TileKernel:
    all_steps = steps(kernel.body)
    unarranged = [tile for tile in kernel.tiles.values() if tile.space == "shared" and tile.shared_layout is None]
    kernel = kernel.with_tiles(
        replace(tile, shared_layout=_arrangement(tile, all_steps, kernel)) for tile in unarranged
    )

    def narrow(node: Node) -> list[Node]:
        """cp.async cannot take a vector apart, so one that transposes copies single elements."""
        if isinstance(node, Map) and node.via == "async":
            tile = kernel.tiles[node.target.tensor]
            if tile.shared_layout and tile.shared_layout.order[-1:] != _order_in_memory(tile, node, kernel)[-1:]:
                return [replace(node, layout=coalesced(node, kernel.tiles, kernel.config.threads, vectors=False))]
        return [node]

    return replace(kernel, body=expand(kernel.body, narrow))


def _order_in_memory(tile: Tile, copy: Step | None, kernel: TileKernel) -> tuple[int, ...]:
    """The order of the tensor at the other end of a copy, if that is in global memory."""
    ends = [kernel.tiles[access.tensor] for access in (copy.target, *sources(copy))] if copy else []
    view = next((end.view for end in ends if end.view and len(end.shape) == len(tile.shape)), None)
    if view is None:
        return tuple(range(len(tile.shape)))
    distance = [abs(as_int(stride) or 2**62) if stride is not ONE else 0 for stride in view.strides]
    return tuple(sorted(range(len(tile.shape)), key=lambda axis: (-distance[axis], axis)))


def _axis_moved(access: Read, step: Step, digit: Digit) -> tuple[int, int] | None:
    """The axis of the tile along which a digit of the step moves, and how far."""
    variable = Var(step.axes[digit.axis].name)
    moves = [(at, linear(subscript).terms.get(variable, 0) * digit.scale) for at, subscript in enumerate(access.args)]
    return next((move for move in moves if move[1]), None)


def _arrangement(tile: Tile, all_steps: list[Step], kernel: TileKernel) -> SharedLayout:
    readers = [(step, read) for step in all_steps for read in sources(step) if read.tensor == tile.name]
    writers = [(step, step.target) for step in all_steps if step.target.tensor == tile.name]
    copies = [step for step, _ in (*writers, *readers) if isinstance(step, Map) and step.via]
    copy = next((s for s in copies if any(kernel.tiles[x.tensor].view for x in (s.target, *sources(s)))), None)
    order = _order_in_memory(tile, copy, kernel)
    if not order:
        return SharedLayout(())
    via, is_staged = (copy.via, copy.target.tensor != tile.name) if copy else ("", False)
    may_transpose = via in ("load", "") or (via == "async" and tile.dtype.bytes >= ASYNC_BYTES)
    if may_transpose and not is_staged:
        fast = next((axis for step, read in readers if (axis := _vector_axis(read, step)) is not None), order[-1])
        order = (*(axis for axis in order if axis != fast), fast)
    row = tile.extents[order[-1]] * tile.dtype.bytes
    if tile.swizzle and row % tile.swizzle:
        message = f"rows of {row} bytes cannot take a swizzle of {tile.swizzle}"
        raise ScheduleError(message, tile.span, "the swizzle must divide the row")
    if tile.swizzle or tile.pad is not None:
        if via == "async" and (tile.pad or 0) * tile.dtype.bytes % ASYNC_BYTES:
            raise ScheduleError(f"with via=async, the pad must be a multiple of {ASYNC_BYTES} bytes", tile.span)
        return SharedLayout(order, tile.pad or 0, tile.swizzle or 0)
    crosses = any(_crosses_rows(access, step, order[-1], tile) for step, access in (*readers, *writers))
    if via == "tma":
        return SharedLayout(
            order, swizzle=next((n for n in SWIZZLES if row % n == 0), 0) if is_staged or crosses else 0
        )
    is_vectorized = any(_vector_axis(read, step) == order[-1] for step, read in readers)
    if is_vectorized and row % VECTOR_BYTES and row > VECTOR_BYTES and not is_staged:  # so that each row is aligned
        return SharedLayout(order, pad=-row % VECTOR_BYTES // tile.dtype.bytes)
    is_padded = crosses and row % (2 * VECTOR_BYTES) == 0
    return SharedLayout(order, pad=VECTOR_BYTES // tile.dtype.bytes * is_padded)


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
