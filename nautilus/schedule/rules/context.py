"""What the rules share while one schedule is completed: hints from one rule to a later one, and common questions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from nautilus.instructions import WARP, WIDEST_MATMUL, MatmulUnit, Via
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import Const, Read, Var, as_int, reads
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.directives import Level
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.copies import contiguous_axis
from nautilus.schedule.plan.planner import Planner
from nautilus.schedule.problem import DYNAMIC_STRIDE, steps_of
from nautilus.schedule.recurrences.forms import Barrier
from nautilus.schedule.recurrences.places import barrier_around
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.rules.fusion import Assignment, Attachment, Index, Partition
from nautilus.schedule.schedule import site_of
from nautilus.targets import Target

if TYPE_CHECKING:
    from nautilus.schedule.rules.carried_threads import CarriedThreads
    from nautilus.schedule.rules.pick_mma import Contraction

THREADS = 256  # of a block, where nothing asks for another number: two warps for each scheduler
HELD_PER_THREAD = 32  # elements of a row that a thread keeps in registers, which leaves it room for its other values
ENOUGH_WAVES = 2  # of blocks, so that one can load while another computes
_LONGEST_COUNTED = 1 << 30  # terms along one index; a loop that may be longer has bounds from data
_LEAVE_LOOPS_OPEN = ("compute_root", "balance", "interleave", "occupancy", "persistent")


@dataclass(frozen=True)
class CacheHint:
    """A rule wants a tensor in shared memory at a site, in registers at a site, or both."""

    shared: Site | None
    registers: Site | None = None
    is_transposed: bool = False  # it is read across its rows
    has_halo: bool = False  # it serves all the taps of a window
    is_straight: bool = False  # it is read along its rows, so cp.async can copy them 16 bytes at a time


@dataclass(frozen=True)
class ThreadSites:
    """Where fused producers are computed, if each thread has its own; and where they are kept, if they slide."""

    site: Site
    store: Site | None


@dataclass
class KernelHints:
    """What the rule for a kernel's loops tells those for its caches and its launch."""

    threads: int = 0
    unit: MatmulUnit | None = None  # of its matmuls, if it has any
    rows: str = ""  # the root's index along their rows
    columns: tuple[str, ...] = ()  # and its indices along their columns, fastest first
    pairable: tuple[str, ...] = ()  # the root's indices along which two blocks could share loads
    is_paired: bool = False
    stage_bytes: int = 0  # of the operands of one K tile, if they have shared memory to themselves
    held: int = 0  # elements that a block keeps in registers, if it has no matmuls
    cluster: int = 1  # blocks that share each row
    row: int = 0  # the length of a row that they share
    is_latency_bound: bool = False  # a block does so little on tensor cores that several must overlap their waits
    overlaps_epilogues: bool = False  # two blocks of one warpgroup each take turns at multiplying and at storing
    has_tall_warps: bool = False  # a warp has the rows of two instructions, which share each right operand
    thread_results: int = 0  # that each thread has of a matmul on ordinary cores
    lanes: int = 0  # threads that share each ragged row
    slides: bool = False  # its threads walk down sliding windows
    stages_results: bool = False  # its threads have runs of results that no vector could store
    dealt: "CarriedThreads | None" = None  # how the states of its recurrences lie over its threads
    uneven: str = ""  # the loop of the grid along which blocks have fewer and fewer terms


