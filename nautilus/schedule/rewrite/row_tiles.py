"""Lays rows out in tiles that each have one group, by tables that are made on the GPU.

Rows that lie between offsets stay where they are, and a tile starts wherever a group does. Rows with keys are sorted by
counting, which keeps their order, so the same input gives the same bits.
"""

from dataclasses import dataclass

from nautilus.lang.arith.simplify import ceil_div
from nautilus.lang.ir.dtypes import BOOL, I32, I64
from nautilus.lang.ir.expr import (
    ONE,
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
    product,
    select,
    substitute,
)
from nautilus.schedule.names import fresh
from nautilus.schedule.rewrite.computation import RowTiles
from nautilus.schedule.rewrite.selectors import GROUP, ByKey, ByOffsets, Selector, at_rows, row_variable
from nautilus.schedule.rewrite.tables import StageMaker, at, between, over, span_of, sum_before, unflattened

_COUNTED = 128  # rows of a chunk; each finds its rank by looking at the earlier rows of its chunk
_FEW = 512  # up to so many rows are one chunk, which saves a launch


@dataclass(frozen=True)
class Layout:
    """The tiles for one selector, and the tables that lead to and from them."""

    tiles: RowTiles
    slots: Read  # the table of each row's slot: its tile times the size of one, plus its place
    group: Expr  # of a tile; -1, or the number of groups, for rows that belong to none
    first: Read | None = None  # for keys: group g has the tiles from first[g + 1] up to first[g + 2]


def laid_out(selector: Selector, tile: str, place: str, size: int, maker: StageMaker) -> Layout:
    """Makes the tables for tiles of `size` rows. `tile` and `place` name their two indices."""
    if isinstance(selector, ByOffsets):
        return _in_place(selector, tile, place, size, maker)
    return _sorted(selector, tile, place, size, maker)


