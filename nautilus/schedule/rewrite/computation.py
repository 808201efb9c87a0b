"""The form of a stage that planning and lowering work on: each reduction is a start, an update and a finish."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

from nautilus.errors import Span
from nautilus.lang.arith.simplify import Interval, Ranges, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Expr,
    Op,
    Var,
    all_of,
    at_most,
    less,
    maximum,
    minimum,
    reads,
    substitute,
)
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE

TOTAL = ".total"  # the variable that stands for the accumulator in a finish

Factor = tuple[str, Expr]  # mul or div, and by what


VISIT = Var(".visit")  # counts through the tiles of terms that a list has


@dataclass(frozen=True)
class Visits:
    """A list of tiles along one reduced index. No term outside them counts."""

    index: str
    size: int  # of a tile
    count: Expr
    tile: Expr  # the number of the tile for each VISIT below the count
    needed: Expr = TRUE  # the list is valid only if every term that counts meets this, as rolling may prove


@dataclass(frozen=True)
class RowTiles:
    """Rows in tiles, as `segment` lays them out. A row's *slot* is its tile times the size of one, plus its place."""

    tile: Range
    place: Range
    rows: tuple[Expr, ...]  # the subscripts of the row at a place of a tile
    is_row: Expr  # whether there is one
    is_used: Expr  # for a tile


@dataclass(frozen=True)
class Accumulation:
    """How a reduction is computed: total = start; for ranges if where: total = combine(total, value); then finish."""

    combine: str
    start: Expr
    ranges: tuple[Range, ...]  # hi - lo is in sizes alone; `where` holds any tighter bounds
    where: Expr
    finish: Expr
    needs: Mapping[str, frozenset[str]]  # for each index, the indices that its bounds depend on
    support: Expr = TRUE  # where this fails, the term is the identity
    rescale: Expr | None = None  # multiplies the total whenever an extreme that it reads has moved
    is_running: bool = False  # it is such an extreme
    moved_factors: tuple[Factor, ...] = ()  # that have gone to the finish, and may have kept the total in range
    may_underflow: bool = False  # without them
    visits: Visits | None = None


@dataclass(frozen=True)
class LinearForm:
    """A reduction that has one term, the stage's value, for each point of the stage's axes."""

    combine: str
    start: Expr
    where: Expr
    finish: Expr


@dataclass(frozen=True)
class PrefixScan(LinearForm):
    """A scan: each result has the terms up to its own along an index, or from its own on."""

    index: str
    is_backward: bool


@dataclass(frozen=True)
class Sorting(LinearForm):
    """A sort: the results along an index are the terms along it, in ascending order."""

    index: str


@dataclass(frozen=True)
class Scatter(LinearForm):
    """A scatter: each term goes to the result at these subscripts, if there is one."""

    axes: tuple[Range, ...]  # of the results
    subscripts: tuple[Expr, ...]


@dataclass(frozen=True)
class Interleaving:
    """How a map whose axes are not those of its results fills them: `Y[2 * y + y_phase]`, where that exists.

    Its axes are quotients and remainders, or tiles of rows and places in them.
    """

    axes: tuple[Range, ...]  # of the results
    subscripts: tuple[Expr, ...]
    phases: tuple[str, ...]  # the map's axes that are remainders
    where: Expr = TRUE  # for tiles of rows: the condition that there is a row


@dataclass(frozen=True)
class Computation:
    """A stage that is not inlined, in the form that the schedule rewrites."""

    name: str
    axes: tuple[Range, ...]
    storage: DType
    value: Expr  # the stage's value, or the term of its reduction. `pad` is now a select; `edge` remains
    reduction: Accumulation | None
    span: Span | None
    rolled_into: str = ""  # the reduction in whose loop it advances, if it is rolled or was made by rolling
    zero_unless: Expr = TRUE  # where this fails, its value is 0
    linear_form: LinearForm | None = None
    interleaving: Interleaving | None = None
    is_weights: bool = False  # exponentials against a running extreme, so none is above 1
    made_for: str = ""  # if rolling made it: the user's stage that it serves
    is_used: Expr = TRUE  # where this fails, its results may be anything
    inverse: RowTiles | None = None  # for the table of each row's slot: the tiles, which lead back to the rows
    is_checked: bool = False  # it is a CheckedMap
    is_history: bool = False  # it holds earlier steps of a recurrence, and has its own value only before the first

    @property
    def scan(self) -> PrefixScan | None:
        return self.linear_form if isinstance(self.linear_form, PrefixScan) else None

    @property
    def sorted_along(self) -> str:
        return self.linear_form.index if isinstance(self.linear_form, Sorting) else ""

    @property
    def whole_index(self) -> str:
        """The axis that it scans or sorts, and so must be computed all along."""
        return self.scan.index if self.scan else self.sorted_along

    @property
    def scatter(self) -> Scatter | None:
        return self.linear_form if isinstance(self.linear_form, Scatter) else None

    @property
    def has_moving_bounds(self) -> bool:
        """Whether the range of its reduction depends on another of its indices."""
        return self.reduction is not None and any(self.reduction.needs.values())

    @property
    def reducer(self) -> Accumulation | LinearForm | None:
        """How it combines terms, if it has any."""
        return self.reduction or self.linear_form

    @property
    def result_axes(self) -> tuple[Range, ...]:
        placed = self.scatter or self.interleaving
        return placed.axes if placed else self.axes

    @property
    def result_subscripts(self) -> tuple[Expr, ...]:
        placed = self.scatter or self.interleaving
        return placed.subscripts if placed else tuple(Var(axis.name) for axis in self.axes)

    @property
    def indices(self) -> tuple[Range, ...]:
        return (*self.axes, *(self.reduction.ranges if self.reduction else ()))

    @property
    def reducing(self) -> list[str]:
        """The names of the indices that it reduces over."""
        return [index.name for index in reduced_ranges(self)]

    @property
    def late(self) -> tuple[Expr, ...]:
        """The expressions that are evaluated once for each result, outside the innermost loop."""
        return () if self.reduction is None else (self.reduction.finish, *filter(None, [self.reduction.rescale]))

    @property
    def tensors(self) -> frozenset[str]:
        return frozenset().union(*(expr.tensors for expr in (*self.inner, *self.late, *self.steering)))

    @property
    def steering(self) -> tuple[Expr, ...]:
        """The expressions that read tables, to skip work or to place results."""
        visits, placed = self.reduction and self.reduction.visits, self.interleaving
        return (
            self.is_used,
            *((visits.count, visits.tile) if visits else ()),
            *((placed.where, *placed.subscripts) if placed else ()),
        )

    @property
    def inner(self) -> tuple[Expr, ...]:
        """The expressions that are evaluated in the innermost loop."""
        if self.linear_form:
            return self.value, self.linear_form.where, *self.result_subscripts
        return (self.value, self.reduction.where) if self.reduction else (self.value,)


