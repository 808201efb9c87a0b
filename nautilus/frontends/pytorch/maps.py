"""Elementwise operators, and those that make tensors from nothing."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from nautilus.frontends.graph.scalars import ScalarLike, scalar, term, wrapped_number
from nautilus.frontends.graph.scalars import converted as converted_scalar
from nautilus.frontends.graph.symbolic import Symbolic, least, most
from nautilus.frontends.graph.tensors import GraphTensor, Indices, Unsupported, compute, constant_of
from nautilus.frontends.graph.views import broadcast, count, flat_position
from nautilus.frontends.ops.arithmetic import Operand, arange, cast, elementwise, full
from nautilus.frontends.pytorch.rules import AtenCall, rule
from nautilus.lang.ir.dtypes import BOOL, F32, I64, DType
from nautilus.lang.ir.expr import Const
from nautilus.lang.ir.limits import MAX_EXTENT
from nautilus.runtime.torch_types import OUR_TYPES, TORCH_TYPES

_LAST_ROUNDED_TO_E4M3 = 464.0  # halfway from its largest value, 448, to where the next would be
_MEAN = 1  # among the reductions of a loss
_TANH = "tanh(0.7978845608028654 * (x + 0.044715 * x ** 3))"
_SQUARE_LESS_ONE = "(exp(x) * (exp(x) + 2))"  # of 1 + exp(x). With it, tanh(softplus(x)) is n / (n + 2)
_FLAT = 20  # beyond this, tanh(softplus(x)) is 1 even in f64
_TRUNCATED = "(floor({0}) if {0} >= 0 else ceil({0}))"

# `x` and `y` are the first two arguments, and the others go by their names. All are converted to the result's type.
_FORMULAS = {
    **{name: f"{name}(x)" for name in ("abs", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt")},
    **{name: f"{name}(x)" for name in ("log10", "sin", "cos", "tan", "asin", "acos", "atan", "erf", "erfc", "sigmoid")},
    **{name: f"{name}(x)" for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "neg": "-x",
    "reciprocal": "1 / x",
    "atan2": "atan2(x, y)",
    "mul.Tensor mul.Scalar": "x * y",
    "div.Tensor div.Scalar true_divide.Tensor": "x / y",
    "maximum clamp_min clamp_min.Tensor": "max(x, y)",
    "minimum clamp_max clamp_max.Tensor": "min(x, y)",
    "fmax": "y if isnan(x) else x if isnan(y) else max(x, y)",
    "fmin": "y if isnan(x) else x if isnan(y) else min(x, y)",
    "bitwise_not": "~x",
    "bitwise_and.Tensor bitwise_and.Scalar": "x & y",
    "bitwise_or.Tensor bitwise_or.Scalar": "x | y",
    "bitwise_xor.Tensor bitwise_xor.Scalar": "x ^ y",
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar": "x << y",
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar": "x >> y",
    "logical_not": "not x",
    "logical_and": "x and y",
    "logical_or": "x or y",
    "logical_xor": "x != y",
    "relu": "max(x, 0)",
    "silu": "x * sigmoid(x)",
    "mish": f"x if x > {_FLAT} else x * ({_SQUARE_LESS_ONE} / ({_SQUARE_LESS_ONE} + 2))",
    "softplus": "x if x * y > threshold else log1p(exp(x * y)) / y",
    "_prelu_kernel": "x if x > 0 else x * y",
    "hardtanh": "min(max(x, y), max_val)",
    "leaky_relu": "x if x > 0 else x * y",
    "elu": "x * scale if x > 0 else expm1(x * input_scale) * (y * scale)",
    "tanh_backward": "x * (1 - y * y)",
    "sigmoid_backward": "x * (1 - y) * y",
    "silu_backward": "x * sigmoid(y) * (1 + y * (1 - sigmoid(y)))",
    "threshold_backward": "0 if y <= threshold else x",
}

# These jump, so both operands are converted to one type first, as in eager PyTorch.
_STEPS = {
    **{name: f"{name}(x)" for name in ("floor", "ceil", "round", "isnan", "isinf")},
    "trunc": _TRUNCATED.format("x"),
    "sign": "1 if x > 0 else -1 if x < 0 else 0",
    **{
        f"{name}.Tensor {name}.Scalar": f"x {symbol} y"
        for name, symbol in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    },
}


def operand(value: Any, dtype: DType) -> Operand:
    """Makes a value fit for arithmetic in `dtype`.

    Floats of up to 32 bits are all computed in f32, and integers wrap to the type.
    """
    if isinstance(value, GraphTensor):
        if dtype.is_float and value.dtype.is_float and (value.rank == 0 or value.dtype.carrier == dtype.carrier):
            return value if value.dtype.carrier == dtype.carrier else cast(value, dtype.carrier)
        return converted(value, dtype)
    if isinstance(value, Symbolic):
        return value if dtype == I64 else full((), value, dtype.carrier if dtype.is_float else dtype)
    return number(value, dtype)


def number(value: Any, dtype: DType) -> bool | int | float:
    """A Python number as PyTorch converts it for arithmetic in `dtype`."""
    if not isinstance(value, bool | int | float):
        raise Unsupported(f"an operand is a {type(value).__name__}")
    return float(value) if dtype.is_float else bool(value) if dtype == BOOL else wrapped_number(int(value), dtype)


def element(value: Any, dtype: DType) -> ScalarLike:
    """A number or a size that is to fill a tensor."""
    return converted_scalar(term(value), dtype) if isinstance(value, Symbolic) else number(value, dtype)


def converted(x: GraphTensor, dtype: DType) -> GraphTensor:
    if dtype.is_float and dtype.bytes == 1 and x.dtype != dtype:
        return _as_fp8(cast(x, F32), dtype)
    return cast(x, dtype)


def _as_fp8(x: GraphTensor, dtype: DType) -> GraphTensor:
    """Casts as PyTorch does. The language's casts saturate, whereas some versions of PyTorch overflow to NaN."""
    beyond = torch.tensor(math.inf, device="cpu").to(TORCH_TYPES[dtype]).item()
    if math.isinf(beyond):
        raise Unsupported(f"the language's casts to {dtype} saturate, and PyTorch's overflow")
    formula = "nan if abs(x) > last else x" if math.isnan(beyond) else "x"
    return elementwise(f"as_{dtype}", formula, dtype, x=x, last=_LAST_ROUNDED_TO_E4M3)


