"""Checks that computed outputs agree with the reference, as closely as their types and reductions allow.

An element may be off by the rounding of its own type, plus a multiple of the size of its neighbours, since a sum that
happens to be near zero is no more accurate than the others. That multiple grows as the root of the number of roundings.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from nautilus.errors import ArgumentError
from nautilus.lang.arith.dependences import cycles
from nautilus.lang.arith.ordering import recurrences
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import SEARCHES, Algorithm, Stage
from nautilus.lang.ir.builtins import BITCASTS, RANDOM_FUNCTIONS
from nautilus.lang.ir.dtypes import BF16, F16, F32, F64, DType
from nautilus.lang.ir.evaluate import Array, cast_array
from nautilus.lang.ir.expr import Const, Expr, Op, Read, nodes
from nautilus.lang.ir.recurrence import Sweep
from nautilus.lang.reference import reference, reference_at
from nautilus.lang.reference.contractions import factors_of

_MARGIN = 4  # over the typical error, for the worst of millions of elements
_EXP = 1e-5  # the relative error that the language allows `exp` in f32
_TF32 = 2**-10  # the spacing of tf32 numbers near 1
_ROUNDED_IN_CHUNKS = 4  # operands of tensor cores between the inputs and a reader of a state
_MOST_ROUNDINGS = 2**24  # of a reduction that count: so many in f32 already allow an error as large as 0.2%
_TRUNCATION = 16  # tensor cores truncate as they accumulate, which multiplies the variance by about this
_HIDDEN_ERROR = 1 / 8  # of the last place of a narrow float: what an approximation may lose, since rounding hides it
_TINY = 1e-300  # stands for 0 in a ratio of errors
_TIES = 1e-3  # the share of elements where a near tie between computed floats may fall the other way
_DYNAMIC_DEPTH = 2**14  # assumed for a reduction over a dynamic size that is not given
_CHOOSING = ("select", "pad", "edge", "min", "max", "lookup")  # each gives one of its operands
_DISCONTINUOUS = ("lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "mod", *BITCASTS)


@dataclass(frozen=True)
class Tolerance:
    """The error that an output may have.

    |got - expected| may be `rounding * |expected| + noise * (|expected| + the size of its neighbours)`.
    """

    rounding: float
    noise: float
    ties: float  # the share of elements that may differ by any finite amount


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one output with the reference."""

    output: str
    ok: bool
    checked: int
    wrong: int  # elements beyond their tolerance
    max_error: float  # the largest absolute difference
    worst: tuple[int, ...]  # the element that is furthest beyond its tolerance, or nearest to it
    got: float
    expected: float
    allowed: float

    def __str__(self) -> str:
        if self.ok:
            return f"{self.output} matches the reference: the largest error is {self.max_error:.3g}"
        return (
            f"{self.output} differs from the reference at {self.wrong:,} of {self.checked:,} elements: "
            f"{self.output}[{', '.join(map(str, self.worst))}] is {self.got:.9g}, "
            f"but should be {self.expected:.9g} within {self.allowed:.3g}"
        )


def compare(
    algorithm: Algorithm,
    inputs: Mapping[str, ArrayLike],
    outputs: Mapping[str, ArrayLike],
    scalars: Mapping[str, Any] | None = None,
    math: str = "ieee",
    points: Mapping[str, ArrayLike] | None = None,
) -> tuple[Comparison, ...]:
    """Runs the reference on the inputs, and compares each of the outputs with it.

    With `points`, as for `reference_at`, each output holds just the values at its points.
    """

    def run(wide: bool) -> dict[str, Array]:
        if points is None:
            return reference(algorithm, inputs, scalars, wide, outputs)
        return reference_at(algorithm, inputs, points, scalars, wide, outputs)

    expected, allowed = run(wide=True), tolerances(algorithm, math, scalars)
    dtypes = {output.name: output.dtype for output in algorithm.outputs}
    in_f32: dict[str, Array] = {}
    found = []
    for name, want in expected.items():
        got, rows = np.asarray(outputs[name]), None if points is None else np.asarray(points[name], np.int64)
        if got.shape != want.shape:
            raise ArgumentError(f"{name} must have the shape {list(want.shape)}, not {list(got.shape)}")
        result = _compare(name, got, want, want, dtypes[name], allowed[name], rows)
        if not result.ok:
            # A formula that cancels or overflows loses precision under every schedule. A run in f32 shows how much.
            in_f32 = in_f32 or run(wide=False)
            result = _compare(name, got, want, in_f32[name], dtypes[name], allowed[name], rows)
        found.append(result)
    return tuple(found)


