"""The `options` of `torch.compile`."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any

from nautilus.api.options import Options
from nautilus.errors import ArgumentError, suggest
from nautilus.frontends.pytorch.modes import Mode
from nautilus.frontends.pytorch.report import GraphReport


@dataclass(frozen=True)
class Settings:
    """The options of the backend."""

    tune: float = 0  # seconds for each graph
    report: Callable[[GraphReport], object] | None = None
    folder: Path | None = None  # with a .nau file for each def
    target: str | None = None
    math: str | None = None  # by default, as PyTorch's own settings say for each operator
    fallback_random: bool = False  # PyTorch runs dropout, which then draws what eager would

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
        if not isinstance(fallback_random := given.get("fallback_random", False), bool):
            raise ArgumentError(f"the option fallback_random must be True or False, not {fallback_random!r}")
        Options.checked(given.get("target"), "auto", "ieee" if given.get("math") is None else given["math"], ())
        return Settings(**{**given, "tune": float(tune), "folder": None if folder is None else Path(folder).absolute()})

    def followed(self, modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
        """Those of PyTorch's settings that no option overrules."""
        return tuple(mode for mode in modes if mode is Mode.DETERMINISTIC or self.math is None)
