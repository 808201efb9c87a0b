"""Turns a graph into calls of small defs, one for each kernel. Equal layers share one def."""

import hashlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nautilus.errors import ProgramError
from nautilus.frontends.compile.checks import PendingChecks
from nautilus.frontends.compile.coalescing import DefArguments, coalesced
from nautilus.frontends.compile.joins import InPlaceJoins
from nautilus.frontends.compile.overwriting import overwritable, reuse_donated, updates_of
from nautilus.frontends.compile.precision import groups_by_precision, math_of
from nautilus.frontends.compile.row_padding import pad_rows
from nautilus.frontends.compile.strides import Layouts, StridedPlace
from nautilus.frontends.compile.to_algorithm import TensorGroup
from nautilus.frontends.compile.to_nau import DefText, TensorNames, meaning, print_graph
from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import Check, Computed, GraphTensor, ancestry, compute, placeholder
from nautilus.frontends.graph.views import chain, is_shift_of, is_whole
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.dtypes import U8
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse

NAME_DIGITS = 6  # of a def's digest that end its name
EMPTY = placeholder("empty", (0,), U8)  # a view of it passes sizes to a def, and no data


@dataclass(frozen=True)
class Piece:
    """One call of a def."""

    name: str
    source: str
    digest: str  # of the def without its name: the same in every graph and every run
    sizes: Mapping[str, str]  # for each dynamic size of the def, the graph's name for it
    extents: Mapping[str, Size]  # its other sizes, which are worked out for each call
    inputs: tuple[StridedPlace, ...]
    outputs: tuple[StridedPlace, ...]  # each is all of its root, or a part of a concatenation; updates are not listed
    stages: tuple[GraphTensor, ...]
    math: str  # for all its products of f32


@dataclass(frozen=True)
class PartitionedGraph:
    """The steps that compute a graph's outputs, in order."""

    steps: tuple[Piece | GraphTensor, ...]  # a tensor is an Input with `needs`, which the framework makes
    places: Mapping[GraphTensor, StridedPlace]  # of the outputs, of what those inputs need, and of all that is written
    outputs: tuple[GraphTensor, ...]

    @property
    def pieces(self) -> list[Piece]:
        return [step for step in self.steps if isinstance(step, Piece)]

    @property
    def source(self) -> str:
        """A .nau file with each distinct def."""
        return "\n".join(dict.fromkeys(piece.source for piece in self.pieces))


def partition(
    outputs: Sequence[GraphTensor],
    layouts: Layouts | None = None,
    trusted: bool = False,
    precisions: Mapping[GraphTensor, str] | None = None,
    checks: Sequence[Check] = (),
    replaces: Mapping[GraphTensor, GraphTensor] | None = None,
    donated: Collection[GraphTensor] = (),
) -> PartitionedGraph:
    """Cuts the graph of some outputs into pieces, and lays out the tensors between those.

    Each output is dense, in memory of its own. With `layouts`, the caller has demanded what it wants of them.

    If the caller is `trusted` to pass only sizes at which all reads are in bounds, the language need not prove that.
    `precisions` has the `math` of products of f32 that need not be exact. The `checks` become assertions of the defs.

    An output that `replaces` an argument may be written over it. The run then returns that argument. Anything
    may be written over the arguments that are `donated`.
    """
    if layouts is None:
        layouts = Layouts()
        outputs = [layouts.demand(tensor) for tensor in outputs]
    pending = PendingChecks(checks)
    wanted = [*outputs, *pending.needs]
    for tensor in ancestry(wanted):
        layouts.arrange(tensor)
    steps: list[Piece | GraphTensor] = []
    names, known = TensorNames(), dict[Hashable, Piece]()

    precisions = precisions or {}
    groups = list(_groups(wanted, layouts, {x for x, math in precisions.items() if math == "tf32"}))
    kernels = [group for group, _ in groups if group is not None]
    if donated:
        reuse_donated(donated, kernels, wanted, layouts, partial(_argument, layouts=layouts))
    pad_rows(kernels, layouts)
    over = overwritable(replaces or {}, kernels, wanted, layouts)

    def add_piece(group: TensorGroup, its_checks: Sequence[Check]) -> None:
        for new in (x for x in group.stored if x in over and _takes_whole(group, over[x], layouts)):
            layouts.overwrite(new, over[new])
        operands = {check: pending.operands(check) for check in its_checks}
        steps.append(_piece(group, operands, layouts, names, known, trusted, math_of(group, precisions)))

    for found, complete in groups:
        if found is not None and isinstance(found.members[0].source, Computed):
            add_piece(found, pending.take(found))
        elif found is not None:
            steps.append(found.members[0])
        pending.note_written(complete)
    if pending.rest:
        checked = compute("checked", (), lambda _: True)
        add_piece(TensorGroup((checked,), (checked,)), pending.rest)
    needed = [*outputs, *(x for step in steps if isinstance(step, GraphTensor) for x in step.operands)]
    needed += [place.root for step in steps if isinstance(step, Piece) for place in step.outputs]
    return PartitionedGraph(tuple(steps), {tensor: _located(tensor, layouts) for tensor in needed}, tuple(outputs))


