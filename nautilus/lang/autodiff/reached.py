"""Which points of a stage a gradient reaches.

A term that a condition leaves out gets no gradient, even if its slope is NaN. A stage that only such terms read must
get none either, rather than 0 times its slope. So each gradient of a stage comes with the condition that it is there.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import networkx as nx
import numpy as np

from nautilus.lang.autodiff.chain_rule import Conditions
from nautilus.lang.ir.algorithm import Range, Reduction
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import TRUE, Expr, all_of, as_int, conjuncts
from nautilus.lang.sema.operators import logic

_MOST_TRIED = 2**22  # points, to see whether a condition on indices always holds somewhere


def somewhere(
    where: Expr, loops: Sequence[Range], axes: Sequence[Range], stage: Callable[[Sequence[Range], Reduction], Expr]
) -> Conditions:
    """Conditions on the axes, under which `where` holds at some point of the loops. `stage` computes an `any`."""
    names = {loop.name for loop in loops}
    tests = conjuncts(where)
    ties = nx.Graph()
    for test in tests:
        nx.add_path(ties, sorted(test.free & names))
    found = [test for test in tests if test.free.isdisjoint(names)]
    outer = tuple(found)
    for group in nx.connected_components(ties):
        own = [test for test in tests if not test.free.isdisjoint(group)]
        if any(test.tensors for test in own):  # its reads may rely on the other conditions
            return (*outer, _any(where, loops, axes, stage))
        inner = [loop for loop in loops if loop.name in group]
        if not _always_somewhere(all_of(own), inner, axes):
            found.append(_any(all_of(own), inner, axes, stage))
    return tuple(found)


def _any(
    where: Expr, loops: Sequence[Range], axes: Sequence[Range], stage: Callable[[Sequence[Range], Reduction], Expr]
) -> Expr:
    used = tuple(loop for loop in loops if loop.name in where.free)
    return stage([axis for axis in axes if axis.name in where.free], Reduction("any", used, where))


def _always_somewhere(where: Expr, loops: Sequence[Range], axes: Sequence[Range]) -> bool:
    indices = [*(axis for axis in axes if axis.name in where.free), *loops]
    ends = [(as_int(index.lo), as_int(index.hi)) for index in indices]
    spans = [range(lo, hi) for lo, hi in ends if lo is not None and hi is not None]
    is_known = len(spans) == len(indices) and where.free <= {index.name for index in indices}
    if not is_known or math.prod(map(len, spans)) > _MOST_TRIED:
        return False
    grid = np.ix_(*(np.arange(span.start, span.stop) for span in spans))
    holds = evaluate(where, {index.name: values for index, values in zip(indices, grid, strict=True)})
    return bool(np.broadcast_to(holds, tuple(map(len, spans))).any(tuple(range(-len(loops), 0))).all())


def either(ways: Sequence[Conditions]) -> Conditions:
    """Conditions that hold where all those of one of the ways do."""
    needed: list[Conditions] = []
    for way in sorted(ways, key=len):
        if not any(set(other) <= set(way) for other in needed):
            needed.append(way)
    if len(needed) == 1:
        return needed[0]
    found = reduce(lambda a, b: logic("or", a, b), map(all_of, needed))
    return () if found is TRUE else (found,)
