"""A reduction loop bound to blocks: each block stores its part, and a second kernel merges them in a fixed order.

Each reduction that rolls in that loop has parts and a merge of its own. Parts are repaired as they are merged.
"""

import math
from collections.abc import Sequence

from nautilus.codegen.ir.tile import Axis, Loop, Map, Node, Reduce, Sync, Tile, TileKernel
from nautilus.codegen.to_tiles.accesses import TileTable
from nautilus.codegen.to_tiles.fallback import is_suspect, set_flag
from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.expr import ZERO, Const, Expr, Op, Read, Var, all_of, as_int, less, product, select, substitute
from nautilus.schedule.plan.checked_sums import is_checked
from nautilus.schedule.plan.plan import Buffer, LaunchConfig, Member, Plan
from nautilus.schedule.problem import View
from nautilus.schedule.rewrite.computation import TOTAL, PrefixScan, extent_of, in_regions, regions_of, size_ranges
from nautilus.schedule.rewrite.online_reduce import RUNNING
from nautilus.schedule.rewrite.scan_scatter import scan_loops

_THREADS = 256
_TYPICAL = 64  # parts, where their number follows a dynamic size
_MOST_SPAN = 4 * _THREADS  # results of one block


def _buffer(name: str, plan: Plan) -> Buffer:
    return plan.buffers.get(name) or plan.exports[name]


def _tile(name: str, suffix: str, plan: Plan) -> Tile:
    """`parts` has a row for each block that shares a result, and `overall`, for an extreme, has one row."""
    reduction, root = plan.stages[name].stage.reduction, plan.stages[plan.root_of(name)]
    assert reduction is not None
    count = product(loop.extent for loop in root.nest.bound_to("block") if loop.reduces and suffix == "parts")
    shape = (simplify(count), simplify(product(_buffer(name, plan).shape)))
    return Tile(f"{name}.{suffix}", reduction.start.dtype.carrier, shape, "global", View.dense(shape))


def _element(name: str, subscripts: Sequence[Expr], plan: Plan) -> Expr:
    element: Expr = ZERO
    buffer = _buffer(name, plan)
    for subscript, axis, extent in zip(subscripts, buffer.axes, buffer.shape, strict=True):
        element = element * extent + subscript - axis.lo
    return element


def partial_place(placed: Member, places: TileTable) -> Read:
    part: Expr = ZERO
    plan = places.plan
    for loop in plan.stages[plan.root_of(placed.name)].nest.bound_to("block"):
        part = part * loop.extent + loop.var if loop.reduces else part
    subscripts = [placed.indices[axis.name] for axis in placed.stage.axes]
    return places.at(_tile(placed.name, "parts", plan), [part, _element(placed.name, subscripts, plan)])


class _Merging(TileTable):
    """An extreme has moved from its value in one part to its value over all."""

    part: Expr = Var("$part")

    def state(self, name: str, tensor: str, subscripts: Sequence[Expr]) -> Read:
        suffix, row = ("overall", ZERO) if name == RUNNING else ("parts", self.part)
        return self.at(_tile(tensor, suffix, self.plan), [row, _element(tensor, subscripts, self.plan)])


