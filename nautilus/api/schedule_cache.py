"""Keeps parsed programs, chosen schedules and their CUDA in the cache folder, for later processes.

The key of an entry includes a digest of the compiler's own files, so no entry outlives a change to them.
"""

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path
from typing import TypeVar

from nautilus.lang.ir.expr import Expr
from nautilus.runtime.cache import entry_path, read_entry, write_entry

T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
_SOURCES = (".py", ".lark", ".cuh", ".json")  # the last are the cost model's trees


class _DataUnpickler(pickle.Unpickler):
    """Makes only expressions, enums and the package's frozen dataclasses, for a cache folder may be shared."""

    def find_class(self, module: str, name: str) -> object:
        is_ours = module.startswith("nautilus.") and module in sys.modules
        found = vars(sys.modules[module]).get(name) if is_ours else None
        is_data = getattr(getattr(found, "__dataclass_params__", None), "frozen", False)
        if not (isinstance(found, type) and (is_data or issubclass(found, Expr | Enum))):
            raise pickle.UnpicklingError(f"{module}.{name} is not data")
        return found


class CacheEntry:
    """The place of one value in the cache. The texts of `depends_on` must hold all that decides it but Nautilus."""

    def __init__(self, folder: str, depends_on: Iterable[object]) -> None:
        self._path = entry_path(folder, [_compiler_digest(), *map(repr, depends_on)])

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def read(self, kind: type[T]) -> T | None:
        """Gives the stored value, or None if there is none of this kind."""
        if data := read_entry(self._path):
            with suppress(pickle.UnpicklingError):
                found = _DataUnpickler(io.BytesIO(data)).load()
                return found if isinstance(found, kind) else None
        return None

    def write(self, value: object) -> None:
        with suppress(RecursionError):  # a tree that is too deep for pickle is made again by each process
            write_entry(self._path, pickle.dumps(value))

    def read_or_make(self, kind: type[T], make: Callable[[], T]) -> T:
        if (found := self.read(kind)) is None:
            self.write(found := make())
        return found


@cache
def _compiler_digest() -> str:
    """A digest of the package's files, which unlike a version number also changes in a checkout.

    It is itself kept in the cache, under the files' sizes and times, so that most processes need not read them.
    """
    stamps = sorted(_stamps(str(_PACKAGE)))
    entry = entry_path("compilers", stamps)
    if known := read_entry(entry):
        return known.decode()
    digest = hashlib.sha256(b"".join(Path(path).read_bytes() for path, *_ in stamps)).hexdigest()
    write_entry(entry, digest.encode())
    return digest


def _stamps(folder: str) -> Iterator[tuple[str, int, int, int]]:
    """Yields the path, the size and the two times of change of each source file under a folder."""
    for item in os.scandir(folder):
        if item.name.endswith(_SOURCES):
            status = item.stat()
            yield item.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif item.name != "__pycache__" and item.is_dir():
            yield from _stamps(item.path)
