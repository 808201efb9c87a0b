"""Sizes, types, consts and scalars from a call."""

import numpy as np
import pytest
from lang.programs import example, refusal

from nautilus.errors import ArgumentError
from nautilus.lang.ir.dtypes import BF16, F32, I32
from nautilus.lang.ir.expr import Const, Var
from nautilus.lang.sema.bind import bind, scalar_values
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse


def bound(signature, shapes, **given):
    program = parse(f"def f({signature}) -> Y: f32[] {{ Y[] = 0 }}")
    return bind(program, program.definition(), {name: (shape, F32) for name, shape in shapes.items()}, given)


def scalars(signature, **given):
    program = parse(f"def f({signature}) -> Y: f32[] {{ Y[] = 0 }}")
    return scalar_values(program, program.definition(), {"D": 16, "T": BF16}, given)


def test_sizes_and_types_come_from_the_arrays():
    assert bound("A: T[M, K], B: T[K, N]", {"A": (2, 3), "B": (3, 0)}) == {"T": F32, "M": 2, "K": 3, "N": 0}


def test_sizes_are_solved_for():
    assert bound("A: f32[M + 1, 3 * N, 2 * K - N]", {"A": (5, 6, 8)}) == {"M": 4, "N": 2, "K": 5}
    assert bound("A: f32[c * M], c: const = 2", {"A": (6,)}) == {"M": 3, "c": 2}
    assert bound("A: f32[c * M], c: const = 2", {"A": (6,)}, c=3) == {"M": 2, "c": 3}
    assert bound("A: f32[K // 2], B: f32[K], half: const = K // 2", {"A": (3,), "B": (7,)}) == {"K": 7, "half": 3}


@pytest.mark.parametrize("spelling", ["bf16", "bfloat16", BF16, BF16.numpy, BF16.numpy.type, "torch.bfloat16"])
def test_sizes_and_types_can_be_given(spelling):
    assert bound("A: T[M]", {}, M=np.int32(3), T=spelling) == {"M": 3, "T": BF16}


@pytest.mark.parametrize(
    ("signature", "shapes", "given", "words"),
    [
        (
            "A: f32[M, K], B: f32[K]",
            {"A": (2, 3), "B": (4,)},
            {},
            "B must be K = 3 (from axis 1 of A), but its shape is [4]",
        ),
        ("A: f32[M]", {"A": (2,)}, {"M": 3}, "M = 3 (as given)"),
        ("A: f32[M, K]", {"A": (2,)}, {}, "A must have 2 axes, [M, K], but its shape is [2]"),
        ("A: f16[M]", {"A": (2,)}, {}, "A must be f16, but it is f32"),
        ("A: T[M]", {"A": (2,)}, {"T": "i32"}, "A must be i32 (T, as given), but it is f32"),
        ("A: f32[2 * M]", {"A": (5,)}, {}, "no M makes that 5"),
        ("A: f32[M + 1]", {"A": (0,)}, {}, "no M makes that 0"),
        ("A: f32[K // 2]", {"A": (4,)}, {}, "needs a value for K"),
        ("A: f32[K], B: f32[K // 2]", {"A": (4,), "B": (3,)}, {}, "K // 2 = 2 (K = 4, from axis 0 of A)"),
        ("A: T[M], c: const", {}, {}, "needs a value for M, c, T"),
        ("A: f32[M]", {}, {"m": 1}, "did you mean M?"),
        ("A: f32[M]", {}, {"M": -1}, "must be from 0 to"),
        ("A: f32[M]", {}, {"M": 1.5}, "must be a whole number"),
        ("A: f32[M]", {}, {"M": "three"}, "must be a number"),
        ("A: T[1]", {}, {"T": "f33"}, "T must be a type"),
    ],
)
def test_wrong_arguments(signature, shapes, given, words):
    error = refusal(bound, signature, shapes, **given)
    assert isinstance(error, ArgumentError)
    assert words in str(error)


def test_an_output_is_checked_and_can_bind():
    stencils, irregular = parse(example("stencils")), parse(example("irregular"))
    error = refusal(bind, stencils, stencils.definition("jacobi"), {"U": ((1, 5), F32)}, {})
    assert "axis 0 of V would be negative: H - 2 = -1" in error.message
    arrays = {"Bin": ((9,), I32), "Weight": ((9,), F32), "Count": ((4,), F32)}
    assert bind(irregular, irregular.definition("histogram"), arrays, {}) == {"N": 9, "bins": 4}


def test_dynamic_sizes_stay_variables():
    program = parse(example("matmul"))
    matmul, given = program.definition(), {"K": 3, "N": 4, "T": F32}
    assert bind(program, matmul, {}, given, ["M"]) == given
    algorithm = specialize(program, matmul, given | {"M": 7}, ["M"])
    assert algorithm.outputs[0].shape == (Var("M"), Const(4))
    assert (algorithm.dynamic, algorithm.constants, algorithm.types) == (("M",), (("K", 3), ("N", 4)), (("T", F32),))
    assert "m is not a size" in refusal(specialize, program, matmul, given, ["m"]).message
    assert "below 2**31" in refusal(bind, program, matmul, {}, given | {"M": 2**31}, ["M"]).message


@pytest.mark.parametrize("value", [2, 2.0, np.float16(2), np.int8(2), np.array(2.0), BF16.numpy.type(2)])
def test_any_number_serves_a_float_scalar(value):
    found = scalars("s: f32", s=value)["s"]
    assert (type(found), found) == (float, 2.0)


def test_defaults_and_rounding_of_scalars():
    found = scalars("X: T[D], scale: f32 = rsqrt(D), t: T = 1.001, n: i32 = -3, flag: bool = True")
    assert found == {"scale": 0.25, "t": 1.0, "n": -3, "flag": True}


def test_wrong_scalars():
    assert "needs a value for s" in refusal(scalars, "s: f32").message
    assert "must be a number, but it is of type list" in refusal(scalars, "s: f32", s=[1]).message
    assert "must be a whole number" in refusal(scalars, "n: i32", n=0.5).message
    assert "from 0 to 255, but it is 256" in refusal(scalars, "n: u8", n=256).message
