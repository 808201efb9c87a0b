"""Puts a barrier wherever a thread could touch shared memory that another has touched since the last one.

Two accesses conflict if one writes and their addresses may meet: in the same slot of a tile, or in two tiles that share
memory. Tiles in a ring are left out, for its mbarriers order their accesses.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nautilus.codegen.ir.tile import (
    Body,
    Node,
    SerialLoop,
    Step,
    Sync,
    SyncKind,
    TileKernel,
    Uniform,
    is_async_mma,
    sources,
    steps,
    tiles_read,
)
from nautilus.codegen.passes.shared_memory import end_of, tma_store_sources
from nautilus.instructions import Via
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, substitute
from nautilus.schedule.plan.plan import MemorySpace


@dataclass(frozen=True)
class _Access:
    tile: str
    slot: Expr | None  # of a multistage buffer; None stands for any
    writes: bool


_Pending = frozenset[_Access]  # the accesses since the last barrier


def insert_barriers(kernel: TileKernel) -> TileKernel:
    """Adds the barriers that a kernel needs, and the waits for its TMA stores."""
    barriers = _Barriers(kernel)
    body, _ = barriers.loop(kernel.body, None) if kernel.config.persistent else barriers.scope(kernel.body, frozenset())
    return replace(kernel, body=body, drains=bool(barriers.stored))


class _Barriers:
    def __init__(self, kernel: TileKernel) -> None:
        self.tiles, self.ranges, self.stored = kernel.tiles, kernel.ranges(), tma_store_sources(kernel)
        self._bytes = {
            x.name: (x.start, end_of(x)) for x in self.tiles.values() if x.space == MemorySpace.SHARED and not x.ring
        }
        self._solved: dict[object, tuple[Body, _Pending]] = {}
        #: read by TMA or an asynchronous matmul, which see a thread's writes only after a fence
        self.fenced = self.stored | tiles_read(filter(is_async_mma, steps(kernel.body)))

    def _accesses(self, accesses: Iterable[Read], writes: bool) -> set[_Access]:
        return {
            _Access(x.tensor, x.args[-1] if len(x.args) > len(self.tiles[x.tensor].shape) else None, writes)
            for x in accesses
            if x.tensor in self._bytes
        }

    def _conflict(self, a: _Access, b: _Access) -> bool:
        (start, end), (other_start, other_end) = self._bytes[a.tile], self._bytes[b.tile]
        if end <= other_start or other_end <= start or not (a.writes or b.writes):
            return False
        if a.tile == b.tile and a.writes and b.writes and self.tiles[a.tile].fills_in_steps:
            return False
        if a.tile != b.tile or a.slot is None or b.slot is None:
            return True
        apart = as_int(simplify(_iteration_of(a.slot) - _iteration_of(b.slot)))
        return apart is None or apart % self.tiles[a.tile].slots == 0

    def scope(self, body: Body, pending: _Pending) -> tuple[Body, _Pending]:
        """A body with its barriers, and what is pending after it."""
        result: list[Node] = []
        for node in body:
            before: list[Node] = []
            if isinstance(node, SerialLoop):
                before, inner, pending = self._enter(node, pending)
                node = replace(node, body=inner)
            elif isinstance(node, Sync):  # an asynchronous access counts from when it is known to be done
                arrived = node.places if node.kind == SyncKind.COPY_WAIT else ()
                pending |= self._accesses(arrived, True) | self._accesses(node.operands, False)
            elif not isinstance(node, Uniform):
                before, pending = self._before_step(node, pending)
            result += [*before, node]
        return tuple(result), pending

    def _before_step(self, step: Step, pending: _Pending) -> tuple[list[Node], _Pending]:
        """Returns the synchronization that must precede a step, and what is pending after the step."""
        own, before = self._accesses(sources(step), False) | self._accesses([step.target], True), list[Node]()
        if step.target.tensor in self.stored:
            before = [
                Sync(SyncKind.STORE_WAIT, count=self.tiles[step.target.tensor].slots - 1),
                *self._barrier(pending),
            ]
        elif any(self._conflict(a, b) for a in own for b in pending):
            before = self._barrier(pending)
        left = frozenset() if before else pending
        return before, left if step.via == Via.ASYNC else left | own

    def _barrier(self, pending: _Pending) -> list[Node]:
        if any(access.writes and access.tile in self.fenced for access in pending):
            return [Sync(SyncKind.PROXY_FENCE), Sync(SyncKind.BARRIER)]
        return [Sync(SyncKind.BARRIER)]

    def _enter(self, loop: SerialLoop, pending: _Pending) -> tuple[list[Node], Body, _Pending]:
        """What goes before a loop, its body, and what is pending after it.

        A loop that needs no barrier of its own gets one in front, if it needs any.
        """
        body, after = self.loop(loop.body, loop)
        if body == loop.body and self.loop(loop.body, loop, pending)[0] != body:
            return self._barrier(pending), body, after
        if body == loop.body:
            return [], body, after | pending
        # What is pending before the loop is named by the iteration that the loop starts with.
        shifted = frozenset(replace(t, slot=t.slot and Var(loop.name) + _iteration_of(t.slot)) for t in pending)
        body, after = self.loop(loop.body, loop, shifted)
        may_be_skipped = self.ranges.bounds(loop.extent)[0] <= 0
        return [], body, after | pending if may_be_skipped else after

    def loop(self, body: Body, loop: SerialLoop | None, entering: _Pending = frozenset()) -> tuple[Body, _Pending]:
        """Places barriers in a body that repeats. With no `loop`, it is that of a persistent block."""
        key = body, loop and (loop.name, loop.extent), entering
        if key not in self._solved:  # or nested loops would take exponential time
            self._solved[key] = self._solve(body, loop, entering)
        return self._solved[key]

    def _solve(self, body: Body, loop: SerialLoop | None, entering: _Pending) -> tuple[Body, _Pending]:
        """Finds a fixed point: grows what may be pending at the top of the body, until the bottom adds nothing."""
        while True:
            result, pending = self.scope(body, entering)
            carried = _moved(pending, loop.name, Var(loop.name) - 1) if loop else pending
            carried = frozenset(replace(t, slot=t.slot and self._canonical(t)) for t in carried)
            if carried <= entering:
                return result, _moved(pending, loop.name, loop.extent - 1) if loop else pending
            entering |= carried

    def _canonical(self, access: _Access) -> Expr:
        assert access.slot is not None
        return simplify(_iteration_of(access.slot) % self.tiles[access.tile].slots)


def _iteration_of(slot: Expr) -> Expr:
    """The iteration that a slot stands for."""
    return slot.args[0] if isinstance(slot, Op) and slot.name == "mod" else slot


def _moved(pending: _Pending, loop: str, iteration: Expr) -> _Pending:
    """Expresses the slots of pending accesses with `iteration` in place of a loop's variable."""
    return frozenset(replace(t, slot=t.slot and substitute(_iteration_of(t.slot), {loop: iteration})) for t in pending)
