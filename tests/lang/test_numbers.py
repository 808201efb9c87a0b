"""Types, promotion, rounding and the edge cases of arithmetic."""

import numpy as np
import pytest
from lang.programs import build, f32, i32, run, stage
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from nautilus.lang.ir.dtypes import BF16, DTYPES, F8E4M3, F16, F32, I8, I64, U8, U64
from nautilus.lang.ir.evaluate import cast_array, evaluate
from nautilus.lang.ir.expr import Const, Op, Read, Var, nodes

EVERY_TYPE = ", ".join(f"{name.upper()}: {name}[N]" for name in DTYPES)


def typed(value):
    return build(f"def f({EVERY_TYPE}, s: f32, d: f64, n: i32) -> Y: f32[N] {{ S[i] = {value}; Y[i] = S[i] }}", N=2)


def each(value, x, result="f64"):
    name = next(name for name, dtype in DTYPES.items() if dtype.numpy == x.dtype)
    return run(f"def f(X: {name}[N]) -> Y: {result}[N] {{ Y[i] = {value} }}", x).tolist()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ("F16[i] + BF16[i]", "f32"),
        ("F16[i] * I64[i]", "f16"),
        ("BF16[i] * 0.5 * s * d * N * i", "bf16"),
        ("F32[i] + F64[i]", "f64"),
        ("F8E4M3[i] * F8E5M2[i]", "bf16"),
        ("F8E4M3[i] if i > 0 else 0", "f8e4m3"),
        ("U8[i] + 1 + n + i", "u8"),
        ("U8[i] + I8[i]", "i16"),
        ("U32[i] + I8[i]", "i64"),
        ("U32[i] + U8[i]", "u32"),
        ("I32[i] * 0.5", "f32"),
        ("I64[i] / I64[i]", "f32"),
        ("BOOL[i] + BOOL[i]", "i32"),
        ("BOOL[i] & BOOL[i] ^ ~BOOL[i]", "bool"),
        ("i + n", "i64"),
        ("i * s", "f32"),
        ("i * d", "f64"),
        ("sqrt(I8[i])", "f32"),
        ("F16[i] if N > 1 else F32[i]", "f32"),
        ("pad(I32[i + 1], nan)", "f32"),
        ("sum(BOOL[k] for k)", "i64"),
        ("prod(U8[k] for k)", "i64"),
        ("sum(U64[k] for k)", "u64"),
        ("mean(U8[k] for k)", "f32"),
        ("max(U8[k] - 1 for k)", "u8"),
        ("argmax(F16[k] for k)", "i64"),
        ("any(F16[k] for k)", "bool"),
    ],
)
def test_promotion(value, dtype):
    algorithm = typed(value)
    assert next(stage.dtype for stage in algorithm.written if stage.name == "S") == DTYPES[dtype]
    for node in nodes(stage(algorithm, "S").body):
        if isinstance(node, Op) and node.name not in ("cast", "promote"):
            assert len({arg.dtype.carrier for arg in node.args[node.name == "select" :]}) == 1


def test_a_written_cast_stays_and_constants_fold():
    body = stage(typed("f32(F32[i]) * (1 / sqrt(8 * N))"), "S").body
    assert body is Op("mul", (Op("cast", (Read("F32", (Var("i"),), F32),), F32), Const(0.25, F32)), F32)


def test_weak_floats_are_computed_in_f32_unless_they_meet_f64():
    assert {node.dtype.name for node in nodes(stage(typed("F32[i] * (s / 3 + i)"), "S").body)} == {"f32", "i64"}
    assert each("X[i] * (0.1 + i / 3)", np.ones(2)) == [0.1, 0.1 + 1 / 3]


def test_literals():
    assert each("0.1", np.ones(1)) == [0.1]
    assert each("X[i] * 1e-300", np.ones(1)) == [1e-300]
    assert each("X[i] + 16777217", i32(0), "i32") == [16777217]
    assert each("X[i] * 1e-40", f32(1), "f32") == [float(np.float32(1e-40))]
    assert each("X[i] > 0.1", f32(0.1), "bool") == [False]
    assert each("X[i] + 18446744073709551615", np.zeros(1, np.uint64), "u64") == [2**64 - 1]
    assert each("-9223372036854775808", i32(0), "i64") == [-(2**63)]
    assert each("2 ** -1 + -2 ** 2", i32(0)) == [-3.5]


def test_floor_division():
    assert each("X[i] // 2", i32(-7, 7)) == [-4, 3]
    assert each("X[i] % 3", i32(-7, 7)) == [2, 1]
    assert each("X[-7 // 2 + 4] * 10 + X[-7 % 3]", i32(1, 2, 3)) == [13] * 3
    assert each("X[(i - 7) % 3]", i32(1, 2, 3)) == [3, 1, 2]
    assert each("5 // X[i] + 5 % X[i]", i32(0)) == [0]
    assert each("X[i] % 2", f32(-0.5)) == [1.5]


