"""An algorithm whose cycles are cut open, so that it can be scheduled like any other.

A read of an earlier step becomes a read of something that holds earlier steps. In a loop around launches that is a
buffer in global memory, which the steps see as an input. In a loop inside a kernel it is a history: a tile on the chip.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cached_property

from nautilus.lang.ir.algorithm import Algorithm, Range, Tensor
from nautilus.lang.ir.expr import Expr


class Obstacle(Exception):
    """Says why a recurrence cannot run in some way."""


class Barrier(StrEnum):
    """What makes one step of a loop around launches wait for the one before."""

    LAUNCH = "launch"  # each kernel is a launch of its own
    CLUSTER = "cluster"  # the loop is one kernel of a single cluster
    GRID = "grid"  # the loop is one kernel whose blocks are all resident


@dataclass(frozen=True)
class HostLoop:
    """A loop around launches, as lowering sees it."""

    counter: str
    count: Expr
    carries: bool = False  # its iterations pass values to each other, in workspaces that nothing else may use
    barrier: Barrier = Barrier.LAUNCH


@dataclass(frozen=True)
class StateBuffer:
    """The global memory that holds slices of a stage, one for each step that is still needed."""

    memory: Tensor  # an output, or a workspace
    axes: tuple[Range, ...]  # of the stage; along time, of the slices that there is room for
    time: int  # the position of that axis
    writers: tuple[tuple[str, Expr], ...]  # the stages that each fill one slice, with its number
    inside: str  # the input through which the steps read it
    after: str  # and the one through which later stages do


@dataclass(frozen=True)
class StepLoop:
    """A loop around launches that walks the steps of a recurrence. Its counter is a dynamic size of the algorithm."""

    counter: str
    count: Expr
    outer: tuple[str, ...]  # the counters of the loops around it
    buffers: tuple[StateBuffer, ...]
    peeled: frozenset[str]  # the writers of the first steps, which come before the loop
    barrier: Barrier


@dataclass(frozen=True)
class History:
    """A stage that holds the last values of another. Its body is what it holds before the first step."""

    name: str
    source: str
    time: int  # the position of the axis along which it has the steps
    is_ring: bool  # step t is at t % length. Otherwise the latest is at 0, and each step moves the others up


@dataclass(frozen=True)
class Sample:
    """A stage that has some of the steps of another, for later kernels: element `n` is step `n * period + phase`."""

    name: str
    source: str
    time: int  # the position of the axis along which it has the steps
    period: int = 1
    phase: int = 0


@dataclass(frozen=True)
class Carry:
    """A kernel that walks the steps of recurrences in its root's loops along `index`."""

    root: str
    index: str
    is_backward: bool
    #: For each other member, the root's axis that each of its own axes follows; "" where a block has all of it.
    follows: tuple[tuple[str, tuple[str, ...]], ...]
    histories: tuple[History, ...]
    samples: tuple[Sample, ...]
    stored: frozenset[str]  # the members that go to global memory, which may include the root
    dependences: tuple[tuple[str, str], ...]  # for the root's axes that any crosses, one of them as errors show it
    restart: int = 0  # if not 0, no dependence crosses a multiple of it along `index`
    span: int = 1  # the root's elements along `index` that one step gives

    @cached_property
    def members(self) -> Mapping[str, tuple[str, ...]]:
        return dict(self.follows)

    def history(self, name: str) -> History | None:
        return next((history for history in self.histories if history.name == name), None)

    def sample(self, name: str) -> Sample | None:
        return next((sample for sample in self.samples if sample.name == name), None)


@dataclass(frozen=True)
class CutAlgorithm(Algorithm):
    """An algorithm with the loops that stand for its cycles."""

    loops: tuple[StepLoop, ...] = ()
    carries: tuple[Carry, ...] = ()

    @staticmethod
    def of(algorithm: Algorithm) -> "CutAlgorithm":
        if isinstance(algorithm, CutAlgorithm):
            return algorithm
        return CutAlgorithm(**{field.name: getattr(algorithm, field.name) for field in fields(algorithm)})


def step_loops(algorithm: Algorithm) -> tuple[StepLoop, ...]:
    return algorithm.loops if isinstance(algorithm, CutAlgorithm) else ()


def carries(algorithm: Algorithm) -> tuple[Carry, ...]:
    return algorithm.carries if isinstance(algorithm, CutAlgorithm) else ()


def carry_of(stage: str, algorithm: Algorithm) -> Carry | None:
    """The carrying kernel of which a stage is the root or a member, if any."""
    return next((x for x in carries(algorithm) if stage == x.root or stage in x.members), None)


def carried_stages(algorithm: Algorithm) -> frozenset[str]:
    """The roots and the members of all carrying kernels."""
    return frozenset(name for carry in carries(algorithm) for name in (carry.root, *carry.members))


def state_tensors(algorithm: Algorithm) -> frozenset[str]:
    """The inputs and outputs that stand for state buffers."""
    buffers = (buffer for loop in step_loops(algorithm) for buffer in loop.buffers)
    return frozenset(name for x in buffers for name in (x.inside, x.after, *dict(x.writers)))


def launch_sizes(algorithm: Algorithm) -> set[str]:
    """The dynamic sizes that are the same throughout a call, and so may decide a grid or a workspace."""
    return set(algorithm.dynamic) - {loop.counter for loop in step_loops(algorithm)}
