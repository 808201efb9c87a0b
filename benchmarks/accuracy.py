"""Compares a result with the right one, element by element."""

import math
from collections.abc import Sequence
from typing import Any

import torch

#: Of `largest_error`, for a result that is rounded once. TF32 would fail that of float32.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.bfloat16: 2**-7, torch.float16: 2**-10}
_WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.float32: torch.float64}


def widened(tensors: Sequence[Any]) -> list[Any]:
    """Gives tensors of floats at least the type after the narrowest of theirs. The right result is computed in it."""
    floats = [x.dtype for x in tensors if x.dtype in _WIDER]
    wider = _WIDER[min(floats, key=lambda dtype: dtype.itemsize)] if floats else torch.float64
    return [x.to(wider) if x.dtype in _WIDER else x for x in tensors]


def poison(tensors: Sequence[Any]) -> None:
    """Fills tensors with NaN or -1, so that an element that is not written afterwards shows."""
    for tensor in tensors:
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else -1)


def largest_error(found: Any, wanted: Any) -> float:
    """The largest error of an element, over its own size plus a typical one. Equal infinities and NaNs have none.

    The typical size is the root mean square of the element's row or of the whole result, whichever is larger.
    """
    if found.shape != wanted.shape:
        return math.inf
    wanted = wanted if wanted.is_floating_point() else wanted.double()
    sizes = wanted.abs().nan_to_num_(0, 0)
    rows = sizes.square().mean(-1, keepdim=True)
    typical = torch.maximum(rows, rows.mean()).sqrt()
    errors = (found - wanted).abs_().div_(sizes.add_(typical))
    is_same = (found == wanted) | (found.isnan() & wanted.isnan())
    return float(errors.nan_to_num_(math.inf, math.inf).masked_fill_(is_same, 0).max())
