"""Casts and arithmetic on awkward values, and what the language says they give. Results are worked out exactly."""

import math
import operator
from fractions import Fraction
from functools import partial

import ml_dtypes
import numpy as np
from runtime.emulator.harness import C_TYPES, Case, module_of, scrambled

from nautilus.lang.ir.dtypes import DTYPES

CARRIERS = ("bool", "i32", "u32", "i64", "u64", "f32", "f64")


def elementwise(inputs, outputs, tolerance=None):
    """Inputs are name: (type, values), and outputs name: (type, C expression, values). All have one length."""
    count = len(next(iter(inputs.values()))[1])
    parameters = [f"{C_TYPES[t]}* {name}_" for name, (t, *_) in {**inputs, **outputs}.items()]
    lines = [
        f'extern "C" __global__ void __launch_bounds__(64, 1) kernel({", ".join(parameters)}) {{',
        f"  const int i = blockIdx.x * 64 + threadIdx.x;\n  if (i >= {count}) return;",
        *(f"  const auto {name} = nau::widen(nau::load({name}_ + i));" for name in inputs),
        *(f"  nau::store({name}_ + i, {formula});" for name, (_, formula, _) in outputs.items()),
        "}",
    ]
    module = module_of("\n".join(lines), [*inputs, *outputs], -(-count // 64), 64)
    with np.errstate(all="ignore"):
        given, wanted = ({n: np.array(v, DTYPES[t].numpy) for n, (t, *_, v) in d.items()} for d in (inputs, outputs))
    return Case(module, given, wanted, tolerance or {})


def converted(x, name):
    dtype = DTYPES[name]
    if name == "bool":
        return x != 0
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return 0 if x != x else int(min(max(x, limits.min), limits.max))
    info = ml_dtypes.finfo(dtype.numpy)
    if x != x or x == 0:
        return float(x)
    size = math.inf
    if not math.isinf(x):
        exact = abs(Fraction(x))
        exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
        step = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
        size = round(exact / step) * step
    if size > float(info.max):
        size = float(info.max) if dtype.bytes == 1 else math.inf
    return math.copysign(size, x)


def awkward(name):
    """Limits of every type, ties of every float type, values a hair off those ties, and noise."""
    if name == "bool":
        return [False, True]
    ties = [(1 << top) + odd * (1 << top - bits) for top in (13, 26, 30, 55, 62) for bits in (8, 11) for odd in (1, 3)]
    powers = [1 << n for n in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)]
    whole = [
        s * (x + d) for x in (*ties, *powers, 17, 448, 464, 57344, 61440, 65520) for d in (-1, 0, 1) for s in (1, -1)
    ]
    if DTYPES[name].is_integer:
        limits = np.iinfo(DTYPES[name].numpy)
        return sorted({x for x in whole if limits.min <= x <= limits.max})
    small = [odd * 2.0**-n for n in (1, 7, 10, 14, 17, 25, 134, 150) for odd in (1, 3, 5, 15)]
    near = [
        s * x * (1 + d)
        for x in (*small, 1 + 2**-8, 1 + 2**-11, 1.0625)
        for d in (0, 2**-40, -(2**-40))
        for s in (1, -1)
    ]
    noise = [math.ldexp(int(x) % 4096 - 2048, int(x >> 20) % 40 - 32) for x in scrambled(200, 1)]
    values = [*whole, *near, *noise, -0.0, 3.39e38, 3.4e38, 1e300, -1e300, 1e-300, math.inf, -math.inf, math.nan]
    return [converted(x, name) for x in values]


def casts(source):
    values = awkward(source)
    outputs = {f"to_{t}": (t, f"nau::cast<{C_TYPES[t]}>(x)", [converted(x, t) for x in values]) for t in DTYPES}
    return elementwise({"x": (source, values)}, outputs)


def widening():
    """Each narrow type through a vector of its carrier, and back. All the codes of 8 bits, and 256 of those of 16."""
    inputs, expected, parameters, lines = {}, {}, [], []
    codes = np.uint16([*(scrambled(250, 2) % np.uint64(65536)), 0, 0x8000, 1, 0x7C00, 0xFF80, 0x7FFF])
    for name, dtype in DTYPES.items():
        if dtype.carrier is dtype:
            continue
        x = (codes if dtype.bytes == 2 else np.arange(256, dtype=np.uint8)).view(dtype.numpy)
        with np.errstate(invalid="ignore"):
            wide = x.astype(dtype.carrier.numpy)
        back = np.array([converted(value, name) for value in wide.tolist()], dtype.numpy)
        inputs[name], expected[f"{name}_wide"], expected[f"{name}_back"] = x, wide, back
        narrow, carrier = C_TYPES[name], C_TYPES[dtype.carrier.name]
        parameters += [f"const {narrow}* {name}", f"{carrier}* {name}_wide", f"{narrow}* {name}_back"]
        lines += [
            f"{{ {carrier} r[8]; nau::load_vector<8>(r, {name} + i); nau::store_vector<8>({name}_back + i, r);",
            f"  nau::store_vector<4>({name}_wide + i, r); nau::store_vector<4>({name}_wide + i + 4, r + 4); }}",
        ]
    head = f'extern "C" __global__ void kernel({", ".join(parameters)}) {{ const int i = threadIdx.x * 8;'
    return Case(module_of("\n".join([head, *lines, "}"]), [p.split()[-1] for p in parameters]), inputs, expected)


def integers(name):
    limits = np.iinfo(DTYPES[name].numpy)
    values = [0, 1, 2, 3, 7, 31, 32, 33, 63, 64, 1000, limits.max, limits.max - 1, -1, -2, -3, -7, limits.min]
    a, b = zip(*[(x, y) for x in values for y in values if min(x, y) >= limits.min], strict=True)
    rules = {
        **{"add(a, b)": operator.add, "sub(a, b)": operator.sub, "mul(a, b)": operator.mul},
        **{"min(a, b)": min, "max(a, b)": max, "neg(a)": lambda x, _: -x, "abs(a)": lambda x, _: abs(x)},
        **{f"{f}(a)": lambda x, _: x for f in ("floor", "ceil", "round")},
        "fma(a, b, a)": lambda x, y: x * y + x,
        "floordiv(a, b)": lambda x, y: x // y if y else 0,
        "mod(a, b)": lambda x, y: x % y if y else 0,
        "pow(a, b)": lambda x, y: pow(x, y, 1 << limits.bits) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0,
        "shl(a, b)": lambda x, y: x << y if 0 <= y < limits.bits else 0,
        "shr(a, b)": lambda x, y: x >> (y if 0 <= y < limits.bits else 64),
    }
    outputs = {
        call.split("(")[0]: (
            name,
            f"nau::{call}",
            [(r - limits.min) % 2**limits.bits + limits.min for r in map(f, a, b)],
        )
        for call, f in rules.items()
    }
    return elementwise({"a": (name, a), "b": (name, b)}, outputs)


def functions(name):
    values = [0.0, -0.0, 1e-40, 1e-5, 0.5, -0.5, 1, 1.5, 2.5, -3, 7.25, 80, -87, -100, 1e10, np.inf, -np.inf, np.nan]
    x = np.array(values, DTYPES[name].numpy).astype(np.float64)
    a, b, c_type = np.repeat(x, len(x)), np.tile(x, len(x)), C_TYPES[name]
    with np.errstate(all="ignore"):
        exact = {
            **{f"{f}(a)": getattr(np, f)(a) for f in ("abs", "sqrt", "floor", "ceil", "round")},
            **{"neg(a)": -a, "add(a, b)": a + b, "sub(a, b)": a - b, "mul(a, b)": a * b},
            "mod(a, b)": np.where(b == 0, 0, np.mod(a, b)),
            f"infinity<{c_type}>()": np.full_like(a, np.inf),
            f"nan<{c_type}>()": np.full_like(a, np.nan),
        }
        close = {
            **{f"{f}(a)": getattr(np, f)(a) for f in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
            **{f"{f}(a)": getattr(np, f)(a) for f in ("sin", "cos", "tan", "tanh")},
            **{"rsqrt(a)": 1 / np.sqrt(a), "erf(a)": np.vectorize(math.erf)(a), "sigmoid(a)": 1 / (1 + np.exp(-a))},
            **{"atan2(a, b)": np.arctan2(a, b), "pow(a, b)": a**b, "fma(a, b, a)": a * b + a},
            **{"min(a, b)": np.minimum(a, b), "max(a, b)": np.maximum(a, b)},  # either zero will do for 0 and -0
        }
    names = {call: call.split("(")[0].split("<")[0] for call in {**exact, **close}}
    outputs = {names[call]: (name, f"nau::{call}", want) for call, want in {**exact, **close}.items()}
    outputs["isnan"] = ("bool", "nau::isnan(a)", np.isnan(a))
    tolerance = {names[call]: 1e-14 if name == "f64" else 1e-5 if call == "exp(a)" else 1e-6 for call in close}
    return elementwise({"a": (name, a), "b": (name, b)}, outputs, tolerance)


NUMBERS = {
    **{f"casts_{name}": partial(casts, name) for name in CARRIERS},
    "casts_before_sm89": lambda: casts("f32").edited("__CUDA_ARCH__", "800"),
    "widening": widening,
    "widening_before_sm89": lambda: widening().edited("__CUDA_ARCH__", "800"),
    **{f"integers_{name}": partial(integers, name) for name in ("i32", "u32", "i64", "u64")},
    **{f"functions_{name}": partial(functions, name) for name in ("f32", "f64")},
}
