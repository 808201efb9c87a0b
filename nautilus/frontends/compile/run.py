"""Runs a partitioned graph on the arrays of any library.

On a GPU, the calls between two steps of the framework are linked into modules. They are made one by one where a module
would not serve: on the host, for arguments with unusual strides or addresses, and at dynamic sizes that are still rare.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from nautilus.api.kernel import Kernel
from nautilus.api.options import determinism_is_requested
from nautilus.api.variants import Variants
from nautilus.frontends.compile.execution import BoundStep, Execution, SlotView
from nautilus.frontends.compile.linked_run import link_runs
from nautilus.frontends.compile.memory import ArrayMemory, Memory, span_of
from nautilus.frontends.compile.partition import EMPTY, PartitionedGraph, Piece
from nautilus.frontends.compile.steps import ArraySlot, call_key, last_uses, view_at
from nautilus.frontends.compile.strides import StridedPlace
from nautilus.frontends.graph.symbolic import SIZE_LIMIT, value_of
from nautilus.frontends.graph.tensors import GraphTensor, Input, Unsupported
from nautilus.frontends.graph.views import dense_strides

#: A step of the framework. Given the sizes, it gives a function that makes the step's result from what it needs.
FrameworkStep = Callable[[Mapping[str, int]], Callable[[list[Any]], Any]]

_SIZES_KEPT = 256
_RUNS_BEFORE_LINKING = 64  # at one set of dynamic sizes. Linking takes about as long as it saves in so many runs


@dataclass(slots=True)
class _BoundGraph:
    """The graph at one set of sizes."""

    sizes: Mapping[str, int]
    steps: list[BoundStep]
    single: Execution  # which takes those
    runs_until_linked: int
    linked: tuple[object, Execution] | None = None  # what the kernels depended on, and the graph with them linked


class Runner:
    """Runs a graph, whose placeholders are the `arguments`. An array with other strides than those may be copied.

    `load` makes the kernel of a piece; `outside` has a function for each input with `needs`, whose result has
    the strides that the input declares.
    """

    def __init__(
        self,
        plan: PartitionedGraph,
        arguments: Sequence[GraphTensor],
        load: Callable[[Piece], Kernel],
        memory: Memory | None = None,
        outside: Mapping[GraphTensor, FrameworkStep] | None = None,
    ) -> None:
        self.plan, self.memory, self._outside = plan, memory or ArrayMemory(), outside or {}
        self.kernels = {name: load(piece) for name, piece in {piece.name: piece for piece in plan.pieces}.items()}
        places = [_whole(tensor) for tensor in arguments]
        self._first_writers: dict[GraphTensor, Piece] = {}  # each allocates that array
        for step in plan.steps:
            if isinstance(step, GraphTensor):
                places.append(_whole(step))
                continue
            formulas = (place.root for place in step.outputs if not isinstance(place.root.source, Input))
            for root in (root for root in formulas if root not in self._first_writers):
                self._first_writers[root] = step
                places.append(plan.places[root])
        self._rest: list[Any] = [None] * (len(places) - len(arguments))
        if any(place.root is EMPTY for piece in plan.pieces for place in piece.inputs):
            places.append(_whole(EMPTY))
            self._rest.append(self.memory.allocator((0,), (1,), EMPTY.dtype)())
        self._wholes = {place.root: place for place in places}
        self._slots = {place.root: number for number, place in enumerate(places)}
        self._arguments, self._gpu = frozenset(arguments), self.memory.on_gpu()
        self._at = lru_cache(_SIZES_KEPT)(self._bind)

    def __call__(self, arrays: Sequence[Any], sizes: Mapping[str, int] | None = None) -> list[Any]:
        return self.consume(list(arrays), sizes)

    def consume(self, arrays: list[Any], sizes: Mapping[str, int] | None) -> list[Any]:
        """Runs the graph, and empties the list, so that each array can be freed after its last use.

        Sizes that no kernel takes are `Unsupported`. Nothing has run then, and the list is as it was. Every call pays
        for each line here.
        """
        graph = self._at(tuple(sizes.items()) if sizes else ())
        return (self._on_gpu(graph) if self._gpu else graph.single).consume(arrays)

    def execution(self) -> Execution:
        """What a run takes now, for a graph with no dynamic size."""
        return self._on_gpu(self._at(())) if self._gpu else self._at(()).single

    def _on_gpu(self, graph: _BoundGraph) -> Execution:
        """Links the steps once that is worth it, and again whenever tuning or a setting may have changed a kernel."""
        if graph.runs_until_linked > 0:
            graph.runs_until_linked -= 1
            return graph.single
        state = Variants.generation, determinism_is_requested()
        if graph.linked is None or graph.linked[0] != state:
            slots = {
                root: ArraySlot.of(self._slots[root], whole, root in self._arguments, graph.sizes)
                for root, whole in self._wholes.items()
            }
            graph.linked = state, replace(graph.single, steps=link_runs(graph.steps, slots, graph.sizes, self.memory))
        return graph.linked[1]

    def samples(self, sizes: Mapping[str, int]) -> Iterator[tuple[Piece, Kernel, list[Any], list[Any], int]]:
        """Yields each distinct call: its kernel, inputs and outputs with nothing in them, and its count in a run."""
        same: dict[object, list[BoundStep]] = {}
        for step in self._at(tuple(sizes.items())).steps:
            if isinstance(piece := step.step, Piece):
                views = [view_at(place, sizes) for place in (*piece.inputs, *piece.outputs)]
                same.setdefault(call_key(piece, views), []).append(step)
        for step, *others in same.values():
            piece, kernel = step.step, step.function
            assert isinstance(piece, Piece) and isinstance(kernel, Kernel)
            inputs, outputs = ([self._sample(x, sizes) for x in places] for places in (piece.inputs, piece.outputs))
            yield piece, kernel, inputs, outputs, 1 + len(others)

    def _sample(self, place: StridedPlace, sizes: Mapping[str, int]) -> Any:
        shape, strides, offset = view_at(place, sizes)
        size = offset + max(span_of(shape, strides), 1)
        return self.memory.view(self.memory.allocator((size,), (1,), place.root.dtype)(), shape, strides, offset)

    def _bind(self, values: tuple[tuple[str, int], ...]) -> _BoundGraph:
        sizes = dict(values)
        steps = [self._bound_step(step, sizes) for step in self.plan.steps]
        outputs = [self._operand(self.plan.places[tensor], sizes) for tensor in self.plan.outputs]
        steps = [replace(step, dropped=dead) for step, dead in zip(steps, last_uses(steps, outputs), strict=True)]
        viewed = {slot for slot, view in (*outputs, *(x for step in steps for x in step.operands)) if view}
        conformed = (root for root in self._arguments if self._slots[root] in viewed)
        strides = [(self._slots[root], view_at(self._wholes[root], sizes)[1]) for root in conformed]
        single = Execution(self.memory, steps, self._rest, tuple(strides), tuple(outputs))
        return _BoundGraph(sizes, steps, single, _RUNS_BEFORE_LINKING if sizes else 0)

    def _operand(self, place: StridedPlace, sizes: Mapping[str, int]) -> SlotView:
        return self._slots[place.root], None if place == self._wholes[place.root] else view_at(place, sizes)

    def _bound_step(self, step: Piece | GraphTensor, sizes: Mapping[str, int]) -> BoundStep:
        if isinstance(step, GraphTensor):
            needs = tuple(self._operand(self.plan.places[x], sizes) for x in step.operands)
            return BoundStep(step, self._outside[step](sizes), needs, (self._slots[step],), ())
        kernel, given = self.kernels[step.name], _given(step, sizes)
        roots = dict.fromkeys(place.root for place in step.outputs)
        made = [self._wholes[root] for root in roots if self._first_writers.get(root) is step]
        return BoundStep(
            step,
            kernel.given(**given) if given else kernel,
            tuple(self._operand(place, sizes) for place in step.inputs),
            tuple(self._slots[place.root] for place in made),
            tuple(self.memory.allocator(*view_at(place, sizes)[:2], place.root.dtype) for place in made),
            written=tuple(self._operand(place, sizes) for place in step.outputs),
        )


def _given(piece: Piece, sizes: Mapping[str, int]) -> dict[str, int]:
    """The values of a def's dynamic sizes and scalars."""
    for place in (*piece.inputs, *piece.outputs):
        for extent in place.shape:
            if not isinstance(extent, int) and value_of(extent, sizes) >= SIZE_LIMIT:
                raise Unsupported(f"a dynamic size is {value_of(extent, sizes)}, and the limit is {SIZE_LIMIT - 1}")
    given = {ours: sizes[theirs] for ours, theirs in piece.sizes.items()}
    return given | {name: value_of(extent, sizes) for name, extent in piece.extents.items()}


def _whole(tensor: GraphTensor) -> StridedPlace:
    """All of an input, with the strides that it declares."""
    assert isinstance(tensor.source, Input)
    return StridedPlace(tensor, tensor.shape, tensor.source.strides or dense_strides(tensor.shape))
