"""Writes updates over their inputs: straight from the kernels that compute them, where that loses no old value.

Any other update is *pending*: it is computed into a workspace, and one last kernel copies it to its place. For a patch
that is a copy of its values only.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Map, Node, TileKernel, expand, steps
from nautilus.codegen.to_tiles.aliasing import keeps_old_values, reads_tile, with_late_writes
from nautilus.codegen.to_tiles.dead_steps import without_dead_steps
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.instructions import VECTOR_BYTES, Via
from nautilus.lang.arith.simplify import Ranges, ceil_div, simplify
from nautilus.lang.ir.algorithm import Algorithm, Patch
from nautilus.lang.ir.expr import ONE, ZERO, Expr, Read, Var, all_of, replace_reads, substitute
from nautilus.lang.sema.guards import within
from nautilus.schedule.plan.checked_sums import needs_fallback
from nautilus.schedule.plan.plan import Buffer, LaunchConfig, Plan
from nautilus.schedule.plan.repack import memory_order
from nautilus.schedule.problem import View
from nautilus.schedule.rewrite.computation import size_ranges

PENDING = ".pending"  # ends the names of the workspaces
_THREADS, _POINTS = 256, 2048  # of a block that copies

Build = Callable[[Plan], Iterable[TileKernel]]


def unrepeatable(algorithm: Algorithm) -> frozenset[str]:
    """The updates that must wait until a fallback has run: it needs their old values, or may write other elements."""
    read = {name for stage in algorithm.stages for expr in stage.expressions for name in expr.tensors}
    updates = algorithm.updates.items()
    return frozenset(new for new, old in updates if old in read or _subscript_stages(algorithm, new))


def in_place(plan: Plan, build: Build) -> tuple[list[TileKernel], dict[str, str]]:
    """The kernels of a plan with its updates, and the reason for each update that is pending.

    Those in `plan.pending` stay in their workspaces, for `copy_kernels` to finish.
    """
    algorithm = plan.problem.algorithm
    if not algorithm.updates:
        return list(build(plan)), {}
    waiting = plan.pending | (unrepeatable(algorithm) if needs_fallback(plan) else frozenset())
    reasons = dict.fromkeys(sorted(waiting), "a checked sum may have the whole call computed again")
    while True:
        kernels = list(build(_with_workspaces(plan, reasons)))
        direct = {new: old for new, old in algorithm.updates.items() if new not in reasons}
        patches = [patch for patch in algorithm.patches if patch.name in direct]
        found = {patch.name: why for patch in patches if (why := _why_stored(patch, kernels, plan))}
        if not found:
            for patch in patches:
                kernels = [_redirected(kernel, patch, plan) for kernel in kernels]
            kernels = with_late_writes(kernels, direct)
            lost = (x for x, old in direct.items() if not keeps_old_values(kernels, x, old, _writes_once(x, plan)))
            found = {x: f"old values of {direct[x]} may be needed after they would be overwritten" for x in lost}
        if not found:
            return [*kernels, *copy_kernels(plan, reasons.keys() - plan.pending)], reasons
        reasons |= [next(iter(found.items()))]  # with that one out of the way, the others may need no copy


def _subscript_stages(algorithm: Algorithm, update: str) -> list[str]:
    """The stages that a patch's subscripts read."""
    patch = algorithm.patch_of(update)
    read = {name for subscript in patch.subscripts for name in subscript.tensors} if patch else ()
    return [stage.name for stage in algorithm.stages if stage.name in read]


def _indices(update: str, plan: Plan) -> list[Var]:
    stage = next(stage for stage in plan.problem.algorithm.stages if stage.name == update)
    return [Var(axis.name) for axis in stage.axes]


def _writes_once(update: str, plan: Plan) -> bool:
    """Whether no two points of an update write the same element."""
    patch = plan.problem.algorithm.patch_of(update)
    return patch is None or set(_indices(update, plan)) <= set(patch.subscripts)


# Patches that are written straight away.


def _why_stored(patch: Patch, kernels: Sequence[TileKernel], plan: Plan) -> str | None:
    """Why a patch's values must go through a workspace; None if they can go straight to their elements."""
    if _subscript_stages(plan.problem.algorithm, patch.name):
        return "its subscripts are computed first"
    if any(reads_tile(kernel, patch.name) for kernel in kernels):
        return "later stages read its values"
    writes = (step for kernel in kernels for step in steps(kernel.body) if step.target.tensor == patch.name)
    if plan.buffer_of(patch.name).of or any(not isinstance(step, Map) or step.via == Via.TMA for step in writes):
        return "its schedule needs its values side by side"
    return None


