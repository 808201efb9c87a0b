"""Clusters: what their blocks exchange on each device, and the faults that the emulator finds between them."""

import re
from dataclasses import replace

import numpy as np
import pytest
from runtime.emulator.harness import C_TYPES, Case, kernel_text, module_of, scrambled
from runtime.emulator.record import compiled, on_device

from nautilus.errors import DeviceError
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.ir.expr import Const
from nautilus.runtime.emulator import emulate
from nautilus.targets import TARGETS

TYPES = ["bool", "i8", "bf16", "i32", "u32", "i64", "u64", "f32", "f64"]


def exchange(dtype="i32", size=4, threads=48, pair=False):
    noise = scrambled(3 * size * threads, 1).reshape(3, size, threads)
    x = values = (noise % 2 if dtype == "bool" else noise.view(np.int64)).astype(DTYPES[dtype].numpy)
    if pair:
        x = np.zeros(noise.shape, np.dtype([("value", values.dtype), ("index", np.int64)], align=True))
        x["value"], x["index"] = values, -noise.view(np.int64)
    name = f"nau::Pair<{C_TYPES[dtype]}>" if pair else C_TYPES[dtype]
    code = kernel_text("exchange", T=name, SIZE=size, THREADS=threads)
    module = module_of(code, ["X", "Pushed", "Pulled"], 3 * size, threads, 2 * threads * x.itemsize, cluster=size)
    return Case(module, {"X": x}, {"Pushed": np.roll(x, 1, 1)[..., ::-1], "Pulled": np.roll(x, -2, 1)})


def written(body, expected=None, size=2, threads=64):
    code = f"""extern "C" __global__ void __cluster_dims__({size}, 1, 1) kernel(int* Y) {{
      int* s = (int*)nau::shared_memory();
      const int t = threadIdx.x, rank = blockIdx.x % {size};
      {body}
    }}"""
    module = module_of(code, ["Y"], size, threads, 256, cluster=size)
    return Case(module, {}, {"Y": np.int32(expected or [0])})


@pytest.mark.parametrize("dtype", TYPES)
def test_blocks_exchange_every_type(dtype, device):
    case = exchange(dtype)
    case.check(on_device(case, device))


@pytest.mark.parametrize("dtype", ["bool", "f32", "f64"])
def test_blocks_exchange_pairs(dtype, device):
    case = exchange(dtype, pair=True)
    arrays = on_device(case, device)
    for name, want in case.expected.items():
        assert arrays[name].tolist() == want.tolist()


@pytest.mark.parametrize(("size", "threads"), [(2, 1), (3, 33), (5, 128), (7, 32), (8, 1024)])
def test_clusters_of_each_size(size, threads, device):
    case = exchange(size=size, threads=threads)
    for seed in range(2):
        case.check(on_device(case, device, seed))


@pytest.mark.parametrize(("dtype", "pair"), [*((dtype, False) for dtype in TYPES), ("bool", True), ("f64", True)])
def test_exchanges_compile_without_warnings_or_local_memory(dtype, pair):
    binary = compiled(exchange(dtype, pair=pair))
    assert "warning" not in binary.log
    assert binary.functions["kernel"].stack_bytes == 0


def test_the_barrier_does_not_wait_for_threads_or_blocks_that_have_exited(device):
    body = """if (t >= 40 || rank == 2) return;
      nau::cluster_sync();
      if (t == 0) nau::store_remote(s, 1 - rank, 10 + rank);
      nau::cluster_sync();
      if (t == 39) nau::store(Y + rank, nau::load(s));"""
    case = written(body, [11, 10], size=3)
    for seed in range(6):
        case.check(on_device(case, device, seed))


