"""The rules for tiles that data selects: `segment` for operands that rows choose, and `skip` for masks from data."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.builtins import RANDOM_FUNCTIONS
from nautilus.lang.ir.expr import Expr, Op, Read, Var, nodes, reads
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.holes import Chooser
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.computation import extent_of, regions_of
from nautilus.schedule.rewrite.inlined_gathers import with_gathers_inlined
from nautilus.schedule.rewrite.segments import followers
from nautilus.schedule.rewrite.selectors import ByOffsets, Selection, selections
from nautilus.schedule.rewrite.tables import is_map
from nautilus.schedule.rewrite.tile_lists import DataMask, data_mask
from nautilus.schedule.rules.large_products import elements
from nautilus.schedule.rules.sizes import next_power_of_two
from nautilus.schedule.schedule import make

_SEGMENTS = (8, 16, 32, 64, 128, 256)  # rows of a tile
_USUAL_SEGMENT = 128  # the most in a first guess: each group leaves half a tile empty
_WORTH_TABLES = 1 << 24  # multiplications, which take about as long as the launches that make the tables
_SKIPPED = (64, 128, 256)  # the sides of a tile that can be skipped
_WORTH_LISTS = 1 << 24  # points of a mask, over all heads
_TERMS_A_MASK = 1 << 10  # the least terms for each element of a stored mask, to pay for two more passes over it
_LEAST_TILES = 4  # along both sides of a mask


def segments(problem: Problem, named: Collection[str], chooser: Chooser) -> Iterator[Directive]:
    """`segment` for each selector, if the user has left all its sums alone."""
    if problem.algorithm.is_fallback:
        return
    problem = _as_seen(problem, named)
    for name in [stage.name for stage in problem.algorithm.stages if stage.reduction]:
        stage = next((stage for stage in problem.algorithm.stages if stage.name == name), None)
        selection = stage and next(selections(stage, regions_of(problem.algorithm)), None)
        if stage and selection and _takes_segments(stage, selection, problem, named, chooser):
            rows = problem.likely_size(selection.selector.extents) // problem.likely(selection.selector.groups)
            usual = min(max(next_power_of_two(2 * rows), _SEGMENTS[1]), _USUAL_SEGMENT)
            size = chooser.pick(f"{name}.segment", _SEGMENTS, usual)
            yield (directive := make(name, "segment", size, *selection.rows))
            problem = restructured(problem, [directive])


def _takes_segments(
    stage: Stage, selection: Selection, problem: Problem, named: Collection[str], chooser: Chooser
) -> bool:
    sums = followers(problem.algorithm, selection.selector)
    if any(x.name in sums and not {x.name, x.host}.isdisjoint(named) for x in problem.algorithm.stages):
        return False
    rows, groups = problem.likely_size(selection.selector.extents), problem.likely(selection.selector.groups)
    is_shared = bool(selection.group) or isinstance(selection.selector, ByOffsets) or rows > groups
    is_large = elements(stage.indices, problem) >= _WORTH_TABLES
    return chooser.fork(("gathered", "segmented"), is_large and is_shared, is_large)


def _as_seen(problem: Problem, named: Collection[str]) -> Problem:
    """The problem as `segment` and `skip` see it.

    If inlining would drop a stage that the user names, it has no stages, so that neither is chosen.
    """
    algorithm = with_gathers_inlined(problem.algorithm)
    gone = {stage.name for stage in problem.algorithm.stages} - {stage.name for stage in algorithm.stages}
    return replace(problem, algorithm=algorithm if gone.isdisjoint(named) else replace(algorithm, stages=()))


def skips(problem: Problem, named: Collection[str], chooser: Chooser) -> Iterator[Directive]:
    """`skip` for each mask from data over which a matmul runs."""
    problem = _as_seen(problem, named)
    for name in [stage.name for stage in problem.algorithm.stages if stage.reduction]:
        stages = {stage.name: stage for stage in problem.algorithm.stages}
        stage = stages[name]
        mask = data_mask(stage, stages) if {name, stage.host}.isdisjoint(named) else None
        if mask is None or not any(_needs_a_list(test, stages) for test in mask.tests):
            continue
        if _is_worth_lists(stage, mask, problem) and chooser.fork(("unlisted", "listed"), True, is_worth=False):
            size = chooser.pick(f"{name}.skip", _SKIPPED, _SKIPPED[1])
            yield (directive := make(name, "skip", size, mask.row, mask.term))
            problem = restructured(problem, [directive])


def _needs_a_list(test: Expr, stages: Mapping[str, Stage]) -> bool:
    """Whether a test follows data, or a pattern that repeats, also through the maps that it names.

    Loops are trimmed without a list to one that only compares indices. And a random one leaves no tile empty.
    """
    parts = list(_through_maps(test, stages))
    names = {node.name for node in parts if isinstance(node, Op)}
    reads_data = any(isinstance(x, Read) and not (x.tensor in stages and is_map(stages[x.tensor])) for x in parts)
    return (reads_data or "mod" in names) and names.isdisjoint(RANDOM_FUNCTIONS)


def _through_maps(expr: Expr, stages: Mapping[str, Stage]) -> Iterator[Expr]:
    """The nodes of an expression, and of the maps that it reaches through maps alone."""
    waiting, seen = [expr], set[str]()
    while waiting:
        yield from nodes(current := waiting.pop())
        waiting += [stages[name].body for name in current.tensors - seen if name in stages and is_map(stages[name])]
        seen |= current.tensors


def _is_worth_lists(stage: Stage, mask: DataMask, problem: Problem) -> bool:
    """Whether a large sum has an operand for its terms that the rows share. Sparse rows have none."""
    sides = [problem.likely(index.hi) for index in mask.indices if index.name in (mask.row, mask.term)]
    along_terms = [read for read in reads(stage.body) if mask.term in read.free]
    is_product = {mask.row in read.free for read in along_terms} == {True, False}
    stored = (read for read in reads(*mask.tests) if {Var(mask.row), Var(mask.term)} <= {*read.args})
    lengths = {index.name: problem.likely(extent_of(index)) for index in stage.indices}
    largest = max((math.prod(lengths.get(name, 1) for name in read.free) for read in stored), default=0)
    if elements(stage.indices, problem) < _TERMS_A_MASK * largest:
        return False
    return is_product and min(sides) >= _LEAST_TILES * _SKIPPED[1] and elements(stage.indices, problem) >= _WORTH_LISTS
