"""Element types."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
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
    def numpy(self) -> np.dtype[Any]:
        found: np.dtype[Any] = np.dtype(_NUMPY[self.name])
        return found


BOOL = DType("bool", "bool", 1)
I8, I16, I32, I64 = (DType(f"i{8 * n}", "int", n) for n in (1, 2, 4, 8))
U8, U16, U32, U64 = (DType(f"u{8 * n}", "uint", n) for n in (1, 2, 4, 8))
F8E4M3, F8E5M2 = DType("f8e4m3", "float", 1), DType("f8e5m2", "float", 1)
F16, BF16 = DType("f16", "float", 2), DType("bf16", "float", 2)
F32, F64 = DType("f32", "float", 4), DType("f64", "float", 8)

DTYPES = {t.name: t for t in (BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64)}

_NUMPY: dict[str, Any] = {
    "bool": np.bool_,
    **{t.name: f"{t.name[0]}{t.bytes}" for t in (I8, U8, I16, U16, I32, U32, I64, U64, F16, F32, F64)},
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
}
