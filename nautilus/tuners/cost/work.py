"""Counts what a kernel does, from its Tile program. Nothing here is measured."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from nautilus.codegen.ir.addresses import chunk_width
from nautilus.codegen.ir.layout import registers, span_along, threads_used
from nautilus.codegen.ir.mma_layouts import RUN, WARP_ROWS, terms_of
from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Reduce,
    Scan,
    SerialLoop,
    Shuffle,
    Sort,
    Step,
    Sync,
    SyncKind,
    TileKernel,
    Uniform,
    copied,
    sources,
)
from nautilus.codegen.passes.liveness import live_registers
from nautilus.codegen.passes.resources import Resources
from nautilus.codegen.passes.shuffles import across_warps, sort_shares
from nautilus.instructions import LINE_BYTES, VECTOR_BYTES, WARP, MatmulUnit, Via
from nautilus.lang.arith.simplify import Ranges, evaluate, linear
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, conjuncts, reads, substitute
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.tuners.cost.access_cost import AccessCost, access_cost
from nautilus.tuners.cost.arithmetic import CommonSubexpressions, arithmetic_of
from nautilus.tuners.cost.footprint import are_apart, bytes_moved, move_together
from nautilus.tuners.cost.from_data import assumed_bound, traced

_SCAN_EXCHANGE = 24  # instructions: five rounds of a shuffle and a masked update, and a pass through shared memory
_EXCHANGE, _SHUFFLE = 2, 4  # issue slots for a key of 32 bits in one step of a sort, and more if it is another thread's
_GLOBAL_ATOMIC, _SHARED_ATOMIC = 3, 5  # the time of an atomic update, as a multiple of that of a store
_IN_FLIGHT = 16  # loads that one thread overlaps
_IN_L1 = 16 << 10  # bytes of a tensor that a block still finds there when it reads them again
_BASE_REGISTERS = 28  # for addresses, counters and temporaries, beside the tiles
_FRAGMENT_REGISTERS = 16  # for the operands of tensor cores that do not read shared memory themselves
_LOOP_OVERHEAD = 3  # instructions in each iteration: add, compare and branch
GLOBAL_ACCESS, _MASKED_GLOBAL_ACCESS = 2, 4  # instructions, with those for the address and the mask
_BARRIERS = {SyncKind.BARRIER: 1, SyncKind.CLUSTER_BARRIER: 30}  # costs, in barriers of a block
_MERGE_ACROSS_WARPS, _MERGE_IN_WARP = 3, 0.5  # likewise
_MASKED_SHARE = 0.2  # of the iterations in which a barrier under a condition runs
_POOR_WRITE = 0.5  # a write that uses less of its sectors than this pays for all of them
_QUAD = 4  # threads that share a row of an MMA's fragment


@dataclass
class Traffic:
    """The bytes that move between one block and one tensor in global memory."""

    bytes: float = 0
    size: float = 0  # of the whole tensor
    is_written: bool = False
    is_gathered: bool = False  # at places that come from data
    is_selected: bool = False  # a whole cache at a time comes from such a place, as an expert's weights do
    varies_with: set[str] = field(default_factory=set)  # loops, of which those of the grid matter


@dataclass
class Work:
    """The work of one block, for one point of the grid."""

    kernel: TileKernel
    resources: Resources
    extents: dict[str, int]  # of the grid
    launches: int = 1  # of the kernel in one call
    registers: int = 0  # that a thread needs
    operations: float = 0  # arithmetic on ordinary instructions, with a multiply-add as two
    tensor_operations: float = 0
    tensor_load: float = 0  # operations on 16-bit operands that would take as long
    unit: MatmulUnit | None = None  # of the tensor cores
    overlaps: bool = False  # MMAs run while threads do other work
    issued: float = 0  # instructions of whole warps
    local_cycles: float = 0  # of L1 and shared memory, for threads
    operand_cycles: float = 0  # of shared memory, for tensor cores
    traffic: dict[str, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    multicast_bytes: float = 0  # of that traffic, what other blocks of the cluster fetch
    short_row_bytes: float = 0  # by which the rows of TMA's boxes fall short of a line
    fragment_store_bytes: float = 0  # results that go to global memory straight from fragments
    mma_waits: float = 0  # waits for wgmma
    barriers: float = 0
    stalls: float = 0  # times that the block waits for global memory, with nothing else to do
    pipelined_stalls: float = 0  # the same waits in a pipeline, divided by how many are in flight
    worst: dict[str, AccessCost] = field(default_factory=dict)  # for each tile in memory, its costliest access
    cycles_in: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # `local_cycles`, by tile

    @property
    def tasks(self) -> int:
        """The number of points of the grid."""
        return math.prod(self.extents.values())


def count_work(kernel: TileKernel, resources: Resources, sizes: Mapping[str, int]) -> Work:
    """Counts the work of a typical block: one in the middle of the grid, and of any loop around the launch."""
    work = Work(kernel, resources, {name: evaluate(extent, sizes) for name, extent in kernel.grid})
    for loop in kernel.host_loops:
        count = evaluate(loop.count, sizes)
        work.launches, sizes = work.launches * count, {**sizes, loop.counter: count // 2}
    counter = _WorkCounter(work, sizes)
    counter.count_body(kernel.body, 1, False)
    counter.count_body(kernel.loader, 1, False)
    fragments = _FRAGMENT_REGISTERS if work.unit and not work.unit.reads_shared else 0
    work.registers = round(_BASE_REGISTERS + fragments + live_registers(kernel))
    return work


def points_of(step: Step) -> int:
    """Counts the points of a step's axes."""
    return math.prod(axis.extent for axis in step.axes)


