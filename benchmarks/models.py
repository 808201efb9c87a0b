"""Times whole models under Nautilus, beside eager PyTorch and Inductor. Needs a GPU and `transformers`.

A row is a model's name, or `timm/` and any model of that library, and then any of these:

    :train   its forward and backward pass
    :f32     in f32 under PyTorch's default settings, and not in bf16
    :amp     with f32 weights under bf16 autocast
    :last    with channels last

The row `inference` stands for GPT-2, BERT, a block of Llama, ViT-B and ResNet-50.
The row `timm` stands for ResNet-50 in f32 and ten models in bf16, each with channels first and last.
The row `training` stands for five training steps under autocast: Llama, GPT-2 with and without dropout, ViT-B and
ResNet-50. The row `decoding` stands for one step of a model like Llama 3.2 1B with a static cache of 1,024, for 1 and
for 32 sequences.

Nautilus compiles each model as its library ships it. The peers get the fastest forms of attention that PyTorch has.
Errors are relative to eager in exact f32. The exit status is 1 if a row fails or is left unfinished, or if our error is
more than twice eager's.
"""

import argparse
import copy
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

import torch
from card import (
    Step,
    captured,
    card_name,
    kernel_seconds,
    launch_seconds,
    on_card,
    peak_bytes,
    ready_device,
    release_memory,
    side_stream,
    slowest_kernels,
    wall_seconds,
)
from cliff_finder.compiling import without_running
from model_rows import GROUPS
from networks import DECODING_NETWORKS, NETWORKS, TRAINING_NETWORKS, Decoder, objective, timm_network
from peer_attention import FOLDED, FUSED, GROUPED, UNMASKED, unfused_layers, with_attention
from turns import turn
from workers import Result, Workers

from nautilus.frontends.pytorch import rules
from nautilus.frontends.pytorch.backend import backend
from nautilus.frontends.pytorch.compiling import compile_graph
from nautilus.frontends.pytorch.report import GraphReport
from nautilus.frontends.pytorch.settings import Settings
from nautilus.frontends.pytorch.tracing import through_autograd
from nautilus.runtime.files import write_atomically

FORMAT = 2
ROWS = [*NETWORKS, "gpt2:train"]
_NETWORKS = NETWORKS | TRAINING_NETWORKS | DECODING_NETWORKS
_FLAGS = ("train", "f32", "amp", "last")
_TURN_SECONDS = 90  # in which a row is checked, profiled and timed
_ROUNDS = 20
_F32_ERROR = 1e-5  # what another order of the sums alone may change, in a row where eager is exact


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=ROWS, help=f"by default {', '.join(ROWS)}")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="for each graph (default 0)")
    parser.add_argument("--no-graphs", action="store_true", help="time calls, and not replays of CUDA graphs")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument(
        "--parallel", action="store_true", help="compile a row for each core at once, which lengthens each compile"
    )
    parser.add_argument("--warm", action="store_true", help="use the ordinary cache folders, and not empty ones")
    parser.add_argument(
        "--kernels",
        type=int,
        default=0,
        metavar="COUNT",
        help="print so many of the slowest kernels, and our fallbacks",
    )
    parser.add_argument(
        "--launches", type=int, default=0, metavar="COUNT", help="print so many of ours in order, from the middle"
    )
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop by then")
    parser.add_argument("--tiny", action="store_true", help="small configurations, which also run without a GPU")
    parser.add_argument("--compile-for", metavar="TARGET", help="only compile, which needs no GPU, and print reports")
    parser.add_argument("--json", type=Path, default=Path("build/models.json"), metavar="FILE", help="the results")
    options = parser.parse_args(arguments)
    options.rows = [row for given in options.rows for row in GROUPS.get(given, [given])]
    for model, *flags in (row.split(":") for row in options.rows):
        if model not in _NETWORKS and not model.startswith("timm/"):
            parser.error(f"there is no model {model!r}; choose from {', '.join(_NETWORKS)} and timm/NAME")
        if model in DECODING_NETWORKS and "train" in flags:
            parser.error(f"{model} decodes, and cannot train")
        if unknown := [flag for flag in flags if flag not in _FLAGS]:
            parser.error(f"there is no flag {unknown[0]!r}; choose from {', '.join(_FLAGS)}")
    if not (torch.cuda.is_available() or options.tiny or options.compile_for):
        parser.error("needs a GPU, or --tiny, or --compile-for")
    return options


