"""The rule for sums down the columns beside work on whole rows, as in the gradient of a norm: one pass gives all.

A block walks down a band of rows. It has a few on the chip at a time, and carries its part of each column's sum.
"""

import math
from collections.abc import Collection, Iterator

from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import as_int, reads
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.dependences import Dependences
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import extent_of, reduced_ranges
from nautilus.schedule.rules.context import THREADS, is_plain
from nautilus.schedule.rules.sizes import Knob, next_power_of_two, round_up
from nautilus.schedule.schedule import make

_LONGEST_ROW = 1 << 14  # elements, whose sums still fit the registers of a block
_AT_A_TIME = 16 * THREADS  # elements of the rows that are on the chip together
_BLOCKS = Knob((1, 2, 3, 4, 6, 8), 2)  # for each multiprocessor
_LEAST_BAND = 8  # rows for each block, beside which storing and merging its sums costs little
_DEPTH = Knob((1, 2, 3, 4), 3)  # steps that are loaded ahead


def column_sums(problem: Problem, named: Collection[str], chooser: Chooser) -> Iterator[Directive]:
    """Fuses the sums down an output's columns into the kernel that reduces its rows."""
    algorithm, outputs = problem.algorithm, {tensor.name for tensor in problem.algorithm.outputs}
    maps = [x for x in algorithm.stages if x.name in outputs and not x.reduction and len(x.axes) > 1]
    lengths = [as_int(extent_of(axis)) or 0 for axis in maps[0].axes] if maps else []
    has_one_fixed_shape = len({x.axes for x in maps}) == 1 and all(lengths)
    if named or not has_one_fixed_shape:
        return
    graph = Dependences.as_written(algorithm)
    *others, root = sorted(maps, key=lambda stage: len(graph.ancestors(stage.name)))
    reductions = [stage for stage in algorithm.stages if stage.reduction]
    sums = [x for x in reductions if _is_of_columns(x, root)]
    rows = [x for x in reductions if any(x.name in graph.ancestors(y.name) for y in maps)]
    if any(root.name in graph.ancestors(x.name) or x in rows for x in sums):
        return
    if not (sums and rows) or len(sums) + len(rows) < len(reductions) or not all(_is_of_rows(x, root) for x in rows):
        return
    count, length, multiprocessors = math.prod(lengths[:-1]), lengths[-1], problem.target.multiprocessors
    if length > _LONGEST_ROW or count < _LEAST_BAND * multiprocessors or not chooser.fork(("twopass", "onepass"), True):
        return
    at_a_time = max(_AT_A_TIME // next_power_of_two(length), 1)
    blocks = chooser.pick(f"{root.name}.blocks", _BLOCKS.choices, _BLOCKS.default) * multiprocessors
    yield from _bands(root, lengths, max(blocks // math.prod(lengths[:-2]), 1), at_a_time)
    site, depth = Site(root.name, "step"), chooser.pick(f"{root.name}.depth", _DEPTH.choices, _DEPTH.default)
    yield from (make(stage.name, "compute_at", site) for stage in rows)
    for stage in others:
        yield make(stage.name, "compute_at" if stage.name in graph.ancestors(root.name) else "compute_with", site)
    yield from _beside(sums, site, outputs)
    for tensor in algorithm.inputs:
        if tensor.shape == tuple(axis.hi for axis in root.axes) and graph.uses_of(tensor.name):
            yield make(tensor.name, "cache", "shared", at=site, depth=depth, via="async")


def _beside(sums: list[Stage], site: Site, outputs: Collection[str]) -> Iterator[Directive]:
    """Has each block sum its own band of the columns, in parts that a later kernel merges."""
    for stage in sums:
        yield make(stage.name, "compute_with", site, merge="parts")
        if stage.name not in outputs:
            yield make(stage.name, "store_root")


def _is_of_columns(stage: Stage, root: Stage) -> bool:
    """Whether a stage reduces the root's columns, for the whole of it or for each of some leading indices."""
    return {*stage.indices} == {*root.axes} and root.axes[-1] in stage.axes and root.axes[-2] not in stage.axes


def _is_of_rows(stage: Stage, root: Stage) -> bool:
    """Whether a stage reduces each of the root's rows, with no operand that it shares between rows but a vector."""
    terms = reduced_ranges(stage)
    is_along = len(terms) == 1 and (terms[0].lo, terms[0].hi) == (root.axes[-1].lo, root.axes[-1].hi)
    return stage.axes == root.axes[:-1] and is_along and all(map(is_plain, reads(*stage.expressions)))


def _bands(root: Stage, lengths: list[int], bands: int, at_a_time: int) -> Iterator[Directive]:
    """Cuts the fastest index of the rows into so many bands, one for each block, and those into steps."""
    *outer, index = (axis.name for axis in root.axes[:-1])
    rows = round_up(math.ceil(lengths[-2] / bands), at_a_time)
    yield make(root.name, "split", index, rows // at_a_time, at_a_time, results=("band", "step", "row"))
    yield make(root.name, "bind", *outer, "band", to="block")
