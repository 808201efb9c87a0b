"""Specializes a dynamic kernel for the sizes around a tuned one, so that it is nearly as fast as with fixed sizes.

The version has the winner's own schedule. Its sizes are bounded, so that indices have 32 bits. Where a tuned size is a
multiple of its tile, the version serves only such multiples, and needs no masks. A size is fixed if the schedule needs
that, as for a row in registers, or would otherwise be slower.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

from nautilus.codegen.ir.tile import Map, Reduce, SerialLoop, TileKernel, Uniform, walk
from nautilus.codegen.lower import lower, tile_program
from nautilus.codegen.module import Module
from nautilus.errors import DeviceError, NautilusError, ScheduleError
from nautilus.instructions import Via
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.expr import Const, Expr, Op, nodes
from nautilus.runtime.cache import cached_binary
from nautilus.schedule.alignment import narrowed
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.select import sizes_in
from nautilus.schedule.size_sets import SizeRange, SizeSet
from nautilus.tuners.cost.roofline import estimate
from nautilus.tuners.records.cases import Case
from nautilus.tuners.records.choose import schedule_of
from nautilus.tuners.records.lookup import ChosenSchedule
from nautilus.tuners.space import works_of

_REACH = 4  # the factor by which a size may differ from the tuned one
_SHORT_REACH = 2  # the same upwards, where `_REACH` would take offsets beyond 32 bits
_TOLERANCE = 1.05  # of the estimate with fixed sizes


def estimate_seconds(problem: Problem, schedule: Schedule, sizes: Mapping[str, int]) -> float:
    """Returns the roofline model's time for one call."""
    works = works_of(problem, apply_schedule(problem, schedule), sizes)
    return sum(estimate(work, problem.target).seconds for work in works if work.tasks)


def problem_to_time(problem: Problem, written: Schedule, point: Mapping[str, int]) -> Problem:
    """Narrows a problem to the sizes around `point`, for a search.

    The search then times no masks that the winner's version will not have.
    """
    return narrowed(
        problem, _bounds_around(problem, point) & _multiples_of(point) & sizes_in(written.conditions, problem)
    )


def _bounds_around(problem: Problem, point: Mapping[str, int]) -> SizeSet:
    """The sizes within a small factor of these."""
    far = {name: _REACH * x for name, x in point.items()}
    tensors = (*problem.algorithm.inputs, *problem.algorithm.outputs)
    most = max(math.prod(evaluate(extent, far) for extent in tensor.shape) for tensor in tensors)
    reach = _REACH if most < 2**31 else _SHORT_REACH
    return SizeSet.of({name: SizeRange.of(-(-x // _REACH), reach * x) for name, x in point.items() if x})


def _multiples_of(point: Mapping[str, int]) -> SizeSet:
    """For each size, the multiples of the largest power of two that divides it."""
    return SizeSet.of({name: SizeRange.of(unit=x & -x) for name, x in point.items() if x})


def near_tuned(case: Case, fixed: SizeSet) -> tuple[Case, ChosenSchedule] | None:
    """Makes the version for the sizes around a case's tuned point, as a narrower case and its schedule.

    It stays within the sizes `fixed`. The result is None if no record's schedule can be used.
    """
    for record in case.tuned:
        point = {name: int(record.key.sizes[name]) for name in case.base.algorithm.dynamic}
        around = replace(case, ranges=case.ranges & _bounds_around(case.base, point) & fixed)
        is_own = record in case.lookup.exact
        with suppress(NautilusError):  # as after an edit, or for other strides
            schedule = schedule_of(record, case.base)
            exact = narrowed(case.base, SizeSet.only(point))
            for pins in _ways_to_fix(point):
                with suppress(ScheduleError):
                    near = _with_whole_tiles(replace(around, ranges=around.ranges & pins), schedule, point)
                    module = lower(near.problem, schedule)
                    if is_own or _keeps_its_speed(near.problem, module, exact, schedule, point):
                        return near, ChosenSchedule(schedule, record.schedule, record)
    return None


def _keeps_its_speed(
    problem: Problem, module: Module, exact: Problem, schedule: Schedule, point: Mapping[str, int]
) -> bool:
    """Whether a winner that was tuned with fixed sizes keeps its estimated time and occupancy with dynamic ones."""
    if estimate_seconds(problem, schedule, point) > _TOLERANCE * estimate_seconds(exact, schedule, point):
        return False
    pairs = zip_longest(_resident_blocks(module), _resident_blocks(lower(exact, schedule)), fillvalue=0)
    return all(dynamic >= fixed for dynamic, fixed in pairs)


def _resident_blocks(module: Module) -> list[int]:
    """Counts, for each kernel, the blocks that fit on a multiprocessor. It compiles, to learn their registers."""
    target, found = module.target, []
    with suppress(DeviceError):  # the emulator needs no NVRTC
        usages = cached_binary(module.source, target).functions
        for launch in (launch for launch in module.launches if launch.function in usages):
            limits = target.block_limits(launch.threads, launch.shared_bytes, usages[launch.function].registers)
            found.append(min(limits.values()))
    return found


def _ways_to_fix(point: Mapping[str, int]) -> Iterator[SizeSet]:
    """Yields the ways to fix sizes at their tuned values: none, then each one alone, then all.

    The def's last size goes first, because it is most often the length of a row.
    """
    for names in dict.fromkeys([(), *((name,) for name in reversed([*point])), tuple(point)]):
        yield SizeSet.only({name: point[name] for name in names})


def _with_whole_tiles(case: Case, schedule: Schedule, point: Mapping[str, int]) -> Case:
    """Narrows each size to the multiples of its tile, where the tuned value is one and that saves masks."""

    def program(ranges: SizeSet) -> list[TileKernel]:
        return tile_program(apply_schedule(replace(case, ranges=ranges).problem, schedule))

    try:
        masked = program(case.ranges)
    except ScheduleError:  # the search knew that the sizes were multiples
        return replace(case, ranges=case.ranges & _multiples_of(point))
    units = {name: SizeRange.of(unit=math.gcd(value, _tile_along(name, masked))) for name, value in point.items()}
    saved = _comparisons(masked) - _comparisons(program(case.ranges & SizeSet.of(units)))
    return replace(case, ranges=case.ranges & SizeSet.of({name: units[name] for name in units if name in saved}))


def _tile_along(size: str, kernels: list[TileKernel]) -> int:
    """The least common multiple of the tiles along a size, found as the divisors in the loops' counts."""
    counts = [extent for kernel in kernels for _, extent in kernel.grid]
    for node in (node for kernel in kernels for node in walk(kernel.body)):
        if isinstance(node, SerialLoop):
            counts.append(node.extent)
        elif isinstance(node, Uniform):
            counts.append(node.value)
    periods: dict[Expr, int] = {}
    for part in nodes(*counts, enter=lambda part: size in part.free):
        period = math.lcm(*(periods.get(arg, 1) for arg in part.args))
        match part:
            case Op("floordiv", (_, Const(divisor))) if part.free == {size} and divisor > 0:
                period *= int(divisor)
        periods[part] = period
    return math.lcm(*periods.values())


def _comparisons(kernels: list[TileKernel]) -> Counter[str]:
    """Counts, for each variable, the comparisons that threads make with it. TMA checks its bounds for free."""
    steps = (node for kernel in kernels for node in walk(kernel.body) if isinstance(node, Map | Reduce))
    parts = (part for step in steps if step.via != Via.TMA for part in nodes(step.mask, step.value))
    return Counter(name for part in parts if isinstance(part, Op) and part.name in ("lt", "le") for name in part.free)
