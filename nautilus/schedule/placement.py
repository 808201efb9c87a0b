"""Where the directives put each stage, before any loop exists, and the order in which that lets stages be planned."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from nautilus.errors import ScheduleError
from nautilus.instructions import UNITS
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.syntax.schedule_ast import Directive, Site, Word
from nautilus.schedule.directives import LINEAR_FORMS, PLACEMENTS, Level
from nautilus.schedule.recurrences.forms import Carry, History, Sample, carries
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.rewrite.tables import CheckedMap, Table, is_map
from nautilus.schedule.schedule import make, option, site_of, subject, word


@dataclass(frozen=True)
class Placement:
    """What the directives say of each stage's place, as far as that changes the stages themselves."""

    inlined: frozenset[str] = frozenset()
    on_chip: frozenset[str] = frozenset()  # computed inside a loop of another stage, in any of the three ways
    rolled: frozenset[tuple[str, str]] = frozenset()  # each with the reduction that it rolls into
    siblings: frozenset[tuple[str, str]] = frozenset()  # by compute_with; each with the stage whose loop it names
    linear_forms: frozenset[tuple[str, str, tuple[str, ...]]] = frozenset()  # a stage, scan or scatter, and the indices
    launched: frozenset[tuple[str, str]] = frozenset()  # in a loop around launches; each with the stage of that loop
    tensorized: frozenset[str] = frozenset()  # the stages that a directive puts on tensor cores
    carried: frozenset[tuple[str, str]] = frozenset()  # the members of carrying kernels, each with its root

    @staticmethod
    def of(placed: Mapping[str, Directive], directives: Sequence[Directive] = ()) -> "Placement":
        def with_outer(kind: str) -> frozenset[tuple[str, str]]:
            return frozenset((name, site_of(d).stage) for name, d in placed.items() if d.name == kind)

        inlined = frozenset(name for name, d in placed.items() if d.name == "inline")
        on_chip = frozenset(name for name, d in placed.items() if d.name not in ("inline", "compute_root"))
        linear_forms = frozenset(
            (subject(d), d.name, tuple(map(word, d.args))) for d in directives if d.name in LINEAR_FORMS
        )
        tensorized = frozenset(
            subject(d) for d in directives if d.name == "tensorize" and UNITS[word(d.args[0])].is_tensor_core
        )
        sites = launch_sites(directives)
        at_launches = (d for d in directives if d.name == "compute_at" and site_of(d) in sites)
        launched = frozenset((subject(d), site_of(d).stage) for d in at_launches)
        rolled, siblings = with_outer("roll"), with_outer("compute_with")
        return Placement(inlined, on_chip, rolled, siblings, linear_forms, launched, tensorized, with_outer("carry"))


def placements(directives: Sequence[Directive], algorithm: Algorithm) -> dict[str, Directive]:
    """The directive that places each stage, where there is one.

    A stage that is computed at a loop around launches is a kernel of its own, and so counts as `compute_root()`.
    """
    found: dict[str, Directive] = {}
    outputs, stages = {tensor.name for tensor in algorithm.outputs}, {s.name: s for s in algorithm.stages}
    around_launches = launch_sites(directives)
    for directive in (directive for directive in directives if directive.name in PLACEMENTS):
        name = subject(directive)
        if name in found:
            raise ScheduleError(f"{name} is already placed, by {found[name].name}", directive.span, "remove one")
        if name in outputs and directive.name == "inline":
            message = f"{name} is an output, so all of it must be stored"
            raise ScheduleError(message, directive.span, "use compute_root(), compute_at or compute_with")
        if isinstance(stages[name], Table) and directive.name != "compute_root":
            message = f"{name} is a table that steers other kernels, so it has a kernel of its own"
            raise ScheduleError(message, directive.span, f"remove {directive.name}")
        if not is_map(stages[name]) and directive.name == "inline":
            hint = "compute_at the innermost loop of its reader has the same effect"
            raise ScheduleError(f"{name} is a reduction, so it cannot be substituted", directive.span, hint)
        is_kernel = directive.name == "compute_at" and site_of(directive) in around_launches
        found[name] = replace(directive, name="compute_root", args=()) if is_kernel else directive
    for carry in carries(algorithm):
        found |= _carried(carry, found, algorithm)
    for directive in (directive for directive in found.values() if directive.name == "roll"):
        _check_roll(directive, stages, found)
    return found


def _carried(carry: Carry, written: Mapping[str, Directive], algorithm: Algorithm) -> dict[str, Directive]:
    """Places the members of a carrying kernel in its loop over steps. Only those that are not kept may be inlined."""
    copies: list[History | Sample] = [*carry.histories, *carry.samples]
    kept = {*carry.stored, *(name for x in copies for name in (x.name, x.source))}
    kept |= {stage.name for stage in algorithm.stages if isinstance(stage, CheckedMap)}
    for name in (name for name in (carry.root, *carry.members) if name in written):
        directive = written[name]
        if name == carry.root:
            is_allowed = directive.name == "compute_root"
        else:
            is_inside = directive.name == "compute_at" and site_of(directive).stage == carry.root
            is_allowed = is_inside or (directive.name == "inline" and name not in kept)
        if not is_allowed:
            message = f"{name} is carried in the kernel of {carry.root}, so it cannot take {directive.name}"
            raise ScheduleError(message, directive.span, f"remove {directive.name}")
    members = (name for name in carry.members if name not in written or written[name].name != "inline")
    return {name: make(name, "carry", Site(carry.root, carry.index)) for name in members}