def _redirected(kernel: TileKernel, patch: Patch, plan: Plan) -> TileKernel:
    """The kernel with each store of a patch's value going to that value's element."""
    if patch.name not in kernel.tiles:
        return kernel
    tiles, ranges = TileTable(plan), kernel.ranges()

    def rule(node: Node) -> list[Node]:
        if not isinstance(node, Map) or node.target.tensor != patch.name:
            return [node]
        target, is_inside = _destination(patch.name, node.target.args, tiles, ranges)
        return [replace(node, target=target, mask=all_of([node.mask, is_inside]))]

    body = expand(kernel.body, rule)
    return without_dead_steps(replace(kernel, body=body, tiles={**kernel.tiles, **tiles.tiles}))


def _destination(update: str, point: Sequence[Expr], tiles: TileTable, ranges: Ranges) -> tuple[Read, Expr]:
    """The element of the user's array that gets an update's value at a point, and the condition that there is one."""
    plan, algorithm = tiles.plan, tiles.plan.problem.algorithm

    def in_memory(read: Read) -> Expr:
        return tiles.in_memory(_unpacked(plan.buffer_of(read.tensor)), read.args, read.dtype)

    array, subscripts = _unpacked(plan.buffers[algorithm.updates[update]]), point
    if patch := algorithm.patch_of(update):
        values = {index.name: value for index, value in zip(_indices(update, plan), point, strict=True)}
        subscripts = [ranges.simplify(replace_reads(substitute(x, values), in_memory)) for x in patch.subscripts]
    return tiles.in_memory(replace(array, name=update), subscripts), ranges.simplify(within(subscripts, array.shape))


def _unpacked(buffer: Buffer) -> Buffer:
    return buffer.of or buffer


# Pending updates.


def _with_workspaces(plan: Plan, pending: Collection[str]) -> Plan:
    """The plan with workspaces for some updates, and for the stages that have their subscripts."""
    algorithm = plan.problem.algorithm
    names = {*pending, *(name for update in algorithm.updates for name in _subscript_stages(algorithm, update))}

    def moved(name: str, buffer: Buffer) -> Buffer:
        if name not in names:
            return buffer
        workspace = replace(_workspace(_unpacked(buffer)), padded=())
        return replace(buffer, of=workspace) if buffer.of else workspace

    buffers, exports = ({name: moved(name, x) for name, x in group.items()} for group in (plan.buffers, plan.exports))
    return replace(plan, buffers=buffers, exports=exports)


def _workspace(array: Buffer) -> Buffer:
    """A buffer with the array's order of axes, and rows that are as well aligned, so that its schedule serves."""
    shape, order = list(array.shape), [axis for axis in memory_order(array) if array.shape[axis] is not ONE]
    if len(order) > 1 and array.view.strides[order[-2]] is not shape[order[-1]]:
        unit = VECTOR_BYTES // array.dtype.bytes
        shape[order[-1]] = simplify(ceil_div(shape[order[-1]], unit) * unit)
    strides = dict(zip(order, View.dense(tuple(shape[axis] for axis in order)).strides, strict=True))
    view = View(tuple(strides.get(axis, ONE) for axis in range(len(shape)))).without_unit_axes(shape)
    return replace(array, name=array.name + PENDING, view=view, padded=tuple(shape))


def copy_kernels(plan: Plan, pending: Collection[str]) -> Iterator[TileKernel]:
    """The kernels that copy pending updates to their places."""
    for update in (name for name in plan.problem.algorithm.updates if name in pending):
        source = _workspace(_unpacked(plan.buffer_of(update)))
        if ZERO not in source.shape:
            yield _copy_kernel(update, source, _with_workspaces(plan, ()))


def _copy_kernel(update: str, source: Buffer, plan: Plan) -> TileKernel:
    name, sizes, room = f"{update}.update", size_ranges(plan.problem.algorithm), _POINTS
    ranges, tiles = Ranges(sizes), TileTable(plan)
    grid, axes, point = list[tuple[str, Expr]](), list[Axis](), dict[int, Expr]()
    for at in reversed(memory_order(source)):
        extent = min(room, 1 << (plan.problem.likely(source.shape[at]) - 1).bit_length())
        block, within_block, count = f"{name}.{at}", f"{name}.i{at}", ceil_div(source.shape[at], extent)
        ranges |= {block: (0, max(ranges.bounds(count)[1] - 1, 0)), within_block: (0, extent - 1)}
        grid, axes, room = [(block, count), *grid], [Axis(within_block, extent), *axes], room // extent
        point[at] = ranges.simplify(Var(block) * extent + Var(within_block))
    subscripts = [point[at] for at in sorted(point)]
    target, is_inside = _destination(update, subscripts, tiles, ranges)
    mask = all_of([ranges.simplify(within(subscripts, source.shape)), is_inside])
    body = (Map(target, tiles.in_memory(source, subscripts), tuple(axes), mask),)
    return TileKernel(name, tuple(grid), tiles.tiles, body, LaunchConfig(_THREADS), sizes)
