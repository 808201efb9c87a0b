"""Gives each tile in shared memory its address. Tiles whose lifetimes do not overlap may get the same memory."""

from collections.abc import Iterable
from dataclasses import replace

from nautilus.codegen.ir.addresses import alignment, size_in_bytes
from nautilus.codegen.ir.tile import Body, SerialLoop, Tile, TileKernel, steps, tiles_read, tiles_touched
from nautilus.codegen.lifetimes import Uses, lifetimes
from nautilus.instructions import Via
from nautilus.schedule.plan.plan import MemorySpace

#: Every target has this much for each resident thread. A kernel that needs less would share only to gain barriers.
_FREE_BYTES_PER_THREAD = 64


def place_shared_tiles(kernel: TileKernel) -> TileKernel:
    """First fit, with the most strictly aligned tiles first, which leaves no gaps."""
    tiles = sorted(
        (x for x in kernel.tiles.values() if x.space == MemorySpace.SHARED), key=lambda tile: -alignment(tile)
    )
    if len(tiles) <= 1:
        return kernel
    # TMA works behind the back of the program's order, and a carried tile outlives the iteration that uses it.
    permanent = tma_store_sources(kernel) | {tile.name for tile in tiles if tile.ring or tile.is_carried}
    is_scarce = sum(map(size_in_bytes, tiles)) > _FREE_BYTES_PER_THREAD * kernel.config.threads
    alive = {name: x for name, x in lifetimes(_uses(kernel.body)).items() if name not in permanent} if is_scarce else {}

    def coexist(a: Tile, b: Tile) -> bool:
        return a.name not in alive or b.name not in alive or alive[a.name].overlaps(alive[b.name])

    placed: list[Tile] = []
    for tile in tiles:
        placed.append(replace(tile, start=_first_fit(tile, (other for other in placed if coexist(tile, other)))))
    return kernel.with_tiles(placed)


def tma_store_sources(kernel: TileKernel) -> set[str]:
    """The tiles that TMA copies to global memory."""
    return tiles_read(x for x in steps(kernel.body) if x.via == Via.TMA and kernel.tiles[x.target.tensor].view)


def end_of(tile: Tile) -> int:
    return tile.start + size_in_bytes(tile)


def _uses(body: Body) -> Uses:
    return [_uses(node.body) if isinstance(node, SerialLoop) else tiles_touched(node) for node in body]


def _first_fit(tile: Tile, others: Iterable[Tile]) -> int:
    start, unit = 0, alignment(tile)
    for other in sorted(others, key=lambda other: other.start):
        if start + size_in_bytes(tile) <= other.start:
            break
        start = max(start, -(-end_of(other) // unit) * unit)
    return start
