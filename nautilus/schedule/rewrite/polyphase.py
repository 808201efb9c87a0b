"""phases: a reduction that keeps every m-th term, from a start that moves with the result, walks only those.

A transposed convolution is such a one. Results with the same remainder keep the same terms, so each remainder is a
plain convolution. They go to a stage of their own, with an axis for the remainder, and the old stage interleaves them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import Linear, Ranges, ceil_div, linear
from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.expr import ZERO, Const, Expr, Op, Read, Var, all_of, as_int, conjuncts, less, substitute
from nautilus.schedule.names import fresh

_MOST = 16  # remainders of one index


@dataclass(frozen=True)
class Phase:
    test: Expr
    axis: Range
    terms: Range
    period: int
    first: Expr  # the first term that is kept, before its remainder is taken


def phases_of(stage: Stage) -> dict[str, Phase]:
    """The phase of each reduction index that has one. Each has an axis of its own."""
    reduction, found = stage.reduction, dict[str, Phase]()
    if reduction is None or reduction.ranges != reduction.hull or reduction.kind in ("mean", "argmin", "argmax"):
        return found
    for test in conjuncts(reduction.where):
        match test:
            case Op("eq", (Op("mod", (place, Const(period))), Const(0))) if 1 < period <= _MOST and not place.tensors:
                form = linear(place)
                axes = [x for x in stage.axes if x.name in place.free and all(x != p.axis for p in found.values())]
                terms = [x for x in reduction.ranges if x.name in place.free and x.name not in found]
                if len(axes) == len(terms) == 1 and form.terms.keys() == {Var(axes[0].name), Var(terms[0].name)}:
                    step = form.terms[Var(terms[0].name)]
                    if abs(step) == 1 and axes[0].lo is terms[0].lo is ZERO and as_int(terms[0].hi):
                        first = ((form - Linear({Var(terms[0].name): step})) * -step).expr
                        found[terms[0].name] = Phase(test, axes[0], terms[0], int(period), first)
    return found


def phased(stage: Stage, phases: Sequence[Phase], name: str) -> list[Stage]:
    """The stage of that name, and what is left of the old one."""
    assert stage.reduction is not None
    taken = {index.name for index in (*stage.axes, *stage.reduction.ranges)}
    values: dict[str, Expr] = {}
    remainders, shorter, places, tests = list[Range](), dict[str, Range](), dict[str, Expr](), list[Expr]()
    for phase in phases:
        (axis, terms), period = (phase.axis, phase.terms), phase.period
        remainders.append(Range(fresh(f"{axis.name}_phase", taken), ZERO, Const(period)))
        remainder, own = Var(remainders[-1].name), Var(axis.name)
        values[axis.name] = own * period + remainder
        values[terms.name] = Var(terms.name) * period + substitute(phase.first, {axis.name: remainder}) % period
        places |= {remainders[-1].name: own % period, axis.name: own // period}
        shorter |= {index.name: replace(index, hi=ceil_div(index.hi, period)) for index in (axis, terms)}
        tests += [less(values[index.name], index.hi) for index in (axis, terms)]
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
