"""Computes a reduction over a box of its stage. Scans, scatters and ragged rows take linear work."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nautilus.lang.ir.algorithm import RANKED, Range, Reduction
from nautilus.lang.ir.dtypes import BOOL, I64, DType
from nautilus.lang.ir.evaluate import Array
from nautilus.lang.ir.expr import ONE, TRUE, Const, Expr, Op, Var, all_of, conjuncts, select
from nautilus.lang.reference.contractions import factors_of, sum_products
from nautilus.lang.reference.grids import BLOCK, EvaluateAt, Grid, blocks, coordinates, shape_of, window
from nautilus.lang.reference.ranks import ranked
from nautilus.lang.sema.guards import bounds_of

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_PRODUCT_BLOCK = 4 * BLOCK  # a matmul is faster on larger blocks
_LONGEST_SCAN = 1024 * BLOCK  # a scan's axis is in memory whole
_SPARSE = 16  # ragged rows that fill less than one part in so many are visited an element at a time

Terms = tuple[Array, Mapping[str, Any]]  # the flat place that each term goes to (-1: nowhere), and its indices


def reduce_box(at: EvaluateAt, term: Expr, reduction: Reduction, box: Grid) -> Array:
    """Returns the reduction of `term` at each point of the box, as an array."""
    kind, ranges, where = reduction.kind, reduction.ranges, reduction.where
    if kind in RANKED:
        return ranked(at, term, reduction, box, at(_identity("min", term.dtype) if kind == "sort" else Const(-1), {}))
    if kind in ("argmin", "argmax"):
        return _Reducer(at, term, kind[3:], ranges, where, box).best()
    if kind == "mean":
        total = _Reducer(at, term, "sum", ranges, where, box).result()
        return np.asarray(total / _Reducer(at, ONE, "sum", ranges, where, box).result().astype(total.dtype))
    return _Reducer(at, term, kind, ranges, where, box).result()


def _identity(kind: str, dtype: DType) -> Const:
    """Returns the value that a reduction starts from."""
    if kind not in ("min", "max") or dtype == BOOL:
        return Const(kind in ("prod", "all", "min"), dtype)
    if dtype.is_float:
        return Const(math.inf if kind == "min" else -math.inf, dtype)
    least, most = dtype.limits
    return Const(most if kind == "min" else least, dtype)


class _Reducer:
    """Computes one reduction over one box, by whichever method suits its bounds and its condition."""

    def __init__(
        self, at: EvaluateAt, term: Expr, kind: str, ranges: tuple[Range, ...], where: Expr, box: Grid
    ) -> None:
        self._at, self._term, self._kind, self._ranges, self._where, self._box = at, term, kind, ranges, where, box
        self._combine, self._identity = _COMBINE[kind], _identity(kind, term.dtype)
        self._grid = dict(box)  # with the reduction's indices, each over all that it takes anywhere in the box
        for range_ in ranges:
            ends = (self._over(range_.lo).min(), self._over(range_.hi).max()) if all(self._grid.values()) else (0, 0)
            self._grid[range_.name] = range(int(ends[0]), int(ends[1]))
        self._varying = [r for r in ranges if not (r.lo.free | r.hi.free).isdisjoint(self._grid)]
        self._mask = all_of([*(test for range_ in self._varying for test in bounds_of(range_)), where])

    def _over(self, expr: Expr) -> Array:
        """Evaluates an expression over the indices that it uses."""
        return self._at(expr, coordinates({n: v if n in expr.free else v[:1] for n, v in self._grid.items()}))

    def _masked(self, mask: Expr) -> Expr:
        return select(mask, self._term, self._identity)

    def result(self) -> Array:
        total = np.full(shape_of(self._box), self._at(self._identity, {}))
        if not all(self._grid.values()):
            return total
        if len(self._ranges) == 1 and self._varying:
            if self._is_scan(self._ranges[0]):
                self._scan(total, self._ranges[0])
                return total
            if self._is_sparse(self._ranges[0]):
                self._gather(total, self._ragged(self._ranges[0]), self._where)
                return total
        if scatter := self._keys():
            self._gather(total, self._scattered(scatter), self._mask)
        elif self._kind == "sum":
            self._products(total)
        else:
            self._dense(total, self._grid)
        return total

    def _add(self, total: Array, part: Grid, partial: Array) -> None:
        place = total[window(part, self._box)]
        self._combine(place, partial, out=place)

    def _dense(self, total: Array, grid: Grid) -> None:
        """Reduces over the whole grid, with the identity wherever the mask is false."""
        term, axes = self._masked(self._mask), tuple(range(len(self._box), len(grid)))
        names = term.free | {range_.name for range_ in self._ranges}
        for part in blocks(grid, [names]):
            shape = [len(values) if name in names else 1 for name, values in part.items()]
            terms = np.broadcast_to(self._at(term, coordinates(part)), shape)
            self._add(total, part, self._combine.reduce(terms, axes, dtype=total.dtype))

    def _products(self, total: Array) -> None:
        """Sums by matrix products where that gives the same result, and else densely."""
        match self._term:
            case Op("promote", (narrow,)) if self._term.dtype == I64 and narrow.dtype.is_integer:
                factors = factors_of(narrow)
            case term:
                factors = factors_of(term)
        arrays = [self._box.keys(), *(part.free for part in (*factors, *conjuncts(self._mask)))]
        for part in blocks(self._grid, arrays, most=_PRODUCT_BLOCK if len(factors) > 1 else BLOCK):
            partial = sum_products(self._at, factors, self._mask, part, len(self._box), total.dtype)
            if partial is None:
                self._dense(total, part)
            else:
                self._add(total, part, partial)

    def _is_scan(self, range_: Range) -> bool:
        """Whether, among the points that reduce the same values, only one end of the range moves."""
        shared = self._box.keys() - self._term.free - self._where.free
        moving = [not shared.isdisjoint(end.free) for end in (range_.lo, range_.hi)]
        return moving[0] != moving[1] and len(self._grid[range_.name]) <= _LONGEST_SCAN

    def _scan(self, total: Array, range_: Range) -> None:
        shared = self._box.keys() - self._term.free - self._where.free
        backward, span = not shared.isdisjoint(range_.lo.free), self._grid[range_.name]
        from_start, before_end = bounds_of(range_)
        term = self._masked(all_of([before_end if backward else from_start, self._where]))
        for part in blocks(self._grid, [term.free | {range_.name}], uncut=[range_.name]):
            values = coordinates(part)
            shape = [len(v) if name in term.free or name == range_.name else 1 for name, v in part.items()]
            terms = np.broadcast_to(self._at(term, values), shape)[..., :: -1 if backward else 1]
            running = self._combine.accumulate(terms, -1, dtype=total.dtype)
            end = np.clip(self._at(range_.lo if backward else range_.hi, values), span.start, span.stop)
            taken = np.array(span.stop - end if backward else end - span.start, ndmin=len(part))
            found = np.take_along_axis(running, np.maximum(taken - 1, 0), -1)
            self._add(total, part, np.where(taken > 0, found, self._at(self._identity, {}))[..., 0])

    def _is_sparse(self, range_: Range) -> bool:
        """Whether visiting only the terms that are kept beats masking, which can use matrix products."""
        lengths = np.maximum(self._over(range_.hi).astype(np.float64) - self._over(range_.lo), 0)
        span = self._grid[range_.name]
        return bool(_SPARSE * lengths.mean() < span.stop - span.start)

    def _ragged(self, range_: Range) -> Iterator[Terms]:
        """Yields the elements of all the rows, a block at a time."""
        for part in blocks(self._box):
            values = coordinates(part)
            lo, hi = (self._at(end, values) for end in (range_.lo, range_.hi))
            flat = {name: np.broadcast_to(value, shape_of(part)).ravel() for name, value in values.items()}
            lo, hi, places = (np.broadcast_to(a, shape_of(part)).ravel() for a in (lo, hi, self._place(values)))
            ends = np.cumsum(np.maximum(hi, lo) - lo)
            for start in range(0, int(ends[-1]), BLOCK):
                number = np.arange(start, min(start + BLOCK, int(ends[-1])))
                row = np.searchsorted(ends, number, side="right")
                indices = {name: value[row] for name, value in flat.items()}
                yield places[row], {**indices, range_.name: hi[row] - (ends[row] - number)}

    def _keys(self) -> dict[str, Expr]:
        """Finds a scatter's axes: those that the condition equates with a value computed from the other indices."""
        keys: dict[str, Expr] = {}
        for test in conjuncts(self._where):
            if isinstance(test, Op) and test.name == "eq":
                for axis, key in (test.args, test.args[::-1]):
                    used = key.free.union(*(other.free for other in keys.values()))
                    is_axis = isinstance(axis, Var) and axis.name in self._box and key.dtype == I64
                    if is_axis and axis.free.isdisjoint(used) and key.free.isdisjoint(keys):
                        keys.setdefault(next(iter(axis.free)), key)
        return keys

    def _scattered(self, keys: Mapping[str, Expr]) -> Iterator[Terms]:
        for part in blocks({name: values for name, values in self._grid.items() if name not in keys}):
            values = coordinates(part)
            values |= {name: self._at(key, values) for name, key in keys.items()}
            yield np.broadcast_to(self._place(values), shape_of(part)), values

    def _place(self, values: Mapping[str, Array]) -> Array:
        """Returns the flat position of each point in the box, or -1 if it is outside."""
        place = np.array(0)
        for name, span in self._box.items():
            inside = (place >= 0) & (values[name] >= span.start) & (values[name] < span.stop)
            place = np.where(inside, place * len(span) + values[name] - span.start, -1)
        return place

    def _gather(self, total: Array, batches: Iterator[Terms], mask: Expr) -> None:
        """Combines each element into its place in the total."""
        term = self._masked(mask)
        for places, values in batches:
            keep = places >= 0
            self._combine.at(total.reshape(-1), places[keep], np.broadcast_to(self._at(term, values), keep.shape)[keep])

    def best(self) -> Array:
        """Computes argmin or argmax: the first index of the least or the greatest element that is kept."""
        found, range_ = np.full(shape_of(self._box), -1), self._ranges[0]
        if not all(self._grid.values()):
            return found
        if self._varying and self._is_sparse(range_):
            return self._best_of_ragged(found, range_)
        for part in blocks(self._grid, uncut=[range_.name]):
            values = coordinates(part)
            terms, keep = (np.broadcast_to(self._at(e, values), shape_of(part)) for e in (self._term, self._mask))
            best_value = self._combine.reduce(terms if self._mask is TRUE else np.where(keep, terms, self._worst), -1)
            wins = keep & ((terms == np.expand_dims(best_value, -1)) | (terms != terms))
            found[window(part, self._box)] = np.where(wins.any(-1), wins.argmax(-1) + part[range_.name].start, -1)
        return found

    @property
    def _worst(self) -> Array:
        return self._at(_identity(self._kind, self._term.dtype.carrier), {})

    def _best_of_ragged(self, found: Array, range_: Range) -> Array:
        none = np.iinfo(np.int64).max
        best_value, first = np.full(found.size, self._worst), np.full(found.size, none)
        for is_first_pass in (True, False):
            for places, values in self._ragged(range_):
                terms, keep = (np.broadcast_to(self._at(e, values), places.shape) for e in (self._term, self._where))
                if is_first_pass:
                    self._combine.at(best_value, places[keep], terms[keep])
                else:
                    wins = keep & ((terms == best_value[places]) | (terms != terms))
                    np.minimum.at(first, places[wins], values[range_.name][wins])
        return np.where(first == none, -1, first).reshape(found.shape)
