"""Software pipelines: a cache of depth 2 or more is filled for later iterations while this one computes.

Each copy becomes an issue, at the top of the loop, and a landing, at the bottom. Through registers they are a fetch
and a store; with cp.async, the copy and a wait. TMA copies are left to warp specialization.
"""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.layout import layout_of_tile
from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Node,
    SerialLoop,
    Sync,
    SyncKind,
    Tile,
    TileKernel,
    at_iteration,
    expand,
    map_expressions,
    tiles_read,
    tiles_written,
)
from nautilus.instructions import Via
from nautilus.lang.ir.expr import ZERO, Const, Expr, Read, Var, all_of, as_int, less, minimum, replace_reads
from nautilus.schedule.plan.plan import MemorySpace


def pipeline(kernel: TileKernel) -> TileKernel:
    """Pipelines each loop that has deep caches, and adds the waits for all other cp.async copies."""
    pipeliner = _Pipeliner(kernel)
    body = expand(expand(kernel.body, pipeliner.rule), _await_copy)
    return replace(kernel, body=map_expressions(body, kernel.ranges().simplify), tiles=pipeliner.tiles)


def _await_copy(node: Node) -> list[Node]:
    """Waits at once for a cp.async that no pipeline took."""
    if isinstance(node, Map) and node.via == Via.ASYNC and node.depth:
        return [node, Sync(SyncKind.COPY_COMMIT), Sync(SyncKind.COPY_WAIT, places=(node.target,))]
    return [node]


def _masked(body: Sequence[Map], condition: Expr) -> list[Map]:
    return [replace(step, mask=all_of([condition, step.mask])) for step in body]


