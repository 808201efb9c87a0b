"""Finds the stages that must take their steps together, and the indices by which they follow each other."""

from collections.abc import Collection, Sequence
from itertools import product

from nautilus.lang.arith.dependences import cycles, dependences
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import Var
from nautilus.lang.ir.graphs import reachable
from nautilus.schedule.recurrences.editing import (
    settled,
    with_plain_reads,
)
from nautilus.schedule.recurrences.forms import Obstacle, carried_stages
from nautilus.schedule.recurrences.places import ends_of_loops, sources_of


def group_of(algorithm: Algorithm, names: Collection[str]) -> list[Stage]:
    """Some stages, and all that are on a path from one of them to another or to itself."""
    graph, ends = sources_of(algorithm), ends_of_loops(algorithm)
    graph |= ends
    readers = {name: [other for other in graph if name in graph[other]] for name in graph}
    inside = reachable(graph, names) & reachable(readers, names)
    if not inside.isdisjoint(ends):
        raise Obstacle("a loop around launches would have to run between its stages")
    if taken := sorted(inside & carried_stages(algorithm)):
        raise Obstacle(f"{taken[0]} is already carried")
    return [stage for stage in algorithm.stages if stage.name in inside]


def plain_group_of(algorithm: Algorithm, names: Collection[str]) -> list[Stage]:
    """The same group, with the guards of the reads among its stages spelt out."""
    group = {stage.name: stage for stage in group_of(algorithm, names)}
    return [settled(with_plain_reads(stage, group, algorithm), algorithm) for stage in group.values()]


def cycle_of(algorithm: Algorithm, name: str) -> tuple[Stage, ...]:
    for cycle in cycles(algorithm.stages):
        if any(stage.name == name for stage in cycle):
            return cycle
    raise Obstacle("it is no recurrence, or already has a way to run")


def indices_along(group: Sequence[Stage], name: str, axis: str) -> dict[str, str]:
    """The index of each stage that is read at an axis of one of them, or that reads at it."""
    found, links = {name: axis}, dependences(group)
    for _, link in product(group, links):
        for own, subscript in zip(dict(link.element), link.read.args, strict=True):
            if len(indices := [*linear(subscript).terms]) == 1 and isinstance(indices[0], Var):
                if found.get(link.source) == own:
                    found.setdefault(link.reader, indices[0].name)
                elif found.get(link.reader) == indices[0].name:
                    found.setdefault(link.source, own)
    for stage in (stage for stage in group if found.get(stage.name) not in [x.name for x in stage.indices]):
        raise Obstacle(f"{stage.name} has no index that follows {axis}")
    return found
