"""phases and interleave: a transposed convolution as plain ones, whose results go straight to their places.

With `phases`, a reduction that keeps every m-th term, from a start that moves with the result, walks only those.
Results with the same remainder keep the same terms. They go to a stage of their own, with an axis for the remainder,
and the old stage becomes a map that reads it. With `interleave`, such a map walks quotients and remainders too, so
that it can be the epilogue of that stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import Linear, Ranges, ceil_div, evaluate, linear, simplify
from nautilus.lang.ir.algorithm import RANKED, Algorithm, Range, Stage
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    conjuncts,
    less,
    nodes,
    reads,
    substitute,
)
from nautilus.schedule.names import fresh
from nautilus.schedule.rewrite.computation import Computation, Interleaving, Stages

_MOST_PHASES = 16  # remainders of one index
_UNPHASED = ("mean", "argmin", "argmax", *RANKED)


@dataclass(frozen=True)
class Phase:
    """A test `(axis - terms + c) % period == 0` in the condition of a reduction, or the like."""

    test: Expr
    axis: Range
    terms: Range
    period: int
    first: Expr  # the first term that is kept, before its remainder is taken


def phases_of(stage: Stage) -> dict[str, Phase]:
    """The phase of each reduction index that has one. Each has an axis of its own."""
    reduction, found = stage.reduction, dict[str, Phase]()
    if reduction is None or reduction.ranges != reduction.hull or reduction.kind in _UNPHASED:
        return found
    for test in conjuncts(reduction.where):
        axes = [x for x in stage.axes if all(x != phase.axis for phase in found.values())]
        if phase := _phase(test, axes, [x for x in reduction.ranges if x.name not in found]):
            found[phase.terms.name] = phase
    return found


def _phase(test: Expr, axes: Sequence[Range], reduced: Sequence[Range]) -> Phase | None:
    """Recognizes a test as a phase of one of these axes and one of these reduced indices."""
    match test:
        case Op("eq", (Op("mod", (place, Const(period))), Const(0))) if 1 < period <= _MOST_PHASES:
            axes, reduced = ([x for x in indices if x.name in place.free] for indices in (axes, reduced))
        case _:
            return None
    if place.tensors or len(axes) != 1 or len(reduced) != 1:
        return None
    (axis,), (terms,), form = axes, reduced, linear(place)
    step = form.terms.get(Var(terms.name), 0)
    is_affine = form.terms.keys() == {Var(axis.name), Var(terms.name)} and abs(step) == 1
    if not (is_affine and axis.lo is terms.lo is ZERO and as_int(terms.hi)):
        return None
    first = ((form - Linear({Var(terms.name): step})) * -step).expr
    return Phase(test, axis, terms, int(period), first)


def _is_safe_beyond(stage: Stage, axis: Range, algorithm: Algorithm) -> bool:
    """Whether a stage can be computed beyond the end of an axis, since all that it reads along that is guarded.

    A guard keeps a read inside a stage's shape, which is no help if only a part of that is computed.
    """
    partial = {x.name for x in algorithm.stages if [(a.lo, a.hi) for a in x.axes] != [(ZERO, n) for n in x.shape or ()]}

    def is_unguarded(node: Expr) -> bool:
        is_guard = isinstance(node, Op) and node.name in GUARDS
        return not (is_guard and len(reads(node)) == 1 and node.tensors.isdisjoint(partial))

    found = nodes(*stage.expressions, enter=is_unguarded)
    return not any(isinstance(node, Read) and axis.name in node.free for node in found)


def _first_term(phase: Phase, remainder: Var, may_share: bool) -> Expr:
    """The first term that the results with some remainder walk.

    If that takes no more steps, they start at neighbouring terms, of which some may lie before the first. All
    remainders then read the same input, and differ only as a convolution's filters do.
    """
    first = substitute(phase.first, {phase.axis.name: remainder})
    period, count = phase.period, as_int(phase.terms.hi) or 0
    starts = [evaluate(first, {remainder.name: value}) for value in range(period)]
    lowest, highest = -(max(starts) // period), (count - 1 - min(starts)) // period
    is_free = highest - lowest < -(-count // period)
    return first + lowest * period if may_share and is_free else first % period


def phased(stage: Stage, phases: Sequence[Phase], name: str, algorithm: Algorithm) -> list[Stage]:
    """Splits a reduction into a new stage `name`, with an axis for each remainder, and a map that reads it."""
    assert stage.reduction is not None
    taken = {index.name for index in (*stage.axes, *stage.reduction.ranges)}
    values: dict[str, Expr] = {}
    remainders, shorter, places, tests = list[Range](), dict[str, Range](), dict[str, Expr](), list[Expr]()
    for phase in phases:
        (axis, terms), period = (phase.axis, phase.terms), phase.period
        remainders.append(Range(fresh(f"{axis.name}_phase", taken), ZERO, Const(period)))
        remainder, own = Var(remainders[-1].name), Var(axis.name)
        values[axis.name] = own * period + remainder
        inside = TRUE if _is_safe_beyond(stage, axis, algorithm) else less(values[axis.name], axis.hi)
        is_full = simplify(axis.hi % period) is ZERO
        values[terms.name] = Var(terms.name) * period + _first_term(phase, remainder, inside is TRUE or is_full)
        places |= {remainders[-1].name: own % period, axis.name: own // period}
        shorter |= {index.name: replace(index, hi=ceil_div(index.hi, period)) for index in (axis, terms)}
        tests += [inside, at_most(0, values[terms.name]), less(values[terms.name], terms.hi)]
    axes = (*remainders, *(shorter.get(axis.name, axis) for axis in stage.axes))
    ranges = tuple(shorter.get(index.name, index) for index in stage.reduction.ranges)
    ends = {index.name: (as_int(index.lo), as_int(index.hi)) for index in (*axes, *ranges)}
    known = Ranges({x: (lo, hi - 1) for x, (lo, hi) in ends.items() if lo is not None and hi is not None and lo < hi})
    others = [x for x in conjuncts(stage.reduction.where) if all(x is not phase.test for phase in phases)]
    where = known.simplify(all_of([*tests, *(substitute(test, values) for test in others)]))
    reduction = replace(stage.reduction, ranges=ranges, where=where, hull=ranges)
    body = known.simplify(substitute(stage.body, values))
    made = replace(stage, name=name, axes=axes, body=body, reduction=reduction, shape=None, host=None)
    read = Read(name, tuple(places.get(axis.name, Var(axis.name)) for axis in axes), stage.dtype)
    return [made, replace(stage, body=read, reduction=None)]


def periods_of(stage: Computation, stages: Stages) -> dict[str, int]:
    """The axes of a map whose remainders and quotients are subscripts of a reduction, each with its divisor."""
    axes, found = {axis.name for axis in stage.axes if axis.lo is ZERO}, dict[str, int]()
    sources = (read for read in reads(stage.value) if read.tensor in stages and stages[read.tensor].reduction)
    for read in () if stage.reducer else sources:
        for subscript in read.args:
            match subscript:
                case Op("mod", (Var(name), Const(period))) if name in axes and Var(name) // int(period) in read.args:
                    found.setdefault(name, int(period))
    return found


def interleaved(stage: Computation, indices: Sequence[str], stages: Stages, sizes: Ranges) -> Computation | str:
    """The map with a quotient and a remainder for each of these axes; or what stands in the way."""
    periods, taken = periods_of(stage, stages), {axis.name for axis in stage.axes}
    for index in (index for index in indices if index not in periods):
        return f"it is no map that reads a reduction at a remainder and a quotient of {index}"
    axes, values, phases = list[Range](), dict[str, Expr](), list[Range]()
    for axis in stage.axes:
        if axis.name not in indices:
            axes.append(axis)
            continue
        period = periods[axis.name]
        phases.append(Range(fresh(f"{axis.name}_phase", taken), ZERO, Const(period)))
        axes += [replace(axis, hi=ceil_div(axis.hi, period)), phases[-1]]
        values[axis.name] = Var(axis.name) * period + Var(phases[-1].name)
    known = sizes | {phase.name: (0, (as_int(phase.hi) or 1) - 1) for phase in phases}
    subscripts = tuple(values.get(axis.name, Var(axis.name)) for axis in stage.axes)
    interleaving = Interleaving(stage.axes, subscripts, tuple(phase.name for phase in phases))
    return replace(
        stage, axes=tuple(axes), value=known.simplify(substitute(stage.value, values)), interleaving=interleaving
    )
