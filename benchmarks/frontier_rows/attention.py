"""Attention with any score function and mask: by its formula, and through FlexAttention."""

from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from frontier_rows.case import Function

#: Tensor cores take the weights of attention, and the gradients of its scores, in bf16.
ROUNDED_WEIGHTS = 2**-5


def causal(_b: Any, _h: Any, i: Any, j: Any) -> Any:
    return j <= i


def softmax(scores: Any) -> Any:
    return scores.softmax(-1)


def by_formula(
    q: Any, k: Any, v: Any, score: Function | None = None, mask: Function | None = None, weigh: Function = softmax
) -> Any:
    """Attention in plain PyTorch, with FlexAttention's `score_mod` and `mask_mod`. Heads may share keys.

    It holds the scores of one batch entry at a time, also in its backward pass.
    """
    heads, length, width = q.shape[1:]
    h, j = torch.arange(heads, device=q.device)[:, None, None], torch.arange(length, device=q.device)
    i, sharing = j[:, None], heads // k.shape[1]

    def entry(b: int, q: Any, k: Any, v: Any) -> Any:
        scores = q @ k.repeat_interleave(sharing, 0).mT / width**0.5
        if score:
            scores = score(scores, b, h, i, j)
        if mask:
            scores = scores.masked_fill(~mask(b, h, i, j), -torch.inf)
        return weigh(scores) @ v.repeat_interleave(sharing, 0)

    return torch.stack([checkpoint(entry, b, q[b], k[b], v[b], use_reentrant=False) for b in range(len(q))])


def block_mask(mask: Function, q: Any) -> Any:
    """FlexAttention's table of the tiles that a mask leaves, which is made once and is not timed."""
    return create_block_mask(mask, None, None, q.shape[2], q.shape[2], device=q.device)


def by_flex(q: Any, score: Function, mask: Function) -> Function:
    """FlexAttention for queries like these, not yet compiled."""
    tiles = block_mask(mask, q)
    return lambda q, k, v, *_: flex_attention(q, k, v, score, tiles)
