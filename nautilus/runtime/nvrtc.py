"""Compiles CUDA text with NVRTC, which needs no GPU.

NVRTC is called through ctypes, which releases the GIL. CuPy's binding would cost the import of all of CuPy.
"""

import ctypes
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nautilus.errors import CompilerBug, DeviceError
from nautilus.forks import delaying_forks
from nautilus.targets import Target

_LIBRARY = "libnvrtc.so.13"
_COMPILATION_FAILED = 6  # NVRTC_ERROR_COMPILATION
_USAGE = re.compile(
    r"Compiling entry function '([^']+)'.*?Function properties for \1\s.*?(\d+) bytes stack frame, "
    r"(\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)


@dataclass(frozen=True)
class Usage:
    """What one thread of a kernel takes."""

    registers: int
    spill_bytes: int
    stack_bytes: int  # local memory: spills, and arrays that could not stay in registers


@dataclass(frozen=True)
class Binary:
    cubin: bytes  # for a card that NVRTC does not know, PTX, which the driver compiles as it loads it
    functions: Mapping[str, Usage]
    wgmma_serialized: bool  # ptxas only mentions it, but it ruins the kernel's speed
    log: str


@cache
def _library() -> ctypes.CDLL:
    """The wheel's NVRTC, or else the system's."""
    for folder in (Path(entry, "nvidia", "cu13", "lib") for entry in sys.path):
        if (folder / _LIBRARY).is_file():
            for builtins in folder.glob("libnvrtc-builtins.so.*"):  # NVRTC opens it by name, off the search path
                ctypes.CDLL(str(builtins))
            return _open(str(folder / _LIBRARY))
    return _open(_LIBRARY)


def _open(path: str) -> ctypes.CDLL:
    """CDLL holds the GIL while it loads, but not while it calls a function that does."""
    if dlopen := getattr(ctypes.CDLL(None), "dlopen", None):
        dlopen(os.fsencode(path), os.RTLD_NOW)
    return ctypes.CDLL(path)


def _call(function: str, *arguments: object, allow: int = 0) -> int:
    try:
        library = _library()
    except OSError as error:
        raise DeviceError(f"NVRTC cannot be loaded: {error}", hint="pip install 'nvidia-cuda-nvrtc==13.*'") from None
    status: int = getattr(library, function)(*arguments)
    if status not in (0, allow):
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        raise DeviceError(f"{function} failed: {library.nvrtcGetErrorString(status).decode()}")
    return status


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def _compile(source: str, options: list[str], product: str) -> tuple[bytes, str]:
    # With a driver NVRTC keeps a cache of its own, and a hit has no report from ptxas.
    flags = [option.encode() for option in ("-std=c++17", "--ftz=false", "--no-cache", *options)]
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        array = (ctypes.c_char_p * len(flags))(*flags)
        failed = _call("nvrtcCompileProgram", program, len(flags), array, allow=_COMPILATION_FAILED)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise CompilerBug(f"NVRTC refused the generated code:\n{log}")
        return _fetch(program, product), log
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


@cache
def _known_capabilities() -> tuple[int, ...]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", capabilities)
    return tuple(capabilities)


def _architecture(target: Target) -> str:
    """The target's name if NVRTC knows it. Else the last that it knows before it, whose PTX every later card runs."""
    nearest = max(capability for capability in _known_capabilities() if capability <= target.capability)
    return target.name if nearest == target.capability else f"sm_{nearest}"


@delaying_forks()
def compile_cuda(source: str, target: Target, *, guard: bool = False) -> Binary:
    """Code that the target's driver can load. With `guard`, a wait that would hang the card traps."""
    architecture = _architecture(target)
    options = [f"-arch={architecture}", "--ptxas-options=-v", *(["-DNAUTILUS_GUARD"] if guard else [])]
    cubin, log = _compile(source, options, "CUBIN" if architecture == target.name else "PTX")
    functions = {name: Usage(int(used), int(spill), int(stack)) for name, stack, spill, used in _USAGE.findall(log)}
    return Binary(cubin, functions, bool(re.search(r"wgmma.* serialized", log)), log)


@delaying_forks()
def ptx(source: str, target: Target) -> str:
    text, _ = _compile(source, [f"-arch={_architecture(target).replace('sm_', 'compute_')}"], "PTX")
    return text.rstrip(b"\0").decode()


@delaying_forks()
def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"
