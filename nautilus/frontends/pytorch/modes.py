"""PyTorch's global settings that decide which kernels a graph gets: determinism, and the precision of f32.

Eager PyTorch reads them at each operator. Dynamo guards on some of them only, and on none for a backward graph, so they
are read again at each call.
"""

from enum import StrEnum

import torch


class Mode(StrEnum):
    """A setting that is on or off."""

    DETERMINISTIC = "deterministic"
    TF32_CONVOLUTIONS = "tf32 convolutions"
    TF32_MATMULS = "tf32 matmuls"


def is_on(mode: Mode) -> bool:
    """Reads a setting.

    `allow_tf32` and `set_float32_matmul_precision` set `fp32_precision` too. Their own getters raise once it is set.
    """
    if mode is Mode.DETERMINISTIC:
        return bool(torch.are_deterministic_algorithms_enabled())
    backends = torch.backends
    by_cudnn = mode is Mode.TF32_CONVOLUTIONS and backends.cudnn.enabled  # or else PyTorch convolves by matmuls
    return bool((backends.cudnn.conv if by_cudnn else backends.cuda.matmul).fp32_precision == "tf32")
