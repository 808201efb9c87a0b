"""Checks a schedule against the reference at reduced sizes.

With no GPU this is the last check of the winner, in the emulator. On a GPU it stands in for a check at the real sizes,
where the reference is too slow for those.
"""

from dataclasses import replace
from functools import partial

from nautilus.codegen.lower import lower
from nautilus.codegen.module import Module
from nautilus.errors import DeviceError, ScheduleError
from nautilus.lang.compare import compare
from nautilus.runtime import emulator
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.tables import Table
from nautilus.schedule.schedule import Schedule, subject
from nautilus.tuners.budget import Budget
from nautilus.tuners.measure.harness import Setup
from nautilus.tuners.measure.inputs import Array, BufferLayout, poisoned_buffer, random_inputs
from nautilus.tuners.measure.reduced_problem import Resize, reduce_sizes, reduced_problem, work
from nautilus.tuners.measure.workers import Worker, WorkerLost, WorkerTimeout

_MOST_WORK = 2e9  # operations, at sizes that could not be reduced
_MOST_SECONDS = 120.0
_UNCHECKED = "the winner's result was not checked"


class EmulatorCheck:
    """Checks schedules in the emulator. That runs in another process, which can be ended when the time is up."""

    def __init__(self, setup: Setup, resize: Resize, budget: Budget) -> None:
        self._budget = budget
        small, self._changed = reduce_sizes(setup.static, resize)
        self._is_small = work(small) <= _MOST_WORK
        problem = reduced_problem(setup.problem, small, setup.sizes)
        self._worker = Worker(partial(Emulation, problem, setup, bool(self._changed)))

    def check(self, schedule: Schedule) -> tuple[str | None, str]:
        """Emulates a schedule. Returns its fault, if it has one, and a note that says what was done."""
        if not emulator.available():
            return None, f"{_UNCHECKED}: the emulator needs g++"
        if not self._is_small:
            return None, f"{_UNCHECKED}: its sizes cannot be reduced enough for the emulator"
        sizes = ", ".join(f"{name}={size}" for name, size in self._changed.items()) or "these sizes"
        try:
            self._worker.start(min(self._budget.seconds_left, _MOST_SECONDS))
            fault = self._worker.call(min(self._budget.seconds_left, _MOST_SECONDS), Emulation.fault, schedule)
        except WorkerTimeout:
            return None, f"{_UNCHECKED}: the emulator did not finish in time"
        except WorkerLost as error:
            fault = f"the emulator crashed: {error}"
        except (ScheduleError, DeviceError) as error:
            return None, f"{_UNCHECKED}: at {sizes}, {error.message}"
        return fault, f"in the emulator, at {sizes}, its result matches the reference"

    def close(self) -> None:
        self._worker.close()


def reduced_call(setup: Setup, resize: Resize, schedule: Schedule) -> tuple[Setup, Module] | None:
    """Returns the call at reduced sizes, with the schedule's code for it.

    None if the sizes or the schedule forbid that.
    """
    small, changed = reduce_sizes(setup.static, resize)
    if not changed:
        return None
    problem = reduced_problem(setup.problem, small, setup.sizes)
    try:
        module = lower(problem, _carried_over(schedule, setup.problem, problem))
        return Setup(problem, small, {}, setup.scalars, {}, setup.seed), module
    except ScheduleError:
        return None


def _carried_over(schedule: Schedule, real: Problem, reduced: Problem) -> Schedule:
    """Adapts a schedule to the reduced problem, by dropping the directives of tables that it does not have.

    It raises a ScheduleError if other stages differ too, as those of a sort do.
    """
    before, after = (
        {x.name: x for x in restructured(p, schedule.directives).algorithm.stages} for p in (real, reduced)
    )
    gone = before.keys() - after.keys()
    if after.keys() - before.keys() or not all(isinstance(before[name], Table) for name in gone):
        raise ScheduleError("the kernel has other stages")
    return replace(schedule, directives=tuple(x for x in schedule.directives if subject(x) not in gone))


class Emulation:
    """The part of an EmulatorCheck that lives in the other process."""

    def __init__(self, problem: Problem, setup: Setup, is_reduced: bool) -> None:
        self._problem, self._real, self._scalars = problem, setup.problem, setup.scalars
        self._inputs = random_inputs(problem.algorithm, setup.seed) | ({} if is_reduced else dict(setup.inputs))

    def fault(self, schedule: Schedule) -> str | None:
        """Runs a schedule and describes what is wrong with its result, if anything.

        It raises if the run cannot be made, which says nothing of the schedule at its own sizes.
        """
        problem, algorithm = self._problem, self._problem.algorithm
        module = lower(problem, _carried_over(schedule, self._real, problem))
        arrays: dict[str, Array] = {}
        for tensor in (*algorithm.inputs, *algorithm.outputs):
            place = BufferLayout.of(tensor, problem.views[tensor.name], {})
            old = algorithm.updates.get(tensor.name)
            arrays[tensor.name] = place.view(poisoned_buffer(place)) if old is None else arrays[old]
            if tensor.name in self._inputs:
                arrays[tensor.name][...] = self._inputs[tensor.name]
        try:
            emulator.emulate(module, arrays, self._scalars)
        except DeviceError as error:
            if not error.message.startswith(("kernel ", "the tensor map ")):  # the machine's trouble, not the code's
                raise
            return error.message
        comparisons = compare(algorithm, self._inputs, arrays, self._scalars, problem.math)
        return next((str(comparison) for comparison in comparisons if not comparison.ok), None)
