"""Explains why a cycle of stages has no order, with an element that needs itself if one can be found."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from nautilus.errors import ProgramError
from nautilus.lang.arith.dependences import dependences
from nautilus.lang.ir.algorithm import Range, Stage, updated_by
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import all_of
from nautilus.lang.ir.graphs import components, is_cycle, shortest_cycle
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.ir.recurrence import Dependence

Element = tuple[str, tuple[int, ...]]

_SMALL_SIZE = 4  # what each dynamic size is, in the search for an element
_MOST_POINTS = 4_000  # at which that search evaluates a read
_AT_EACH_END = 3  # values of an index that it takes
_MOST_STARTS, _MOST_TERMS = 16, 36  # of one stage, and of one element
_MOST_SHOWN = 8  # reads in a message


def no_order(cycle: Sequence[Stage]) -> ProgramError:
    """Returns the error for a cycle whose elements could not be ordered."""
    by_name, reads = {stage.name: stage for stage in cycle}, dependences(cycle)
    sizes = {size: _SMALL_SIZE for x in cycle for axis in x.indices for size in sorted(axis.lo.free | axis.hi.free)}
    shown = dict.fromkeys(f"{_left_side(by_name[read.reader])} reads {print_expr(read.read)}" for read in reads)
    listed = "the cycle is: " + "; ".join(islice(shown, _MOST_SHOWN)) + ("; ..." if len(shown) > _MOST_SHOWN else "")
    named = [stage for stage in cycle if not stage.host] or list(cycle)
    if path := [element for element in _circle(by_name, reads, sizes) if not by_name[element[0]].host]:
        names = [f"{name}[{', '.join(map(str, point))}]" for name, point in path]
        through = f", through {', '.join(names[1:_MOST_SHOWN])}" if len(names) > 1 else ""
        through += ", ..." if len(names) > _MOST_SHOWN else ""
        when = f", when {' and '.join(f'{size} is {n}' for size, n in sizes.items())}" if sizes else ""
        old = updated_by(path[0][0])
        hint = f"{listed}. The old value is {old}" if old else listed
        return ProgramError(f"{names[0]} needs itself{through}{when}", by_name[path[0][0]].span, hint)
    if any(subscript.tensors for read in reads for subscript in read.read.args):
        remedy = "A subscript from data needs a condition that shows the order, as in S[P[i]] if 0 <= P[i] < i else 0"
    else:
        remedy = "Each stage must run in one direction, along an axis or a sum of axes: split one that turns round"
    message = f"no order was found in which each element of {', '.join(x.name for x in named)} follows those it reads"
    return ProgramError(message, named[0].span, f"{listed}. {remedy}")


def _left_side(stage: Stage) -> str:
    return f"{stage.name}[{', '.join(axis.name for axis in stage.axes)}]"


def _circle(stages: Mapping[str, Stage], reads: Sequence[Dependence], sizes: Mapping[str, int]) -> list[Element]:
    """Returns elements of which each certainly reads the next, and the last the first; or none.

    It follows the reads that no data decides, from the corners of each stage.
    """
    queue = [
        (name, tuple(point[axis.name] for axis in stage.axes))
        for name, stage in stages.items()
        for point in islice(_points(stage.axes, sizes), _MOST_STARTS)
    ]
    graph: dict[Element, list[Element]] = {}
    left = _MOST_POINTS
    for element in queue:
        if element in graph or left <= 0:
            continue
        stage, graph[element] = stages[element[0]], []
        values = {**sizes, **{axis.name: at for axis, at in zip(stage.axes, element[1], strict=True)}}
        for point in islice(_points(stage.reduction.ranges if stage.reduction else (), values), _MOST_TERMS):
            for read in (read for read in reads if read.reader == stage.name):
                left -= 1
                graph[element] += _source(read, point)
        queue += graph[element]
    group = next((group for group in components(graph) if is_cycle(graph, group)), None)
    return shortest_cycle(graph, min(group, key=lambda x: (bool(stages[x[0]].host), x[1])))[:-1] if group else []


def _source(read: Dependence, point: Mapping[str, int]) -> list[Element]:
    """Returns the element that is read at a point, if it is certain that one is."""
    subscripts = [subscript for _, subscript in read.element]
    if any(expr.tensors or not expr.free <= point.keys() for expr in (*subscripts, *read.conditions)):
        return []
    if not evaluate(all_of(read.conditions), point):
        return []
    return [(read.source, tuple(int(evaluate(subscript, point)) for subscript in subscripts))]


def _points(loops: Sequence[Range], values: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yields some points of nested loops, near the ends of each, together with the given values."""
    if not loops:
        yield dict(values)
        return
    ends = loops[0].lo, loops[0].hi
    if not any(end.tensors or not end.free <= values.keys() for end in ends):
        span = range(*(int(evaluate(end, values)) for end in ends))
        for at in dict.fromkeys([*span[:_AT_EACH_END], *span[-_AT_EACH_END:]]):
            yield from _points(loops[1:], {**values, loops[0].name: at})
