"""The backend of `torch.compile(model, backend="nautilus")`.

The tracer and the compiler are imported only for a graph that the cache lacks.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from nautilus.frontends.pytorch.report import GraphKind
from nautilus.frontends.pytorch.run_cache import RunCache
from nautilus.frontends.pytorch.running import Modes, Runnable, by_mode
from nautilus.frontends.pytorch.settings import Settings
from nautilus.frontends.pytorch.trace_cache import TraceCache, as_dynamo_calls

_NODES_FOR_A_SERVER = 16  # a smaller graph seldom has the kernels to keep several processes busy


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Compiles a graph of Dynamo's."""
    settings = Settings.checked(options, mode)
    traces = TraceCache(module, example_inputs, settings.fallback_random)

    def with_cached_runs(modes: Modes, graph: Callable[[], Any]) -> Runnable:
        runs = partial(RunCache, traces.key, {x.device for x in example_inputs}, settings)
        return by_mode(settings.followed(modes), lambda on: _restore_or_compile(settings, runs(on), graph, on))

    if trace := traces.read():
        return as_dynamo_calls(with_cached_runs(trace.modes, cache(trace.graph)))

    from nautilus.api.compile_server import start_server

    if sum(node.op != "placeholder" for node in module.graph.nodes) >= _NODES_FOR_A_SERVER:
        start_server()  # its imports overlap with the tracing
    from nautilus.frontends.pytorch.compiling import compile_graph
    from nautilus.frontends.pytorch.rules import modes_of
    from nautilus.frontends.pytorch.tracing import through_autograd

    def compiler(kind: GraphKind, graph: Any) -> Runnable:
        if kind == "inference" and traces.write(graph, modes := modes_of(graph.graph.nodes)):
            return with_cached_runs(modes, lambda: graph)
        return compile_graph(settings, kind, graph)

    return through_autograd(compiler, module, example_inputs, settings.fallback_random)


def _restore_or_compile(settings: Settings, runs: RunCache, graph: Callable[[], Any], modes: Modes) -> Runnable:
    if restored := runs.read():
        return restored
    from nautilus.frontends.pytorch.compiling import compile_for

    return compile_for(settings, "inference", graph(), modes, runs.write)
