"""The Plan form, which is a schedule applied: kernels, each with its loops and its members.

A member is a stage of a kernel, with a map from its indices to the kernel's loops. Two fields say what becomes of
its tile:

| `carry`   | From one iteration of its site to the next, the tile is                |
| --------- | ---------------------------------------------------------------------- |
| None      | temporary: computed afresh                                             |
| `Online`  | carried, as the accumulator of a reduction in another reduction's loop |
| `Running` | carried, as the accumulator of a sibling that is written after a loop  |
| `Window`  | carried, as a sliding window                                           |
| `History` | carried, as the last steps of a recurrence                             |

| `write`       | Once it is finished, the tile is                                  |
| ------------- | ----------------------------------------------------------------- |
| None          | only read on the chip                                             |
| `Stored`      | written to global memory, each element once                       |
| `Accumulated` | a part of the result, which is added to the other parts in memory |
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nautilus.errors import Span
from nautilus.instructions import MatmulUnit, Via
from nautilus.lang.arith.simplify import Ranges, linear
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, substitute
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.directives import Merge
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.gathers import Gather
from nautilus.schedule.plan.loop_nest import Loop, Nest
from nautilus.schedule.plan.operand_formats import Format
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.recurrences.forms import Carry, History, HostLoop
from nautilus.schedule.rewrite.computation import Computation, extent_of


@dataclass(frozen=True)
class Online:
    """The member is a reduction that takes a chunk of its terms in each iteration of another reduction's loop."""

    reduction: str  # the member that has that loop; both start before it and are finished after it


@dataclass(frozen=True)
class Window:
    """The member's storage outlives its site. As `loop` advances, the region slides by `step` along `axis`."""

    loop: Loop
    axis: int
    step: int


@dataclass(frozen=True)
class Running:
    """The member is a sibling that adds to one accumulator all through a loop, and writes its part after it."""

    loop: Loop


@dataclass(frozen=True)
class Stored:
    """The mode of a member whose results are written to global memory once."""

    owner: Expr = TRUE  # which iterations write, where several compute the same results


@dataclass(frozen=True)
class Accumulated:
    """Several blocks or iterations each have some terms of the member's results, which meet in global memory."""

    merge: Merge
    parts: tuple[Loop, ...] = ()  # the loops that share out the terms, slowest first
    owner: Expr = TRUE  # which iterations add, where several have the same terms


@dataclass(frozen=True)
class Lane:
    """Where a bound loop lies in a thread's number t: its value is t % period // stride % extent."""

    stride: int
    period: int = 0  # 0 for none


@dataclass(frozen=True)
class Matmul:
    """A reduction as tensor cores see it: the term is left * right.

    The instruction owns the loop of terms, and the first loop of the rows and of the columns. It goes on through the
    later ones, as far as they are not serial.
    """

    format: Format
    rows: tuple[Loop, ...]  # innermost first
    columns: tuple[Loop, ...]
    inner: Loop
    left: Expr
    right: Expr
    span: Span | None = field(compare=False)
    lag: int = 0  # iterations by which it runs behind the other matmuls of its loop

    @property
    def unit(self) -> MatmulUnit:
        return self.format.instruction.unit

    @property
    def sides(self) -> tuple[Expr, Expr]:
        return self.left, self.right


