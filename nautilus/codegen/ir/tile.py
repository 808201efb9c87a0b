"""The Tile form: for each kernel a grid, serial loops, and steps on whole tiles.

Passes tag the steps with layouts and instructions, and put signals between them. With tags and signals erased the
program is still correct when its steps run one after another, with each of the loader's copies in its old place.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from nautilus.errors import Span
from nautilus.lang.arith.simplify import ANY, Interval, Ranges
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import TRUE, Expr, Read, as_int, reads, substitute
from nautilus.schedule.plan.plan import LaunchConfig
from nautilus.schedule.problem import View


@dataclass(frozen=True)
class Digit:
    """An axis is the sum of its digits, each times its scale. A digit lives in a register index, or in the thread's
    number t as t % period // lane % extent. Threads that differ in no digit are replicas of each other."""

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
    """`chip` is registers if every thread reads only what it wrote, and shared memory otherwise.

    A tile with `slots` above 1 is a ring. An extra, last subscript picks the slot, unless a `ring` of barriers does.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    space: Literal["global", "shared", "register", "chip"]
    view: View | None = None
    layout: Layout | None = None
    shared_layout: SharedLayout | None = None
    slots: int = 1
    ring: str = ""
    pad: int | None = None  # as the schedule asked
    swizzle: int | None = None
    is_multicast: bool = False
    span: Span | None = field(default=None, compare=False)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of a tile on the chip."""
        return tuple(as_int(extent) or 0 for extent in self.shape)


@dataclass(frozen=True)
class Axis:
    name: str
    extent: int
    lane: int = 0  # where the schedule bound it, as for a Digit
    period: int = 0
    mark: str = ""  # unroll or vectorize


@dataclass(frozen=True)
class Map:
    """target = value, at each point of the axes where the mask holds."""

    target: Read
    value: Expr
    axes: tuple[Axis, ...]
    mask: Expr = TRUE
    via: str = ""  # load, async or tma, if this is a cache's copy
    depth: int = 1  # how many iterations' worth the cache holds
    layout: Layout | None = None


@dataclass(frozen=True)
class Instruction:
    """A product on tensor cores, and the positions of the axes that it owns."""

    name: str
    rows: tuple[int, ...]  # fastest first
    columns: tuple[int, ...]
    inner: int
    span: Span | None = field(default=None, compare=False)
    lag: int = 0
    is_fresh: bool = False  # it starts from zero, whatever the accumulator holds


@dataclass(frozen=True)
class Reduce:
    """target = combine(target, value), at each point of the axes where the mask holds, in any order."""

    target: Read
    combine: str
    value: Expr
    axes: tuple[Axis, ...]
    mask: Expr = TRUE
    instruction: Instruction | None = None
    layout: Layout | None = None
    is_atomic: bool = False  # the target is in memory, and other threads update it too


@dataclass(frozen=True, kw_only=True)
class Scan(Reduce):
    """A reduction that also leaves in `into`, at each point, what the target is once that point's term is in."""

    into: Read
    start: Expr
    along: tuple[int, ...]  # the positions of the axes that it reduces, most significant first
    is_backward: bool


@dataclass(frozen=True)
class Loop:
    name: str
    extent: Expr
    body: tuple["Node", ...]
    unroll: bool = False


@dataclass(frozen=True)
class Let:
    """A value that is the same for the whole block, but for any bound `axes`. It reads only global memory."""

    name: str
    value: Expr
    interval: Interval = ANY  # if more is known than follows from the value
    axes: tuple[Axis, ...] = ()
    typical: int | None = None  # for estimates, if it comes from data


@dataclass(frozen=True)
class Sync:
    """Something that threads do together, or wait for.

    barrier         all workers meet
    fence           what this thread wrote becomes visible to TMA and wgmma
    commit, landed  cp.async copies form a group; all but `count` groups have arrived, which fills `places`
    pin             the accumulators in `places` are final, before wgmma starts on them
    retired         all but `count` groups of wgmma have finished with the accumulators in `places`
    stored          all but `count` TMA stores have read their source
    merge           threads combine their partial results, in `places`, by `subject`
    publish         a block puts its partial results, in `places`, where its cluster can read them
    cluster         all blocks of the cluster meet
    collect         it combines those of all its cluster, by `subject`
    pack            the left operand in `places` is rounded into the registers that the instruction reads
    turn, turned    a warpgroup waits for its turn, and passes it on
    reserve         the loader waits for a free slot of the ring `subject`
    acquire         workers wait for a full one
    release         workers free the slot that is `count` behind the current one
    advance         on to the next slot
    """

    kind: str
    subject: str = ""
    count: int = 0
    places: tuple[Read, ...] = ()
    mask: Expr = TRUE
    digits: Layout = ()  # for a merge: the thread digits that hold parts of one result