def _compare(
    name: str, got: Array, want: Array, in_f32: Array, dtype: DType, tolerance: Tolerance, rows: Array | None
) -> Comparison:
    """Compares one output with `want`. Where the reference's run in f32 differs from that, more error is allowed."""
    if not want.size:
        return Comparison(name, True, 0, 0, 0, (), 0, 0, 0)
    with np.errstate(all="ignore"):
        same = (got == want) | (got == in_f32) if not dtype.is_float else None
        got, want, in_f32 = (np.asarray(array, np.float64) for array in (got, want, in_f32))
        allowed = np.zeros(want.shape)
        if same is None:
            same = np.zeros(want.shape, bool)
            for answer in (want, in_f32):
                rounded = cast_array(answer, dtype).astype(np.float64)
                same = same | (got == rounded) | (np.isnan(got) & np.isnan(rounded))
            size, lost = np.abs(_finite(want)), np.abs(_finite(in_f32 - want))
            allowed = tolerance.rounding * size + tolerance.noise * (size + _neighbours(size, rows is not None))
            allowed = allowed + 2 * _MARGIN * (lost + _neighbours(lost, rows is not None))
            allowed = allowed + float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
        error = np.where(same & ~np.isfinite(got - want), 0, np.abs(got - want))
        error = np.where(np.isnan(error), np.inf, error)
        wrong = ~same & (~(error <= allowed) | (not dtype.is_float))
        excess = np.where(wrong, np.maximum(error, _TINY) / np.maximum(allowed, _TINY) + 1, 0)
    place = int(np.argmax(excess if wrong.any() else error))
    worst = np.unravel_index(place, want.shape) if rows is None else rows[place]
    count = int(wrong.sum())
    ok = count <= tolerance.ties * want.size and bool(np.isfinite(error[wrong]).all())
    numbers = (float(np.ravel(array)[place]) for array in (got, want, allowed))
    return Comparison(name, ok, want.size, count, float(error.max()), tuple(map(int, worst)), *numbers)


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)


def _neighbours(sizes: Array, is_sample: bool) -> Array:
    """Returns the typical size around each element.

    That is the root mean square of all the sizes, or of a line through the element if that is larger. For a sample of
    points it is the largest size.
    """
    top = sizes.max()
    if is_sample or not top:
        return np.asarray(top)
    squares = np.square(sizes / top)
    typical = squares.mean()
    for axis in range(sizes.ndim):
        typical = np.maximum(typical, squares.mean(axis, keepdims=True))
    return np.asarray(np.sqrt(typical) * top)


def tolerances(
    algorithm: Algorithm, math: str = "ieee", sizes: Mapping[str, Any] | None = None
) -> dict[str, Tolerance]:
    """Estimates the error that each output may have. `sizes` may give the values of dynamic sizes."""
    ranges = Ranges({name: ((sizes or {}).get(name, _DYNAMIC_DEPTH),) * 2 for name in algorithm.dynamic})
    exact = {tensor.name for tensor in algorithm.inputs}
    stored = exact | {stage.name for stage in algorithm.stages if stage.rounded}
    variance: dict[str, float] = {}  # of the relative error of each stage, as its readers see it
    discontinuous: set[str] = set()
    found = {}
    steps = {name: _steps(sweep, algorithm, ranges) for sweep in recurrences(algorithm) for name in sweep.leaves}
    carried: set[str] = set()  # states, and maps of them
    narrow = {x.dtype for x in algorithm.inputs} & {F16, BF16}
    is_narrow = any(x.dtype.is_float and x.dtype.bytes <= F16.bytes for x in algorithm.outputs)
    for stage in _with_cycles_twice(algorithm.stages):
        roots = [stage.body, stage.reduction.where, stage.reduction.rank] if stage.reduction else [stage.body]
        producers = frozenset[str]().union(*(root.tensors for root in roots))
        own = max((variance.get(name, 0) for name in producers), default=0)
        own += sum(_error_of(node) ** 2 for node in nodes(*roots)) + _reduction_variance(stage, ranges, stored, math)
        if stage.dtype.is_float:  # a state gathers the roundings of its steps, as a sum does those of its terms
            own += steps.get(stage.name, 0) * _epsilon(stage.dtype.carrier) ** 2
        if narrow and is_narrow and stage.reduction and stage.name not in steps and not producers.isdisjoint(carried):
            own += _ROUNDED_IN_CHUNKS * (max(map(_epsilon, narrow)) / 3) ** 2
        if stage.name in steps or (not stage.reduction and not producers.isdisjoint(carried)):
            carried.add(stage.name)
        decided = [arg for node in nodes(*roots) if _is_discontinuous(node) for arg in node.args]
        if stage.reduction and stage.reduction.kind in SEARCHES:
            decided.append(stage.body)
        if producers & discontinuous or any(_is_computed(expr, exact) for expr in decided):
            discontinuous.add(stage.name)
        rounding = _epsilon(stage.dtype) if stage.rounded and stage.dtype.is_float else 0
        variance[stage.name] = own + (rounding / _MARGIN) ** 2
        hidden = rounding * _HIDDEN_ERROR if stage.dtype.bytes <= 2 else 0
        ties = _TIES if stage.name in discontinuous else 0.0
        found[stage.name] = Tolerance(rounding, _MARGIN * own**0.5 + hidden, ties)
    return {output.name: found[output.name] for output in algorithm.outputs}


