"""Times chains of dependent kernels with and without overlapped launches. Needs a GPU and PyTorch.

Each chain runs as a CUDA graph, and as calls that are queued ahead of the card. The exit status is 1 if overlapping
changes a result.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

import nautilus
from nautilus.runtime.gpu import target_at_hand, why_no_gpu

LINEAR = "def linear(X: T[M, K], W: T[N, K]) -> Y: T[M, N] { Y[i, j] = sum(X[i, k] * W[j, k] for k) }"
NORM = """def norm(X: T[M, N]) -> Y: T[M, N] {
  Y[i, j] = X[i, j] * rsqrt(mean(f32(X[i, k]) ** 2 for k) + 0.00001)
}"""
#: The type, the rows, the widths between a layer's products, and the layers. Each layer starts with a norm.
CHAINS = {
    "norms": ("bfloat16", 1, (2048,), 100),
    "wide_norms": ("bfloat16", 8192, (4096,), 10),
    "decode_1": ("bfloat16", 1, (2048, 2048, 8192, 2048), 16),
    "decode_32": ("bfloat16", 32, (2048, 2048, 8192, 2048), 16),
    "small_products": ("bfloat16", 256, (1024, 1024, 1024), 16),
    "small_products_f32": ("float32", 256, (2048, 2048, 2048), 8),
    "large_products": ("bfloat16", 4096, (4096, 4096, 4096), 2),
}
_ROUNDS = 15
_HEAD_START = 8_000_000  # cycles for which the card sleeps, while the host queues a chain


def chain_of(weights: list[list[Any]], start: Any) -> Callable[[], Any]:
    linear, norm = nautilus.parse(LINEAR), nautilus.parse(NORM)

    def run() -> Any:
        x = start
        for layer in weights:
            x = norm(x)
            for matrix in layer:
                x = linear(x, matrix)
        return x

    return run


def medians(calls: list[Callable[[], object]]) -> list[float]:
    """The microseconds of each call on the card. They take turns."""
    import torch

    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START)
            start.record()
            call()
            end.record()
            end.synchronize()
            own.append(1e3 * start.elapsed_time(end))
    return [statistics.median(own) for own in times]


def race(name: str) -> tuple[list[float], bool]:
    """The times of a chain, without and with overlap, as a graph and then as calls; and whether the results agree."""
    import torch

    dtype, rows, widths, layers = CHAINS[name]

    def drawn(*shape: int) -> Any:
        return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") / shape[-1] ** 0.5

    weights = [[drawn(n, k) for k, n in pairwise(widths)] for _ in range(layers)]
    start, runs, graphs, results = drawn(rows, widths[0]), [], [], []
    for setting in ("0", "1"):
        with mock.patch.dict(os.environ, NAUTILUS_OVERLAP=setting):
            runs.append(chain_of(weights, start))
            runs[-1]()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results.append(runs[-1]())
            graphs.append(graph.replay)
    times = medians([*graphs, *runs])
    return times, all(torch.equal(results[0], other) for other in (results[1], runs[1]()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chains", nargs="*", metavar="CHAIN", help=f"of {', '.join(CHAINS)}; by default all")
    options = parser.parse_args()
    if unknown := [name for name in options.chains if name not in CHAINS]:
        parser.error(f"there is no chain {unknown[0]!r}")
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    status = 0
    print(f"{target_at_hand().card}\n")
    print("| Chain | Graph µs | Overlapped | Calls µs | Overlapped |\n| --- | ---: | ---: | ---: | ---: |")
    for name in options.chains or CHAINS:
        times, agree = race(name)
        print(f"| `{name}` | {' | '.join(f'{time:,.0f}' for time in times)} |", flush=True)
        if not agree:
            status = 1
            print(f"{name}: overlapping changed the result", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
