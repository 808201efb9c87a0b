"""How bound loops lie in a block's threads, and the decisions that concern a whole kernel."""

from collections.abc import Mapping, Sequence

from nautilus.errors import LimitError, ScheduleError, Span
from nautilus.instructions import WARP, WARPGROUP, WGMMA
from nautilus.lang.syntax.schedule_ast import Directive, Value
from nautilus.schedule.directives import FACTOR, Level, Slot, check_number
from nautilus.schedule.plan.loop_nest import Nest, size_of
from nautilus.schedule.plan.plan import Lane, LaunchConfig, Member
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import integer, option, word
from nautilus.targets import SCHEDULERS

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


def launch_config(
    members: Sequence[Member], directives: Sequence[Directive], has_loader: bool, problem: Problem
) -> LaunchConfig:
    """Reads a kernel's configuration from the directives of its root, which is the last of its `members`."""
    return _Configuration(members, directives, has_loader, problem).checked()


class _Configuration:
    def __init__(
        self, members: Sequence[Member], directives: Sequence[Directive], has_loader: bool, problem: Problem
    ) -> None:
        self.members, self.root, self.has_loader, self.target = members, members[-1], has_loader, problem.target
        self.given = {directive.name: directive for directive in directives}
        self.constants = dict(problem.algorithm.constants)

    def checked(self) -> LaunchConfig:
        threads, span = self._threads()
        turns, loaders = self._takes_turns(threads), self._loaders(threads)
        total, limit = block_threads(threads, loaders, self.has_loader), self.target.threads_per_block
        if total > limit:
            message = f"the kernel of {self.root.name} has {total} threads in a block, and the limit is {limit}"
            hint = "ask for fewer threads" if "threads" in self.given else "bind smaller loops"
            raise LimitError(message, span, hint, total, limit)
        occupancy, is_persistent = self._occupancy(total), "persistent" in self.given
        return LaunchConfig(
            threads=threads,
            occupancy=occupancy,
            persistent=is_persistent,
            group=self._group(),
            loaders=loaders,
            turns=turns,
            cluster=self._cluster(),
        )

    def _number(self, value: Value | None, slot: Slot = FACTOR) -> int:
        assert value is not None
        return check_number(slot, integer(value, self.constants), value)

    def _threads(self) -> tuple[int, Span | None]:
        """The threads that compute, and where the schedule decided that."""
        widest = max((member.nest for member in self.members), key=threads_needed)
        unit = max((member.matmul.unit.threads for member in self.members if member.matmul), default=1)
        unit = max(unit, WARP if self.has_loader else 1)  # the loader starts at a warp's boundary
        least = -(-threads_needed(widest) // unit) * unit
        if "threads" not in self.given:
            return least, next((loop.span for loop in reversed(widest.loops) if loop.is_threaded), None)
        value = self.given["threads"].args[0]
        asked = self._number(value)
        if asked < least or asked % unit:
            multiples = f", in multiples of {unit}" if unit > 1 else ""
            hint = f"the loops and instructions here need at least {least}{multiples}"
            raise ScheduleError(f"the kernel of {self.root.name} cannot run on {asked} threads", value.span, hint)
        return asked, value.span

    def _takes_turns(self, threads: int) -> bool:
        turns = option(self.given["roles"], "turns") if "roles" in self.given else None
        if turns is None or word(turns) != "true":
            return False
        if threads < 2 * WARPGROUP or not any(member.matmul and member.matmul.lag for member in self.members):
            hint = "turns need two warpgroups or more, and a product with lag(1)"
            raise ScheduleError(f"the warpgroups of {self.root.name} have no turns to take", turns.span, hint)
        return True

    def _loaders(self, threads: int) -> int:
        roles = self.given.get("roles")
        loaders = self._number(option(roles, "loaders"), Slot("number", least=0)) if roles else 0
        if roles and loaders and WGMMA.name not in self.target.instructions:
            hint = "without roles, one more warp issues the copies of TMA"
            raise ScheduleError(f"the warpgroups of {self.target.name} cannot yield registers", roles.span, hint)
        if roles and (loaders > 1 or (loaders and (not self.has_loader or threads % WARPGROUP))):
            hint = "one loader is possible, in a kernel of whole warpgroups that has a cache with via=tma"
            raise ScheduleError(f"the kernel of {self.root.name} cannot have {loaders} loaders", roles.span, hint)
        return loaders

    def _occupancy(self, threads: int) -> int:
        directive = self.given.get("occupancy")
        blocks = self._number(directive.args[0]) if directive else 1
        resident, limit = blocks * max(threads, SCHEDULERS * WARP), self.target.threads_per_multiprocessor
        if directive and blocks > 1 and resident > limit:
            message = f"{blocks} blocks take {resident} threads of a multiprocessor, and the limit is {limit}"
            raise LimitError(message, directive.span, "ask for fewer blocks, or fewer threads", resident, limit)
        return blocks

    def _group(self) -> tuple[str, int] | None:
        if "group" not in self.given:
            return None
        name, count = self.given["group"].args
        loop = self.root.nest.loop(word(name), name.span)
        if loop not in self.root.nest.bound_to(Level.BLOCK)[:-1]:
            hint = "group takes a loop that is bound to block, with a faster block loop after it"
            raise ScheduleError(f"cannot group {loop.name}", name.span, hint)
        return loop.id, self._number(count)

    def _cluster(self) -> int:
        loops = [loop for member in reversed(self.members) for loop in member.nest.bound_to(Level.CLUSTER)]
        limit = self.target.blocks_per_cluster
        for loop in loops:
            size = size_of([loop])
            if size != loops[0].size:
                message = f"{loop.id} makes a cluster of {size} blocks, but {loops[0].id} makes one of {loops[0].size}"
                raise ScheduleError(message, loop.span, "the stages of a kernel share one cluster")
            if size > limit:
                message = f"this makes a cluster of {size} blocks, and the limit on {self.target.name} is {limit}"
                raise LimitError(message, loop.span, "bind a shorter loop, or bind to block", size, limit)
        return size_of(loops[:1])
