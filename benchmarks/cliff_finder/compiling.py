"""Compiles a program for a target as a call would, with no GPU and without touching its tensors."""

import warnings
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from functorch.compile import make_boxed_func

import nautilus
from cliff_finder.programs import Program
from nautilus.api.variants import Variant
from nautilus.frontends.compile.precompile import prepare
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.pytorch import compiling, rules
from nautilus.frontends.pytorch.report import Fallback, GraphReport
from nautilus.frontends.pytorch.settings import Settings
from nautilus.frontends.pytorch.tracing import through_autograd


@dataclass(frozen=True)
class Call:
    """A def that a program calls, and its code."""

    name: str
    variant: Variant
    count: int  # in one run
    result_bytes: int  # of one call; 0 for a program that is a single kernel


@dataclass(frozen=True)
class Compiled:
    """What became of a program."""

    source: str  # the defs
    calls: list[Call]
    fallbacks: list[Fallback] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # failures of the compiler that the backend turned into warnings


def compile_program(program: Program, target: str) -> Compiled:
    """Compiles a program's kernel if it has one, and otherwise its PyTorch code."""
    arguments = program.empty_arguments("cpu")
    if program.text:
        kernel = nautilus.parse(program.text, target=target, device="cpu")
        return Compiled(program.text, [Call(kernel.name, kernel._scheduled(*arguments, out=None)[1], 1, 0)])
    reports, runners = list[GraphReport](), list[Runner]()
    settings = Settings.checked({"target": target, "report": reports.append}, None)

    def compiler(kind: Any, module: Any) -> Any:
        with mock.patch.object(compiling, "prepare", wraps=prepare) as spy:  # it is given the runner of each attempt
            compiling.compile_graph(settings, kind, module)
        if reports[-1].kernels:
            runners.append(spy.call_args.args[0])
        return without_running(module)

    def trace(module: Any, inputs: Any) -> Any:
        return through_autograd(compiler, module, inputs)

    torch._dynamo.reset()
    as_on_a_gpu = mock.patch.object(rules, "_is_on_a_gpu", return_value=True)  # only there does PyTorch allow TF32
    with as_on_a_gpu, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        torch.compile(program.function(), backend=trace, fullgraph=True, dynamic=False)(*arguments)
    return Compiled(
        "\n".join(report.source for report in reports),
        [call for runner in runners for call in _calls(runner)],
        [fallback for report in reports for fallback in report.fallbacks],
        [str(warning.message) for warning in caught if "Please report this" in str(warning.message)],
    )


def _calls(runner: Runner) -> list[Call]:
    return [
        Call(piece.name, kernel._scheduled(*inputs, out=outputs)[1], count, sum(output.nbytes for output in outputs))
        for piece, kernel, inputs, outputs, count in runner.samples({})
    ]


def without_running(module: Any) -> Any:
    """A function that gives tensors like a graph's results, with nothing in them."""
    results = [node and node.meta["val"] for node in module.graph.find_nodes(op="output")[0].args[0]]
    layouts = [None if x is None else (x.shape, x.stride(), x.dtype) for x in results]
    return make_boxed_func(lambda *_: [x and torch.empty_strided(x[0], x[1], dtype=x[2]) for x in layouts])
