"""The rules for a whole kernel: its threads, its roles, and the order and residence of its blocks."""

from collections.abc import Iterator

from nautilus.instructions import BANK_BYTES, WARP, WARPGROUP, Via
from nautilus.lang.ir.expr import Read
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.caches import via_of
from nautilus.schedule.plan.loop_nest import size_of
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.plan.thread_binding import threads_needed
from nautilus.schedule.rules.context import ENOUGH_WAVES, THREADS, Context
from nautilus.schedule.rules.inline import has_costly_function
from nautilus.schedule.rules.pick_mma import chained_matmuls
from nautilus.schedule.rules.sizes import SIZES, powers_of_two, round_up
from nautilus.schedule.rules.split_reduction import has_lengths_from_data
from nautilus.schedule.rules.stage_operands import LARGEST_UNASKED
from nautilus.schedule.schedule import make, site_of

_BESIDE_ROWS = 32  # registers that a thread needs beside its part of a held row
# Blocks on a multiprocessor: the choices for each kind of kernel, and the first guesses that are above 1.
_ROW_RESIDENTS, _STENCIL_RESIDENTS, _MATMUL_RESIDENTS = (1, 2, 3, 4, 6, 8), (1, 2, 3, 4, 6), (1, 2, 3, 4)
_FEW_RESIDENTS = 2  # blocks of held rows; if ptxas left room for one fewer, nothing would fill its waits
_SLIDING_RESIDENTS = 4  # which keeps ptxas from loading a whole window ahead
_LATENCY_BOUND_RESIDENTS = 3  # single warpgroups, as many as have room for two accumulators each
_RESULTS_OF_TWO_BLOCKS = 64  # of a thread, which then needs no more than 128 registers
_LARGEST_GROUP = 32
_FEW_WAVES = 10  # with more, a long block that starts last adds little to the time


def launch_directives(root: str, context: Context) -> Iterator[Directive]:
    """The directives for a kernel that the user has left out. Each must be applied before the next is asked for."""
    rules = _LaunchRules(root, context)
    yield from rules.threads()
    yield from rules.occupancy_for_rows()
    yield from rules.occupancy_for_ragged_rows()
    yield from rules.occupancy_for_stencils()
    if context.kernels[root].unit and context.planner.members[root].recurrences:
        yield from rules.roles()
        yield from rules.occupancy_for_steps()
    elif context.kernels[root].unit:
        yield from rules.lag()
        yield from rules.roles()
        yield from rules.occupancy_for_matmuls()
        yield from rules.group()
        yield from rules.longest_first()
        yield from rules.persistent()