def merge_kernel(placed: Member, plan: Plan) -> TileKernel:
    stage, parts, places = placed.stage, _tile(placed.name, "parts", plan), _Merging(plan, "")
    reduction, (count, size) = stage.reduction, parts.shape
    assert reduction is not None
    span = _span(as_int(size), as_int(count) or _TYPICAL, plan)
    block, within = (f"{parts.name}.{name}" for name in ("block", "element"))
    element, axes = Var(block) * span + Var(within), (Axis(within, span),)
    mask, indices, rest = simplify(less(element, size)), {}, element
    for axis, extent in reversed(list(zip(stage.axes, _buffer(stage.name, plan).shape, strict=True))):
        indices[axis.name], rest = axis.lo + rest % extent, rest // extent
    mask = (
        plan.ranges | {within: (0, span - 1), block: (0, plan.ranges.bounds(ceil_div(size, span))[1] - 1)}
    ).simplify(mask)
    reader = Member(stage, placed.nest, indices=indices)
    total = places.at(Tile(f"{stage.name}.total", parts.dtype, (Const(span),), "register"), [Var(within)])
    batch, rounds = as_int(count) or 4 * _MOST_SPAN // span, f"{parts.name}.round"
    inner = Axis("$part", batch)
    places.part = Var(inner.name) if as_int(count) else Var(rounds) * batch + Var(inner.name)
    term: Expr = places.at(parts, [places.part, element])
    if reduction.rescale:
        # A result with no terms may lie outside the region of the extreme.
        rescale = select(
            in_regions(reduction.rescale, regions_of(plan.problem.algorithm)), reduction.rescale, Const(1, term.dtype)
        )
        term = Op("mul", (term, places.resolve(rescale, reader, served=False)), term.dtype)
    update: Node = Reduce(total, reduction.combine, term, (*axes, inner), mask)
    if not as_int(count):
        some = Reduce(total, reduction.combine, term, (*axes, inner), all_of([mask, less(places.part, count)]))
        update = Loop(rounds, ceil_div(count, batch), (some,))
    subscripts, finish = (
        [indices[axis.name] for axis in stage.axes],
        places.resolve(reduction.finish, reader, served=False),
    )
    body = [Map(total, reduction.start, axes), update, Sync("merge", reduction.combine, places=(total,))]
    body.append(Map(places.element(stage.name, subscripts), substitute(finish, {TOTAL: total}), axes, mask))
    if plan.has_fallback and is_checked(placed):
        suspect = is_suspect(total, reduction, lambda factor: places.resolve(factor, reader, served=False))
        body.append(set_flag(suspect, axes, mask, places))
    if reduction.is_running:
        body.append(Map(places.at(_tile(stage.name, "overall", plan), [ZERO, element]), total, axes, mask))
    grid, sizes = ((block, ceil_div(size, span)),), size_ranges(plan.problem.algorithm)
    return TileKernel(
        f"{stage.name}.merge", grid, places.tiles, tuple(body), LaunchConfig(_THREADS), sizes, span=stage.span
    )


def _span(size: int | None, parts: int, plan: Plan) -> int:
    """With many parts and few results, the threads of a block share each result's parts."""
    if size is None:
        return _THREADS
    span = min(_MOST_SPAN, 2 ** math.ceil(math.log2(max(size, 1))))
    while span > 32 and size // span < plan.problem.target.multiprocessors and span * parts > 4 * _THREADS:
        span //= 2
    return span


def carried(
    body: list[Node], placed: Member, total: Read, axes: tuple[Axis, ...], only_totals: bool, places: TileTable
) -> list[Node]:
    """A scan's loops, with what its total starts from: the totals of the blocks before this one, if blocks share it."""
    linear_form, first, name = placed.stage.linear_form, scan_loops(placed)[0], placed.name
    assert isinstance(linear_form, PrefixScan)
    if first.level != "block":
        return [Map(total, linear_form.start, axes), *body]
    others = [axis for axis in placed.stage.axes if axis.name != linear_form.index]
    shape = (first.extent, *(simplify(extent_of(axis)) for axis in others))
    parts = Tile(f"{name}.parts", total.dtype.carrier, shape, "global", View.dense(shape))
    row = [placed.indices[axis.name] - axis.lo for axis in others]
    if only_totals:
        own = places.at(parts, [first.var, *row])
        merge = Sync("merge", linear_form.combine, places=(total,))
        return [Map(total, linear_form.start, axes), *body, merge, Map(own, total, axes, places.holds(own))]
    free, part = tuple(Axis(x.name, x.extent) for x in axes), Var(f"{name}.part")
    before, known = (
        places.whole(f"{name}.earlier", total.dtype, free),
        places.whole(f"{name}.first", total.dtype, free, "chip"),
    )
    theirs = places.at(parts, [part, *row])
    mask = all_of([less(first.var, part) if linear_form.is_backward else less(part, first.var), places.holds(theirs)])
    count = as_int(first.extent)
    update: Node = Reduce(before, linear_form.combine, theirs, (*free, Axis(part.name, count)) if count else free, mask)
    update = update if count else Loop(part.name, first.extent, (update,))
    merge = Sync("merge", linear_form.combine, places=(before,))
    return [
        Map(before, linear_form.start, free),
        update,
        merge,
        Map(known, before, free),
        Map(total, known, axes),
        *body,
    ]
