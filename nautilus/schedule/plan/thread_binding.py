"""How bound loops lie in a block's threads, and the decisions that concern a whole kernel."""

from collections.abc import Mapping, Sequence

from nautilus.errors import LimitError, ScheduleError
from nautilus.instructions import WARP, WARPGROUP
from nautilus.lang.syntax.schedule_ast import Directive, Value
from nautilus.schedule.directives import FACTOR, Slot, check_number
from nautilus.schedule.plan.loop_nest import Nest, size_of
from nautilus.schedule.plan.plan import Lane, LaunchConfig, Member
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import integer, option, word
from nautilus.targets import Target

UNITS = {"thread": 1, "warp": WARP, "warpgroup": WARPGROUP}  # threads in one iteration of a loop of each level
ISSUERS = {"mma": "warp", "wgmma": "warpgroup"}  # who runs an instruction together


def lanes_of(placed: Member, inherited: Mapping[str, Lane]) -> dict[str, Lane]:
    lanes = {loop.id: inherited[loop.id] for loop in placed.private}
    for level, unit in UNITS.items():
        loops = placed.nest.bound_to(level)
        if not loops:
            continue
        for outer in placed.private:
            if UNITS[outer.level] <= unit:
                message = f"cannot bind {loops[0].name} to {level}: {placed.name} is computed inside {outer.id}"
                hint = f"each {outer.level} there has its own {placed.name}; compute it outside that loop"
                raise ScheduleError(message, loops[0].span, hint)
        used = unit * size_of(loops)
        above = min(
            (loop.level for loop in placed.threaded if UNITS[loop.level] > unit), key=UNITS.__getitem__, default=""
        )
        if above and used > UNITS[above]:
            message = f"this makes {used} threads in a {above}, and the limit is {UNITS[above]}"
            raise LimitError(message, loops[-1].span, "split the loop, and bind a part of it", used, UNITS[above])
        period, stride = UNITS[above] if above and UNITS[above] % used else 0, unit
        for loop in reversed(loops):
            lanes[loop.id] = Lane(stride, period)
            stride *= size_of([loop])
    return lanes


def threads_needed(nest: Nest) -> int:
    return max((unit * size_of(loops) for level, unit in UNITS.items() if (loops := nest.bound_to(level))), default=1)


def config(members: Sequence[Member], directives: Sequence[Directive], has_tma: bool, problem: Problem) -> LaunchConfig:
    """For the kernel of `members`, whose last is its root, from the root's directives."""
    root, given = members[-1], {directive.name: directive for directive in directives}
    constants, target = dict(problem.algorithm.constants), problem.target

    def number(value: Value | None, slot: Slot = FACTOR) -> int:
        assert value is not None
        return check_number(slot, integer(value, constants), value)

    widest = max(members, key=lambda placed: threads_needed(placed.nest))
    span = next((loop.span for loop in reversed(widest.nest.loops) if loop.is_threaded), None)
    unit = max((UNITS[ISSUERS[placed.matmul.instruction]] for placed in members if placed.matmul), default=1)
    unit = max(unit, WARP if has_tma else 1)  # the loader starts at a warp's boundary
    threads = -(-threads_needed(widest.nest) // unit) * unit
    if "threads" in given:
        asked, span = number(given["threads"].args[0]), given["threads"].args[0].span
        if asked < threads or asked % unit:
            hint = f"the loops and instructions here need at least {threads}" + f", in multiples of {unit}" * (unit > 1)
            raise ScheduleError(f"the kernel of {root.name} cannot run on {asked} threads", span, hint)
        threads = asked

    turns = option(given["roles"], "turns") if "roles" in given else None
    takes_turns = turns is not None and word(turns) == "true"
    if (
        turns
        and takes_turns
        and (threads < 2 * WARPGROUP or not any(placed.matmul and placed.matmul.lag for placed in members))
    ):
        hint = "turns need two warpgroups or more, and a product with lag(1)"
        raise ScheduleError(f"the warpgroups of {root.name} have no turns to take", turns.span, hint)
    loaders = 0
    if "roles" in given:
        loaders = number(option(given["roles"], "loaders"), Slot("number", least=0))
        if loaders > 1 or (loaders and (not has_tma or threads % WARPGROUP)):
            hint = "one loader is possible, in a kernel of whole warpgroups that has a cache with via=tma"
            raise ScheduleError(f"the kernel of {root.name} cannot have {loaders} loaders", given["roles"].span, hint)
    total = block_threads(threads, loaders, has_tma)
    if total > target.threads_per_block:
        message = (
            f"the kernel of {root.name} has {total} threads in a block, and the limit is {target.threads_per_block}"
        )
        hint = "ask for fewer threads" if "threads" in given else "bind smaller loops"
        raise LimitError(message, span, hint, total, target.threads_per_block)

    occupancy = number(given["occupancy"].args[0]) if "occupancy" in given else 1
    resident, limit = occupancy * max(total, 4 * WARP), target.threads_per_multiprocessor
    if occupancy > 1 and resident > limit:
        message = f"{occupancy} blocks take {resident} threads of a multiprocessor, and the limit is {limit}"
        raise LimitError(message, given["occupancy"].span, "ask for fewer blocks, or fewer threads", resident, limit)

    group = None
    if "group" in given:
        name, count = given["group"].args
        loop = root.nest.loop(word(name), name.span)
        if loop not in root.nest.bound_to("block")[:-1]:
            hint = "group takes a loop that is bound to block, with a faster block loop after it"
            raise ScheduleError(f"cannot group {loop.name}", name.span, hint)
        group = loop.id, number(count)
    return LaunchConfig(
        threads, occupancy, "persistent" in given, group, loaders, takes_turns, _cluster(members, target)
    )


def _cluster(members: Sequence[Member], target: Target) -> int:
    loops = [loop for placed in reversed(members) for loop in placed.nest.bound_to("cluster")]
    for loop in loops:
        size = size_of([loop])
        if size != loops[0].size:
            message = f"{loop.id} makes a cluster of {size} blocks, but {loops[0].id} makes one of {loops[0].size}"
            raise ScheduleError(message, loop.span, "the stages of a kernel share one cluster")
        if size > target.blocks_per_cluster:
            message = (
                f"this makes a cluster of {size} blocks, and the limit on {target.name} is {target.blocks_per_cluster}"
            )
            raise LimitError(
                message, loop.span, "bind a shorter loop, or bind to block", size, target.blocks_per_cluster
            )
    return size_of(loops[:1])


def block_threads(workers: int, loaders: int, has_tma: bool) -> int:
    return workers + (loaders * WARPGROUP or WARP) if has_tma else workers
