"""Updates with subscripts on the left, such as `X'[Slot[n], d] = New[n, d]`, as ordinary stages.

The right side is a stage over the left side's indices, and so is each subscript. For a kernel's own update, those
are all that is computed. Whoever reads the whole new tensor gets two more stages:

    Last[s] = max(n for n if Slot[n] == s)
    Whole[s, d] = Values[Last[s], d] if Last[s] >= 0 else X[s, d]
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.errors import Span
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Patch, Range, Reduction, Stage, Tensor
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, all_of, at_most, equal, select, substitute
from nautilus.lang.sema.drafts import Draft, Drafts
from nautilus.lang.sema.extents import TensorSymbol
from nautilus.lang.sema.guards import spelt_out, within
from nautilus.lang.sema.types import cast


@dataclass(frozen=True)
class PatchDraft:
    """A patch whose stages have been drafted."""

    values: str
    subscripts: tuple[Expr, ...]  # each is an index of the values, or a read of a stage
    extents: Mapping[str, Expr]  # of those indices
    whole: str  # the stage that has the whole new tensor
    last: str  # the stage that tells which value each of its elements gets
    is_last: Expr  # whether a value is that one
    span: Span


def draft_patch(
    drafts: Drafts, values: Draft, subscripts: Sequence[Expr], old: TensorSymbol, shape: Sequence[Expr], whole: str
) -> PatchDraft:
    """Adds the stages of a patch's subscripts, and those that give the new tensor under the name `whole`."""
    extents = {axis: bound for axis, bound in zip(values.axes, values.bounds, strict=True) if bound is not None}
    places: list[Expr] = []
    axes: list[str] = []  # of the new tensor; an index that is a whole subscript keeps its name
    for at, subscript in enumerate(subscripts):
        is_own = isinstance(subscript, Var) and subscript.name in extents and subscript.name not in axes
        axes.append(min(subscript.free) if is_own else _unused_index(f"at{at}", extents, drafts))
        stem = f"{values.name}_at{at}"
        places.append(subscript if is_own else _subscript_stage(drafts, stem, subscript, extents, values))
    keys = [index for index in extents if index not in axes]
    moved = {axis: place for axis, place in zip(axes, places, strict=True) if axis not in extents}
    number: Expr = ZERO
    for key in keys:
        number = number * extents[key] + Var(key)
    hits = all_of(equal(Var(axis), place) for axis, place in moved.items())
    last_axes = tuple(axis for axis in axes if axis in hits.free)
    last = Read(drafts.fresh(f"{whole}_last"), tuple(map(Var, last_axes)), I64)
    is_inside = within([Var(axis) for axis in axes if axis in extents], [extents[x] for x in axes if x in extents])
    if keys:
        lengths = dict(zip(axes, shape, strict=True)) | extents
        reduction = Reduction("max", tuple(Range(key, ZERO, extents[key]) for key in keys), hits)
        bounds = drafts.shapes[last.tensor] = tuple(lengths[axis] for axis in last_axes)
        drafts.add(Draft(last.tensor, last_axes, I64, number, reduction, values.span, {}, bounds))
    chosen, rest = dict[str, Expr](), _padded(last, -1)
    for key in reversed(keys):
        chosen[key], rest = (rest, rest) if key == keys[0] else (rest % extents[key], rest // extents[key])
    drafts.shapes[values.name] = tuple(extents.values())
    new = _padded(Read(values.name, tuple(chosen.get(x, Var(x)) for x in extents), values.dtype), 0)
    kept = cast(old.value(Read(old.name, tuple(map(Var, axes)), old.dtype)), values.dtype)
    body = select(all_of([is_inside, at_most(0, _padded(last, -1)) if keys else hits]), new, kept)
    drafts.add(Draft(whole, tuple(axes), values.dtype, body, None, values.span, {}, tuple(shape), rounded=True))
    is_last = equal(substitute(_padded(last, -1), moved), number) if keys else TRUE
    return PatchDraft(values.name, tuple(places), extents, whole, last.tensor, is_last, values.span)


def _padded(read: Read, outside: int) -> Expr:
    return Op("pad", (read, Const(outside, read.dtype)), read.dtype)


def _unused_index(name: str, taken: Collection[str], drafts: Drafts) -> str:
    while name in taken or name in drafts.variables:
        name += "_"
    return name


def _subscript_stage(drafts: Drafts, stem: str, subscript: Expr, extents: Mapping[str, Expr], values: Draft) -> Read:
    name, axes = drafts.fresh(stem), tuple(index for index in extents if index in subscript.free)
    drafts.add(Draft(name, axes, I64, subscript, None, values.span, values.places, tuple(extents[x] for x in axes)))
    return Read(name, tuple(map(Var, axes)), I64)


def settle_patch(drafts: Drafts, patch: PatchDraft) -> PatchDraft:
    """Drops the whole new tensor of a kernel's own patch, if no stage reads it.

    Otherwise only the value that those readers see is written, where several name one element.
    """
    if not any(patch.whole in expr.tensors for draft in drafts.stages for expr in draft.expressions):
        drafts.stages = [draft for draft in drafts.stages if draft.name not in (patch.whole, patch.last)]
        return patch
    if not patch.is_last.tensors:
        return patch
    at, place = next(pair for pair in enumerate(patch.subscripts) if isinstance(pair[1], Read))
    values = next(draft for draft in drafts.stages if draft.name == patch.values)
    only_last = _subscript_stage(
        drafts, f"{patch.values}_at", select(patch.is_last, place, Const(-1)), patch.extents, values
    )
    return replace(patch, subscripts=(*patch.subscripts[:at], only_last, *patch.subscripts[at + 1 :]))


def stored_shapes(patch: PatchDraft) -> dict[str, tuple[Expr, ...]]:
    """Returns the shapes of the stages from which a patch is written: its values, and its subscripts."""
    places = (place for place in patch.subscripts if isinstance(place, Read))
    shapes = {place.tensor: tuple(patch.extents[min(index.free)] for index in place.args) for place in places}
    return {patch.values: tuple(patch.extents.values()), **shapes}


def finished_patches(
    patches: Sequence[PatchDraft], stages: Sequence[Stage], steady: Sequence[Tensor]
) -> tuple[tuple[Patch, ...], tuple[Stage, ...]]:
    """Returns the patches, and the stages that are still needed.

    A subscript that follows from the `steady` inputs, which no update changes, is computed where it is used.
    """
    shapes, by_name = {tensor.name: tensor.shape for tensor in steady}, {stage.name: stage for stage in stages}

    def in_place(expr: Expr) -> Expr:
        stage = by_name[expr.tensor] if isinstance(expr, Read) else None
        return simplify(spelt_out(stage.body, shapes)) if stage and stage.body.tensors <= shapes.keys() else expr

    found = tuple(Patch(x.values, tuple(map(in_place, x.subscripts)), x.subscripts) for x in patches)
    still_read = {name for patch in found for subscript in patch.subscripts for name in subscript.tensors}
    still_read.update(name for stage in stages for expr in stage.expressions for name in expr.tensors)
    gone = {name for patch in patches for subscript in patch.subscripts for name in subscript.tensors} - still_read
    return found, tuple(stage for stage in stages if stage.name not in gone)
