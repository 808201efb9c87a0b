"""What a kernel takes of a GPU: shared memory, registers, threads and blocks, and whether that is within its limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nautilus.codegen.cuda.mma_layouts import width_of
from nautilus.codegen.ir.addresses import alignment, size_in_bytes
from nautilus.codegen.ir.layout import registers, threads_used
from nautilus.codegen.ir.tile import Reduce, Scan, Sync, Tile, TileKernel, is_wgmma, steps, tiles_written, walk
from nautilus.codegen.passes.shuffles import across_warps, batch_of, scan_scratch
from nautilus.errors import LimitError
from nautilus.instructions import VECTOR_BYTES, WARP, WARPGROUP
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import Expr, as_int, product
from nautilus.schedule.plan.thread_binding import block_threads
from nautilus.targets import Target

LOADER_REGISTERS = 24
STACK_BYTES = 16 << 10  # a larger private tile goes to a workspace
REGISTER_BYTES = 1 << 10  # a larger one cannot be in registers, so its loops need no unrolling
_BESIDE_WGMMA = 32  # registers that ptxas needs beside the accumulators of one instruction
_SCHEDULERS = 4  # each has a quarter of the registers, and whole warps


@dataclass(frozen=True)
class Resources:
    starts: Mapping[str, int]  # where each tile, each ring's barriers and each merge's scratch lie in shared memory
    shared_bytes: int
    threads: int  # with the loader's
    registers: int  # the most that a thread may have at launch
    worker_registers: int  # and that a worker may have once the loader has given up its own
    tasks: Expr  # the points of the grid


def scratch_name(merge: Sync) -> str:
    return f"{merge.places[0].tensor}.{'parts' if merge.kind == 'merge' else 'sent'}"


def scratch_size(merge: Sync, tile: Tile, threads: int) -> int:
    """In elements: 0 if shuffles are enough."""
    assert tile.layout is not None
    remaining = across_warps(merge.digits, threads)
    holders = threads_used((*tile.layout, *remaining))
    return holders * batch_of(registers(tile.layout), holders * tile.dtype.bytes) if remaining else 0


def register_limit(threads: int, resident: int, target: Target) -> int:
    warps = math.ceil(math.ceil(threads / WARP) * resident / _SCHEDULERS)
    return min(
        target.registers_per_thread, target.registers_per_multiprocessor // _SCHEDULERS // warps // WARP // 8 * 8
    )


def allocate(kernel: TileKernel, target: Target) -> Resources:
    config = kernel.config
    shared = [tile for tile in kernel.tiles.values() if tile.space == "shared"]
    wanted = {tile.name: (size_in_bytes(tile), alignment(tile)) for tile in shared}
    for node in walk(kernel.body):
        if isinstance(node, Sync) and node.kind == "merge":
            tile = kernel.tiles[node.places[0].tensor]
            wanted[scratch_name(node)] = scratch_size(node, tile, config.threads) * tile.dtype.bytes, VECTOR_BYTES
        elif isinstance(node, Scan):
            size = scan_scratch(node, config.threads) * kernel.tiles[node.into.tensor].dtype.bytes
            wanted[f"{node.into.tensor}.parts"] = size, VECTOR_BYTES
        elif isinstance(node, Sync) and node.kind == "publish":
            tile = kernel.tiles[node.places[0].tensor]
            wanted[scratch_name(node)] = size_in_bytes(tile) * threads_used(tile.layout or ()), VECTOR_BYTES
    wanted |= {ring.name: (2 * ring.slots * 8, 8) for ring in kernel.rings}
    starts, end = {}, 0
    for name, (size, unit) in sorted(wanted.items(), key=lambda item: -item[1][1]):
        starts[name] = -(-end // unit) * unit
        end = starts[name] + size
    limit = min(target.shared_per_block, target.shared_per_multiprocessor // config.occupancy - 1024)
    if end > limit:
        largest = max(shared, key=size_in_bytes, default=None)
        message = f"the kernel of {kernel.name} needs {end} bytes of shared memory, and the limit is {limit}"
        hint = f"{largest.name} takes {size_in_bytes(largest)}: use smaller or fewer tiles" if largest else None
        raise LimitError(message, (largest.span if largest else None) or kernel.span, hint, end, limit)

    threads = block_threads(config.threads, config.loaders, bool(kernel.rings))
    at_launch = worker = register_limit(threads, config.occupancy, target)
    if config.loaders and kernel.rings:
        spare = (at_launch // 8 * 8 * threads - LOADER_REGISTERS * WARPGROUP) // config.threads
        worker = max(at_launch, min(spare // 8 * 8, 240))
    _check_products(kernel, at_launch, worker)

    tasks = Ranges(kernel.sizes).simplify(product(extent for _, extent in kernel.grid))
    if (count := as_int(tasks) or 0) > target.blocks_per_grid and not config.persistent:
        message = f"the kernel of {kernel.name} has {count} blocks, and the limit is {target.blocks_per_grid}"
        raise LimitError(message, kernel.span, "use larger tiles, or persistent()", count, target.blocks_per_grid)
    return Resources(starts, end, threads, at_launch, worker, tasks)


def _check_products(kernel: TileKernel, at_launch: int, worker: int) -> None:
    """Tensor-core accumulators and operands cannot spill."""
    products = [step for step in steps(kernel.body) if isinstance(step, Reduce) and step.instruction]
    totals = sum(registers(kernel.tiles[name].layout or ()) for name in tiles_written(products))
    lefts = {step.value.args[0] for step in products}
    totals += sum(registers(kernel.tiles[name].layout or ()) * x.dtype.bytes // 4 for x in lefts for name in x.tensors)
    for step in products:
        if step.instruction:
            needed, limit = totals + _BESIDE_WGMMA, worker
            if needed <= limit and is_wgmma(step):
                needed, limit = width_of(step) // 2 + _BESIDE_WGMMA, at_launch
            if needed > limit:
                message = f"{step.instruction.name} needs {needed} registers a thread here, and the limit is {limit}"
                hint = "use a smaller tile, or share it between more threads"
                raise LimitError(message, step.instruction.span, hint, needed, limit)
