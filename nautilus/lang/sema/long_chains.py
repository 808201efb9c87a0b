"""Long chains of operators as shallow trees."""

from collections.abc import Sequence

from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.sema.operators import binary
from nautilus.lang.sema.types import Value, convert, numeric, unify
from nautilus.lang.syntax.ast import Name

_RUN = 32  # operands that are always combined from left to right, as written
_OPPOSITE = {"+": "-", "-": "+"}
_LOGIC = ({"and"}, {"or"})
_BITS = ({"&"}, {"|"}, {"^"})
_ARITHMETIC = ({"+", "-"}, {"*"})


def balanced(values: Sequence[Value], symbols: Sequence[Name]) -> Value:
    """The value of `values[0] symbols[0] values[1] ...`, reassociated if it is long."""
    used = {symbol.text for symbol in symbols}
    if len(values) <= _RUN or not any(used <= group for group in (*_LOGIC, *_BITS, *_ARITHMETIC)):
        return _in_order(values, symbols)
    if used in _LOGIC or (used in _BITS and all(value.dtype == BOOL for value in values)):
        return _tree(values, symbols)
    # Each operand is converted as it would be from left to right, so only a stretch with one type is regrouped.
    stretch, joints = [values[0]], list[Name]()
    for symbol, value in zip(symbols, values[1:], strict=True):
        first = stretch[0]
        _, dtype, weak = unify([numeric(first), numeric(value)], symbol.span)
        if (dtype, weak) == (first.dtype, first.weak) and not (used in _BITS and dtype.is_float):
            stretch.append(Value(convert(numeric(value), dtype), weak))
            joints.append(symbol)
        else:
            stretch, joints = [binary(symbol.text, _tree(stretch, joints), value, symbol.span)], []
    return _tree(stretch, joints)


def _tree(values: Sequence[Value], symbols: Sequence[Name]) -> Value:
    if len(values) <= _RUN:
        return _in_order(values, symbols)
    half = len(values) // 2
    joint, rest = symbols[half - 1], symbols[half:]
    if joint.text == "-":
        rest = [Name(_OPPOSITE[symbol.text], symbol.span) for symbol in rest]
    return binary(joint.text, _tree(values[:half], symbols[: half - 1]), _tree(values[half:], rest), joint.span)


def _in_order(values: Sequence[Value], symbols: Sequence[Name]) -> Value:
    total = values[0]
    for symbol, value in zip(symbols, values[1:], strict=True):
        total = binary(symbol.text, total, value, symbol.span)
    return total
