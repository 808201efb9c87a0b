"""Puts a barrier wherever a thread could touch shared memory that another has touched since the last one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nautilus.codegen.ir.tile import Body, Let, Loop, Map, Node, Sync, TileKernel, is_wgmma, sources, steps, tiles_read
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, substitute


@dataclass(frozen=True)
class _Touch:
    tile: str
    slot: Expr | None  # None: any
    writes: bool


_Pending = frozenset[_Touch]


def synchronize(kernel: TileKernel) -> TileKernel:
    barriers = _Barriers(kernel)
    if kernel.config.persistent:
        body, _ = barriers.loop(kernel.body, None)
    else:
        body, _ = barriers.scope(kernel.body, frozenset())
    return replace(kernel, body=body, drains=bool(barriers.stored))


class _Barriers:
    def __init__(self, kernel: TileKernel) -> None:
        self.tiles, self.ranges = kernel.tiles, kernel.ranges()
        stores = [
            s for s in steps(kernel.body) if isinstance(s, Map) and s.via == "tma" and self.tiles[s.target.tensor].view
        ]
        self.stored = tiles_read(stores)
        self._solved: dict[object, tuple[Body, _Pending]] = {}
        #: read by TMA or wgmma, which see a thread's writes only after a fence
        self.fenced = self.stored | tiles_read(filter(is_wgmma, steps(kernel.body)))

    def _touches(self, accesses: Iterable[Read], writes: bool) -> set[_Touch]:
        tiles = [(access, self.tiles[access.tensor]) for access in accesses]
        return {
            _Touch(tile.name, access.args[-1] if len(access.args) > len(tile.shape) else None, writes)
            for access, tile in tiles
            if tile.space == "shared" and not tile.ring
        }

    def _conflict(self, a: _Touch, b: _Touch) -> bool:
        if a.tile != b.tile or not (a.writes or b.writes):
            return False
        if a.slot is None or b.slot is None:
            return True
        apart = as_int(simplify(_turn(a.slot) - _turn(b.slot)))
        return apart is None or apart % self.tiles[a.tile].slots == 0

    def scope(self, body: Body, pending: _Pending) -> tuple[Body, _Pending]:
        result: list[Node] = []
        for node in body:
            if isinstance(node, Loop):
                before, inner, pending = self._enter(node, pending)
                result += [*before, replace(node, body=inner)]
                continue
            if isinstance(node, Let):
                result.append(node)
                continue
            if isinstance(node, Sync):
                if node.kind == "landed":
                    pending |= self._touches(node.places, True)
                result.append(node)
                continue
            touches = self._touches(sources(node), False) | self._touches([node.target], True)
            if node.target.tensor in self.stored:
                result += [Sync("stored", count=self.tiles[node.target.tensor].slots - 1), *self._barrier(pending)]
                pending = frozenset()
            elif any(self._conflict(a, b) for a in touches for b in pending):
                result += self._barrier(pending)
                pending = frozenset()
            is_issue = isinstance(node, Map) and node.via == "async"  # it writes when it lands
            pending |= set() if is_issue else touches
            result.append(node)
        return tuple(result), pending

    def _barrier(self, pending: _Pending) -> list[Node]:
        needs_fence = any(touch.writes and touch.tile in self.fenced for touch in pending)
        return [*[Sync("fence")] * needs_fence, Sync("barrier")]

    def _enter(self, loop: Loop, pending: _Pending) -> tuple[list[Node], Body, _Pending]:
        """A loop that needs no barrier of its own gets one in front, if it needs any."""
        body, after = self.loop(loop.body, loop)
        if body == loop.body and self.loop(loop.body, loop, pending)[0] != body:
            return self._barrier(pending), body, after
        if body == loop.body:
            return [], body, after | pending
        # What is pending before the loop is named by the iteration that the loop starts with.
        shifted = frozenset(replace(t, slot=t.slot and Var(loop.name) + _turn(t.slot)) for t in pending)
        body, after = self.loop(loop.body, loop, shifted)
        may_be_skipped = self.ranges.bounds(loop.extent)[0] <= 0
        return [], body, after | pending if may_be_skipped else after

    def loop(self, body: Body, loop: Loop | None, entering: _Pending = frozenset()) -> tuple[Body, _Pending]:
        key = body, loop and (loop.name, loop.extent), entering
        if key not in self._solved:  # or nested loops would take exponential time
            self._solved[key] = self._solve(body, loop, entering)
        return self._solved[key]

    def _solve(self, body: Body, loop: Loop | None, entering: _Pending) -> tuple[Body, _Pending]:
        """Grows what may be pending at the top of the body, until the bottom adds nothing to it."""
        while True:
            result, pending = self.scope(body, entering)
            carried = _moved(pending, loop.name, Var(loop.name) - 1) if loop else pending
            carried = frozenset(replace(t, slot=t.slot and self._canonical(t)) for t in carried)
            if carried <= entering:
                return result, _moved(pending, loop.name, loop.extent - 1) if loop else pending
            entering |= carried

    def _canonical(self, touch: _Touch) -> Expr:
        assert touch.slot is not None
        return simplify(_turn(touch.slot) % self.tiles[touch.tile].slots)


def _turn(slot: Expr) -> Expr:
    """The iteration that a slot stands for."""
    return slot.args[0] if isinstance(slot, Op) and slot.name == "mod" else slot


def _moved(pending: _Pending, loop: str, iteration: Expr) -> _Pending:
    return frozenset(replace(t, slot=t.slot and substitute(_turn(t.slot), {loop: iteration})) for t in pending)
