"""Accumulated members, whose terms are shared out among blocks or iterations: split-K, scatters and compute_with.

By atomics, one kernel fills the totals before, and another finishes them afterwards if they are not yet the result.
By parts, each part is stored, and a kernel merges them in a fixed order. It rescales those of an online reduction.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Map, Node, Reduce, SerialLoop, Sync, SyncKind, Tile, TileKernel
from nautilus.codegen.to_tiles.fallback import is_suspect, set_flag
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.instructions import WARP
from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.expr import (
    ONE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    less,
    product,
    select,
    substitute,
)
from nautilus.schedule.directives import Merge
from nautilus.schedule.plan.checked_sums import is_checked
from nautilus.schedule.plan.plan import Accumulated, Buffer, KernelPlan, LaunchConfig, Member, MemorySpace, Plan
from nautilus.schedule.problem import View
from nautilus.schedule.recurrences.forms import state_tensors
from nautilus.schedule.rewrite.computation import TOTAL, Accumulation, LinearForm, in_regions, regions_of, size_ranges
from nautilus.schedule.rewrite.online_reduce import RUNNING

_THREADS = 256  # of each of these kernels
_TYPICAL_PARTS = 64  # where their number follows a dynamic size
_MOST_RESULTS = 4 * _THREADS  # that one block takes: a vector of f32 for each thread
_DYNAMIC_BATCH = 4 * _MOST_RESULTS  # elements that a block loads at a time, where the number of parts is dynamic


def _merged_by(merge: Merge, kernel: KernelPlan) -> list[Member]:
    return [x for x in kernel.members if isinstance(x.write, Accumulated) and x.write.merge == merge]


def starting_kernels(kernel: KernelPlan, plan: Plan) -> Iterator[TileKernel]:
    """The kernels that must run before one that accumulates."""
    for member in _merged_by(Merge.ATOMIC, kernel):
        results = _OverResults(member, f"{member.name}.start", _MOST_RESULTS, TileTable(plan))
        total = total_in_memory(member, results.subscripts, results.tiles)
        yield results.kernel([Map(total, _reducer(member).start, results.axes, results.mask)])


def finishing_kernels(kernel: KernelPlan, plan: Plan) -> Iterator[TileKernel]:
    """The kernels that turn what one has accumulated into results."""
    for member in _merged_by(Merge.ATOMIC, kernel):
        if not _totals_are_results(member):
            results = _OverResults(member, f"{member.name}.finish", _MOST_RESULTS, TileTable(plan))
            yield results.kernel(results.finish(total_in_memory(member, results.subscripts, results.tiles)))
    for member in _merged_by(Merge.PARTS, kernel):
        yield _merge_kernel(member, plan)


def add_part(member: Member, part: Read, axes: tuple[Axis, ...], mask: Expr, tiles: TileTable) -> Node:
    """The step that takes a member's accumulator, which has some of the terms, to global memory."""
    assert isinstance(member.write, Accumulated)
    if member.write.merge == Merge.ATOMIC:
        total = total_in_memory(member, member.subscripts, tiles)
        return Reduce(total, _reducer(member).combine, part, axes, mask, is_atomic=True)
    number: Expr = ZERO
    for loop in member.write.parts:
        number = number * loop.extent + loop.var
    place = tiles.at(_parts(member, tiles.plan), [number, _flat(member.name, member.subscripts, tiles.plan)])
    return Map(place, part, axes, mask)


def total_in_memory(member: Member, subscripts: Sequence[Expr], tiles: TileTable) -> Read:
    """The element to which atomics add."""
    buffer = tiles.plan.buffer_of(member.name)
    if not _totals_are_results(member):
        dtype = _reducer(member).start.dtype.carrier
        buffer = replace(buffer, name=f"{member.name}.totals", dtype=dtype, view=View.dense(buffer.shape))
    return tiles.in_memory(buffer, subscripts, of=member.name)


def _written(name: str, plan: Plan) -> Buffer:
    """The part of a member's buffer that one launch writes: all of it, except in a loop around launches."""
    buffer, member = plan.buffer_of(name), plan.members[name]
    is_in_loop = plan.kernel_of(name).host_loops or name in state_tensors(plan.problem.algorithm)
    return replace(buffer, axes=member.stage.result_axes) if is_in_loop and not member.stage.linear_form else buffer


def _reducer(member: Member) -> Accumulation | LinearForm:
    assert member.stage.reducer is not None
    return member.stage.reducer


def _totals_are_results(member: Member) -> bool:
    reducer = _reducer(member)
    is_final = isinstance(reducer.finish, Var) and member.stage.storage == reducer.start.dtype.carrier
    return is_final and not is_checked(member)


