"""Liveness analysis: counts the registers that a kernel's tiles take at once."""

from functools import cache

from nautilus.codegen.ir.addresses import size_in_bytes
from nautilus.codegen.ir.mma_layouts import WORD
from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Node,
    Reduce,
    SerialLoop,
    SyncKind,
    TileKernel,
    is_sync,
    sources,
    targets,
)

_KEPT_OF_WINDOW = 1.5  # a sliding window keeps about so many times the rows that an iteration adds

_Live = frozenset[tuple[str, bool]]  # tiles, each with whether it is packed as a matmul's operand, at half the size


def live_registers(kernel: TileKernel) -> float:
    """The most registers that tiles take between two steps. One lives from a fresh write to its last reader."""
    held = [tile for tile in kernel.tiles.values() if tile.layout is not None]
    sizes = {tile.name: size_in_bytes(tile) / WORD * min(_KEPT_OF_WINDOW * tile.renewal, 1) for tile in held}
    most = 0.0

    @cache
    def entering(body: Body) -> _Live:
        return before(body, frozenset())

    def before(body: Body, live: _Live) -> _Live:
        nonlocal most
        for node in reversed(body):
            live = (
                before(node.body, live | entering(node.body))
                if isinstance(node, SerialLoop)
                else _before(node, live, kernel)
            )
            most = max(most, sum(sizes.get(name, 0) / (2 if is_packed else 1) for name, is_packed in live))
        return live

    before(kernel.body, frozenset())
    return most


def _before(node: Node, live: _Live, kernel: TileKernel) -> _Live:
    """What is live before a node that is no loop, given what is live after it."""
    if is_sync(node, SyncKind.PACK):
        return live - {(node.places[0].tensor, True)} | {(node.places[0].tensor, False)}
    if not isinstance(node, Map | Reduce):
        return live
    is_fresh = isinstance(node, Map) or bool(node.mma and node.mma.is_fresh)
    overwritten = targets(node) if is_fresh and kernel.tiles[node.target.tensor].slots == 1 else targets(node)[1:]
    live -= {(place.tensor, False) for place in overwritten}
    return live | {(read.tensor, node.mma is not None) for read in sources(node)}
