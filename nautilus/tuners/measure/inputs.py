"""The data of a trial run: random inputs that make sense for an algorithm, and the buffers that hold tensors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.algorithm import Algorithm, Tensor
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, nodes, reads
from nautilus.schedule.problem import View

Array = NDArray[Any]

# Large tensors repeat a pool of values, which is a hundred times faster than drawing them all. Its length is a prime,
# so that no wrong stride or tile offset lands on the same values.
_POOL = 1_000_003
_MARGIN = 1024  # bytes on each side of a tensor, where stray writes show
_SMALL = 8  # integers with no other use stay below this, so that long sums of their products do not wrap


@dataclass(frozen=True)
class BufferLayout:
    """Where a tensor lies in a flat buffer whose own address is well aligned. All numbers count elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    origin: int  # of element 0
    length: int  # of the buffer

    @staticmethod
    def of(tensor: Tensor, view: View, sizes: Mapping[str, int]) -> "BufferLayout":
        """Lays a tensor out with the view's strides, and a margin on each side.

        It is no better aligned than the view promises, so that code that assumes more fails.
        """
        shape, strides = (tuple(evaluate(e, sizes) for e in exprs) for exprs in (tensor.shape, view.strides))
        spans = [max(0, extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        margin = _MARGIN // tensor.dtype.bytes
        origin = margin * (1 + math.ceil(-sum(min(0, span) for span in spans) / margin))
        if view.alignment < VECTOR_BYTES:
            origin += max(1, view.alignment // tensor.dtype.bytes)
        length = origin + sum(max(0, span) for span in spans) + 1 + margin
        return BufferLayout(tensor.dtype, shape, strides, origin, length)

    @property
    def bytes(self) -> int:
        return self.length * self.dtype.bytes

    def view(self, buffer: Array) -> Array:
        """Returns the tensor as a view of a buffer, whose elements must have its size."""
        size = self.dtype.bytes
        return np.ndarray(self.shape, buffer.dtype, buffer, self.origin * size, [s * size for s in self.strides])

    def offset(self, point: tuple[int, ...]) -> int:
        return self.origin + sum(index * stride for index, stride in zip(point, self.strides, strict=True))

    def point(self, offset: int) -> tuple[int, ...] | None:
        """Returns the subscripts of the element at an offset, if there is one. The tensor must not overlap itself."""
        lowest = [extent - 1 if stride < 0 else 0 for extent, stride in zip(self.shape, self.strides, strict=True)]
        point, rest = list(lowest), offset - self.offset(tuple(lowest))
        for axis in sorted(range(len(point)), key=lambda axis: -abs(self.strides[axis])):
            if self.shape[axis] > 1:
                steps, rest = divmod(rest, abs(self.strides[axis]))
                point[axis] += steps if self.strides[axis] > 0 else -steps
        inside = all(0 <= index < extent for index, extent in zip(point, self.shape, strict=True))
        return tuple(point) if inside and not rest else None


def poison_byte(dtype: DType) -> int:
    """Returns the byte that fills an output before a run.

    All ones is a NaN in every float type, but among integers it is -1, which is too common a result.
    """
    return 0xFF if dtype.is_float else 0xA5


def poisoned_buffer(place: BufferLayout) -> Array:
    """Makes a buffer on the host that is full of poison, by which unwritten elements and stray writes show."""
    return np.full(place.bytes, poison_byte(place.dtype), np.uint8).view(place.dtype.numpy)


def poison_bits(dtype: DType) -> int:
    """Returns the bits of an element that still holds the poison."""
    return int.from_bytes(bytes([poison_byte(dtype)] * dtype.bytes))


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Returns the shape of a tensor that has no dynamic sizes."""
    return tuple(evaluate(extent, {}) for extent in tensor.shape)


def random_inputs(algorithm: Algorithm, seed: int = 0) -> dict[str, Array]:
    """Draws a dense array for each input of an algorithm with no dynamic sizes."""
    rng = np.random.default_rng(seed)
    return {tensor.name: random_array(algorithm, tensor, rng) for tensor in algorithm.inputs}


def random_array(algorithm: Algorithm, tensor: Tensor, rng: np.random.Generator) -> Array:
    """Draws one input.

    Floats are normally distributed. Integers that serve as subscripts stay in range, and those that delimit rows
    ascend.
    """
    shape, dtype = shape_of(tensor), tensor.dtype
    count = math.prod(shape)
    if dtype.is_float:
        return random_floats(dtype, count, rng).reshape(shape)
    if dtype.kind == "bool":
        return np.resize(rng.random(min(count, _POOL)) < 0.5, shape)
    limits = np.iinfo(dtype.numpy)
    if uses := list(_index_uses(algorithm, tensor.name)):
        low, high = 0, max(1, min(extent for extent, _ in uses))
    else:
        low, high = (0, 256) if dtype.name == "u8" else (max(limits.min, -_SMALL), _SMALL)
    values = np.resize(rng.integers(low, min(high, limits.max + 1), min(count, _POOL)).astype(dtype.numpy), shape)
    return np.sort(values, axis=-1) if shape and any(ascending for _, ascending in uses) else values


def random_floats(dtype: DType, count: int, rng: np.random.Generator) -> Array:
    return np.resize(rng.standard_normal(min(count, _POOL)).astype(dtype.numpy), count)


def sample_points(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Array:
    """Picks rows of subscripts: the corners, where partial tiles are, and `count` random points.

    Of a small array it gives all the points.
    """
    if math.prod(shape) <= count:
        return np.array(list(np.ndindex(shape)), np.int64).reshape(math.prod(shape), len(shape))
    corners = list(islice(product(*({0, extent - 1} for extent in shape)), count))
    return np.concatenate([np.array(corners, np.int64), rng.integers(0, shape, (count, len(shape)))])


def _index_uses(algorithm: Algorithm, name: str) -> Iterator[tuple[int, bool]]:
    """Yields, for each use of the tensor as an index, how many values make sense and whether they should ascend."""
    extents: dict[str, tuple[Expr, ...]] = {s.name: tuple(axis.hi for axis in s.axes) for s in algorithm.stages}
    extents |= {tensor.name: tensor.shape for tensor in algorithm.inputs}
    yield from ((length, False) for length in _patched_axes(algorithm, name, extents))
    for stage in algorithm.stages:
        ends, roots = {axis.name: axis.hi for axis in stage.axes}, [stage.body]
        if reduction := stage.reduction:
            roots.append(reduction.where)
            for bounds, hull in zip(reduction.ranges, reduction.hull or reduction.ranges, strict=True):
                ends[bounds.name] = hull.hi
                places = [read for read in reads(bounds.lo, bounds.hi) if read.tensor == name]
                if places and (end := as_int(hull.hi)) is not None:
                    yield end + 1, len(places) > 1
        for node in nodes(*roots, enter=lambda node: name in node.tensors):
            for subscript, extent in _indexed(node, extents, ends):
                if name in subscript.tensors and (end := as_int(extent)) is not None:
                    yield end, False


def _patched_axes(algorithm: Algorithm, name: str, extents: Mapping[str, tuple[Expr, ...]]) -> Iterator[int]:
    """Yields the length of each axis along which the tensor says where an update writes."""
    for patch in algorithm.patches:
        for subscript, extent in zip(patch.subscripts, extents[algorithm.updates[patch.name]], strict=True):
            behind = {x for stage in algorithm.stages if stage.name in subscript.tensors for x in stage.body.tensors}
            if name in subscript.tensors | behind and (length := as_int(extent)) is not None:
                yield length


def _indexed(node: Expr, extents: Mapping[str, tuple[Expr, ...]], ends: Mapping[str, Expr]) -> list[tuple[Expr, Expr]]:
    """Lists the operands that stand as a subscript or are compared with an index, each with that axis's extent."""
    if isinstance(node, Read):
        return list(zip(node.args, extents[node.tensor], strict=True))
    if isinstance(node, Op) and node.name in ("eq", "ne", "lt", "le", "gt", "ge"):
        pairs = zip(node.args, reversed(node.args), strict=True)
        return [(value, ends[index.name]) for value, index in pairs if isinstance(index, Var) and index.name in ends]
    return []
