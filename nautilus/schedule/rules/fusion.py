"""The result of fusion: the kernel that computes each stage, and where in it. `partitioner.py` makes the decisions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nautilus.lang.ir.expr import Expr, as_int
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.rewrite.computation import Computation, extent_of

#: A row is `held` on the chip between its reductions, or `streamed` through online ones, or they have kernels `apart`.
HELD, STREAMED, APART = FUSIONS = ("held", "streamed", "apart")
MOST_STAGES = 48  # in one kernel: the time of several passes grows as the square of this

Index = tuple[str, str]  # a stage, and one of its indices
IndexMap = Mapping[str, Index | None]  # for each index of a stage, the one that it follows; None if a block needs all


class Attachment(StrEnum):
    """Where in its kernel a stage is computed."""

    ROOT = "root"  # the kernel has its loops
    BLOCK = "block"  # once for each block's tile
    TERMS = "terms"  # for each K tile of its consumer's reduction
    ROLLED = "rolled"  # as an online reduction, in its consumer's loop
    BESIDE = "beside"  # after the root, as a sibling
    ELSEWHERE = "elsewhere"  # at a loop that the user chose


@dataclass(frozen=True)
class Assignment:
    """The kernel that computes a stage, and where in it."""

    root: str
    kind: Attachment
    index_map: IndexMap
    host: str = ""  # the reduction in whose loop it stands, if any
    halo: int = 0
    is_stored: bool = False  # for consumers in other kernels
    is_repeated: bool = False  # each block computes all of it


@dataclass
class Partition:
    """The kernel of each stage that is not inlined, and what those choices ask of the tiles."""

    assigned: dict[str, Assignment] = field(default_factory=dict)
    whole: set[Index] = field(default_factory=set)  # a block's tile covers all of such an index
    runs: dict[Index, int] = field(default_factory=dict)  # a tile along such an index takes a multiple of this
    fusions: dict[str, str] = field(default_factory=dict)  # one of FUSIONS, for each kernel that had the choice

    def fused(self, root: str) -> dict[str, Assignment]:
        """The other stages of a root's kernel."""
        return {
            name: assignment for name, assignment in self.assigned.items() if assignment.root == root and name != root
        }


@dataclass(frozen=True)
class FusionLimits:
    """What is settled before the partitioner runs."""

    given: tuple[tuple[str, Directive], ...] = ()  # the stages that a directive places, each with that directive
    rooted: frozenset[str] = frozenset()  # these are roots of kernels
    closed: frozenset[str] = frozenset()  # nothing is fused into these
    fusion: str = ""  # one of FUSIONS for all kernels; if empty, each kernel chooses


def long_axes(stage: Computation) -> list[str]:
    """The axes that have more than one element. Any subscript of the others is the same."""
    return [axis.name for axis in stage.axes if as_int(extent_of(axis)) != 1]


def subscripts_of(stage: Computation, uses: Iterable[Use]) -> list[Expr]:
    """The subscripts at which a stage is read, along its long axes."""
    long = long_axes(stage)
    return [at for use in uses for axis, at in zip(stage.axes, use.read.args, strict=True) if axis.name in long]
