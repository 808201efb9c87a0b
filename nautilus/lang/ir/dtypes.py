"""Element types."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class DType:
    """The type of a tensor's elements, or of an expression."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "pair"]
    bytes: int

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def carrier(self) -> "DType":
        """The type in which a value of this type is computed and kept: numbers of 16 bits or fewer are widened."""
        if self.kind == "bool" or self.bytes > 2:
            return self
        return F32 if self.is_float else I32

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type or of bool."""
        if self.kind == "bool":
            return 0, 1
        count = 1 << 8 * self.bytes
        return (-count // 2, count // 2 - 1) if self.kind == "int" else (0, count - 1)

    @property
    def long_name(self) -> str:
        """What NumPy and PyTorch call it."""
        return _BEYOND_NUMPY.get(self.name) or ("bool" if self.kind == "bool" else f"{self.kind}{8 * self.bytes}")

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_type(self)


BOOL = DType("bool", "bool", 1)
I8, I16, I32, I64 = (DType(f"i{8 * n}", "int", n) for n in (1, 2, 4, 8))
U8, U16, U32, U64 = (DType(f"u{8 * n}", "uint", n) for n in (1, 2, 4, 8))
F8E4M3, F8E5M2 = DType("f8e4m3", "float", 1), DType("f8e5m2", "float", 1)
F16, BF16 = DType("f16", "float", 2), DType("bf16", "float", 2)
F32, F64 = DType("f32", "float", 4), DType("f64", "float", 8)

DTYPES = {t.name: t for t in (BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64)}

_BEYOND_NUMPY = {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "bf16": "bfloat16"}


@cache
def _numpy_type(dtype: DType) -> np.dtype[Any]:
    if dtype.name not in _BEYOND_NUMPY:
        return np.dtype(dtype.long_name)
    import ml_dtypes  # it can take half a second to load, and a cached call on PyTorch's tensors never needs it

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.long_name))
    return found
