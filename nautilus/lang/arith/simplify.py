"""Integer arithmetic on indices: linear forms, ranges of values, and a simplifier.

An i64 expression is a Linear form over atoms: variables, reads, and operations that are not linear. The rules take
arithmetic for exact. What may overflow either reads a tensor or stands in `wrapped(...)` (see overflow.py), and is
never taken apart.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from nautilus.lang.ir.dtypes import BOOL, I32, I64, U32
from nautilus.lang.ir.expr import FALSE, TRUE, Const, Expr, Op, Var, all_of, as_int, nodes, select

Interval = tuple[float, float]  # both ends included; integers, or infinite
ANY: Interval = (-math.inf, math.inf)
ALL_I64: Interval = (-(2**63), 2**63 - 1)
SAFE = 2**58  # a few values up to this size can be added to each other, and to a clamped one, with no overflow
FAR = 2**60  # beyond every safe value: to clamp a value here changes no comparison with one
_LARGEST_COEFFICIENT = 2**62  # a sum with a larger one stays as it was written, since the constant may not fit an i64


@dataclass(frozen=True)
class Linear:
    """A linear form: the sum of `constant` and of each atom times its coefficient."""

    terms: Mapping[Expr, int]
    constant: int = 0

    def __add__(self, other: "Linear") -> "Linear":
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Linear({atom: c for atom, c in terms.items() if c}, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Linear":
        return Linear({atom: c * factor for atom, c in self.terms.items() if factor}, self.constant * factor)

    def __sub__(self, other: "Linear") -> "Linear":
        return self + other * -1

    def partition(self, belongs: Callable[[Expr, int], bool]) -> tuple["Linear", "Linear"]:
        """Splits the form in two: the terms that `belongs` accepts, and the rest with the constant."""
        chosen = {atom: c for atom, c in self.terms.items() if belongs(atom, c)}
        return Linear(chosen), Linear({a: c for a, c in self.terms.items() if a not in chosen}, self.constant)

    def divided(self, divisor: int) -> "Linear":
        """Divides each coefficient and the constant, rounding down."""
        return Linear({atom: c // divisor for atom, c in self.terms.items()}, self.constant // divisor)

    @property
    def expr(self) -> Expr:
        """The canonical expression: additions before subtractions, large coefficients first, the constant last."""
        total: Expr | None = None
        constant = self.constant
        for atom, c in sorted(self.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]), _order(term[0]))):
            term = atom if abs(c) == 1 else atom * abs(c)
            if total is None and c < 0:
                total, constant = Const(constant) - term, 0
            else:
                total = term if total is None else total + term if c > 0 else total - term
        if total is None:
            return Const(constant)
        return total + constant if constant > 0 else total - -constant if constant else total


@lru_cache(maxsize=1 << 14)
def _order(atom: Expr) -> str:
    """Returns the key that sorts atoms with equal coefficients, the same in every process."""
    if isinstance(atom, Var):
        return atom.name
    return " ".join(getattr(node, "name", None) or getattr(node, "tensor", None) or repr(node) for node in nodes(atom))


@lru_cache(maxsize=1 << 16)
def linear(expr: Expr) -> Linear:
    """Returns the linear form of an expression as it stands: nothing inside an atom is simplified."""
    if expr.dtype == I64:
        match expr:
            case Const(value):
                return Linear({}, int(value))
            case Op("add", (a, b)):
                return linear(a) + linear(b)
            case Op("sub", (a, b)):
                return linear(a) - linear(b)
            case Op("neg", (a,)):
                return linear(a) * -1
            case Op("mul", (a, Const(c)) | (Const(c), a)):
                return linear(a) * int(c)
    return Linear({expr: 1})


def is_wrapped(expr: Expr) -> bool:
    """Whether the expression is marked as one that may have overflowed."""
    return isinstance(expr, Op) and expr.name == "wrapped"


def is_exact(form: Linear) -> bool:
    """Whether the terms may be moved across a comparison or out of a quotient."""
    return abs(form.constant) <= FAR and all(abs(c) <= FAR and not is_wrapped(x) for x, c in form.terms.items())


@lru_cache(maxsize=1 << 14)
def divisor_of(expr: Expr) -> int:
    """Returns the largest number known to divide every value of the expression; 0 if it is always 0."""
    form = linear(expr)
    return math.gcd(form.constant, *(c * _atom_divisor(atom) for atom, c in form.terms.items()))


def _atom_divisor(atom: Expr) -> int:
    match atom:
        case Op("mul", (a, b)) if atom.dtype == I64:
            return divisor_of(a) * divisor_of(b)
        case Op("min" | "max" | "mod" | "bitxor", (a, b)) | Op("select", (_, a, b)) if atom.dtype == I64:
            common = math.gcd(divisor_of(a), divisor_of(b))
            return common & -common if atom.name == "bitxor" else common
    return 1


_FOLD: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
}


def _wrap(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _times(a: float, b: float) -> float:
    """Multiplies two ends of intervals. Zero times infinity is zero."""
    return a * b if a and b else 0


def _floor(a: float, b: float) -> float:
    """Divides two ends of intervals, either of which may be infinite."""
    return a if math.isinf(a) else 0 if math.isinf(b) and a >= 0 else a // b


def _product_bounds(x: Interval, y: Interval) -> Interval:
    corners = [_times(a, b) for a in x for b in y]
    return min(corners), max(corners)


def _quotient_bounds(x: Interval, divisor: Interval) -> Interval:
    (a, b), (c, d) = x, divisor
    if c < 0:
        return -max(-a, b), max(-a, b)
    corners = [_floor(end, by) for end in x for by in (max(c, 1), max(d, 1))]
    if c == 0:
        corners.append(0)  # x // 0 is 0
    return min(corners), max(corners)


def _remainder_bounds(x: Interval, divisor: Interval) -> Interval:
    (a, b), (c, d) = x, divisor
    if c < 0:
        return c + 1, max(0, d - 1)
    return 0, max(0, min(d - 1, b) if a >= 0 else d - 1)


def _and_bounds(x: Interval, y: Interval) -> Interval:
    masks = [hi for lo, hi in (x, y) if lo >= 0]
    return (0, min(masks)) if masks else ANY


def _or_bounds(x: Interval, y: Interval) -> Interval:
    most = max(x[1], y[1])
    return (0, (1 << int(most).bit_length()) - 1) if min(x[0], y[0]) >= 0 and most < math.inf else ANY


# Interval arithmetic: each takes the intervals of the operands.
_BOUNDS: dict[str, Callable[..., Interval]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "neg": lambda x: (-x[1], -x[0]),
    "mul": _product_bounds,
    "floordiv": _quotient_bounds,
    "mod": _remainder_bounds,
    "min": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "max": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "select": lambda _, x, y: (min(x[0], y[0]), max(x[1], y[1])),
    "bitand": _and_bounds,
    "bitor": _or_bounds,
    "bitxor": _or_bounds,
    "lookup": lambda _, *entries: (min(lo for lo, _ in entries), max(hi for _, hi in entries)),
    "warp_uniform": lambda x: x,
    "wrapped": lambda x: x,
}


def _narrow_bounds(expr: Expr, depth: int = 6) -> Interval:
    """Bounds a 32-bit integer by the constants in it, as in `clamp(K[b], 1, 64) - 1`."""
    least, most = expr.dtype.carrier.limits
    if isinstance(expr, Const):
        return expr.value, expr.value
    if depth and isinstance(expr, Op) and expr.name in ("add", "sub", "min", "max"):
        lo, hi = _BOUNDS[expr.name](*(_narrow_bounds(arg, depth - 1) for arg in expr.args))
        if least <= lo and hi <= most:
            return lo, hi
    return least, most


# Candidates of one search simplify much the same expressions. The key has the intervals of the variables.
_REMEMBERED: dict[tuple[object, ...], Expr] = {}
_MOST_REMEMBERED = 1 << 17


class Ranges:
    """Bounds and simplifies expressions, given an interval for each variable.

    One that is not listed may be anything.
    """

    def __init__(self, intervals: Mapping[str, Interval] | None = None) -> None:
        self.intervals = dict(intervals or {})
        self._bounds: dict[Expr, Interval] = {}
        self._simplified: dict[Expr, Expr] = {}

    def __or__(self, more: Mapping[str, Interval]) -> "Ranges":
        return Ranges({**self.intervals, **more})

    def add(self, more: Mapping[str, Interval]) -> None:
        """Sets the intervals of more variables, in place."""
        self.intervals.update(more)
        self._bounds.clear()
        self._simplified.clear()

    def bounds(self, expr: Expr) -> Interval:
        """Returns an interval that holds every value of an i64 expression."""
        if expr not in self._bounds:
            for node in nodes(expr, enter=lambda node: node not in self._bounds):
                lo, hi = self._node_bounds(node) if node.dtype == I64 else ANY
                wraps = (node.tensors or is_wrapped(node)) and (lo < -(2**63) or hi >= 2**63)
                self._bounds[node] = ALL_I64 if wraps else (lo, hi)
        return self._bounds[expr]

    def _node_bounds(self, node: Expr) -> Interval:
        if isinstance(node, Const):
            return node.value, node.value
        if isinstance(node, Var):
            return self.intervals.get(node.name, ANY)
        if not isinstance(node, Op):
            return ANY
        if rule := _BOUNDS.get(node.name):
            return rule(*[self._bounds[arg] for arg in node.args])
        if node.name in ("promote", "cast") and node.args[0].dtype.carrier in (I32, U32):
            return _narrow_bounds(node.args[0])
        if node.name == "abs" and not node.tensors:
            lo, hi = self._bounds[node.args[0]]
            return max(0, lo, -hi), max(-lo, hi)
        return ANY

    def _span(self, form: Linear) -> Interval:
        lo: float = form.constant
        hi = lo
        for atom, c in form.terms.items():
            a, b = self.bounds(atom)
            lo, hi = lo + c * (a if c > 0 else b), hi + c * (b if c > 0 else a)
        return lo, hi

    def cannot_overflow(self, expr: Expr) -> bool:
        """Whether the terms of an i64 expression are small, even with none cancelling another."""
        form = linear(expr)
        sizes = (abs(c) * max(1, *map(abs, self.bounds(atom))) for atom, c in form.terms.items())
        return abs(form.constant) + sum(sizes) <= SAFE

    def proves(self, condition: Expr) -> bool:
        """Whether the condition simplifies to true."""
        return self.simplify(condition) is TRUE

    def simplify(self, expr: Expr) -> Expr:
        """Returns an equal expression with its index arithmetic and logic in canonical form. Floats are left alone."""
        done = self._simplified
        if expr in done:
            return done[expr]
        if len(_REMEMBERED) > _MOST_REMEMBERED:
            _REMEMBERED.clear()

        def key(node: Expr) -> tuple[object, ...]:
            return node, *map(self.intervals.get, node.free)

        def is_new(node: Expr) -> bool:
            if node not in done and (found := _REMEMBERED.get(key(node))):
                done[node] = found
            return node not in done

        for node in nodes(expr, enter=is_new):
            args = tuple([done[arg] for arg in node.args])
            done[node] = _REMEMBERED[key(node)] = self._rule(node if args == node.args else node.with_args(args))
        return done[expr]

    def _rule(self, node: Expr) -> Expr:
        """Simplifies one node, whose operands are simplified already."""
        if isinstance(node, Var) and node.dtype == I64:
            lo, hi = self.intervals.get(node.name, ANY)
            return Const(int(lo)) if lo == hi else node
        if not isinstance(node, Op):
            return node
        if node.name == "shortcut" and not node.args[0].tensors:
            return node.args[0]
        if node.name in ("select", "and", "or", "not"):
            return self._logic(node)
        if any(arg.dtype != I64 for arg in node.args):
            is_widened = node.name == "promote" and node.dtype == I64 and node.args[0].dtype == I32
            return self._widened(node) if is_widened else node
        if node.tensors:
            return self._of_data(node)
        if node.dtype == BOOL and node.name in ("lt", "le", "gt", "ge", "eq", "ne"):
            left, right = map(linear, node.args)
            found = self._compare(node.name, left - right)
            return found if isinstance(found, Const) or (is_exact(left) and is_exact(right)) else node
        if node.dtype != I64:
            return node
        values = [as_int(arg) for arg in node.args]
        if node.name in _FOLD and None not in values:
            return Const(_wrap(_FOLD[node.name](*values)))
        return self._arithmetic(node)

    def _widened(self, node: Op) -> Expr:
        """Takes an index out of a sum of i32 that it cannot make overflow, as in `Page[p] * 16 + j % 16`."""
        match node.args[0]:
            case Op("add", (Op("mul", (_, Const(size))) as start, Op("promote" | "cast", (index,)))) if (
                index.dtype == I64
            ):
                lo, hi = self.bounds(index)
                if lo >= 0 and hi < int(size) & -int(size):
                    return (linear(node.with_args((start,))) + linear(index)).expr
        return node

    def _of_data(self, node: Op) -> Expr:
        """Simplifies arithmetic that reads tensors, as far as that holds however it wraps or is settled by bounds."""
        if node.name in ("add", "sub", "neg", "mul"):
            return self._arithmetic(node)
        if node.name in ("min", "max") and node.args[0] is node.args[1]:
            return node.args[0]
        if node.name in ("min", "max", "lt", "le", "gt", "ge"):
            (a, b), (c, d) = map(self.bounds, node.args[::-1] if node.name in ("gt", "ge") else node.args)
            is_strict = node.name in ("lt", "gt")
            if node.dtype == BOOL and (b < c if is_strict else b <= c):
                return TRUE
            if node.dtype == BOOL and (a >= d if is_strict else a > d):
                return FALSE
            if node.dtype == I64 and (b <= c or d <= a):
                lesser, greater = node.args if b <= c else node.args[::-1]
                return lesser if node.name == "min" else greater
        return node

    def _logic(self, node: Op) -> Expr:
        match node.name, node.args:
            case "select", (condition, then, otherwise):
                if isinstance(condition, Const):
                    return select(condition, then, otherwise)
                return then if then is otherwise else node
            case "and", _:
                return all_of(node.args)
            case "or", (a, b):
                return TRUE if TRUE in (a, b) else b if a is FALSE else a if b is FALSE or a is b else node
            case "not", (Const(value),):
                return Const(not value, BOOL)
            case "not", (Op("lt", (a, b)),) if a.dtype == I64:
                return self._rule(Op("le", (b, a), BOOL))
            case "not", (Op("le", (a, b)),) if a.dtype == I64:
                return self._rule(Op("lt", (b, a), BOOL))
        return node

    def _arithmetic(self, node: Op) -> Expr:
        match node.name, node.args:
            case "add" | "sub" | "neg" | "mul", _:
                form = _recombine(linear(node))
                if all(abs(c) < _LARGEST_COEFFICIENT for c in (form.constant, *form.terms.values())):
                    return form.expr
            case "cast", (a,):
                return a
            case "wrapped", (a,) if isinstance(a, Const) or is_wrapped(a) or self.cannot_overflow(a):
                return a
            case "floordiv", (a, Const(c)) if 0 < c <= SAFE and is_exact(linear(a)):
                return self._quotient(linear(a), int(c)).expr
            case "mod", (a, Const(c)) if 0 < c <= SAFE and is_exact(linear(a)):
                return self._remainder(linear(a), int(c)).expr
            case "min" | "max", (a, b):
                return self._min_or_max(node, a, b)
            case "bitxor" | "bitor", (a, Const(0)) | (Const(0), a):
                return a
        return node

    def _min_or_max(self, node: Op, a: Expr, b: Expr) -> Expr:
        lo, hi = self._span(linear(a) - linear(b))
        if hi <= 0 or lo >= 0:
            return a if (hi <= 0) == (node.name == "min") else b
        form = linear(a)
        if b is Const(0) and (common := math.gcd(form.constant, *form.terms.values())) > 1:
            return node.with_args((form.divided(common).expr, b)) * common  # so that comparisons see the factor
        return node

    def _separate(self, form: Linear, divisor: int) -> tuple[int, Linear, Linear]:
        """Finds the largest g that divides `divisor`, with form = g * high + low and 0 <= low < g.

        Returns all three.
        """
        for g in sorted({divisor, *(math.gcd(divisor, c) for c in form.terms.values())} - {1}, reverse=True):
            high, low = form.partition(lambda _, c, g=g: c % g == 0)  # type: ignore[misc]
            lo, hi = self._span(low)
            if math.isfinite(lo) and math.isfinite(hi) and lo // g == hi // g:
                carry = Linear({}, int(lo) // g)
                return g, high.divided(g) + carry, low - carry * g
        return 1, form, Linear({})

    def _quotient(self, form: Linear, divisor: int) -> Linear:
        if divisor == 1:
            return form
        whole, rest = form.partition(lambda _, c: c % divisor == 0)
        g, high, _ = self._separate(rest, divisor)
        if g > 1:
            return whole.divided(divisor) + self._quotient(high, divisor // g)
        carry = Linear({}, rest.constant // divisor)
        match (rest - carry * divisor).expr:
            case Op("floordiv", (inner, Const(c))) if 0 < c * divisor <= SAFE:
                atom = inner // (int(c) * divisor)
            case inner:
                atom = inner // divisor
        return whole.divided(divisor) + carry + Linear({atom: 1})

    def _remainder(self, form: Linear, divisor: int) -> Linear:
        if divisor == 1:
            return Linear({})
        _, rest = form.partition(lambda _, c: c % divisor == 0)
        g, high, low = self._separate(rest, divisor)
        if g > 1:
            return self._remainder(high, divisor // g) * g + low
        match Linear(rest.terms, rest.constant % divisor).expr:
            case Op("mod", (inner, Const(c))) if c > 0 and c % divisor == 0 and is_exact(linear(inner)):
                return self._remainder(linear(inner), divisor)
            case inner:
                return Linear({inner % divisor: 1})

    def _compare(self, name: str, difference: Linear) -> Expr:
        """Simplifies the comparison of `difference` with 0."""
        if name in ("eq", "ne"):
            lo, hi = self._span(difference)
            if lo > 0 or hi < 0 or lo == hi:
                return Const((lo == hi == 0) == (name == "eq"), BOOL)
            left, right = difference.partition(lambda _, c: c > 0)
            return Op(name, (left.expr, (right * -1).expr), BOOL)
        negative = difference if name in ("lt", "le") else difference * -1
        if name in ("le", "ge"):
            negative -= Linear({}, 1)
        lo, hi = self._span(negative)  # the condition is now `negative < 0`
        if hi < 0 or lo >= 0:
            return TRUE if hi < 0 else FALSE
        # Small terms that cannot change the answer are dropped: 4 * i + v < 8 is i < 2 for v < 4.
        for g in sorted({abs(c) for c in negative.terms.values()} - {1}, reverse=True):
            found, high, _ = self._separate(negative, g)
            if found > 1:
                return self._compare("lt", high)
        if undivided := _without_quotient(negative):
            return self._compare("lt", undivided)
        left, right = negative.partition(lambda _, c: c > 0)
        if not left.terms:
            return Op("le", (Const(right.constant + 1), (Linear(right.terms) * -1).expr), BOOL)
        return Op("lt", (left.expr, (right * -1).expr), BOOL)


def _without_quotient(negative: Linear) -> Linear | None:
    """For a form ±(x // c) + k, one with no quotient that is negative just as often: x // 4 < 2 is x < 8."""
    match list(negative.terms.items()):
        case [(Op("floordiv", (x, Const(c))), 1 | -1 as sign)] if c > 0 and not x.tensors and is_exact(linear(x)):
            bound = int(c) * (-negative.constant if sign > 0 else negative.constant + 1)
            if abs(bound) <= SAFE:
                return linear(x) - Linear({}, bound) if sign > 0 else Linear({}, bound - 1) - linear(x)
    return None


def _recombine(form: Linear) -> Linear:
    """Rewrites x // c * c + x % c as x."""
    for atom, coefficient in form.terms.items():
        match atom:
            case Op("mod", (x, Const(c))) if c > 0 and form.terms.get(x // int(c)) == coefficient * c:
                parts = Linear({atom: coefficient, x // int(c): coefficient * int(c)})
                return _recombine(form - parts + linear(x) * coefficient)
    return form


@lru_cache(maxsize=1 << 14)
def simplify(expr: Expr) -> Expr:
    """Simplifies with no knowledge of the variables."""
    return Ranges().simplify(expr)


def ceil_div(extent: Expr, factor: int) -> Expr:
    return simplify((extent + (factor - 1)) // factor)


def evaluate(expr: Expr, values: Mapping[str, int]) -> int:
    """Computes an expression in sizes, given their values. Raises ValueError if it does not become a constant."""
    result = Ranges({name: (value, value) for name, value in values.items()}).simplify(expr)
    if not isinstance(result, Const):
        raise ValueError(f"{expr} has no value from {dict(values)}")
    return int(result.value)
