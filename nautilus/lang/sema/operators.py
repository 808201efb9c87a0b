"""The operators and built-in functions on typed values. A long chain of operators becomes a shallow tree."""

from collections.abc import Sequence
from functools import reduce

from nautilus.errors import ProgramError, Span
from nautilus.lang.ir.builtins import (
    ARITHMETIC,
    BITS,
    COMPARISONS,
    FLOAT_TESTS,
    RANDOM_FUNCTIONS,
    REAL_FUNCTIONS,
    ROUNDINGS,
)
from nautilus.lang.ir.dtypes import BOOL, F32, F64, I64, U64, DType
from nautilus.lang.ir.expr import FALSE, TRUE, Const, Expr, Op
from nautilus.lang.sema.bits import popcount
from nautilus.lang.sema.types import Value, cast, convert, fold, numeric, own_type, promote, real, settled, unify
from nautilus.lang.syntax.ast import Identifier

_LOGIC_OF_BITS = {"&": "and", "|": "or", "^": "!="}
_SMALL_POWERS = (1, 2, 3, 4)  # computed as products
_LONGEST_UNBALANCED = 32  # operands that are always combined from left to right, as written
_OPPOSITE = {"+": "-", "-": "+"}
_LOGIC = ({"and"}, {"or"})
_BITS = ({"&"}, {"|"}, {"^"})
_ARITHMETIC = ({"+", "-"}, {"*"})


def truth(value: Value) -> Expr:
    """Converts a value to a condition. A number counts as true when it is not zero."""
    if value.dtype == BOOL:
        return value.expr
    expr = settled(value)
    return fold("ne", (expr, Const(0, expr.dtype)), BOOL)


def unary(symbol: str, value: Value, span: Span) -> Value:
    if symbol == "not" or (symbol == "~" and value.dtype == BOOL):
        return Value(fold("not", (truth(value),), BOOL))
    if symbol == "~" and value.dtype.is_float:
        raise ProgramError(f"~ needs an integer or a bool, but this is {own_type(value)}", span)
    value = numeric(value)
    if symbol == "+":
        return value
    if symbol == "-" and value.expr is Const(2**63, U64):
        return Value(Const(-(2**63)), weak=True)
    return Value(fold("neg" if symbol == "-" else "invert", (value.expr,), value.dtype), value.weak)


def binary(symbol: str, a: Value, b: Value, span: Span) -> Value:
    """Applies a binary operator, after converting its operands to the type that they have in common."""
    if symbol in _LOGIC_OF_BITS and a.dtype == b.dtype == BOOL:
        symbol = _LOGIC_OF_BITS[symbol]
    if symbol in ("and", "or"):
        return Value(logic(symbol, truth(a), truth(b)))
    if symbol in COMPARISONS:
        return Value(_comparison(COMPARISONS[symbol], a, b, span))
    a, b = numeric(a), numeric(b)
    if (symbol in BITS or symbol == "//") and (a.dtype.is_float or b.dtype.is_float):
        hints = {"^": "a power is written **", "//": "write floor(a / b); comments start with #"}
        message = f"{symbol} needs integers, but is given {own_type(a)} and {own_type(b)}"
        raise ProgramError(message, span, hints.get(symbol, "cast with i32(...)"))
    exponent = b.expr.value if symbol == "**" and b.weak and isinstance(b.expr, Const) else 0
    args, dtype, weak = unify([a, b], span)
    if not dtype.is_float and (symbol == "/" or (weak and exponent < 0)):
        dtype = F64 if weak else F32
        args = promote(a.expr, dtype), promote(b.expr, dtype)
    if exponent in _SMALL_POWERS:
        base = args[0] if args[0].dtype == dtype else fold("promote", args[:1], dtype)
        square = fold("mul", (base, base), dtype)
        rest = square if exponent == 4 else base
        power = base if exponent == 1 else square if exponent == 2 else fold("mul", (square, rest), dtype)
        return Value(power, weak)
    return Value(fold(ARITHMETIC.get(symbol) or BITS[symbol], args, dtype), weak)


def logic(name: str, a: Expr, b: Expr) -> Expr:
    """Builds `a and b` or `a or b`, folding constants."""
    decides, neutral = (FALSE, TRUE) if name == "and" else (TRUE, FALSE)
    if decides in (a, b):
        return decides
    return b if a is neutral else a if b is neutral else Op(name, (a, b), BOOL)


def _comparison(name: str, a: Value, b: Value, span: Span) -> Expr:
    if a.dtype == b.dtype == BOOL and name in ("eq", "ne"):
        return fold(name, (a.expr, b.expr), BOOL)
    a, b = (numeric(value) if value.dtype == BOOL else value for value in (a, b))
    if a.dtype.is_integer and b.dtype.is_integer and a.weak != b.weak:
        # An index or a size that wrapped into a narrower type would compare wrongly.
        loose, firm = (a.expr, b.dtype) if a.weak else (b.expr, a.dtype)
        if firm != U64 and not (isinstance(loose, Const) and 0 <= loose.value < 2**31):
            return fold(name, (promote(a.expr, I64), promote(b.expr, I64)), BOOL)
        if isinstance(loose, Const) and loose.value < 0:
            return fold(name, (loose, Const(0)) if a.weak else (Const(0), loose), BOOL)
    args, dtype, weak = unify([a, b], span)
    if weak and dtype == F64 and not all(isinstance(arg, Const) for arg in args):
        dtype = F64 if F64 in (own_type(a), own_type(b)) else F32
        args = convert(a, dtype), convert(b, dtype)
    return fold(name, args, BOOL)


