"""Counts what a kernel takes of a GPU: shared memory, registers, threads and blocks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nautilus.codegen.ir.addresses import size_in_bytes
from nautilus.codegen.ir.layout import registers, threads_used
from nautilus.codegen.ir.thread import BARRIER
from nautilus.codegen.ir.tile import Scan, Sort, Sync, SyncKind, Tile, TileKernel, is_sync, walk
from nautilus.codegen.passes.shared_memory import end_of
from nautilus.codegen.passes.shuffles import across_warps, batch_of, scan_scratch, sort_scratch
from nautilus.instructions import VECTOR_BYTES, WARP, WARPGROUP
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import Expr, product
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.schedule.plan.thread_binding import block_threads
from nautilus.targets import REGISTER_STEP, SCHEDULERS, Target

LOADER_REGISTERS = 24  # the least that setmaxnreg leaves a thread
_MOST_CLAIMED = 240  # registers of a thread: what two warpgroups can have beside a loader; one needs no more


@dataclass(frozen=True)
class Resources:
    starts: Mapping[str, int]  # where each ring's barriers and each merge's scratch lie in shared memory
    shared_bytes: int
    threads: int  # with the loader's
    registers: int  # the most that a thread may have at launch
    worker_registers: int  # the most for a thread that computes, once the loader has given up its own
    tasks: Expr  # the points of the grid


def resources_of(kernel: TileKernel, target: Target) -> Resources:
    """What a kernel needs, whether or not the target has that much."""
    config, starts = kernel.config, {}
    end = max((end_of(tile) for tile in kernel.tiles.values() if tile.space == MemorySpace.SHARED), default=0)
    for name, size in dict(_scratch(kernel)).items():
        starts[name] = -(-end // VECTOR_BYTES) * VECTOR_BYTES
        end = starts[name] + size
    for ring in kernel.rings:  # a full and an empty barrier for each slot
        starts[ring.name] = -(-end // BARRIER.bytes) * BARRIER.bytes
        end = starts[ring.name] + 2 * ring.slots * BARRIER.bytes
    threads = block_threads(config.threads, config.loaders, bool(kernel.rings))
    at_launch = worker = register_limit(threads, config.occupancy, target)
    if config.loaders and kernel.rings:
        spare = (_allocatable(at_launch) * threads - LOADER_REGISTERS * WARPGROUP) // config.threads
        worker = max(at_launch, min(_allocatable(spare), _MOST_CLAIMED))
    tasks = Ranges(kernel.sizes).simplify(product(extent for _, extent in kernel.grid))
    return Resources(starts, end, threads, at_launch, worker, tasks)


def _scratch(kernel: TileKernel) -> Iterator[tuple[str, int]]:
    """The shared memory through which warps or blocks exchange partial results: a name and its bytes."""
    threads = kernel.config.threads
    for node in walk(kernel.body):
        if isinstance(node, Scan):
            yield scan_scratch_name(node), scan_scratch(node, threads) * kernel.tiles[node.into.tensor].dtype.bytes
        elif isinstance(node, Sort):
            yield sort_scratch_name(node), sort_scratch(node, threads) * node.target.dtype.bytes
        elif is_sync(node, SyncKind.MERGE):
            tile = kernel.tiles[node.places[0].tensor]
            yield scratch_name(node), scratch_size(node, tile, threads) * tile.dtype.bytes
        elif is_sync(node, SyncKind.PUBLISH):
            tile = kernel.tiles[node.places[0].tensor]
            yield scratch_name(node), size_in_bytes(tile) * threads_used(tile.layout or ())


def scan_scratch_name(scan: Scan) -> str:
    return f"{scan.into.tensor}.parts"


def sort_scratch_name(sort: Sort) -> str:
    return f"{sort.target.tensor}.passed"


def scratch_name(merge: Sync) -> str:
    return f"{merge.places[0].tensor}.{'parts' if merge.kind == SyncKind.MERGE else 'sent'}"


def scratch_size(merge: Sync, tile: Tile, threads: int) -> int:
    """The elements of shared memory that a merge between threads needs: 0 if shuffles are enough."""
    assert tile.layout is not None
    remaining = across_warps(merge.digits, threads)
    holders = threads_used((*tile.layout, *remaining))
    return holders * batch_of(registers(tile.layout), holders * tile.dtype.bytes) if remaining else 0


def register_limit(threads: int, resident: int, target: Target) -> int:
    """The most registers that a thread can have, if so many blocks of so many threads share a multiprocessor."""
    warps = math.ceil(math.ceil(threads / WARP) * resident / SCHEDULERS)
    return min(
        target.registers_per_thread, _allocatable(target.registers_per_multiprocessor // SCHEDULERS // warps // WARP)
    )


def _allocatable(count: int) -> int:
    """Rounds a number of registers down to the unit in which the hardware allocates them."""
    return count // REGISTER_STEP * REGISTER_STEP
