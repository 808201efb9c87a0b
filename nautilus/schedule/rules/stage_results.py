"""The rules for how results reach global memory: through shared memory, or by atomics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nautilus.instructions import BANK_BYTES, SWIZZLES, WARPGROUP, WIDEST_MATMUL, Via
from nautilus.lang.ir.dtypes import F64
from nautilus.lang.ir.expr import as_int
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import Level, Merge
from nautilus.schedule.plan.caches import stages_a_write
from nautilus.schedule.plan.copies import contiguous_axis, has_odd_rows, tma_obstacle
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.plan import Buffer, Member, Stored
from nautilus.schedule.plan.sites import path_to
from nautilus.schedule.plan.staged_writes import is_a_plain_tile
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.scan_scatter import depends_on_order, has_atomics
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.pick_mma import chained_matmuls
from nautilus.schedule.rules.stage_operands import LARGEST_UNASKED
from nautilus.schedule.schedule import Options, make, site_of, subject, with_options

_WIDTHS = (32, 64, 128)  # columns that leave at a time
_TERMS_FOR_OWN_TOTALS = 2  # with so many for each result, totals in shared memory save more atomics than they add


def staged_write(root: str, context: Context) -> Iterator[Directive]:
    """A cache through which a kernel's results leave, where one pays."""
    member, unit = context.planner.members[root], context.kernels[root].unit
    blocks = [loop for loop in member.nest.loops if loop.level == Level.BLOCK]
    loops = [loop for loop in member.nest.loops if loop.level != Level.CLUSTER or member.stage.scatter]
    cached_at = {site_of(d).stage for d in context.planner.directives[root] if d.name == "cache"}
    if not blocks or loops[: len(blocks)] != blocks or root in cached_at:
        return
    if member.stage.scatter:
        yield from _own_totals(member, blocks, context)
    elif context.kernels[root].stages_results and _has_whole_results(member, context):
        yield make(root, "cache", "shared", at=context.chunk_sites.get(root, blocks[-1].site))
    elif unit and unit.is_tensor_core and _has_whole_results(member, context):
        yield from _through_shared(member, blocks[-1], unit.reads_shared, context)
        if unit.reads_shared:
            yield from _others_through_shared(member, blocks[-1], context)


def _has_whole_results(root: Member, context: Context) -> bool:
    """Whether a block has final results, and not parts that other blocks add to."""
    in_cluster = (x for member in context.planner.members_of(root.name) for x in member.nest.bound_to(Level.CLUSTER))
    return isinstance(root.write, Stored) and not any(loop.reduces for loop in in_cluster)


def has_room_for_totals(scatter: str, context: Context) -> bool:
    """Whether all the results of a scatter fit in shared memory, even in the widest type."""
    results = math.prod(as_int(extent) or math.inf for extent in context.planner.buffers[scatter].shape)
    return results * F64.bytes <= LARGEST_UNASKED


def _own_totals(root: Member, blocks: list[Loop], context: Context) -> Iterator[Directive]:
    """Has a block add up a scatter in shared memory first, where it has many terms for each result."""
    results = context.planner.problem.likely_size(context.planner.buffers[root.name].shape)
    pays = _TERMS_FOR_OWN_TOTALS * results <= size_of(loop for loop in root.nest.loops if loop not in blocks)
    if has_room_for_totals(root.name, context) and context.chooser.decide(f"{root.name}.staged", pays):
        yield make(root.name, "cache", "shared", at=blocks[-1].site)


