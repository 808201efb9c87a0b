"""Puts a recurrence, and the stages that are to run along with it, on one axis of time.

The order that the language finds gives each stage a time that is linear in its axes. Here each stage gets an axis that
*is* its time, with the same range for all. Where it has none, as in a wavefront `i + j`, its axes are changed.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from nautilus.lang.arith.dependences import cycles, dependences, distance, lag
from nautilus.lang.arith.ordering import sweep_of
from nautilus.lang.arith.simplify import Linear, linear, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import ZERO, Expr, Read, Var, all_of, as_int, equal, maximum, substitute
from nautilus.lang.ir.graphs import components, is_cycle
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.ir.recurrence import Dependence
from nautilus.lang.sema.guards import bounds_of
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.editing import (
    Namer,
    givens_of,
    length_of,
    moved,
    only_where,
    own_read,
    settled,
    with_indices,
    with_item,
    with_new_stages,
)
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.recurrences.groups import group_of
from nautilus.schedule.recurrences.reductions import written_out
from nautilus.schedule.recurrences.timeline import Timeline
from nautilus.schedule.rewrite.computation import reduced_ranges

Times = dict[str, Expr]  # of each stage, in its own axes


def timeline_of(algorithm: Algorithm, names: Collection[str]) -> Timeline:
    """Gives one axis of time to some stages, those between them, and their cycles."""
    group, givens = group_of(algorithm, names), givens_of(algorithm)
    times, lags = _times(group), dict(pair for cycle in cycles(group) for pair in _least_lags(cycle))
    leader = max(cycles(group)[0], key=lambda stage: (not stage.host, len(stage.axes)))
    if windows := [written_out(stage) for stage in group if _reads_a_window(stage, group, times)]:
        algorithm = with_new_stages(algorithm, (settled(stage, algorithm) for stage in windows))
        group = [stage for stage in algorithm.stages if stage.name in times]
    spans = [_span(stage, times[stage.name]) for stage in group]
    start = givens.least(first for first, _ in spans)
    count = givens.ranges.simplify(maximum(givens.greatest(last for _, last in spans) + 1 - start, 0))
    is_backward = list(_steps_of(leader, times[leader.name]).values()) == [-1]
    indices = {
        name: givens.ranges.simplify(count - 1 - (time - start) if is_backward else time - start)
        for name, time in times.items()
    }
    line = _retimed(algorithm, group, indices, count, is_backward)
    return replace(line, lags=lags).renaming(line.renamed, line.algorithm)


def _least_lags(cycle: Sequence[Stage]) -> Iterator[tuple[tuple[str, str], int]]:
    """A stage reads the current step only of those before it, and of those in an inner sweep with it."""
    body = sweep_of(cycle).body
    parts = [(part,) if isinstance(part, str) else part.leaves for part in body]
    is_sweep = [not isinstance(part, str) for part in body]
    for (now, readers), (then, sources) in product(enumerate(parts), repeat=2):
        is_ready = then < now or (then == now and is_sweep[now])
        yield from ((pair, int(not is_ready)) for pair in product(readers, sources))


def _times(group: Sequence[Stage]) -> Times:
    """The time of each stage: that of its cycle, or the one that follows from what it reads or from its readers."""
    by_name, graph = {stage.name: stage for stage in group}, {stage.name: stage.tensors for stage in group}
    reads, times = dependences(group), Times()
    for part in components(graph):
        if is_cycle(graph, part):
            own = dict(sweep_of([by_name[name] for name in part]).times)
            times |= _after_sources(own, by_name, reads, times)
        elif implied := _implied_by_sources(by_name[part[0]], reads, times):
            times |= _after_sources({part[0]: implied}, by_name, reads, times)
    if not times:
        raise Obstacle("it is no recurrence, or already has a way to run")
    for stage in (stage for stage in reversed(group) if stage.name not in times):
        times[stage.name] = _implied_by_readers(stage, reads, times)
    return times


def _reads_a_window(stage: Stage, group: Sequence[Stage], times: Times) -> bool:
    """Whether the terms of a reduction read different steps."""
    terms = {index.name for index in reduced_ranges(stage)}
    own = (read for read in dependences(group) if read.reader == stage.name)
    return any(not terms.isdisjoint(lag(read, times[stage.name], times[read.source]).free) for read in own)


def _steps_of(stage: Stage, time: Expr) -> dict[Range, int]:
    """By how much a time moves along each axis of its stage."""
    terms = linear(time).terms
    return {axis: terms[Var(axis.name)] for axis in stage.axes if Var(axis.name) in terms}


def _span(stage: Stage, time: Expr) -> tuple[Expr, Expr]:
    """The first and the last time in a stage's region."""
    steps = _steps_of(stage, time).items()
    firsts, lasts = ({x.name: x.lo if n * sign > 0 else x.hi - 1 for x, n in steps} for sign in (1, -1))
    return simplify(substitute(time, firsts)), simplify(substitute(time, lasts))


