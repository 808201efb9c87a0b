"""Exported kernels as a shared library, on a card or with the emulator behind a stand-in for CUDA's runtime."""

import ctypes
import re
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np

from nautilus.codegen.module import Pointer, Scalar, TensorMap
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.ir.expr import Const
from nautilus.runtime.emulator import emulate

RUNTIME = Path(__file__).with_name("runtime.cpp")
_LAUNCH = CFUNCTYPE(c_int, c_char_p, c_uint, c_uint, POINTER(c_void_p), c_size_t, c_void_p, c_int)
_ENCODE = CFUNCTYPE(
    c_int, c_void_p, c_int, c_uint, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2, *[c_int] * 4
)
_ALLOCATE = CFUNCTYPE(c_void_p, c_size_t)
_MAP_TYPES = ["u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16"]  # CUtensorMapDataType, in order


def nvcc(*arguments, succeeds=True):
    done = subprocess.run(["nvcc", *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


class _Card(ctypes.Structure):
    _fields_ = (
        *(("launch", _LAUNCH), ("encode", _ENCODE), ("allocate", _ALLOCATE)),
        *(("probe_threads", c_int), ("shared_limit", c_int)),
    )


class Emulated:
    """A launch takes its grid, addresses, scalars and tensor maps from what the launcher passed, and only from that."""

    stream = 0x5150

    def __init__(self, objects, modules, path):
        wrapped = ",".join(f"--wrap={name}" for name in re.findall(r"__wrap_(\w+)", RUNTIME.read_text()))
        nvcc("-shared", "-Xcompiler=-fPIC", f"-Xlinker={wrapped}", RUNTIME, *objects, "-o", path)
        self.library = ctypes.CDLL(str(path))
        self.kernels = {f"{n}_{x.function}": (module, x) for n, module in modules.items() for x in module.launches}
        self.memory, self.maps, self.streams, self.failure = {}, {}, [], 0
        self.card = _Card.in_dll(self.library, "card")
        self.card.launch, self.card.encode = _LAUNCH(self._launch), _ENCODE(self._encode)
        self.card.allocate = _ALLOCATE(lambda size: self.upload(np.full(size, 0xFF, np.uint8)))
        self.card.probe_threads, self.card.shared_limit = 1024, 227 << 10

    def upload(self, array):
        space = np.empty(array.nbytes + 256, np.uint8)
        start = -space.ctypes.data % 256
        data = self.memory[space.ctypes.data + start] = space[start:][: array.nbytes]
        data[:] = np.frombuffer(array.tobytes(), np.uint8)
        return space.ctypes.data + start

    def download(self, address, like):
        return self.memory[address].view(like.dtype).reshape(like.shape).copy()

    def _from(self, address):
        """The bytes from there to the end of the allocation, so that the emulator still checks bounds."""
        found = (data[address - at :] for at, data in self.memory.items() if 0 <= address - at < data.size)
        return next(found, np.empty(0, np.uint8))

    def _encode(self, place, dtype, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill):
        if place % 64 or interleave or fill:
            return 1
        extents, strides = (tuple(map(Const, values)) for values in (shape[:rank], strides[: rank - 1]))
        counts = tuple(-(-reach // step) for reach, step in zip(box[:rank], steps[:rank], strict=True))
        element, width = DTYPES[_MAP_TYPES[dtype]], swizzle and 16 << swizzle
        found = TensorMap("", element, extents, strides, counts, width, tuple(steps[:rank]))
        number = c_uint64.from_address(place).value = len(self.maps) + 1
        self.maps[number] = address, found
        return 0

    def _launch(self, name, blocks, threads, table, shared, stream, is_early):
        """An exception here reaches pytest as an unraisable one, which the tests make an error."""
        if self.failure:
            return self.failure
        self.streams.append(stream)
        module, launch = self.kernels[name.decode()]
        assert is_early == launch.waits
        arrays, scalars, arguments = {}, {}, []
        for at, argument in enumerate(launch.arguments):
            word = 0 if isinstance(argument, Scalar) else c_uint64.from_address(table[at]).value
            if isinstance(argument, Scalar):
                data = ctypes.string_at(table[at], argument.dtype.bytes)
                scalars[argument.name] = np.frombuffer(data, argument.dtype.numpy).item()
            elif isinstance(argument, Pointer):
                arrays[argument.tensor] = self._from(word)
            else:
                address, found = self.maps.get(word) or (0, replace(argument, shape=(Const(0),)))
                arrays[argument.tensor], argument = self._from(address), replace(found, tensor=argument.tensor)
            arguments.append(argument)
        seen = replace(launch, blocks=Const(blocks), threads=threads, shared_bytes=shared, arguments=tuple(arguments))
        emulate(replace(module, steps=(seen,), workspaces=()), arrays, scalars)
        return 0


class OnCard:
    def __init__(self, objects, modules, path):
        import cupy

        nvcc("-shared", *objects, "-o", path)
        self.library, self.cupy, self.memory = ctypes.CDLL(str(path)), cupy, {}
        self.cupy_stream = cupy.cuda.Stream(non_blocking=True)
        self.stream = self.cupy_stream.ptr

    def upload(self, array):
        data = self.cupy.asarray(np.frombuffer(array.tobytes(), np.uint8))
        self.cupy.cuda.runtime.deviceSynchronize()
        self.memory[data.data.ptr] = data
        return data.data.ptr

    def download(self, address, like):
        self.cupy_stream.synchronize()
        return self.memory[address].get().view(like.dtype).reshape(like.shape) if like.size else like
