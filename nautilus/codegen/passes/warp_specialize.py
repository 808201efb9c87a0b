"""Roles and waits. The loader keeps the TMA copies and the loops around them, and each ring between it and the workers
gets full and empty barriers. A wgmma is waited for where its result or its operands are next touched.
"""

from collections import defaultdict
from dataclasses import replace

from nautilus.codegen.ir.tile import (
    Body,
    Let,
    Loop,
    Map,
    Node,
    Reduce,
    Ring,
    Sync,
    TileKernel,
    goes_on,
    is_wgmma,
    steps,
    tiles_read,
    tiles_written,
)
from nautilus.lang.ir.expr import Const, Var, all_of, conjuncts, less


def assign_roles(kernel: TileKernel) -> TileKernel:
    roles = _Roles(kernel)
    body, loader = roles.scope(kernel.body)
    slots = [
        replace(kernel.tiles[name], slots=ring.slots, ring=ring.name) for ring in roles.rings for name in ring.tiles
    ]
    loader, preload = loader if roles.rings else (), tuple(roles.preload)
    return replace(kernel.with_tiles(slots), body=body, loader=loader, preload=preload, rings=tuple(roles.rings))


def _fresh(body: Body) -> dict[int, int]:
    """For each wgmma that can start from zero by itself: where the fill stands that it makes needless."""
    found = {}
    for at, step in enumerate(body):
        if isinstance(step, Reduce) and is_wgmma(step):
            earlier = [n for n in range(at) if step.target.tensor in tiles_written([body[n]])]
            fill = body[earlier[-1]] if earlier else None
            if isinstance(fill, Map) and isinstance(fill.value, Const) and {*fill.axes} <= {*step.axes}:
                found[at] = earlier[-1]
    return found


