"""Finds the products that are far larger than their operands, such as scores and logits, and what consumes them."""

from collections.abc import Iterable
from dataclasses import dataclass

from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.expr import Expr, Var, reads, substitute
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.clones import maps_after
from nautilus.schedule.rewrite.computation import extent_of

_GROWTH = 2  # times the elements of its largest operand, from which on a product counts as large


@dataclass(frozen=True)
class Consumer:
    """A reduction or an output that reads a product, through maps alone."""

    stage: Stage
    summed: frozenset[int]  # the product's axes that it sums over
    subscripts: tuple[Expr, ...]  # of the product, in its own indices
    width: int  # its results for each element of the product's other axes
    is_plain: bool  # no axis of the product is partly summed, as grouped heads are


def elements(indices: Iterable[Range], problem: Problem) -> int:
    """Estimates the number of points along some indices."""
    return problem.likely_size(map(extent_of, indices))


def is_large_product(stage: Stage, problem: Problem) -> bool:
    """Whether a stage is a sum of products that has far more elements than its operands, and is no output."""
    if not stage.reduction or stage.reduction.kind != "sum":
        return False
    indices = stage.indices
    operands = [elements((x for x in indices if x.name in read.free), problem) for read in reads(stage.body)]
    is_output = any(tensor.name == stage.name for tensor in problem.algorithm.outputs)
    return len(operands) > 1 and not is_output and elements(stage.axes, problem) >= _GROWTH * max(operands)


def consumers_of(product: Stage, problem: Problem) -> list[Consumer]:
    """The reductions and outputs that read a product, directly or through maps."""
    algorithm, found = problem.algorithm, []
    chain = maps_after(product.name, algorithm)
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
            width = elements((x for x in stage.axes if all(x.name not in at.free for at in own)), problem)
            is_plain = not any(len(at.free) > 1 and not at.free.isdisjoint(terms) for at in own)
            found.append(Consumer(stage, summed, own, width, is_plain))
    return found
