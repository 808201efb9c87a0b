"""PyTorch's global settings that decide which kernels a graph gets: determinism, and the precision of f32.

Eager PyTorch reads them at each operator. Dynamo guards on some of them only, and on none for a backward graph, so they
are read again at each call.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

import torch

from nautilus.frontends.pytorch.rules import CONVOLUTIONS, MATMULS, UNORDERED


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


def mode_of(node: Any) -> Mode | None:
    """The setting on which the kernel of an ATen node depends, if there is one."""
    name = str(node.target)
    if name in UNORDERED:
        return Mode.DETERMINISTIC if _adds_floats(node) else None
    if name not in CONVOLUTIONS and name not in MATMULS:
        return None
    operand = node.args[0].meta.get("val")
    if not (isinstance(operand, torch.Tensor) and operand.dtype == torch.float32 and _is_on_a_gpu(operand)):
        return None
    return Mode.TF32_CONVOLUTIONS if name in CONVOLUTIONS else Mode.TF32_MATMULS


def modes_of(nodes: Iterable[Any], follows_precision: bool) -> tuple[Mode, ...]:
    """The settings on which a graph depends."""
    found = set(map(mode_of, nodes))
    return tuple(mode for mode in (Mode if follows_precision else [Mode.DETERMINISTIC]) if mode in found)


def _is_on_a_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def _adds_floats(node: Any) -> bool:
    """Whether a scatter may give other bits in another run."""
    if not node.meta["val"].is_floating_point():
        return False
    return "index_put" not in str(node.target) or any(node.args[3:4]) or bool(node.kwargs.get("accumulate"))
