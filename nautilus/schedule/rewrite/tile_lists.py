"""skip: a reduction whose mask comes from data walks a list of the tiles in which some term may count.

For each pair of a tile of rows and a tile of terms, tables say whether the mask can hold there, and whether it holds
throughout. A comparison needs only the least and the most of its data in each tile. Any other test is evaluated.
"""

from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import Linear, ceil_div
from nautilus.lang.ir.algorithm import Algorithm, Kind, Range, Stage
from nautilus.lang.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Op,
    Var,
    all_of,
    at_most,
    conjuncts,
    equal,
    less,
    minimum,
    rebuild,
    select,
    substitute,
)
from nautilus.lang.sema.operators import logic
from nautilus.schedule.names import fresh
from nautilus.schedule.rewrite.computation import VISIT, Visits
from nautilus.schedule.rewrite.mask_bounds import for_every, for_some, in_comparisons, negative_form, with_shortcut
from nautilus.schedule.rewrite.tables import (
    ListedReduction,
    StageMaker,
    at,
    between,
    over,
    span_of,
    sum_before,
    with_stages,
)


@dataclass(frozen=True)
class DataMask:
    """The condition on a reduction's terms, with its bounds."""

    tests: tuple[Expr, ...]
    row: str  # the last of its axes that the tests from data depend on
    term: str
    indices: frozenset[Range]  # all that the tests depend on


def data_mask(stage: Stage) -> DataMask | None:
    """The mask of a reduction over one index, if data says for each row which terms count."""
    reduction = stage.reduction
    if reduction is None or len(reduction.ranges) != 1 or isinstance(reduction, ListedReduction):
        return None
    (terms,), (hull,) = reduction.ranges, reduction.hull
    ends = ((terms.lo, hull.lo, at_most(terms.lo, Var(hull.name))), (terms.hi, hull.hi, less(Var(hull.name), terms.hi)))
    tests = (*(test for own, whole, test in ends if own is not whole), *conjuncts(reduction.where))
    used = {name for test in tests for name in test.free}
    indices = [index for index in stage.indices if index.name in used]
    rows = [x.name for x in stage.axes if any({x.name, hull.name} <= test.free for test in tests if test.tensors)]
    if not rows or any(index.lo is not ZERO for index in indices):
        return None
    return DataMask(tests, rows[-1], hull.name, frozenset(indices))


def with_visits(algorithm: Algorithm, stage: Stage, mask: DataMask, size: int) -> Algorithm:
    """The algorithm with lists of tiles, for each reduction that has this mask along either of its two indices."""
    lists, stages = _Lists(mask, size, StageMaker(algorithm, stage.name, stage.span)), list[Stage]()
    for old in algorithm.stages:
        own, reduction = data_mask(old), old.reduction
        if own and reduction and ({*own.tests}, own.indices) == ({*mask.tests}, mask.indices):
            (terms,), (hull,) = reduction.ranges, reduction.hull
            terms = Range(
                hull.name, hull.lo if terms.lo.tensors else terms.lo, hull.hi if terms.hi.tensors else terms.hi
            )
            where = all_of(x for x in own.tests if x.tensors or x in conjuncts(reduction.where))
            visits = lists.along(hull.name)
            old = replace(
                old, reduction=ListedReduction(**vars(replace(reduction, ranges=(terms,), where=where)), visits=visits)
            )
        stages.append(old.mapped(lists.with_shortcuts) if mask.indices <= {*old.indices} else old)
    return with_stages(algorithm, [*lists.maker.made, *stages])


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
            found, points, inner = self._in_tiles(value), dict[str, Expr](), list[Range]()
            for name in (name for name in self.extents if self.inner[name] in found.free):
                step = self._run(value, name)
                points[name] = minimum(Var(name) * self.size + Var(self.inner[name]) * step, self.extents[name] - 1)
                inner.append(span_of(self.inner[name], self.size // step))
            if inner:
                points = {name: Var(name) * self.size for name in self.extents} | points
                axes = [axis for axis in self.axes.values() if axis.name in value.free]
                found = self.maker.table(kind, axes, substitute(value, points), over(kind, *inner))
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
        match in_comparisons(test):
            case Op("and" | "or" as name, (a, b)):
                return logic(name, self._over_tile(a, every), self._over_tile(b, every))
            case comparison if (form := negative_form(comparison)) and self._is_separable(form):
                bound = Linear({}, form.constant)
                for atom, step in form.terms.items():
                    extreme = self._summary("max" if (step > 0) == every else "min", atom) if atom.tensors else None
                    lo, hi = self.ranges.bounds(atom)
                    bound += Linear({between(extreme, int(lo), int(hi)) if extreme else self._in_tiles(atom): step})
                test = self.ranges.simplify(less(bound.expr, 0))
                return (for_every if every else for_some)(test, self.inner.values(), self.ranges)
        if not test.tensors:
            return (for_every if every else for_some)(self._in_tiles(test), self.inner.values(), self.ranges)
        return self._summary("all" if every else "any", test)

    def _is_separable(self, form: Linear) -> bool:
        """Whether each value from data depends on only one of the tiled indices, and is known not to overflow."""
        data = [atom for atom in form.terms if atom.tensors]
        return self.ranges.cannot_overflow(form.expr) and all(not self.extents.keys() <= x.free for x in data)

    def with_shortcuts(self, expr: Expr) -> Expr:
        """Notes with each test from data a condition that settles it for a whole tile, which then needs no mask."""
        tests, tiles = {x for x in self.mask.tests if x.tensors}, {x: Var(x) // self.size for x in self.extents}

        def rule(old: Expr, new: Expr) -> Expr:
            return with_shortcut(old, substitute(self._over_tile(old, True), tiles)) if old in tests else new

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
