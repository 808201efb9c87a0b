"""Runs every case on a Hopper GPU, and records the results that the emulator is held to.

From the repository's root: PYTHONPATH=.:tests python tests/runtime/emulator/record.py tests/runtime/emulator/card.npz
"""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.emulator.harness import comparable
from runtime.emulator.instruction_cases import HOPPER, PORTABLE
from runtime.emulator.number_cases import NUMBERS

from nautilus.runtime.nvrtc import compile_cuda

CASES = {**NUMBERS, **PORTABLE, **HOPPER}


def digest(case, arrays):
    """Of the outputs that must be exact, which keeps the record small."""
    exact = (comparable(arrays[name]).tobytes() for name in sorted(case.expected) if name not in case.tolerance)
    return hashlib.sha256(b"".join(exact)).hexdigest()


def compiled(case):
    return compile_cuda(case.module.source, case.module.target, guard=True)


def on_card(case, binary):
    import cupy

    from nautilus.runtime.launch import Executable

    arrays = case.arrays()
    copies = {name: cupy.asarray(array.reshape(-1).view(np.uint8)) for name, array in arrays.items()}
    Executable(case.module, binary).launch({name: copy.data.ptr for name, copy in copies.items()}, {})
    return {name: copies[name].get().view(array.dtype).reshape(array.shape) for name, array in arrays.items()}


def on_device(case, device, seed=0):
    if device == "cpu":
        return case.emulated(seed)
    import cupy

    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("the cases are compiled for Hopper")
    return on_card(case, compiled(case))


def record(path):
    import cupy

    cases = {name: make() for name, make in CASES.items()}
    with ThreadPoolExecutor() as pool:
        binaries = list(pool.map(compiled, cases.values()))
    results = {"card": cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()}
    for (name, case), binary in zip(cases.items(), binaries, strict=True):
        arrays = on_card(case, binary)
        results[name] = digest(case, arrays)
        results.update({f"{name}.{output}": arrays[output] for output in case.tolerance})
    np.savez_compressed(path, **results)


if __name__ == "__main__":
    record(sys.argv[1])
