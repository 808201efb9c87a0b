"""Links the calls of a graph into modules at known sizes, to be launched on a GPU.

A module holds all its inputs, outputs and workspaces from its first launch to its last, whereas single calls free each
array after its last use. So a run of calls is halved until its modules need no more memory at their peak. That is what
lets a backward graph free saved activations as it goes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby

from nautilus.api.arguments import Arguments, ArrayArgument
from nautilus.api.kernel import Kernel
from nautilus.api.variants import Variant
from nautilus.codegen.cuda.export.interface import Part
from nautilus.forks import delaying_forks
from nautilus.frontends.compile.execution import BoundStep, Launches, LinkedRun
from nautilus.frontends.compile.linking import LinkedModule, ModuleCall, link
from nautilus.frontends.compile.memory import Ints, Memory
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.steps import ArraySlot, call_key, view_at
from nautilus.frontends.graph.symbolic import value_of
from nautilus.frontends.graph.tensors import GraphTensor
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import ZERO, Const
from nautilus.runtime.arrays import StridedArray
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.gpu import target_at_hand
from nautilus.runtime.launch import ScalarValue, workspace_offsets
from nautilus.runtime.libraries import FastLibrary

_SLACK = 2 << 20  # bytes by which linking may raise the peak: the least that PyTorch's allocator takes from the driver


@delaying_forks()
def link_runs(
    steps: Sequence[BoundStep], slots: Mapping[GraphTensor, ArraySlot], sizes: Mapping[str, int], memory: Memory
) -> list[BoundStep | LinkedRun]:
    """The steps with all calls of defs in linked runs; or as they are, if the emulator is to run some."""
    place = memory.on_gpu()
    kernels = [step.function for step in steps if isinstance(step.function, Kernel)]
    if place is None or any(kernel._variants.options.gpu_to_run(place[1]) is None for kernel in kernels):
        return list(steps)
    compiled, roots = _CompiledCalls(steps, sizes, *place), {slot.number: root for root, slot in slots.items()}
    runs = list(RunCutter(steps, compiled.calls, slots, sizes, compiled.sizes).runs())
    cubins = compiled.cubins(source for run in runs if isinstance(run, RunOfCalls) for source in run.linked.symbols)
    return [
        run if isinstance(run, BoundStep) else LinkedRun(compiled.launches(run, roots, cubins), memory, run.steps)
        for run in runs
    ]


class _CompiledCalls:
    """The module that each step would launch on aligned arrays, and the values of those modules' variables."""

    def __init__(self, steps: Sequence[BoundStep], sizes: Mapping[str, int], library: FastLibrary, device: int) -> None:
        self.sizes: dict[str, int] = {}
        self._scalars: dict[str, ScalarValue] = {}
        self._variants: dict[str, Variant] = {}  # by source
        self._graph_sizes, self._library, self._device = sizes, library, device
        self._known: dict[object, tuple[Variant, dict[str, str]]] = {}
        self.calls = [self._call(x.step, x.function) if isinstance(x.step, Piece) else None for x in steps]

    def _call(self, piece: Piece, kernel: object) -> ModuleCall:
        assert isinstance(kernel, Kernel)
        definition, places = kernel._variants.definition, (*piece.inputs, *piece.outputs)
        names = [param.name.text for param in (*definition.inputs, *definition.outputs)]
        names = [name for name in names if name not in definition.updates]
        views = [view_at(place, self._graph_sizes) for place in places]
        key = call_key(piece, views)
        if key not in self._known:
            arrays = [
                StridedArray(None, offset * place.root.dtype.bytes, shape, strides, place.root.dtype, self._device)
                for place, (shape, strides, offset) in zip(places, views, strict=True)
            ]
            self._known[key] = self._compiled(kernel, list(zip(names, arrays, strict=True)), len(piece.inputs))
        variant, variables = self._known[key]
        passed = dict(zip(names, places, strict=True))
        updated = {new: passed[old] for new, old in definition.updates.items()}
        return ModuleCall(variant.module, passed | updated, variables)

    def _compiled(
        self, kernel: Kernel, arrays: list[tuple[str, StridedArray]], inputs: int
    ) -> tuple[Variant, dict[str, str]]:
        """Binds a kernel to arrays that have no memory. Gives its code, and its variables' names in a linked module."""
        passed = [(name, ArrayArgument(None, self._library, array)) for name, array in arrays]
        variants, read = kernel._variants, dict(passed[:inputs])
        updates = {new: read[old] for new, old in variants.definition.updates.items()}
        arguments = Arguments(kernel._given, read, dict(passed[inputs:]), updates)
        bound = variants.bind_call(arguments)
        variant, scalars = variants.variant(bound), variants.scalars(arguments, bound.bindings)
        variables = {name: f"{name} of {kernel.name}" for name in (*bound.sizes, *scalars)}
        self.sizes |= {variables[name]: value for name, value in bound.sizes.items()}
        self._scalars |= {variables[name]: value for name, value in scalars.items()}
        self._variants[variant.module.source] = variant
        return variant, variables

    def cubins(self, sources: Iterable[str]) -> dict[str, bytes]:
        """The machine code of some sources. Those of batches are new, and are compiled side by side."""
        wanted = set(sources)
        found = {x: variant.binary(self._device) for x, variant in self._variants.items() if x in wanted}
        if new := list(wanted.difference(found)):
            with ThreadPoolExecutor() as pool:
                binaries = pool.map(partial(cached_binary, target=target_at_hand(self._device)), new)
                found.update(zip(new, binaries, strict=True))
        return {source: binary.cubin for source, binary in found.items()}

    def launches(self, run: "RunOfCalls", roots: Mapping[int, GraphTensor], cubins: Mapping[str, bytes]) -> Launches:
        """Describes a run of these calls, given the machine code for each source of its kernels."""
        places = {str(slot.number): (at, 0) for at, slot in enumerate((*run.inputs, *run.outputs))}
        places |= {name: (len(run.inputs) + len(run.outputs), offset) for name, offset in run.offsets.items()}
        for name, part in run.linked.parts.items():
            places[name] = places[part.base][0], places[part.base][1] + evaluate(part.offset, {})
        kernels = {
            new: (cubins[source], old) for source, names in run.linked.symbols.items() for old, new in names.items()
        }
        inputs = tuple(slot.number for slot in run.inputs)
        return Launches(
            run.linked.module,
            kernels,
            self.sizes,
            self._scalars,
            inputs,
            strides=tuple(slot.strides for slot in run.inputs),
            arguments=frozenset(slot.number for slot in run.inputs if slot.is_argument),
            outputs=tuple(self._output(slot, roots[slot.number]) for slot in run.outputs),
            scratch_bytes=run.scratch_bytes,
            places=places,
            dropped=tuple(sorted({slot for step in run.steps for slot in step.dropped}.intersection(inputs))),
        )

    def _output(self, slot: ArraySlot, root: GraphTensor) -> tuple[int, Ints, Ints, DType]:
        return slot.number, tuple(value_of(n, self._graph_sizes) for n in root.shape), slot.strides, root.dtype


