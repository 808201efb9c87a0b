"""The cache folder: where it is, how its entries are stored and checked, and the compiled binaries that it keeps."""

import hashlib
import json
import os
import warnings
from dataclasses import astuple
from functools import cache
from pathlib import Path

import platformdirs

from nautilus.runtime import nvrtc
from nautilus.runtime.files import write_atomically
from nautilus.runtime.nvrtc import Binary, Usage
from nautilus.targets import Target

# An entry is this line, a line with the checksum, and its body: for a binary, a line of JSON and the cubin.
_HEADER = b"nautilus binary 1"


def cache_dir() -> Path:
    """The folder of schedules, binaries and tuning records. It need not exist yet."""
    chosen = os.environ.get("NAUTILUS_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("nautilus")


def records_dir() -> Path:
    """The folder of tuning records. It need not exist yet."""
    chosen = os.environ.get("NAUTILUS_RECORDS")
    return Path(chosen).expanduser().absolute() if chosen else cache_dir() / "records"


def write_or_warn(path: Path, data: bytes) -> bool:
    """Writes atomically. A cache only saves time, so a full or read-only disk is a warning. Says whether it wrote."""
    try:
        write_atomically(path, data)
    except OSError as error:
        warn_unwritable(path.parent, error)
        return False
    return True


def warn_unwritable(folder: Path, error: OSError) -> None:
    warnings.warn(
        f"cannot write to {folder}: {error.strerror or error}; set NAUTILUS_CACHE to a folder that has room",
        RuntimeWarning,
        stacklevel=1,  # one place, so that Python shows it once
    )


def cached_binary(source: str, target: Target, *, guard: bool = False) -> Binary:
    """Compiles CUDA text, once for all processes. Two that race both compile, and write the same entry."""
    path = entry_path("binaries", [_compiler(), target.name, guard, source])
    if body := read_entry(path):
        line, cubin = body.split(b"\n", 1)
        report = json.loads(line)
        usages = {name: Usage(*usage) for name, usage in report["functions"].items()}
        return Binary(cubin, usages, report["wgmma_serialized"], report["log"])
    binary = nvrtc.compile_cuda(source, target, guard=guard)
    functions = {name: astuple(usage) for name, usage in binary.functions.items()}
    report = {"functions": functions, "wgmma_serialized": binary.wgmma_serialized, "log": binary.log}
    write_entry(path, json.dumps(report).encode() + b"\n" + binary.cubin)
    return binary


@cache
def _compiler() -> str:
    """Identifies NVRTC's version and its options.

    The options are known by the text of the module that passes them, which cannot fall behind as a list could.
    """
    return f"{nvrtc.version()} {hashlib.sha256(Path(nvrtc.__file__).read_bytes()).hexdigest()}"


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).hexdigest().encode()


def entry_path(folder: str, key: object) -> Path:
    """Where the cache keeps the entry for a key, which is anything that JSON can hold."""
    return cache_dir() / folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.bin"


def write_entry(path: Path, body: bytes) -> None:
    """Stores a body with its checksum."""
    write_or_warn(path, b"\n".join([_HEADER, _checksum(path, body), body]))


def read_entry(path: Path) -> bytes | None:
    """Gives what `write_entry` stored; None for an entry that is missing, damaged or of another version."""
    try:
        header, checksum, body = path.read_bytes().split(b"\n", 2)
    except (OSError, ValueError):
        return None
    return body if header == _HEADER and checksum == _checksum(path, body) else None
