"""Tries values for the holes of one sketch, and searches among them by the roofline model's estimates.

An attempt completes the sketch, lowers it to tiles and estimates its time. The searches move one hole at a time: first
until the kernels fit the hardware, and then while they get faster.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import islice

from nautilus.codegen.ir.tile import TileKernel
from nautilus.codegen.lower import after_tile_passes
from nautilus.codegen.passes.feasibility import checked_resources
from nautilus.codegen.to_tiles.kernels import build_tiles
from nautilus.errors import LimitError, ScheduleError
from nautilus.lang.arith.simplify import evaluate
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Choice, Chooser
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.forms import carries
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.cost.roofline import estimate
from nautilus.tuners.cost.work import Work, count_work

FEASIBILITY_TRIALS = 60  # candidates that may be tried to make a sketch's first guess feasible
_FEW_SPILLS = 16  # registers, which are within the estimate's error
_IMPROVEMENT = 0.98  # of the time: a move that gains less is within the estimate's noise


@dataclass(frozen=True)
class Attempt:
    """What came of completing a sketch with some values for its holes: a schedule and its estimate, or an error."""

    chooser: Chooser
    schedule: Schedule | None = None
    error: ScheduleError | None = None
    seconds: float = math.inf
    tensor_operations: float = 0
    workspace: int = 0  # bytes
    floor: float = 0  # after an error: seconds that no choice of its holes could go below
    other_excess: float = 0  # after a limit was broken: by how much the later kernels break theirs
    culprits: frozenset[str] = frozenset()  # and the stages of all those kernels
    spills: bool = False  # by the estimate, its threads need far more registers than they have

    @property
    def is_illegal(self) -> bool:
        """Whether it failed for another reason than a limit of the hardware."""
        return self.error is not None and not isinstance(self.error, LimitError)

    @property
    def excess(self) -> float:
        return excess_of(self.error) + self.other_excess if self.error else 0.0

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Sorts the feasible by time, then those over a limit by how far, then the illegal."""
        return self.is_illegal, self.excess, self.seconds

    def is_unrelated(self, hole: str) -> bool:
        """Whether a hole is of another kernel than those that broke a limit, and so is unlikely to mend one."""
        return bool(self.culprits) and _stage_of(hole) not in self.culprits and not hole.startswith("?")

    def clearly_beats(self, other: "Attempt") -> bool:
        """Whether it is nearer to feasible than another, or else faster by more than the estimate's noise."""
        return self.rank < (other.is_illegal, other.excess, other.seconds * _IMPROVEMENT)

    def or_better(self, other: "Attempt") -> "Attempt":
        return other if other.clearly_beats(self) else self

    def moves(self) -> Iterator[tuple[str, Choice]]:
        """Yields each hole with the values next to its answer. Those of the kernels that broke a limit come first."""
        for name in sorted(self.chooser.asked, key=self.is_unrelated):
            for value in choices_around(self.chooser, name, everywhere=self.is_illegal):
                yield name, value


def _stage_of(hole: str) -> str:
    return hole.partition(".")[0]


def choices_around(chooser: Chooser, name: str, everywhere: bool) -> Iterator[Choice]:
    """Yields the choices next to a hole's answer; for words, or if `everywhere`, all the others."""
    choices, answer = chooser.asked[name], chooser.answers[name]
    for at, choice in enumerate(choices):
        distance = abs(at - choices.index(answer))
        if distance == 1 or (distance > 0 and (everywhere or isinstance(choice, str))):
            yield choice


def excess_of(error: ScheduleError) -> float:
    """By what share a limit is broken; 1 for any other error."""
    return (error.needed - error.limit) / max(error.limit, 1) if isinstance(error, LimitError) else 1.0


def count_works(problem: Problem, kernels: Iterable[TileKernel], typical: Mapping[str, int]) -> list[Work]:
    """Counts the work of each kernel. Raises a LimitError if one does not fit the hardware."""
    return [count_work(kernel, checked_resources(kernel, problem.target), typical) for kernel in kernels]


def _contents(kernel: TileKernel) -> object:
    """A key that is equal for equal kernels."""
    return tuple(tuple(x.items()) if isinstance(x, Mapping) else x for x in vars(kernel).values())


def _matmul_operations(plan: Plan, sizes: Mapping[str, int]) -> int:
    """Counts the operations of the stages on tensor cores: two for a multiply-add, and none for padding."""
    stages = (member.stage for member in plan.members.values() if member.matmul)
    return sum(2 * math.prod(evaluate(extent_of(index), sizes) for index in stage.indices) for stage in stages)


def _workspace_bytes(plan: Plan, sizes: Mapping[str, int]) -> int:
    """The size of the stages that pass between kernels."""
    written = (plan.buffer_of(name) for name, member in plan.members.items() if member.write and not member.site)
    kept = (plan.exports[name] for carry in carries(plan.problem.algorithm) for name in carry.stored - {carry.root})
    stored = {x.name: x for x in (*written, *kept) if x.name not in plan.problem.views}.values()
    return sum(x.dtype.bytes * math.prod(evaluate(extent, sizes) for extent in x.shape) for x in stored)


