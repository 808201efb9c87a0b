"""Completion: a partial schedule, a sketch and a value for each hole give a schedule that says everything.

Rules run for one stage after another, consumers first, and only append. So what they have added at any point is itself
a partial schedule.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING
from nautilus.schedule.holes import Chooser, fill_holes
from nautilus.schedule.placement import JointError, placements
from nautilus.schedule.plan.plan import Member, Plan
from nautilus.schedule.plan.planner import Planner, apply_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rules.choose_repack import repacks
from nautilus.schedule.rules.choose_rewrites import restructurings
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.draft import StageScheduler
from nautilus.schedule.rules.elementwise import shape_map
from nautilus.schedule.rules.fusion import FUSIONS
from nautilus.schedule.rules.launch_config import launch_directives
from nautilus.schedule.rules.matmul import shape_product
from nautilus.schedule.rules.place_stages import place
from nautilus.schedule.rules.ragged import shape_ragged
from nautilus.schedule.rules.stage_operands import fill_options, staged_write, wished_caches
from nautilus.schedule.rules.stencil import shape_stencil
from nautilus.schedule.schedule import Schedule, make, site_of, subject

#: The first three shape contractions for that instruction. `plain` treats them as any stage; `bare` only places stages.
#: A name may go on with `+` and forks, such as one of FUSIONS, which then hold for every kernel.
SKETCHES = ("wgmma", "mma", "fma", "plain", "bare")


def complete(problem: Problem, partial: Schedule, sketch: str, chooser: Chooser) -> tuple[Schedule, Plan]:
    """Raises a ScheduleError if these choices are illegal; others may not be."""
    written = fill_holes(partial.directives, problem.algorithm, chooser)
    if partial.as_written:
        schedule = replace(partial, directives=tuple(written))
        return schedule, apply_schedule(problem, schedule)
    completion = _Completion(problem, written, sketch, chooser)
    plan = completion.run()
    directives = (*completion.written, *completion.added)
    return replace(partial, directives=directives, as_written=True, added=len(completion.added)), plan


class _Completion:
    def __init__(self, problem: Problem, written: list[Directive], sketch: str, chooser: Chooser) -> None:
        sketch, *chooser.taken = sketch.split("+")
        fusion = next((fork for fork in chooser.taken if fork in FUSIONS), "")
        self.written, self.shapes = written, sketch != "bare"
        self.added = list(restructurings(problem.algorithm, written, chooser)) if self.shapes else []
        problem = restructured(problem, [*written, *self.added])
        try:
            placing, self.partition, placement = place(written, problem, fusion if self.shapes else None, chooser)
        except JointError as error:
            raise error.located(written) from None
        self.added += placing
        chooser.forks += [x for x in FUSIONS if {x} != {*self.partition.fusions.values(), x} and not fusion]
        self.given = placements([*written, *self.added], problem.algorithm)
        self.planner = Planner(problem, [*written, *self.added], placement)
        self.context = Context(self.planner, chooser, sketch, self.partition)

    def _add(self, directives: Iterable[Directive]) -> None:
        for directive in directives:
            self.planner.add(directive)
            self.added.append(directive)

    def run(self) -> Plan:
        planner, algorithm = self.planner, self.planner.problem.algorithm
        outputs = {tensor.name for tensor in algorithm.outputs}
        self._add(repacks(self.context) if self.shapes else ())
        for name in reversed(planner.stages):
            if name not in self.partition.assigned:  # made by rolling
                planner.close(planner.open(name))
                continue
            if name in planner.buffers and name not in self.given and name not in outputs:
                self._add([make(name, "compute_root")])
            self._cache(name)
            placed = planner.open(name)
            planner.close(self._shape(placed) if self.shapes else placed)
            self._add(self._seat_guests(name))
        for tensor in algorithm.inputs:
            self._cache(tensor.name)
        for root in [name for name, placed in planner.placed.items() if placed.site is None and self.shapes]:
            self._add(staged_write(root, self.context))
            self._add(launch_directives(root, self.context))
        return planner.finish()

    def _seat_guests(self, host: str) -> Iterator[Directive]:
        """Places the stages that were waiting for this one's loops."""
        for name, assignment in self.partition.assigned.items():
            if name == host or (assignment.host or assignment.root) != host:
                continue
            if assignment.is_stored and not self.planner.find(name, "store_root"):
                yield make(name, "store_root")  # first, so that no prefix lacks it
            if thread_sites := self.context.thread_sites.get(host):
                yield make(name, "compute_at", thread_sites.site)
                yield from (
                    [make(name, "store_at", thread_sites.store)] if thread_sites.store and assignment.halo else []
                )
            elif name not in self.given:
                site = self.context.steps.get(host) if assignment.host else self.context.block_site(host)
                if site is None:
                    raise ScheduleError(f"{host} has no loop left for {name}")
                yield make(name, {"rolled": "roll", "beside": "compute_with"}.get(assignment.kind, "compute_at"), site)

    def _cache(self, tensor: str) -> None:
        if not self.shapes:
            return
        own = self.planner.directives[tensor]
        for at, directive in enumerate(self.written):
            if directive.name == "cache" and subject(directive) == tensor:
                self.written[at] = own[own.index(directive)] = fill_options(directive, tensor, self.context)
        self._add(list(wished_caches(tensor, self.context)))

    def _shape(self, placed: Member) -> Member:
        nest = placed.nest
        attaching = [(d, site_of(d)) for d in (*self.written, *self.given.values()) if d.name in ATTACHING]
        sites = {nest.loop(site.loop, site.span).name for _, site in attaching if site.stage == placed.name}
        windows: set[str] = set()
        for directive, outer in attaching:
            computed = self.given.get(subject(directive))
            if directive.name == "store_at" and computed and computed.name == "compute_at":
                inner = site_of(computed)
                start = nest.position(outer.loop) + 1 if outer.stage == placed.name else 0
                if inner.stage == placed.name:
                    windows |= {x.name for x in nest.loops[start : nest.position(inner.loop) + 1] if not x.level}
        rolls = {site.loop for d, site in attaching if d.name in ("roll", "compute_at") and site.stage == placed.name}
        draft = StageScheduler(self.planner.problem, placed, sites, windows, rolls)
        if not any(shape(draft, self.context) for shape in (shape_product, shape_stencil, shape_ragged)):
            shape_map(draft, self.context)
        self._add(draft.added)
        return replace(placed, nest=draft.nest)
