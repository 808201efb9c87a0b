"""Turns a graph into calls of small defs, one for each kernel. Equal layers share one def."""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nautilus.errors import ProgramError
from nautilus.frontends.compile.checks import PendingChecks
from nautilus.frontends.compile.coalescing import DefArguments, coalesced
from nautilus.frontends.compile.cycles import with_neighbours_in_cycles
from nautilus.frontends.compile.joins import InPlaceJoins
from nautilus.frontends.compile.overwriting import Overwriting, counters, reuse_donated, updates_of
from nautilus.frontends.compile.precision import groups_by_precision, math_of
from nautilus.frontends.compile.prologues import with_prologues
from nautilus.frontends.compile.row_padding import pad_rows
from nautilus.frontends.compile.strides import Layouts, StridedPlace
from nautilus.frontends.compile.to_algorithm import TensorGroup
from nautilus.frontends.compile.to_nau import DefText, TensorNames, Updates, meaning, print_graph
from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import (
    Check,
    Computed,
    GraphTensor,
    ancestry,
    compute,
    destination_of,
    patch_behind,
    placeholder,
)
from nautilus.frontends.graph.views import chain, is_shift_of, is_view, is_whole, root_of
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.dtypes import U8
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse

NAME_DIGITS = 6  # of a def's digest that end its name
EMPTY = placeholder("empty", (0,), U8)  # a view of it passes sizes to a def, and no data

