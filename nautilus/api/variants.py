"""The code of one def for each set of sizes, types and layouts, made when it is first needed."""

import threading
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache, partial
from weakref import WeakSet

from nautilus.api.arguments import Arguments
from nautilus.api.dispatch_cache import DispatchCache
from nautilus.api.options import Options, determinism_is_requested, determinism_only_warns
from nautilus.api.schedule_cache import CacheEntry
from nautilus.codegen.module import Module
from nautilus.forks import delaying_forks
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.sema.bind import Bindings, bind, scalar_values
from nautilus.lang.sema.specialize import dynamic_sizes, specialize
from nautilus.lang.syntax.ast import Definition, Program
from nautilus.lang.syntax.schedule_ast import ScheduleBlock
from nautilus.runtime.arrays import view_of
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.gpu import target_at_hand
from nautilus.runtime.launch import Executable, LaunchPlan, ScalarValue
from nautilus.runtime.nvrtc import Binary
from nautilus.schedule.alignment import Aligned, aligned_version, narrowed
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.size_classes import classed_sizes, size_classes
from nautilus.schedule.size_sets import ALL_SIZES, SizeSet
from nautilus.tuners.records.lookup import ChosenSchedule, Lookup

_LAUNCH_PLANS_KEPT = 1024  # values of the dynamic sizes whose launches are kept, for each variant

_all_variants: "WeakSet[Variants]" = WeakSet()
_lock = threading.RLock()  # two threads that need the same code make it once


@dataclass(frozen=True)
class Version:
    """The schedule for some values of the dynamic sizes."""

    ranges: SizeSet
    is_aligned: bool  # so that it also needs rows of whole vectors
    choice: ChosenSchedule
    text: str  # with its conditions


@dataclass(frozen=True)
class Compiled:
    """The code of a problem: one module, whose launches pick the first of its versions that holds the sizes."""

    versions: tuple[Version, ...]
    module: Module
    classes: tuple[SizeSet | None, ...]  # that it serves, as `BoundCall.size_class` names them
    hull: SizeSet  # the sizes at which its last version is right
    lookups: tuple[Lookup, ...]  # the tuning records that there were to choose from
    may_use_float_atomics: bool  # so that a request for determinism changes the code


class Scope(Enum):
    """The values of the dynamic sizes that a module is made for."""

    OWN_CLASS = auto()  # those near a call's
    EACH_CLASS = auto()  # all, as for the export of a kernel
    NO_CLASSES = auto()  # all, with one default schedule, for a model has too many kernels to make each class of each


@dataclass(frozen=True)
class BoundCall:
    """A call whose arguments have given values to the def's sizes and types, and so made a problem."""

    bindings: Bindings
    general: Problem  # for all values of the dynamic sizes
    scope: Scope = Scope.OWN_CLASS
    typical: tuple[tuple[str, int], ...] = ()  # values of dynamic sizes to shape tiles for, where no class gives any

    @cached_property
    def aligned(self) -> Aligned | None:
        """The version for dynamic rows that are whole vectors, if one would be faster."""
        return aligned_version(self.general)

    @property
    def problem(self) -> Problem:
        """The aligned version if it serves these sizes, and else the general one. Records are for these two."""
        return self.aligned.problem if self.aligned and self.aligned.sizes.holds(self.sizes) else self.general

    @property
    def sizes(self) -> dict[str, int]:
        """The values of the dynamic sizes, as far as they are known."""
        dynamic = self.general.algorithm.dynamic
        return {name: value for name, value in self.bindings.items() if name in dynamic and isinstance(value, int)}

    @cached_property
    def values(self) -> dict[str, int]:
        """A value for each dynamic size: its own, or a typical one."""
        return self.general.values(self.sizes)

    @property
    def alone(self) -> "BoundCall":
        """The call, where it needs code only for the class of its sizes."""
        return replace(self, scope=Scope.OWN_CLASS)

    @cached_property
    def size_class(self) -> SizeSet | None:
        """The sizes that the call's module must serve: all, if its class cannot be told; None for all as one class."""
        if not (classed := classed_sizes(self.general.algorithm)):
            return ALL_SIZES
        if self.scope is Scope.OWN_CLASS and self.sizes.keys() >= {*classed}:
            return next(x.sizes for x in size_classes(self.general.algorithm) if x.sizes.holds(self.sizes))
        return None if self.scope is Scope.NO_CLASSES else ALL_SIZES


