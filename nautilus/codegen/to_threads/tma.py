"""TMA: a copy of a tile is one box for each chunk of its rows, issued by a single thread."""

import math

from nautilus.codegen.ir.addresses import alignment, chunk_width, offset, slot_variable
from nautilus.codegen.ir.layout import THREAD
from nautilus.codegen.ir.thread import Address, Call, For, Statement, nest, when
from nautilus.codegen.ir.tile import Map, Reduce, Ring, Step, TileKernel, copied, steps, tiles_read
from nautilus.codegen.module import TensorMap
from nautilus.codegen.to_threads.element_loops import uniform
from nautilus.codegen.to_threads.frame import ThreadFrame, ThreadLoops, without_trivial
from nautilus.lang.arith.simplify import Ranges, linear
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import TRUE, Const, Expr, Read, Var, all_of, at_most, conjuncts, equal, reads, select
from nautilus.schedule.plan.plan import MemorySpace

_OUTSIDE = Const(-(2**30))  # a coordinate before every tensor, which is aligned for every box


def full_barrier(ring: str) -> Address:
    return Address(f"${ring}.full", slot_variable(ring))


def bytes_of(ring: Ring, kernel: TileKernel) -> int:
    """What arrives in one slot, zeros included."""
    return sum(math.prod(kernel.tiles[name].extents) * kernel.tiles[name].dtype.bytes for name in ring.tiles)


def _gap(in_tile: Expr, in_tensor: Expr) -> int:
    """How far apart in the tensor the neighbours in a tile are."""
    return linear(in_tensor).terms.get(in_tile, 1)


def _in_32_bits(coordinate: Expr, ranges: Ranges) -> Expr:
    """Replaces a coordinate that does not fit an i32 by one whose box holds only zeros, as its own would."""
    (lo, hi), least, most = ranges.bounds(coordinate), -(2**31), 2**31 - 1
    tests = (at_most(least, coordinate) if lo < least else TRUE, at_most(coordinate, most) if hi > most else TRUE)
    return select(all_of(tests), coordinate, _OUTSIDE)


def _feeds_only_mmas(tile: str, kernel: TileKernel) -> bool:
    """Whether only tensor cores read a tile, directly or through copies in registers."""

    def passes_it_on(step: Step) -> bool:
        if isinstance(step, Reduce) and step.mma:
            return all(isinstance(x, Read) or tile not in x.tensors for x in step.value.args)
        is_copy = isinstance(step, Map) and isinstance(step.value, Read) and step.target.tensor != tile
        is_in_registers = kernel.tiles[step.target.tensor].space == MemorySpace.REGISTER
        return is_copy and is_in_registers and _feeds_only_mmas(step.target.tensor, kernel)

    return all(passes_it_on(step) for step in steps(kernel.body) if tile in tiles_read([step]))


def copy_boxes(copy: Map, frame: ThreadFrame) -> list[Statement]:
    """Lowers a TMA load or store, and adds the tensor map that it needs."""
    tiles, spread = frame.kernel.tiles, ThreadLoops(copy, (), frame)
    loads = tiles[copy.target.tensor].space == MemorySpace.SHARED
    source = copied(copy)
    assert source is not None
    in_tile, in_tensor = (copy.target, source) if loads else (source, copy.target)
    tile, tensor = tiles[in_tile.tensor], tiles[in_tensor.tensor]
    assert tile.shared_layout is not None
    assert tensor.view is not None
    fast, *slow = reversed(tile.shared_layout.order)
    width = chunk_width(tile)
    box, gaps = {**dict(enumerate(tile.extents)), fast: width}, list(map(_gap, in_tile.args, in_tensor.args))
    chunks = spread.loop("$chunk", tile.extents[fast] // width)
    shifts: dict[int, Expr] = {fast: Var(chunks.name) * width}
    runs, next_run = list[For](), dict[str, Expr]()
    for run in (axis for axis in copy.axes if any(axis.name in read.free for read in reads(*in_tensor.args))):
        runs.append(spread.loop("$run", run.extent))  # a table says where each is
        next_run[run.name] = Var(runs[-1].name)
        box[next(at for at, subscript in enumerate(in_tile.args) if run.name in subscript.free)] //= run.extent
    blocks, rank = frame.kernel.config.cluster, Var(frame.kernel.grid[-1][0] if tile.is_multicast else "")
    is_issuer: Expr = TRUE
    if tile.is_multicast:  # each block loads some of the chunks, or some rows of each; or else the first loads all
        outer = next((axis for axis in reversed(slow) if box[axis] > 1), fast)
        share_bytes = math.prod(box.values()) // blocks * tile.dtype.bytes
        if (count := tile.extents[fast] // width) % blocks == 0:
            chunks = spread.loop(chunks.name, count // blocks)
            shifts[fast] += rank * (count // blocks * width)
        elif outer != fast and box[outer] % blocks == 0 and share_bytes % alignment(tile) == 0:
            box[outer] //= blocks
            shifts[outer] = rank * box[outer]
        else:
            is_issuer = equal(rank, 0)
    wanted = TensorMap(
        tensor.name,
        tensor.dtype,
        tuple(tensor.shape[axis] for axis in (fast, *slow)),
        tuple(spread.at(tensor.view.strides[axis] * tensor.dtype.bytes) for axis in slow),
        tuple(box[axis] for axis in (fast, *slow)),
        tile.shared_layout.swizzle,
        tuple(gaps[axis] for axis in (fast, *slow)) if max(gaps) > 1 else (),
        rounds=loads and tile.dtype == F32 and _feeds_only_mmas(tile.name, frame.kernel),
    )
    inside, outside = list(spread.at(in_tile, next_run).args), list(spread.at(in_tensor, next_run).args)
    for axis, shift in shifts.items():
        inside[axis], outside[axis] = inside[axis] + shift, outside[axis] + shift * gaps[axis]
    place = Address(tile.name, spread.at(offset(tile, inside, swizzled=False)))
    name, corner = frame.tensor_map(wanted), [spread.at(outside[axis]) for axis in (fast, *slow)]
    if loads:
        corner = [_in_32_bits(coordinate, spread.ranges) for coordinate in corner]
    corner = [uniform(coordinate, frame) if coordinate.tensors else coordinate for coordinate in corner]
    if tile.is_multicast:
        load = Call("tma_multicast", (place, name, full_barrier(tile.ring), Const((1 << blocks) - 1), *corner))
        return nest(without_trivial([chunks]), is_issuer, [load])
    if loads:
        return nest(
            without_trivial([*runs, chunks]), TRUE, [Call("tma_load", (place, name, full_barrier(tile.ring), *corner))]
        )
    # TMA leaves out what is beyond the tensor by itself. Data may say that the whole tile is left out.
    is_wanted = all_of(x for x in conjuncts(copy.mask) if x.free.isdisjoint(a.name for a in copy.axes))
    stores = nest(
        without_trivial([*runs, chunks]), uniform(is_wanted, frame), [Call("tma_store", (name, place, *corner))]
    )
    return when(equal(THREAD, 0), *stores, Call("tma_commit"))
