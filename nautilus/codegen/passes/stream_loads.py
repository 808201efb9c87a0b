"""Marks the inputs that a reduction reads once, so that L2 evicts their lines first.

They then replace each other there, and not the results of earlier kernels, which would have to be written back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Body, Map, Reduce, SerialLoop, Step, TileKernel, sources, tiles_read, tiles_written
from nautilus.instructions import Via
from nautilus.lang.ir.expr import Read, as_int
from nautilus.schedule.problem import Problem

_SMALLEST, _LARGEST = 1 / 8, 3  # times the size of L2. A smaller input evicts little, and a larger one all in any case
_READ_FOR_EACH_WRITTEN = 8  # bytes; with fewer, the kernel's own results fill L2


def stream_loads(kernels: Sequence[TileKernel], problem: Problem) -> list[TileKernel]:
    """Marks, in each of a program's kernels, the inputs that it alone reads, and that only once."""
    result = []
    for kernel in kernels:
        others = {name for other in kernels if other is not kernel for name in tiles_read(other.body)}
        names = [name for name in _read_once(kernel) if name not in others and _gains(name, kernel, problem)]
        result.append(kernel.with_tiles(replace(kernel.tiles[name], is_streamed=True) for name in names))
    return result


def _gains(name: str, kernel: TileKernel, problem: Problem) -> bool:
    """Whether streaming pays for an input: it is about the size of L2, and far larger than the kernel's results."""

    def size(tensor: str) -> int:
        tile = kernel.tiles[tensor]
        return problem.likely_size(tile.shape) * tile.dtype.bytes if tile.view else 0

    written = tiles_written(kernel.body)
    is_near_l2 = _SMALLEST <= size(name) / problem.target.l2_bytes <= _LARGEST
    return is_near_l2 and name not in written and size(name) >= _READ_FOR_EACH_WRITTEN * sum(map(size, written))


def _read_once(kernel: TileKernel) -> Iterator[str]:
    """The tensors that threads load by a single access, which is another element at each point of the kernel."""
    grid = frozenset(name for name, extent in kernel.grid if as_int(extent) != 1)
    found: dict[str, list[bool]] = {}
    for step, loops in _steps_in_loops(kernel.body, grid):
        indices = loops | {axis.name for axis in step.axes if axis.extent > 1}
        for read in sources(step):
            found.setdefault(read.tensor, []).append(step.via in (None, Via.LOAD) and _is_one_to_one(read, indices))
    return (name for name, accesses in found.items() if accesses == [True] and not kernel.host_loops)


def _is_one_to_one(read: Read, indices: frozenset[str]) -> bool:
    return indices <= read.free and not any(subscript.tensors for subscript in read.args)


def _steps_in_loops(body: Body, loops: frozenset[str]) -> Iterator[tuple[Step, frozenset[str]]]:
    for node in body:
        if isinstance(node, SerialLoop):
            yield from _steps_in_loops(node.body, loops if as_int(node.extent) == 1 else loops | {node.name})
        elif isinstance(node, Map | Reduce):
            yield node, loops
