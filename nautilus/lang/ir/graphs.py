"""Directed graphs of names, such as that of which stage reads which: reachability, and strongly connected components.

A graph maps each node to those that it needs. A needed node that is not a key, such as an input, is ignored.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reachable(graph: Mapping[Node, Iterable[Node]], starts: Iterable[Node]) -> set[Node]:
    """Returns the starts, and all that they need directly or through others."""
    found = set(starts)
    stack = list(found)
    while stack:
        new = [node for node in graph.get(stack.pop(), ()) if node not in found]
        found.update(new)
        stack += new
    return found


def components(graph: Mapping[Node, Collection[Node]]) -> list[tuple[Node, ...]]:
    """Lists the strongly connected components, each after those that it needs, by Tarjan's algorithm.

    The graph's own order is kept inside a component, and between components if it already has that property.
    """
    position = {node: at for at, node in enumerate(graph)}
    number: dict[Node, int] = {}
    lowest: dict[Node, int] = {}  # of the nodes that are in no component yet
    waiting: list[Node] = []
    found: list[tuple[Node, ...]] = []

    def enter(node: Node) -> tuple[Node, list[Node], int]:
        number[node] = lowest[node] = len(number)
        waiting.append(node)
        needs = sorted((other for other in graph[node] if other in position), key=position.__getitem__, reverse=True)
        return node, needs, len(waiting) - 1

    for root in graph:
        path = [] if root in number else [enter(root)]
        while path:
            node, needs, depth = path[-1]
            if needs and needs[-1] not in number:
                path.append(enter(needs[-1]))
            elif needs:
                lowest[node] = min(lowest[node], lowest.get(needs.pop(), lowest[node]))
            else:
                path.pop()
                if lowest[node] == number[node]:
                    found.append(tuple(sorted(waiting[depth:], key=position.__getitem__)))
                    for member in waiting[depth:]:
                        del lowest[member]
                    del waiting[depth:]
    return found


def is_cycle(graph: Mapping[Node, Collection[Node]], component: tuple[Node, ...]) -> bool:
    """Whether a strongly connected component has an edge: it is several nodes, or one that needs itself."""
    return len(component) > 1 or component[0] in graph[component[0]]


def shortest_cycle(graph: Mapping[Node, Iterable[Node]], start: Node) -> list[Node]:
    """Returns a shortest path from a node back to itself, with both ends; or an empty list if there is none."""
    came_from: dict[Node, Node] = {}
    queue = [start]
    for node in queue:
        for other in graph.get(node, ()):
            if other == start:
                path = [start, node]
                while path[-1] != start:
                    path.append(came_from[path[-1]])
                return path[::-1]
            if other not in came_from:
                came_from[other] = node
                queue.append(other)
    return []