@dataclass(frozen=True)
class Member:
    """A stage in a kernel."""

    stage: Computation
    nest: Nest  # its own loops, which stand at its site
    site: Site | None = None  # none for the root, whose loops are the kernel's outermost
    carry: Online | Window | Running | History | None = None
    write: Stored | Accumulated | None = None
    is_sibling: bool = False  # by compute_with: it comes after the rest of its site's body, not before
    region: tuple[Footprint, ...] = ()  # what it computes each time, if it has a site
    terms: Mapping[str, Footprint] = field(default_factory=dict)  # of each reduction index that it has only a part of
    private: tuple[Loop, ...] = ()  # the thread loops around its site: each of their iterations has its own tile
    indices: Mapping[str, Expr] = field(default_factory=dict)  # each index in terms of loops, its own and outer ones
    bounds: tuple[Range, ...] = ()  # of its axes, if its loops may reach beyond them
    tails: tuple[Expr, ...] = ()  # conditions on its terms, from the loops that it shares
    lanes: Mapping[str, Lane] = field(default_factory=dict)  # of its thread loops and the private ones, by id
    matmul: Matmul | None = None
    serial: tuple[Loop, ...] = ()  # its loops that the block walks in step; the others are the grid or tile axes
    recurrences: Carry | None = None  # of a root: those whose steps its loops walk

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def is_online(self) -> bool:
        return isinstance(self.carry, Online)

    @property
    def window(self) -> Window | None:
        return self.carry if isinstance(self.carry, Window) else None

    @property
    def threaded(self) -> tuple[Loop, ...]:
        """The loops that are bound to threads, warps or warpgroups: those around its site, and its own."""
        return (*self.private, *(loop for loop in self.nest.loops if loop.is_threaded))

    @property
    def subscripts(self) -> list[Expr]:
        """The element that it computes, in terms of loops."""
        if interleaving := self.stage.interleaving:
            return [substitute(subscript, self.indices) for subscript in interleaving.subscripts]
        return [self.indices[axis.name] for axis in self.stage.axes]

    @property
    def counts(self) -> list[Expr]:
        """The position of that element within the member's region, in terms of its own loops."""
        return [self.nest.counts[axis.name] for axis in self.stage.axes]

    @property
    def scanned(self) -> list[Loop]:
        """The loops along which it scans, most significant first; none if it is no scan."""
        return self.nest.digits_of(self.stage.scan.index) if self.stage.scan else []

    @property
    def time_loops(self) -> list[Loop]:
        """The loops that walk the steps of recurrences, most significant first."""
        return time_loops(self.nest, self.recurrences) if self.recurrences else []

    @property
    def time_tails(self) -> list[Expr]:
        """The conditions that an iteration of those loops is a step."""
        walking = {loop.id for loop in self.time_loops}
        within = {x.id for x in self.nest.loops if x.id not in walking and not x.is_bound}
        return [tail for tail in self.nest.tails if not walking.isdisjoint(tail.free) and within.isdisjoint(tail.free)]

    @property
    def tile_loops(self) -> list[Loop]:
        """The loops that are axes of its tiles."""
        return [*self.private, *(loop for loop in self.nest.loops if not loop.is_in_grid and loop not in self.serial)]

    @property
    def accumulator_depth(self) -> int:
        """How many of its serial loops stand around its accumulator."""
        if self.is_online:
            return 0
        carrying = (at for at, loop in enumerate(self.serial) if loop.reduces or loop in self.scanned)
        return next(carrying, len(self.serial))

    @property
    def accumulator_loops(self) -> list[Loop]:
        """The loops that are the axes of its accumulator."""
        inside = (*self.serial[self.accumulator_depth :], *self.tile_loops)
        return [loop for loop in inside if (not loop.reduces or loop in self.private) and loop not in self.scanned]

    def depth_of(self, site: Site | None) -> int | None:
        """How many of its serial loops stand around a site; None if the site is not one of its loops."""
        if site is None or site.stage != self.name:
            return None
        return sum(self.nest.position(loop.name) <= self.nest.position(site.loop) for loop in self.serial)


class MemorySpace(StrEnum):
    """A kind of memory."""

    GLOBAL = "global"
    SHARED = "shared"
    REGISTER = "register"
    CHIP = "chip"  # not yet decided: registers if every thread reads only what it wrote, and else shared memory


@dataclass(frozen=True)
class Cache:
    """One tile of a `cache` directive. Reads with no common base, as in A[i, k] * A[j, k], get a tile each."""

    name: str
    tensor: str
    source: str  # the tensor, or a cache further out
    space: MemorySpace
    site: Site
    region: tuple[Footprint, ...]
    private: tuple[Loop, ...]
    digits: tuple[tuple[str, int], ...]  # a variable and its extent for each digit of the region
    counts: tuple[Expr, ...]  # the tile's subscripts, in those variables
    depth: int
    via: Via
    pad: int | None
    swizzle: int | None
    width: int | None
    span: Span | None = field(compare=False)
    is_multicast: bool = False  # the blocks of a cluster each load a part, for all

    @property
    def gather(self) -> Gather | None:
        return next((part.gather for part in self.region if part.gather), None)


@dataclass(frozen=True)
class Serving:
    """The cache that serves a read, and the point of its region that holds the element."""

    cache: str
    subscripts: tuple[Expr, ...]  # in terms of loops


@dataclass(frozen=True)
class StagedWrite:
    """A cache in which a root's results gather, before they go to global memory together."""

    cache: Cache
    is_full: bool  # each element of the cache that lies inside the tensor gets a result
    width: int  # the columns that leave at a time
    subscripts: tuple[Expr, ...]  # the point of its region that gets each result, in terms of loops


