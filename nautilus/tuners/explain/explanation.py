"""Says what a schedule's kernels do and what limits them, from the roofline model and ptxas's report."""

import math
from collections.abc import Iterator, Mapping

from nautilus.codegen.ir.tile import Reduce, Step, steps
from nautilus.codegen.lower import lower
from nautilus.instructions import WARP
from nautilus.lang.ir.dtypes import BF16, F16, F32
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.nvrtc import Usage
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import factors
from nautilus.targets import REGISTER_STEP, Target
from nautilus.tuners.cost.access_cost import LINE
from nautilus.tuners.cost.roofline import MOST_RESIDENT, Estimate, estimate
from nautilus.tuners.cost.work import Work
from nautilus.tuners.explain.access_patterns import access_reports
from nautilus.tuners.explain.reports import Explanation, KernelReport
from nautilus.tuners.records.lookup import ChosenSchedule
from nautilus.tuners.space import works_of

_NEAR = 1.25  # a time within this ratio of the roofline's leaves little to gain
_IDLE = 0.15  # the share of multiprocessors without work that is worth a warning
_SHORT = 1 / 4  # if no resource is busy for this share of a kernel's time, starting it takes the most

_LIMITS = {
    "tensor cores": "the rate of the tensor cores",
    "instructions": "the rate at which warps issue instructions",
    "shared memory and L1": "the bandwidth of shared memory and L1",
    "L2": "the bandwidth of L2",
    "latency": "waiting for loads and barriers",
    "memory": "the bandwidth of global memory",
}
_REMEDIES = {
    "instructions": "Wider accesses and more elements a thread leave more of them for arithmetic.",
    "shared memory and L1": "A thread that computes a tile of several elements reuses its operands from registers.",
    "L2": "Larger tiles, cached in shared memory, read their inputs fewer times.",
    "latency": "Deeper caches (depth=) or more resident blocks would fill the waits.",
    "memory": "Only moving fewer bytes would help: fused stages, narrower types, or tiles in groups.",
}


def explain(problem: Problem, choice: ChosenSchedule, sizes: Mapping[str, int]) -> Explanation:
    """Compiles a schedule, and reports on each of its kernels.

    `sizes` holds values of the dynamic sizes, as far as they are known.
    """
    target, module, plan = problem.target, lower(problem, choice.schedule), apply_schedule(problem, choice.schedule)
    typical = problem.values(sizes)
    binary = cached_binary(module.source, target)
    kernels = tuple(
        _report(work, plan, typical, binary.functions[launch.function], binary.wgmma_serialized)
        for work, launch in zip(works_of(problem, plan, typical), module.launches, strict=True)
        if work.tasks
    )
    record = choice.record
    is_measured = record and record.measured and not choice.borrowed and typical.items() <= record.key.sizes.items()
    measured = record.seconds if record and is_measured else None
    seconds = sum(kernel.seconds for kernel in kernels)
    return Explanation(problem.algorithm.name, target.name, target.card, typical, seconds, measured, kernels)


def _report(work: Work, plan: Plan, sizes: Mapping[str, int], usage: Usage, is_serialized: bool) -> KernelReport:
    target, tasks, resources = plan.problem.target, work.tasks, work.resources
    guess, in_all = estimate(work, target), tasks * work.launches
    operations, tensor_operations = work.operations * in_all, work.tensor_operations * in_all
    traffic = {
        "memory": guess.memory_bytes,
        "L2": in_all * sum(moved.bytes for moved in work.traffic.values()),
        "shared and L1": in_all * (work.local_cycles + work.operand_cycles) * LINE,
    }
    roofs = {
        "arithmetic": max(operations / target.fma_rate, work.tensor_load * in_all / target.tensor_rate),
        "memory": guess.memory_bytes / target.memory_rate,
    }
    residents = _residents(work, usage, target)
    resident_limit, roofline_limit = min(residents, key=residents.__getitem__), max(roofs, key=roofs.__getitem__)
    resident, limit = max(residents[resident_limit], 1), max(guess.bounds, key=guess.bounds.__getitem__)
    accesses = access_reports(work.kernel, plan, sizes)
    findings = [
        _summary(guess, limit, roofs[roofline_limit]),
        *filter(None, accesses.values()),
        *_warnings(work, usage, is_serialized, target),
    ]
    return KernelReport(
        name=work.kernel.name,
        tiles=tasks,
        threads=resources.threads,
        operations=operations,
        tensor_operations=tensor_operations,
        traffic=traffic,
        intensity={level: (operations + tensor_operations) / size for level, size in traffic.items() if size},
        shared_bytes=resources.shared_bytes,
        registers=usage.registers,
        spill_bytes=usage.spill_bytes,
        resident_blocks=resident,
        resident_limit=resident_limit,
        occupancy=resident * resources.threads / target.threads_per_multiprocessor,
        waves=tasks / (resident * target.multiprocessors),
        accesses=tuple(accesses),
        roofline_seconds=roofs[roofline_limit],
        roofline_limit=roofline_limit,
        bounds=guess.bounds,
        limit=limit,
        seconds=guess.seconds,
        findings=tuple(findings),
    )