class Row:
    """A model and its input, on a device."""

    def __init__(self, name: str, tiny: bool, device: str) -> None:
        torch.manual_seed(0)
        network, *flags = name.split(":")
        self.trains, self.autocasts, self.device = "train" in flags, "amp" in flags, device
        self.decodes, self.tiny = network in DECODING_NETWORKS, tiny
        if network in _NETWORKS:
            with torch.device(device):  # the host would take many seconds to draw the weights
                model, x = _NETWORKS[network](tiny)
        else:
            model, x = timm_network(network.removeprefix("timm/"), tiny)
        if "last" in flags and x.ndim == 4:
            model, x = (part.to(memory_format=torch.channels_last) for part in (model, x))
        dtype = torch.float32 if "f32" in flags or self.autocasts else torch.bfloat16
        self.model = model.to(device, dtype).train(self.trains)
        self.x = x.to(device, dtype if x.is_floating_point() else x.dtype)

    def step(
        self, compiler: Callable[[Any], Any] = lambda function: function, exact: bool = False, attention: str = ""
    ) -> Step:
        model = copy.deepcopy(self.model).float() if exact else self.model
        model = with_attention(model, attention) if attention else model
        x = self.x.float() if exact and self.x.is_floating_point() else self.x
        decoder = Decoder(model, len(x), self.tiny) if self.decodes else None
        function = compiler(decoder.logits if decoder else objective(model, self.trains))
        parameters = list(model.parameters())

        def run() -> list[Any]:
            if decoder:
                decoder.rewind()
            with torch.set_grad_enabled(self.trains):
                with torch.autocast(self.device, torch.bfloat16, enabled=self.autocasts and not exact):
                    y = function(x)
                return list(torch.autograd.grad(y, parameters)) if self.trains else [y]

        return run

    def peers(self, compiler: Callable[[Any], Any] | None = torch.compile) -> dict[str, Step]:
        """The steps of eager PyTorch and of Inductor. Inductor has two where either form of attention may be faster."""
        form = FOLDED if self.decodes else UNMASKED
        steps = {"eager": self.step(attention=form)}
        if compiler:
            steps["inductor"] = self.step(compiler, attention=form)
        if compiler and self.decodes:
            steps["inductor with enable_gqa"] = self.step(compiler, attention=GROUPED)
        if compiler and unfused_layers(self.model):
            steps["inductor with fused attention"] = self.step(compiler, attention=FUSED)
        return steps


def error(found: list[Any], exact: list[Any]) -> float:
    """The norm of the difference over that of the result."""
    norm = torch.linalg.vector_norm
    gaps = torch.stack([norm(a.float() - b) for a, b in zip(found, exact, strict=True)])
    return float(norm(gaps) / norm(torch.stack([norm(b) for b in exact])))


