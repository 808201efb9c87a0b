"""The roofline model: a kernel's time from its work, the target's rates, occupancy and waves. All are estimates.

Its constants were fitted to the measured spaces in benchmarks/spaces.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nautilus.instructions import WARP
from nautilus.targets import Target
from nautilus.tuners.cost.work import Work

_LAUNCH = 2.5e-6  # seconds
_LATENCY = 800  # cycles, of a load from global memory on a busy GPU
_COLD = 1400  # the same for a pipeline's copy, which waits behind others and often misses L2
_BARRIER, _RETIRE, _START, _CLUSTER = 50, 55, 150, 1300  # cycles
_THIN = 0.05  # cycles for a byte of such results
_SLACK, _MULTICAST = 0.45, 0.25  # the shares of such bytes that cost L2's time, and that are saved
_FILL = 2500  # cycles that a lagged pipeline takes to fill and to drain
_L2_PORT = 64  # bytes a cycle, for one multiprocessor
_SCHEDULERS = 4
_RESIDENT = 32  # blocks on a multiprocessor, at most


@dataclass(frozen=True)
class Estimate:
    seconds: float
    bounds: dict[str, float]  # the seconds that each resource would take alone
    resident: int  # blocks on a multiprocessor
    waves: float
    memory_bytes: float
    spilled: int  # registers


def _blend(*times: float) -> float:
    """Work that overlaps takes a little longer than its longest part."""
    return float(sum(time**4 for time in times) ** 0.25)


def _resident(work: Work, target: Target) -> int:
    resources, config = work.resources, work.kernel.config
    if config.persistent or config.loaders:
        return config.occupancy
    threads = math.ceil(resources.threads / WARP) * WARP
    # Unless it is told otherwise, ptxas uses more registers than a kernel needs.
    registers = min(round(work.registers * 1.2), resources.registers)
    by_registers = target.registers_per_multiprocessor // (threads * math.ceil(registers / 8) * 8)
    by_shared = target.shared_per_multiprocessor // (resources.shared_bytes + 1024)
    return max(1, min(by_registers, by_shared, target.threads_per_multiprocessor // threads, _RESIDENT))


def _memory_bytes(work: Work, together: int, target: Target) -> float:
    """Blocks that run together share what they read, and L2 keeps it for later ones only if it all fits."""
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
        missed = min(max(4 * traffic.size / target.l2_bytes - 1, 0), 1)
        total += min(traffic.size, again) + missed * max(again - traffic.size, 0)
    return total


def estimate(work: Work, target: Target) -> Estimate:
    count, config = target.multiprocessors, work.kernel.config
    each = math.ceil(work.tasks / count)  # points of the grid, for the busiest multiprocessor
    resident = max(1, min(_resident(work, target), each))
    warps = math.ceil(config.threads / WARP) * resident
    spilled = max(work.registers - work.resources.worker_registers, 0)
    # One warp cannot issue in every cycle, so a scheduler needs two or more.
    issue = work.issued / min(warps, _SCHEDULERS) * (1 + 0.45 * min(_SCHEDULERS / warps, 1) ** 2) * (1 + spilled / 12)
    issue *= 2 * _SCHEDULERS * WARP * count * target.clock / target.fma_rate
    rate = target.rate_of(work.unit) if work.unit else target.tensor_rate
    tensor = work.tensor_load / (rate / count / target.clock) * max(_SCHEDULERS / warps, 1)
    tensor *= 1.1 if work.unit and warps < 2 * _SCHEDULERS else 1
    products, threads = (
        max(tensor, work.operand_cycles) + _RETIRE * work.retirements / resident,
        max(issue, work.local_cycles) + min(issue, work.local_cycles) / 2 + _THIN * work.thin_bytes,
    )
    hidden = 0.8 if config.turns else 0.5 if work.overlaps or (resident > 1 and work.unit) else 0
    core = products + threads - hidden * min(products, threads)
    port = min(_L2_PORT, target.l2_rate / target.clock / max(min(work.tasks, count), 1))
    moved = sum(traffic.bytes for traffic in work.traffic.values())
    l2 = (moved + _SLACK * work.slack_bytes - _MULTICAST * work.multicast_bytes) / port
    once = 0 if config.persistent else _LATENCY * bool(work.paced and not work.stalls) + _START
    once += _FILL * work.overlaps * (1 if config.persistent else 2)
    alone = _blend(core, work.paced * _COLD) + work.stalls * _LATENCY + work.barriers * _BARRIER + once
    rounds = math.ceil(each / resident) if resident < 4 else each / resident
    cycles = max(each * core, rounds * alone) + 0.1 * min(each * core, rounds * (alone - core))
    memory = _memory_bytes(work, min(work.tasks, count * resident), target)
    bounds = {
        "tensor cores": each * tensor / target.clock,
        "instructions": each * issue / target.clock,
        "shared memory and L1": each * (work.local_cycles + work.operand_cycles) / target.clock,
        "L2": each * l2 / target.clock,
        "latency": rounds * (alone - core) / target.clock,
        "memory": memory / target.memory_rate,
    }
    seconds = _blend(cycles / target.clock, bounds["L2"], bounds["memory"]) + _LAUNCH
    seconds += _CLUSTER * (config.cluster > 1) / target.clock
    if not work.paced:  # a block loads, computes and stores in turn, and only others can fill its gaps
        seconds += min(cycles / target.clock, bounds["memory"]) / resident**2
    bounds = {name: bound * work.launches for name, bound in bounds.items()}
    waves = work.tasks / (count * resident)
    return Estimate(seconds * work.launches, bounds, resident, waves, memory * work.launches, spilled)


def describe(works: Sequence[Work], target: Target) -> dict[str, float]:
    """Numbers for a model to learn from: sums over the kernels, and the shape of the slowest."""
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
