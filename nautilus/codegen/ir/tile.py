"""The Tile form: for each kernel a grid, serial loops, and steps on whole tiles.

Passes tag the steps with layouts and instructions, and put synchronization between them. With both erased the program
is still correct when its steps run one after another, with each of the loader's copies in its old place.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import ClassVar, TypeGuard

from nautilus.errors import Span
from nautilus.instructions import MatmulUnit, MmaInstruction, Via
from nautilus.lang.arith.simplify import ANY, Interval, Ranges
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import TRUE, Expr, Read, as_int, reads, substitute
from nautilus.schedule.plan.loop_nest import Mark
from nautilus.schedule.plan.plan import LaunchConfig, MemorySpace
from nautilus.schedule.problem import View
from nautilus.schedule.recurrences.forms import HostLoop


@dataclass(frozen=True)
class Digit:
    """A factor of a layout, like a mode in CuTe. An axis is the sum of its digits, each times its scale.

    A digit lives in a register index, or in the thread's number t as t % period // lane % extent. Threads that differ
    in no digit are replicas of each other.
    """

    axis: int  # its position among the step's or the tile's axes
    scale: int
    extent: int
    lane: int = 0  # 0 for a register digit
    period: int = 0  # 0 for none


Layout = tuple[Digit, ...]  # register digits are listed slowest first


@dataclass(frozen=True)
class SharedLayout:
    """How a tile lies in shared memory. With a swizzle, rows are cut into chunks that wide, stored in turn."""

    order: tuple[int, ...]  # the axes, slowest first
    pad: int = 0  # elements after each row
    swizzle: int = 0  # bytes


@dataclass(frozen=True)
class Tile:
    """An array that a kernel touches: a tensor in global memory, or a part of one on the chip.

    With `slots` above 1 it is a multistage buffer. An extra, last subscript picks the slot, unless a `ring` does.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    space: MemorySpace
    view: View | None = None  # in global memory
    layout: Layout | None = None  # in registers
    shared_layout: SharedLayout | None = None
    start: int = 0  # its address in shared memory
    slots: int = 1
    ring: str = ""
    pad: int | None = None  # as the schedule asked
    swizzle: int | None = None
    is_multicast: bool = False
    is_streamed: bool = False  # in global memory: it is read once, so caches should evict it first
    renewal: float = 1  # the share of it that a step writes; below 1 it slides, and keeps the rest
    is_carried: bool = False  # it keeps values from one iteration to the next, though no step outside the loop does
    is_history: bool = False  # of a recurrence. It stays in registers even if threads read those of their warp
    is_unrolled_ring: bool = False  # a history whose steps have constant places, so sums over it can shuffle too
    fills_in_steps: bool = False  # iterations each write other elements of it, before any is read
    tensor: str = ""  # the stage or input that it serves
    span: Span | None = field(default=None, compare=False)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of a tile on the chip."""
        return tuple(as_int(extent) or 0 for extent in self.shape)


@dataclass(frozen=True)
class Axis:
    """An axis of a step."""

    name: str
    extent: int
    lane: int = 0  # where the schedule bound it, as for a Digit
    period: int = 0
    mark: Mark = Mark.NONE

    def unbound(self) -> "Axis":
        """The same axis, left to layout inference."""
        return Axis(self.name, self.extent)


@dataclass(frozen=True)
class Map:
    """target = value, at each point of the axes where the mask holds."""

    target: Read
    value: Expr
    axes: tuple[Axis, ...]
    mask: Expr = TRUE
    via: Via | None = None  # if this is a cache's copy
    depth: int = 1  # how many iterations' worth the cache holds; 0 once the copy is in a software pipeline
    layout: Layout | None = None
    mma: ClassVar[None] = None


@dataclass(frozen=True)
class Sort(Map):
    """A map whose values are integers, which it then puts in ascending order along its last axis."""


@dataclass(frozen=True)
class Shuffle(Map):
    """A copy of elements that other threads of the warp have in registers. Its mask is the same for all threads."""


@dataclass(frozen=True)
class Mma:
    """The tensor-core instruction of a step, and the positions of the axes that it owns."""

    instruction: MmaInstruction
    rows: tuple[int, ...]  # fastest first
    columns: tuple[int, ...]
    inner: int
    span: Span | None = field(default=None, compare=False)
    lag: int = 0
    is_fresh: bool = False  # it starts from zero, whatever the accumulator holds

    @property
    def unit(self) -> MatmulUnit:
        return self.instruction.unit


@dataclass(frozen=True)
class Reduce:
    """target = combine(target, value), at each point of the axes where the mask holds, in any order."""

    target: Read
    combine: str
    value: Expr
    axes: tuple[Axis, ...]
    mask: Expr = TRUE
    mma: Mma | None = None
    layout: Layout | None = None
    is_atomic: bool = False  # the target is in memory, and other threads update it too
    via: ClassVar[None] = None


@dataclass(frozen=True, kw_only=True)
class Scan(Reduce):
    """A reduction that also leaves in `into`, at each point, what the target is once that point's term is in."""

    into: Read
    start: Expr
    along: tuple[int, ...]  # the positions of the axes that it reduces, most significant first
    is_backward: bool


