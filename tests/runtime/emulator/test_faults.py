"""Broken kernels are caught whatever the order of their threads, with the cause and the place."""

import re
from dataclasses import replace

import numpy as np
import pytest
from runtime.emulator.harness import module_of
from runtime.emulator.record import CASES

from nautilus.codegen.module import Workspace
from nautilus.errors import DeviceError
from nautilus.lang.ir.expr import Const
from nautilus.runtime.emulator import emulate

SEEDS = range(6)


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("tiled", "published", "race on shared byte .* a barrier is missing"),
        ("tiled", "consumed", "race on shared byte .* a barrier is missing"),
        ("ring_f16", "landed", "not ordered with the cp.async .* a copy_wait"),
        ("ring_f16", "published", "race on shared byte .*cp.async"),
        ("ring_f16", "consumed", "race on shared byte .*cp.async"),
        ("roles", "initialized", "not initialized yet|not ordered with the barrier_init"),
        ("roles", "slot free", "not ordered with the (TMA load|wgmma)|more than its 1 arrivals"),
        ("roles", "slot full", "race on shared byte .*TMA load"),
        ("roles", "registers ready", "a wgmma_fence is missing"),
        ("roles", "previous product", "this TMA load is not ordered with the wgmma .* a wgmma_wait"),
        ("roles", "release", "deadlock\n  thread 0: in barrier_wait"),
        ("roles", "last product", "not ordered with the wgmma|wrote to an accumulator"),
        ("roles", "previous store", "this store is not ordered with the TMA store .* a tma_wait"),
        ("roles", "staging free", "this store is not ordered with the TMA store"),
        ("roles", "staging visible", "this TMA store may not see the store .* a fence_async is missing"),
        ("roles", "staging full", "race on shared byte .*TMA store"),
        ("roles", "last store", "ends with this TMA store in flight"),
    ],
)
def test_a_missing_line_is_caught(name, line, message):
    case = CASES[name]().edited(f".*// {line}\n", "\n")
    for seed in SEEDS:
        with pytest.raises(DeviceError, match=message):
            case.emulated(seed)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tiled", "i < 40 && k", "k", "out of bounds: this load of 4 bytes"),
        ("tiled", "if (i < 40 && j < 24)", "", "out of bounds: this store of 4 bytes"),
        ("tiled", "a + 256", "a + 257", "at byte 2048 of shared memory, which has 2048"),
        ("tiled", "nau::sync();  // consumed", "if (i < 40) nau::sync();", "deadlock|race on shared"),
        ("tiled", "nau::sync();  // consumed", "if (x) nau::sync();\nelse nau::sync();", "threads diverge"),
        ("pairs", "nau::store(partial + t / 16 * 3, high)", "nau::store(partial, high)", "not ordered with the store"),
        ("pairs", "arrive_group(1, 64)", "arrive_group(1, 96)", "barrier 1 is given (64|96) threads"),
        ("pairs", "sync_group(1, 64)", "sync_group(1, 48)", "not a whole number of warps"),
        ("ring_f16", "k + t / 4 < 72", "true", "out of bounds: this cp.async"),
        ("ring_f16", "lane / 16 * 8", "lane / 16 * 4", "misaligned: this ldmatrix"),
        ("ring_f16", "if (k < 72) {", "if (true) {", "ends with this cp.async in flight"),
        ("roles", "192 * 128", "128 * 128", "expects too few bytes|TMA load .*barrier_wait|deadlock"),
        ("roles", "192 * 128", "193 * 128", "lacks 0 arrivals and 128 bytes"),
        ("roles", "claim_registers<232>", "claim_registers<240>", "in claim_registers"),
        ("roles", "nau::wgmma_commit();", "nau::wgmma_commit(); acc[3] *= 2;", "wrote to an accumulator"),
        ("roles", "nau::descriptor(b + i,", "nau::descriptor(b + i + t / 32 * 8,", "different descriptors"),
        ("box_2d", "nau::fence_async();", "", "may not see the barrier_init"),
        ("box_2d", "full, 24, -2", "full, 24", "has 1 coordinates, and its map has 2 axes"),
        ("box_2d", "full, 24, -2", "full, 3, 0", "starts at byte 6 of a row"),
        ("box_2d", "box, 32, 3", "box, 32, -1", "negative coordinate"),
        ("box_2d", "shared_memory() + 1024", "shared_memory() + 64", "needs a multiple of 128"),
        ("box_2d", "nau::barrier_wait(full, 0);", "return;", "ends with this TMA load in flight"),
        ("operands_64_shifted", "nau::wgmma_commit();", "nau::wgmma_commit(); return;", "this wgmma in flight"),
    ],
)
def test_a_wrong_line_is_caught(name, old, new, message):
    case = CASES[name]().edited(re.escape(old), new)
    for seed in SEEDS:
        with pytest.raises(DeviceError, match=message):
            case.emulated(seed)


def test_an_accumulator_read_before_its_wait_is_nan():
    early = "nau::wgmma_commit(); const float early = d[0]; nau::wgmma_wait<0>(); d[0] = early;"
    result = CASES["operands_64_shifted"]().edited(r"nau::wgmma_commit\(\);", early).emulated()["C"]
    assert np.isnan(result[:, 0, 0]).all()
    assert not np.isnan(result[:, 0, 1]).any()


