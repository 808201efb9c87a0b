"""Times kernels with dynamic sizes beside the tuned ones for those very sizes. Needs a GPU and PyTorch.

With no search, the dynamic kernel has the winner of the row's record, for the sizes that the table names; a search
starts from that record. The row `tokens` times one untuned kernel from 1 row to 10,000. The exit status is 1 if a
result is wrong.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # the checkout serves where Nautilus is not installed

from rows import RECORDS, ROWS  # noqa: E402
from turns import turn  # noqa: E402

import nautilus  # noqa: E402
from nautilus.lang.ir.printer import print_expr  # noqa: E402
from nautilus.runtime.cache import cached_binary  # noqa: E402
from nautilus.runtime.gpu import target_at_hand, why_no_gpu  # noqa: E402

SIZES = {
    "gemm_4096": "M N K",
    "sgemm_4096": "M N K",
    "attn_causal": "B S L",
    "attn_decode": "L",
    "softmax_4k": "M N",
    "layernorm": "M",
    "cross_entropy": "M N",
    "column_sum": "M",
    "conv_56_bf16": "N H W",
    "harris": "H W",
}
TOKENS = "tokens"
_TOKENS = (1, 8, 48, 200, 1000, 10000)
_LINEAR = "def linear(X: bf16[M, K], W: bf16[N, K]) -> Y: bf16[M, N] { Y[i, j] = sum(X[i, k] * W[j, k] for k) }"
_WIDTH = 4096


def report(name: str, kernels: Sequence[nautilus.Kernel], inputs: Sequence[Any]) -> None:
    """Prints the line of a kernel with fixed sizes and one with dynamic ones."""
    import measure

    fixed, free = map(statistics.median, measure.race([partial(kernel, *inputs) for kernel in kernels]))
    serves = ", ".join(map(print_expr, kernels[1]._scheduled(*inputs, out=None)[1].sizes.tests)) or "all"
    cells = name, serves, f"{fixed * 1e6:,.1f}", f"{free * 1e6:,.1f}", f"{free / fixed - 1:.0%}"
    print(f"| {' | '.join(cells)} |", flush=True)


def race_row(name: str, seconds: float) -> str | None:
    """Times a row, unless its result is wrong. Gives the fault then."""
    import measure

    row, sizes = ROWS[name], SIZES[name].split()
    inputs, kernels = measure.random_inputs(row, 0), (row.load(), row.load(dynamic=sizes))
    if seconds:
        with turn():
            kernels[1].tune(*inputs, seconds=seconds)
    for kernel in kernels:
        cached_binary(kernel.source(*inputs), target_at_hand())
    with turn():
        if fault := measure.fault({"dynamic": kernels[1]}, row, inputs):
            return fault
        report(f"`{name}` ({', '.join(sizes)})", kernels, inputs)
    return None


def race_tokens() -> str | None:
    import torch

    kernels = nautilus.parse(_LINEAR), nautilus.parse(_LINEAR, dynamic=["M"])
    weights = torch.randn(_WIDTH, _WIDTH, dtype=torch.bfloat16, device="cuda") / _WIDTH**0.5
    for tokens in _TOKENS:
        inputs = torch.randn(tokens, _WIDTH, dtype=torch.bfloat16, device="cuda"), weights
        for kernel in kernels:
            cached_binary(kernel.source(*inputs), target_at_hand())
        with turn():
            if not torch.allclose(kernels[1](*inputs).float(), inputs[0].float() @ weights.float().T, 2**-7, 2**-7):
                return f"wrong result for {tokens} rows"
            report(f"{tokens:,} rows, untuned (M)", kernels, inputs)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(SIZES)}, {TOKENS}; by default all")
    parser.add_argument("--seconds", type=float, default=10, help="the tuning time of each row, or 0 (default 10)")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in (*SIZES, TOKENS)]:
        parser.error(f"there is no row {unknown[0]!r}")
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    status = 0
    print(f"{target_at_hand().card}\n")
    print("| Row | Its version serves | Fixed µs | Dynamic µs | Slower by |\n| --- | --- | ---: | ---: | ---: |")
    for name in options.rows or (*SIZES, TOKENS):
        with tempfile.TemporaryDirectory(prefix="nautilus-benchmark-") as folder:
            records = os.environ["NAUTILUS_RECORDS"] = f"{folder}/records"
            if name != TOKENS:
                shutil.copytree(RECORDS / name, records)
            if fault := race_tokens() if name == TOKENS else race_row(name, options.seconds):
                status = 1
                print(f"{name}: {fault}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
