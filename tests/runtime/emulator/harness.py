"""Makes a module of a kernel written by hand, with its arrays and the results that NumPy expects."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.codegen.module import Launch, Module, Pointer, TensorMap
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.ir.expr import Const
from nautilus.runtime.emulator import emulate
from nautilus.targets import DEFAULT_TARGET

C_TYPES = {
    "bool": "bool",
    **{"i8": "signed char", "i16": "short", "i32": "int", "i64": "long long"},
    **{"u8": "unsigned char", "u16": "unsigned short", "u32": "unsigned", "u64": "unsigned long long"},
    **{name: f"nau::{name}" for name in ("f8e4m3", "f8e5m2", "f16", "bf16")},
    **{"f32": "float", "f64": "double"},
}


def module_of(code, arguments, blocks=1, threads=32, shared=0, target=DEFAULT_TARGET, workspaces=(), cluster=1):
    arguments = tuple(Pointer(a) if isinstance(a, str) else a for a in arguments)
    launch = Launch("kernel", Const(blocks), threads, shared, arguments, cluster)
    return Module(prelude_for(code) + code, target, (launch,), workspaces)


def kernel_text(name, **settings):
    text = (Path(__file__).parent / "kernels" / f"{name}.cu").read_text()
    return re.sub(r"//.*|\w+", lambda word: str(settings.get(word[0], word[0])), text)


def map_of(name, dtype, shape, box, swizzle=0, pitch=None):
    """Axes are fastest first. `pitch` is the elements from one row to the next."""
    strides = np.cumprod([pitch or shape[0], *shape[1:]])[:-1] * DTYPES[dtype].bytes
    return TensorMap(name, DTYPES[dtype], tuple(map(Const, shape)), tuple(map(Const, strides)), box, swizzle)


def scrambled(count, salt):
    """64-bit noise that no version of NumPy changes, since recorded results depend on it."""
    x = (np.arange(count, dtype=np.uint64) + np.uint64(salt * 1_000_003 + 1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return x ^ x >> np.uint64(29)


def small_integers(shape, dtype, salt):
    """From -4 to 4, so that sums of products are exact in any order."""
    values = (scrambled(int(np.prod(shape)), salt) % np.uint64(9)).astype(np.float32) - 4
    return values.reshape(shape).astype(DTYPES[dtype].numpy)


def comparable(array):
    """The bits, with every NaN made the same."""
    if array.dtype.kind in "biu":
        return array
    with np.errstate(invalid="ignore"):
        wide = array.astype(np.float64)
    return np.where(np.isnan(wide), np.nan, wide).view(np.uint64)


@dataclass(frozen=True)
class Case:
    module: Module
    inputs: dict
    expected: dict
    tolerance: dict = field(default_factory=dict)  # relative, for the outputs that need not be exact

    def arrays(self):
        """Outputs start as zeros."""
        return {**self.inputs, **{name: np.zeros(want.shape, want.dtype) for name, want in self.expected.items()}}

    def emulated(self, seed=0):
        arrays = self.arrays()
        emulate(self.module, arrays, {}, seed=seed)
        return arrays

    def edited(self, pattern, replacement):
        source, count = re.subn(pattern, replacement, self.module.source)
        assert count, pattern
        return replace(self, module=replace(self.module, source=source))

    def check(self, arrays, against=None):
        for name, want in (against or self.expected).items():
            if name in self.tolerance:
                smallest = 4 * np.finfo(want.dtype).smallest_subnormal
                np.testing.assert_allclose(arrays[name], want, self.tolerance[name], smallest, err_msg=name)
            else:
                np.testing.assert_array_equal(comparable(arrays[name]), comparable(want), err_msg=name)