def apply(name: str, formula: str, dtype: DType, **operands: Any) -> GraphTensor:
    return elementwise(name, formula, dtype, **{n: operand(value, dtype) for n, value in operands.items()})


def _operands(call: AtenCall) -> dict[str, Any]:
    names = ["x", "y", *list(call.arguments)[2:]]
    return dict(zip(names, call.arguments.values(), strict=False))


def _smooth(name: str, formula: str, call: AtenCall) -> GraphTensor:
    return apply(name, formula, call.dtype, **_operands(call))


def _stepped(name: str, formula: str, call: AtenCall) -> GraphTensor:
    operands = _operands(call)
    dtype = OUR_TYPES[torch.result_type(*map(_stand_in, (call.x, operands.get("y", call.x))))]
    return elementwise(name, formula, call.dtype, **{key: _exactly(x, dtype) for key, x in operands.items()})


def _exactly(value: Any, dtype: DType) -> Operand:
    """Converts a number to an element of a tensor of that type."""
    if isinstance(value, GraphTensor):
        return converted(value, dtype)
    if isinstance(value, Symbolic):
        return value if dtype == I64 else full((), value, dtype)
    with np.errstate(over="ignore"):
        return float(np.array(number(value, dtype)).astype(dtype.numpy)) if dtype.is_float else number(value, dtype)


def _stand_in(value: Any) -> Any:
    if isinstance(value, GraphTensor):
        return torch.empty((1,) * min(value.rank, 1), dtype=TORCH_TYPES[value.dtype], device="meta")
    return 1 if isinstance(value, Symbolic) else value


for _table, _function in ((_FORMULAS, _smooth), (_STEPS, _stepped)):
    for _names, _formula in _table.items():
        rule(_names)(partial(_function, _names.split()[0].split(".")[0], _formula))


@rule("add.Tensor add.Scalar")
def _add(call: AtenCall) -> GraphTensor:
    return _smooth("add", "x + y" if call.alpha == 1 else "x + alpha * y", call)


@rule("sub.Tensor sub.Scalar")
def _subtract(call: AtenCall) -> GraphTensor:
    return _smooth("sub", "x - y" if call.alpha == 1 else "x - alpha * y", call)


@rule("prims::fma")
def _multiply_add(call: AtenCall) -> GraphTensor:
    a, b, c = call.arguments.values()
    return apply("fma", "a * b + c", call.dtype, a=a, b=b, c=c)


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(call: AtenCall) -> GraphTensor:
    roots = {0.5: "sqrt(x)", -0.5: "rsqrt(x)", -1: "1 / x", -2: "1 / x ** 2", 2: "x ** 2", 3: "x ** 3"}
    is_known = call.dtype.is_float and isinstance(call.exponent, int | float)
    return _smooth("power", roots.get(call.exponent, "x ** y") if is_known else "x ** y", call)


def _integers(name: str, formula: str, call: AtenCall) -> GraphTensor:
    if call.dtype.is_float:
        raise Unsupported("the language has no exact remainder of floats")
    return apply(name, formula, call.dtype, x=call.x, y=call.other)


rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(partial(_integers, "remainder", "x % y"))
rule("fmod.Tensor fmod.Scalar")(partial(_integers, "fmod", "x % y - (y if x % y != 0 and (x < 0) != (y < 0) else 0)"))


@rule("div.Tensor_mode div.Scalar_mode")
def _divide(call: AtenCall) -> GraphTensor:
    if call.rounding_mode is None:
        return apply("div", "x / y", call.dtype, x=call.x, y=call.other)
    upwards = " + (1 if x % y != 0 and (x < 0) != (y < 0) else 0)" if call.rounding_mode == "trunc" else ""
    return _integers("quotient", f"x // y{upwards}", call)


