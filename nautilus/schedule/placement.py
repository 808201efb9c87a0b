"""Where the directives put each stage, before any loop exists, and the order in which that lets stages be planned."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from nautilus.errors import ScheduleError
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import LINEAR_FORMS, PLACEMENTS
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.schedule import site_of, subject, word


@dataclass(frozen=True)
class Placement:
    inlined: frozenset[str] = frozenset()
    on_chip: frozenset[str] = frozenset()  # computed inside a loop of another stage, in any of the three ways
    rolled: frozenset[tuple[str, str]] = frozenset()  # each with its host
    siblings: frozenset[tuple[str, str]] = frozenset()  # by compute_with; each with its host
    linear_forms: frozenset[tuple[str, str, tuple[str, ...]]] = frozenset()  # a stage, scan or scatter, and the indices
    tensorized: frozenset[str] = frozenset()  # the stages that a directive puts on tensor cores

    @staticmethod
    def of(placed: Mapping[str, Directive], directives: Sequence[Directive] = ()) -> "Placement":
        def hosts(kind: str) -> frozenset[tuple[str, str]]:
            return frozenset((name, site_of(d).stage) for name, d in placed.items() if d.name == kind)

        inlined = frozenset(name for name, d in placed.items() if d.name == "inline")
        on_chip = frozenset(name for name, d in placed.items() if d.name not in ("inline", "compute_root"))
        linear_forms = frozenset(
            (subject(d), d.name, tuple(map(word, d.args))) for d in directives if d.name in LINEAR_FORMS
        )
        tensorized = frozenset(subject(d) for d in directives if d.name == "tensorize" and word(d.args[0]) != "fma")
        return Placement(inlined, on_chip, hosts("roll"), hosts("compute_with"), linear_forms, tensorized)


def placements(directives: Iterable[Directive], algorithm: Algorithm) -> dict[str, Directive]:
    """The directive that places each stage, where there is one."""
    found: dict[str, Directive] = {}
    outputs, stages = {tensor.name for tensor in algorithm.outputs}, {s.name: s for s in algorithm.stages}
    for directive in directives:
        name = subject(directive)
        if directive.name not in PLACEMENTS:
            continue
        if name in found:
            raise ScheduleError(f"{name} is already placed, by {found[name].name}", directive.span, "remove one")
        if name in outputs and directive.name == "inline":
            message = f"{name} is an output, so all of it must be stored"
            raise ScheduleError(message, directive.span, "use compute_root(), compute_at or compute_with")
        if stages[name].reduction and directive.name == "inline":
            hint = "compute_at the innermost loop of its reader has the same effect"
            raise ScheduleError(f"{name} is a reduction, so it cannot be substituted", directive.span, hint)
        found[name] = directive
    for name, directive in found.items():
        if directive.name == "roll":
            host = site_of(directive).stage
            for culprit in (other for other in (name, host) if not stages[other].reduction):
                message = f"roll joins two reductions, and {culprit} is not one"
                raise ScheduleError(message, directive.span, "compute_at puts any stage inside a loop")
            if host in found and found[host].name == "roll":
                hint = f"name a loop of {site_of(found[host]).stage if host != name else 'another reduction'}"
                raise ScheduleError(f"{host} is rolled itself, so it has no loop for {name}", directive.span, hint)
    return found


class JointError(ScheduleError):
    """The placements of these stages do not go together."""

    def __init__(self, message: str, hint: str, stages: Sequence[str]) -> None:
        super().__init__(message, None, hint)
        self.stages = stages

    def located(self, directives: Iterable[Directive]) -> ScheduleError:
        kinds = (*LINEAR_FORMS, "roll", "compute_with", "compute_at")
        own = [d for d in directives if subject(d) in self.stages and d.name in kinds and d.span]
        culprit = min(own, key=lambda d: (d.name not in LINEAR_FORMS, self.stages.index(subject(d))), default=None)
        return ScheduleError(self.message, culprit.span if culprit else None, self.hint)


def _sorted(graph: nx.DiGraph, members: Mapping[str, Sequence[str]]) -> list[str]:
    rank = {name: at for at, name in enumerate(graph)}
    try:
        return list(nx.lexicographical_topological_sort(graph, key=rank.__getitem__))
    except nx.NetworkXUnfeasible:
        cycle = [edge[0] for edge in nx.find_cycle(graph)]
    message = f"each of these would have to be finished before the next: {', '.join([*cycle, cycle[0]])}"
    culprits = [member for name in cycle for member in (name, *members.get(name, ()))]
    raise JointError(message, "inline the stages in between, or place this one elsewhere", culprits)


def kernel_order(stages: Mapping[str, Computation], roots: Mapping[str, str]) -> list[str]:
    graph, members = nx.DiGraph(), defaultdict(list)
    graph.add_nodes_from(name for name in stages if roots[name] == name)
    for name, stage in stages.items():
        members[roots[name]].append(name)
        others = {roots[tensor] for tensor in stage.tensors if tensor in stages} - {roots[name]}
        graph.add_edges_from((other, roots[name]) for other in sorted(others))
    return _sorted(graph, members)


def in_order(stages: Mapping[str, Computation], placement: Placement) -> dict[str, Computation]:
    """Producers come before their readers, and guests before their hosts.

    A rolled stage is final only with its host, so its other readers come after that.
    """
    graph, siblings = nx.DiGraph(), dict(placement.siblings)
    graph.add_nodes_from(stages)
    graph.add_edges_from((name, host) for name, host in placement.siblings if host in stages)
    for name, stage in stages.items():
        graph.add_edges_from([(name, stage.host)] * bool(stage.host))
        for producer in (stages[tensor] for tensor in sorted(stage.tensors) if tensor in stages):
            graph.add_edge(producer.name, name)
            if producer.host and producer.host not in (name, stage.host, siblings.get(name)):
                graph.add_edge(producer.host, name)
    guests = {host: [name for name, other in sorted(placement.rolled) if other == host] for _, host in placement.rolled}
    return {name: stages[name] for name in _sorted(graph, guests)}
