"""A schedule applied: a loop nest and a placement for each stage, and the copies that serve its reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nautilus.errors import Span
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import ZERO, Expr
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop, Nest
from nautilus.schedule.plan.operand_formats import Format
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.rewrite.computation import Computation, extent_of


@dataclass(frozen=True)
class Lane:
    """Where a bound loop lies in the thread's number t: it is t % period // stride % extent. A period of 0 is none."""

    stride: int
    period: int = 0


@dataclass(frozen=True)
class Matmul:
    """A reduction as tensor cores see it: the term is left * right.

    The instruction owns the loop of terms, and the first loop of the rows and of the columns. It goes on through the
    later ones, as far as they are not serial.
    """

    instruction: str
    rows: tuple[Loop, ...]  # innermost first
    columns: tuple[Loop, ...]
    inner: Loop
    left: Expr
    right: Expr
    format: Format
    span: Span | None = field(compare=False)
    lag: int = 0  # iterations by which it runs behind the other products of its loop

    @property
    def sides(self) -> tuple[Expr, Expr]:
        return self.left, self.right


@dataclass(frozen=True)
class Member:
    stage: Computation
    nest: Nest
    site: Site | None = None  # none for a stage that is the root of a kernel
    region: tuple[Footprint, ...] = ()  # what it computes each time, if it has a site
    private: tuple[Loop, ...] = ()  # the thread loops around its site: each of their iterations has its own tile
    indices: Mapping[str, Expr] = field(default_factory=dict)  # each index in terms of loops, its own and outer ones
    lanes: Mapping[str, Lane] = field(default_factory=dict)  # of its thread loops and the private ones, by id
    matmul: Matmul | None = None
    window: "Window | None" = None
    comes_last: bool = False  # by compute_with: after the rest of its site's body
    tails: tuple[Expr, ...] = ()  # for a rolled stage, its host's conditions on the terms
    owner: Expr | None = None  # if it has a site and is stored in global memory too: which iterations store it

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def is_rolled(self) -> bool:
        return bool(self.stage.host and self.stage.reduction)

    @property
    def is_shared_by_blocks(self) -> bool:
        """Each block has only a part of each result, so another kernel finishes them."""
        return any(loop.reduces for loop in self.nest.bound_to("block"))

    @property
    def threaded(self) -> tuple[Loop, ...]:
        return (*self.private, *(loop for loop in self.nest.loops if loop.is_threaded))


@dataclass(frozen=True)
class Window:
    """A stage's storage outlives its site. As `loop` advances, the region slides by `step` along `axis`."""

    loop: Loop
    axis: int
    step: int


@dataclass(frozen=True)
class Cache:
    """One tile of a cache. Reads with no common base, as in A[i, k] * A[j, k], get a tile each."""

    name: str
    tensor: str
    source: str  # the tensor, or a copy further out
    space: str
    site: Site
    region: tuple[Footprint, ...]
    private: tuple[Loop, ...]
    digits: tuple[tuple[str, int], ...]  # a variable and its extent for each digit of the region
    counts: tuple[Expr, ...]  # the tile's subscripts, in those variables
    depth: int
    via: str
    pad: int | None
    swizzle: int | None
    width: int | None
    span: Span | None = field(compare=False)
    is_multicast: bool = False  # the blocks of a cluster each load a part, for all


@dataclass(frozen=True)
class Buffer:
    """A tensor in global memory: an input, an output, or a stage that is the root of a kernel."""

    name: str
    dtype: DType
    axes: tuple[Range, ...]
    view: View
    of: "Buffer | None" = None  # if it is repacked: the user's array
    padded: tuple[Expr, ...] = ()  # and then its shape with its longer rows, which for an input end in zeros
    pieces: int = 1  # so many arrays like this one add up to the tensor

    @property
    def stored(self) -> tuple[Expr, ...]:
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
    turns: bool = False  # warpgroups issue their products one after another
    cluster: int = 1  # blocks


@dataclass(frozen=True)
class Plan:
    problem: Problem
    stages: Mapping[str, Member]  # producers first
    buffers: Mapping[str, Buffer]
    exports: Mapping[str, Buffer]  # of stages that their own kernel has on the chip, and others read from memory
    copies: Mapping[str, Cache]  # for each tensor, outermost first
    serving: Mapping[Use, str]  # the copy that serves a read, if any does
    staged: Mapping[str, Cache]  # the copy through which a root is written, if any
    kernels: Mapping[str, LaunchConfig]  # by root, in order
    serial: Mapping[str, tuple[Loop, ...]]  # each stage's serial loops; its other loops are the grid or tile axes
    ranges: Ranges  # of every loop, digit and dynamic size
    has_fallback: bool = False  # its checked sums set the flag for one

    def root_of(self, stage: str) -> str:
        return root_of(stage, self.stages)

    def rolled_in(self, host: str) -> list[Member]:
        return [placed for placed in self.stages.values() if placed.is_rolled and placed.stage.host == host]


def root_of(stage: str, placed: Mapping[str, Member]) -> str:
    while site := placed[stage].site:
        stage = site.stage
    return stage


def rank_of(root: str) -> str:
    """The variable for a block's place in its cluster."""
    return f"{root}.$rank"
