"""Dead-code elimination for a newly built kernel."""

from dataclasses import replace
from functools import partial

from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Node,
    Reduce,
    Scan,
    SerialLoop,
    Sync,
    SyncKind,
    TileKernel,
    Uniform,
    expand,
    is_sync,
    steps,
    tiles_read,
    tiles_written,
    walk,
)
from nautilus.lang.ir.expr import FALSE, ONE
from nautilus.schedule.plan.plan import MemorySpace


def without_dead_steps(kernel: TileKernel) -> TileKernel:
    """Drops steps that are masked everywhere, those whose tile nothing reads, and loops of one iteration."""
    body, before = kernel.body, None
    while body != before:
        live = {name for step in steps(body) for name in tiles_read([step]) - {step.target.tensor}}
        live |= {step.target.tensor for step in steps(body) if isinstance(step, Scan) and step.into.tensor in live}
        live |= {name for name, tile in kernel.tiles.items() if tile.space == MemorySpace.GLOBAL}
        before, body = body, expand(body, partial(_kept, live=live))
    body = _without_idle_barriers(body)
    used = tiles_read(body) | tiles_written(body) | kernel.is_used.tensors
    used |= {name for node in walk(body) if isinstance(node, Uniform) for name in node.value.tensors}
    return replace(kernel, body=body, tiles={name: tile for name, tile in kernel.tiles.items() if name in used})


def _kept(node: Node, live: set[str]) -> Body:
    if isinstance(node, Map | Reduce):
        does_something = node.mask is not FALSE or isinstance(node, Scan)
        return (node,) if does_something and not live.isdisjoint(tiles_written([node])) else ()
    if isinstance(node, Sync):
        return (node,) if all(place.tensor in live for place in node.places) else ()
    if isinstance(node, SerialLoop) and node.extent is ONE and not any(map(_needs_its_loop, node.body)):
        return node.body
    return (node,) if not isinstance(node, SerialLoop) or node.body else ()


def _needs_its_loop(node: Node) -> bool:
    """Whether a later pass will move the node to another iteration."""
    return (isinstance(node, Map) and node.depth > 1) or (isinstance(node, Reduce) and bool(node.mma and node.mma.lag))


def _without_idle_barriers(body: Body) -> Body:
    """Drops the barrier after a cluster's exchange, which keeps each part intact, where a later one serves too."""
    barriers = [at for at, node in enumerate(body) if is_sync(node, SyncKind.CLUSTER_BARRIER)]
    idle = {at for at in barriers[:-1] if is_sync(body[at - 1], SyncKind.COLLECT)}
    kept = (node for at, node in enumerate(body) if at not in idle)
    return tuple(replace(x, body=_without_idle_barriers(x.body)) if isinstance(x, SerialLoop) else x for x in kept)
