"""Evaluates expressions on NumPy arrays that broadcast against each other."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from nautilus.errors import CompilerBug
from nautilus.lang.ir.builtins import BITCASTS
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, nodes
from nautilus.lang.ir.random import normal, uniform

Array = NDArray[Any]
Reader = Callable[[str, Sequence[Array]], ArrayLike]


def evaluate(
    expr: Expr,
    values: Mapping[str, Any],
    read: Reader | None = None,
    wide: bool = True,
    extra: Mapping[str, Callable[..., Any]] = MappingProxyType({}),
) -> Array:
    """Computes an expression for the given values of its variables.

    Each result is in its carrier type; with `wide`, floats are in float64 and are rounded only at a cast.

    `read(tensor, subscripts)` gives elements. Nothing is lazy here, so it must give some value for subscripts that are
    out of bounds. `extra[name](*operands)` computes operations that are not in the language, and the guards.
    """
    order = list(nodes(expr))
    readers = Counter(arg for node in order for arg in node.args)
    done: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node in order:
            args = [done[arg] for arg in node.args]
            result: Any
            if isinstance(node, Const):
                result = node.value
            elif isinstance(node, Var):
                result = values[node.name]
            elif isinstance(node, Read):
                if read is None:
                    raise CompilerBug(f"{node} is read where there are no tensors")
                result = read(node.tensor, args)
            elif isinstance(node, Op) and node.name in extra:
                result = extra[node.name](*args)
            else:
                assert isinstance(node, Op)
                result = _apply(node, args)
            done[node] = result if node.dtype.kind == "pair" else carried(result, node.dtype, wide)
            for arg in node.args:
                readers[arg] -= 1
                if not readers[arg]:
                    del done[arg]
    value: Array = done[expr]
    return value


def carried(values: ArrayLike, dtype: DType, wide: bool = True) -> Array:
    """Converts values to the type in which they are computed: the carrier, or with `wide`, float64 for floats."""
    return np.asarray(values).astype(np.float64 if wide and dtype.is_float else dtype.carrier.numpy, copy=False)


def cast_array(values: ArrayLike, dtype: DType) -> Array:
    """Casts as the language does, into an array of `dtype` itself: it rounds once, and saturates integers and fp8."""
    array = np.asarray(values)
    if array.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:  # any byte but 0 is true
        array = np.asarray(array.view(np.uint8) != 0)
    if array.dtype == dtype.numpy:
        return array
    with np.errstate(all="ignore"):
        if array.dtype.kind not in "biu":
            array = array.astype(np.float64, copy=False)
        if dtype.is_integer:
            return _saturated(array, dtype)
        if not dtype.is_float or dtype.bytes > 2:
            return array.astype(dtype.numpy)
        array = array.astype(np.float64, copy=False)
        if dtype.bytes == 1:
            largest = float(ml_dtypes.finfo(dtype.numpy).max)
            array = np.asarray(np.clip(array, -largest, largest))
        return _odd_float32(array).astype(dtype.numpy)


def _odd_float32(array: Array) -> Array:
    """Rounds to float32 by the round-to-odd rule, so that rounding again to a narrow float equals one rounding."""
    near = array.astype(np.float32)
    inexact = (near != array) & ~np.isnan(array)
    bits = near.view(np.uint32) - (inexact & (np.abs(near) > np.abs(array))).astype(np.uint32)
    return np.asarray(bits | inexact.astype(np.uint32)).view(np.float32)


def _saturated(array: Array, dtype: DType) -> Array:
    """Converts to an integer type, clamping to its range. NaN becomes 0."""
    limits = np.iinfo(dtype.numpy)
    if array.dtype.kind == "b":
        return array.astype(dtype.numpy)
    if array.dtype.kind in "iu":
        own = np.iinfo(array.dtype)
        return np.asarray(np.clip(array, max(own.min, limits.min), min(own.max, limits.max))).astype(dtype.numpy)
    high, low = array >= float(limits.max), array <= float(limits.min)
    inside = np.where(high | low | np.isnan(array), 0, array).astype(dtype.numpy)
    return np.where(high, np.array(limits.max, dtype.numpy), np.where(low, np.array(limits.min, dtype.numpy), inside))


def _apply(node: Op, args: list[Array]) -> Any:
    if node.name == "cast":
        return cast_array(args[0], node.dtype)
    if node.name in ("promote", "wrapped"):
        return args[0]
    if source := BITCASTS.get(node.name):
        return _in_own_type(args[0], source).view(node.dtype.numpy)
    if node.name not in _OPERATIONS:
        raise CompilerBug(f"there is no way to evaluate {node.name}")
    return _OPERATIONS[node.name](*args)


def _in_own_type(values: Array, dtype: DType) -> Array:
    """Narrows carried values as `bitcast` does: an integer wraps, and a float is cast, but keeps an infinity."""
    if dtype.is_float:
        return np.asarray(np.where(np.isinf(values), values.astype(dtype.numpy), cast_array(values, dtype)))
    return values.astype(dtype.numpy)


def _popcount(x: Array) -> Any:
    as_bytes = np.ascontiguousarray(x).view(np.uint8).reshape(*x.shape, x.itemsize)
    return np.unpackbits(as_bytes, axis=-1).sum(-1)


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    magnitude = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


# NumPy's shifts already give 0, or the sign, for a count that is negative or too large.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rounded_mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": lambda a, b: np.where(b == 0, 0, np.mod(a, b)),
    "pow": _power,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "invert": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "popcount": _popcount,
    "lookup": lambda at, *entries: np.array(entries)[np.where((at >= 0) & (at < len(entries)), at, 0)],
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "erf": np.frompyfunc(math.erf, 1, 1),
    "erfc": np.frompyfunc(math.erfc, 1, 1),
    "sigmoid": _sigmoid,
    "uniform": uniform,
    "normal": normal,
    **{"fast_exp2": np.exp2, "fast_log2": np.log2, "fast_tanh": np.tanh},
    **{"fast_divide": np.divide, "fast_reciprocal": lambda x: 1 / x},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "round", "isnan", "isinf")},
}
