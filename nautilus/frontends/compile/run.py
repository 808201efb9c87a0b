"""Runs a plan on the arrays of any library."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from nautilus.api.kernel import Kernel
from nautilus.frontends.compile.partition import EMPTY, Piece, Plan
from nautilus.frontends.compile.strides import Place
from nautilus.frontends.graph.symbolic import SIZE_LIMIT, Shape, value_of
from nautilus.frontends.graph.tensors import Input, Tensor, Unsupported
from nautilus.frontends.graph.views import dense_strides
from nautilus.lang.ir.dtypes import DType

Ints = tuple[int, ...]
Outside = Callable[[Mapping[str, int]], Callable[[list[Any]], Any]]  # given the sizes, makes an input from its needs

_SIZES_KEPT = 256


class Memory(Protocol):
    """Strides and offsets count elements."""

    def allocator(self, shape: Ints, strides: Ints, dtype: DType) -> Callable[[], Any]: ...

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int, /) -> Any: ...

    def conform(self, array: Any, strides: Ints, /) -> Any:
        """The array, or a copy if it has other strides."""


@dataclass(frozen=True)
class Arrays:
    """The memory of NumPy, or of CuPy."""

    library: Any = np

    def allocator(self, shape: Ints, strides: Ints, dtype: DType) -> Callable[[], Any]:
        size = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        return lambda: self.view(self.library.empty(size, dtype.numpy), shape, strides, 0)

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int, /) -> Any:
        steps = tuple(stride * array.itemsize for stride in strides)
        if self.library is not np:
            return self.library.ndarray(shape, array.dtype, array.data + offset * array.itemsize, steps)
        as_strided, bits = np.lib.stride_tricks.as_strided, array.view(f"u{array.itemsize}")  # it has no name for bf16
        return as_strided(as_strided(bits, (offset + 1,), (array.itemsize,))[offset:], shape, steps).view(array.dtype)

    def conform(self, array: Any, strides: Ints, /) -> Any:
        if all(n < 2 or a == b * array.itemsize for n, a, b in zip(array.shape, array.strides, strides, strict=True)):
            return array
        size = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(array.shape, strides, strict=True))
        copy = self.view(self.library.empty(size, array.dtype), array.shape, strides, 0)
        copy[...] = array
        return copy


@dataclass(frozen=True, slots=True)
class Call:
    """A step at known sizes. An operand is a slot, and the view to take of the array in it, if any."""

    step: Piece | Tensor
    function: Callable[..., Any]
    operands: tuple[tuple[int, tuple[Ints, Ints, int] | None], ...]
    results: tuple[int, ...]
    allocators: tuple[Callable[[], Any], ...]  # none for a step of the framework
    dropped: tuple[int, ...]  # slots that no later step reads


class Runner:
    """`arguments` are the placeholders. An array with other strides than its own declares may be copied.

    `load` makes the kernel of a piece; `outside` has a function for each input with `needs`, whose result has
    the strides that the input declares.
    """

    def __init__(
        self,
        plan: Plan,
        arguments: Sequence[Tensor],
        load: Callable[[Piece], Kernel],
        memory: Memory | None = None,
        outside: Mapping[Tensor, Outside] | None = None,
    ) -> None:
        self.plan, self.memory, self._outside = plan, memory or Arrays(), outside or {}
        self.kernels = {name: load(piece) for name, piece in {piece.name: piece for piece in plan.pieces}.items()}
        self._slots = {tensor: slot for slot, tensor in enumerate(arguments)}
        self._strides = {tensor: _strides(tensor) for tensor in arguments}
        for step in plan.steps:
            made = step.outputs if isinstance(step, Piece) else [Place(step, step.shape, _strides(step))]
            for place in made:
                self._slots[place.root], self._strides[place.root] = len(self._slots), place.strides
        self._rest: list[Any] = [None] * (len(self._slots) - len(arguments))
        if any(place.root is EMPTY for piece in plan.pieces for place in piece.inputs):
            self._slots[EMPTY], self._strides[EMPTY] = len(self._slots), (1,)
            self._rest.append(self.memory.allocator((0,), (1,), EMPTY.dtype)())
        self._at = lru_cache(_SIZES_KEPT)(self._bind)

    def __call__(self, arrays: Sequence[Any], sizes: Mapping[str, int] | None = None) -> list[Any]:
        return self.consume(list(arrays), sizes)

    def consume(self, arrays: list[Any], sizes: Mapping[str, int] | None) -> list[Any]:
        """Empties the list, so that each array can be freed after its last use. Every call pays for each line here.

        Sizes that no kernel takes are `Unsupported`. Nothing has run then, and the list is as it was.
        """
        calls, outputs, viewed = self._at(tuple(sizes.items()) if sizes else ())
        slots, view, conform = [*arrays, *self._rest], self.memory.view, self.memory.conform
        arrays.clear()
        for slot, strides in viewed:
            slots[slot] = conform(slots[slot], strides)
        for call in calls:
            operands = [view(slots[slot], *place) if place else slots[slot] for slot, place in call.operands]
            if call.allocators:
                results = [allocate() for allocate in call.allocators]
                call.function(*operands, out=results)
            else:
                results = [call.function(operands)]
            for slot, result in zip(call.results, results):  # noqa: B905
                slots[slot] = result
            for slot in call.dropped:
                slots[slot] = None
        return [view(slots[slot], *place) if place else slots[slot] for slot, place in outputs]

    def samples(self, sizes: Mapping[str, int]) -> Iterator[tuple[Piece, Kernel, list[Any], list[Any], int]]:
        """Each distinct call: its kernel, inputs and outputs with nothing in them, and how often a run makes it."""
        same: dict[object, list[Call]] = {}
        for call in self._at(tuple(sizes.items()))[0]:
            if isinstance(piece := call.step, Piece):
                layout = [_numbers(place, sizes) for place in (*piece.inputs, *piece.outputs)]
                key = piece.name, *((strides, offset % 16) for _, strides, offset in layout)
                same.setdefault(key, []).append(call)
        for call, *others in same.values():
            piece, kernel = call.step, call.function
            assert isinstance(piece, Piece) and isinstance(kernel, Kernel)
            inputs = [self._sample(place, sizes) for place in piece.inputs]
            yield piece, kernel, inputs, [allocate() for allocate in call.allocators], 1 + len(others)

    def _sample(self, place: Place, sizes: Mapping[str, int]) -> Any:
        shape, strides, offset = _numbers(place, sizes)
        size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        return self.memory.view(self.memory.allocator((size,), (1,), place.root.dtype)(), shape, strides, offset)

    def _bind(self, values: tuple[tuple[str, int], ...]) -> tuple[list[Call], list[Any], list[tuple[int, Ints]]]:
        sizes, viewed = dict(values), dict[Tensor, Ints]()

        def operand(place: Place) -> tuple[int, tuple[Ints, Ints, int] | None]:
            root = place.root
            if place == (whole := Place(root, root.shape, self._strides[root])):
                return self._slots[root], None
            if isinstance(root.source, Input) and root.source.needs is None:
                viewed[root] = _numbers(whole, sizes)[1]
            return self._slots[root], _numbers(place, sizes)

        outputs = [operand(self.plan.places[tensor]) for tensor in self.plan.outputs]
        calls: list[Call] = []
        alive = {slot for slot, _ in outputs}
        for step in reversed(self.plan.steps):
            function: Callable[..., Any]
            if isinstance(step, Piece):
                kernel, given = self.kernels[step.name], _given(step, sizes)
                function, places = kernel.given(**given) if given else kernel, step.inputs
                roots = [place.root for place in step.outputs]
                allocators = [self.memory.allocator(*_numbers(p, sizes)[:2], p.root.dtype) for p in step.outputs]
            else:
                function = self._outside[step](sizes)
                places, roots, allocators = tuple(self.plan.places[x] for x in step.operands), [step], []
            operands, results = tuple(map(operand, places)), tuple(self._slots[root] for root in roots)
            dropped = {*(slot for slot, _ in operands), *results} - alive
            alive |= dropped
            calls.append(Call(step, function, operands, results, tuple(allocators), tuple(dropped)))
        return calls[::-1], outputs, [(self._slots[root], strides) for root, strides in viewed.items()]


def _given(piece: Piece, sizes: Mapping[str, int]) -> dict[str, int]:
    """The values of a def's dynamic sizes and scalars."""
    for place in (*piece.inputs, *piece.outputs):
        for extent in place.shape:
            if not isinstance(extent, int) and value_of(extent, sizes) >= SIZE_LIMIT:
                raise Unsupported(f"a dynamic size is {value_of(extent, sizes)}, and the limit is {SIZE_LIMIT - 1}")
    given = {ours: sizes[theirs] for ours, theirs in piece.sizes.items()}
    return given | {name: value_of(extent, sizes) for name, extent in piece.extents.items()}


def _strides(tensor: Tensor) -> Shape:
    assert isinstance(tensor.source, Input)
    return tensor.source.strides or dense_strides(tensor.shape)


def _numbers(place: Place, sizes: Mapping[str, int]) -> tuple[Ints, Ints, int]:
    shape, strides = (tuple(value_of(size, sizes) for size in group) for group in (place.shape, place.strides))
    return shape, strides, 0 if 0 in shape else value_of(place.offset, sizes)
