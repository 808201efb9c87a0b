"""Formulas for one element, written as in the language, with the types that the language gives them."""

from nautilus.errors import Span
from nautilus.frontends.graph.symbolic import Symbolic
from nautilus.lang.ir.builtins import ARITHMETIC, BITCASTS, BITS, COMPARISONS, bitcast_from
from nautilus.lang.ir.dtypes import BOOL, DTYPES, I64, U32, U64, DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, nodes
from nautilus.lang.sema import operators, templates
from nautilus.lang.sema.types import Value, cast, convert, literal, own_type, promote, settled, unify

ScalarLike = Expr | Symbolic | bool | int | float

_SPAN = Span("<graph>", 1, 1, 0, "")
_SYMBOLS = {name: symbol for symbol, name in (ARITHMETIC | BITS | COMPARISONS | {"and": "and", "or": "or"}).items()}
_PREFIXES = {"neg": "-", "invert": "~", "not": "not"}


def scalar(formula: str, /, **operands: ScalarLike) -> Expr:
    """Builds an expression from text, as in `scalar("x * sigmoid(x) if i < 3 else 0", x=X[i], i=i)`.

    Ask `type_of` for the result's type.
    """
    return templates.fill(formula, **{name: term(value) for name, value in operands.items()})


def term(value: ScalarLike) -> Expr:
    return value.expr if isinstance(value, Symbolic) else templates.term(value)


def bits_of(element: Expr) -> Expr:
    """The bits of an element of a tensor of floats, as a signed integer of that width."""
    return Op(bitcast_from(element.dtype), (element,), DTYPES[f"i{8 * element.dtype.bytes}"])


def _value(root: Expr) -> Value:
    done: dict[Expr, Value] = {}
    for node in nodes(root):
        if isinstance(node, Const):
            done[node] = literal(node.value)
        elif isinstance(node, Var):
            done[node] = Value(node, weak=True)
        elif isinstance(node, Read) or (isinstance(node, Op) and node.name in ("cast", *BITCASTS)):
            done[node] = Value(Read("", (), node.dtype))
        else:
            assert isinstance(node, Op)
            done[node] = _applied(node.name, [done[arg] for arg in node.args])
    return done[root]


def _applied(name: str, args: list[Value]) -> Value:
    if name in _SYMBOLS:
        return operators.binary(_SYMBOLS[name], args[0], args[1], _SPAN)
    if name in _PREFIXES:
        return operators.unary(_PREFIXES[name], args[0], _SPAN)
    if name == "select":
        return operators.choose(operators.truth(args[0]), args[1], args[2], _SPAN)
    if name in ("pad", "edge"):
        return Value(Read("", (), unify(args, _SPAN)[1]))
    return operators.function(name, args, _SPAN)


def typed(root: Expr) -> Expr:
    """The formula as the language would elaborate its text, with a true type on every operation."""
    done: dict[Expr, Value] = {}
    for node in nodes(root):
        args = [done[arg] for arg in node.args]
        match node:
            case Const(number):
                done[node] = literal(number)
            case Read():
                done[node] = Value(node.with_args(tuple(promote(arg.expr, I64) for arg in args)))
            case Op("cast"):
                done[node] = Value(cast(args[0], node.dtype))
            case Op(name) if name in BITCASTS:
                done[node] = Value(node.with_args((args[0].expr,)))
            case Op("pad" | "edge" as guard):
                read, *filler = args
                done[node] = Value(Op(guard, (read.expr, *(convert(x, read.dtype) for x in filler)), read.dtype))
            case Op(name):
                done[node] = _applied(name, args)
            case _:
                done[node] = Value(node, weak=True)
    return settled(done[root])


def type_of(expr: Expr) -> DType:
    """The type of a stage with this formula."""
    return own_type(_value(expr))


def converted(expr: Expr, dtype: DType) -> Expr:
    """Converts a formula to a type. Integers wrap, as in every framework; the language's own casts saturate."""
    value = _value(expr)
    found = own_type(value)
    if value.weak and found == dtype and dtype.is_float:  # or else it would take the type of whatever reads it
        return Op("cast", (expr,), dtype)
    is_moved = not any(isinstance(n, Op) and n.name not in ("select", "pad", "edge", "cast") for n in _values_in(expr))
    if found == dtype and (is_moved or not dtype.is_integer or dtype.bytes >= 4):
        return expr
    if dtype == BOOL:
        return scalar("x != 0", x=expr)
    if dtype.is_integer and found.is_integer and not _holds(dtype, found if is_moved else found.carrier):
        expr = _wrapped(expr, found, dtype)
    return Op("cast", (expr,), dtype)


def wrapped_number(number: int, dtype: DType) -> int:
    """The integer of that type with the same low bits: -1 is 255 as a u8."""
    span = 1 << 8 * dtype.bytes
    lowest = -span // 2 if dtype.kind == "int" else 0
    return (number - lowest) % span + lowest


def _values_in(expr: Expr) -> list[Expr]:
    return list(nodes(expr, enter=lambda node: not isinstance(node, Read) and node.dtype != BOOL))


def _holds(dtype: DType, other: DType) -> bool:
    return dtype.bytes >= other.bytes if dtype.kind == other.kind else dtype.kind == "int" and dtype.bytes > other.bytes


def _wrapped(expr: Expr, found: DType, dtype: DType) -> Expr:
    """An integer inside the range of `dtype`, with the same low bits."""
    half = 1 << 8 * dtype.bytes - 1
    if isinstance(expr, Const):
        return term(wrapped_number(int(expr.value), dtype))
    if dtype == U64:
        return scalar("u64(x) if x >= 0 else ~u64(~i64(x))", x=expr)
    if dtype == I64:
        return scalar("i64(x) if x < half else ~i64(~x)", x=expr, half=half)
    if found == U64:
        expr = scalar("i64(x & mask)", x=expr, mask=2 * half - 1)
    elif found == U32 or (dtype.bytes == 4 and found != I64):  # in which the formula's values all fit
        expr = scalar("i64(x)", x=expr)
    formula = "(x + half & mask) - half" if dtype.kind == "int" else "x & mask"
    return scalar(formula, x=expr, half=half, mask=2 * half - 1)
