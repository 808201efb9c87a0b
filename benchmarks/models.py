"""Times whole models under Nautilus, beside eager PyTorch and Inductor. Needs a GPU and `transformers`.

A row is a model's name, or `timm/` and any model of that library, and then any of these:

    :train   its forward and backward pass
    :f32     in f32 under PyTorch's default settings, and not in bf16
    :last    with channels last

The row `timm` stands for ResNet-50 in f32 and ten models in bf16, each with channels first and last.
Errors are relative to eager in exact f32. The exit status is 1 if a row fails, or if our error is more than twice
eager's.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

import torch
from functorch.compile import make_boxed_func
from networks import NETWORKS, TIMM_MODELS, objective, timm_network
from turns import enlist_inductor, turn

from nautilus.frontends.pytorch import rules
from nautilus.frontends.pytorch.backend import backend
from nautilus.frontends.pytorch.compiling import compile_graph
from nautilus.frontends.pytorch.report import GraphReport
from nautilus.frontends.pytorch.settings import Settings
from nautilus.frontends.pytorch.tracing import through_autograd

FORMAT = 1
ROWS = [*NETWORKS, "gpt2:train"]
TIMM_ROWS = [f"timm/{name}{':f32' if name == 'resnet50' else ''}{x}" for name in TIMM_MODELS for x in ("", ":last")]
_FLAGS = ("train", "f32", "last")
_ROUNDS = 20
_F32_ERROR = 1e-5  # what another order of the sums alone may change, in a row where eager is exact

Result = dict[str, Any]
Step = Callable[[], list[Any]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=ROWS, help=f"by default {', '.join(ROWS)}")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="for each graph (default 0)")
    parser.add_argument("--no-graphs", action="store_true", help="time calls, and not replays of CUDA graphs")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument(
        "--parallel", action="store_true", help="compile a row for each core at once, which lengthens each compile"
    )
    parser.add_argument("--tiny", action="store_true", help="small configurations, which also run without a GPU")
    parser.add_argument("--compile-for", metavar="TARGET", help="only compile, which needs no GPU, and print reports")
    parser.add_argument("--json", type=Path, default=Path("build/models.json"), metavar="FILE", help="the results")
    options = parser.parse_args()
    options.rows = [row for given in options.rows for row in (TIMM_ROWS if given == "timm" else [given])]
    for model, *flags in (row.split(":") for row in options.rows):
        if model not in NETWORKS and not model.startswith("timm/"):
            parser.error(f"there is no model {model!r}; choose from {', '.join(NETWORKS)} and timm/NAME")
        if unknown := [flag for flag in flags if flag not in _FLAGS]:
            parser.error(f"there is no flag {unknown[0]!r}; choose from {', '.join(_FLAGS)}")
    if not (torch.cuda.is_available() or options.tiny or options.compile_for):
        parser.error("needs a GPU, or --tiny, or --compile-for")
    return options


class Row:
    def __init__(self, name: str, tiny: bool, device: str) -> None:
        torch.manual_seed(0)
        network, *flags = name.split(":")
        self.trains, self.device = "train" in flags, device
        model, x = NETWORKS[network](tiny) if network in NETWORKS else timm_network(network.removeprefix("timm/"), tiny)
        if "last" in flags and x.ndim == 4:
            model, x = (part.to(memory_format=torch.channels_last) for part in (model, x))
        dtype = torch.float32 if "f32" in flags else torch.bfloat16
        self.model = model.to(device, dtype).train(self.trains)
        self.x = x.to(device, dtype if x.is_floating_point() else x.dtype)

    def step(self, compiler: Callable[[Any], Any] = lambda function: function, exact: bool = False) -> Step:
        model = copy.deepcopy(self.model).float() if exact else self.model
        x = self.x.float() if exact and self.x.is_floating_point() else self.x
        function, parameters = compiler(objective(model, self.trains)), list(model.parameters())

        def run() -> list[Any]:
            with torch.set_grad_enabled(self.trains):
                y = function(x)
                return list(torch.autograd.grad(y, parameters)) if self.trains else [y]

        return run

    def seconds(self, step: Callable[[], object]) -> float:
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        step()
        wait()
        return time.perf_counter() - start


def error(found: list[Any], exact: list[Any]) -> float:
    """The norm of the difference over that of the result."""
    norm = torch.linalg.vector_norm
    gaps = torch.stack([norm(a.float() - b) for a, b in zip(found, exact, strict=True)])
    return float(norm(gaps) / norm(torch.stack([norm(b) for b in exact])))


def captured(step: Step) -> tuple[Callable[[], object], list[Any]]:
    """A replay, and the results that it writes. They start as NaN, so a replay that does nothing shows."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        results = step()
    for result in results:
        result.fill_(torch.nan)
    graph.replay()
    return graph.replay, results


