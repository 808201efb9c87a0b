"""How large the parts of a carrying kernel are, and roughly how long a step takes there and as launches."""

import math
from functools import cached_property

from nautilus.instructions import BANK_BYTES, WARP
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import nodes, reads
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.forms import Carry
from nautilus.schedule.rewrite.computation import extent_of, reduced_ranges, regions_of
from nautilus.targets import LAUNCH, SCHEDULERS

_STEP = 200  # cycles that a step takes at least, if its threads must meet
_LONE_STEP = 24  # and that it takes a thread which has its scheduler to itself
_KERNELS_OF_A_SCAN = 8  # with those that check it
_L2_PORT = 32  # bytes in a cycle, that one block can draw
_ROOM = 0.75  # of a block's shared memory; the rest is for inputs on their way
_KERNELS_A_REDUCTION = 0.5  # about every second reduction of a step needs a launch of its own
_SMALL_PART = 1 << 10  # elements; threads share so many at no cost to the number of blocks


class CarriedSizes:
    """The sizes of a carrying kernel, counted in *points*.

    A point is one value of each axis that blocks can share out, and needs all of every other axis.
    """

    def __init__(self, problem: Problem, algorithm: Algorithm, carry: Carry) -> None:
        self.problem, self.algorithm, self.carry = problem, algorithm, carry
        self.stages = {x.name: x for x in algorithm.stages if x.name == carry.root or x.name in carry.members}
        followed = {axis for axes in carry.members.values() for axis in axes}
        root_axes = tuple(x.name if x.name in followed else "" for x in self.stages[carry.root].axes)
        self.follows = {**carry.members, carry.root: root_axes}

    def _whole(self, stage: Stage) -> int:
        """The elements of a stage for one point and one step."""
        pairs = zip(stage.axes, self.follows[stage.name], strict=True)
        return self.problem.likely_size(extent_of(axis) for axis, followed in pairs if not followed)

    @cached_property
    def points(self) -> int:
        """The number of points, which are independent of each other."""
        root, index = self.stages[self.carry.root], self.carry.index
        pairs = zip(root.axes, self.follows[root.name], strict=True)
        parted = self.problem.likely_size(extent_of(axis) for axis, followed in pairs if followed not in ("", index))
        return parted * -(-self._all_steps // self.steps)

    @cached_property
    def _all_steps(self) -> int:
        return self.problem.likely_size(
            extent_of(x) for x in self.stages[self.carry.root].axes if x.name == self.carry.index
        )

    @property
    def steps(self) -> int:
        """The number of steps that must run in order."""
        return self.carry.restart or self._all_steps

    @cached_property
    def elements(self) -> int:
        """The most elements that any stage has for one point and one step."""
        return max(self._whole(x) for x in self.stages.values() if not self.carry.history(x.name))

    @property
    def values(self) -> int:
        """The number of values in the histories of one point."""
        return sum(self._whole(self.stages[history.name]) for history in self.carry.histories)

    @property
    def fits(self) -> bool:
        """Whether a block has room for the histories of one point, and beside them for one step."""
        histories = (self.stages[history.name] for history in self.carry.histories)
        kept = sum(self._whole(x) * max(x.dtype.bytes, BANK_BYTES) for x in histories)
        target = self.problem.target
        return kept <= _ROOM * target.shared_per_block and 2 * self.elements <= target.registers_per_multiprocessor

    def is_about_as_parallel_as(self, other: "CarriedSizes") -> bool:
        has_enough = self.points >= min(other.points, self.problem.target.multiprocessors)
        return has_enough or self.elements <= _SMALL_PART

    @cached_property
    def _operations(self) -> int:
        """The instructions of one point in one step."""
        steps = (stage for stage in self.stages.values() if not self.carry.history(stage.name))
        return sum(self._whole(x) * self._terms(x) * sum(bool(y.tensors) for y in nodes(x.body)) for x in steps)

    def _terms(self, stage: Stage) -> int:
        return self.problem.likely_size(map(extent_of, reduced_ranges(stage)))

    @cached_property
    def _common_bytes(self) -> int:
        """The size of the tensors that every point reads in every step, such as a matrix of weights."""
        regions, found = regions_of(self.algorithm), dict[str, int]()
        for name, stage in self.stages.items():
            moving = {x.name for x, followed in zip(stage.axes, self.follows[name], strict=True) if followed}
            for read in (x for x in reads(stage.body) if x.tensor not in self.stages and x.free.isdisjoint(moving)):
                found[read.tensor] = read.dtype.bytes * self.problem.likely_size(map(extent_of, regions[read.tensor]))
        return sum(found.values())

    @property
    def seconds_a_step(self) -> float:
        """The time of a step in the carrying kernel."""
        target = self.problem.target
        each = math.ceil(self.points / target.multiprocessors)
        streamed = self._common_bytes if self._common_bytes > _ROOM * target.shared_per_block else 0
        return (_STEP + each * (self._operations / (SCHEDULERS * WARP) + streamed / _L2_PORT)) / target.clock

    @property
    def seconds_a_launch(self) -> float:
        """The time of a step as kernels of its own, which use the whole GPU but keep the state in L2."""
        target = self.problem.target
        kernels = 1 + int(_KERNELS_A_REDUCTION * sum(x.reduction is not None for x in self.stages.values()))
        traffic = 2 * BANK_BYTES * self.points * self.elements / target.l2_rate
        return kernels * LAUNCH + max(traffic, 2 * self.points * self._operations / target.fma_rate)

    @property
    def _seconds_of_traffic(self) -> float:
        tensors = {x.tensor for stage in self.stages.values() for x in reads(stage.body)} - self.stages.keys()
        elements = self.points * self.elements * self.steps
        return BANK_BYTES * elements * (len(tensors) + 1) / 2 / self.problem.target.memory_rate

    @property
    def seconds_alone(self) -> float:
        """The time of all the steps, if each thread has a point of its own."""
        return max(self.steps * _LONE_STEP / self.problem.target.clock, self._seconds_of_traffic)

    @property
    def seconds_as_scan(self) -> float:
        """The time of all the steps as a parallel scan, which passes over memory twice."""
        return _KERNELS_OF_A_SCAN * LAUNCH + 2 * self._seconds_of_traffic
