"""Drops from a newly built kernel what cannot matter."""

from dataclasses import replace

from nautilus.codegen.ir.tile import (
    Body,
    Let,
    Loop,
    Map,
    Node,
    Reduce,
    Scan,
    Sync,
    TileKernel,
    expand,
    tiles_read,
    tiles_written,
    walk,
)
from nautilus.lang.ir.expr import FALSE, ONE


def cleaned(kernel: TileKernel) -> TileKernel:
    """Without steps that are masked everywhere, those whose tile nothing reads, and loops of one iteration."""
    body, before = kernel.body, None
    while body != before:
        others = (node for node in walk(body) if isinstance(node, Map | Reduce))
        live = {name for step in others for name in tiles_read([step]) - {step.target.tensor}}
        live |= {step.target.tensor for step in walk(body) if isinstance(step, Scan) and step.into.tensor in live}
        live |= {name for name, tile in kernel.tiles.items() if tile.space == "global"}
        before, body = body, expand(body, lambda node, live=live: _kept(node, live))  # type: ignore[misc]
    body = _without_idle_meetings(
        expand(body, lambda x: [replace(x, body=_without_idle_meetings(x.body))] if isinstance(x, Loop) else [x])
    )
    used = (
        tiles_read(body)
        | tiles_written(body)
        | {x for node in walk(body) if isinstance(node, Let) for x in node.value.tensors}
    )
    return replace(kernel, body=body, tiles={name: tile for name, tile in kernel.tiles.items() if name in used})


def _kept(node: Node, live: set[str]) -> Body:
    if isinstance(node, Map | Reduce):
        return (
            (node,)
            if (node.mask is not FALSE or isinstance(node, Scan)) and not live.isdisjoint(tiles_written([node]))
            else ()
        )
    if isinstance(node, Sync):
        return (node,) if all(place.tensor in live for place in node.places) else ()
    if isinstance(node, Loop) and node.extent is ONE and not any(map(_needs_its_loop, node.body)):
        return node.body
    return (node,) if not isinstance(node, Loop) or node.body else ()


def _needs_its_loop(node: Node) -> bool:
    return (isinstance(node, Map) and node.depth > 1) or (
        isinstance(node, Reduce) and bool(node.instruction and node.instruction.lag)
    )


def _without_idle_meetings(body: Body) -> Body:
    """A cluster meets after it has collected, lest a block leave or overwrite its part. A later meeting serves too."""
    meetings = [at for at, node in enumerate(body) if isinstance(node, Sync) and node.kind == "cluster"]
    idle = {at for at in meetings[:-1] if getattr(body[at - 1], "kind", "") == "collect"}
    return tuple(node for at, node in enumerate(body) if at not in idle)