def _is_op(value: Expr, name: str) -> bool:
    return isinstance(value, Op) and value.name == name


def _padding(step: Step, axis: int) -> float:
    """Returns the ratio by which a step's layout overshoots the extent of an axis."""
    return span_along(step.layout or (), axis) / step.axes[axis].extent


class _WorkCounter:
    """Walks a kernel's body, and adds what each node does to a Work."""

    def __init__(self, work: Work, sizes: Mapping[str, int]) -> None:
        self.work, self.sizes, self.tiles = work, sizes, work.kernel.tiles
        self.in_registers = {tile.name for tile in self.tiles.values() if tile.layout is not None}
        self.warps = math.ceil(work.kernel.config.threads / WARP)
        self.from_data: dict[str, frozenset[str]] = {}  # bounds, each with the loops that it varies with
        self.typical = {**sizes, **{name: extent // 2 for name, extent in work.extents.items()}}
        self.parts: dict[str, dict[Read, float]] = defaultdict(dict)  # of each tensor, with the bytes moved so far
        self.loaded: dict[tuple[Read, float, frozenset[str]], float] = {}  # by part, repetitions and outer loops
        self.ranges = cache(work.kernel.ranges)
        self.serial: dict[Expr, SerialLoop] = {}  # by their variables

    def _typical(self, value: Expr) -> int:
        """Returns a value in the middle of the grid."""
        return int(Ranges({x: (n, n) for x, n in self.typical.items()}).bounds(value)[1])

    def _bound(self, bound: Uniform) -> int:
        """Returns a typical value of a loop's start or count."""
        if not bound.value.tensors and bound.value.free.isdisjoint(self.from_data):
            middle = {axis.name: Const(axis.extent // 2) for axis in bound.axes}  # each thread may have its own
            return self._typical(substitute(bound.value, middle))
        self.from_data[bound.name] = self._loops_of(bound.value)
        return assumed_bound(bound, self.work.kernel, self.typical)

    def _loops_of(self, value: Expr) -> frozenset[str]:
        """Returns the loops that a value varies with. One that is computed on the chip may vary with any."""
        if any(self.tiles[name].space != MemorySpace.GLOBAL for name in value.tensors):
            return frozenset(self.work.extents)
        return value.free.union(*(self.from_data.get(name, ()) for name in value.free))

    def _barriers(self, sync: Sync) -> float:
        """Returns the cost of a synchronization, in barriers of a block."""
        if sync.kind == SyncKind.MERGE:
            return _MERGE_ACROSS_WARPS if across_warps(sync.digits, self.work.kernel.config.threads) else _MERGE_IN_WARP
        return _BARRIERS.get(sync.kind, 0) * (1 if sync.mask is TRUE else _MASKED_SHARE)

    def count_body(self, body: Body, times: float, is_loop: bool) -> None:
        """Counts a body that runs so many times, with its waits for global memory."""
        waits, ahead, common = 0.0, math.inf, CommonSubexpressions(self.in_registers)
        for node in body:
            if isinstance(node, SerialLoop):
                count = self._typical(node.extent)
                self.typical[node.name], self.serial[Var(node.name)] = count // 2, node
                self.work.issued += 0 if node.unroll else _LOOP_OVERHEAD * times * count * self.warps
                self.count_body(node.body, times * count, True)
            elif isinstance(node, Uniform):
                self.typical[node.name] = self._bound(node)
            elif isinstance(node, Sync):
                self.work.mma_waits += times if node.kind == SyncKind.MMA_WAIT else 0
                self.work.barriers += times * self._barriers(node)
                self.work.issued += times * self.warps * (1 + 2 * math.log2(threads_used(node.digits)))
            elif loads := self._count_step(node, times * self._share_run(node), common):
                slots = self.tiles[node.target.tensor].slots
                is_prefetch = isinstance(node, Map) and (node.depth == 0 or (node.via == Via.TMA and slots > 1))
                if is_loop and is_prefetch:
                    ahead = min(ahead, max(slots - 1, 1))
                else:  # copies that stand together wait together
                    rounds = math.ceil(loads / _IN_FLIGHT)
                    waits = max(waits, rounds) if isinstance(node, Map) and node.via else waits + rounds
        self.work.stalls += times * waits
        self.work.pipelined_stalls += times / ahead

    def _share_run(self, step: Step) -> float:
        """Returns the share of a step that an average iteration does.

        It is below 1 where only the new part of a sliding window is computed, or a mask picks one iteration.
        """
        share = self.tiles[step.target.tensor].renewal
        for test in (x for x in conjuncts(step.mask) if isinstance(x, Op) and x.name == "eq" and not x.tensors):
            loops = [self.serial.get(Var(name)) for name in test.free]
            share /= max(math.prod(self._typical(x.extent) for x in filter(None, loops)), 1) if all(loops) else 1
        return share

    def _merged(self, access: Read) -> int:
        """Returns how many iterations of an unrolled loop share one access to shared memory."""
        tile = self.tiles[access.tensor]
        if tile.shared_layout is None or not tile.shape:
            return 1
        width, terms = VECTOR_BYTES // tile.dtype.bytes, linear(access.args[tile.shared_layout.order[-1]]).terms
        loops = (self.serial.get(atom) for atom, step in terms.items() if abs(step) == 1)
        return width if any(x and x.unroll and self._typical(x.extent) % width == 0 for x in loops) else 1

    def _count_step(self, step: Step, times: float, common: CommonSubexpressions) -> float:
        """Counts a step that runs so many times. Returns how many loads from global memory a thread makes in one."""
        if isinstance(step, Reduce) and step.mma:
            self._count_mma(step, times)
            return 0
        if step.via == Via.TMA:
            return self._count_tma(step, times)
        target = self.tiles[step.target.tensor]
        if self.work.unit and target.space == MemorySpace.GLOBAL:
            self.work.fragment_store_bytes += times * points_of(step) * target.dtype.bytes
        self._count_arithmetic(replace(step, value=common.add_step(step.value, target.name)), times)
        return self._count_accesses(step, times)

    def _count_tma(self, step: Step, times: float) -> float:
        """Counts a copy by TMA. Returns 1 for a load, and 0 for a store."""
        work, accesses = self.work, [*filter(None, [copied(step)]), step.target]
        in_global = next(access for access in accesses if self.tiles[access.tensor].space == MemorySpace.GLOBAL)
        width = chunk_width(next(tile for x in accesses if (tile := self.tiles[x.tensor]).space != MemorySpace.GLOBAL))
        sharers = work.kernel.config.cluster if self.tiles[step.target.tensor].is_multicast else 1
        size, rows = in_global.dtype.bytes, points_of(step) / width
        self._count_traffic(traced(in_global, work.kernel), step, times, 1, in_global is step.target)
        work.multicast_bytes += times * points_of(step) * size * (1 - 1 / sharers)
        work.short_row_bytes += times * rows * max(LINE_BYTES - width * size, 0)
        return 0 if in_global is step.target else 1

    def _count_arithmetic(self, step: Step, times: float) -> None:
        if isinstance(step, Map) and step.via:  # a copy
            return
        if isinstance(step, Shuffle):  # a lane's own elements cost nothing, and only sums take many of another's
            is_sum = self.tiles[min(step.value.tensors, default=step.target.tensor)].is_unrolled_ring
            passed = times * self.warps * (registers(step.layout or ()) / 2 if is_sum else 1)
            self.work.issued, self.work.local_cycles = self.work.issued + passed, self.work.local_cycles + passed
            return
        walked = {step.axes[digit.axis].name for digit in step.layout or () if not digit.lane and digit.extent > 2}
        runs = {step.axes[x.axis].name: x.extent for x in step.layout or () if not x.lane and x.scale == 1}
        operations = instructions = arithmetic_of(step.value, walked or {axis.name for axis in step.axes}, runs)
        if isinstance(step, Reduce):
            is_multiply_add = step.combine == "add" and _is_op(step.value, "mul")
            operations += 1
            instructions += 0 if is_multiply_add else 1
        if isinstance(step, Scan):  # the threads exchange the total of each run of neighbours
            run = next((x.extent for x in (step.layout or ())[-1:] if x.scale == 1 and not x.lane), 1)
            instructions += _SCAN_EXCHANGE / run
        if isinstance(step, Sort):
            levels, in_registers = math.log2(step.axes[-1].extent), math.log2(sort_shares(step)[1])
            exchanges, shuffles = (n * (n + 1) / 2 for n in (levels, levels - in_registers))
            instructions += (_EXCHANGE * exchanges + _SHUFFLE * shuffles) * (step.target.dtype.bytes / 4) ** 1.5
        self.work.operations += times * operations * points_of(step)
        self.work.issued += times * self.warps * registers(step.layout or ()) * instructions

    def _count_accesses(self, step: Step, times: float) -> float:
        """Counts the threads' loads and stores. Returns how many loads from global memory a thread makes."""
        work, loads, moved = self.work, 0.0, list[Read]()
        is_masked = bool(step.mask.args) or _is_op(step.value, "select")
        per_global_access = _MASKED_GLOBAL_ACCESS if is_masked else GLOBAL_ACCESS
        for access in (*sources(step), step.target):
            tile, is_write = self.tiles[access.tensor], access is step.target
            if tile.layout is not None or (is_write and step.via == Via.ASYNC):
                continue
            place = traced(access, work.kernel)
            cost, is_global = access_cost(place, step, tile, self.sizes), tile.space == MemorySpace.GLOBAL
            issued = times * self.warps * cost.instructions / self._merged(access)
            work.issued += issued * (per_global_access if is_global else 1)
            cycles = issued * cost.cycles
            if is_write and isinstance(step, Reduce) and step.is_atomic:
                cycles *= _GLOBAL_ATOMIC if is_global else _SHARED_ATOMIC
            work.local_cycles += cycles
            if cycles > work.cycles_in[tile.name]:
                work.cycles_in[tile.name], work.worst[tile.name] = cycles, cost
            if is_global and not is_write:
                loads += cost.instructions
            # L1 serves the neighbours of a stencil, and the rest of a sector.
            if is_global and not any(self._are_neighbours(place, other) for other in moved):
                moved.append(place)
                wastes_sectors = registers(step.layout or ()) == 1 or (is_write and cost.efficiency < _POOR_WRITE)
                self._count_traffic(place, step, times, cost.efficiency if wastes_sectors else 1, is_write)
        return loads

    def _are_apart(self, a: Read, b: Read) -> bool:
        return are_apart(a, b, self.tiles[a.tensor], self.sizes, self.ranges)

    def _are_neighbours(self, a: Read, b: Read) -> bool:
        return a.tensor == b.tensor and move_together(a, b) and not self._are_apart(a, b)

    def _count_traffic(self, access: Read, step: Step, times: float, efficiency: float, is_write: bool) -> None:
        """Adds the bytes that one access moves to or from global memory, of which a share `efficiency` is used."""
        tile, traffic, parts = self.tiles[access.tensor], self.work.traffic[access.tensor], self.parts[access.tensor]
        spread = [at for at in range(len(tile.shape)) if tile.view is None or tile.view.strides[at] is not ZERO]
        traffic.size = math.prod(max(evaluate(tile.shape[at], self.sizes), 1) for at in spread) * tile.dtype.bytes
        moved = times * bytes_moved(access, step, tile, self.sizes, efficiency, is_write)
        part = next((other for other in parts if not self._are_apart(access, other)), access)
        before = parts.get(part, 0)
        stays_in_l1 = times == 1 and not is_write and max(moved, before) <= _IN_L1
        place = part, times, access.free.difference(axis.name for axis in step.axes)
        if not is_write and moved <= times * _IN_L1:  # another step of this iteration may have brought it to L1
            earlier = self.loaded.get(place, 0)
            self.loaded[place], added = max(moved, earlier), max(moved - earlier, 0)
        else:
            added = moved
        parts[part] = max(moved, before) if stays_in_l1 else added + before
        is_small_table = not is_write and traffic.size <= _IN_L1 and any(arg.tensors for arg in access.args)
        traffic.bytes = min(sum(parts.values()), traffic.size if is_small_table else math.inf)
        traffic.varies_with.update(*(self._loops_of(access.args[at]) for at in spread))
        traffic.is_written |= is_write
        places, axes = reads(*access.args), {axis.name for axis in step.axes}
        traffic.is_selected |= bool(step.via and places) and all(x.free.isdisjoint(axes) for x in places)
        traffic.is_gathered |= any(arg.tensors for arg in access.args)

    def _count_mma(self, step: Reduce, times: float) -> None:
        work, instruction = self.work, step.mma
        assert instruction is not None
        work.unit, layout = instruction.unit, step.layout or ()
        copies = work.kernel.config.threads / threads_used(layout)
        operations = 2 * times * copies * points_of(step)
        operations *= math.prod(_padding(step, axis) for axis in instruction.rows)
        work.tensor_operations += operations
        work.tensor_load += operations * instruction.instruction.slowness
        work.overlaps |= bool(instruction.lag)
        rows, columns = (
            registers(tuple(d for d in layout if d.axis in axes)) for axes in (instruction.rows, instruction.columns)
        )
        # What one warp, or one warpgroup, takes from shared memory for each MMA that it issues.
        rows, columns = instruction.unit.rows if instruction.unit.reads_shared else rows * RUN, columns * _QUAD
        in_shared = self.tiles[next(iter(step.value.args[0].tensors))].space == MemorySpace.SHARED
        fetched = rows + columns if in_shared else columns
        operand_bytes = operations / (rows * columns) * fetched * step.value.dtype.bytes / 2
        work.operand_cycles += operand_bytes / LINE_BYTES
        if not instruction.unit.reads_shared:
            work.issued += operations / (2 * WARP_ROWS * RUN * terms_of(step)) + operand_bytes / (WARP * VECTOR_BYTES)
