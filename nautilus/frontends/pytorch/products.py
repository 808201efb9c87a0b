"""Grouped and scaled matrix products."""

from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import GraphTensor, Unsupported
from nautilus.frontends.graph.views import count, narrow, reshape, transpose
from nautilus.frontends.ops.arithmetic import matmul
from nautilus.frontends.ops.products import grouped_matmul, scaled_grouped_matmul, scaled_matmul
from nautilus.frontends.pytorch.rules import MATMULS, AtenCall, rule
from nautilus.lang.ir.dtypes import F32

_BLOCK = 128
_PER_TENSOR, _PER_ROW, _PER_RUN, _PER_BLOCK = 0, 1, 4, 5  # PyTorch's ScalingType; a run is 1 by 128


@rule("_grouped_mm", among=MATMULS)
def _grouped(call: AtenCall) -> GraphTensor:
    if call.bias is not None or call.dtype != call.x.dtype:
        raise Unsupported("it has a bias, or a result of another type")
    return matmul(call.x, call.mat2) if call.offs is None else grouped_matmul(call.x, call.mat2, call.offs)


# Under torch.compile, Hugging Face's experts call these in place of `_grouped_mm` for any type but bf16.
@rule("transformers::grouped_mm_fallback", among=MATMULS)
def _grouped_in_any_type(call: AtenCall) -> GraphTensor:
    return grouped_matmul(call.input, call.weight, call.offs)


@rule("transformers::grouped_mm_fallback_backward", among=MATMULS)
def _grouped_backward(call: AtenCall) -> list[GraphTensor]:
    pairs = (call.grad_output, transpose(call.weight)), (transpose(call.input), call.grad_output)
    return [grouped_matmul(a, b, call.offs) for a, b in pairs]


@rule("_scaled_grouped_mm")
def _scaled_grouped(call: AtenCall) -> GraphTensor:
    a, b, scales = call.x, call.mat2, (call.scale_a, call.scale_b)
    if call.bias is not None or call.scale_result is not None or any(x.dtype != F32 for x in scales):
        raise Unsupported("it has a bias, or other scales than f32 for rows and columns")
    if a.rank == b.rank == 2:
        scales = reshape(scales[0], call.shape[:2]), reshape(scales[1], call.shape[::2])
    return scaled_grouped_matmul(a, b, call.offs, scales, call.dtype)


def _scaled(call: AtenCall, of_a: GraphTensor, of_b: GraphTensor) -> GraphTensor:
    if call.dtype.bytes == 1 or call.get("scale_result") is not None:
        raise Unsupported("its result is scaled, or has 8 bits")
    if not (of_a.dtype == of_b.dtype == F32 and of_a.rank == of_b.rank == 2):
        raise Unsupported("its scales are not matrices of f32")
    return scaled_matmul(call.x, call.mat2, (of_a, of_b), _BLOCK, call.bias, call.dtype)


@rule("_scaled_mm")
def _scaled_by_shapes(call: AtenCall) -> GraphTensor:
    return _scaled(call, *(reshape(x, (1, 1)) if count(x.shape) == 1 else x for x in (call.scale_a, call.scale_b)))


def _by_lines(scales: list[GraphTensor], recipes: list[int], swizzles: list[int], depth: Size) -> GraphTensor:
    """An operand's scales, with a row for each line or block of lines, and a column for each chunk of terms."""
    if len(scales) != 1 or any(swizzles) or recipes[0] not in (_PER_TENSOR, _PER_ROW, _PER_RUN, _PER_BLOCK):
        raise Unsupported("its scales are not for tensors, rows, or blocks of 128")
    (x,), chunks = scales, (depth + _BLOCK - 1) // _BLOCK
    if recipes[0] in (_PER_TENSOR, _PER_ROW):
        return reshape(x, (count(x.shape), 1))
    if recipes[0] == _PER_RUN:
        return x
    if x.rank != 2 or x.shape[0] not in (chunks, (chunks + 3) // 4 * 4):  # cuBLAS pads that axis
        raise Unsupported(f"scales of the shape {list(x.shape)} do not fit {depth} terms")
    return transpose(narrow(x, 0, 0, chunks))


@rule("_scaled_mm_v2")
def _scaled_by_recipes(call: AtenCall) -> GraphTensor:
    if list(call.contraction_dim) not in ([], [1, 0]):
        raise Unsupported("it contracts other axes than those of a matrix product")
    depth = call.x.shape[1]
    of_b = _by_lines(call.scale_b, call.recipe_b, call.swizzle_b, depth)
    return _scaled(call, _by_lines(call.scale_a, call.recipe_a, call.swizzle_a, depth), transpose(of_b))
