"""The rules for the directives that rewrite a reduction: balance, phases, scan and scatter.

They apply only to stages that the user has left alone.
"""

import math
from collections.abc import Collection, Iterable, Iterator

from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Algorithm, Reduction, Stage
from nautilus.lang.ir.expr import as_int
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING
from nautilus.schedule.holes import Chooser
from nautilus.schedule.problem import UNKNOWN_EXTENT, Problem
from nautilus.schedule.rewrite.balance import row_axis
from nautilus.schedule.rewrite.computation import Computation, extent_of, size_ranges
from nautilus.schedule.rewrite.order import after_inlining
from nautilus.schedule.rewrite.polyphase import phases_of
from nautilus.schedule.rewrite.scan_scatter import as_scan, as_scatter, depends_on_order, scatter_subscripts
from nautilus.schedule.rules.sizes import Knob
from nautilus.schedule.schedule import make, site_of, subject

#: Forks whose worth depends on the data, so that only a measurement can favour them.
BLIND_FORKS = ("unbalanced",)
_WORTH_BALANCING = 1 << 16  # terms in all, from which on one row could hold up the rest
_ALL_I32 = 2**32 - 1  # terms; bounds that no array clips may be any integers, and balancing would visit them all
_BALANCE_CHUNK = Knob((32, 64, 128, 256), 64)  # terms: a few steps of a warp
_BALANCE_FAN_IN = 64  # chunks that the next level adds up
_WORTH_PHASES = 64  # terms of a result, from which on skipping most pays for another pass over the results
_SHORT = 8  # results along an index, up to which each may as well go through all the terms


def restructurings(algorithm: Algorithm, written: Iterable[Directive], chooser: Chooser) -> Iterator[Directive]:
    """`balance` for long ragged rows, and `phases` for strided conditions."""
    named = {name for d in written for name in (subject(d), site_of(d).stage if d.name in ATTACHING else "")}
    for stage in algorithm.stages:
        if stage.reduction and {stage.name, stage.host}.isdisjoint(named):
            yield from _restructuring(stage, stage.reduction, chooser)


def _restructuring(stage: Stage, reduction: Reduction, chooser: Chooser) -> Iterator[Directive]:
    lengths = [as_int(extent_of(index)) for index in reduction.hull]
    if (lengths[0] or 0) < _ALL_I32 and not isinstance(row_axis(stage), str):
        is_large = lengths[0] is None or lengths[0] >= _WORTH_BALANCING
        if chooser.fork(("unbalanced", "balanced"), is_large, is_large):
            size = chooser.pick(f"{stage.name}.balance", _BALANCE_CHUNK.choices, _BALANCE_CHUNK.default)
            yield make(stage.name, "balance", reduction.hull[0].name, size, _BALANCE_FAN_IN)
    elif indices := phases_of(stage):
        terms = math.prod(UNKNOWN_EXTENT if length is None else length for length in lengths)
        if chooser.fork(("masked", "phased"), terms >= _WORTH_PHASES):
            yield make(stage.name, "phases", *indices)


def linear_forms(problem: Problem, inlined: Collection[str], free: Collection[str]) -> Iterator[Directive]:
    """For each of the `free` stages that is a scan or a scatter, the directive that says so."""
    sizes = Ranges(size_ranges(problem.algorithm))
    for name, stage in after_inlining(problem.algorithm, frozenset(inlined)).items():
        if name in free and stage.reduction:
            may_scatter = not (problem.deterministic and depends_on_order(stage.reduction))
            yield from _linear_form(stage, sizes, may_scatter)


def _linear_form(stage: Computation, sizes: Ranges, may_scatter: bool) -> Iterator[Directive]:
    lengths = {axis.name: sizes.bounds(extent_of(axis))[1] for axis in stage.axes}
    from_data = [index for index, (_, value) in scatter_subscripts(stage).items() if value.tensors]
    is_worth_it = math.prod(lengths[index] for index in from_data) > _SHORT
    if may_scatter and is_worth_it and not isinstance(as_scatter(stage, from_data, sizes), str):
        yield make(stage.name, "scatter", *from_data)
    elif scans := [x for x in lengths if lengths[x] > _SHORT and not isinstance(as_scan(stage, x, sizes), str)]:
        yield make(stage.name, "scan", scans[0])
