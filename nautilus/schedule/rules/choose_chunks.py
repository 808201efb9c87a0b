"""The rule for loops around launches: a huge product that must be stored is made and used a chunk at a time."""

import math
from collections.abc import Collection, Iterator

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import Var, as_int
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import Level
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.dependences import Dependences
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.clones import maps_after
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rules.large_products import Consumer, consumers_of, elements, is_large_product
from nautilus.schedule.rules.sizes import Knob, round_up
from nautilus.schedule.schedule import make

_CHUNK = Knob(tuple(1 << power for power in range(25, 30)), 1 << 28)  # elements; each then takes about a millisecond
_WHOLE_TILES = 4 * WIDEST_MATMUL  # a chunk's length is a multiple of this


def chunks(problem: Problem, named: Collection[str], chooser: Chooser) -> Iterator[Directive]:
    """Walks the first huge product along one axis, if several matmuls read it that cannot share a kernel."""
    if named:
        return
    for product in (stage for stage in problem.algorithm.stages if is_large_product(stage, problem)):
        consumers, size = consumers_of(product, problem), elements(product.axes, problem)
        if size <= 2 * _CHUNK.default or len({consumer.summed for consumer in consumers}) <= 1:
            continue
        if (stored := _stored_maps(product, consumers, problem)) and (found := _axis(product, consumers, problem)):
            root, index, length = found
            each = chooser.pick(f"{root}.launched", _CHUNK.choices, _CHUNK.default) * length // size
            each = round_up(length // math.ceil(length / max(each, 1)), _WHOLE_TILES)  # so that all are about as long
            yield make(root, "split", index, each, results=("chunk", f"{index}_in_chunk"))
            yield make(root, "bind", "chunk", to=Level.LAUNCH.value)
            for name in (*stored, *(x.stage.name for x in consumers if x.stage.name != root)):
                yield make(name, "compute_at", Site(root, "chunk"))
            return


def _stored_maps(product: Stage, consumers: list[Consumer], problem: Problem) -> list[str]:
    """The stages, of the product and the maps after it, that the consumers read; none if one consumer needs another."""
    graph, chain = Dependences.as_written(problem.algorithm), maps_after(product.name, problem.algorithm)
    names = {consumer.stage.name for consumer in consumers}
    read = {use.read.tensor for name in names for use in graph.uses_by(name)} & chain
    are_apart = all(names.isdisjoint(graph.ancestors(name)) for name in names)
    return sorted(read) if are_apart else []


def _axis(product: Stage, consumers: list[Consumer], problem: Problem) -> tuple[str, str, int] | None:
    """Picks the axis to walk: one that a single consumer sums over, whose totals should be small.

    Gives that consumer, which owns the loop, its index for the axis, and the length.
    """
    for root in sorted(consumers, key=lambda consumer: elements(consumer.stage.axes, problem)):
        for at in sorted(root.summed):
            subscript, length = root.subscripts[at], as_int(extent_of(product.axes[at]))
            index = next((x for x in root.stage.indices if Var(x.name) is subscript), None)
            others = (x for x in consumers if x is not root)
            if index and length and all(x.subscripts[at] is subscript and index in x.stage.axes for x in others):
                return root.stage.name, index.name, length
    return None