def run(body, x=None, **options):
    code = f'extern "C" __global__ void kernel(float* X) {{\nfloat* s = (float*)nau::shared_memory();\n{body}\n}}'
    x = np.zeros(64, np.float32) if x is None else x
    emulate(module_of(code, ["X"], shared=256, **options), {"X": x}, {})
    return x


def test_a_fault_names_the_kernel_block_thread_and_line():
    body = "if (blockIdx.x == 2 && threadIdx.x == 5) nau::store(X + 64, 1.f);"
    with pytest.raises(DeviceError) as caught:
        run(body, blocks=4)
    assert re.fullmatch(
        r"kernel kernel, block 2, thread 5, line (\d+): out of bounds: this store of 4 bytes is at byte 256 "
        rf"of X, which has 256\n  \1 \| {re.escape(body)}",
        str(caught.value),
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("float r[4]; nau::load_vector<4>(r, X + 2);", "misaligned: this load at byte 8 of X"),
        ("nau::load(X - 1);", "at byte -4 of X"),
        ("float r[4]; r[threadIdx.x] = 1;", "outside a thread's own array"),
        ("nau::store(X, 1 / (int)threadIdx.x);", "divided by zero"),
        ("int d = threadIdx.x - 1; if (d) nau::store(X, (-2147483647 - 1) / d);", "division overflows"),
        ("float* p = nullptr; p[threadIdx.x] = 1;", "the kernel crashed"),
        ("float r[1 << 20]; r[0] = 1;", "too much local memory"),
        ("if (threadIdx.x < 16) nau::shuffle_xor(1, 1);", "threads 0 to 15: in shuffle_xor .*\n.*16 to 31: ended"),
        ("nau::copy_async<4>(X, X, true);", "needs an address in shared memory"),
        ("nau::barrier_arrive((nau::Barrier*)s);", "not initialized"),
    ],
)
def test_the_process_survives(body, message):
    with pytest.raises(DeviceError, match=message):
        run(body)
    assert run("nau::store(X + threadIdx.x, 1.f);").sum() == 32


def test_shared_memory_starts_poisoned_in_each_block():
    body = "nau::store(X + blockIdx.x, nau::load(s)); nau::store(s, 1.f);"
    assert np.isnan(run(body, blocks=64, threads=1)).all()


def test_a_race_with_a_read_long_ago_is_still_caught():
    """Enough accesses in between that the detector has had to discard what it no longer needs."""
    body = """if (threadIdx.x == 0) nau::load(s + 63);
        for (int i = 0; i < 150000; ++i) { nau::store(s + threadIdx.x, 1.f);
          nau::load(s + threadIdx.x); }
        nau::warp_uniform(0);
        if (threadIdx.x == 1) nau::store(s + 63, 2.f);"""
    with pytest.raises(DeviceError, match=r"byte 252: this store is not ordered with the load of thread 0"):
        run(body, threads=2)


def test_gaps_and_read_only_arrays_are_not_written():
    rows = np.zeros((4, 16), np.float32)[:, :10]
    assert run("nau::store(X + 25, 1.f);", rows)[1, 9] == 1
    with pytest.raises(DeviceError, match="at byte 104 of X touches a gap"):
        run("nau::store(X + 26, 1.f);", rows)
    with pytest.raises(DeviceError, match="X, which is read-only"):
        run("nau::store(X, 1.f);", np.broadcast_to(np.float32(0), (8,)))


@pytest.mark.parametrize(("name", "width"), [("box_1d", 37), ("box_2d", 77)])
def test_a_tma_store_to_a_ragged_row_overruns_a_view(name, width):
    case = CASES[name]()
    arrays = case.arrays()
    with pytest.raises(DeviceError, match="out of bounds: this TMA store's last, unclipped piece of 16 bytes"):
        emulate(case.module, {**arrays, "Y": arrays["Y"][..., :width]}, {})


def test_plain_indexing_past_a_workspace_is_caught():
    code = 'extern "C" __global__ void kernel(float* W) { W[threadIdx.x] = 1; }'
    with pytest.raises(DeviceError, match="outside the workspace W"):
        emulate(module_of(code, ["W"], workspaces=(Workspace("W", Const(124)),)), {}, {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": (Const(200),)}, "strides that are multiples of 16"),
        ({"strides": ()}, "all but the first with a stride"),
        ({"box": (64, 257)}, "box extents from 1 to 256"),
        ({"box": (4, 8), "swizzle": 0}, "rows are a multiple of 16 bytes"),
        ({"swizzle": 64}, "as wide as the swizzle"),
        ({"shape": (Const(0), Const(11))}, "the map of an empty tensor"),
    ],
)
def test_a_tensor_map_is_checked_as_the_driver_would(change, message):
    case = CASES["box_2d"]()
    launch = case.module.launches[0]
    launch = replace(launch, arguments=(replace(launch.arguments[0], **change), *launch.arguments[1:]))
    with pytest.raises(DeviceError, match=message):
        emulate(replace(case.module, steps=(launch,)), case.arrays(), {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threads": 512}, "512 threads: the limit is 256"),
        ({"shared_bytes": 300_000}, "300000 bytes of shared memory: the limit is 232448"),
        ({"blocks": Const(2**31)}, "2147483648 blocks"),
        ({"arguments": ()}, "takes parameters 'ppp', and is given ''"),
    ],
)
def test_a_launch_is_checked(change, message):
    case = CASES["tiled"]()
    with pytest.raises(DeviceError, match=message):
        emulate(replace(case.module, steps=(replace(case.module.launches[0], **change),)), case.arrays(), {})
