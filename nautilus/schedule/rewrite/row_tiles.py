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
    bucket, other, chunk, row, number = Var("bucket"), Var("other"), Var("chunk"), Var("row"), Var(tile)
    buckets, every_row = span_of(bucket.name, selector.groups + 2), span_of(row.name, rows)
    others, step = span_of(other.name, buckets.hi), as_int(rows) or _FEW + 1
    step = step if step <= _FEW else _COUNTED
    key = maker.with_safe_reads(selector.key, [span_of(row_variable(n).name, x) for n, x in enumerate(extents)])
    key = between(at_rows(key, unflattened(row, extents)), -1, selector.groups) + 1
    key = Op("promote", (maker.table("bucket", [every_row], Op("cast", (key,), I32)),), I64)

    # A row's rank in its bucket is the count of the chunks before its own, and of the rows before it there.
    chunks, within = span_of(chunk.name, ceil_div(rows, step)), span_of(other.name, step)
    is_its = all_of(
        [less(chunk * step + other, rows), equal(substitute(key, {row.name: chunk * step + other}), bucket)]
    )
    counts = maker.count("counts", [chunks, buckets], within, is_its)
    before = at(counts, 0, bucket)
    if chunks.hi is not ONE:
        ends, earlier = span_of(chunk.name, chunks.hi + 1), span_of(other.name, chunks.hi)
        before = maker.table("before", [ends, buckets], at(counts, other, bucket), sum_before(earlier, chunk))
    total = at(before, ZERO if chunks.hi is ONE else chunks.hi, other)
    ends = span_of(bucket.name, buckets.hi + 1)
    first = maker.table("first", [ends], (total + (size - 1)) // size, sum_before(others, bucket))

    indices = [span_of(f"row{position}", extent) for position, extent in enumerate(extents)]
    flat = sum((Var(x.name) * product(extents[position + 1 :]) for position, x in enumerate(indices)), start=ZERO)
    own, its = (substitute(key.args[0], {row.name: minimum(chunk * step + x, rows - 1)}) for x in (row, other))
    ahead = over("sum", within, where=all_of([less(other, row), equal(own, its)]))
    rank = at(maker.table("rank", [chunks, span_of(row.name, step)], ONE, ahead), flat // step, flat % step)
    its_bucket = substitute(key, {row.name: flat})
    slot = at(first, its_bucket) * size + (ZERO if chunks.hi is ONE else at(before, flat // step, its_bucket)) + rank

    tiles, places = span_of(tile, _most_tiles(rows, buckets.hi, size)), span_of(place, size)
    holds = all_of([at_most(at(first, other), number), less(number, at(first, other + 1))])
    group = maker.table("group", [tiles], other, over("sum", others, where=holds))
    left = minimum(total - (number - at(first, other)) * size, size)
    count = between(maker.table("count", [tiles], left, over("sum", others, where=holds)), 0, size)
    found = Read(maker.name(f"{maker.prefix}_row"), (number * size + Var(place),), ONE.dtype)
    subscripts = tuple(unflattened(between(found, 0, rows - 1), extents))
    # One more tile is computed, so that a sum over the rows of an empty group finds numbers to multiply by 0.
    layout = RowTiles(tiles, places, subscripts, less(Var(place), count), at_most(number, at(first, buckets.hi)))
    slots = maker.table("slot", indices, slot, inverse=layout)
    maker.taken.remove(found.tensor)
    lands = Op("eq", (at(slots, *unflattened(row, extents)), other), BOOL)
    maker.table("row", [span_of(other.name, tiles.hi * size)], row, over("max", every_row, where=lands))
    return Layout(layout, slots, between(group - 1, -1, selector.groups), first)