def _after_sources(own: Times, stages: Mapping[str, Stage], reads: Sequence[Dependence], known: Times) -> Times:
    """Shifts the times of some stages to start at 0, or as much later as what they read of other stages demands."""
    firsts = [_span(stages[name], time)[0] for name, time in own.items()]
    start = min(firsts, key=lambda first: as_int(simplify(first - firsts[0])) or 0)
    own = {name: simplify(time - start) for name, time in own.items()}
    delay = 0
    for read in (read for read in reads if read.reader in own and read.source in known):
        least, _ = distance(read, own[read.reader], known[read.source])
        if least is None:
            raise Obstacle(f"{read.reader} reads {print_expr(read.read)}, which may be a later step")
        delay = max(delay, -least)
    return {name: simplify(time + delay) for name, time in own.items()}


def _implied_by_sources(stage: Stage, reads: Sequence[Dependence], times: Times) -> Expr | None:
    """The time of the elements that a stage reads, if it reads any that have one."""
    own = [read for read in reads if read.reader == stage.name and read.source in times]
    for read in own:
        subscripts = dict(zip(dict(read.element), read.read.args, strict=True))
        time = simplify(substitute(times[read.source], subscripts))
        indices = {index.name for index in stage.indices}
        atoms = [atom for atom in linear(time).terms if atom.tensors or not atom.free.isdisjoint(indices)]
        if atoms and {*atoms} <= {*own_read(stage).args}:
            return time
    if own:
        raise Obstacle(f"{stage.name} does not follow the steps of {own[0].source}")
    return None


def _implied_by_readers(stage: Stage, reads: Sequence[Dependence], times: Times) -> Expr:
    for read in (read for read in reads if read.source == stage.name and read.reader in times):
        own = {at.name: Var(axis) for axis, at in read.element if isinstance(at, Var)}
        if moving := [atom for atom in linear(times[read.reader]).terms if isinstance(atom, Var) and atom.name in own]:
            return substitute(times[read.reader], {atom.name: own[atom.name] for atom in moving})
    raise Obstacle(f"{stage.name} does not follow the steps")


def _retimed(algorithm: Algorithm, group: Sequence[Stage], indices: Times, count: Expr, is_backward: bool) -> Timeline:
    """Changes the axes of each stage whose subscript along time, in `indices`, is not simply one of them."""
    namer, outputs = Namer(algorithm), {output.name for output in algorithm.outputs}
    axes, renamed, changed, made = dict[str, str](), dict[str, str](), dict[str, tuple[Stage, int]](), list[Stage]()
    for stage in group:
        index = indices[stage.name]
        if isinstance(index, Var) and Range(index.name, ZERO, count) in stage.axes:
            axes[stage.name] = index.name
            continue
        new, position = _along_time(stage, index, count)
        if stage.name in outputs:
            new = replace(new, name=renamed.setdefault(stage.name, namer(f"{stage.name}_steps")))
            made.append(replace(stage, body=own_read(stage), reduction=None))
        axes[new.name], changed[stage.name] = new.axes[position].name, (stage, position)
        made.append(new)

    def in_new_axes(read: Read) -> Expr:
        stage, position = changed[read.tensor]
        time = substitute(indices[stage.name], {x.name: at for x, at in zip(stage.axes, read.args, strict=True)})
        return Read(renamed.get(stage.name, stage.name), with_item(read.args, position, simplify(time)), read.dtype)

    stages = {stage.name: stage for stage in (*algorithm.stages, *made)}
    readers = (x for x in stages.values() if x in made or not x.tensors.isdisjoint(changed))
    new_stages = [settled(moved(stage, changed, algorithm, in_new_axes), algorithm) for stage in readers]
    return Timeline(with_new_stages(algorithm, new_stages) if made else algorithm, axes, count, is_backward, renamed)


def _along_time(stage: Stage, index: Expr, count: Expr) -> tuple[Stage, int]:
    """A stage with an axis of time, and its position. That replaces the longest axis that the time moves along."""
    steps = _steps_of(stage, index)
    if not steps:  # all its elements belong to one step
        added = Range(fresh("step", [x.name for x in stage.indices]), ZERO, count)
        inside = only_where(stage, equal(Var(added.name), index))
        return replace(inside, axes=(*stage.axes, added), shape=None), len(stage.axes)
    axis = min(steps, key=lambda axis: (abs(steps[axis]), -(as_int(length_of(axis)) or math.inf)))
    step, time = steps[axis], Var(axis.name)
    multiple = ((linear(time) - (linear(index) - Linear({time: step}))) * (1 if step > 0 else -1)).expr
    value = simplify(multiple // abs(step))
    exists = all_of([equal(multiple % abs(step), 0), *(substitute(x, {axis.name: value}) for x in bounds_of(axis))])
    new, position = only_where(with_indices(stage, {axis.name: value}), simplify(exists)), stage.axes.index(axis)
    return replace(new, axes=with_item(stage.axes, position, Range(axis.name, ZERO, count)), shape=None), position