class Variant:
    """One version of a problem with its schedule, and the module that holds the code of all its versions."""

    def __init__(self, bound: BoundCall, version: Version, code: Compiled, identity: tuple[object, ...]) -> None:
        aligned = bound.aligned if version.is_aligned else None
        self.base = aligned.problem if aligned else bound.general
        self.sizes = version.ranges & aligned.sizes if aligned else version.ranges
        self.version, self.choice, self.module = version, version.choice, code.module
        self.text = "\n".join(other.text for other in code.versions)
        self.lowered_for = code.hull if version is code.versions[-1] else self.sizes
        self.deterministic = self.base.deterministic if code.may_use_float_atomics else None  # None where it is moot
        self._identity = identity
        self._binaries: dict[int, Binary] = {}
        self._executables: dict[int, Executable] = {}
        self._launch_plans = lru_cache(_LAUNCH_PLANS_KEPT)(self._plan_launches)

    @cached_property
    def problem(self) -> Problem:
        return narrowed(self.base, self.lowered_for)

    def estimated_seconds(self, sizes: Mapping[str, int]) -> float:
        """The roofline model's time for a call with these values of the dynamic sizes."""

        def estimate() -> float:
            from nautilus.tuners.records.near_tuned import estimate_seconds

            return float(estimate_seconds(self.problem, self.choice.schedule, sizes))

        return CacheEntry("estimates", [*self._identity, self.choice.text, sizes]).read_or_make(float, estimate)

    def launch_plan(self, device: int, sizes: Mapping[str, int]) -> LaunchPlan:
        """Loads the binary on a GPU if need be, and lays out its arguments for these dynamic sizes."""
        with delaying_forks(), _lock:
            return self._launch_plans(device, tuple(sizes.items()))

    def binary(self, device: int) -> Binary:
        """The machine code for a GPU, whatever the target: that for an older GPU does not load."""
        with delaying_forks(), _lock:
            if device not in self._binaries:
                self._binaries[device] = cached_binary(self.module.source, target_at_hand(device))
            return self._binaries[device]

    def _plan_launches(self, device: int, sizes: tuple[tuple[str, int], ...]) -> LaunchPlan:
        algorithm = self.base.algorithm
        tensors = [tensor.name for tensor in (*algorithm.inputs, *algorithm.outputs)]
        if device not in self._executables:
            self._executables[device] = Executable(self.module, self.binary(device), device)
        return LaunchPlan(self._executables[device], tensors, dict(sizes))


