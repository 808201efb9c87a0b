"""Completes a partial schedule, given a sketch and a value for each hole. This is the auto-scheduler's driver.

Rules run for one stage after another, consumers first, and only append. So what they have added at any point is itself
a partial schedule.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.instructions import UNITS
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import ATTACHING
from nautilus.schedule.holes import Chooser, fill_holes
from nautilus.schedule.names import without_moot
from nautilus.schedule.placement import JointError, launch_sites, placements
from nautilus.schedule.plan.loop_nest import Nest
from nautilus.schedule.plan.plan import Member, Plan
from nautilus.schedule.plan.planner import Planner, apply_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.tables import KernelStage, Table
from nautilus.schedule.rules.carried_caches import carried_caches, carried_writes
from nautilus.schedule.rules.carried_loops import shape_carried
from nautilus.schedule.rules.choose_repack import repacks
from nautilus.schedule.rules.choose_rewrites import kernels_of_moments, restructurings
from nautilus.schedule.rules.choose_ways import recurrence_ways
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.draft import StageDraft, WrittenSites
from nautilus.schedule.rules.elementwise import shape_any
from nautilus.schedule.rules.fusion import FUSIONS, Assignment, Attachment
from nautilus.schedule.rules.launch_config import launch_directives
from nautilus.schedule.rules.matmul import shape_matmul
from nautilus.schedule.rules.place_stages import place
from nautilus.schedule.rules.ragged import shape_ragged
from nautilus.schedule.rules.stage_operands import completed_cache, hinted_caches
from nautilus.schedule.rules.stage_results import completed_sibling, staged_write
from nautilus.schedule.rules.stencil import shape_stencil
from nautilus.schedule.schedule import Schedule, make, site_of, subject

#: A unit's name shapes contractions for it. `plain` treats them as any stage, and `bare` only places stages.
#: A name may go on with `+` and forks, such as one of FUSIONS, which then hold for every kernel.
SKETCHES = (*reversed(UNITS), "plain", "bare")
_SHAPING_RULES = (shape_carried, shape_matmul, shape_stencil, shape_ragged)  # the first that applies, or `shape_any`
_PLACING = {Attachment.ROLLED: "roll", Attachment.BESIDE: "compute_with"}


def complete(problem: Problem, partial: Schedule, sketch: str, chooser: Chooser) -> tuple[Schedule, Plan]:
    """Completes a schedule, and plans it. Raises a ScheduleError if these choices are illegal; others may not be."""
    written = fill_holes(partial.directives, problem.algorithm, chooser)
    if partial.as_written:
        schedule = replace(partial, directives=tuple(written))
        return schedule, apply_schedule(problem, schedule)
    if written:
        written = without_moot(written, restructured(problem, written).algorithm)
    completion = _Completion(problem, written, sketch, chooser)
    plan = completion.run()
    directives = (*completion.written, *completion.added)
    return replace(partial, directives=directives, as_written=True, added=len(completion.added)), plan


class _Completion:
    """Runs the rules. `written` has the user's directives, and `added` collects those of the rules."""

    def __init__(self, problem: Problem, written: list[Directive], sketch: str, chooser: Chooser) -> None:
        sketch, *chooser.taken = sketch.split("+")
        fusion = next((fork for fork in chooser.taken if fork in FUSIONS), "")
        self.written, self.shapes_loops = written, sketch != "bare"
        self.added: list[Directive] = []
        if self.shapes_loops:
            self.added += recurrence_ways(problem, written, chooser, UNITS.get(sketch))
            self.added += restructurings(problem, [*written, *self.added], chooser)
        given = [*written, *self.added]  # the later rules treat both alike
        apart, problem = kernels_of_moments(problem.algorithm, given), restructured(problem, given)
        apart |= {stage.name for stage in problem.algorithm.stages if isinstance(stage, KernelStage)}
        chooser.untuned = {stage.name for stage in problem.algorithm.stages if isinstance(stage, Table)}
        try:
            placing, partition, placement = place(given, problem, fusion if self.shapes_loops else None, apart, chooser)
        except JointError as error:
            raise error.located(written) from None
        self.given, self.added = given, self.added + placing
        if not fusion:
            chooser.forks += [other for other in FUSIONS if set(partition.fusions.values()) - {other}]
        self.placed = placements([*written, *self.added], problem.algorithm)
        self.around_launches = launch_sites(given)
        self.planner = Planner(problem, [*written, *self.added], placement)
        self.context = Context(self.planner, chooser, UNITS.get(sketch), partition)
        attaching = (d for d in (*given, *self.placed.values()) if d.name in ATTACHING)
        self.attaching = [d for d in attaching if site_of(d) not in self.around_launches]

    def _add(self, directives: Iterable[Directive]) -> None:
        for directive in directives:
            self.planner.add(directive)
            self.added.append(directive)

    def run(self) -> Plan:
        planner = self.planner
        if self.shapes_loops:
            self._add(repacks(self.context))
        for name in reversed(planner.stages):
            if name in self.context.partition.assigned:
                self._complete(name)
            else:  # a helper stage of an online reduction, which takes no directives
                planner.close(planner.open(name))
        if self.shapes_loops:
            for tensor in planner.problem.algorithm.inputs:
                self._cache(tensor.name)
            for root in list(planner.by_kernel):
                member = planner.members[root]
                self._add(
                    carried_writes(member, self.context) if member.recurrences else staged_write(root, self.context)
                )
                self._add(launch_directives(root, self.context))
        return planner.finish()

    def _complete(self, name: str) -> None:
        """Places one stage, gives it caches and loops, and then places the stages that are fused into it."""
        planner = self.planner
        if name in planner.buffers and name not in self.placed and name not in planner.problem.views:
            self._add([self._as_kernel(name)])
        planner.locate(name)
        self._fill_options(name, "compute_with", completed_sibling)
        if self.shapes_loops:
            self._cache(name)
        member = planner.open(name)
        planner.close(self._shape(member) if self.shapes_loops else member)
        self._add(self._place_fused(name))

    def _as_kernel(self, name: str) -> Directive:
        """Places a stage that is a kernel of its own: in a loop around launches, if it is between two stages there."""
        computed_at = (d for d in self.given if d.name == "compute_at" and site_of(d) in self.around_launches)
        for directive in (d for d in computed_at if name in self.planner.graph.between(subject(d), site_of(d).stage)):
            return make(name, "compute_at", site_of(directive))
        return make(name, "compute_root")

    def _place_fused(self, outer: str) -> Iterator[Directive]:
        """Places the stages that were waiting for this one's loops."""
        context = self.context
        for name, fused in context.kernel(context.root_of(outer)).items():
            if name == outer or (fused.host or fused.root) != outer:
                continue
            if fused.is_stored and not self.planner.find(name, "store_root"):
                yield make(name, "store_root")  # first, so that no prefix lacks it
            if sites := context.thread_sites.get(outer):
                yield make(name, "compute_at", sites.site)
                if sites.store and fused.halo:
                    yield make(name, "store_at", sites.store)
            elif name not in self.placed:
                yield make(name, _PLACING.get(fused.kind, "compute_at"), self._site_for(name, fused, outer))

    def _site_for(self, name: str, fused: Assignment, outer: str) -> Site:
        site = self.context.chunk_sites.get(outer) if fused.host else self.context.block_site(outer)
        if site is None:
            raise ScheduleError(f"{outer} has no loop left for {name}")
        return site

    def _fill_options(self, name: str, kind: str, rule: Callable[[Directive, Context], Directive]) -> None:
        """Lets a rule add options to the given directives of one kind, for one stage or input."""
        own = self.planner.directives[name]
        for directives in (self.written, self.added):
            for at, directive in enumerate(directives):
                if directive.name == kind and subject(directive) == name and directive in self.given:
                    directives[at] = own[own.index(directive)] = rule(directive, self.context)

    def _cache(self, tensor: str) -> None:
        self._fill_options(tensor, "cache", completed_cache)
        self._add(list(carried_caches(tensor, self.context)))
        self._add(list(hinted_caches(tensor, self.context)))

    def _shape(self, member: Member) -> Member:
        """Gives a member its loops, by the first rule that applies."""
        draft = StageDraft(self.planner.problem, member, self._written_sites(member.nest))
        if not any(rule(draft, self.context) for rule in _SHAPING_RULES):
            shape_any(draft, self.context)
        self._add(draft.added)
        return replace(member, nest=draft.nest)

    def _written_sites(self, nest: Nest) -> WrittenSites:
        here = [(d.name, site) for d in self.attaching if (site := site_of(d)).stage == nest.stage]
        named = {nest.loop(site.loop, site.span).name for _, site in here}
        of_stages = {site.loop for name, site in here if name in ("roll", "compute_at")}
        windows = (d for d in self.attaching if d.name == "store_at")
        return WrittenSites(named, of_stages, {loop for window in windows for loop in self._slid_along(window, nest)})

    def _slid_along(self, store_at: Directive, nest: Nest) -> list[str]:
        """A nest's unbound loops between where a stage is stored and where it is computed."""
        computed, outer = self.placed.get(subject(store_at)), site_of(store_at)
        if computed is None or computed.name != "compute_at" or (inner := site_of(computed)).stage != nest.stage:
            return []
        start = nest.position(outer.loop) + 1 if outer.stage == nest.stage and outer not in self.around_launches else 0
        return [loop.name for loop in nest.loops[start : nest.position(inner.loop) + 1] if not loop.is_bound]
