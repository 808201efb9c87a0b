"""Launches, arguments, and the building and caching of kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from runtime.emulator.harness import module_of
from runtime.emulator.record import CASES

from nautilus.codegen.module import Launch, Module, Pointer, Scalar, Workspace
from nautilus.errors import CompilerBug, DeviceError
from nautilus.lang.ir.dtypes import BOOL, F32, F64, I32, I64
from nautilus.lang.ir.expr import Const, Var
from nautilus.runtime.emulator import available, emulate
from nautilus.targets import DEFAULT_TARGET, TARGETS

TWO_KERNELS = """
extern "C" __global__ void scale(const float* X, float* W, float by, bool negate) {
  nau::store(W + blockIdx.x, nau::load(X - 2 * (int)blockIdx.x) * (negate ? -by : by));
}
extern "C" __global__ void index(const float* W, double* Y, long long n, int offset, double tiny) {
  if (threadIdx.x <= n) nau::store(Y + threadIdx.x, nau::load(W + threadIdx.x) + offset * tiny * gridDim.x);
}
"""


@pytest.mark.parametrize("n", [0, 5])
def test_launches_share_a_poisoned_workspace_and_take_scalars(n):
    first = (Pointer("X"), Pointer("W"), Scalar("by", F32), Scalar("negate", BOOL))
    second = (Pointer("W"), Pointer("Y"), Scalar("N", I64), Scalar("offset", I32), Scalar("tiny", F64))
    launches = (Launch("scale", Var("N"), 1, 0, first), Launch("index", Const(1), 7, 0, second))
    module = Module(TWO_KERNELS, DEFAULT_TARGET, launches, (Workspace("W", Var("N") * 4 + 4),))
    x, y = np.arange(2 * n, dtype=np.float32)[::-2], np.zeros(n + 1)
    emulate(module, {"X": x, "Y": y}, {"N": n, "by": 3, "negate": True, "offset": -2, "tiny": 0.1})
    np.testing.assert_array_equal(y, [*(x.astype(np.float64) * -3 - 0.2), np.nan])


def test_variables_may_be_named_as_the_c_library_names_things():
    names = ["y1", "index", "EOF", "errno", "linux", "unix", "NULL", "assert", "exp", "line", "size_t", "权重"]
    declarations = "".join(f"const float {name} = 1;" for name in names)
    code = f'extern "C" __global__ void kernel(float* X) {{ {declarations} nau::store(X, {"+".join(names)}); }}'
    x = np.zeros(1, np.float32)
    emulate(module_of(code, ["X"]), {"X": x}, {})
    assert x[0] == len(names)


def test_the_seed_decides_the_order_of_blocks_and_threads():
    code = """extern "C" __global__ void kernel(int* Log) {
      const int count = nau::load(Log) + 1;
      nau::store(Log, count), nau::store(Log + count, blockIdx.x * 8 + threadIdx.x);
    }"""

    def order(seed):
        log = np.zeros(41, np.int32)
        emulate(module_of(code, ["Log"], blocks=5, threads=8), {"Log": log}, {}, seed=seed)
        return log[1:].tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(2)) == list(range(40))


def test_host_threads_may_emulate_at_once():
    cases = [CASES[name]() for name in ("tiled", "roles", "pairs")] * 2
    with ThreadPoolExecutor(3) as pool:
        for case, arrays in zip(cases, pool.map(lambda case: case.emulated(), cases), strict=True):
            case.check(arrays)


def test_a_truncated_entry_is_rebuilt(empty_cache):
    case = CASES["pairs"]()
    case.emulated()
    entry = min((empty_cache / "emulator").iterdir(), key=lambda file: file.stat().st_size)
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    case.check(case.emulated())
    assert entry.stat().st_size == size


def test_a_cache_that_cannot_be_written_is_done_without(empty_cache):
    empty_cache.write_text("a file, where the folder should be")
    case = CASES["pairs"]()
    with pytest.warns(RuntimeWarning, match="cannot write to"):
        case.check(case.emulated())


def test_without_a_compiler_it_says_what_is_missing(monkeypatch, tmp_path):
    assert available()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not available()
    with pytest.raises(DeviceError, match=r"needs g\+\+"):
        CASES["pairs"]().emulated()


def test_an_instruction_that_the_target_lacks_does_not_compile():
    case = CASES["box_1d"]()
    with pytest.raises(CompilerBug, match="tma_load"):
        emulate(replace(case.module, target=TARGETS["sm_80"]), case.arrays(), {})


def test_the_portable_fibers_give_the_same_results():
    script = """
from runtime.emulator.record import CASES
from nautilus.runtime.emulator import build
build.RUNTIME_FLAGS += ("-O0", "-DNAUTILUS_PORTABLE_FIBERS")
case = CASES["roles"]()
case.check(case.emulated())
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
