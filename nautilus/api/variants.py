"""The code of one def for each set of sizes, types and layouts, made when it is first needed."""

import threading
import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from weakref import WeakSet

from nautilus.api import determinism
from nautilus.api.arguments import Arguments
from nautilus.api.options import Options
from nautilus.api.schedule_cache import Compiled, cached_code
from nautilus.api.shortcuts import Shortcuts
from nautilus.api.winners import is_winner, is_winner_for
from nautilus.codegen.ir.thread import Function
from nautilus.codegen.lower import fallback_program, lower_versions
from nautilus.codegen.module import Module
from nautilus.errors import ScheduleError
from nautilus.forks import delaying_forks
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import TRUE, Expr
from nautilus.lang.sema.bind import Bindings, bind, scalar_values
from nautilus.lang.sema.specialize import dynamic_sizes, specialize
from nautilus.lang.syntax.ast import Definition, Program
from nautilus.runtime.arrays import view_of
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.gpu import target_at_hand
from nautilus.runtime.launch import Executable, LaunchPlan, ScalarValue
from nautilus.schedule.alignment import Aligned, aligned_version
from nautilus.schedule.plan.checked_sums import needs_fallback
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.printer import print_aligned
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.rewrite.mask_bounds import negation
from nautilus.schedule.rewrite.scan_scatter import may_scatter_floats
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.select import select
from nautilus.tuners.records.lookup import ChosenSchedule, choose, key_of, nearest_records

_PREPARED = 1024  # values of the dynamic sizes whose launches are kept, for each variant

_everyone: "WeakSet[Variants]" = WeakSet()
_lock = threading.RLock()  # two threads that need the same code make it once


@dataclass(frozen=True)
class BoundCall:
    """What a call's arguments come to."""

    bindings: Bindings
    general: Problem  # for all values of the dynamic sizes

    @cached_property
    def aligned(self) -> Aligned | None:
        return aligned_version(self.general)

    @property
    def problem(self) -> Problem:
        """The version that serves these sizes."""
        return self.aligned.problem if self.aligned and self.aligned.serves(self.sizes) else self.general

    @property
    def sizes(self) -> dict[str, int]:
        """The values of the dynamic sizes, as far as they are known."""
        dynamic = self.general.algorithm.dynamic
        return {name: value for name, value in self.bindings.items() if name in dynamic and isinstance(value, int)}


class Variant:
    """A problem with its schedule, the code and the schedules of all its versions, and on each card its binary."""

    def __init__(self, problem: Problem, choice: ChosenSchedule, module: Module, text: str) -> None:
        self.problem, self.choice, self.module, self.text = problem, choice, module, text
        self._executables: dict[int, Executable] = {}
        self._prepared = lru_cache(_PREPARED)(self._prepare)

    def prepared(self, card: int, sizes: Mapping[str, int]) -> LaunchPlan:
        with delaying_forks(), _lock:
            return self._prepared(card, tuple(sizes.items()))

    def _prepare(self, card: int, sizes: tuple[tuple[str, int], ...]) -> LaunchPlan:
        module, algorithm = self.module, self.problem.algorithm
        if card not in self._executables:
            # For the card, whatever the target: machine code for an older GPU does not load.
            self._executables[card] = Executable(module, cached_binary(module.source, target_at_hand(card)), card)
        tensors = [tensor.name for tensor in (*algorithm.inputs, *algorithm.outputs)]
        return LaunchPlan(self._executables[card], tensors, dict(sizes))


