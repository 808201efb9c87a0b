"""Where each stage stands among the loops around launches that walk recurrences.

A stage is inside a loop if it depends on the loop's counter or on its earlier steps, or writes one. So what does not
change from step to step leaves the loop by itself. Any other stage comes as late as the loops that need it allow.
"""

from collections.abc import Sequence
from functools import lru_cache

from nautilus.errors import ScheduleError
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.graphs import components, reachable
from nautilus.schedule.recurrences.forms import Barrier, StepLoop, carries, step_loops

#: A position in the program. Stages run in the order of their places, and only those of one place can share a kernel.
Place = tuple[int, ...]


@lru_cache(maxsize=64)
def loops_around(algorithm: Algorithm) -> dict[str, tuple[str, ...]]:
    """The counters of the loops around each stage, outermost first. No caller may change the result."""
    found: dict[str, tuple[str, ...]] = {}  # also for counters, and for the inputs that stand for state buffers
    for loop in step_loops(algorithm):
        found[loop.counter] = inside = (*loop.outer, loop.counter)
        for buffer in loop.buffers:
            found |= {buffer.inside: inside, buffer.after: loop.outer}
            found |= {name: loop.outer if name in loop.peeled else inside for name, _ in buffer.writers}
    graph = sources_of(algorithm)
    for stage in algorithm.stages:
        graph[stage.name] |= {name for expr in stage.expressions for name in expr.free if name in algorithm.dynamic}
    for group in components(graph):
        around = (found.get(source, ()) for name in group for source in (name, *graph[name]))
        found |= dict.fromkeys(group, max(around, key=len))
    return {name: found[name] for name in graph}


def sources_of(algorithm: Algorithm) -> dict[str, set[str]]:
    """What each stage needs. The stages of a carrying kernel all need each other."""
    graph = {stage.name: set(stage.tensors) for stage in algorithm.stages}
    for carry in carries(algorithm):
        for member in graph.keys() & carry.members.keys():
            graph[member].add(carry.root)
            graph[carry.root].add(member)
    return graph


def ends_of_loops(algorithm: Algorithm) -> dict[str, set[str]]:
    """Each input through which later stages read a loop's states, with all the stages of that loop."""
    around = loops_around(algorithm) if step_loops(algorithm) else {}
    inside = {x.counter: {name for name in around if x.counter in around[name]} for x in step_loops(algorithm)}
    return {buffer.after: inside[x.counter] | x.peeled for x in step_loops(algorithm) for buffer in x.buffers}


@lru_cache(maxsize=64)
def places(algorithm: Algorithm) -> dict[str, Place]:
    """The place of each stage. No caller may change the result."""
    loops = step_loops(algorithm)
    if not loops:
        return {stage.name: () for stage in algorithm.stages}
    return _places_in((), loops, loops_around(algorithm), sources_of(algorithm))


def _places_in(
    counters: tuple[str, ...],
    loops: Sequence[StepLoop],
    around: dict[str, tuple[str, ...]],
    sources: dict[str, set[str]],
) -> dict[str, Place]:
    """The places within one body. Its loops have the odd numbers, and the stages between them the even ones."""
    depth, children = len(counters), {loop.counter: loop for loop in loops if loop.outer == counters}
    node = {name: own[depth] if own[depth:] else name for name, own in around.items() if own[:depth] == counters}
    node |= {buffer.after: counter for counter, loop in children.items() for buffer in loop.buffers}
    graph: dict[str, set[str]] = {counter: around.keys() & loop.peeled for counter, loop in children.items()}
    for name in (name for name in around if name in node):
        graph.setdefault(node[name], set()).update(node[x] for x in sources[name] if x in node)
    for group in (x for x in components(graph) if len(x) > 1 and not children.keys().isdisjoint(x)):
        raise ScheduleError(f"each of these would have to be finished before the next: {', '.join(group)}")
    order = [name for group in components(graph) for name in group if name in children]
    found: dict[str, Place] = {name: (2 * len(order),) for name in graph if name not in children}
    for at, counter in reversed(list(enumerate(order))):
        found |= dict.fromkeys(reachable(graph, [counter]) - children.keys(), (2 * at,))
        inner = _places_in((*counters, counter), loops, around, sources)
        found |= {name: (2 * at + 1, *place) for name, place in inner.items()}
    return found


def barrier_around(stage: str, algorithm: Algorithm) -> Barrier:
    """What a stage's kernel ends with: its launch, unless it is in a loop that is one kernel."""
    around = loops_around(algorithm).get(stage, ()) if step_loops(algorithm) else ()
    barriers = (loop.barrier for loop in step_loops(algorithm) if loop.counter in around)
    return next((barrier for barrier in barriers if barrier != Barrier.LAUNCH), Barrier.LAUNCH)
