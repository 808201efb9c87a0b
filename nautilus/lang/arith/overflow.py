"""Marks the i64 arithmetic that may overflow, so that the simplifier can take all the rest for exact.

Sums and products may be regrouped whether or not they wrap. It is `//`, `%`, `min`, a comparison or a subscript that
shows the difference: `(i * big) % big` is 0 only if the product fits. So each operand of those is either *safe*, far
inside an i64, or stands in `wrapped(...)`. That computes nothing, and rules see it as one value that may be any i64.

A flattened subscript such as `(b * H + y) * W + x` is safe for any arrays that fit in memory, though not for all
dynamic sizes below 2**31. Such a product of sizes is assumed to be small, and the assumption is checked at launch.
"""

from collections.abc import Collection, Mapping
from enum import Enum

from nautilus.lang.arith.magnitudes import ANY_I64, MOST_TERMS, Bound, Magnitude, Monomial, largest, magnitude_of
from nautilus.lang.arith.simplify import SAFE, is_wrapped
from nautilus.lang.ir.algorithm import Range, SizeLimit
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Expr, Op, Var, nodes, rewrite
from nautilus.lang.ir.limits import MAX_EXTENT

ASSUMED = SAFE // 2 // MOST_TERMS  # what an assumed term stays below
FARTHEST_INDEX = MAX_EXTENT  # no loop that starts near 0 gets beyond this, whatever its bound says
_STRIDE = 2**24  # a larger factor beside a dynamic size is taken for a hash's, and nothing is assumed of it
_TILE = 2**10  # an index is taken to reach at least this, since tiles overhang a short loop
_POLYNOMIAL = ("add", "sub", "mul", "neg")  # these may be regrouped even where they wrap
_OVERFLOWING = (*_POLYNOMIAL, "shl", "abs")


class Policy(Enum):
    """How to treat a product of dynamic sizes that is not yet assumed to be small."""

    WRAP = "it may overflow"
    ASSUME = "it is assumed from now on, which becomes a limit on the sizes"
    TRUST = "it comes from an expression that was marked before, and so its values are within those limits already"


def wrapped(expr: Expr) -> Expr:
    """Marks a value as one that may have overflowed."""
    return expr if isinstance(expr, Const) or is_wrapped(expr) else Op("wrapped", (expr,), I64)


def unwrapped(expr: Expr) -> Expr:
    """Removes all the `wrapped` marks from an expression. Its value stays the same."""
    return rewrite(expr, lambda node: node.args[0] if is_wrapped(node) else node)


def _is_one_of(names: Collection[str], node: Expr) -> bool:
    return isinstance(node, Op) and node.name in names and node.dtype == I64


def may_overflow(expr: Expr) -> bool:
    """Whether the outermost operation can leave the range of an i64."""
    return _is_one_of(_OVERFLOWING, expr)


class Wrapping:
    """Marks the expressions of one stage. A variable that is neither a size nor an entered index may be any i64.

    `assumed` is shared by a kernel's stages. It gives, for a product of sizes, a factor with which it is below ASSUMED.
    """

    def __init__(self, sizes: Collection[str], assumed: dict[Monomial, int]) -> None:
        self._assumed = assumed
        self._variables: dict[str, Magnitude] = {name: Magnitude.of_size(name) for name in sizes}
        self._magnitudes: dict[Expr, Magnitude] = {}
        self._marked: dict[Expr, Expr] = {}

    def enter(self, index: Range) -> None:
        """Declares an index, whose ends are marked already.

        Call it before marking any expression that uses the index.
        """
        below, above = self.magnitude(index.lo).below, self.magnitude(index.hi).above
        if not self.is_small(above, Policy.TRUST):
            above = Bound.of(FARTHEST_INDEX)
        elif above.terms.keys() <= {()}:
            above |= Bound.of(_TILE)
        self._variables[index.name] = Magnitude(below, above)

    def mark(self, expr: Expr, policy: Policy = Policy.WRAP) -> Expr:
        """Returns the expression with every `wrapped` mark that it needs, and no other."""
        for node in nodes(expr, enter=lambda node: node not in self._marked):
            args = [self._marked[arg] for arg in node.args]
            if is_wrapped(node):
                is_safe = self.cannot_overflow(args[0], Policy.WRAP if policy is Policy.TRUST else policy)
                found = args[0] if is_safe else wrapped(*args)
            elif _is_one_of(_POLYNOMIAL, node):
                found = node.with_args(tuple(args))
            else:
                found = node.with_args(tuple(self._operand(arg, policy) for arg in args))
            self._marked[node] = found
        return self._operand(self._marked[expr], policy)

    def _operand(self, expr: Expr, policy: Policy) -> Expr:
        is_data = bool(expr.tensors) and not _is_one_of(_POLYNOMIAL, expr)  # which no rule takes apart
        return expr if expr.dtype != I64 or is_data or self.cannot_overflow(expr, policy) else wrapped(expr)

    def cannot_overflow(self, expr: Expr, policy: Policy = Policy.WRAP) -> bool:
        return self.is_small(self.magnitude(expr).size, policy)

    def is_small(self, bound: Bound, policy: Policy = Policy.WRAP) -> bool:
        """Whether a bound is safe for all sizes within the limits, to which Policy.ASSUME may add."""
        if bound.worst <= SAFE // 2:
            return True
        large = {
            monomial: c
            for monomial, c in bound.terms.items()
            if largest(monomial, c) > ASSUMED and c > self._assumed.get(monomial, 0)
        }
        products = {monomial: c for monomial, c in large.items() if len(monomial) > 1 and c <= _STRIDE}
        rest = Bound({monomial: c for monomial, c in large.items() if monomial not in products})
        if rest.worst > SAFE // 2 or (products and policy is Policy.WRAP):
            return False
        if policy is Policy.ASSUME:
            self._assumed.update(products)
        return True

    def magnitude(self, expr: Expr) -> Magnitude:
        """Bounds an i64 expression that is marked already."""
        for node in nodes(expr, enter=lambda node: node.dtype == I64 and node not in self._magnitudes):
            self._magnitudes[node] = self._measure(node)
        return self._magnitudes[expr]

    def _measure(self, node: Expr) -> Magnitude:
        match node:
            case Const(value):
                return Magnitude.between(int(value), int(value))
            case Var(name):
                return self._variables.get(name, ANY_I64)
            case Op("wrapped", (inner,)):
                return ANY_I64 if may_overflow(inner) else self._magnitudes[inner]
            case Op("cast" | "promote", (inner,)) if inner.dtype != I64:
                return Magnitude.of_type(inner.dtype.carrier)
            case Op() if node.name not in ("pad", "edge") and any(arg.dtype == I64 for arg in node.args):
                found = magnitude_of(node, [self._magnitudes[arg] for arg in node.args if arg.dtype == I64])
                overflows = may_overflow(node) and max(found.size.terms.values(), default=0) >= 2**63
                return ANY_I64 if overflows else found
        return ANY_I64


def launch_limits(assumed: Mapping[Monomial, int]) -> list[SizeLimit]:
    """Turns each product of sizes that was assumed to be small into a limit that launches check."""
    return [SizeLimit(monomial, ASSUMED // factor) for monomial, factor in assumed.items()]
