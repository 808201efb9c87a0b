"""Which stages are substituted into their readers."""

import math
from collections.abc import Collection
from itertools import permutations

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import Var, as_int, nodes
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.dependences import Dependences, Use
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.computation import extent_of, factors

_REPEATED = 48  # operations that inlining may add, by repeating a stage for each of its reads
_BETWEEN = 128  # operations in a map between reductions, which each of its readers repeats
_REUSED = 1024  # products with each element
_LARGEST = 2000  # operations in a stage, beyond which nothing more is inlined into it


def anchors(algorithm: Algorithm, graph: Dependences) -> set[str]:
    """Maps that join a product and a sibling over the same range, and whose readers have another shape.

    The two share a loop only if the map has a kernel of its own.
    """
    stages = {stage.name: stage for stage in algorithm.stages}

    def are_siblings(a: Stage, b: Stage) -> bool:
        ranges = [[(r.lo, r.hi) for r in stage.reduction.hull] if stage.reduction else None for stage in (a, b)]
        if not ranges[0] or ranges[0] != ranges[1] or len(graph.uses_by(a.name)) < 2 or len(a.axes) < 2:
            return False
        ours, theirs = graph.ancestors(a.name), graph.ancestors(b.name)
        common = ours & theirs if len(a.axes) == len(b.axes) else ours & theirs & stages.keys()
        return bool(common) and a.name not in theirs and b.name not in ours

    def is_reshaped(use: Use) -> bool:
        return bool(stages[use.reader].reduction) or not all(isinstance(x, Var) for x in use.read.args)

    return {
        name
        for name, stage in stages.items()
        for sources in [{use.read.tensor for use in graph.uses_by(name)} & stages.keys()]
        if not stage.reduction and any(are_siblings(stages[a], stages[b]) for a, b in permutations(sources, 2))
        if any(map(is_reshaped, graph.uses_of(name)))
    }


def stored_operands(algorithm: Algorithm, graph: Dependences, free: Collection[str], chooser: Chooser) -> set[str]:
    """Maps whose every element goes into so many products that they are better computed once, in a kernel before."""
    stages, found = {stage.name: stage for stage in algorithm.stages}, set[str]()

    def reuse(use: Use) -> int:
        reader = stages[use.reader]
        if not reader.reduction or use.read not in map(plain_read, factors(reader.body)):
            return 0
        others = (as_int(extent_of(axis)) or UNKNOWN_EXTENT for axis in reader.axes if axis.name not in use.read.free)
        return math.prod(others) * (not use.read.free.isdisjoint(axis.name for axis in reader.axes))

    for name in (name for name in stages if name in free and not stages[name].reduction):
        least = min(map(reuse, graph.uses_of(name)), default=0) * (plain_read(stages[name].body) is None)
        if least > WIDEST_MATMUL and chooser.fork(("computed", "stored"), least >= _REUSED):
            found.add(name)
    return found


def _taps(use: Use, reader: Stage) -> int:
    """How many results of a window each element that this reads goes into."""
    axes = {axis.name for axis in reader.axes}
    shifting = {name for subscript in use.read.args if not subscript.free.isdisjoint(axes) for name in subscript.free}
    ranges = [index for index in reader.reduction.hull if index.name in shifting] if reader.reduction else []
    is_strided = any(abs(step) > 1 for subscript in use.read.args for step in linear(subscript).terms.values())
    return 1 if is_strided else math.prod(as_int(extent_of(index)) or 1 for index in ranges)


def stages_to_inline(
    algorithm: Algorithm, graph: Dependences, given: Collection[str], free: Collection[str]
) -> list[str]:
    """Those `given`, and of the `free` ones the cheap, and those that stand between reductions, which may then roll."""
    stages = {stage.name: stage for stage in algorithm.stages}
    sizes: dict[str, int] = {}
    spreading: set[str] = set()  # maps that spread the result of a reduction over a row
    for name, stage in stages.items():
        read = [use.read for use in graph.uses_by(name) if use.read.tensor in stages]
        size = sum(1 for _ in nodes(stage.body)) + sum(sizes.get(x.tensor, 0) for x in read)
        uses = graph.uses_of(name)
        if any(x.tensor in spreading or (stages[x.tensor].reduction and len(x.args) < len(stage.axes)) for x in read):
            spreading.add(name)
        is_between = name in spreading and len({use.reader for use in uses}) == len(uses) and size <= _BETWEEN
        is_cheap = (
            is_between or size * (sum(_taps(use, stages[use.reader]) for use in uses) - 1) <= _REPEATED
        ) and size <= _LARGEST
        if name in given or (name in free and not stage.reduction and is_cheap):
            sizes[name] = size
    return list(sizes)
