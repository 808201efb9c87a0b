"""Operators that compute each element from the same element of their operands."""

from functools import reduce

from nautilus.frontends.graph.tensors import GraphTensor
from nautilus.frontends.graph.views import broadcast, common_shape, reshape
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.tensors import type_named
from nautilus.frontends.ops.arithmetic import Operand, cast, elementwise, full
from nautilus.lang.ir.dtypes import BOOL, F64, DType

operator = Registry()

_SOFTPLUS = "(max(x, 0) + log1p(exp(-abs(x))))"
_SAME = (
    *("Abs", "Ceil", "Erf", "Exp", "Expm1", "Floor", "Log", "Log1p", "Round", "Sigmoid", "Sqrt"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)

# The operands are x and y, and any other name is an attribute.
FORMULAS = {
    **{name: f"{name.lower()}(x)" for name in _SAME},
    "Neg": "-x",
    "Reciprocal": "1 / x",
    "Sign": "1 if x > 0 else -1 if x < 0 else x",
    "Relu": "max(x, 0)",
    "LeakyRelu": "alpha * x if x < 0 else x",
    "ThresholdedRelu": "x if x > alpha else 0",
    "PRelu": "y * x if x < 0 else x",
    "Elu": "alpha * expm1(x) if x < 0 else x",
    "Celu": "max(x, 0) + min(alpha * expm1(x / alpha), 0)",
    "Selu": "gamma * (x if x > 0 else alpha * expm1(x))",
    "HardSigmoid": "clamp(alpha * x + beta, 0, 1)",
    "HardSwish": "x * clamp(x / 6 + 0.5, 0, 1)",
    "Swish": "x * sigmoid(alpha * x)",
    "Softplus": _SOFTPLUS,
    "Mish": f"x * tanh{_SOFTPLUS}",
    "Softsign": "x / (1 + abs(x))",
    **{"Add": "x + y", "Sub": "x - y", "Mul": "x * y"},
    **{"BitwiseNot": "~x", "BitwiseAnd": "x & y", "BitwiseOr": "x | y", "BitwiseXor": "x ^ y"},
}
_TESTS = {
    **{"Equal": "x == y", "Less": "x < y", "LessOrEqual": "x <= y", "Greater": "x > y", "GreaterOrEqual": "x >= y"},
    **{"Not": "not x", "And": "x and y", "Or": "x or y", "Xor": "x != y", "IsNaN": "isnan(x)"},
    "IsInf": "(detect_positive and x == inf) or (detect_negative and x == -inf)",
}


def mapped(node: Node, formula: str, dtype: DType, /, **operands: Operand) -> GraphTensor:
    """Builds a map.

    A constant number is written in place, where a tensor of its type stands beside it to say what that type is.
    """
    tensors = {name: x for name, x in operands.items() if isinstance(x, GraphTensor)}
    types = {x.dtype for x in tensors.values() if node.literal(x) is None}
    numbers = {n: value for n, x in tensors.items() if x.dtype in types and (value := node.literal(x)) is not None}
    result = elementwise(node.operator, formula, dtype, **{**operands, **numbers})
    return broadcast(result, common_shape(*(x.shape for x in tensors.values())))


def _with(node: Node, formula: str, dtype: DType | None = None) -> GraphTensor:
    attributes = {name: value for name, value in node.attributes.items() if isinstance(value, int | float)}
    return mapped(node, formula, dtype or node[0].dtype, **dict(zip("xy", node.all, strict=False)), **attributes)


@operator(*FORMULAS)
def _formula(node: Node) -> GraphTensor:
    return _with(node, FORMULAS[node.operator])


@operator(*_TESTS)
def _test(node: Node) -> GraphTensor:
    return _with(node, _TESTS[node.operator], BOOL)


@operator("Gelu")
def _gelu(node: Node) -> GraphTensor:
    inner = {"none": "erf(x * 0.7071067811865476)", "tanh": "tanh(0.7978845608028654 * (x + 0.044715 * x ** 3))"}
    return _with(node, f"0.5 * x * (1 + {node.choice('approximate', inner)})")


@operator("Div")
def _divide(node: Node) -> GraphTensor:
    """Divides, and rounds integers towards zero."""
    signed = "x // y + 1 if (x < 0) != (y < 0) and x % y != 0 else x // y"
    return _with(node, {"float": "x / y", "uint": "x // y", "int": signed}[node[0].dtype.kind])


@operator("Mod")
def _remainder(node: Node) -> GraphTensor:
    if node[0].dtype.is_float:
        floored = "nan if y == 0 else x % y"
        truncated = "nan if y == 0 else abs(x) % abs(y) * (-1 if x < 0 else 1)"
    else:
        floored, truncated = "x % y", "x % y - y if (x < 0) != (y < 0) and x % y != 0 else x % y"
    return _with(node, node.choice("fmod", {0: floored, 1: truncated}))


@operator("Pow")
def _power(node: Node) -> GraphTensor:
    x, y = node.all
    exponent = node.literal(y)
    if exponent in (1, 2, 3, 4):  # which the language computes as products
        return broadcast(elementwise("Pow", "x ** y", x.dtype, x=x, y=int(exponent)), common_shape(x.shape, y.shape))
    if x.dtype.is_float:
        return mapped(node, "x ** y", x.dtype, x=x, y=y)
    return mapped(node, "x ** y", x.dtype, x=x, y=cast(y, F64 if y.dtype.is_float else x.dtype))


@operator("BitShift")
def _shift(node: Node) -> GraphTensor:
    return _with(node, node.choice("direction", {"LEFT": "x << y", "RIGHT": "x >> y"}))


@operator("Min", "Max", "Sum", "Mean")
def _variadic(node: Node) -> GraphTensor:
    formula, dtype = {"Min": "min(x, y)", "Max": "max(x, y)"}.get(node.operator, "x + y"), node[0].dtype
    total = reduce(lambda x, y: mapped(node, formula, dtype, x=x, y=y), node.all)
    return mapped(node, "x / n", dtype, x=total, n=len(node.inputs)) if node.operator == "Mean" else total


@operator("Clip")
def _clip(node: Node) -> GraphTensor:
    x = node[0]
    for position, (name, formula) in enumerate((("min", "max(x, y)"), ("max", "min(x, y)")), 1):
        bound = node.get(position)
        if (limit := node.option(name) if bound is None else reshape(bound, ())) is not None:
            x = mapped(node, formula, x.dtype, x=x, y=limit)
    return x


@operator("Where")
def _where(node: Node) -> GraphTensor:
    return mapped(node, "x if c else y", node[1].dtype, c=node[0], x=node[1], y=node[2])


@operator("Cast", "CastLike")
def _cast(node: Node) -> GraphTensor:
    dtype = type_named(node.option("to")) if node.operator == "Cast" else node[1].dtype
    node.require(node.option("saturate", 1) or not dtype.is_float or dtype.bytes > 1, "saturate=0 is not supported")
    return cast(node[0], dtype)


@operator("Dropout")
def _dropout(node: Node) -> list[GraphTensor]:
    is_random = any(node.numbers("training_mode")) and node.numbers("ratio") != [0]
    node.require(not is_random, "training mode is not supported")
    return [node[0], full(node[0].shape, True, BOOL if node.version >= 10 else node[0].dtype)]
