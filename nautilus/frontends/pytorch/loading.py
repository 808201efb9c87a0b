"""Makes the kernel of each def of a graph, from its generated text or from the user's file."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from nautilus.api.compile_server import parse_ahead
from nautilus.api.kernel import Kernel
from nautilus.api.loading import checked_program
from nautilus.api.options import Options
from nautilus.api.variants import Variants
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.pytorch.folders import file_for, write_def
from nautilus.frontends.pytorch.report import GraphReport
from nautilus.frontends.pytorch.settings import Settings
from nautilus.lang.syntax.ast import Program
from nautilus.lang.syntax.source import read_text

_KERNELS_KEPT = 4096


def is_users(settings: Settings, piece: Piece) -> bool:
    """Whether the def comes from a file, which the user may have edited."""
    return settings.folder is not None and file_for(piece, settings.folder).exists()


def load_ahead(settings: Settings, device: Any, pieces: list[Piece]) -> None:
    """Has other processes parse the generated defs side by side, so that `load` finds them in the cache."""
    parse_ahead({_file_of(piece.name): piece.source for piece in pieces}, _options(settings, device, "ieee"))


def _options(settings: Settings, device: Any, math: str) -> Options:
    return Options.checked(settings.target, "gpu" if device.type == "cuda" else "cpu", settings.math or math, ())


def load(settings: Settings, device: Any, piece: Piece) -> Kernel:
    """Makes the kernel of a piece, from the user's file if there is one."""
    options = _options(settings, device, piece.math)
    if settings.folder is None or not is_users(settings, piece):
        return _kernel(piece.source, piece.name, options)
    file = file_for(piece, settings.folder)
    return _dynamic(checked_program(read_text(file), str(file)), piece.name, options)


def publish(settings: Settings, report: GraphReport, pieces: list[Piece]) -> None:
    """Writes the defs that the folder lacks, and hands the report to the user's function."""
    for piece in pieces:
        if settings.folder is not None and not is_users(settings, piece):
            write_def(piece, settings.folder)
    if settings.report:
        settings.report(report)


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
