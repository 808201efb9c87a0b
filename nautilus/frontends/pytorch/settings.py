"""The `options` of `torch.compile`."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any

from nautilus.api.compile_server import parse_ahead
from nautilus.api.kernel import Kernel
from nautilus.api.loading import checked_program
from nautilus.api.options import Options
from nautilus.api.variants import Variants
from nautilus.errors import ArgumentError, suggest
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.pytorch.folders import file_for, write_def
from nautilus.frontends.pytorch.report import GraphReport
from nautilus.lang.syntax.ast import Program
from nautilus.lang.syntax.source import read_text

_KERNELS_KEPT = 4096


@dataclass(frozen=True)
class Settings:
    """The options of the backend."""

    tune: float = 0  # seconds for each graph
    report: Callable[[GraphReport], object] | None = None
    folder: Path | None = None  # with a .nau file for each def
    target: str | None = None
    math: str | None = None  # by default, as PyTorch's own settings say for each operator

    @staticmethod
    def checked(options: Mapping[str, Any] | None, mode: str | None) -> "Settings":
        names, given = [field.name for field in fields(Settings)], dict(options or {})
        if mode not in (None, "default"):
            hint = 'to tune, pass options={"tune": seconds}; for CUDA graphs, use torch.cuda.graph'
            raise ArgumentError(f"the nautilus backend has no mode {mode!r}", hint=hint)
        for name in given.keys() - names:
            raise ArgumentError(f"the nautilus backend has no option {name!r}", hint=suggest(str(name), names))
        tune, report, folder = given.get("tune", 0), given.get("report"), given.get("folder")
        if isinstance(tune, bool) or not (isinstance(tune, Real) and 0 <= float(tune) < math.inf):
            raise ArgumentError(f"the option tune must be a number of seconds, not {tune!r}")
        if not (report is None or callable(report)):
            raise ArgumentError(f"the option report must be a function, such as print, not {report!r}")
        if not isinstance(folder, str | os.PathLike | None):
            raise ArgumentError(f"the option folder must be a path, not {folder!r}")
        Options.checked(given.get("target"), "auto", "ieee" if given.get("math") is None else given["math"], ())
        return Settings(**{**given, "tune": float(tune), "folder": None if folder is None else Path(folder).absolute()})

    def is_users(self, piece: Piece) -> bool:
        """Whether the def comes from a file, which the user may have edited."""
        return self.folder is not None and file_for(piece, self.folder).exists()

    def load_ahead(self, pieces: list[Piece], device: Any) -> None:
        """Has other processes parse the generated defs side by side, so that `load` finds them in the cache."""
        parse_ahead({_file_of(piece.name): piece.source for piece in pieces}, self._options(device))

    def _options(self, device: Any, allows_tf32: bool = False) -> Options:
        chosen = self.math or ("tf32" if allows_tf32 else "ieee")
        return Options.checked(self.target, "gpu" if device.type == "cuda" else "cpu", chosen, ())

    def load(self, piece: Piece, device: Any) -> Kernel:
        """Makes the kernel of a piece, from the user's file if there is one."""
        options = self._options(device, piece.allows_tf32)
        if self.folder is None or not self.is_users(piece):
            return _kernel(piece.source, piece.name, options)
        file = file_for(piece, self.folder)
        return _dynamic(checked_program(read_text(file), str(file)), piece.name, options)

    def publish(self, report: GraphReport, pieces: list[Piece]) -> None:
        """Writes the defs that the folder lacks, and hands the report to the user's function."""
        for piece in pieces:
            if self.folder is not None and not self.is_users(piece):
                write_def(piece, self.folder)
        if self.report:
            self.report(report)


@lru_cache(_KERNELS_KEPT)
def _kernel(source: str, name: str, options: Options) -> Kernel:
    """Makes a def's kernel once for all graphs, so that layers which a graph break parts compile once too."""
    return _dynamic(checked_program(source, _file_of(name)), name, options)


def _file_of(name: str) -> str:
    """What errors call the text of a generated def."""
    return f"<{name}>"


def _dynamic(program: Program, name: str, options: Options) -> Kernel:
    """Makes a kernel in which every named size is dynamic. Static sizes are numbers in the text."""
    definition = program.definition(name)
    return Kernel(Variants(program, definition, replace(options, dynamic=definition.sizes)), {})
