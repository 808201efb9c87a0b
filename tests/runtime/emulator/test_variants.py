"""Forms of instructions that the recorded cases lack, on each device."""

import re
from dataclasses import replace

import numpy as np
import pytest
from runtime.emulator.harness import Case, kernel_text, module_of
from runtime.emulator.instruction_cases import fragments, operands
from runtime.emulator.record import compiled, on_device

from nautilus.errors import DeviceError
from nautilus.runtime import nvrtc
from nautilus.targets import TARGETS

INF, NAN = np.inf, np.nan


def stored(transpose, architecture="__CUDA_ARCH__"):
    case = fragments().edited(r"nau::stmatrix<(\d)>", rf"nau::stmatrix<\1, {str(transpose).lower()}>")
    turned = case.expected["Stored"]
    expected = {**case.expected, "Stored": turned.transpose(0, 2, 1).copy() if transpose else turned}
    return replace(case.edited("__CUDA_ARCH__", architecture), expected=expected)


def approximations():
    code = """extern "C" __global__ void kernel(const float* X, float* Exp2, float* Tanh, float* Reciprocal) {
      const int t = threadIdx.x;
      const float x = nau::load(X + t);
      nau::store(Exp2 + t, nau::fast_exp2(x)), nau::store(Tanh + t, nau::fast_tanh(x));
      nau::store(Reciprocal + t, nau::fast_reciprocal(x));
    }"""
    x = np.float32([NAN, INF, -INF, 0, -0.0, 1e-40, -1e-40, -130, 128, 2e38, -2e38, *np.linspace(-20, 20, 100)])

    def flushed(values):
        return np.where(abs(values) < np.finfo(np.float32).tiny, values * 0, values)

    with np.errstate(all="ignore"):
        expected = {"Exp2": flushed(np.exp2(x)), "Tanh": np.tanh(x), "Reciprocal": flushed(1 / flushed(x))}
    tolerance = {"Exp2": 2.0**-21, "Tanh": 2.0**-10, "Reciprocal": 2.0**-22}
    return Case(module_of(code, ["X", *expected], threads=len(x)), {"X": x}, expected, tolerance)


def turns():
    log = np.arange(128, dtype=np.int32)
    for step in [1, 2] * 4:
        log = log * 3 + step
    return Case(module_of(kernel_text("turns"), ["Log"], threads=256, shared=512), {}, {"Log": log})


def overwriting(flag):
    """The accumulator starts as NaN, which only a product that ignores it gets rid of."""
    case = operands(128, "bf16", 24).edited(r", right\);", f", right, {flag});")
    return case.edited(r"/ 2\] = \{\};", "/ 2];\nfor (float& x : d) x = __builtin_bit_cast(float, 0x7fc00000);")


CASES = {
    "stmatrix": lambda: stored(False),
    "stmatrix_transposed": lambda: stored(True),
    "stmatrix_transposed_before_sm90": lambda: stored(True, "800"),
    "approximations": approximations,
    "turns": turns,
    "constant_flag": lambda: overwriting("k > 0"),
    "run_time_flag": lambda: overwriting("k > blockIdx.x"),
}


@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_numpy(name, device):
    case = CASES[name]()
    for seed in range(3):
        case.check(on_device(case, device, seed))


@pytest.mark.parametrize("name", CASES)
def test_kernels_compile_cleanly(name):
    binary = compiled(CASES[name]())
    assert "warning" not in binary.log
    assert binary.functions["kernel"].stack_bytes == 0
    assert not binary.wgmma_serialized


def test_approximations_are_one_instruction_each_on_ampere_too():
    text = nvrtc.ptx(approximations().module.source, TARGETS["sm_80"])
    assert re.findall(r"(\w+)\.approx", text) == ["ex2", "tanh", "rcp"]


def test_a_product_that_accumulates_keeps_the_old_value(device):
    assert np.isnan(on_device(overwriting("true"), device)["C"]).all()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda: overwriting("t < 64"), "only some of a warpgroup tell wgmma to accumulate"),
        (lambda: turns().edited(".*// my turn", "").edited(".*// your turn", ""), "race on shared byte"),
        (lambda: turns().edited(".*// your turn", ""), "deadlock\n  threads 0 to 255: in sync_group"),
    ],
)
def test_faults_are_caught(case, message):
    for seed in range(3):
        with pytest.raises(DeviceError, match=message):
            case().emulated(seed)