def test_integers_wrap():
    assert each("X[i] + 1", i32(2**31 - 1)) == [-(2**31)]
    assert each("X[i] // -1", i32(-(2**31))) == [-(2**31)]
    assert each("X[i] * 0x9E3779B9", i32(1)) == [0x9E3779B9 - 2**32]
    assert each("1 << X[i]", i32(3, 31, 32, -1)) == [8, -(2**31), 0, 0]
    assert each("X[i] ** -1", i32(1, -1, 2, 0)) == [1, -1, 0, 0]


def test_comparing_with_an_index_or_a_literal_does_not_wrap():
    assert each("X[i] < 2 ** 40", i32(5), "bool") == [True]
    assert each("X[i] > -1", np.array([5], np.uint32), "bool") == [True]
    assert each("X[i] > -1", np.array([5], np.uint64), "bool") == [True]
    assert each("0 < X[i] <= 2", i32(0, 2, 3), "bool") == [False, True, False]


def test_narrow_values_are_carried_wide():
    text = "def f(I: u8[N + 1]) -> O: u8[N] { R[x] = I[x] + I[x + 1]; O[x] = R[x] // 2 }"
    assert_array_equal(run(text, np.full(4, 200, np.uint8)), np.full(3, 200, np.uint8), strict=True)
    assert each("sum(X[k] for k)", np.ones(1600, bfloat16), "bf16")[0] == 1600
    assert each("sum(X[k] for k)", np.ones(300, np.uint8), "i32")[0] == 300
    assert each("max(X[k] - 200 for k)", np.array([1, 2], np.uint8), "i32")[0] == -198
    assert each("X[i] + 100", np.array([200], np.uint8), "u8") == [255]


def test_nan():
    x = f32(1, np.nan, 3)
    assert np.isnan(each("max(X[k] for k)", x)).all()
    assert_array_equal(each("min(X[i], 2)", x), [1, np.nan, 2])
    assert each("argmax(X[k] for k)", x)[0] == each("argmin(X[k] for k)", x)[0] == 1
    assert each("argmax(X[k] for k)", f32(2, 7, 7))[0] == 1
    assert each("argmax(X[k] for k if k > 0)", f32(2, -np.inf, -np.inf))[0] == 1


def test_empty_reductions_give_their_identity():
    found = [
        each(f"{kind}(X[k] for k < 0)", i32(1))[0] for kind in ("sum", "prod", "min", "max", "any", "all", "argmin")
    ]
    assert found == [0, 1, 2**31 - 1, -(2**31), 0, 1, -1]


def test_cancellation():
    assert each("mean((X[k] - mean(X[l] for l)) ** 2 for k)", f32(0, 1, 2, 3) + 10000)[0] == 1.25


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("rsqrt(X[i])", lambda x: x**-0.5),
        ("sigmoid(-X[i])", lambda x: 1 / (1 + np.exp(x))),
        ("erf(X[i])", lambda x: [0.5204998778130465, 0.9661051464753108, 0.999593047982555]),
        ("atan2(X[i], -1)", lambda x: np.arctan2(x, -1)),
        ("round(X[i])", lambda x: [0, 2, 2]),
        ("clamp(X[i], 1, 2)", lambda x: [1, 1.5, 2]),
        ("max(X[i], 1, i * 1.5)", lambda x: [1, 1.5, 3]),
        ("X[i] ** 3 + X[i] ** 4 + X[i] ** 5 + X[i] ** -0.5", lambda x: x**3 + x**4 + x**5 + x**-0.5),
        ("1 if not X[i] - 0.5 or i == 2 else 0", lambda x: [1, 0, 1]),
    ],
)
def test_functions(value, expected):
    x = np.array([0.5, 1.5, 2.5])
    assert_allclose(each(value, x), expected(x), rtol=1e-14)


def test_casts_truncate_saturate_and_round_once():
    assert cast_array([-1.9, 1.9, 300, -300, np.nan], I8).tolist() == [-1, 1, 127, -128, 0]
    assert cast_array([1e30, -1e30], I64).tolist() == [2**63 - 1, -(2**63)]
    assert cast_array([-5, 300], U8).tolist() == [0, 255]
    assert cast_array(np.array([-5, 5]), U64).tolist() == [0, 5]
    assert_array_equal(cast_array([1e9, -np.inf, np.nan], F8E4M3).astype(float), [448, -448, np.nan])
    assert cast_array([1e9, 1e300, -1e-300], F16).tolist() == [np.inf, np.inf, 0]
    assert cast_array([1 + 2**-8, 1 + 2**-8 + 2**-40], BF16).astype(float).tolist() == [1, 1 + 2**-7]


def test_evaluate_in_carriers_and_with_further_operations():
    x = Var("x", BF16)
    total = Op("add", (x, Op("twice", (Read("A", (Var("i"),), F32),), F32)), F32)
    arguments = total, {"x": 1, "i": np.arange(2)}, lambda tensor, subscripts: f32(2**-30, 1)[tuple(subscripts)]
    extra = {"twice": lambda value: 2 * value}
    assert_array_equal(evaluate(*arguments, extra=extra), np.array([1 + 2**-29, 3]), strict=True)
    assert_array_equal(evaluate(*arguments, wide=False, extra=extra), f32(1, 3), strict=True)
