"""Float expressions as polynomials, to tell whether two spellings mean the same."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import reduce

from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Const, Expr, Op, nodes

Monomial = frozenset[tuple[Expr, int]]  # atoms and their powers
Polynomial = Mapping[Monomial, float]

_MOST_TERMS = 32  # a longer one stays an atom
_RATIONAL = ("add", "sub", "neg", "mul", "div", "promote")


def atom(expr: Expr) -> Polynomial:
    return {frozenset({(expr, 1)}): 1.0}


def constant(value: float) -> Polynomial:
    return {frozenset(): value} if value else {}


def plus(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        old = total.pop(monomial, 0.0)
        if not math.isclose(old, -sign * coefficient, rel_tol=1e-12):
            total[monomial] = old + sign * coefficient
    return total


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            powers = Counter(dict(left))
            powers.update(dict(right))
            total = plus(total, {frozenset(item for item in powers.items() if item[1]): x * y})
    return total


def inverse(single: Polynomial) -> Polynomial:
    ((monomial, coefficient),) = single.items()
    return {frozenset((factor, -power) for factor, power in monomial): 1 / coefficient}


def _applied(operation: Op, operands: list[Polynomial]) -> Polynomial:
    match operation.name, operands:
        case "add" | "sub", [a, b]:
            return plus(a, b, 1 if operation.name == "add" else -1)
        case "neg", [a]:
            return plus({}, a, -1)
        case "mul", [a, b]:
            return times(a, b)
        case "div", [a, b]:
            return times(a, inverse(b if len(b) == 1 else atom(operation.args[1])))
    return operands[0]  # a conversion that changes no value


def polynomial(root: Expr) -> Polynomial:
    """An expression multiplied out. Its atoms are the parts that are not sums, products or quotients."""
    done: dict[Expr, Polynomial] = {}
    carrier = root.dtype.carrier

    def is_rational(node: Expr) -> bool:
        is_exact = isinstance(node, Op) and (node.name in _RATIONAL or (node.name, node.dtype) == ("cast", carrier))
        return is_exact and node.args[0].dtype.carrier == carrier

    def get(node: Expr) -> Polynomial:
        if isinstance(node, Const) and math.isfinite(node.value):
            return constant(node.value)
        return done[node] if node in done else atom(node)

    for node in nodes(root, enter=is_rational):
        assert isinstance(node, Op)
        found = _applied(node, [get(arg) for arg in node.args])
        if len(found) <= _MOST_TERMS:
            done[node] = found
    return get(root)


def spelt(form: Polynomial, dtype: DType) -> Expr:
    """A polynomial as an expression."""
    terms = []
    for monomial, coefficient in form.items():
        term: Expr = Const(coefficient, dtype)
        for factor, power in sorted(monomial, key=repr):
            for _ in range(abs(power)):
                is_first = power > 0 and term is Const(1, dtype)
                term = factor if is_first else Op("mul" if power > 0 else "div", (term, factor), dtype)
        terms.append(term)
    return reduce(lambda a, b: Op("add", (a, b), dtype), terms) if terms else Const(0, dtype)
