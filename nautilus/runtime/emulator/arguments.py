"""Arrays, scalars and tensor maps, as the emulator's runtime takes them. The structures mirror native/*.h."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from nautilus.codegen.module import Argument, Pointer, Scalar, TensorMap
from nautilus.errors import DeviceError
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.dtypes import F32, F64
from nautilus.runtime.arrays import aligned_bytes
from nautilus.runtime.tensor_maps import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES

NamedArrays = Mapping[str, NDArray[Any]]
Scalars = Mapping[str, int | float | bool]
_U64 = ctypes.c_uint64
_MAP_AXES = 5


class Region(ctypes.Structure):
    """An array in global memory, as native/block.h declares it."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        *((field, _U64) for field in ("start", "bytes", "run")),
        ("axes", ctypes.POINTER(_U64)),
        *((field, _U64) for field in ("rank", "writable")),
    )


def region(name: str, array: NDArray[Any]) -> Region:
    """Describes the bytes that an array spans, and its gaps.

    Axes that overlap or interleave are taken to leave none.
    """
    start, end = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    run = reach = array.itemsize
    axes: list[int] = []
    for stride, extent in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if s and n > 1):
        if stride < reach:
            run, axes = end - start, []
            break
        if stride == run:
            run *= extent
        else:
            axes = [stride, extent, *axes]
        reach += stride * (extent - 1)
    return Region(
        name.encode(), start, end - start, run, (_U64 * len(axes))(*axes), len(axes) // 2, array.flags.writeable
    )


def sizes_among(scalars: Scalars) -> dict[str, int]:
    """Picks the integers out of the scalars, since any of them may be a dynamic size."""
    return {name: int(value) for name, value in scalars.items() if isinstance(value, int | np.integer)}


def _tensor_map(spec: TensorMap, address: int, sizes: Mapping[str, int]) -> bytes:
    """Encodes a tensor map for the emulator. It refuses what cuTensorMapEncodeTiled refuses."""
    shape, strides = ([evaluate(e, sizes) for e in exprs] for exprs in (spec.shape, spec.strides))
    if 0 in shape:
        return bytes(TENSOR_MAP_BYTES)
    rank, row = len(shape), spec.box[0] * spec.dtype.bytes if spec.box else 0
    steps = [step for _, step in spec.spans]
    rules = {
        "1 to 5 axes, each with a box extent and all but the first with a stride": (
            1 <= rank <= _MAP_AXES and len(spec.box) == rank == len(strides) + 1
        ),
        "an address that is a multiple of 16": address % 16 == 0,
        "extents up to 2^32": all(0 < n <= 2**32 for n in shape),
        "strides that are multiples of 16 bytes, from 0 to below 2^40": all(
            0 <= s < 2**40 and s % 16 == 0 for s in strides
        ),
        "box extents from 1 to 256": all(1 <= n <= 256 for n, _ in spec.spans),
        "steps up to 8, and of 1 along rows": all(1 <= n <= 8 for n in steps) and steps[:1] in ([], [1]),
        "a box whose rows are a multiple of 16 bytes": row % 16 == 0,
        "a swizzle of 0, 32, 64 or 128 bytes": spec.swizzle in (0, 32, 64, 128),
        # The driver also takes narrower rows, whose layout is not modelled here.
        "a box whose rows are as wide as the swizzle": spec.swizzle in (0, row),
    }
    for rule, holds in rules.items():
        if not holds:
            hint = (
                f"it has shape {shape}, strides {strides}, box {list(spec.box)} of {spec.dtype}, swizzle {spec.swizzle}"
            )
            raise DeviceError(f"the tensor map of {spec.tensor} needs {rule}", hint=hint)
    unused = [0] * (_MAP_AXES - rank)
    fields = (address, *shape, *unused, spec.dtype.bytes, *strides, *unused, *spec.box, *unused, rank, spec.swizzle)
    return struct.pack("11Q13H", *fields, *steps, *unused, spec.rounds).ljust(TENSOR_MAP_BYTES, b"\0")


def encode(argument: Argument, arrays: NamedArrays, scalars: Scalars) -> tuple[str, NDArray[np.uint8]]:
    """Encodes a kernel's argument. Returns the letter for its type in the kernel's signature, and its bytes."""
    match argument:
        case Pointer(tensor):
            letter, data = "p", struct.pack("P", arrays[tensor].ctypes.data)
        case Scalar(name, dtype):
            letter = {F32: "f", F64: "d"}.get(dtype, str(dtype.bytes))
            with np.errstate(over="ignore"):
                data = np.array(scalars[name], dtype.numpy).tobytes()
        case TensorMap(tensor):
            letter, data = "m", _tensor_map(argument, arrays[tensor].ctypes.data, sizes_among(scalars))
    value = aligned_bytes(len(data), TENSOR_MAP_ALIGNMENT)  # no argument needs more
    value[:] = np.frombuffer(data, np.uint8)
    return letter, value
