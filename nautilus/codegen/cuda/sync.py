"""Signals as one thread sees them: barriers, waits, turns, and the state of rings."""

from nautilus.codegen.cuda.mma_issue import pack
from nautilus.codegen.cuda.tma import bytes_of, full_barrier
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
from nautilus.codegen.ir.tile import Digit, Ring, Sync
from nautilus.codegen.to_threads.element_loops import uniform
from nautilus.codegen.to_threads.frame import WORKERS_BARRIER, Frame
from nautilus.codegen.to_threads.reduce import exchange, merge_threads
from nautilus.instructions import WARP, WARPGROUP
from nautilus.lang.ir.expr import ONE, ZERO, Const, Expr, Op, Var, equal, less, select


def _phase(ring: str) -> Var:
    return Var(f"${ring}.phase")


def _empty_barrier(ring: str, slot: Expr) -> Address:
    return Address(f"${ring}.empty", slot)


def start_rings(frame: Frame) -> list[Statement]:
    """Thread 0 sets up the barriers, before the block parts into its roles."""
    setup: list[Statement] = []
    state: list[Statement] = []
    for ring in frame.kernel.rings:
        slot, inits = Var("$s"), []
        frame.note({slot.name: (0, ring.slots - 1), _phase(ring.name).name: (0, 1)})
        blocks = frame.kernel.config.cluster if ring.is_multicast else 1
        for at, count in enumerate((1, blocks * (frame.threads // WARP if ring.by_warp else frame.threads))):
            name = (full_barrier(ring.name), _empty_barrier(ring.name, slot))[at].array
            start = frame.resources.starts[ring.name] + at * ring.slots * BARRIER.bytes
            frame.arrays[name] = Array(name, BARRIER, "shared", ring.slots, start)
            inits.append(Call("barrier_init", (Address(name, slot), Const(count))))
        setup.append(For(slot.name, Const(ring.slots), tuple(inits)))
        state += [
            Let(variable.name, ZERO, is_mutable=True) for variable in (slot_variable(ring.name), _phase(ring.name))
        ]
    meeting = end_rings(frame) or [Call("sync")]
    return [If(equal(THREAD, 0), (*setup, Call("fence_async"))), *meeting, *state] if setup else []


def end_rings(frame: Frame) -> list[Statement]:
    """No block may leave while another can still load into it, or free a slot of its."""
    return [Call("cluster_sync")] * any(ring.is_multicast for ring in frame.kernel.rings)


def start_turns(frame: Frame) -> list[Statement]:
    """The last warpgroup gives the first its turn."""
    return when(equal(_warpgroup(frame), frame.threads // WARPGROUP - 1), *_take_turns("turned", frame))


def end_turns(frame: Frame) -> list[Statement]:
    return when(equal(_warpgroup(frame), 0), *_take_turns("turn", frame))


def _warpgroup(frame: Frame) -> Expr:
    return frame.digit(Digit(0, 1, frame.threads // WARPGROUP, WARPGROUP))


def _take_turns(kind: str, frame: Frame) -> list[Statement]:
    """Each warpgroup waits at a barrier of its own, at which the one before it arrives."""
    whose = (_warpgroup(frame) + (kind == "turned")) % (frame.threads // WARPGROUP) + WORKERS_BARRIER + 1
    return [
        Call("sync_group" if kind == "turn" else "arrive_group", (frame.note({}).simplify(whose), Const(2 * WARPGROUP)))
    ]


def send(signal: Sync, frame: Frame) -> list[Statement]:
    return when(uniform(signal.mask, frame), *_unmasked(signal, frame))


def _unmasked(signal: Sync, frame: Frame) -> list[Statement]:
    match signal.kind:
        case "barrier":
            return [frame.barrier()]
        case "cluster":
            return [Call("cluster_sync")]
        case "publish" | "collect":
            return exchange(signal, frame)
        case "turn" | "turned":
            return _take_turns(signal.kind, frame)
        case "pack":
            return pack(signal.places[0], frame)
        case "fence":
            return [Call("fence_async")]
        case "commit":
            return [Call("copy_commit")]
        case "landed":
            return [Call("copy_wait", parameters=(signal.count,))]
        case "retired":
            pins = (Call("pin", (Name(place.tensor),)) for place in signal.places)
            return [Call("wgmma_wait", parameters=(signal.count,)), *pins]
        case "pin":
            return [Call("pin", (Name(place.tensor),)) for place in signal.places]
        case "stored":
            return when(equal(THREAD, 0), Call("tma_wait", parameters=(signal.count,)))
        case "merge":
            return merge_threads(signal, frame)
    ring = next(ring for ring in frame.kernel.rings if ring.name == signal.subject)
    return _on_ring(signal, ring, frame)


def _on_ring(signal: Sync, ring: Ring, frame: Frame) -> list[Statement]:
    slot, phase, full = slot_variable(ring.name), _phase(ring.name), full_barrier(ring.name)
    other = Op("bitxor", (phase, ONE), phase.dtype)
    match signal.kind:
        case "reserve":
            expect = Call("barrier_expect", (full, Const(bytes_of(ring, frame.kernel))))
            return [Call("barrier_wait", (_empty_barrier(ring.name, slot), other)), expect]
        case "acquire":
            return [Call("barrier_wait", (full, phase))]
        case "release":
            freed = select(equal(slot, 0), Const(ring.slots - 1), slot - 1) if signal.count else slot
            return _release(_empty_barrier(ring.name, freed), ring, frame)
    assert signal.kind == "advance", signal
    wrap = Assign(slot.name, ZERO), Assign(phase.name, other)
    return [If(equal(slot, ring.slots - 1), wrap, (Assign(slot.name, slot + 1),))]


def _release(empty: Address, ring: Ring, frame: Frame) -> list[Statement]:
    lane, blocks = frame.digit(Digit(0, 1, WARP, 1)), frame.kernel.config.cluster
    if ring.by_warp and ring.is_multicast:
        return when(less(lane, blocks), Call("barrier_arrive_remote", (empty, lane)))
    if ring.by_warp:
        return when(equal(lane, 0), Call("barrier_arrive", (empty,)))
    remote = [Call("barrier_arrive_remote", (empty, Const(rank))) for rank in range(blocks * ring.is_multicast)]
    # An arrival does not wait for the thread's loads, and without a fence TMA may overwrite what they have yet to read.
    return [Call("fence_async"), *(remote or [Call("barrier_arrive", (empty,))])]
