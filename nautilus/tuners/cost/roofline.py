"""The roofline model: a kernel's time from its work, the target's rates, occupancy and waves. All are estimates.

Its constants were fitted to the measured spaces in benchmarks/spaces, and to variants of programs that the cliff
finder drew.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nautilus.codegen.persistent_loops import persistent_loop
from nautilus.instructions import WARP
from nautilus.schedule.recurrences.forms import Barrier
from nautilus.targets import LAUNCH, SCHEDULERS, Target
from nautilus.tuners.cost.work import Work

_BETWEEN_STEPS = {Barrier.LAUNCH: LAUNCH, Barrier.GRID: 1e-6, Barrier.CLUSTER: 0.4e-6}
_LATENCY = 500  # cycles, of a load from global memory on a busy GPU
_COLD = 1400  # the same for a pipeline's copy, which waits behind others and often misses L2
_BARRIER, _MMA_WAIT, _START, _CLUSTER = 50, 55, 150, 1300  # cycles
_FRAGMENT_STORE = 0.05  # cycles for a byte of results that goes to global memory straight from fragments
_SHORT_ROW = 0.8  # the share of the bytes by which TMA's rows fall short of a line that costs L2's time
_MULTICAST = 0.25  # the share of the bytes that other blocks fetch for this one that saves L2's time
_FILL = 2500  # cycles that a loop with a lag takes to fill and to drain
_L2_PORT = 64  # bytes a cycle, for one multiprocessor
_SPARE_REGISTERS = 1.2  # unless it is told otherwise, ptxas uses this many times the registers that a kernel needs
_LONE_WARP = 0.7  # how much longer a scheduler takes to issue if it has only one warp
_SQUEEZED = 16  # registers that ptxas saves where it must, by loading less far ahead
_DISPATCH = 140  # cycles from the start of one block on a multiprocessor to that of the next, at the least
_SPILL_DOUBLES = 12  # so many spilled registers double a thread's instructions
_FEW_MMA_WARPS = 1.1  # tensor cores take this much longer with fewer than two warps a scheduler
_PING_PONG, _OVERLAPPED = 0.8, 0.5  # the share of the shorter of MMAs and other work that the longer one hides
_UNHIDDEN = 0.1  # the share of the shorter of computing and waiting that still adds to the time
_IN_STEP = 4  # fewer resident blocks than this start and end together, in whole rounds
_OUT_OF_STEP = 2  # lone blocks drift apart, so that each has so many times its share of memory's rate
_LARGEST_GPC, _TPC = 18, 2  # multiprocessors in a graphics processing cluster, and in each of the pairs that make it
_L2_PARTS = 4  # a tensor that takes up to one part in so many of L2 stays there, and one of twice that size does not


@dataclass(frozen=True)
class Estimate:
    """The roofline model's estimate for one kernel, over all its launches in a call."""

    seconds: float
    bounds: dict[str, float]  # the seconds that each resource would take alone
    resident: int  # blocks on a multiprocessor
    waves: float
    memory_bytes: float
    spilled: int  # registers


def _blend(*times: float) -> float:
    """Returns the time of activities that overlap, which is a little more than the longest of them."""
    return float(sum(time**4 for time in times) ** 0.25)


def _resident(work: Work, target: Target) -> int:
    """Estimates how many blocks a multiprocessor holds at once."""
    resources, config = work.resources, work.kernel.config
    if config.persistent or config.loaders:
        return config.occupancy
    threads = math.ceil(resources.threads / WARP) * WARP
    registers = min(round(work.registers * _SPARE_REGISTERS), resources.registers)
    return max(1, min(target.block_limits(threads, resources.shared_bytes, registers).values()))