@dataclass(frozen=True)
class SerialLoop:
    """A loop that a block walks in step."""

    name: str
    extent: Expr
    body: tuple["Node", ...]
    unroll: bool = False


@dataclass(frozen=True)
class Uniform:
    """Names a value that is the same for the whole block, but for any bound `axes`. It reads only global memory."""

    name: str
    value: Expr
    interval: Interval = ANY  # if more is known than follows from the value
    axes: tuple[Axis, ...] = ()
    typical: int | None = None  # for estimates, if it comes from data


class SyncKind(StrEnum):
    """Something that threads do together, or wait for. Capitals in the comments are the fields of a Sync."""

    BARRIER = auto()  # all threads that compute meet
    CLUSTER_BARRIER = auto()  # all blocks of the cluster meet
    PROXY_FENCE = auto()  # what this thread wrote becomes visible to TMA and wgmma
    COPY_COMMIT = auto()  # the cp.async copies so far form a group
    COPY_WAIT = auto()  # all but COUNT such groups have arrived, which fills PLACES
    STORE_WAIT = auto()  # all but COUNT TMA stores have read their source
    REGISTER_FENCE = auto()  # the registers in PLACES are final, before an asynchronous matmul starts
    MMA_WAIT = auto()  # all but COUNT matmuls of the unit SUBJECT are done with the accumulators in PLACES and OPERANDS
    PACK = auto()  # the left operand in PLACES is rounded into the registers that the instruction reads
    MERGE = auto()  # threads combine their partial results, in PLACES, by the operation SUBJECT
    PUBLISH = auto()  # a block puts its partial results, in PLACES, where its cluster can read them
    COLLECT = auto()  # it combines those of all its cluster, by SUBJECT
    TURN_WAIT = auto()  # a warpgroup waits for its turn at the tensor cores (ping-pong)
    TURN_PASS = auto()  # and passes it on
    PRODUCER_ACQUIRE = auto()  # the loader waits for a free slot of the ring SUBJECT
    CONSUMER_WAIT = auto()  # the other threads wait for a full one
    CONSUMER_RELEASE = auto()  # they free the slot that is COUNT behind the current one
    ADVANCE = auto()  # on to the ring's next slot


@dataclass(frozen=True)
class Sync:
    kind: SyncKind
    subject: str = ""
    count: int = 0
    places: tuple[Read, ...] = ()
    mask: Expr = TRUE
    digits: Layout = ()  # for a merge: the thread digits that hold parts of one result
    operands: tuple[Read, ...] = ()


Step = Map | Reduce
Node = Map | Reduce | SerialLoop | Uniform | Sync
Body = tuple[Node, ...]


@dataclass(frozen=True)
class Ring:
    """The mbarriers that pass the slots of some tiles from the loader to the threads that compute, and back."""

    name: str
    slots: int
    tiles: tuple[str, ...]
    by_warp: bool  # only asynchronous matmuls read it, so one thread of each warp can release it for the rest
    is_multicast: bool = False  # a slot is free only once all blocks of the cluster have freed theirs