def timed(steps: dict[str, Step], exact: list[Any], options: argparse.Namespace) -> Result:
    """The error, the median time and the profile of each step. They take turns, for a card slows as it warms."""
    calls, errors = dict[str, Callable[[], object]](), dict[str, float]()
    for rival, step in steps.items():
        calls[rival], found = (step, step()) if options.no_graphs else captured(step)
        errors[rival] = error(found, exact)
    rounds = [
        [wall_seconds(call) for call in calls.values()] for _ in range(_ROUNDS if ready_device() == "cuda" else 1)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    result: Result = {"errors": errors, "seconds": dict(zip(calls, medians, strict=True))}
    result["kernels"] = {rival: kernel_seconds(calls[rival]) for rival in (calls if options.kernels else ["nautilus"])}
    return result | {"launches": launch_seconds(calls["nautilus"]) if options.launches else []}


def measure(name: str, options: argparse.Namespace) -> Result:
    row = Row(name, options.tiny, ready_device())
    reports: list[GraphReport] = []

    def ours(seconds: float) -> Step:
        reports.clear()
        return row.step(partial(torch.compile, backend=backend, options={"report": reports.append, "tune": seconds}))

    steps = row.peers(None if options.no_inductor else torch.compile) | {"nautilus": ours(0)}
    result: Result = {"compile seconds": {}}
    for rival, step in steps.items():
        waited = turn.waited
        with on_card(_TURN_SECONDS) if rival == "eager" else nullcontext():  # cuDNN tunes at its first call
            seconds = wall_seconds(step)
        release_memory()
        result["compile seconds"][rival] = seconds - (turn.waited - waited) * (rival != "eager")
        print(f"{name}: the first call of {rival} took {seconds:.0f} s", flush=True)
    with on_card(math.inf if options.tune else _TURN_SECONDS):
        if options.tune:
            steps["nautilus"] = ours(options.tune)
            result["tuning seconds"] = wall_seconds(steps["nautilus"])
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            exact = row.step(exact=True)()
        result["peak bytes"] = {rival: peak_bytes(step) for rival, step in steps.items()}
        result |= timed(steps, exact, options)
    if times := result["kernels"]["nautilus"]:
        symbols = tuple(symbol for report in reports for kernel in report.kernels for symbol in kernel.functions)
        result["share"] = sum(seconds for symbol, seconds in times.items() if symbol.startswith(symbols)) / sum(
            times.values()
        )
    if not result["errors"]["nautilus"] <= max(2 * result["errors"]["eager"], _F32_ERROR):
        result["failure"] = f"wrong result: {result['errors']}"
    result["fallbacks"] = Counter(f"{x.operator}: {x.reason}" for report in reports for x in report.fallbacks)
    return result | {"reports": [str(report) for report in reports], "source": [report.source for report in reports]}


def run_row(name: str, options: argparse.Namespace) -> Result:
    """Measures a row in a process of its own. A NAUTILUS_CACHE that is set is used, and kept."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, side_stream():
        if not options.warm:
            os.environ.setdefault("NAUTILUS_CACHE", f"{folder}/nautilus")
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", TRITON_CACHE_DIR=f"{folder}/triton")
        torch.backends.cudnn.benchmark = True
        return measure(name, options)


def compile_only(name: str, options: argparse.Namespace) -> None:
    """Compiles a row for a target, and prints the report on each graph. Nothing is run."""

    def compiler(kind: Any, module: Any) -> Any:
        with mock.patch.object(rules, "_is_on_a_gpu", return_value=True):  # only there does PyTorch allow TF32
            compile_graph(Settings(report=print, target=options.compile_for), kind, module)
        return without_running(module)

    print(name)
    torch._dynamo.reset()
    step = Row(name, options.tiny, "cpu").step
    step(partial(torch.compile, backend=lambda module, inputs: through_autograd(compiler, module, inputs)))()


def details(result: Result, count: int) -> Iterator[str]:
    """The slowest kernels under each compiler, and the operators that we leave to PyTorch."""
    for rival, times in result.get("kernels", {}).items():
        if times and rival != "eager":
            yield f"  {rival}, {sum(times.values()) * 1e3:.2f} ms in all:"
            yield from slowest_kernels(times, count)
    for fallback, calls in result.get("fallbacks", {}).items():
        yield f"  {calls} x {fallback}"


def middle_launches(result: Result, count: int) -> Iterator[str]:
    """Some consecutive launches of ours, such as those of one layer."""
    launches = result.get("launches", [])
    if launches:
        yield f"  {len(launches)} launches, with {sum(idle for *_, idle in launches) * 1e6:.0f} us idle between them:"
    for name, seconds, idle in launches[max(len(launches) - count, 0) // 2 :][:count]:
        yield f"{seconds * 1e6:12.1f} us after {idle * 1e6:4.1f} idle  {name[:90]}"


def show(results: dict[str, Result]) -> None:
    def listed(values: dict[str, float], form: str, scale: float = 1) -> str:
        return " / ".join(
            format(values[x] * scale, form) if x in values else "-" for x in ("nautilus", "eager", "inductor")
        )

    print("Each cell: Nautilus / eager / Inductor.\n")
    print("| Model | Milliseconds | Best peer over ours | Peak GB | First call, s | Error | Time in our kernels |")
    print("| --- | --- | ---: | --- | --- | --- | ---: |")
    done = {name: result for name, result in results.items() if "seconds" in result}
    for name, result in done.items():
        best_peer = min(seconds for rival, seconds in result["seconds"].items() if rival != "nautilus")
        cells = (
            listed(result["seconds"], ".3f", 1e3),
            format(best_peer / result["seconds"]["nautilus"], ".2f"),
            listed(result["peak bytes"], ".2f", 1e-9),
            listed(result["compile seconds"], ".0f"),
            listed(result["errors"], ".4f"),
        )
        print(f"| {name} | {' | '.join(cells)} | {format(result['share'], '.0%') if 'share' in result else '-'} |")
    for kind, trains in (("Inference", False), ("Training", True)):
        rows = [result["seconds"] for name, result in done.items() if (":train" in name) == trains]
        for rival in ("eager", "inductor"):
            if ratios := [row[rival] / row["nautilus"] for row in rows if rival in row]:
                mean = statistics.geometric_mean(ratios)
                print(f"\n{kind}, {rival}'s time over ours, geometric mean of {len(ratios)}: {mean:.2f}")


def main() -> int:
    options = parse_arguments()
    if options.compile_for:
        for name in options.rows:
            compile_only(name, options)
        return 0
    card, results, deadline = card_name(), dict[str, Result](), time.monotonic() + options.deadline
    head = {"format": FORMAT, "card": card, "graphs": not options.no_graphs}
    head |= {"tuned": bool(options.tune), "tiny": options.tiny}
    with Workers(
        len(os.sched_getaffinity(0)) if options.parallel else 1, keeps_to_a_core=False, is_fresh=True
    ) as workers:
        for name, result in workers.run(partial(run_row, options=options), options.rows, math.inf, deadline):
            results[name] = result
            write_atomically(options.json, json.dumps(head | {"rows": results}, indent=1).encode())
            lines = [*details(result, options.kernels)] if options.kernels else []
            lines += middle_launches(result, options.launches)
            print(f"{name}: {result.get('failure') or result['seconds']}", *lines, sep="\n", flush=True)
    if unfinished := [name for name in options.rows if name not in results]:
        print(f"The deadline came before {', '.join(unfinished)}.")
    print(f"\nOn {card}.", end=" ")
    show(results)
    return int(bool(unfinished) or any("failure" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
