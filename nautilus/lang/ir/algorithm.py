"""The Algorithm form: a typed graph of pure stages, for known types and constants.

Sizes are constants, except dynamic ones, which are variables. Helpers and calls are expanded, and every reduction is a
stage of its own. Stages that read each other form a cycle, whose elements have an order (see arith/ordering.py).
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from nautilus.errors import Span
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, Var
from nautilus.lang.ir.graphs import reachable

Kind = Literal["sum", "prod", "min", "max", "mean", "any", "all", "argmin", "argmax", "sort", "argsort"]
RANKED = ("sort", "argsort")  # the kinds that take a rank
SEARCHES = ("argmin", "argmax", "argsort")  # the kinds that give an index
PRIME = "'"


def updated_by(name: str) -> str | None:
    """Returns X for X', which is the new value of the input X; and None for any other name."""
    return name.removesuffix(PRIME) if name.endswith(PRIME) else None


def updates_among(outputs: Iterable[str]) -> dict[str, str]:
    """Returns, for each of these outputs that is an update, the input that it is written over."""
    return {name: old for name in outputs if (old := updated_by(name))}


@dataclass(frozen=True)
class Tensor:
    """An input or an output."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]


@dataclass(frozen=True)
class Range:
    """The values of an index: lo <= index < hi."""

    name: str
    lo: Expr
    hi: Expr


@dataclass(frozen=True)
class Reduction:
    """The loops and the condition of `kind(body for ranges if where)`. The body is its stage's.

    A `sort` or an `argsort` also has a rank, which may read the stage's axes and tensors but not the loops' indices.
    It is never negative. Where it is not below the number of terms, the result is that of an empty `min` or `argmin`.
    """

    kind: Kind
    ranges: tuple[Range, ...]  # bounds may read the stage's axes, earlier ranges and tensors; data is already clipped
    where: Expr = TRUE
    hull: tuple[Range, ...] = ()  # for each range, bounds in sizes alone that hold it everywhere in the stage's region
    origin: Expr = ZERO  # added to the index that argmin, argmax or argsort finds
    rank: Expr = ZERO

    @property
    def expressions(self) -> list[Expr]:
        return [self.where, *(end for range_ in self.ranges for end in (range_.lo, range_.hi)), self.rank]

    def mapped(self, change: Callable[[Expr], Expr]) -> "Reduction":
        """Applies `change` to the bounds, the condition, the origin and the rank, which may all read tensors."""
        ranges = tuple(Range(r.name, change(r.lo), change(r.hi)) for r in self.ranges)
        return replace(
            self, ranges=ranges, where=change(self.where), origin=change(self.origin), rank=change(self.rank)
        )


class StageBase:
    """What each form of a stage has: a body, and perhaps a reduction over it. The subclasses are dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    body: Expr
    reduction: Reduction | None

    @property
    def expressions(self) -> list[Expr]:
        """The body, and then the reduction's condition, bounds and rank."""
        return [self.body, *(self.reduction.expressions if self.reduction else ())]

    @property
    def tensors(self) -> frozenset[str]:
        """The tensors that it reads."""
        return frozenset(name for expr in self.expressions for name in expr.tensors)

    def mapped(self, change: Callable[[Expr], Expr]) -> Self:
        """Applies `change` to each expression that may read a tensor."""
        return replace(self, body=change(self.body), reduction=self.reduction and self.reduction.mapped(change))


@dataclass(frozen=True)
class Stage(StageBase):
    """A pure function of indices: `name[axes] = body`, or `name[axes] = kind(body for ranges if where)`.

    The axes' ranges, in sizes alone, are the region: a box that holds every point that the outputs need; for an output,
    its shape. The stage can be computed at every point of it: no unguarded read that is reached there falls outside an
    input's shape or a stage's region. `pad` and `edge` stand only on reads of inputs and of stages whose
    `shape` is given, and guard against that shape. A named stage of a cycle has a shape, and all of it as its region.

    The value is held in `dtype.carrier`, or as the i64 that a sum of integers is. If the stage is `rounded`, it is then
    cast to `dtype`, and readers see that.
    """

    name: str
    axes: tuple[Range, ...]
    dtype: DType
    body: Expr
    reduction: Reduction | None = None
    rounded: bool = False  # a declared output, of this def or of one that it calls
    shape: tuple[Expr, ...] | None = None  # given wherever a read of this stage is guarded
    host: str | None = None  # the statement's stage, for a reduction lifted out of a larger expression
    span: Span | None = field(default=None, compare=False)

    @property
    def indices(self) -> tuple[Range, ...]:
        """Its axes, and then the indices of its terms."""
        return (*self.axes, *(self.reduction.hull if self.reduction else ()))


