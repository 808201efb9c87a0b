"""Kernels of a training step. Where there are gradients, a time is of the forward and the backward pass together."""

# ruff: noqa: RUF001

from functools import partial
from typing import Any

import peers
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from frontier_rows.attention import ROUNDED_WEIGHTS, by_flex, by_formula, causal
from frontier_rows.case import Case, Row, inductor, randn

_CHECKED_ROWS = 2048  # of logits, that the definition holds at once


def causal_attention(b: int, h: int, g: int, s: int, d: int) -> Case:
    given = {"causal": 1}
    return Case(
        "attention.nau",
        "attention",
        [randn(b, h, s, d), randn(b, g, s, d), randn(b, g, s, d)],
        partial(by_formula, mask=causal),
        {name: peers.rival(name, "attention", given) for name in ("cuDNN", "FlashAttention-2")},
        given,
        gradients=3,
        tolerance=ROUNDED_WEIGHTS,
    )


def window_softcap(b: int, h: int, s: int, d: int, window: int) -> Case:
    def capped(score: Any, _b: Any, _h: Any, _i: Any, _j: Any) -> Any:
        return peers.CAP * torch.tanh(score / peers.CAP)

    def near(_b: Any, _h: Any, i: Any, j: Any) -> Any:
        return (j <= i) & (i - j < window)

    arguments = [randn(b, h, s, d) for _ in range(3)]
    return Case(
        "attention.nau",
        "window_attention",
        arguments,
        partial(by_formula, score=capped, mask=near),
        {"FlexAttention": inductor(by_flex(arguments[0], capped, near))},
        {"window": window},
        gradients=3,
        tolerance=ROUNDED_WEIGHTS,
    )


def linear_cross_entropy(m: int, v: int, d: int) -> Case:
    def plain(x: Any, w: Any, label: Any) -> Any:
        return F.cross_entropy((x @ w.T).float(), label)

    def in_chunks(x: Any, w: Any, label: Any) -> Any:
        chunks = zip(x.split(_CHECKED_ROWS), label.split(_CHECKED_ROWS), strict=True)
        return sum(checkpoint(plain, rows, w, labels, use_reentrant=False) * len(rows) for rows, labels in chunks) / m

    def liger(x: Any, w: Any, label: Any) -> Any:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return liger_fused_linear_cross_entropy(x, w, label)

    return Case(
        "training.nau",
        "linear_cross_entropy",
        [randn(m, d), randn(v, d) / d**0.5, torch.randint(v, (m,))],
        in_chunks,
        {"Inductor": inductor(plain), "Liger": liger},
        gradients=2,
        tolerance=ROUNDED_WEIGHTS,
        uncaptured=("Liger",),
    )


def rmsnorm(m: int, n: int) -> Case:
    def liger(x: Any, w: Any) -> Any:
        from liger_kernel.transformers.functional import liger_rms_norm

        return liger_rms_norm(x, w, 1e-6, in_place=False)

    rivals = {"eager": peers.rmsnorm, "Inductor": inductor(peers.rmsnorm), "Liger": liger}
    return Case("rows.nau", "rmsnorm", [randn(m, n), randn(n)], peers.rmsnorm, rivals, gradients=2)


def adamw(n: int) -> Case:
    def plain(p: Any, g: Any, m: Any, v: Any, step: Any) -> Any:
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return p * (1 - 1e-5) - 1e-3 * m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8), m, v

    def written(p: Any, g: Any, m: Any, v: Any, step: Any) -> None:
        for old, new in zip((p, m, v), plain(p, g, m, v, step), strict=True):
            old.copy_(new)

    def fused(p: Any, g: Any, m: Any, v: Any, step: Any) -> None:
        numbers = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
        torch._fused_adamw_([p], [g], [m], [v], [], [step], **numbers, amsgrad=False, maximize=False)

    arguments = [*(torch.randn(n) for _ in range(3)), torch.rand(n), torch.tensor(3.0)]
    rivals = {"fused": fused, "Inductor": inductor(written)}
    return Case("updates.nau", "adamw", arguments, plain, rivals, updates=(0, 2, 3), tolerance=1e-5)


ROWS = (
    Row(
        "train_attention",
        "Causal; 4 × 32 heads (8 of keys) × 4,096 × 128",
        causal_attention,
        (4, 32, 8, 4096, 128),
        (1, 2, 1, 24, 16),
        0.95,
        most_memory_ratio=1.25,
    ),
    Row(
        "train_attention_d64",
        "Causal; 16 × 12 × 1,024 × 64",
        causal_attention,
        (16, 12, 12, 1024, 64),
        (1, 2, 2, 24, 16),
        0.9,
        most_memory_ratio=1.25,
    ),
    Row(
        "train_window_softcap",
        "4 × 32 × 4,096 × 128; a window of 1,024",
        window_softcap,
        (4, 32, 4096, 128, 1024),
        (1, 2, 24, 16, 7),
        1.8,
    ),
    Row(
        "train_linear_cross_entropy",
        "16,384 rows of 2,048; 128,256 words",
        linear_cross_entropy,
        (16384, 128256, 2048),
        (24, 40, 16),
        0.9,
        most_bytes=2e9,
    ),
    Row("train_rmsnorm", "32,768 × 4,096", rmsnorm, (32768, 4096), (5, 24), 1.15),
    Row("adamw", "2²⁷ weights, in place", adamw, (1 << 27,), (100,), 0.98),
)
