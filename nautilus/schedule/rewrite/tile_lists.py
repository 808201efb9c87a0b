"""skip: a reduction whose mask comes from data walks a list of the tiles in which some term may count.

For each pair of a tile of rows and a tile of terms, tables say whether the mask can hold there, and whether it holds
throughout. A comparison needs only the least and the most of its data in each tile. Any other test is evaluated.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.algorithm import Algorithm, Kind, Range, Reduction, Stage
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    at_most,
    conjuncts,
    equal,
    less,
    minimum,
    nodes,
    rebuild,
    select,
    substitute,
)
from nautilus.lang.sema.operators import logic
from nautilus.schedule.names import fresh
from nautilus.schedule.rewrite.computation import VISIT, Visits, body_at
from nautilus.schedule.rewrite.mask_bounds import for_every, for_some, with_shortcut
from nautilus.schedule.rewrite.online_exp import split_mask
from nautilus.schedule.rewrite.tables import (
    ListedReduction,
    StageMaker,
    at,
    between,
    is_map,
    over,
    span_of,
    sum_before,
    with_stages,
)

_MOST_MAPS = 4  # between a sum and the mask of its scores


@dataclass(frozen=True)
class DataMask:
    """The conditions under which a reduction's terms count."""

    tests: tuple[Expr, ...]
    row: str  # the last of its axes that the tests from data depend on
    term: str
    indices: frozenset[Range]  # all that the tests depend on

    def is_same(self, other: "DataMask") -> bool:
        """Whether another reduction has this mask: along either index, or with another name for its terms."""
        name = other.term if other.term in (self.row, self.term) else self.term
        tests = {simplify(substitute(test, {other.term: Var(name)})) for test in other.tests}
        indices = {replace(x, name=name) if x.name == other.term else x for x in other.indices}
        return (tests, indices) == ({*map(simplify, self.tests)}, {*self.indices})


def data_mask(stage: Stage, stages: Mapping[str, Stage]) -> DataMask | None:
    """The mask of a reduction over one index, if data says for each row which terms count."""
    reduction = stage.reduction
    if reduction is None or len(reduction.ranges) != 1 or isinstance(reduction, ListedReduction):
        return None
    tests, term = (*_written_tests(reduction), *_infinite_unless(stage.body, stages)), reduction.hull[0].name
    used = {name for test in tests for name in test.free}
    indices = [index for index in stage.indices if index.name in used]
    rows = [x.name for x in stage.axes if any({x.name, term} <= test.free for test in tests if test.tensors)]
    if not rows or any(index.lo is not ZERO for index in indices):
        return None
    return DataMask(tuple(dict.fromkeys(tests)), rows[-1], term, frozenset(indices))


def _written_tests(reduction: Reduction) -> list[Expr]:
    """A reduction's bounds and its condition, as a list of tests."""
    (terms,), (hull,) = reduction.ranges, reduction.hull
    ends = (terms.lo, hull.lo, at_most(terms.lo, Var(hull.name))), (terms.hi, hull.hi, less(Var(hull.name), terms.hi))
    return [*(test for own, whole, test in ends if own is not whole), *conjuncts(reduction.where)]


def _infinite_unless(value: Expr, stages: Mapping[str, Stage], depth: int = _MOST_MAPS) -> Iterator[Expr]:
    """The tests without which a score is -inf, in a value or in the maps that it reads. A softmax drops such terms."""
    for node in nodes(value):
        if isinstance(node, Op) and node.name == "select" and node.dtype.is_float:
            yield from conjuncts(split_mask(node, -math.inf)[0])
        elif isinstance(node, Read) and depth and all(isinstance(x, Var) for x in node.args):
            source = stages.get(node.tensor)
            if source and is_map(source):
                yield from _infinite_unless(body_at(source, node.args), stages, depth - 1)


def with_visits(algorithm: Algorithm, stage: Stage, mask: DataMask, size: int) -> Algorithm:
    """The algorithm with lists of tiles, for each reduction that has this mask."""
    lists, stages = _Lists(mask, size, StageMaker(algorithm, stage.name, stage.span)), list[Stage]()
    by_name = {other.name: other for other in algorithm.stages}
    for old in algorithm.stages:
        own, new, names = data_mask(old, by_name), old, dict[str, Expr]()
        if own and old.reduction and mask.is_same(own):
            names = {} if own.term in (mask.row, mask.term) else {mask.term: Var(own.term)}
            needed = all_of(test for test in own.tests if test not in _written_tests(old.reduction))
            visits = replace(lists.along(mask.term if names else own.term), index=own.term, needed=needed)
            new = replace(old, reduction=_listed(old.reduction, visits))
        is_masked = names or mask.indices <= {*old.indices}
        stages.append(new.mapped(partial(lists.with_shortcuts, names=names)) if is_masked else new)
    return with_stages(algorithm, [*lists.maker.made, *stages])


def _listed(reduction: Reduction, visits: Visits) -> ListedReduction:
    """The reduction with a list. Its bounds from data become tests, so that they can have shortcuts."""
    (terms,), (hull,) = reduction.ranges, reduction.hull
    terms = Range(hull.name, hull.lo if terms.lo.tensors else terms.lo, hull.hi if terms.hi.tensors else terms.hi)
    where = all_of(x for x in _written_tests(reduction) if x.tensors or x in conjuncts(reduction.where))
    return ListedReduction(**vars(replace(reduction, ranges=(terms,), where=where)), visits=visits)