@dataclass(frozen=True)
class Patch:
    """An update with subscripts on the left: `name[subscripts] = value`, at each point of the stage `name`.

    That stage has the values, and not the output's shape. A value whose subscripts are outside the output is dropped.
    """

    name: str
    subscripts: tuple[Expr, ...]  # each reads only inputs that no update changes, or is a plain read of a stage
    written: tuple[Expr, ...] = field(compare=False, repr=False)  # for the reference: indices, or reads of its stages


@dataclass(frozen=True)
class Assertion:
    """A condition on the inputs, which must hold at each point of some ranges, or else a call stops."""

    name: str  # of the stage with no axes that it is among the `written` ones
    ranges: tuple[Range, ...]  # in sizes alone
    condition: Expr
    message: str


@dataclass(frozen=True)
class SizeLimit:
    """A condition that each launch checks: the product of these dynamic sizes is from `least` to `most`."""

    sizes: tuple[str, ...]
    most: int
    least: int = 0  # of one size, so that a sort has a term for each rank

    def holds(self, values: Mapping[str, int]) -> bool:
        """Whether these values of the sizes meet the limit. A size that has no value yet counts as its least."""
        return self.least <= math.prod(values.get(name, max(1, self.least)) for name in self.sizes) <= self.most


@dataclass(frozen=True)
class Written(StageBase):
    """A stage as the user wrote it, with its types decided and nothing simplified.

    The reference runs these. The fields mean what those of Stage do.
    """

    name: str
    axes: tuple[str, ...]
    dtype: DType
    body: Expr
    reduction: Reduction | None
    rounded: bool
    shape: tuple[Expr, ...] | None


@dataclass(frozen=True)
class Algorithm:
    """What a kernel computes, with nothing said about how."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # each is the stage of that name
    # Producers come first, but a cycle's stages are together, in the order of one step. Each is needed by an output.
    stages: tuple[Stage, ...]
    scalars: tuple[Var, ...] = ()  # passed at launch, in their carrier types
    dynamic: tuple[str, ...] = ()  # sizes passed at launch, each below 2**31
    constants: tuple[tuple[str, int], ...] = ()  # the values of static sizes and of `const` parameters
    types: tuple[tuple[str, DType], ...] = ()  # the values of type variables
    unused: tuple[str, ...] = ()  # the stages that were left out
    shared: tuple[tuple[str, str], ...] = ()  # lifted reductions that equal an earlier one, each with that one
    limits: tuple[SizeLimit, ...] = ()
    is_fallback: bool = False  # so each term is computed as it is written: no tensor cores, and no factor moved
    saved: tuple[str, ...] = ()  # outputs that only a backward pass reads, which need no more accuracy than the others
    patches: tuple[Patch, ...] = ()
    assertions: tuple[Assertion, ...] = ()  # no schedule sees them
    # For the reference: the stages before any rewrite, also those that simplification left unread, with no regions.
    written: tuple[Written, ...] = field(default=(), compare=False, repr=False)

    @property
    def updates(self) -> dict[str, str]:
        """For each output that is an update, the input that it is written over."""
        return updates_among(tensor.name for tensor in self.outputs)

    def patch_of(self, output: str) -> Patch | None:
        return next((patch for patch in self.patches if patch.name == output), None)

    @property
    def spans(self) -> object:
        """Where the stages were written. In a cache's key, this tells equal algorithms from different files apart."""
        return tuple(stage.span for stage in self.stages)


def needed_stages(stages: Sequence[Stage], results: Iterable[Tensor]) -> tuple[Stage, ...]:
    """Leaves out the stages that no result reads, directly or through others."""
    needed = reachable({stage.name: stage.tensors for stage in stages}, (tensor.name for tensor in results))
    return tuple(stage for stage in stages if stage.name in needed)