def _residents(work: Work, usage: Usage, target: Target) -> dict[str, int]:
    """Returns how many blocks each resource of a multiprocessor allows."""
    threads = math.ceil(work.resources.threads / WARP) * WARP
    registers = math.ceil(max(usage.registers, 1) / REGISTER_STEP) * REGISTER_STEP
    system = target.shared_per_multiprocessor - target.shared_per_block
    config = work.kernel.config
    return {
        "threads": target.threads_per_multiprocessor // threads,
        "shared memory": target.shared_per_multiprocessor // (work.resources.shared_bytes + system),
        "registers": target.registers_per_multiprocessor // (threads * registers),
        "the hardware": MOST_RESIDENT,
        **({"persistent()": config.occupancy} if config.persistent else {}),
        "the grid": math.ceil(work.tasks / target.multiprocessors),
    }


def _summary(guess: Estimate, limit: str, roofline: float) -> str:
    """Says in a sentence or two what limits a kernel, and what would help."""
    if max(guess.bounds.values()) < guess.seconds * _SHORT:
        return "It is so short that starting it takes most of its time."
    summary = f"It is limited by {_LIMITS.get(limit, limit)}"
    if guess.seconds <= _NEAR * roofline:
        return f"{summary}, and is near the roofline."
    return f"{summary}, at {roofline / guess.seconds:.0%} of the roofline's speed. {_REMEDIES.get(limit, '')}".strip()


def _is_mixed_matmul(step: Step) -> bool:
    """Whether a step is a matmul of a 16-bit operand and an f32 one, which keeps it off the tensor cores."""
    parts = (
        factors(step.value) if isinstance(step, Reduce) and step.combine == "add" and step.value.dtype == F32 else []
    )
    narrow = [x for x in parts if (x.args[0] if getattr(x, "name", "") == "promote" else x).dtype in (F16, BF16)]
    varying = {frozenset(part.free & step.target.free) for part in parts}
    return 0 < len(narrow) < len(parts) and len(varying) > 1


def _warnings(work: Work, usage: Usage, is_serialized: bool, target: Target) -> Iterator[str]:
    """Yields a sentence for each thing that slows the kernel down, other than its accesses."""
    if usage.spill_bytes:
        yield f"Each thread spills {usage.spill_bytes} bytes of registers. Smaller tiles or lower occupancy would fit."
    elif usage.stack_bytes:
        yield f"Each thread keeps {usage.stack_bytes} bytes in local memory, which is far slower than registers."
    if is_serialized and work.unit and work.unit.is_async:
        yield "ptxas does not overlap the wgmma instructions, so it will be far slower than estimated."
    if any(map(_is_mixed_matmul, steps(work.kernel.body))):
        yield "A product of a 16-bit operand and an f32 one cannot use tensor cores. Cast the f32 one to allow them."
    count = target.multiprocessors
    if work.tasks < (1 - _IDLE) * count:
        yield f"Only {work.tasks} of the {count} multiprocessors get a tile."
    elif (idle := 1 - work.tasks / (math.ceil(work.tasks / count) * count)) > _IDLE:
        yield f"{work.tasks} tiles do not divide among {count} multiprocessors, which idle for {idle:.0%} of the time."
    if work.kernel.config.threads < WARP:
        yield f"A block has {work.kernel.config.threads} of a warp's {WARP} threads, and the other lanes idle."
