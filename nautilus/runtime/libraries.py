"""NumPy, CuPy and PyTorch: how to read each one's arrays, make new ones, and find its current stream."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from nautilus.errors import ArgumentError
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.dtypes import DTYPES, U8, DType
from nautilus.runtime import gpu
from nautilus.runtime.arrays import StridedArray, dense_strides

_BY_LONG_NAME = {dtype.long_name: dtype for dtype in DTYPES.values()}
_MISALIGNMENT = VECTOR_BYTES - 1  # the bits of an address that decide how wide an access may be

Workspaces = tuple[Callable[[int, int], int], Callable[[int], object]]


def unsupported_type(name: str, found: object) -> ArgumentError:
    return ArgumentError(
        f"{name} has elements of type {found}, which Nautilus does not have", hint=f"the types are {' '.join(DTYPES)}"
    )


def _from_numpy(theirs: np.dtype[Any]) -> DType | None:
    ours = _BY_LONG_NAME.get(theirs.name)
    return ours if ours and ours.numpy == theirs else None


class Library(ABC):
    """What a call needs of an array library."""

    address_of: Callable[[Any], int]  # of an array that `allocator` made
    has_known_stream = True  # its own work on a GPU is queued on the stream that `stream_getter` gives

    @abstractmethod
    def describe(self, name: str, value: Any) -> StridedArray:
        """Says where an array's elements lie. One that no strides can describe is copied. `name` is for errors."""

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int | None) -> Callable[[], Any]:
        """Gives a function that makes dense arrays, for the current stream of the current GPU."""

    def stream_getter(self, device: int) -> Callable[[], int]:
        """Gives a function that returns the library's current stream on a GPU."""
        return lambda: 0

    def scratch_allocator(self, size: int, device: int) -> Callable[[], Any]:
        """Gives an allocator of 256-byte aligned memory, to be dropped once its last use is queued."""
        return self.allocator((size,), U8, device)

    def export(self, value: Any, dtype: DType) -> Any:
        """Turns an array from `allocator` into what the user gets, once its kernels are queued."""
        return value

    @abstractmethod
    def written(self, value: Any, array: StridedArray) -> None:
        """Tells the library that `array`, which describes the user's `value`, has been written."""


class FastLibrary(Library):
    """A library whose arrays on a GPU can be launched on with no preparation. Every call pays for each line here."""

    count_write: Callable[[Sequence[Any]], object] | None = None  # tells the library that these arrays have changed

    @staticmethod
    @abstractmethod
    def probe(values: Sequence[Any], key: list[Any]) -> list[int]:
        """Returns the arrays' addresses, and appends their types, shapes, strides and alignments to `key`.

        Arrays with equal keys differ only in their addresses, so the same launch serves them.
        """

    def matcher(self, values: Sequence[Any]) -> Callable[..., bool] | None:
        """Makes a quick test that as many other arrays have the same key as these, but for their alignment."""
        return None

    def quick_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], Any]:
        """Gives a faster `allocator`, for a library that is already using the GPU."""
        return self.allocator(shape, dtype, device)

    @abstractmethod
    def workspaces(self, device: int) -> Workspaces:
        """Gives the functions take(bytes, stream), which returns an address, and release(address).

        A workspace is released as soon as its last use is queued.
        """


