"""Small kernels that do not depend on each other share a launch, and all others keep their order."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import check

import nautilus
from nautilus.codegen.batching import batch_launches
from nautilus.codegen.module import KernelCode, Launch, LaunchLoop, Pointer
from nautilus.lang.ir.expr import Const, Var
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import DEFAULT_TARGET, TARGETS

TWO_SUMS = """
def both(A: f32[M, N], B: f32[K], scale: f32 = 0.5) -> (X: f32[M], Y: f32[K]) {
  X[i] = scale * sum(A[i, j] for j)
  Y[k] = B[k] + scale
}
schedule both {
  X: split(i, 2) -> io, ii; bind(io, to=block); threads(64)
  Y: split(k, 64) -> ko, ki; bind(ko, to=block); threads(64)
}
"""


def launch(name, read, written, threads=32, blocks=1, registers=0):
    """A launch that is also given a tensor of its own name, by which a test finds it in a batch."""
    tensors = (name, *read, *written)
    code = KernelCode((("void*", "p"),) * len(tensors), "", 1, registers)
    grid = Const(blocks) if isinstance(blocks, int) else blocks
    return Launch(name, grid, threads, 0, tuple(map(Pointer, tensors)), 1, tuple(range(1 + len(read))), code)


def batches(steps, memory_of=str):
    found, _ = batch_launches(steps, DEFAULT_TARGET, memory_of, ())
    return [sorted(x for x in step.tensors if x[0] == "k") if isinstance(step, Launch) else "loop" for step in found]


def test_independent_kernels_of_a_def_are_one_launch(device):
    source = check(TWO_SUMS, device=device, M=5, N=70, K=150)
    assert source.count("__global__") == 1


def test_small_products_on_tensor_cores_share_a_launch(device):
    text = """
    def both(X: bf16[16, 128], W: bf16[128, 128], Z: bf16[16, 128], V: bf16[64, 128])
        -> (A: f32[16, 128], B: f32[16, 64]) {
      A[i, j] = sum(X[i, k] * W[j, k] for k)
      B[i, j] = sum(Z[i, k] * V[j, k] for k)
    }
    schedule both {
      A: tensorize(wgmma)
      B: tensorize(wgmma)
    }"""
    source = check(text, device=device)
    assert source.count("__global__") == 1 and "const nau::TensorMap&" in source.partition("__global__")[2]
    assert not compile_cuda(source, TARGETS["sm_90a"]).wgmma_serialized


def test_a_kernel_in_a_batch_checks_all_of_its_assertion():
    checked = TWO_SUMS.replace("  X[i] =", '  assert all(B[k] < 9 for k), "too large"\n  X[i] =')
    kernel, a = nautilus.parse(checked, device="cpu"), np.ones((5, 70), np.float32)
    assert "_and_1_more" in kernel.source(a, np.ones(150, np.float32))
    for at in (0, 70, 149):
        with pytest.raises(nautilus.NautilusError, match="too large"):
            kernel(a, 9 * np.eye(150, dtype=np.float32)[at])


@pytest.mark.parametrize("seed", range(20))
def test_launches_that_conflict_keep_their_order(seed):
    draw, tensors = random.Random(seed), [f"t{at}" for at in range(40)]
    uses = {f"k{at}": (draw.sample(tensors, 2), draw.sample(tensors, 1)) for at in range(60)}
    found = batches([launch(name, *its, threads=draw.choice([32, 64])) for name, its in uses.items()])
    position = {name: at for at, batch in enumerate(found) for name in batch}
    assert len(found) < len(uses) == sum(map(len, found))
    for first, second in np.transpose(np.triu_indices(len(uses), 1)):
        (read, written), (read_later, written_later) = uses[f"k{first}"], uses[f"k{second}"]
        if {*written} & {*read_later, *written_later} or {*read} & {*written_later}:
            assert position[f"k{first}"] < position[f"k{second}"]


def test_a_launch_that_nothing_waits_for_is_put_off():
    chain = [launch("k0", "a", "b", 64), launch("k1", "b", "x"), launch("k2", "b", "c", 64), launch("k3", "c", "y")]
    assert batches(chain) == [["k0"], ["k2"], ["k1", "k3"]]


def test_names_of_one_memory_conflict():
    assert batches([launch("k0", "a", "b"), launch("k1", "c", "A")], str.lower) == [["k0"], ["k1"]]


def test_a_loop_orders_what_it_touches():
    loop = LaunchLoop("n", Const(3), (launch("k1", "b", "c"),))
    steps = [launch("k0", "a", "b"), loop, launch("k2", "c", "d"), launch("k3", "a", "e")]
    assert batches(steps) == [["k0", "k3"], "loop", ["k2"]]


def test_dynamic_grids_and_large_grids_with_other_needs_stay_apart():
    large = [launch(f"k{at}", "a", [f"t{at}"], blocks=5000, registers=x) for at, x in enumerate([8, 100, 16])]
    dynamic = [launch(f"k{at}", "a", [f"t{at}"], blocks=Var("N")) for at in (3, 4)]
    assert batches([*large, *dynamic]) == [["k0", "k2"], ["k1"], ["k3"], ["k4"]]


def test_a_small_grid_joins_a_large_one_only_if_their_needs_are_alike():
    sizes = [(5000, 8), (1, 100), (1, 16)]
    steps = [launch(f"k{at}", "a", [f"t{at}"], blocks=n, registers=x) for at, (n, x) in enumerate(sizes)]
    assert batches(steps) == [["k0", "k2"], ["k1"]]


def test_equal_batches_are_one_kernel():
    def layer(n):
        return [replace(launch(f"k{x}{n}", [f"a{n}", f"b{n}"], [f"{x}{n + 1}"]), function=x) for x in "ab"]

    steps, kernels = batch_launches([*layer(0), *layer(1)], DEFAULT_TARGET, str, ())
    assert [step.function for step in steps] == [*kernels] * 2 and steps[0].arguments != steps[1].arguments


def test_a_batch_has_at_most_four_kilobytes_of_parameters():
    steps, _ = batch_launches([launch(f"k{at}", "a", [f"t{at}"]) for at in range(600)], DEFAULT_TARGET, str, ())
    assert len(steps) == 3 and all(8 * len(step.arguments) <= 4096 for step in steps)
