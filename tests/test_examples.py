"""Every algorithm in examples/ runs correctly, at sizes that no tile divides."""

import pytest
from support import EXAMPLES, check, example

from nautilus.lang.syntax.parser import parse
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS

PRODUCT = {"M": 150, "N": 136, "K": 72}
ROWS = {"M": 37, "N": 300}
RECURRENCES = ("recurrences", "applied_recurrences")  # they need inputs of their own, and are in test_frontier.py
CASES = {
    ("accumulated", "attention_gradients"): {"B": 2, "S": 150, "L": 100, "D": 64},
    ("accumulated", "log_partition"): {"M": 1100, "D": 16, "V": 40},
    ("attention", "attention"): {"B": 2, "H": 4, "G": 2, "S": 40, "L": 72, "D": 32, "causal": 1},
    ("attention", "window_attention"): {"B": 1, "H": 2, "S": 72, "D": 32, "window": 20},
    ("attention_variants", "bias_attention"): {"B": 2, "H": 1, "S": 40, "D": 16},
    ("attention_variants", "alibi_attention"): {"B": 1, "H": 2, "S": 40, "D": 16, "prefix": 9},
    ("attention_variants", "sigmoid_attention"): {"B": 1, "H": 1, "S": 40, "D": 16},
    ("conv", "conv_nhwc"): {"N": 2, "H": 9, "W": 21, "C": 16, "K": 24, "R": 3, "S": 3, "stride": 2, "T": "bf16"},
    ("conv", "conv_nchw"): {"N": 2, "H": 7, "W": 20, "C": 5, "K": 18, "R": 3, "S": 3, "T": "f32"},
    ("conv", "depthwise"): {"N": 2, "H": 9, "W": 10, "C": 24, "R": 5, "S": 3, "T": "f16"},
    ("conv", "conv_relu"): {"N": 2, "H": 9, "W": 12, "C": 32, "K": 24, "R": 3, "S": 3, "T": "bf16"},
    ("conv", "conv1d_dilated"): {"N": 2, "W": 150, "C": 32, "K": 40, "S": 3, "T": "f16"},
    ("conv", "conv3d"): {"N": 1, "D": 4, "H": 5, "W": 9, "C": 16, "K": 16, "Q": 3, "R": 3, "S": 3, "T": "bf16"},
    ("conv", "conv_grouped"): {"N": 2, "H": 6, "W": 9, "C": 32, "K": 64, "R": 3, "S": 3, "G": 16, "T": "bf16"},
    ("conv", "conv_transposed"): {"N": 2, "H": 5, "W": 6, "C": 16, "K": 24, "R": 4, "S": 4, "T": "bf16"},
    ("conv", "max_pool"): {"N": 2, "H": 9, "W": 10, "C": 24, "T": "bf16"},
    ("fusions", "kl_divergence"): {**ROWS, "T": "bf16"},
    ("fusions", "group_norm_silu"): {"B": 2, "G": 3, "C": 5, "P": 100, "T": "f16"},
    ("fusions", "quantize"): {**ROWS, "T": "f32"},
    ("fusions", "layernorm_gradient"): {**ROWS, "T": "bf16"},
    ("fusions", "gaussian_sum"): {"M": 150, "N": 200, "D": 32, "E": 24, "T": "bf16"},
    ("irregular", "minplus"): {"M": 70, "N": 90, "K": 37},
    ("irregular", "kmeans_assign"): {"N": 130, "K": 50, "D": 12},
    ("irregular", "embedding"): {"V": 50, "D": 40, "N": 33, "T": "bf16"},
    ("irregular", "histogram"): {"N": 1000, "bins": 37},
    ("irregular", "spmv"): {"M": 45, "Z": 400, "N": 60},
    ("linear", "linear"): PRODUCT,
    ("linear", "linear_gelu"): PRODUCT,
    ("linear", "linear_residual"): PRODUCT,
    ("linear", "swiglu"): PRODUCT,
    ("linear", "linear_int4"): {"M": 70, "N": 72, "K": 256},
    ("linear", "linear_nf4"): {"M": 70, "N": 72, "K": 256},
    ("linear", "linear_fp8"): PRODUCT,
    ("linear", "linear_int8"): PRODUCT,
    ("matmul", "matmul"): {**PRODUCT, "T": "f32"},
    ("ranks", "top_k"): {"B": 2, "V": 300, "k": 5, "T": "bf16"},
    ("ranks", "sort_rows"): {"B": 3, "N": 50, "T": "f32"},
    ("ranks", "median5"): {"H": 9, "W": 20},
    ("ranks", "neighbours"): {"M": 5, "N": 40, "D": 8, "k": 3},
    ("rows", "softmax"): {**ROWS, "T": "bf16"},
    ("rows", "rmsnorm"): {**ROWS, "T": "f16"},
    ("rows", "layernorm"): {**ROWS, "T": "f32"},
    ("rows", "cross_entropy"): ROWS,
    ("rows", "transpose"): {"M": 70, "N": 132, "T": "f32"},
    ("rows", "column_sum"): {"M": 700, "N": 68, "T": "f32"},
    ("rows", "sum_all"): {"M": 300, "N": 333, "T": "f32"},
    ("rows", "cumsum"): {"M": 5, "N": 300, "T": "f32"},
    ("scheduled", "hinted"): PRODUCT,
    ("scheduled", "with_holes"): PRODUCT,
    ("scheduled", "thread_per_element"): {"M": 40, "N": 50, "K": 70},
    ("scheduled", "register_tiled"): PRODUCT,
    ("scheduled", "tiled_blur"): {"H": 37, "W": 150},
    ("serving", "paged_attention"): {"B": 2, "H": 4, "G": 2, "D": 16, "P": 7, "W": 4, "N": 3},
    ("serving", "packed_attention"): {"T": 21, "H": 2, "D": 16, "B": 3},
    ("serving", "latent_attention"): {"B": 2, "H": 4, "D": 24, "L": 21, "E": 16},
    ("serving", "grouped_linear"): {"T": 21, "K": 16, "E": 3, "N": 8},
    ("serving", "experts"): {"T": 5, "D": 16, "R": 2, "E": 3, "F": 8},
    ("serving", "linear_fp8_blocks"): {"M": 3, "N": 128, "K": 256},
    ("stencils", "heat3d"): {"D": 7, "H": 12, "W": 40},
    ("stencils", "jacobi"): {"H": 37, "W": 150},
    ("stencils", "jacobi_x4"): {"H": 37, "W": 150},
    ("stencils", "harris"): {"H": 37, "W": 150},
    ("stencils", "blur"): {"H": 37, "W": 150},
    ("training", "linear_cross_entropy"): {"M": 21, "V": 40, "D": 16},
    ("updates", "adamw"): {"N": 5001},
    ("updates", "append_keys"): {"S": 900, "N": 7, "G": 3, "D": 24},
    ("updates", "normalize_rows"): {**ROWS, "T": "bf16"},
}


def test_every_example_has_a_case():
    programs = {path.stem: parse(path.read_text()) for path in EXAMPLES.glob("*.nau")}
    kernels = {(file, d.name) for file, program in programs.items() for d in program.definitions}
    assert {(file, name) for file, name in kernels if file not in RECURRENCES} == set(CASES)


@pytest.mark.parametrize(("file", "kernel"), CASES)
def test_example(file, kernel, device):
    source = check(example(file), kernel, device, **CASES[file, kernel])
    assert not compile_cuda(source, TARGETS["sm_90a"]).wgmma_serialized
