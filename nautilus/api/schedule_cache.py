"""Keeps what completion chose, and the CUDA made from it, so that a second process schedules nothing again."""

import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nautilus.codegen.module import Module
from nautilus.lang.ir.expr import Expr
from nautilus.runtime.cache import entry_path, read_entry, write_entry
from nautilus.tuners.records.lookup import ChosenSchedule

_PACKAGE = Path(__file__).parents[1]
_SOURCES = (".py", ".lark", ".cuh", ".json")  # the last are the cost model's trees


@dataclass(frozen=True)
class Compiled:
    """The code of a problem: one module, and a schedule for each of its versions, the most general one last."""

    choices: tuple[ChosenSchedule, ...]
    module: Module
    text: str


class _DataUnpickler(pickle.Unpickler):
    """Makes only expressions and the package's frozen dataclasses, for a cache folder may be shared."""

    def find_class(self, module: str, name: str) -> object:
        found = (
            vars(sys.modules[module]).get(name) if module.startswith("nautilus.") and module in sys.modules else None
        )
        is_data = getattr(getattr(found, "__dataclass_params__", None), "frozen", False)
        if not (isinstance(found, type) and (is_data or issubclass(found, Expr))):
            raise pickle.UnpicklingError(f"{module}.{name} is not data")
        return found


def cached_code(depends_on: Iterable[object], make: Callable[[], Compiled]) -> Compiled:
    """`make()`, once for all processes. The texts of `depends_on` must hold all that decides it but Nautilus itself."""
    path = entry_path("schedules", [_version(), *map(repr, depends_on)])
    if data := read_entry(path):
        with suppress(pickle.UnpicklingError):
            found: Compiled = _DataUnpickler(io.BytesIO(data)).load()
            return found
    found = make()
    write_entry(path, pickle.dumps(found))
    return found


@cache
def _version() -> str:
    """A digest of the compiler's own files, which unlike a version number also changes in a checkout."""
    digest = hashlib.sha256()
    for path in sorted(path for path in _PACKAGE.rglob("*") if path.suffix in _SOURCES):
        digest.update(path.read_bytes())
    return digest.hexdigest()
