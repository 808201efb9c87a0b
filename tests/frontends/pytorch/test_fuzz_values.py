"""Random programs on every type, with extreme values, dynamic integers and gradients, as CUDA beside eager PyTorch."""

import random
import sys
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from frontends.extremes import assert_as_good, blur, draw_values  # noqa: E402
from frontends.pytorch.support import compiled, fallbacks, from_numpy, numpy_type, outcome, to_numpy  # noqa: E402
from fuzz.seeds import seeds  # noqa: E402

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
INTEGERS = {"u8": torch.uint8, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64}
NAMES = {"torch": torch, "F": torch.nn.functional, "rounding": lambda x: x, "flag": torch.bool, **FLOATS, **INTEGERS}
WIDE_NAMES = NAMES | dict.fromkeys(FLOATS, torch.float64)
TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-3}
SMALL = [0, 1, 2, 3, 4, -1, -2, -3, -5, 7]
LARGE = [100, -129, 255, 300, 2049, 65536, 1103515245, 2**31, -(2**31) - 1, 2**40, sys.maxsize, -sys.maxsize]
FRACTIONS = [0.1, -0.5, 2.5, 1e-8, 300.0, 1e10]


class Writer:
    """Draws a program a line at a time, and runs each line to see that its operands fit.

    `n` is a small integer argument and `k` a large one. A value is exact if every correct kernel gives the same bits
    for it. Only such a float is compared, ranked or truncated.
    """

    def __init__(self, rng, arguments, is_tame):
        self.rng, self.values, self.is_tame, self.lines = rng, dict(arguments), is_tame, []
        self.exact = {name for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        self.tensors, self.products = sorted(self.exact), set()

    def pick(self, test=lambda name: True):
        names = [name for name in self.tensors if test(name)]
        return self.rng.choice(names[-3:] if self.rng.random() < 0.6 else names)

    def number(self, a):
        pools = [SMALL, ["n"]] if self.is_tame and self.is_float(a) else [SMALL, LARGE, ["n", "k"]]
        if self.is_float(a):
            pools.append(FRACTIONS[:3] if self.is_tame else FRACTIONS)
        return f"({self.rng.choice(self.rng.choice(pools))})"

    def is_float(self, name):
        return self.values[name].is_floating_point()

    def moved(self, a, b, axis):
        n, before = self.rng.choice(["n", "n", "-n", "n + 1", self.rng.choice(SMALL)]), ":, " * axis
        at = f"(torch.arange({a}.shape[{axis}], device=x.device) * {self.rng.choice(['k', 'n', 48271])} + n)"
        integers = self.pick(lambda name: not self.is_float(name))
        return [
            f"{a}[{before}{self.rng.choice([f'{n}:', f':{n}', f'{n}::2', ':k', f'{n}', 'None'])}]",
            f"{a}.{self.rng.choice(['mT', 'flatten()', f'flip({axis})', f'roll({n}, {axis})'])}",
            f"{a}.{self.rng.choice(['tril', 'triu', 'diagonal'])}({n})",
            f"{a}.slice_scatter({a}[{before}{n}:].flip({axis}), {axis}, {n})",
            f"{a}.select_scatter({a}.select({axis}, 0), {axis}, {n})",
            f"F.pad({a}, ({n}, 1), value={self.rng.choice(SMALL)})",
            f"torch.cat([{a}, {b}], {axis})",
            f"{a}.index_select({axis}, {at} % {a}.shape[{axis}])",
            f"{a}[{before}{integers}.long() % {a}.shape[{axis}] - {a}.shape[{axis}]]",
            f"torch.where({integers} > 0, {a}, {self.rng.choice([b, self.number(a)])})",
            f"{a}.masked_fill({integers} % 2 == 0, {self.number(a)})",
            f"{a}.to({self.rng.choice(list(FLOATS))})",
            f"-{a}",
            f"torch.full_like({a}, {self.number(a)})",
        ]

    def tested(self, a, b, axis):
        other = self.rng.choice([b, self.number(a)])
        bounded = f"{a}.nan_to_num().clamp(-100, 100)" if self.is_float(a) else a
        return [
            f"{a} {self.rng.choice(['<', '<=', '==', '!=', '>'])} {other}",
            f"{a} == {a}.amax({axis}, True)",
            f"{a}.{self.rng.choice(['argmax', 'argmin', 'amax', 'amin', 'any', 'all'])}({axis})",
            f"{a}.{self.rng.choice(['isnan', 'isinf', 'isfinite', 'floor', 'round', 'sign', 'abs', 'nan_to_num'])}()",
            f"{a}.clamp({self.rng.choice(['min', 'max'])}={other})",
            f"torch.{self.rng.choice(['maximum', 'minimum'])}({a}, {b})",
            f"{bounded}.to({self.rng.choice([*INTEGERS, 'flag'])})",
            f"F.max_pool2d({a}[None], 2, 1, return_indices=True)[{self.rng.randrange(2)}][0]",
        ]

    def of_integers(self, a, b, axis):
        other, divisor = self.rng.choice([b, self.number(a)]), self.rng.choice([3, -7, 100, f"({b} & 14 | 2)"])
        return [
            *(f"{a} {symbol} {other}" for symbol in ("+", "-", "*", self.rng.choice("&|^"))),
            f"{a} {self.rng.choice(['//', '%'])} {divisor}",
            f"{a} {self.rng.choice(['<<', '>>'])} {self.rng.choice([1, 3, 7])}",
            f"{a} ** {self.rng.choice([2, 3])}",
            f"{a}.{self.rng.choice(['sum', 'prod', 'cumsum'])}({axis}, dtype={self.rng.choice([None, *INTEGERS])})",
            f"torch.arange({a}.shape[{axis}], device=x.device) * {self.number(a)} + {self.number(a)}",
            f"{a}.index_add({axis}, torch.arange({a}.shape[{axis}], device=x.device) // 2, {a})",
        ]

    def smooth(self, a, b, axis):
        functions = ["exp", "tanh", "sigmoid", "atan", "asinh", "sinh", "erf", "abs().log1p", "square().add(1).sqrt"]
        forms = [f"{a}.{self.rng.choice(functions)}()", f"F.{self.rng.choice(['silu', 'gelu', 'softplus'])}({a})"]
        forms += [f"{a} / {self.rng.choice([3, -0.7, f'({b}.abs() + 1)'])}", f"{a}.softmax({axis})"]
        if self.is_tame:  # a sum of extreme values depends on its order
            forms += [f"{a}.{self.rng.choice(['sum', 'mean', 'cumsum', 'logsumexp'])}({axis})", f"{a} @ {b}.mT / 4"]
            forms += [f"F.scaled_dot_product_attention(*[{a}.tanh()[None, None]] * 3, is_causal=True)[0, 0]"]
        return forms

    def draw(self):
        """An expression, whether its value is exact, and whether a kernel may fuse it into a sum."""
        kind = self.rng.choice(["moved", "moved", "tested", "tested", "of_integers", "smooth", "arithmetic"])
        tests = {"tested": self.exact.__contains__, "of_integers": lambda name: not self.is_float(name)}
        test = self.is_float if kind in ("smooth", "arithmetic") else tests.get(kind, lambda name: True)
        a, b = self.pick(test), self.pick(test if kind in tests else lambda name: True)
        is_exact, is_fusable = {a, b} <= self.exact, not self.products.isdisjoint((a, b))
        if kind == "arithmetic":
            symbol, other = self.rng.choice("+-*"), self.rng.choice([b, self.number(a)])
            # On the host, PyTorch rounds a number to a narrow tensor's type for a sum. On a card it does not.
            is_mixed = self.values[other].dtype != self.values[a].dtype if other == b else symbol != "*"
            is_exact &= not is_mixed and (symbol == "*" or not is_fusable)
            return f"{a} {symbol} {other}", is_exact, symbol == "*"
        axis = self.rng.randrange(max(self.values[a].ndim, 1))
        return self.rng.choice(getattr(self, kind)(a, b, axis)), is_exact and kind != "smooth", is_fusable

    def write(self, length):
        while len(self.lines) < length:
            text, is_exact, is_fusable = self.draw()
            try:
                value = eval(text, NAMES | self.values)
            except (RuntimeError, IndexError, TypeError, ValueError, OverflowError):  # the operands do not fit
                continue
            if 0 < value.numel() < 600 and value.ndim < 5:
                self.tensors.append(name := f"v{len(self.lines)}")
                self.values[name] = value
                self.lines.append(f"    {name} = rounding({text})" if self.is_float(name) else f"    {name} = {text}")
                self.exact |= {name} if is_exact or not self.is_float(name) else set()
                self.products |= {name} if is_fusable else set()
        results = dict.fromkeys([*self.tensors[-2:], *self.rng.sample(self.tensors[4:], 2)])
        return "\n".join(["def program(x, y, i, j, n, k):", *self.lines, f"    return {', '.join(results)},"])


def defined(source, names):
    exec(source, scope := dict(names))
    return scope["program"]


def assert_like_eager(function, source, arguments, tolerance):
    wanted = outcome(defined(source, NAMES), arguments)
    widened = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    noise = np.random.default_rng(0)
    names = WIDE_NAMES | {"rounding": lambda x: x * x.new_tensor(blur(noise, x.shape, tolerance))}
    wide = outcome(defined(source, names), widened)
    for results in zip(outcome(function, arguments), wanted, wide, strict=True):
        assert_as_good(*map(to_numpy, results), tolerance)


def check_program(seed, place):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    trains = rng.random() < 0.35
    is_tame = trains or rng.random() < 0.3
    types = [rng.choice(list(pool.values())) for pool in (FLOATS, FLOATS, INTEGERS, INTEGERS | {"flag": torch.bool})]
    types[1] = rng.choice(types[:2])

    def arguments(rows, columns):
        tensors = []
        for shape, dtype in zip([(rows, columns), (columns,), (rows, columns), (rows, 1)], types, strict=True):
            array = draw_values(values, shape, numpy_type(dtype), 0 if is_tame else 0.3)
            tensors.append(from_numpy(array).to(place).requires_grad_(trains and dtype.is_floating_point))
        return [*tensors, rng.choice(SMALL), rng.choice(LARGE)]

    calls = [arguments(*shape) for shape in ((5, 6), (7, 4), (5, rng.choice([6, 37])))]
    on_host = [x.detach().cpu() if torch.is_tensor(x) else x for x in calls[0]]  # where a bad index only raises
    writer = Writer(rng, dict(zip("xyijnk", on_host, strict=True)), is_tame)
    print(source := writer.write(9), types, [call[4:] for call in calls], sep="\n")
    used = {x.dtype for x in writer.values.values() if torch.is_tensor(x)}
    tolerance = max(TOLERANCES.get(dtype, 1e-3) for dtype in used)
    is_dynamic = rng.random() < 0.6
    ours, reports = compiled(defined(source, NAMES), dynamic=is_dynamic)
    for call in calls if is_dynamic else calls[:1]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "PyTorch runs what Nautilus failed to compile")
                assert_like_eager(ours, source, call, tolerance)
        except Exception:
            if pytorch_compiles_it(source, call, is_dynamic, tolerance):
                raise
            return False
    assert [reason for _, reason in fallbacks(reports) if "did not compile" in reason] == []
    return True


def pytorch_compiles_it(source, arguments, is_dynamic, tolerance):
    """Eager may refuse a call's integers, and PyTorch's own tracing may fail or change a result."""
    torch._dynamo.reset()
    try:
        traced = torch.compile(defined(source, NAMES), backend="aot_eager", dynamic=is_dynamic)
        assert_like_eager(traced, source, arguments, tolerance)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("seed", seeds(10))
def test_a_random_program(seed, place):
    if not check_program(seed, place):
        pytest.skip("PyTorch itself does not run every call of it")
