"""TMA descriptors, encoded by the driver."""

import ctypes
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver

from nautilus.codegen.module import TensorMap
from nautilus.errors import CompilerBug
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime.arrays import aligned_bytes
from nautilus.runtime.gpu import describe_status, libcuda

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64  # of a CUtensorMap
_REMEMBERED = 256  # addresses whose encodings each descriptor keeps


class Descriptor:
    """The 128 bytes of one tensor map, for known sizes. It is encoded once, and then moved from array to array."""

    def __init__(self, tensor_map: TensorMap, sizes: Mapping[str, int]) -> None:
        self._map = tensor_map
        self._shape = [evaluate(extent, sizes) for extent in tensor_map.shape]
        self._strides = [evaluate(stride, sizes) for stride in tensor_map.strides]
        aligned = aligned_bytes(TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT)
        aligned.fill(0)
        self.location: int = aligned.ctypes.data
        self._bytes, self._struct = aligned.data, driver.CUtensorMap(self.location)  # two views of the same memory
        self._earlier: dict[int, bytes] = {}  # copying them back is quicker than a call of the driver
        self.address: int | None = None  # of the array that it describes
        self.is_unused = 0 in self._shape

    def point_at(self, address: int) -> None:
        """Makes it describe the array at this address. The GPU's context must be current."""
        if earlier := self._earlier.get(address):
            self._bytes[:], self.address = earlier, address
            return
        if self.address is None:
            status = self._encode(address)
        else:
            (status,) = driver.cuTensorMapReplaceAddress(self._struct, address)
        if status:
            raise CompilerBug(
                f"the driver refuses the tensor map of {self._map.tensor} with {describe_status(status)}: "
                f"{self._map.dtype} at {address:#x}, shape {self._shape}, strides {self._strides}, "
                f"box {self._map.box}, swizzle {self._map.swizzle}"
            )
        if len(self._earlier) >= _REMEMBERED:
            self._earlier.clear()
        self._earlier[address], self.address = self._bytes.tobytes(), address

    def _encode(self, address: int) -> Any:
        """Fills in all of the descriptor, and gives the driver's status.

        It uses ctypes, for the binding of this function writes to memory that is not aligned as the driver requires.
        """
        rank, element = len(self._shape), self._map.element
        swizzle = f"{self._map.swizzle}B" if self._map.swizzle else "NONE"
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        status = libcuda().cuTensorMapEncodeTiled(
            ctypes.c_void_p(self.location),
            int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
            rank,
            ctypes.c_void_p(address),
            wide(*self._shape),
            wide(*self._strides),
            *(narrow(*numbers) for numbers in zip(*self._map.spans, strict=True)),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # which fills with zeros
        )
        return driver.CUresult(status)
