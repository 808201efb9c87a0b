"""Systems of linear inequalities over the integers: case splitting and Fourier-Motzkin elimination.

A row is a Linear that is at least 0. Wherever work runs out, rows are dropped: a system then only seems to have more
solutions than it has, so nothing false is ever proved.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from nautilus.lang.arith.simplify import Linear
from nautilus.lang.ir.expr import Expr

_MAX_SPLITS = 200  # of disjunctions into cases, for one constraint
_MAX_PAIRS = 400  # new rows from one elimination


@dataclass(frozen=True)
class All:
    """A conjunction. With no parts it is true."""

    parts: tuple["Constraint", ...] = ()


@dataclass(frozen=True)
class Either:
    """A disjunction. With no parts it is false."""

    parts: tuple["Constraint", ...] = ()


Constraint = Linear | All | Either


def cases(constraint: Constraint, splits: int = _MAX_SPLITS) -> Iterator[list[Linear]]:
    """Splits a constraint into systems of rows, whose solutions together include all of its own.

    Systems that are found to have no solution are left out.
    """
    stack: list[tuple[list[Linear], list[Either], Constraint]] = [([], [], constraint)]
    while stack:
        rows, choices, new = stack.pop()
        rows, choices, todo = list(rows), list(choices), [new]
        while todo:
            match todo.pop():
                case All(parts):
                    todo.extend(reversed(parts))
                case Either(parts) as choice:
                    choices.insert(len(choices) if parts else 0, choice)
                case Linear() as row:
                    rows.append(row)
        if eliminate(rows, lambda atom: False) is None:
            continue
        if choices and (splits > 0 or not choices[0].parts):
            splits -= 1
            stack.extend((rows, choices[1:], part) for part in choices[0].parts)
        else:
            yield rows


def eliminate(system: Iterable[Linear], keep: Callable[[Expr], bool]) -> list[Linear] | None:
    """Eliminates all but the atoms to keep, and returns the rows that remain; None if they contradict each other."""
    rows = _tightest(system)
    while rows is not None and (atom := _next_atom(rows, keep)) is not None:
        lower = [row for row in rows if row.terms.get(atom, 0) > 0]
        upper = [row for row in rows if row.terms.get(atom, 0) < 0]
        pairs = [(a, b) for a in lower for b in upper][:_MAX_PAIRS]
        rest = [row for row in rows if atom not in row.terms]
        rows = _tightest([*rest, *(a * -b.terms[atom] + b * a.terms[atom] for a, b in pairs)])
    return rows


def _next_atom(rows: Iterable[Linear], keep: Callable[[Expr], bool]) -> Expr | None:
    """Picks the atom whose elimination makes the fewest new rows.

    Eliminating an atom whose coefficients are all 1 or -1 loses nothing over the integers, so those go first.
    """
    coefficients: dict[Expr, list[int]] = {}
    for row in rows:
        for atom, c in row.terms.items():
            if not keep(atom):
                coefficients.setdefault(atom, []).append(c)

    def cost(atom: Expr) -> tuple[bool, int]:
        own = coefficients[atom]
        upper_bounds = len([c for c in own if c < 0])
        return max(map(abs, own)) > 1, upper_bounds * (len(own) - upper_bounds)

    return min(coefficients, key=cost, default=None)


def _tightest(system: Iterable[Linear]) -> list[Linear] | None:
    """Reduces the rows to lowest terms, and keeps the strongest of parallel ones. None if a row is plainly false."""
    best: dict[frozenset[tuple[Expr, int]], Linear] = {}
    for row in system:
        if not row.terms:
            if row.constant < 0:
                return None
            continue
        divisor = math.gcd(*row.terms.values())
        reduced = row.divided(divisor) if divisor > 1 else row
        key = frozenset(reduced.terms.items())
        if key not in best or reduced.constant < best[key].constant:
            best[key] = reduced
    return list(best.values())
