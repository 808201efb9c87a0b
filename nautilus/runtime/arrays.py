"""Describes an array of any library by its address, shape and strides, and tests arrays for overlap."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import ONE, Const, Expr
from nautilus.schedule.problem import View

_OVERLAP_EFFORT = 10_000  # the exact test is NP-complete; past this many steps, NumPy gives up


@dataclass(frozen=True, eq=False)
class StridedArray:
    """Where the elements of an array lie, whichever library made it."""

    owner: Any  # keeps the memory alive
    address: int  # of element 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    device: int | None  # the GPU's number, or None for the host
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def alignment(self) -> int:
        return math.gcd(self.address, VECTOR_BYTES) if self.size else VECTOR_BYTES

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that hold its elements, as a half-open range of offsets from `address`."""
        if not self.size:
            return 0, 0
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return below * self.dtype.bytes, (above + 1) * self.dtype.bytes

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    def numpy(self) -> NDArray[Any]:
        """A view of the same memory. If that is on a GPU, only its addresses may be used."""
        if not self.size:
            return np.empty(self.shape, self.dtype.numpy)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.bytes for stride in self.strides),
            "typestr": f"u{self.dtype.bytes}",  # the interface has no names for bf16 and fp8
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype.numpy)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def aligned_bytes(size: int, alignment: int) -> NDArray[np.uint8]:
    """Allocates bytes on the host, at an address that is a multiple of `alignment`."""
    space = np.empty(size + alignment, np.uint8)
    return space[-space.ctypes.data % alignment :][:size]


def view_of(array: StridedArray, shape: tuple[Expr, ...]) -> View:
    """Expresses an array's strides as formulas in `shape`, wherever an axis starts just where the faster ones end.

    So a dense array, in any order of axes, has the same view at every value of a dynamic size. The stride of an axis of
    one element means nothing, and libraries differ in it, so it is taken to be the dense one.
    """
    dense = View.dense(shape).strides
    axes = [axis for axis, extent in enumerate(array.shape) if extent > 1]
    packed = dense_strides(array.shape)
    if not array.size or all(array.strides[axis] == packed[axis] for axis in axes):
        return View(dense, array.alignment)
    strides = list(dense)
    end: int = 1
    end_formula: Expr = ONE
    for axis in sorted(axes, key=lambda axis: abs(array.strides[axis])):
        stride = array.strides[axis]
        magnitude = end_formula if abs(stride) == end else Const(abs(stride))
        strides[axis] = magnitude if stride > 0 else simplify(magnitude * -1)
        if stride:
            end, end_formula = abs(stride) * array.shape[axis], simplify(magnitude * shape[axis])
    return View(tuple(strides), array.alignment)


def may_overlap_itself(array: StridedArray) -> bool:
    """Whether two elements may share an address. In a slice or a permutation of a dense array none do."""
    reach = 0
    for stride, extent in sorted((abs(s), e) for s, e in zip(array.strides, array.shape, strict=True) if e > 1):
        if stride <= reach:
            return array.size > 0
        reach += stride * (extent - 1)
    return False


def may_overlap(a: StridedArray, b: StridedArray) -> bool:
    """Whether two arrays of one device may share a byte. Interleaved slices of one array do not."""
    (a_start, a_end), (b_start, b_end) = a.span, b.span
    if a.address + a_end <= b.address + b_start or b.address + b_end <= a.address + a_start:
        return False
    return bool(np.may_share_memory(a.numpy(), b.numpy(), max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
