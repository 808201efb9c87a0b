"""The emulator catches a barrier, a mask or a wait that is taken out of generated CUDA."""

import re
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from support import MATMUL, scheduled, space_of

from nautilus.codegen.lower import lower
from nautilus.errors import DeviceError
from nautilus.runtime.arrays import aligned_bytes
from nautilus.runtime.emulator import emulate

M, N, K = 72, 40, 104  # each ends in a tail
TILED = """C: tile(i, j, 16, 16) -> io, jo, ii, ji; split(k, 16) -> ko, ki; reorder(io, jo, ko, ii, ji, ki)
     bind(io, jo, to=block); bind(ii, ji, to=thread)
  A, B: cache(shared, at=C.ko, {})
  as_written()"""
SCHEDULES = {
    "plain": TILED.format("depth=1, via=load"),
    "async": TILED.format("depth=3, via=async"),
    "hopper": """C: tile(i, j, 64, 32) -> io, jo, ii, ji; split(k, 16) -> ko, ki; reorder(io, jo, ko, ki, ii, ji)
         bind(io, jo, to=block); tensorize(wgmma); threads(128); roles(loaders=1)
      A, B: cache(shared, at=C.ko, depth=2, via=tma)
      as_written()""",
}


@cache
def module_of(name):
    problem, space = space_of(scheduled(MATMUL, SCHEDULES[name]), M=M, N=N, K=K, T="bf16")
    return lower(problem, space.schedule(space.default))


def error_of(module, seed=0):
    """The greatest difference from NumPy's product, which is exact here."""
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in {"A": (M, K), "B": (K, N), "C": (M, N)}.items():
        arrays[name] = aligned_bytes(2 * shape[0] * shape[1], 256).view(ml_dtypes.bfloat16).reshape(shape)
        arrays[name][...] = rng.integers(-1, 2, shape)
    emulate(module, arrays, {}, seed=seed)
    a, b, c = (array.astype(np.float32) for array in arrays.values())
    return np.abs(c - a @ b).max()


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_code_is_right_as_it_was_generated(name):
    assert error_of(module_of(name)) == 0


#: a schedule; what is removed, and which of its occurrences; what stands in its place; the report
CUTS = {
    "barrier before a read": ("plain", r"nau::sync\(\);", -1, "", "race on shared byte .* a barrier is missing"),
    "barrier before a write": ("plain", r"nau::sync\(\);", 0, "", "race on shared byte .* a barrier is missing"),
    "mask of a load": ("plain", r"(?<=, )[^,]*(?= \? nau::load\(A \+)", -1, "true", "out of bounds: this load"),
    "mask of a store": ("plain", r"if \(.*\) \{(?=\n.*nau::store\(C \+)", -1, "{", "out of bounds: this store"),
    "cp.async wait": ("async", r"nau::copy_wait<\d>\(\);", 0, "", "not ordered with the cp.async .* a copy_wait"),
    "mbarrier wait for data": ("hopper", r"nau::barrier_wait\(\w+_full.*", 0, "", "race on shared byte .*TMA load"),
    "mbarrier wait for room": ("hopper", r"nau::barrier_wait\(\w+_empty.*", 0, "", "not ordered with|more than its"),
    "wgmma wait": ("hopper", r"nau::wgmma_wait<1>\(\);", 0, "", "not ordered with the wgmma .* a wgmma_wait"),
    "last wgmma wait": ("hopper", r"nau::wgmma_wait<0>\(\);", -1, "", "wgmma in flight|wrote to an accumulator"),
}


@pytest.mark.parametrize("cut", CUTS)
def test_the_emulator_reports_what_was_removed(cut):
    name, pattern, which, new, report = CUTS[cut]
    module = module_of(name)
    start, end = list(re.finditer(pattern, module.source))[which].span()
    broken = replace(module, source=module.source[:start] + new + module.source[end:])
    for seed in range(3):
        with pytest.raises(DeviceError, match=report):
            error_of(broken, seed)
