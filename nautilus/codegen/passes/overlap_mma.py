"""Overlaps matmuls with other work, for `lag(1)`: the last matmul of a loop is issued in the next iteration.

It comes just after that iteration's own first matmul, and runs while threads work on the results of that one, as in
FlashAttention 3. With `turns`, warpgroups issue their pairs of matmuls one after another (ping-pong), so that the
tensor cores work for one while the other is busy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nautilus.codegen.ir.addresses import REGISTER_BYTES, size_in_bytes
from nautilus.codegen.ir.tile import (
    Body,
    Node,
    Reduce,
    SerialLoop,
    Sync,
    SyncKind,
    TileKernel,
    at_iteration,
    expand,
    is_async_mma,
    is_sync,
    sources,
    steps,
    tiles_read,
    tiles_written,
    walk,
)
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import ONE, ZERO, Read, Var, minimum
from nautilus.schedule.plan.plan import MemorySpace

_WORTH_FENCING = 32  # bytes; on a smaller tile, such as row sums, a fence would only keep equal expressions apart
_AFTER_MATMUL = SyncKind.MMA_WAIT, SyncKind.CONSUMER_RELEASE, SyncKind.ADVANCE


def overlap_mma(kernel: TileKernel) -> TileKernel:
    """Rotates each loop that has a matmul with a lag. `lag_obstacles` must have found none."""

    def rule(node: Node) -> list[Node]:
        late = _lagging_in(node)
        return _Rotation(node, late, kernel).nodes() if late and isinstance(node, SerialLoop) else [node]

    return replace(kernel, body=expand(kernel.body, rule)) if any(map(_lags, steps(kernel.body))) else kernel


def lag_obstacles(kernel: TileKernel) -> Iterator[tuple[Reduce, str]]:
    """Each matmul that has a lag and cannot be moved, with the reason."""
    loops = {
        late.target: node for node in walk(kernel.body) if isinstance(node, SerialLoop) and (late := _lagging_in(node))
    }
    for step in (step for step in steps(kernel.body) if isinstance(step, Reduce) and _lags(step)):
        if step.target not in loops:
            yield step, "it stands in no loop of its own terms"
        elif reason := _Rotation(loops[step.target], step, kernel).obstacle():
            yield step, reason


def _lags(node: Node) -> bool:
    return isinstance(node, Reduce) and node.mma is not None and node.mma.lag > 0


def _lagging_in(node: Node) -> Reduce | None:
    body = node.body if isinstance(node, SerialLoop) else ()
    return next((inner for inner in body if isinstance(inner, Reduce) and _lags(inner)), None)


@dataclass
class _Rotation:
    """A loop's body as the `head`, the nodes that `issue` the late matmul, and the `tail` that waits for it."""

    loop: SerialLoop
    late: Reduce
    kernel: TileKernel

    def __post_init__(self) -> None:
        body = self.loop.body
        start = end = body.index(self.late)
        while start and is_sync(body[start - 1], SyncKind.REGISTER_FENCE, SyncKind.CONSUMER_WAIT):
            start -= 1
        self.head, self.issue, self.tail = body[:start], body[start : end + 1], body[end + 1 :]
        self.early = max((at for at, node in enumerate(self.head) if is_async_mma(node)), default=None)
        self.operands, self.total = tiles_read([self.late]), self.late.target.tensor
        self.rings = sorted({self.kernel.tiles[name].ring for name in self.operands} - {""})

    def _conflicts(self, node: Node) -> bool:
        """Whether a node must wait for the late matmul of the iteration before."""
        if isinstance(node, Sync):
            packs = node.kind == SyncKind.PACK and any(x.tensor in (self.total, *self.operands) for x in node.places)
            return packs or node.subject in self.rings
        return self.total in tiles_read([node]) or not tiles_written([node]).isdisjoint([self.total, *self.operands])

    def obstacle(self) -> str | None:
        """Says why the late matmul cannot move into the next iteration; None if it can."""
        tiles = self.kernel.tiles
        if self.early is None or any(map(self._conflicts, self.head[: self.early + 1])):
            return "no other wgmma stands before it in its loop, clear of its operands"
        if not all(is_sync(node, *_AFTER_MATMUL) for node in self.tail) or (self.late.mma and self.late.mma.is_fresh):
            return "its results are needed in the same iteration"
        written = (tiles[name] for name in self.operands & tiles_written(self.head))
        if any(tile.space == MemorySpace.SHARED and not tile.ring for tile in written):
            return "threads write one of its operands to shared memory"
        return None

    def nodes(self) -> list[Node]:
        """The first iteration's head, the rotated loop, and the last iteration's matmul."""
        loop, ranges = self.loop, self.kernel.ranges()
        last = ranges.simplify(loop.extent - 1)
        steady = [replace(loop, extent=last, body=self._steady())] if last is not ZERO else []
        whole = [*at_iteration(self.head, loop.name, ZERO), *steady]
        whole += at_iteration([*self.issue, *self.tail], loop.name, last)
        if ranges.bounds(loop.extent)[0] < 1:
            return [SerialLoop(f"{loop.name}.any", minimum(loop.extent, ONE), tuple(whole))]
        return whole

    def _steady(self) -> Body:
        """The body of the rotated loop: the next iteration's head, with this one's late matmul inside it."""
        assert self.early is not None
        name, takes_turns = self.loop.name, self.kernel.config.turns
        front, (early, wait, *rest) = self.head[: self.early], self.head[self.early :]
        assert isinstance(wait, Sync)
        free = next((at for at, node in enumerate(rest) if self._conflicts(node)), len(rest))
        fence = Sync(SyncKind.REGISTER_FENCE, places=self._worth_fencing(rest[:free], rest[free:]))

        def following(*nodes: Node) -> Body:
            return at_iteration(nodes, name, Var(name) + 1)

        return (
            *following(*front, *([Sync(SyncKind.TURN_WAIT)] if takes_turns else []), early),
            *self.issue,
            *([Sync(SyncKind.TURN_PASS)] if takes_turns else []),
            *following(replace(wait, count=1), *rest[:free], fence),
            # Waiting again for a full slot ends a basic block, so ptxas cannot move the next wait above the work.
            *(Sync(SyncKind.CONSUMER_WAIT, ring) for ring in self.rings[:1]),
            *self.tail,
            *following(*rest[free:]),
        )

    def _worth_fencing(self, overlapped: Sequence[Node], later: Sequence[Node]) -> tuple[Read, ...]:
        """The results of the overlapped work. A fence makes them be computed before the wait, where they are free."""
        made = tiles_written(overlapped)
        used = [read for step in steps(later) for read in sources(step)]
        used += [place for node in later if isinstance(node, Sync) for place in node.places]

        def is_worth(name: str) -> bool:
            tile = self.kernel.tiles[name]
            is_f32_in_registers = tile.layout is not None and tile.dtype == F32
            return is_f32_in_registers and _WORTH_FENCING <= size_in_bytes(tile) <= REGISTER_BYTES

        return tuple({x.tensor: x for x in sorted(used, key=repr) if x.tensor in made and is_worth(x.tensor)}.values())