def _check_roll(roll: Directive, stages: Mapping[str, Stage], placed: Mapping[str, Directive]) -> None:
    name, outer = subject(roll), site_of(roll).stage
    for culprit in (other for other in (name, outer) if not stages[other].reduction):
        message = f"roll joins two reductions, and {culprit} is not one"
        raise ScheduleError(message, roll.span, "compute_at puts any stage inside a loop")
    if outer in placed and placed[outer].name == "roll":
        hint = f"name a loop of {site_of(placed[outer]).stage if outer != name else 'another reduction'}"
        raise ScheduleError(f"{outer} is rolled itself, so it has no loop for {name}", roll.span, hint)


def launch_sites(directives: Iterable[Directive]) -> set[Site]:
    """The loops that are bound to launch."""
    binds = (d for d in directives if d.name == "bind" and option(d, "to") == Word(Level.LAUNCH))
    return {Site(subject(bind), word(loop)) for bind in binds for loop in bind.args}


class JointError(ScheduleError):
    """Says that the placements of some stages do not go together. `located` finds a directive to blame."""

    def __init__(self, message: str, hint: str, stages: Sequence[str]) -> None:
        super().__init__(message, None, hint)
        self.stages = stages

    def located(self, directives: Iterable[Directive]) -> ScheduleError:
        """The error at the directive that placed a stage. If a rewrite made them, at another placement."""
        kinds, written = (*LINEAR_FORMS, "roll", "compute_with", "compute_at"), [d for d in directives if d.span]
        own = [d for d in written if subject(d) in self.stages and d.name in kinds]
        own.sort(key=lambda d: (d.name not in LINEAR_FORMS, self.stages.index(subject(d))))
        culprit = next(iter(own or [d for d in written if d.name in (*kinds, "inline")]), None)
        return ScheduleError(self.message, culprit.span if culprit else None, self.hint)


def _sorted(graph: nx.DiGraph, members: Mapping[str, Sequence[str]]) -> list[str]:
    """Sorts a graph topologically, keeping the order of its nodes where it can. A cycle is a JointError."""
    rank = {name: at for at, name in enumerate(graph)}
    try:
        return list(nx.lexicographical_topological_sort(graph, key=rank.__getitem__))
    except nx.NetworkXUnfeasible:
        cycle = [edge[0] for edge in nx.find_cycle(graph)]
    message = f"each of these would have to be finished before the next: {', '.join([*cycle, cycle[0]])}"
    culprits = [member for name in cycle for member in (name, *members.get(name, ()))]
    raise JointError(message, "inline the stages in between, or place this one elsewhere", culprits)


def kernel_order(stages: Mapping[str, Computation], roots: Mapping[str, str], loops: Mapping[str, str]) -> list[str]:
    """The roots in an order in which their kernels can run.

    `roots` has that of each stage. `loops` has, for a root in a loop around launches, the root whose loop that is. The
    kernels of one loop come together.
    """
    order = _sorted_groups(stages, roots)
    if not loops:
        return order
    outer = _sorted_groups(stages, {name: loops.get(root, root) for name, root in roots.items()})
    return sorted(order, key=lambda root: outer.index(loops.get(root, root)))


def _sorted_groups(stages: Mapping[str, Computation], groups: Mapping[str, str]) -> list[str]:
    graph, members = nx.DiGraph(), defaultdict(list)
    graph.add_nodes_from(name for name in stages if groups[name] == name)
    for name, stage in stages.items():
        members[groups[name]].append(name)
        others = {groups[tensor] for tensor in stage.tensors if tensor in stages} - {groups[name]}
        graph.add_edges_from((other, groups[name]) for other in sorted(others))
    return _sorted(graph, members)


def in_order(stages: Mapping[str, Computation], placement: Placement) -> dict[str, Computation]:
    """Sorts the stages so that each comes before its readers, and before the stage in whose loop it stands.

    An online reduction is final only with the reduction that it rolls into, so its other readers come after that.
    """
    graph, siblings = nx.DiGraph(), dict(placement.siblings)
    graph.add_nodes_from(stages)
    for name, outer in sorted(pair for pair in placement.siblings if pair[1] in stages):
        if outer in stages[name].tensors:
            hint = f"give the value of {outer} a stage of its own, compute that at the same loop, and let both read it"
            raise JointError(f"{name} reads {outer}, so it cannot be computed with it", hint, [name])
        graph.add_edge(name, outer)
    graph.add_edges_from(sorted(pair for pair in placement.launched | placement.carried if stages.keys() >= {*pair}))
    for name, stage in stages.items():
        if stage.rolled_into:
            graph.add_edge(name, stage.rolled_into)
        for producer in (stages[tensor] for tensor in sorted(stage.tensors) if tensor in stages):
            graph.add_edge(producer.name, name)
            if producer.rolled_into not in ("", name, stage.rolled_into, siblings.get(name)):
                graph.add_edge(producer.rolled_into, name)
    online = defaultdict(list)
    for name, outer in sorted(placement.rolled):
        online[outer].append(name)
    return {name: stages[name] for name in _sorted(graph, online)}