@dataclass(frozen=True)
class Buffer:
    """A tensor in global memory: an input, an output or a workspace."""

    name: str
    dtype: DType
    axes: tuple[Range, ...]
    view: View
    of: "Buffer | None" = None  # if it is repacked: the user's array
    padded: tuple[Expr, ...] = ()  # and then its shape with its longer rows, which for an input end in zeros
    pieces: int = 1  # so many arrays like this one add up to the tensor

    @property
    def padded_shape(self) -> tuple[Expr, ...]:
        """Its shape in memory."""
        return self.padded or self.shape

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(extent_of(axis) if axis.lo is not ZERO else axis.hi for axis in self.axes)


@dataclass(frozen=True)
class LaunchConfig:
    """The decisions that concern a whole kernel."""

    threads: int  # that compute; a loader comes on top
    occupancy: int = 1
    persistent: bool = False
    group: tuple[str, int] | None = None  # a block loop, and how many of its values are walked together
    loaders: int = 0  # warpgroups; with none, TMA copies are issued by one more warp
    turns: bool = False  # warpgroups issue their matmuls one after another (ping-pong)
    cluster: int = 1  # blocks


@dataclass(frozen=True)
class KernelPlan:
    """One kernel: its members, and how it is launched."""

    members: tuple[Member, ...]  # producers first, and the root last
    config: LaunchConfig
    launch_loop: Loop | None = None  # on the host, around its launch
    step_loops: tuple[HostLoop, ...] = ()  # around that one: those that walk the steps of recurrences

    @property
    def root(self) -> Member:
        """The member whose loops are the outermost, and so give the grid. The kernel has its name."""
        return self.members[-1]

    @property
    def host_loops(self) -> tuple[HostLoop, ...]:
        """All the loops around its launch, outermost first."""
        own = [HostLoop(self.launch_loop.id, self.launch_loop.extent)] if self.launch_loop else []
        return (*self.step_loops, *own)

    @property
    def rank(self) -> str:
        return rank_of(self.root.name)

    def carried_by(self, reduction: Member) -> list[Member]:
        """The online reductions that advance in a loop of this one."""
        return [member for member in self.members if member.carry == Online(reduction.name)]


class GlobalBuffers:
    """The buffers in global memory of a plan, whether that is finished or still being made."""

    buffers: Mapping[str, Buffer]
    exports: Mapping[str, Buffer]

    def buffer_of(self, stage: str) -> Buffer:
        """The buffer that a member writes."""
        return self.buffers.get(stage) or self.exports[stage]


@dataclass(frozen=True)
class Plan(GlobalBuffers):
    """A schedule once it is applied: the kernels, and where each tensor is kept."""

    problem: Problem
    kernels: Mapping[str, KernelPlan]  # by root, in the order of their launches
    members: Mapping[str, Member]  # of all kernels, producers first
    buffers: Mapping[str, Buffer]  # of the tensors that every reader finds in global memory
    exports: Mapping[str, Buffer]  # of those that their own kernel has on the chip, and only later ones read there
    caches: Mapping[str, Cache]  # for each tensor, outermost first
    serving: Mapping[Use, Serving]  # for each read that a cache serves
    staged: Mapping[str, StagedWrite]  # by root
    ranges: Ranges  # of every loop, digit and dynamic size
    has_fallback: bool = False  # its checked sums set the flag for one
    pending: frozenset[str] = frozenset()  # the updates that it leaves in workspaces, for after the fallback

    def kernel_of(self, stage: str) -> KernelPlan:
        return self.kernels[root_of(stage, self.members)]


def time_loops(nest: Nest, carry: Carry) -> list[Loop]:
    """A root's loops that walk the steps of a recurrence.

    Loops inside one step are left out, and so are bound loops over the independent stretches between restarts.
    """
    steps = linear(nest.counts[carry.index]).terms

    def walks(loop: Loop) -> bool:
        step = steps.get(loop.var, 0)
        is_parallel = loop.is_bound and step > 0 and carry.restart > 0 and step % carry.restart == 0
        return not is_parallel and not 0 < step < carry.span

    return list(filter(walks, nest.digits_of(carry.index)))


def root_of(stage: str, members: Mapping[str, Member]) -> str:
    """The root of the kernel that computes a stage."""
    while site := members[stage].site:
        stage = site.stage
    return stage


def rank_of(root: str) -> str:
    """The variable for a block's place in its cluster."""
    return f"{root}.$rank"
