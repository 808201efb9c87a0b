"""Overlapped launches: what a kernel may do before it waits for the one ahead of it."""

import ctypes
import re

import numpy as np
import pytest
from cuda.bindings import driver
from support import MATMUL, scheduled

import nautilus
from nautilus.codegen.module import Launch
from nautilus.lang.ir.expr import ONE
from nautilus.runtime import nvrtc
from nautilus.runtime.launch_config import config_of
from nautilus.targets import TARGETS

LINEAR = "def f(X: bf16[1, K], W: bf16[N, K]) -> Y: bf16[1, N] { Y[i, j] = sum(X[i, k] * W[j, k] for k) }"
CHECKED = """def f(X: bf16[64, 64], Index: i32[64]) -> (Y: f32[64, 64], Z: f32[64]) {
  assert all(Index[i] >= 0 for i)
  Y[i, j] = sum(X[i, k] * X[j, k] for k if k <= i)
  Z[i] = X[Index[0] % 64, i]
}"""
ROLES = (
    "C: tile(i, j, 64, 64) -> io, jo, ii, ji; split(k, 64) -> ko, ki; bind(io, jo, to=block); tensorize(wgmma)\n"
    "A, B: cache(shared, at=C.ko, via=tma)"
)


def module_of(text, target="sm_90a", **given):
    return nautilus.parse(text, target=target, device="cpu").given(**given)._scheduled(out=None)[1].module


def before_waits(module):
    """The PTX of each kernel, up to the branch after its wait."""
    entries = nvrtc.ptx(module.source, module.target).split(".entry")[1:]
    assert all(launch.waits for launch in module.launches) and len(entries) == len(module.launches)
    return [re.match(r"(?s).*?griddepcontrol.wait.*?\bbra\b", entry)[0] for entry in entries]


def test_only_set_up_comes_before_the_wait():
    (product,) = before_waits(module_of(scheduled(MATMUL, ROLES), M=128, N=128, K=256, T="bf16"))
    assert "mbarrier.init" in product and "prefetch.tensormap" in product
    checked = module_of(scheduled(CHECKED, "Y: tensorize(mma)", "f"))
    assert "require" in checked.source and "fallback" in checked.source
    for text in (product, *before_waits(checked)):
        assert not re.search(r"\b(ld|st|atom|red)\.global|cp\.async\.(bulk\.tensor|c[ag])|launch_dependents", text)


def test_a_gpu_that_cannot_overlap_gets_no_wait():
    module = module_of(LINEAR, "sm_80", N=256, K=512)
    assert "await" not in module.source and not any(launch.waits for launch in module.launches)
    newer = module_of(LINEAR, "sm_120", N=256, K=512)  # whose instructions an older card has, so that may run it
    assert "griddepcontrol" in nvrtc.ptx(newer.source, newer.target)
    assert "griddepcontrol" not in nvrtc.ptx(newer.source, TARGETS["sm_80"])


def test_the_driver_reads_a_launch_as_it_is_meant():
    config = config_of(Launch("", ONE, 96, 777, (), waits=True), 5, may_overlap=True)
    config.stream = 1 << 40
    seen = driver.CUlaunchConfig(_ptr=ctypes.addressof(config))
    assert (seen.gridDimX, seen.gridDimY, seen.gridDimZ, seen.blockDimX, seen.blockDimZ) == (5, 1, 1, 96, 1)
    assert (seen.sharedMemBytes, int(seen.hStream), seen.numAttrs) == (777, 1 << 40, 1)
    attribute = driver.CUlaunchAttribute(_ptr=ctypes.addressof(config.attributes.contents))
    assert attribute.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION")
    assert attribute.value.programmaticStreamSerializationAllowed == 1
    assert config_of(Launch("", ONE, 96, 0, ()), 5, may_overlap=True).attribute_count == 0


STEP = "def step(X: i32[N]) -> Y: i32[N] { Y[i] = (X[(i + 4099) % N] + 3 * X[N - 1 - i] + X[0]) % 1009 }"
BUMP = "def bump(X: i32[N]) -> X' { X'[i] = X[i] + i % 7 }"


@pytest.mark.gpu
@pytest.mark.parametrize("size", [5000, 1 << 18, 1 << 22])
@pytest.mark.parametrize("is_graph", [False, True])
def test_a_chain_sees_every_write_and_no_stale_line(size, is_graph):
    """Two arrays take turns, so each kernel reads lines that the cache held, and writes what the last one read."""
    import cupy

    step, bump = nautilus.parse(STEP), nautilus.parse(BUMP)
    want = np.arange(size, dtype=np.int32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.asarray(want), cupy.zeros(size, np.int32)
        bump(step(x, out=y))
        if is_graph:
            stream.begin_capture()
        for _ in range(20):
            bump(step(x, out=y))
            step(y, out=x)
            cupy.add(x, 1, out=x)
            step(step(x, out=y), out=x)
        if is_graph:
            stream.end_capture().launch(stream)
        found = x.get()

    def stepped(values):
        return (np.roll(values, -4099) + 3 * values[::-1] + values[0]) % 1009

    for _ in range(20):
        want = stepped(stepped(stepped(stepped(want) + np.arange(size, dtype=np.int32) % 7) + 1))
    np.testing.assert_array_equal(found, want)


@pytest.mark.parametrize(("rows", "terms", "is_early"), [(1280, 4096, False), (1280, 64, True), (32768, 4096, True)])
def test_one_long_wave_of_blocks_does_not_start_early(rows, terms, is_early):
    tiled = "C: tile(i, j, 64, 64) -> io, jo, ii, ji; bind(io, jo, to=block)"
    module = module_of(scheduled(MATMUL, tiled), M=rows, N=1280, K=terms, T="f32")
    assert module.launches[-1].waits == is_early
    assert ("await_earlier_kernels<0>" in module.source) != is_early


@pytest.mark.parametrize(("terms", "is_early"), [(64, True), (4096, False)])
def test_a_persistent_block_counts_only_its_own_tiles(terms, is_early):
    tiled = "C: tile(i, j, 64, 64) -> io, jo, ii, ji; bind(io, jo, to=block); persistent()"
    module = module_of(scheduled(MATMUL, tiled), M=1280, N=1280, K=terms, T="f32")
    assert module.launches[-1].waits == is_early


def test_a_fallback_starts_early_however_long_it_could_take():
    text = "def f(A: bf16[N, N], B: bf16[N, N]) -> C: f32[N, N] { C[i, j] = sum(A[i, k] * B[k, j] for k if k <= i) }"
    fallback = module_of(text, N=4096).launches[-1]
    assert "fallback" in fallback.function and fallback.waits
