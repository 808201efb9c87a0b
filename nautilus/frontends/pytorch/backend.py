"""The backend of `torch.compile(model, backend="nautilus")`."""

import re
import time
import warnings
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Self

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OperatorBase
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from nautilus.api.compile_server import start_server
from nautilus.api.kernel import Kernel
from nautilus.errors import CompilerBug, NautilusError, ProgramError
from nautilus.forks import delaying_forks
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.precompile import Refused, prepare
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.graph.tensors import Unsupported
from nautilus.frontends.pytorch.modes import Mode, is_on, modes_of
from nautilus.frontends.pytorch.report import Fallback, GraphKind, GraphReport
from nautilus.frontends.pytorch.rules import RULES
from nautilus.frontends.pytorch.settings import Settings
from nautilus.frontends.pytorch.tensors import TorchMemory
from nautilus.frontends.pytorch.trace_cache import TraceCache, as_dynamo_calls
from nautilus.frontends.pytorch.translation import Filler, Node, Translation
from nautilus.frontends.pytorch.whole_attention import keep_attention_whole

# Beyond PyTorch's core set.
_ALSO_DECOMPOSED = (
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm", "batch_norm_backward"),
    *("_batch_norm_no_update", "_batch_norm_with_update", "_batch_norm_with_update_functional"),
    *("_addmm_activation", "addmv", "dist", "linalg_vector_norm", "grid_sampler_2d"),
    *("narrow_copy", "permute_copy", "unbind_copy", "view_copy"),
)
_NODES_FOR_A_SERVER = 16  # a smaller graph seldom has the kernels to keep several processes busy


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Compiles a graph of Dynamo's."""
    settings, traces = Settings.checked(options, mode), TraceCache(module, example_inputs)
    if (traced := traces.read()) is not None:
        return as_dynamo_calls(compile_graph(settings, "inference", traced))
    if sum(node.op != "placeholder" for node in module.graph.nodes) >= _NODES_FOR_A_SERVER:
        start_server()  # its imports overlap with the tracing

    def compiler(kind: GraphKind, graph: Any) -> Runnable:
        if kind == "inference":
            traces.write(graph)
        return compile_graph(settings, kind, graph)

    return through_autograd(compiler, module, example_inputs)


def through_autograd(compiler: Callable[[GraphKind, Any], Any], module: Any, example_inputs: Sequence[Any]) -> Any:
    """Gives `compiler` functional graphs of the ATen operators that the rules expect."""
    names = [
        re.split("^l_|_parameters_|_buffers_", node.name)[-1] for node in module.graph.find_nodes(op="placeholder")
    ]

    def named(kind: GraphKind, graph: Any, _: object) -> Any:
        arguments = graph.graph.find_nodes(op="placeholder")
        if kind != "backward" and len(arguments) == len(names):
            for node, name in zip(arguments, names, strict=True):
                node.meta["nautilus_name"] = name
        return compiler(kind, graph)

    keep_attention_whole(module)
    return aot_autograd(
        inference_compiler=partial(named, "inference"),
        fw_compiler=partial(named, "forward"),
        bw_compiler=partial(named, "backward"),
        decompositions=_decompositions(),
        partition_fn=_forward_and_backward,
    )(module, example_inputs)


def _forward_and_backward(joint: Any, *args: Any, **kwargs: Any) -> Any:
    """Splits a joint graph in two, and has the backward half recompute what is made of indices alone.

    A causal mask can bound a loop only while it is a formula.
    """
    made: set[Node] = set()
    for node in joint.graph.nodes:
        sources = (x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.SymInt))
        is_translated = str(node.target) in RULES and isinstance(node.meta.get("val"), torch.Tensor)
        if is_translated and made.issuperset(sources):
            made.add(node)
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            node.meta.setdefault("ac_graph_id", 0)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


@cache
def _decompositions() -> dict[Any, Any]:
    """The decompositions to trace with. Random operators stay whole, to draw the numbers that eager would."""
    table = {**core_aten_decompositions(), **get_decompositions([getattr(torch.ops.aten, x) for x in _ALSO_DECOMPOSED])}
    return {
        target: function
        for target, function in table.items()
        if str(target) not in RULES and torch.Tag.nondeterministic_seeded not in target.tags
    }


def compile_graph(settings: Settings, kind: GraphKind, module: Any) -> "Runnable":
    """Compiles an ATen graph. It never fails for want of a translation: at worst, PyTorch runs all of it."""
    modes = modes_of(module.graph.nodes, follows_precision=settings.math is None)
    compile_for = partial(_compile, settings, kind, module)
    return _ByMode(modes, compile_for) if modes else compile_for(())


@delaying_forks()
def _compile(settings: Settings, kind: GraphKind, module: Any, modes: tuple[Mode, ...]) -> "Runnable":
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
                    settings.load_ahead(graph.plan.pieces, graph.device)
                    load = partial(_load, settings, graph.device)
                    runner = Runner(graph.plan, graph.arguments, load, TorchMemory(graph.device), graph.outside)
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
    settings.publish(report, graph.plan.pieces)
    return CompiledGraph(graph, runner, whole)


def _load(settings: Settings, device: Any, piece: Piece) -> Kernel:
    try:
        return settings.load(piece, device)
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
        if settings.is_users(pieces[0]):
            raise error
        message = _reason(error, pieces[0].source)
        for stage in (stage for piece in pieces for stage in piece.stages if graph.translated):
            at = min(bisect(graph.translated, stage.serial, key=lambda item: item[0]), len(graph.translated) - 1)
            found[graph.translated[at][1]] = f"its kernel did not compile: {message}"
    return found


def _current(device: Any) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class Runnable(ABC):
    """What AOTAutograd calls in place of a graph."""

    def __init__(self) -> None:
        self._boxed_call = True  # it is given a list to empty, so that saved activations are freed as they are used

    @abstractmethod
    def __call__(self, arguments: list[Any]) -> Any: ...


class CompiledGraph(Runnable):
    """Runs a graph's kernels and fallbacks.

    It only allocates from PyTorch and launches on the current stream, so a CUDA graph can capture it.
    """

    def __init__(self, graph: Translation, runner: Runner, whole: "_InPyTorch") -> None:
        super().__init__()
        self._runner, self._symbols, self._template, self._whole = runner, graph.symbols, graph.template, whole
        self._device = graph.device.index if graph.device.type == "cuda" else None
        self._fill = None if graph.symbols.hints else Filler(graph.template, {})

    def __call__(self, arguments: list[Any]) -> Any:
        if self._device is not None and self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(arguments)
        sizes = self._symbols.values(arguments)
        try:
            results = self._runner.consume(arguments, sizes)
        except Unsupported as error:
            return self._whole.because(error.message)(arguments)
        return (self._fill or Filler(self._template, sizes))(results)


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
            self._settings.publish(GraphReport(self._kind, 0, fallbacks, (), "", 0), [])
        return self

    def __call__(self, arguments: list[Any]) -> Any:
        return self._module(*arguments)


class _ByMode(Runnable):
    """Runs the code for those of some `modes` that are on at each call, and compiles that when it is first needed."""

    def __init__(self, modes: tuple[Mode, ...], compile_for: Callable[[tuple[Mode, ...]], Runnable]) -> None:
        super().__init__()
        self._modes, self._compiled = modes, cache(compile_for)
        self._compiled(tuple(filter(is_on, modes)))

    def __call__(self, arguments: list[Any]) -> Any:
        return self._compiled(tuple(filter(is_on, self._modes)))(arguments)
