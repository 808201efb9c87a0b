"""Checks that a kernel fits the hardware. This is the only place where code generation refuses a schedule.

The planner has decided that the schedule is legal. What is left depends on the layouts that the passes infer: the use
of shared memory and registers, and whether operands ended up where a lag needs them.
"""

import math

from nautilus.codegen.ir.addresses import size_in_bytes
from nautilus.codegen.ir.layout import registers
from nautilus.codegen.ir.mma_layouts import WORD, width_of
from nautilus.codegen.ir.thread import Function, unrolled_size
from nautilus.codegen.ir.tile import Reduce, Tile, TileKernel, steps, tiles_written
from nautilus.codegen.passes.liveness import live_registers
from nautilus.codegen.passes.overlap_mma import lag_obstacles
from nautilus.codegen.passes.resources import Resources, resources_of
from nautilus.errors import CompilerBug, LimitError, ScheduleError
from nautilus.instructions import Via
from nautilus.lang.ir.expr import as_int
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.targets import SYSTEM_SHARED_BYTES, Target

MAX_UNROLLED = 1 << 16  # statements in one kernel
_BESIDE_MATMUL = 32  # registers that ptxas needs beside accumulators and operands


def check_lags(kernel: TileKernel) -> TileKernel:
    """Refuses a `lag(1)` that `overlap_mma` could not honour."""
    for step, reason in lag_obstacles(kernel):
        hint = "lag(1) suits the second of two wgmma in a loop, whose operands are in registers or cached via=tma"
        message = f"{kernel.tiles[step.target.tensor].tensor} cannot lag: {reason}"
        raise ScheduleError(message, step.mma.span if step.mma else None, hint)
    return kernel


def check_fits_registers(tile: Tile, is_thread_local: bool) -> None:
    """Refuses a tile that a directive puts in registers, if no layout gives each thread what it reads."""
    if not is_thread_local:
        message = f"{tile.name} cannot stay in registers, for threads need each other's elements"
        if tile.span is None:
            raise CompilerBug(message)
        raise ScheduleError(message, tile.span, "keep it in shared memory")


def check_may_share_loop(kernel: TileKernel, threads: int) -> None:
    """Refuses a kernel that cannot be part of a persistent loop with so many threads."""
    uses_tma = any(step.via == Via.TMA for step in steps(kernel.body))
    if uses_tma or kernel.config.cluster > 1 or threads % kernel.config.threads:
        message = f"the kernel of {kernel.name} cannot run in a loop with a barrier"
        hint = f"such kernels have no cluster and no copy via=tma, and their threads divide {threads}"
        raise ScheduleError(message, kernel.span, hint)


def check_code_size(function: Function) -> Function:
    """Refuses a kernel that unrolling has made too long to compile."""
    if (size := unrolled_size(function.body)) > MAX_UNROLLED:
        message = f"unrolling makes {size} statements, and the limit is {MAX_UNROLLED}"
        raise LimitError(message, function.span, "unroll fewer or shorter loops", size, MAX_UNROLLED)
    return function


def checked_resources(kernel: TileKernel, target: Target) -> Resources:
    """What a kernel takes of the target. Raises a LimitError if that is more than there is."""
    resources = resources_of(kernel, target)
    _check_shared_memory(kernel, resources.shared_bytes, target)
    _check_registers(kernel, resources)
    blocks, limit = as_int(resources.tasks) or 0, target.blocks_per_grid
    if blocks > limit and not kernel.config.persistent:
        message = f"the kernel of {kernel.name} has {blocks} blocks, and the limit is {limit}"
        raise LimitError(message, kernel.span, "use larger tiles, or persistent()", blocks, limit)
    return resources


def _check_shared_memory(kernel: TileKernel, needed: int, target: Target) -> None:
    share = target.shared_per_multiprocessor // kernel.config.occupancy - SYSTEM_SHARED_BYTES
    if needed > (limit := min(target.shared_per_block, share)):
        largest = max(
            (x for x in kernel.tiles.values() if x.space == MemorySpace.SHARED), key=size_in_bytes, default=None
        )
        message = f"the kernel of {kernel.name} needs {needed} bytes of shared memory, and the limit is {limit}"
        hint = f"{largest.name} takes {size_in_bytes(largest)}: use smaller or fewer tiles" if largest else None
        raise LimitError(message, (largest.span if largest else None) or kernel.span, hint, needed, limit)


def _matmul_registers(kernel: TileKernel, matmuls: list[Reduce]) -> int:
    """Counts the registers that a thread needs for the accumulators and the left operands of these matmuls."""

    def words(tile: str, element_bytes: int) -> int:
        return registers(kernel.tiles[tile].layout or ()) * element_bytes // WORD

    accumulators = {name: words(name, kernel.tiles[name].dtype.bytes) for name in tiles_written(matmuls)}
    packed = sum(words(name, left.dtype.bytes) for left in {x.value.args[0] for x in matmuls} for name in left.tensors)
    # A left operand that is made from the results of an earlier matmul takes their registers, unless a lag keeps both.
    feeding = tiles_written(x for x in matmuls if kernel.tiles[min(x.value.args[0].tensors)].layout is None)
    lags = any(step.mma and step.mma.lag for step in matmuls)
    reused = 0 if lags else sum(accumulators[name] for name in feeding)
    total = sum(accumulators.values()) + max(packed - reused, 0)
    return min(total, math.ceil(live_registers(kernel)))  # they need not all be live at once


def _check_registers(kernel: TileKernel, resources: Resources) -> None:
    """Refuses accumulators and operands of tensor cores that do not fit, for unlike other values they cannot spill."""
    matmuls = [step for step in steps(kernel.body) if isinstance(step, Reduce) and step.mma]
    held = _matmul_registers(kernel, matmuls) if matmuls else 0
    for step in matmuls:
        assert step.mma is not None
        needed, limit, unit = held + _BESIDE_MATMUL, resources.worker_registers, step.mma.unit
        if needed <= limit and unit.is_async:  # ptxas wants one instruction to fit the registers at launch too
            needed, limit = unit.rows * width_of(step) // unit.threads + _BESIDE_MATMUL, resources.registers
        if needed > limit:
            message = f"{unit.name} needs {needed} registers a thread here, and the limit is {limit}"
            hint = "use a smaller tile, or share it between more threads"
            raise LimitError(message, step.mma.span, hint, needed, limit)