def _with_cycles_twice(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the stages in order, and each cycle again after its last stage, so that it sees what a step carries."""
    ends = {cycle[-1].name: cycle for cycle in cycles(stages)}
    for stage in stages:
        yield from (stage, *ends.get(stage.name, ()))


def _steps(sweep: Sweep, algorithm: Algorithm, ranges: Ranges) -> float:
    """Returns about how many steps a recurrence takes, one after another."""
    counts = [1.0]
    for stage in (stage for stage in algorithm.stages if stage.name in sweep.leaves):
        own = ranges | {x.name: (ranges.bounds(x.lo)[0], ranges.bounds(x.hi)[1]) for x in stage.axes}
        counts.append(
            math.prod(max(1, hi - lo) for lo, hi in (own.bounds(time) for time, _ in sweep.around(stage.name)))
        )
    return min(max(counts), _MOST_ROUNDINGS)


def _epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps)


def _error_of(node: Expr) -> float:
    """Returns the typical relative error that one operation adds."""
    if not isinstance(node, Op) or not node.dtype.is_float or node.name in _CHOOSING:
        return 0
    if node.name == "cast":
        return _epsilon(node.dtype) / _MARGIN
    if node.name in ("exp", "sigmoid") and node.dtype != F64:
        return _EXP / _MARGIN
    return _epsilon(node.dtype.carrier)


def _reduction_variance(stage: Stage, ranges: Ranges, stored: set[str], mode: str) -> float:
    """Returns the variance of the relative error that a stage's reduction adds."""
    reduction, dtype = stage.reduction, stage.body.dtype
    if reduction is None or reduction.kind not in ("sum", "mean", "prod") or not dtype.is_float:
        return 0
    depth = math.prod(max(1, ranges.bounds(r.hi - r.lo)[1]) for r in reduction.hull)
    variance = min(depth, _MOST_ROUNDINGS) * _epsilon(dtype.carrier) ** 2
    factors = factors_of(stage.body)
    if len(factors) < 2:
        return variance
    if dtype == F32 and mode == "tf32":
        return variance + (_TF32 / 2) ** 2
    if dtype in (F16, BF16) or mode == "split":
        variance *= _TRUNCATION
    is_rounded = dtype in (F16, BF16) and not all(_is_stored(factor, stored) for factor in factors)
    return variance + (_epsilon(dtype) / 3) ** 2 if is_rounded else variance


def _is_stored(expr: Expr, stored: set[str]) -> bool:
    """Whether the value is an element of one of these tensors, or a constant."""
    while isinstance(expr, Op) and expr.name in ("pad", "edge", "promote"):
        expr = expr.args[0]
    return isinstance(expr, Const) or (isinstance(expr, Read) and expr.tensor in stored)


def _is_computed(expr: Expr, exact: set[str]) -> bool:
    """Whether the value is a float that has been through arithmetic, and so may be rounded differently."""
    is_drawn = isinstance(expr, Op) and expr.name in RANDOM_FUNCTIONS  # the same bits everywhere
    return expr.dtype.is_float and bool(expr.args) and not is_drawn and not _is_stored(expr, exact)


def _is_discontinuous(node: Expr) -> bool:
    """Whether the smallest change in an operand can change the result by much, as in a comparison."""
    return isinstance(node, Op) and (node.name in _DISCONTINUOUS or (node.name == "cast" and not node.dtype.is_float))