def kernel_times(step: Step) -> dict[str, float]:
    """The seconds that the card spends in each kernel, copy and fill of one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    times: dict[str, float] = {}
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] = times.get(event.name, 0) + event.time_range.elapsed_us() / 1e6
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def measure(name: str, options: argparse.Namespace) -> Result:
    row = Row(name, options.tiny, "cuda" if torch.cuda.is_available() else "cpu")
    reports: list[GraphReport] = []

    def ours(seconds: float) -> Step:
        reports.clear()
        return row.step(partial(torch.compile, backend=backend, options={"report": reports.append, "tune": seconds}))

    steps = {"eager": row.step(), "nautilus": ours(0)} | (
        {} if options.no_inductor else {"inductor": row.step(torch.compile)}
    )
    result: Result = {"compile seconds": {}}
    for rival, step in steps.items():
        waited = turn.waited
        with turn() if rival == "eager" else nullcontext():  # cuDNN tunes at its first call
            seconds = row.seconds(step)
        result["compile seconds"][rival] = seconds - (turn.waited - waited) * (rival != "eager")
        print(f"{name}: the first call of {rival} took {seconds:.0f} s", flush=True)
    with turn():
        if options.tune:
            steps["nautilus"] = ours(options.tune)
            result["tuning seconds"] = row.seconds(steps["nautilus"])
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            exact = row.step(exact=True)()
        calls, result["errors"] = dict[str, Callable[[], object]](), {}
        for rival, step in steps.items():
            calls[rival], found = step, step()
            if row.device == "cuda" and not options.no_graphs:
                calls[rival], found = captured(step)
            result["errors"][rival] = error(found, exact)
        # They take turns, because a card's clock sinks as it warms.
        rounds = [[row.seconds(call) for call in calls.values()] for _ in range(_ROUNDS if row.device == "cuda" else 1)]
        result["seconds"] = dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        if row.device == "cuda":
            result["kernels"] = {rival: kernel_times(step) for rival, step in steps.items()}
            times = result["kernels"]["nautilus"]
            symbols = {symbol for report in reports for kernel in report.kernels for symbol in kernel.functions}
            result["share"] = sum(seconds for symbol, seconds in times.items() if symbol in symbols) / max(
                sum(times.values()), 1e-12
            )
    if not result["errors"]["nautilus"] <= max(2 * result["errors"]["eager"], _F32_ERROR):
        result["failure"] = f"wrong result: {result['errors']}"
    return result | {"reports": [str(report) for report in reports], "source": [report.source for report in reports]}


def run_row(name: str, options: argparse.Namespace) -> Result:
    """In a process of its own, where nothing has been compiled. A NAUTILUS_CACHE that is set is used, and kept."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("NAUTILUS_CACHE", f"{folder}/nautilus")
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", TRITON_CACHE_DIR=f"{folder}/triton")
        torch.backends.cudnn.benchmark = True
        enlist_inductor()
        try:  # CUDA graphs cannot be captured from the default stream, and autograd remembers where it first ran
            with torch.cuda.stream(torch.cuda.Stream()) if torch.cuda.is_available() else nullcontext():
                return measure(name, options)
        except Exception:
            return {"failure": traceback.format_exc()}


def compile_only(name: str, options: argparse.Namespace) -> None:
    def compiler(kind: Any, module: Any) -> Any:
        with mock.patch.object(rules, "_is_on_a_gpu", return_value=True):  # only there does PyTorch allow TF32
            compile_graph(Settings(report=print, target=options.compile_for), kind, module)
        results = [node and node.meta["val"] for node in module.graph.find_nodes(op="output")[0].args[0]]
        layouts = [None if x is None else (x.shape, x.stride(), x.dtype) for x in results]

        def nothing(*_: object) -> list[Any]:
            return [x and torch.empty_strided(x[0], x[1], dtype=x[2]) for x in layouts]

        return make_boxed_func(nothing)

    print(name)
    torch._dynamo.reset()
    step = Row(name, options.tiny, "cpu").step
    step(partial(torch.compile, backend=lambda module, inputs: through_autograd(compiler, module, inputs)))()


def show(results: dict[str, Result]) -> None:
    def listed(values: dict[str, float], form: str, scale: float = 1) -> str:
        return " / ".join(
            format(values[x] * scale, form) if x in values else "-" for x in ("nautilus", "eager", "inductor")
        )

    print("Each cell: Nautilus / eager / Inductor.\n")
    print("| Model | Milliseconds | Best peer over ours | First call, s | Error | Time in our kernels |")
    print("| --- | --- | ---: | --- | --- | ---: |")
    timed = {name: result for name, result in results.items() if "seconds" in result}
    for name, result in timed.items():
        best_peer = min(seconds for rival, seconds in result["seconds"].items() if rival != "nautilus")
        cells = (
            listed(result["seconds"], ".2f", 1e3),
            format(best_peer / result["seconds"]["nautilus"], ".2f"),
            listed(result["compile seconds"], ".0f"),
            listed(result["errors"], ".4f"),
        )
        print(f"| {name} | {' | '.join(cells)} | {format(result['share'], '.0%') if 'share' in result else '-'} |")
    for rival in ("eager", "inductor"):
        rows = [
            result["seconds"] for name, result in timed.items() if rival in result["seconds"] and ":train" not in name
        ]
        if rows:
            mean = statistics.geometric_mean(row[rival] / row["nautilus"] for row in rows)
            print(f"\nInference, {rival}'s time over ours, geometric mean of {len(rows)}: {mean:.2f}")


def main() -> int:
    options = parse_arguments()
    if options.compile_for:
        for name in options.rows:
            compile_only(name, options)
        return 0
    context, results = multiprocessing.get_context("spawn"), dict[str, Result]()
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "the emulator"
    workers = min(len(options.rows), len(os.sched_getaffinity(0))) if options.parallel else 1
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        futures = {pool.submit(run_row, name, options): name for name in options.rows}
        for future in as_completed(futures):
            result = results[futures[future]] = future.result()
            print(f"{futures[future]}: {result.get('failure') or result['seconds']}", flush=True)
            stored = {"format": FORMAT, "card": card, "graphs": not options.no_graphs, "rows": results}
            options.json.write_text(json.dumps(stored, indent=1))
    print(f"\nOn {card}.", end=" ")
    show(results)
    return int(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
