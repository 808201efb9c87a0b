"""Turns `sort` and `argsort` into other stages, whose cost follows the ranks that are read.

The first k of many terms lie in the k chunks whose least terms are least. So one pass finds the least of each chunk,
and only the terms of k chunks are looked at again. What is left after that is sorted (see sorting.py).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import product as every

from nautilus.lang.arith.simplify import ceil_div
from nautilus.lang.ir.algorithm import RANKED, Algorithm, Range, Stage
from nautilus.lang.ir.dtypes import I32, I64, DType
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    equal,
    less,
    minimum,
    product,
    replace_reads,
    select,
    substitute,
)
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.forms import launch_sizes
from nautilus.schedule.rewrite.computation import extent_of, intervals_of, reduced_ranges
from nautilus.schedule.rewrite.sort_keys import halves, key_of, key_type, last_key, position_in, value_of, with_position
from nautilus.schedule.rewrite.sorting import Keys, by_network, in_order
from nautilus.schedule.rewrite.substitution import fixed_loops
from nautilus.schedule.rewrite.tables import StageMaker, at, between, over, span_of, unflattened, with_stages

_LARGEST_NETWORK = 64  # terms, which a thread keeps in registers
_WORTH_SELECTING = 512  # terms; fewer are sorted in less time than more launches take
_LEAST_CHUNK, _LONGEST_CHUNK = 8, 128  # terms
_WRITTEN_OUT = 8  # terms of a sum that each ranked term has, up to which it is no stage
_STORING = 32  # terms of such a sum that take as long as to store it and load it again


@dataclass(frozen=True)
class _Terms:
    """What is ranked, for each point of some axes. `term` takes a position, and the indices that move it."""

    axes: tuple[Range, ...]
    count: Expr
    dtype: DType
    term: Callable[[Expr, Sequence[Range]], Expr]
    is_kept: Callable[[Expr], Expr]

    def key(self, position: Expr, indices: Sequence[Range], joins_zeros: bool) -> Expr:
        return select(self.is_kept(position), key_of(self.term(position, indices), joins_zeros), last_key(self.dtype))

    @property
    def has_gaps(self) -> bool:
        return self.is_kept(Var(".position")) is not TRUE

    def index(self, name: str, extent: Expr | int) -> Range:
        return span_of(fresh(name, [axis.name for axis in self.axes]), extent)


def with_ranks_spelt_out(algorithm: Algorithm) -> Algorithm:
    has_ranks = any(stage.reduction and stage.reduction.kind in RANKED for stage in algorithm.stages)
    return _spelt_out(algorithm, algorithm.spans) if has_ranks else algorithm


@lru_cache(maxsize=16)
def _spelt_out(algorithm: Algorithm, spans: object) -> Algorithm:
    """Replaces each rank by ordinary stages. `spans` is only a key, as equal algorithms may stand on other lines."""
    for name in [stage.name for stage in algorithm.stages if stage.reduction and stage.reduction.kind in RANKED]:
        stage = next(stage for stage in algorithm.stages if stage.name == name)
        ranking = _Ranking(algorithm, stage)
        mapped = replace(stage, body=ranking.maker.sizes.simplify(ranking.value()), reduction=None)
        stages = (mapped if other is stage else other for other in algorithm.stages)
        algorithm = with_stages(algorithm, [*ranking.maker.made, *stages])
    return algorithm


class _Ranking:
    def __init__(self, algorithm: Algorithm, stage: Stage) -> None:
        assert stage.reduction is not None
        self.stage, self.reduction, self.maker = stage, stage.reduction, StageMaker(algorithm, stage.name, stage.span)
        self.ranges, self.where = fixed_loops(stage.reduction, launch_sizes(algorithm))
        self.extents = [extent_of(index) for index in self.ranges]
        sizes = self.maker.sizes
        known = sizes | intervals_of(stage.axes, sizes)
        self.wanted = known.bounds(stage.reduction.rank)[1] + 1  # ranks, from the first on
        used = stage.body.free | self.where.free.union(*(index.lo.free for index in self.ranges))
        axes, count = tuple(x for x in stage.axes if x.name in used), sizes.simplify(product(self.extents))
        self.private = _private_producers(algorithm, stage)
        self.terms = _Terms(axes, count, stage.body.dtype, self._term, lambda position: self._at(self.where, position))
        self.is_recomputed = True

    def value(self) -> Expr:
        """The stage's value, in terms of those that are added."""
        rank, terms = self.reduction.rank, self.terms
        if self.reduction.kind == "sort":
            key = self._by_network() or self._key_at(terms, self.wanted)(rank)
            return value_of(key, terms.dtype, terms.has_gaps or bool(terms.count.free))
        position = self._position_at(terms, self.wanted)(rank)
        return select(less(position, 0), position, position + self.ranges[0].lo + self.reduction.origin)

    def _by_network(self) -> Expr | None:
        """The key of a single rank among few terms."""
        rank, count = as_int(self.reduction.rank), as_int(self.terms.count)
        if rank is None or count is None or not rank < count <= _LARGEST_NETWORK:
            return None
        last = as_int(self.extents[-1]) or 1
        keys = [key_of(self._at(self.stage.body, Const(n)), False) for n in range(count)]
        keys = [select(self._at(self.where, Const(n)), x, last_key(self.terms.dtype)) for n, x in enumerate(keys)]
        return by_network([keys[first::last] for first in range(last)])[rank]

    # The terms.

    def _at(self, expr: Expr, position: Expr) -> Expr:
        pairs = zip(self.ranges, unflattened(position, self.extents), strict=True)
        return self.maker.sizes.simplify(substitute(expr, {index.name: index.lo + at for index, at in pairs}))

    def _term(self, position: Expr, indices: Sequence[Range]) -> Expr:
        """A term. Where some `indices` move its position, the stages that only it reads are computed along those."""
        term = self._at(self.stage.body, position)
        return self._with_copies(term, (*self.terms.axes, *indices)) if indices and self.is_recomputed else term

    def _with_copies(self, expr: Expr, indices: Sequence[Range]) -> Expr:
        def copy(read: Read) -> Expr:
            if (source := self.private.get(read.tensor)) is None:
                return read
            known = self.maker.sizes | {
                x.name: (0, self.maker.sizes.bounds(x.hi)[1] - 1) for x in indices if x.lo is ZERO
            }
            pairs = zip(source.axes, read.args, strict=True)
            place = {axis.name: known.simplify(between(x, axis.lo, axis.hi - 1)) for axis, x in pairs}
            if source.reduction is None:
                return self._with_copies(substitute(source.body, place), indices)
            return self._reduction_at(source, place, [x for x in indices if x.name in read.free])

        return replace_reads(expr, copy)

    def _reduction_at(self, source: Stage, place: dict[str, Expr], axes: Sequence[Range]) -> Expr:
        reduction, taken = source.reduction, [axis.name for axis in axes]
        assert reduction is not None
        if reduction.kind == "sum" and reduction.where is TRUE and 0 < _terms_of(source) <= _WRITTEN_OUT:
            values = ([{x.name: x.lo + n} for n in range(as_int(extent_of(x)) or 0)] for x in reduction.ranges)
            points = (reduce(dict.__or__, point, place) for point in every(*values))
            terms = (self._with_copies(substitute(source.body, point), axes) for point in points)
            return reduce(lambda a, b: Op("add", (a, b), source.body.dtype), terms)
        ranges = tuple(replace(x, name=fresh(x.name, taken)) for x in reduction.ranges)
        place = place | {old.name: Var(new.name) for old, new in zip(reduction.ranges, ranges, strict=True)}
        moved = replace(source, reduction=replace(reduction, ranges=ranges, hull=ranges)).mapped(
            lambda x: substitute(x, place)
        )
        body, name = self._with_copies(moved.body, (*axes, *ranges)), self.maker.name(source.name)
        return self.maker.add(replace(moved, name=name, axes=tuple(axes), body=body, host=None))

    # Selecting and sorting. Each of these gives what stands at a rank below `wanted`.

    def _key_at(self, terms: _Terms, wanted: float) -> Keys:
        if selected := self._selected(terms, wanted, keeps_order=False):
            return self._key_at(selected[0], wanted)
        return self._sorted(terms, key_type(terms.dtype), lambda position, own: terms.key(position, own, False))

    def _position_at(self, terms: _Terms, wanted: float) -> Keys:
        """The position of a term, or -1 if fewer are kept."""
        # An integer's key may be the last, so a chunk of such terms could not be told from one with none.
        may_select = terms.dtype.is_float or not terms.has_gaps
        if may_select and (selected := self._selected(terms, wanted, keeps_order=True)):
            return _composed(selected[1], self._position_at(selected[0], wanted))
        if key_type(terms.dtype) == I64:
            return self._position_by_halves(terms, wanted)

        def packed(position: Expr, own: Sequence[Range]) -> Expr:
            key = key_of(terms.term(position, own), True)
            return select(terms.is_kept(position), with_position(key, position), last_key(I64))

        ranked, is_whole = self._sorted(terms, I64, packed), not terms.has_gaps and not terms.count.free
        return lambda rank: select(
            TRUE if is_whole else less(ranked(rank), last_key(I64)), position_in(ranked(rank)), Const(-1)
        )

    def _position_by_halves(self, terms: _Terms, wanted: float) -> Keys:
        """Keys of 64 bits leave no room for a position, so they are sorted by their low half and then their high."""

        def half(which: int, place: Keys) -> _Terms:
            def term(position: Expr, own: Sequence[Range]) -> Expr:
                return halves(key_of(terms.term(between(place(position), 0, terms.count - 1), own), True))[which]

            def is_kept(position: Expr) -> Expr:
                if which == 0:
                    return terms.is_kept(position)
                return less(-1, place(position)) if terms.has_gaps else TRUE

            return replace(terms, dtype=I32, term=term, is_kept=is_kept)

        by_low = self._position_at(half(0, lambda position: position), math.inf)
        return _composed(by_low, self._position_at(half(1, by_low), wanted))

    def _sorted(self, terms: _Terms, dtype: DType, key: Callable[[Expr, Sequence[Range]], Expr]) -> Keys:
        return in_order(key, terms.count, dtype, terms.axes, self.maker)

    def _selected(self, terms: _Terms, wanted: float, keeps_order: bool) -> tuple[_Terms, Keys] | None:
        """Narrows the terms to the chunks that can hold the first `wanted` ranks; None if that would not pay.

        Also returns the map from a position among those terms to the one that it had before.
        """
        count = self.maker.sizes.bounds(terms.count)[1]
        if wanted < 1 or count < max(_WORTH_SELECTING, 4 * _LEAST_CHUNK * wanted):
            return None
        size = min(max(1 << int(math.log2(count / wanted) / 2 + 0.5), _LEAST_CHUNK), _LONGEST_CHUNK)
        if terms is self.terms:
            repeated = wanted * size * sum(_terms_of(x) for x in self.private.values() if x.reduction)
            self.is_recomputed = repeated <= _STORING * count
        chunks, inner = terms.index("chunk", ceil_div(terms.count, size)), terms.index("term", size)
        position = Var(chunks.name) * size + Var(inner.name)
        last = terms.count - 1
        key = terms.key(self._within(position, terms, size), (chunks, inner), keeps_order)
        least = self.maker.kernel("least", (*terms.axes, chunks), key, over("min", inner))

        def least_at(chunk: Expr, _: Sequence[Range]) -> Expr:
            return at(least, *least.args[:-1], chunk)

        best = self._position_at(_Terms(terms.axes, chunks.hi, key.dtype, least_at, lambda _: TRUE), wanted)

        def chosen(nth: Expr) -> Expr:
            return select(less(best(nth), 0), chunks.hi, best(nth))

        chunk_at = self._ascending(chosen, int(wanted), terms.axes) if keeps_order else chosen
        nth = terms.index("nth", int(wanted))
        table = self.maker.kernel("chunks", (*terms.axes, nth), chunk_at(Var(nth.name)))

        def before(position: Expr) -> Expr:
            return between(at(table, *table.args[:-1], position // size), 0, chunks.hi) * size + position % size

        def is_kept(position: Expr) -> Expr:
            is_whole = not terms.count.free and (as_int(terms.count) or 0) % size == 0
            inside = TRUE if is_whole else less(before(position), terms.count)
            return all_of([inside, terms.is_kept(minimum(before(position), last))])

        def term(position: Expr, own: Sequence[Range]) -> Expr:
            return terms.term(minimum(before(position), last), own)

        return _Terms(terms.axes, Const(int(wanted) * size), terms.dtype, term, is_kept), before

    def _ascending(self, chunks: Keys, count: int, axes: Sequence[Range]) -> Keys:
        """Sorts the numbers of the chosen chunks, since equal terms must stay in their order."""
        ordered = in_order(lambda nth, _: Op("cast", (chunks(nth),), I32), Const(count), I32, axes, self.maker)
        return lambda nth: Op("promote", (ordered(nth),), I64)

    def _within(self, position: Expr, terms: _Terms, size: int) -> Expr:
        """A position in a chunk. The last chunk repeats the last term, which leaves its least as it is."""
        return position if self.maker.sizes.proves(equal(terms.count % size, 0)) else minimum(position, terms.count - 1)


def _composed(outer: Keys, inner: Keys) -> Keys:
    """Composes two maps of positions. A position of -1, which marks no term, stays -1."""
    return lambda rank: select(less(inner(rank), 0), Const(-1), outer(inner(rank)))


def _terms_of(stage: Stage) -> float:
    extents = [as_int(extent_of(index)) for index in reduced_ranges(stage)]
    return math.prod(math.inf if extent is None else extent for extent in extents)


def _private_producers(algorithm: Algorithm, ranked: Stage) -> dict[str, Stage]:
    """The stages that only the terms of a ranking need, with an axis along those, and that can be copied."""
    assert ranked.reduction is not None
    outputs, found = {tensor.name for tensor in algorithm.outputs}, {ranked.name: ranked}
    lengths = {extent_of(index) for index in ranked.reduction.hull}
    for stage in reversed(algorithm.stages):
        readers = [other for other in algorithm.stages if stage.name in other.tensors]
        is_private = (
            all(x.name in found and stage.name in x.body.tensors for x in readers) and stage.name not in outputs
        )
        is_plain = stage.shape is None and not stage.rounded and type(stage) is Stage
        has_box = not stage.reduction or (
            stage.reduction.ranges == stage.reduction.hull and stage.reduction.kind not in RANKED
        )
        if is_private and is_plain and has_box and any(extent_of(axis) in lengths for axis in stage.axes):
            found[stage.name] = stage
    return {name: stage for name, stage in found.items() if stage is not ranked}
