"""PyTorch's name for each type, and the reverse. Importing this module imports PyTorch."""

from typing import Any

import torch

from nautilus.lang.ir.dtypes import DTYPES, DType

TORCH_TYPES: dict[DType, Any] = {dtype: getattr(torch, dtype.long_name) for dtype in DTYPES.values()}
OUR_TYPES: dict[Any, DType] = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
