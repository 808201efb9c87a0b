"""Explains a call: how far it is from its floor and why, and what each kernel does.

The floor is the time to read each input and write each output once, or to do the arithmetic at the peak rate if that
takes longer. The figures come from the roofline model and from ptxas.
"""

import math
from collections.abc import Iterator, Mapping

from nautilus.codegen.ir.tile import Uniform, walk
from nautilus.codegen.lower import lower
from nautilus.codegen.module import Module
from nautilus.codegen.persistent_loops import launches_of
from nautilus.codegen.to_tiles.kernels import copied_updates
from nautilus.instructions import LINE_BYTES, WARP
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.nvrtc import Usage
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.targets import LAUNCH, Target
from nautilus.tuners.cost.floor import floors_of
from nautilus.tuners.cost.roofline import Estimate, estimate
from nautilus.tuners.cost.work import Work
from nautilus.tuners.explain.access_patterns import access_reports
from nautilus.tuners.explain.call_losses import fusion_losses, helper_loss
from nautilus.tuners.explain.kernel_losses import LIMITS, REMEDIES, KernelLosses
from nautilus.tuners.explain.reports import NEAR, AccessReport, Explanation, KernelReport, largest
from nautilus.tuners.records.lookup import ChosenSchedule
from nautilus.tuners.space import works_of

_IDLE = 0.15  # the share of multiprocessors without work that is worth a warning
_SHORT = 1 / 4  # if no resource is busy for this share of a kernel's time, starting it takes the most
_EXACT_PRODUCTS = 'Exact f32 products use no tensor cores. With math "tf32" or "split" they do, and the floor is lower.'
_LENGTHS_FROM_DATA = "Lengths that are read from data are taken at their most; rows that share an array, as equal."


def explain(
    problem: Problem, choice: ChosenSchedule, written: Schedule, served: Module, sizes: Mapping[str, int]
) -> Explanation:
    """Compiles a schedule, and reports on the whole call and on each of its kernels.

    `written` is the user's part of the schedule, and `served` the module that a call runs, with any fallback. `sizes`
    holds values of the dynamic sizes, as far as they are known.
    """
    target, module, plan = problem.target, lower(problem, choice.schedule), apply_schedule(problem, choice.schedule)
    typical, binary = problem.values(sizes), cached_binary(module.source, target)
    works = works_of(problem, plan, typical)
    launched = [x for x in zip(works, launches_of([work.kernel for work in works], module), strict=True) if x[0].tasks]
    works = [work for work, _ in launched]
    floor, floors = floors_of(plan, works, typical)
    kernels, losses, notes = [], list(fusion_losses(plan, works, floors, choice, written)), []
    for (work, launch), own_floor in zip(launched, floors, strict=True):
        usage, accesses = binary.functions[launch.function], access_reports(work.kernel, plan, typical)
        kernels.append(_report(work, target, accesses, usage, binary.wgmma_serialized))
        if work.kernel.name in plan.kernels:
            found = KernelLosses(work, plan, typical, own_floor, usage, accesses)
            losses += found
            if found.could_use_tf32:
                notes.append(_EXACT_PRODUCTS)
        else:
            losses.append(helper_loss(work, plan))
        if any(isinstance(node, Uniform) and node.value.tensors for node in walk(work.kernel.body)):
            notes.append(_LENGTHS_FROM_DATA)
    notes += [
        f"{name} is computed into a workspace and then copied: {why}." for name, why in copied_updates(plan).items()
    ]
    record = choice.record
    is_measured = record and record.measured and not choice.borrowed and typical.items() <= record.key.sizes.items()
    seconds = sum(kernel.seconds for kernel in kernels)
    is_tiny = bool(kernels) and floor.seconds < LAUNCH
    if is_tiny and len(kernels) == 1:  # the floor has its launch
        losses = [loss for loss in losses if loss.kind != "launches"]
    return Explanation(
        kernel=problem.algorithm.name,
        target=target.name,
        card=target.card,
        dynamic=typical,
        seconds=seconds,
        measured_seconds=record.seconds if record and is_measured else None,
        floor_seconds=LAUNCH if is_tiny else floor.seconds,
        floor_limit="launch" if is_tiny else floor.limit,
        floor_bytes=floor.bytes,
        workspace_bytes=sum(evaluate(space.bytes, typical) for space in served.workspaces),
        losses=largest(losses, seconds),
        notes=tuple(dict.fromkeys(notes)),
        kernels=tuple(kernels),
    )


def _report(
    work: Work, target: Target, accesses: Mapping[AccessReport, str | None], usage: Usage, is_serialized: bool
) -> KernelReport:
    tasks, resources = work.tasks, work.resources
    guess, in_all = estimate(work, target), tasks * work.launches
    operations, tensor_operations = work.operations * in_all, work.tensor_operations * in_all
    traffic = {
        "memory": guess.memory_bytes,
        "L2": in_all * sum(moved.bytes for moved in work.traffic.values()),
        "shared and L1": in_all * (work.local_cycles + work.operand_cycles) * LINE_BYTES,
    }
    roofs = {
        "arithmetic": max(operations / target.fma_rate, work.tensor_load * in_all / target.tensor_rate),
        "memory": guess.memory_bytes / target.memory_rate,
    }
    residents = _residents(work, usage, target)
    resident_limit, roofline_limit = min(residents, key=residents.__getitem__), max(roofs, key=roofs.__getitem__)
    resident, limit = max(residents[resident_limit], 1), max(guess.bounds, key=guess.bounds.__getitem__)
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
    config = work.kernel.config
    return {
        **target.block_limits(threads, work.resources.shared_bytes, usage.registers),
        **({"persistent()": config.occupancy} if config.persistent else {}),
        "the grid": math.ceil(work.tasks / target.multiprocessors),
    }


def _summary(guess: Estimate, limit: str, roofline: float) -> str:
    """Says in a sentence or two what limits a kernel, and what would help."""
    if max(guess.bounds.values()) < guess.seconds * _SHORT:
        return "It is so short that starting it takes most of its time."
    summary = f"It is limited by {LIMITS.get(limit, limit)}"
    if guess.seconds <= NEAR * roofline:
        return f"{summary}, and is near the roofline."
    return f"{summary}, at {roofline / guess.seconds:.0%} of the roofline's speed. {REMEDIES.get(limit, '')}".strip()


def _warnings(work: Work, usage: Usage, is_serialized: bool, target: Target) -> Iterator[str]:
    """Yields a sentence for each thing that slows the kernel down, other than its accesses."""
    if usage.spill_bytes:
        yield f"Each thread spills {usage.spill_bytes} bytes of registers. Smaller tiles or lower occupancy would fit."
    elif usage.stack_bytes:
        yield f"Each thread keeps {usage.stack_bytes} bytes in local memory, which is far slower than registers."
    if is_serialized and work.unit and work.unit.is_async:
        yield "ptxas does not overlap the wgmma instructions, so it will be far slower than estimated."
    count = target.multiprocessors
    if work.tasks < (1 - _IDLE) * count:
        yield f"Only {work.tasks} of the {count} multiprocessors get a tile."
    elif (idle := 1 - work.tasks / (math.ceil(work.tasks / count) * count)) > _IDLE:
        yield f"{work.tasks} tiles do not divide among {count} multiprocessors, which idle for {idle:.0%} of the time."
    if work.kernel.config.threads < WARP:
        yield f"A block has {work.kernel.config.threads} of a warp's {WARP} threads, and the other lanes idle."
