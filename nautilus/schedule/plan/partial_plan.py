"""A plan that is still being made, and the questions that the planner and the rules of completion ask of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.expr import ZERO, Read, substitute
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import RESTRUCTURING, may_repeat
from nautilus.schedule.placement import JointError, Placement
from nautilus.schedule.plan.dependences import Dependences, Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.gathers import as_gather
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import Buffer, Cache, GlobalBuffers, Member, Serving, rank_of, root_of
from nautilus.schedule.plan.sites import Access, Path, Scope, loops_of, path_to
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.recurrences.forms import carries, state_tensors
from nautilus.schedule.recurrences.state_buffers import state_windows
from nautilus.schedule.rewrite.computation import extent_of, shapes_of, size_ranges
from nautilus.schedule.rewrite.order import computations
from nautilus.schedule.schedule import subject


def _callers_arrays(problem: Problem) -> dict[str, Buffer]:
    """A buffer for each input and output. The steps of a recurrence see windows of their state buffers."""
    algorithm, arrays = problem.algorithm, {}
    for tensor in (*algorithm.inputs, *algorithm.outputs):
        axes = tuple(Range("", ZERO, extent) for extent in tensor.shape)
        view = problem.views[tensor.name].without_unit_axes(tensor.shape)
        arrays[tensor.name] = Buffer(tensor.name, tensor.dtype, axes, view)
    for name, memory, axes in state_windows(algorithm):
        arrays[name] = Buffer(memory, arrays[name].dtype, axes, arrays[name].view)
    return arrays


class PartialPlan(GlobalBuffers):
    """A plan that is being made. Consumers come first, and `members` has the stages that are planned so far."""

    buffers: dict[str, Buffer]
    exports: dict[str, Buffer]

    def __init__(self, problem: Problem, directives: Sequence[Directive], placement: Placement) -> None:
        algorithm = problem.algorithm
        self.problem, self.constants, self.placement = problem, dict(algorithm.constants), placement
        self.shapes, self.ranges = shapes_of(algorithm), Ranges(size_ranges(algorithm))
        self.members: dict[str, Member] = {}
        self.by_kernel: dict[str, list[str]] = defaultdict(list)  # their names, for each root
        self.caches: dict[str, Cache] = {}
        self.serving: dict[Use, Serving] = {}
        self.launch_loops: dict[str, Loop] = {}  # by the root of each kernel that has one around it
        self.directives: dict[str, list[Directive]] = defaultdict(list)
        for directive in directives:
            self._record(directive)
        try:
            self.stages = computations(algorithm, placement)
        except JointError as error:
            raise error.located(self.all_directives) from None
        self.graph = Dependences.of(self.stages)
        arrays = _callers_arrays(problem)
        self.exports = {name: arrays.pop(name) for name in list(arrays) if name in placement.on_chip}
        roots = (name for name, stage in self.stages.items() if name not in placement.on_chip and not stage.rolled_into)
        self.buffers = {name: self.workspace(name) for name in roots} | arrays
        carried = (name for carry in carries(algorithm) for name in sorted(carry.stored - {carry.root}))
        self._carried_out = {name: self.exports.setdefault(name, self.workspace(name)) for name in carried}

    def _record(self, directive: Directive) -> None:
        name = subject(directive)
        if name in self.placement.inlined and directive.name not in ("inline", *RESTRUCTURING):
            message = f"{name} is inlined, so {directive.name} has nothing to apply to"
            raise ScheduleError(message, directive.span, "remove one of the two")
        if not may_repeat(directive) and self.find(name, directive.name):
            raise ScheduleError(f"{name} already has {directive.name}", directive.span)
        self.directives[name].append(directive)

    @property
    def all_directives(self) -> Iterator[Directive]:
        return chain(*self.directives.values())

    def find(self, stage: str, *names: str) -> Directive | None:
        """The stage's first directive with one of these names."""
        return next((directive for directive in self.directives[stage] if directive.name in names), None)

    def workspace(self, name: str) -> Buffer:
        """A dense buffer for the results of a stage."""
        stage = self.stages[name]
        view = View.dense(tuple(self.ranges.simplify(extent_of(axis)) for axis in stage.result_axes))
        return Buffer(name, stage.storage, stage.result_axes, view)

    def is_callers(self, tensor: str) -> bool:
        """Whether a tensor is one of the caller's arrays, and holds no states that a loop around launches reads."""
        return tensor in self.problem.views and tensor not in state_tensors(self.problem.algorithm)

    def root_of(self, stage: str) -> str:
        return root_of(stage, self.members)

    def members_of(self, root: str) -> list[Member]:
        """The members of a kernel so far, consumers first."""
        return [self.members[name] for name in self.by_kernel[root]]

    def encloses(self, site: Site, stage: str) -> bool:
        """Whether a site is one of the loops of a member, or stands around them."""
        return any(loop.site == site for loop in loops_of(stage, self.members))

    def access(self, use: Use) -> Access:
        """A member's read, in terms of loops."""
        reader = self.members[use.reader]
        subscripts = tuple(substitute(subscript, reader.indices) for subscript in use.read.args)
        return Access(use, subscripts, use.clamped, loops_of(use.reader, self.members), reader.threaded)

    def cached_access(self, use: Use, scope: Scope | None) -> Access:
        """A member's read as a cache with this scope would see it: as a gather of rows, if it is one."""
        access, indices = self.access(use), self.members[use.reader].indices
        if scope is None or use.clamped or use.read.tensor not in self.buffers:
            return access
        found = as_gather(use.read, indices, scope.fixed, self.buffers, self.ranges)
        return replace(access, gather=found[0], subscripts=found[1]) if found else access

    def cacheable(self, name: str) -> Buffer | None:
        """The buffer from which a tensor's caches are filled; None if the tensor is on the chip."""
        return self.buffers.get(name) or self._carried_out.get(name)

    def write_of(self, name: str, site: Site) -> Access:
        """A member's write of its own result inside one of its loops."""
        stage = self.stages[name]
        use = Use(name, Read(name, stage.result_subscripts, stage.storage), False)
        return self.cached_access(
            use, self.scope(site, path_to(site, self.members), ()) if stage.interleaving else None
        )

    @property
    def parameters(self) -> set[str]:
        """The variables that are the same throughout a launch."""
        algorithm, counters = self.problem.algorithm, (loop.id for loop in self.launch_loops.values())
        return {*algorithm.dynamic, *(scalar.name for scalar in algorithm.scalars), *counters}

    def scope(self, site: Site, path: Path, private: Sequence[Loop]) -> Scope:
        """The scope inside the loops on a path. Of the thread loops, only the `private` ones are fixed there."""
        root = self.root_of(site.stage)
        loops = (*self.members[root].nest.grid, *private, *(loop for loop in path if not loop.is_bound))
        return Scope(site, {rank_of(root), *(loop.id for loop in loops), *self.parameters}, self.ranges)

    def cache_scope(self, site: Site, path: Path, private: Sequence[Loop]) -> Scope:
        """The scope of a cache, whose place in its tensor may come from data."""
        return replace(self.scope(site, path, private), tables=self.buffers)

    def region(self, tensor: str, accesses: Sequence[Access], scope: Scope) -> tuple[Footprint, ...]:
        """The part of a tensor that these accesses touch within a scope."""
        axes = (self.cacheable(tensor) or self.stages[tensor]).axes
        return scope.region(tensor, accesses, axes, self.shapes.get(tensor, ()))

    def regions(self, tensor: str, site: Site) -> list[tuple[Footprint, ...]]:
        """The regions that a shared cache of a tensor at a site would hold. Only readers planned so far count.

        Raises a ScheduleError if one has no fixed size.
        """
        path = path_to(site, self.members)
        scope = self.cache_scope(site, path, ())
        accesses = (self.cached_access(use, scope) for use in self.graph.uses_of(tensor) if use.reader in self.members)
        return [
            self.region(tensor, group, scope) for group in scope.grouped(x for x in accesses if x.is_inside(path, ()))
        ]

    def written_region(self, name: str, site: Site, private: Sequence[Loop] = ()) -> tuple[Footprint, ...]:
        """The region that a member writes inside one of its loops."""
        in_scope = self.cache_scope if self.stages[name].interleaving else self.scope
        scope = in_scope(site, path_to(site, self.members), private)
        return scope.region(name, [self.write_of(name, site)], self.stages[name].result_axes, ())
