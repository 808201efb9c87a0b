"""lag(1): the last product of a loop is issued in the next iteration, just after that one's own.

It then runs while threads work on the results of the other. With turns, warpgroups issue their pairs of products one
after another, so that the tensor cores work for one while the other is busy.
"""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.addresses import size_in_bytes
from nautilus.codegen.ir.tile import (
    Loop,
    Node,
    Reduce,
    Sync,
    TileKernel,
    at_iteration,
    expand,
    is_wgmma,
    sources,
    steps,
    tiles_read,
    tiles_written,
)
from nautilus.codegen.passes.allocate import REGISTER_BYTES
from nautilus.errors import ScheduleError
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import ONE, ZERO, Var, minimum

_WORTH_PINNING = 32  # bytes; a pin on the results of rows would only keep equal expressions apart


def lag_products(kernel: TileKernel) -> TileKernel:
    waiting = {step.target.tensor: step for step in steps(kernel.body) if _lags(step)}

    def rule(node: Node) -> list[Node]:
        late = (
            next((x for x in node.body if _lags(x) and tiles_written([x]) <= waiting.keys()), None)
            if isinstance(node, Loop)
            else None
        )
        if not isinstance(node, Loop) or not isinstance(late, Reduce):
            return [node]
        del waiting[late.target.tensor]
        return _rotated(node, late, kernel)

    body = expand(kernel.body, rule)
    for step in waiting.values():
        raise _refusal(step, "it stands in no loop of its own terms")
    return replace(kernel, body=body)


def _lags(node: Node) -> bool:
    return isinstance(node, Reduce) and node.instruction is not None and node.instruction.lag > 0


def _refusal(step: Node, reason: str) -> ScheduleError:
    assert isinstance(step, Reduce)
    assert step.instruction is not None
    hint = "lag(1) suits the second of two wgmma in a loop, whose operands are in registers or cached via=tma"
    return ScheduleError(f"{step.target.tensor.rpartition('.')[0]} cannot lag: {reason}", step.instruction.span, hint)


def _is_signal(node: Node, *kinds: str) -> bool:
    return isinstance(node, Sync) and node.kind in kinds


def _rotated(loop: Loop, late: Reduce, kernel: TileKernel) -> list[Node]:
    body, operands, total = list(loop.body), tiles_read([late]), late.target.tensor
    start = end = body.index(late)
    while start and _is_signal(body[start - 1], "pin", "acquire"):
        start -= 1
    head, issue, finish = body[:start], body[start : end + 1], body[end + 1 :]
    first = max((at for at, node in enumerate(head) if is_wgmma(node)), default=None)
    rings = {kernel.tiles[name].ring for name in operands}

    def conflicts(node: Node) -> bool:
        if isinstance(node, Sync):
            return node.subject in rings - {""} or any(
                place.tensor in (total, *operands) for place in node.places if node.kind == "pack"
            )
        return total in tiles_read([node]) or not tiles_written([node]).isdisjoint([total, *operands])

    if first is None or any(map(conflicts, head[: first + 1])) or total in tiles_written(head[: first + 1]):
        raise _refusal(late, "no other wgmma stands before it in its loop, clear of its operands")
    if not all(_is_signal(node, "retired", "release", "advance") for node in finish) or (
        late.instruction and late.instruction.is_fresh
    ):
        raise _refusal(late, "its results are needed in the same iteration")
    if any(
        kernel.tiles[name].space == "shared" and not kernel.tiles[name].ring for name in operands & tiles_written(head)
    ):
        raise _refusal(late, "threads write one of its operands to shared memory")

    front, wait, rest = head[:first], head[first + 1], head[first + 2 :]
    assert isinstance(wait, Sync)
    free = next((at for at, node in enumerate(rest) if conflicts(node)), len(rest))
    made = {read for step in steps(rest[free:]) for read in sources(step) if read.tensor in tiles_written(rest[:free])}
    made |= {
        place
        for node in rest[free:]
        if isinstance(node, Sync)
        for place in node.places
        if place.tensor in tiles_written(rest[:free])
    }
    pins = tuple({x.tensor: x for x in sorted(made, key=repr) if _can_pin(x.tensor, kernel)}.values())
    turn, done = ([Sync(kind)] * kernel.config.turns for kind in ("turn", "turned"))

    def following(nodes: Sequence[Node]) -> Sequence[Node]:
        return at_iteration(nodes, loop.name, Var(loop.name) + 1)

    steady = (
        *following([*front, *turn, head[first]]),
        *issue,
        *done,
        *following([replace(wait, count=1), *rest[:free], Sync("pin", places=pins)]),
        # Waiting again for a slot that is full ends a basic block, so ptxas cannot move the next wait above the work.
        *[Sync("acquire", ring) for ring in sorted(rings - {""})][:1],
        *finish,
        *following(rest[free:]),
    )
    last = kernel.ranges().simplify(loop.extent - 1)
    whole = [
        *at_iteration(head, loop.name, ZERO),
        *[replace(loop, extent=last, body=steady)] * (last is not ZERO),
        *at_iteration([*issue, *finish], loop.name, last),
    ]
    may_be_empty = kernel.ranges().bounds(loop.extent)[0] < 1
    return [Loop(f"{loop.name}.any", minimum(loop.extent, ONE), tuple(whole))] if may_be_empty else whole


def _can_pin(name: str, kernel: TileKernel) -> bool:
    """Pinned, a tile is computed before the wait, where it costs nothing."""
    tile = kernel.tiles[name]
    return tile.layout is not None and tile.dtype == F32 and _WORTH_PINNING <= size_in_bytes(tile) <= REGISTER_BYTES
