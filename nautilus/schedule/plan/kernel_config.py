"""Reads and checks the directives for a whole kernel: its threads, roles, occupancy, order of blocks and cluster."""

from collections.abc import Sequence

from nautilus.errors import LimitError, ScheduleError, Span
from nautilus.instructions import WARP, WARPGROUP, WGMMA
from nautilus.lang.syntax.schedule_ast import Directive, Value
from nautilus.schedule.directives import FACTOR, Level, Slot, check_number
from nautilus.schedule.plan.loop_nest import size_of
from nautilus.schedule.plan.plan import LaunchConfig, Member
from nautilus.schedule.plan.thread_binding import block_threads, threads_needed
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import integer, option, word
from nautilus.targets import SCHEDULERS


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
