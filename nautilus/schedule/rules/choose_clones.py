"""The rule for `clone_in`: which large products are computed again by each kernel that needs them.

A product of few terms takes less time to compute than to store and load. But consumers that sum over different axes of
it cannot share a kernel, unless one of them adds by atomics. So each group that can share one gets its own copy.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import Expr, Var, reads, substitute
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.dependences import Dependences
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.clones import cloned, maps_after
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.schedule import make

_MOST_TERMS = 2 * WIDEST_MATMUL  # with more, tensor cores take longer than a store and a load
_GROWTH = 2  # times the elements of its largest operand, from which on a product counts as large
_NEVER_STORED = 1 << 26  # elements; the search is not told that a larger product might be stored


@dataclass(frozen=True)
class _Consumer:
    """A reduction or an output that reads a product, through maps alone."""

    stage: Stage
    summed: frozenset[int]  # the product's axes that it sums over
    width: int  # its results for each element of the product's other axes
    is_plain: bool  # no axis of the product is partly summed, as grouped heads are


def clones(problem: Problem, named: Iterable[str], chooser: Chooser) -> Iterator[Directive]:
    """The copies of large products. One is left alone if the user has `named` it, or a stage on the way from it."""
    algorithm, named = problem.algorithm, set(named)
    for product in [stage for stage in algorithm.stages if _is_large_product(stage, problem)]:
        consumers = _consumers(product, algorithm, problem)
        sums = {consumer.summed for consumer in consumers if consumer.stage.reduction}
        is_needed = len(sums) > 1 or any(x.stage.reduction and not x.is_plain for x in consumers)
        if not is_needed or not named.isdisjoint(maps_after(product.name, algorithm)):
            continue
        if not chooser.fork(("kept", "cloned"), True, _elements(product.axes, problem) <= _NEVER_STORED):
            continue
        for group in _groups(consumers, algorithm):
            names = [consumer.stage.name for consumer in group]
            if not isinstance(result := cloned(algorithm, product.name, names), str) and result != algorithm:
                algorithm = result
                yield make(product.name, "clone_in", *names)


def _elements(indices: Iterable[Range], problem: Problem) -> int:
    return math.prod(problem.likely(extent_of(index)) for index in indices)


def _is_large_product(stage: Stage, problem: Problem) -> bool:
    reduction = stage.reduction
    if not reduction or reduction.kind != "sum" or _elements(reduction.hull, problem) > _MOST_TERMS:
        return False
    indices = (*stage.axes, *reduction.hull)
    operands = [_elements((x for x in indices if x.name in read.free), problem) for read in reads(stage.body)]
    is_output = any(tensor.name == stage.name for tensor in problem.algorithm.outputs)
    return len(operands) > 1 and not is_output and _elements(stage.axes, problem) >= _GROWTH * max(operands)


def _consumers(product: Stage, algorithm: Algorithm, problem: Problem) -> list[_Consumer]:
    chain, found = maps_after(product.name, algorithm), []
    subscripts = {product.name: tuple[Expr, ...](Var(axis.name) for axis in product.axes)}  # in each stage's indices
    stages = {stage.name: stage for stage in algorithm.stages}
    for stage in algorithm.stages:
        read = next((read for read in reads(*stage.expressions) if read.tensor in chain), None)
        if read is None:
            continue
        values = {axis.name: at for axis, at in zip(stages[read.tensor].axes, read.args, strict=True)}
        own = subscripts[stage.name] = tuple(substitute(at, values) for at in subscripts[read.tensor])
        if stage.name not in chain:
            terms = {index.name for index in stage.reduction.hull} if stage.reduction else set()
            summed = frozenset(number for number, at in enumerate(own) if not at.free.isdisjoint(terms))
            width = _elements((x for x in stage.axes if all(x.name not in at.free for at in own)), problem)
            is_plain = not any(len(at.free) > 1 and not at.free.isdisjoint(terms) for at in own)
            found.append(_Consumer(stage, summed, width, is_plain))
    return found


def _groups(consumers: Sequence[_Consumer], algorithm: Algorithm) -> list[list[_Consumer]]:
    """Parts the consumers into groups that can each advance in one loop, with all their accumulators in registers."""
    graph, reductions = Dependences.as_written(algorithm), {stage.name for stage in algorithm.stages if stage.reduction}

    def may_join(consumer: _Consumer, group: list[_Consumer]) -> bool:
        names = {other.stage.name for other in group}
        between = {x for name in names for x in graph.between(name, consumer.stage.name)}
        widths = [other.width for other in (*group, consumer) if other.width > 1]
        fits = len(widths) <= 1 or (len(set(widths)) == 1 and sum(widths) <= WIDEST_MATMUL)
        return consumer.summed == group[0].summed and fits and reductions.isdisjoint(between - names)

    groups: list[list[_Consumer]] = []
    for consumer in consumers:
        if group := next((group for group in groups if may_join(consumer, group)), None):
            group.append(consumer)
        else:
            groups.append([consumer])
    return groups