def _most_tiles(rows: Expr, runs: Expr, size: int) -> Expr:
    """The most tiles that any data could need. Each run of rows may leave its last tile with just one row."""
    return minimum((rows + runs * (size - 1)) // size, rows)


def _in_place(selector: ByOffsets, tile: str, place: str, size: int, maker: StageMaker) -> Layout:
    """Tiles for rows between offsets, which are cut into runs: a gap, then each group and the gap after it.

    Run 2 * g + 1 is group g. `cut` has each run's first row, and `first` its first tile.
    """
    (rows,), groups = selector.extents, selector.groups
    run, other, row, number = Var("run"), Var("other"), Var("row"), Var(tile)
    runs = span_of(run.name, groups * 2 + 1)
    cuts, others = span_of(run.name, runs.hi + 1), span_of(other.name, runs.hi)
    ends = (maker.with_safe_reads(end, [span_of(GROUP.name, groups)]) for end in (selector.lo, selector.hi))
    lo, hi = (substitute(end, {GROUP.name: (run - 1) // 2}) for end in ends)
    offset = select(equal(run % 2, 1), between(lo, 0, rows), between(hi, 0, rows))
    cut = maker.table("cut", [cuts], select(less(0, run), select(less(run, runs.hi), offset, rows), ZERO))
    length = maximum(at(cut, other + 1) - at(cut, other), 0)
    falls = less(at(cut, run), at(cut, maximum(run - 1, 0)))
    first = maker.table("first", [cuts], (length + (size - 1)) // size, sum_before(others, run), is_broken=falls)

    abut = maker.sizes.simplify(substitute(selector.lo, {GROUP.name: GROUP + 1})) is maker.sizes.simplify(selector.hi)
    tiles = span_of(tile, _most_tiles(rows, groups + 2 if abut else runs.hi, size))
    holds = all_of([at_most(at(first, other), number), less(number, at(first, other + 1))])

    def of_its_run(role: str, value: Expr) -> Read:
        return maker.table(role, [tiles], value, over("sum", others, where=holds))

    start = at(cut, other) + (number - at(first, other)) * size
    begin = between(of_its_run("start", start), 0, rows)
    count = between(of_its_run("count", minimum(at(cut, other + 1) - start, size)), 0, size)
    group = between(of_its_run("group", select(equal(other % 2, 1), other // 2, ZERO - 1)), -1, groups)
    here = begin + Var(place)
    layout = RowTiles(tiles, span_of(place, size), (here,), less(Var(place), count), less(0, count))
    slot = between(at(first, other) * size + row - at(cut, other), 0, tiles.hi * size - 1)
    reduction = over("max", others, where=at_most(at(cut, other), row))
    return Layout(layout, maker.table("slot", [span_of(row.name, rows)], slot, reduction, layout), group)


def _sorted(selector: ByKey, tile: str, place: str, size: int, maker: StageMaker) -> Layout:
    """Tiles for rows with keys, by a counting sort.

    Key g has bucket g + 1. All keys below 0 share the first bucket, and all beyond the groups share the last.
    """
    extents, rows = selector.extents, maker.sizes.simplify(product(selector.extents))
    bucket, other, row, number = Var("bucket"), Var("other"), Var("row"), Var(tile)
    others, every_row = span_of(other.name, selector.groups + 2), span_of(row.name, rows)
    key = maker.with_safe_reads(selector.key, [span_of(row_variable(n).name, x) for n, x in enumerate(extents)])
    key = between(at_rows(key, unflattened(row, extents)), -1, selector.groups) + 1
    counted = _Counting(maker.table("bucket", [every_row], Op("cast", (key,), I32)), rows, others.hi, maker)
    total, ends = counted.total(other), span_of(bucket.name, others.hi + 1)
    first = maker.table("first", [ends], (total + (size - 1)) // size, sum_before(others, bucket))

    indices = [span_of(f"row{position}", extent) for position, extent in enumerate(extents)]
    flat = sum((Var(x.name) * product(extents[position + 1 :]) for position, x in enumerate(indices)), start=ZERO)
    slot = at(first, counted.bucket(flat)) * size + counted.rank(flat)

    tiles, places = span_of(tile, _most_tiles(rows, others.hi, size)), span_of(place, size)
    holds = all_of([at_most(at(first, other), number), less(number, at(first, other + 1))])
    group = maker.table("group", [tiles], other, over("sum", others, where=holds))
    left = minimum(total - (number - at(first, other)) * size, size)
    count = between(maker.table("count", [tiles], left, over("sum", others, where=holds)), 0, size)

    # The tables of slots and of rows are each other's inverse, so one is read before it is made.
    found = Read(fresh(f"{maker.prefix}_row", maker.taken), (number * size + Var(place),), ONE.dtype)
    subscripts = tuple(unflattened(between(found, 0, rows - 1), extents))
    # One more tile is computed, so that a sum over the rows of an empty group finds numbers to multiply by 0.
    layout = RowTiles(tiles, places, subscripts, less(Var(place), count), at_most(number, at(first, others.hi)))
    slots = maker.table("slot", indices, slot, inverse=layout)
    lands = Op("eq", (at(slots, *unflattened(row, extents)), other), BOOL)
    maker.table("row", [span_of(other.name, tiles.hi * size)], row, over("max", every_row, where=lands))
    return Layout(layout, slots, between(group - 1, -1, selector.groups), first)


class _Counting:
    """Counts the rows of each bucket in chunks, which gives each row its rank among those of its bucket."""

    def __init__(self, buckets: Read, rows: Expr, count: Expr, maker: StageMaker) -> None:
        bucket, other, chunk = Var("bucket"), Var("other"), Var("chunk")
        self.buckets, self.rows, self.maker = buckets, rows, maker
        self.step = few if (few := as_int(rows)) and few <= _FEW else _COUNTED
        self.chunks, self.within = span_of(chunk.name, ceil_div(rows, self.step)), span_of(other.name, self.step)
        row, every_bucket = chunk * self.step + other, span_of(bucket.name, count)
        is_its = all_of([less(row, rows), equal(self.bucket(row), bucket)])
        self.counts = maker.count("counts", [self.chunks, every_bucket], self.within, is_its)
        self.before: Read | None = None  # a bucket's rows in the chunks before each one, if there are several
        if self.chunks.hi is not ONE:
            ends, earlier = span_of(chunk.name, self.chunks.hi + 1), span_of(other.name, self.chunks.hi)
            term = at(self.counts, other, bucket)
            self.before = maker.table("before", [ends, every_bucket], term, sum_before(earlier, chunk))

    def bucket(self, row: Expr) -> Expr:
        return Op("promote", (at(self.buckets, row),), I64)

    def total(self, bucket: Expr) -> Expr:
        return at(self.before, self.chunks.hi, bucket) if self.before else at(self.counts, 0, bucket)

    def rank(self, row: Expr) -> Expr:
        """Makes the table of ranks within chunks, and adds the earlier chunks' rows to that of this row."""
        place, other, start = Var("row"), Var(self.within.name), Var(self.chunks.name) * self.step
        own, its = (at(self.buckets, minimum(start + x, self.rows - 1)) for x in (place, other))
        ahead = over("sum", self.within, where=all_of([less(other, place), equal(own, its)]))
        ranks = self.maker.table("rank", [self.chunks, span_of(place.name, self.step)], ONE, ahead)
        earlier = at(self.before, row // self.step, self.bucket(row)) if self.before else ZERO
        return earlier + at(ranks, row // self.step, row % self.step)