Stages = Mapping[str, Computation]


def pair_of(dtype: DType) -> DType:
    """A value with an i64 beside it: the best so far and its index, or a sum and its count."""
    return DType(f"pair<{dtype.name}>", "pair", 16)


@lru_cache(maxsize=4096)
def extent_of(range_: Range) -> Expr:
    return simplify(maximum(simplify(range_.hi - range_.lo), 0))


def size_ranges(algorithm: Algorithm) -> dict[str, Interval]:
    """The least and the greatest value of each dynamic size."""
    found: dict[str, Interval] = dict.fromkeys(algorithm.dynamic, (0, MAX_DYNAMIC_SIZE))
    for limit in (limit for limit in algorithm.limits if len(limit.sizes) == 1):
        least, most = found[limit.sizes[0]]
        found[limit.sizes[0]] = max(least, limit.least), min(most, limit.most)
    return found


def intervals_of(indices: Iterable[Range], sizes: Ranges) -> dict[str, Interval]:
    """The least and the greatest value that each index can have."""
    return {index.name: (sizes.bounds(index.lo)[0], sizes.bounds(index.hi)[1] - 1) for index in indices}


def reduced_ranges(stage: Stage | Computation) -> tuple[Range, ...]:
    """The indices that a stage reduces over; none for a map."""
    return stage.indices[len(stage.axes) :]


def reduction_in(stage: Stage, algorithm: Algorithm) -> Stage:
    """The reduction inside a stage's statement, if that has just one; else the stage itself."""
    lifted = [other for other in algorithm.stages if other.host == stage.name]
    return lifted[0] if len(lifted) == 1 and not stage.reduction else stage


def body_at(stage: Stage, subscripts: Sequence[Expr]) -> Expr:
    """A stage's body with these subscripts in place of its axes."""
    return substitute(stage.body, {axis.name: at for axis, at in zip(stage.axes, subscripts, strict=True)})


def tensor_names(algorithm: Algorithm) -> set[str]:
    """The names of all stages and inputs, which a new stage cannot take."""
    return {tensor.name for tensor in algorithm.inputs} | {stage.name for stage in algorithm.stages}


def shapes_of(algorithm: Algorithm) -> dict[str, tuple[Expr, ...]]:
    """The shape of each tensor that has one. `pad` and `edge` test subscripts against it."""
    shapes = {stage.name: stage.shape for stage in algorithm.stages if stage.shape is not None}
    return {tensor.name: tensor.shape for tensor in (*algorithm.inputs, *algorithm.outputs)} | shapes


def in_regions(expr: Expr, regions: Mapping[str, Sequence[Range]]) -> Expr:
    """The condition that each read of an expression is inside the region of its tensor."""
    pairs = (pair for read in reads(expr) for pair in zip(read.args, regions[read.tensor], strict=True))
    return all_of(test for at, axis in pairs for test in (at_most(axis.lo, at), less(at, axis.hi)))


def regions_of(algorithm: Algorithm) -> dict[str, tuple[Range, ...]]:
    """The ranges of the axes of each input and stage."""
    inputs = {x.name: tuple(Range("", ZERO, extent) for extent in x.shape) for x in algorithm.inputs}
    return inputs | {stage.name: stage.axes for stage in algorithm.stages}


def clamp(subscript: Expr, extent: Expr) -> Expr:
    """The nearest subscript inside an axis of this extent."""
    return maximum(minimum(subscript, extent - 1), 0)


def convert(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype.carrier == dtype.carrier else Op("promote", (value,), dtype)


def factors(product: Expr, splits: Callable[[Expr], bool] = lambda part: True) -> list[Expr]:
    """The factors of a product, in order. A product among them is taken apart too, if it `splits`."""
    match product:
        case Op("mul", (a, b)):
            inner = (factors(x, splits) if x.dtype == product.dtype and splits(x) else [x] for x in (a, b))
            return [part for parts in inner for part in parts]
    return [product]


def scaled_by(value: Expr, by: Iterable[Factor]) -> Expr:
    return reduce(lambda found, factor: Op(factor[0], (found, factor[1]), value.dtype), by, value)


def product_of(parts: Iterable[Expr], dtype: DType) -> Expr:
    return reduce(lambda a, b: Op("mul", (a, b), dtype), parts)
