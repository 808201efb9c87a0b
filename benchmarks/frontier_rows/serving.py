"""Kernels of an inference engine: caches, pages, packed sequences, experts and block scales."""

# ruff: noqa: RUF001

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import peers
import torch
import torch.nn.functional as F
from rows import EXAMPLES

import nautilus
from frontier_rows.attention import ROUNDED_WEIGHTS, by_formula, causal
from frontier_rows.case import Case, Function, Row, inductor, randn

_ROUNDED_OPERAND = 2**-6  # tensor cores take a computed operand in bf16
_SCALED_BLOCK = 128
_NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
)


def _uneven_offsets(total: int, pieces: int) -> Any:
    """Where each piece starts, and where the last one ends."""
    ends = (torch.rand(pieces) + 0.1).cumsum(0)
    return F.pad((ends / ends[-1] * total).round().int(), (1, 0))


def _flash(q: Any, k: Any, v: Any, starts: tuple[Any, Any], longest: tuple[int, int], is_causal: bool) -> Any:
    """FlashAttention 2 over packed sequences. Each pair is of the queries and of the keys."""
    return torch.ops.aten._flash_attention_forward(q, k, v, *starts, *longest, 0.0, is_causal, False)[0]


def append_keys(s: int, n: int, g: int, d: int) -> Case:
    def written(cache: Any, k: Any, angle: Any, slot: Any) -> None:
        angle = angle.repeat(1, 2)[:, None]
        turned = k * angle.cos() + torch.cat([-k[..., d // 2 :], k[..., : d // 2]], -1) * angle.sin()
        cache.index_copy_(0, slot, turned.to(cache.dtype))

    def plain(cache: Any, *others: Any) -> Any:
        written(new := cache.clone(), *others)
        return (new,)

    arguments = [randn(s, g, d), randn(n, g, d), torch.randn(n, d // 2), torch.randperm(s)[:n]]
    rivals = {"eager": written, "Inductor": inductor(written)}
    return Case("updates.nau", "append_keys", arguments, plain, rivals, updates=(0,))


def paged_attention(b: int, h: int, g: int, d: int, w: int, n: int) -> Case:
    table, length = torch.randperm(b * n).int().view(b, n), torch.randint(n * w // 32 + 1, n * w, (b,)).int()
    q, k, v = randn(b, h, d), randn(b * n, w, g, d), randn(b * n, w, g, d)

    def sequences(pages: Any) -> list[Any]:
        return [pages[own].flatten(0, 1)[:count] for own, count in zip(table, length.tolist(), strict=True)]

    def attend(q: Any, k: Any, v: Any) -> Any:
        weights = (q.view(g, -1, d) @ k.permute(1, 2, 0) / d**0.5).softmax(-1)
        return (weights @ v.transpose(0, 1)).view(h, d)

    def plain(q: Any, k: Any, v: Any, *_: Any) -> Any:
        return torch.stack(list(map(attend, q, sequences(k), sequences(v))))

    keys, values = torch.cat(sequences(k)), torch.cat(sequences(v))
    starts = torch.arange(b + 1).int(), F.pad(length.cumsum(0), (1, 0)).int()
    rivals = {"FlashAttention-2": lambda q, *_: _flash(q, keys, values, starts, (1, n * w), False)}  # on unpaged copies
    return Case("serving.nau", "paged_attention", [q, k, v, table, length], plain, rivals, tolerance=ROUNDED_WEIGHTS)


def packed_attention(t: int, b: int, h: int, d: int) -> Case:
    start = _uneven_offsets(t, b)
    spans, longest = list(pairwise(start.tolist())), int(start.diff().max())

    def one_by_one(attend: Function, *arguments: Any) -> tuple[Any, ...]:
        operands = ([x[first:end].transpose(0, 1)[None] for x in arguments[:3]] for first, end in spans)
        return tuple(attend(*own)[0].transpose(0, 1) for own in operands)

    rivals: dict[str, Function] = {
        "cuDNN": partial(one_by_one, peers.rival("cuDNN", "attention", {"causal": 1})),
        "FlashAttention-2": lambda q, k, v, start: _flash(q, k, v, (start, start), (longest, longest), True),
    }
    return Case(
        "serving.nau",
        "packed_attention",
        [*(randn(t, h, d) for _ in range(3)), start],
        partial(one_by_one, partial(by_formula, mask=causal)),
        rivals,
        tolerance=ROUNDED_WEIGHTS,
        compared=lambda pieces: [torch.cat(list(pieces))],
    )


def latent_attention(b: int, h: int, n: int, d: int, e: int) -> Case:
    def plain(q: Any, c: Any) -> Any:
        return (q @ c.mT / d**0.5).softmax(-1) @ c[..., :e]

    arguments, rivals = [randn(b, h, d), randn(b, n, d)], {"eager": plain, "Inductor": inductor(plain)}
    return Case("serving.nau", "latent_attention", arguments, plain, rivals, {"E": e}, tolerance=ROUNDED_WEIGHTS)


def _group_by_group(x: Any, weights: Sequence[Any], ends: Any) -> Any:
    """What `torch._grouped_mm` computes, in any type."""
    return torch.cat([rows @ w for rows, w in zip(x.tensor_split(ends[:-1].tolist()), weights, strict=True)])


def grouped_linear(t: int, e: int, n: int, k: int) -> Case:
    def through(product: Function, x: Any, w: Any, start: Any) -> Any:
        return product(x, w.mT, start[1:])

    arguments = [randn(t, k), randn(e, n, k), _uneven_offsets(t, e)]
    rivals = {"grouped_mm": partial(through, torch._grouped_mm)}
    return Case("serving.nau", "grouped_linear", arguments, partial(through, _group_by_group), rivals)


def experts(t: int, r: int, e: int, d: int, f: int) -> Case:
    def through(product: Function, x: Any, expert: Any, share: Any, gate: Any, up: Any, down: Any) -> Any:
        ascending, order = expert.flatten().sort()
        ends = torch.searchsorted(ascending, torch.arange(e, device=x.device), right=True).int()
        rows = x[order // r]
        y = product(F.silu(product(rows, gate.mT, ends)) * product(rows, up.mT, ends), down.mT, ends)
        return (y[order.argsort()].view(t, r, d) * share[..., None]).sum(1).to(x.dtype)

    def grouped(*arguments: Any) -> Any:
        return through(torch._grouped_mm, *arguments)

    score, expert = (torch.randn(t, e) + 0.3 * torch.randn(e)).topk(r)  # some experts are busier than others
    weights = randn(e, f, d) / d**0.5, randn(e, f, d) / d**0.5, randn(e, d, f) / f**0.5
    return Case(
        "serving.nau",
        "experts",
        [randn(t, d), expert, score.softmax(-1), *weights],
        partial(through, _group_by_group),
        {"eager": grouped, "Inductor": inductor(grouped)},
        tolerance=_ROUNDED_OPERAND,
    )


def linear_fp8_blocks(m: int, n: int, k: int) -> Case:
    def scaled(values: Any, scales: Any) -> Any:
        return values.to(scales.dtype) * scales.repeat_interleave(_SCALED_BLOCK, 1)

    def plain(x: Any, w: Any, sx: Any, sw: Any) -> Any:
        return scaled(x, sx) @ scaled(w, sw.repeat_interleave(_SCALED_BLOCK, 0)).T

    def cublas(x: Any, w: Any, sx: Any, sw: Any) -> Any:
        return torch._scaled_mm(x, w.T, sx, sw.T, out_dtype=torch.bfloat16)

    x, w = (randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    sx = torch.rand(k // _SCALED_BLOCK, m).T  # cuBLAS takes no other layout
    sw = torch.rand(n // _SCALED_BLOCK, k // _SCALED_BLOCK)
    return Case("serving.nau", "linear_fp8_blocks", [x, w, sx, sw], plain, {"cuBLAS": cublas})


def linear_nf4(m: int, n: int, k: int) -> Case:
    """4-bit weights through a table, beside our own kernel that finds them by arithmetic."""

    def plain(x: Any, packed: Any, scale: Any) -> Any:
        codes = torch.stack([packed & 15, packed >> 4], -1).view(*scale.shape, -1)
        return x @ (x.new_tensor(_NF4_LEVELS)[codes.int()] * scale[..., None]).flatten(1).T

    arguments = [randn(m, k), torch.randint(256, (n, k // 2), dtype=torch.uint8), randn(n, k // _SCALED_BLOCK)]
    rivals = {"linear_int4": nautilus.load(EXAMPLES / "linear.nau", "linear_int4").torch_op()}
    return Case(
        "linear.nau", "linear_nf4", arguments, plain, rivals, tolerance=_ROUNDED_OPERAND, unchecked=("linear_int4",)
    )


ROWS = (
    Row("append_keys", "16,384 keys into a cache of 2 GB", append_keys, (1 << 20, 16384, 8, 128), (7, 3, 2, 8), 1.8),
    Row(
        "paged_attention",
        "64 sequences of up to 8,192, in pages of 16",
        paged_attention,
        (64, 32, 8, 128, 16, 512),
        (2, 4, 2, 8, 4, 3),
        1.9,
    ),
    Row(
        "packed_attention",
        "16 sequences in 32,768 positions",
        packed_attention,
        (32768, 16, 32, 128),
        (24, 3, 2, 8),
        1.1,
    ),
    Row(
        "latent_attention",
        "128 × 128 heads × 4,096; 576 and 512 wide",
        latent_attention,
        (128, 128, 4096, 576, 512),
        (2, 2, 12, 24, 16),
        1.7,
    ),
    Row(
        "grouped_linear",
        "32,768 × 2,816 × 2,048, in 64 uneven groups",
        grouped_linear,
        (32768, 64, 2816, 2048),
        (24, 3, 8, 16),
        1.0,
    ),
    Row(
        "experts_prefill", "8,192 tokens, 8 of 128 experts", experts, (8192, 8, 128, 2048, 768), (12, 2, 3, 16, 8), 1.4
    ),
    Row("experts_decode", "32 tokens, 8 of 128 experts", experts, (32, 8, 128, 2048, 768), (1, 2, 3, 16, 8), 1.4),
    Row("linear_fp8_blocks", "4,096 × 7,168 × 4,096", linear_fp8_blocks, (4096, 7168, 4096), (4, 128, 256), 0.95),
    Row("linear_nf4", "16 × 14,336 × 4,096", linear_nf4, (16, 14336, 4096), (2, 8, 256), 1.0),
)
