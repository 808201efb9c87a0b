"""`bitcast` and `popcount`, which see the bits that a value has in its own type."""

from nautilus.errors import ProgramError, Span
from nautilus.lang.ir.builtins import bitcast_from
from nautilus.lang.ir.dtypes import BOOL, DTYPES, F32, F64, I32, I64, DType
from nautilus.lang.ir.expr import Const, Op, as_int
from nautilus.lang.sema.types import Value, cast, convert, fold, own_type, promote


def bitcast(value: Value, dtype: DType, span: Span, types_known: bool) -> Value:
    """Builds the value of `dtype` that has the same bits. A weak value counts as one of that width."""
    if BOOL in (value.dtype, dtype):
        raise ProgramError("a bool has no bits to cast", span, "use u8, with u8(x) or x != 0")
    source = _of_width(value, dtype, span) if value.weak else value.dtype
    if source.bytes != dtype.bytes:
        if not types_known:  # other types may fit
            return Value(cast(value, dtype))
        message = f"bitcast keeps the width, but {source} has {8 * source.bytes} bits and {dtype} has {8 * dtype.bytes}"
        raise ProgramError(message, span, f"cast it first to a type of {8 * dtype.bytes} bits")
    operand = convert(value, source)
    if isinstance(operand, Op) and operand.name == bitcast_from(dtype):  # straight back, so even a NaN keeps its bits
        operand, source = operand.args[0], dtype
    return Value(fold(bitcast_from(source), (operand,), dtype))


def _of_width(value: Value, dtype: DType, span: Span) -> DType:
    """Returns the type that a weak value has on its way to `dtype`."""
    bits = 8 * dtype.bytes
    if value.dtype.is_float:
        return F64 if bits == 64 else F32
    if (number := as_int(value.expr)) is not None and not -(2 ** (bits - 1)) <= number < 2**bits:
        raise ProgramError(f"{number} does not fit in the {bits} bits of {dtype}", span)
    return DTYPES[f"i{bits}"]


def popcount(value: Value, span: Span) -> Value:
    """Builds the number of set bits: an i32, or a weak integer if the operand is one."""
    if value.dtype.is_float:
        unsigned = f"u{8 * own_type(value).bytes}"
        message = f"popcount needs an integer, but this is {own_type(value)}"
        raise ProgramError(message, span, f"to count the bits of a float, write popcount(bitcast(x, {unsigned}))")
    if value.dtype == BOOL:
        return Value(promote(value.expr, I32))
    operand = value.expr
    if value.dtype != value.dtype.carrier:  # the carrier has more bits, which a sign or an overflow may set
        operand = fold("bitand", (operand, Const((1 << 8 * value.dtype.bytes) - 1, value.dtype.carrier)), I32)
    count = fold("popcount", (operand,), I32)
    return Value(promote(count, I64), weak=True) if value.weak else Value(count)
