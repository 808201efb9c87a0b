"""Waits for asynchronous matmuls, each just before the first node that depends on one.

That is a node that touches its accumulator, overwrites an operand, or releases a slot that it reads. Where the only
such nodes in a loop are releases, the wait moves into the next iteration, so that the tensor cores never run dry.
"""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Node,
    Reduce,
    SerialLoop,
    Sync,
    SyncKind,
    TileKernel,
    Uniform,
    continues_matmul,
    is_async_mma,
    is_sync,
    sources,
    steps,
    tiles_read,
    tiles_touched,
    tiles_written,
)
from nautilus.lang.ir.expr import Const, Var, less
from nautilus.schedule.plan.plan import MemorySpace

_ON_RINGS = SyncKind.CONSUMER_WAIT, SyncKind.CONSUMER_RELEASE, SyncKind.ADVANCE


def await_mma(kernel: TileKernel) -> TileKernel:
    """Adds the waits and the register fences that a kernel's asynchronous matmuls need."""
    if not any(map(is_async_mma, steps(kernel.body))):
        return kernel
    return replace(kernel, body=_with_waits(kernel.body, kernel))


def _with_waits(body: Body, kernel: TileKernel) -> Body:
    body, result, in_flight = _without_fills(body), list[Node](), list[Reduce]()
    has_lag = any(is_async_mma(node) and node.mma and node.mma.lag for node in body)  # left to `overlap_mma`
    for at, node in enumerate(body):
        if in_flight and not continues_matmul(body, at) and (has_lag or _depends_on(node, in_flight, kernel)):
            result.append(_wait_for(in_flight))
            in_flight = []
        if isinstance(node, SerialLoop):
            is_deferred = _may_stay_in_flight(node, kernel)
            result += _deferred(node) if is_deferred else [replace(node, body=_with_waits(node.body, kernel))]
            continue
        if is_async_mma(node):
            in_flight.append(node)
            if node.mma and not node.mma.is_fresh and not continues_matmul(body, at):
                result.append(Sync(SyncKind.REGISTER_FENCE, places=(node.target,)))
        result.append(node)
    return (*result, _wait_for(in_flight)) if in_flight else tuple(result)


def _wait_for(matmuls: Sequence[Reduce]) -> Sync:
    operands = tuple(dict.fromkeys(read for step in matmuls for read in sources(step)))
    totals, mma = tuple(dict.fromkeys(step.target for step in matmuls)), matmuls[0].mma
    assert mma is not None
    return Sync(SyncKind.MMA_WAIT, mma.unit.name, places=totals, operands=operands)


def _depends_on(node: Node, in_flight: Sequence[Reduce], kernel: TileKernel) -> bool:
    """Whether a node must wait for these matmuls. Tiles in shared memory have no addresses yet, so any two may meet."""
    accumulators, operands, touched = tiles_written(in_flight), tiles_read(in_flight), tiles_touched(node)
    if is_async_mma(node):
        return not touched.isdisjoint(accumulators)
    if is_sync(node, SyncKind.CONSUMER_RELEASE):
        return any(kernel.tiles[name].ring == node.subject for name in operands)
    if isinstance(node, Uniform) or is_sync(node, *_ON_RINGS):
        return False
    if isinstance(node, Map | Reduce) or is_sync(node, SyncKind.PACK):
        overwritten = touched if isinstance(node, Sync) else tiles_written([node])
        writes_shared = any(kernel.tiles[name].space == MemorySpace.SHARED for name in overwritten)
        return writes_shared or not touched.isdisjoint(accumulators) or not overwritten.isdisjoint(operands)
    return True


def _without_fills(body: Body) -> Body:
    """Drops the step that zeroes an accumulator where the next matmul can start from zero by itself."""
    nodes: list[Node | None] = list(body)
    for at, step in enumerate(body):
        if is_async_mma(step) and step.mma:
            earlier = [before for before in range(at) if step.target.tensor in tiles_written([body[before]])]
            fill = body[earlier[-1]] if earlier else None
            if isinstance(fill, Map) and isinstance(fill.value, Const) and {*fill.axes} <= {*step.axes}:
                nodes[earlier[-1]], nodes[at] = None, replace(step, mma=replace(step.mma, is_fresh=True))
    return tuple(filter(None, nodes))


def _may_stay_in_flight(loop: SerialLoop, kernel: TileKernel) -> bool:
    """Whether a loop only multiplies operands in shared memory, and its rings have a slot to spare."""
    slots = {ring.name: ring.slots for ring in kernel.rings}

    def is_harmless(node: Node) -> bool:
        if is_sync(node, *_ON_RINGS):
            return slots[node.subject] > 1
        return is_async_mma(node) and all(kernel.tiles[name].space == MemorySpace.SHARED for name in tiles_read([node]))

    return any(map(is_async_mma, loop.body)) and all(map(is_harmless, loop.body))


def _deferred(loop: SerialLoop) -> list[Node]:
    """A loop in which each iteration waits only for the matmuls of the one before, and then frees their slots."""
    matmuls = [node for node in loop.body if isinstance(node, Reduce)]
    rings = [node.subject for node in loop.body if is_sync(node, SyncKind.CONSUMER_WAIT)]
    wait = _wait_for(matmuls)
    releases = [Sync(SyncKind.CONSUMER_RELEASE, ring, count=1) for ring in rings]
    body = (
        *(node for node in loop.body if not is_sync(node, SyncKind.CONSUMER_RELEASE, SyncKind.ADVANCE)),
        replace(wait, count=len(matmuls), places=(), operands=()),
        *(replace(release, mask=less(0, Var(loop.name))) for release in releases),
        *(Sync(SyncKind.ADVANCE, ring) for ring in rings),
    )
    return [
        Sync(SyncKind.REGISTER_FENCE, places=wait.places),
        replace(loop, body=body),
        wait,
        *(replace(release, mask=less(0, loop.extent)) for release in releases),
    ]
