"""Compiles a program for a target as a call would, with no GPU and without touching its tensors."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from functorch.compile import make_boxed_func

import nautilus
from cliff_finder.programs import Program
from nautilus.api.variants import Variant
from nautilus.frontends.pytorch import backend
from nautilus.frontends.pytorch.report import Fallback, GraphReport
from nautilus.frontends.pytorch.settings import Settings


@dataclass(frozen=True)
class Call:
    """A def that a program calls, and its code."""

    name: str
    variant: Variant
    count: int  # in one run
    result_bytes: int  # of one call; 0 for a program that is a single kernel


@dataclass
class Compiled:
    source: str = ""  # the defs
    calls: list[Call] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # failures of the compiler that the backend turned into warnings


def compile_program(program: Program, target: str) -> Compiled:
    """Compiles a program's kernel if it has one, and otherwise its PyTorch code."""
    arguments = program.empty_arguments("cpu")
    if program.text:
        kernel = nautilus.parse(program.text, target=target, device="cpu")
        return Compiled(program.text, [Call(kernel.name, kernel._scheduled(*arguments, out=None)[1], 1, 0)])
    compiled, reports = Compiled(), list[GraphReport]()
    settings = Settings.checked({"target": target, "report": reports.append}, None)

    def compiler(kind: Any, module: Any) -> Any:
        with torch.utils._python_dispatch._disable_current_modes():
            compiled.calls += _calls(backend.compile_graph(settings, kind, module))
        return _without_running(module)

    def trace(module: Any, inputs: Any) -> Any:
        return backend.through_autograd(compiler, module, inputs)

    torch._dynamo.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        torch.compile(program.function(), backend=trace, fullgraph=True, dynamic=False)(*arguments)
    compiled.source = "\n".join(report.source for report in reports)
    compiled.fallbacks = [fallback for report in reports for fallback in report.fallbacks]
    compiled.faults = [str(warning.message) for warning in caught if "Please report this" in str(warning.message)]
    return compiled


def _calls(graph: backend.Runnable) -> list[Call]:
    if isinstance(graph, backend._EitherOrder):
        graph = graph._compiled(False)
    if not isinstance(graph, backend.CompiledGraph):
        return []
    return [
        Call(piece.name, kernel._scheduled(*inputs, out=outputs)[1], count, sum(output.nbytes for output in outputs))
        for piece, kernel, inputs, outputs, count in graph._runner.samples({})
    ]


def _without_running(module: Any) -> Any:
    """A function that gives tensors like a graph's results, with nothing in them."""
    results = [node and node.meta["val"] for node in module.graph.find_nodes(op="output")[0].args[0]]
    layouts = [None if x is None else (x.shape, x.stride(), x.dtype) for x in results]
    return make_boxed_func(lambda *_: [x and torch.empty_strided(x[0], x[1], dtype=x[2]) for x in layouts])
