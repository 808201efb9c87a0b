"""Launching on a card, with modules whose CUDA is written out here, so that no fault of the compiler can show."""

import math

import numpy as np
import pytest

from nautilus.codegen.module import Launch, Module, Pointer, Scalar, TensorMap, Workspace
from nautilus.errors import DeviceError
from nautilus.lang.ir.dtypes import BOOL, DTYPES, F32, F64, I32, I64, U32, U64
from nautilus.lang.ir.expr import ONE, Const, Var
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.gpu import target_at_hand
from nautilus.runtime.launch import Executable

pytestmark = pytest.mark.gpu

TWO_STEPS = """
extern "C" __global__ void scale(const float* x, float* w, float factor, int n) {
  int i = blockIdx.x * 64 + threadIdx.x;
  if (i < n) w[i] = x[i] * factor;
}
extern "C" __global__ void flip(long long n, const float* w, float* y) {
  extern __shared__ float staged[];
  int i = blockIdx.x * 64 + threadIdx.x;
  if (i < n) y[i] = *(volatile float*)&staged[20000 + threadIdx.x] = w[n - 1 - i];
}
"""

SCALARS = """
extern "C" __global__ void echo(bool a, double b, int c, long long d, unsigned e, float f,
                                unsigned long long g, double* y) {
  y[0] = a, y[1] = b, y[2] = c, y[3] = d, y[4] = e, y[5] = f, y[6] = g;
}
"""

READ_BOX = r"""
struct alignas(64) TensorMap { unsigned long long bits[16]; };
extern "C" __global__ void read_box(char* y, const __grid_constant__ TensorMap map) {
  __shared__ alignas(1024) char box[BYTES];
  __shared__ unsigned long long barrier;
  unsigned to = __cvta_generic_to_shared(box), bar = __cvta_generic_to_shared(&barrier), done = 0;
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(bar) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], BYTES;" ::"r"(bar) : "memory");
  asm volatile("cp.async.bulk.tensor.RANKd.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {ORIGIN}], [%2];" ::"r"(to), "l"(&map), "r"(bar), "r"(0) : "memory");
  for (int tries = 0; !done && tries < 100000; ++tries)
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(bar) : "memory");
  for (int i = 0; i < BYTES; ++i) y[i] = box[i];
}
"""


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def hopper():
    if "tma" not in target_at_hand().instructions:
        pytest.skip("needs a GPU with TMA")


def load(source, *launches, workspaces=()):
    module = Module(source, target_at_hand(), launches, workspaces)
    return Executable(module, cached_binary(source, module.target))


def two_steps():
    n = Var("N")
    return load(
        TWO_STEPS,
        Launch("scale", (n + 63) // 64, 64, 0, (Pointer("X"), Pointer("W"), Scalar("f", F32), Scalar("N", I32))),
        Launch("flip", (n + 63) // 64, 64, 90_000, (Scalar("N", I64), Pointer("W"), Pointer("Y"))),
        workspaces=(Workspace("W", n * 4),),
    )


def read_box(dtype, shape, strides, box, swizzle=0):
    source = READ_BOX.replace("BYTES", str(math.prod(box) * dtype.bytes)).replace("RANK", str(len(box)))
    tensor_map = TensorMap("X", dtype, shape, strides, box, swizzle)
    return load(
        source.replace("ORIGIN", ", ".join(["%3"] * len(box))),
        Launch("read_box", ONE, 1, 0, (Pointer("Y"), tensor_map)),
    )


def test_the_target_describes_the_card(cupy):
    properties, target = cupy.cuda.runtime.getDeviceProperties(0), target_at_hand(0)
    assert target.card == properties["name"].decode()
    assert target.name.rstrip("a") == f"sm_{properties['major']}{properties['minor']}"
    assert target.multiprocessors == properties["multiProcessorCount"]
    assert target.shared_per_block == properties["sharedMemPerBlockOptin"]
    assert target.threads_per_multiprocessor == properties["maxThreadsPerMultiProcessor"]
    assert target.l2_bytes == properties["l2CacheSize"]


def test_kernels_run_in_order_through_a_workspace(cupy):
    executable = two_steps()
    for n, factor in [(1000, 2), (65, 0.5), (0, 1), (1000, -3)]:
        values = np.arange(n, dtype=np.float32)
        x, y = cupy.asarray(values), cupy.empty(n, np.float32)
        executable.launch({"X": x.data.ptr, "Y": y.data.ptr}, {"N": n, "f": factor})
        np.testing.assert_array_equal(y.get(), values[::-1] * factor)


def test_a_grid_that_is_too_large_is_refused():
    with pytest.raises(DeviceError, match="4,294,967,296 blocks, and the limit is 2,147,483,647"):
        load(TWO_STEPS, Launch("scale", Const(2**32), 64, 0, ())).launch({}, {})


def test_scalars_of_every_carrier_type(cupy):
    values = {BOOL: True, F64: 1e-300, I32: -7, I64: -(2**40), U32: 2**32 - 1, F32: 0.25, U64: 2**63}
    echo = load(SCALARS, Launch("echo", ONE, 1, 0, (*(Scalar(t.name, t) for t in values), Pointer("Y"))))
    y = cupy.empty(7)
    echo.launch({"Y": y.data.ptr}, {t.name: value for t, value in values.items()})
    assert y.get().tolist() == list(values.values())


@pytest.mark.parametrize(("rank", "name"), [(1, "f64"), (2, "bf16"), (2, "i16"), (3, "f8e4m3"), (4, "f32"), (5, "i64")])
def test_a_tensor_map_follows_its_array_and_pads_with_zeros(cupy, hopper, rank, name):
    dtype = DTYPES[name]
    shape, box = (3,) * (rank - 1) + (48,), (*(4, 2, 2, 2)[: rank - 1], 64)
    values = np.random.default_rng(0).integers(1, 100, (2, *shape)).astype(f"u{dtype.bytes}")
    strides = tuple(map(Const, values.strides[1:-1][::-1]))
    executable = read_box(dtype, tuple(map(Const, shape[::-1])), strides, box[::-1])
    x, y = cupy.asarray(values), cupy.empty(box, values.dtype)
    for which in (0, 1, 1, 0):
        executable.launch({"X": x[which].data.ptr, "Y": y.data.ptr}, {})
        np.testing.assert_array_equal(y.get(), np.pad(values[which], (0, 16))[tuple(map(slice, box))])


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_swizzled_map_with_a_dynamic_extent(cupy, hopper, swizzle):
    chunks = swizzle // 16
    values = np.arange(1, 16 * swizzle // 4 + 1, dtype=np.int32).reshape(16, -1)
    executable = read_box(I32, (Const(swizzle // 4), Var("M")), (Const(swizzle),), (swizzle // 4, 16), swizzle)
    x, y = cupy.asarray(values), cupy.empty((16 * chunks, 4), np.int32)
    chunk = np.arange(16 * chunks)
    for rows in (16, 5):
        executable.launch({"X": x.data.ptr, "Y": y.data.ptr}, {"M": rows})
        want = np.where(np.arange(16)[:, None] < rows, values, 0).reshape(-1, 4)
        np.testing.assert_array_equal(y.get()[chunk ^ (chunk // 8 % chunks)], want)
