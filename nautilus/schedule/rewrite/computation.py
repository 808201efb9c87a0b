"""Stages as code generation wants them: inlined producers substituted, and each reduction as start, update, finish."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np

from nautilus.errors import LimitError, Span
from nautilus.lang.arith.overflow import Policy, Wrapping, wrapped
from nautilus.lang.arith.simplify import Interval, Ranges, is_wrapped, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage
from nautilus.lang.ir.dtypes import BOOL, I64, DType
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    at_most,
    less,
    maximum,
    minimum,
    nodes,
    reads,
    rewrite,
    select,
    substitute,
)
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE
from nautilus.lang.sema.guards import within
from nautilus.schedule.rewrite.headroom import with_headroom

MAX_NODES = 50_000  # in one stage, after inlining
TOTAL = ".total"  # the variable that stands for the accumulator in a finish

Factor = tuple[str, Expr]  # mul or div, and by what


@dataclass(frozen=True)
class Accumulation:
    """total = start; for ranges if where: total = combine(total, value); the stage is finish."""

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


@dataclass(frozen=True)
class LinearForm:
    """A reduction that has one term, the stage's value, for each point of the stage's axes."""

    combine: str
    start: Expr
    where: Expr
    finish: Expr


@dataclass(frozen=True)
class PrefixScan(LinearForm):
    """Each result has the terms up to its own along an index, or from its own on."""

    index: str
    is_backward: bool


@dataclass(frozen=True)
class Scatter(LinearForm):
    """Each term goes to the result at these subscripts, if there is one."""

    axes: tuple[Range, ...]  # of the results
    subscripts: tuple[Expr, ...]


@dataclass(frozen=True)
class Computation:
    name: str
    axes: tuple[Range, ...]
    storage: DType
    value: Expr  # the stage's value, or the term of its fold. `pad` is now a select; `edge` remains
    reduction: Accumulation | None
    span: Span | None
    rolled_into: str = ""  # the reduction in whose loop it advances, if it is rolled or was made by rolling
    zero_unless: Expr = TRUE
    linear_form: LinearForm | None = None
    is_weights: bool = False  # exponentials against a running extreme, so none is above 1
    made_for: str = ""  # if rolling made it: the user's stage that it serves

    @property
    def scan(self) -> PrefixScan | None:
        return self.linear_form if isinstance(self.linear_form, PrefixScan) else None

    @property
    def scatter(self) -> Scatter | None:
        return self.linear_form if isinstance(self.linear_form, Scatter) else None

    @property
    def reducer(self) -> Accumulation | LinearForm | None:
        """How it combines terms, if it has any."""
        return self.reduction or self.linear_form

    @property
    def result_axes(self) -> tuple[Range, ...]:
        return self.linear_form.axes if isinstance(self.linear_form, Scatter) else self.axes

    @property
    def result_subscripts(self) -> tuple[Expr, ...]:
        return (
            self.linear_form.subscripts
            if isinstance(self.linear_form, Scatter)
            else tuple(Var(axis.name) for axis in self.axes)
        )

    @property
    def indices(self) -> tuple[Range, ...]:
        return (*self.axes, *(self.reduction.ranges if self.reduction else ()))

    @property
    def reducing(self) -> list[str]:
        return [index.name for index in self.indices[len(self.axes) :]]

    @property
    def late(self) -> tuple[Expr, ...]:
        """What is evaluated once for each result."""
        return () if self.reduction is None else (self.reduction.finish, *filter(None, [self.reduction.rescale]))

    @property
    def tensors(self) -> frozenset[str]:
        return frozenset().union(*(expr.tensors for expr in (*self.inner, *self.late)))

    @property
    def inner(self) -> tuple[Expr, ...]:
        """What is evaluated in the innermost loop."""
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
    return dict.fromkeys(algorithm.dynamic, (0, MAX_DYNAMIC_SIZE))


def shapes_of(algorithm: Algorithm) -> dict[str, tuple[Expr, ...]]:
    """What `pad` and `edge` guard against."""
    shapes = {stage.name: stage.shape for stage in algorithm.stages if stage.shape is not None}
    return shapes | {tensor.name: tensor.shape for tensor in (*algorithm.inputs, *algorithm.outputs)}


def in_regions(expr: Expr, regions: Mapping[str, Sequence[Range]]) -> Expr:
    """The condition that each read of an expression is inside the region of its tensor."""
    pairs = (pair for read in reads(expr) for pair in zip(read.args, regions[read.tensor], strict=True))
    return all_of(test for at, axis in pairs for test in (at_most(axis.lo, at), less(at, axis.hi)))


def regions_of(algorithm: Algorithm) -> dict[str, tuple[Range, ...]]:
    inputs = {x.name: tuple(Range("", ZERO, extent) for extent in x.shape) for x in algorithm.inputs}
    return inputs | {stage.name: stage.axes for stage in algorithm.stages}


def clamp(subscript: Expr, extent: Expr) -> Expr:
    return maximum(minimum(subscript, extent - 1), 0)


def convert(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype.carrier == dtype.carrier else Op("promote", (value,), dtype)


def expanded(algorithm: Algorithm, inlined: Collection[str]) -> dict[str, Computation]:
    """The stages that are not inlined."""
    shapes, ranges = shapes_of(algorithm), Ranges(size_ranges(algorithm))
    bodies: dict[str, tuple[tuple[str, ...], Expr]] = {}

    def expand(expr: Expr, stage: Stage) -> Expr:
        is_inlining = not expr.tensors.isdisjoint(bodies)

        def unguard(node: Expr) -> Expr:
            match node:
                case Op("pad", (Read(tensor, subscripts) as read, value)):
                    return select(within(subscripts, shapes[tensor]), read, value)
                case Op("edge", (Read(tensor, subscripts) as read,)) if tensor in bodies:
                    return read.with_args(tuple(map(clamp, subscripts, shapes[tensor])))
            return node

        size = 0

        def inline(node: Expr) -> Expr:
            nonlocal size
            if not isinstance(node, Read) or node.tensor not in bodies:
                return node
            names, body = bodies[node.tensor]
            size += sum(1 for _ in nodes(body))
            if size > MAX_NODES:
                message = f"inlining makes {stage.name} larger than the limit of {MAX_NODES} operations"
                raise LimitError(message, stage.span, f"give {node.tensor} compute_root()", size, MAX_NODES)
            value = substitute(body, dict(zip(names, node.args, strict=True)))
            return wrapped(value) if value.dtype == I64 else value

        expr = rewrite(rewrite(expr, unguard), inline)
        wrapping = Wrapping(algorithm.dynamic, {})
        for index in (*stage.axes, *(stage.reduction.hull if stage.reduction else ())):
            wrapping.enter(index)
        expr = ranges.simplify(wrapping.mark(expr, Policy.TRUST) if is_inlining else expr)
        return expr if stage.name in inlined else with_headroom(expr, wrapping, ranges)

    def bound(end: Expr, stage: Stage) -> Expr:
        return end if end.tensors.isdisjoint(bodies) else expand(end, stage)

    found = {}
    for stage in algorithm.stages:
        value, reduction = stage.body, None
        if stage.reduction:
            # A bound that had a name is as good as one in place, for finding scans and shortening loops.
            loops = tuple(Range(x.name, bound(x.lo, stage), bound(x.hi, stage)) for x in stage.reduction.ranges)
            value, reduction = _fold(stage, replace(stage.reduction, ranges=loops), set(algorithm.dynamic))
            finish = expand(reduction.finish, stage) if stage.reduction.origin is not ZERO else reduction.finish
            reduction = replace(reduction, where=expand(reduction.where, stage), finish=_rounded(finish, stage))
            value = expand(value, stage)
        else:
            value = _rounded(expand(value, stage), stage)
        if stage.name in inlined:
            bodies[stage.name] = tuple(axis.name for axis in stage.axes), value
        else:
            storage = stage.dtype if stage.rounded else stage.dtype.carrier
            found[stage.name] = Computation(stage.name, stage.axes, storage, value, reduction, stage.span)
    return found


def _rounded(value: Expr, stage: Stage) -> Expr:
    exact = value.dtype == stage.dtype == stage.dtype.carrier
    return Op("cast", (value,), stage.dtype) if stage.rounded and not exact else value


def _extreme(dtype: DType, high: bool) -> Expr:
    if dtype.is_float or dtype == BOOL:
        return Const(high if dtype == BOOL else math.inf if high else -math.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return Const(int(limits.max if high else limits.min), dtype)


def _each_bound(end: Expr, tightest: str) -> list[Expr]:
    """`max(0, i - 9)` is two lower bounds, each of which is affine."""
    inner = end.args[0] if is_wrapped(end) else end
    if isinstance(inner, Op) and inner.name == tightest and not end.tensors:
        return [part for arg in inner.args for part in _each_bound(arg, tightest)]
    return [end]


def _fold(stage: Stage, reduction: Reduction, sizes: set[str]) -> tuple[Expr, Accumulation]:
    ranges, bounds, term, kind = list[Range](), list[Expr](), stage.body, reduction.kind
    combine: str
    start: Expr
    finish: Expr
    for exact, hull in zip(reduction.ranges, reduction.hull, strict=True):
        length, index = extent_of(exact), Var(exact.name)
        is_fixed = length.free <= sizes and not length.tensors and exact.lo.free.isdisjoint(r.name for r in ranges)
        ranges.append(exact if is_fixed else hull)
        if not is_fixed:
            bounds += [at_most(lo, index) for lo in _each_bound(exact.lo, "max")]
            bounds += [less(index, hi) for hi in _each_bound(exact.hi, "min")]
    where = all_of([*bounds, reduction.where])
    count = reduce(Expr.__mul__, map(extent_of, ranges))
    if kind in ("argmin", "argmax") or (kind == "mean" and where is not TRUE):
        # An index is kept as its distance from the start, since a negative one marks an empty pair.
        dtype, first = pair_of(term.dtype.carrier), ranges[0]
        second, empty = (Const(1), ZERO) if kind == "mean" else (Var(first.name) - first.lo, Const(-1))
        total, zero = Var(TOTAL, dtype), Const(0, term.dtype.carrier)
        found: Expr = Op("second", (total,), I64)
        finish = Op("div", (Op("first", (total,), term.dtype), convert(found, term.dtype)), term.dtype)
        if kind != "mean":
            starts = [end for end in (first.lo, reduction.origin) if end is not ZERO]
            finish = select(less(found, 0), found, sum(starts, found)) if starts else found
        worst = zero if kind == "mean" else _extreme(term.dtype.carrier, kind == "argmin")
        combine, start = "tally" if kind == "mean" else kind, Op("pair", (worst, empty), dtype)
        term = Op("pair", (term, second), dtype)
    else:
        combine = {"sum": "add", "mean": "add", "prod": "mul", "any": "or", "all": "and"}.get(kind, kind)
        is_order = kind in ("min", "max")
        start = _extreme(term.dtype, kind == "min") if is_order else Const(kind in ("prod", "all"), term.dtype)
        finish = Var(TOTAL, term.dtype)
        if kind == "mean":
            finish = Op("div", (finish, convert(simplify(count), term.dtype)), term.dtype)
    needs = {r.name: (r.lo.free | r.hi.free) - sizes for r in reduction.ranges}
    return term, Accumulation(combine, start, tuple(ranges), where, finish, needs)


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