@dataclass(frozen=True)
class TileKernel:
    """A kernel in the Tile form."""

    name: str
    grid: tuple[tuple[str, Expr], ...]  # slowest first
    tiles: Mapping[str, Tile]
    body: Body
    config: LaunchConfig
    sizes: Mapping[str, Interval]  # the integers that a launch passes: dynamic sizes, and its loop's counter
    host_loops: tuple[HostLoop, ...] = ()  # around its launch, outermost first
    rings: tuple[Ring, ...] = ()
    loader: Body = ()  # the slice of the body that the loader runs
    preload: Body = ()  # what the loader does once, before a persistent block's first tile
    drains: bool = False  # before a block ends, it waits for the TMA stores that read its shared memory
    is_used: Expr = TRUE  # for a point of the grid; the others may be skipped
    span: Span | None = field(default=None, compare=False)

    def ranges(self) -> Ranges:
        """The intervals of all the variables in the kernel."""
        known = Ranges(self.sizes)

        def count(name: str, extent: float) -> None:
            known.add({name: (0, max(extent - 1, known.intervals.get(name, (0, 0))[1]))})

        for name, extent in self.grid:
            count(name, known.bounds(extent)[1])
        for node in walk((*self.body, *self.loader, *self.preload)):
            if isinstance(node, SerialLoop):
                count(node.name, known.bounds(node.extent)[1])
            elif not isinstance(node, Sync):
                for axis in node.axes:
                    count(axis.name, axis.extent)
            if isinstance(node, Uniform):
                (a, b), (c, d) = known.bounds(node.value), node.interval
                known.add({node.name: (max(a, c), min(b, d))})
        return known

    def with_tiles(self, tiles: Iterable[Tile]) -> "TileKernel":
        """The kernel with these tiles in place of those with their names."""
        return replace(self, tiles={**self.tiles, **{tile.name: tile for tile in tiles}})


def walk(body: Iterable[Node]) -> Iterator[Node]:
    """Every node at any depth, a loop before its body."""
    for node in body:
        yield node
        if isinstance(node, SerialLoop):
            yield from walk(node.body)


def steps(body: Iterable[Node]) -> list[Step]:
    return [node for node in walk(body) if isinstance(node, Map | Reduce)]


def sources(step: Step) -> list[Read]:
    """The reads of a step, other than that of its accumulator."""
    return reads(step.value, step.mask, *step.target.args)


def copied(copy: Step) -> Read | None:
    """The read that a cache's copy moves. Its other reads are of tables that give the address."""
    return next(reversed(reads(copy.value)), None)


def targets(step: Step) -> list[Read]:
    return [step.target, step.into] if isinstance(step, Scan) else [step.target]


def tiles_read(body: Iterable[Node]) -> set[str]:
    return {name for step in steps(body) for name in (read.tensor for read in sources(step))}


def tiles_written(body: Iterable[Node]) -> set[str]:
    return {place.tensor for step in steps(body) for place in targets(step)}


def tiles_touched(node: Node) -> frozenset[str]:
    """The tiles that a node reads, writes or waits for."""
    waited = (read.tensor for x in walk([node]) if isinstance(x, Sync) for read in (*x.places, *x.operands))
    return frozenset({*tiles_read([node]), *tiles_written([node]), *waited})


def expand(body: Iterable[Node], rule: Callable[[Node], Iterable[Node]]) -> Body:
    """Replaces each node by any number of nodes, inner ones first."""
    nodes = (replace(node, body=expand(node.body, rule)) if isinstance(node, SerialLoop) else node for node in body)
    return tuple(new for node in nodes for new in rule(node))


def map_expressions(body: Iterable[Node], change: Callable[[Expr], Expr]) -> Body:
    """The nodes with each of their expressions changed."""

    def place(read: Read) -> Read:
        changed = change(read)
        assert isinstance(changed, Read)
        return changed

    def rule(node: Node) -> list[Node]:
        if isinstance(node, SerialLoop):
            return [replace(node, extent=change(node.extent))]
        if isinstance(node, Uniform):
            return [replace(node, value=change(node.value))]
        if isinstance(node, Sync):
            places, operands = (tuple(map(place, group)) for group in (node.places, node.operands))
            return [replace(node, places=places, operands=operands, mask=change(node.mask))]
        return [replace(node, target=place(node.target), value=change(node.value), mask=change(node.mask))]

    return expand(body, rule)


def at_iteration(body: Iterable[Node], loop: str, value: Expr) -> Body:
    """The nodes with a value in place of a loop's variable."""
    return map_expressions(body, lambda expr: substitute(expr, {loop: value}))


def is_sync(node: Node, *kinds: SyncKind) -> TypeGuard[Sync]:
    return isinstance(node, Sync) and node.kind in kinds


def is_async_mma(node: Node) -> TypeGuard[Reduce]:
    """Whether a node is a matmul that runs in the background."""
    return isinstance(node, Reduce) and node.mma is not None and node.mma.unit.is_async


def continues_matmul(body: Sequence[Node], at: int) -> bool:
    """Whether the node at a position and the one before it are matmuls on tensor cores, into one accumulator."""
    if not 0 < at < len(body):
        return False
    before, node = body[at - 1], body[at]
    is_pair = isinstance(before, Reduce) and isinstance(node, Reduce) and before.target is node.target
    return is_pair and all(isinstance(step, Reduce) and step.mma for step in (before, node))
