"""Arrays of any other library, through DLPack.

The capsule is read here, because NumPy's `from_dlpack` refuses bf16, fp8 and arrays on a GPU.
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from nautilus.errors import ArgumentError
from nautilus.lang.ir.dtypes import DTYPES, DType
from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray, dense_strides
from nautilus.runtime.libraries import NUMPY, Library, cupy_library, unsupported_type

# Values of DLDeviceType and DLDataTypeCode, and two flags, from dlpack.h.
_ON_HOST = (1, 3)  # kDLCPU and kDLCUDAHost
_ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
_KINDS = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_CODES = {t: {"bf16": 4, "f8e4m3": 10, "f8e5m2": 12}.get(t.name, _KINDS[t.kind]) for t in DTYPES.values()}
_DTYPES = {(code, 8 * dtype.bytes, 1): dtype for dtype, code in _CODES.items()}
_READ_ONLY, _IS_COPIED = 1, 2
_VERSION = 1, 1
_DEFAULT_STREAM = 1  # the protocol's name for CUDA's stream 0


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _ManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, int | None]:
    """Reads a capsule's tensor, and its flags if it is of DLPack 1.0 or later. The capsule still owns the memory."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _ManagedTensorVersioned.from_address(pointer)
        return managed.tensor, managed.flags
    return _Tensor.from_address(pointer), None


def _capsule_of(value: Any, is_output: bool, stream: int | None) -> object:
    """Exports an array, with the newest options that its library knows. Only an input may be copied."""
    options = {} if stream is None else {"stream": stream or _DEFAULT_STREAM}
    if is_output:
        with suppress(TypeError):
            return value.__dlpack__(max_version=_VERSION, copy=False, **options)
    with suppress(TypeError):
        return value.__dlpack__(max_version=_VERSION, **options)
    return value.__dlpack__(**options)


def _vouches_for_writes(value: Any, address: int) -> bool:
    """Whether an array interface says that the value lies at this address, and may be written."""
    interface = getattr(value, "__cuda_array_interface__", None) or getattr(value, "__array_interface__", {})
    return bool(interface.get("data") == (address, False))


class _Retyped:
    """Exports an array of unsigned integers as another type of the same size."""

    def __init__(self, bits: Any, dtype: DType) -> None:
        self._bits, self._dtype = bits, dtype

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._bits.__dlpack__(**options)
        _open(capsule)[0].code = _CODES[self._dtype]
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._bits.__dlpack_device__()


class DLPackLibrary(Library):
    """Stands for the library of an array that Nautilus knows only through DLPack.

    Results are made by NumPy or CuPy, and handed to that library's `from_dlpack` if it has one. On a GPU, the array is
    made ready for the current stream of `runner`, which is CuPy unless it is given.
    """

    has_known_stream = False

    def __init__(self, example: Any, runner: Library | None = None, *, is_output: bool = False) -> None:
        namespace = getattr(example, "__array_namespace__", None)
        module = namespace() if namespace else sys.modules.get(type(example).__module__.partition(".")[0])
        self._from_dlpack = getattr(module, "from_dlpack", None)
        self._maker = cupy_library() if example.__dlpack_device__()[0] in _ON_GPU else NUMPY
        self._runner, self._is_output = runner or self._maker, is_output
        self.address_of = self._maker.address_of

    def describe(self, name: str, value: Any) -> StridedArray:
        kind, number = value.__dlpack_device__()
        if kind not in (*_ON_HOST, *_ON_GPU):
            raise ArgumentError(
                f"{name} must be on the host or an NVIDIA GPU, but is on DLPack device type {int(kind)}"
            )
        device = int(number) if kind in _ON_GPU else None
        try:
            capsule = _capsule_of(value, self._is_output, None if device is None else self.stream_getter(device)())
        except BufferError as error:
            raise ArgumentError(f"{name} cannot be exported through DLPack: {error}") from None
        tensor, flags = _open(capsule)
        dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
        if dtype is None:
            raise unsupported_type(name, f"DLPack code {tensor.code} with {tensor.lanes} x {tensor.bits} bits")
        shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
        strides = tuple(tensor.strides[axis] for axis in range(tensor.rank)) if tensor.strides else dense_strides(shape)
        address = (tensor.data or 0) + tensor.byte_offset
        if address % dtype.bytes:
            raise ArgumentError(f"the address of {name} must be a multiple of its {dtype.bytes}-byte elements")
        if flags is None:  # the array may be immutable, as JAX's are
            writable = self._is_output and _vouches_for_writes(value, address)
        else:
            writable = not flags & (_READ_ONLY | _IS_COPIED)
        return StridedArray(capsule, address, shape, strides, dtype, device, writable)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int | None) -> Callable[[], Any]:
        allocate = self._maker.allocator(shape, DTYPES[f"u{8 * dtype.bytes}"] if self._from_dlpack else dtype, device)
        if device is None:
            return allocate

        def unused_memory() -> Any:
            """Allocates and waits: a library may free an earlier result while its reads of that are only queued."""
            memory = allocate()
            if not gpu.is_capturing(self.stream_getter(device)()):
                gpu.synchronize_device()
            return memory

        return unused_memory

    def stream_getter(self, device: int) -> Callable[[], int]:
        return self._runner.stream_getter(device)

    def scratch_allocator(self, size: int, device: int) -> Callable[[], Any]:
        return self._maker.scratch_allocator(size, device)

    def export(self, value: Any, dtype: DType) -> Any:
        if not self._from_dlpack:
            return value
        result = self._from_dlpack(_Retyped(value, dtype))
        if dtype.is_integer and value.size and (kept := self.describe("a result", result).dtype) != dtype:
            values, limits = value.view(dtype.numpy), np.iinfo(kept.numpy)
            if not limits.min <= int(values.min()) <= int(values.max()) <= limits.max:
                raise ArgumentError(
                    f"a result of type {dtype} does not fit in the {kept} that the arrays' library turns it into",
                    hint="in JAX, set jax_enable_x64",
                )
        return result

    def written(self, value: Any, array: StridedArray) -> None:
        """Does nothing, for an exported array is never copied."""