def _through_shared(root: Member, block: Loop, reads_shared: bool, context: Context) -> Iterator[Directive]:
    """Stages the results of tensor cores in shared memory, so that they leave in whole lines and not in short rows."""
    name, buffer = root.name, context.planner.buffers[root.name]
    region = context.planner.written_region(name, block.site)
    if len([part for part in region if part.extent > 1]) <= 1:
        return
    phases = context.phases_in(name)
    is_box = all(size_of(root.nest.digits_of(phase)) == context.extent((name, phase)) for phase in phases)
    is_box &= name not in context.planner.launch_loops or _tiles_fill_the_part(root, region, buffer)
    has_tma = reads_shared and Via.TMA in context.target_for(name).instructions
    by_tma = has_tma and is_box and tma_obstacle(buffer, region, writes=True) is None
    # A fragment's row of 16-bit results is half a sector. Without TMA, the cache takes the place of the operands.
    has_short_rows = not reads_shared and buffer.dtype.bytes < BANK_BYTES and chained_matmuls(name, context)[1] == 1
    pays = ((by_tma or has_short_rows) and not context.is_wide(name)) or _scatters_fragments(root, context)
    if not context.chooser.decide(f"{name}.staged", pays):
        return
    options: Options = {"via": (Via.TMA if by_tma else Via.LOAD).value}
    row, columns = region[-1].extent, context.kernels[name].columns
    # A warpgroup's thread has all the columns of its rows, so only those can leave in pieces with no exchange.
    is_along_columns = reads_shared and (not columns or root.stage.result_axes[-1].name in columns)
    widths = [width for width in _WIDTHS if width < row and row % width == 0 and is_along_columns and is_box]
    piece = SWIZZLES[1 if context.kernels[name].overlaps_epilogues else 0]  # bytes
    width = context.chooser.pick(f"{name}.width", [*widths, WIDEST_MATMUL], piece // buffer.dtype.bytes)
    if width in widths:  # two buffers, if that divides the pieces, and there is no third warpgroup to need the room
        buffers = 2 if context.kernels[name].threads <= 2 * WARPGROUP else 1
        options = {"depth": math.gcd(row // width, buffers), **options, "width": width}
    yield with_options(make(name, "cache", "shared", at=block.site), options)


def _tiles_fill_the_part(root: Member, tile: Sequence[Footprint], buffer: Buffer) -> bool:
    """Whether no tile reaches beyond the part of a buffer that one launch writes, into that of the next."""
    axes = zip(root.stage.result_axes, buffer.axes, tile, strict=True)
    return all(own == whole or (as_int(extent_of(own)) or 1) % part.extent == 0 for own, whole, part in axes)


def _others_through_shared(root: Member, block: Loop, context: Context) -> Iterator[Directive]:
    """Lets the other results of an epilogue leave as the root's do, such as the operand of an activation."""
    planner, tile = context.planner, context.planner.written_region(root.name, block.site)
    staged = next((d for d in planner.directives[root.name] if d.name == "cache" and stages_a_write(d, planner)), None)
    if staged is None:
        return
    for other in (x for x in planner.members_of(root.name) if x.site == block.site and x.region == tile):
        if other.is_sibling or not is_a_plain_tile(other, planner) or planner.find(other.name, "cache"):
            continue
        buffer, own = planner.buffer_of(other.name), planner.buffers[root.name]
        is_alike = buffer.dtype.bytes >= own.dtype.bytes and contiguous_axis(buffer) == contiguous_axis(own)
        suits = is_alike and tma_obstacle(buffer, tile, writes=True) is None
        if suits and context.chooser.decide(f"{other.name}.staged", True):
            yield replace(staged, subjects=make(other.name, "cache").subjects)


def _scatters_fragments(root: Member, context: Context) -> bool:
    """Whether a thread's two neighbouring results could not leave in one access, or the tile is a box of pixels."""
    buffer, columns = context.planner.buffers[root.name], context.kernels[root.name].columns
    axis = contiguous_axis(buffer)
    if axis is None or not columns or not context.kernels[root.name].unit:
        return False
    is_along = root.stage.result_axes[axis].name == columns[0]
    return not is_along or len(columns) > 1 or has_odd_rows(buffer)


def completed_sibling(directive: Directive, context: Context) -> Directive:
    """Adds `merge=atomic` to a user's `compute_with` inside a reduction's loop, where atomics are allowed.

    Without it, each chunk of that loop would write a partial result of its own.
    """
    site, planner = site_of(directive), context.planner
    reduction = planner.stages[subject(directive)].reduction
    if reduction is None or site.stage not in planner.members or context.in_loop_of(subject(directive)):
        return directive
    is_inside = any(loop.reduces and not loop.is_bound for loop in path_to(site, planner.members))
    is_allowed = has_atomics(reduction) and not (planner.problem.deterministic and depends_on_order(reduction))
    return with_options(directive, {"merge": Merge.ATOMIC.value}) if is_inside and is_allowed else directive
