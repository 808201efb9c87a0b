"""The features of a candidate, for cost models. All are counted or estimated from the Tile program; none is measured.

Beside the totals there are shares and ratios, which mean the same for any kernel at any size. Those are what lets a
model that was trained on some kernels rank the candidates of others.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from nautilus.codegen.ir.layout import registers, span_along, threads_used
from nautilus.codegen.ir.tile import Body, Reduce, SerialLoop, sources, steps
from nautilus.instructions import LINE_BYTES, UNITS, VECTOR_BYTES, WARP, Via
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import TRUE
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.targets import Target
from nautilus.tuners.cost.access_cost import access_cost
from nautilus.tuners.cost.from_data import traced
from nautilus.tuners.cost.roofline import Estimate, describe, estimate
from nautilus.tuners.cost.work import Work, points_of

HOLE = "hole:"  # begins the name of a feature that is a hole's value, and so means nothing to another kernel


def features_of(works: Sequence[Work], target: Target, sizes: Mapping[str, int]) -> dict[str, float]:
    """Returns a candidate's features.

    Totals are over all its kernels, and the rest describe the slowest. `sizes` are typical values of the dynamic sizes.
    """
    found = describe(works, target)
    if works:
        work, guess = max(((work, estimate(work, target)) for work in works), key=lambda pair: pair[1].seconds)
        found |= _traffic(found, works, target) | _launch(work, guess, target) | _loops(work, sizes)
        found |= _tiles(work) | _accesses(work, sizes)
        found |= {f"share_{name.lower().replace(' ', '_')}": x / guess.seconds for name, x in guess.bounds.items()}
        found["share_slowest_kernel"] = guess.seconds / found["seconds"]
    return {name: float(value) for name, value in found.items()}


def hole_features(answers: Mapping[str, int | str]) -> dict[str, float]:
    """Turns the values of holes into features. A number stands for itself, and a word gets a feature of its own."""
    numbers = {f"{HOLE}{name}": float(value) for name, value in answers.items() if isinstance(value, int)}
    return numbers | {f"{HOLE}{name}={value}": 1.0 for name, value in answers.items() if isinstance(value, str)}


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _traffic(totals: Mapping[str, float], works: Sequence[Work], target: Target) -> dict[str, float]:
    operations = totals["operations"] + totals["tensor_operations"]
    memory, l2 = totals["memory_bytes"], totals["l2_bytes"]
    local = sum(work.tasks * (work.local_cycles + work.operand_cycles) * LINE_BYTES for work in works)
    tensors = {name: traffic.size for work in works for name, traffic in work.traffic.items()}
    written = sum(traffic.size for work in works for traffic in work.traffic.values() if traffic.is_written)
    arithmetic = max(totals["operations"] / target.fma_rate, totals["tensor_operations"] / target.tensor_rate)
    return {
        "local_bytes": local,
        "memory_intensity": _ratio(operations, memory),
        "l2_intensity": _ratio(operations, l2),
        "local_intensity": _ratio(operations, local),
        "l2_hit_rate": max(1 - _ratio(max(memory - written, 0), l2), 0),  # to the hardware, every write is a hit
        "memory_rereads": _ratio(memory, sum(tensors.values())),
        "roofline_share": max(arithmetic, memory / target.memory_rate) / totals["seconds"],
    }


def _launch(work: Work, guess: Estimate, target: Target) -> dict[str, float]:
    config, resources, count = work.kernel.config, work.resources, target.multiprocessors
    extents = [extent for extent in work.extents.values() if extent > 1]
    moved = sum(traffic.bytes for traffic in work.traffic.values())
    return {
        "occupancy": guess.resident * resources.threads / target.threads_per_multiprocessor,
        "occupancy_asked": config.occupancy,
        "register_limit": resources.worker_registers,
        "register_pressure": work.registers / resources.worker_registers,
        "shared_share": guess.resident * resources.shared_bytes / target.shared_per_multiprocessor,
        "last_wave": _ratio(guess.waves, math.ceil(guess.waves)),
        "busy_multiprocessors": _ratio(work.tasks, math.ceil(work.tasks / count) * count),
        "grid_axes": len(extents),
        "grid_fastest": extents[-1] if extents else 1,
        "grid_group": config.group[1] if config.group else 1,
        "cluster": config.cluster,
        "persistent": config.persistent,
        "warps": math.ceil(config.threads / WARP),
        "loaders": config.loaders,
        "turns": config.turns,
        "lagged": work.overlaps,
        **{name: work.unit == unit for name, unit in UNITS.items() if unit.is_tensor_core},
        "block_bytes": moved,
        "thread_bytes": moved / config.threads,
        "warp_instructions": work.issued / math.ceil(config.threads / WARP),
        "instructions_per_barrier": work.issued / (1 + work.barriers),
    }


def _nests(body: Body, ranges: Ranges, outer: tuple[float, ...] = ()) -> Iterator[tuple[float, ...]]:
    """Yields, for each serial loop, the most iterations of those around it and its own."""
    for node in body:
        if isinstance(node, SerialLoop) and not node.unroll:
            nest = (*outer, min(max(ranges.bounds(node.extent)[1], 0), 2**31))
            yield nest
            yield from _nests(node.body, ranges, nest)
        elif isinstance(node, SerialLoop):
            yield from _nests(node.body, ranges, outer)


def _loops(work: Work, sizes: Mapping[str, int]) -> dict[str, float]:
    ranges = Ranges({**work.kernel.ranges().intervals, **{name: (size, size) for name, size in sizes.items()}})
    nests = list(_nests(work.kernel.body, ranges))
    return {
        "loop_depth": max(map(len, nests), default=0),
        "loops": len(nests),
        "iterations": max(map(math.prod, nests), default=1),
    }


def _tiles(work: Work) -> dict[str, float]:
    """Describes the largest reduction, or else the largest step: its tile, and what one thread has of it."""
    body, threads = steps(work.kernel.body), work.kernel.config.threads
    if not body:
        return {}
    step = max(body, key=lambda step: (isinstance(step, Reduce), points_of(step)))
    layout, tiles = step.layout or (), work.kernel.tiles
    kept = [at for at, axis in enumerate(step.axes) if axis.name in step.target.free and axis.extent > 1]
    outputs = math.prod(step.axes[at].extent for at in kept)
    padded = math.prod(max(span_along(layout, at), axis.extent) for at, axis in enumerate(step.axes))
    return {
        "steps": len(body),
        "masked_steps": len([other for other in body if other.mask is not TRUE]) / len(body),
        "tile_outputs": outputs,
        "tile_terms": _ratio(points_of(step), outputs),
        "tile_first": step.axes[kept[0]].extent if kept else 1,
        "tile_last": step.axes[kept[-1]].extent if kept else 1,
        "thread_points": registers(layout),
        "unrolled_points": sum(registers(other.layout or ()) for other in body),
        "independent_results": registers(tuple(digit for digit in layout if digit.axis in kept)),
        "threads_per_result": threads_used(digit for digit in layout if digit.axis not in kept),
        "active_lanes": min(threads_used(layout) / (math.ceil(threads / WARP) * WARP), 1)
        * _ratio(points_of(step), padded),
        "pipeline_depth": max((tile.slots for tile in tiles.values()), default=1),
        "shared_tiles": len([tile for tile in tiles.values() if tile.space == MemorySpace.SHARED]),
    }


def _accesses(work: Work, sizes: Mapping[str, int]) -> dict[str, float]:
    """Describes the worst of the kernel's accesses to global and to shared memory, and counts its kinds of copy."""
    kernel, found = work.kernel, dict.fromkeys(("tma_loads", "tma_stores", "async_loads", "independent_loads"), 0.0)
    worst = dict.fromkeys(("read_coalescing", "write_coalescing"), 1.0)
    worst |= dict.fromkeys(("read_vector_bytes", "write_vector_bytes"), VECTOR_BYTES)
    for step in steps((*kernel.loader, *kernel.body)):
        via = step.via
        for access in (*sources(step), step.target):
            tile, action = kernel.tiles[access.tensor], "write" if access is step.target else "read"
            if tile.space != MemorySpace.GLOBAL:
                continue
            if via == Via.TMA:
                found["tma_stores" if action == "write" else "tma_loads"] += 1
                continue
            cost = access_cost(traced(access, kernel), step, tile, sizes)
            own = registers(tuple(digit for digit in step.layout or () if step.axes[digit.axis].name in access.free))
            width = _ratio(own, cost.instructions) * tile.dtype.bytes
            worst[f"{action}_coalescing"] = min(worst[f"{action}_coalescing"], cost.efficiency)
            worst[f"{action}_vector_bytes"] = min(worst[f"{action}_vector_bytes"], width)
            found["async_loads"] += 1 if via == Via.ASYNC else 0
            if action == "read":
                found["independent_loads"] = max(found["independent_loads"], cost.instructions)
    shared = {name: cost for name, cost in work.worst.items() if kernel.tiles[name].space == MemorySpace.SHARED}
    cycles = sum(work.cycles_in[name] for name in shared)
    wasted = sum(work.cycles_in[name] * (1 - 1 / max(cost.conflicts, 1)) for name, cost in shared.items())
    conflicts = max((cost.conflicts for cost in shared.values()), default=1)
    return found | worst | {"bank_conflicts": conflicts, "conflict_share": _ratio(wasted, cycles)}
