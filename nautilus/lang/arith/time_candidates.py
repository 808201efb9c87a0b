"""Proposes times for the stages of a cycle: the directions to try for one stage, and what follows for its neighbours.

These are only guesses, with no constant offset. ordering.py proves or refutes each.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from nautilus.lang.arith.simplify import Linear, linear, simplify
from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.expr import Const, Expr, Op, Var, as_int, substitute
from nautilus.lang.ir.recurrence import Dependence

_LARGEST_SKEW = {2: 4, 3: 4, 4: 2, 5: 1, 6: 1}  # coefficient, by the number of axes; Gauss-Seidel needs 4t + 2i + j
_DYNAMIC_LENGTH = 1024  # what a dynamic extent counts as, where numbers of steps are compared
_MOST_READINGS = 4  # of one subscript with `min` or `max` in it


def along(axes: Sequence[Range]) -> list[Expr]:
    """Lists the times that run along a single axis: forwards, and then backwards."""
    return [Linear({Var(axis.name): sign}).expr for sign in (1, -1) for axis in axes]


def skews(axes: Sequence[Range]) -> list[Expr]:
    """Lists the times with small coefficients on several axes: first those with a 1 or -1, and with fewest steps."""
    largest = _LARGEST_SKEW.get(len(axes), 0)
    lengths = [as_int(simplify(axis.hi - axis.lo)) or _DYNAMIC_LENGTH for axis in axes]

    def cost(vector: tuple[int, ...]) -> tuple[bool, int, int]:
        steps = sum(abs(c) * length for c, length in zip(vector, lengths, strict=True))
        return 1 not in map(abs, vector), steps, sum(c < 0 for c in vector)

    vectors = product(range(largest, -largest - 1, -1), repeat=len(axes))
    useful = (vector for vector in vectors if math.gcd(*vector) == 1 and sum(map(bool, vector)) > 1)
    return [
        Linear({Var(axis.name): c for axis, c in zip(axes, vector, strict=True) if c}).expr
        for vector in sorted(useful, key=cost)
    ]


def latest(dependence: Dependence, reader: Stage, reader_time: Expr) -> Expr | None:
    """Returns the time at which the source's elements are read, if the subscripts tell which point reads each."""
    indices = {index.name for index in reader.indices}
    values: dict[str, Expr] = {}
    for axis, subscript in dependence.element:
        for form in _readings(subscript, indices):
            moving, rest = form.partition(lambda atom, _: not indices.isdisjoint(atom.free))
            match list(moving.terms.items()):
                case [(Var(name), c)]:
                    values.setdefault(name, (Var(axis) - rest.expr) * (1 if c > 0 else -1))
    if not reader_time.free & indices <= values.keys():
        return None
    return _without_constant(linear(substitute(reader_time, values)))


def earliest(reader: Stage, dependence: Dependence, source_time: Expr) -> list[Expr]:
    """Lists times at which the reader's elements may find what they read just computed."""
    indices = {index.name for index in reader.indices}
    forms = _readings(substitute(source_time, dict(dependence.element)), indices)
    for loop in reversed(reader.reduction.ranges if reader.reduction else ()):
        forms = [last for form in forms for last in _at_last_term(form, loop, indices)][:_MOST_READINGS]
    return [_without_constant(form) for form in forms]


def _at_last_term(form: Linear, loop: Range, indices: set[str]) -> Iterator[Linear]:
    c = form.terms.get(Var(loop.name), 0)
    for end in _readings(loop.hi if c > 0 else loop.lo, indices) if c else [Linear({})]:
        yield form + (end - Linear({Var(loop.name): 1})) * c


def _readings(expr: Expr, indices: set[str]) -> list[Linear]:
    """Lists linear forms that move in the same direction as an expression. Data and what is not understood are 0."""
    forms = [Linear({})]
    for atom, c in linear(expr).terms.items():
        forms = [form + part * c for form in forms for part in _atom_readings(atom, indices)][:_MOST_READINGS]
    return forms


def _atom_readings(atom: Expr, indices: set[str]) -> list[Linear]:
    if isinstance(atom, Var) and atom.name in indices:
        return [Linear({atom: 1})]
    match atom:
        case _ if indices.isdisjoint(atom.free):
            return [Linear({} if atom.tensors else {atom: 1})]
        case Op("min" | "max", operands) | Op("select", (_, *operands)):
            moving = (x for x in operands if not indices.isdisjoint(x.free))
            return [form for x in moving for form in _readings(x, indices)] or [Linear({})]
        case Op("floordiv" | "mod" | "shr", (operand, Const())) | Op("wrapped", (operand,)):
            return _readings(operand, indices)
    return [Linear({})]


def _without_constant(form: Linear) -> Expr:
    return Linear(form.terms).expr


def implied(
    stage: Stage, reads: Sequence[Dependence], stages: Mapping[str, Stage], times: Mapping[str, Expr]
) -> list[Expr]:
    """Lists the times that a stage's dependences suggest, given those of some of its readers and sources."""
    found: list[Expr | None] = []
    for read in reads:
        if read.source == stage.name and read.reader in times:
            found.append(latest(read, stages[read.reader], times[read.reader]))
    for read in reads:
        if read.reader == stage.name and read.source in times:
            found += earliest(stage, read, times[read.source])
    return [time for time in dict.fromkeys(found) if time is not None]
