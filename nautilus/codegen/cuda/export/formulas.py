"""How the launcher spells formulas of dynamic sizes, values and text. The arithmetic itself is in host.h."""

import math
from collections.abc import Mapping

from nautilus.errors import CompilerBug
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import Const, Expr, Op, Var

_INFIX = {"add": "+", "sub": "-", "mul": "*"}
_FUNCTIONS = {"floordiv", "mod", "min", "max", "abs", "neg", "select", "bitand", "bitor", "bitxor"}
_FUNCTIONS |= {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"}
_KEYWORDS = {"bitand", "bitor", "and", "or", "not"}


def formula(expr: Expr, spelt: Mapping[str, str]) -> str:
    """Spells an expression of dynamic sizes as a `host::Size`, or as a number that converts to one."""

    def spell(node: Expr, is_operand: bool = False) -> str:
        match node:
            case Const(value):
                return literal(int(value))
            case Var(name):
                return f"host::Size({spelt[name]})"
            case Op(name, (a, b)) if name in _INFIX:
                text = f"{spell(a, True)} {_INFIX[name]} {spell(b, True)}"
                return f"({text})" if is_operand else text
            case Op(name, args) if name in _FUNCTIONS:
                function = f"{name}_" if name in _KEYWORDS else name
                return f"host::{function}({', '.join(map(spell, args))})"
        raise CompilerBug(f"the launcher cannot compute {node}")

    return spell(simplify(expr))  # which leaves no operation on two plain numbers


def literal(value: bool | int | float) -> str:
    """A number as C++ spells it."""
    if isinstance(value, float):
        if math.isinf(value):
            return "INFINITY" if value > 0 else "-INFINITY"
        return "NAN" if math.isnan(value) else repr(value)
    if value == -(2**63):
        return "INT64_MIN"
    return f"{value}ull" if value >= 2**63 else str(int(value))


def string(text: str) -> str:
    """A C string literal, with every character escaped that could end it."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data) + '"'