def _memory_bytes(work: Work, together: int, target: Target) -> float:
    """Estimates the bytes that move between L2 and global memory, if `together` blocks run at once.

    Blocks that run together share what they read, and L2 keeps it for later ones only if it all fits.
    """
    spans, left, group = dict[str, float](), float(together), work.kernel.config.group
    if group:
        spans[group[0]] = min(group[1], work.extents[group[0]], together)
        left /= max(spans[group[0]], 1)
    for name, extent in reversed(work.extents.items()):
        more = max(min(left, extent / max(spans.get(name, 1), 1)), 1)
        spans[name], left = spans.get(name, 1) * more, left / more
    total = 0.0
    for traffic in work.traffic.values():
        shared_by = math.prod(span for name, span in spans.items() if name not in traffic.varies_with)
        again = traffic.bytes * work.tasks / max(shared_by, 1)
        passes = math.prod(extent for name, extent in work.extents.items() if name not in traffic.varies_with)
        distinct = min(again, traffic.size * passes / max(shared_by, 1))
        if not traffic.is_gathered and _L2_PARTS * distinct * together / max(work.tasks, 1) <= 2 * target.l2_bytes:
            again = distinct  # L2 still has a halo when the neighbour reads it, and a row when its block returns
        if traffic.is_selected:  # tiles come sorted by what they read, or neighbours have much the same lists
            again = min(again, traffic.size)
        missed = min(max(_L2_PARTS * traffic.size / target.l2_bytes - 1, 0), 1)
        total += min(traffic.size, again) + missed * max(again - traffic.size, 0)
    return total


def _busiest_share(warps: int) -> float:
    """The share of a multiprocessor's warps that its busiest scheduler has: a third, if there are six."""
    return math.ceil(warps / SCHEDULERS) / warps


def _issue_cycles(work: Work, warps: int, spilled: int, target: Target) -> float:
    """Estimates the cycles in which a block's instructions issue, if its multiprocessor has so many warps."""
    # One warp cannot issue in every cycle, so a scheduler needs two or more.
    too_few_warps = 1 + _LONE_WARP * min(SCHEDULERS / warps, 1) ** 2
    cycles = work.issued * _busiest_share(warps) * too_few_warps * (1 + spilled / _SPILL_DOUBLES)
    return cycles * (2 * SCHEDULERS * WARP * target.multiprocessors * target.clock / target.fma_rate)


def _tensor_cycles(work: Work, warps: int, target: Target) -> float:
    """Estimates the cycles that a block keeps the tensor cores busy."""
    rate = target.rate_of(work.unit) if work.unit else target.tensor_rate
    cycles = work.tensor_load / (rate / target.multiprocessors / target.clock) * SCHEDULERS * _busiest_share(warps)
    return cycles * _FEW_MMA_WARPS if work.unit and warps < 2 * SCHEDULERS else cycles


def _core_cycles(work: Work, issue: float, tensor: float, resident: int) -> float:
    """Combines a block's MMAs and its threads' other work, which may overlap in part."""
    mma = max(tensor, work.operand_cycles) + _MMA_WAIT * work.mma_waits / resident
    threads = max(issue, work.local_cycles) + min(issue, work.local_cycles) / 2
    threads += _FRAGMENT_STORE * work.fragment_store_bytes
    overlaps = work.overlaps or (resident > 1 and work.unit is not None)
    hidden = _PING_PONG if work.kernel.config.turns else _OVERLAPPED if overlaps else 0
    return mma + threads - hidden * min(mma, threads)


def _l2_cycles(work: Work, target: Target) -> float:
    """Estimates the cycles that a block's traffic takes through L2."""
    port = min(_L2_PORT, target.l2_rate / target.clock / max(min(work.tasks, target.multiprocessors), 1))
    moved = sum(traffic.bytes for traffic in work.traffic.values())
    return (moved + _SHORT_ROW * work.short_row_bytes - _MULTICAST * work.multicast_bytes) / port


def _cycles_alone(work: Work, core: float) -> float:
    """Estimates the cycles that a block takes from start to end, with no other block to fill its waits."""
    is_persistent, start = work.kernel.config.persistent, 0
    if not is_persistent:
        waits_for_first_copy = work.pipelined_stalls and not work.stalls
        start = _LATENCY + _START if waits_for_first_copy else _START
    if work.overlaps:
        start += _FILL if is_persistent else 2 * _FILL
    return _blend(core, work.pipelined_stalls * _COLD) + work.stalls * _LATENCY + work.barriers * _BARRIER + start


def _barrier(work: Work) -> Barrier:
    """How a kernel waits for the step before it: by a new launch, or at a barrier in a persistent loop."""
    return next((loop.barrier for loop in persistent_loop(work.kernel.host_loops)[-1:]), Barrier.LAUNCH)


