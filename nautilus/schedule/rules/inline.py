"""Which maps are cheap enough to be inlined, and which a matmul needs in a kernel of their own."""

import math
from collections.abc import Collection, Mapping
from itertools import permutations

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.builtins import RANDOM_FUNCTIONS, REAL_FUNCTIONS
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, nodes, reads
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.dependences import Dependences, Use
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.computation import extent_of, factors
from nautilus.schedule.rewrite.mask_bounds import without_shortcuts
from nautilus.schedule.rewrite.tables import TiledStage, is_map

_COSTLY = frozenset({*REAL_FUNCTIONS, *RANDOM_FUNCTIONS, "pow", "atan2"} - {"sqrt", "rsqrt"})  # the hardware has roots
_MOST_REPEATED = 48  # operations that inlining may add for each result: about what a load from memory hides
_MOST_BETWEEN = 128  # operations in a map between reductions. Its consumers repeat more, since they may then roll
_MOST_INLINED = 2000  # operations in a stage, beyond which it is not inlined: that bounds the time to compile
#: Uses of each element of an operand from which storing it is the first guess: four tiles would each compute it.
_OFTEN_REUSED = 4 * WIDEST_MATMUL


def has_costly_function(value: Expr) -> bool:
    """Whether an expression calls a function that takes tens of instructions, or the special function unit."""
    return any(isinstance(node, Op) and node.name in _COSTLY for node in nodes(value))


def anchors(algorithm: Algorithm, graph: Dependences) -> set[str]:
    """Finds the maps that join a matmul and a sibling over the same range, and whose consumers have another shape.

    The two reductions share a loop only if the map is the root of a kernel.
    """
    stages = {stage.name: stage for stage in algorithm.stages}

    def joins_siblings(name: str) -> bool:
        sources = {use.read.tensor for use in graph.uses_by(name)} & stages.keys()
        return any(_are_siblings(stages[a], stages[b], stages.keys(), graph) for a, b in permutations(sources, 2))

    def is_reshaped(use: Use) -> bool:
        return bool(stages[use.reader].reduction) or not all(isinstance(x, Var) for x in use.read.args)

    maps = (name for name, stage in stages.items() if not stage.reduction)
    return {name for name in maps if joins_siblings(name) and any(map(is_reshaped, graph.uses_of(name)))}


def _are_siblings(a: Stage, b: Stage, stages: Collection[str], graph: Dependences) -> bool:
    """Whether `a` may be a matmul, and `b` reduces over the same range from a common source, with no path between."""
    has_two_operands_and_sides = len(graph.uses_by(a.name)) > 1 and len(a.axes) > 1
    if not (a.reduction and b.reduction and has_two_operands_and_sides):
        return False
    if [(x.lo, x.hi) for x in a.reduction.hull] != [(x.lo, x.hi) for x in b.reduction.hull]:
        return False
    ours, theirs = graph.ancestors(a.name), graph.ancestors(b.name)
    common = ours & theirs if len(a.axes) == len(b.axes) else (ours & theirs).intersection(stages)
    return bool(common) and a.name not in theirs and b.name not in ours


def stored_operands(algorithm: Algorithm, graph: Dependences, free: Collection[str], chooser: Chooser) -> set[str]:
    """Finds the maps whose every element goes into so many products that they are better computed once, beforehand.

    Where several tiles of a matmul would each compute one, that is the fork `computed` or `stored`.
    """
    stages, found = {stage.name: stage for stage in algorithm.stages}, set[str]()
    for name, stage in stages.items():
        if name not in free or stage.reduction or (plain_read(stage.body) and len(stage.tensors) == 1):
            continue
        reuse = min((_reuse(use.read, stages[use.reader]) for use in graph.uses_of(name)), default=0)
        pays = reuse >= _OFTEN_REUSED or isinstance(stage, TiledStage)  # TMA cannot gather rows
        if reuse > WIDEST_MATMUL and chooser.fork(("computed", "stored"), pays):
            found.add(name)
    return found


def _reuse(read: Read, reader: Stage) -> int:
    """How many results of a matmul each element of an operand goes into; 0 for any other read."""
    is_factor = reader.reduction and read in map(plain_read, factors(reader.body))
    if not is_factor or read.free.isdisjoint(axis.name for axis in reader.axes):
        return 0
    return math.prod(as_int(extent_of(axis)) or UNKNOWN_EXTENT for axis in reader.axes if axis.name not in read.free)