class _Lists:
    """The tables for one mask. Within them, the two tiled indices count tiles."""

    def __init__(self, mask: DataMask, size: int, maker: StageMaker) -> None:
        self.mask, self.size, self.maker = mask, size, maker
        ranges = {index.name: index for index in sorted(mask.indices, key=lambda index: index.name)}
        self.extents = {name: ranges[name].hi for name in (mask.row, mask.term)}
        self.axes = ranges | {name: span_of(name, ceil_div(extent, size)) for name, extent in self.extents.items()}
        self.inner = {name: fresh(f"{name}_in", ranges) for name in self.extents}
        whole = {name: (0, maker.sizes.bounds(index.hi)[1]) for name, index in ranges.items()}
        self.ranges = maker.sizes | whole | dict.fromkeys(self.inner.values(), (0, size - 1))
        self._summaries: dict[tuple[Kind, Expr], Expr] = {}
        self._visits: dict[str, Visits] = {}

    def _in_tiles(self, expr: Expr) -> Expr:
        points = {name: Var(name) * self.size + Var(inner) for name, inner in self.inner.items()}
        return self.ranges.simplify(substitute(expr, points))

    def _summary(self, kind: Kind, value: Expr) -> Expr:
        """The least, the most, any or all of a value over a tile, or over a pair of them."""
        if (kind, value) not in self._summaries:
            safe = self.maker.with_safe_reads(value, self.mask.indices)
            found, points, inner = self._in_tiles(safe), dict[str, Expr](), list[Range]()
            for name in (name for name in self.extents if self.inner[name] in found.free):
                step = self._run(safe, name)
                points[name] = minimum(Var(name) * self.size + Var(self.inner[name]) * step, self.extents[name] - 1)
                inner.append(span_of(self.inner[name], self.size // step))
            if inner:
                points = {name: Var(name) * self.size for name in self.extents} | points
                axes = [axis for axis in self.axes.values() if axis.name in value.free]
                found = self.maker.table(kind, axes, substitute(safe, points), over(kind, *inner))
            self._summaries[kind, value] = found
        return self._summaries[kind, value]

    def _run(self, value: Expr, index: str) -> int:
        """How many neighbours along an index have the same value, as 64 have in `Mask[i // 64]`."""

        def is_run(length: int) -> bool:
            known = self.ranges | {".step": (0, length - 1)}
            return ".step" not in known.simplify(substitute(value, {index: Var(index) * length + Var(".step")})).free

        return next(n for n in range(self.size, 0, -1) if self.size % n == 0 and is_run(n))

    def _over_tile(self, test: Expr, every: bool) -> Expr:
        """A condition on a pair of tiles: that a test can hold there, or that it holds at `every` point."""
        match test:
            case Op("and" | "or" as name, (a, b)):
                return logic(name, self._over_tile(a, every), self._over_tile(b, every))
            case Op("eq", (a, b)) if self._has_sides_apart(a, b):
                return self._over_tile(all_of([at_most(a, b), at_most(b, a)]), every)
            case Op("lt" | "le" | "gt" | "ge" as name, (a, b)) if self._has_sides_apart(a, b):
                kinds: tuple[Kind, Kind] = ("max", "min") if (name in ("lt", "le")) == every else ("min", "max")
                sides = (
                    self._summary(kind, x) if x.tensors else self._in_tiles(x)
                    for kind, x in zip(kinds, (a, b), strict=True)
                )
                test = test.with_args(tuple(sides))
            case _ if test.tensors:
                return self._summary("all" if every else "any", test)
            case _:
                test = self._in_tiles(test)
        return (for_every if every else for_some)(test, self.inner.values(), self.ranges)

    def _has_sides_apart(self, a: Expr, b: Expr) -> bool:
        """Whether integers are compared, of which none that comes from data depends on both tiled indices."""
        is_apart = not any(x.tensors and self.extents.keys() <= x.free for x in (a, b))
        return a.dtype.is_integer and is_apart and (a.dtype == I64 or bool(a.tensors and b.tensors))

    def with_shortcuts(self, expr: Expr, names: Mapping[str, Expr]) -> Expr:
        """Notes with each test from data a condition that settles it for a whole tile, which then needs no mask.

        `names` has the expression's own name for an index of the mask, where that differs.
        """
        tests = {substitute(test, names): test for test in self.mask.tests if test.tensors}
        tiles = {index: names.get(index, Var(index)) // self.size for index in self.extents}

        def rule(old: Expr, new: Expr) -> Expr:
            return with_shortcut(old, substitute(self._over_tile(tests[old], True), tiles)) if old in tests else new

        return rebuild(expr, rule, lambda node: bool(node.tensors))

    def along(self, term: str) -> Visits:
        """The list of tiles along one of the two indices, for each tile along the other."""
        if term not in self._visits:
            self._visits[term] = self._list(term)
        return self._visits[term]

    def _list(self, term: str) -> Visits:
        maker, tiles, nth = self.maker, self.axes[term], fresh("nth", self.axes)
        is_possible = all_of(self._over_tile(test, False) for test in self.mask.tests)
        others = [axis for axis in self.axes.values() if axis != tiles]
        own = [Var(axis.name) for axis in others]
        ends = [*others, span_of(nth, tiles.hi + 1)]
        before = maker.table("before", ends, select(is_possible, ONE, ZERO), sum_before(tiles, Var(nth)))
        is_nth = all_of([is_possible, equal(at(before, *own, Var(term)), Var(nth))])
        listed = maker.table("list", [*others, span_of(nth, tiles.hi)], Var(term), over("max", tiles, where=is_nth))
        place = [x // self.size if x.name in self.extents else x for x in own]
        count = between(at(before, *place, tiles.hi), 0, tiles.hi)
        return Visits(term, self.size, count, between(at(listed, *place, VISIT), 0, tiles.hi - 1))
