"""Finds the sums in which data selects an operand for each row: by a key, or by the offsets between which it lies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import ZERO, Expr, Op, Var, all_of, conjuncts, reads, substitute
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.mask_bounds import bounds_of, is_affine
from nautilus.schedule.rewrite.tables import TiledStage

GROUP = Var(".group")


@dataclass(frozen=True)
class ByKey:
    """A row takes the operand that its key names, as in `W[Expert[t, r], n, k]`. The rows are in no order."""

    extents: tuple[Expr, ...]  # of the rows' indices
    groups: Expr  # how many operands there are; a key may also lie outside them
    key: Expr  # in terms of `row_variable`s


@dataclass(frozen=True)
class ByOffsets:
    """Each group has the rows from one offset up to another, as in `if Start[e] <= t < Start[e + 1]`."""

    extents: tuple[Expr, ...]
    groups: Expr
    lo: Expr  # in terms of GROUP
    hi: Expr


Selector = ByKey | ByOffsets


@dataclass(frozen=True)
class Selection:
    """How one stage follows a selector."""

    selector: Selector
    rows: tuple[str, ...]  # its indices for the rows
    group: str = ""  # its index for the groups, if it has one
    tests: tuple[Expr, ...] = ()  # the parts of its condition that tie a row to that index


def row_variable(position: int) -> Var:
    return Var(f".row{position}")


def at_rows(key: Expr, rows: Sequence[Expr]) -> Expr:
    return substitute(key, {row_variable(position).name: row for position, row in enumerate(rows)})


def selections(stage: Stage, regions: Mapping[str, Sequence[Range]]) -> Iterator[Selection]:
    """The ways in which data selects among a sum's operands."""
    reduction = stage.reduction
    if reduction is None or reduction.kind != "sum" or isinstance(stage, TiledStage):
        return
    terms = [index for index, hull in zip(reduction.ranges, reduction.hull, strict=True) if index == hull]
    whole = {index.name: index for index in (*stage.axes, *terms) if index.lo is ZERO}
    if len(terms) == len(reduction.ranges):
        yield from _by_subscript(stage, whole, regions)
        yield from _by_equation(stage, whole)
        yield from _by_offsets(stage, whole)


def _by_key(key: Expr, groups: Expr, stage: Stage, whole: Mapping[str, Range]) -> tuple[ByKey, tuple[str, ...]] | None:
    """The selector that a value from data makes, with the stage's indices for its rows in the order of their use."""
    own = {index.name for index in stage.indices}
    used = (name for read in reads(key) for subscript in read.args for name in sorted(subscript.free))
    rows = tuple(dict.fromkeys(name for name in (*used, *sorted(key.free)) if name in own))
    if not key.tensors or key.dtype != I64 or not rows or not whole.keys() >= {*rows}:
        return None
    canonical = substitute(key, {name: row_variable(position) for position, name in enumerate(rows)})
    return ByKey(tuple(whole[name].hi for name in rows), groups, canonical), rows


def _is_product(stage: Stage, rows: Sequence[str], group: str = "") -> bool:
    """Whether some terms and some results are left once the rows and the groups are set aside."""
    left = [index for index in stage.indices if index.name not in (*rows, group)]
    return any(index in stage.axes for index in left) and any(index not in stage.axes for index in left)


def _has_two_sides(stage: Stage, rows: Sequence[str]) -> bool:
    """Whether a sum over rows is one of outer products. A sum of the rows themselves is a scatter."""
    axes = frozenset(axis.name for axis in stage.axes)
    sides = {read.free & axes for read in reads(stage.body) if not read.free.isdisjoint(rows)}
    return any(a - b and b - a for a in sides for b in sides)


def _by_subscript(
    stage: Stage, whole: Mapping[str, Range], regions: Mapping[str, Sequence[Range]]
) -> Iterator[Selection]:
    axes = {axis.name for axis in stage.axes}
    for read in reads(stage.body):
        for position, (key, axis) in enumerate(zip(read.args, regions[read.tensor], strict=True)):
            others = {name for other, x in enumerate(read.args) if other != position for name in x.free}
            found = _by_key(key, extent_of(axis), stage, whole) if axis.lo is ZERO else None
            is_a_matrix = others & axes and others & {index.name for index in stage.indices} - axes
            if found and is_a_matrix and others.isdisjoint(found[1]) and axes & {*found[1]}:
                yield Selection(*found)


def _by_equation(stage: Stage, whole: Mapping[str, Range]) -> Iterator[Selection]:
    """Finds `if Expert[t] == e`, which picks a row's group, or sums each group's rows as a weight gradient does."""
    assert stage.reduction is not None
    axes = {axis.name for axis in stage.axes}
    for test in conjuncts(stage.reduction.where):
        sides = test.args if isinstance(test, Op) and test.name == "eq" else ()
        for group, key in (sides, sides[::-1]) if sides else ():
            if not isinstance(group, Var) or group.name not in whole or group.name in key.free:
                continue
            found = _by_key(key, whole[group.name].hi, stage, whole)
            if found is None:
                continue
            sums_rows = group.name in axes and axes.isdisjoint(found[1]) and _has_two_sides(stage, found[1])
            picks_group = group.name not in axes and axes & {*found[1]} and _is_product(stage, found[1], group.name)
            if sums_rows or picks_group:
                yield Selection(*found, group.name, (test,))


def _by_offsets(stage: Stage, whole: Mapping[str, Range]) -> Iterator[Selection]:
    assert stage.reduction is not None
    own = {index.name for index in stage.indices}
    for row in (axis.name for axis in stage.axes if axis.name in whole):
        for group in (index.name for index in stage.reduction.ranges if index.name in whole):
            tests = [x for x in conjuncts(stage.reduction.where) if x.free & own == {row, group} and x.tensors]
            lo, hi = bounds_of(all_of(tests), row)
            if lo and hi and all(is_affine(x, [row]) for x in tests) and _is_product(stage, [row], group):
                ends = (substitute(end, {group: GROUP}) for end in (lo, hi))
                yield Selection(ByOffsets((whole[row].hi,), whole[group].hi, *ends), (row,), group, tuple(tests))