def _groups(
    outputs: Sequence[GraphTensor], layouts: Layouts, as_tf32: Collection[GraphTensor]
) -> Iterator[tuple[TensorGroup | None, tuple[GraphTensor, ...]]]:
    """Yields the kernels and the framework's steps, each with the tensors that are in memory after it.

    Of a concatenation that is made in place, only copies remain. After those it is in memory, with no step.
    """
    in_place = InPlaceJoins(outputs, layouts)
    roots = [chain(tensor)[-1] for tensor in outputs]
    groups = groups_by_precision([*roots, *in_place.parts], as_tf32, in_place.joins)
    in_place.place()
    for group in groups:
        if (whole := group.members[-1]) in in_place.joins:
            assert len(group.members) == 1
            yield from ((TensorGroup((copy,), (copy,)), ()) for copy in in_place.copies[whole])
            yield None, (whole,)
        else:
            yield group, group.stored


def _takes_whole(group: TensorGroup, tensor: GraphTensor, layouts: Layouts) -> bool:
    """Whether a def is passed no part of a tensor as an array of its own."""
    views = (view for stage in group.members for view in stage.operands if chain(view)[-1] is tensor)
    return all(_argument(view, layouts) is tensor for view in views)


def _located(tensor: GraphTensor, layouts: Layouts) -> StridedPlace:
    place = layouts.locate(tensor)
    assert place, f"{tensor} was not demanded"
    return place


def _piece(
    found: TensorGroup,
    checks: Mapping[Check, Sequence[GraphTensor]],
    layouts: Layouts,
    names: TensorNames,
    known: dict[Hashable, Piece],
    trusted: bool,
    math: str,
) -> Piece:
    """Prints a group as a def, unless an equal one is `known`, and finds the places of its arguments.

    Each of its `checks` comes with the views that it reads from memory.
    """
    stages = found.members
    outside = [view for stage in stages for view in stage.operands if chain(view)[-1] not in stages]
    outside += [view for views in checks.values() for view in views]
    folds = [stage for stage in stages if isinstance(stage.source, Computed) and stage.source.kind]
    inputs = tuple(dict.fromkeys(_argument(view, layouts) for view in outside))
    if not folds:
        inputs = _without_shifted_slices(inputs, layouts)
        for tensor in found.stored:
            layouts.follow(tensor, [x for stage in stages for x in stage.operands if x in inputs and x is chain(x)[-1]])
    located = {tensor: _located(tensor, layouts) for tensor in (*inputs, *found.stored)}
    plain = DefArguments(inputs, found.stored, located, tuple(checks))
    arguments = plain if updates_of(merged := coalesced(plain)) is None else merged
    inputs, outputs, updates = arguments.inputs, arguments.outputs, updates_of(arguments)
    assert updates is not None
    places = [tuple(arguments.places[x] for x in tensors if x not in updates) for tensors in (inputs, outputs)]
    if same := known.get(key := (meaning(outputs, inputs, arguments.checks, updates), math)):
        empty = same.inputs[len(inputs) :]
        return replace(same, inputs=places[0] + empty, outputs=places[1], stages=tuple(stages))
    digest = digest_of(print_graph("f", outputs, inputs, checks=arguments.checks, updates=updates).source)
    words = dict.fromkeys(stage.name for stage in (*folds[-1:], outputs[-1]))
    if math != "ieee":  # a schedule that is written for it would not suit the exact def with the same text
        words[math] = None
    name = names.fresh("_".join([*words, digest[:NAME_DIGITS]]))
    text = print_graph(name, outputs, inputs, checks=arguments.checks, updates=updates)
    if trusted and (text.sizes or text.extents) and not _is_proved(text):
        text = print_graph(name, outputs, inputs, trusted=True, checks=arguments.checks, updates=updates)
    if shape := text.empty_shape:
        places[0] += (StridedPlace(EMPTY, shape, (0,) * len(shape)),)
    known[key] = Piece(name, text.source, digest, text.sizes, text.extents, places[0], places[1], tuple(stages), math)
    return known[key]


def digest_of(source: str) -> str:
    """Hashes the text of a def that is named `f`."""
    return hashlib.sha256(source.encode()).hexdigest()


def _is_proved(text: DefText) -> bool:
    """Whether the language can prove all reads of a def to be in bounds, at all sizes."""
    try:
        program = parse(text.source)
        specialize(program, program.definition(), {}, program.definition().sizes)
    except ProgramError:
        return False
    return True


def _argument(view: GraphTensor, layouts: Layouts) -> GraphTensor:
    """Chooses what a def is passed for a view that it reads.

    Strides take over as much of a view as they can, which keeps subscripts plain. Transposes are plain as it is.
    """
    *views, root = chain(view)
    return next((x for x in views if not is_whole(x) and (place := layouts.locate(x)) and _is_steady(place)), root)


def _without_shifted_slices(inputs: Sequence[GraphTensor], layouts: Layouts) -> tuple[GraphTensor, ...]:
    """Passes a tensor once in place of its slices that overlap, as in a stencil, so that neighbours can share loads."""

    def is_shifted(view: GraphTensor) -> bool:
        return any(other is not view and is_shift_of(view, other) for other in inputs)

    return tuple(dict.fromkeys(_argument(x.operands[0], layouts) if is_shifted(x) else x for x in inputs))


def _is_steady(place: StridedPlace) -> bool:
    """Whether one binary serves the array at all sizes: each dynamic stride is where the next faster axis ends."""
    ends = [stride * extent for stride, extent in zip(place.strides, place.shape, strict=True)]
    strides = (stride for stride, extent in zip(place.strides, place.shape, strict=True) if extent != 1)
    is_aligned = isinstance(place.offset * place.root.dtype.bytes % VECTOR_BYTES, int)
    return is_aligned and all(isinstance(stride, int) or stride in ends for stride in strides)
