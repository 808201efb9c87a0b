"""The device's prelude, and NVRTC."""

import pickle
import re
from unittest.mock import Mock

import pytest
from cuda.pathfinder import DynamicLibNotFoundError
from runtime.emulator.instruction_cases import HOPPER, PORTABLE
from runtime.emulator.number_cases import NUMBERS

from nautilus.codegen.cuda import prelude
from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.errors import CompilerBug, DeviceError
from nautilus.runtime import nvrtc
from nautilus.targets import TARGETS

AMPERE, HOPPER_TARGET = TARGETS["sm_80"], TARGETS["sm_90a"]


def complete(code):
    return prelude_for(code) + code


@pytest.mark.parametrize("target", [AMPERE, HOPPER_TARGET], ids=lambda target: target.name)
@pytest.mark.parametrize("name", [*PORTABLE, "casts_f64", "casts_i64", "widening", "integers_i64", "functions_f32"])
def test_kernels_compile_without_warnings(name, target):
    binary = nvrtc.compile_cuda({**PORTABLE, **NUMBERS}[name]().module.source, target)
    assert binary.cubin.startswith(b"\x7fELF")
    assert "warning" not in binary.log
    assert binary.functions["kernel"].spill_bytes == 0


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("name", ["roles", "operands_128_shifted", "box_1d", "box_3d", "box_4d", "box_5d"])
def test_hopper_kernels_keep_their_arrays_in_registers(name, guard):
    binary = nvrtc.compile_cuda(HOPPER[name]().module.source, HOPPER_TARGET, guard=guard)
    assert binary.functions["kernel"].stack_bytes == 0
    assert not binary.wgmma_serialized


def test_vectors_are_single_accesses_to_the_right_memory():
    code = """extern "C" __global__ void kernel(const nau::bf16* __restrict__ X, nau::f16* __restrict__ Y) {
      nau::bf16 *tile = (nau::bf16*)(nau::shared_memory() + 1024), raw[8];
      float wide[8];
      nau::load_vector<8>(raw, X + threadIdx.x * 8), nau::store_vector<8>(tile + threadIdx.x * 8, raw);
      nau::sync();
      nau::load_vector<8>(wide, tile + (threadIdx.x ^ 1) * 8), nau::store_vector<8>(Y + threadIdx.x * 8, wide);
    }"""
    text = nvrtc.ptx(complete(code), HOPPER_TARGET)
    accesses = re.findall(r"\b((?:ld|st)\.(?!param)[\w.]*)\.[ub]32", text)
    assert accesses == ["ld.global.nc.v4", "st.shared.v4", "ld.shared.v4", "st.global.v4"]
    assert text.count("cvt.rn.f16x2.f32") == 4


def test_nothing_flushes_to_zero():
    code = """extern "C" __global__ void kernel(float* X) {
      X[0] = nau::exp(X[0]) * nau::exp2(X[1]) / nau::rsqrt(X[2]) + nau::max(X[3], nau::sqrt(X[4]));
    }"""
    text = nvrtc.ptx(complete(code), AMPERE)
    assert "max.NaN.f32" in text
    assert ".ftz" not in text


def test_only_what_is_named_is_defined():
    text = prelude_for("nau::argmax(p, q); nau::wgmma<16, nau::f16, 0, 1>(d, a, b);")
    assert "struct alignas(16) Pair" in text
    assert text.count("m64n16k16.f32.f16.f16") == 1
    assert not re.search("argmin|bf16|mbarrier|#define", text)
    assert prelude_for("x = y;") == ""


def test_every_definition_brings_what_it_needs():
    names = {definition.name for definition in prelude._definitions()}
    copies = "".join(f"namespace only_{name} {{\n{prelude_for(f'nau::{name}')}}}\n" for name in sorted(names))
    assert "error" not in nvrtc.compile_cuda(copies, HOPPER_TARGET).log
    assert all(re.search(rf"\b{name}\b", prelude_for(f"nau::{name}")) for name in names)


def test_usage_is_reported_for_each_function():
    code = """
    extern "C" __global__ void small(float* X) { X[0] = 1; }
    extern "C" __global__ void indexed(float* X, int n) {
      float own[100];
      for (int i = 0; i < n; ++i) own[i] = X[i];
      X[0] = own[n / 2];
    }"""
    binary = nvrtc.compile_cuda(code, AMPERE)
    assert {name: usage.stack_bytes for name, usage in binary.functions.items()} == {"small": 0, "indexed": 400}
    assert 0 < binary.functions["small"].registers < 32
    assert pickle.loads(pickle.dumps(binary)) == binary


def test_spills_and_serialized_products_are_reported():
    case = HOPPER["operands_32_ragged"]().edited("#pragma unroll 1", "#pragma unroll")
    binary = nvrtc.compile_cuda(case.edited(r"\(128, 1\)", "(128, 3)").module.source, HOPPER_TARGET)
    assert binary.wgmma_serialized
    assert binary.functions["kernel"].spill_bytes > 0


def test_a_failure_to_compile_is_a_bug_with_the_log():
    with pytest.raises(CompilerBug, match='identifier "missing" is undefined'):
        nvrtc.compile_cuda('extern "C" __global__ void kernel() { missing(); }', AMPERE)


def test_without_nvrtc_it_says_what_to_install(monkeypatch):
    assert nvrtc.version().startswith("13.")
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", Mock(side_effect=DynamicLibNotFoundError("libnvrtc.so.13")))
    with pytest.raises(DeviceError, match="pip install 'nvidia-cuda-nvrtc"):
        nvrtc.version()
