"""Sorts keys: a few by a network in registers, a row on the chip, and a longer row by merging such runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from nautilus.lang.arith.simplify import ceil_div
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.dtypes import BOOL, DType
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    equal,
    less,
    maximum,
    minimum,
    select,
)
from nautilus.lang.sema.operators import logic
from nautilus.schedule.names import fresh
from nautilus.schedule.rewrite.sort_keys import last_key
from nautilus.schedule.rewrite.tables import SortedStage, StageMaker, at, between, span_of

ON_CHIP_BYTES = 32 << 10  # of one row's keys; twice that fits the shared memory of any target
_MERGED_TOGETHER = 32  # results of a merge whose first is searched for in the whole run; the others search near that

Keys = Callable[[Expr], Expr]  # gives the key at a position


def by_network(groups: Sequence[Sequence[Expr]]) -> list[Expr]:
    """All the keys in order, as minima and maxima. Only those that are read are ever computed.

    Each group is sorted by itself first, so the windows of neighbouring results share that work.
    """
    runs = [by_network([[key] for key in group]) if len(group) > 1 else list(group) for group in groups]
    while len(runs) > 1:
        runs = [_merged(a, b) for a, b in zip_longest(runs[::2], runs[1::2], fillvalue=list[Expr]())]
    return runs[0]


def _merged(a: list[Expr], b: list[Expr]) -> list[Expr]:
    """Batcher's odd-even merge, for runs of any lengths."""
    if not a or not b:
        return a or b
    if len(a) == len(b) == 1:
        return [minimum(a[0], b[0]), maximum(a[0], b[0])]
    (first, *evens), odds = _merged(a[::2], b[::2]), _merged(a[1::2], b[1::2])
    pairs = (_merged(odds[n : n + 1], evens[n : n + 1]) for n in range(max(len(odds), len(evens))))
    return [first, *chain.from_iterable(pairs)]


def in_order(
    keys: Callable[[Expr, Sequence[Range]], Expr], count: Expr, dtype: DType, axes: Sequence[Range], maker: StageMaker
) -> Keys:
    """Adds the stages that sort `count` keys for each point of some axes. Returns the key at a rank.

    `keys` takes a position, and the indices that it varies with.
    """
    longest, most = ON_CHIP_BYTES // dtype.bytes, maker.sizes.bounds(count)[1]
    length = min(1 << max(int(min(most, longest)) - 1, 1).bit_length(), longest)
    rank, run = (Var(fresh(name, [axis.name for axis in axes])) for name in ("rank", "run"))
    runs = [span_of(run.name, ceil_div(maximum(count, 1), length))] if most > length else []
    place = run * length + rank if runs else rank
    indices = (*runs, span_of(rank.name, length))
    is_inside = TRUE if maker.sizes.proves(equal(count % length, 0)) and as_int(count) else less(place, count)
    body = select(is_inside, keys(place, indices), last_key(dtype))
    own, name = (*axes, *indices), maker.name(f"{maker.prefix}_sorted")
    found = maker.add(SortedStage(name, own, dtype, body, span=maker.span))
    if not runs:
        return lambda position: _element(found, position)

    def merged(position: Expr) -> Expr:
        return at(found, *found.args[:-2], position // length, position % length)

    result: Keys = merged
    for level in range((-(-int(most) // length) - 1).bit_length()):
        result = _Merge(result, length << level, runs[0].hi * length).added(axes, rank.name, maker)
    return result


def _element(row: Read, position: Expr) -> Expr:
    return at(row, *row.args[:-1], position)


@dataclass(frozen=True)
class _Merge:
    """Merges each two neighbouring runs. Each result finds by bisection how many before it come from the first run."""

    keys: Keys
    width: int  # of a run
    total: Expr

    def added(self, axes: Sequence[Range], index: str, maker: StageMaker) -> Keys:
        place, step = Var(index), _MERGED_TOGETHER
        coarse = self._taken(place * step, ZERO, self.width)
        start = maker.table("split", [*axes, span_of(index, self.total // step)], coarse)
        taken = self._taken(place, between(_element(start, place // step), 0, self.width), step // 2)
        first, second, in_first, in_second, before = self._runs(place)
        a, b = self._key(first + taken), self._key(second + before - taken)
        takes_first = logic("or", at_most(in_second, before - taken), all_of([less(taken, in_first), at_most(a, b)]))
        found = maker.kernel("merged", (*axes, span_of(index, self.total)), select(takes_first, a, b))
        return lambda position: _element(found, position)

    def _runs(self, place: Expr) -> tuple[Expr, Expr, Expr, Expr, Expr]:
        """Where a result's two runs start, how long they are, and how many of their results come before it."""
        first = place // (2 * self.width) * (2 * self.width)
        lengths = (between(self.total - start, 0, self.width) for start in (first, first + self.width))
        return first, first + self.width, next(lengths), next(lengths), place % (2 * self.width)

    def _key(self, position: Expr) -> Expr:
        return self.keys(between(position, 0, self.total - 1))

    def _taken(self, place: Expr, taken: Expr, step: int) -> Expr:
        """Counts, by bisection, the results before `place` that come from the first run.

        `taken` is a lower bound, which is too small by less than twice `step`.
        """
        first, second, in_first, in_second, before = self._runs(place)
        while step:
            more = taken + step
            is_earlier = at_most(self._key(first + more - 1), self._key(second + before - more))
            comes_first = Op("or", (at_most(in_second, before - more), is_earlier), BOOL)
            fits = all_of([at_most(more, minimum(in_first, before)), comes_first])
            taken, step = select(fits, more, taken), step // 2
        return taken
