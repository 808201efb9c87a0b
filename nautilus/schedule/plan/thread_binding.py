"""Maps the loops that are bound to threads, warps and warpgroups onto a block's threads."""

from collections.abc import Mapping

from nautilus.errors import LimitError, ScheduleError
from nautilus.instructions import WARP, WARPGROUP
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Nest, size_of
from nautilus.schedule.plan.plan import Lane, Member

THREADS_IN = {Level.THREAD: 1, Level.WARP: WARP, Level.WARPGROUP: WARPGROUP}  # one iteration of a loop of each level


def lanes_of(member: Member, inherited: Mapping[str, Lane]) -> dict[str, Lane]:
    """Where each thread loop of a member lies in the thread's number. `inherited` has those around its site."""
    lanes = {loop.id: inherited[loop.id] for loop in member.private}
    for level, unit in THREADS_IN.items():
        loops = member.nest.bound_to(level)
        if not loops:
            continue
        for outer in (outer for outer in member.private if THREADS_IN[outer.level] <= unit):
            message = f"cannot bind {loops[0].name} to {level}: {member.name} is computed inside {outer.id}"
            hint = f"each {outer.level} there has its own {member.name}; compute it outside that loop"
            raise ScheduleError(message, loops[0].span, hint)
        used, coarser = unit * size_of(loops), (x.level for x in member.threaded if THREADS_IN[x.level] > unit)
        above = min(coarser, key=THREADS_IN.__getitem__, default=None)
        if above and used > THREADS_IN[above]:
            message = f"this makes {used} threads in a {above}, and the limit is {THREADS_IN[above]}"
            raise LimitError(message, loops[-1].span, "split the loop, and bind a part of it", used, THREADS_IN[above])
        period, stride = THREADS_IN[above] if above and THREADS_IN[above] % used else 0, unit
        for loop in reversed(loops):
            lanes[loop.id] = Lane(stride, period)
            stride *= size_of([loop])
    return lanes


def threads_needed(nest: Nest) -> int:
    """The least threads in a block that a nest's bound loops need."""
    bound = (unit * size_of(loops) for level, unit in THREADS_IN.items() if (loops := nest.bound_to(level)))
    return max(bound, default=1)


def block_threads(workers: int, loaders: int, has_loader: bool) -> int:
    """All the threads of a block. TMA loads are issued by whole warpgroups if it has `loaders`, and else by a warp."""
    return workers + (loaders * WARPGROUP or WARP) if has_loader else workers
