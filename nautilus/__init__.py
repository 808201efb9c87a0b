"""Nautilus, an auto-scheduling tensor compiler for GPUs."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING

from nautilus.errors import (
    ArgumentError,
    CompilerBug,
    DeviceError,
    FailedAssertion,
    LimitError,
    NautilusError,
    ProgramError,
    ScheduleError,
    TuningError,
)
from nautilus.forks import delaying_forks

if TYPE_CHECKING:
    from nautilus.api.kernel import Kernel
    from nautilus.api.loading import load, parse
    from nautilus.frontends.onnx.loading import from_onnx
    from nautilus.tuners.explain.reports import Explanation
    from nautilus.tuners.results import TuneResult

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "CompilerBug",
    "DeviceError",
    "Explanation",
    "FailedAssertion",
    "Kernel",
    "LimitError",
    "NautilusError",
    "ProgramError",
    "ScheduleError",
    "TuneResult",
    "TuningError",
    "from_onnx",
    "load",
    "parse",
]

# Imported at first use, so that `nautilus --help` and the tuner's worker processes load only what they need.
_MODULE_OF = {
    "Explanation": "tuners.explain.reports",
    "from_onnx": "frontends.onnx.loading",
    "Kernel": "api.kernel",
    "load": "api.loading",
    "parse": "api.loading",
    "TuneResult": "tuners.results",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    @delaying_forks()
    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        was_collecting = gc.isenabled()
        gc.disable()  # imports leave no garbage, and each search for some visits all of PyTorch's objects too
        try:
            value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        finally:
            if was_collecting:
                gc.enable()
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
