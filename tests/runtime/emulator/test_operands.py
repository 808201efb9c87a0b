"""Products on tf32, fp8 and bytes, the words that feed them, and descriptors of windows, on each device."""

from functools import partial

import numpy as np
import pytest
from runtime.emulator.harness import C_TYPES, Case, kernel_text, map_of, module_of, scrambled, small_integers
from runtime.emulator.instruction_cases import product
from runtime.emulator.record import compiled, on_device

from nautilus.errors import CompilerBug
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS

TYPES = ["f32", "f8e4m3", "f8e5m2", "i8", "u8"]


def factors(dtype, m, n):
    """A and B with rows of 128 bytes, where the sums start, and A B^T in the accumulator's type."""
    k = 128 // DTYPES[dtype].bytes
    if dtype in ("i8", "u8"):
        a, b = (
            scrambled(rows * k, rows + i).astype(DTYPES[dtype].numpy).reshape(rows, k) for i, rows in enumerate((m, n))
        )
        ends = np.where(scrambled(m * n, 3) % 2, 2**31 - 9, 9 - 2**31)  # so that many sums wrap
        return a, b, ends.astype(np.int32).reshape(m, n), a.astype(np.int32) @ b.astype(np.int32).T
    a, b = small_integers((m, k), dtype, 1), small_integers((n, k), dtype, 2)
    exact = product(a, b.T)
    if dtype == "f32":  # bits that must be dropped, and not rounded
        a, b = (np.where(x == 0, x, (x.view(np.uint32) | 0x1FFF).view(np.float32)) for x in (a, b))
    return a, b, small_integers((m, n), "f32", 3), exact


def warpgroup(dtype, swizzle, n):
    a, b, start, exact = factors(dtype, 64, n)
    chunk = (swizzle or 16) // a.itemsize
    maps = [map_of(name, dtype, x.shape[::-1], (chunk, len(x)), swizzle) for name, x in (("A", a), ("B", b))]
    code = kernel_text("terms", T=C_TYPES[dtype], D="int" if dtype in ("i8", "u8") else "float", SWIZZLE=swizzle, N=n)
    module = module_of(code, [*maps, "Words", "Start", "C"], threads=128, shared=(64 + n) * 128 + 8)
    inputs = {"A": a, "B": b, "Words": a.view(np.uint32).copy(), "Start": start}
    return Case(module, inputs, {"C": np.stack([start + exact, start + exact, exact])})


def warp(dtype):
    a, b, start, exact = factors(dtype, 16, 8)
    code = kernel_text("warp_terms", T=C_TYPES[dtype], D="int" if dtype in ("i8", "u8") else "float")
    module = module_of(code, ["A", "B", "Start", "C"], shared=24 * 128)
    return Case(module, {"A": a, "B": b, "Start": start}, {"C": start + exact})


def packed():
    code = """extern "C" __global__ void kernel(const float* X, const int* I, unsigned* Y) {
      const int t = threadIdx.x;
      float x[4];
      int i[4];
      nau::load_vector<4>(x, X + 4 * t), nau::load_vector<4>(i, I + 4 * t);
      nau::store(Y + t, nau::pack<nau::f8e4m3>(x[0], x[1], x[2], x[3]));
      nau::store(Y + 32 + t, nau::pack<nau::f8e5m2>(x[0], x[1], x[2], x[3]));
      nau::store(Y + 64 + t, nau::pack<signed char>(i[0], i[1], i[2], i[3]));
      nau::store(Y + 96 + t, nau::pack<unsigned char>(i[0], i[1], 0, i[3]));
      nau::store(Y + 128 + t, nau::pack<float>(x[0]));
    }"""
    x, i = np.linspace(-7.5, 7.5, 128, dtype=np.float32) ** 3, np.arange(-128, 256, 3, dtype=np.int32)
    rows = [x.astype(DTYPES["f8e4m3"].numpy), x.astype(DTYPES["f8e5m2"].numpy), i.astype(np.int8)]
    rows += [np.where(np.arange(128) % 4 == 2, 0, i).astype(np.uint8), x[::4].copy()]
    return Case(module_of(code, "XIY"), {"X": x, "I": i}, {"Y": np.stack([row.view(np.uint32) for row in rows])})


