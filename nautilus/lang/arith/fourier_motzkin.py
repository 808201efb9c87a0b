"""Systems of linear inequalities over the integers: case splitting and Fourier-Motzkin elimination.

A row is a Linear that is at least 0. Wherever work runs out, rows are dropped: a system then only seems to have more
solutions than it has, so nothing false is ever proved.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from nautilus.lang.arith.simplify import Linear
from nautilus.lang.ir.expr import Expr

_MAX_SPLITS = 200
_MAX_PAIRS = 400  # new rows from one elimination


@dataclass(frozen=True)
class All:
    parts: tuple["Formula", ...] = ()


@dataclass(frozen=True)
class Either:
    parts: tuple["Formula", ...] = ()


Formula = Linear | All | Either


def cases(formula: Formula, splits: int = _MAX_SPLITS) -> Iterator[list[Linear]]:
    """Systems whose solutions together hold all of the formula's. Those found to have none are left out."""
    stack: list[tuple[list[Linear], list[Either], Formula]] = [([], [], formula)]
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
    """What the rows say about the atoms to keep; None if they contradict each other."""
    rows = _tightest(system)
    while rows is not None:
        signs: dict[Expr, list[int]] = {}
        for row in rows:
            for atom, c in row.terms.items():
                if not keep(atom):
                    counts = signs.setdefault(atom, [0, 0, 1])
                    counts[c < 0] += 1
                    counts[2] = max(counts[2], abs(c))
        if not signs:
            break
        # Eliminating an atom whose coefficients are all 1 or -1 loses nothing over the integers, so those go first.
        atom = min(signs, key=lambda atom: (signs[atom][2] > 1, signs[atom][0] * signs[atom][1]))
        lower = [row for row in rows if row.terms.get(atom, 0) > 0]
        upper = [row for row in rows if row.terms.get(atom, 0) < 0]
        pairs = [(a, b) for a in lower for b in upper][:_MAX_PAIRS]
        rest = [row for row in rows if atom not in row.terms]
        rows = _tightest([*rest, *(a * -b.terms[atom] + b * a.terms[atom] for a, b in pairs)])
    return rows


def _tightest(system: Iterable[Linear]) -> list[Linear] | None:
    """The rows in lowest terms, and of parallel ones the strongest."""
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
