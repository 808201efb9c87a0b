"""Takes the steps of a graph at known sizes: calls of defs, linked launches, and steps of the framework.

It imports none of the compiler, so that a graph from the cache starts at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from typing import TYPE_CHECKING, Any

# On the path of every call, where the same function of cuda-bindings takes longer.
from cupy_backends.cuda.api.driver import ctxGetCurrent

from nautilus.codegen.module import Module
from nautilus.frontends.compile.memory import Ints, Memory
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.dtypes import DType
from nautilus.runtime import gpu
from nautilus.runtime.launch import LaunchPlan, LoadedModule, ScalarValue

if TYPE_CHECKING:
    from nautilus.frontends.compile.partition import Piece
    from nautilus.frontends.graph.tensors import GraphTensor

ViewAt = tuple[Ints, Ints, int]  # a shape, strides and an offset
SlotView = tuple[int, ViewAt | None]  # a slot, and the view to take of the array in it, if any


@dataclass(frozen=True, slots=True)
class BoundStep:
    """A call of a def, or a step of the framework. A run keeps each array in a numbered slot."""

    step: "Piece | GraphTensor | None"  # None in a graph that comes from the cache
    function: Callable[..., Any]
    operands: tuple[SlotView, ...]
    results: tuple[int, ...]  # the slots that it fills
    allocators: tuple[Callable[[], Any], ...]  # for its results; none for a step of the framework
    dropped: tuple[int, ...] = ()  # slots that no later step reads
    written: tuple[SlotView, ...] = ()  # a def's outputs: its results, or parts of those or of earlier ones

    @property
    def slots(self) -> set[int]:
        return {*(slot for slot, _ in (*self.operands, *self.written)), *self.results}


@dataclass(frozen=True)
class Launches:
    """Consecutive calls as one module, with all that it takes to launch that. It is plain data."""

    module: Module
    kernels: Mapping[str, tuple[bytes, str]]  # for each of its functions, the machine code and the name in that
    sizes: Mapping[str, int]
    scalars: Mapping[str, ScalarValue]
    inputs: tuple[int, ...]  # slots
    strides: tuple[Ints, ...]  # that the kernels assume of each
    arguments: frozenset[int]  # the inputs that the caller passes, which alone may have other strides
    outputs: tuple[tuple[int, Ints, Ints, DType], ...]  # the slot, shape, strides and type of each
    scratch_bytes: int
    #: For each tensor of the module, a position among the inputs, the outputs and the scratch memory, and an offset.
    places: Mapping[str, tuple[int, int]]
    dropped: tuple[int, ...]


class LinkedRun:
    """Launches that are ready on a GPU. `steps` are the single calls that they stand for, if those are at hand."""

    def __init__(self, launches: Launches, memory: Memory, steps: Sequence[BoundStep] = ()) -> None:
        place = memory.on_gpu()
        assert place
        library, device = place
        self.launches, self.steps, self.dropped, self._memory = launches, steps, launches.dropped, memory
        self._inputs, assumed = launches.inputs, zip(launches.inputs, launches.strides, strict=True)
        self._arguments = [(slot, strides) for slot, strides in assumed if slot in launches.arguments]
        self._outputs = [
            (slot, memory.allocator(shape, strides, dtype)) for slot, shape, strides, dtype in launches.outputs
        ]
        self._places, self._scratch_bytes = list(launches.places.values()), launches.scratch_bytes
        self._conforms, self._address_of, self._scalars = memory.conforms, library.address_of, launches.scalars
        self._device, self._context, self._stream = device, gpu.context_of(device), library.stream_getter(device)
        self._take, self._release = library.workspaces(device)
        loaded = LoadedModule(launches.module, launches.kernels, device)
        self._plan = LaunchPlan(loaded, list(launches.places), launches.sizes)

    def try_launch(self, slots: list[Any]) -> bool:
        """Queues the kernels, and fills the slots of the outputs; unless an input is not laid out as they assume.

        Every call pays for each line here.
        """
        if ctxGetCurrent() != self._context:
            with gpu.on_device(self._device):
                return self.try_launch(slots)
        address_of, conforms = self._address_of, self._conforms
        bases = [address_of(slots[slot]) for slot in self._inputs]
        if gcd(VECTOR_BYTES, *bases) != VECTOR_BYTES:
            return False
        for slot, strides in self._arguments:
            if not conforms(slots[slot], strides):
                return False
        for slot, allocate in self._outputs:
            slots[slot] = array = allocate()
            bases.append(address_of(array))
        stream = self._stream()
        bases.append(self._take(self._scratch_bytes, stream) if self._scratch_bytes else 0)
        try:
            self._plan.launch([bases[base] + offset for base, offset in self._places], 0, self._scalars, stream)
        finally:
            if self._scratch_bytes:
                self._release(bases[-1])
        return True

    def launch_on_copies(self, slots: list[Any]) -> None:
        """Queues the kernels on copies of the inputs that are not laid out as they assume."""
        copies = list(slots)
        for slot, strides in zip(self._inputs, self.launches.strides, strict=True):
            if self._address_of(slots[slot]) % VECTOR_BYTES or not self._conforms(slots[slot], strides):
                copies[slot] = self._memory.copy(slots[slot], strides)
        is_launched = self.try_launch(copies)
        assert is_launched
        for slot, _ in self._outputs:
            slots[slot] = copies[slot]


@dataclass(frozen=True, slots=True)
class Execution:
    """A graph that is ready to run. The first slots hold its arguments."""

    memory: Memory
    steps: Sequence[BoundStep | LinkedRun]
    rest: Sequence[Any]  # what the other slots hold at the start
    viewed: tuple[tuple[int, Ints], ...]  # the arguments that views are taken of, and the strides that those assume
    outputs: tuple[SlotView, ...]

    def consume(self, arrays: list[Any]) -> list[Any]:
        """Runs the graph, and empties the list, so that each array can be freed after its last use.

        Every call pays for each line here.
        """
        slots, view, conform = [*arrays, *self.rest], self.memory.view, self.memory.conform
        arrays.clear()
        for slot, strides in self.viewed:
            slots[slot] = conform(slots[slot], strides)
        self._run(self.steps, slots)
        return [view(slots[slot], *place) if place else slots[slot] for slot, place in self.outputs]

    def _run(self, steps: Sequence[BoundStep | LinkedRun], slots: list[Any]) -> None:
        for step in steps:
            if type(step) is BoundStep:
                self._run_one(step, slots)
            elif isinstance(step, LinkedRun) and not step.try_launch(slots):
                if step.steps:
                    self._run(step.steps, slots)
                else:
                    step.launch_on_copies(slots)
            for slot in step.dropped:
                slots[slot] = None

    def _run_one(self, step: BoundStep, slots: list[Any]) -> None:
        view = self.memory.view
        operands = [view(slots[slot], *place) if place else slots[slot] for slot, place in step.operands]
        if step.results and not step.allocators:
            slots[step.results[0]] = step.function(operands)
            return
        for slot, allocate in zip(step.results, step.allocators):  # noqa: B905
            slots[slot] = allocate()
        out = [view(slots[slot], *place) if place else slots[slot] for slot, place in step.written]
        step.function(*operands, out=out or None)
