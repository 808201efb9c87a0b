"""The workloads whose spaces are measured, by family, and those that are kept from every model to test it."""

from dataclasses import replace
from pathlib import Path

from rows import ROWS, Input, Row

_OWN = str(Path(__file__).with_suffix(".nau"))


def _row(name: str, source: str, dtype: str, *inputs: tuple[int, ...] | Input, **given: int) -> Row:
    """A row with no peers. Its `source` is a kernel of workloads.nau, or one of examples/, as "rows.nau:softmax"."""
    file, _, kernel = source.rpartition(":")
    arrays = tuple(spec if isinstance(spec, Input) else Input(dtype, spec) for spec in inputs)
    return Row(name, file or _OWN, kernel, arrays, (), None, given=given)


def _named(*names: str) -> tuple[Row, ...]:
    return tuple(ROWS[name] for name in names)


def _indices(*shape: int) -> Input:
    return Input("int32", shape)


_BF16, _F32, _F64 = "bfloat16", "float32", "float64"
_SQUARES = tuple(replace(spec, shape=(2048, 2048)) for spec in ROWS["gemm_4096"].inputs)

# Each is measured with the winners of those before it, so the order decides which transfers are known.
_BY_FAMILY = {
    "tensor-core products": (
        replace(ROWS["gemm_4096"], name="gemm_2048", inputs=_SQUARES),
        *_named("gemm_1024", "gemm_4096", "gemm_deep_k"),
    ),
    "products with epilogues": _named("linear_residual", "linear_shallow"),
    "f32 products": _named("sgemm_1024", "sgemm_odd"),
    "attention": _named("attn_d64", "attn_causal"),
    "rows and columns": _named("softmax_4k", "layernorm", "column_sum"),
    "convolutions": _named("conv_14_bf16"),
    "stencils": _named("harris", "conv_depthwise"),
    "odd rows": (
        _row("odd_log_softmax", "log_softmax", _BF16, (2048, 30011)),
        _row("odd_column_sum", "rows.nau:column_sum", _F32, (16384, 3001)),
    ),
    "channels first": (
        *_named("conv_planar"),
        _row("pointwise_nchw", "pointwise_nchw", _BF16, (32, 128, 56, 56), (256, 128), (256,)),
    ),
    "transposed convolutions": (
        *_named("conv_transposed"),
        _row("transposed_nchw", "transposed_nchw", _BF16, (32, 128, 32, 32), (128, 64, 3, 3)),
    ),
    "grouped convolutions": (
        *_named("conv_grouped"),
        _row("grouped_nchw", "grouped_nchw", _BF16, (64, 192, 28, 28), (192, 48, 3, 3)),
    ),
    "weight gradients": (
        _row("weight_gradient", "weight_gradient", _BF16, (64, 28, 28, 128), (64, 28, 28, 128)),
        _row("weight_gradient_nchw", "weight_gradient_nchw", _BF16, (32, 64, 56, 56), (32, 128, 56, 56)),
    ),
    "pools": (*_named("max_pool"), _row("mean_pool_planes", "mean_pool_planes", _F32, (8192, 56, 56))),
    "f64 products": (
        _row("product_f64", "product_f64", _F64, (2048, 2048), (2048, 2048)),
        _row("update_f64", "update_f64", _F64, (4096, 256), (4096, 256), (4096, 4096)),
    ),
    "gathers": (
        _row("embedding_bag", "embedding_bag", _F32, (1 << 20, 64), _indices(16384, 32)),
        _row("take_along_rows", "take_along_rows", _BF16, (8192, 8192), _indices(8192, 1024)),
    ),
    "scatters": (*_named("histogram"), _row("add_rows", "add_rows", _F32, (1 << 19, 64), _indices(1 << 19), bins=4096)),
}
FAMILIES = {row.name: family for family, rows in _BY_FAMILY.items() for row in rows}

#: No space of these is recorded, and no rule or constant may be fitted to them.
UNSEEN = {
    row.name: row
    for row in (
        _row("unseen_product", "matmul.nau:matmul", _BF16, (3000, 1536), (1536, 5120)),
        _row("unseen_attention", "attention.nau:attention", _BF16, *[(6, 20, 1536, 96)] * 3, causal=1),
        _row("unseen_odd_rows", "rows.nau:layernorm", _BF16, (40000, 1203), (1203,), (1203,)),
        _row("unseen_depthwise", "depthwise_nchw", _BF16, (48, 144, 56, 56), (144, 5, 5)),
        _row("unseen_transposed", "conv.nau:conv_transposed", _BF16, (24, 40, 40, 96), (96, 3, 3, 192)),
        _row("unseen_grouped", "conv.nau:conv_grouped", _BF16, (96, 14, 14, 640), (640, 3, 3, 80)),
        _row("unseen_weight_gradient", "weight_gradient", _BF16, (96, 14, 14, 192), (96, 14, 14, 320)),
        _row("unseen_pool", "max_pool_planes", _BF16, (6144, 74, 74)),
        _row("unseen_f64", "product_f64", _F64, (6000, 640), (640, 1200)),
        _row("unseen_scatter", "add_rows", _F32, (600000, 48), _indices(600000), bins=50000),
    )
}
WORKLOADS = {**ROWS, **{row.name: row for rows in _BY_FAMILY.values() for row in rows}, **UNSEEN}