Step = Map | Reduce
Node = Map | Reduce | Loop | Let | Sync
Body = tuple[Node, ...]


@dataclass(frozen=True)
class Ring:
    """Barriers that pass slots of some tiles from the loader to the workers and back."""

    name: str
    slots: int
    tiles: tuple[str, ...]
    by_warp: bool  # only wgmma reads it, so one thread of each warp can answer for the rest
    is_multicast: bool = False  # a slot is free only once all blocks of the cluster have freed theirs


@dataclass(frozen=True)
class TileKernel:
    name: str
    grid: tuple[tuple[str, Expr], ...]  # slowest first
    tiles: Mapping[str, Tile]
    body: Body
    config: LaunchConfig
    sizes: Mapping[str, Interval]  # the dynamic ones
    rings: tuple[Ring, ...] = ()
    loader: Body = ()  # the slice of the body that the loader runs
    preload: Body = ()  # what the loader does once, before a persistent block's first tile
    renewed: Mapping[str, float] = field(default_factory=dict)  # of tiles that slide: the share that a step writes
    drains: bool = False  # before a block ends, it waits for the TMA stores that read its shared memory
    span: Span | None = field(default=None, compare=False)

    def renewal(self, tile: str) -> float:
        return self.renewed.get(tile) or self.renewed.get(tile.removesuffix(".total"), 1)

    def ranges(self) -> Ranges:
        """Of every variable in the kernel."""
        known = Ranges(self.sizes)

        def count(name: str, extent: float) -> None:
            known.add({name: (0, max(extent - 1, known.intervals.get(name, (0, 0))[1]))})

        for name, extent in self.grid:
            count(name, known.bounds(extent)[1])
        for node in walk((*self.body, *self.loader, *self.preload)):
            if isinstance(node, Loop):
                count(node.name, known.bounds(node.extent)[1])
            elif isinstance(node, Let):
                for axis in node.axes:
                    count(axis.name, axis.extent)
                (a, b), (c, d) = known.bounds(node.value), node.interval
                known.add({node.name: (max(a, c), min(b, d))})
            elif not isinstance(node, Sync):
                for axis in node.axes:
                    count(axis.name, axis.extent)
        return known

    def with_tiles(self, tiles: Iterable[Tile]) -> "TileKernel":
        return replace(self, tiles={**self.tiles, **{tile.name: tile for tile in tiles}})


def walk(body: Iterable[Node]) -> Iterator[Node]:
    for node in body:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.body)


def steps(body: Iterable[Node]) -> list[Step]:
    return [node for node in walk(body) if isinstance(node, Map | Reduce)]


def sources(step: Step) -> list[Read]:
    return reads(step.value, step.mask, *step.target.args)


def targets(step: Step) -> list[Read]:
    return [step.target, step.into] if isinstance(step, Scan) else [step.target]


def tiles_read(body: Iterable[Node]) -> set[str]:
    return {name for step in steps(body) for name in (read.tensor for read in sources(step))}


def tiles_written(body: Iterable[Node]) -> set[str]:
    return {place.tensor for step in steps(body) for place in targets(step)}


def expand(body: Iterable[Node], rule: Callable[[Node], Iterable[Node]]) -> Body:
    """Replaces each node by any number of nodes, inner ones first."""
    nodes = (replace(node, body=expand(node.body, rule)) if isinstance(node, Loop) else node for node in body)
    return tuple(new for node in nodes for new in rule(node))


def map_expressions(body: Iterable[Node], change: Callable[[Expr], Expr]) -> Body:
    def place(read: Read) -> Read:
        changed = change(read)
        assert isinstance(changed, Read)
        return changed

    def rule(node: Node) -> list[Node]:
        if isinstance(node, Loop):
            return [replace(node, extent=change(node.extent))]
        if isinstance(node, Let):
            return [replace(node, value=change(node.value))]
        if isinstance(node, Sync):
            return [replace(node, places=tuple(map(place, node.places)), mask=change(node.mask))]
        return [replace(node, target=place(node.target), value=change(node.value), mask=change(node.mask))]

    return expand(body, rule)


def at_iteration(body: Iterable[Node], loop: str, value: Expr) -> Body:
    return map_expressions(body, lambda expr: substitute(expr, {loop: value}))


def is_wgmma(node: Node) -> bool:
    return isinstance(node, Reduce) and node.instruction is not None and node.instruction.name == "wgmma"


def goes_on(body: Sequence[Node], at: int) -> bool:
    """Whether this node and the one before it are products on tensor cores, into one accumulator."""
    pair = [node for node in body[max(at - 1, 0) : at + 1] if isinstance(node, Reduce) and node.instruction]
    return len(pair) == 2 and pair[0].target is pair[1].target
