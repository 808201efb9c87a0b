"""Synchronization as one thread sees it: barriers, waits, turns, and the state of rings."""

from collections.abc import Callable

from nautilus.codegen.ir.addresses import slot_variable
from nautilus.codegen.ir.layout import THREAD
from nautilus.codegen.ir.thread import (
    BARRIER,
    Address,
    Array,
    Assign,
    Call,
    For,
    If,
    Let,
    Name,
    Statement,
    when,
)
from nautilus.codegen.ir.tile import Digit, Ring, Sync, SyncKind
from nautilus.codegen.to_threads.element_loops import uniform
from nautilus.codegen.to_threads.frame import WORKERS_BARRIER, ThreadFrame
from nautilus.codegen.to_threads.mma_issue import pack
from nautilus.codegen.to_threads.reduce import exchange, merge_threads
from nautilus.codegen.to_threads.tma import bytes_of, full_barrier
from nautilus.instructions import WARP, WARPGROUP
from nautilus.lang.ir.expr import ONE, ZERO, Const, Expr, Op, Var, equal, less, select


def _phase(ring: str) -> Var:
    return Var(f"${ring}.phase")


def _empty_barrier(ring: str, slot: Expr) -> Address:
    return Address(f"${ring}.empty", slot)


def start_rings(frame: ThreadFrame) -> list[Statement]:
    """Has thread 0 set up the mbarriers of all rings, before the block splits into loader and workers."""
    setup: list[Statement] = []
    state: list[Statement] = []
    for ring in frame.kernel.rings:
        slot, inits = Var("$s"), []
        frame.note({slot.name: (0, ring.slots - 1), _phase(ring.name).name: (0, 1)})
        blocks = frame.kernel.config.cluster if ring.is_multicast else 1
        readers = blocks * (frame.threads // WARP if ring.by_warp else frame.threads)
        arrivals = {full_barrier(ring.name).array: 1, _empty_barrier(ring.name, slot).array: readers}
        for at, (name, count) in enumerate(arrivals.items()):
            start = frame.resources.starts[ring.name] + at * ring.slots * BARRIER.bytes
            frame.arrays[name] = Array(name, BARRIER, "shared", ring.slots, start)
            inits.append(Call("barrier_init", (Address(name, slot), Const(count))))
        setup.append(For(slot.name, Const(ring.slots), tuple(inits)))
        state += [
            Let(variable.name, ZERO, is_mutable=True) for variable in (slot_variable(ring.name), _phase(ring.name))
        ]
    meeting = end_rings(frame) or [Call("sync")]
    return [If(equal(THREAD, 0), (*setup, Call("fence_async"))), *meeting, *state] if setup else []


def end_rings(frame: ThreadFrame) -> list[Statement]:
    """Keeps a block from exiting while another of its cluster can still load into it, or free one of its slots."""
    return [Call("cluster_sync")] if any(ring.is_multicast for ring in frame.kernel.rings) else []


def start_turns(frame: ThreadFrame) -> list[Statement]:
    """Has the last warpgroup give the first its turn."""
    return when(equal(_warpgroup(frame), frame.threads // WARPGROUP - 1), *_take_turns(SyncKind.TURN_PASS, frame))


def end_turns(frame: ThreadFrame) -> list[Statement]:
    """Has the first warpgroup take the turn that the last has passed on, so that no barrier is left half met."""
    return when(equal(_warpgroup(frame), 0), *_take_turns(SyncKind.TURN_WAIT, frame))


def _warpgroup(frame: ThreadFrame) -> Expr:
    return frame.digit(Digit(0, 1, frame.threads // WARPGROUP, WARPGROUP))


def _take_turns(kind: SyncKind, frame: ThreadFrame) -> list[Statement]:
    """Waits for a turn, or passes it on. Each warpgroup has a barrier of its own, at which the one before arrives."""
    function, whose = (
        ("sync_group", _warpgroup(frame)) if kind == SyncKind.TURN_WAIT else ("arrive_group", _warpgroup(frame) + 1)
    )
    barrier = frame.ranges().simplify(whose % (frame.threads // WARPGROUP) + WORKERS_BARRIER + 1)
    return [Call(function, (barrier, Const(2 * WARPGROUP)))]


def synchronize(sync: Sync, frame: ThreadFrame) -> list[Statement]:
    """What each thread does for a Sync."""
    return when(uniform(sync.mask, frame), *_STATEMENTS[sync.kind](sync, frame))


def _fence_registers(sync: Sync) -> list[Statement]:
    return [Call("pin", (Name(place.tensor),)) for place in sync.places]


def _on_ring(sync: Sync, frame: ThreadFrame) -> list[Statement]:
    ring = next(ring for ring in frame.kernel.rings if ring.name == sync.subject)
    slot, phase, full = slot_variable(ring.name), _phase(ring.name), full_barrier(ring.name)
    other = Op("bitxor", (phase, ONE), phase.dtype)
    match sync.kind:
        case SyncKind.PRODUCER_ACQUIRE:
            expect = Call("barrier_expect", (full, Const(bytes_of(ring, frame.kernel))))
            return [Call("barrier_wait", (_empty_barrier(ring.name, slot), other)), expect]
        case SyncKind.CONSUMER_WAIT:
            return [Call("barrier_wait", (full, phase))]
        case SyncKind.CONSUMER_RELEASE:
            freed = select(equal(slot, 0), Const(ring.slots - 1), slot - 1) if sync.count else slot
            return _release(_empty_barrier(ring.name, freed), ring, frame)
    wrap = Assign(slot.name, ZERO), Assign(phase.name, other)
    return [If(equal(slot, ring.slots - 1), wrap, (Assign(slot.name, slot + 1),))]


def _release(empty: Address, ring: Ring, frame: ThreadFrame) -> list[Statement]:
    lane, blocks = frame.digit(Digit(0, 1, WARP, 1)), frame.kernel.config.cluster
    if ring.by_warp and ring.is_multicast:
        return when(less(lane, blocks), Call("barrier_arrive_remote", (empty, lane)))
    if ring.by_warp:
        return when(equal(lane, 0), Call("barrier_arrive", (empty,)))
    remote = (
        [Call("barrier_arrive_remote", (empty, Const(rank))) for rank in range(blocks)] if ring.is_multicast else []
    )
    # An arrival does not wait for the thread's loads, and without a fence TMA may overwrite what they have yet to read.
    return [Call("fence_async"), *(remote or [Call("barrier_arrive", (empty,))])]


_STATEMENTS: dict[SyncKind, Callable[[Sync, ThreadFrame], list[Statement]]] = {
    SyncKind.BARRIER: lambda _, frame: [frame.barrier()],
    SyncKind.CLUSTER_BARRIER: lambda *_: [Call("cluster_sync")],
    SyncKind.PROXY_FENCE: lambda *_: [Call("fence_async")],
    SyncKind.COPY_COMMIT: lambda *_: [Call("copy_commit")],
    SyncKind.COPY_WAIT: lambda sync, _: [Call("copy_wait", parameters=(sync.count,))],
    SyncKind.STORE_WAIT: lambda sync, _: when(equal(THREAD, 0), Call("tma_wait", parameters=(sync.count,))),
    SyncKind.REGISTER_FENCE: lambda sync, _: _fence_registers(sync),
    SyncKind.MMA_WAIT: lambda sync, _: [
        Call(f"{sync.subject}_wait", parameters=(sync.count,)),
        *_fence_registers(sync),
    ],
    SyncKind.PACK: lambda sync, frame: pack(sync.places[0], frame),
    SyncKind.MERGE: merge_threads,
    SyncKind.PUBLISH: exchange,
    SyncKind.COLLECT: exchange,
    SyncKind.TURN_WAIT: lambda sync, frame: _take_turns(sync.kind, frame),
    SyncKind.TURN_PASS: lambda sync, frame: _take_turns(sync.kind, frame),
    SyncKind.PRODUCER_ACQUIRE: _on_ring,
    SyncKind.CONSUMER_WAIT: _on_ring,
    SyncKind.CONSUMER_RELEASE: _on_ring,
    SyncKind.ADVANCE: _on_ring,
}
