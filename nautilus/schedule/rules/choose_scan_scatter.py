"""The rules for scans and scatters."""

import math
from collections.abc import Collection, Iterator

from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import extent_of, size_ranges
from nautilus.schedule.rewrite.order import after_inlining
from nautilus.schedule.rewrite.scan_scatter import as_scan, as_scatter, depends_on_order, scatter_subscripts
from nautilus.schedule.schedule import make

_SHORT = 8  # results along an index, up to which each may as well go through all the terms


def linear_forms(problem: Problem, inlined: Collection[str], free: Collection[str]) -> Iterator[Directive]:
    """For each of the `free` stages that is a scan or a scatter, the directive that says so."""
    sizes = Ranges(size_ranges(problem.algorithm))
    for name, stage in after_inlining(problem.algorithm, frozenset(inlined)).items():
        if name not in free or stage.reduction is None:
            continue
        lengths = {axis.name: sizes.bounds(extent_of(axis))[1] for axis in stage.axes}
        targets = [index for index, (_, value) in scatter_subscripts(stage).items() if value.tensors]
        is_worth_it = math.prod(lengths[index] for index in targets) > _SHORT
        is_allowed = not (problem.deterministic and depends_on_order(stage.reduction))
        if is_worth_it and is_allowed and not isinstance(as_scatter(stage, targets, sizes), str):
            yield make(name, "scatter", *targets)
        elif scans := [x for x in lengths if lengths[x] > _SHORT and not isinstance(as_scan(stage, x, sizes), str)]:
            yield make(name, "scan", scans[0])
