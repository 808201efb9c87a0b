"""Compiles a graph of ATen operators, and runs what comes of it."""

import time
import warnings
from bisect import bisect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch._ops import OperatorBase
from torch.utils._python_dispatch import _disable_current_modes

from nautilus.api.kernel import Kernel
from nautilus.errors import CompilerBug, NautilusError, ProgramError
from nautilus.forks import delaying_forks
from nautilus.frontends.compile.execution import Execution
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.precompile import Refused, prepare
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.graph.tensors import Unsupported
from nautilus.frontends.pytorch.loading import is_users, load, load_ahead, publish
from nautilus.frontends.pytorch.memory import TorchMemory
from nautilus.frontends.pytorch.report import Fallback, GraphKind, GraphReport
from nautilus.frontends.pytorch.rules import modes_of
from nautilus.frontends.pytorch.running import Modes, Runnable, by_mode, filled
from nautilus.frontends.pytorch.settings import Settings
from nautilus.frontends.pytorch.translation import Node, Translation, at_sizes

#: Is given a graph with no dynamic size after its first run: its steps, the template of its results, and its report.
Keeper = Callable[[Execution, Any, GraphReport], None]


def compile_graph(settings: Settings, kind: GraphKind, module: Any) -> Runnable:
    """Compiles an ATen graph. It never fails for want of a translation: at worst, PyTorch runs all of it."""
    return by_mode(settings.followed(modes_of(module.graph.nodes)), partial(compile_for, settings, kind, module))


@delaying_forks()
def compile_for(settings: Settings, kind: GraphKind, module: Any, modes: Modes, keep: Keeper | None = None) -> Runnable:
    """Compiles a graph for the time in which these settings of PyTorch are on."""
    start, refused = time.monotonic(), dict[Node, str]()
    whole = _InPyTorch(settings, kind, module)
    with _disable_current_modes():  # the samples are real tensors
        while True:
            try:
                graph = Translation(module, refused, modes)
            except Exception as error:
                return whole.because(_reason(error))
            binaries = graph.device.type == "cuda" or settings.target is not None
            try:
                with _current(graph.device):
                    load_ahead(settings, graph.device, graph.plan.pieces)
                    loader = partial(_load, settings, graph.device)
                    runner = Runner(graph.plan, graph.arguments, loader, TorchMemory(graph.device), graph.outside)
                    kernels = prepare(runner, graph.symbols.hints, binaries, settings.tune)
                break
            except Unsupported as error:
                return whole.because(error.message)
            except Refused as refusal:
                found = _to_refuse(graph, refusal, settings)
                if not found:
                    return whole.because(_reason(next(iter(refusal.errors.values()))))
                refused |= found
    fallbacks, seconds = tuple(graph.fallbacks), time.monotonic() - start
    report = GraphReport(kind, len(graph.translated), fallbacks, tuple(kernels), graph.plan.source, seconds)
    publish(settings, report, graph.plan.pieces)
    if keep is None or refused:  # a later process tries again, and repeats the warning
        return CompiledGraph(graph, runner, whole)
    return CompiledGraph(graph, runner, whole, lambda: keep(runner.execution(), graph.template, report))


def _load(settings: Settings, device: Any, piece: Piece) -> Kernel:
    try:
        return load(settings, device, piece)
    except (ProgramError, CompilerBug) as error:
        raise Refused({piece.name: error}) from None


def _reason(error: Exception, source: str = "") -> str:
    """Says in one line why something did not compile, for the report. A fault of ours also gets a warning."""
    if not isinstance(error, NautilusError):
        text = f"PyTorch runs what Nautilus failed to compile. Please report this: {error}\n{source}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    return str(error.args[0] if error.args else repr(error)).partition("\n")[0]


def _to_refuse(graph: Translation, refusal: Refused, settings: Settings) -> dict[Node, str]:
    """Finds the nodes behind the pieces that did not compile. An error in a user's file is raised."""
    found = {}
    for name, error in refusal.errors.items():
        pieces = [piece for piece in graph.plan.pieces if piece.name == name]
        if is_users(settings, pieces[0]):
            raise error
        message = _reason(error, pieces[0].source)
        for stage in (stage for piece in pieces for stage in piece.stages if graph.translated):
            at = min(bisect(graph.translated, stage.serial, key=lambda item: item[0]), len(graph.translated) - 1)
            found[graph.translated[at][1]] = f"its kernel did not compile: {message}"
    return found


def _current(device: Any) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class CompiledGraph(Runnable):
    """Runs a graph's kernels and fallbacks.

    It only allocates from PyTorch and launches on the current stream, so a CUDA graph can capture it.
    """

    def __init__(
        self, graph: Translation, runner: Runner, whole: "_InPyTorch", after_first_run: Callable[[], None] | None = None
    ) -> None:
        super().__init__()
        self._runner, self._symbols, self._template, self._whole = runner, graph.symbols, graph.template, whole
        self._device = graph.device.index if graph.device.type == "cuda" else None
        self._after_first_run = after_first_run

    def __call__(self, arguments: list[Any]) -> Any:
        if self._device is not None and self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(arguments)
        sizes = self._symbols.values(arguments)
        try:
            results = self._runner.consume(arguments, sizes)
        except Unsupported as error:
            return self._whole.because(error.message)(arguments)
        if pending := self._after_first_run:
            self._after_first_run = None
            pending()
        return filled(at_sizes(self._template, sizes) if sizes else self._template, results)


class _InPyTorch(Runnable):
    """Runs a graph as it came."""

    def __init__(self, settings: Settings, kind: GraphKind, module: Any) -> None:
        super().__init__()
        self._settings, self._kind, self._module = settings, kind, module
        self._is_reported = False

    def because(self, reason: str) -> Self:
        """Reports that it is used, the first time."""
        if not self._is_reported:
            self._is_reported = True
            nodes = (node for node in self._module.graph.nodes if isinstance(node.target, OperatorBase))
            fallbacks = tuple(Fallback.of(node, reason) for node in nodes)
            publish(self._settings, GraphReport(self._kind, 0, fallbacks, (), "", 0), [])
        return self

    def __call__(self, arguments: list[Any]) -> Any:
        return self._module(*arguments)