class _Pipeliner:
    """Makes a pipeline of each loop that has deep caches. A copy that it has dealt with gets depth 0."""

    def __init__(self, kernel: TileKernel) -> None:
        self.tiles, self.ranges = dict(kernel.tiles), kernel.ranges()
        self.prologues: dict[str, Body] = {}  # of each loop whose pipeline runs in registers alone

    def rule(self, loop: Node) -> list[Node]:
        if not isinstance(loop, SerialLoop):
            return [loop]
        ahead = [x for x in loop.body if isinstance(x, Map) and x.depth > 1 and x.via != Via.TMA]
        if not ahead:
            return [loop]
        now, depths = Var(loop.name), {copy.target.tensor: copy.depth for copy in ahead}
        self.tiles |= {name: replace(self.tiles[name], slots=depth) for name, depth in depths.items()}

        def in_slot(read: Read) -> Expr:
            return read.with_args((*read.args, now % depths[read.tensor])) if read.tensor in depths else read

        body = map_expressions(loop.body, lambda expr: replace_reads(expr, in_slot))
        copies = [
            replace(x, depth=0) for x, old in zip(body, loop.body, strict=True) if old in ahead and isinstance(x, Map)
        ]
        work = [node for node, old in zip(body, loop.body, strict=True) if old not in ahead]
        prologue, issues, landings = self._stages(copies, loop)
        if all(self.tiles[name].space == MemorySpace.REGISTER for name in depths):
            self.prologues[loop.name] = tuple(prologue)
        if inner := self._inner_pipeline(work, set(depths)):
            return self._rotated(loop, inner, prologue, issues, work[:-1], landings)
        return [*prologue, replace(loop, body=(*issues, *work, *landings))]

    def _stages(self, copies: list[Map], loop: SerialLoop) -> tuple[list[Node], list[Node], list[Node]]:
        """Returns the prologue of a loop, the issues for its top, and the landings for its bottom."""
        now, name = Var(loop.name), loop.name

        def at(steps: Sequence[Map], iteration: Expr) -> list[Map]:
            moved = [step for step in at_iteration(steps, name, iteration) if isinstance(step, Map)]
            return _masked(moved, less(iteration, loop.extent))

        prologue: list[Node] = []
        issues: list[Node] = []
        landings: list[Node] = []
        if asynchronous := [copy for copy in copies if copy.via == Via.ASYNC]:
            depth = min(self.tiles[copy.target.tensor].slots for copy in asynchronous)
            wait = [Sync(SyncKind.COPY_WAIT, count=depth - 2, places=tuple(copy.target for copy in asynchronous))]
            for iteration in range(depth - 1):
                prologue += [*at(asynchronous, Const(iteration)), Sync(SyncKind.COPY_COMMIT)]
            prologue += at_iteration(wait, name, ZERO)
            issues += [*at(asynchronous, now + (depth - 1)), Sync(SyncKind.COPY_COMMIT)]
            landings += at_iteration(wait, name, now + 1)
        plain = [copy for copy in copies if copy.via == Via.LOAD]
        direct = [copy for copy in plain if self.tiles[copy.target.tensor].space == MemorySpace.REGISTER]
        halves = [self._halves(copy) for copy in plain if copy not in direct]
        fetches, stores = [fetch for fetch, _ in halves], [store for _, store in halves]
        prologue += at([*direct, *fetches, *stores], ZERO)
        # The last iteration fetches its own tile again, which costs less than a branch.
        issues += [*at(direct, now + 1), *at_iteration(fetches, name, minimum(now + 1, loop.extent - 1))]
        return prologue, issues, [*at_iteration(stores, name, now + 1), *landings]

    def _halves(self, copy: Map) -> tuple[Map, Map]:
        """Splits a copy into a fetch to registers, and a store from them."""
        assert copy.layout is not None
        tile = self.tiles[copy.target.tensor]
        held = Tile(
            f"{tile.name}.next", tile.dtype, tuple(Const(axis.extent) for axis in copy.axes), MemorySpace.REGISTER
        )
        place = Read(held.name, tuple(Var(axis.name) for axis in copy.axes), tile.dtype)
        self.tiles[held.name] = replace(held, layout=layout_of_tile(held, place, copy.layout, copy.axes, self.ranges))
        return replace(copy, target=place), replace(copy, value=place)

    def _inner_pipeline(self, work: list[Node], caches: set[str]) -> SerialLoop | None:
        """Returns the inner loop, if `work` is only a pipeline in registers that these caches feed, and can rotate."""
        inner, first = work[-1] if work else None, work[:-1]
        if not isinstance(inner, SerialLoop) or not first or len(first) != len(self.prologues.get(inner.name, ())):
            return None
        own, count = tiles_written(self.prologues[inner.name]), as_int(inner.extent) or 1
        is_even = all(count % self.tiles[name].slots == 0 for name in own)
        is_prologue = tiles_written(first) == own and tiles_read(first) <= caches
        rest = self._without_prefetches(inner)
        return inner if is_even and is_prologue and tiles_read(rest).isdisjoint(caches) and _is_flat(rest) else None

    def _without_prefetches(self, loop: SerialLoop) -> list[Node]:
        own = tiles_written(self.prologues[loop.name])
        return [node for node in loop.body if not (isinstance(node, Map) and node.target.tensor in own)]

    def _rotated(
        self,
        loop: SerialLoop,
        inner: SerialLoop,
        prologue: list[Node],
        issues: list[Node],
        inner_prologue: list[Node],
        landings: list[Node],
    ) -> list[Node]:
        """Lets an inner pipeline in registers run on from one iteration of the loop around it into the next.

        Its last round moves below the landings, and hides the wait for the first operands of the next tile.
        """
        last = Const((as_int(inner.extent) or 1) - 1)
        body = (
            *issues,
            replace(inner, extent=last, unroll=True),
            *landings,
            *at_iteration(inner_prologue, loop.name, Var(loop.name) + 1),
            *at_iteration(self._without_prefetches(inner), inner.name, last),
        )
        return [*prologue, *at_iteration(inner_prologue, loop.name, ZERO), replace(loop, body=body)]


def _is_flat(body: Sequence[Node]) -> bool:
    """Whether a body has no loop and no copy, which another pass could not tell from its twin in the last round."""
    return all(not isinstance(node, SerialLoop) and not (isinstance(node, Map) and node.via) for node in body)