_Checked = Mapping[Check, Sequence[GraphTensor]]  # each check comes with the views that it reads from memory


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

    An output that `replaces` an argument may be written over it, and so may patches of that argument. The run then
    returns that argument. Anything may be written over the arguments that are `donated`.
    """
    if layouts is None:
        layouts = Layouts()
        outputs = [layouts.demand(tensor) for tensor in outputs]
    pending = PendingChecks(checks)
    wanted = [*outputs, *pending.needs]
    for tensor in (tensors := ancestry(wanted)):
        layouts.arrange(tensor)
    steps: list[Piece | GraphTensor] = []
    names, known = TensorNames(), dict[Hashable, Piece]()

    precisions = precisions or {}
    replaces = replaces or {}
    late = counters(tensors, replaces)
    found = _groups(wanted, layouts, {x for x, math in precisions.items() if math == "tf32"}, late)
    kept = [*outputs, *(x for x in pending.needs if isinstance(x.source, Computed))]
    groups, checked = _with_checks(sorted(found, key=lambda item: not late.isdisjoint(item[1])), pending)
    if donated:
        reuse_donated(donated, groups, wanted, layouts, partial(_argument, layouts=layouts))
    pad_rows(groups, layouts)
    over = Overwriting(
        replaces, groups, kept, [[x for views in own.values() for x in views] for own in checked], layouts
    )

    def add_piece(group: TensorGroup, its_checks: _Checked, targets: Updates) -> None:
        steps.append(_piece(group, its_checks, targets, layouts, names, known, trusted, math_of(group, precisions)))

    for group, its_checks in zip(groups, checked, strict=True):
        if not isinstance(group.members[0].source, Computed):
            steps += [x for x in group.members if not patch_behind(x)]
            continue
        targets = {values: over.target_of(values) for values in group.stored if destination_of(values)}
        for copy in (x for x in targets.values() if isinstance(x.source, Computed)):
            add_piece(TensorGroup((copy,), (copy,)), {}, {})
        for new in group.stored:
            if (old := over.replaced_by(new)) and _takes_whole(group, old, layouts):
                layouts.overwrite(new, old)
        add_piece(group, its_checks, targets)
    needed = [*outputs, *(x for step in steps if isinstance(step, GraphTensor) for x in step.operands)]
    needed += [place.root for step in steps if isinstance(step, Piece) for place in step.outputs]
    return PartitionedGraph(tuple(steps), {tensor: _located(tensor, layouts) for tensor in needed}, tuple(outputs))


def _groups(
    outputs: Sequence[GraphTensor], layouts: Layouts, as_tf32: Collection[GraphTensor], alone: Collection[GraphTensor]
) -> Iterator[tuple[TensorGroup | None, tuple[GraphTensor, ...]]]:
    """Yields the kernels and the framework's steps, each with the tensors that are in memory after it.

    Of a concatenation that is made in place, only copies remain. After those it is in memory, with no step.
    """
    in_place = InPlaceJoins(outputs, layouts)
    roots = [root_of(tensor) for tensor in outputs]
    groups = groups_by_precision([*roots, *in_place.parts], as_tf32, {*in_place.joins, *alone})
    groups = with_prologues(groups, kept := {*roots, *in_place.parts})
    groups = with_neighbours_in_cycles(groups, kept, {*in_place.joins, *alone})
    in_place.place()
    for group in groups:
        if (whole := group.members[-1]) in in_place.joins:
            assert len(group.members) == 1
            yield from ((TensorGroup((copy,), (copy,)), ()) for copy in in_place.copies[whole])
            yield None, (whole,)
        else:
            yield group, group.stored


def _with_checks(
    found: Iterable[tuple[TensorGroup | None, tuple[GraphTensor, ...]]], pending: PendingChecks
) -> tuple[list[TensorGroup], list[_Checked]]:
    """The groups, and the checks that each makes. One more group makes those that are left over."""
    groups, checked = list[TensorGroup](), list[_Checked]()
    for group, complete in found:
        if group is not None:
            taken = pending.take(group) if isinstance(group.members[0].source, Computed) else []
            groups.append(group)
            checked.append({check: pending.operands(check) for check in taken})
        pending.note_written(complete)
    if pending.rest:
        nothing = compute("checked", (), lambda _: True)
        groups.append(TensorGroup((nothing,), (nothing,)))
        checked.append({check: pending.operands(check) for check in pending.rest})
    return groups, checked


def _takes_whole(group: TensorGroup, tensor: GraphTensor, layouts: Layouts) -> bool:
    """Whether a def is passed no part of a tensor as an array of its own."""
    views = (view for stage in group.members for view in stage.operands if root_of(view) is tensor)
    return all(_argument(view, layouts) is tensor for view in views)


def _located(tensor: GraphTensor, layouts: Layouts) -> StridedPlace:
    place = layouts.locate(tensor)
    assert place, f"{tensor} was not demanded"
    return place


def _piece(
    found: TensorGroup,
    checks: _Checked,
    targets: Updates,
    layouts: Layouts,
    names: TensorNames,
    known: dict[Hashable, Piece],
    trusted: bool,
    math: str,
) -> Piece:
    """Prints a group as a def, unless an equal one is `known`, and finds the places of its arguments.

    `targets` has the tensor that the values of each patch go into.
    """
    stages = found.members
    outside = [view for stage in stages for view in stage.operands if root_of(view) not in stages]
    outside += [view for views in checks.values() for view in views]
    folds = [stage for stage in stages if isinstance(stage.source, Computed) and stage.source.kind]
    passed = (root if (root := root_of(view)) in targets.values() else _argument(view, layouts) for view in outside)
    inputs = tuple(dict.fromkeys([*passed, *targets.values()]))
    if not folds:
        inputs = _without_shifted_slices(inputs, layouts)
        for tensor in found.stored:
            layouts.follow(tensor, [x for stage in stages for x in stage.operands if x in inputs and not is_view(x)])
    located = {tensor: _located(tensor, layouts) for tensor in (*inputs, *found.stored)}
    plain = DefArguments(inputs, found.stored, located, tuple(checks))
    arguments = plain if targets or updates_of(merged := coalesced(plain)) is None else merged
    inputs, outputs, updates = arguments.inputs, arguments.outputs, updates_of(arguments)
    assert updates is not None
    updates |= targets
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
