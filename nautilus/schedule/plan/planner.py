"""Applies a schedule's directives, and so decides whether it is legal.

Consumers are planned first, because what a stage computes depends on the loops of its readers.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.instructions import Via
from nautilus.lang.ir.dtypes import BF16, F16
from nautilus.lang.ir.expr import Const, Expr, Var, all_of, at_most, conjuncts, less, substitute
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.names import without_moot
from nautilus.schedule.placement import JointError, Placement, kernel_order, placements
from nautilus.schedule.plan.attach import attached, check_attached
from nautilus.schedule.plan.caches import check_multicast, check_pipeline, serve
from nautilus.schedule.plan.carrying import carried_member, check_steps
from nautilus.schedule.plan.kernel_config import launch_config
from nautilus.schedule.plan.launch_loops import check_launch_loop, enter_launch_loop
from nautilus.schedule.plan.loop_nest import Nest, size_of
from nautilus.schedule.plan.loop_order import check_accumulator, check_reorder, check_scan, check_sort, serial_loops
from nautilus.schedule.plan.online import chunk_loops, chunk_terms
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Cache, KernelPlan, Member, Online, Plan, rank_of
from nautilus.schedule.plan.repack import check_repack, only_as_operand, repacked
from nautilus.schedule.plan.sites import path_to
from nautilus.schedule.plan.sliding_window import slide
from nautilus.schedule.plan.staged_writes import staged_write, staging_cache
from nautilus.schedule.plan.step_loops import in_program_order, step_loops_around
from nautilus.schedule.plan.tensorize import check_width, find_matmul, with_lag
from nautilus.schedule.plan.thread_binding import lanes_of
from nautilus.schedule.plan.writes import check_deterministic, root_write, with_carried_parts
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.forms import carry_of
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.schedule import Schedule, subject


def apply_schedule(problem: Problem, schedule: Schedule) -> Plan:
    """The plan of a schedule that has no holes. A stage that it does not place is the root of a kernel."""
    problem = restructured(problem, schedule.directives)
    directives = without_moot(schedule.directives, problem.algorithm)
    planner = Planner(problem, directives, Placement.of(placements(directives, problem.algorithm), directives))
    for name in reversed(planner.stages):
        planner.locate(name)
        planner.close(planner.open(name))
    return planner.finish()


class Planner(PartialPlan):
    """Plans one stage after another: locates, opens and closes it. Between those, completion may add directives."""

    def __init__(self, problem: Problem, directives: Sequence[Directive], placement: Placement) -> None:
        super().__init__(problem, directives, placement)
        self._bounds = {name: stage.axes for name, stage in self.stages.items()}
        for directive in directives:
            if directive.name == "repack":
                self._repack(directive)

    def add(self, directive: Directive) -> None:
        """Adds a directive. Once a stage is closed, it takes only `lag`, caches and directives for its kernel."""
        name = subject(directive)
        self._record(directive)
        if directive.name == "repack":
            self._repack(directive)
        if directive.name == "lag" and name in self.members:
            member = self.members[name]
            self.members[name] = replace(member, matmul=with_lag(member.matmul, directive, self.constants))

    def _repack(self, directive: Directive) -> None:
        name = subject(directive)
        if name not in self.buffers or not self.is_callers(name):
            hint = "repack takes an input, or an output that is the root of a kernel"
            raise ScheduleError(f"{name} cannot be repacked", directive.span, hint)
        self.buffers[name] = repacked(self.buffers[name], directive, self.problem)

    def locate(self, name: str) -> None:
        """Shrinks a stage that is computed in a loop around launches, and its buffer, to what one iteration needs."""
        if name in self.buffers and (directive := self.find(name, "compute_at")):
            enter_launch_loop(name, directive, self)

    def open(self, name: str) -> Member:
        """Attaches a stage at its site, and applies the directives so far to its loops."""
        stage, accesses = self.stages[name], serve(name, self)
        member = Member(stage, Nest.of(name, {}, {}))
        carry = carry_of(name, self.problem.algorithm)
        if carry and name == carry.root:
            member = replace(member, recurrences=carry)
        elif carry:
            member = carried_member(member, carry, accesses, self)
        elif name not in self.buffers:
            member = attached(member, accesses, self)
        if member.site or name in self.launch_loops:
            member = replace(member, bounds=self._bounds[name])
        if directive := self.find(name, "store_at"):
            member = replace(member, carry=slide(member, directive, self.members))
        nest = self._first_nest(member)
        for directive in self.directives[name]:
            orders, nest = nest.orders, nest.apply(directive, self.constants)
            if len(nest.orders) > len(orders) and member.site is None:  # else its indices start outside it
                check_reorder(stage, nest, directive)
        return replace(member, nest=nest)

    def _first_nest(self, member: Member) -> Nest:
        """A loop for each index of a member, over as much of it as the member computes at a time."""
        stage = member.stage
        extents = {index.name: self.ranges.simplify(extent_of(index)) for index in stage.indices}
        extents |= {axis.name: Const(part.extent) for axis, part in zip(stage.axes, member.region, strict=False)}
        extents |= {index: Const(part.extent) for index, part in member.terms.items()}
        if isinstance(member.carry, Online) and member.site:
            chunks = chunk_loops(self.members[member.carry.reduction], path_to(member.site, self.members))
            extents |= {index: Const(size_of(loops)) for index, loops in zip(stage.reducing, chunks, strict=True)}
        spatial = {axis.name: extents[axis.name] for axis in stage.axes}
        nest = Nest.of(stage.name, spatial, {index: extents[index] for index in stage.reducing})
        return replace(nest, tails=(*nest.tails, *self._ends_of_buffer(stage, nest)))

    def _ends_of_buffer(self, stage: Computation, nest: Nest) -> list[Expr]:
        """The conditions that keep a stage inside its buffer, where its own axes may reach beyond that."""
        if stage.name in self.launch_loops and not (stage.linear_form or stage.interleaving):
            # The last launch may reach beyond the end of a buffer that is kept whole.
            axes = zip(stage.axes, self.buffers[stage.name].axes, strict=True)
            return [less(part.lo + nest.counts[part.name], whole.hi) for part, whole in axes if part != whole]
        if stage.interleaving and stage.interleaving.phases:  # the last quotient may not have all its remainders
            pairs = zip(stage.result_axes, stage.result_subscripts, strict=True)
            return [less(substitute(at, nest.counts), axis.hi) for axis, at in pairs if not isinstance(at, Var)]
        return []

    def close(self, member: Member) -> None:
        """Adds an opened stage to its kernel. After this its loops are final."""
        name, outer = member.name, self.members[member.site.stage] if member.site else None
        rank = rank_of(self.root_of(outer.name) if outer else name)
        if outer:
            check_attached(member, outer, rank, self.directives[name])
        member = replace(member, nest=member.nest.with_rank(rank))
        if member.nest.launch_loop:
            check_launch_loop(member, self)
            self.launch_loops[name] = member.nest.launch_loop
        if not outer:
            check_steps(member, self)
            is_stored = member.recurrences is None or name in member.recurrences.stored
            member = replace(member, write=root_write(member, self) if is_stored else None)
        check_deterministic(member, self)
        loops = filter(None, (member.nest.launch_loop, *member.nest.loops))
        self.ranges.add({x.rank or x.id: (0, max(self.ranges.bounds(x.extent)[1] - 1, 0)) for x in loops})
        member = self._tensorized(self._indexed(member))
        self.members[name] = replace(member, lanes=lanes_of(member, outer.lanes if outer else {}))
        self.by_kernel[self.root_of(name)].append(name)
        if member.matmul:
            for operand in sorted(member.stage.tensors & self.stages.keys() & self.buffers.keys()):
                self._narrow(operand)

    def _indexed(self, member: Member) -> Member:
        """Gives a member the map from its indices to the loops, and the conditions of the loops that it shares."""
        stage, counts = member.stage, member.nest.counts
        indices: dict[str, Expr] = {}
        tails: list[Expr] = []
        for at, axis in enumerate(stage.axes):
            indices[axis.name] = (
                member.region[at].point(counts[axis.name]) if member.site else axis.lo + counts[axis.name]
            )
        if isinstance(member.carry, Online) and member.site:
            outer, path = self.members[member.carry.reduction], path_to(member.site, self.members)
            terms, tails = chunk_terms(outer, path, [counts[index] for index in stage.reducing])
            indices.update(zip(stage.reducing, terms, strict=True))
        for index in (index for index in stage.indices if index.name not in indices):
            if part := member.terms.get(index.name):
                value = indices[index.name] = part.point(counts[index.name])
                tails += conjuncts(all_of([at_most(index.lo, value), less(value, index.hi)]))
            else:
                indices[index.name] = substitute(index.lo, indices) + counts[index.name]
        simplified = {index: self.ranges.simplify(value) for index, value in indices.items()}
        return replace(member, indices=simplified, tails=tuple(tails))

    def _tensorized(self, member: Member) -> Member:
        tensorize, lag = self.find(member.name, "tensorize"), self.find(member.name, "lag")
        matmul = find_matmul(member, tensorize, self.problem, self.stages, self.ranges) if tensorize else None
        return replace(member, matmul=with_lag(matmul, lag, self.constants) if lag else matmul)

    def _narrow(self, name: str) -> None:
        """Stores a stage in 16 bits if only tensor cores read it, for they would round it to that anyway."""
        stage = self.stages[name]
        is_carried = carry_of(name, self.problem.algorithm) is not None
        if name in self.problem.views or is_carried or stage.reducer or stage.value.dtype not in (F16, BF16):
            return

        def rounds_it(reader: Member | None) -> bool:
            if reader is None or reader.matmul is None or reader.matmul.format.dtype != stage.value.dtype:
                return False
            return only_as_operand(name, reader.stage, reader.matmul.sides)

        if all(rounds_it(self.members.get(other)) for other, x in self.stages.items() if name in x.tensors):
            self.buffers[name] = replace(self.buffers[name], dtype=stage.value.dtype)

    def finish(self) -> Plan:
        """The plan, once every stage is closed."""
        for tensor in self.problem.algorithm.inputs:
            serve(tensor.name, self)
        caches = dict(reversed(self.caches.items()))
        staging = {name: cache for name in self.stages if (cache := staging_cache(self.members[name], self))}
        in_kernel = defaultdict(list)
        for cache in caches.values():
            in_kernel[self.root_of(cache.site.stage)].append(cache)
        kernels = {root: self._kernel(root, in_kernel[root], staging.get(root)) for root in self._kernel_order()}
        planned = {member.name: member for kernel in kernels.values() for member in kernel.members}
        members = {name: planned[name] for name in self.stages}
        for cache in caches.values():
            check_multicast(cache, kernels[self.root_of(cache.site.stage)])
            check_pipeline(cache, caches, members)
        for name, buffer in self.buffers.items():
            if repack := self.find(name, "repack"):
                check_repack(repack, buffer, members)
        staged = {name: staged_write(cache, kernels[self.root_of(name)], self) for name, cache in staging.items()}
        return Plan(
            self.problem, kernels, members, self.buffers, self.exports, caches, self.serving, staged, self.ranges
        )

    def _kernel_order(self) -> list[str]:
        roots = {name: self.root_of(name) for name in self.stages}
        loops = {root: loop.stage for root, loop in self.launch_loops.items()}
        try:
            return in_program_order(kernel_order(self.stages, roots, loops), roots, loops, self)
        except JointError as error:
            raise error.located(self.all_directives) from None

    def _kernel(self, root: str, caches: Sequence[Cache], staging: Cache | None) -> KernelPlan:
        members = self.members_of(root)[::-1]
        has_loader = any(cache.via == Via.TMA for cache in caches)
        config = launch_config(members, self.directives[root], has_loader, self.problem)
        sites = [x.site for x in (*members, *caches, staging) if x and x.site]
        members = [replace(member, serial=serial_loops(member, sites, config.threads)) for member in members]
        members = [with_carried_parts(member, members) for member in members]
        for member in members:
            check_scan(member)
            check_sort(member)
            check_accumulator(member)
            check_width(member)
        return KernelPlan(tuple(members), config, self.launch_loops.get(root), step_loops_around(root, self))
