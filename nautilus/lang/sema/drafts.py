"""The stages of a kernel as they are collected, before their regions are known."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

from nautilus.errors import ProgramError, Span
from nautilus.lang.ir.algorithm import Reduction, StageBase
from nautilus.lang.ir.builtins import BITCASTS
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import ONE, Expr, Op, Read, nodes, replace_reads, substitute
from nautilus.lang.ir.limits import MAX_DEPTH, MAX_LOOKED_THROUGH, MAX_OPERATIONS, MAX_STAGES
from nautilus.lang.sema.extents import Extent, TensorSymbol, agreed
from nautilus.lang.sema.guards import guarded_reads
from nautilus.lang.syntax.ast import Definition, Helper, Program


@dataclass(frozen=True)
class Draft(StageBase):
    """A stage whose types are known, but not yet its region. See Stage for the fields that they share."""

    name: str
    axes: tuple[str, ...]
    dtype: DType
    body: Expr
    reduction: Reduction | None  # without its hull
    span: Span
    places: Mapping[Expr, Span] = field(repr=False)  # where each read was written
    bounds: tuple[Expr | None, ...] = ()  # of the axes that its readers must stay inside
    rounded: bool = False
    host: str | None = None
    in_f64: Expr | None = None  # the body of a weak f32 stage, for readers in f64

    @property
    def value(self) -> Expr:
        """The value that readers see, for a stage with no reduction."""
        return Op("cast", (self.body,), self.dtype) if self.rounded else self.body

    def mapped(self, change: Callable[[Expr], Expr]) -> "Draft":
        """Applies `change` to each expression, and keeps track of where each read was written."""
        places = {change(read): span for read, span in reversed(list(self.places.items()))}
        return replace(super().mapped(change), places=places)


class Drafts:
    """Collects the stages of one kernel, with what is known of its names.

    With `sizes_known` false, sizes and consts are variables, and only what is wrong for all their values is an error.
    """

    def __init__(self, program: Program, sizes_known: bool = True, types_known: bool = True) -> None:
        self.functions: dict[str, Definition | Helper] = {item.name: item for item in program.definitions}
        self.functions |= {item.name: item for item in program.helpers}
        self.sizes_known, self.types_known = sizes_known, types_known
        self.stages: list[Draft] = []
        self.shapes: dict[str, tuple[Expr, ...]] = {}  # of the tensors whose reads are guarded
        self.lengths: dict[str, tuple[Expr | None, ...]] = {}  # an extent for each axis of a stage that has one
        self.variables: set[str] = set()  # dynamic sizes and scalars
        self.stored: set[str] = set()  # inputs, rounded stages and their copies: the values lie in their own types
        self.scalars: set[str] = set()
        self.assertions: dict[str, str] = {}  # the stages that stand for an `assert`, each with its message
        self.weak: set[str] = set()  # the stages that are weak, as their values would be in place
        self.is_guessing = False  # the weak stages of a cycle stand for types that are not yet known
        self.tables: set[str] = set()  # the stages that are lists of constants, and no outputs
        self.recurrent: set[str] = set()  # the named stages of cycles, each of which has a shape
        self.is_trial = False  # so an extent may not be known yet (see fixpoint.py)
        self._taken: set[str] = set()
        self._numbers: dict[str, int] = {}
        self.operations = 0

    def trial(self) -> "Drafts":
        """Returns a copy in which the stages of a cycle can be tried out."""
        other = copy(self)
        vars(other).update({name: copy(value) for name, value in vars(self).items()}, is_trial=True)
        return other

    def length(self, extents: Sequence[Extent], what: str, span: Span, hint: str) -> Expr:
        """Returns the length that all the extents have, as `agreed` does. In a trial, any length will do."""
        if self.is_trial:
            return extents[0].length if extents else ONE
        return agreed(extents, what, span, hint, self.sizes_known)

    def reserve(self, names: Iterable[str]) -> None:
        """Keeps `fresh` from giving these names."""
        self._taken.update(names)

    def fresh(self, stem: str) -> str:
        """Returns the first of stem, stem2, stem3 and so on that is free."""
        name = stem
        while name in self._taken:
            self._numbers[stem] = self._numbers.get(stem, 1) + 1
            name = f"{stem}{self._numbers[stem]}"
        self._taken.add(name)
        return name

    def is_data(self, expr: Expr) -> bool:
        """Whether the value comes from a tensor or a scalar parameter, and so could be anything."""
        return bool(expr.tensors) or not self.scalars.isdisjoint(expr.free)

    def is_stored(self, expr: Expr) -> bool:
        """Whether the value certainly lies in its own type, and not only in that type's carrier."""
        is_cast = isinstance(expr, Op) and (expr.name == "cast" or expr.name in BITCASTS)
        return is_cast or (isinstance(expr, Read) and expr.tensor in self.stored)

    def endless_maps(self) -> dict[str, Draft]:
        """Returns the stages with no reduction and no bound, which are defined on all integers."""
        return {draft.name: draft for draft in self.stages if not draft.reduction and not any(draft.bounds)}

    def looked_through(self, expr: Expr, kept: Collection[str] = ()) -> Expr:
        """Inlines the integer and bool stages that an expression reads, as far as that is cheap, for the prover."""
        for draft in reversed(self.stages):
            if draft.name not in expr.tensors or draft.name in kept or draft.reduction or draft.dtype.is_float:
                continue
            found = inlined(expr, draft.name, draft.axes, draft.value)
            if sum(1 for _ in nodes(found)) <= MAX_LOOKED_THROUGH:
                expr = found
        return expr

    def step(self, span: Span) -> None:
        """Counts one operation against the kernel's limit."""
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            message = f"with its calls expanded, the kernel has more than the limit of {MAX_OPERATIONS:,} operations"
            raise ProgramError(message, span)

    def add(self, draft: Draft, is_weak: bool = False) -> None:
        if len(self.stages) == MAX_STAGES:
            raise ProgramError(f"the kernel has more than the limit of {MAX_STAGES:,} stages", draft.span)
        check_size(draft.expressions, draft.name, draft.span)
        self.stages.append(draft)
        if is_weak:
            self.weak.add(draft.name)
        is_copy = draft.reduction is None and self.is_stored(draft.body)
        if draft.rounded or is_copy:
            self.stored.add(draft.name)

    def shape_of(self, table: TensorSymbol, span: Span) -> tuple[Expr, ...]:
        """Returns the shape of a tensor, or raises an error if an axis has no extent or several."""
        hint = f"bound it where it is defined, as in {table.name}[i < N, ...] = ..."
        return tuple(
            self.length(extents, f"axis {axis} of {table.name}", span, hint) for axis, extents in enumerate(table.axes)
        )


def inlined(expr: Expr, name: str, axes: Sequence[str], body: Expr) -> Expr:
    """Replaces each unguarded read of a stage with the stage's body."""
    guarded = guarded_reads(expr)

    def inline(read: Read) -> Expr:
        is_plain = read.tensor == name and read not in guarded
        return substitute(body, dict(zip(axes, read.args, strict=True))) if is_plain else read

    return replace_reads(expr, inline)


def check_size(roots: Iterable[Expr], what: str, span: Span) -> None:
    """Refuses expressions that would be too deep or too large if written out as trees."""
    depth: dict[Expr, int] = {}
    size: dict[Expr, int] = {}
    for node in nodes(*roots):
        depth[node] = 1 + max((depth[arg] for arg in node.args), default=0)
        size[node] = 1 + sum(size[arg] for arg in node.args)
        if depth[node] > MAX_DEPTH or size[node] > MAX_OPERATIONS:
            limit = f"a depth of {MAX_DEPTH}" if depth[node] > MAX_DEPTH else f"{MAX_OPERATIONS:,} operations"
            hint = "give some of its parts stages of their own"
            raise ProgramError(f"written out in full, {what} exceeds the limit of {limit}", span, hint)
