"""What a kernel does, counted from its Tile program. Nothing here is measured."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from nautilus.codegen.ir.addresses import chunk_width
from nautilus.codegen.ir.layout import registers, span_along, threads_used
from nautilus.codegen.ir.mma_layouts import RUN, WARP_ROWS, terms_of
from nautilus.codegen.ir.tile import Body, Map, Reduce, SerialLoop, Step, Sync, SyncKind, TileKernel, Uniform, sources
from nautilus.codegen.passes.allocate import Resources
from nautilus.codegen.passes.liveness import live_registers
from nautilus.codegen.passes.shuffles import across_warps
from nautilus.instructions import VECTOR_BYTES, WARP, MatmulUnit, Via
from nautilus.lang.arith.simplify import Ranges, evaluate
from nautilus.lang.ir.dtypes import F64, I64
from nautilus.lang.ir.expr import TRUE, Expr, Op, Read, nodes
from nautilus.schedule.plan.plan import Space
from nautilus.tuners.cost.access_cost import LINE, SECTOR, AccessCost, access_cost

_CHEAP = frozenset(
    {"add", "sub", "mul", "neg", "abs", "min", "max", "select", "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"}
    | {"bitand", "bitor", "bitxor", "shl", "shr", "rounded_mul"}
)
_SPECIAL = {"exp": 5, "fast_exp2": 4, "fast_tanh": 4, "fast_reciprocal": 4, "fast_divide": 3}  # instructions
_FREE = frozenset({"promote", "wrapped", "cast", "pair", "first", "second"})
_FUNCTION = 10  # instructions, for any operation that is neither
_IN_FLIGHT = 16  # loads that one thread overlaps
_IN_L1 = 16 << 10  # bytes of a tensor that a block still finds there when it reads them again
_RAGGED = 64  # iterations
_BASE_REGISTERS = 28


@dataclass
class Traffic:
    """Between one block and a tensor in global memory."""

    bytes: float = 0
    size: float = 0  # of the whole tensor
    is_written: bool = False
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
    overlaps: bool = False  # products run while threads do other work
    issued: float = 0  # instructions of whole warps
    local_cycles: float = 0  # of L1 and shared memory, for threads
    operand_cycles: float = 0  # of shared memory, for tensor cores
    traffic: dict[str, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    multicast_bytes: float = 0  # of that traffic, what other blocks of the cluster fetch
    slack_bytes: float = 0  # by which the rows of TMA's boxes fall short of a line
    thin_bytes: float = 0  # results that go to global memory straight from fragments
    retirements: float = 0  # waits for wgmma
    barriers: float = 0
    stalls: float = 0  # times that the block waits for global memory, with nothing else to do
    paced: float = 0  # the same waits in a pipeline, divided by how many are in flight
    worst: dict[str, AccessCost] = field(default_factory=dict)  # for each tile in memory, its costliest access
    cycles_in: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # `local_cycles`, by tile

    @property
    def tasks(self) -> int:
        return math.prod(self.extents.values())


def count_work(kernel: TileKernel, resources: Resources, sizes: Mapping[str, int]) -> Work:
    work = Work(kernel, resources, {name: evaluate(extent, sizes) for name, extent in kernel.grid})
    if kernel.launch_loop:
        work.launches = evaluate(kernel.launch_loop[1], sizes)
        sizes = {**sizes, kernel.launch_loop[0]: work.launches // 2}
    counter = _Counter(work, sizes)
    counter.scope(kernel.body, 1, False)
    counter.scope(kernel.loader, 1, False)
    work.registers = round(_BASE_REGISTERS + live_registers(kernel))
    return work


def _arithmetic(expr: Expr, axes: Collection[str]) -> float:
    """For each element. What does not vary along these axes is computed once."""
    varying = nodes(expr, enter=lambda node: not isinstance(node, Read) and not node.free.isdisjoint(axes))
    ops = (node for node in varying if isinstance(node, Op))
    return sum(
        (1 if op.name in _CHEAP else _SPECIAL.get(op.name, _FUNCTION)) * (2 if op.dtype == F64 else 1)
        for op in ops
        if op.name not in _FREE and (op.tensors or op.dtype != I64)
    )


def _padding(step: Step, axis: int) -> float:
    """By how much an axis's digits overshoot it."""
    return span_along(step.layout or (), axis) / step.axes[axis].extent