def stages_to_inline(
    algorithm: Algorithm, graph: Dependences, given: Collection[str], free: Collection[str]
) -> list[str]:
    """Lists those `given`, and the `free` maps that are cheap to repeat or that stand between two reductions."""
    stages = {stage.name: stage for stage in algorithm.stages}
    sizes: dict[str, int] = {}  # the operations in each inlined stage, with those that are inlined into it
    spreading, private = _spreading_maps(stages, graph), _private_maps(stages, graph, free)
    drawn = _random_masks(stages)

    def is_cheap_map(stage: Stage, size: int) -> bool:
        if not is_map(stage) or _is_shared_function(stage, graph, stages, spreading):
            return False
        uses = graph.uses_of(stage.name)
        is_drawn_again = (
            size <= _MOST_INLINED and stage.name in drawn and all(_taps(x.read, stages[x.reader]) == 1 for x in uses)
        )
        return is_drawn_again or _is_cheap(size, uses, stages, stage.name in spreading)

    for name, stage in stages.items():
        size = sum(1 for _ in nodes(without_shortcuts(stage.body)))
        size += sum(sizes.get(use.read.tensor, 0) for use in graph.uses_by(name))
        is_free_to_repeat = name in private and size <= _MOST_INLINED
        if name in given or is_free_to_repeat or (name in free and is_cheap_map(stage, size)):
            sizes[name] = size
    return list(sizes)


def _random_masks(stages: Mapping[str, Stage]) -> set[str]:
    """The maps that follow from uniform numbers and their seeds alone. They are cheaper to draw again than to store."""
    found: set[str] = set()
    for name, stage in stages.items():
        functions = {node.name for node in nodes(stage.body) if isinstance(node, Op)} & _COSTLY
        is_drawn = functions == {"uniform"} or (not functions and not stage.body.tensors.isdisjoint(found))
        if is_drawn and is_map(stage) and all(read.tensor in found or not read.free for read in reads(stage.body)):
            found.add(name)
    return found


def _is_shared_function(
    stage: Stage, graph: Dependences, stages: Mapping[str, Stage], spreading: Collection[str]
) -> bool:
    """Whether a map takes an exponential or the like of each result of a matmul, for several later matmuls."""
    if len(graph.consumers(stage.name)) <= 1 or stage.name in spreading or not has_costly_function(stage.body):
        return False
    sources = (stages[name] for name in graph.ancestors(stage.name) if name in stages)
    later = [other for other in stages.values() if other.reduction and stage.name in graph.ancestors(other.name)]
    is_epilogue = any(source.reduction and len(source.axes) == len(stage.axes) for source in sources)
    return is_epilogue and len(later) > 1 and all(len(graph.uses_by(other.name)) > 1 for other in later)


def _private_maps(stages: Mapping[str, Stage], graph: Dependences, free: Collection[str]) -> set[str]:
    """The `free` maps that only one later map needs, element for element, by however many ways.

    Inlined there, their copies are one expression, which is computed once.
    """
    sinks: dict[str, str] = {}
    for name, stage in reversed(list(stages.items())):
        uses = graph.uses_of(name)
        readers = {sinks.get(use.reader, use.reader) for use in uses}
        if name in free and is_map(stage) and len(readers) == 1 and all(_is_in_place(x, stages) for x in uses):
            sinks[name] = readers.pop()
    return set(sinks)


def _is_in_place(use: Use, stages: Mapping[str, Stage]) -> bool:
    reader = stages[use.reader]
    return not reader.reduction and not use.clamped and use.read.args == tuple(Var(axis.name) for axis in reader.axes)


def _spreading_maps(stages: Mapping[str, Stage], graph: Dependences) -> set[str]:
    """The stages that spread the result of a reduction over a row, as `X[i, j] - Top[i]` does, and all after them."""
    found: set[str] = set()
    for name, stage in stages.items():
        read = [use.read for use in graph.uses_by(name) if use.read.tensor in stages]
        if any(x.tensor in found or (stages[x.tensor].reduction and len(x.args) < len(stage.axes)) for x in read):
            found.add(name)
    return found


def _is_cheap(size: int, uses: list[Use], stages: Mapping[str, Stage], is_spreading: bool) -> bool:
    """Whether a map of so many operations may be computed again for each of its uses."""
    is_read_once_by_each = len({use.reader for use in uses}) == len(uses)
    if is_spreading and is_read_once_by_each and size <= _MOST_BETWEEN:
        return True
    repeats = sum(_taps(use.read, stages[use.reader]) for use in uses) - 1
    return size * repeats <= _MOST_REPEATED and size <= _MOST_INLINED


def _taps(read: Read, reader: Stage) -> int:
    """How many results of a sliding window each element that it reads goes into; 1 for any other read."""
    is_strided = any(abs(step) > 1 for subscript in read.args for step in linear(subscript).terms.values())
    if is_strided or not reader.reduction:
        return 1
    axes = {axis.name for axis in reader.axes}
    shifting = frozenset().union(*(subscript.free for subscript in read.args if subscript.free & axes))
    return math.prod(as_int(extent_of(index)) or 1 for index in reader.reduction.hull if index.name in shifting)