class _LaunchRules:
    def __init__(self, root: str, context: Context) -> None:
        self.root, self.context, self.planner, self.hints = root, context, context.planner, context.kernels[root]
        members = self.planner.members_of(root)
        self.bound = max(threads_needed(member.nest) for member in members)
        self.async_unit = next((x.matmul.unit for x in members if x.matmul and x.matmul.unit.is_async), None)
        self.wanted = round_up(self.hints.threads, self.async_unit.threads if self.async_unit else 1)
        self.workers = max(self.wanted, self.bound)
        self.has_tma = any(self._tma_sites(tensor) for member in members for tensor in member.stage.tensors)

    def _tma_sites(self, tensor: str) -> list[str]:
        """The stages of this kernel at whose loops TMA loads a tensor."""
        caches = (d for d in self.planner.directives[tensor] if d.name == "cache" and via_of(d) == Via.TMA)
        return [stage for d in caches if self.planner.root_of(stage := site_of(d).stage) == self.root]

    def _is_open(self, name: str) -> bool:
        """Whether the kernel has no directive of this name yet."""
        return self.planner.find(self.root, name) is None

    def _decide(self, hole: str, default: bool) -> bool:
        return self.context.chooser.decide(f"{self.root}.{hole}", default)

    def _occupancy(self, choices: tuple[int, ...], default: int) -> Iterator[Directive]:
        if (resident := self.context.chooser.pick(f"{self.root}.occupancy", choices, default)) > 1:
            yield make(self.root, "occupancy", resident)

    def threads(self) -> Iterator[Directive]:
        if self.bound == 1 and self.wanted and self._is_open("threads"):
            yield make(self.root, "threads", self.wanted)

    def occupancy_for_rows(self) -> Iterator[Directive]:
        """Caps the registers of a large block that holds rows, or ptxas would take those that a second block needs."""
        target, threads = self.context.target, self.wanted
        if self.hints.held and threads >= THREADS and self._is_open("occupancy"):
            fitting = target.registers_per_multiprocessor // (self.hints.held + _BESIDE_ROWS * threads)
            choices = tuple(n for n in _ROW_RESIDENTS if n * threads <= target.threads_per_multiprocessor)
            is_tight = threads > THREADS or fitting <= _FEW_RESIDENTS
            yield from self._occupancy(choices, fitting if is_tight else 1)

    def occupancy_for_ragged_rows(self) -> Iterator[Directive]:
        """Fills the multiprocessor with threads, for each mostly waits: for its bounds, its indices and its gathers."""
        if self.hints.lanes and self._is_open("occupancy"):
            threads = max(round_up(self.workers, WARP), WARPGROUP)  # as `occupancy` counts them
            full = self.context.target.threads_per_multiprocessor // threads
            terms = [member.stage.value for member in self.planner.members_of(self.root)]
            is_light = not any(has_costly_function(x) or x.dtype.carrier.bytes > BANK_BYTES for x in terms)
            yield from self._occupancy(tuple(sorted({1, full})), full if is_light else 1)

    def occupancy_for_stencils(self) -> Iterator[Directive]:
        if self.root in self.context.thread_sites and self._is_open("occupancy"):
            words = max(self.planner.stages[self.root].storage.bytes // BANK_BYTES, 1)  # registers for each value
            yield from self._occupancy(_STENCIL_RESIDENTS, _SLIDING_RESIDENTS // words if self.hints.slides else 1)

    def occupancy_for_matmuls(self) -> Iterator[Directive]:
        if not self._is_open("occupancy"):
            return
        if self.hints.is_latency_bound and self.workers == WARPGROUP:
            usual = 2 if self._carries_two() else _LATENCY_BOUND_RESIDENTS
        else:
            usual = 2 if self.hints.overlaps_epilogues or self._is_single_product_on_fma() else 1
        yield from self._occupancy(_MATMUL_RESIDENTS, usual)

    def occupancy_for_steps(self) -> Iterator[Directive]:
        """Lets two blocks of a recurrence share a multiprocessor, for each waits between its matmuls."""
        has_room = self.context.target.shared_per_multiprocessor >= 2 * LARGEST_UNASKED
        if self._is_open("occupancy"):
            yield from self._occupancy(_MATMUL_RESIDENTS, 2 if self.workers == WARPGROUP and has_room else 1)

    def _carries_two(self) -> bool:
        """Whether a loop carries the results of two matmuls. It then needs the registers that a loader yields."""
        return chained_matmuls(self.root, self.context)[1] > 1

    def _is_single_product_on_fma(self) -> bool:
        """Whether a kernel is one matmul on ordinary cores, of which two blocks fit if ptxas is held to it."""
        tiles = self.planner.members_of(self.root)
        is_f32 = all(member.stage.value.dtype.carrier.bytes <= BANK_BYTES for member in tiles)
        is_single = sum(member.stage.reduction is not None for member in tiles) == 1
        has_few_results = 0 < self.hints.thread_results <= _RESULTS_OF_TWO_BLOCKS
        return is_f32 and is_single and self.workers == THREADS and has_few_results

    def _lags(self) -> bool:
        return any(member.matmul and member.matmul.lag for member in self.planner.members_of(self.root))

    def lag(self) -> Iterator[Directive]:
        """Lets the second of two matmuls in a loop run while threads work on the results of the first."""
        second = next(filter(self._may_lag, self.planner.members_of(self.root)), None)
        if second and not self._lags() and self._decide("lag", True):
            yield make(second.name, "lag", 1)

    def _may_lag(self, member: Member) -> bool:
        """Whether a member is an asynchronous matmul with a TMA operand, and others of that kind feed it."""

        def runs_in_background(other: Member) -> bool:
            return other.matmul is not None and other.matmul.unit.is_async and not other.matmul.format.is_promoted

        right = member.matmul.right if member.matmul and runs_in_background(member) else None
        if not isinstance(right, Read) or member.name not in self._tma_sites(right.tensor):
            return False
        if self.planner.find(member.name, "lag"):
            return False
        members = self.planner.members
        inside = [members[name] for name in self.context.in_loop_of(member.name) if name in members]
        first = [other for other in inside if other.matmul]
        is_flat = not any(other.name in self.context.chunk_sites for other in inside)
        if any(right.tensor in other.stage.tensors for other in inside):  # its slot would be needed in two iterations
            return False
        return bool(first) and is_flat and all(runs_in_background(other) and not other.is_online for other in first)

    def roles(self) -> Iterator[Directive]:
        """Gives the loads to a warpgroup that yields its registers, and has warpgroups with a lag take turns."""
        if not (self.async_unit and self.has_tma and self._is_open("roles")):
            return
        is_crowded = (self.hints.is_latency_bound and not self._carries_two()) or self.hints.overlaps_epilogues
        loaders = 1 if self._decide("loaders", not is_crowded) else 0
        if self._lags() and self.workers > WARPGROUP and self._decide("turns", True):
            yield make(self.root, "roles", loaders=loaders, turns="true")
        elif loaders:
            yield make(self.root, "roles", loaders=loaders)

    def group(self) -> Iterator[Directive]:
        """Walks the tiles in bands of rows, so that L2 keeps the operands of a wave (a grid swizzle)."""
        slower = self.planner.members[self.root].nest.bound_to(Level.BLOCK)[:-1]
        rows = [loop for loop in slower if self.hints.rows in loop.indices]
        if rows and self.hints.unit and self._is_open("group"):
            counts = powers_of_two(most=min(rows[-1].size or _LARGEST_GROUP, _LARGEST_GROUP))
            default = SIZES[self.async_unit or self.hints.unit].group
            if (count := self.context.chooser.pick(f"{self.root}.group", counts, default)) > 1:
                yield make(self.root, "group", rows[-1].name, count)

    def longest_first(self) -> Iterator[Directive]:
        """Starts the long blocks of several heads first, where waves are so few that a late one would delay the end."""
        grid = self.planner.members[self.root].nest.bound_to(Level.BLOCK)
        multiprocessors = self.context.target.multiprocessors
        if len(grid) <= 1 or grid[-1].name != self.hints.uneven or not (grid[-2].size and self._is_open("group")):
            return
        has_few_waves = size_of(grid) < _FEW_WAVES * multiprocessors
        wanted = ENOUGH_WAVES * multiprocessors // size_of(grid[-1:]) if has_few_waves else 1
        if (count := self.context.chooser.pick(f"{self.root}.group", powers_of_two(most=grid[-2].size), wanted)) > 1:
            yield make(self.root, "group", grid[-2].name, count)

    def persistent(self) -> Iterator[Directive]:
        """Lets a loader run ahead into the next tile, unless the hardware should balance or overlap the blocks."""
        is_regular = not (
            self.hints.uneven or self.hints.is_latency_bound or has_lengths_from_data(self.root, self.context)
        )
        # Clusters do not fill every multiprocessor, so some of those that should all be resident would have to wait.
        in_cluster = (x for member in self.planner.members_of(self.root) for x in member.nest.bound_to(Level.CLUSTER))
        may_stay = self.has_tma and not any(loop.reduces for loop in in_cluster)
        if may_stay and self._is_open("persistent") and self._decide("persistent", is_regular):
            yield make(self.root, "persistent")
