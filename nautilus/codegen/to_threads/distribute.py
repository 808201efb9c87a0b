"""Lowers a kernel from tiles to threads: the grid, the roles, and each step as the loops of one thread."""

from collections.abc import Iterator, Sequence

from nautilus.codegen.ir.layout import THREAD, pinned
from nautilus.codegen.ir.thread import (
    Address,
    Array,
    Call,
    Comment,
    Declare,
    For,
    Function,
    If,
    Let,
    Name,
    Statement,
    when,
)
from nautilus.codegen.ir.tile import (
    Body,
    Reduce,
    Scan,
    SerialLoop,
    Shuffle,
    Sort,
    Step,
    Sync,
    SyncKind,
    TileKernel,
    Uniform,
    sources,
    tiles_written,
)
from nautilus.codegen.module import Argument, Pointer, Scalar, Workspace
from nautilus.codegen.passes.resources import LOADER_REGISTERS, Resources
from nautilus.codegen.persistent_loops import persistent_loop
from nautilus.codegen.to_threads.element_loops import uniform, walk_elements
from nautilus.codegen.to_threads.frame import ThreadFrame
from nautilus.codegen.to_threads.mma_issue import issue_matmul
from nautilus.codegen.to_threads.scan import scan_tile
from nautilus.codegen.to_threads.shuffle import shuffle_tile
from nautilus.codegen.to_threads.sort import sort_tile
from nautilus.codegen.to_threads.sync import end_rings, end_turns, start_rings, start_turns, synchronize
from nautilus.codegen.to_threads.tma import copy_boxes
from nautilus.instructions import Via
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.dtypes import I32, I64
from nautilus.lang.ir.expr import Const, Expr, Op, Var, as_int, equal, less, maximum, minimum, product, substitute
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.schedule.problem import Problem

BLOCK, TASK = Var("$block"), Var("$task")
_GRID = Var("$grid")
_MOST_RESIDENT = 1 << 16  # blocks; more than any GPU holds at once


def distribute(kernel: TileKernel, resources: Resources, problem: Problem) -> Function:
    """Returns the code of one thread of a kernel, with its parameters and its launch's shape."""
    frame, algorithm, config = ThreadFrame(kernel, resources), problem.algorithm, kernel.config
    blocks = resources.tasks
    if config.persistent:
        resident = problem.target.multiprocessors * config.occupancy
        blocks = Ranges(kernel.sizes).simplify(minimum(blocks, resident - resident % config.cluster))
    in_persistent_loop = persistent_loop(kernel.host_loops)  # then its grid is that of the whole loop
    most = _MOST_RESIDENT if in_persistent_loop else Ranges(kernel.sizes).bounds(resources.tasks)[1]
    frame.note({BLOCK.name: (0, max(min(most, problem.target.blocks_per_grid), 1) - 1)})
    declarations, workspaces = _private_tiles(frame, blocks)
    setup = start_rings(frame)
    body = [*declarations, *_over_grid(_scope(kernel.body, frame), frame, _GRID if in_persistent_loop else blocks)]
    if config.turns:
        body = [*start_turns(frame), *body, *end_turns(frame)]
    if kernel.drains:
        body += synchronize(Sync(SyncKind.STORE_WAIT), frame)
    if kernel.rings:
        loader = [*_scope(kernel.preload, frame), *_over_grid(_scope(kernel.loader, frame), frame, blocks)]
        body = _with_loader(body, loader, frame)
    numbers = [Let(THREAD.name, Op("threadIdx.x", (), I64)), Let(BLOCK.name, Op("blockIdx.x", (), I64))]
    if in_persistent_loop:
        frame.note({_GRID.name: (1, _MOST_RESIDENT)})
        numbers.append(Let(_GRID.name, Op("gridDim.x", (), I64)))
    facts = [] if kernel.rings else [Call("assume", (less(THREAD, resources.threads),))]
    digits = [Let(name, value) for name, value in sorted(frame.thread_digits.items())]
    shared = [Declare(array) for array in frame.arrays.values() if array.space == "shared"]
    workspaces += _global_workspaces(kernel, problem)
    return Function(
        f"{algorithm.name}.{kernel.name}",
        _parameters(frame, problem),
        frozenset(tiles_written(kernel.body) | {space.name for space in workspaces if space.name not in kernel.tiles}),
        frame.arrays,
        (*numbers, *facts, *digits, *shared, *setup, *body),
        frame.intervals,
        blocks,
        resources.threads,
        config.occupancy,
        resources.shared_bytes,
        tuple(workspaces),
        kernel.span,
        config.cluster,
        kernel.host_loops,
    )


def _global_workspaces(kernel: TileKernel, problem: Problem) -> Iterator[Workspace]:
    """The kernel's tensors in global memory that are neither inputs nor outputs."""
    users = {tensor.name for tensor in (*problem.algorithm.inputs, *problem.algorithm.outputs)}
    for tensor in (x for x in kernel.tiles.values() if x.space == MemorySpace.GLOBAL and x.name not in users):
        size = product(maximum(extent, 0) for extent in tensor.shape) * tensor.dtype.bytes
        yield Workspace(tensor.name, Ranges(kernel.sizes).simplify(size))


