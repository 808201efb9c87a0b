"""Places the stages that the user did not: inlines some, stores some, and has the partitioner fuse the rest."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING, OF_A_KERNEL, RESTRUCTURING, Level
from nautilus.schedule.holes import Chooser
from nautilus.schedule.placement import Placement, placements
from nautilus.schedule.plan.dependences import Dependences
from nautilus.schedule.printer import print_value
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.forms import carried_stages
from nautilus.schedule.rewrite.tables import KernelStage, is_map
from nautilus.schedule.rules.choose_rewrites import linear_forms
from nautilus.schedule.rules.fusion import FusionLimits, Partition
from nautilus.schedule.rules.inline import anchors, stages_to_inline, stored_operands
from nautilus.schedule.rules.partitioner import partition
from nautilus.schedule.rules.stage_forks import INLINED, STORED, stage_forks, taken_for
from nautilus.schedule.rules.store_maps import StoredMaps, stored_maps
from nautilus.schedule.schedule import make, option, site_of, subject

#: A fork of last resort, for where the planner refuses the kernels that the stages were joined into.
UNFUSED = "unfused"
#: A stage that is bound to these leaves threads for its producers.
_OPEN_LEVELS = (Level.LAUNCH, Level.BLOCK, Level.CLUSTER, Level.WARPGROUP)


def place(
    directives: Sequence[Directive], problem: Problem, fusion: str | None, apart: frozenset[str], chooser: Chooser
) -> tuple[list[Directive], Partition, Placement]:
    """Decides what is inlined, and which kernel computes every other stage.

    Gives the directives that can be added at once; the partition, whose directives wait for loops; and the placement
    with both. With None for `fusion`, no stage joins a kernel that it need not. Nor do the stages that are `apart`.
    """
    directives = [directive for directive in directives if directive.name not in RESTRUCTURING]  # they have had effect
    placer = _Placer(problem, directives, fusion, taken_for(INLINED, chooser))
    stored = taken_for(STORED, chooser) & placer.free
    rooted = (placer.maps_before_matmuls(chooser) - placer.inlined) | (apart & placer.names) | stored
    is_unfused = fusion is None or UNFUSED in chooser.taken
    added = placer.inline(rooted)
    kernels, placement = partition(problem.algorithm, *placer.settled(added, placer.names if is_unfused else rooted))
    if not is_unfused and len({assignment.root for assignment in kernels.assigned.values()}) > 1:
        # With several kernels there are cuts, which may fall better at maps that have just been inlined.
        maps = placer.maps_between_kernels(added, rooted)
        added = placer.inline(rooted | maps.rooted | maps.fused)
        kernels, placement = partition(problem.algorithm, *placer.settled(added, rooted | maps.rooted))
    if not is_unfused:
        chooser.stage_forks += stage_forks(problem, placer.graph, kernels, placer.free - stored - placer.inlined)
    return added, kernels, placement


class _Placer:
    """What the user's directives say of each stage, and the steps of `place`."""

    def __init__(
        self, problem: Problem, directives: list[Directive], fusion: str | None, inlined: frozenset[str]
    ) -> None:
        self._problem, self._algorithm, self._directives, self._fusion = problem, problem.algorithm, directives, fusion
        self._given, self.graph = placements(directives, self._algorithm), Dependences.as_written(self._algorithm)
        self.names = frozenset(stage.name for stage in self._algorithm.stages)
        self._outputs = {tensor.name for tensor in self._algorithm.outputs}
        self._attached_to = {site_of(directive).stage for directive in directives if directive.name in ATTACHING}
        self._carried = carried_stages(self._algorithm)
        self._unmentioned = self.names - {*map(subject, directives)} - self._attached_to - self._carried
        #: A stage between an attached producer and its site has to be inside that site too.
        self._inside = {
            between: directive
            for name, directive in self._given.items()
            if directive.name in ("compute_at", "roll")
            for between in self.graph.between(name, site_of(directive).stage) - self._carried
        }
        #: the stages that may go anywhere, and those of them that a fork inlines
        kernels = {stage.name for stage in self._algorithm.stages if isinstance(stage, KernelStage)}
        self.free = self._unmentioned - self._outputs - self._inside.keys() - kernels
        self.inlined = inlined & self.free & {stage.name for stage in self._algorithm.stages if is_map(stage)}

    def maps_before_matmuls(self, chooser: Chooser) -> frozenset[str]:
        """The maps that get kernels of their own for the sake of a matmul."""
        joining = anchors(self._algorithm, self.graph) - self._inside.keys()
        return frozenset(joining | stored_operands(self._algorithm, self.graph, self.free, chooser))

    def maps_between_kernels(self, added: list[Directive], rooted: frozenset[str]) -> StoredMaps:
        """Finds the maps that are better stored, by partitioning again with the rules' inlining undone."""
        placement, limits = self.settled(added, rooted)
        free = self._unmentioned.difference(self._inside, self.inlined)
        placement = replace(placement, inlined=(placement.inlined - free) | self._behind_linear_forms(placement))
        return stored_maps(self._algorithm, placement, limits, free - limits.rooted)

    def _behind_linear_forms(self, placement: Placement) -> set[str]:
        """The inlined maps without which a scan or a scatter might not be seen to be one."""
        return {x for name, _, _ in placement.linear_forms for x in self.graph.ancestors(name) & placement.inlined}

    def inline(self, kept: frozenset[str]) -> list[Directive]:
        """Inlines what is cheap and not `kept`, and adds the directives that follow from that."""
        free = self._unmentioned - self._outputs - kept
        inlined = stages_to_inline(self._algorithm, self.graph, Placement.of(self._given).inlined | self.inlined, free)
        added = [make(name, "inline") for name in inlined if name not in self._given]
        added += self._attach_stages_between(inlined)
        if self._fusion is not None:
            shaped = {subject(d) for d in (*self._directives, *added) if d.name not in ("compute_root", *OF_A_KERNEL)}
            added += linear_forms(self._problem, inlined, self.names - shaped - self._attached_to - self._carried)
        return added

    def _attach_stages_between(self, inlined: Collection[str]) -> Iterator[Directive]:
        """Puts the stages between an attached producer and its site at that site."""
        placed, have_rolled = {*self._given, *inlined, *self._outputs}, dict(Placement.of(self._given).rolled).values()
        for stage in self._algorithm.stages:
            if stage.name in self._inside and stage.name not in placed:
                directive = self._inside[stage.name]
                rolls = directive.name == "roll" and stage.reduction and stage.name not in have_rolled
                yield make(stage.name, "roll" if rolls else "compute_at", site_of(directive))

    def settled(self, added: list[Directive], rooted: frozenset[str]) -> tuple[Placement, FusionLimits]:
        """The partitioner's inputs: the placement and the limits that the user's and the `added` directives make."""
        written, directives = self._directives, [*self._directives, *added]
        given = placements(directives, self._algorithm)
        placement = Placement.of(given, directives)
        rooted |= {subject(d) for d in written if subject(d) in self._outputs or _needs_a_kernel(d)}
        free_scans = {subject(directive) for directive in added if directive.name == "scan"}
        rooted |= {name for name, _, _ in placement.linear_forms} - free_scans
        attached = tuple((name, directive) for name, directive in given.items() if directive.name != "inline")
        closed = _closed_stages(written) | self._carried
        return placement, FusionLimits(attached, rooted | self._carried, closed, self._fusion or "")


def _closed_stages(directives: Sequence[Directive]) -> frozenset[str]:
    """The stages whose threads or storage the user has laid out, so that the rules may only inline into them."""
    threaded = {subject(d) for d in directives if d.name == "bind" and _level(d) not in _OPEN_LEVELS}
    return frozenset(threaded | {site_of(d).stage for d in directives if d.name == "store_at"})


def _level(bind: Directive) -> str:
    """What a `bind` binds to, without the axis: `block` for `block.x`."""
    level = option(bind, "to")
    assert level is not None
    return print_value(level).partition(".")[0]


def _needs_a_kernel(directive: Directive) -> bool:
    is_grid = directive.name == "bind" and _level(directive) in (Level.LAUNCH, Level.BLOCK)
    return is_grid or directive.name in (*OF_A_KERNEL, "cache")
