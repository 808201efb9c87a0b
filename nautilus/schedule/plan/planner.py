"""Applies directives, consumers first, since what a stage computes depends on the loops of its readers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, takewhile

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.dtypes import BF16, F16
from nautilus.lang.ir.expr import ZERO, Const, Expr, Read, substitute
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import LINEAR_FORMS, OF_A_KERNEL, RESTRUCTURING
from nautilus.schedule.placement import JointError, Placement, kernel_order, placements
from nautilus.schedule.plan.attach import (
    around_reduction,
    check_company,
    check_guest,
    check_inside_roll,
    chunk_loops,
    chunk_terms,
    matched_subscripts,
    owner_of,
)
from nautilus.schedule.plan.caches import Scope, check_copy, check_multicast, new_copy, points
from nautilus.schedule.plan.dependences import Dependences, Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import GRID, Loop, Nest, size_of
from nautilus.schedule.plan.loop_order import check_reorder, serial_loops
from nautilus.schedule.plan.plan import Buffer, Cache, Member, Plan, rank_of, root_of
from nautilus.schedule.plan.repack import check_repack, only_as_operand, repacked
from nautilus.schedule.plan.sites import Access, Path, check_site, loops_of, path_to, threads_on
from nautilus.schedule.plan.sliding_window import slide
from nautilus.schedule.plan.tensorize import find_matmul, with_lag
from nautilus.schedule.plan.thread_binding import config, lanes_of
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.computation import Scatter, extent_of, shapes_of, size_ranges
from nautilus.schedule.rewrite.order import computations
from nautilus.schedule.rewrite.scan_scatter import check_scan, depends_on_order
from nautilus.schedule.schedule import Schedule, site_of, subject, word

_ONCE = (*OF_A_KERNEL, "tensorize", "lag", "store_at", "store_root", "repack", *LINEAR_FORMS)


def apply_schedule(problem: Problem, schedule: Schedule) -> Plan:
    """The plan of a schedule that has no holes. A stage that it does not place is the root of a kernel."""
    problem = restructured(problem, schedule.directives)
    planner = Planner(
        problem,
        schedule.directives,
        Placement.of(placements(schedule.directives, problem.algorithm), schedule.directives),
    )
    for name in reversed(planner.stages):
        planner.close(planner.open(name))
    return planner.finish()


class Planner:
    """Stages are opened and closed in turn. In between, completion may add directives."""

    def __init__(self, problem: Problem, directives: Sequence[Directive], placement: Placement) -> None:
        algorithm = problem.algorithm
        self.problem, self.constants, self.placement = problem, dict(algorithm.constants), placement
        self.shapes = shapes_of(algorithm)
        self.ranges = Ranges(size_ranges(algorithm))
        self.placed: dict[str, Member] = {}
        self.copies: dict[str, Cache] = {}
        self.serving: dict[Use, str] = {}
        self.buffers: dict[str, Buffer] = {}
        self.directives: dict[str, list[Directive]] = defaultdict(list)
        for directive in directives:
            if subject(directive) in placement.inlined and directive.name not in ("inline", *RESTRUCTURING):
                message = f"{subject(directive)} is inlined, so {directive.name} has nothing to apply to"
                raise ScheduleError(message, directive.span, "remove one of the two")
            self.add(directive)
        try:
            self.stages = computations(algorithm, placement)
        except JointError as error:
            raise error.located(chain(*self.directives.values())) from None
        for stage in self.stages.values():
            if problem.deterministic and isinstance(stage.linear_form, Scatter) and depends_on_order(stage.linear_form):
                message = f"{stage.name} adds floats with atomics, but PyTorch asks for deterministic algorithms"
                scatter = self.find(stage.name, "scatter")
                raise ScheduleError(message, scatter.span if scatter else None, "remove scatter(...)")
        self.graph = Dependences.of(self.stages)
        tensors = {
            x.name: Buffer(x.name, x.dtype, tuple(Range("", ZERO, n) for n in x.shape), view)
            for x in (*algorithm.inputs, *algorithm.outputs)
            for view in [problem.views[x.name].without_unit_axes(x.shape)]
        }
        self.exports = {name: tensors.pop(name) for name in list(tensors) if name in placement.on_chip}
        roots = (name for name, stage in self.stages.items() if name not in placement.on_chip and not stage.host)
        self.buffers = {name: self._workspace(name) for name in roots} | tensors
        for directive in (directive for directive in directives if directive.name == "repack"):
            self._repack(directive)

    def _repack(self, directive: Directive) -> None:
        name = subject(directive)
        if name not in self.buffers or name not in self.problem.views:
            hint = "repack takes an input, or an output that is the root of a kernel"
            raise ScheduleError(f"{name} cannot be repacked", directive.span, hint)
        self.buffers[name] = repacked(self.buffers[name], directive, self.problem)

    def _workspace(self, name: str) -> Buffer:
        stage = self.stages[name]
        view = View.dense(tuple(self.ranges.simplify(extent_of(axis)) for axis in stage.result_axes))
        return Buffer(name, stage.storage, stage.result_axes, view)

    def add(self, directive: Directive) -> None:
        name = subject(directive)
        if directive.name in _ONCE and self.find(name, directive.name):
            raise ScheduleError(f"{name} already has {directive.name}", directive.span)
        self.directives[name].append(directive)
        if directive.name == "repack" and self.buffers:
            self._repack(directive)
        if directive.name == "lag" and name in self.placed:  # it changes no loop, so it may come late
            self.placed[name] = replace(
                self.placed[name], matmul=with_lag(self.placed[name].matmul, directive, self.constants)
            )

    def find(self, stage: str, *names: str) -> Directive | None:
        return next((directive for directive in self.directives[stage] if directive.name in names), None)

    def open(self, name: str) -> Member:
        """The stage in its place, with the directives so far applied to its loops."""
        stage, accesses = self.stages[name], self._serve(name)
        spatial = {axis.name: self.ranges.simplify(extent_of(axis)) for axis in stage.axes}
        reducing = (
            {r.name: self.ranges.simplify(extent_of(r)) for r in stage.reduction.ranges} if stage.reduction else {}
        )
        placed = Member(stage, Nest.of(name, spatial, reducing))
        if name not in self.buffers:
            placed = self._attach(placed, accesses)
            spatial = {index: Const(axis.extent) for index, axis in zip(spatial, placed.region, strict=True)}
            if placed.is_rolled:
                chunks = chunk_loops(self.placed[stage.host], self._path(placed))
                reducing = {index: Const(size_of(loops)) for index, loops in zip(reducing, chunks, strict=True)}
            placed = replace(placed, nest=Nest.of(name, spatial, reducing))
        if directive := self.find(name, "store_at"):
            placed = replace(placed, window=slide(placed, directive, self.placed))
        nest = placed.nest
        for directive in self.directives[name]:
            nest = nest.apply(directive, self.constants)
            if directive.name == "reorder" and placed.site is None:  # else its indices start outside it
                check_reorder(stage, nest, directive)
        return replace(placed, nest=nest)

    def _path(self, placed: Member) -> Path:
        return path_to(placed.site, self.placed) if placed.site else ()

    def _roll_site(self, host: str) -> Site:
        found = (self.find(name, "roll") for name, its_host in sorted(self.placement.rolled) if its_host == host)
        first, *others = (site_of(directive) for directive in found if directive)
        for site in (site for site in others if site != first):
            message = f"the reductions that roll in {host} must share one loop, but another names {first.loop}"
            raise ScheduleError(message, site.span, f"use roll({host}.{first.loop})")
        return first

    def _attach(self, placed: Member, accesses: list[Access]) -> Member:
        """Gives a stage on the chip its site, its region and its owner."""
        name, stage = placed.name, placed.stage
        directive = self.find(name, "compute_at", "compute_with")
        site = site_of(directive) if directive else self._roll_site(stage.host)
        placed = replace(placed, site=site, comes_last=bool(directive and directive.name == "compute_with"))
        if isinstance(stage.linear_form, Scatter):
            raise ScheduleError(
                f"{name} is a scatter, so any block may add to any part of it", site.span, "use compute_root()"
            )
        if stage.host in self.placed:  # before a stage that rolling made is blamed
            roll = self._roll_site(stage.host)
            around_reduction(self.placed[stage.host], roll, path_to(roll, self.placed))
        if self.find(name, "store_root"):
            self.exports.setdefault(name, self._workspace(name))
        if name in self.exports and site.stage in self.placed:
            root = self.root_of(site.stage)
            accesses = [x for x in accesses if not isinstance(x.by, Use) or self.root_of(x.by.reader) == root]
        if placed.is_rolled or placed.comes_last:
            path = check_company(placed, accesses, self.placed)
        else:
            path = check_site(placed, site, accesses, self.placed)
            check_inside_roll(placed, path, self._roll_site(stage.host) if stage.host else None)

        def is_private(loop: Loop) -> bool:
            return all(loop in x.threads for x in accesses) and not (placed.is_rolled and loop.reduces)

        private, host = tuple(takewhile(is_private, threads_on(path))), self.placed[site.stage]
        around = around_reduction(host, site, path) if placed.is_rolled else path
        if not accesses:
            accesses = [Access(name, matched_subscripts(stage, host), False, path, private)]
        region = self._scope(site, around, private).region(name, accesses, stage.axes, self.shapes.get(name, ()))
        placed = replace(placed, region=region, private=private)
        grid = [loop for loop in loops_of(site.stage, self.placed) if loop.level in GRID]
        if placed.is_rolled and host.is_shared_by_blocks:
            self.exports.setdefault(name, self._workspace(name))
            grid = [loop for loop in grid if not loop.reduces]
        if name not in self.exports:
            return placed
        loops = [*grid, *private, *(loop for loop in around if not loop.level)]
        return replace(placed, owner=owner_of(placed, loops, self.ranges))

    def close(self, placed: Member) -> None:
        stage, host = placed.stage, self.placed[placed.site.stage] if placed.site else None
        rank = rank_of(self.root_of(host.name) if host else stage.name)
        nest = placed.nest.with_rank(rank)
        if host:
            check_guest(placed, host, rank, self.directives[stage.name])
        self.ranges.add({x.rank or x.id: (0, max(self.ranges.bounds(x.extent)[1] - 1, 0)) for x in nest.loops})
        indices: dict[str, Expr] = {}
        for position, axis in enumerate(stage.axes):
            count = nest.counts[axis.name]
            indices[axis.name] = placed.region[position].point(count) if placed.site else axis.lo + count
        ranges = stage.reduction.ranges if stage.reduction else ()
        tails: list[Expr] = []
        if host and placed.is_rolled:
            terms, tails = chunk_terms(host, self._path(placed), [nest.counts[r.name] for r in ranges])
            indices.update(zip((r.name for r in ranges), terms, strict=True))
        else:
            for range_ in ranges:
                indices[range_.name] = substitute(range_.lo, indices) + nest.counts[range_.name]
        indices = {index: self.ranges.simplify(value) for index, value in indices.items()}
        placed = replace(placed, nest=nest, indices=indices, tails=tuple(tails))
        tensorize = self.find(stage.name, "tensorize")
        matmul = find_matmul(placed, tensorize, self.problem, self.stages, self.ranges) if tensorize else None
        lag = self.find(stage.name, "lag")
        self.placed[stage.name] = replace(
            placed,
            lanes=lanes_of(placed, host.lanes if host else {}),
            matmul=with_lag(matmul, lag, self.constants) if lag else matmul,
        )
        for name in sorted(stage.tensors & self.stages.keys() & self.buffers.keys()) if matmul else ():
            self._narrow(name)

    def _narrow(self, name: str) -> None:
        """Tensor cores round their operands, so a stage that only they read is stored rounded."""
        readers = [self.placed.get(other) for other, stage in self.stages.items() if name in stage.tensors]
        types = {
            x.matmul.format.dtype if x and x.matmul and only_as_operand(name, x.stage, x.matmul.sides) else None
            for x in readers
        }
        stage = self.stages[name]
        is_free = name not in self.problem.views and not (stage.reduction or stage.linear_form)
        if is_free and types == {stage.value.dtype} and stage.value.dtype in (F16, BF16):
            self.buffers[name] = replace(self.buffers[name], dtype=stage.value.dtype)

    def finish(self) -> Plan:
        for tensor in self.problem.algorithm.inputs:
            self._serve(tensor.name)
        stages = {name: self.placed[name] for name in self.stages}
        copies = dict(reversed(self.copies.items()))
        staged = {name: copy for name in stages if (copy := self._staged(name))}
        sites = [placed.site for placed in stages.values() if placed.site]
        sites += [copy.site for copy in (*copies.values(), *staged.values())]
        members: dict[str, list[Member]] = defaultdict(list)
        for placed in stages.values():
            members[self.root_of(placed.name)].append(placed)
        loaded = {self.root_of(copy.site.stage) for copy in copies.values() if copy.via == "tma"}
        try:
            roots = kernel_order(self.stages, {name: self.root_of(name) for name in stages})
        except JointError as error:
            raise error.located(chain(*self.directives.values())) from None
        kernels = {r: config(members[r], self.directives[r], r in loaded, self.problem) for r in roots}
        serial = {name: serial_loops(p, sites, kernels[self.root_of(name)].threads) for name, p in stages.items()}
        for copy in (copy for copy in copies.values() if copy.is_multicast):
            check_multicast(copy, members[root := self.root_of(copy.site.stage)], rank_of(root))
        for name, buffer in self.buffers.items():
            if repack := self.find(name, "repack"):
                check_repack(repack, buffer, stages)
        for name, placed in stages.items():
            check_scan(placed, serial[name])
        return Plan(
            self.problem, stages, self.buffers, self.exports, copies, self.serving, staged, kernels, serial, self.ranges
        )

    def root_of(self, stage: str) -> str:
        return root_of(stage, self.placed)

    def encloses(self, site: Site, stage: str) -> bool:
        """Whether a site is one of the loops of a closed stage, or stands around them."""
        return any((loop.stage, loop.name) == (site.stage, site.loop) for loop in loops_of(stage, self.placed))

    def regions(self, tensor: str, site: Site) -> list[tuple[Footprint, ...]]:
        """What a shared cache there would hold, once the tensor's readers are closed."""
        path, groups = path_to(site, self.placed), defaultdict(list)
        scope = self._scope(site, path, ())
        for access in map(self._access, self.graph.uses_of(tensor)):
            if access.is_inside(path, ()):
                groups[scope.bases(access)].append(access)
        axes = self.buffers[tensor].axes if tensor in self.buffers else self.stages[tensor].axes
        return [scope.region(tensor, group, axes, self.shapes.get(tensor, ())) for group in groups.values()]

    def written_region(self, name: str, site: Site, private: Sequence[Loop] = ()) -> tuple[Footprint, ...]:
        """What a closed stage writes inside one of its loops."""
        scope = self._scope(site, path_to(site, self.placed), private)
        return scope.region(name, [self._write(name)], self.stages[name].result_axes, ())

    def _write(self, name: str) -> Access:
        stage = self.stages[name]
        return self._access(Use(name, Read(name, stage.result_subscripts, stage.storage), False))

    def _scope(self, site: Site, path: Path, private: Sequence[Loop]) -> Scope:
        root = self.root_of(site.stage)
        loops = (*self.placed[root].nest.grid, *private, *(loop for loop in path if not loop.level))
        fixed = {rank_of(root), *(loop.id for loop in loops)}
        algorithm = self.problem.algorithm
        return Scope(site, {*fixed, *algorithm.dynamic, *(x.name for x in algorithm.scalars)}, self.ranges)

    def _access(self, use: Use) -> Access:
        reader = self.placed[use.reader]
        subscripts = tuple(substitute(subscript, reader.indices) for subscript in use.read.args)
        return Access(use, subscripts, use.clamped, loops_of(use.reader, self.placed), reader.threaded)

    def _place_cache(self, directive: Directive) -> tuple[Path, tuple[Loop, ...]]:
        site = site_of(directive)
        if site.stage not in self.placed:
            message = f"{site.stage} does not read {subject(directive)}, or has no loops since it is inlined"
            raise ScheduleError(message, site.span, self._cache_hint(subject(directive)))
        private = self.placed[site.stage].threaded if word(directive.args[0]) == "register" else ()
        return path_to(site, self.placed), private

    def _cache_hint(self, tensor: str) -> str | None:
        readers = [reader for reader in self.graph.consumers(tensor) if reader in self.placed]
        sites = dict.fromkeys(loop.id for reader in readers for loop in loops_of(reader, self.placed))
        return f"{tensor} is read inside: {', '.join(sites)}" if sites else None

    def _serve(self, tensor: str) -> list[Access]:
        """Each cache of a tensor takes the reads inside it, innermost first. Returns those that reach the tensor."""
        accesses = [self._access(use) for use in self.graph.uses_of(tensor)]
        caches = [d for d in self.directives[tensor] if d.name == "cache" and site_of(d).stage != tensor]
        axes = self.buffers[tensor].axes if tensor in self.buffers else self.stages[tensor].axes
        for directive in caches if tensor in self.exports or self.find(tensor, "roll", "store_root") else ():
            message = f"{tensor} is rolled or stored from inside another kernel, so it cannot be cached"
            raise ScheduleError(message, directive.span, "remove the cache, or use compute_root()")
        names = []
        for directive in sorted(caches, key=lambda d: (-len(self._place_cache(d)[0]), word(d.args[0]) == "shared")):
            (path, private), site = self._place_cache(directive), site_of(directive)
            scope = self._scope(site, path, private)
            groups: dict[object, list[Access]] = defaultdict(list)
            for access in accesses:
                if access.is_inside(path, private):
                    groups[scope.bases(access)].append(access)
            if word(directive.args[0]) == "register":  # registers have no addresses, so gathers stay in memory
                plain = {key: x for key, x in groups.items() if not any(s.tensors for a in x for s in a.subscripts)}
                groups = plain or groups
            if not groups:
                message = f"this cache serves no read of {tensor} inside {site.stage}.{site.loop}"
                raise ScheduleError(message, site.span, self._cache_hint(tensor))
            for group in groups.values():
                region = scope.region(tensor, group, axes, self.shapes.get(tensor, ()))
                copy = new_copy(directive, group, region, private, self.copies, self.constants)
                self.ranges.add({name: (0, extent - 1) for name, extent in copy.digits})
                self.copies[copy.name] = copy
                names.append(copy.name)
                for access in group:
                    accesses.remove(access)
                    if isinstance(access.by, Use):
                        self.serving[access.by] = copy.name
                    else:
                        self.copies[access.by] = replace(self.copies[access.by], source=copy.name)
                accesses.append(Access(copy.name, points(copy), any(a.clamped for a in group), path, private))
        for name in names:
            check_copy(self.copies[name], self.buffers.get(self.copies[name].source), False, self.problem.target)
        return accesses

    def _staged(self, name: str) -> Cache | None:
        """A cache of a stage at one of its own loops is a staged write."""
        own = [d for d in self.directives[name] if d.name == "cache" and site_of(d).stage == name]
        if not own:
            return None
        placed, site = self.placed[name], site_of(own[0])
        path, private = self._place_cache(own[0])
        if placed.site or len(own) > 1 or placed.is_shared_by_blocks:
            hint = "a write is staged once, by the root of a kernel whose blocks have whole results"
            raise ScheduleError(f"the write of {name} cannot be staged here", own[-1].span, hint)
        for loop in path:
            if loop.reduces and not loop.level:
                message = f"the write of {name} cannot be staged at {site.loop}: it has no result inside {loop.name}"
                raise ScheduleError(message, site.span, f"use a loop outside {loop.name}")
        private = tuple(loop for loop in private if not loop.reduces)
        if isinstance(placed.stage.linear_form, Scatter) and (
            word(own[0].args[0]) != "shared" or len(own[0].options) > 1
        ):
            message = f"the totals of {name} can be kept only in plain shared memory"
            raise ScheduleError(message, own[0].span, f"write cache(shared, at={site.stage}.{site.loop})")
        region = self.written_region(name, site, private)
        copy = new_copy(own[0], [self._write(name)], region, private, self.copies, self.constants)
        check_copy(copy, self.buffers[name], True, self.problem.target)
        return copy
