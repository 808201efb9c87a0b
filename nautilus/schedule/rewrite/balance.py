"""balance: long ragged rows are put together from the totals of fixed chunks, which any block can compute.

A row is a head, the whole chunks inside it, and a tail. With more factors, those chunks are treated in the same way.
This holds for any bounds, sorted or not, and takes no atomic sum, so the same input gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.algorithm import Range, Reduction, Stage
from nautilus.lang.ir.dtypes import BOOL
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
    equal,
    less,
    maximum,
    minimum,
    select,
    substitute,
)
from nautilus.schedule.names import fresh

_COMBINE = {"sum": "add", "prod": "mul", "min": "min", "max": "max", "any": "or", "all": "and"}


def row_axis(stage: Stage) -> Range | str:
    """The index whose values have rows of terms with both bounds from data; or what stands in the way."""
    reduction = stage.reduction
    if reduction is None or len(reduction.ranges) != 1:
        return "it is not a reduction over one index"
    (terms,) = reduction.ranges
    rows = [axis for axis in stage.axes if axis.name in terms.lo.free | terms.hi.free]
    if not (terms.lo.tensors and terms.hi.tensors) or len(rows) != 1:
        return "both its bounds must come from data, along one of its indices"
    if rows[0].name in stage.body.free | reduction.where.free:
        return f"its terms depend on {rows[0].name}"
    return rows[0] if reduction.kind in _COMBINE else f"{reduction.kind} cannot be put together from parts"


def balanced(stage: Stage, rows: Range, factors: Sequence[int], taken: set[str]) -> list[Stage]:
    return _Levels(stage, rows, taken).stages(factors)


class _Levels:
    def __init__(self, stage: Stage, rows: Range, taken: set[str]) -> None:
        assert stage.reduction is not None
        self.stage, self.reduction, self.rows, self.taken = stage, stage.reduction, rows, taken
        self.index = stage.reduction.ranges[0].name
        self.chunk = Var(fresh("chunk", {self.index, *(axis.name for axis in stage.axes)}))
        self.made: list[Stage] = []

    def _add(self, role: str, axes: Sequence[Range], body: Expr, reduction: Reduction) -> Read:
        name = fresh(f"{self.stage.name}_{role}", self.taken)
        self.taken.add(name)
        self.made.append(Stage(name, tuple(axes), body.dtype, body, reduction, span=self.stage.span))
        return Read(name, tuple(Var(axis.name) for axis in axes), body.dtype)

    def _over(self, lo: Expr, hi: Expr, hull: Range, where: Expr) -> Reduction:
        return Reduction(self.reduction.kind, (Range(self.index, lo, hi),), where, (hull,))

    def _is_needed(self, lo: Expr, hi: Expr, factor: int, chunks: Range) -> Expr:
        """Whether a chunk may lie inside a row. None does in which a row starts, if rows follow each other."""
        row, last = Var(self.rows.name), self.rows.hi - 1
        follows = Op(
            "or", (equal(row, last), at_most(hi, substitute(lo, {self.rows.name: minimum(row + 1, last)}))), BOOL
        )
        inside = select(all_of([less(0, lo % factor), less(lo // factor, chunks.hi)]), lo // factor, chunks.lo - 1)
        flag = select(all_of([at_most(lo, hi), follows]), inside, chunks.hi)
        # One flag past the last chunk says that the rows do not follow each other.
        search = Reduction("any", (self.rows,), equal(self.chunk, flag), (self.rows,))
        cut = self._add("cut", [replace(chunks, hi=simplify(chunks.hi + 1))], TRUE, search)
        return Op("or", (Op("not", (cut,), BOOL), cut.with_args((chunks.hi,))), BOOL)

    def stages(self, factors: Sequence[int]) -> list[Stage]:
        stage, (terms,), (hull,) = self.stage, self.reduction.ranges, self.reduction.hull
        term, where, parts = stage.body, self.reduction.where, list[Expr]()
        lo, hi = (maximum(minimum(end, hull.hi), hull.lo) for end in (terms.lo, terms.hi))
        others = [axis for axis in stage.axes if axis != self.rows]
        for level, factor in enumerate(factors):
            is_long, first, end = at_most(lo + 2 * factor, hi), (lo + (factor - 1)) // factor, hi // factor
            for role, a, b in (
                ("head", lo, select(is_long, first * factor, hi)),
                ("tail", select(is_long, end * factor, hi), hi),
            ):
                parts.append(self._add(role, stage.axes, term, self._over(a, b, hull, where)))
            start = ceil_div(hull.lo, factor)
            chunks = Range(self.chunk.name, start, simplify(maximum(hull.hi // factor, start)))
            where = all_of([where, self._is_needed(lo, hi, factor, chunks)]) if level == 0 else where
            whole = self._over(self.chunk * factor, self.chunk * factor + factor, hull, where)
            totals = self._add("chunks", [chunks, *others], term, whole)
            term, where, hull = (
                substitute(totals, {self.chunk.name: Var(self.index)}),
                TRUE,
                replace(chunks, name=self.index),
            )
            lo, hi = select(is_long, first, ZERO), select(is_long, end, Const(0))
        parts.append(self._add("middle", stage.axes, term, self._over(lo, hi, hull, where)))
        combine = _COMBINE[self.reduction.kind]
        body: Expr = reduce(lambda a, b: Op(combine, (a, b), stage.body.dtype), parts[1:], parts[0])
        return [*self.made, replace(stage, body=body, reduction=None)]
