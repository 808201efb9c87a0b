"""Where each stage that the user did not place is computed."""

from collections.abc import Sequence

from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING, OF_A_KERNEL, RESTRUCTURING
from nautilus.schedule.holes import Chooser
from nautilus.schedule.placement import Placement, placements
from nautilus.schedule.plan.dependences import Dependences
from nautilus.schedule.printer import print_value
from nautilus.schedule.problem import Problem
from nautilus.schedule.rules.choose_rewrites import linear_forms
from nautilus.schedule.rules.fusion import Partition, partition
from nautilus.schedule.rules.inline import anchors, stages_to_inline, stored_operands
from nautilus.schedule.schedule import make, option, site_of, subject

#: A fork of last resort, for where the planner refuses the kernels that the stages were joined into.
UNFUSED = "unfused"


def place(
    directives: Sequence[Directive], problem: Problem, fusion: str | None, chooser: Chooser
) -> tuple[list[Directive], Partition, Placement]:
    """The placements that can be added at once; the rest, which wait for loops; and the homes after both.

    With None for `fusion`, no stage joins a kernel that it need not.
    """
    algorithm = problem.algorithm
    directives = [directive for directive in directives if directive.name not in RESTRUCTURING]  # they have had effect
    given, graph = placements(directives, algorithm), Dependences.as_written(algorithm)
    outputs, names = {tensor.name for tensor in algorithm.outputs}, [stage.name for stage in algorithm.stages]
    mentioned = {*map(subject, directives), *(site_of(d).stage for d in directives if d.name in ATTACHING), *outputs}
    # A stage between an attached producer and its site has to be inside that site too.
    inside = {
        between: directive
        for name, directive in given.items()
        if directive.name in ("compute_at", "roll")
        for between in graph.between(name, site_of(directive).stage)
    }
    anchored = anchors(algorithm, graph) - inside.keys()
    anchored |= stored_operands(algorithm, graph, set(names) - mentioned - inside.keys(), chooser)
    free = set(names) - mentioned - anchored
    inlined = stages_to_inline(algorithm, graph, Placement.of(given).inlined, free)
    added = [make(name, "inline") for name in inlined if name not in given]
    for stage in algorithm.stages:
        if stage.name in inside and stage.name not in {*given, *inlined, *outputs}:
            rolls = (
                inside[stage.name].name == "roll"
                and stage.reduction
                and stage.name not in dict(Placement.of(given).rolled).values()
            )
            added.append(make(stage.name, "roll" if rolls else "compute_at", site_of(inside[stage.name])))
    given = placements([*directives, *added], algorithm)
    shaped = {subject(d) for d in (*directives, *added) if d.name not in ("compute_root", *OF_A_KERNEL)}
    shaped |= {site_of(d).stage for d in directives if d.name in ATTACHING}
    added += linear_forms(problem, inlined, set(names) - shaped) if fusion is not None else ()
    placement = Placement.of(given, [*directives, *added])

    rooted = outputs & {subject(d) for d in directives} | {subject(d) for d in directives if _needs_a_kernel(d)}
    rooted |= anchored | {name for name, _, _ in placement.linear_forms}
    shut = {subject(d) for d in directives if d.name == "bind" and _level(d) not in ("block", "cluster", "warpgroup")}
    shut |= {site_of(d).stage for d in directives if d.name == "store_at"}
    is_unfused = fusion is None or UNFUSED in chooser.taken
    parts, placement = partition(algorithm, placement, given, names if is_unfused else rooted, shut, fusion or "")
    return added, parts, placement


def _level(bind: Directive) -> str:
    level = option(bind, "to")
    assert level is not None
    return print_value(level).partition(".")[0]


def _needs_a_kernel(directive: Directive) -> bool:
    return directive.name in (*OF_A_KERNEL, "cache") or (directive.name == "bind" and _level(directive) == "block")
