"""Trains a small GPT under Nautilus and in eager PyTorch, from the same seed, and compares their losses step by step.

Both have f32 weights under bf16 autocast, and AdamW. Nautilus compiles the model, its loss and the optimizer's step.
The text is this project's manual, a byte to a token. A third run, in eager f32 and with other dropout masks, shows how
far harmless changes move the curve. The exit status is 1 if ours strays much farther than that.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))  # the checkout serves where Nautilus is not installed

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from card import card_name  # noqa: E402

from nautilus.frontends.pytorch.backend import backend  # noqa: E402
from nautilus.frontends.pytorch.report import GraphReport  # noqa: E402
from nautilus.runtime.files import write_atomically  # noqa: E402

FORMAT = 1
_TOKENS = 256
_RATE = 5e-4
_LINES = 10  # of the printed curve
_HARMLESS_GAP, _TIMES_THE_CONTROLS_GAP = 0.005, 3  # our mean gap may be either

Function = Callable[..., Any]


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    batch: int
    length: int


SMALL, TINY = Sizes(4, 256, 4, 32, 256), Sizes(1, 16, 2, 2, 8)


class Block(torch.nn.Module):  # type: ignore[misc]
    """Causal attention and an MLP, each after a layer norm and beside a residual connection."""

    def __init__(self, sizes: Sizes, dropout: float) -> None:
        super().__init__()
        width, linear, norm = sizes.width, torch.nn.Linear, torch.nn.LayerNorm
        self.heads, self.dropout = sizes.heads, dropout
        self.qkv, self.out = torch.nn.Sequential(norm(width), linear(width, 3 * width)), linear(width, width)
        self.mlp = torch.nn.Sequential(norm(width), linear(width, 4 * width), torch.nn.GELU(), linear(4 * width, width))

    def forward(self, x: Any) -> Any:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)
        return x + F.dropout(self.mlp(x), self.dropout)


class Gpt(torch.nn.Module):  # type: ignore[misc]
    """Gives the loss of predicting each next token."""

    def __init__(self, sizes: Sizes, dropout: float) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(_TOKENS, sizes.width)
        self.positions = torch.nn.Parameter(torch.randn(sizes.length, sizes.width))
        blocks = [Block(sizes, dropout) for _ in range(sizes.layers)]
        self.layers = torch.nn.Sequential(
            *blocks, torch.nn.LayerNorm(sizes.width), torch.nn.Linear(sizes.width, _TOKENS)
        )

    def forward(self, tokens: Any, following: Any) -> Any:
        logits = self.layers(self.embedding(tokens) + self.positions)
        return F.cross_entropy(logits.flatten(0, 1).float(), following.flatten())


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--steps", type=int, default=200, help="(default 200)")
    add("--dropout", type=float, default=0.0, metavar="SHARE", help="also inside attention; our masks are not eager's")
    add("--eager-optimizer", action="store_true", help="do not compile the optimizer's step")
    add("--tiny", action="store_true", help="a tiny model, which also runs without a GPU")
    add("--json", type=Path, default=Path("build/loss_curve.json"), metavar="FILE", help="the results")
    options = parser.parse_args(arguments)
    if options.steps < 1 or not 0 <= options.dropout < 1:
        parser.error("--steps must be 1 or more, and --dropout at least 0 and below 1")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("needs a GPU, or --tiny")
    return options


def train(options: argparse.Namespace, compiler: Function | None = None, is_control: bool = False) -> list[float]:
    """Gives the loss at each step. Every run has the same first weights and the same batches."""
    sizes, device = TINY if options.tiny else SMALL, "cuda" if torch.cuda.is_available() else "cpu"
    manual = b"".join(path.read_bytes() for path in sorted((ROOT / "docs").glob("*.md")))
    text = torch.frombuffer(bytearray(manual), dtype=torch.uint8).long()
    torch.manual_seed(0)
    model = Gpt(sizes, options.dropout).to(device)
    starts = torch.randint(len(text) - sizes.length, (options.steps, sizes.batch, 1))
    batches = text[starts + torch.arange(sizes.length + 1)].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, foreach=True)
    loss_of = compiler(model) if compiler else model
    update = compiler(optimizer.step) if compiler and not options.eager_optimizer else optimizer.step
    torch.manual_seed(int(is_control))
    losses = []
    for batch in batches:
        with torch.autocast(device, torch.bfloat16, enabled=not is_control):
            loss = loss_of(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return list(torch.stack(losses).tolist())


def gaps(losses: Sequence[float], eagers: Sequence[float]) -> list[float]:
    """The difference from eager's loss at each step, as a share of it."""
    return [abs(loss - eager) / eager for loss, eager in zip(losses, eagers, strict=True)]


def main(arguments: Sequence[str] | None = None) -> int:
    options, reports = parse_arguments(arguments), list[GraphReport]()
    ours = partial(torch.compile, backend=backend, dynamic=False, options={"report": reports.append})
    runs = {
        "eager": partial(train),
        "nautilus": partial(train, compiler=ours),
        "control": partial(train, is_control=True),
    }
    curves = {}
    for name, run in runs.items():
        start = time.perf_counter()
        curves[name] = run(options)
        print(f"{name} took {time.perf_counter() - start:.1f} s", flush=True)
    stored = {"format": FORMAT, "card": card_name(), "dropout": options.dropout, "losses": curves}
    write_atomically(options.json, json.dumps(stored | {"reports": list(map(str, reports))}, indent=1).encode())
    for report in reports:
        print(str(report).splitlines()[0], *sorted({x.operator for x in report.fallbacks}))
    print("\n| Step | Eager | Nautilus | Control |\n| ---: | ---: | ---: | ---: |")
    for step in sorted({max(options.steps * line // _LINES, 1) for line in range(_LINES + 1)}):
        print(f"| {step} | {' | '.join(f'{curve[step - 1]:.4f}' for curve in curves.values())} |")
    found = {name: gaps(curves[name], curves["eager"]) for name in ("nautilus", "control")}
    means = {name: statistics.fmean(values) for name, values in found.items()}
    print(f"\nOn {stored['card']}, the gap to eager's loss:")
    for name, values in found.items():
        print(f"  {name}: {means[name]:.3%} on average, and at most {max(values):.3%}")
    return int(not means["nautilus"] <= max(_HARMLESS_GAP, _TIMES_THE_CONTROLS_GAP * means["control"]))


if __name__ == "__main__":
    sys.exit(main())