@dataclass
class Context:
    """The plan so far, the chooser and the hints, which every rule is given."""

    planner: Planner
    chooser: Chooser
    unit: MatmulUnit | None  # for which the sketch shapes contractions; none if it treats them as any stage
    partition: Partition
    chunk_sites: dict[str, Site] = field(default_factory=dict)  # for a reduction: its loop from chunk to chunk
    thread_sites: dict[str, ThreadSites] = field(default_factory=dict)  # by root
    caches: dict[str, list[CacheHint]] = field(default_factory=lambda: defaultdict(list))
    kernels: dict[str, KernelHints] = field(default_factory=lambda: defaultdict(KernelHints))
    contractions: dict[object, "Contraction | None"] = field(default_factory=dict)  # remembered by `find_contraction`

    def __post_init__(self) -> None:
        self._fused: dict[str, dict[str, Assignment]] = defaultdict(dict)
        for name, assignment in self.partition.assigned.items():
            self._fused[assignment.root][name] = assignment
        self._made_for = defaultdict(list)
        for stage in self.planner.stages.values():
            self._made_for[stage.made_for or stage.name].append(stage.name)

    @property
    def target(self) -> Target:
        return self.planner.problem.target

    def target_for(self, stage: str) -> Target:
        """What a stage's kernel can use. In a loop that is one kernel, it has no TMA and no clusters of its own."""
        target, barrier = self.target, barrier_around(self.root_of(stage), self.planner.problem.algorithm)
        if barrier == Barrier.LAUNCH:
            return target
        blocks = target.blocks_per_cluster if barrier == Barrier.CLUSTER else target.multiprocessors
        return replace(
            target, instructions=target.instructions - {Via.TMA}, blocks_per_cluster=1, multiprocessors=blocks
        )

    def assignment(self, stage: str) -> Assignment:
        return self.partition.assigned[stage]

    def root_of(self, stage: str) -> str:
        return self.assignment(stage).root

    def hints(self, stage: str) -> KernelHints:
        """The hints for the kernel that computes a stage."""
        return self.kernels[self.root_of(stage)]

    def kernel(self, root: str) -> dict[str, Assignment]:
        """The user's stages in a kernel, consumers first."""
        return self._fused[root]

    def fused(self, root: str) -> dict[str, Assignment]:
        """The user's stages in a kernel, without its root."""
        return {name: assignment for name, assignment in self._fused[root].items() if name != root}

    def in_loop_of(self, reduction: str) -> dict[str, Assignment]:
        """The stages that are computed, or advance, for each chunk of a reduction's terms."""
        return {name: x for name, x in self.kernel(self.root_of(reduction)).items() if x.host == reduction}

    def taken_whole(self, root: str) -> list[Index]:
        """The indices of a root that each block must take whole."""
        return [
            (root, axis.name) for axis in self.planner.stages[root].indices if (root, axis.name) in self.partition.whole
        ]

    def block_site(self, root: str) -> Site:
        """The site for what a block does once: its root's last loop over blocks."""
        loops = self.planner.members[root].nest.loops
        return next((loop for loop in reversed(loops) if loop.level == Level.BLOCK), loops[0]).site

    def extent(self, index: Index) -> int:
        """The length of an index, or a likely one if it is dynamic."""
        found = next(x for x in self.planner.stages[index[0]].indices if x.name == index[1])
        return self.planner.problem.likely(extent_of(found))

    def points(self, stage: str, indices: Iterable[str]) -> int:
        """The product of the lengths of some indices of a stage."""
        return math.prod(self.extent((stage, index)) for index in indices)

    def is_unshaped(self, stage: str) -> bool:
        """Whether no directive says anything of a stage's loops, threads or storage."""
        shaping = (directive for directive in self.planner.directives[stage] if directive.name not in _LEAVE_LOOPS_OPEN)
        return all(directive.name == "cache" and site_of(directive).stage != stage for directive in shaping)

    def terms(self, stage: str) -> int:
        """How many terms go into one result of a stage."""
        return math.prod(min(self.extent((stage, x)), _LONGEST_COUNTED) for x in self.planner.stages[stage].reducing)

    def whole_width(self, root: str) -> int:
        """The number of a root's points that each block must take whole."""
        return math.prod(map(self.extent, self.taken_whole(root)))

    def listed_size(self, stage: str) -> int:
        """The side of the tiles that a stage's kernel skips by a list, which its own must divide; 0 if it has none."""
        reductions = (self.planner.stages[name].reduction for name in self.kernel(self.root_of(stage)))
        return math.gcd(*(x.visits.size for x in reductions if x and x.visits))

    def is_wide(self, stage: str) -> bool:
        """Whether the rows that a block takes whole, in a stage's kernel, are longer than one matmul can be wide."""
        return self.whole_width(self.root_of(stage)) > WIDEST_MATMUL

    def longest_row(self, root: str) -> int:
        """The most points of a kernel that go into one result, or that a block takes whole."""

        def work(name: str) -> int:
            assignment = self.assignment(name)
            sorted_along = self.planner.stages[name].sorted_along
            own = self.extent((name, sorted_along)) if sorted_along else self.terms(name)
            return own * (work(assignment.host) if assignment.kind == Attachment.TERMS else 1)

        return max(self.whole_width(root), *map(work, self.kernel(root)))

    def sorted_bytes(self, root: str) -> int:
        """The size of a key in a kernel that sorts; 0 in any other."""
        stages = (self.planner.stages[name] for name in self.kernel(root))
        return max((stage.storage.bytes for stage in stages if stage.sorted_along), default=0)

    def global_reads(self, root: str) -> Iterator[tuple[str, Read]]:
        """The reads of global memory in a kernel, each with the user's stage that makes it."""
        for name in (root, *self.fused(root)):
            for stage in (self.planner.stages[made] for made in self._made_for[name]):
                yield from ((name, read) for read in reads(*stage.inner) if read.tensor in self.planner.buffers)

    def fastest_first(self, stage: Computation) -> list[str]:
        """Sorts a stage's axes: those that follow a reduction first, then by their stride in the root's buffer."""
        assignment, names = self.assignment(stage.name), [axis.name for axis in stage.axes]
        root = self.planner.stages[assignment.root]
        strides = [abs(as_int(step) or DYNAMIC_STRIDE) for step in self.planner.buffers[root.name].view.strides]
        known: dict[Index | None, int] = {
            (root.name, x.name): n for x, n in zip(root.result_axes, strides, strict=True)
        }
        for subscript, stride in zip(root.result_subscripts, strides, strict=True) if root.interleaving else ():
            steps = linear(subscript).terms.items()
            known |= {(root.name, index): step * stride for atom, step in steps for index in atom.free}
        other = math.inf if root.scatter else 0  # but the terms of a scatter come last
        return sorted(names, key=lambda name: (known.get(assignment.index_map[name], other), -names.index(name)))

    def phases_in(self, stage: str) -> list[str]:
        """The axes of a stage that follow the remainders of a root that interleaves them."""
        assignment = self.assignment(stage)
        interleaving = self.planner.stages[assignment.root].interleaving
        phases = {(assignment.root, phase) for phase in interleaving.phases} if interleaving else set()
        return [index for index, followed in assignment.index_map.items() if followed in phases]

    def spans(self, reader: str, read: Read, indices: set[Index | None]) -> bool:
        """Whether a read has an element for each point of these indices."""
        return is_plain(read) and indices <= {self.assignment(reader).index_map.get(x) for x in read.free}

    def runs_along(self, read: Read) -> set[str]:
        """The indices along which a read goes through neighbours in memory."""
        buffer = self.planner.buffers.get(read.tensor)
        axis = contiguous_axis(buffer) if buffer else None
        terms = linear(read.args[axis]).terms if axis is not None else {}
        return {atom.name for atom, step in terms.items() if isinstance(atom, Var) and abs(step) == 1}

    def distances(self, root: str) -> dict[Index | None, int]:
        """The stride in bytes along each of a kernel's indices, in its read with the most indices."""
        widest = max(self.global_reads(root), key=lambda pair: len(pair[1].free), default=None)
        if widest is None:
            return {}
        reader, read = widest
        index_map, steps = self.assignment(reader).index_map, steps_of(read, self.planner.buffers[read.tensor].view)
        return {index_map.get(index): steps[index] for index in sorted(steps, key=lambda index: -steps[index])}

    def crossed_reads(self, root: str) -> list[Read]:
        """The largest reads of a kernel of one reduction, if they run along different indices; else none."""
        stage = self.planner.stages[root]
        if stage.reduction is None or self.fused(root):
            return []
        long = {index.name for index in stage.indices if self.extent((root, index.name)) > 1}
        found = [read for _, read in self.global_reads(root) if is_plain(read) and long <= read.free]
        along = {index for read in found for index in self.runs_along(read)}
        return found if len(along) > 1 and all(self.extent((root, index)) >= WARP for index in along) else []

    def terms_in_memory(self, stage: str) -> list[str]:
        """The indices of a reduction's terms in the order of the memory that its kernel reads, slowest first."""
        distances, index_map = self.distances(self.root_of(stage)), self.assignment(stage).index_map
        return sorted(self.planner.stages[stage].reducing, key=lambda x: -distances.get(index_map[x], DYNAMIC_STRIDE))


def is_gather(read: Read) -> bool:
    """Whether a subscript comes from data."""
    return any(subscript.tensors for subscript in read.args)


def is_plain(read: Read) -> bool:
    """Whether each subscript is just an index, or a constant."""
    return all(isinstance(subscript, Var | Const) for subscript in read.args)
