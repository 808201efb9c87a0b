"""TMA descriptors, encoded by the driver."""

import ctypes
from collections.abc import Mapping
from functools import cache
from typing import Any

from nautilus.codegen.module import TensorMap
from nautilus.errors import CompilerBug
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime.gpu import libcuda

_BYTES, _ALIGNMENT = 128, 64
_REMEMBERED = 256  # addresses, for each descriptor

# Values of the CUtensorMap enums, from cuda.h. A copy only moves bits, so unsigned types serve all of their size.
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_FLOAT = {"f16": 6, "f32": 7, "f64": 8, "bf16": 9}
_SIGNED = {"i32": 3, "i64": 5}
_SWIZZLE = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _L2_PROMOTION_128, _FILL_WITH_ZEROS = 0, 2, 0


@cache
def _replace_address() -> Any:
    function = libcuda()["cuTensorMapReplaceAddress"]
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
    return function


class Descriptor:
    """The 128 bytes of one tensor map, for known sizes. It is encoded once, and then moved from array to array."""

    def __init__(self, tensor_map: TensorMap, sizes: Mapping[str, int]) -> None:
        self._map = tensor_map
        self._shape = [evaluate(extent, sizes) for extent in tensor_map.shape]
        self._strides = [evaluate(stride, sizes) for stride in tensor_map.strides]
        self._memory = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        self.location = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        start = self.location - ctypes.addressof(self._memory)
        self._bytes = memoryview(self._memory).cast("B")[start : start + _BYTES]
        self._earlier: dict[int, bytes] = {}  # copying them back is quicker than a call through ctypes
        self.address: int | None = None  # of the array that it describes
        self.is_unused = 0 in self._shape

    def point_at(self, address: int) -> None:
        """Needs the card's context."""
        if earlier := self._earlier.get(address):
            self._bytes[:], self.address = earlier, address
            return
        status = self._encode(address) if self.address is None else _replace_address()(self.location, address)
        if status:
            raise CompilerBug(
                f"the driver refuses the tensor map of {self._map.tensor} with status {status}: {self._map.dtype} at "
                f"{address:#x}, shape {self._shape}, strides {self._strides}, box {self._map.box}, "
                f"swizzle {self._map.swizzle}"
            )
        if len(self._earlier) >= _REMEMBERED:
            self._earlier.clear()
        self._earlier[address], self.address = bytes(self._bytes), address

    def _encode(self, address: int) -> int:
        rank, dtype = len(self._shape), self._map.dtype
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        status: int = libcuda().cuTensorMapEncodeTiled(
            ctypes.c_void_p(self.location),
            (_FLOAT | _SIGNED).get(dtype.name, _UNSIGNED[dtype.bytes]),
            rank,
            ctypes.c_void_p(address),
            wide(*self._shape),
            wide(*self._strides),
            *(narrow(*numbers) for numbers in zip(*self._map.spans, strict=True)),
            _NO_INTERLEAVE,
            _SWIZZLE[self._map.swizzle],
            _L2_PROMOTION_128,
            _FILL_WITH_ZEROS,
        )
        return status