class Variants:
    """Makes and keeps the variants of a def. A kernel shares it with all that `given` makes of that kernel."""

    generation = 0  # counts how often any has forgotten its code, for those who hold on to a Variant

    def __init__(self, program: Program, definition: Definition, options: Options) -> None:
        self.program, self.definition, self.options = program, definition, options
        self.dispatch_cache = DispatchCache(program, definition)
        self._dynamic = dynamic_sizes(definition, options.dynamic)
        self._algorithms: dict[Hashable, Algorithm] = {}
        self._variants: dict[Hashable, list[Variant]] = {}
        with delaying_forks(), _lock:
            _all_variants.add(self)

    def bind(self, arguments: Arguments) -> Bindings:
        """Works out the sizes, types and consts from the arguments."""
        arrays = {name: (argument.array.shape, argument.array.dtype) for name, argument in arguments.all.items()}
        return bind(self.program, self.definition, arrays, arguments.given, self._dynamic)

    def scalars(self, arguments: Arguments, bindings: Bindings) -> dict[str, ScalarValue]:
        return scalar_values(self.program, self.definition, bindings, arguments.given)

    def algorithm(self, bindings: Mapping[str, int | DType]) -> Algorithm:
        """The algorithm for all values of the dynamic sizes."""
        return self._algorithm(bindings, self._dynamic, is_stored=True)

    def static(self, bindings: Mapping[str, int | DType]) -> Algorithm:
        """The algorithm with its dynamic sizes fixed too."""
        return self._algorithm(bindings, ())

    def bind_call(self, arguments: Arguments) -> BoundCall:
        """Makes the problem that the arguments pose. Sizes too large to stay dynamic are fixed."""
        bindings = self.bind(arguments)
        algorithm, passed = self.algorithm(bindings), {**arguments.all, **arguments.updates}
        sizes = {name: value for name, value in bindings.items() if isinstance(value, int)}
        if not all(limit.holds(sizes) for limit in algorithm.limits):
            algorithm = self.static(bindings)
        views = {
            t.name: view_of(passed[t.name].array, t.shape) if t.name in passed else View.dense(t.shape)
            for t in (*algorithm.inputs, *algorithm.outputs)
        }
        target = self.options.target_for(arguments.place)
        problem = Problem(algorithm, views, target, self.options.math)
        problem = replace(problem, deterministic=self._must_be_deterministic(problem, sizes))
        return BoundCall(bindings, problem, Scope.OWN_CLASS if arguments.all else Scope.NO_CLASSES)

    def _must_be_deterministic(self, problem: Problem, sizes: Mapping[str, int]) -> bool:
        """Whether PyTorch's request for determinism rules out some schedules of this problem."""
        if not determinism_is_requested():
            return False
        # A cached call needs no scheduler.
        from nautilus.schedule.rewrite.scan_scatter import asks_for_atomics, may_use_float_atomics

        written = self.written(problem, sizes)
        if not may_use_float_atomics(problem.algorithm, written):
            return False
        if determinism_only_warns() and (asked := asks_for_atomics(written)):
            warnings.warn(f"{asked} in the schedule of {self.definition.name} is not deterministic", stacklevel=1)
            return False
        return True

    def blocks(self, problem: Problem) -> list[ScheduleBlock]:
        """The file's schedules that may serve a problem: the user's blocks, and any winners that were tuned for it."""
        from nautilus.api.winners import may_serve  # a call that is in the cache does not need it

        own = [block for block in self.program.schedules if block.kernel.text == self.definition.name]
        return [block for block in own if may_serve(block, problem)]

    def written(self, problem: Problem, sizes: Mapping[str, int] | None = None) -> Schedule:
        """Selects the file's schedule, for these values of the dynamic sizes."""
        from nautilus.schedule.select import select

        return select(self.blocks(problem), problem, sizes)

    def variant(self, bound: BoundCall) -> Variant:
        """Gives the code that serves a call: from this process, from the cache folder, or else newly compiled."""
        return next(variant for variant in self.versions(bound) if variant.sizes.holds(bound.values))

    def versions(self, bound: BoundCall) -> list[Variant]:
        """Gives all the versions in the module of a call."""
        with delaying_forks(), _lock:
            if not self.has_code_for(bound):
                from nautilus.api.compiling import compile_problem

                code = compile_problem(bound.general, bound.aligned, self.blocks, bound.size_class, dict(bound.typical))
                for sizes in code.classes:
                    CacheEntry("schedules", [*self._identity(bound), sizes]).write(code)
                self._keep(bound, code)
            return self._variants[_key(bound), bound.size_class]

    def has_code_for(self, bound: BoundCall) -> bool:
        """Whether `variant` has nothing to compile. Stored code serves while the tuning records are as they were."""
        with delaying_forks(), _lock:
            if (_key(bound), bound.size_class) not in self._variants:
                code = CacheEntry("schedules", [*self._identity(bound), bound.size_class]).read(Compiled)
                if code is None or not all(lookup.still_holds() for lookup in code.lookups):
                    return False
                self._keep(bound, code)
            return True

    def _identity(self, bound: BoundCall) -> tuple[object, ...]:
        """All that decides the code of a call, but for its class of sizes, the tuning records and Nautilus itself."""
        program, general = self.program, bound.general
        options = general.algorithm.dynamic, general.algorithm.saved, general.math
        return program.file, program.text, self.definition.name, *options, _key(bound)

    def _keep(self, bound: BoundCall, code: Compiled) -> None:
        variants = [Variant(bound, version, code, self._identity(bound)) for version in code.versions]
        self._variants |= {(_key(bound), sizes): variants for sizes in code.classes}

    def forget(self) -> None:
        """Drops the code that this process holds, so that the next call looks at the tuning records again."""
        Variants.generation += 1
        self._variants.clear()
        self.dispatch_cache.clear()

    def _algorithm(
        self, bindings: Mapping[str, int | DType], dynamic: tuple[str, ...], is_stored: bool = False
    ) -> Algorithm:
        """Specializes the def, once in this process; if it `is_stored`, once for all processes."""
        key = dynamic, tuple(sorted(item for item in bindings.items() if item[0] not in dynamic))
        if key not in self._algorithms:
            make = partial(specialize, self.program, self.definition, bindings, dynamic)
            entry = CacheEntry("algorithms", [self.program.file, self.program.text, self.definition.name, key])
            found = entry.read_or_make(Algorithm, make) if is_stored else make()
            self._algorithms[key] = replace(found, saved=self.options.saved) if self.options.saved else found
        return self._algorithms[key]


def _key(bound: BoundCall) -> Hashable:
    """What tells the problems of one def apart."""
    problem, algorithm = bound.general, bound.general.algorithm
    views = tuple(problem.views.values())
    return algorithm.constants, algorithm.types, views, problem.target, problem.deterministic, bound.typical


def forget_schedules() -> None:
    """Makes every kernel of this process look at the tuning records again."""
    with delaying_forks(), _lock:
        for variants in _all_variants:
            variants.forget()
