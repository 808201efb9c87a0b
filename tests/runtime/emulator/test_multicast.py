"""Loads that a cluster shares, and arrivals at another block's barrier: results on each device, and faults."""

import re
from functools import partial

import numpy as np
import pytest
from runtime.emulator.harness import Case, kernel_text, map_of, module_of, small_integers
from runtime.emulator.instruction_cases import product
from runtime.emulator.record import compiled, on_device

from nautilus.errors import DeviceError

ALL_DONE = "nau::cluster_sync();  // all done"


def ring(size=2, steps=5):
    a, b = small_integers((128 * size, 64 * steps), "bf16", 1), small_integers((8 * size, 64 * steps), "bf16", 2)
    maps = [map_of(name, "bf16", x.shape[::-1], (64, rows), 128) for name, x, rows in (("A", a, 64), ("B", b, 8))]
    code = kernel_text("shared_ring", SIZE=size, N=8 * size, STEPS=steps)
    module = module_of(code, [*maps, "C"], 2 * size, 160, 2 * (64 + 8 * size) * 128 + 32, cluster=size)
    return Case(module, {"A": a, "B": b}, {"C": product(a, b.T)})


def drained():
    """The loader waits for the last releases, so the blocks need no barrier at the end."""
    waits = "if (t == 128) nau::barrier_wait(empty, 0), nau::barrier_wait(empty + 1, 1);"
    return ring().edited(re.escape(ALL_DONE), waits)


def gift(axes=1):
    """Rank 0 loads a box for ranks 1 and 3 alone."""
    code = f"""extern "C" __global__ void __cluster_dims__(4, 1, 1)
    kernel(const __grid_constant__ nau::TensorMap X, int* Y) {{
      int* box = (int*)nau::shared_memory();
      nau::Barrier* full = (nau::Barrier*)(box + 64);
      const int t = threadIdx.x, rank = blockIdx.x;
      if (t == 0) nau::barrier_init(full, 1), nau::fence_async();
      nau::cluster_sync();
      if (t == 0 && rank == 0) nau::tma_multicast(box, X, full, 0b1010, {", ".join("41201"[:axes])});
      if (t == 0 && rank % 2) nau::barrier_expect(full, 128);
      if (rank % 2) nau::barrier_wait(full, 0), nau::store(Y + 32 * rank + t, nau::load(box + t));  // received
      {ALL_DONE}
    }}"""
    shape = (48, 2, 3, 2, 2)[:axes]
    x, y = np.arange(np.prod(shape), dtype=np.int32).reshape(shape[::-1]), np.zeros((4, 32), np.int32)
    y[1::2] = x[(1, 2, 0, 1)[: axes - 1][::-1]][4:36]
    arguments = [map_of("X", "i32", shape, (32, 1, 1, 1, 1)[:axes]), "Y"]
    return Case(module_of(code, arguments, 4, 32, 264, cluster=4), {"X": x}, {"Y": y})


CASES = {
    **{f"ring_{size}": partial(ring, size) for size in (1, 2, 4)},
    "drained": drained,
    **{f"gift_{axes}d": partial(gift, axes) for axes in range(1, 6)},
}


@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_numpy(name, device):
    case = CASES[name]()
    for seed in range(4):
        case.check(on_device(case, device, seed))


@pytest.mark.parametrize("name", CASES)
def test_kernels_compile_cleanly(name):
    binary = compiled(CASES[name]())
    assert "warning" not in binary.log
    assert binary.functions["kernel"].stack_bytes == 0
    assert not binary.wgmma_serialized


INITIALIZED = "nau::cluster_sync();  // initialized"
RELEASE = "if (t < 2) nau::barrier_arrive_remote(empty + step % 2, t);"
# Rank 0 knows that the first phase was expected, but not that it has ended.
SECOND = """if (t == 0 && rank % 2) nau::barrier_wait(full, 0), nau::barrier_expect(full, 128);
  nau::cluster_arrive(), nau::cluster_wait();
  if (t == 0 && rank == 0) nau::tma_multicast(box + 32, X, full, 0b1010, 0);"""
SIGNAL = """if (t == 0 && rank == 0) nau::store_remote(box, 2, 7), nau::barrier_arrive_remote(full, 2);
  if (rank == 2) nau::barrier_wait(full, 0), nau::load(box);"""


@pytest.mark.parametrize(
    ("make", "old", "new", "message"),
    [
        (ring, INITIALIZED, "nau::sync();", r"this multicast goes to block \d, which may not have started"),
        (
            ring,
            INITIALIZED,
            "nau::sync(), nau::cluster_arrive(), nau::cluster_wait();",
            "this multicast is not ordered with the barrier_init .* a cluster_sync is missing",
        ),
        (ring, "nau::fence_async();", "", "may not see the barrier_init"),
        (ring, ALL_DONE, "", r"this remote arrival goes to block \d, which may have exited"),
        (
            ring,
            RELEASE,
            "if (t < 2) nau::barrier_arrive(empty + step % 2);",
            r"of block \d: this multicast is not ordered with .* a barrier_arrive_remote",
        ),
        (ring, "step % 2, t);", "step % 2, t + 1);", "this remote arrival names rank 2"),
        (ring, "(64 + 8 * rank) * 128", "64 * 128", "this multicast is not ordered with the multicast"),
        (ring, "step % 2, ALL,", "step % 2, 1 << rank,", "lacks 0 arrivals and 1024 bytes"),
        (gift, "0b1010", "0b11010", "this multicast names rank 4"),
        (gift, "0b1010", "0", "this multicast's mask names no block"),
        (gift, "0b1010", "0b1110", "block 2, .* ends with this TMA load in flight"),
        (
            gift,
            "nau::barrier_wait(full, 0),",
            "nau::cluster_arrive(), nau::cluster_wait(),",
            "multicast .* a barrier_wait",
        ),
        (gift, "if (t == 0) nau::barrier_init", "if (t == 0 && rank < 3) nau::barrier_init", "not initialized"),
        (gift, ALL_DONE, "", "block 0, .* may exit before this multicast has reached the others"),
        (gift, ALL_DONE, SECOND, "may be counted in an earlier phase of the barrier at shared byte 256 of block 1"),
        (gift, ALL_DONE, SIGNAL, "this load is not ordered with the remote store .* a cluster_sync is missing"),
    ],
)
def test_a_wrong_line_is_caught(make, old, new, message):
    case = make().edited(re.escape(old), new)
    for seed in range(4):
        with pytest.raises(DeviceError, match=message):
            case.emulated(seed)
