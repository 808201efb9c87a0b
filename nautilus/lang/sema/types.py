"""Types of values: weakness, promotion and conversion. Constants fold as expressions are built."""

from dataclasses import dataclass

from nautilus.errors import ProgramError, Span
from nautilus.lang.ir.dtypes import BF16, BOOL, DTYPES, F32, F64, I32, I64, U64, DType
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import Const, Expr, Op, as_int, nodes, rewrite


@dataclass(frozen=True)
class Value:
    """A typed expression.

    A weak one, such as a literal or an index, is held as i64 or f64 until it meets something that decides its type.
    """

    expr: Expr
    weak: bool = False

    @property
    def dtype(self) -> DType:
        return self.expr.dtype


def literal(number: float) -> Value:
    """Returns the value of a number in the source. It is weak, unless it is a bool or only a u64 holds it."""
    if isinstance(number, bool):
        return Value(Const(number, BOOL))
    if isinstance(number, float):
        return Value(Const(number, F64), weak=True)
    return Value(Const(number), weak=True) if number < 2**63 else Value(Const(number, U64))


def weakened(expr: Expr) -> Value:
    """Makes a scalar parameter weak. No weak type can hold a bool or a u64, so those keep their own."""
    if expr.dtype in (BOOL, U64):
        return Value(expr)
    return Value(promote(expr, F64 if expr.dtype.is_float else I64), weak=True)


def weak_element(element: Expr) -> Value:
    """Returns an element of a weak stage.

    An f32 one stands in `weak(...)` until it meets a type (see weak_stages.py).
    """
    return Value(Op("weak", (element,), F64) if element.dtype == F32 else element, weak=True)


def fold(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    """Builds an operation, or its result if all the operands are constants."""
    node = Op(name, args, dtype)
    if all(isinstance(arg, Const) for arg in args):
        return Const(evaluate(node, {}, wide=False).item(), dtype)
    return node


def promote(expr: Expr, dtype: DType) -> Expr:
    """Converts an expression to the carrier of `dtype`."""
    if isinstance(expr, Const):
        return expr if expr.dtype == dtype else fold("promote", (expr,), dtype)
    if expr.dtype.carrier == dtype.carrier:
        return expr
    match expr:
        case Op("promote", (inner,)) if expr.dtype in (I64, F64) and inner.dtype.carrier == dtype.carrier:
            if inner.dtype.is_float == expr.dtype.is_float:
                return inner
    return Op("promote", (expr,), dtype)


def _in_f64(node: Expr) -> bool:
    return node.dtype == F64


def _is_leaf(node: Expr) -> bool:
    return not isinstance(node, Op) or node.name in ("cast", "pad", "edge")


def own_type(value: Value) -> DType:
    """Returns the type that a value takes when nothing else decides."""
    if not value.weak or value.dtype != F64:
        return value.dtype
    leaves = (node for node in nodes(value.expr, enter=_in_f64) if _is_leaf(node))
    return F32 if all(isinstance(leaf, Const) for leaf in leaves) else F64


def _narrowed(expr: Expr) -> Expr:
    """Rewrites a weak float so that it is computed in f32."""

    def narrow(node: Expr) -> Expr:
        if not isinstance(node, Op):
            return node
        if node.name in ("promote", "weak"):
            return promote(node.args[0], F32)
        return Op(node.name, tuple(promote(arg, F32) if _in_f64(arg) else arg for arg in node.args), F32)

    return promote(rewrite(expr, narrow, enter=lambda node: _in_f64(node) and not _is_leaf(node)), F32)


def convert(value: Value, dtype: DType) -> Expr:
    """Converts a value for use as an operand of an operation in `dtype`."""
    if value.weak and value.dtype == F64 and dtype != F64 and not isinstance(value.expr, Const):
        return promote(_narrowed(value.expr), dtype)
    return promote(value.expr, dtype)


def settled(value: Value, meets: DType | None = None) -> Expr:
    """Gives a weak value a definite type, on its way into a stage or into a cast to `meets`."""
    return convert(value, F64 if meets == value.dtype == F64 else own_type(value))


def cast(value: Value, dtype: DType) -> Expr:
    """Builds the language's cast, which rounds or saturates to `dtype`."""
    return fold("cast", (value.expr if isinstance(value.expr, Const) else settled(value, dtype),), dtype)


def numeric(value: Value) -> Value:
    """Prepares a value for arithmetic, in which fp8 counts as bf16 and bool as i32."""
    if value.dtype == BOOL:
        return Value(promote(value.expr, I32))
    if value.dtype.is_float and value.dtype.bytes == 1:
        return Value(fold("promote", (value.expr,), BF16))
    return value


def real(value: Value) -> Value:
    """Prepares a value for a function of floats, for which an integer becomes f32."""
    if value.dtype.is_float:
        return numeric(value)
    return Value(promote(value.expr, F64 if value.weak else F32), value.weak)


def unify(values: list[Value], span: Span) -> tuple[tuple[Expr, ...], DType, bool]:
    """Converts operands to one carrier. Returns them, the type of their result, and whether that is weak."""
    strong = [value.dtype for value in values if not value.weak]
    weak = [value.dtype for value in values if value.weak]
    if not strong:
        dtype = F64 if F64 in weak else I64
        return tuple(promote(value.expr, dtype) for value in values), dtype, True
    dtype = strong[0]
    for other in strong[1:]:
        dtype = _common(dtype, other, span)
    if F64 in weak and not dtype.is_float:
        dtype = F32
    elif weak and dtype == BOOL:
        dtype = I32
    for value in values:
        if dtype.is_integer and dtype.carrier.bytes == 4 and not fits_32_bits(value):
            message = f"{value.expr} does not fit in {dtype}, the type of the other operand"
            raise ProgramError(message, span, "widen that one with i64(...)")
    return tuple(convert(value, dtype) for value in values), dtype, False


def fits_32_bits(value: Value) -> bool:
    """Whether a value may meet a 32-bit integer: all may, but a weak constant that fits neither i32 nor u32."""
    number = as_int(value.expr) if value.weak else None
    return number is None or -(2**31) <= number < 2**32


def _common(a: DType, b: DType, span: Span) -> DType:
    """Returns the type to which two types are promoted."""
    if a == b or b == BOOL:
        return a
    if a == BOOL:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float:
        a, b = (BF16 if dtype.bytes == 1 else dtype for dtype in (a, b))
        return F32 if a != b and a.bytes == b.bytes else max(a, b, key=lambda dtype: dtype.bytes)
    if a.kind == b.kind:
        return max(a, b, key=lambda dtype: dtype.bytes)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned == U64:
        raise ProgramError(f"no type holds both u64 and {signed}", span, "cast one of them")
    return DTYPES[f"i{8 * max(signed.bytes, 2 * unsigned.bytes)}"]
