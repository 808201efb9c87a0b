"""The rule for `clone_in`: which large products are computed again by each kernel that needs them.

A product of few terms takes less time to compute than to store and load. But consumers that sum over different axes of
it cannot share a kernel, unless one of them adds by atomics. So each group that can share one gets its own copy.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import reads
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.dependences import Dependences
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.clones import cloned, maps_after
from nautilus.schedule.rewrite.computation import reduced_ranges
from nautilus.schedule.rules.context import is_gather
from nautilus.schedule.rules.large_products import Consumer, consumers_of, elements, is_large_product
from nautilus.schedule.schedule import make

_MOST_TERMS = 2 * WIDEST_MATMUL  # with more, tensor cores take longer than a store and a load
_FEW = 64  # a stage with so many times fewer points than a product needs only a small part of it
_NEVER_STORED = 1 << 26  # elements; the search is not told that a larger product might be stored


def clones(problem: Problem, named: Collection[str], chooser: Chooser) -> Iterator[Directive]:
    """Yields `clone_in` for large products, unless the user has `named` the product or a map after it."""
    algorithm, named = problem.algorithm, set(named)
    for product in [stage for stage in algorithm.stages if is_large_product(stage, problem)]:
        if not named.isdisjoint(maps_after(product.name, algorithm)):
            continue
        for choose in (_gathering, _unable_to_share):
            for names in choose(product, replace(problem, algorithm=algorithm), chooser):
                if not isinstance(result := cloned(algorithm, product.name, names), str) and result != algorithm:
                    algorithm = result
                    yield make(product.name, "clone_in", *names)
    if algorithm == problem.algorithm:
        return
    for name in sorted(_side_sums(problem) - named):
        yield make(name, "compute_root")  # inside a later sum, it would have no tile for its products


def _side_sums(problem: Problem) -> set[str]:
    """The sums along rows of a large product that no other of its consumers needs, as for the gradient of a scale."""
    graph, found = Dependences.as_written(problem.algorithm), set[str]()
    for product in (stage for stage in problem.algorithm.stages if is_large_product(stage, problem)):
        consumers = consumers_of(product, problem)
        needed = {name for consumer in consumers for name in graph.ancestors(consumer.stage.name)}
        if any(consumer.width > 1 for consumer in consumers):
            found |= {x.stage.name for x in consumers if x.width == 1 and len(x.summed) == 1} - needed
    return {name for name in found if graph.consumers(name)}


def _gathering(product: Stage, problem: Problem, _: Chooser) -> list[list[str]]:
    """The stages that pick a few elements of a product, as a loss picks the logit of each label."""
    algorithm, chain = problem.algorithm, maps_after(product.name, problem.algorithm)
    few = (x for x in algorithm.stages if _FEW * elements(x.indices, problem) <= elements(product.axes, problem))
    return [[x.name] for x in few if any(read.tensor in chain and is_gather(read) for read in reads(x.body))]


def _unable_to_share(product: Stage, problem: Problem, chooser: Chooser) -> list[list[str]]:
    """The groups of a shallow product's consumers, if they cannot all share one kernel."""
    consumers = consumers_of(product, problem) if any(x.name == product.name for x in problem.algorithm.stages) else []
    sums = {consumer.summed for consumer in consumers if consumer.stage.reduction}
    is_needed = len(sums) > 1 or any(x.stage.reduction and not x.is_plain for x in consumers)
    if not is_needed or elements(reduced_ranges(product), problem) > _MOST_TERMS:
        return []
    if not chooser.fork(("kept", "cloned"), True, elements(product.axes, problem) <= _NEVER_STORED):
        return []
    return [[consumer.stage.name for consumer in group] for group in _groups(consumers, problem)]


def _groups(consumers: Sequence[Consumer], problem: Problem) -> list[list[Consumer]]:
    """Parts the consumers into groups that can each advance in one loop, with all their accumulators in registers."""
    algorithm, apart = problem.algorithm, _side_sums(problem)
    graph, reductions = Dependences.as_written(algorithm), {stage.name for stage in algorithm.stages if stage.reduction}

    def may_join(consumer: Consumer, group: list[Consumer]) -> bool:
        names = {other.stage.name for other in group}
        between = {x for name in names for x in graph.between(name, consumer.stage.name)}
        widths = [other.width for other in (*group, consumer) if other.width > 1]
        fits = len(widths) <= 1 or (len(set(widths)) == 1 and sum(widths) <= WIDEST_MATMUL)
        fits &= apart.isdisjoint([consumer.stage.name, *names])
        return consumer.summed == group[0].summed and fits and reductions.isdisjoint(between - names)

    groups: list[list[Consumer]] = []
    for consumer in consumers:
        if group := next((group for group in groups if may_join(consumer, group)), None):
            group.append(consumer)
        else:
            groups.append([consumer])
    return groups