@rule("clamp clamp.Tensor")
def _clamp(call: AtenCall) -> GraphTensor:
    formula = "x" if call.min is None else "max(x, lo)"
    formula = formula if call.max is None else f"min({formula}, hi)"
    return apply("clamped", formula, call.dtype, x=call.x, lo=call.get("min", 0), hi=call.get("max", 0))


@rule("gelu")
def _gelu(call: AtenCall) -> GraphTensor:
    curve = _TANH if call.approximate == "tanh" else f"erf(x * {math.sqrt(0.5)})"
    return apply("gelu", f"0.5 * x * (1 + {curve})", call.dtype, x=call.x)


@rule("gelu_backward")
def _gelu_backward(call: AtenCall) -> GraphTensor:
    slope = f"0.5 * (1 + erf(x * {math.sqrt(0.5)})) + x * exp(-0.5 * x * x) * {1 / math.sqrt(2 * math.pi)}"
    if call.approximate == "tanh":
        slope = f"0.5 * (1 + {_TANH}) + 0.3989422804014327 * x * (1 - {_TANH} ** 2) * (1 + 0.134145 * x * x)"
    return apply("gelu_gradient", f"g * ({slope})", call.dtype, g=call.grad_output, x=call.self)


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(call: AtenCall) -> GraphTensor:
    """Computes the gradient. PyTorch's decomposition would give 0 for a NaN, and so hide it from a gradient scaler."""
    slope = "-1 if x - y <= -beta else 1 if x - y >= beta else (x - y) / beta"
    terms = count(call.shape) if call.reduction == _MEAN else 1
    operands = {"g": call.grad_output, "x": call.self, "y": call.target, "beta": call.beta, "n": terms}
    return apply("loss_gradient", f"g / n * ({slope})", call.dtype, **operands)


@rule("logit_backward")
def _logit_backward(call: AtenCall) -> GraphTensor:
    outside = "nan" if call.eps is None else "0"
    formula = f"{outside} if x < eps or x > 1 - eps else g / (x * (1 - x))"
    return apply("logit_gradient", formula, call.dtype, g=call.grad_output, x=call.self, eps=call.get("eps", 0))


@rule("where.self")
def _where(call: AtenCall) -> GraphTensor:
    if isinstance(test := constant_of(call.condition), Const):
        return broadcast(converted(call.self if test.value else call.other, call.dtype), call.shape)
    a, b = (operand(value, call.dtype) for value in (call.self, call.other))
    return elementwise("where", "a if c else b", call.dtype, c=call.condition, a=a, b=b)


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(call: AtenCall) -> GraphTensor:
    return elementwise("filled", "a if c else b", call.dtype, c=call.mask, a=operand(call.value, call.dtype), b=call.x)


def _triangle(test: str, call: AtenCall) -> GraphTensor:
    formula, x, shift = f"x if j {test} i + d else 0", call.x, call.diagonal
    if not isinstance(shift, int) or abs(shift) > MAX_EXTENT:  # so that i + d cannot overflow
        shift = most(least(shift, MAX_EXTENT), -MAX_EXTENT)
    return compute("triangle", x.shape, lambda i: scalar(formula, x=x[i], i=i[-2], j=i[-1], d=shift), x.dtype)


rule("tril")(partial(_triangle, "<="))
rule("triu")(partial(_triangle, ">="))


@rule("clone _to_copy lift_fresh_copy prims::convert_element_type")
def _copy(call: AtenCall) -> GraphTensor:
    return converted(call.x, call.dtype)


@rule("copy")
def _copy_from(call: AtenCall) -> GraphTensor:
    return broadcast(converted(call.src, call.dtype), call.shape)


@rule("full full_like new_full fill.Scalar scalar_tensor")
def _full(call: AtenCall) -> GraphTensor:
    return full(call.shape, element(call.get("fill_value", call.get("value", call.get("s"))), call.dtype), call.dtype)


@rule("empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided")
def _empty(call: AtenCall) -> GraphTensor:
    return full(call.shape, 0, call.dtype)


@rule("nautilus_backend::uniform")
def _uniform(call: AtenCall) -> GraphTensor:
    def drawn(at: Indices) -> ScalarLike:
        return scalar("uniform(seed, position)", seed=call.seed[()], position=flat_position(at, call.shape))

    return compute("uniform", call.shape, drawn)


@rule("arange arange.start arange.start_step prims::iota")
def _arange(call: AtenCall) -> GraphTensor:
    start, step = call.get("start", 0), call.get("step", 1)
    if not isinstance(start, float) and not isinstance(step, float):
        return arange(call.shape[0], start, step, call.dtype)
    formula = "f64(i) * step + start"  # in f32, a long range would drift from PyTorch's
    return compute("arange", call.shape, lambda i: scalar(formula, i=i[0], start=start, step=step), call.dtype)