def choose(condition: Expr, then: Value, otherwise: Value, span: Span) -> Value:
    """Builds `then if condition else otherwise`, in the type that the two have in common."""
    args, dtype, weak = unify([then, otherwise], span)
    if isinstance(condition, Const):
        return Value(labelled(args[0] if condition.value else args[1], dtype), weak)
    return Value(Op("select", (condition, *args), dtype), weak)


def labelled(expr: Expr, dtype: DType) -> Expr:
    """Gives a value exactly this type, without rounding it."""
    return expr if expr.dtype == dtype else fold("promote", (expr,), dtype)


def function(name: str, values: list[Value], span: Span) -> Value:
    """Applies a built-in function."""
    first = values[0]
    if name == "clamp":
        return function("min", [function("max", values[:2], span), values[2]], span)
    if name in ("min", "max"):
        return reduce(lambda a, b: _min_or_max(name, a, b, span), values)
    if name == "popcount":
        return popcount(first, span)
    if name in FLOAT_TESTS:
        return Value(fold(name, (settled(first),), BOOL) if first.dtype.is_float else FALSE)
    if name in RANDOM_FUNCTIONS:  # each integer keeps its type, since none holds both i64 and u64
        return Value(fold(name, tuple(value.expr for value in values), F32))
    if name == "atan2":
        args, dtype, weak = unify([numeric(value) for value in values], span)
        if not dtype.is_float:
            args, dtype, weak = unify([real(value) for value in values], span)
        return Value(fold(name, args, dtype), weak)
    first = real(first) if name in REAL_FUNCTIONS else numeric(first)
    if name in ROUNDINGS and not first.dtype.is_float:
        return first
    return Value(fold(name, (first.expr,), first.dtype), first.weak)


def _saturated(value: Value, other: Value) -> Value:
    """Clamps a weak integer in `min` or `max` to the other operand's type, so that a huge one sets no limit."""
    dtype = numeric(other).dtype.carrier
    if not value.weak or other.weak or value.dtype != I64 or dtype.is_float or dtype == I64:
        return value
    is_inside = isinstance(value.expr, Op) and value.expr.name == "promote" and value.expr.args[0].dtype == dtype
    return value if is_inside else Value(promote(cast(value, dtype), I64), weak=True)


def _min_or_max(name: str, a: Value, b: Value, span: Span) -> Value:
    args, dtype, weak = unify([_saturated(a, b), _saturated(b, a)], span)
    if dtype == BOOL:
        return Value(logic("and" if name == "min" else "or", *args))
    return Value(fold(name, args, dtype), weak)


def balanced(values: Sequence[Value], symbols: Sequence[Identifier]) -> Value:
    """Builds `values[0] symbols[0] values[1] ...`, reassociated into a shallow tree if it is long."""
    used = {symbol.text for symbol in symbols}
    if len(values) <= _LONGEST_UNBALANCED or not any(used <= group for group in (*_LOGIC, *_BITS, *_ARITHMETIC)):
        return _in_order(values, symbols)
    if used in _LOGIC or (used in _BITS and all(value.dtype == BOOL for value in values)):
        return _tree(values, symbols)
    # Each operand is converted as it would be from left to right, so only a stretch with one type is regrouped.
    stretch, joints = [values[0]], list[Identifier]()
    for symbol, value in zip(symbols, values[1:], strict=True):
        first = stretch[0]
        _, dtype, weak = unify([numeric(first), numeric(value)], symbol.span)
        if (dtype, weak) == (first.dtype, first.weak) and not (used in _BITS and dtype.is_float):
            stretch.append(Value(convert(numeric(value), dtype), weak))
            joints.append(symbol)
        else:
            stretch, joints = [binary(symbol.text, _tree(stretch, joints), value, symbol.span)], []
    return _tree(stretch, joints)


def _tree(values: Sequence[Value], symbols: Sequence[Identifier]) -> Value:
    if len(values) <= _LONGEST_UNBALANCED:
        return _in_order(values, symbols)
    half = len(values) // 2
    joint, rest = symbols[half - 1], symbols[half:]
    if joint.text == "-":
        rest = [Identifier(_OPPOSITE[symbol.text], symbol.span) for symbol in rest]
    return binary(joint.text, _tree(values[:half], symbols[: half - 1]), _tree(values[half:], rest), joint.span)


def _in_order(values: Sequence[Value], symbols: Sequence[Identifier]) -> Value:
    total = values[0]
    for symbol, value in zip(symbols, values[1:], strict=True):
        total = binary(symbol.text, total, value, symbol.span)
    return total
