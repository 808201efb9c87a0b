"""Warp specialization: a loader issues the TMA loads, and the other threads compute.

The loader keeps those copies and the loops around them. Each group of copies becomes a multistage buffer, whose slots
a ring of full and empty mbarriers passes back and forth.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Node,
    Ring,
    SerialLoop,
    Sync,
    SyncKind,
    TileKernel,
    Uniform,
    continues_matmul,
    is_async_mma,
    is_sync,
    steps,
    tiles_read,
    tiles_touched,
    tiles_written,
)
from nautilus.instructions import Via
from nautilus.lang.ir.expr import all_of, conjuncts
from nautilus.schedule.plan.plan import MemorySpace


def specialize_warps(kernel: TileKernel) -> TileKernel:
    """Moves a kernel's TMA loads to its loader, and adds the rings that pass their tiles to the workers."""
    roles = _Roles(kernel)
    body, loader = roles.split(kernel.body)
    if not roles.rings:
        return kernel
    tiles = [replace(kernel.tiles[name], slots=x.slots, ring=x.name) for x in roles.rings for name in x.tiles]
    return replace(
        kernel.with_tiles(tiles), body=body, loader=loader, preload=tuple(roles.preload), rings=tuple(roles.rings)
    )


@dataclass(frozen=True)
class _RingUse:
    """A ring in one body: the copies that fill a slot, and the positions of the first and last node that needs it."""

    ring: str
    copies: tuple[Map, ...]
    first: int
    last: int | None  # None if the slot is filled once, and never released


class _Roles:
    def __init__(self, kernel: TileKernel) -> None:
        self.kernel = kernel
        self.rings: list[Ring] = []
        self.preload: list[Node] = []

    def split(self, body: Body) -> tuple[Body, Body]:
        """The nodes of the threads that compute, and those of the loader."""
        uses, workers, loader = self._uses(body), list[Node](), list[Node]()
        for at, node in enumerate(body):
            for use in (use for use in uses if use.first == at):  # so slots are filled in the order of their use
                workers.append(Sync(SyncKind.CONSUMER_WAIT, use.ring))
                if use.copies:
                    loader += [Sync(SyncKind.PRODUCER_ACQUIRE, use.ring), *use.copies, Sync(SyncKind.ADVANCE, use.ring)]
            working, loading = self._split_node(node)
            workers += working
            loader += loading
            for use in (use for use in uses if use.last == at):
                workers += [Sync(SyncKind.CONSUMER_RELEASE, use.ring), Sync(SyncKind.ADVANCE, use.ring)]
        return tuple(workers), tuple(loader)

    def _split_node(self, node: Node) -> tuple[list[Node], list[Node]]:
        if isinstance(node, SerialLoop):
            working, loading = self.split(node.body)
            loads = any(not isinstance(inner, Uniform) for inner in loading)
            return [replace(node, body=working)], [replace(node, body=loading, unroll=False)] if loads else []
        if isinstance(node, Uniform) or is_sync(node, SyncKind.CLUSTER_BARRIER):
            return [node], [node]
        return [] if self._is_load(node) else [node, *self._after_writing_ring(node)], []

    def _is_load(self, node: Node) -> bool:
        is_tma = isinstance(node, Map) and node.via == Via.TMA
        return is_tma and all(self.kernel.tiles[name].space == MemorySpace.SHARED for name in tiles_written([node]))

    def _is_resident(self, copy: Map, body: Body) -> bool:
        """Whether a copy is the same for every tile of a persistent block, and so is made only once."""
        is_once = self.kernel.config.persistent and body is self.kernel.body and copy.depth == 1
        is_kept = copy.target.tensor not in tiles_written(node for node in body if node is not copy)
        return is_once and is_kept and copy.value.free.isdisjoint(name for name, _ in self.kernel.grid)

    def _uses(self, body: Body) -> list[_RingUse]:
        """Makes the rings of a body. Copies that the same nodes read first and last share one."""
        groups: dict[tuple[int, int, int, bool], list[Map]] = defaultdict(list)
        for copy in (node for node in body if isinstance(node, Map) and self._is_load(node)):
            users = [
                at for at, node in enumerate(body) if node is not copy and copy.target.tensor in tiles_touched(node)
            ]
            first = next(at for at in range(users[0], -1, -1) if not continues_matmul(body, at))
            last = next(at for at in range(users[-1], len(body)) if not continues_matmul(body, at + 1))
            groups[first, last, copy.depth, self._is_resident(copy, body)].append(copy)
        found = []
        for (first, last, depth, is_resident), copies in sorted(groups.items()):
            ring = self._new_ring(tuple(copy.target.tensor for copy in copies), depth, body)
            if is_resident:
                self.preload += [Sync(SyncKind.PRODUCER_ACQUIRE, ring), *copies]
            found.append(_RingUse(ring, (), first, None) if is_resident else _RingUse(ring, tuple(copies), first, last))
        return found

    def _new_ring(self, tiles: tuple[str, ...], slots: int, body: Body) -> str:
        by_warp = all(is_async_mma(step) for step in steps(body) if not tiles_read([step]).isdisjoint(tiles))
        is_multicast = any(self.kernel.tiles[name].is_multicast for name in tiles)
        self.rings.append(Ring(f"ring{len(self.rings) or ''}", slots, tiles, by_warp, is_multicast))
        return self.rings[-1].name

    def _after_writing_ring(self, node: Node) -> list[Node]:
        """A barrier for threads that have written into a slot, in only those iterations in which they have."""
        if not isinstance(node, Map) or not any(node.target.tensor in ring.tiles for ring in self.rings):
            return []
        axes, tiles = {axis.name for axis in node.axes}, self.kernel.tiles
        tests = (x for x in conjuncts(node.mask) if x.free.isdisjoint(axes) and all(tiles[t].view for t in x.tensors))
        mask = all_of(tests)
        return [Sync(SyncKind.PROXY_FENCE, mask=mask), Sync(SyncKind.BARRIER, mask=mask)]