def _usable_multiprocessors(work: Work, target: Target) -> int:
    """Counts the multiprocessors that get blocks. A cluster lies within one GPC, so some in each GPC stay idle.

    By cuOccupancyMaxActiveClusters, clusters of 4 or 8 use 120 to 124 of an H100's 132, however small the blocks are.
    """
    if _barrier(work) == Barrier.CLUSTER:
        return target.blocks_per_cluster
    gpcs = math.ceil(target.multiprocessors / _LARGEST_GPC)
    return max(target.multiprocessors - (gpcs if work.kernel.config.cluster > _TPC else 0), 1)


def estimate(work: Work, target: Target) -> Estimate:
    """Estimates a kernel's time, as that of its busiest multiprocessor, of L2 or of memory, whichever limits it."""
    count, config = _usable_multiprocessors(work, target), work.kernel.config
    each = math.ceil(work.tasks / count)  # points of the grid, for the busiest multiprocessor
    resident = max(1, min(_resident(work, target), each))
    warps = math.ceil(config.threads / WARP) * resident
    spilled = max(work.registers - _SQUEEZED - work.resources.worker_registers, 0)
    issue, tensor = _issue_cycles(work, warps, spilled, target), _tensor_cycles(work, warps, target)
    core = _core_cycles(work, issue, tensor, resident)
    alone = _cycles_alone(work, core)
    rounds = math.ceil(each / resident) if resident < _IN_STEP else each / resident
    cycles = max(each * core, rounds * alone) + _UNHIDDEN * min(each * core, rounds * (alone - core))
    dispatch = 0 if config.persistent else each * _DISPATCH
    cycles = max(cycles, dispatch)
    memory = _memory_bytes(work, min(work.tasks, count * resident), target)
    bounds = {
        "tensor cores": each * tensor / target.clock,
        "instructions": each * issue / target.clock,
        "shared memory and L1": each * (work.local_cycles + work.operand_cycles) / target.clock,
        "L2": each * _l2_cycles(work, target) / target.clock,
        "latency": max(rounds * (alone - core), dispatch) / target.clock,
        "memory": memory / target.memory_rate,
    }
    seconds = _blend(cycles / target.clock, bounds["L2"], bounds["memory"]) + _BETWEEN_STEPS[_barrier(work)]
    if config.cluster > 1:
        seconds += _CLUSTER / target.clock
    if not work.pipelined_stalls:  # a block loads, computes and stores in turn, and only others can fill its gaps
        seconds += min(cycles / target.clock, bounds["memory"]) / max(resident**2, _OUT_OF_STEP)
    bounds = {name: bound * work.launches for name, bound in bounds.items()}
    waves = work.tasks / (count * resident)
    return Estimate(seconds * work.launches, bounds, resident, waves, memory * work.launches, spilled)


def describe(works: Sequence[Work], target: Target) -> dict[str, float]:
    """Returns the basic features of a candidate: sums over its kernels, and the shape of the slowest."""
    pairs = [(work, estimate(work, target)) for work in works]
    found = {"kernels": float(len(works)), "seconds": sum(guess.seconds for _, guess in pairs)}
    if not pairs:
        return found
    work, guess = max(pairs, key=lambda pair: pair[1].seconds)
    return found | {
        "operations": sum(w.operations * w.tasks for w in works),
        "tensor_operations": sum(w.tensor_operations * w.tasks for w in works),
        "instructions": sum(w.issued * w.tasks for w in works),
        "l2_bytes": sum((sum(x.bytes for x in w.traffic.values()) - w.multicast_bytes) * w.tasks for w in works),
        "memory_bytes": sum(g.memory_bytes for _, g in pairs),
        "blocks": work.tasks,
        "threads": work.resources.threads,
        "shared_bytes": work.resources.shared_bytes,
        "registers": work.registers,
        "spilled": guess.spilled,
        "resident": guess.resident,
        "waves": guess.waves,
        "barriers": work.barriers,
        "stalls": work.stalls,
        **{f"seconds_{name.lower().replace(' ', '_')}": seconds for name, seconds in guess.bounds.items()},
    }
