"""Linear quantization, and products of quantized operands."""

from nautilus.frontends.graph.tensors import GraphTensor, axis_of, compute
from nautilus.frontends.graph.views import broadcast, count, replaced, reshape
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.operators.windows import convolution
from nautilus.frontends.onnx.tensors import type_named
from nautilus.frontends.ops.arithmetic import cast, elementwise, matmul, widened
from nautilus.lang.ir.dtypes import F32, I32, U8, DType

operator = Registry()


def _spread(node: Node, values: GraphTensor, x: GraphTensor, axis: int) -> GraphTensor:
    """A scale or a zero point, which may serve all of `x`, each place on one axis, or each block along it."""
    if count(values.shape) == 1:
        return reshape(values, ())
    axis, block = axis_of(axis, x.rank), node.option("block_size", 0)
    if block <= 0:
        return broadcast(
            reshape(values, (*values.shape, *[1] * (x.rank - axis - 1))) if values.rank == 1 else values, x.shape
        )
    wanted = replaced(x.shape, axis, (x.shape[axis] + block - 1) // block)
    node.require(values.shape == wanted, f"blocks of {block} need the shape {list(wanted)}, not {list(values.shape)}")
    return compute(values.name, x.shape, lambda i: values[replaced(i, axis, i[axis] // block)])


def _centred(node: Node, x: GraphTensor, zero: GraphTensor | None, axis: int) -> GraphTensor:
    wide = F32 if x.dtype.is_float else I32
    if zero is None:
        return cast(x, wide)
    return elementwise("centred", "x - zero", x=cast(x, wide), zero=cast(_spread(node, zero, x, axis), wide))


def _rounded(x: GraphTensor, zero: GraphTensor | None, dtype: DType) -> GraphTensor:
    """Rounds to a quantized type, after adding the zero point. The cast saturates."""
    formula = ("x" if dtype.is_float else "round(x)") + ("" if zero is None else " + f32(zero)")
    return elementwise("quantized", formula, dtype, x=widened(x), zero=zero or 0)


@operator("QuantizeLinear")
def _quantize(node: Node) -> GraphTensor:
    x, axis, zero, named = node[0], node.option("axis", 1), node.get(2), node.option("output_dtype")
    dtype = zero.dtype if zero else type_named(named) if named else U8
    node.require(node.option("saturate", 1) or not dtype.is_float, "saturate=0 is not supported")
    precision = type_named(node.option("precision")) if node.option("precision") else node[1].dtype
    precision = precision if precision.is_float else F32
    x, scale = (widened(cast(y, precision)) for y in (x, _spread(node, node[1], x, axis)))
    return _rounded(
        elementwise("scaled", "x / scale", precision, x=x, scale=scale), zero and _spread(node, zero, x, axis), dtype
    )


@operator("DequantizeLinear")
def _dequantize(node: Node) -> GraphTensor:
    x, axis, named = node[0], node.option("axis", 1), node.option("output_dtype")
    centred, scale = _centred(node, x, node.get(2), axis), _spread(node, node[1], x, axis)
    return elementwise(
        "dequantized", "f32(x) * scale", type_named(named) if named else scale.dtype, x=centred, scale=scale
    )


@operator("MatMulInteger")
def _integer_product(node: Node) -> GraphTensor:
    return matmul(_centred(node, node[0], node.get(2), -2), _centred(node, node[1], node.get(3), -1))


@operator("ConvInteger")
def _integer_convolution(node: Node) -> GraphTensor:
    return convolution(node, _centred(node, node[0], node.get(2), 1), _centred(node, node[1], node.get(3), 0), None)


@operator("QLinearMatMul", "QLinearConv")
def _quantized_product(node: Node) -> GraphTensor:
    is_matrix = node.operator == "QLinearMatMul"
    a = _centred(node, node[0], node[2], -2 if is_matrix else 1)
    b = _centred(node, node[3], node[5], -1 if is_matrix else 0)
    y = matmul(a, b) if is_matrix else convolution(node, a, b, node.get(8))
    left, right = (-2, -1) if is_matrix else (1, 1)
    places = {"a": (1, left), "b": (4, right), "c": (6, left)}
    scales = {name: widened(_spread(node, node[position], y, axis)) for name, (position, axis) in places.items()}
    scaled = elementwise("scaled", "f32(y) * (a * b / c)", y=y, **scales)
    return _rounded(scaled, _spread(node, node[7], y, left), node[7].dtype)