class _Counter:
    def __init__(self, work: Work, sizes: Mapping[str, int]) -> None:
        self.work, self.sizes, self.tiles = work, sizes, work.kernel.tiles
        self.warps = math.ceil(work.kernel.config.threads / WARP)
        self.from_data: set[str] = set()  # bounds, which differ from block to block
        self.typical = {**sizes, **{name: extent // 2 for name, extent in work.extents.items()}}

    def _typical(self, value: Expr, name: str = "") -> int:
        """In the middle of the grid. Bounds from data keep half of a short loop, and share a long one evenly."""
        if not value.tensors:
            return int(Ranges({x: (n, n) for x, n in self.typical.items()}).bounds(value)[1])
        self.from_data.add(name)
        most = int(min(self.work.kernel.ranges().intervals[name][1], 2**31))
        rows = max(math.prod(evaluate(extent, self.sizes) for extent in self.tiles[x].shape) for x in value.tensors)
        return (most + 1) // 2 if most <= _RAGGED else -(-most // max(rows, 2))

    def _barriers(self, signal: Sync) -> float:
        """Its cost, in barriers."""
        if signal.kind == SyncKind.MERGE:
            return 3 if across_warps(signal.digits, self.work.kernel.config.threads) else 0.5
        return {SyncKind.BARRIER: 1, SyncKind.CLUSTER_BARRIER: 10}.get(signal.kind, 0) * (
            1 if signal.mask is TRUE else 0.2
        )

    def scope(self, body: Body, times: float, is_loop: bool) -> None:
        waits, ahead = 0.0, math.inf
        for node in body:
            if isinstance(node, SerialLoop):
                count = self._typical(node.extent)
                self.typical[node.name] = count // 2
                self.work.issued += 0 if node.unroll else 3 * times * count * self.warps
                self.scope(node.body, times * count, True)
            elif isinstance(node, Uniform):
                self.typical[node.name] = node.typical or self._typical(node.value, node.name)
            elif isinstance(node, Sync):
                self.work.retirements += times * (node.kind == SyncKind.MMA_WAIT)
                self.work.barriers += times * self._barriers(node)
                self.work.issued += times * self.warps * (1 + 2 * math.log2(threads_used(node.digits)))
            elif loads := self._step(node, times * self.tiles[node.target.tensor].renewal):
                slots = self.tiles[node.target.tensor].slots
                if isinstance(node, Map) and is_loop and (node.depth == 0 or (node.via == Via.TMA and slots > 1)):
                    ahead = min(ahead, max(slots - 1, 1))
                else:  # copies that stand together wait together
                    rounds = math.ceil(loads / _IN_FLIGHT)
                    waits = max(waits, rounds) if isinstance(node, Map) and node.via else waits + rounds
        self.work.stalls += times * waits
        self.work.paced += times / ahead

    def _step(self, step: Step, times: float) -> float:
        """Returns how many loads from global memory a thread makes."""
        work, accesses = self.work, [*sources(step), step.target]
        if isinstance(step, Reduce) and step.mma:
            self._product(step, times)
            return 0
        far = [access for access in accesses if self.tiles[access.tensor].space == Space.GLOBAL]
        if step.via == Via.TMA:
            sharers = work.kernel.config.cluster if self.tiles[step.target.tensor].is_multicast else 1
            self._move(far[0], step, times, 1)
            work.multicast_bytes += (
                times * math.prod(x.extent for x in step.axes) * far[0].dtype.bytes * (1 - 1 / sharers)
            )
            width = chunk_width(next(self.tiles[x.tensor] for x in accesses if x not in far))
            rows = math.prod(x.extent for x in step.axes) / width
            work.slack_bytes += times * rows * max(LINE - width * far[0].dtype.bytes, 0)
            return far[0] is not step.target
        if work.unit and step.target in far:
            work.thin_bytes += (
                times * math.prod(x.extent for x in step.axes) * self.tiles[step.target.tensor].dtype.bytes
            )
        each = registers(step.layout or ())
        walked = {step.axes[digit.axis].name for digit in step.layout or () if not digit.lane and digit.extent > 2}
        walked = walked or {axis.name for axis in step.axes}
        is_fused = isinstance(step, Reduce) and step.combine == "add" and getattr(step.value, "name", "") == "mul"
        count = 0 if isinstance(step, Map) and step.via else _arithmetic(step.value, walked) + isinstance(step, Reduce)
        work.operations += times * count * math.prod(axis.extent for axis in step.axes)
        work.issued += times * self.warps * each * (count - is_fused)
        loads, moved = 0.0, set()
        for access in accesses:
            tile = self.tiles[access.tensor]
            if tile.layout is not None or (access is step.target and step.via == Via.ASYNC):
                continue
            cost = access_cost(access, step, tile, self.sizes)
            is_masked = bool(step.mask.args) or getattr(step.value, "name", "") == "select"
            work.issued += times * self.warps * cost.instructions * (2 + 2 * is_masked if access in far else 1)
            cycles = times * self.warps * cost.instructions * cost.cycles
            work.local_cycles += cycles
            if cycles > work.cycles_in[tile.name]:
                work.cycles_in[tile.name], work.worst[tile.name] = cycles, cost
            if access in far:
                loads += cost.instructions * (access is not step.target)
                if tile.name not in moved:  # L1 serves the neighbours of a stencil, and the rest of a sector
                    moved.add(tile.name)
                    self._move(
                        access,
                        step,
                        times,
                        cost.efficiency if each == 1 or (access is step.target and cost.efficiency < 0.5) else 1,
                    )
        return loads

    def _move(self, access: Read, step: Step, times: float, efficiency: float) -> None:
        tile, traffic = self.tiles[access.tensor], self.work.traffic[access.tensor]
        shape = [max(evaluate(extent, self.sizes), 1) for extent in tile.shape]
        extents = [[axis.extent for axis in step.axes if axis.name in arg.free] for arg in access.args]
        points = math.prod(min(math.prod(own), size) for own, size in zip(extents, shape, strict=True))
        points = min(points, math.prod(axis.extent for axis in step.axes if axis.name in access.free))
        steps = [abs(evaluate(stride, self.sizes)) for stride in tile.view.strides] if tile.view else []
        run = max((math.prod(own) for own, stride in zip(extents, steps, strict=True) if stride == 1), default=1)
        moved = times * points * tile.dtype.bytes / min(efficiency, run * tile.dtype.bytes / SECTOR)
        is_near = times == 1 and access is not step.target and max(moved, traffic.bytes) <= _IN_L1
        traffic.bytes = max(moved, traffic.bytes) if is_near else moved + traffic.bytes
        traffic.size = math.prod(shape) * tile.dtype.bytes
        traffic.varies_with |= access.free | (set(self.work.extents) if access.free & self.from_data else set())
        traffic.is_written |= access is step.target

    def _product(self, step: Reduce, times: float) -> None:
        work, instruction = self.work, step.mma
        assert instruction is not None
        work.unit, layout = instruction.unit, step.layout or ()
        copies = work.kernel.config.threads / threads_used(layout)
        operations = 2 * times * copies * math.prod(axis.extent for axis in step.axes)
        operations *= math.prod(_padding(step, axis) for axis in instruction.rows)
        work.tensor_operations += operations
        work.tensor_load += operations * step.value.dtype.bytes / 2
        work.overlaps |= bool(instruction.lag)
        rows, columns = (
            registers(tuple(d for d in layout if d.axis in axes)) for axes in (instruction.rows, instruction.columns)
        )
        # What one warp, or one warpgroup, takes from shared memory for each product that it issues.
        rows, columns = instruction.unit.rows if instruction.unit.reads_shared else rows * RUN, columns * 4
        in_shared = self.tiles[next(iter(step.value.args[0].tensors))].space == Space.SHARED
        operand_bytes = operations / (rows * columns) * (rows * in_shared + columns) * step.value.dtype.bytes / 2
        work.operand_cycles += operand_bytes / LINE
        if not instruction.unit.reads_shared:
            work.issued += operations / (2 * WARP_ROWS * RUN * terms_of(step)) + operand_bytes / (WARP * VECTOR_BYTES)
