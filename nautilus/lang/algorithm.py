"""The Algorithm form: a typed DAG of pure stages, for known types and constants.

Sizes are constants, except dynamic ones, which are variables. Helpers and calls are expanded, and every reduction is a
stage of its own.
"""

from dataclasses import dataclass, field
from typing import Literal

from nautilus.errors import Span
from nautilus.lang.dtypes import DType
from nautilus.lang.expr import TRUE, Expr, Var

Kind = Literal["sum", "prod", "min", "max", "mean", "any", "all", "argmin", "argmax"]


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
    kind: Kind
    ranges: tuple[Range, ...]  # bounds may read the stage's axes, earlier ranges and tensors; data is already clipped
    where: Expr = TRUE
    hull: tuple[Range, ...] = ()  # for each range, bounds in sizes alone that hold it everywhere in the stage's region


@dataclass(frozen=True)
class Stage:
    """`name[axes] = body`, or with a reduction, `name[axes] = kind(body for ranges if where)`.

    The axes' ranges, in sizes alone, are the region: a box that holds every point that the outputs need; for an output,
    its shape. The stage can be computed at every point of it: no unguarded read that is reached there falls outside an
    input's shape or an earlier stage's region. `pad` and `edge` stand only on reads of inputs and of stages whose
    `shape` is given, and guard against that shape.

    The value is held in `dtype.carrier`. If the stage is `rounded`, it is then cast to `dtype`, and readers see that.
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


@dataclass(frozen=True)
class Algorithm:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # each is the stage of that name
    stages: tuple[Stage, ...]  # producers before their consumers; those that no output needs are left out
    scalars: tuple[Var, ...] = ()  # passed at launch, in their carrier types
    dynamic: tuple[str, ...] = ()  # sizes passed at launch, each below 2**31
    constants: tuple[tuple[str, int], ...] = ()  # the values of static sizes and of `const` parameters
    types: tuple[tuple[str, DType], ...] = ()  # the values of type variables
    unused: tuple[str, ...] = ()  # the stages that were left out
    shared: tuple[tuple[str, str], ...] = ()  # lifted reductions that equal an earlier one, each with that one

    @property
    def spans(self) -> object:
        """In the key of a cache, they tell equal algorithms from different files apart."""
        return tuple(stage.span for stage in self.stages)
