"""Which axes of carried stages blocks can share out: those that no read crosses, and that the root has too."""

from collections.abc import Mapping, Sequence

import networkx as nx

from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import Var, as_int, reads
from nautilus.schedule.recurrences.editing import length_of
from nautilus.schedule.recurrences.forms import History, Obstacle

_Axis = tuple[str, str]  # a stage, and one of its axes


def followed_axes(
    members: Mapping[str, Stage], times: Mapping[str, str], root: str, histories: Sequence[History]
) -> dict[str, tuple[str, ...]]:
    """For each stage, the root's axis that each of its axes follows; "" where a block needs all of it."""
    links, crossed = _links(members, times)
    for history in histories:
        own = (axis.name for axis in members[history.name].axes if axis.name != times[history.name])
        links.add_edges_from(((history.name, axis), (history.source, axis)) for axis in own)
    _link_strangers(links, members, times, root)
    followed: dict[_Axis, str] = {}
    for axes in nx.connected_components(links):
        is_parted = root in dict(axes) and len(axes) == len(dict(axes)) and crossed.isdisjoint(axes)
        followed |= dict.fromkeys(axes, dict(axes)[root] if is_parted else "")
    followed |= dict.fromkeys(times.items(), times[root]) | {(x.name, times[x.name]): "" for x in histories}
    for name, stage in members.items():
        for axis in (x for x in stage.axes if not followed[name, x.name] and as_int(length_of(x)) is None):
            raise Obstacle(f"a block needs all of {name} along {axis.name}, whose extent is known only at run time")
    return {name: tuple(followed[name, axis.name] for axis in stage.axes) for name, stage in members.items()}


def _links(members: Mapping[str, Stage], times: Mapping[str, str]) -> tuple[nx.Graph, set[_Axis]]:
    """A graph that joins each axis to those that are read at it; and the axes that are read at anything else."""
    links, crossed = nx.Graph(), set[_Axis]()
    for name, stage in members.items():
        own = {Var(axis.name): axis for axis in stage.axes if axis.name != times[name]}
        links.add_nodes_from((name, axis.name) for axis in own.values())
        for read in (read for read in reads(*stage.expressions) if read.tensor in members):
            pairs = zip(members[read.tensor].axes, read.args, strict=True)
            for axis, at in (pair for pair in pairs if pair[0].name != times[read.tensor]):
                if isinstance(at, Var) and at in own and (own[at].lo, own[at].hi) == (axis.lo, axis.hi):
                    links.add_edge((name, at.name), (read.tensor, axis.name))
                else:
                    crossed.add((read.tensor, axis.name))
    return links, crossed


def _link_strangers(links: nx.Graph, members: Mapping[str, Stage], times: Mapping[str, str], root: str) -> None:
    """Joins to the root's axes those of the same name and range, where no read has joined them to any."""
    for name, stage in members.items():
        for axis in (x for x in stage.axes if x in members[root].axes and x.name not in (times[name], times[root])):
            own, roots = (nx.node_connected_component(links, (owner, axis.name)) for owner in (name, root))
            if dict(own).keys().isdisjoint(dict(roots)):
                links.add_edge((name, axis.name), (root, axis.name))