def _workspace_seconds(plan: Plan, sizes: Mapping[str, int]) -> float:
    """The time to write and read once the part of those stages that L2 cannot hold."""
    target = plan.problem.target
    return 2 * max(_workspace_bytes(plan, sizes) - target.l2_bytes, 0) / target.memory_rate


class HoleSearch:
    """Makes attempts at completing one partial schedule, and remembers them."""

    def __init__(self, problem: Problem, partial: Schedule, sizes: Mapping[str, int]) -> None:
        self._problem, self._partial, self._typical = problem.at(sizes), partial, problem.values(sizes)
        self._attempts: dict[tuple[str, frozenset[tuple[str, Choice]]], Attempt] = {}
        self._works: dict[Schedule, list[Work]] = {}  # many values of the holes come to the same schedule
        self._kernel_works: dict[object, Work] = {}  # and most schedules differ in only one kernel

    def _attempt(self, sketch: str, values: Mapping[str, Choice]) -> Attempt:
        key = sketch, frozenset(values.items())
        if key not in self._attempts:
            self._attempts[key] = self._complete(sketch, Chooser(values))
        return self._attempts[key]

    def _complete(self, sketch: str, chooser: Chooser) -> Attempt:
        try:
            schedule, plan = complete(self._problem, self._partial, sketch, chooser)
            broken = {} if schedule in self._works else self._count(schedule, plan)
        except ScheduleError as error:
            return Attempt(chooser, error=error.with_traceback(None))
        if broken:
            first, *others = broken.values()
            members = (x.name for root in broken.keys() & plan.kernels.keys() for x in plan.kernels[root].members)
            floor, excess = _workspace_seconds(plan, self._typical), sum(map(excess_of, others))
            return Attempt(chooser, error=first, floor=floor, other_excess=excess, culprits=frozenset(members))
        works = self._works[schedule]
        estimates = [estimate(work, self._problem.target) for work in works]
        seconds, spills = sum(x.seconds for x in estimates), any(x.spilled > _FEW_SPILLS for x in estimates)
        issued = sum(work.tensor_operations * work.tasks for work in works)
        operations = min(issued, _matmul_operations(plan, self._typical))
        workspace = _workspace_bytes(plan, self._typical)
        return Attempt(chooser, schedule, None, seconds, operations, workspace, spills=spills)

    def _count(self, schedule: Schedule, plan: Plan) -> dict[str, LimitError]:
        """Counts the work of a schedule's kernels. Returns the limits that any of them break."""
        works, broken = list[Work](), dict[str, LimitError]()
        for kernel in build_tiles(plan):
            try:
                if (key := _contents(kernel)) not in self._kernel_works:
                    (self._kernel_works[key],) = count_works(self._problem, [after_tile_passes(kernel)], self._typical)
                works.append(self._kernel_works[key])
            except LimitError as error:
                broken[kernel.name] = error.with_traceback(None)
        if not broken:
            self._works[schedule] = works
        return broken

    def _improved(self, sketch: str, start: Attempt, trials: int) -> Attempt:
        """Moves one hole at a time while that helps. Holes that have not moved keep following the others."""
        best, centre = start, None
        while best is not centre:
            centre = best
            for name, value in islice(centre.moves(), trials):
                trials -= 1
                best = best.or_better(self._attempt(sketch, {**best.chooser.given, name: value}))
        return best

    def _repaired(self, sketch: str, centre: Attempt, trials: int) -> Attempt:
        """Moves holes until a guess is feasible and does not spill, or the trials are spent.

        Each round takes the best single move. If limits are still broken, as when several kernels break their own, it
        adds the next best moves, of stages whose holes have not moved yet.
        """
        while centre.error or centre.spills:
            helpful: list[tuple[str, Choice, Attempt]] = []
            for name, value in islice(centre.moves(), trials):
                if helpful and centre.is_unrelated(name):
                    break
                trials -= 1
                if (other := self._attempt(sketch, {**centre.chooser.given, name: value})).clearly_beats(centre):
                    helpful.append((name, value, other))
            if not helpful:
                break
            centre = reduce(Attempt.or_better, (other for _, _, other in helpful))
            for name, value, _ in sorted(helpful, key=lambda move: move[2].rank):
                if centre.error and _stage_of(name) not in map(_stage_of, centre.chooser.given):
                    centre = centre.or_better(self._attempt(sketch, {**centre.chooser.given, name: value}))
        return centre

    def _first_guess(self, sketch: str, trials: int = FEASIBILITY_TRIALS) -> Attempt:
        """The sketch's defaults, moved until they are feasible and do not spill, or as near as these trials get."""
        return self._repaired(sketch, self._attempt(sketch, {}), trials)