class _Roles:
    def __init__(self, kernel: TileKernel) -> None:
        self.kernel = kernel
        self.rings: list[Ring] = []
        self.preload: list[Node] = []

    def _is_resident(self, copy: Map, body: Body) -> bool:
        """What is the same for every tile of a persistent block is loaded once."""
        is_once = self.kernel.config.persistent and body is self.kernel.body and copy.depth == 1
        is_kept = copy.target.tensor not in tiles_written(node for node in body if node is not copy)
        return is_once and is_kept and copy.value.free.isdisjoint(name for name, _ in self.kernel.grid)

    def _is_load(self, node: Node) -> bool:
        return isinstance(node, Map) and node.via == "tma" and self.kernel.tiles[node.target.tensor].space == "shared"

    def _rings(self, body: Body) -> list[tuple[Ring, list[Map], int, int]]:
        """Copies that the same nodes read first and last share a ring. With each: its copies, and those nodes."""
        groups: dict[tuple[int, int, int, bool], list[Map]] = defaultdict(list)
        for copy in body:
            if isinstance(copy, Map) and self._is_load(copy):
                touched = (tiles_read([node]) | tiles_written([node]) if node is not copy else () for node in body)
                readers = [at for at, names in enumerate(touched) if copy.target.tensor in names]
                first = next(at for at in range(readers[0], -1, -1) if not goes_on(body, at))
                last = next(at for at in range(readers[-1], len(body)) if not goes_on(body, at + 1))
                groups[first, last, copy.depth, self._is_resident(copy, body)].append(copy)
        found = []
        for (first, last, depth, is_resident), copies in sorted(groups.items()):
            names = tuple(copy.target.tensor for copy in copies)
            by_warp = all(is_wgmma(step) for step in steps(body) if not tiles_read([step]).isdisjoint(names))
            is_multicast = any(self.kernel.tiles[name].is_multicast for name in names)
            self.rings.append(Ring(f"ring{len(self.rings) or ''}", depth, names, by_warp, is_multicast))
            self.preload += [Sync("reserve", self.rings[-1].name), *copies] * is_resident
            found.append((self.rings[-1], [], first, -1) if is_resident else (self.rings[-1], copies, first, last))
        return found

    def _may_lag(self, body: Body) -> bool:
        """Whether products may stay in flight into the next iteration: nothing else in it could disturb them."""
        work = [node for node in body if not self._is_load(node)]
        return all(node.depth > 1 for node in body if isinstance(node, Map)) and all(
            is_wgmma(node) and all(self.kernel.tiles[name].space == "shared" for name in tiles_read([node]))
            for node in work
        )

    def scope(self, body: Body) -> tuple[Body, Body]:
        """The workers' nodes and the loader's."""
        rings = self._rings(body)
        workers: list[Node] = []
        loader: list[Node] = []
        fresh = _fresh(body)
        for at, node in enumerate(body):
            workers += [Sync("acquire", ring.name) for ring, _, first, _ in rings if first == at]
            loader += self._loads([ring for ring in rings if ring[2] == at])  # in the order in which they are needed
            if isinstance(node, Loop):
                done, loading = self._lagging(node) if self._may_lag(node.body) else self._in_order(node)
                workers += done
                loader += (
                    [replace(node, body=loading, unroll=False)] if any(not isinstance(x, Let) for x in loading) else []
                )
            elif isinstance(node, Reduce) and is_wgmma(node):
                assert node.instruction is not None
                product = replace(node, instruction=replace(node.instruction, is_fresh=at in fresh))
                workers += [Sync("pin", places=(node.target,))] * (at not in fresh and not goes_on(body, at))
                workers += [product, *[Sync("retired", places=(node.target,))] * (not goes_on(body, at + 1))]
            elif not self._is_load(node) and at not in fresh.values():
                workers += [node, *self._after_clearing(node)]
                loader += [node] * (isinstance(node, Let) or (isinstance(node, Sync) and node.kind == "cluster"))
            for ring in (ring for ring, _, _, last in rings if last == at):
                workers += [Sync("release", ring.name), Sync("advance", ring.name)]
        return tuple(workers), tuple(loader)

    def _after_clearing(self, node: Node) -> list[Node]:
        """Workers meet after they have written into a ring, but only in the iterations in which they have."""
        if not isinstance(node, Map) or not any(node.target.tensor in ring.tiles for ring in self.rings):
            return []
        axes, tiles = {axis.name for axis in node.axes}, self.kernel.tiles
        tests = (x for x in conjuncts(node.mask) if x.free.isdisjoint(axes) and all(tiles[t].view for t in x.tensors))
        return [Sync("fence", mask=(mask := all_of(tests))), Sync("barrier", mask=mask)]

    def _loads(self, rings: list[tuple[Ring, list[Map], int, int]]) -> list[Node]:
        nodes: list[Node] = []
        for ring, copies, _, _ in rings:
            nodes += [Sync("reserve", ring.name), *copies, Sync("advance", ring.name)] if copies else []
        return nodes

    def _in_order(self, loop: Loop) -> tuple[list[Node], Body]:
        workers, loader = self.scope(loop.body)
        return [replace(loop, body=workers)], loader

    def _lagging(self, loop: Loop) -> tuple[list[Node], Body]:
        """Each iteration waits only for the products of the one before, and then frees their slots."""
        rings = self._rings(loop.body)
        totals = tuple(node.target for node in loop.body if isinstance(node, Reduce))
        body: list[Node] = []
        for at, node in enumerate(loop.body):
            body += [*(Sync("acquire", ring.name) for ring, _, first, _ in rings if first == at)]
            body += [] if self._is_load(node) else [node]
        releases = [Sync("release", ring.name, count=1) for ring, _, _, _ in rings]
        body.append(Sync("retired", count=len(totals)))
        body += [replace(release, mask=less(0, Var(loop.name))) for release in releases]
        body += [Sync("advance", ring.name) for ring, _, _, _ in rings]
        after = [Sync("retired", places=totals), *(replace(x, mask=less(0, loop.extent)) for x in releases)]
        return [Sync("pin", places=totals), replace(loop, body=tuple(body)), *after], tuple(self._loads(rings))