def rounded():
    """The result is also cut to 19 bits, as a tensor core would."""
    code = """extern "C" __global__ void kernel(const float* X, float* Y, float* Cut) {
      const float y = nau::to_tf32(nau::load(X + threadIdx.x));
      nau::store(Y + threadIdx.x, y);
      nau::store(Cut + threadIdx.x, nau::bit_cast<float>(nau::pack<float>(y) >> 13 << 13));
    }"""
    edges = [0, 1, 0x1000, 0x3000, 0x7FFFFF, 0x3F801000, 0x3F801001, 0x3F803000, 0x3FFFFFFF]
    edges += [0x7F7FEFFF, 0x7F7FF000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF]
    bits = np.concatenate([np.uint32(edges), scrambled(400, 1).astype(np.uint32)])
    x = np.concatenate([bits, bits ^ np.uint32(1 << 31)]).view(np.float32)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
        unit, largest = 2.0 ** (np.maximum(np.frexp(wide)[1], -125) - 11), (2 - 2.0**-10) * 2.0**127
        y = np.where(np.isfinite(wide), np.clip(np.rint(wide / unit) * unit, -largest, largest), wide).astype(
            np.float32
        )
    return Case(module_of(code, ["X", "Y", "Cut"], threads=len(x)), {"X": x}, {"Y": y, "Cut": y})


def windows(swizzle, pitch):
    x = small_integers((128, swizzle // 2), "bf16", 1)
    rows = np.arange(64) // 8 * pitch + np.arange(64) % 8
    c = np.stack([product(x[rows + first], x[rows[:24] + 8 - first].T) for first in range(9)])
    arguments = [map_of("X", "bf16", x.shape[::-1], x.shape[::-1], swizzle), "C"]
    code = kernel_text("windows", SWIZZLE=swizzle, PITCH=pitch)
    return Case(module_of(code, arguments, threads=128, shared=128 * swizzle + 8), {"X": x}, {"C": c})


PORTABLE = {
    **{f"mma_{dtype}": partial(warp, dtype) for dtype in TYPES},
    "mma_f8e4m3_before_sm89": lambda: warp("f8e4m3").edited("__CUDA_ARCH__", "800"),
    "pack": packed,
    "pack_before_sm89": lambda: packed().edited("__CUDA_ARCH__", "800"),
    "to_tf32": rounded,
}
SHAPES = [("f32", 128, 40), ("f32", 0, 8), ("f8e4m3", 128, 72), ("f8e5m2", 32, 16), ("i8", 128, 256), ("u8", 64, 24)]
CASES = {
    **PORTABLE,
    **{"wgmma_{}_{}_{}".format(*shape): partial(warpgroup, *shape) for shape in SHAPES},
    **{"windows_{}_{}".format(*form): partial(windows, *form) for form in [(128, 10), (128, 3), (64, 9), (32, 13)]},
}


@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_numpy(name, device):
    case = CASES[name]()
    case.check(on_device(case, device))


@pytest.mark.parametrize("name", CASES)
def test_kernels_compile_cleanly(name):
    case = CASES[name]()
    others = [compile_cuda(case.module.source, TARGETS[t]) for t in ("sm_80", "sm_89") if name in PORTABLE]
    for binary in [compiled(case), *others]:
        assert "warning" not in binary.log
        assert binary.functions["kernel"].stack_bytes == 0
        assert not binary.wgmma_serialized


@pytest.mark.parametrize("run", [Case.emulated, compiled])
def test_forms_that_the_hardware_lacks_are_refused(run):
    with pytest.raises(CompilerBug, match=r"no such width|m64n40k32"):
        run(warpgroup("i8", 128, 40))
    with pytest.raises(CompilerBug, match=r"these operands have no \w+ accumulator"):
        run(warp("i8").edited("mma<signed char>", "mma<float>"))


def test_only_16_bit_operands_are_transposed():
    with pytest.raises(CompilerBug, match="wgmma cannot transpose operands of type float"):
        module_of("nau::wgmma<8, float, 0, 1>(d, a, b);", [])
    with pytest.raises(CompilerBug, match="wgmma transposes only 16-bit operands"):
        warpgroup("f32", 0, 8).edited("float, 0, 0>", "float, 0, 1>").emulated()
