"""Compiles CUDA text with NVRTC, which needs no GPU. Other threads run meanwhile: the bindings release the GIL."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from nautilus.errors import CompilerBug, DeviceError
from nautilus.forks import delaying_forks
from nautilus.targets import Target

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
    """Machine code, and what ptxas said of it."""

    cubin: bytes  # for a GPU that NVRTC does not know, PTX, which the driver compiles as it loads it
    functions: Mapping[str, Usage]
    wgmma_serialized: bool  # ptxas only mentions it, but it ruins the kernel's speed
    log: str


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> list[Any]:
    """Calls a function of NVRTC, and gives its results. A failure raises DeviceError."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # the bindings load the library at the first call
        raise DeviceError(f"NVRTC cannot be loaded: {error}", hint="pip install 'nvidia-cuda-nvrtc==13.*'") from None
    if status:
        raise DeviceError(f"{function.__name__} failed: {status.name}")
    return results


def _fetch(program: Any, what: str) -> bytes:
    """Gives a program's "CUBIN", "PTX" or "ProgramLog"."""
    (size,) = _call(getattr(nvrtc, f"nvrtcGet{what}Size"), program)
    buffer = bytearray(size)
    _call(getattr(nvrtc, f"nvrtcGet{what}"), program, buffer)
    return bytes(buffer)


def _compile(source: str, options: list[str], output: str) -> tuple[bytes, str]:
    """Gives the `output`, which is "CUBIN" or "PTX", and the log."""
    # With a driver NVRTC keeps a cache of its own, and a hit has no report from ptxas.
    flags = [option.encode() for option in ("-std=c++17", "--ftz=false", "--no-cache", *options)]
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise CompilerBug(f"NVRTC refused the generated code:\n{log}")
        if status:
            raise DeviceError(f"nvrtcCompileProgram failed: {status.name}")
        return _fetch(program, output), log
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


@cache
def _known_capabilities() -> tuple[int, ...]:
    (capabilities,) = _call(nvrtc.nvrtcGetSupportedArchs)
    return tuple(capabilities)


def _architecture(target: Target) -> str:
    """The target's name if NVRTC knows it. Else the last that it knows before it, whose PTX every later GPU runs."""
    nearest = max(capability for capability in _known_capabilities() if capability <= target.capability)
    return target.name if nearest == target.capability else f"sm_{nearest}"


@delaying_forks()
def compile_cuda(source: str, target: Target, *, guard: bool = False) -> Binary:
    """Compiles to code that the target's driver can load. With `guard`, a wait that would hang the GPU traps."""
    architecture = _architecture(target)
    options = [f"-arch={architecture}", "--ptxas-options=-v", *(["-DNAUTILUS_GUARD"] if guard else [])]
    cubin, log = _compile(source, options, "CUBIN" if architecture == target.name else "PTX")
    functions = {name: Usage(int(used), int(spill), int(stack)) for name, stack, spill, used in _USAGE.findall(log)}
    return Binary(cubin, functions, bool(re.search(r"wgmma.* serialized", log)), log)


@delaying_forks()
def ptx(source: str, target: Target) -> str:
    """Compiles to PTX, as text."""
    text, _ = _compile(source, [f"-arch={_architecture(target).replace('sm_', 'compute_')}"], "PTX")
    return text.rstrip(b"\0").decode()


@delaying_forks()
def version() -> str:
    """The version of NVRTC, such as "13.0"."""
    major, minor = _call(nvrtc.nvrtcVersion)
    return f"{major}.{minor}"