class _OverResults:
    """Builds an elementwise kernel over a member's results, of which each block takes `each`."""

    def __init__(self, member: Member, name: str, each: int, tiles: TileTable, loops: str = "") -> None:
        self.member, self.name, self.tiles, self.plan = member, name, tiles, tiles.plan
        buffer, block, within = _written(member.name, self.plan), f"{loops or name}.block", f"{loops or name}.element"
        size = simplify(product(buffer.shape))
        self.grid, self.axes = ((block, ceil_div(size, each)),), (Axis(within, each),)
        self.element = rest = Var(block) * each + Var(within)
        indices: dict[str, Expr] = {}
        for axis, extent in reversed(list(zip(member.stage.result_axes, buffer.shape, strict=True))):
            indices[axis.name], rest = axis.lo + rest % extent, rest // extent
        self.reader = Member(member.stage, member.nest, indices=indices)
        self.subscripts = [indices[axis.name] for axis in member.stage.result_axes]
        tests = [simplify(less(self.element, size))]
        for axis, bounds in zip(member.stage.axes, member.bounds, strict=False):
            if axis != bounds:  # in a loop around launches, the last iteration may reach beyond the stage
                tests += [at_most(bounds.lo, indices[axis.name]), less(indices[axis.name], bounds.hi)]
        known = {within: (0, each - 1), block: (0, self.plan.ranges.bounds(ceil_div(size, each))[1] - 1)}
        self.mask = (self.plan.ranges | known).simplify(all_of(tests))

    def resolve(self, expr: Expr) -> Expr:
        return self.tiles.resolve(expr, self.reader, served=False)

    def finish(self, total: Read) -> list[Node]:
        """Writes the results, given their totals, and asks for the fallback if one is suspect."""
        member, value = self.member, substitute(self.resolve(_reducer(self.member).finish), {TOTAL: total})
        body: list[Node] = [Map(self.tiles.element(member.name, self.subscripts), value, self.axes, self.mask)]
        if self.plan.has_fallback and member.stage.reduction and is_checked(member):
            suspect = is_suspect(total, member.stage.reduction, self.resolve)
            body.append(set_flag(suspect, self.axes, self.mask, self.tiles))
        return body

    def kernel(self, body: Sequence[Node]) -> TileKernel:
        sizes, span = size_ranges(self.plan.problem.algorithm), self.member.stage.span
        return TileKernel(self.name, self.grid, self.tiles.tiles, tuple(body), LaunchConfig(_THREADS), sizes, span=span)


def _parts(member: Member, plan: Plan) -> Tile:
    """The workspace with a row for each part."""
    assert isinstance(member.write, Accumulated)
    return _rows(member, "parts", simplify(product(loop.extent for loop in member.write.parts)), plan)


def _overall(member: Member, plan: Plan) -> Tile:
    """The workspace with a running extreme's value over all its parts."""
    return _rows(member, "overall", ONE, plan)


def _rows(member: Member, role: str, count: Expr, plan: Plan) -> Tile:
    shape, dtype = (count, simplify(product(_written(member.name, plan).shape))), _reducer(member).start.dtype.carrier
    return Tile(f"{member.name}.{role}", dtype, shape, MemorySpace.GLOBAL, View.dense(shape))


def _flat(name: str, subscripts: Sequence[Expr], plan: Plan) -> Expr:
    """An element's position in a row of parts."""
    element: Expr = ZERO
    buffer = _written(name, plan)
    for subscript, axis, extent in zip(subscripts, buffer.axes, buffer.shape, strict=True):
        element = element * extent + subscript - axis.lo
    return element


class _MergeTiles(TileTable):
    """The tiles of a merge. There an extreme's BEFORE is its value in one part, and RUNNING its value over all."""

    def __init__(self, plan: Plan, part: Expr) -> None:
        super().__init__(plan)
        self.part = part  # the number of the part that is being merged

    def state(self, name: str, tensor: str, subscripts: Sequence[Expr]) -> Read:
        extreme, element = self.plan.members[tensor], _flat(tensor, subscripts, self.plan)
        if name == RUNNING:
            return self.at(_overall(extreme, self.plan), [ZERO, element])
        return self.at(_parts(extreme, self.plan), [self.part, element])


def _merge_kernel(member: Member, plan: Plan) -> TileKernel:
    """The kernel that combines a member's parts. It takes a dynamic number of them in rounds, a batch at a time."""
    reduction, parts = member.stage.reduction, _parts(member, plan)
    assert reduction is not None
    count, known_count = parts.shape[0], as_int(parts.shape[0])
    each = _results_per_block(as_int(parts.shape[1]), known_count or _TYPICAL_PARTS, plan)
    batch, rounds = Axis("$part", known_count or _DYNAMIC_BATCH // each), f"{parts.name}.round"
    tiles = _MergeTiles(plan, Var(batch.name) if known_count else Var(rounds) * batch.extent + Var(batch.name))
    results = _OverResults(member, f"{member.name}.merge", each, tiles, loops=parts.name)
    axes, mask, total = results.axes, results.mask, tiles.local(member.name, "total", parts.dtype, results.axes)
    term: Expr = tiles.at(parts, [tiles.part, results.element])
    if reduction.rescale:  # a result with no terms may lie outside the region of the extreme
        inside = in_regions(reduction.rescale, regions_of(plan.problem.algorithm))
        term = Op("mul", (term, results.resolve(select(inside, reduction.rescale, Const(1, term.dtype)))), term.dtype)
    inside = mask if known_count else all_of([mask, less(tiles.part, count)])
    some = Reduce(total, reduction.combine, term, (*axes, batch), inside)
    update = some if known_count else SerialLoop(rounds, ceil_div(count, batch.extent), (some,))
    merge = Sync(SyncKind.MERGE, reduction.combine, places=(total,))
    body = [Map(total, reduction.start, axes), update, merge, *results.finish(total)]
    if reduction.is_running:
        body.append(Map(tiles.at(_overall(member, plan), [ZERO, results.element]), total, axes, mask))
    return results.kernel(body)


def _results_per_block(results: int | None, parts: int, plan: Plan) -> int:
    """How many results a block merges. With many parts and few results, its threads share each result's parts."""
    if results is None:
        return _THREADS
    each = min(_MOST_RESULTS, 2 ** math.ceil(math.log2(max(results, 1))))
    while each > WARP and results // each < plan.problem.target.multiprocessors and each * parts > _MOST_RESULTS:
        each //= 2
    return each
