"""Reports how a kernel's warps access memory, and which loop of the schedule causes a poor pattern."""

from collections.abc import Iterator, Mapping

from nautilus.codegen.ir.addresses import offset
from nautilus.codegen.ir.tile import Step, Tile, TileKernel, sources, steps
from nautilus.instructions import Via
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.expr import Read
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import MemorySpace, Plan
from nautilus.tuners.cost.access_cost import access_cost
from nautilus.tuners.cost.from_data import traced
from nautilus.tuners.explain.reports import AccessReport

_POOR_CONFLICTS = 2  # an access with bank conflicts of so many ways, or more, gets a complaint
_POOR = 0.5  # an access that uses no more than this share of the bytes moved gets a complaint


def access_reports(kernel: TileKernel, plan: Plan, sizes: Mapping[str, int]) -> dict[AccessReport, str | None]:
    """Reports the worst read and the worst write of each tile in memory.

    A poor one maps to what is wrong with it, in words.
    """
    worst: dict[tuple[str, str], tuple[AccessReport, str | None]] = {}
    for step in steps((*kernel.preload, *kernel.loader, *kernel.body)):
        for access, action in [*((read, "read") for read in sources(step)), (step.target, "write")]:
            tile = kernel.tiles[access.tensor]
            if tile.layout is None:
                access = traced(access, kernel)
                report = _report(access, action, step, tile, plan, sizes)
                found = report, _complaint(report, access, step, tile, plan, sizes)
                worst[tile.name, action] = max(worst.get((tile.name, action), found), found, key=_badness)
    return dict(worst.values())


def _badness(found: tuple[AccessReport, str | None]) -> tuple[bool, float]:
    report, complaint = found
    return complaint is not None, 1 / report.efficiency if report.efficiency else report.conflicts or 0


def _report(access: Read, action: str, step: Step, tile: Tile, plan: Plan, sizes: Mapping[str, int]) -> AccessReport:
    """Measures one access, and finds the loop along which neighbouring threads differ."""
    tensor = tile.tensor if tile.space == MemorySpace.SHARED else tile.name
    via = step.mma.unit.name if step.mma else (step.via or Via.LOAD).value
    if via not in (Via.LOAD, Via.ASYNC):
        return AccessReport(tensor, tile.space.value, action, via)
    cost, is_global = access_cost(access, step, tile, sizes), tile.space == MemorySpace.GLOBAL
    efficiency, conflicts = (cost.efficiency, None) if is_global else (None, cost.conflicts)
    fastest = next((digit for digit in step.layout or () if digit.lane == 1), None)
    if fastest is None:
        return AccessReport(tensor, tile.space.value, action, via, efficiency, conflicts, 0)
    axis = step.axes[fastest.axis].name
    stride = _stride(access, tile, axis, fastest.scale, sizes)
    loop = next((loop for loop in _loops(step, plan) if loop.id == axis and loop.is_threaded), None)
    names = (loop.id, f"{loop.level}.{loop.axis}".strip(".")) if loop else (None, None)
    return AccessReport(tensor, tile.space.value, action, via, efficiency, conflicts, stride, *names)


def _loops(step: Step, plan: Plan) -> Iterator[Loop]:
    names = {axis.name for axis in step.axes}
    return (loop for placed in plan.members.values() for loop in placed.nest.loops if loop.id in names)


def _stride(access: Read, tile: Tile, axis: str, by: int, sizes: Mapping[str, int]) -> int | None:
    """Returns the bytes by which an address moves when an axis advances; None if data decides that.

    The other loops are taken one step in, away from any clamped edge.
    """
    place = offset(tile, access.args, swizzled=False)
    if axis not in place.free:
        return 0
    if place.tensors:
        return None
    values = {**dict.fromkeys(place.free, 1), **sizes}
    try:
        first, second = (evaluate(place, {**values, axis: at}) for at in (0, by))
    except ValueError:
        return None
    return (second - first) * tile.dtype.bytes


def _complaint(
    report: AccessReport, access: Read, step: Step, tile: Tile, plan: Plan, sizes: Mapping[str, int]
) -> str | None:
    """Describes a poor access and its remedy, or returns None if the access is good enough."""
    what = f"The {report.action} of {report.tensor}"
    if report.conflicts and report.conflicts >= _POOR_CONFLICTS:
        cause = f"{_cause(report)}, and meet in the same banks" if report.stride else "threads meet in the same banks"
        caches = (*plan.caches.values(), *(x.cache for x in plan.staged.values()))
        cure = " Try pad= or swizzle= in its cache." if any(cache.name == tile.name for cache in caches) else ""
        return f"{what} in shared memory has {report.conflicts:.2g}-way bank conflicts: {cause}.{cure}"
    if report.efficiency is None or report.efficiency > _POOR:
        return None
    waste = f"only {report.efficiency:.0%} of the bytes moved are used"
    if report.stride is None:
        return f"{what} is scattered, for data decides its addresses: at worst, {waste}."
    if abs(report.stride) <= tile.dtype.bytes:  # a broadcast or a short row, which takes few sectors
        return None
    complaint = f"{what} is strided: {_cause(report)}, and {waste}."
    for loop in _loops(step, plan):
        if report.loop and not loop.reduces and _stride(access, tile, loop.id, 1, sizes) == tile.dtype.bytes:
            cure = "bind that to thread.x, or go through a cache in shared memory"
            return f"{complaint} {report.tensor} is contiguous along {loop.id}: {cure}."
    return f"{complaint} A cache of it in shared memory would stage the write." if access is step.target else complaint


def _cause(report: AccessReport) -> str:
    apart = f"neighbouring threads are {abs(report.stride or 0):,} bytes apart"
    return f"{report.loop} is bound to {report.binding}, so {apart}" if report.loop else apart
