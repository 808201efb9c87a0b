"""How many registers a kernel's tiles take at once."""

from functools import cache

from nautilus.codegen.ir.addresses import size_in_bytes
from nautilus.codegen.ir.tile import Body, Loop, Map, Reduce, Sync, TileKernel, sources, targets


def live_registers(kernel: TileKernel) -> float:
    """The most between two steps. A tile lives from a step that writes it afresh to its last reader."""
    held = {name: tile for name, tile in kernel.tiles.items() if tile.layout is not None}
    # Of a tile that slides, only the newest rows are needed again.
    sizes = {name: size_in_bytes(tile) / 4 * min(1.5 * kernel.renewal(name), 1) for name, tile in held.items()}
    most = 0.0

    @cache
    def entering(body: Body) -> set[tuple[str, bool]]:
        return before(body, set())

    def before(body: Body, live: set[tuple[str, bool]]) -> set[tuple[str, bool]]:
        """What is live before these nodes. With each tile: whether it is the packed form."""
        nonlocal most
        for node in reversed(body):
            if isinstance(node, Loop):
                live = before(node.body, live | entering(node.body))
            elif isinstance(node, Sync) and node.kind == "pack":
                live = live - {(node.places[0].tensor, True)} | {(node.places[0].tensor, False)}
            elif isinstance(node, Map | Reduce):
                instruction, target = node.instruction if isinstance(node, Reduce) else None, node.target.tensor
                is_afresh = (isinstance(node, Map) or (instruction and instruction.is_fresh)) and kernel.tiles[
                    target
                ].slots == 1
                live = live - {(target, False)} if is_afresh else live
                live = live - {(place.tensor, False) for place in targets(node)[1:]}
                live = live | {(read.tensor, instruction is not None) for read in sources(node)}
            most = max(most, sum(sizes.get(name, 0) / (1 + is_packed) for name, is_packed in live))
        return live

    before(kernel.body, set())
    return most
