"""`bitcast` and `popcount`, in the reference and in kernels."""

import ml_dtypes
import numpy as np
import pytest
from lang.programs import build, f32, marked, refusal, run

import nautilus
from nautilus.lang.ir.printer import print_algorithm
from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax.parser import parse
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS

FLOATS = {
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}


def on_both(text, device, *arrays):
    """The results of the reference, and then those of the kernel, which NVRTC must accept too."""
    kernel = nautilus.parse(text, device=device)
    compile_cuda(kernel.source(*arrays), TARGETS["sm_90a"])
    return kernel.reference(*arrays), kernel(*arrays)


def test_floats_keep_their_bits_both_ways(device):
    rng, arrays, params, outputs, lines = np.random.default_rng(0), [], [], [], []
    for name, dtype in FLOATS.items():
        width = np.dtype(dtype).itemsize
        bits = np.arange(256, dtype=np.uint8) if width == 1 else rng.integers(0, 256, 256 * width, np.uint8)
        x = bits.view(dtype)
        with np.errstate(invalid="ignore"):
            x[np.isnan(x)] = -0.0 if width == 1 else -np.inf
        arrays += [x, x.view(f"i{width}")]
        params += [f"X{name}: {name}[N]", f"I{name}: i{8 * width}[N]"]
        outputs += [f"U{name}: u{8 * width}[N]", f"Y{name}: f64[N]"]
        lines.append(f"U{name}[i] = bitcast({'-' if width > 1 else ''}X{name}[i], u{8 * width})")  # -fp8 is a bf16
        lines.append(f"Y{name}[i] = bitcast(I{name}[i], {name})")
    text = f"def f({', '.join(params)}) -> ({', '.join(outputs)}) {{ {'; '.join(lines)} }}"
    for found in on_both(text, device, *arrays):
        for x, unsigned, y in zip(arrays[::2], found[::2], found[1::2], strict=True):
            np.testing.assert_array_equal(unsigned, (-x if x.itemsize > 1 else x).view(unsigned.dtype))
            np.testing.assert_array_equal(y, x.astype(np.float64))


def test_a_narrow_value_is_seen_in_its_own_type(device):
    text = """def f(P: u8[N], Q: i8[N], W: i64[N], X: bf16[N])
        -> (A: i32[N], B: i32[N], C: i32[N], D: i32[N], E: f32[N]) {
      A[i] = bitcast(P[i] << 4, i8)
      B[i] = popcount(~P[i]) + 10 * popcount(Q[i]) + 100 * popcount(u32(P[i]) - 1)
      C[i] = popcount(W[i]) + 100 * popcount(i - 1) + 10000 * popcount(P[i] > 0)
      D[i] = bitcast(X[i] * (1 + 2 ** -9), u16)
      E[i] = bitcast(bitcast(X[i], f16), bf16) + bitcast(i32(P[i]) % 3 + 127 << 23, f32)
    }"""
    p, q, w = np.array([0, 0x1F, 255], np.uint8), np.array([-1, 5, -128], np.int8), np.array([-1, 2**40, 7])
    for found in on_both(text, device, p, q, w, np.array([1, -2, 0], ml_dtypes.bfloat16)):
        assert [x.tolist() for x in found] == [
            [0, -16, -16],
            [8 + 80 + 3200, 3 + 20 + 400, 10 + 700],
            [64 + 6400, 1 + 10000, 3 + 100 + 10000],
            [0x3F80, 0xC000, 0],
            [2, 0, 1],
        ]


def test_weak_values_take_the_width_and_fold():
    text = """def f(X: f32[N]) -> Y: f64[popcount(N)] {
      Y[i] = bitcast(0xFF800000, f32) if i else f64(bitcast(1.0, u32)) + bitcast(0x3C00, f16) + bitcast(-1, u8)
    }"""
    assert run(text, f32(0, 0, 0)).tolist() == [0x3F800000 + 1 + 255, -np.inf]
    assert "bitcast" not in print_algorithm(build(text, N=3))


def test_their_limits_are_known():
    text = "def f(X: f32[256], Y: f32[9], Q: i8[N]) -> Z: f32[N] { Z[i] = X[bitcast(Q[i], u8)] + Y[popcount(Q[i])] }"
    assert "Y[popcount(Q[i] & 255)]" in print_algorithm(build(text, N=2))
    assert "may be outside Y" in refusal(build, text.replace("[9]", "[8]"), N=2).message


def test_the_type_may_be_a_variable():
    text = "def f(X: u16[N], Z: T[N]) -> Y: T[N] { Y[i] = bitcast(X[i], T) + Z[i] }"
    check(parse(text))
    assert run(text, np.array([0x3C00], np.uint16), np.ones(1, np.float16)).tolist() == [2]
    assert "u16 has 16 bits and f32 has 32" in refusal(build, text, N=1, T="f32").message


@pytest.mark.parametrize(
    ("value", "message", "place"),
    [
        ("bitcast(X[i], u16)", "bitcast keeps the width, but f32 has 32 bits and u16 has 16", "bitcast(X[i], u16)"),
        ("bitcast(X[i], X[i] + 1)", "the second argument of bitcast must be a type", "X[i] + 1"),
        ("bitcast(X[i], N)", "the second argument of bitcast must be a type", "N"),
        ("bitcast(X[i])", "bitcast takes 2 arguments, not 1", "bitcast(X[i])"),
        ("bitcast(X[i] > 0, u8)", "a bool has no bits to cast", "bitcast(X[i] > 0, u8)"),
        ("bitcast(65536, f16)", "65536 does not fit in the 16 bits of f16", "bitcast(65536, f16)"),
        ("popcount(X[i])", "popcount needs an integer, but this is f32", "popcount"),
    ],
)
def test_a_mistake_is_a_located_error(value, message, place):
    error = refusal(build, f"def f(X: f32[N]) -> Y: f32[N] {{ Y[i] = {value} }}", N=4)
    assert (error.message, marked(error)) == (message, place)


def test_a_gradient_wraps_a_weak_operand_as_the_kernel_does():
    text = "def f(X: f64[N]) -> Y: f64[N] { Y[i] = X[i] * bitcast(i * 3000000000, u32) }"
    found = nautilus.parse(text).gradient("X").reference(np.ones(3), np.ones(3))
    assert found.tolist() == [0, 3e9, 6e9 - 2**32]


def test_a_gradient_does_not_pass_through_bits_but_uses_them():
    text = """def f(X: f32[N], P: u8[N]) -> Y: f32[N] {
      Y[i] = X[i] * (bitcast(bitcast(X[i], u32) & 0x7F800000, f32) + bitcast(P[i] << 4, i8) * popcount(~P[i]))
    }"""
    found = nautilus.parse(text).gradient("X").reference(f32(3, -5), np.array([1, 31], np.uint8), f32(1, 2))
    assert found.tolist() == [2 + 16 * 7, 2 * (4 - 16 * 3)]
