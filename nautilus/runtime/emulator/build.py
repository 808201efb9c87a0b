"""Compiles the emulator's runtime and the kernels with g++, and keeps the shared objects in the cache folder."""

import atexit
import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from nautilus.codegen.cuda import prelude
from nautilus.codegen.module import Module
from nautilus.errors import CompilerBug, DeviceError
from nautilus.instructions import Via
from nautilus.runtime.cache import cache_dir, warn_unwritable
from nautilus.runtime.files import write_atomically

NATIVE = Path(__file__).parent / "native"
_OLDEST_GCC = 11  # for __builtin_bit_cast
_GCC_WITH_AUTO_INIT = 12  # for -ftrivial-auto-var-init
_LONGEST_LOG = 8000  # characters of g++'s output in an error
_COMMON = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-ffp-contract=off", f"-I{NATIVE}")
# A fault jumps from a fiber's stack to the caller's, which the fortified longjmp and a shadow stack would both refuse.
RUNTIME_FLAGS = ("-O2", "-ftree-vectorize", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition", "-fcf-protection=none")
# Kernels are not optimized: that would take longer than running them, and wgmma needs its accumulators in memory.
_KERNEL_FLAGS = (
    *("-O0", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fstack-clash-protection"),
    *("-fsanitize=bounds,integer-divide-by-zero", "-fno-sanitize-recover=all", "-fwrapv"),
    *("-DNAUTILUS_EMULATOR", f"-I{prelude.FOLDER}", "-include", str(NATIVE / "prelude.h")),
)
_DIGEST_BYTES = 32


def _compiler() -> tuple[str, int]:
    """The path of g++, and its major version."""
    hint = "install it, for example with `apt install g++`, or run on a GPU"
    path = shutil.which("g++") if platform.system() == "Linux" else None
    if path is None:
        raise DeviceError("the emulator needs g++ on Linux, and there is none on the PATH", hint=hint)
    major = _major_version(path)
    if major < _OLDEST_GCC:
        raise DeviceError(f"the emulator needs g++ {_OLDEST_GCC} or later, and {path} is not", hint=hint)
    return path, major


@cache
def _major_version(path: str) -> int:
    try:
        return int(subprocess.run([path, "-dumpversion"], capture_output=True, text=True).stdout.split(".")[0])
    except (OSError, ValueError):
        return 0


def available() -> bool:
    """Whether this machine has the compiler that the emulator needs."""
    try:
        _compiler()
    except DeviceError:
        return False
    return True


@cache
def _own_sources() -> bytes:
    """Hashes the C++ files that every compilation may include, for the cache's keys."""
    files = sorted([*NATIVE.glob("*.h"), *NATIVE.glob("*.cpp"), *prelude.FOLDER.glob("*.cuh")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


@cache
def _temporary_folder(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix="nautilus-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _is_whole(path: Path) -> bool:
    """Whether a shared object ends with its digest, which the loader ignores. A truncated one kills the process."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def _compile(command: list[str], source: str) -> bytes:
    """Runs g++, and returns the shared object with its digest appended."""
    with tempfile.TemporaryDirectory(prefix="nautilus-") as folder:
        Path(folder, "kernel.cpp").write_text(source, encoding="utf-8")
        done = subprocess.run([*command, "kernel.cpp", "-o", "kernel.so"], cwd=folder, capture_output=True)
        log = done.stderr.decode(errors="replace")[:_LONGEST_LOG]
        if done.returncode and "kernel.cpp:" in log:
            raise CompilerBug(f"g++ refused the generated code:\n{log}")
        if done.returncode:
            raise DeviceError(f"g++ failed:\n{log}")
        data = Path(folder, "kernel.so").read_bytes()
    return data + hashlib.sha256(data).digest()


def _load(source: str, flags: Sequence[str], mode: int) -> ctypes.CDLL:
    """Loads a source's shared object, and compiles it if the cache lacks it.

    It uses a temporary folder if the cache cannot be written, or its files cannot be executed.
    """
    path, major = _compiler()
    command = [path, *_COMMON, *flags]
    key = hashlib.sha256(_own_sources() + repr((command, major, platform.platform(), source)).encode()).hexdigest()
    built = b""

    def load_from(folder: Path) -> ctypes.CDLL:
        nonlocal built
        file = folder / f"{key[:32]}.so"
        if not _is_whole(file):
            folder.mkdir(parents=True, exist_ok=True)
            built = built or _compile(command, source)
            write_atomically(file, built)
        return ctypes.CDLL(str(file), mode)

    try:
        return load_from(cache_dir() / "emulator")
    except OSError as error:
        if error.errno:  # the loader's refusal to execute a file has none
            warn_unwritable(cache_dir() / "emulator", error)
    try:
        return load_from(_temporary_folder(os.getpid()))
    except OSError as error:
        hint = "set NAUTILUS_CACHE to a folder that has room, and whose files may be executed"
        raise DeviceError(f"the emulator cannot load what it compiled: {error}", hint=hint) from None


@cache
def runtime() -> ctypes.CDLL:
    """Loads the emulator's runtime, globally, which is how kernels find it.

    It is one translation unit, so headers are parsed only once.
    """
    source = "".join(f'#include "{file.name}"\n' for file in sorted(NATIVE.glob("*.cpp")))
    flags = [flag for flag in RUNTIME_FLAGS if platform.machine() == "x86_64" or "cf-protection" not in flag]
    library = _load(source, flags, ctypes.RTLD_GLOBAL)
    library.nau_run_blocks.restype = ctypes.c_char_p
    return library


class Entry(ctypes.Structure):
    """The entry point of a kernel, as native/prelude.h declares it."""

    _fields_ = (("enter", ctypes.c_void_p), ("signature", ctypes.c_char_p))


@contextmanager
def entries(module: Module) -> Iterator[Sequence[Entry]]:
    """Loads the entry point of each launch, and unloads them afterwards: a process may run thousands of kernels."""
    runtime()
    table = ", ".join(f"Thunk<&::{launch.function}>::entry" for launch in module.launches)
    exported = 'extern "C" __attribute__((visibility("default"))) const Entry nau_entries[]'
    flags = [*_KERNEL_FLAGS]
    if Via.TMA in module.target.instructions:
        flags.append("-DNAUTILUS_HOPPER")
    if _compiler()[1] >= _GCC_WITH_AUTO_INIT:
        flags.append("-ftrivial-auto-var-init=pattern")  # a float that was never set is -1.7e38
    source = f"{module.source}\nnamespace nau::emulator {{ {exported} = {{{table}}}; }}\n"
    library = _load(source, flags, ctypes.RTLD_LOCAL)
    try:
        yield list((Entry * len(module.launches)).in_dll(library, "nau_entries"))
    finally:
        runtime().dlclose(ctypes.c_void_p(library._handle))