def _parameters(frame: ThreadFrame, problem: Problem) -> tuple[tuple[str, Argument], ...]:
    """All that the kernel could need: tensor maps, pointers, scalars and dynamic sizes. `prune` drops the unused."""
    return (
        *((name, wanted) for wanted, name in frame.maps.items()),
        *((array.name, Pointer(array.name)) for array in frame.arrays.values() if array.space == "global"),
        *((scalar.name, Scalar(scalar.name, scalar.dtype.carrier)) for scalar in problem.algorithm.scalars),
        *((size, Scalar(size, I32)) for size in frame.kernel.sizes),
    )


def _private_tiles(frame: ThreadFrame, blocks: Expr) -> tuple[list[Statement], list[Workspace]]:
    """Declares each thread's arrays. One that is too large for the stack gets a part of a workspace."""
    declarations: list[Statement] = []
    workspaces = []
    for array in list(frame.arrays.values()):
        if array.space == "private":
            declarations.append(Declare(array))
        elif array.space == "spilled":
            name, simplify = f"{array.name}.all", frame.ranges().simplify
            frame.arrays[name] = Array(name, array.dtype, "global")
            workspaces.append(Workspace(name, simplify(blocks * (frame.threads * array.size * array.dtype.bytes))))
            declarations.append(Declare(array, Address(name, simplify((BLOCK * frame.threads + THREAD) * array.size))))
    return declarations, workspaces


def _scope(body: Body, frame: ThreadFrame) -> list[Statement]:
    result: list[Statement] = []
    for node in body:
        if isinstance(node, Sync):
            result += synchronize(node, frame)
        elif isinstance(node, Uniform):
            own = {node.axes[digit.axis].name: frame.digit(digit) for digit in pinned(node.axes)}
            result.append(Let(node.name, uniform(substitute(node.value, own), frame, own.values())))
        elif isinstance(node, SerialLoop):
            result.append(For(node.name, node.extent, tuple(_scope(node.body, frame)), node.unroll))
        elif statements := _step(node, frame):
            result += [Comment(_summary(node)), *statements]
    return result


def _step(step: Step, frame: ThreadFrame) -> list[Statement]:
    if isinstance(step, Reduce) and step.mma:
        return issue_matmul(step, frame)
    if isinstance(step, Shuffle):
        return shuffle_tile(step, frame)
    if isinstance(step, Sort):
        return sort_tile(step, frame)
    if isinstance(step, Scan):
        return scan_tile(step, frame)
    return copy_boxes(step, frame) if step.via == Via.TMA else walk_elements(step, frame)


def _summary(step: Step) -> str:
    names = ", ".join(dict.fromkeys(read.tensor for read in sources(step)))
    action = f"{step.combine} over" if isinstance(step, Reduce) else "from"
    return f"{step.target.tensor}: {action} {names}" if names else f"{step.target.tensor}: fill"


def _over_grid(body: Sequence[Statement], frame: ThreadFrame, blocks: Expr) -> list[Statement]:
    """Runs a body for the block's point of the grid, or for all the points of a persistent block."""
    kernel, tasks = frame.kernel, frame.resources.tasks
    body = when(uniform(kernel.is_used, frame), *body)
    if not kernel.config.persistent:
        return [*_place_in_grid(BLOCK, frame), *body]
    frame.note({TASK.name: (0, max(Ranges(kernel.sizes).bounds(tasks)[1] - 1, 0))})
    return [For(TASK.name, tasks, (*_place_in_grid(TASK, frame), *body), start=BLOCK, step=blocks)]


def _place_in_grid(task: Var, frame: ThreadFrame) -> Iterator[Statement]:
    """Gives each loop of the grid its value. The last varies fastest.

    A grouped loop moves, a few of its values at a time, inside all faster ones (a grid swizzle).
    """
    grid, group = frame.kernel.grid, frame.kernel.config.group
    simplify = Ranges({**frame.kernel.sizes, task.name: frame.intervals[task.name]}).simplify
    rest: Expr = task
    if (cluster := frame.kernel.config.cluster) > 1:  # its blocks are neighbours, whatever is grouped
        yield Let(grid[-1][0], simplify(task % cluster))
        grid, rest = grid[:-1], task // cluster
    for at, (name, extent) in enumerate(grid):
        faster = product(extent for _, extent in grid[at + 1 :])
        if group and name == group[0]:
            count, size = group[1], as_int(extent)
            first, within = rest // (faster * count) * count, rest % (faster * count)
            rows = Const(count) if size is not None and size % count == 0 else minimum(extent - first, count)
            value, rest = first + within % rows, within // rows
        else:
            value, rest = rest // faster, rest % faster
        yield Let(name, simplify(value))


def _with_loader(workers: Sequence[Statement], loader: Sequence[Statement], frame: ThreadFrame) -> list[Statement]:
    """Branches between the threads that compute and the one that loads, and moves registers to the former."""
    resources = frame.resources
    fetches = [Call("tma_prefetch", (Name(name),)) for name in frame.maps.values()]
    # The loader's other threads have left by its end, and so count as arrived.
    loading = when(equal(THREAD, frame.threads), *fetches, *loader, *end_rings(frame))
    workers = [*workers, *end_rings(frame)]
    if resources.worker_registers > resources.registers:
        workers = [Call("claim_registers", parameters=(resources.worker_registers,)), *workers]
        loading = [Call("release_registers", parameters=(LOADER_REGISTERS,)), *loading]
    return [If(less(THREAD, frame.threads), (Comment("the workers"), *workers), (Comment("the loader"), *loading))]