def test_blocks_keep_their_own_barriers_and_may_store_one_value_at_once(device):
    body = """nau::cluster_arrive();
      for (int i = 0; i < rank; ++i) nau::sync();
      nau::cluster_wait();
      nau::store_remote(s, 0, 7);
      nau::cluster_sync();
      if (rank == 0) nau::store(Y, nau::load(s));"""
    case = written(body, [7], size=4)
    case.check(on_device(case, device))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("started|all started", r"this remote store goes to block \d+, which may not have started"),
        ("started", "the thread waits for itself; a cluster_arrive is missing"),
        ("delivered", r"race on shared byte .* of thread \d+ of block \d+ .* a cluster_sync is missing"),
        ("all done", r"this remote load goes to block \d+, which may have exited"),
    ],
)
def test_a_missing_barrier_is_caught(lines, message):
    case = exchange().edited(f".*// ({lines})\n", "\n")
    for seed in range(6):
        with pytest.raises(DeviceError, match=message):
            case.emulated(seed)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nau::cluster_sync();  // delivered", "nau::sync();", "race on shared byte .* a cluster_sync is missing"),
        ("nau::cluster_sync();  // delivered", "nau::cluster_arrive(), nau::cluster_wait();", "race on shared byte"),
        ("nau::cluster_sync();  // all done", "nau::cluster_arrive(), nau::cluster_wait();", "may have exited"),
        ("nau::cluster_sync();  // all done", "if (rank) nau::cluster_sync();", "may have exited"),
        ("nau::cluster_wait();", "nau::cluster_arrive();", "arrives at the cluster's barrier twice"),
        ("(rank + 1) % 4", "0", r"race on shared byte .*: this remote store is not ordered with the remote store"),
        ("(rank + 1) % 4", "rank + 1", "this remote store names rank 4, and the cluster has ranks 0 to 3"),
        ("(rank + 2) % 4", "rank - 1", "this remote load names rank -1"),
        ("load_remote(outbox + t", "load_remote(outbox + t + 1", "at byte 384 of shared memory, which has 384"),
        ("load_remote(outbox + t", "load_remote(X + t", "this remote load needs an address in shared memory"),
    ],
)
def test_a_wrong_line_is_caught(old, new, message):
    case = exchange().edited(re.escape(old), new)
    for seed in range(6):
        with pytest.raises(DeviceError, match=message):
            case.emulated(seed)


def test_a_race_names_both_blocks():
    body = """nau::cluster_sync();
      if (t == 5 + rank) nau::store_remote(s + 1, 2, rank);
      nau::cluster_sync();"""
    one = r"block (\d), thread (\d), .* byte 4( of block 2)?: .* of thread (\d) of block (\d)"
    with pytest.raises(DeviceError, match=one) as caught:
        written(body, size=3).emulated()
    block, thread, owner, other_thread, other_block = re.search(one, str(caught.value)).groups()
    assert int(thread) - int(block) == int(other_thread) - int(other_block) == 5
    assert (owner is None) == (block == "2")


def test_a_deadlock_says_where_each_block_waits():
    case = written("if (rank == 1 && t < 32) nau::sync(); else nau::cluster_sync();")
    waits = ["block 0, threads 0 to 63: in cluster_sync", "block 1, threads 0 to 31: in sync", "block 1, threads 32"]
    with pytest.raises(DeviceError, match="deadlock\n  " + ".*\n  ".join(waits)):
        case.emulated()


@pytest.mark.parametrize(
    ("change", "target", "message"),
    [
        ({"blocks": Const(10)}, "sm_90a", "clusters of 4 blocks: the grid has 10"),
        ({"cluster": 1}, "sm_90a", "its __cluster_dims__ is 4, 1, 1"),
        ({"cluster": 12}, "sm_90a", "12 blocks in a cluster: the limit is 8"),
        ({"threads": 64}, "sm_90a", "64 threads: the limit is 48"),
        ({}, "sm_80", "4 blocks in a cluster: the limit is 1"),
    ],
)
def test_a_launch_is_checked(change, target, message):
    case = exchange().edited(r".*nau::(cluster_|\w+_remote).*", "")
    module = replace(case.module, target=TARGETS[target], steps=(replace(case.module.launches[0], **change),))
    with pytest.raises(DeviceError, match=message):
        emulate(module, case.arrays(), {})
