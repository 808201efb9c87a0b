"""The rules for the directives that rewrite a reduction: balance, phases, interleave, moments, scan and scatter.

They apply only to stages that the user has left alone.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from nautilus.instructions import LINE_BYTES
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Algorithm, Reduction, Stage
from nautilus.lang.ir.expr import Expr, as_int, reads
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING, WAYS
from nautilus.schedule.holes import Chooser
from nautilus.schedule.problem import UNKNOWN_EXTENT, Problem, View, steps_of
from nautilus.schedule.recurrences.forms import carried_stages
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.balance import row_axis
from nautilus.schedule.rewrite.computation import Computation, body_at, extent_of, size_ranges, tensor_names
from nautilus.schedule.rewrite.moments import Moments, moments_of, spread_name
from nautilus.schedule.rewrite.order import after_inlining
from nautilus.schedule.rewrite.polyphase import periods_of, phases_of
from nautilus.schedule.rewrite.scan_scatter import as_scan, as_scatter, depends_on_order, scatter_subscripts
from nautilus.schedule.rewrite.segments import slots_read
from nautilus.schedule.rewrite.shared_remainders import shared_periods
from nautilus.schedule.rules.choose_chunks import chunks
from nautilus.schedule.rules.choose_clones import clones
from nautilus.schedule.rules.choose_segments import segments, skips
from nautilus.schedule.rules.column_sums import column_sums
from nautilus.schedule.rules.large_products import elements
from nautilus.schedule.rules.sizes import Knob, next_power_of_two, powers_of_two
from nautilus.schedule.schedule import make, site_of, subject

_WORTH_BALANCING = 1 << 16  # terms in all, from which on one row could hold up the rest
_ALL_I32 = 2**32 - 1  # terms; bounds that no array clips may be any integers, and balancing would visit them all
_BALANCE_CHUNK = Knob((32, 64, 128, 256), 64)  # terms: a few steps of a warp
_BALANCE_FAN_IN = 64  # chunks that the next level adds up
_WORTH_PHASES = 64  # terms of a result, from which on skipping most pays for another pass over the results
_WORTH_SHARING = 1 << 20  # terms in all, from which on it matters how often an operand is loaded
_WORTH_PARTS = 1 << 12  # terms of a variance; a block holds fewer in any layout
_LONGEST_HELD = 3 << 14  # and so many, three quarters of its registers, if they lie together
_PART = Knob(powers_of_two(1 << 11, 1 << 15), 1 << 13)  # elements of a block's parts
_MOST_SIDE_BY_SIDE = 32  # results that are neighbours in memory, and that a block takes together
_SHORT = 8  # results along an index, up to which each may as well go through all the terms


def depends_on_data(sketch: str) -> bool:
    """Whether a sketch has a fork whose worth follows from the data, so that only a measurement can favour it."""
    return "unbalanced" in sketch.split("+")


def restructurings(problem: Problem, written: Sequence[Directive], chooser: Chooser) -> list[Directive]:
    """The directives that give an algorithm other stages. Each group of rules sees what those before it have made."""
    named = {name for d in written for name in (subject(d), site_of(d).stage if d.name in ATTACHING else "")}
    ways = [directive for directive in written if directive.name in WAYS]
    named |= carried_stages(restructured(problem, ways).algorithm)
    found = list(segments(restructured(problem, written), named, chooser))
    found = found or list(_of_reductions(restructured(problem, ways), named, chooser))
    return [*found, *skips(restructured(problem, [*written, *found]), named, chooser)]


def _of_reductions(problem: Problem, named: set[str], chooser: Chooser) -> Iterator[Directive]:
    """`clone_in` for large products, `balance` for ragged rows, `phases` for strides, and `moments` for variances."""
    for rule in (clones, chunks, column_sums):
        if found := list(rule(problem, named, chooser)):
            yield from found
            return  # the rules below would not know of these
    stages = {stage.name: stage for stage in problem.algorithm.stages}
    for stage in stages.values():
        if not stage.reduction or not {stage.name, stage.host}.isdisjoint(named):
            continue
        # Some stages may be gone after `moments`, so none of a variance's sources may be named.
        if not named and (moments := moments_of(stage, stages)):
            yield from _in_one_pass(moments, problem, stages, chooser)
            stages = {**stages, moments.first.name: replace(moments.first, reduction=None, rounded=True)}
        elif not named and (axis := _shared_axis(stage, problem)):
            if chooser.fork(("alternating", "grouped"), True):
                yield make(stage.name, "phases", axis)
                return  # the other stages along that axis have changed too
        else:
            yield from _balance_or_phases(stage, stage.reduction, chooser)


def _shared_axis(stage: Stage, problem: Problem) -> str | None:
    """An axis along which the results of a large reduction share an operand by a remainder."""
    return next(iter(shared_periods(stage)), None) if elements(stage.indices, problem) >= _WORTH_SHARING else None


def _in_one_pass(
    moments: Moments, problem: Problem, stages: Mapping[str, Stage], chooser: Chooser
) -> Iterator[Directive]:
    """Offers `moments`, with parts that lie together in memory and that a block finds in L1 the second time."""
    lengths, name = moments.lengths, moments.second.name
    distances = _distances(moments.sample, problem, stages)
    side_by_side = elements((x for x in moments.second.axes if distances[x.name] < LINE_BYTES), problem)
    results = elements(moments.second.axes, problem)
    has_rows = side_by_side == 1 and results >= problem.target.multiprocessors
    is_held = math.prod(lengths.values()) < (_LONGEST_HELD if has_rows else _WORTH_PARTS)
    if is_held or not chooser.fork(("once", "twice"), True):
        return
    order = sorted(lengths, key=lambda index: -distances[index])
    room = chooser.pick(f"{name}.part", _PART.choices, _PART.default) // min(side_by_side, _MOST_SIDE_BY_SIDE)
    while len(order) > 1 and lengths[order[-1]] <= room:
        room //= lengths[order.pop()]
    yield make(name, "moments", next_power_of_two(room + 1) // 2, *reversed(order))


def _distances(sample: Expr, problem: Problem, stages: Mapping[str, Stage]) -> dict[str, float]:
    """The bytes between neighbours along each index, in the array that a sample mostly comes from."""
    found: dict[str, float] = defaultdict(lambda: math.inf)
    read = max(reads(sample), key=lambda read: len(read.free), default=None)
    if read is None:
        return found
    if (stage := stages.get(read.tensor)) and not stage.reduction:
        return _distances(body_at(stage, read.args), problem, stages)
    view = View.dense(tuple(map(extent_of, stage.axes))) if stage else problem.views[read.tensor]
    return found | steps_of(read, view)


def kernels_of_moments(algorithm: Algorithm, directives: Iterable[Directive]) -> frozenset[str]:
    """The stages that should be roots once `moments` is applied: one for the parts, and one that merges them."""
    taken = tensor_names(algorithm)
    seconds = [subject(directive) for directive in directives if directive.name == "moments"]
    return frozenset({*seconds, *(spread_name(name, taken) for name in seconds)})


def _balance_or_phases(stage: Stage, reduction: Reduction, chooser: Chooser) -> Iterator[Directive]:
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
    """For each of the `free` stages that is a scan or a scatter, or that interleaves phases, the directive for that."""
    sizes, stages = Ranges(size_ranges(problem.algorithm)), after_inlining(problem.algorithm, frozenset(inlined))
    for name, stage in stages.items():
        if name in free and stage.reduction:
            may_scatter = not (problem.deterministic and depends_on_order(stage.reduction))
            yield from _linear_form(stage, sizes, may_scatter)
        elif name in free and (slots := slots_read(stage, stages)):
            yield make(name, "interleave", *(min(row.free) for row in slots.args))
        elif name in free and not stage.inverse and (periods := periods_of(stage, stages)):
            yield make(name, "interleave", *periods)


def _linear_form(stage: Computation, sizes: Ranges, may_scatter: bool) -> Iterator[Directive]:
    lengths = {axis.name: sizes.bounds(extent_of(axis))[1] for axis in stage.axes}
    from_data = [index for index, (_, value) in scatter_subscripts(stage).items() if value.tensors]
    is_worth_it = math.prod(lengths[index] for index in from_data) > _SHORT
    if may_scatter and is_worth_it and not isinstance(as_scatter(stage, from_data, sizes), str):
        yield make(stage.name, "scatter", *from_data)
    elif scans := [x for x in lengths if lengths[x] > _SHORT and not isinstance(as_scan(stage, x, sizes), str)]:
        yield make(stage.name, "scan", scans[0])
