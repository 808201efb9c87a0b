"""Lists a plan's kernels in the Tile form, with those that start and finish accumulated members."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from nautilus.codegen.ir.tile import TileKernel
from nautilus.codegen.persistent_loops import with_common_blocks
from nautilus.codegen.to_tiles.accumulate import finishing_kernels, starting_kernels
from nautilus.codegen.to_tiles.dead_steps import without_dead_steps
from nautilus.codegen.to_tiles.fallback import reset_kernel, table_checks
from nautilus.codegen.to_tiles.members import MemberBuilder
from nautilus.codegen.to_tiles.repack_kernels import repack_kernels
from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.codegen.to_tiles.updates import in_place
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, substitute
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import KernelPlan, Plan
from nautilus.schedule.rewrite.computation import extent_of, size_ranges


def build_tiles(plan: Plan) -> list[TileKernel]:
    """The kernels of a plan, in the order of their launches."""
    return list(with_common_blocks(in_place(plan, _out_of_place)[0]))


def copied_updates(plan: Plan) -> dict[str, str]:
    """The updates that are computed into a workspace and then copied, each with the reason."""
    return in_place(plan, _out_of_place)[1] if plan.problem.algorithm.updates else {}


def _out_of_place(plan: Plan) -> Iterator[TileKernel]:
    """The kernels as they would be if each output had memory of its own."""
    if plan.has_fallback:
        yield reset_kernel(plan)
    yield from repack_kernels(plan, outputs=False)
    needed = filter(_has_results, plan.kernels.values())
    for (around, loop), group in groupby(needed, key=lambda kernel: (kernel.step_loops, kernel.launch_loop)):
        planned = list(group)
        kernels = _in_loop(planned, loop, plan) if loop else _each_whole(planned, plan)
        yield from (replace(kernel, host_loops=(*around, *kernel.host_loops)) for kernel in kernels)
    yield from repack_kernels(plan, outputs=True)
    if plan.has_fallback:
        yield from table_checks(plan)


def _has_results(kernel: KernelPlan) -> bool:
    is_empty = any(extent_of(axis) is ZERO for axis in kernel.root.stage.result_axes)
    return not is_empty or any(member.write for member in kernel.members if member.site)


def _each_whole(kernels: Iterable[KernelPlan], plan: Plan) -> Iterator[TileKernel]:
    for kernel in kernels:
        yield from (*starting_kernels(kernel, plan), *_launches(kernel, plan), *finishing_kernels(kernel, plan))


def _in_loop(kernels: list[KernelPlan], loop: Loop, plan: Plan) -> Iterator[TileKernel]:
    """Lists the kernels of a loop around launches. The one whose loop it is accumulates over all its iterations."""
    for owner in (kernel for kernel in kernels if kernel.root.name == loop.stage):
        yield from starting_kernels(owner, plan)
        for kernel in (*_each_whole((other for other in kernels if other is not owner), plan), *_launches(owner, plan)):
            sizes = {**kernel.sizes, loop.id: plan.ranges.intervals[loop.id]}
            yield replace(kernel, sizes=sizes, host_loops=owner.host_loops[-1:])
        yield from finishing_kernels(owner, plan)


def _launches(kernel: KernelPlan, plan: Plan) -> Iterator[TileKernel]:
    """Lists the kernel itself. If blocks share a scan, one with the same loops first finds each block's total."""
    if any(loop.level == Level.BLOCK for loop in kernel.root.scanned):
        without_siblings = tuple(member for member in kernel.members if not member.is_sibling)
        yield _kernel(replace(kernel, members=without_siblings), plan, only_totals=True)
    yield _kernel(kernel, plan, only_totals=False)


def _kernel(kernel: KernelPlan, plan: Plan, only_totals: bool) -> TileKernel:
    root, tiles = kernel.root, TileTable(plan, kernel)
    grid = [(loop.id, loop.extent) for loop in root.nest.bound_to(Level.BLOCK)]
    if kernel.config.cluster > 1:
        grid.append((kernel.rank, Const(kernel.config.cluster)))
    body = MemberBuilder(root, kernel, tiles, only_totals).body()
    name = f"{root.name}.totals" if only_totals else root.name
    sizes = size_ranges(plan.problem.algorithm)
    is_used = _is_used(kernel, {name for name, _ in grid} - {kernel.rank} | sizes.keys(), tiles)
    return without_dead_steps(
        TileKernel(name, tuple(grid), tiles.tiles, body, kernel.config, sizes, is_used=is_used, span=root.stage.span)
    )


def _is_used(kernel: KernelPlan, fixed: set[str], tiles: TileTable) -> Expr:
    """The condition that any result of a block is used, if that depends only on the `fixed` variables."""
    tests = {tiles.looked_up(substitute(x.stage.is_used, x.indices)) for x in kernel.members if x.write}
    return tests.pop() if len(tests) == 1 and all(test.free <= fixed for test in tests) else TRUE
