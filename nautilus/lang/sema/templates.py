"""Builds expressions from formulas in the language's notation, for programs that the compiler writes itself.

The results are only for printing: only their reads and casts carry a true type.
"""

import ast
from functools import cache, reduce

from nautilus.lang.ir.builtins import COMPARISONS, CONSTANTS, FLOAT_TESTS, FUNCTIONS
from nautilus.lang.ir.dtypes import BOOL, DTYPES, F64, I64, U64
from nautilus.lang.ir.expr import Const, Expr, Op, Var, substitute

_NAMES: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.BitAnd: "bitand", ast.BitOr: "bitor", ast.BitXor: "bitxor"},
    **{ast.LShift: "shl", ast.RShift: "shr", ast.And: "and", ast.Or: "or"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.USub: "neg", ast.Invert: "invert", ast.Not: "not"},
}


def fill(formula: str, /, **operands: Expr | float) -> Expr:
    """Parses a formula and puts the operands in place of its names.

    For example, `fill("x * sigmoid(x) if i < 3 else 0", x=read, i=index)`. The formula is never a user's text.
    """
    template = _parsed(formula)
    return substitute(template, {name: term(operands[name]) for name in template.free})


def term(value: Expr | float) -> Expr:
    """Converts a Python number to a constant, and leaves an expression as it is."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool):
        return Const(value, BOOL)
    return Const(value, F64 if isinstance(value, float) else I64 if value < 2**63 else U64)


@cache
def _parsed(formula: str) -> Expr:
    return _expression(ast.parse(formula, mode="eval").body)


def _operation(name: str, *args: Expr) -> Expr:
    """Builds an operation. Its type is never i64, which the simplifier would take for arithmetic on indices."""
    if name in COMPARISONS.values() or name in ("and", "or", "not", *FLOAT_TESTS):
        return Op(name, args, BOOL)
    return Op(name, args, F64)


def _expression(node: ast.expr) -> Expr:
    match node:
        case ast.Constant(value=bool() | int() | float() as value):
            return term(value)
        case ast.Name(id=name):
            return term(CONSTANTS[name]) if name in CONSTANTS else Var(name)
        case ast.UnaryOp(op=op, operand=operand):
            return _operation(_NAMES[type(op)], _expression(operand))
        case ast.BinOp(left=left, op=op, right=right):
            return _operation(_NAMES[type(op)], _expression(left), _expression(right))
        case ast.BoolOp(op=op, values=values):
            return reduce(lambda a, b: _operation(_NAMES[type(op)], a, b), map(_expression, values))
        case ast.Compare(left=left, ops=ops, comparators=rest):
            sides = [_expression(side) for side in (left, *rest)]
            tests = (_operation(_NAMES[type(op)], a, b) for op, a, b in zip(ops, sides, sides[1:], strict=False))
            return reduce(lambda a, b: _operation("and", a, b), tests)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return _operation("select", *map(_expression, (test, body, orelse)))
        case ast.Call(func=ast.Name(id=name), args=[arg]) if name in DTYPES:
            return Op("cast", (_expression(arg),), DTYPES[name])
        case ast.Call(func=ast.Name(id=name), args=args) if name in FUNCTIONS:
            return _operation(name, *map(_expression, args))
    raise ValueError(f"not a formula: {ast.unparse(node)}")
