"""The linker: makes one Module of calls of many, with the tensors between them as workspaces that share memory.

It serves a run on a GPU, at known sizes, and an export, whose sizes stay dynamic.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from nautilus.codegen.batching import batch_launches, smallest_workspaces
from nautilus.codegen.cuda.export.device import KERNEL
from nautilus.codegen.cuda.export.interface import Part
from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.codegen.module import Argument, Launch, Module, Pointer, Scalar, Step, TensorMap, Workspace
from nautilus.codegen.workspaces import share_workspaces
from nautilus.frontends.compile.strides import StridedPlace
from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import GraphTensor
from nautilus.frontends.graph.views import count
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import ZERO, Expr, Var, substitute
from nautilus.schedule.names import fresh


@dataclass(frozen=True)
class ModuleCall:
    """A compiled module, with what a graph passes for its parameters."""

    module: Module
    places: Mapping[str, StridedPlace]  # of its inputs and outputs
    variables: Mapping[str, str]  # for its dynamic sizes and scalars, their names in the linked module


@dataclass(frozen=True)
class LinkedModule:
    """A module whose kernels are still in the sources of the modules that it was linked from, and of its batches."""

    module: Module
    parts: Mapping[str, Part]  # the tensors of its launches that start inside another
    symbols: Mapping[str, Mapping[str, str]]  # for each source, the new names of those of its kernels that are launched

    def with_source(self) -> Module:
        """The module with all its kernels in one text."""
        code = "\n".join(_renamed_kernels(source, names) for source, names in self.symbols.items())
        return replace(self.module, source=f"{prelude_for(code)}\n{code}")


def link(
    calls: Sequence[ModuleCall], outside: Mapping[GraphTensor, Part], formula: Callable[[Size], Expr]
) -> LinkedModule:
    """Links calls in order. The tensors that are not given a place `outside` become workspaces.

    `formula` writes a size of the graph in the variables of the linked module.
    """
    linker = _Linker(outside, formula)
    steps = tuple(step for call in calls for step in linker.steps_of(call))
    module = Module("", calls[0].module.target, steps, tuple(linker.workspaces))
    return _in_batches(linker.with_offsets(share_workspaces(module, apart=smallest_workspaces(module.workspaces))))


def _in_batches(linked: LinkedModule) -> LinkedModule:
    """Gives independent small kernels one launch. Each batch is a module of its own to compile."""
    module, homes = linked.module, {name: part.base for name, part in linked.parts.items()}
    taken = (name for names in linked.symbols.values() for name in names.values())
    steps, batches = batch_launches(module.steps, module.target, lambda name: homes.get(name, name), taken)
    module = replace(module, steps=steps)
    launched = {launch.function for launch in module.launches}
    symbols = {x: {old: new for old, new in names.items() if new in launched} for x, names in linked.symbols.items()}
    symbols |= {f"{prelude_for(text)}\n{text}": {name: name} for name, text in batches.items()}
    return LinkedModule(module, linked.parts, {source: names for source, names in symbols.items() if names})


def _mapped(steps: Iterable[Step], change: Callable[[Launch], Launch], values: Mapping[str, Expr]) -> tuple[Step, ...]:
    """Changes each launch in order, and substitutes `values` in the counts of the loops around them."""
    return tuple(
        change(step)
        if isinstance(step, Launch)
        else replace(step, count=substitute(step.count, values), body=_mapped(step.body, change, values))
        for step in steps
    )


class _Linker:
    """Until workspaces are shared, an argument names the whole tensor that it lies in, and its offset is kept aside."""

    def __init__(self, outside: Mapping[GraphTensor, Part], formula: Callable[[Size], Expr]) -> None:
        self._homes, self._formula = dict(outside), formula
        self.workspaces: list[Workspace] = []
        self._offsets: list[Expr] = []  # in bytes, of each pointer and tensor map so far
        self._symbols: dict[str, dict[str, str]] = {}
        self._taken: set[str] = set()  # names of kernels

    def _new_workspace(self, size: Expr) -> Part:
        self.workspaces.append(Workspace(f"workspace {len(self.workspaces)}", size))
        return Part(self.workspaces[-1].name, ZERO)

    def _located(self, place: StridedPlace) -> Part:
        root = place.root
        if root not in self._homes:
            self._homes[root] = self._new_workspace(self._formula(count(root.shape) * root.dtype.bytes))
        home = self._homes[root]
        if place.offset == 0:
            return home
        return Part(home.base, simplify(home.offset + self._formula(place.offset * root.dtype.bytes)))

    def _symbol(self, module: Module, launch: Launch) -> str:
        names = self._symbols.setdefault(module.source, {})
        if launch.function not in names:
            names[launch.function] = fresh(launch.function, self._taken)
            self._taken.add(names[launch.function])
        return names[launch.function]

    def steps_of(self, call: ModuleCall) -> tuple[Step, ...]:
        """The steps of a call, in the names of the linked module."""
        module, values = call.module, {ours: Var(theirs) for ours, theirs in call.variables.items()}
        parts = {name: self._located(place) for name, place in call.places.items()}
        parts |= {space.name: self._new_workspace(substitute(space.bytes, values)) for space in module.workspaces}

        def moved(launch: Launch) -> Launch:
            self._offsets += [parts[x.tensor].offset for x in launch.arguments if not isinstance(x, Scalar)]
            arguments = tuple(_bound(argument, parts, values) for argument in launch.arguments)
            blocks = substitute(launch.blocks, values)
            return replace(launch, function=self._symbol(module, launch), blocks=blocks, arguments=arguments)

        return _mapped(module.steps, moved, values)

    def with_offsets(self, module: Module) -> LinkedModule:
        """Gives each argument that starts inside its tensor a name of its own."""
        offsets, names = iter(self._offsets), dict[Part, str]()

        def with_parts(launch: Launch) -> Iterator[Argument]:
            for argument in launch.arguments:
                if isinstance(argument, Scalar) or (offset := next(offsets)) is ZERO:
                    yield argument
                else:
                    yield replace(
                        argument, tensor=names.setdefault(Part(argument.tensor, offset), f"part {len(names)}")
                    )

        steps = _mapped(module.steps, lambda launch: replace(launch, arguments=tuple(with_parts(launch))), {})
        return LinkedModule(replace(module, steps=steps), {name: part for part, name in names.items()}, self._symbols)


def _bound(argument: Argument, parts: Mapping[str, Part], values: Mapping[str, Var]) -> Argument:
    match argument:
        case Pointer(tensor):
            return Pointer(parts[tensor].base)
        case Scalar(name, dtype):
            return Scalar(values[name].name, dtype) if name in values else argument  # or else it counts a loop
        case TensorMap(tensor, _, shape, strides):
            shape, strides = (tuple(substitute(x, values) for x in formulas) for formulas in (shape, strides))
            return replace(argument, tensor=parts[tensor].base, shape=shape, strides=strides)
        case _:
            assert_never(argument)


def _renamed_kernels(source: str, names: Mapping[str, str]) -> str:
    """The named kernels of a module under their new names, after the comment that opens it and without its prelude."""
    head, *kernels = source.split(KERNEL)
    comment, texts = re.match(r"(//.*\n)*", head), []
    for kernel in kernels:
        start, name, rest = re.split(r"\b(\w+)(?=\(\n)", kernel, maxsplit=1)
        if name in names:
            texts.append(f"{KERNEL}{start}{names[name]}{rest}")
    return "".join([comment[0] if comment else "", *texts])
