"""Inverts subscripts: finds the points of a loop nest that read a given element, as a gradient needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nautilus.lang.arith.overflow import wrapped
from nautilus.lang.arith.simplify import Linear, Ranges, ceil_div, is_wrapped, linear, simplify
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Var, as_int, at_most, equal, less, substitute
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE

_ANY_SIZE = (0, MAX_DYNAMIC_SIZE)


@dataclass(frozen=True)
class Readers:
    """The points that read an element.

    There is one for each value of `loops` that passes the `conditions`, and `values` gives its other indices.
    """

    loops: tuple[Range, ...]
    values: Mapping[str, Expr]
    conditions: tuple[Expr, ...]


def readers(nest: Sequence[Range], subscripts: Sequence[Expr], element: Sequence[Range]) -> Readers:
    """Solves `subscripts == element` for the indices of the nest.

    `element` has an index for each subscript. All bounds are in sizes alone.

    Each equation that can be solved for an index takes a loop away. The others stay as conditions, which is a scatter.
    """
    loops, known = {loop.name: loop for loop in nest}, {loop.name: loop for loop in (*nest, *element)}
    values: dict[str, Expr] = {}
    tests: list[Expr] = []

    def now(expr: Expr) -> Expr:
        return _ranges([*loops.values(), *element]).simplify(substitute(expr, values))

    def assign(name: str, value: Expr) -> None:
        loop = loops.pop(name)
        values.update({other: substitute(old, {name: value}) for other, old in values.items()} | {name: value})
        same = known.get(plain.name) if isinstance(plain := simplify(value), Var) else None
        if not same or (same.lo, same.hi) != (loop.lo, loop.hi):
            tests.extend([at_most(loop.lo, value), less(value, loop.hi)])

    pending = [(subscript, Var(axis.name)) for subscript, axis in zip(subscripts, element, strict=True)]
    left: list[Expr] = []
    for subscript, target in sorted(pending, key=lambda pair: not isinstance(pair[0], Var)):
        match now(subscript):
            case Op("floordiv", (Var(name), divisor)) if (
                name in loops and not divisor.tensors and _is_fixed_divisor(divisor, known)
            ):
                within = known[f"{name} within"] = loops[f"{name} within"] = Range(f"{name} within", ZERO, divisor)
                assign(name, target * divisor + Var(within.name))
            case Op("mod", (Var(name), Const(int(period)))) if name in loops and period > 0 and loops[name].lo is ZERO:
                turns = Range(f"{name} turn", ZERO, simplify(ceil_div(loops[name].hi, period)))
                known[turns.name] = loops[turns.name] = turns
                tests += [at_most(0, target), less(target, period)]
                assign(name, Var(turns.name) * period + target)
            case found if solved := _solved(found, target, loops):
                name, value, test = solved
                tests.append(test)
                assign(name, value)
            case found:
                left.append(equal(found, target))
    conditions = [now(test) for test in tests]  # before `left`, whose reads need the indices in their ranges
    conditions += [test.with_args(tuple(map(now, test.args))) for test in left]
    return Readers(
        tuple(loops.values()),
        {name: now(value) for name, value in values.items()},
        tuple(test for test in conditions if test is not TRUE),
    )


def _is_fixed_divisor(divisor: Expr, indices: Mapping[str, Range]) -> bool:
    """Whether the divisor varies with no index, and is positive if it is a constant."""
    value = as_int(divisor)
    return divisor.free.isdisjoint(indices) and (value is None or value > 0)


def _solved(subscript: Expr, target: Expr, loops: Mapping[str, Range]) -> tuple[str, Expr, Expr] | None:
    """Solves `subscript == target` for the longest loop that the subscript is linear in.

    Returns the loop's name, its value, and the condition that the value is a whole number.
    """
    may_wrap = is_wrapped(subscript)
    form = linear(subscript.args[0] if may_wrap else subscript)
    options = [
        (atom.name, c, rest)
        for atom, c in form.terms.items()
        if isinstance(atom, Var) and atom.name in loops and (abs(c) == 1 or not may_wrap)
        if atom.name not in (rest := (form - Linear({atom: c})).expr).free and not rest.tensors
    ]
    if not options:
        return None
    name, c, rest = max(options, key=lambda x: as_int(simplify(loops[x[0]].hi - loops[x[0]].lo)) or math.inf)
    gap = target - rest if c > 0 else rest - target
    gap = wrapped(gap) if may_wrap else gap
    return name, gap // abs(c), equal(gap % abs(c), 0)


def _ranges(loops: Sequence[Range]) -> Ranges:
    """Returns the interval of each loop's index, for any values of the sizes.

    None has a single value, or its index would turn into a constant, and could no longer be solved for.
    """
    sizes = {name for loop in loops for name in loop.lo.free | loop.hi.free}
    outer = Ranges(dict.fromkeys(sizes, _ANY_SIZE))
    spans = {loop.name: (outer.bounds(loop.lo)[0], outer.bounds(loop.hi)[1] - 1) for loop in loops}
    return outer | {name: (lo, max(lo + 1, hi)) for name, (lo, hi) in spans.items()}