class Variants:
    """Shared by a kernel and all that `given` makes of it."""

    def __init__(self, program: Program, definition: Definition, options: Options) -> None:
        self.program, self.definition, self.options = program, definition, options
        self.shortcuts = Shortcuts(program, definition)
        self._dynamic = dynamic_sizes(definition, options.dynamic)
        self._algorithms: dict[Hashable, Algorithm] = {}
        self._variants: dict[Hashable, list[Variant]] = {}
        with delaying_forks(), _lock:
            _everyone.add(self)

    def bind(self, arguments: Arguments) -> Bindings:
        arrays = {name: (argument.array.shape, argument.array.dtype) for name, argument in arguments.all.items()}
        return bind(self.program, self.definition, arrays, arguments.given, self._dynamic)

    def scalars(self, arguments: Arguments, bindings: Bindings) -> dict[str, ScalarValue]:
        return scalar_values(self.program, self.definition, bindings, arguments.given)

    def static(self, bindings: Mapping[str, int | DType]) -> Algorithm:
        """The algorithm with its dynamic sizes fixed too."""
        return self._algorithm(bindings, ())

    def instance(self, arguments: Arguments) -> BoundCall:
        bindings = self.bind(arguments)
        algorithm, passed = self._algorithm(bindings, self._dynamic), arguments.all
        sizes = {name: value for name, value in bindings.items() if isinstance(value, int)}
        if not all(limit.holds(sizes) for limit in algorithm.limits):
            algorithm = self.static(bindings)
        views = {
            t.name: view_of(passed[t.name].array, t.shape) if t.name in passed else View.dense(t.shape)
            for t in (*algorithm.inputs, *algorithm.outputs)
        }
        target = self.options.target_for(arguments.place)
        problem = Problem(algorithm, views, target, self.options.math)
        return BoundCall(bindings, replace(problem, deterministic=self._must_be_deterministic(problem)))

    def _must_be_deterministic(self, problem: Problem) -> bool:
        if not (determinism.is_requested() and may_scatter_floats(problem.algorithm)):
            return False
        if determinism.only_warns() and any(x.name == "scatter" for x in self.written(problem).directives):
            warnings.warn(f"the scatter in the schedule of {self.definition.name} is not deterministic", stacklevel=1)
            return False
        return True

    def written(self, problem: Problem) -> Schedule:
        """What the file says of the schedule: the user's blocks, and any winner that was tuned for this problem."""
        own = [block for block in self.program.schedules if block.kernel.text == self.definition.name]
        return select([block for block in own if not is_winner(block) or is_winner_for(block, problem)], problem)

    def variant(self, instance: BoundCall) -> Variant:
        with delaying_forks(), _lock:
            if (key := _key(instance.general)) not in self._variants:
                self._variants[key] = self._versions(instance)
            return self._variants[key][0 if instance.problem is not instance.general else -1]

    def _versions(self, instance: BoundCall) -> list[Variant]:
        general, aligned = instance.general, instance.aligned
        problems = [aligned.problem, general] if aligned else [general]
        records = [nearest_records(key_of(problem, self.written(problem), instance.sizes)) for problem in problems]
        call = self.program.file, self.program.text, self.definition.name, general.algorithm.dynamic, general.math
        code = cached_code([call, _key(general), records], lambda: self._compiled(instance))
        served = problems[-len(code.choices) :]
        return [Variant(*pair, code.module, code.text) for pair in zip(served, code.choices, strict=True)]

    def _compiled(self, instance: BoundCall) -> Compiled:
        general, aligned = instance.general, instance.aligned
        plain = choose(general, self.written(general), instance.sizes)
        fast = None
        with suppress(ScheduleError):  # the general version serves these sizes too
            fast = aligned and choose(aligned.problem, self.written(aligned.problem), instance.sizes)
        if not (aligned and fast):
            only = [(general, plain.schedule, TRUE)]
            fallback = _fallback(general, only)
            return Compiled((plain,), lower_versions(only, fallback) if fallback else plain.module, plain.text)
        condition = aligned.condition
        versions = (aligned.problem, fast.schedule, condition), (general, plain.schedule, negation(condition))
        module = lower_versions(versions, _fallback(general, versions))
        return Compiled((fast, plain), module, f"{print_aligned(fast.schedule, aligned.problem)}\n{plain.text}")

    def forget(self) -> None:
        self._variants.clear()
        self.shortcuts.clear()

    def _algorithm(self, bindings: Mapping[str, int | DType], dynamic: tuple[str, ...]) -> Algorithm:
        key = dynamic, frozenset(item for item in bindings.items() if item[0] not in dynamic)
        if key not in self._algorithms:
            self._algorithms[key] = specialize(self.program, self.definition, bindings, dynamic)
        return self._algorithms[key]


def _fallback(general: Problem, versions: Iterable[tuple[Problem, Schedule, Expr]]) -> list[Function]:
    """The kernels that take over when a checked sum sets the flag; none if there is no such sum."""
    is_needed = any(needs_fallback(apply_schedule(problem, schedule)) for problem, schedule, _ in versions)
    return fallback_program(general) if is_needed else []


def _key(problem: Problem) -> Hashable:
    algorithm = problem.algorithm
    return algorithm.constants, algorithm.types, tuple(problem.views.values()), problem.target, problem.deterministic


def forget_schedules() -> None:
    """Makes every kernel of this process look at the tuning records again."""
    with delaying_forks(), _lock:
        for variants in _everyone:
            variants.forget()
