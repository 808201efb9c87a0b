"""Decides whether kernels may write an update `X'` straight over `X`: only if each old value is read before it is lost.

No kernel may read `X` after one has begun to write `X'`. Within a kernel, what one block or iteration reads, no other
may write; and the read must stand before the write, so that a barrier can order the two (passes/update_barriers.py).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.codegen.ir.old_values import Hazard, hazards, placed_steps
from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Node,
    SerialLoop,
    Tile,
    TileKernel,
    Uniform,
    expand,
    tiles_read,
    tiles_written,
    walk,
)
from nautilus.instructions import Via
from nautilus.lang.arith.prover import Givens, Prover
from nautilus.lang.ir.expr import Const, Expr, Read, Var, at_most, conjuncts, equal, less, substitute
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.plan import MemorySpace

_MOST_HELD = 64  # results that a thread keeps in registers while the others read
_UNBOUNDED = 2**62  # an end of an interval beyond this says nothing


def reads_tile(kernel: TileKernel, name: str) -> bool:
    return name in tiles_read(kernel.body) or any(name in node.value.tensors for node in _uniforms(kernel))


def _uniforms(kernel: TileKernel) -> list[Uniform]:
    return [node for node in walk(kernel.body) if isinstance(node, Uniform)]


def with_late_writes(kernels: Sequence[TileKernel], updates: Mapping[str, str]) -> list[TileKernel]:
    """Moves the writes of updates past the reads of old values, as far as nothing else depends on their order."""
    kernels = [_with_held_results(kernel, updates) for kernel in kernels]
    kernels = [replace(kernel, body=_stores_last(kernel.body, kernel, updates)) for kernel in kernels]
    if any(kernel.host_loops for kernel in kernels):
        return kernels
    for new, old in updates.items():
        last = max((at for at, kernel in enumerate(kernels) if reads_tile(kernel, old)), default=-1)
        early, late = list[TileKernel](), list[TileKernel]()
        for kernel in kernels[: last + 1]:
            waits = new in tiles_written(kernel.body) or any(_must_follow(kernel, other, updates) for other in late)
            (late if waits else early).append(kernel)
        kernels = [*early, *late, *kernels[last + 1 :]]
    return kernels


def _with_held_results(kernel: TileKernel, updates: Mapping[str, str]) -> TileKernel:
    """Splits each step that reads other elements than it writes, as `X[i, j] / X[i, 0]` does: reads go first."""
    found = (hazard for new, old in updates.items() for hazard in hazards(kernel, new, old))
    mixed = {x.writer.step for x in found if x.reader.path == x.writer.path and not x.is_pointwise}
    tiles = dict(kernel.tiles)

    def rule(step: Node) -> list[Node]:
        if not isinstance(step, Map) or step not in mixed:
            return [step]
        if math.prod(axis.extent for axis in step.axes) > _MOST_HELD * kernel.config.threads:
            return [step]
        name, shape = fresh(f"{step.target.tensor}.held", tiles), tuple(Const(axis.extent) for axis in step.axes)
        tiles[name] = Tile(name, step.value.dtype.carrier, shape, MemorySpace.CHIP, tensor=step.target.tensor)
        held = Read(name, tuple(Var(axis.name) for axis in step.axes), step.value.dtype)
        return [replace(step, target=held), replace(step, value=held)]

    return replace(kernel, body=expand(kernel.body, rule), tiles=tiles)


def _must_follow(later: TileKernel, earlier: TileKernel, updates: Mapping[str, str]) -> bool:
    shared = {name for name, tile in later.tiles.items() if tile.space == MemorySpace.GLOBAL} & earlier.tiles.keys()
    written = tiles_written(later.body)
    overwrites = any(new in written and reads_tile(earlier, old) for new, old in updates.items())
    return overwrites or not shared.isdisjoint(written | tiles_written(earlier.body))


def _stores_last(body: Body, kernel: TileKernel, updates: Mapping[str, str]) -> Body:
    """Moves each store of finished results to the end of its body. That also lets all the loads start at once."""

    def can_wait(at: int, node: Node) -> bool:
        if not isinstance(node, Map) or node.via or node.target.tensor not in updates:
            return False
        if not isinstance(node.value, Read) or kernel.tiles[node.value.tensor].space != MemorySpace.CHIP:
            return False
        return node.value.tensor not in tiles_written(body[at + 1 :])

    nodes = [replace(x, body=_stores_last(x.body, kernel, updates)) if isinstance(x, SerialLoop) else x for x in body]
    return tuple(node for _, node in sorted(enumerate(nodes), key=lambda pair: can_wait(*pair)))


def keeps_old_values(kernels: Sequence[TileKernel], new: str, old: str, writes_once: bool) -> bool:
    """Whether every read of `old` gets the old value. Without `writes_once`, several points may write one element."""
    first = next((at for at, kernel in enumerate(kernels) if new in tiles_written(kernel.body)), None)
    if first is None:
        return True
    writer = kernels[first]
    repeated = (kernel for kernel in kernels if writer.host_loops and kernel.host_loops[:1] == writer.host_loops[:1])
    if any(reads_tile(kernel, old) for kernel in (*kernels[first + 1 :], *repeated)):
        return False
    if not reads_tile(writer, old):
        return True
    if not writes_once or any(old in node.value.tensors for node in _uniforms(writer)):
        return False
    return all(_is_ordered(hazard, writer) for hazard in hazards(writer, new, old))


def _is_ordered(hazard: Hazard, kernel: TileKernel) -> bool:
    """Whether a read is sure to get its element before the write replaces it, or the two never meet."""
    if hazard.reader.path == hazard.writer.path and hazard.is_pointwise:
        return True
    are_in_step = not hazard.loops or not any(node.axes for node in _uniforms(kernel))  # as a barrier needs
    can_be_ordered = are_in_step and _is_read_first(hazard, kernel)
    if can_be_ordered and hazard.is_pointwise:
        return True
    prover, others = _meeting(hazard, kernel)
    if not can_be_ordered:
        return not prover.allows()
    shared = [*(name for name, _ in kernel.grid), *(loop.name for loop in hazard.loops)]
    return not any(prover.allows(less(Var(x), others[x])) or prover.allows(less(others[x], Var(x))) for x in shared)


def _is_read_first(hazard: Hazard, kernel: TileKernel) -> bool:
    """Whether the read is done where the write stands. A copy that runs ahead is done only once its tile is used."""
    reader, written_at = hazard.reader, hazard.writer.path
    if reader.step.via in (None, Via.LOAD) and not (isinstance(reader.step, Map) and reader.step.depth > 1):
        return reader.path < written_at
    users = (x for x in placed_steps(kernel.body) if reader.step.target.tensor in tiles_read([x.step]))
    return reader.path < written_at and all(user.path <= written_at for user in users)


def _meeting(hazard: Hazard, kernel: TileKernel) -> tuple[Prover, dict[str, Expr]]:
    """A prover that assumes the read and the write touch one element, and the writer's copy of each variable."""
    reader, writer, intervals = hazard.reader, hazard.writer, kernel.ranges().intervals
    others: dict[str, Expr] = {name: Var(f"{name} writing") for name in intervals if name not in kernel.sizes}
    loops = {*(name for name, _ in kernel.grid), *(loop.name for loop in hazard.loops)}
    used = hazard.read.free | writer.step.target.free | loops
    bounds = [test for name in others if name in used for test in _between(Var(name), *intervals[name])]
    theirs = [*bounds, *conjuncts(writer.step.mask)]
    pairs = zip(hazard.read.args, writer.step.target.args, strict=True)
    tests = [
        *bounds,
        *(less(Var(axis.name), axis.extent) for axis in reader.step.axes),
        *hazard.conditions,
        *(substitute(test, others) for test in theirs),
        *(equal(ours, substitute(its, others)) for ours, its in pairs),
    ]
    return Prover(Givens(frozenset(kernel.sizes), (), ()), [test for test in tests if not test.tensors]), others


def _between(variable: Expr, least: float, most: float) -> list[Expr]:
    ends = [at_most(int(least), variable)] if abs(least) < _UNBOUNDED else []
    return [*ends, less(variable, int(most) + 1)] if abs(most) < _UNBOUNDED else ends