@dataclass(frozen=True)
class RunOfCalls:
    """Consecutive calls, as one module. Its tensors outside go by the numbers of their slots."""

    steps: Sequence[BoundStep]
    linked: LinkedModule
    inputs: Sequence[ArraySlot]
    outputs: Sequence[ArraySlot]
    offsets: Mapping[str, int]  # of its workspaces, in one block of memory
    scratch_bytes: int


class RunCutter:
    """Cuts steps into runs of calls, each as long as the peak of memory allows."""

    def __init__(
        self,
        steps: Sequence[BoundStep],
        calls: Sequence[ModuleCall | None],
        slots: Mapping[GraphTensor, ArraySlot],
        sizes: Mapping[str, int],
        variables: Mapping[str, int],
    ) -> None:
        """`calls` has None for each step of the framework. `sizes` are the graph's, and `variables` the modules'."""
        self._steps, self._calls, self._sizes, self._variables = steps, calls, sizes, variables
        self._slots = {slot.number: slot for slot in slots.values()}
        self._roots = {slot.number: root for root, slot in slots.items()}
        # The caller may or may not hold on to the arguments, so the peak must be kept in both cases.
        self._alive = [self._bytes_alive(frees_arguments) for frees_arguments in (False, True)]
        alone = [self._bytes_alone(step, call) for step, call in zip(steps, calls, strict=True)]
        self._peaks = [max(map(sum, zip(alive, alone, strict=False)), default=0) for alive in self._alive]

    def _bytes_alive(self, frees_arguments: bool) -> list[int]:
        """Before each step, and less all arguments."""

        def change(step: BoundStep) -> int:
            freed = (self._slots[x] for x in step.dropped if frees_arguments or not self._slots[x].is_argument)
            return sum(self._slots[x].bytes for x in step.results) - sum(slot.bytes for slot in freed)

        return list(accumulate(map(change, self._steps), initial=0))

    def _bytes_alone(self, step: BoundStep, call: ModuleCall | None) -> int:
        """What a step allocates if it is not linked."""
        results = sum(self._slots[slot].bytes for slot in step.results)
        if call is None or not call.module.workspaces:
            return results
        values = {ours: self._variables[theirs] for ours, theirs in call.variables.items() if theirs in self._variables}
        return results + workspace_offsets(call.module.workspaces, values)[1]

    def runs(self) -> Iterator[BoundStep | RunOfCalls]:
        """Yields the runs, and the steps of the framework between them."""
        for is_framework, group in groupby(range(len(self._steps)), lambda at: self._calls[at] is None):
            positions = list(group)
            if is_framework:
                yield from (self._steps[at] for at in positions)
            else:
                yield from self._halved(positions[0], positions[-1] + 1)

    def _halved(self, start: int, stop: int) -> Iterator[RunOfCalls]:
        steps = self._steps[start:stop]
        made = {slot for step in steps for slot in step.results}
        inputs = [self._slots[x] for x in sorted({slot for step in steps for slot in step.slots} - made)]
        outputs = [self._slots[x] for x in sorted(made.difference(*(step.dropped for step in steps)))]
        room = min(peak - alive[start] for peak, alive in zip(self._peaks, self._alive, strict=True))
        room += _SLACK - sum(slot.bytes for slot in outputs)
        is_single = stop - start == 1
        if room >= 0 or is_single:
            outside = {self._roots[slot.number]: Part(str(slot.number), ZERO) for slot in (*inputs, *outputs)}
            calls = [call for call in self._calls[start:stop] if call]
            linked = link(calls, outside, lambda size: Const(value_of(size, self._sizes)))
            offsets, scratch_bytes = workspace_offsets(linked.module.workspaces, self._variables)
            if scratch_bytes <= room or is_single:
                yield RunOfCalls(steps, linked, inputs, outputs, offsets, scratch_bytes)
                return
        yield from self._halved(start, middle := (start + stop) // 2)
        yield from self._halved(middle, stop)