class NumPy(Library):
    address_of = attrgetter("ctypes.data")

    def describe(self, name: str, value: Any) -> StridedArray:
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise ArgumentError(
                f"{name} is a masked array, and a kernel would ignore its mask", hint="use its filled()"
            )
        array = np.asarray(value)
        dtype = _from_numpy(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        if dtype is None:
            raise unsupported_type(name, array.dtype)
        writable = array.flags.writeable and not isinstance(value, np.generic)
        if not array.dtype.isnative or any(offset % dtype.bytes for offset in (array.ctypes.data, *array.strides)):
            array = np.array(array, dtype.numpy, order="C")
        strides = tuple(stride // dtype.bytes for stride in array.strides)
        return StridedArray(array, array.ctypes.data, array.shape, strides, dtype, None, writable)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int | None) -> Callable[[], Any]:
        return partial(np.empty, shape, dtype.numpy)

    def written(self, value: Any, array: StridedArray) -> None:
        if not np.may_share_memory(value, array.owner):
            value[...] = array.owner


class CuPy(FastLibrary):
    address_of = attrgetter("data.ptr")

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        self._captured: list[Any] = []

    @staticmethod
    def probe(values: Sequence[Any], key: list[Any]) -> list[int]:
        addresses = []
        for value in values:
            data = value.data
            addresses.append(address := data.ptr)
            key += type(value), value.shape, value.strides, value.dtype, data.device_id, address & _MISALIGNMENT
        return addresses

    def describe(self, name: str, value: Any) -> StridedArray:
        dtype = _from_numpy(value.dtype)
        if dtype is None:
            raise unsupported_type(name, value.dtype)
        if any(offset % dtype.bytes for offset in (value.data.ptr, *value.strides)):
            raise ArgumentError(
                f"the address and strides of {name} must be multiples of its {dtype.bytes}-byte elements"
            )
        strides = tuple(stride // dtype.bytes for stride in value.strides)
        return StridedArray(value, value.data.ptr, value.shape, strides, dtype, value.data.device_id)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int | None) -> Callable[[], Any]:
        if dtype.is_float and dtype.bytes == 1:
            raise ArgumentError(f"an output has type {dtype}, which CuPy does not have", hint="pass PyTorch tensors")
        return partial(self._cupy.ndarray, shape, dtype.numpy)

    def stream_getter(self, device: int) -> Callable[[], int]:
        current = self._cupy.cuda.get_current_stream
        return lambda: current(device).ptr

    def scratch_allocator(self, size: int, device: int) -> Callable[[], Any]:
        allocate, stream = self.allocator((size,), U8, device), self.stream_getter(device)

        def scratch() -> Any:
            memory = allocate()
            if gpu.is_capturing(stream()):  # CuPy's pool would hand it out again while the graph still uses it
                self._captured.append(memory)
            return memory

        return scratch

    def workspaces(self, device: int) -> Workspaces:
        allocate, taken = self._cupy.cuda.alloc, dict[int, Any]()

        def take(size: int, stream: int) -> int:
            memory = allocate(size)
            address: int = memory.ptr
            taken[address] = memory
            if gpu.is_capturing(stream):
                self._captured.append(memory)
            return address

        return take, taken.pop

    def written(self, value: Any, array: StridedArray) -> None:
        """Does nothing, for CuPy's arrays are never copied."""


class Torch(FastLibrary):
    """PyTorch. The fast path uses functions of `torch._C`, whose public wrappers take about as long as a launch."""

    def __init__(self) -> None:
        from nautilus.runtime.torch_types import OUR_TYPES, TORCH_TYPES  # it imports PyTorch

        self._torch = torch = sys.modules["torch"]
        self._types, self._dtypes = TORCH_TYPES, OUR_TYPES
        self.address_of = torch.Tensor.data_ptr
        self.count_write = torch._C._increment_version  # so autograd notices that a tensor that it saved has changed

    @staticmethod
    def probe(values: Sequence[Any], key: list[Any]) -> list[int]:
        addresses = []
        for value in values:
            addresses.append(address := value.data_ptr())
            key += (
                type(value),
                value.shape,
                value.stride(),
                value.dtype,
                value.device,
                address & _MISALIGNMENT,
                value.is_neg(),
            )
        return addresses

    def matcher(self, values: Sequence[Any]) -> Callable[..., bool] | None:
        guards = self._torch._C._dynamo.guards.TensorGuards(*values, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
        return check

    def describe_meta(self, name: str, value: Any) -> StridedArray:
        """Describes a meta tensor as if its storage were aligned, as a real one is. The address must not be used."""
        dtype = self._checked_dtype(name, value)
        address = value.storage_offset() * dtype.bytes
        return StridedArray(value, address, tuple(value.shape), value.stride(), dtype, None)

    def _checked_dtype(self, name: str, value: Any) -> DType:
        """The type of a strided tensor. Any other layout is refused."""
        dtype = self._dtypes.get(value.dtype)
        if dtype is None:
            raise unsupported_type(name, value.dtype)
        if value.layout != self._torch.strided or value.is_nested:
            raise ArgumentError(
                f"{name} must be a strided tensor, but is {'nested' if value.is_nested else value.layout}"
            )
        return dtype

    def describe(self, name: str, value: Any) -> StridedArray:
        dtype = self._checked_dtype(name, value)
        if value.device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"{name} must be on the device cpu or cuda, but is on {value.device}")
        tensor = value.resolve_neg()  # a negation can be a flag, and not yet in memory
        try:
            address = tensor.data_ptr()
        except RuntimeError as error:
            raise ArgumentError(f"{name} must be a tensor with memory of its own: {error}") from None
        if not address and tensor.numel():
            raise ArgumentError(f"{name} must be a tensor with memory of its own, but is a {type(value).__name__}")
        return StridedArray(tensor, address, tuple(tensor.shape), tensor.stride(), dtype, tensor.device.index)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int | None) -> Callable[[], Any]:
        place = self._torch.device("cpu") if device is None else self._torch.device("cuda", device)
        return partial(self._torch.empty, shape, dtype=self._types[dtype], device=place)

    def quick_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], Any]:
        empty = self._torch._C._dynamo.guards._empty_strided_cuda
        quick = partial(empty, shape, dense_strides(tuple(max(extent, 1) for extent in shape)), self._types[dtype])
        return self._where_current(device, quick, self.allocator(shape, dtype, device))

    def workspaces(self, device: int) -> Workspaces:
        torch = self._torch
        take = self._where_current(
            device,
            torch._C._cuda_cudaCachingAllocator_raw_alloc,
            lambda size, stream: torch.cuda.caching_allocator_alloc(size, device, stream),
        )
        return take, torch._C._cuda_cudaCachingAllocator_raw_delete

    def _where_current(self, device: int, quick: Callable[..., Any], careful: Callable[..., Any]) -> Callable[..., Any]:
        """Gives a function that calls `quick` if PyTorch takes this GPU to be current, and else `careful`.

        `quick` uses PyTorch's current GPU, which need not be that of the current context.
        """
        if self._torch._C._cuda_getDeviceCount() == 1:
            return quick
        current = self._torch._C._cuda_getDevice
        return lambda *arguments: (quick if current() == device else careful)(*arguments)

    def stream_getter(self, device: int) -> Callable[[], int]:
        return partial(self._torch._C._cuda_getCurrentRawStream, device)

    def written(self, value: Any, array: StridedArray) -> None:
        if array.owner is not value:
            value.detach().copy_(array.owner)
        self._torch.autograd.graph.increment_version(value)


NUMPY = NumPy()


@cache
def cupy_library() -> CuPy:
    return CuPy()


@cache
def _torch_library() -> Torch:
    return Torch()


def known_library(value: object) -> Library | None:
    """Finds the library of an array, without importing any: whoever holds an array has imported its library."""
    if isinstance(value, np.ndarray | np.generic):
        return NUMPY
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _torch_library()
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return cupy_library()
    return None
