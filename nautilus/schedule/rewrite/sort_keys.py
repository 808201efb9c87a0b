"""Keys for sorting: signed integers that are in the same order as the values, with NaN last."""

import math

from nautilus.lang.ir.builtins import bitcast_from
from nautilus.lang.ir.dtypes import BOOL, I32, I64, DType
from nautilus.lang.ir.expr import Const, Expr, Op, equal, select


def key_type(dtype: DType) -> DType:
    return I64 if dtype.carrier.bytes > I32.bytes else I32


def last_key(dtype: DType) -> Expr:
    """The key for a term that is left out. It comes after that of NaN."""
    return Const(key_type(dtype).limits[1], key_type(dtype))


def key_of(value: Expr, joins_zeros: bool) -> Expr:
    """A value's key. With `joins_zeros`, -0.0 has that of 0.0; else it comes just before."""
    dtype, keys = value.dtype.carrier, key_type(value.dtype)
    if not dtype.is_float:
        bits = _as_type(value, keys)
        return bits if dtype == keys else Op("bitxor", (bits, Const(keys.limits[0], keys)), keys)
    number = Op("add", (value, Const(0, value.dtype)), value.dtype) if joins_zeros else value
    return select(Op("isnan", (value,), BOOL), Const(keys.limits[1] - 1, keys), _folded(_as_type(number, keys)))


def value_of(key: Expr, dtype: DType, may_be_last: bool) -> Expr:
    """The value that has a key. That of a term which was left out is the type's greatest."""
    carrier, keys = dtype.carrier, key.dtype
    if carrier.is_float:
        value = _as_type(_folded(key), carrier)
    else:
        value = key if carrier == keys else _as_type(Op("bitxor", (key, Const(keys.limits[0], keys)), keys), carrier)
    value = value if dtype == carrier else Op("promote", (value,), dtype)
    greatest = Const(math.inf if dtype.is_float else dtype.limits[1], dtype)
    return select(equal(key, last_key(dtype)), greatest, value) if may_be_last else value


def _as_type(value: Expr, dtype: DType) -> Expr:
    """The bits that carry a value, in another type of that width."""
    if value.dtype.carrier == dtype:
        return value if value.dtype == dtype else Op("promote", (value,), dtype)
    return Op(bitcast_from(value.dtype.carrier), (value,), dtype)


def _folded(bits: Expr) -> Expr:
    """Turns sign and magnitude into two's complement, or back."""
    dtype = bits.dtype
    sign = Op("shr", (bits, Const(8 * dtype.bytes - 1, dtype)), dtype)
    return Op("bitxor", (bits, Op("bitand", (sign, Const(dtype.limits[1], dtype)), dtype)), dtype)


def with_position(key: Expr, position: Expr) -> Expr:
    """A key of 32 bits and a position below 2**32 as one i64, so that equal keys keep their order."""
    high = Op("shl", (Op("promote", (key,), I64), Const(32)), I64)
    return Op("bitor", (high, position), I64)


def position_in(packed: Expr) -> Expr:
    return Op("bitand", (packed, Const(2**32 - 1)), I64)


def halves(key: Expr) -> tuple[Expr, Expr]:
    """A key of 64 bits as two of 32: the less significant one, and the other."""
    high = Op("shr", (key, Const(32)), I64)
    return Op("cast", (position_in(key) - 2**31,), I32), Op("cast", (high,), I32)
